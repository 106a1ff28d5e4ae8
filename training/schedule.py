"""Learning-rate schedules. They are functions of the step, so they have no state to save."""

import math

from torch.optim import Optimizer

# The factor on the learning rate at step t of n.
_DECAYS = {
    "none": lambda t, n: 1,
    "linear": lambda t, n: 1 - t / (n + 1),
    "cosine": lambda t, n: (1 + math.cos(math.pi * t / (n + 1))) / 2,
    "late_linear": lambda t, n: min(1, 2 - 2 * (t - 1) / n),
}
SCHEDULES = (*_DECAYS, "cycle")


def learning_rate(
    lr: float, step: int, total: int, sched: str, warmup: int = 0, peak: float = 0.3
) -> float:
    """The rate at `step` (from 1) of `total`. `peak` is the part of the run where `cycle` rises."""
    decay = cycle(step, total, peak) if sched == "cycle" else _DECAYS[sched](step, total)
    return lr * min(1, step / max(1, warmup)) * decay


def cycle(step: int, total: int, warmup: float) -> float:
    """The one-cycle factor: a linear rise from 1/25 over the fraction `warmup`, then a cosine."""
    low = 1 / 25
    peak = int(total * warmup)
    if step <= peak:
        return low + (1 - low) * step / peak
    end = low / 1e4
    return end + (1 - end) * (1 + math.cos(math.pi * (step - peak) / (total - peak))) / 2


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
