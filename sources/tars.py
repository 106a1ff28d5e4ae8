"""Lists and opens the members of an uncompressed tar, in place. An inner tar is a folder."""

import io
import os
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

from .tree import is_visible, portable

_MAX_HEADER_BYTES = 2**24


def members(path: str) -> Iterator[tuple[str, list[int]]]:
    """Each file's name, size and offset."""
    with open(path, "rb", buffering=0) as file:
        yield from _members(file.fileno(), 0, os.path.getsize(path))


def open_member(path: str, numbers: Sequence[int]) -> IO[bytes]:
    return _Slice(path, numbers[1], numbers[0])  # type: ignore[return-value]


def read_member(path: str, numbers: Sequence[int], limit: int) -> bytes:
    return _read(path, min(numbers[0], limit), numbers[1])


def _read(path: str, size: int, offset: int) -> bytes:
    file = os.open(path, os.O_RDONLY)  # a fifth of the time of `open`
    try:
        return os.pread(file, size, offset)
    finally:
        os.close(file)


class _Slice(io.RawIOBase):
    """A part of a file on disk, as a file of its own."""

    def __init__(self, path: str, offset: int, size: int) -> None:
        self._path = path
        self._offset = offset
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        data = _read(self._path, size, self._offset + self._position)
        self._position += len(data)
        return data


def _members(fd: int, start: int, end: int, folder: str = "") -> Iterator[tuple[str, list[int]]]:
    """The files of the tar between two offsets.

    `tarfile` takes ten times as long, or minutes for ImageNet.
    The header's layout is that of POSIX ustar, with GNU's and pax's long names and large sizes.
    """
    damaged = f"{folder[:-1] + '.tar' if folder else 'it'} is damaged or cut short"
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
        kind = header[156:157]
        start = start + 512
        if not is_intact or not 0 <= size <= end - start:
            raise ValueError(f"{damaged}. Copy it again, and unpack it if it is compressed")
        if kind in (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME):
            text = os.pread(fd, min(size, _MAX_HEADER_BYTES), start)
            records = re.findall(rb"(?m)^[0-9]+ (path|size)=(.*)$", text)
            extended |= records if kind == tarfile.XHDTYPE else {b"path": text.rstrip(b"\0")}
        elif kind not in (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK):
            raw = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                raw = header[345:500].partition(b"\0")[0] + b"/" + raw
            name = portable(os.fsdecode(extended.get(b"path", raw)))
            extended = {}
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
                yield folder + name, [size, start]
        start += -(-size // 512) * 512
    # A whole tar ends with empty blocks. Anything else is half a download, or two tars joined.
    if not 512 <= end - start <= 2**20 or any(os.pread(fd, end - start, start)):
        raise ValueError(f"{damaged}. Copy it again")
