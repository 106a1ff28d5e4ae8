"""What every store of images offers."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from PIL import Image

import media
from errors import UnreadableError
from runtime.evaluation import spread

from .listing import PROBES, Listing, probe

Label = int | list[float]


def numbered(index: int, count: int, name: str = "") -> str:
    """A file's stem that sorts by `index`, and shows the input's own name."""
    stem = os.fsencode(PurePosixPath(name).stem)[:120].decode(errors="ignore")
    return f"{index:0{max(6, len(str(count - 1)))}d}" + (f"_{stem}" if stem else "")


class Source(ABC):
    path: str
    classes: Sequence[str] = ()  # a name for each class, or for each entry of a label vector
    notes: Sequence[str] = ()  # what the user should hear about this data

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def label(self, index: int) -> Label:
        """0 where there are no labels."""

    @abstractmethod
    def read(self, index: int) -> bytes:
        """Raises ValueError with the reason if it cannot."""

    def image(self, index: int, channels: int) -> Image.Image:
        try:
            return media.decode(self.read(index), channels)
        except ValueError as error:
            raise UnreadableError(
                f"cannot read {self.name(index)} in {self.path}: {error}"
            ) from error

    def measure(self, index: int) -> tuple[int, int, int]:
        """Its own height, width and channels (1 or 3), without decoding it. Raises ValueError if it cannot."""
        return media.measure(self.read(index))

    def listing(self) -> Listing:
        indices = range(len(self))
        facts = {"label": [self.label(index) for index in indices]} if self.classes else {}
        return Listing([self.name(index) for index in indices], facts, probe(len(self), self.read))

    def index_text(self) -> str:
        """As much of the list of samples as is known without reading them."""
        return str(len(self))

    def fingerprint(self) -> str:
        """The same for the same data at another path. It reads the index and a few samples, so it is quick."""
        digest = hashlib.sha256(self.index_text().encode(errors="surrogateescape"))
        for index in spread(len(self), PROBES):
            with suppress(ValueError):
                digest.update(self.read(index))
        return digest.hexdigest()[:16]
