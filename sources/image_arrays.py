"""Reads images from .npy or .npz arrays, such as ADM's reference batches, one at a time."""

import bisect
import functools
import io
import itertools
import math
import os
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np

import media
from cli.outputs import cache_folder
from errors import UserError, as_user_error

from .base import numbered
from .disk_cache import cached_file, make_room
from .table import Table
from .tree import Tree
from .zips import skip_header

_MAX_UNPACKED = 2**36  # 64 GiB, for a compressed .npz; 50,000 images of 512 px take 37
_MAX_COLUMN_BYTES = 2**28
_CHANNELS = (1, 3, 4)
_LAYOUTS = "[N, H, W], [N, H, W, C] or [N, C, H, W], with C of 1, 3 or 4"


class _Array(NamedTuple):
    path: str
    member: str  # in an .npz
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int  # of the values, in the file or else in the unpacked member
    packed: int = 0  # the size of a compressed member


def _arrays(path: str) -> dict[str, _Array]:
    if path.lower().endswith(".npy"):
        with open(path, "rb") as file:
            return {"arr_0": _Array(path, "", *_header(file, os.path.getsize(path)))}
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an .npz, or is cut short. Copy it again")
    arrays = {}
    with zipfile.ZipFile(path) as archive, open(path, "rb") as whole:
        for member in (x for x in archive.infolist() if x.filename.endswith(".npy")):
            with archive.open(member) as stream:
                array = _Array(path, member.filename, *_header(stream, member.file_size))
            if member.compress_type == zipfile.ZIP_STORED:
                array = array._replace(
                    offset=array.offset + skip_header(whole, member.header_offset)
                )
            elif member.file_size > _MAX_UNPACKED:
                raise ValueError("it unpacks to more than the limit of 64 GiB. Use np.savez")
            else:
                array = array._replace(packed=member.file_size)
            arrays[member.filename.removesuffix(".npy")] = array
    return arrays


def _unpack(array: _Array, cache: BinaryIO) -> None:
    with zipfile.ZipFile(array.path) as archive, archive.open(array.member) as file:
        shutil.copyfileobj(file, cache)


class ImageArrays(Table):
    """Each array is a column. Several files are the parts of one table."""

    def __init__(self, tree: Tree, files: list[str]) -> None:
        super().__init__(tree)
        self._parts = []
        for path in map(tree.location, files):
            with as_user_error(f"cannot read {path}"), media.decoder_errors():
                self._parts.append(_arrays(path))
            if self._parts[-1].keys() != self._parts[0].keys():
                raise UserError(
                    f"{path} has other arrays than {files[0]}. Give one dataset's files."
                )
        first = self._parts[0]
        self.image_columns = [x for x in first if len(first[x].shape) > 2 or not first[x].member]
        self.columns = [x for x in first if x not in self.image_columns]
        if not self.image_columns:
            raise UserError(
                f"{self.path}: none of its arrays ({', '.join(first)}) holds images: {_LAYOUTS}."
            )
        self._starts = {
            name: list(itertools.accumulate((x[name].shape[0] for x in self._parts), initial=0))
            for name in self.image_columns
        }
        if packed := sum(part[name].packed for part in self._parts for name in self.image_columns):
            make_room(list(map(tree.location, files)), packed)
            self.notes.append(f"{self.path} is compressed, so it is cached in {cache_folder()}")

    def _rows(self, column: str) -> tuple[int, Sequence[int]]:
        for array in (part[column] for part in self._parts):
            sides = array.shape[1:]
            has_channels = len(sides) == 3 and (sides[0] in _CHANNELS or sides[2] in _CHANNELS)
            is_grey = len(sides) == 2 and sides[1] > 4  # or it is one image with its channels
            if is_grey and len(self._parts) > 1:
                is_grey = any(x[column].shape[0] not in _CHANNELS for x in self._parts)
            if not (has_channels or is_grey) or 0 in array.shape:
                raise UserError(
                    f"{array.path} has the shape {list(array.shape)}. Save it as {_LAYOUTS}."
                )
            with as_user_error(f"cannot read {array.path}"), media.decoder_errors():
                media.check_pixels(*sorted(sides)[-2:])
        return self._starts[column][-1], ()

    def _name(self, column: str, row: int) -> str:
        return f"{numbered(row, self._starts[column][-1])}.png"

    def _read(self, column: str, row: int) -> bytes:
        """The image as an uncompressed file."""
        part = bisect.bisect(self._starts[column], row) - 1
        array = self._parts[part][column]
        count = math.prod(array.shape[1:])
        offset = array.offset + (row - self._starts[column][part]) * count * array.dtype.itemsize
        with media.decoder_errors():
            file: str | Path = array.path
            if array.packed:
                file = cached_file(array.path, array.member, functools.partial(_unpack, array))
            pixels = np.fromfile(file, array.dtype, count, offset=offset).reshape(array.shape[1:])
            if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
                pixels = pixels.transpose(1, 2, 0)
            channels = np.atleast_3d(pixels).shape[2]
            image = media.from_array(pixels, channels, self._options.range)
        image.save(encoded := io.BytesIO(), "TGA" if channels == 4 else "PPM")
        return encoded.getvalue()

    @functools.cache  # noqa: B019
    def _cells(self, column: str) -> list[object]:
        cells = []
        for array in (part[column] for part in self._parts):
            with as_user_error(f"cannot read {array.path}"), media.decoder_errors():
                if math.prod(array.shape) * array.dtype.itemsize > _MAX_COLUMN_BYTES:
                    raise ValueError(f"its {column} is over the limit of 256 MiB")
                with np.load(array.path, allow_pickle=False) as arrays:
                    values = np.atleast_1d(arrays[column])
            cells += (values[:, 0] if values.shape[1:] == (1,) else values).tolist()
        return cells

    def index_text(self) -> list[str]:
        shape = [len(self), *self._parts[0][self.image_column].shape[1:]]
        return [f"{shape} {self.labels.tolist()}"]


def _header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype, int]:
    """The shape, type and offset of the values in a .npy file of `size` bytes."""
    major, _ = np.lib.format.read_magic(file)
    read = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    shape, is_fortran, dtype = read(file)
    if len(shape) > 2 and (is_fortran or dtype.kind not in "biuf"):
        raise ValueError("it is not an array of numbers in C order. Use np.ascontiguousarray")
    if not dtype.hasobject and file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError("it is cut short. Copy it again")
    return shape, dtype, file.tell()
