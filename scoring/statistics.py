"""What a feature network says about a set of pictures, and the cache that keeps it for a dataset."""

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
from model.tokenizer import digest
from runtime.console import notice
from runtime.stop import stop
from runtime.work import Table, Work, spread, summed

from .features import Features
from .metrics import moments

KEPT = 50_000  # samples whose own vectors are kept; the moments take in any number
_CHUNK = 32  # pictures in the network at once
_VERSION = 1  # raise it when the same key would give other numbers


class Statistics(NamedTuple):
    moments: Tensor
    rows: Tensor  # [up to KEPT, width]
    logits: Tensor  # of the same samples, or empty

    @property
    def size(self) -> int:
        return round(float(self.moments[0, 0]))


def frames(batch: Tensor) -> Tensor:
    """Pictures as they are, and clips [N, C, T, H, W] as [N T, C, H, W]."""
    return batch.transpose(1, 2).flatten(0, 1) if batch.dim() == 5 else batch


class Collector:
    """Takes this rank's pictures. Of a set of `count`, up to KEPT evenly spaced ones also keep their vectors."""

    def __init__(self, network: Features, count: int = 0, logits: bool = False) -> None:
        self._network, self._with_logits = network, logits
        self._places = {index: place for place, index in enumerate(spread(count, KEPT))}
        self._rows, self._logits = Table(len(self._places)), Table(len(self._places))
        self._others: Tensor | None = None  # the moments of those that are not kept

    def add(self, images: Tensor, indices: Sequence[int] = ()) -> None:
        # A sample is scored as it would be saved, so a model and a folder of its pictures agree.
        outputs = [self._network(media.to_uint8(part) / 127.5 - 1) for part in frames(images).split(_CHUNK)]
        rows = torch.cat([rows for rows, _ in outputs])
        kept = [n for n, index in enumerate(indices) if index in self._places] if images.dim() == 4 else []
        if kept:
            places = [self._places[indices[n]] for n in kept]
            self._rows.put(places, rows[kept])
            if self._with_logits and outputs[0][1] is not None:
                self._logits.put(places, torch.cat([logits for _, logits in outputs])[kept])
        if others := sorted(set(range(len(rows))) - set(kept)):
            sums = moments(rows[others])
            self._others = sums if self._others is None else self._others.add_(sums)

    def finish(self) -> Statistics:
        rows, total = self._rows.gather(), summed(self._others)
        for part in rows.split(2048) if len(rows) else ():  # in order, so that the rank count changes no bit
            sums = moments(part.to(next(self._network.parameters(), part).device)).cpu()
            total = sums if total is None else total.add_(sums)
        return Statistics(torch.zeros(1, 1) if total is None else total, rows, self._logits.gather())


def collect(network: Features, count: int, batches: Iterable[tuple[Sequence[int], Tensor]], logits: bool) -> Statistics:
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


def content(data: Any, work: Work) -> str:
    """A hash of every sample and of how it is fitted: of its file if the dataset offers that, or else of its pixels."""
    table, what = Table(len(data)), "hashing the data"
    parts: Iterator[tuple[Sequence[int], Iterator[bytes]]]
    if callable(getattr(data, "digest", None)):
        parts = ((part, map(data.digest, part)) for part in work.deal(len(data), what, 64))
    else:
        parts = ((part, map(_hash, media.to_uint8(batch))) for part, batch in work.pictures(data, what))
    for indices, hashes in parts:
        table.put(indices, torch.tensor([list(own) for own in hashes], dtype=torch.uint8))
    return digest([table.gather()])


def _hash(pixels: Tensor) -> bytes:
    return digest([torch.tensor(pixels.shape), pixels]).encode()


def of_dataset(data: Any, hashed: str, network: Features, work: Work) -> Statistics:
    """From the cache, or else computed and put there. `hashed` is the data's `content`."""
    key = json.dumps([_VERSION, hashed, describe(network), PIL.__version__, work.device.type])
    folder = os.environ.get("LOCKSTEP_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lockstep")
    path = Path(folder, f"{network.name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.pt").expanduser()
    if cached := _load(path):
        notice(f"The statistics of {data} come from {path}")
        return cached
    statistics = collect(network, len(data), work.pictures(data, "features of the data"), logits=False)
    if dist.any_rank(stop.gave_up):  # some samples were never read
        return statistics
    try:
        dist.save_checkpoint({"moments": statistics.moments, "rows": statistics.rows}, path)
    except dist.CheckpointError as error:
        notice(f"warning: {error}, so the statistics are not cached. Set LOCKSTEP_CACHE to another folder.")
    return statistics


def _load(path: Path) -> Statistics | None:
    """The primary rank reads for all, since nodes need not share a disk. A damaged file is made again."""
    sums = rows = None
    if dist.is_primary():
        with suppress(dist.CheckpointError, KeyError, TypeError):
            file = dist.load_checkpoint(path)
            sums, rows = file["moments"], file["rows"]
    sums, rows = summed(sums), summed(rows)
    return None if sums is None or rows is None else Statistics(sums, rows, torch.zeros(0))
