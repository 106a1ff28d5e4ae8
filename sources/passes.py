"""A pass over a dataset outside the training loop, such as validation, shared among the ranks."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from cli.console import progress_bar, with_progress
from cli.stop import stop
from distributed.shares import shares
from errors import UserError

from .loader import Reader, Samples, in_workers, to_device

_FIRST_PROBES = 32  # samples to try
_MOST_PROBES = 1000  # if one of those is unreadable


def too_many_unreadable(count: int, total: int) -> bool:
    """Over 5% is too many. A small dataset may have two, if that is at most half of it."""
    return count > min(total / 2, max(2, total / 20))


def unreadable_error(failures: Sequence[str]) -> UserError:
    examples = "".join(f"\n  {failure}" for failure in list(dict.fromkeys(failures))[:3])
    return UserError(
        f"over 5% of the data is unreadable. Repair or remove the files, such as:{examples}"
    )


def check_readable(data: Samples) -> list[str]:
    """Refuse data if too much of a random subset is unreadable. Returns the failures."""
    if len(data) == 0:
        raise UserError("the dataset is empty.")
    probes = random.Random(0).sample(range(len(data)), min(len(data), _MOST_PROBES))
    failures = list[str]()
    for tried, index in enumerate(with_progress(probes), 1):
        failures += Reader(data, replace=False)[[(index, index)]].failures
        if too_many_unreadable(len(failures), len(probes)):
            raise unreadable_error(failures)
        if tried == _FIRST_PROBES and not failures:
            break
    return failures


@dataclass
class EvalContext:
    """The device, batch size and loader workers of such passes. All ranks make each pass."""

    device: torch.device
    batch: int = 16
    workers: int = 0
    _named: set[str] = field(default_factory=set)

    def deal(self, count: int, what: str, size: int | None = None) -> Iterator[range]:
        """This rank's `shares`, with a progress bar."""
        size = size or self.batch
        parts = shares(count, size)
        with progress_bar(len(parts), "batch", aside=what) as bar:
            yield from with_progress(stop.between(parts, math.ceil(count / size)), bar)

    def read(
        self, data: Samples, what: str, failures: list[str] | None = None
    ) -> Iterator[tuple[list[int], Any]]:
        """This rank's share of `data`, as (indices, batch on the device).

        An unreadable sample is left out. The reason is added to `failures`, or else printed once.
        """
        parts = shares(len(data), self.batch)
        tasks = ([(index, index) for index in part] for part in parts)
        options = {"pin": self.device.type == "cuda", "may_give_up": bool(stop.abandon_validation)}
        with (
            in_workers(Reader(data, replace=False), tasks, self.workers, **options) as results,
            progress_bar(len(parts), "batch", aside=what) as bar,
        ):
            batches = stop.between(results, math.ceil(len(data) / self.batch))
            for samples, indices, failed in with_progress(batches, bar):
                if failures is not None:
                    failures += failed
                else:
                    for failure in sorted(set(failed) - self._named):
                        tqdm.write(f"{failure}; left out")
                    self._named.update(failed)
                if indices:
                    yield indices, to_device(samples, self.device)

    def images(self, data: Samples, what: str) -> Iterator[tuple[list[int], Tensor]]:
        """The same without the conditions, which a user's dataset may not have."""
        for indices, batch in self.read(data, what):
            yield indices, batch if isinstance(batch, Tensor) else batch[0]
