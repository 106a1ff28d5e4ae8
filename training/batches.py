"""Splits the global batch into micro-batches, assigns them to ranks, and prefetches them."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

import distributed as dist
from cli.stop import stop
from errors import UserError
from model.seeds import derive
from sources.loader import BatchIndices, Loaded, Reader, Samples, in_workers
from sources.passes import unreadable_error

_NOMINAL_RANKS = 8  # a default that must not depend on the number of ranks is chosen for this many


@dataclass(frozen=True)
class Plan:
    batch: int
    micro_batch: int
    world_size: int
    smaller: tuple[int, ...] = ()  # other valid micro-batch sizes, largest first

    @property
    def count(self) -> int:
        """Micro-batches in a step, over all ranks."""
        return self.batch // self.micro_batch

    def indices(self, rank: int) -> range:
        """A rank's micro-batches are adjacent, so that it can add up their gradients pairwise."""
        each, extra = divmod(self.count, self.world_size)
        first = rank * each + min(rank, extra)
        return range(first, first + each + (rank < extra))

    def __str__(self) -> str:
        ranks = f"{self.world_size} ranks" if self.world_size > 1 else "1 rank"
        text = f"{self.batch} = {self.count} x {self.micro_batch} on {ranks}"
        if (idle := self.world_size - self.count) > 0:
            fix = f"--micro_batch {self.smaller[0]}" if self.smaller else "a larger --batch"
            text += f"; {idle} of them idle, which {fix} would help"
        return text


def make_plan(
    batch: int,
    micro_batch: int,
    world_size: int,
    cap: int,
    group: int = 1,
    fixed: bool = False,
    even: bool = False,
) -> Plan:
    """If `micro_batch` is 0, choose one that is at most `cap` and a multiple of `group`.

    With `fixed`, the choice is the same on any number of ranks. With `even`, every rank must get
    equally many micro-batches.
    """
    sizes = [size for size in range(group, batch + 1, group) if batch % size == 0]
    rule = f"divide --batch {batch}"
    if group > 1:
        rule += f" and hold whole stddev groups of {group}"
    if even:
        sizes = [size for size in sizes if batch // size % world_size == 0]
        rule += f" so that {world_size} ranks get equally many, which SyncBatchNorm needs"
    if not sizes:
        unit = group * (world_size if even else 1)
        near = sorted({max(1, batch // unit) * unit, math.ceil(batch / unit) * unit})
        raise UserError(f"no --micro_batch can {rule}. Try --batch {' or '.join(map(str, near))}.")
    if micro_batch and micro_batch not in sizes:
        valid = ", ".join(map(str, sizes))
        raise UserError(f"--micro_batch {micro_batch} must {rule}. Try {valid}, or 0 to choose.")

    if not micro_batch:
        ranks = _NOMINAL_RANKS if fixed and not even else world_size
        fitting = [size for size in sizes if size <= cap] or sizes[:1]
        busiest = {size: math.ceil(batch // size / ranks) * size for size in fitting}
        micro_batch = max(size for size in fitting if busiest[size] <= 1.15 * min(busiest.values()))
    smaller = tuple(size for size in reversed(sizes) if size < micro_batch)
    return Plan(batch, micro_batch, world_size, smaller)


def batch_indices(
    length: int, seed: int, position: int, steps: int, plan: Plan, rank: int
) -> Iterator[BatchIndices]:
    """This rank's micro-batches, cut from an endless stream of shuffled epochs at `position`."""
    epoch = -1
    order = np.arange(0)
    for step, index in ((step, index) for step in range(steps) for index in plan.indices(rank)):
        first = position + step * plan.batch + index * plan.micro_batch
        samples = []
        for place in range(first, first + plan.micro_batch):
            if place // length != epoch:
                epoch = place // length
                # RandomState, because NumPy promises never to change its numbers.
                generator = np.random.RandomState(divmod(derive(seed, "order", epoch), 2**32))
                order = generator.permutation(length)
            samples.append((int(order[place % length]), derive(seed, "sample", place)))
        yield samples


class Prefetcher:
    """Reads a rank's micro-batches one step ahead.

    If reading fails, the rank can thus still do the step that the others have begun, and save.
    """

    def __init__(self, loader: Iterator[Loaded], count: int, micro_batch: int) -> None:
        self._loader = loader
        self._count = count
        self._micro_batch = micro_batch
        self._error: Exception | None = None
        self._ahead = self._read()
        self.starved = len(self._ahead) < count  # not even the first step's data has arrived

    @property
    def stopping(self) -> bool:
        """Whether this rank asks to stop after this step."""
        return self._error is not None or stop.reason() is not None

    def take(self, more: bool) -> list[Loaded]:
        """This step's micro-batches, as `Reader` returns them."""
        batches = self._ahead
        self._ahead = self._read() if more and not self.stopping else []
        return batches

    def _read(self) -> list[Loaded]:
        try:
            results = list(itertools.islice(self._loader, self._count))
            for _, indices, failures in results:
                if len(indices) < self._micro_batch:
                    raise unreadable_error(failures)
        except Exception as error:
            self._error = error
            return []
        return results

    def stop_reason(self) -> str:
        """The signal or flag that stopped the run. If reading failed, that error is raised."""
        if reason := next(filter(None, dist.all_gather(stop.reason())), None):
            return reason
        if self._error is None:
            dist.synchronize()  # until the rank with the error ends the job
        raise self._error or UserError("another rank could not read its data.")


@contextmanager
def prefetching(
    data: Samples,
    plan: Plan,
    seed: int,
    position: int,
    steps: int,
    workers: int,
    device: torch.device,
) -> Iterator[Prefetcher]:
    """This rank's micro-batches for `steps` steps, from the sample at `position` on."""
    own = len(plan.indices(dist.get_rank()))
    indices = batch_indices(len(data), seed, position, steps, plan, dist.get_rank())
    workers = workers if own else 0
    ahead = 2 * math.ceil(own / (workers or 1))
    reader = Reader(data, replace=True)
    pin = device.type == "cuda"
    with in_workers(reader, indices, workers, ahead, pin, may_give_up=True) as loader:
        yield Prefetcher(loader, own, plan.micro_batch)
