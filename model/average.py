"""An exponential moving average (EMA) of a network's weights."""

import copy
from typing import TypeVar

import torch
from torch import nn

_Network = TypeVar("_Network", bound=nn.Module)


def make_average(live: _Network) -> _Network:
    return copy.deepcopy(live).eval().requires_grad_(False)


@torch.no_grad()
def update_average(
    average: nn.Module, live: nn.Module, decay: float, step: int | None = None
) -> None:
    """Move the parameters of `average` towards those of `live` by 1 - `decay`, and copy buffers.

    With `step`, the decay warms up, so that the average soon forgets the random initial weights.
    """
    if step is not None:
        decay = min(decay, step / (step + 9))
    torch._foreach_lerp_(list(average.parameters()), list(live.parameters()), 1 - decay)
    pairs = list(zip(average.buffers(), live.buffers()))
    for dtype in {buffer.dtype for _, buffer in pairs}:  # a mixed list takes a launch per tensor
        targets, sources = zip(*(pair for pair in pairs if pair[1].dtype == dtype))
        torch._foreach_copy_(targets, sources)
