"""The files in a folder or a zip, at any depth, or one file alone."""

import bisect
import itertools
import math
import os
import struct
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import IO, Any

import numpy as np

from errors import UserError

_MAX_BYTES = 2**30  # more than any picture within Pillow's limit; a file is read whole before that is checked
_MEMBER_FIELDS = ("header_offset", "compress_type", "compress_size", "file_size", "CRC", "flag_bits")
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of two fields that lie before the data


class Names(Sequence[str]):
    """Strings packed into one. Reading a plain list writes reference counts, so each forked worker would copy it."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        self._text = "".join(names)
        self._bounds = np.cumsum([0, *map(len, names)])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return self._text[self._bounds[index] : self._bounds[index + 1]]

    def __iter__(self) -> Iterator[str]:
        return (self._text[start:end] for start, end in itertools.pairwise(self._bounds.tolist()))


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def portable(name: str) -> str:
    """One spelling of a path: Windows writes backslashes, and macOS takes accents apart."""
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def path_order(name: str) -> str:
    """The key by which samples are numbered: folder by folder, however the path is spelt."""
    return portable(name).replace("/", "\0")


def _is_sample(member: str) -> bool:
    parts = portable(member).split("/")
    return bool(parts[-1]) and not any(map(_hidden, parts))


def _walk(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real not in above:  # links are followed, but not round a loop
        for entry in list(os.scandir(folder)):
            if _hidden(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
            else:
                yield prefix + entry.name


class _Zip:
    """A zip's index in arrays. A ZipFile takes 0.6 kB for each member, and each worker would need its own."""

    def __init__(self, path: str) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist() if _is_sample(member.filename)}
        self.files = Names(sorted(members))
        self._members = np.array([*map(attrgetter(*_MEMBER_FIELDS), map(members.get, self.files))], np.int64)

    def member(self, file: str) -> zipfile.ZipInfo:
        member = zipfile.ZipInfo(file)
        for field, value in zip(_MEMBER_FIELDS, self._members[bisect.bisect_left(self.files, file)].tolist()):
            setattr(member, field, value)
        return member

    def open(self, member: zipfile.ZipInfo) -> IO[bytes]:
        if member.flag_bits & 1:
            raise zipfile.BadZipFile("it needs a password; unpack the zip first")
        with ExitStack() as on_failure:
            stream = on_failure.enter_context(open(self._path, "rb"))
            stream.seek(member.header_offset)
            stream.seek(sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))), 1)
            unpacked = zipfile.ZipExtFile(stream, "r", member, close_fileobj=True)  # it checks the CRC
            on_failure.pop_all()
        return unpacked  # type: ignore[return-value]


class Tree:
    """`single` says that `path` is itself a sample. Any other file is taken for a zip; `not_zip` says if it is none."""

    files: Sequence[str]

    def __init__(self, path: str, single: bool, not_zip: str) -> None:
        self._path = os.path.dirname(path) if single else path
        try:
            self._zip = _Zip(path) if os.path.isfile(path) and not single else None
            self.files = self._zip.files if self._zip else Names([os.path.basename(path)] if single else _walk(path))
        except zipfile.BadZipFile as error:
            raise UserError(f"{path} {not_zip}") from error
        except OSError as error:
            raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error

    def open(self, file: str, most: float = math.inf) -> IO[bytes]:
        """A file of more than `most` bytes, unpacked, is a ValueError."""
        path, member = os.path.join(self._path, file), self._zip.member(file) if self._zip else None
        if (size := member.file_size if member else os.path.getsize(path)) > most:
            raise ValueError(f"it has {size / 2**30:.1f} GiB, and the limit is {most / 2**30:g}; scale it down")
        return self._zip.open(member) if self._zip and member else open(path, "rb")

    def read(self, file: str, limit: int | None = None) -> bytes:
        """A whole file, or its first bytes. Whatever prevents that is a ValueError with the reason."""
        try:
            with self.open(file, math.inf if limit else _MAX_BYTES) as stream:
                return stream.read(limit or -1)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(getattr(error, "strerror", None) or str(error)) from error
