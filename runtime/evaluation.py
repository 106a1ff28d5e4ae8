"""Shares a pass over data, such as validation, among the ranks, and gathers the results."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import distributed as dist
from errors import UserError

from .console import counted, progress_bar
from .loader import Reader, in_workers, to_device

_MESSAGE_CELLS = 2**22  # numbers in one collective, which may copy them
_FIRST_PROBES, _MOST_PROBES = 32, 1000  # samples to try first, and in all if one is unreadable


def spread(length: int, count: int) -> list[int]:
    """Up to `count` indices, evenly spaced below `length`."""
    count = min(length, count)
    return [index * length // count for index in range(count)]


def shares(count: int, size: int = 1) -> list[range]:
    """This rank's chunks of `range(count)`. The chunks are the same on any number of ranks."""
    starts = range(dist.get_rank() * size, count, dist.get_world_size() * size)
    return [range(start, min(start + size, count)) for start in starts]


def read_in_order(
    data: Any, batch: int, device: torch.device, workers: int = 0, failures: list[str] | None = None
) -> Iterator[tuple[list[int], Any]]:
    """This rank's share of `data`, as (indices, batch on the device).

    An unreadable sample is left out. The reason is added to `failures`, or else printed.
    """
    tasks = ([(index, index) for index in part] for part in shares(len(data), batch))
    with in_workers(
        Reader(data, replace=False), tasks, workers, pin=device.type == "cuda"
    ) as results:
        for samples, indices, failed in counted(results):
            if failures is not None:
                failures += failed
            elif failed:
                tqdm.write("\n".join(f"{failure}; left out" for failure in failed))
            if indices:
                yield indices, to_device(samples, device)


def too_many_unreadable(count: int, total: int) -> bool:
    """Over 5% is too many. A small dataset may have two, if that is at most half of it."""
    return count > min(total / 2, max(2, total / 20))


def unreadable_error(failures: Sequence[str]) -> UserError:
    examples = "".join(f"\n  {failure}" for failure in list(dict.fromkeys(failures))[:3])
    return UserError(
        f"over 5% of the data is unreadable. Repair or remove the files, such as:{examples}"
    )


def check_readable(data: Any) -> list[str]:
    """Refuse data if too much of a random subset is unreadable. Returns the failures."""
    if len(data) == 0:
        raise UserError("the dataset is empty.")
    probes = random.Random(0).sample(range(len(data)), min(len(data), _MOST_PROBES))
    failures = list[str]()
    for tried, index in enumerate(counted(probes), 1):
        failures += Reader(data, replace=False)[[(index, index)]][2]
        if too_many_unreadable(len(failures), len(probes)):
            raise unreadable_error(failures)
        if tried == _FIRST_PROBES and not failures:
            break
    return failures


@dataclass
class EvalContext:
    """The device, batch size and loader workers for work outside the training loop."""

    device: torch.device
    batch: int = 16
    workers: int = 0
    _named: set[str] = field(default_factory=set)

    def deal(self, count: int, what: str, size: int | None = None) -> Iterator[range]:
        """This rank's `shares`, with a progress bar."""
        parts = shares(count, size or self.batch)
        with progress_bar(len(parts), "batch", aside=what) as bar:
            yield from counted(parts, bar)

    def read(self, data: Any, what: str) -> Iterator[tuple[list[int], Any]]:
        """`read_in_order` with a progress bar. An unreadable sample is reported only once."""
        failures: list[str] = []
        with progress_bar(len(shares(len(data), self.batch)), "batch", aside=what) as bar:
            yield from counted(
                read_in_order(data, self.batch, self.device, self.workers, failures), bar
            )
        for failure in sorted(set(failures) - self._named):
            tqdm.write(f"{failure}; left out")
        self._named.update(failures)

    def images(self, data: Any, what: str) -> Iterator[tuple[list[int], Tensor]]:
        """The same without the labels, if there are any."""
        for indices, batch in self.read(data, what):
            yield indices, batch if isinstance(batch, Tensor) else batch[0]


class Table:
    """A CPU table with a row for each of `count` samples, filled in by the rank that has it."""

    def __init__(self, count: int) -> None:
        self._filled = torch.zeros(count, dtype=torch.int32)
        self._rows: Tensor | None = None

    def put(self, indices: Sequence[int], rows: Tensor) -> None:
        if self._rows is None:
            self._rows = torch.zeros(len(self._filled), *rows.shape[1:], dtype=rows.dtype)
        self._rows[list(indices)] = rows.cpu()
        self._filled[list(indices)] = 1

    def gather(self) -> Tensor:
        """All ranks' rows in order, without the ones that were not filled in."""
        rows, filled = summed(self._rows), dist.all_reduce(self._filled).bool()
        return torch.zeros(0) if rows is None else rows if filled.all() else rows[filled]


def summed(tensor: Tensor | None) -> Tensor | None:
    """The sum over the ranks, on the CPU and in place. A rank that had no sample gives None."""
    kinds = dist.all_gather(None if tensor is None else (tuple(tensor.shape), tensor.dtype))
    if not (kind := next(filter(None, kinds), None)):
        return None
    total = torch.zeros(kind[0], dtype=kind[1]) if tensor is None else tensor.cpu().contiguous()
    for piece in total.view(-1).split(_MESSAGE_CELLS):
        dist.all_reduce(piece)
    return total


@contextmanager
def eval_context(device: torch.device) -> Iterator[None]:
    """Full float32 and no gradients. Afterwards, every random generator is where it was."""
    # Not `allow_tf32`, which cannot be read once a script has set these.
    conv: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    matmul = torch.backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision, random.getstate(), np.random.get_state()
    conv.fp32_precision = matmul.fp32_precision = (
        "ieee"  # TF32's rounding is larger than the step of path length
    )
    try:
        generators = torch.random.fork_rng([device] if device.type == "cuda" else [])
        # Parts of the compiler do read `allow_tf32`. If it is not loaded, nothing is compiled.
        eager = (
            torch.compiler.set_stance("force_eager")
            if "torch._dynamo" in sys.modules
            else nullcontext()
        )
        with eager, generators, torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        conv.fp32_precision, matmul.fp32_precision = before[:2]
        random.setstate(before[2])
        np.random.set_state(before[3])
