"""The files in a folder or a zip, at any depth, or one file alone."""

import bisect
import heapq
import itertools
import os
import posixpath
import struct
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from operator import attrgetter
from typing import IO, Any

import numpy as np

import media
from errors import UserError

_IMAGE_BYTES = (
    2**30
)  # more than any image within Pillow's limit; a file is read whole before that is checked
_TABLE_BYTES = 2**27  # four million of NVlabs' rows, which take several times that to parse
_UTF8 = 0x800  # among a member's flags
_MEMBER_FIELDS = (
    "header_offset",
    "compress_type",
    "compress_size",
    "file_size",
    "CRC",
    "flag_bits",
)
_LOCAL_HEADER = struct.Struct(
    "<26xHH"
)  # it ends with the lengths of two fields that lie before the data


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


def check_exists(path: str, wanted: str) -> None:
    if not os.path.exists(path):
        is_link = os.path.islink(path.rstrip("/"))
        problem = "is a link that leads nowhere, or back to itself" if is_link else "does not exist"
        raise UserError(f"{path or repr(path)} {problem}. Give {wanted}, or `demo`.")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def portable(name: str) -> str:
    """One spelling of a path: Windows writes backslashes, and macOS takes accents apart."""
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def path_order(name: str) -> str:
    """The key by which samples are numbered: folder by folder, however the path is spelt."""
    return portable(name).replace("/", "\0")


def common_folder(names: list[str]) -> str:
    """The folder, with its slash, that holds them all. A zip of a folder has that folder's name before everything."""
    folder, slash, _ = posixpath.commonprefix(names).rpartition("/")
    return folder + slash


def is_table(file: str) -> bool:
    return file.endswith(".json") and posixpath.basename(portable(file)) == "dataset.json"


def is_visible(member: str) -> bool:
    parts = portable(member).split("/")
    return bool(parts[-1]) and not any(map(is_hidden, parts))


def walk(top: str, repeats: list[str] | None = None) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file and its name. A folder is read once, by the way with the fewest links; `repeats` gets the others."""
    waiting, seen = [(0, "", top)], set()
    while waiting:
        links, prefix, folder = heapq.heappop(waiting)
        if (real := os.path.realpath(folder)) in seen:
            if repeats is not None:
                repeats.append(prefix[:-1])
            continue
        seen.add(real)
        for entry in [entry for entry in os.scandir(real) if not is_hidden(entry.name)]:
            if (
                os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            ):  # the latter fails on a loop
                heapq.heappush(
                    waiting, (links + entry.is_symlink(), f"{prefix}{entry.name}/", entry.path)
                )
            else:
                yield prefix + entry.name, entry


def _member_name(member: zipfile.ZipInfo) -> str:
    if not member.flag_bits & _UTF8:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            return member.filename.encode("cp437").decode()
    return member.filename


def _and_more(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


class _Zip:
    """A zip's index in arrays. A ZipFile takes 0.6 kB for each member, and each worker would need its own."""

    def __init__(self, path: str) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            listed = [
                (_member_name(member), member)
                for member in archive.infolist()
                if is_visible(member.filename)
            ]
        members = dict(listed)
        self.repeats = [
            name for name, count in Counter(name for name, _ in listed).items() if count > 1
        ]
        self.files = Names(sorted(members))
        self._members = np.array(
            [*map(attrgetter(*_MEMBER_FIELDS), map(members.get, self.files))], np.int64
        )

    def member(self, file: str) -> zipfile.ZipInfo:
        member = zipfile.ZipInfo(file)
        for field, value in zip(
            _MEMBER_FIELDS, self._members[bisect.bisect_left(self.files, file)].tolist()
        ):
            setattr(member, field, value)
        return member

    def open(self, member: zipfile.ZipInfo) -> IO[bytes]:
        if member.flag_bits & 1:
            raise zipfile.BadZipFile("it needs a password; unpack the zip first")
        with ExitStack() as on_failure:
            stream = on_failure.enter_context(open(self._path, "rb"))
            stream.seek(member.header_offset)
            stream.seek(
                sum(
                    _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
                ),
                1,
            )
            unpacked = zipfile.ZipExtFile(
                stream, "r", member, close_fileobj=True
            )  # it checks the CRC
            on_failure.pop_all()
        return unpacked  # type: ignore[return-value]


class Tree:
    """`single` says that `path` is itself a sample. Any other file is taken for a zip; `not_zip` says if it is none."""

    files: Sequence[str]

    def __init__(self, path: str, single: bool, not_zip: str) -> None:
        self.path, self._folder = path, os.path.dirname(path) if single else path
        self.notes: list[str] = []
        links: list[str] = []
        try:
            self._zip = _Zip(path) if os.path.isfile(path) and not single else None
            names = [os.path.basename(path)] if single else (name for name, _ in walk(path, links))
            self.files = self._zip.files if self._zip else Names(names)
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
            raise UserError(f"{path} {not_zip}") from error
        except OSError as error:
            raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error
        if links:
            self.notes.append(
                f"{path}: passing over links to folders that are read already ({_and_more(links)})"
            )
        if self._zip and self._zip.repeats:
            self.notes.append(
                f"{path} has several files under one name ({_and_more(self._zip.repeats)}), of which only the last is "
                "read. Pack it again with a name for each."
            )

    def open(self, file: str) -> IO[bytes]:
        """An image or a dataset.json that is past its limit, unpacked, is a ValueError."""
        path, member = (
            os.path.join(self._folder, file),
            self._zip.member(file) if self._zip else None,
        )
        size = member.file_size if member else os.path.getsize(path)
        if size > _IMAGE_BYTES and media.is_image(file):
            raise ValueError(
                f"it has {size / 2**30:.1f} GiB, and the limit is {_IMAGE_BYTES >> 30}; scale it down"
            )
        if size > _TABLE_BYTES and is_table(file):
            raise ValueError(
                f"it has {size / 2**20:,.0f} MiB, and the limit is {_TABLE_BYTES >> 20} MiB"
            )
        return self._zip.open(member) if self._zip and member else open(path, "rb")

    def read(self, file: str, limit: int = -1) -> bytes:
        """A whole file, or its first bytes. Whatever prevents that is a ValueError with the reason."""
        try:
            with self.open(file) as stream:
                return stream.read(limit)
        except MemoryError:
            raise
        except Exception as error:  # each of a zip's ways of packing has its own kind
            raise ValueError(
                getattr(error, "strerror", None) or str(error) or "it is cut short"
            ) from error
