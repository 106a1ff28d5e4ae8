"""CIFAR-10, MNIST and Fashion-MNIST, as they are downloaded. They are small, and are held in memory."""

import functools
import gzip
import io
import math
import os
import posixpath
import re
import struct
import tarfile
import zlib
from contextlib import suppress
from typing import Any

import numpy as np

from errors import UserError, as_user_error
from model.importers.unpickle import unpickle

from .base import Source
from .labels import class_numbers

_MAX_BYTES = 2**28  # unpacked; CIFAR-10 has 178 MiB
_MNIST = re.compile(r"images([-.])idx3(-ubyte(?:\.gz)?)$")
_TARS = (".tar.gz", ".tgz")
_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
_ONLY_CIFAR = (
    "Of tar files only cifar-10-python.tar.gz is read; unpack any other, and give its folder."
)


def is_archive(path: str) -> bool:
    return os.path.isfile(path) and (path.lower().endswith(_TARS) or bool(_MNIST.search(path)))


class Archive(Source):
    def __init__(self, path: str, need_labels: bool | None) -> None:
        self.path, self._labels = path, np.zeros(0, np.int64)
        self._read_mnist(need_labels) if _MNIST.search(path) else self._read_cifar()

    def _read_mnist(self, need_labels: bool | None) -> None:
        self._pixels = _idx(self.path, 3)[..., None]
        if self._pixels.shape[1:3] == (28, 28):  # to a power of two, on black, as NVlabs' tool does
            self._pixels = np.pad(self._pixels, [(0, 0), (2, 2), (2, 2), (0, 0)])
        beside = _MNIST.sub(r"labels\1idx1\2", self.path)
        try:
            if not os.path.exists(beside):
                raise UserError(
                    f"{self.path} has its labels in {beside}, which is missing. Download that too."
                )
            if len(labels := _idx(beside, 1)) != len(self):
                raise UserError(
                    f"{beside} has {len(labels):,} labels for {len(self):,} images. Download both again."
                )
            self._labels, self.classes = labels, class_numbers(int(labels.max()) + 1)
        except UserError as error:
            if need_labels or (need_labels is None and os.path.exists(beside)):
                raise
            self.notes = [f"{error} Labels are unused here."]

    def _read_cifar(self) -> None:
        try:
            with tarfile.open(fileobj=io.BytesIO(_unpacked(self.path)), mode="r:") as tar:
                members = {
                    posixpath.basename(x.name): x for x in tar if x.isreg() and not x.issparse()
                }
                if missing := [name for name in _BATCHES if name not in members]:
                    raise ValueError(f"it has no {missing[0]}")
                pixels, labels = zip(*(_batch(_unpickled(tar, members[name])) for name in _BATCHES))
                self._pixels, self._labels = np.concatenate(pixels), np.concatenate(labels)
                self.classes = class_numbers(10)
                with suppress(ValueError, LookupError, TypeError):  # the names are not needed
                    names = _unpickled(tar, members["batches.meta"])["label_names"]
                    self.classes = [os.fsdecode(names[number]) for number in range(10)]
        except (ValueError, tarfile.TarError) as error:
            raise UserError(f"cannot read {self.path}: {error}. {_ONLY_CIFAR}") from error

    def __len__(self) -> int:
        return len(self._pixels)

    def name(self, index: int) -> str:
        return f"{index:0{max(5, len(str(len(self) - 1)))}d}.png"

    def label(self, index: int) -> int:
        return int(self._labels[index]) if self.classes else 0

    def read(self, index: int) -> bytes:
        height, width, channels = self._pixels.shape[1:]
        return (
            b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, height)
            + self._pixels[index].tobytes()
        )

    def index_text(self) -> str:
        return f"{len(self)} {self._labels.tolist()}"


def _unpacked(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            is_packed = (
                file.peek(2)[:2] == b"\x1f\x8b"
            )  # some browsers unpack a download, and keep its name
            data = (gzip.GzipFile(fileobj=file) if is_packed else file).read(_MAX_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is damaged or cut short. Download it again.") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {_MAX_BYTES // 2**20} MiB")
    return data


def _idx(path: str, dimensions: int) -> np.ndarray:
    """An IDX file has a type (8 for bytes), a count of dimensions, their lengths, and then the values."""
    with as_user_error(f"cannot read {path}"):
        data, header = _unpacked(path), struct.Struct(f">{1 + dimensions}I")
    magic, *shape = header.unpack(data[: header.size].ljust(header.size))
    if magic != 0x800 + dimensions or not 0 < math.prod(shape) == len(data) - header.size:
        raise UserError(f"{path} is not a whole file in MNIST's format. Download it again.")
    return np.frombuffer(data, np.uint8, offset=header.size).reshape(shape)


def _unpickled(tar: tarfile.TarFile, member: tarfile.TarInfo) -> dict[Any, Any]:
    # Python 3 writes bytes into an old pickle as a call. The cache keeps a repeated call from taking more memory.
    stand_ins = {"_codecs.encode": functools.cache(lambda text, _: str.encode(text, "latin-1"))}
    value = unpickle(tar.extractfile(member).read(), stand_ins)  # type: ignore[union-attr]
    if not isinstance(value, dict):
        raise ValueError(f"its {member.name} is not CIFAR-10's")
    return {
        key.decode("latin-1") if isinstance(key, bytes) else key: item
        for key, item in value.items()
    }


def _batch(batch: dict[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = batch.get("data"), batch.get("labels")
    labels = labels.tolist() if isinstance(labels, np.ndarray) and labels.ndim == 1 else labels
    if not (
        isinstance(labels, list) and labels and all(type(x) is int and 0 <= x < 10 for x in labels)
    ):
        raise ValueError("a batch has no labels from 0 to 9")
    if not (
        isinstance(pixels, np.ndarray)
        and pixels.dtype == np.uint8
        and pixels.shape == (len(labels), 3072)
    ):
        raise ValueError("a batch does not have an image of 32 x 32 for each label")
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), np.array(labels)
