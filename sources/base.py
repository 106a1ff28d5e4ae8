"""`Source`, the interface of every container of images."""

import hashlib
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

import media
from errors import UnreadableError

from .data import Label as Label
from .listing import PROBES, Listing, probe, read_spread


def numbered(index: int, count: int, name: str = "") -> str:
    """A stem for an output file, such as `000012_cat`: the index, then the input's own stem."""
    stem = os.fsencode(PurePosixPath(name).stem)[:120].decode(errors="ignore")
    return f"{index:0{max(6, len(str(count - 1)))}d}" + (f"_{stem}" if stem else "")


class Source(ABC):
    """Random access to encoded images and their labels."""

    path: str
    classes: Sequence[str] = ()  # a name for each class, or for each entry of a label vector
    notes: Sequence[str] = ()  # messages about this data, for the script to print
    labels: np.ndarray = np.zeros(0, np.int64)  # for each image, if there are classes
    value_range: tuple[float, float] | None = None  # with `raw`, how `media.decode` reads pixels
    raw = False
    sources: "Source | None" = None  # for image-to-image: the partner of each image

    @abstractmethod
    def __len__(self) -> int:
        """The number of images."""

    @abstractmethod
    def name(self, index: int) -> str:
        """The image's path inside the container."""

    @abstractmethod
    def read(self, index: int) -> bytes:
        """The image's file. Raises ValueError with the reason if it cannot be read."""

    def label(self, index: int) -> Label:
        """The class number or label vector, or 0 if the data has no labels."""
        return self.labels[index].tolist() if self.classes else 0

    def caption(self, index: int) -> str:
        """The image's caption, or "" if it has none."""
        return ""

    def image(self, index: int, channels: int) -> Image.Image:
        try:
            return media.decode(self.read(index), channels, self.value_range, self.raw)
        except ValueError as error:
            raise UnreadableError(
                f"cannot read {self.name(index)} in {self.path}: {error}"
            ) from error

    def measure(self, index: int) -> tuple[int, int, int]:
        """The height, width and channels (1 or 3) in the image's header, or a ValueError."""
        return media.measure(self.read(index), self.raw)

    def names(self) -> Sequence[str]:
        return list(map(self.name, range(len(self))))

    def sizes(self) -> np.ndarray:
        """Of each sample's file, or else of the container's files. Empty if there are none."""
        return np.zeros(0, np.int64)

    def listing(self) -> Listing:
        facts = {}
        if self.classes:
            facts["label"] = self.labels.tolist() or list(map(self.label, range(len(self))))
        sizes = self.sizes() if len(self.sizes()) == len(self) else ()
        return Listing(self.names(), facts, probe(len(self), self.read), sizes)

    def index_text(self) -> Iterable[str]:
        """What the fingerprint covers besides the probes, in pieces. Stored runs depend on it."""
        return [str(len(self))]

    def fingerprint(self) -> str:
        """A quick hash of the index and a few images. Moving the data does not change it."""
        digest = hashlib.sha256()
        for text in self.index_text():
            digest.update(text.encode(errors="surrogateescape"))
        for _, data in read_spread(len(self), PROBES, self.read):
            digest.update(data)
        return digest.hexdigest()[:16]

    def contents(self) -> str:
        """A phrase that differs for most copies of the data that have other images."""
        if len(sizes := self.sizes()):
            return describe_sizes(sizes)
        checksum = 0
        for _, data in read_spread(len(self), 256, self.read):
            checksum = zlib.crc32(data, checksum)
        return f"images that hash to {checksum:08x}"


def describe_sizes(sizes: np.ndarray) -> str:
    checksum = zlib.crc32(sizes.astype(np.uint32).data)
    return f"{sizes.sum():,} bytes in files whose sizes hash to {checksum:08x}"
