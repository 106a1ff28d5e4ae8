"""Random numbers that follow from a sample's place, and a check for any others."""

import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from model.dropout import OFFSETS, Dropout, long_mask
from model.seeds import derive

# Numbers are generated in blocks of this many. On a GPU each block costs a kernel launch.
_CPU_BLOCK = 2**15
_GPU_BLOCK = 2**22


class SampleRandom:
    """Random numbers by a sample's place in a batch of `count` micro-batches.

    Each call stands for one tensor over the global batch, and returns a micro-batch's part of it.
    """

    def __init__(
        self, micro_batch: int, count: int, device: torch.device, modules: Iterable[nn.Module]
    ) -> None:
        self._micro_batch = micro_batch
        self._count = count
        self._device = device
        self._block = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
        self._shared = torch.Generator(device)
        self._own = torch.Generator(device)
        self._key: tuple[object, ...] = ()
        self._index = 0
        self._calls = 0
        self._val_samples: Sequence[int] = ()
        layers = dict.fromkeys(layer for module in modules for layer in module.modules())
        self._dropouts = [layer for layer in layers if isinstance(layer, Dropout)]
        self._long_mask = functools.cache(long_mask)

    @contextmanager
    def micro_batch(
        self, key: tuple[object, ...], index: int = 0, val_samples: Sequence[int] = ()
    ) -> Iterator[None]:
        """`key` names the run, the step and the loop. `index` is the micro-batch's in the batch.

        In validation the numbers follow instead from each sample's index in the data.
        """
        self._key = key
        self._index = index
        self._val_samples = val_samples
        self._calls = 0
        if layers := [layer for layer in self._dropouts if layer.training and layer.p]:
            uniform = self.generate(
                torch.rand, (len(val_samples) or self._micro_batch, len(layers))
            )
            for layer, offsets in zip(layers, (uniform * OFFSETS).long().T.contiguous()):
                layer.masks = self._long_mask(layer.p, self._device)
                layer.offsets = offsets
        try:
            yield
        finally:
            for layer in layers:
                layer.masks = layer.offsets = None

    def generate(self, function: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        """`function` is torch.rand or torch.randn. It generates at most two blocks to spare."""
        if not self._calls:
            self._shared.manual_seed(derive(*self._key, "by place"))
        self._calls += 1
        size = math.prod(shape)
        block = self._block
        if samples := self._val_samples:
            if size % len(samples):  # it is not for each sample, so all batches get the same
                samples = [-1]
            return self._seeded(function, size, size // len(samples), samples).view(shape)

        total = size * self._count
        start = size * self._index
        if total <= block:
            whole = function(total, device=self._device, generator=self._shared)
            return whole[start : start + size].view(shape)
        first = start // block * block
        last = min(total, math.ceil((start + size) / block) * block)
        numbers = self._seeded(function, last - first, block, range(first, last, block))
        return numbers[start - first :][:size].view(shape)

    def _seeded(
        self, function: Callable[..., Tensor], size: int, block: int, places: Sequence[int]
    ) -> Tensor:
        """`size` numbers in blocks, each of which is seeded by its place."""
        numbers = torch.empty(size, device=self._device)
        for place, part in zip(places, numbers.split(max(1, block))):
            self._own.manual_seed(derive(*self._key, self._calls, place))
            function(len(part), generator=self._own, out=part)
        return numbers


def global_generators(device: torch.device) -> dict[str, object]:
    """The state of each global generator, to see afterwards whether it was used."""
    numpy = np.random.get_state(legacy=False)["state"]
    states: dict[str, object] = {
        "torch's": torch.get_rng_state().numpy().tobytes(),
        "NumPy's": (numpy["key"].tobytes(), numpy["pos"]),
        "Python's": random.getstate(),
    }
    if device.type == "cuda":
        states["torch's CUDA"] = torch.cuda.default_generators[device.index].get_offset()
    return states
