"""Lists and opens the members of a zip, without keeping a Python object for each."""

import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO

import media

from .tree import is_visible, portable

_FIELDS = ("file_size", "header_offset", "compress_type", "compress_size", "CRC", "flag_bits")
_ENCRYPTED, _UTF8 = 0x1, 0x800  # among a member's flag bits


def members(path: str) -> Iterator[tuple[str, list[int]]]:
    """Each file's name, and the numbers that `open_member` needs. The first is its size."""
    try:
        with zipfile.ZipFile(path) as archive:
            listed = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise ValueError(
            "it is not a zip, or is cut short. Copy it again, or give another kind of DATA "
            "(docs/data.md)"
        ) from error
    for member in listed:
        name = member.filename
        if not member.flag_bits & _UTF8:
            with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag
                name = name.encode("cp437").decode()
        if is_visible(name := portable(name)):
            yield name, [getattr(member, field) for field in _FIELDS]


def skip_header(archive: IO[bytes], offset: int) -> int:
    """Move to the data of the member whose header is at `offset`, and return that place."""
    archive.seek(offset)
    # The local header has 30 bytes, and ends with the lengths of two fields that follow it.
    return archive.seek(sum(struct.unpack("<26xHH", archive.read(30).ljust(30))), 1)


def open_member(path: str, numbers: Sequence[int]) -> IO[bytes]:
    member = zipfile.ZipInfo("it")
    for field, value in zip(_FIELDS, numbers):
        setattr(member, field, value)
    if member.flag_bits & _ENCRYPTED:
        raise ValueError("it needs a password; unpack the zip first")
    archive = open(path, "rb")  # noqa: SIM115 (ZipExtFile closes it)
    skip_header(archive, member.header_offset)
    return zipfile.ZipExtFile(archive, "r", member, close_fileobj=True)  # type: ignore[return-value]


def read_member(path: str, numbers: Sequence[int], limit: int) -> bytes:
    with media.decoder_errors(), open_member(path, numbers) as file:
        return file.read(limit)
