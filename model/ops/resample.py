"""Upsampling, filtering and downsampling in plain PyTorch, differentiable to any order."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_Pair = tuple[int, int]
_Sides = tuple[int, int, int, int]


def upfirdn2d(
    x: Tensor, kernel: Tensor, up: _Pair = (1, 1), down: _Pair = (1, 1), pad: _Sides = (0, 0, 0, 0)
) -> Tensor:
    """Put `up - 1` zeros after each pixel, pad with zeros, convolve, and keep every `down`-th pixel from the first.

    `up` and `down` are (x, y). `pad` is (left, right, top, bottom), and crops where it is negative. `kernel` is
    [taps] to run along both axes, [height, width], or [channels, height, width]; it gets no gradient.
    The result has the dtype of `x`, also under autocast.
    """
    if kernel.ndim == 1:
        x = upfirdn2d(x, kernel[None, :], (up[0], 1), (down[0], 1), (pad[0], pad[1], 0, 0))
        return upfirdn2d(x, kernel[:, None], (1, up[1]), (1, down[1]), (0, 0, pad[2], pad[3]))
    return _UpFirDn.apply(x, kernel.detach().to(x), up, down, pad)


def reflect_pad(x: Tensor, pad: _Sides) -> Tensor:
    """`F.pad(x, pad, "reflect")`, but it may reach past the image, and deterministic mode allows it on CUDA."""
    for dim, before, after in (3, pad[0], pad[1]), (2, pad[2], pad[3]):
        last = x.shape[dim] - 1
        index = torch.arange(-before, last + 1 + after, device=x.device)
        x = x.index_select(dim, last - (index % (2 * last) - last).abs())
    return x


class _UpFirDn(torch.autograd.Function):
    """Its backward is another such filter. Autograd's own would keep the input, and be slow the second time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, up: _Pair, down: _Pair, pad: _Sides) -> Tensor:
        ctx.save_for_backward(kernel)
        ctx.settings = x.shape, up, down, pad
        # Here, not in the caller, since R1 may run the backward under autocast too. Meta tensors have no autocast.
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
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
        return (
            _UpFirDn.apply(grad, kernel.flip(-2, -1), down, up, tuple(sides)),
            None,
            None,
            None,
            None,
        )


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

    # A transposed convolution never stores the zeros. It gives the full convolution, which is then cropped.
    even, rest = _split(
        (width - 1 - pad[0], width - up[0] - pad[1], height - 1 - pad[2], height - up[1] - pad[3])
    )
    x = F.conv_transpose2d(x, weight, stride=up[::-1], padding=even, groups=channels)
    x = F.pad(x, [-side for side in rest]) if any(rest) else x
    return x if down == (1, 1) else x[:, :, :: down[1], :: down[0]].contiguous()


def _split(sides: _Sides) -> tuple[_Pair, _Sides]:
    """The (y, x) margins that a convolution handles without a copy, and what is left on each side."""
    left, right, top, bottom = sides
    x, y = max(0, min(left, right)), max(0, min(top, bottom))
    return (y, x), (left - x, right - x, top - y, bottom - y)
