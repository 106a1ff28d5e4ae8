"""Reads a tokenizer's inputs as streams of frames: images in batches, whole videos one by one."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.utils.data import Subset

from checkpoints import LoadedModel
from clips import Clips, play
from dataset import Pictures
from errors import UserError
from runtime.console import counted, notice, progress_bar
from runtime.evaluation import EvalContext, check_readable, shares
from runtime.loader import to_device
from sources.base import Label
from sources.packed import is_packed
from sources.video_index import Videos
from sources.video_reader import MOVIES


class Item(NamedTuple):
    """What is known about an input before it is decoded."""

    name: str
    label: Label = 0
    length: int = 1  # frames
    fps: float = 25


class Inputs(Protocol):
    count: int
    classes: Sequence[str] = ()
    batched: bool = False

    def item(self, index: int) -> Item: ...

    def stream(self, index: int) -> Iterator[Any]:
        """One input's frames on the device, each as a batch of one."""

    def batches(self, chosen: Sequence[int]) -> Iterator[tuple[list[int], Iterator[Any]]]:
        """This rank's share of `chosen`: positions in that list, and their stream of frames."""
        own = [place for (place,) in shares(len(chosen))]
        total = sum(self.item(chosen[place]).length for place in own)
        with progress_bar(total, "frame", aside="encoding") as bar:
            for place in own:
                yield [place], counted(self.stream(chosen[place]), bar)


class WholeVideos(Inputs):
    """Videos of any length. Only a few frames are in memory at a time."""

    def __init__(
        self, path: str, fit: dict[str, Any], stills: bool, labels: bool, context: EvalContext
    ) -> None:
        found = Videos(path, fit["size"], stills, together=True, labels=labels)
        broken = [f"cannot read {x} in {path}: {why}" for x, why in sorted(found.broken.items())]
        if not found.videos:
            raise UserError(f"{broken[0]}. Repair it, or give another video.")
        for note in (*found.notes, *(f"{line}; left out" for line in broken)):
            notice(note)
        self.count, self.classes = len(found.videos), found.classes
        self._videos, self._fit, self._device = found.videos, fit, context.device

    def item(self, index: int) -> Item:
        video = self._videos[index]
        return Item(video.name, video.label if self.classes else 0, video.length, video.fps)

    def stream(self, index: int) -> Iterator[Tensor]:
        frames = counted(play(self._videos[index], **self._fit))
        return (frame[None].to(self._device) for frame in frames)


class Batched(Inputs):
    """Images, or windows of `length` frames, read by loader workers."""

    batched = True

    def __init__(self, data: Pictures | Clips, context: EvalContext, length: int = 1) -> None:
        check_readable(data)
        for note in data.notes:
            notice(note)
        self.count, self.classes = len(data), data.classes
        self._data, self._length, self._context = data, length, context

    def item(self, index: int) -> Item:
        fps = self._data.fps(index) if isinstance(self._data, Clips) else 25
        return Item(self._data.name(index), self._data.label(index), self._length, fps)

    def stream(self, index: int) -> Iterator[Tensor]:
        sample = self._data[index]
        pixels = sample if isinstance(sample, Tensor) else sample[0]
        yield from _frames(to_device(pixels[None], self._context.device))

    def batches(self, chosen: Sequence[int]) -> Iterator[tuple[list[int], Iterator[Tensor]]]:
        batches = self._context.images(Subset(self._data, chosen), "encoding")
        return ((places, _frames(batch)) for places, batch in batches)


def _frames(batch: Tensor) -> Iterator[Tensor]:
    return iter(batch.unbind(2) if batch.dim() == 5 else [batch])


def fit_for(tokenizer: LoadedModel) -> dict[str, Any]:
    """A dataset's arguments for resizing and cropping as in the tokenizer's training."""
    config = tokenizer.network.config
    return {"size": config.size, "channels": config.channels, **tokenizer.fitting}


def open_inputs(
    path: str, tokenizer: LoadedModel, stills: bool, context: EvalContext, labels: bool = False
) -> Inputs:
    """With `stills`, a video tokenizer takes each image alone, and not as its folder's frame."""
    if tokenizer.network.video or (os.path.isfile(path) and path.lower().endswith(MOVIES)):
        stills = stills or tokenizer.file["flags"].get("frames") == 1 or is_packed(path)
        return WholeVideos(path, fit_for(tokenizer), stills, labels, context)
    data = Pictures(path, **fit_for(tokenizer), labels=None if labels else False)
    data.notes = data.notes if labels else []
    return Batched(data, context)
