"""The image dataset `Pictures`, and `open_pixels`, which opens images or clips by a `DataSpec`."""

import functools
import hashlib
import os
import random
from contextlib import suppress

from torch import Tensor

import media
from errors import UnreadableError, UserError
from model.settings import Settings
from model.spec import Batch, DataSpec
from sources import stats
from sources.base import Source
from sources.cache import SampleCache
from sources.data import Data, Label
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
    from sources.files import open_images
    from sources.partners import Partners
    from sources.tree import Tree

    found: Source | Tree = Demo(size or (64, 64))
    if path != "demo":
        found = open_data(path, size, media.is_image, need_labels, held_out, options, max_shards)
    elif options.split or options.source_column not in (None, "none"):
        raise UserError("demo has no splits and no columns. Drop their flags.")
    source = found if isinstance(found, Source) else open_images(found, need_labels, options)
    if options.source:
        if options.source_column:
            raise UserError("--source and --source_column both name the source. Give one.")
        other = open_source(
            options.source, None, False, None, ReadOptions(options.range, all_splits=True)
        )
        source.sources = Partners(source, other)
        source.notes = [*source.notes, *source.sources.notes]
    for own in filter(None, (source, source.sources)):
        own.value_range = options.range
        own.raw = bool(options.raw_pixels)
    return source


def default_size(
    path: str, most: int = 256, options: ReadOptions = DEFAULT_OPTIONS
) -> tuple[int, int]:
    """The size to use when none is given: `most`, or less if that would enlarge the images."""
    size = (most, most) if path == "demo" else None
    # Splits are checked when the data is opened for use, after --val is taken out.
    options = options._replace(all_splits=True, source=None)
    source = open_source(path, size, False, None, options, max_shards=32)
    return stats.default_size_of(source, most)


class Pictures(Data):
    """uint8 images [C, H, W] in sorted path order. A sample unpacks as `image, label`.

    `labels=True` requires labels, None uses them if there are any, and False makes every label 0.
    Files that also belong to the dataset at `held_out` are left out.
    With a source in `options`, a sample unpacks as `image, source`. Both get one crop and flip.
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
        source_size: tuple[int, int] | None = None,
    ) -> None:
        from sources.labels import lookalikes

        if crop == "adm":  # ADM's reference statistics come from Pillow's plain conversion
            options = options._replace(raw_pixels=True)
        self._source = source = open_source(
            os.fspath(path), size, labels, os.fspath(held_out or ""), options
        )
        self.path = os.fspath(path)
        self.size = size
        self.channels = channels
        self.crop = crop
        self.mirror = mirror
        self.resample = resample
        self.base_spec = DataSpec(
            size=size, channels=channels, crop=crop, resample=resample
        ).updated(
            range=options.range,
            raw_pixels=options.raw_pixels,
            source_size=source.sources and (source_size or stats.source_size(source, size)),
        )
        self._cache = self._source_cache = SampleCache()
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

    def __getitem__(self, index: int) -> Batch:
        index = range(len(self))[index]
        source = None
        if self._source.sources:
            source = self._source_cache.get(index, lambda: self._decode_source(index))
        image = self._cache.get(index, lambda: self._decode(index))
        sample = self.sample(index, image, source)
        if self.mirror and random.random() < 0.5:
            sample.input = image.flip(2)
            sample.source = None if source is None else source.flip(2)
        return sample

    def _decode_source(self, index: int) -> Tensor:
        sources = self._source.sources
        size = self.base_spec.source_size
        assert sources and size
        source = sources.image(index, self.channels)
        try:
            sides = self._source.measure(index)[1::-1]
            return media.to_tensor(
                media.fit_source(source, sides, size, self.size, self.crop, self.resample)
            )
        except ValueError as error:
            raise UnreadableError(
                f"cannot pair {self.name(index)} in {self} with its source: {error}"
            ) from error

    def _decode(self, index: int) -> Tensor:
        image = self._source.image(index, self.channels)
        return media.to_tensor(media.fit(image, self.size, self.crop, self.resample))

    def keep_decoded(self, budget: float) -> int:
        if self.crop != "random":
            self._cache = SampleCache(len(self), (self.channels, *self.size), budget)
            if self._cache.size and (size := self.base_spec.source_size):
                left = budget - self._cache.size
                self._source_cache = SampleCache(len(self), (self.channels, *size), left)
        return self._cache.size + self._source_cache.size

    def label(self, index: int) -> Label:
        return self._source.label(index) if self.classes else 0

    def name(self, index: int) -> str:
        return self._source.name(index)

    def caption(self, index: int) -> str:
        return self._source.caption(index)

    def index_hash(self) -> str:
        return self._source.fingerprint()

    @functools.cache  # noqa: B019
    def contents(self) -> str:
        text = self._source.contents()
        if sources := self._source.sources:
            text += f", with sources {sources.fingerprint()} of {sources.contents()}"
        return text

    def listing(self) -> bytes:
        return self._source.listing().pack()

    def difference(self, listing: bytes) -> str | None:
        return self._source.listing().difference(listing)

    def enlarged(self) -> str | None:
        return stats.enlarged(str(self), self.size, self.crop, len(self), self._source.measure)

    def used_classes(self) -> list[int]:
        """The numbers of the classes that have samples. Empty if the labels are vectors.

        It refuses data in which a class has only unreadable files.
        """
        # With many classes, decoding an image of each would be slow. A header shows most faults.
        decode = functools.partial(self._source.image, channels=self.channels)
        read = self._source.measure if len(self.classes) > 100 else decode
        return stats.used_classes(self.classes, len(self), self.label, read)

    def digest(self, index: int) -> bytes:
        settings = (*self.size, self.channels, self.crop, self.mirror, self.resample)
        decoding = (self._source.value_range, self._source.raw)
        digest = hashlib.sha256(repr((settings, decoding)).encode())
        with suppress(ValueError):
            digest.update(self._source.read(index))
        return digest.digest()


def open_pixels(
    path: str,
    spec: DataSpec,
    options: ReadOptions = DEFAULT_OPTIONS,
    labels: bool | None = False,
    training: bool = False,
    mirror: bool = False,
    held_out: str | None = None,
) -> Data:
    """The images at `path`, or the clips if `spec` has frames, read as `spec` says.

    Crops and the starts of clips are random only for `training`. All ranks make this call.
    """
    assert spec.size and spec.channels and spec.resample
    crop = spec.crop or "center"
    settings: Settings = {
        "crop": crop if training else media.fixed_crop(crop),
        "mirror": mirror,
        "resample": spec.resample,
        "labels": labels,
        "held_out": held_out,
        "options": options.following(spec),
    }
    if not spec.frames:
        return Pictures(path, spec.size, spec.channels, source_size=spec.source_size, **settings)

    from clips import Clips

    settings |= {"frames": spec.frames, "stride": spec.frame_stride or 1, "shift": training}
    return Clips(path, spec.size, spec.channels, together=True, **settings)
