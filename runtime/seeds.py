"""Every random number follows from the seed and from where in the run it is drawn."""

import hashlib
import random

import numpy as np
import torch


def derive(*place: object) -> int:
    """A 63-bit seed for this place, such as (seed, step, phase, index)."""
    return (
        int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest(), "little") >> 1
    )


def seed_all(device: torch.device | None, *place: object) -> None:
    """Seed Python, NumPy, torch's CPU and `device`. `torch.manual_seed` would be slower."""
    seed = derive(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
