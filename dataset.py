"""The image dataset `Pictures`, and `open_codes` for datasets of a tokenizer's codes."""

import hashlib
import os
import random
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

import media
from errors import UserError
from sources import stats
from sources.base import Source
from sources.cache import SampleCache
from sources.options import DEFAULT_OPTIONS, ReadOptions


def open_source(
    path: str,
    size: tuple[int, int] | None,
    need_labels: bool | None,
    held_out: str | None = None,
    options: ReadOptions = DEFAULT_OPTIONS,
    max_shards: int | None = None,
) -> Source:
    """The reader for the images at `path`. The other arguments are as in `Pictures`.

    `size` chooses among the sizes that an LMDB stores; None takes the largest.
    `max_shards` opens only that many shards, for a quick look at the data.
    """
    from sources.containers import open_data
    from sources.demo import Demo
    from sources.files import Files

    if path == "demo":
        return Demo(size or (64, 64))
    found = open_data(path, size, media.is_image, need_labels, held_out, options, max_shards)
    source = found if isinstance(found, Source) else Files(found, need_labels, options)
    source.value_range, source.raw = options.range, bool(options.raw_pixels)
    return source


def default_size(
    path: str, most: int = 256, options: ReadOptions = DEFAULT_OPTIONS
) -> tuple[int, int]:
    """The size to use when none is given: `most`, or less if that would enlarge the images."""
    size = (most, most) if path == "demo" else None
    # Splits are checked when the data is opened for use, after --val is taken out.
    source = open_source(path, size, False, None, options._replace(all_splits=True), max_shards=32)
    if stored := getattr(source, "sizes", None):  # an LMDB is read only at its own sizes
        return max([x for x in stored if max(x) <= most] or [min(stored)])
    return stats.default_size(len(source), source.measure, most)


class Pictures(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of a uint8 image [C, H, W] and its label, in sorted path order.

    `labels=True` requires labels, None uses them if there are any, and False makes every label 0.
    Files that also belong to the dataset at `held_out` are left out.
    Random crops and flips use Python's `random`, which training seeds for each sample.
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
        options: ReadOptions = DEFAULT_OPTIONS,
    ) -> None:
        from sources.labels import lookalikes

        if crop == "adm":  # ADM's reference statistics come from Pillow's plain conversion
            options = options._replace(raw_pixels=True)
        self._source = source = open_source(
            os.fspath(path), size, labels, os.fspath(held_out or ""), options
        )
        self.size, self.channels = size, channels
        self.crop, self.mirror, self.resample = crop, mirror, resample
        self._cache = SampleCache()
        if labels and not source.classes:
            raise UserError(
                f"{path} has no labels. Put each class in its own folder, add a dataset.json, "
                "or name their column with --label_column."
            )
        self.classes = source.classes if labels is not False and source.classes else []
        self.notes = [*source.notes, *lookalikes(source.path, self.classes)]
        if source.classes and labels is False:
            self.notes.append(
                f"{path} has labels ({len(source.classes)} classes), which are unused here"
            )

    def __len__(self) -> int:
        return len(self._source)

    def __str__(self) -> str:
        return self._source.path

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index = range(len(self))[index]
        image = self._cache.get(index, lambda: self._decode(index))
        if self.mirror and random.random() < 0.5:
            image = image.flip(2)
        return image, torch.tensor(self.label(index))

    def _decode(self, index: int) -> Tensor:
        image = self._source.image(index, self.channels)
        return media.to_tensor(media.fit(image, self.size, self.crop, self.resample))

    def keep_decoded(self, budget: float) -> int:
        """Cache the decoded images if all fit in `budget` bytes. Returns the bytes used, or 0."""
        if self.crop != "random":
            self._cache = SampleCache(len(self), (self.channels, *self.size), budget)
        return self._cache.size

    def label(self, index: int) -> Any:
        """The class number or label vector, without reading the image."""
        return self._source.label(index) if self.classes else 0

    def name(self, index: int) -> str:
        """The image's path inside the dataset."""
        return self._source.name(index)

    def caption(self, index: int) -> str:
        """The image's caption, or "" if it has none."""
        return self._source.caption(index)

    def signature(self) -> str:
        """What the ranks compare at the start of a job. It covers the size of every file."""
        return self._source.signature()

    def fingerprint(self) -> str:
        """Identifies the data on a resume. It does not depend on where the data is stored."""
        return self._source.fingerprint()

    def listing(self) -> bytes:
        """The names and labels that the fingerprint covers, to give to `difference` later."""
        return self._source.listing().pack()

    def difference(self, listing: bytes) -> str | None:
        """Names one file that was added, removed or changed since `listing` was made."""
        return self._source.listing().difference(listing)

    def enlarged(self) -> str | None:
        """A warning if most images are smaller than `size`."""
        return stats.enlarged(str(self), self.size, self.crop, len(self), self._source.measure)

    def used_classes(self) -> list[int]:
        """The numbers of the classes that have samples. Empty if the labels are vectors.

        It refuses data in which a class has only unreadable files.
        """
        # With many classes, decoding an image of each would be slow. A header shows most faults.
        read = (
            self._source.measure
            if len(self.classes) > 100
            else partial(self._source.image, channels=self.channels)
        )
        return stats.used_classes(self.classes, len(self), self.label, read)

    def label_vectors(self, count: int) -> list[list[float]]:
        """The labels of up to `count` evenly spaced samples. Empty unless they are vectors."""
        return stats.label_vectors(count, len(self), self.label)

    def digest(self, index: int) -> bytes:
        """A hash of one sample's file and of how it is resized, as a key for cached features."""
        settings = (*self.size, self.channels, self.crop, self.mirror, self.resample)
        decoding = (self._source.value_range, self._source.raw)
        digest = hashlib.sha256(repr((settings, decoding)).encode())
        with suppress(ValueError):
            digest.update(self._source.read(index))
        return digest.digest()


def open_codes(
    path: str,
    val_path: str | None,
    labels: bool | None,
    n_embed: int | None,
    levels: Sequence[str] | None = ("top", "bottom"),
) -> tuple[Any, Any]:
    """The training codes and the validation codes (or None), which must share one tokenizer.

    By default they must be a VQ-VAE-2's. With `levels=None`, any tokenizer's codes are accepted.
    """
    from checkpoints import check_codes
    from sources.codes import Codes
    from sources.demo import DemoCodes

    data = DemoCodes(labels) if path == "demo" else Codes(path, labels, n_embed, views=True)
    if levels and list(data.grids) != list(levels):
        raise UserError(
            f"{path} does not hold a VQ-VAE's codes. "
            "Extract them with extract_code.py --ckpt VQVAE."
        )
    if levels and isinstance(data, Codes) and data.label_vectors(1):
        raise UserError(
            f"{path} has label vectors, and PixelSNAIL takes classes. "
            "Use train_transformer.py, or drop --cond."
        )
    if not data.uniform:
        raise UserError(
            f"{path} holds whole videos of different lengths. "
            "Extract windows with extract_code.py --frames 9."
        )
    if val_path is None:
        return data, None
    val: Codes | DemoCodes = DemoCodes(labels)
    if val_path != "demo":
        val = Codes(val_path, bool(data.classes), data.n_embed, views=True)
        val.renumber(data.classes)
    for name in ("grids", "n_embed", "classes"):
        if getattr(val, name) != getattr(data, name):
            raise UserError(
                f"--val {val_path} and {path} differ in their {name}. Extract both in the same way."
            )
    check_codes(f"--val {val_path} holds", val.tokenizer, data.tokenizer)
    return data, val
