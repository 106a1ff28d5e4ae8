"""Files derived from a dataset, such as a shard's index, which are kept for the next run."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from cli.outputs import cache_folder
from distributed.checkpoint import CheckpointError, replacing, staged
from errors import UserError, as_user_error

_T = TypeVar("_T")

_VERSION = 2  # of what the readers store
_DEFAULT_GB = 200  # room for ImageNet's parquet files


def _hash(*key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]


def _folder(source: str) -> Path:
    """Its name is a hash of the file's path, a dash, and a hash of its size and time."""
    stat = os.stat(source)
    name = f"{_hash(os.path.realpath(source))}-{_hash(_VERSION, stat.st_size, stat.st_mtime_ns)}"
    return cache_folder() / "data" / name


def make_room(sources: Sequence[str], needed: int = 0) -> None:
    """Call on opening `sources`, whose entries may take `needed` bytes.

    It removes what they have superseded, and then the longest unused until all fit the bound.
    """
    with as_user_error("LOCKSTEP_CACHE_GB"):
        room = float(os.environ.get("LOCKSTEP_CACHE_GB") or _DEFAULT_GB) * 2**30
    if needed > room:
        raise UserError(
            f"unpacking {sources[0]} and the files beside it takes {needed / 2**30:.3g} GiB, and "
            f"the cache in {cache_folder()} may hold {room / 2**30:.3g}. Raise LOCKSTEP_CACHE_GB."
        )
    own = set(map(_folder, sources))
    paths = {folder.name.partition("-")[0] for folder in own}
    with suppress(OSError):  # another job may be doing the same
        for folder in filter(Path.exists, own):
            os.utime(folder)
        others = set((cache_folder() / "data").iterdir()) - own
        for entry in sorted(others, key=os.path.getmtime, reverse=True):
            if entry.is_file():  # from before entries had folders
                entry.unlink()
                continue
            if entry.name.partition("-")[0] not in paths:
                needed += sum(file.stat().st_size for file in entry.iterdir())
                if needed <= room:
                    continue
            shutil.rmtree(entry, ignore_errors=True)


def cached_file(source: str, what: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file that `write` makes from `source`. It is written once, and atomically."""
    if not (path := _folder(source) / _hash(what)).exists():
        try:
            with replacing(path) as file:
                write(file)
        except CheckpointError as error:
            raise UserError(
                f"{source} must be unpacked for random access, but {error}. "
                "Set LOCKSTEP_CACHE to a folder with room for it."
            ) from error
    return path


def cached_value(source: str, what: str, compute: Callable[[], _T]) -> _T:
    """A JSON value that is computed from `source`. A cache that fails only costs time."""
    path = _folder(source) / _hash(what)
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    with suppress(OSError, TypeError), staged(path) as file:
        file.write_text(json.dumps(value, separators=(",", ":")))
    return value
