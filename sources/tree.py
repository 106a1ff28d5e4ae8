"""Lists and opens the files of a folder, at any depth. `Tree` is also the base of zips and tars."""

import heapq
import io
import itertools
import os
import posixpath
import unicodedata
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import media
from cli.console import counted, some
from errors import UserError

from .paths import expand

_IMAGE_BYTES = 2**30  # more than any image within Pillow's pixel limit needs
_TABLE_BYTES = 2**27  # about four million of NVlabs' rows
_TABLES = ("dataset.json", "metadata.csv", "metadata.jsonl")


class Names(Sequence[str]):
    """A list of strings packed into one.

    Reading a plain list writes reference counts, so each forked worker would end up with a copy.
    """

    def __init__(self, names: Iterable[str]) -> None:
        text = io.StringIO(newline="")
        self._bounds = array("q", itertools.accumulate(map(text.write, names), initial=0))
        self._text = text.getvalue()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self._bounds) - 1)[index]
        return self._text[self._bounds[index] : self._bounds[index + 1]]

    def __iter__(self) -> Iterator[str]:
        return map(self._text.__getitem__, map(slice, self._bounds, self._bounds[1:]))

    def tables(self) -> list[str]:
        """The names for which `is_table` holds. One search of the text rules most datasets out."""
        return list(filter(is_table, self)) if any(x in self._text for x in _TABLES) else []

    def portable(self) -> "Names":
        """The names in their `portable` form. Most are in it already, and are not copied."""
        is_plain = self._text.isascii() and "\\" not in self._text and "./" not in self._text
        return self if is_plain else Names(map(portable, self))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_visible(member: str) -> bool:
    """Whether an archive's member is a file, and neither it nor a folder above it is hidden."""
    parts = portable(member).split("/")
    return bool(parts[-1]) and not any(map(is_hidden, parts))


def is_table(file: str) -> bool:
    """Whether the file holds the labels or captions of other files."""
    return file.endswith(_TABLES) and posixpath.basename(portable(file)) in _TABLES


def portable(name: str) -> str:
    """The normal form of a path. Windows writes backslashes, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def path_order(name: str) -> str:
    """The sort key that numbers the samples: folder by folder, on any operating system."""
    return portable(name).replace("/", "\0")


def walk(top: str, repeats: list[str] | None = None) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file below `top`, with its relative name.

    Links are followed, but each folder is read once, by the path with the fewest links.
    The other paths to it are appended to `repeats`.
    """
    waiting, seen = [(0, "", top)], set()
    while waiting:
        links, prefix, folder = heapq.heappop(waiting)
        if (real := os.path.realpath(folder)) in seen:
            if repeats is not None:
                repeats.append(prefix[:-1])
            continue
        seen.add(real)
        try:
            entries = [entry for entry in os.scandir(real) if not is_hidden(entry.name)]
        except OSError as error:
            raise UserError(f"cannot read {folder}: {error.strerror}") from error
        for entry in entries:
            name, is_link = prefix + entry.name, entry.is_symlink()
            if os.path.isdir(entry) if is_link else entry.is_dir():  # is_dir() raises on a loop
                heapq.heappush(waiting, (links + is_link, f"{name}/", entry.path))
            else:
                yield name, entry


def in_order(files: Iterable[str]) -> Names:
    # The inner sort orders names that differ only in their Unicode form.
    return Names(sorted(sorted(files), key=path_order))


class Tree:
    """The files that a path or a pattern names, with those in its folders at any depth.

    `files` has their names relative to `folder`, in `path_order`.
    """

    def __init__(self, path: str) -> None:
        self.path, self.notes, links = path, list[str](), list[str]()
        tops = expand(path)
        if missing := [top for top in tops if not os.path.exists(top)]:
            is_link = os.path.islink(missing[0].rstrip("/"))
            problem = "is a link that leads nowhere" if is_link else "does not exist"
            raise UserError(
                f"{missing[0] or repr(path)} {problem}. Check the path. DATA is a file, a folder, "
                "a pattern such as 'shards/train-*.tar', or `demo`."
            )
        if tops == [path] and os.path.isdir(path):
            self.folder, files = path, [name for name, _ in walk(path, links)]
        else:
            self.folder, files = os.path.commonpath(list(map(os.path.dirname, tops))), []
            for top in tops:
                name = os.path.relpath(top, self.folder or ".")
                files += [f"{name}/{x}" for x, _ in walk(top)] if os.path.isdir(top) else [name]
        self.files = in_order(dict.fromkeys(files))
        if links:
            self.notes.append(
                f"{path}: skipping links to folders that are read already ({some(links, 1)})"
            )

    def location(self, file: str) -> str:
        return os.path.join(self.folder, file)

    def size(self, file: str) -> int:
        return os.path.getsize(self.location(file))

    def stream(self, file: str) -> IO[bytes]:
        """The file, seekable, and with no check of its size."""
        return open(self.location(file), "rb")

    def row(self, file: str) -> dict[str, Any]:
        """The metadata that the container stores beside a sample, by column."""
        return {}

    def column(self, name: str, files: Sequence[str]) -> list[Any]:
        """One column of `row` for many samples, with None where it is missing."""
        return [self.row(file).get(name) for file in files]

    def open(self, file: str) -> IO[bytes]:
        """Raises ValueError for an image or a table that is over its size limit."""
        size = self.size(file)
        if size > _IMAGE_BYTES and media.is_image(file):
            raise ValueError(f"it has {size / 2**30:.1f} GiB, and the limit is 1; scale it down")
        if size > _TABLE_BYTES and is_table(file):
            raise ValueError(f"it has {size / 2**20:,.0f} MiB, and the limit is 128 MiB")
        return self.stream(file)

    def read(self, file: str, limit: int = -1) -> bytes:
        """A file, or its first `limit` bytes. Any failure is a ValueError with the reason."""
        with media.decoder_errors(), self.open(file) as stream:
            return stream.read(limit)

    def signature(self, files: Iterable[str]) -> str:
        """The total and a checksum of the sizes of `files`."""
        sizes = array("q")
        for file in counted(files):
            with suppress(OSError):
                sizes.append(self.size(file))
        return f"{sum(sizes):,} bytes in files whose sizes hash to {zlib.crc32(sizes):08x}"
