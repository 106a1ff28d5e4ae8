import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, live: nn.Module, decay: float) -> None:
    """Move the parameters of `average` towards those of `live` by 1 - `decay`, and copy its buffers."""
    torch._foreach_lerp_(list(average.parameters()), list(live.parameters()), 1 - decay)
    if buffers := list(live.buffers()):
        torch._foreach_copy_(list(average.buffers()), buffers)
