"""Shares a pass over samples among the ranks, and gathers its results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .collective import all_gather, all_reduce
from .job import get_rank, get_world_size

_MESSAGE_CELLS = 2**22  # numbers in one collective, which may copy them


def spread(length: int, count: int) -> list[int]:
    """Up to `count` indices, evenly spaced below `length`."""
    count = min(length, count)
    return [index * length // count for index in range(count)]


def shares(count: int, size: int = 1) -> list[range]:
    """This rank's chunks of `range(count)`. The chunks are the same on any number of ranks."""
    starts = range(get_rank() * size, count, get_world_size() * size)
    return [range(start, min(start + size, count)) for start in starts]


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
        rows = summed(self._rows)
        filled = all_reduce(self._filled).bool()
        if rows is None:
            return torch.zeros(0)
        return rows if filled.all() else rows[filled]


def summed(tensor: Tensor | None) -> Tensor | None:
    """The sum over the ranks, on the CPU and in place. A rank that had no sample gives None."""
    kinds = all_gather(None if tensor is None else (tuple(tensor.shape), tensor.dtype))
    if not (kind := next(filter(None, kinds), None)):
        return None
    total = torch.zeros(kind[0], dtype=kind[1]) if tensor is None else tensor.cpu().contiguous()
    for piece in total.view(-1).split(_MESSAGE_CELLS):
        all_reduce(piece)
    return total
