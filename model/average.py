import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, live: nn.Module, decay: float) -> None:
    """Move the parameters of `average` towards those of `live` by 1 - `decay`, and copy its buffers."""
    torch._foreach_lerp_(list(average.parameters()), list(live.parameters()), 1 - decay)
    pairs = list(zip(average.buffers(), live.buffers()))
    for dtype in {buffer.dtype for _, buffer in pairs}:  # a mixed list would take a launch for each
        targets, sources = zip(*(pair for pair in pairs if pair[1].dtype == dtype))
        torch._foreach_copy_(targets, sources)
