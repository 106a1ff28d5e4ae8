"""Checkpoints that are whole or absent, live on the CPU, and run no code when opened."""

import argparse
import errno
import os
import re
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from .job import is_primary


class CheckpointError(Exception):
    """A file could not be written or read. The message names it and the reason."""


class DamagedCheckpointError(CheckpointError):
    pass


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any DDP, DataParallel and `torch.compile` wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    return unwrap(module._orig_mod) if "_orig_mod" in module._modules else module  # type: ignore[arg-type]


def on_cpu(value: Any) -> Any:
    """`value` with its tensors on the CPU, and modules and optimisers replaced by their state dicts."""
    if hasattr(value, "state_dict"):
        value = (unwrap(value) if isinstance(value, nn.Module) else value).state_dict()
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return value.item()  # such as a schedule's rate; it would not load
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return type(value)(map(on_cpu, value)) if type(value) in (list, tuple) else value


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A hidden name for a file or folder, which becomes `path` once it is whole. Nothing is synced."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    discard(partial)  # a killed process may have had this id
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        os.replace(partial, path)
    finally:
        discard(partial)


def discard(path: Path) -> None:
    with suppress(OSError):
        (shutil.rmtree if path.is_dir() else os.unlink)(path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once all of it is on the disk."""
    try:
        with staged(path) as partial, open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        # torch's writer raises an error of its own while the system's is under way.
        reason = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"cannot write {path}: {getattr(reason, 'strerror', None) or reason}"
        ) from error
    with suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def save_checkpoint(state: Any, path: str | os.PathLike[str]) -> None:
    """Write `state` on the primary rank and do nothing on the others. This is no collective: nobody waits."""
    if is_primary():
        state = on_cpu(state)
        with replacing(Path(path)) as file:
            torch.save(state, file)
            file.flush()
            with torch.serialization.safe_globals([argparse.Namespace]):
                if objects := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                    raise RuntimeError(
                        f"it could not be opened again, as it holds a {objects[0]}. Use plain values."
                    )


def load_checkpoint(path: str | os.PathLike[str]) -> Any:
    """Read a file onto the CPU, whichever device it was saved from."""
    try:
        with open(path, "rb") as file:
            if file.read(2) == b"PK":
                with zipfile.ZipFile(file) as archive:
                    if (
                        record := archive.testzip()
                    ):  # torch writes checksums, but does not read them
                        raise zipfile.BadZipFile(f"wrong checksum in {record}")
            file.seek(0)
            with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(file, map_location="cpu", weights_only=True)
    except (
        Exception
    ) as error:  # damaged bytes can raise nearly anything, a seek to nowhere (EINVAL) included
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise CheckpointError(f"cannot read {path}: out of memory") from error
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise CheckpointError(
                f"{path} holds a Python object ({found[1]}), and opening it could run code. Save plain state dicts."
            ) from error
        reason = error if isinstance(error, zipfile.BadZipFile | OSError) else type(error).__name__
        raise DamagedCheckpointError(
            f"{path} is damaged, cut short or not a checkpoint ({reason})"
        ) from error
