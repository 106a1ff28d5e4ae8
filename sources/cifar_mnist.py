"""Reads the CIFAR-10, MNIST and Fashion-MNIST downloads. They are small, so they stay in memory."""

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

import numpy as np

from errors import UserError, as_user_error
from model.importers.unpickle import unpickle
from model.spec import JsonObject, class_numbers

from .base import Source

_MAX_BYTES = 2**28  # unpacked; CIFAR-10 has 178 MiB
_MNIST = re.compile(r"images([-.])idx3(-ubyte(?:\.gz)?)$")


class Archive(Source):
    def __init__(self, path: str, need_labels: bool | None) -> None:
        self.path = path
        if _MNIST.search(path):
            self._read_mnist(need_labels)
        else:
            self._read_cifar()

    def _read_mnist(self, need_labels: bool | None) -> None:
        self._pixels = _read_idx(self.path, 3)[..., None]
        if self._pixels.shape[1:3] == (28, 28):  # pad to 32 with black, as NVlabs' tool does
            self._pixels = np.pad(self._pixels, [(0, 0), (2, 2), (2, 2), (0, 0)])
        label_file = _MNIST.sub(r"labels\1idx1\2", self.path)
        try:
            if not os.path.exists(label_file):
                raise UserError(f"The labels are in {label_file}, which is missing. Download it.")
            labels = _read_idx(label_file, 1)
            if len(labels) != len(self):
                raise UserError(
                    f"{label_file} has {len(labels):,} labels for {len(self):,} images. "
                    "Download both again."
                )
            self.labels = labels
            self.classes = class_numbers(int(labels.max()) + 1)
        except UserError as error:
            if need_labels or (need_labels is None and os.path.exists(label_file)):
                raise
            self.notes = [f"{error} Labels are unused here."]

    def _read_cifar(self) -> None:
        try:
            with tarfile.open(fileobj=io.BytesIO(_unpack(self.path)), mode="r:") as tar:
                batches = [_cifar_batch(_unpickle(tar, f"data_batch_{n}")) for n in range(1, 6)]
                self._pixels, self.labels = map(np.concatenate, zip(*batches))
                self.classes = class_numbers(10)
                with suppress(ValueError, LookupError, TypeError):  # the names are optional
                    names = _unpickle(tar, "batches.meta")["label_names"]
                    self.classes = [os.fsdecode(names[number]) for number in range(10)]
        except (ValueError, tarfile.TarError) as error:
            raise UserError(
                f"cannot read {self.path}: {error}. The only compressed tar that can be read is "
                "cifar-10-python.tar.gz; unpack any other first (gunzip is enough)."
            ) from error

    def __len__(self) -> int:
        return len(self._pixels)

    def name(self, index: int) -> str:
        return f"{index:0{max(5, len(str(len(self) - 1)))}d}.png"

    def read(self, index: int) -> bytes:
        height, width, channels = self._pixels.shape[1:]
        header = b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, height)  # PGM or PPM
        return header + self._pixels[index].tobytes()

    def index_text(self) -> list[str]:
        return [f"{len(self)} {self.labels.tolist()}"]


def _unpack(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            # Some browsers unpack a download and keep its name, so the name is no guide.
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = stream.read(_MAX_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is damaged or cut short. Download it again.") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {_MAX_BYTES >> 20} MiB")
    return data


def _read_idx(path: str, dimensions: int) -> np.ndarray:
    """An IDX file holds its type (8 for bytes), the number of dimensions, the shape, the values."""
    with as_user_error(f"cannot read {path}"):
        data = _unpack(path)
    start = 4 + 4 * dimensions
    magic, *shape = struct.unpack(f">{1 + dimensions}I", data[:start].ljust(start))
    if magic != 0x800 + dimensions or not 0 < math.prod(shape) == len(data) - start:
        raise UserError(f"{path} is not a whole file in MNIST's format. Download it again.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _unpickle(tar: tarfile.TarFile, name: str) -> JsonObject:
    members = [x for x in tar if posixpath.basename(x.name) == name and x.isreg() and not x.sparse]
    if not members:
        raise ValueError(f"it has no {name}")
    # Python 3 writes bytes into a protocol-2 pickle as a call to `_codecs.encode`.
    # The cache stops a pickle that repeats the call from filling the memory.
    allowed = {"_codecs.encode": functools.cache(lambda text, _: str.encode(text, "latin-1"))}
    value = unpickle(tar.extractfile(members[-1]).read(), allowed)  # type: ignore[union-attr]
    if not isinstance(value, dict):
        raise ValueError(f"its {name} is not CIFAR-10's")
    return {os.fsdecode(key) if type(key) is bytes else key: item for key, item in value.items()}


def _cifar_batch(batch: JsonObject) -> tuple[np.ndarray, np.ndarray]:
    pixels = batch.get("data")
    labels = batch.get("labels")
    if isinstance(labels, np.ndarray) and labels.ndim == 1:
        labels = labels.tolist()
    if not isinstance(labels, list) or not all(type(x) is int and 0 <= x < 10 for x in labels):
        raise ValueError("a batch has no labels from 0 to 9")
    is_bytes = isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8
    if not (is_bytes and labels and np.shape(pixels) == (len(labels), 3072)):  # type: ignore[arg-type]
        raise ValueError("a batch does not have an image of 32 x 32 for each label")
    return np.asarray(pixels).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), np.array(labels)
