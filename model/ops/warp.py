"""ADA's anti-aliased affine warp, with shapes that do not depend on the transform."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .resample import reflect_pad, upfirdn2d


def warp(images: Tensor, source_x: Tensor, source_y: Tensor, lowpass: Tensor) -> Tensor:
    """Upsample 2x, sample bilinearly and downsample. Outside its border the image is reflected.

    The output at (x, y), in pixels from the centre, comes from the dot products of (x, y, 1) with
    `source_x` and `source_y`, both [batch, 3]. `lowpass` has 4n taps that sum to 1. It comes from
    an orthogonal wavelet, so that downsampling undoes upsampling.
    """
    height, width = images.shape[2:]
    reach = len(lowpass) // 2 - 1  # of the filter, in half pixels

    # The paper pads by as much as the transforms need, which takes a device synchronisation. But
    # the reflected image repeats every 2 (size - 1) pixels, so we upsample one period and wrap the
    # coordinates. Reflection must come first, because the filter is not symmetric.
    margin = (reach + 1) // 2
    period = reflect_pad(images, (margin, width - 2 + margin, margin, height - 2 + margin))
    period = upfirdn2d(period, 2 * lowpass, up=(2, 2), pad=(1, 0, 1, 0))  # pixel i lands at 2 i + 1

    def half_pixels(size: int) -> Tensor:
        first = -(reach + size - 1) / 2
        return torch.arange(
            first, first + size + reach, 0.5, dtype=images.dtype, device=images.device
        )

    def coordinate(source: Tensor, size: int) -> Tensor:
        a, b, c = 2 * source.T[:, :, None, None]
        index = torch.addcmul(torch.addcmul(c + size, b, y), a, x).remainder_(4 * (size - 1))
        return index.mul_(2 / (4 * (size - 1) + 1)).sub_(1)

    x, y = half_pixels(width), half_pixels(height)[:, None]
    grid = torch.stack([coordinate(source_x, width), coordinate(source_y, height)], dim=3)
    return upfirdn2d(_Sample.apply(period, grid), lowpass.flip(0), down=(2, 2))


# Bilinear sampling and its transpose are each other's derivative. Stating that gives torch 2.9
# the double backward that it lacks, and avoids saving the upsampled image.


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(grid)
        ctx.shape = images.shape
        return F.grid_sample(images, grid, padding_mode="border", align_corners=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Spread.apply(grad, *ctx.saved_tensors, ctx.shape), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, grid: Tensor, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(grid)
        if torch.are_deterministic_algorithms_enabled():
            return _spread_in_order(values, grid, shape)
        images = values.new_zeros(()).expand(shape)  # only the shape matters
        bilinear, border = 0, 1
        return torch.ops.aten.grid_sampler_2d_backward(
            values, images, grid, bilinear, border, True, (True, False)
        )[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Sample.apply(grad, *ctx.saved_tensors), None, None


def _spread_in_order(values: Tensor, grid: Tensor, shape: torch.Size) -> Tensor:
    """`grid_sample`'s backward through `scatter_add_`, which has a deterministic CUDA kernel."""
    batch, channels, height, width = shape
    x, y = (grid.reshape(batch, 1, -1, 2) / 2 + 0.5).unbind(3)
    x, y = x * (width - 1), y * (height - 1)
    left, top = x.floor().clamp(0, width - 2), y.floor().clamp(0, height - 2)
    corner = top.long() * width + left.long()

    values = values.flatten(2)
    images = values.new_zeros(batch, channels, height * width)
    for dy, weight_y in enumerate((top + 1 - y, y - top)):
        for dx, weight_x in enumerate((left + 1 - x, x - left)):
            images.scatter_add_(
                2, (corner + (dy * width + dx)).expand_as(values), values * (weight_y * weight_x)
            )
    return images.view(shape)
