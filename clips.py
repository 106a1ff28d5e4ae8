"""Video as users keep it: movie files, GIF and WebP, folders of frames, or the generated set named `demo`."""

import bisect
import functools
import itertools
import os
import random
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

import media
from errors import UnreadableError, UserError
from sources import stats
from sources.cache import SampleCache
from sources.earlier import earlier_fingerprints
from sources.video_index import Videos
from sources.video_reader import Frames, Video, back_off

__all__ = ["Clips", "read_video"]

_NAMED = 20  # unusable videos that get a line each
_WINDOW_PIXELS = 2**27  # 2,048 frames of 256 px; a sample is held whole


class Clips(Dataset[Tensor]):
    """Windows of `frames` frames, `stride` apart, as uint8 [C, T, H, W]. With one frame, each image is a sample.

    A video gives as many samples as windows would fit into it end to end, spread over it. With `hop`, one begins at
    every so many frames instead, and with `shift` anywhere in its share of the video. That, crops and flips draw from
    Python's `random`, which training seeds for each sample. With `labels` it looks for `classes`, as `Pictures` does.
    With `together` every rank makes this call, and they share the reading of the movies' headers.
    Files that the data at `held_out` has too are left out.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        size: tuple[int, int],
        channels: int = 3,
        *,
        frames: int = 17,
        stride: int = 1,
        shift: bool = False,
        crop: str = "center",
        mirror: bool = False,
        resample: str = "bilinear",
        together: bool = False,
        labels: bool = False,
        hop: int | None = None,
        held_out: str | os.PathLike[str] | None = None,
    ) -> None:
        if frames * size[0] * size[1] > _WINDOW_PIXELS:
            raise UserError(
                f"--frames {frames} at --size {media.format_size(size)} is past the limit of {_WINDOW_PIXELS:,} "
                "pixels in a clip. Lower one of them."
            )
        self._path, self.size, self._channels = os.fspath(path), size, channels
        self.frames, self._stride, self._span = frames, stride, (frames - 1) * stride + 1
        self._hop = hop
        self._shift, self._crop, self.mirror, self._resample = shift, crop, mirror, resample
        self._found = found = Videos(
            self._path, size, frames == 1, together, labels, os.fspath(held_out or "")
        )
        self._videos = [video for video in found.videos if video.length >= self._span]
        counts = (
            1 + (x.length - self._span) // hop if hop else x.length // (frames * stride)
            for x in self._videos
        )
        self._ends = list(itertools.accumulate(max(1, count) for count in counts))
        self.classes, self._kept = found.classes, SampleCache()
        self._firsts: dict[Video, int] = {}  # each video's first place among the kept windows

        short = [video for video in found.videos if video.length < self._span]
        unused = [
            f"cannot read {name} in {path}: {why}" for name, why in sorted(found.broken.items())
        ]
        unused += [
            f"{x.name} in {path} has {x.length} of the {self._span} frames that a window spans"
            for x in short
        ]
        if not self._videos or len(found.broken) > len(found.videos):
            fix = "Repair or remove the files"
            if len(short) > len(found.broken):
                fix = "Lower --frames or --frame_stride (images need --frames 1)"
            raise UserError(
                f"{path} has too few usable videos. {fix}:"
                + "".join(f"\n  {x}" for x in unused[:5])
            )
        self._fingerprint = found.fingerprint()
        self.notes = [*found.notes, *(f"{line}; it is not used" for line in unused[:_NAMED])]
        if len(unused) > _NAMED:
            self.notes.append(
                f"{len(unused) - _NAMED} more videos in {path} are broken or short, and are not used"
            )

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> Tensor:
        video, starts = self._place(index)
        start = random.choice(starts) if self._shift else starts[len(starts) // 2]
        mirror = self.mirror and random.random() < 0.5
        place = self._firsts.get(video, 0) + start if self._shift else index
        clip = self._kept.get(place, lambda: self._decode(video, start))
        return clip.flip(3) if mirror else clip

    def keep_decoded(self, budget: float) -> int:
        """Decode each window only once from now on, if all that can be drawn fit in `budget` bytes."""
        ends = list(
            itertools.accumulate((x.length - self._span + 1 for x in self._videos), initial=0)
        )
        count, shape = (
            ends[-1] if self._shift else len(self),
            (self._channels, self.frames, *self.size),
        )
        self._kept = SampleCache(count, shape, 0 if self._crop == "random" else budget)
        self._firsts = dict(zip(self._videos, ends)) if self._kept.size else {}
        return self._kept.size

    def _decode(self, video: Video, start: int) -> Tensor:
        for first in back_off(start):  # a damaged movie may decode to fewer frames than it lists
            images = _fitted(
                video, self.size, self._channels, self._crop, self._resample, first, self._stride
            )
            try:
                with closing(images):
                    window = list(itertools.islice(images, self.frames))
            except ValueError as error:
                raise UnreadableError(
                    f"cannot read {video.name} in {self._path}: {error}"
                ) from error
            if len(window) == self.frames:
                return torch.stack([media.to_tensor(image) for image in window], 1)
        raise UnreadableError(
            f"{video.name} in {self._path} has fewer than the {self._span} frames that a window spans"
        )

    def _place(self, index: int) -> tuple[Video, range]:
        """A sample's video, and its share of the frames at which a window can begin."""
        index = range(len(self))[index]
        number = bisect.bisect(self._ends, index)
        before = self._ends[number - 1] if number else 0
        video, share, shares = self._videos[number], index - before, self._ends[number] - before
        if self._hop:
            return video, range(share * self._hop, share * self._hop + 1)
        starts = video.length - self._span + 1
        return video, range(share * starts // shares, (share + 1) * starts // shares)

    def __str__(self) -> str:
        return self._path

    def name(self, index: int) -> str:
        """The path, inside the dataset, of the sample's video."""
        return self._place(index)[0].name

    def label(self, index: int) -> Any:
        return self._place(index)[0].label if self.classes else 0

    def fps(self, index: int) -> float:
        """The rate at which the sample's frames play in real time."""
        return self._place(index)[0].fps / self._stride

    def fingerprint(self) -> str:
        """Tells this data from other data, wherever it is stored."""
        return self._fingerprint

    def earlier_fingerprints(self) -> list[str]:
        """What earlier releases stored for the data at this path, with nothing held out. It reads the data again."""
        if self._found.source is not None:
            return [self.fingerprint()]
        return earlier_fingerprints(self._path, stills=self.frames == 1)

    def listing(self) -> bytes:
        """What the fingerprint covers, for `difference` to compare with later."""
        return self._found.listing().pack()

    def difference(self, listing: bytes) -> str | None:
        """A phrase that names one file which has been added, removed, renamed or changed since `listing`."""
        return self._found.listing().difference(listing)

    def enlarged(self) -> str | None:
        """A warning if most of the data is smaller than `size`."""
        sides = functools.cache(lambda video: video.sides())
        return stats.enlarged(
            self._path, self.size, self._crop, len(self), lambda n: sides(self._place(n)[0])
        )

    def used_classes(self) -> list[int]:
        """The numbers of the classes that have samples. Vector labels have none."""
        return stats.used_classes(
            self.classes, len(self._videos), lambda index: self._videos[index].label
        )

    def label_vectors(self, count: int) -> list[list[float]]:
        """The labels of up to `count` evenly spaced samples, if they are vectors."""
        return stats.label_vectors(count, len(self), self.label)


def read_video(
    path: str | os.PathLike[str], size: tuple[int, int], channels: int = 3
) -> Iterator[Tensor]:
    """The frames of one file or folder, one at a time, as [C, H, W] in [-1, 1], scaled and cropped to `size`."""
    found = Videos(os.fspath(path), size, stills=False)
    if found.broken:
        raise UnreadableError("cannot read {}: {}".format(*min(found.broken.items())))
    if len(found.videos) > 1:
        raise UserError(f"{path} holds {len(found.videos)} videos. Give one of them.")
    return play(found.videos[0], size, channels)


def play(
    video: Video,
    size: tuple[int, int],
    channels: int,
    crop: str = "center",
    resample: str = "bilinear",
    stride: int = 1,
) -> Iterator[Tensor]:
    image = None
    try:
        for image in _fitted(video, size, channels, crop, resample, 0, stride):
            yield media.to_tensor(image) / 127.5 - 1
        if image is None:
            raise ValueError("none of its frames can be decoded")
    except ValueError as error:
        raise UnreadableError(f"cannot read {video.name}: {error}") from error


def _fitted(
    video: Video,
    size: tuple[int, int],
    channels: int,
    crop: str,
    resample: str,
    start: int = 0,
    stride: int = 1,
) -> Frames:
    state = random.getstate() if crop == "random" else None
    with closing(video.frames(start, stride, size, channels)) as images:
        for image in images:
            if state:
                random.setstate(state)  # the same crop for every frame
            yield media.fit(image, size, crop, resample)
