"""Checkpoint files that are written atomically, hold CPU tensors, and run no code when loaded."""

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
    """The file is truncated, corrupt, or not a checkpoint."""


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any DDP, DataParallel and `torch.compile` wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else unwrap(compiled)


def on_cpu(value: Any) -> Any:
    """`value` with its tensors on the CPU, and modules and optimisers as their state dicts."""
    if hasattr(value, "state_dict"):
        value = (unwrap(value) if isinstance(value, nn.Module) else value).state_dict()
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return value.item()  # a NumPy scalar, such as a learning rate, would not load again
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return type(value)(map(on_cpu, value)) if type(value) in (list, tuple) else value


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden path for a file or folder, and renames it to `path` if the block succeeds."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    discard(partial)  # a killed process may have had the same pid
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
    """Yields a file that replaces `path` only once all of it has been synced to the disk."""
    try:
        with staged(path) as partial, open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        # torch.save raises its own error while handling the operating system's.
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


def save_checkpoint(state: object, path: str | os.PathLike[str]) -> None:
    """Writes `state` on rank 0, and does nothing on the other ranks, which do not wait."""
    if is_primary():
        state = on_cpu(state)
        with replacing(Path(path)) as file:
            torch.save(state, file)
            file.flush()
            with torch.serialization.safe_globals([argparse.Namespace]):
                if objects := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                    raise RuntimeError(
                        f"it holds a {objects[0]}, so it could not be loaded. Use plain values."
                    )


def load_checkpoint(path: str | os.PathLike[str]) -> Any:
    """Loads a file onto the CPU, whichever device it was saved from."""
    try:
        with open(path, "rb") as file:
            # torch writes checksums, but does not verify them.
            if file.read(2) == b"PK" and (record := zipfile.ZipFile(file).testzip()):
                raise zipfile.BadZipFile(f"wrong checksum in {record}")
            file.seek(0)
            with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        # A damaged file can raise nearly anything, including EINVAL from a bad seek.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise CheckpointError(f"cannot read {path}: out of memory") from error
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise CheckpointError(
                f"{path} holds a Python object ({found[1]}), and loading it could run code. "
                "Save plain state dicts."
            ) from error
        reason = error if isinstance(error, zipfile.BadZipFile | OSError) else type(error).__name__
        raise DamagedCheckpointError(
            f"{path} is damaged, cut short or not a checkpoint ({reason})"
        ) from error
