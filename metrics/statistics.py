"""What a feature network says about a set of images or clips, and the cache that keeps it for a dataset."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import PIL
import torch
from torch import Tensor

import distributed as dist
import media
from errors import UserError
from model.tokenizer import digest
from runtime.console import notice
from runtime.evaluation import EvalContext, Table, spread, summed
from runtime.stop import stop

from .features import Features, over_time
from .i3d import I3D, LEAST_FRAMES
from .scores import moments

KEPT = 50_000  # samples whose own vectors are kept; the moments take in any number
_CHUNK = 32  # images in the network at once
_I3D_CHUNK = 64  # frames, of whole clips
_VERSION = 1  # raise it when the same key would give other numbers


class Statistics(NamedTuple):
    """Of images. For a set of clips they are of its frames, and `clips` has those of the whole clips."""

    moments: Tensor
    rows: Tensor  # [up to KEPT, width]
    logits: Tensor  # of the same samples, or empty
    clips: "Statistics | None" = None

    @property
    def size(self) -> int:
        return round(float(self.moments[0, 0]))

    @property
    def width(self) -> int:
        return len(self.moments) - 1


def frames(batch: Tensor) -> Tensor:
    """Images as they are, and clips [N, C, T, H, W] as [N T, C, H, W]."""
    return batch.transpose(1, 2).flatten(0, 1) if batch.dim() == 5 else batch


def is_moving(batch: Tensor) -> bool:
    """A clip of one frame is an image."""
    return batch.dim() == 5 and batch.shape[2] > 1


def check_length(network: Features | None, length: int) -> None:
    """Refuse samples of `length` frames that the network cannot judge."""
    if isinstance(network, I3D) and length < LEAST_FRAMES:
        these = f"have {length}" if length > 1 else "are images"
        raise UserError(
            f"--features i3d needs clips of {LEAST_FRAMES} frames or more, and these {these}. Score longer clips "
            "(--frames), or give an image network, such as inception."
        )


class _Vectors:
    """This rank's part of a set of `count`, in which up to KEPT evenly spaced samples also keep their vectors."""

    def __init__(self, count: int) -> None:
        self._places = {index: place for place, index in enumerate(spread(count, KEPT))}
        self._rows, self._logits = Table(len(self._places)), Table(len(self._places))
        self._others: Tensor | None = None  # the moments of those that are not kept

    def add(self, rows: Tensor, indices: Sequence[int] = (), logits: Tensor | None = None) -> None:
        if kept := [n for n, index in enumerate(indices) if index in self._places]:
            places = [self._places[indices[n]] for n in kept]
            self._rows.put(places, rows[kept])
            if logits is not None:
                self._logits.put(places, logits[kept])
        if others := sorted(set(range(len(rows))) - set(kept)):
            sums = moments(rows[others])
            self._others = sums if self._others is None else self._others.add_(sums)

    def finish(self, device: torch.device) -> Statistics:
        rows, total = self._rows.gather(), summed(self._others)
        for part in (
            rows.split(2048) if len(rows) else ()
        ):  # in order, so that the rank count changes no bit
            sums = moments(part.to(device)).cpu()
            total = sums if total is None else total.add_(sums)
        return Statistics(
            torch.zeros(1, 1) if total is None else total, rows, self._logits.gather()
        )


class Collector:
    """Takes this rank's share of `count` images or clips. A frame passes through the network once, for both uses."""

    def __init__(self, network: Features, count: int = 0, logits: bool = False) -> None:
        self._network, self._with_logits = network, logits
        self._images, self._clips = _Vectors(count), _Vectors(count)

    def add(self, images: Tensor, indices: Sequence[int] = ()) -> None:
        length = images.shape[2] if images.dim() == 5 else 1
        check_length(self._network, length)
        if isinstance(self._network, I3D):
            self._clips.add(self._judge(images, max(1, _I3D_CHUNK // length))[0], indices)
            self._images.add(images.new_zeros(len(images) * length, 0))  # they are only counted
            return
        rows, logits = self._judge(frames(images), _CHUNK)
        self._images.add(rows, indices if length == 1 else (), logits)
        if length > 1:
            self._clips.add(over_time(rows.unflatten(0, (-1, length))), indices)

    def _judge(self, samples: Tensor, chunk: int) -> tuple[Tensor, Tensor | None]:
        # A sample is scored as it would be saved, so a model and a folder of its images agree.
        rows, logits = zip(
            *(self._network(media.to_uint8(part) / 127.5 - 1) for part in samples.split(chunk))
        )
        return torch.cat(rows), torch.cat(logits) if self._with_logits and logits[
            0
        ] is not None else None

    def finish(self) -> Statistics:
        device = next(self._network.parameters(), torch.zeros(0)).device
        images, clips = self._images.finish(device), self._clips.finish(device)
        return images._replace(clips=clips if clips.size else None)


def collect(
    network: Features, count: int, batches: Iterable[tuple[Sequence[int], Tensor]], logits: bool
) -> Statistics:
    collector = Collector(network, count, logits)
    for indices, images in batches:
        collector.add(images, indices)
    return collector.finish()


def describe(network: Any) -> dict[str, str] | None:
    """What a score owes to its network."""
    if network is None:
        return None
    resize = {"resize": network.resize} if isinstance(network, Features) else {}
    return {"name": network.name, "weights": digest(network.state_dict().values()), **resize}


def content(data: Any, work: EvalContext) -> str:
    """A hash of every sample and of how it is fitted: of its file if the dataset offers that, or else of its pixels."""
    table, what = Table(len(data)), "hashing the data"
    parts: Iterator[tuple[Sequence[int], Iterator[bytes]]]
    if callable(getattr(data, "digest", None)):
        parts = ((part, map(data.digest, part)) for part in work.deal(len(data), what, 64))
    else:
        parts = (
            (part, map(_hash, media.to_uint8(batch))) for part, batch in work.images(data, what)
        )
    for indices, hashes in parts:
        table.put(indices, torch.tensor([list(own) for own in hashes], dtype=torch.uint8))
    return digest([table.gather()])


def _hash(pixels: Tensor) -> bytes:
    return digest([torch.tensor(pixels.shape), pixels]).encode()


def of_dataset(data: Any, hashed: str, network: Features, work: EvalContext) -> Statistics:
    """From the cache, or else computed and put there. `hashed` is the data's `content`."""
    key = json.dumps([_VERSION, hashed, describe(network), PIL.__version__, work.device.type])
    folder = os.environ.get("LOCKSTEP_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lockstep"
    )
    path = Path(
        folder, f"{network.name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.pt"
    ).expanduser()
    if cached := _load(path):
        notice(f"The statistics of {data} come from {path}")
        return cached
    statistics = collect(
        network, len(data), work.images(data, "features of the data"), logits=False
    )
    if dist.any_rank(stop.gave_up):  # some samples were never read
        return statistics
    clips = statistics.clips.moments if statistics.clips else None
    try:
        dist.save_checkpoint(
            {"moments": statistics.moments, "rows": statistics.rows, "clips": clips}, path
        )
    except dist.CheckpointError as error:
        notice(
            f"warning: {error}, so the statistics are not cached. Set LOCKSTEP_CACHE to another folder."
        )
    return statistics


def _load(path: Path) -> Statistics | None:
    """The primary rank reads for all, since nodes need not share a disk. A damaged file is made again."""
    sums = rows = clips = None
    if dist.is_primary():
        with suppress(dist.CheckpointError, KeyError, TypeError):
            file = dist.load_checkpoint(path)
            sums, rows, clips = file["moments"], file["rows"], file["clips"]
    sums, rows, clips, nothing = summed(sums), summed(rows), summed(clips), torch.zeros(0)
    if sums is None or rows is None:
        return None
    return Statistics(
        sums, rows, nothing, None if clips is None else Statistics(clips, nothing, nothing)
    )
