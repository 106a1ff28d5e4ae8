"""A cache of decoded samples, in memory that a rank shares with its loader workers."""

import math
import mmap
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


class SampleCache:
    """Holds `count` uint8 samples of `shape` [C, ...], or nothing if they exceed `budget` bytes."""

    def __init__(self, count: int = 0, shape: tuple[int, ...] = (1,), budget: float = 0) -> None:
        size = count * (1 + math.prod(shape))
        self.size = size if size <= budget else 0
        if self.size:
            # An anonymous map, because /dev/shm is tiny in a container. Only written pages count.
            memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
            self._known = memory[:count]
            self._samples = memory[count:].reshape(count, *shape[1:], shape[0])

    def get(self, index: int, decode: Callable[[], Tensor]) -> Tensor:
        if not self.size:
            return decode()
        if not self._known[index]:
            self._samples[index] = decode().movedim(0, -1).numpy()
            self._known[index] = True
        return torch.from_numpy(self._samples[index].copy()).movedim(-1, 0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Only a forked worker can share the memory, so a spawned one gets an empty cache.
        return SampleCache, ()
