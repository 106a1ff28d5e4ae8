"""Decode and resize the frames of clips, without decoding a file again for each clip."""

import itertools
import os
import random
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

import torch
from torch import Tensor

import media
from errors import UnreadableError

from .cache import SampleCache
from .video_reader import Video, back_off

_ANIMATION_BYTES = 2**28  # for the frames of animations, unless training gives its own budget


class Fitting(NamedTuple):
    size: tuple[int, int]
    channels: int
    crop: str
    resample: str


def read_frames(
    video: Video, numbers: Iterable[int], fitting: Fitting, where: str = ""
) -> Generator[Tensor, None, None]:
    """Resized uint8 frames [C, H, W]. `where` follows the video's name in an error."""
    size, channels, crop, resample = fitting
    state = random.getstate() if crop == "random" else None
    try:
        with closing(video.frames(numbers, size, channels)) as images:
            for image in images:
                if state:
                    random.setstate(state)  # the same crop for every frame
                yield media.to_tensor(media.fit(image, size, crop, resample))
    except ValueError as error:
        raise UnreadableError(f"cannot read {video.name}{where}: {error}") from error


def _stacked(frames: list[Tensor]) -> Tensor:
    """A clip [C, T, H, W]. Its channels stay last in memory, which makes this a plain copy."""
    return torch.stack([frame.movedim(0, -1) for frame in frames]).movedim(-1, 0)


class _Cursor:
    """An open video. It keeps the frames that a later, overlapping clip can use."""

    def __init__(self, video: Video, fitting: Fitting, where: str) -> None:
        self.video = video
        self._wanted = deque[int]()
        self._kept = dict[int, Tensor]()
        self._frames = read_frames(video, iter(self._wanted.popleft, None), fitting, where)

    def read(self, numbers: range) -> list[Tensor]:
        self._kept = {n: x for n, x in self._kept.items() if numbers.start <= n < numbers.stop}
        missing = [number for number in numbers if number not in self._kept]
        self._wanted.extend(missing)
        self._kept.update(zip(missing, self._frames))
        return [self._kept[number] for number in numbers if number in self._kept]


class ClipReader:
    """An animation is decoded once into a cache. With `in_order`, the last video stays open."""

    def __init__(self, path: str, videos: list[Video], fitting: Fitting, in_order: bool) -> None:
        self._where = f" in {path}"
        self._fitting = fitting
        self._keep_open = in_order and fitting.crop != "random"
        self._cursors: dict[int, _Cursor] = {}  # by process: a fork shares an open file's position
        animations = [video for video in videos if not video.can_seek]
        *firsts, self._count = itertools.accumulate((x.length for x in animations), initial=0)
        self._first_slots = dict(zip(animations, firsts))
        self.cache_animations(_ANIMATION_BYTES)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_cursors": {}}

    def cache_animations(self, budget: float) -> int:
        """Cache the frames of all animations if they fit in `budget`. Returns the bytes, or 0."""
        size, channels, crop, _ = self._fitting
        self._cache = SampleCache(self._count, (channels, *size), 0 if crop == "random" else budget)
        return self._cache.size

    def read(self, video: Video, numbers: range) -> Tensor:
        """The clip [C, T, H, W] of the frames with these numbers."""
        if self._cache.size and not video.can_seek:
            return _stacked([self._cached_frame(video, number) for number in numbers])
        # The result must not depend on what was read before, so any doubt means a fresh start.
        if (cursor := self._cursors.pop(os.getpid(), None)) and cursor.video is video:
            with suppress(UnreadableError):
                if len(clip := cursor.read(numbers)) == len(numbers) and not video.drifts:
                    self._cursors[os.getpid()] = cursor
                    return _stacked(clip)
        for start in back_off(numbers.start):  # a movie may decode to fewer frames than it lists
            cursor = _Cursor(video, self._fitting, self._where)
            clip = cursor.read(range(start, start + numbers.stop - numbers.start, numbers.step))
            if len(clip) == len(numbers):
                self._cursors = (
                    {os.getpid(): cursor} if self._keep_open and not video.drifts else {}
                )
                return _stacked(clip)
        raise UnreadableError(f"{video.name}{self._where} has fewer frames than a clip spans")

    def _cached_frame(self, video: Video, number: int) -> Tensor:
        first = self._first_slots[video]
        how = (self._fitting, self._where)

        def decode_all() -> Tensor:
            with suppress(UnreadableError):  # the frames before a damaged one are still good
                for slot, frame in enumerate(read_frames(video, range(video.length), *how), first):
                    self._cache.get(slot, lambda: frame)  # noqa: B023
            return self._cache.get(first + number, lambda: next(read_frames(video, [number], *how)))

        return self._cache.get(first + number, decode_all)
