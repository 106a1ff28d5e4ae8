"""Reads images from a .npy or .npz array, such as ADM's reference batches, one at a time."""

import io
import math
import os
import shutil
import zipfile
from typing import IO, Any, BinaryIO

import numpy as np

import media
from cli.outputs import cache_folder
from errors import UserError, as_user_error

from .base import Source
from .columns import choose_column
from .disk_cache import cached_file
from .labels import from_column
from .options import ReadOptions
from .zips import Zip

_MAX_UNPACKED = 2**36  # 64 GiB, for a compressed .npz; 50,000 images of 512 px take 37
_MAX_LABEL_BYTES = 2**28
_LAYOUTS = "[N, H, W], [N, H, W, C] or [N, C, H, W], with C of 1, 3 or 4"


class ImageArray(Source):
    def __init__(self, path: str, need_labels: bool | None, options: ReadOptions) -> None:
        self.path, self._file, self._range = path, path, options.range
        with as_user_error(f"cannot read {path}"), media.decoder_errors():
            if path.lower().endswith(".npz"):
                self._open_npz(need_labels, options)
            else:
                with open(path, "rb") as file:
                    self._shape, self._dtype, self._offset = _header(file, os.path.getsize(path))
        sides = self._shape[1:]
        self._channels_first = len(sides) == 3 and sides[2] not in (1, 3, 4)
        channels = 1 if len(sides) < 3 else sides[0 if self._channels_first else 2]
        is_one_image = len(sides) == 2 and sides[1] <= 4
        if (
            len(sides) not in (2, 3)
            or channels not in (1, 3, 4)
            or is_one_image
            or 0 in self._shape
        ):
            raise UserError(f"{path} has the shape {list(self._shape)}. Save it as {_LAYOUTS}.")
        self._channels = channels
        with as_user_error(f"cannot read {path}"), media.decoder_errors():
            media.check_pixels(*(sides[1:] if self._channels_first else sides[:2]))

    def _open_npz(self, need_labels: bool | None, options: ReadOptions) -> None:
        archive, headers = Zip(self.path), {}
        for member in (name for name in archive.files if name.endswith(".npy")):
            with archive.stream(member) as file:
                headers[member.removesuffix(".npy")] = _header(file, archive.size(member))
        stacks = [name for name, (shape, *_) in headers.items() if len(shape) > 2]
        name = choose_column(self.path, "image", list(headers), options.image_column, stacks)
        if not name:
            raise ValueError(f"none of its arrays ({', '.join(headers)}) holds images: {_LAYOUTS}")
        member, (self._shape, self._dtype, self._offset) = f"{name}.npy", headers[name]

        def unpack(cache: BinaryIO) -> None:
            with archive.stream(member) as file:
                shutil.copyfileobj(file, cache)

        if archive.member(member).compress_type == zipfile.ZIP_STORED:
            with open(self.path, "rb") as file:
                self._offset += archive.seek(file, member)
        elif archive.size(member) > _MAX_UNPACKED:
            raise ValueError("it unpacks to more than the limit of 64 GiB. Save it with np.savez")
        else:
            self._file = str(cached_file(self.path, member, unpack))
            self.notes = [f"{self.path} is compressed, so it is cached in {cache_folder()}"]

        if need_labels is False:
            return
        if label := choose_column(self.path, "label", list(headers), options.label_column):
            if (
                headers[label][0][:1] != self._shape[:1]
                or archive.size(f"{label}.npy") > _MAX_LABEL_BYTES
            ):
                raise ValueError(
                    f"{label} is not one label for each image, in at most 256 MiB. "
                    "Choose another --label_column, or none"
                )
            with archive.stream(f"{label}.npy") as file:
                values = np.lib.format.read_array(file, allow_pickle=False)
            values = values[:, 0] if values.shape[1:] == (1,) else values
            self.labels, self.classes = from_column(values.tolist(), self.name)

    def __len__(self) -> int:
        return self._shape[0]

    def name(self, index: int) -> str:
        return f"{index:0{max(6, len(str(len(self) - 1)))}d}.png"

    def read(self, index: int) -> bytes:
        """The image as an uncompressed file."""
        count = math.prod(self._shape[1:])
        offset = self._offset + index * count * self._dtype.itemsize
        with media.decoder_errors():
            pixels = np.fromfile(self._file, self._dtype, count, offset=offset)
            pixels = pixels.reshape(self._shape[1:])
            pixels = pixels.transpose(1, 2, 0) if self._channels_first else pixels
            image = media.from_array(pixels, self._channels, self._range)
        image.save(file := io.BytesIO(), "TGA" if self._channels == 4 else "PPM")
        return file.getvalue()

    def index_text(self) -> list[str]:
        return [f"{list(self._shape)} {self.labels.tolist()}"]


def _header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], Any, int]:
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
