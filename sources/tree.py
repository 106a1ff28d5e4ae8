"""Lists and opens the files of a folder, at any depth. `Tree` is also the base of `Archives`."""

import bisect
import functools
import heapq
import io
import itertools
import json
import os
import posixpath
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

import media
from cli.console import some, with_progress
from errors import UserError

from .paths import expand

_IMAGE_BYTES = 2**30  # more than any image within Pillow's pixel limit needs
_TABLE_BYTES = 2**27  # about four million of NVlabs' rows
_TABLES = ("dataset.json", "metadata.csv", "metadata.jsonl", "metadata.parquet")
_SIDECARS = (".json", ".cls", ".txt", ".caption")  # files that describe the sample of their stem
_SIDECAR_BYTES = 2**24
_MAX_FIELDS = 32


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

    def __getitem__(self, index: Any) -> str:
        index = range(len(self._bounds) - 1)[index]
        return self._text[self._bounds[index] : self._bounds[index + 1]]

    def __iter__(self) -> Iterator[str]:
        return map(self._text.__getitem__, map(slice, self._bounds, self._bounds[1:]))

    @functools.cached_property
    def folders(self) -> set[str]:
        """The folder of each name, with its slash."""
        return {name[: name.rfind("/") + 1] for name in self}

    def empty(self) -> Sequence[int]:
        """The indices of the empty strings."""
        bounds = np.asarray(self._bounds)
        return np.flatnonzero(bounds[1:] == bounds[:-1]).tolist()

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
    """Whether this portable name is a file's, and neither it nor a folder above it is hidden."""
    return not ("/." in (path := f"/{member}/") or "/__MACOSX/" in path or path.endswith("//"))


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
    waiting = [(0, "", top)]
    seen = set()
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
            name = prefix + entry.name
            is_link = entry.is_symlink()
            if os.path.isdir(entry) if is_link else entry.is_dir():  # is_dir() raises on a loop
                heapq.heappush(waiting, (links + is_link, f"{name}/", entry.path))
            else:
                yield name, entry


def in_order(files: Iterable[str]) -> list[str]:
    # The inner sort orders names that differ only in their Unicode form.
    return sorted(sorted(files), key=path_order)


def stem_of(name: str) -> str:
    dot = name.rfind(".")
    return name[:dot] if dot > name.rfind("/") else name


def is_sidecar(name: str) -> bool:
    return name.lower().endswith(_SIDECARS) and not is_table(name)


def attach_sidecars(
    names: list[str], key_of: Callable[[str], str] = stem_of
) -> tuple[list[str], dict[str, list[str]]]:
    """The files that are not another's sidecar, and for each field each one's sidecar, or "".

    `a.txt` and `a.jpg.txt` are the field `txt` of `a.jpg`, and `a.en.txt` is its field `en.txt`.
    """
    if not (sidecars := list(filter(is_sidecar, names))):
        return names, {}
    mains = set(names).difference(sidecars)
    keys = {name: (name, stem_of(name), key_of(name)) for name in mains}
    bases = set(itertools.chain.from_iterable(keys.values()))
    fields: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sidecars:
        base = stem_of(name)
        while base not in bases and base != stem_of(base):
            base = stem_of(base)
        if base in bases:
            fields[name[len(base) + 1 :].lower()][base] = name
        else:
            keys[name] = ("", "", "")
    files = [name for name in names if name in keys]
    commonest = sorted(fields.items(), key=lambda item: -len(item[1]))[:_MAX_FIELDS]
    return files, {
        field: [
            own.get(a) or own.get(b) or own.get(c, "") for a, b, c in map(keys.__getitem__, files)
        ]
        for field, own in commonest
    }


class Tree:
    """The files that a path or a pattern names, with those in its folders at any depth.

    `files` has their names relative to `folder`, in `path_order`. It leaves out the `tables`, and
    the sidecars, which are the `row` of the file that they describe.
    """

    in_split = False  # whether --split has chosen among its folders
    has_fields = False  # whether several of `files` can be one sample, as in a shard

    def __init__(self, path: str) -> None:
        self.path = path
        self.notes: list[str] = []
        links: list[str] = []
        tops = expand(path)
        if missing := [top for top in tops if not os.path.exists(top)]:
            is_link = os.path.islink(missing[0].rstrip("/"))
            problem = "is a link that leads nowhere" if is_link else "does not exist"
            raise UserError(
                f"{missing[0] or repr(path)} {problem}. Check the path. DATA is a file, a folder, "
                "a pattern such as 'shards/train-*.tar', or `demo`."
            )
        if tops == [path] and os.path.isdir(path):
            self.folder = path
            files = [name for name, _ in walk(path, links)]
        else:
            self.folder = os.path.commonpath(list(map(os.path.dirname, tops)))
            files = []
            for top in tops:
                name = os.path.relpath(top, self.folder or ".")
                files += [f"{name}/{x}" for x, _ in walk(top)] if os.path.isdir(top) else [name]
        self.list_files(files)
        if links:
            self.notes.append(
                f"{path}: skipping links to folders that are read already ({some(links, 1)})"
            )

    def list_files(self, names: Iterable[str]) -> None:
        files, sidecars = attach_sidecars(in_order(set(names)))
        self._sidecars = {field: Names(own) for field, own in sidecars.items()}
        self._set_names(Names(files))

    def _set_names(self, names: Names) -> None:
        self.files = self._names = names
        self.guess = 0  # at the number of the file that is asked for next, to save a search
        self.tables: dict[str, Tree] = dict.fromkeys(names.tables(), self)  # and who has each
        if self.tables:
            self.keep(lambda file: file not in self.tables)

    def keep(self, wanted: Callable[[str], bool]) -> None:
        self.files = Names(filter(wanted, self.files))

    def _find(self, file: str) -> int:
        """The file's number, or -1."""
        for index in (self.guess, self.guess + 1):
            if index < len(self._names) and self._names[index] == file:
                break
        else:
            index = bisect.bisect_left(self._names, path_order(file), key=path_order)
            if index == len(self._names) or self._names[index] != file:
                return -1
        self.guess = index
        return index

    def location(self, file: str) -> str:
        return os.path.join(self.folder, file)

    def size(self, file: str) -> int:
        return os.path.getsize(self.location(file))

    def sizes(self, files: Sequence[str]) -> np.ndarray:
        """The size of each file, or -1 if it cannot be had."""
        sizes = np.full(len(files), -1)
        numbered = enumerate(files)
        for _ in with_progress(range(0, len(files), 1024)):
            for index, file in itertools.islice(numbered, 1024):
                try:  # noqa: SIM105 (`suppress` would take as long as the call)
                    sizes[index] = self.size(file)
                except OSError:
                    pass
        return sizes

    def stream(self, file: str) -> IO[bytes]:
        """The file, seekable, and with no check of its size."""
        return open(self.location(file), "rb")

    def key(self, file: str) -> str:
        """What the files of one sample share."""
        return file

    @property
    def fields(self) -> list[str]:
        """The kinds of sidecar that it has, such as `txt`."""
        return list(self._sidecars)

    def _read_sidecar(self, index: int, field: str, limit: int) -> bytes | None:
        return self.read(name, limit) if (name := self._sidecars[field][index]) else None

    def row(self, file: str, column: str = "") -> dict[str, object]:
        """The file's sidecars as cells. If `column` is a sidecar's field, only that is read."""
        return self._row(index, column) if (index := self._find(file)) >= 0 else {}

    def _row(self, index: int, column: str) -> dict[str, object]:
        cells: dict[str, object] = {}
        for field in [column] if column in self.fields else self.fields:
            try:
                if (data := self._read_sidecar(index, field, _SIDECAR_BYTES)) is None:
                    continue
                if len(data) == _SIDECAR_BYTES:
                    raise ValueError("it is over the limit of 16 MiB")
                text = data.decode(json.detect_encoding(data)).strip()
                value = json.loads(text) if field.endswith("json") else text
            except (OSError, ValueError, RecursionError) as error:
                raise UserError(
                    f"cannot read {stem_of(self._names[index])}.{field} in {self.path}: {error}. "
                    "Correct it, and save it as UTF-8. Or give --label_column none "
                    "--caption_column none."
                ) from error
            cells |= value if isinstance(value, dict) else {field: value}
        return cells

    def column(self, name: str, files: Sequence[str]) -> list[object]:
        """One column of `row` for many samples, with None where it is missing."""
        return [self.row(file, name).get(name) for file in with_progress(files)]

    def open(self, file: str) -> IO[bytes]:
        """Raises ValueError for an image or a table that is over its size limit."""
        size = self.size(file)
        if size > _IMAGE_BYTES and media.is_image(file):
            raise ValueError(f"it has {size / 2**30:.1f} GiB, and the limit is 1; scale it down")
        if size > _TABLE_BYTES and file in self.tables:
            raise ValueError(f"it has {size / 2**20:,.0f} MiB, and the limit is 128 MiB")
        return self.stream(file)

    def read(self, file: str, limit: int = -1) -> bytes:
        """A file, or its first `limit` bytes. Any failure is a ValueError with the reason."""
        with media.decoder_errors(), self.open(file) as stream:
            return stream.read(limit)
