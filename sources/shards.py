"""Reads uncompressed tars in place: WebDataset shards, a tar of a folder, or a tar of tars."""

import bisect
import functools
import io
import itertools
import json
import os
import re
import sys
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import distributed as dist
from cli.console import counted, progress_bar
from errors import UserError

from .columns import choose_column
from .disk_cache import cached_value
from .tree import Names, Tree, is_table, is_visible, path_order, portable

_SIDECARS = (".json", ".cls", ".txt")
_MAX_SIDECAR_BYTES = 2**24  # also for a tar's extended header
_MAX_MEMBERS = 5_000_000  # in one tar
_FIELD = re.compile(r"[^./]*\.([a-zA-Z][^/]*)$")


class Shards(Tree):
    """The members of the tars `shards` in `disk`, named like `train-000.tar/0001.jpg`.

    The members of a single tar keep their own names. As in WebDataset, the .json, .cls and .txt
    files beside a sample are not files of the tree, but the sample's `row`.
    """

    def __init__(
        self, disk: Tree, shards: list[str], is_sample: Callable[[str], bool], field: str | None
    ) -> None:
        self.path, self.notes = disk.path, disk.notes
        self._paths = list(map(disk.location, shards))
        # For each file of each shard: its offset and size, then those of each sidecar.
        self._places: list[Any] = [None] * len(shards)
        names: list[Any] = [None] * len(shards)
        # Each rank starts at another shard, so ranks that share a cache also share the work.
        start = len(shards) * dist.get_rank() // dist.get_world_size()
        with progress_bar(len(shards), "shard", aside="indexing") as bar:
            for n in counted([*range(start, len(shards)), *range(start)], bar):
                path = self._paths[n]
                files, places = cached_value(path, "index", functools.partial(_index, path))
                prefix = f"{portable(shards[n])}/" if len(shards) > 1 else ""
                names[n] = Names(map(prefix.__add__, files))
                dtype = np.min_scalar_type(os.path.getsize(path))
                self._places[n] = np.array(places, dtype).reshape(-1, 1 + len(_SIDECARS), 2)
        self._starts = list(itertools.accumulate(map(len, names), initial=0))
        self.files = self._names = Names(itertools.chain.from_iterable(names))
        self._last = 0
        self._choose_field([x for x in itertools.islice(self.files, 1000) if is_sample(x)], field)

    def _choose_field(self, samples: list[str], field: str | None) -> None:
        """A sample may have several images, such as 0001.jpg and 0001.mask.png. Keep one."""
        fields = Counter(match[1] for match in map(_field, samples) if match)
        keys = {x[: match.start(1)] for x in samples if (match := _field(x))}
        common = [name for name, count in fields.items() if count > len(keys) / 2]
        if field or len(common) > 1:
            field = choose_column(self.path, "image", list(fields), field, common)
            self.files = Names(
                x for x in self.files if is_table(x) or (_field(x) or "  ")[1] == field
            )

    def _find(self, file: str) -> tuple[int, int]:
        """The file's shard and its place in that shard, or (-1, 0)."""
        for index in (self._last, self._last + 1):  # so that reading in order needs no search
            if index < len(self._names) and self._names[index] == file:
                break
        else:
            index = bisect.bisect_left(self._names, path_order(file), key=_order)
            if index == len(self._names) or self._names[index] != file:
                return -1, 0
        self._last, shard = index, bisect.bisect(self._starts, index) - 1
        return shard, index - self._starts[shard]

    def size(self, file: str) -> int:
        shard, number = self._find(file)
        return int(self._places[shard][number, 0, 1])

    def stream(self, file: str) -> Any:
        shard, number = self._find(file)
        return _Slice(self._paths[shard], *self._places[shard][number, 0].tolist())

    def row(self, file: str) -> dict[str, Any]:
        shard, number = self._find(file)
        return self._rows(shard, slice(number, number + 1))[0] if shard >= 0 else {}

    def column(self, name: str, files: Sequence[str]) -> list[Any]:
        @functools.cache
        def of_shard(shard: int) -> list[Any]:
            with dist.extra_time():
                values = cached_value(
                    self._paths[shard],
                    f"column {name}",
                    lambda: [row.get(name) for row in self._rows(shard, slice(None), name)],
                )
            return [sys.intern(x) if type(x) is str else x for x in values]  # one copy of a label

        if files is self._names:
            return [value for shard in range(len(self._paths)) for value in of_shard(shard)]
        return [of_shard(shard)[n] if shard >= 0 else None for shard, n in map(self._find, files)]

    def _rows(self, shard: int, part: slice, column: str = "") -> list[dict[str, Any]]:
        """The sidecars of some of a shard's files. If `column` is a sidecar, only that is read."""
        rows: list[dict[str, Any]] = []
        wanted = [f".{column}"] if column in ("cls", "txt") else _SIDECARS
        with open(self._paths[shard], "rb", buffering=0) as file:
            for places in self._places[shard][part, 1:].tolist():
                rows.append({})
                for suffix, (offset, size) in zip(_SIDECARS, places):
                    if offset and suffix in wanted:
                        rows[-1] |= _parse_sidecar(file, offset, size, suffix)
        return rows


def _order(name: str) -> str:
    """`path_order` for a name that is portable already."""
    return name.replace("/", "\0")


def _field(name: str) -> re.Match[str] | None:
    """Group 1 is what follows the first dot of the base name, such as `mask.png`."""
    return _FIELD.match(name, name.rfind("/") + 1)


def _parse_sidecar(file: Any, offset: int, size: int, suffix: str) -> dict[str, Any]:
    try:
        if size > _MAX_SIDECAR_BYTES:
            raise ValueError("it is over the limit of 16 MiB")
        text = os.pread(file.fileno(), size, offset).decode("utf-8-sig").strip()
        value = json.loads(text) if suffix == ".json" else text
    except (ValueError, RecursionError) as error:
        name = os.pread(file.fileno(), 100, offset - 512).partition(b"\0")[0]
        raise UserError(
            f"cannot read {os.fsdecode(name)} in {file.name}: {error}. Write that shard again, "
            "or give --label_column none --caption_column none."
        ) from error
    return value if isinstance(value, dict) else {suffix[1:]: value}


class _Slice(io.RawIOBase):
    """A part of a file on disk, as a file of its own."""

    def __init__(self, path: str, offset: int, size: int) -> None:
        self._path, self._offset, self._size, self._position = path, offset, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        with open(self._path, "rb", buffering=0) as file:
            size = left if size is None or size < 0 else min(size, left)
            data = os.pread(file.fileno(), size, self._offset + self._position)
        self._position += len(data)
        return data


def _index(path: str) -> tuple[list[str], list[int]]:
    """A tar's files in `path_order`, without the sidecars, and their offsets and sizes."""
    members: dict[str, tuple[int, int]] = {}
    try:
        with open(path, "rb", buffering=0) as file:
            for name, *place in _members(file.fileno(), 0, os.path.getsize(path)):
                if members.setdefault(name, (place[0], place[1]))[0] != place[0]:
                    raise ValueError(f"it has two files named {name}. Pack it again")
                if len(members) > _MAX_MEMBERS:
                    raise ValueError(f"it is over the limit of {_MAX_MEMBERS:,} files. Split it")
    except ValueError as error:
        raise UserError(f"cannot read {path}: {error}.") from error
    files = sorted((x for x in members if not x.endswith(_SIDECARS) or is_table(x)), key=_order)
    places: list[int] = []
    for name in files:
        stem, key = name.rpartition(".")[0], name[: name.find(".", name.rfind("/") + 1)]
        places += members[name]
        for suffix in _SIDECARS:
            places += members.get(stem + suffix) or members.get(key + suffix, (0, 0))
    return files, places


def _members(fd: int, start: int, end: int, folder: str = "") -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each file in the tar between two offsets.

    An inner tar counts as a folder. `tarfile` takes ten times as long, or minutes for ImageNet.
    The header's layout is that of POSIX ustar, with GNU's and pax's long names and large sizes.
    """
    damaged = f"{'it' if not folder else folder[:-1] + '.tar'} is damaged or cut short"
    extended: dict[bytes, bytes] = {}  # what a preceding header says about the next member
    while start + 512 <= end and any(header := os.pread(fd, 512, start)):
        try:
            # The low half of Adler-32 is 1 plus the sum of the bytes, modulo 65521.
            total = zlib.adler32(header[156:], zlib.adler32(header[:148])) % 65536 - 1 + 8 * 32
            is_intact = (total - int(header[148:156].strip(b" \0"), 8)) % 65521 == 0
            if header[124] & 0x80:
                size = int.from_bytes(header[125:136], "big")
            else:
                size = int(header[124:136].strip(b" \0") or b"0", 8)
            size = int(extended.get(b"size", size))
        except ValueError:
            is_intact = False
        kind, start = header[156:157], start + 512
        if not is_intact or not 0 <= size <= end - start:
            raise ValueError(f"{damaged}. Copy it again, and unpack it if it is compressed")
        if kind in (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME):
            text = os.pread(fd, min(size, _MAX_SIDECAR_BYTES), start)
            records = re.findall(rb"(?m)^[0-9]+ (path|size)=(.*)$", text)
            extended |= records if kind == tarfile.XHDTYPE else {b"path": text.rstrip(b"\0")}
        elif kind not in (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK):
            raw = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                raw = header[345:500].partition(b"\0")[0] + b"/" + raw
            name, extended = portable(os.fsdecode(extended.get(b"path", raw))), {}
            if kind == tarfile.DIRTYPE or not is_visible(name):
                pass
            elif kind not in (tarfile.REGTYPE, tarfile.AREGTYPE):
                raise ValueError(
                    f"{name} is a link or a special file. "
                    "Pack it again with tar --dereference --hard-dereference"
                )
            elif name.endswith(".tar") and not folder:
                yield from _members(fd, start, start + size, f"{name[:-4]}/")
            else:
                yield folder + name, start, size
        start += -(-size // 512) * 512
    # A whole tar ends with empty blocks. Anything else is half a download, or two tars joined.
    if not 512 <= end - start <= 2**20 or any(os.pread(fd, end - start, start)):
        raise ValueError(f"{damaged}. Copy it again")
