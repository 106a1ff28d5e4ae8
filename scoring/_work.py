"""Dealing work to the ranks, and putting their results together in the samples' order."""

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
from _progress import deal, late_bar
from training import read_in_order

_MESSAGE_CELLS = 2**22  # numbers in one collective, which may copy them


@dataclass
class Work:
    device: torch.device
    batch: int
    workers: int
    _named: set[str] = field(default_factory=set)

    def deal(self, count: int, what: str, size: int | None = None) -> Iterator[range]:
        return deal(count, size or self.batch, late_bar(count, what))

    def read(self, data: Any, what: str) -> Iterator[tuple[list[int], Any]]:
        """This rank's batches of `data`, as (indices, batch). An unreadable sample is named and left out."""
        failures: list[str] = []
        with late_bar(len(data), what) as bar:
            for item in read_in_order(data, self.batch, self.device, self.workers, failures):
                yield item
                bar.update(min(self.batch * dist.get_world_size(), len(data) - bar.n))
        for failure in sorted(set(failures) - self._named):
            tqdm.write(f"{failure}; left out")
        self._named.update(failures)

    def pictures(self, data: Any, what: str) -> Iterator[tuple[list[int], Tensor]]:
        """The same without the labels, if there are any."""
        for indices, batch in self.read(data, what):
            yield indices, batch if isinstance(batch, Tensor) else batch[0]


class Table:
    """A row for each of `count` samples, filled in by whichever rank has that sample. It lives on the CPU."""

    def __init__(self, count: int) -> None:
        self._filled = torch.zeros(count, dtype=torch.int32)
        self._rows: Tensor | None = None

    def put(self, indices: Sequence[int], rows: Tensor) -> None:
        if self._rows is None:
            self._rows = torch.zeros(len(self._filled), *rows.shape[1:], dtype=rows.dtype)
        self._rows[list(indices)] = rows.cpu()
        self._filled[list(indices)] = 1

    def gather(self) -> Tensor:
        """All ranks' rows in order, without those that nobody filled. Adding zeros changes no bit."""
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
def measuring(device: torch.device) -> Iterator[None]:
    """Full float32 and no gradients. Afterwards, every random generator is where it was."""
    # Not `allow_tf32`, which cannot be read once a script has set these.
    conv: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    matmul = torch.backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision, random.getstate(), np.random.get_state()
    conv.fp32_precision = matmul.fp32_precision = "ieee"  # TF32's rounding is larger than the step of path length
    try:
        generators = torch.random.fork_rng([device] if device.type == "cuda" else [])
        # Parts of the compiler do read `allow_tf32`. If it is not loaded, nothing is compiled.
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        with eager, generators, torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        conv.fp32_precision, matmul.fp32_precision = before[:2]
        random.setstate(before[2])
        np.random.set_state(before[3])
