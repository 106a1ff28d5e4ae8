"""Reads any model file, ours or upstream's, into our checkpoint format (docs/formats.md).

No code in a file is run. The importers are loaded only when a file is not ours.
"""

import argparse
import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..migrate import FORMAT, migrate


def _torch_load(path: Path) -> Any:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if record := archive.testzip():  # torch writes checksums, but does not read them
                    raise zipfile.BadZipFile(f"wrong checksum in {record}")
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (EOFError, LookupError, RuntimeError, pickle.PickleError, zipfile.BadZipFile) as error:
        raise ValueError("it is damaged, holds Python objects, or is not a checkpoint") from error


def read(
    path: str | os.PathLike[str], unpack: Callable[[Path], Any] = _torch_load
) -> dict[str, Any]:
    """A file that cannot be used is a ValueError that names it. `unpack` opens torch's files."""
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder. Give a .pt file from a run's checkpoint folder.")
    try:
        file = _read(Path(path), unpack)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    notes = [f"{path}: {note}" for note in file.get("notes", [])]
    return file | {"path": os.fspath(path), "notes": notes}


def _read(path: Path, unpack: Callable[[Path], Any]) -> dict[str, Any]:
    if path.suffix.lower() == ".pkl":
        from .nvlabs import from_nvlabs

        return from_nvlabs(path).as_checkpoint()
    content = unpack(path)
    if isinstance(content, dict) and isinstance(content.get("format"), int) and "kind" in content:
        if content["format"] > FORMAT:
            raise ValueError("it was written by a newer Lockstep. Update this one.")
        return migrate(content)

    from . import pixelsnail, rosinality, vqvae

    for importer in (vqvae, pixelsnail, rosinality):
        if isinstance(content, dict) and importer.matches(content):
            return importer.convert(content, path)
    raise ValueError("it is neither a Lockstep checkpoint nor a file listed in docs/upstream.md.")
