"""`upfirdn2d` and reflection padding in plain PyTorch, differentiable to any order."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .convolution import manual_precision

_Pair = tuple[int, int]
_Sides = tuple[int, int, int, int]


def upfirdn2d(
    x: Tensor, kernel: Tensor, up: _Pair = (1, 1), down: _Pair = (1, 1), pad: _Sides = (0, 0, 0, 0)
) -> Tensor:
    """Upsample by inserting zeros, pad with zeros, convolve, and keep every `down`-th pixel.

    `up` and `down` are (x, y). `pad` is (left, right, top, bottom), and crops where negative.
    `kernel` is [taps] for a separable filter, [height, width], or [channels, height, width]. It
    gets no gradient. The result has the dtype of `x`, also under autocast.
    """
    if kernel.ndim == 1:
        x = upfirdn2d(x, kernel[None, :], (up[0], 1), (down[0], 1), (pad[0], pad[1], 0, 0))
        return upfirdn2d(x, kernel[:, None], (1, up[1]), (1, down[1]), (0, 0, pad[2], pad[3]))
    return _UpFirDn.apply(x, kernel.detach().to(x), up, down, pad)


def reflect_pad(x: Tensor, pad: _Sides) -> Tensor:
    """Like `F.pad(x, pad, "reflect")`, but for any width of padding, and deterministic on CUDA."""
    for dim, before, after in (3, pad[0], pad[1]), (2, pad[2], pad[3]):
        last = x.shape[dim] - 1
        index = torch.arange(-before, last + 1 + after, device=x.device)
        x = x.index_select(dim, last - (index % (2 * last) - last).abs())
    return x


class _UpFirDn(torch.autograd.Function):
    """Its backward is another upfirdn2d, so it saves no input and has a fast double backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, up: _Pair, down: _Pair, pad: _Sides) -> Tensor:
        ctx.save_for_backward(kernel)
        ctx.settings = x.shape, up, down, pad
        # R1 may run the backward pass under autocast too, so it is turned off here.
        with manual_precision(x.device):
            return _convolve(x, kernel, up, down, pad)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernel,) = ctx.saved_tensors
        shape, up, down, pad = ctx.settings
        sides = []
        for axis, dim in enumerate((-1, -2)):
            before = pad[2 * axis]
            sides += [kernel.shape[dim] - 1 - before]
            sides += [(shape[dim] - 1) * up[axis] + 1 - grad.shape[dim] * down[axis] + before]
        grad = _UpFirDn.apply(grad, kernel.flip(-2, -1), down, up, tuple(sides))
        return grad, None, None, None, None


def _convolve(x: Tensor, kernel: Tensor, up: _Pair, down: _Pair, pad: _Sides) -> Tensor:
    channels, (height, width) = x.shape[1], kernel.shape[-2:]
    weight = kernel.expand(channels, height, width)[:, None]
    # The layouts that oneDNN's and torch's own CUDA depthwise kernels are written for.
    x = x.contiguous(
        memory_format=torch.channels_last if x.device.type == "cpu" else torch.contiguous_format
    )

    if up == (1, 1):
        even, rest = _split(pad)
        x = F.pad(x, rest) if any(rest) else x
        return F.conv2d(x, weight.flip(2, 3), stride=down[::-1], padding=even, groups=channels)

    # A transposed convolution never stores the zeros. Its full output is then cropped.
    even, rest = _split(
        (width - 1 - pad[0], width - up[0] - pad[1], height - 1 - pad[2], height - up[1] - pad[3])
    )
    x = F.conv_transpose2d(x, weight, stride=up[::-1], padding=even, groups=channels)
    x = F.pad(x, [-side for side in rest]) if any(rest) else x
    return x if down == (1, 1) else x[:, :, :: down[1], :: down[0]].contiguous()


def _split(sides: _Sides) -> tuple[_Pair, _Sides]:
    """Splits padding into a symmetric (y, x) part, which a convolution applies, and the rest."""
    left, right, top, bottom = sides
    x, y = max(0, min(left, right)), max(0, min(top, bottom))
    return (y, x), (left - x, right - x, top - y, bottom - y)
