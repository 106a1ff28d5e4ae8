"""How the global batch is cut into micro-batches and dealt to the ranks, and which samples each gets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from errors import UserError
from runtime.loader import BatchIndices
from runtime.seeds import derive

_NOMINAL_RANKS = 8  # a default that must not depend on the rank count is chosen for this many


@dataclass(frozen=True)
class Plan:
    batch: int
    micro_batch: int
    world_size: int
    smaller: tuple[int, ...] = ()  # micro-batches that would work too, largest first

    @property
    def count(self) -> int:
        return self.batch // self.micro_batch

    def indices(self, rank: int) -> range:
        return range(rank, self.count, self.world_size)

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
    """`micro_batch` 0 chooses one: at most `cap`, in whole `group`s, and if `fixed` the same on any rank count.

    With `even`, every rank must get equally many micro-batches.
    """
    sizes = [size for size in range(group, batch + 1, group) if batch % size == 0]
    rule = f"divide --batch {batch}" + (
        f" and hold whole stddev groups of {group}" if group > 1 else ""
    )
    if even:
        sizes = [size for size in sizes if batch // size % world_size == 0]
        rule += f" so that {world_size} ranks get equally many, which SyncBatchNorm needs"
    if not sizes:
        unit = group * (world_size if even else 1)
        near = sorted({max(1, batch // unit) * unit, math.ceil(batch / unit) * unit})
        raise UserError(f"no --micro_batch can {rule}. Try --batch {' or '.join(map(str, near))}.")
    if micro_batch and micro_batch not in sizes:
        raise UserError(
            f"--micro_batch {micro_batch} must {rule}. Try {', '.join(map(str, sizes))}, or 0 to choose."
        )

    def busiest(size: int) -> int:
        return (
            math.ceil(batch // size / (_NOMINAL_RANKS if fixed and not even else world_size)) * size
        )

    if not micro_batch:
        fitting = [size for size in sizes if size <= cap] or sizes[:1]
        micro_batch = max(
            size for size in fitting if busiest(size) <= 1.15 * min(map(busiest, fitting))
        )
    return Plan(
        batch,
        micro_batch,
        world_size,
        tuple(size for size in reversed(sizes) if size < micro_batch),
    )


def batch_indices(
    length: int, seed: int, position: int, steps: int, plan: Plan, rank: int
) -> Iterator[BatchIndices]:
    """This rank's micro-batches, cut from one endless stream of permutations at `position` samples in."""
    epoch, order = -1, np.arange(0)
    for first in range(position, position + steps * plan.batch, plan.batch):
        for index in plan.indices(rank):
            errand = []
            for place in range(
                first + index * plan.micro_batch, first + (index + 1) * plan.micro_batch
            ):
                if place // length != epoch:
                    epoch = (
                        place // length
                    )  # RandomState, because NumPy promises never to change its numbers
                    order = np.random.RandomState(
                        divmod(derive(seed, "order", epoch), 2**32)
                    ).permutation(length)
                errand.append((int(order[place % length]), derive(seed, "sample", place)))
            yield errand
