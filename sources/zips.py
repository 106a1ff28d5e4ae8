"""Reads the files in a zip without keeping a Python object for each."""

import bisect
import struct
import zipfile
from collections import Counter
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from cli.console import some
from errors import UserError

from .tree import Names, Tree, in_order, is_visible

_FIELDS = ("header_offset", "compress_type", "compress_size", "file_size", "CRC", "flag_bits")
_ENCRYPTED, _UTF8 = 0x1, 0x800  # among a member's flag bits


class Zip(Tree):
    """The index is held in arrays. A ZipFile takes 0.6 kB for each member, in every worker."""

    def __init__(self, path: str) -> None:
        self.path, self.notes, self._archive = path, [], path
        try:
            with zipfile.ZipFile(path) as archive:
                listed = [(_name(x), x) for x in archive.infolist() if is_visible(x.filename)]
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
            raise UserError(
                f"{path} is not a zip, or is cut short. Copy it again, or give another kind of "
                "DATA (docs/data.md)."
            ) from error
        members, fields = dict(listed), attrgetter(*_FIELDS)
        self.files, self._names = in_order(members), Names(sorted(members))
        self._members = np.array([fields(members[name]) for name in self._names], np.int64)
        if repeats := [name for name, count in Counter(x for x, _ in listed).items() if count > 1]:
            self.notes.append(
                f"{path} has several files under one name ({some(repeats, 1)}), and only the last "
                "is read. Pack it again with a name for each."
            )
        self._last = zipfile.ZipInfo("")

    def member(self, file: str) -> zipfile.ZipInfo:
        if (member := self._last).orig_filename != file:  # `open` asks twice
            member = zipfile.ZipInfo(file)
            values = self._members[bisect.bisect_left(self._names, file)].tolist()
            for field, value in zip(_FIELDS, values):
                setattr(member, field, value)
            self._last = member
        return member

    def size(self, file: str) -> int:
        return self.member(file).file_size

    def seek(self, archive: Any, file: str) -> int:
        """Move the open zip to where the file's data starts, and return that offset."""
        archive.seek(self.member(file).header_offset)
        # The local header has 30 bytes, and ends with the lengths of two fields that follow it.
        return archive.seek(sum(struct.unpack("<26xHH", archive.read(30).ljust(30))), 1)

    def stream(self, file: str) -> Any:
        if (member := self.member(file)).flag_bits & _ENCRYPTED:
            raise ValueError("it needs a password; unpack the zip first")
        archive = open(self._archive, "rb")  # noqa: SIM115 (ZipExtFile closes it)
        self.seek(archive, file)
        return zipfile.ZipExtFile(archive, "r", member, close_fileobj=True)  # it checks the CRC


def _name(member: zipfile.ZipInfo) -> str:
    if not member.flag_bits & _UTF8:
        with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag
            return member.filename.encode("cp437").decode()
    return member.filename
