"""Seeds that follow from a place, such as the run's seed, the step and the sample."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*place: object) -> int:
    """A 63-bit seed for this place."""
    digest = hashlib.blake2b(repr(place).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_all(device: torch.device | None, *place: object) -> None:
    """Seed Python, NumPy, torch's CPU and `device`. `torch.manual_seed` would be slower."""
    seed = derive(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def same_generators(device: torch.device) -> Iterator[None]:
    """After this block, the global generators are where they were before it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
