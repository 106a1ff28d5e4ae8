"""Images as users keep them (folders, zips, LMDBs, or the generated set named `demo`), and their codes."""

import hashlib
import os
import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

import media
from checkpoints import check_codes
from errors import UserError
from sources import stats
from sources.base import Source
from sources.cache import SampleCache
from sources.codes import Codes
from sources.demo import Demo, DemoCodes
from sources.files import Files
from sources.labels import lookalikes
from sources.packed import is_packed, open_packed
from sources.tree import check_exists

__all__ = ["Codes", "Pictures", "open_codes"]


def open_source(
    path: str, size: tuple[int, int] | None, need_labels: bool | None, held_out: str | None = None
) -> Source:
    """`size` chooses among an LMDB's, by default its largest. `need_labels` is as `labels` of `Pictures`."""
    if path == "demo":
        return Demo(size or (64, 64))
    check_exists(path, "a folder of images, a zip, an LMDB")
    return (
        open_packed(path, size, need_labels)
        if is_packed(path)
        else Files(path, need_labels, held_out)
    )


class Pictures(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of a uint8 image [C, H, W] and its label, in sorted path order.

    With `labels` False every label is 0, True demands labels, and None takes them if there are any.
    Random crops and flips draw from Python's `random`, which training seeds for each sample.
    Files that the data at `held_out` has too are left out.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        size: tuple[int, int],
        channels: int = 3,
        *,
        crop: str = "center",
        mirror: bool = False,
        resample: str = "bilinear",
        labels: bool | None = False,
        held_out: str | os.PathLike[str] | None = None,
    ) -> None:
        self._source = source = open_source(
            os.fspath(path), size, labels, os.fspath(held_out or "")
        )
        self.size, self._channels, self._crop, self._mirror, self._resample = (
            size,
            channels,
            crop,
            mirror,
            resample,
        )
        self._kept = SampleCache()
        if labels and not source.classes:
            raise UserError(
                f"{path} has no labels. Put each class in its own folder, or add a dataset.json."
            )
        self.classes = source.classes if labels is not False and source.classes else []
        self.notes = [*source.notes, *lookalikes(source.path, self.classes)]
        if source.classes and labels is False:
            self.notes.append(
                f"{path} has labels ({len(source.classes)} classes), which are unused here"
            )

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index = range(len(self))[index]
        image = self._kept.get(index, lambda: self._decode(index))
        return image.flip(2) if self._mirror and random.random() < 0.5 else image, torch.tensor(
            self.label(index)
        )

    def _decode(self, index: int) -> Tensor:
        image = self._source.image(index, self._channels)
        return media.to_tensor(media.fit(image, self.size, self._crop, self._resample))

    def keep_decoded(self, budget: float) -> int:
        """Decode each image only once from now on, if all fit in `budget` bytes. Returns the bytes, or 0."""
        self._kept = SampleCache(
            len(self), (self._channels, *self.size), 0 if self._crop == "random" else budget
        )
        return self._kept.size

    def label(self, index: int) -> Any:
        """A class's number or a vector, without reading the image."""
        return self._source.label(index) if self.classes else 0

    def __str__(self) -> str:
        return self._source.path

    def name(self, index: int) -> str:
        """The image's path inside the dataset."""
        return self._source.name(index)

    def fingerprint(self) -> str:
        """Tells this data from other data, wherever it is stored."""
        return self._source.fingerprint()

    def listing(self) -> bytes:
        """What the fingerprint covers, for `difference` to compare with later."""
        return self._source.listing().pack()

    def difference(self, listing: bytes) -> str | None:
        """A phrase that names one file which has been added, removed, renamed or changed since `listing`."""
        return self._source.listing().difference(listing)

    def enlarged(self) -> str | None:
        """A warning if most of the data is smaller than `size`."""
        return stats.enlarged(str(self), self.size, self._crop, len(self), self._source.measure)

    def used_classes(self) -> list[int]:
        """The numbers of the classes that have samples. Vector labels have none."""
        return stats.used_classes(self.classes, len(self), self.label)

    def label_vectors(self, count: int) -> list[list[float]]:
        """The labels of up to `count` evenly spaced samples, if they are vectors."""
        return stats.label_vectors(count, len(self), self.label)

    def digest(self, index: int) -> bytes:
        """Changes with any byte of this sample and with how it is fitted. It decodes nothing."""
        digest = hashlib.sha256(
            repr((*self.size, self._channels, self._crop, self._mirror, self._resample)).encode()
        )
        with suppress(ValueError):
            digest.update(self._source.read(index))
        return digest.digest()


def open_codes(
    path: str,
    val_path: str | None,
    labels: bool | None,
    n_embed: int | None,
    levels: Sequence[str] | None = ("top", "bottom"),
) -> tuple[Codes | DemoCodes, Codes | DemoCodes | None]:
    """Training and validation codes, which must come from one tokenizer. With `levels` None it may be any."""
    data = DemoCodes(labels) if path == "demo" else Codes(path, labels, n_embed)
    if levels and list(data.grids) != list(levels):
        raise UserError(
            f"{path} does not hold a VQ-VAE's codes. Extract them with extract_code.py --ckpt VQVAE."
        )
    if levels and isinstance(data, Codes) and data.label_vectors(1):
        raise UserError(
            f"{path} has label vectors, and PixelSNAIL takes classes. Use train_transformer.py, or no --cond."
        )
    if not data.uniform:
        raise UserError(
            f"{path} holds whole videos of different lengths. Extract windows: extract_code.py --frames 9."
        )
    if val_path is None:
        return data, None
    val = (
        DemoCodes(labels)
        if val_path == "demo"
        else Codes(val_path, bool(data.classes), data.n_embed)
    )
    if isinstance(val, Codes):
        val.renumber(data.classes)
    for name in ("grids", "n_embed", "classes"):
        if getattr(val, name) != getattr(data, name):
            raise UserError(
                f"--val {val_path} and {path} differ in their {name}. Extract both in the same way."
            )
    check_codes(f"--val {val_path} holds", val.tokenizer, data.tokenizer)
    return data, val
