"""Dropout whose mask depends on the sample, and not on how the batch is split among ranks.

Seeding a generator for each sample would take a kernel launch for each. So a sample's mask is a
window, at a random offset, into one long random mask that is the same everywhere.
"""

from typing import Any

import torch
from torch import Tensor, nn

OFFSETS = 2**21  # the number of different windows


class Dropout(nn.Dropout):
    """Use one instance for each place in the network: a second call gets the same mask.

    The first axis of the input must go through the samples in order. `Run` prepares each
    micro-batch. Without that, this is `nn.Dropout`.
    """

    masks: Tensor | None = None  # from `long_mask`
    offsets: Tensor | None = None  # one for each sample

    def forward(self, input: Tensor) -> Tensor:
        if self.masks is None or self.offsets is None or not self.training:
            return super().forward(input)
        size = input.numel() // len(self.offsets)
        masks = self.masks
        if size > OFFSETS:
            masks = masks.repeat(size // len(masks) + 2)
        mask = masks.unfold(0, size, 1)[self.offsets].view(input.shape)
        return _Masked.apply(input, mask, 1 / (1 - self.p) if self.p < 1 else 0.0)


def long_mask(p: float, device: torch.device) -> Tensor:
    """True (keep) with probability 1 - p. The odd length keeps repeats out of step with a layer."""
    generator = torch.Generator().manual_seed(0)
    return (torch.rand(2 * OFFSETS + 1, generator=generator) >= p).to(device)


class _Masked(torch.autograd.Function):
    """input * mask * scale in one kernel, keeping only the boolean mask for the backward pass."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return torch.ops.aten.native_dropout_backward(input, mask, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        return torch.ops.aten.native_dropout_backward(gradient, mask, ctx.scale), None, None
