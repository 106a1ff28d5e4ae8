"""Integrates a velocity from noise at time 0 to data at time 1, by each project's conventions."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

SAMPLERS = ("euler", "heun", "sde")

# Takes x, its time, and the time at which the present step began.
Velocity = Callable[[Tensor, float, float], Tensor]


class Family(NamedTuple):
    """How a project samples. The first four are the defaults of `generate`, from its best FID."""

    sampler: str = "euler"
    steps: int = 32
    guidance: float = 1.0
    guidance_interval: tuple[float, float] = (0.0, 1.0)
    guided_channels: int | None = None  # the first so many, or all
    last_heun: bool = False  # whether Heun's last step is not Euler's
    open_interval: bool = False  # JiT leaves out the interval's ends, and looks at each call's time
    min_remaining: float = 1e-6  # the floor under 1 - t, where predicted data becomes a velocity


FAMILIES = {
    "lockstep": Family(),
    "sit": Family("heun", 125, 1.5, guided_channels=3, last_heun=True),
    "repa": Family("euler", 50, 1.5),
    "lightningdit": Family("euler", 249, 6.7, (0.125, 1.0), guided_channels=3, last_heun=True),
    "jit": Family("heun", 50, 2.4, (0.1, 1.0), open_interval=True, min_remaining=0.05),
    "dit": Family("ddim", 250, 1.5, guided_channels=3),
    "diffusers_dit": Family("ddim", 50, 4.0),
}


def is_guided(family: Family, interval: Sequence[float], time: float, start: float) -> bool:
    low, high = interval
    if family.open_interval:
        return round(time, 6) < high and (round(time, 6) > low or low == 0)
    return low <= round(start, 6) <= high


def flow_times(steps: int, shift: float) -> list[float]:
    """A `shift` below 1 crowds the steps near the noise."""
    return [shift * n / (steps + (shift - 1) * n) for n in range(steps + 1)]


def ddim_times(steps: int, family: str) -> dict[float, tuple[int, float]]:
    """DDIM is Euler's method on x / (a + b), where x = a data + b noise, at the time a / (a + b).

    For each such time, this has DiT's own step number and a + b.
    """
    if family == "dit":
        running = accumulate([999 / max(1, steps - 1)] * (steps - 1), initial=0.0)
        numbers = [round(number) for number in running]
    else:
        numbers = [n * (1000 // steps) for n in range(steps)]
    kept = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0).tolist()
    times = {}
    for number in reversed(numbers):
        a, b = math.sqrt(kept[number]), math.sqrt(1 - kept[number])
        times[a / (a + b)] = number, a + b
    return times | {1.0: (0, 1.0)}


def integrate(
    velocity: Velocity,
    x: Tensor,
    times: Sequence[float],
    sampler: str,
    randn: Callable[[], Tensor],
    last_heun: bool = False,
    restore: Callable[[Tensor, float], Tensor] = lambda x, time: x,
) -> Tensor:
    """`x` at the last of `times`. `restore` puts back the given part of it, for inpainting."""
    for start, end in pairwise(times):
        x = restore(x, start)
        step, is_last = end - start, end == times[-1]
        slope = velocity(x, start, start)
        if sampler == "heun" and (last_heun or not is_last):
            slope = (slope + velocity(restore(x + step * slope, end), end, start)) / 2
        if sampler == "sde" and not is_last:
            # Euler-Maruyama with the diffusion 2 (1 - t), and the score (t v - x) / (1 - t).
            # See Ma et al. 2024, eq. 4 and 9.
            slope = slope + (start * slope - x)
            x = x + math.sqrt(2 * (1 - start) * step) * randn()
        x = x + step * slope
    return restore(x, times[-1])
