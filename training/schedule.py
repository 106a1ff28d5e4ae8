"""Learning rates are functions of the step, so they have no state to save."""

import math

from torch.optim import Optimizer


def cycle(step: int, total: int, warmup: float) -> float:
    """Upstream's factor for `step` (from 1): up in a line from 1/25 for the share `warmup`, then down a half cosine."""
    low, peak = 1 / 25, int(total * warmup)
    if step <= peak:
        return low + (1 - low) * step / peak
    end = low / 1e4
    return end + (1 - end) * (1 + math.cos(math.pi * (step - peak) / (total - peak))) / 2


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
