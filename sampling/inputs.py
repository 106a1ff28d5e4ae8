"""Reads a tokenizer's inputs as streams of frames: images in batches, whole videos one by one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

import media
from cli.console import notice, progress_bar, with_progress
from cli.models import LoadedModel
from cli.ranks import check_same
from clips import Clips, play
from dataset import default_size, open_pixels
from distributed.shares import shares, spread
from errors import UnreadableError, UserError
from model.spec import DataSpec, Size
from model.tokenizer import psnr
from sources.base import Label
from sources.containers import is_packed
from sources.data import Data, Part
from sources.loader import to_device
from sources.options import ReadOptions
from sources.passes import EvalContext, check_readable, too_many_unreadable, unreadable_error
from sources.video_index import Videos
from sources.video_reader import MOVIES

_CLEARLY_BETTER = 0.25  # dB; a smaller difference between the two blocks could be chance


class Item(NamedTuple):
    """What is known about an input before it is decoded."""

    name: str
    label: Label = 0
    length: int = 1  # frames
    fps: float = 25


class Stream(NamedTuple):
    places: list[int]  # of its samples, among those chosen
    frames: Iterator[Any]
    source: Tensor | None = None


class Inputs(Protocol):
    path: str
    count: int
    classes: Sequence[str] = ()
    batched: bool = False

    def item(self, index: int) -> Item: ...

    def caption(self, index: int) -> str:
        return ""

    def stream(self, index: int) -> Iterator[Any]:
        """One input's frames on the device, each as a batch of one."""

    def batches(self, chosen: Sequence[int]) -> Iterator[Stream]:
        """This rank's share of `chosen`."""
        own = [place for (place,) in shares(len(chosen))]
        total = sum(self.item(chosen[place]).length for place in own)
        with progress_bar(total, "frame", aside="encoding") as bar:
            for place in own:
                yield Stream([place], with_progress(self.stream(chosen[place]), bar))


class WholeVideos(Inputs):
    """Videos of any length. Only a few frames are in memory at a time."""

    def __init__(
        self,
        path: str,
        spec: DataSpec,
        options: ReadOptions,
        stills: bool,
        labels: bool,
        context: EvalContext,
    ) -> None:
        assert spec.size
        found = Videos(path, spec.size, stills, True, labels, options=options.following(spec))
        broken = found.failures()
        if not found.videos:
            raise UserError(f"{broken[0]}. Repair it, or give another video.")
        if too_many_unreadable(len(broken), len(broken) + len(found.videos)):
            raise unreadable_error(broken)
        check_same({"the input data": f"fingerprint {found.fingerprint()}, {found.contents()}"})
        for note in (*found.notes, *(f"{line}; left out" for line in broken)):
            notice(note)
        self.path = path
        self.count = len(found.videos)
        self.classes = found.classes
        self.data = found
        self._device = context.device
        self._fit = {name: getattr(spec, name) for name in ("size", "channels", "crop", "resample")}

    def caption(self, index: int) -> str:
        return self.data.caption(index)

    def item(self, index: int) -> Item:
        video = self.data.videos[index]
        return Item(video.name, video.label if self.classes else 0, video.length, video.fps)

    def stream(self, index: int) -> Iterator[Tensor]:
        frames = with_progress(play(self.data.videos[index], **self._fit))
        return (frame[None].to(self._device) for frame in frames)


class Batched(Inputs):
    """Images, or windows of `length` frames, read by loader workers."""

    batched = True

    def __init__(self, data: Data, context: EvalContext) -> None:
        check_same({"the input data": data})
        check_readable(data)
        for note in data.notes:
            notice(note)
        self.path = data.path
        self.count = len(data)
        self.classes = data.classes
        self.data = data
        self._context = context

    def caption(self, index: int) -> str:
        return self.data.caption(index)

    def item(self, index: int) -> Item:
        fps = self.data.fps(index) if isinstance(self.data, Clips) else 25
        return Item(
            self.data.name(index), self.data.label(index), self.data.base_spec.frames or 1, fps
        )

    def stream(self, index: int) -> Iterator[Tensor]:
        yield from _frames(to_device(self.data[index].input[None], self._context.device))

    def batches(self, chosen: Sequence[int]) -> Iterator[Stream]:
        for places, batch in self._context.read(Part(self.data, chosen), "encoding"):
            yield Stream(places, _frames(batch.input), batch.source)


def _frames(batch: Tensor) -> Iterator[Tensor]:
    return iter(batch.unbind(2) if batch.dim() == 5 else [batch])


def _is_movie(path: str) -> bool:
    return os.path.isfile(path) and path.lower().endswith(MOVIES)


def open_inputs(
    path: str,
    tokenizer: LoadedModel,
    spec: DataSpec,
    options: ReadOptions,
    stills: bool,
    context: EvalContext,
    labels: bool = False,
) -> Inputs:
    """With `stills`, a video tokenizer takes each image alone, and not as its folder's frame."""
    if tokenizer.network.video or _is_movie(path):
        stills = stills or tokenizer.spec.frames == 1 or is_packed(path)
        return WholeVideos(path, spec, options, stills, labels, context)
    data = open_pixels(path, spec, options, None if labels else False)
    data.notes = data.notes if labels else []
    return Batched(data, context)


def adapt_to_data(
    tokenizer: LoadedModel,
    path: str,
    options: ReadOptions,
    size: Size | None,
    old_relu: bool | None,
) -> LoadedModel:
    """Settle from the images at `path` what an upstream file does not record and no flag gives."""
    if not tokenizer.file.upstream or _is_movie(path):
        return tokenizer
    if not size:
        own = min(tokenizer.network.config.size)
        if min(size := default_size(path, own, options)) < own:
            tokenizer = tokenizer.rebuilt(size=size)
        used = media.format_size(tokenizer.network.config.size)
        notice(f"{tokenizer.file.path} runs at size {used}. --size sets another.")
    if old_relu is not None or "old_relu" not in tokenizer.file.architecture:
        return tokenizer

    data = open_pixels(path, tokenizer.pixels, options)
    images = []
    check_readable(data)
    for index in spread(len(data), 16):
        with suppress(UnreadableError):
            images.append(data[index][0])
    batch = to_device(torch.stack(images), tokenizer.device)
    older = tokenizer.rebuilt(old_relu=True)
    networks = (tokenizer.network, older.network)
    new, old = (psnr(x.from_codes(x.to_codes(batch)), batch).mean().item() for x in networks)
    if old < new + _CLEARLY_BETTER:
        return tokenizer
    notice(
        f"Using --old_relu, which reconstructs these images better ({old:.1f} against {new:.1f} "
        "dB). --no-old_relu keeps upstream's newer residual block."
    )
    return older
