"""Lists and opens the files in a folder or a zip, at any depth."""

import bisect
import heapq
import itertools
import os
import posixpath
import struct
import unicodedata
import zipfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import IO, Any

import numpy as np

import media
from errors import UserError
from runtime.console import some

_IMAGE_BYTES = 2**30  # more than any image within Pillow's pixel limit needs
_TABLE_BYTES = 2**27  # about four million of NVlabs' rows
_ZIP_FIELDS = ("header_offset", "compress_type", "compress_size", "file_size", "CRC", "flag_bits")
_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800  # among a member's flag bits


class Names(Sequence[str]):
    """A list of strings packed into one.

    Reading a plain list writes reference counts, so each forked worker would end up with a copy.
    """

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        self._text = "".join(names)
        self._bounds = array("q", itertools.accumulate(map(len, names), initial=0))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return self._text[self._bounds[index] : self._bounds[index + 1]]

    def __iter__(self) -> Iterator[str]:
        return (self._text[start:end] for start, end in itertools.pairwise(self._bounds))


def check_exists(path: str, wanted: str) -> None:
    if not os.path.exists(path):
        is_link = os.path.islink(path.rstrip("/"))
        problem = "is a link that leads nowhere, or back to itself" if is_link else "does not exist"
        raise UserError(f"{path or repr(path)} {problem}. Give {wanted}, or `demo`.")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_visible(member: str) -> bool:
    """Whether an archive's member is a file, and neither it nor a folder above it is hidden."""
    parts = portable(member).split("/")
    return bool(parts[-1]) and not any(map(is_hidden, parts))


def is_table(file: str) -> bool:
    return file.endswith(".json") and posixpath.basename(portable(file)) == "dataset.json"


def portable(name: str) -> str:
    """The normal form of a path. Windows writes backslashes, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def path_order(name: str) -> str:
    """The sort key that numbers the samples: folder by folder, on any operating system."""
    return portable(name).replace("/", "\0")


def common_folder(names: list[str]) -> str:
    """The deepest folder that holds all of `names`, with its slash, or ""."""
    folder, slash, _ = posixpath.commonprefix(names).rpartition("/")
    return folder + slash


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


def _member_name(member: zipfile.ZipInfo) -> str:
    if not member.flag_bits & _ZIP_UTF8:
        with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag
            return member.filename.encode("cp437").decode()
    return member.filename


class _Zip:
    """A zip's index, in arrays. A ZipFile takes 0.6 kB for each member, in every worker."""

    def __init__(self, path: str) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            listed = [(_member_name(x), x) for x in archive.infolist() if is_visible(x.filename)]
        members, counts = dict(listed), Counter(name for name, _ in listed)
        self.repeats = [name for name, count in counts.items() if count > 1]
        self.files = Names(sorted(members))
        fields = attrgetter(*_ZIP_FIELDS)
        self._members = np.array([fields(members[name]) for name in self.files], np.int64)

    def member(self, file: str) -> zipfile.ZipInfo:
        member, values = zipfile.ZipInfo(file), self._members[bisect.bisect_left(self.files, file)]
        for field, value in zip(_ZIP_FIELDS, values.tolist()):
            setattr(member, field, value)
        return member

    def open(self, member: zipfile.ZipInfo) -> Any:
        if member.flag_bits & _ZIP_ENCRYPTED:
            raise zipfile.BadZipFile("it needs a password; unpack the zip first")
        stream = open(self._path, "rb")  # noqa: SIM115 (ZipExtFile closes it)
        # The local header has 30 bytes, and ends with the lengths of two fields that follow it.
        stream.seek(member.header_offset)
        stream.seek(sum(struct.unpack("<26xHH", stream.read(30).ljust(30))), os.SEEK_CUR)
        return zipfile.ZipExtFile(stream, "r", member, close_fileobj=True)  # it checks the CRC


class Tree:
    """The files of a folder or a zip, or with `single` the one file at `path`.

    `not_zip` ends the error message for a file that is not a zip.
    """

    def __init__(self, path: str, single: bool, not_zip: str) -> None:
        self.path, self._folder = path, os.path.dirname(path) if single else path
        self.notes, links = list[str](), list[str]()
        try:
            self._zip = _Zip(path) if os.path.isfile(path) and not single else None
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
            raise UserError(f"{path} {not_zip}") from error
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from error
        names = [os.path.basename(path)] if single else (name for name, _ in walk(path, links))
        self.files = self._zip.files if self._zip else Names(names)
        if links:
            self.notes.append(
                f"{path}: skipping links to folders that are read already ({some(links, 1)})"
            )
        if self._zip and self._zip.repeats:
            self.notes.append(
                f"{path} has several files under one name ({some(self._zip.repeats, 1)}), and "
                "only the last is read. Pack it again with a name for each."
            )

    def open(self, file: str) -> IO[bytes]:
        """Raises ValueError for an image or a table that is over its size limit."""
        path, member = os.path.join(self._folder, file), self._zip and self._zip.member(file)
        size = member.file_size if member else os.path.getsize(path)
        if size > _IMAGE_BYTES and media.is_image(file):
            raise ValueError(f"it has {size / 2**30:.1f} GiB, and the limit is 1; scale it down")
        if size > _TABLE_BYTES and is_table(file):
            raise ValueError(f"it has {size / 2**20:,.0f} MiB, and the limit is 128 MiB")
        return self._zip.open(member) if self._zip and member else open(path, "rb")

    def read(self, file: str, limit: int = -1) -> bytes:
        """A file, or its first `limit` bytes. Any failure is a ValueError with the reason."""
        try:
            with self.open(file) as stream:
                return stream.read(limit)
        except MemoryError:
            raise
        except Exception as error:  # each of zip's compression methods has its own exception
            reason = getattr(error, "strerror", None) or str(error) or "it is cut short"
            raise ValueError(reason) from error
