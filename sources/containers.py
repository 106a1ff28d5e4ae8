"""Whether a movie file is shorter than its own structure says. FFmpeg plays what is left of most, with no error."""

import struct
from typing import IO

_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_SEGMENT = 0x08538067  # the Matroska element that holds the whole movie, without its marker bit


def is_cut(file: IO[bytes], kind: str, size: int) -> bool:
    """`kind` is FFmpeg's name for the container, and `size` the file's length."""
    ends = {
        "avi": _avi_end,
        "matroska,webm": _matroska_end,
        "asf": _asf_end,
        "mpegts": _ts_end,
        "ogg": _ogg_end,
    }
    return kind in ends and ends[kind](file, size) > size


def _avi_end(file: IO[bytes], size: int) -> int:
    end = 0
    while end + 8 <= size:  # a long AVI has a chunk for each GiB
        file.seek(end)
        name, length = struct.unpack("<4sI", file.read(8))
        if name != b"RIFF" or length in (
            0,
            2**32 - 1,
        ):  # one that was written to a pipe states no length
            break
        end += 8 + length
    return end


def _matroska_end(file: IO[bytes], size: int) -> int:
    def number() -> int | None:
        """Its leading zeros count its further bytes. None is "unknown", as a live recording's lengths are."""
        first = file.read(1) or b"\x80"
        width = 9 - first[0].bit_length()
        mask = 2 ** (7 * width) - 1
        value = int.from_bytes(first + file.read(width - 1), "big") & mask
        return None if value == mask else value

    while file.tell() < size:
        name, length = number(), number()
        end = file.tell() + (length or 0)  # an element of unknown length is entered
        if end > size or not name or (name == _SEGMENT and length):
            return end
        file.seek(end)
    return size


def _asf_end(file: IO[bytes], size: int) -> int:
    properties = file.read(2**16).partition(_ASF_FILE_PROPERTIES)[2]
    is_live = int.from_bytes(properties[72:76], "little") & 1
    return 0 if is_live else int.from_bytes(properties[24:32], "little")


def _ogg_end(file: IO[bytes], size: int) -> int:
    """The last page's header has a flag that says so, and the lengths of the page's parts."""
    file.seek(max(0, size - 2**16))
    page = b"OggS" + file.read().rpartition(b"OggS")[2]
    if len(page) < 27 or not page[5] & 4:
        return size + 1
    return size - len(page) + 27 + page[26] + sum(page[27 : 27 + page[26]])


def _ts_end(file: IO[bytes], size: int) -> int:
    """A transport stream is a row of equal packets, each with the byte 0x47 at a fixed place."""
    head = file.read(4096)
    for length, place in ((188, 0), (192, 4), (204, 0)):
        if set(head[place::length]) == {0x47}:
            return size + -size % length
    return size
