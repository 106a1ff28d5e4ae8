"""Helpers for the datasets that `evaluate.py` opens: subsets, and the size of their images."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import Subset

import media
from dataset import open_source
from errors import UnreadableError, UserError
from runtime.console import notice
from runtime.evaluation import spread
from sources.database import is_lmdb
from sources.video_index import Videos
from sources.video_reader import Video

_FULL_SIZE = (media.LONGEST_SIDE, media.LONGEST_SIDE)  # so that no frame is scaled down


class Part(Subset):
    """A subset that keeps its dataset's labels, size and hashes."""

    dataset: Any

    def __init__(self, data: Any, indices: Sequence[int]) -> None:
        super().__init__(data, indices)
        self.classes, self.size = data.classes, getattr(data, "size", None)
        self.frames = getattr(data, "frames", 1)
        if hasattr(data, "digest"):
            self.digest = self._digest

    def __str__(self) -> str:
        return f"{len(self):,} samples of {self.dataset}"

    def label(self, index: int) -> Any:
        return self.dataset.label(self.indices[index])

    def _digest(self, index: int) -> bytes:
        return self.dataset.digest(self.indices[index])


def limited(data: Any, count: int | None) -> Any:
    """At most `count` evenly spaced samples of `data`."""
    return data if count is None or count >= len(data) else Part(data, spread(len(data), count))


def list_videos(path: str) -> list[Video]:
    return Videos(path, _FULL_SIZE, stills=False, together=True).videos


def first_size(path: str, video: bool) -> tuple[int, int]:
    """The height and width of the first readable image or frame."""
    sized = path != "demo" and not is_lmdb(path)  # these two serve several sizes
    if sized and video:
        for clip in list_videos(path):
            with suppress(ValueError):
                return clip.sides()
    elif sized:
        source = open_source(path, None, need_labels=False)
        for index in range(len(source)):
            with suppress(UnreadableError):
                return source.image(index, 1).size[::-1]
    raise UserError(f"the size of the images in {path} is not known. Give --size.")


def stride_of_samples(path: str, frames: int, stride: int) -> int:
    """A generator trained on every nth frame writes only those, so its clips get no stride."""
    if stride == 1 or any(video.length > (frames - 1) * stride for video in list_videos(path)):
        return stride
    notice(
        f"The clips in {path} are too short for --frame_stride {stride}, "
        "so it applies only to the real data."
    )
    return 1
