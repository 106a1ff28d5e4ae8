"""`Data`, the interface of our datasets, and wrappers for a subset and for a user's own."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.data import Dataset

import distributed as dist
from cli.console import with_progress
from distributed.shares import shares, spread
from errors import UnreadableError, UserError
from model.spec import Batch, DataSpec, Levels

from .loader import Samples

Label = int | list[float]


class Data(Dataset[Batch]):
    """A map-style dataset that can describe itself."""

    path = ""
    classes: Sequence[str] = ()  # a name for each class, or for each entry of a label vector
    notes: Sequence[str] = ()  # about this data, for the script to print
    base_spec = DataSpec()  # `spec`, without what the labels and captions add
    tokenizer_places: Sequence[str | None] = ()  # where the tokenizer of its codes may be
    captions = False  # whether a sample comes with its caption
    _caption_checksum = 0

    def __len__(self) -> int:
        raise NotImplementedError

    def __str__(self) -> str:
        return self.path

    @cached_property
    def spec(self) -> DataSpec:
        vectors = bool(self.label_vectors(1))
        used = tuple(self.used_classes()) if self.classes and not vectors else ()
        return self.base_spec.updated(classes=tuple(self.classes), used=used, vectors=vectors)

    def name(self, index: int) -> str:
        """The sample's path inside the dataset."""
        return str(index)

    def label(self, index: int) -> Label:
        """The class number or label vector, or 0. It does not decode the sample."""
        return 0

    def caption(self, index: int) -> str:
        """The sample's caption, or "" if it has none."""
        return ""

    def used_classes(self) -> Sequence[int]:
        """The numbers of the classes that have samples."""
        return ()

    def label_vectors(self, count: int) -> list[list[float]]:
        """The labels of up to `count` evenly spaced samples, if they are vectors."""
        labels = map(self.label, spread(len(self), count)) if self.classes else ()
        return [label for label in labels if isinstance(label, list)]

    def sample(self, index: int, input: Tensor | Levels, source: Tensor | None = None) -> Batch:
        caption = self.caption(index) if self.captions else None
        return Batch(input, torch.tensor(self.label(index)), caption, source)

    def captions_at(self, indices: Sequence[int]) -> list[str]:
        """A sample that has no caption is refused."""
        captions = [self.caption(index) for index in indices]
        for index, text in zip(indices, captions):
            if not text.strip():
                again = (
                    "" if self.base_spec.content == "pixels" else " Then run extract_code.py again."
                )
                raise UserError(
                    f"{self.name(index) or index} in {self} has no caption, and a text model needs "
                    "one for every sample. Add it to the images or videos (docs/data.md), or "
                    f"remove the sample.{again}"
                )
        return captions

    def use_captions(self, inspect: Callable[[list[str]], object] = len) -> None:
        """From now on samples have captions. The ranks share one pass that `inspect`s them all."""
        checksum = 0
        for part in with_progress(shares(len(self), 1024)):
            captions = []
            for index in part:
                with suppress(UnreadableError):  # training reports it
                    captions += self.captions_at([index])
            inspect(captions)
            checksum += int(hashlib.sha256(ascii((part, captions)).encode()).hexdigest(), 16)
        self.captions = True
        self._caption_checksum = sum(dist.all_gather(checksum))

    def index_hash(self) -> str:
        """Covers the names, the labels and a few samples. Moving the data does not change it."""
        return str(len(self))

    def fingerprint(self) -> str:
        """With `contents`, it identifies the data on a resume."""
        if not self.captions:
            return self.index_hash()
        both = f"{self.index_hash()} {self._caption_checksum}"
        return hashlib.sha256(both.encode()).hexdigest()[:16]

    def contents(self) -> str:
        """A phrase that covers the size of every sample's file, where there are files."""
        return ""

    def signature(self) -> str:
        """What the ranks compare at the start of a job."""
        return f"{len(self):,} samples, fingerprint {self.fingerprint()}, {self.contents()}"

    def listing(self) -> bytes:
        """What the fingerprint covers, to give to `difference` later."""
        return b""

    def difference(self, listing: bytes) -> str | None:
        """Names one file that was added, removed or changed since `listing` was made."""
        return None

    def digest(self, index: int) -> bytes | None:
        """A hash of a sample's file and of how it is read, if that is quicker than decoding it."""
        return None

    def keep_decoded(self, budget: float) -> int:
        """Cache the decoded samples if all fit in `budget` bytes. Returns the bytes used, or 0."""
        return 0

    def enlarged(self) -> str | None:
        """A warning if most samples are smaller than the size at which they are read."""
        return None


class Part(Data):
    """The samples of `data` at `indices`."""

    def __init__(self, data: Data, indices: Sequence[int]) -> None:
        self._data = data
        self._indices = indices
        self.path = f"{len(indices):,} samples of {data}"
        self.classes = data.classes
        self.base_spec = data.base_spec

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Batch:
        return self._data[self._indices[index]]

    def name(self, index: int) -> str:
        return self._data.name(self._indices[index])

    def label(self, index: int) -> Label:
        return self._data.label(self._indices[index])

    def caption(self, index: int) -> str:
        return self._data.caption(self._indices[index])

    def digest(self, index: int) -> bytes | None:
        return self._data.digest(self._indices[index])

    def contents(self) -> str:
        return self._data.contents()


def limited(data: Data, count: int | None) -> Data:
    """At most `count` evenly spaced samples of `data`."""
    return data if count is None or count >= len(data) else Part(data, spread(len(data), count))


class _Foreign(Data):
    """A user's own dataset. It may have `classes`, `spec` and `fingerprint()`."""

    def __init__(self, dataset: Samples, path: str) -> None:
        self.dataset = dataset
        self.path = path
        self.base_spec = getattr(dataset, "spec", DataSpec())
        self.classes = list(map(str, getattr(dataset, "classes", self.base_spec.classes)))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Batch:
        return self.dataset[index]

    def index_hash(self) -> str:
        return str(getattr(self.dataset, "fingerprint", self.__len__)())


def as_data(dataset: Samples, path: str = "the data") -> Data:
    return dataset if isinstance(dataset, Data) else _Foreign(dataset, path)
