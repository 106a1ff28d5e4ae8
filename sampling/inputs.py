"""What a tokenizer is given, as streams of frames: images or windows in batches, or whole videos one at a time."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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

from .way import flag


class Item(NamedTuple):
    name: str
    label: Label = 0
    length: int = 1  # frames
    fps: float = 25


class Inputs:
    """Samples of any length, which go one at a time and hold few frames in memory."""

    classes: Sequence[str] = ()
    batched = False

    def __init__(self, count: int, work: EvalContext) -> None:
        self.count, self.work = count, work

    def item(self, index: int) -> Item:
        raise NotImplementedError

    def stream(self, index: int) -> Iterator[Any]:
        """One sample's frames on the device, each a batch of one."""
        raise NotImplementedError

    def batches(self, chosen: Sequence[int]) -> Iterator[tuple[list[int], Iterator[Any]]]:
        """This rank's share of the samples `chosen`, as their places in that list and a stream of their frames."""
        own = [place for (place,) in shares(len(chosen))]
        with progress_bar(
            sum(self.item(chosen[place]).length for place in own), "frame", aside="coding"
        ) as bar:
            for place in own:
                yield [place], counted(self.stream(chosen[place]), bar)


class WholeVideos(Inputs):
    def __init__(
        self, path: str, fit: dict[str, Any], stills: bool, labels: bool, work: EvalContext
    ) -> None:
        found = Videos(path, fit["size"], stills, together=True, labels=labels)
        broken = [
            f"cannot read {name} in {path}: {why}" for name, why in sorted(found.broken.items())
        ]
        if not found.videos:
            raise UserError(f"{broken[0]}. Repair it, or give another video.")
        for note in (*found.notes, *(f"{line}; left out" for line in broken)):
            notice(note)
        super().__init__(len(found.videos), work)
        self._videos, self._fit, self.classes = found.videos, fit, found.classes

    def item(self, index: int) -> Item:
        video = self._videos[index]
        return Item(video.name, video.label if self.classes else 0, video.length, video.fps)

    def stream(self, index: int) -> Iterator[Tensor]:
        return (
            frame[None].to(self.work.device)
            for frame in counted(play(self._videos[index], **self._fit))
        )


class Batched(Inputs):
    """Images, or windows of `length` frames, which loader workers read."""

    batched = True

    def __init__(self, data: Pictures | Clips, work: EvalContext, length: int = 1) -> None:
        check_readable(data)
        for note in data.notes:
            notice(note)
        super().__init__(len(data), work)
        self._data, self._length, self.classes = data, length, data.classes

    def item(self, index: int) -> Item:
        data = self._data
        return Item(
            data.name(index),
            data.label(index),
            self._length,
            data.fps(index) if isinstance(data, Clips) else 25,
        )

    def stream(self, index: int) -> Iterator[Tensor]:
        sample = self._data[index]
        yield from _frames(
            to_device((sample if isinstance(sample, Tensor) else sample[0])[None], self.work.device)
        )

    def batches(self, chosen: Sequence[int]) -> Iterator[tuple[list[int], Iterator[Tensor]]]:
        return (
            (places, _frames(batch))
            for places, batch in self.work.images(Subset(self._data, chosen), "coding")
        )


def _frames(batch: Tensor) -> Iterator[Tensor]:
    return iter(batch.unbind(2) if batch.dim() == 5 else [batch])


def fit_for(tokenizer: LoadedModel) -> dict[str, Any]:
    """The arguments with which a dataset fits its samples as in the tokenizer's training."""
    return {
        "size": tokenizer.network.config.size,
        "channels": tokenizer.network.config.channels,
        **tokenizer.fitting,
    }


@dataclass(kw_only=True)
class Reading:
    """A video tokenizer's input."""

    stills: bool = flag(
        "each image is a sample, and not a frame of its folder's video", False, action="store_true"
    )

    def open_inputs(
        self, path: str, tokenizer: LoadedModel, work: EvalContext, labels: bool = False
    ) -> Inputs:
        if not (
            tokenizer.network.video or (os.path.isfile(path) and path.lower().endswith(MOVIES))
        ):
            data = Pictures(path, **fit_for(tokenizer), labels=None if labels else False)
            data.notes = data.notes if labels else []
            return Batched(data, work)
        stills = self.stills or tokenizer.file["flags"].get("frames") == 1 or is_packed(path)
        return WholeVideos(path, fit_for(tokenizer), stills, labels, work)
