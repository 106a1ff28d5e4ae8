"""Files derived from a dataset, such as a shard's index, which are kept for the next run."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from cli.outputs import cache_folder
from distributed.checkpoint import CheckpointError, replacing
from errors import UserError

_VERSION = 1  # of what the readers store


def _entry(source: str, what: str) -> Path:
    """A new name whenever the file `source` changes."""
    stat = os.stat(source)
    key = (_VERSION, os.path.realpath(source), stat.st_size, stat.st_mtime_ns, what)
    return cache_folder() / "data" / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def cached_file(source: str, what: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file that `write` makes from `source`. It is written once, and atomically."""
    if not (path := _entry(source, what)).exists():
        try:
            with replacing(path) as file:
                write(file)
        except CheckpointError as error:
            raise UserError(
                f"{source} must be unpacked for random access, but {error}. "
                "Set LOCKSTEP_CACHE to a folder with room for it."
            ) from error
    return path


def cached_value(source: str, what: str, compute: Callable[[], Any]) -> Any:
    """A JSON value that is computed from `source`. A cache that fails only costs time."""
    path = _entry(source, what)
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    with suppress(CheckpointError), replacing(path) as file:
        file.write(json.dumps(value).encode())
    return value
