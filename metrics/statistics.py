"""Feature statistics of a set of images or clips, for FID and the like, and their disk cache."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import PIL
import torch
from torch import Tensor

import distributed as dist
import media
from cli.console import notice
from cli.outputs import cache_folder, resumable
from distributed.shares import Table, spread, summed
from model.tokenizer import digest
from sources.data import Data
from sources.passes import EvalContext

from .features import Distance, Features
from .scores import moments

MAX_VECTORS = 50_000  # feature vectors that are kept of a set; the moments cover all of it
_CACHE_VERSION = 4  # raise it when the same key would give other numbers
_In = TypeVar("_In")
_Out = TypeVar("_Out")


@dataclass
class ScoringContext(EvalContext):
    """With a `stack`, each batch's result stays on disk until the stack is closed without error.

    A stopped command then resumes. `job` must hold everything that the results depend on.
    """

    stack: ExitStack | None = None
    job: str = ""

    def map(
        self,
        stage: str,
        compute: Callable[[_In], _Out],
        batches: Iterable[tuple[Sequence[int], _In]],
    ) -> Iterator[tuple[Sequence[int], _Out]]:
        """(indices, compute(batch)) for each (indices, batch), on exactly one rank each."""
        if self.stack is None or not all(dist.all_gather(_cache_is_writable())):
            return ((indices, compute(batch)) for indices, batch in batches)
        job = stage, self.job, self.batch
        folder = _cache_path("unfinished", job)
        pieces = self.stack.enter_context(resumable(folder, job))
        done = pieces.done
        for indices, batch in batches:
            if (number := indices[0] // self.batch) not in done:
                pieces.save(number, (list(indices), compute(batch)))
        return pieces.load()


class Statistics(NamedTuple):
    moments: Tensor  # of the images, or of the clips' frames
    clip_moments: Tensor  # of whole clips. For images, their count is 0
    spatial_moments: Tensor  # of sFID's features. For other networks, their count is 0
    rows: Tensor  # the feature vectors of up to MAX_VECTORS evenly spaced images


class Collector:
    """Accumulates this rank's share of a set of `count` samples. All ranks must call `finish`.

    For the samples at `kept`, it also gathers the vectors that are named in `keep` into `rows`.
    """

    def __init__(self, count: int = 0, keep: Sequence[str] = ("images",), frames: int = 1) -> None:
        self.kept = spread(count, MAX_VECTORS // frames)
        self.rows: dict[str, Tensor] = {}
        self._places = {index: place for place, index in enumerate(self.kept)}
        self._tables = {name: Table(len(self._places)) for name in keep}
        self._sums: dict[str, Tensor] = {}  # of all vectors but those of the kept images

    def add(self, vectors: dict[str, Tensor], indices: Sequence[int] = ()) -> None:
        """`vectors` are from `Features.extract`, for the samples at `indices`."""
        kept = [n for n, index in enumerate(indices) if index in self._places]
        for name, rows in vectors.items():
            if kept and name in self._tables and rows.numel():
                places = [self._places[indices[n]] for n in kept]
                self._tables[name].put(places, rows.reshape(len(indices), -1)[kept])
                if name == "images":
                    rows = rows[sorted(set(range(len(rows))) - set(kept))]
            if len(rows) and name != "logits":
                key = "images" if name == "frames" else name
                self._sums[key] = moments(rows).add_(self._sums.get(key, 0))

    def finish(self, device: torch.device) -> Statistics:
        self.rows = {name: table.gather() for name, table in self._tables.items()}
        rows = self.rows["images"]
        images, *others = (summed(self._sums.get(name)) for name in ("images", "clips", "spatial"))
        # Summed in the samples' order, so that the number of ranks changes no bit.
        for part in rows.split(2048) if len(rows) else ():
            images = moments(part.to(device)).cpu().add_(0 if images is None else images)
        images, clips, spatial = (torch.zeros(1, 1) if x is None else x for x in (images, *others))
        return Statistics(images, clips, spatial, rows)


def gather_lists(batches: Iterable[dict[str, list[float]]]) -> dict[str, list[float]]:
    """Joins the per-sample values of all ranks' batches, by name."""
    joined: dict[str, list[float]] = defaultdict(list)
    for batch in (batch for rank in dist.all_gather(list(batches)) for batch in rank):
        for name, values in batch.items():
            joined[name] += values
    return joined


def describe(network: Features | Distance | None) -> dict[str, str] | None:
    """What identifies a feature network or a perceptual distance in a score's settings."""
    if network is None:
        return None
    resize = {"resize": network.resize} if isinstance(network, Features) else {}
    return {"name": network.name, "weights": digest(network.state_dict().values()), **resize}


def hash_dataset(data: Data, work: EvalContext) -> str:
    """A hash of all samples: from the dataset's `digest` if it has one, or else from the pixels."""
    table = Table(len(data))
    if len(data) and data.digest(0):
        for part in work.deal(len(data), "hashing the data", 64):
            table.put(
                part, torch.tensor([list(data.digest(n) or b"") for n in part], dtype=torch.uint8)
            )
    else:
        for indices, batch in work.images(data, "hashing the data"):
            hashes = [digest([torch.tensor(x.shape), x]).encode() for x in media.to_uint8(batch)]
            table.put(indices, torch.tensor([list(x) for x in hashes], dtype=torch.uint8))
    return digest([table.gather()])


def _cache_path(name: str, key: object) -> Path:
    hashed = hashlib.sha256(ascii((_CACHE_VERSION, PIL.__version__, key)).encode()).hexdigest()
    return cache_folder() / f"{name}-{hashed[:24]}"


def _cache_is_writable() -> bool:
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return os.access(cache_folder(), os.W_OK)
    return False


def dataset_statistics(
    data: Data, data_hash: str, network: Features, work: ScoringContext
) -> Statistics:
    """Reads them from the cache, or else computes them and stores them there."""
    key = data_hash, describe(network), work.device.type
    path, file = Path(f"{_cache_path(network.name, key)}.pt"), {}
    if dist.is_primary():  # it reads for all ranks, since nodes need not share a disk
        with suppress(dist.CheckpointError):  # a missing or damaged file is made again
            file = dist.load_checkpoint(path)
    cached = [
        tensor for name in Statistics._fields if (tensor := summed(file.get(name))) is not None
    ]
    if cached:
        notice(f"The statistics of {data} come from {path}")
        return Statistics(*cached)

    collector = Collector(len(data))
    batches = work.images(data, "features of the data")
    with ExitStack() as stack:  # its saved batches can go early, as the cache takes their place
        own = replace(work, stack=work.stack and stack)
        for indices, vectors in own.map("data", network.extract, batches):
            collector.add(vectors, indices)
    statistics = collector.finish(work.device)
    try:
        dist.save_checkpoint(statistics._asdict(), path)
    except dist.CheckpointError as error:
        notice(
            f"warning: {error}, so the statistics are not cached. "
            "Set LOCKSTEP_CACHE to another folder."
        )
    return statistics
