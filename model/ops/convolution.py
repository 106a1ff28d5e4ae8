"""2D and 3D convolutions with a fast double backward, for gradient penalties such as R1."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@contextmanager
def manual_precision(device: torch.device) -> Iterator[torch.dtype | None]:
    """Turns autocast off, and yields the dtype that it asked for, if any."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        yield None
    else:
        half = torch.get_autocast_dtype(device.type)
        with torch.autocast(device.type, enabled=False):
            yield half


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    transposed: bool = False,
) -> Tensor:
    """The three tensors must have the same dtype. Autocast does not change it."""
    return _Convolution.apply(
        x, weight, bias, stride, padding, [0] * len(stride) if transposed else None
    )


class _Convolution(torch.autograd.Function):
    """A convolution, or its transpose if `extra` gives an output padding.

    Each is the other's backward, which R1 and the path length penalty differentiate again.
    Autograd's own double backward would use a kernel as large as the image, which is slow.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Any,
        padding: Any,
        extra: Any,
    ) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, weight)
        ctx.geometry, flat = (stride, padding, extra, x.shape[2:]), x.dim() == 4
        # This also runs in a backward pass, which may be under autocast.
        with manual_precision(x.device):
            if extra is None:
                return (F.conv2d if flat else F.conv3d)(x, weight, bias, stride, padding)
            return (F.conv_transpose2d if flat else F.conv_transpose3d)(
                x, weight, bias, stride, padding, extra
            )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (stride, padding, extra, sides) = ctx.saved_tensors, ctx.geometry
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            unread = [
                (n + 2 * p - k) % s for n, p, k, s in zip(sides, padding, weight.shape[2:], stride)
            ]
            grad_x = _Convolution.apply(
                grad, weight, None, stride, padding, unread if extra is None else None
            )
        wanted = [False, _is_wanted(ctx, 1), _is_wanted(ctx, 2)]
        if any(wanted):
            geometry = (
                stride,
                padding,
                [1] * len(sides),
                extra is not None,
                extra or [0] * len(sides),
                1,
            )
            grads = torch.ops.aten.convolution_backward(
                grad, x, weight, [grad.shape[1]], *geometry, wanted
            )
            grad_weight, grad_bias = (grads[index] if wanted[index] else None for index in (1, 2))
        return grad_x, grad_weight, grad_bias, None, None, None


def _is_wanted(ctx: Any, index: int) -> bool:
    """Whether this backward pass needs that gradient. A penalty's first pass skips the weights."""
    if ctx.needs_input_grad[index] and torch.is_grad_enabled():
        return torch._C._will_engine_execute_node(ctx.next_functions[index][0])
    return ctx.needs_input_grad[index]


def apply_layer(layer: nn.Conv2d | nn.Conv3d, x: Tensor, padding: Sequence[int]) -> Tensor:
    """Runs a torch layer through `convolve`, in the precision that autocast would choose."""
    assert layer.bias is not None
    with manual_precision(x.device) as half:
        x, weight, bias = (y.to(half or layer.bias.dtype) for y in (x, layer.weight, layer.bias))
        return convolve(x, weight, bias, layer.stride, padding)
