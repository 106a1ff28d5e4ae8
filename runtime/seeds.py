"""Seeding: each random number depends only on the run's seed, the step and the sample."""

import functools
import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from model.dropout import OFFSETS, Dropout, long_mask

from .console import notice

# Numbers are generated in blocks of this many. On a GPU each block costs a kernel launch.
_CPU_BLOCK, _GPU_BLOCK = 2**15, 2**22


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


class SampleRandom:
    """Random numbers by a sample's place in a batch of `count` micro-batches.

    Each call stands for one tensor over the global batch, and returns a micro-batch's part of it.
    """

    def __init__(
        self, micro_batch: int, count: int, device: torch.device, modules: Iterable[nn.Module]
    ) -> None:
        self._micro_batch, self._count, self._device = micro_batch, count, device
        self._block = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
        self._shared, self._own = torch.Generator(device), torch.Generator(device)
        self._key: tuple[object, ...] = ()
        self._index = self._calls = 0

        layers = dict.fromkeys(layer for module in modules for layer in module.modules())
        dropouts = [layer for layer in layers if isinstance(layer, nn.Dropout) and layer.p]
        self._dropouts = [layer for layer in dropouts if isinstance(layer, Dropout)]
        self._long_mask = functools.cache(long_mask)
        if len(dropouts) > len(self._dropouts):
            notice(
                "warning: the masks of nn.Dropout depend on the micro-batch, and so on the number "
                "of ranks. Use model.dropout.Dropout in its place."
            )

    @contextmanager
    def micro_batch(self, key: tuple[object, ...], index: int) -> Iterator[None]:
        """`key` names the run, the step and the loop. `index` is the micro-batch's in the batch."""
        self._key, self._index, self._calls = key, index, 0
        if layers := [layer for layer in self._dropouts if layer.training and layer.p]:
            uniform = self.generate(torch.rand, (self._micro_batch, len(layers)))
            for layer, offsets in zip(layers, (uniform * OFFSETS).long().T.contiguous()):
                layer.masks, layer.offsets = self._long_mask(layer.p, self._device), offsets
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
        size, block = math.prod(shape), self._block
        total, start = size * self._count, size * self._index
        if total <= block:
            whole = function(total, device=self._device, generator=self._shared)
            return whole[start : start + size].view(shape)

        first, last = start // block * block, min(total, math.ceil((start + size) / block) * block)
        numbers = torch.empty(last - first, device=self._device)
        for place, part in zip(range(first, last, block), numbers.split(block)):
            self._own.manual_seed(derive(*self._key, self._calls, place))
            function(len(part), generator=self._own, out=part)
        return numbers[start - first :][:size].view(shape)
