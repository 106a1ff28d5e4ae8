"""The layers of StyleGAN2, in plain PyTorch and twice differentiable.

Weights are stored at unit scale and multiplied by 1 / sqrt(fan-in) when used (the equalised
learning rate). Leaky ReLU commutes with a positive factor, so its gain is folded into the weights
and it runs in place. Each layer computes in the dtype of its input, with autocast off.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .convolution import convolve, manual_precision

EPSILON = 1e-8
_SLOPE = 0.2
_GAIN = math.sqrt(2)
_HALF_LEVELS = 4


def level_dtype(
    level: int, n_level: int, half: torch.dtype | None, full: torch.dtype
) -> torch.dtype:
    """Half precision at the highest resolutions, but never at level 0 (ADA, appendix D.1)."""
    return half if half is not None and level >= max(1, n_level - _HALF_LEVELS) else full


def _prefers_channels_last(device: torch.device, dtype: torch.dtype) -> bool:
    # oneDNN and tensor cores work channels-last; cuDNN's float32 kernels do not.
    return device.type == "cpu" or dtype.itemsize == 2


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts features or a weight to `dtype`, in the memory format that is fastest for it."""
    layout = (
        torch.channels_last if _prefers_channels_last(x.device, dtype) else torch.contiguous_format
    )
    return x.to(dtype, memory_format=layout).contiguous(memory_format=layout)


def normalize(x: Tensor) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + EPSILON).rsqrt()


def _clamp(x: Tensor, limit: float | None) -> Tensor:
    # Unlike clamp, hardtanh has a backward of one kernel.
    return x if limit is None else F.hardtanh(x, -limit, limit)


def blur_kernel() -> Tensor:
    taps = (1, 3, 3, 1)
    return torch.tensor([[row * column / 64 for column in taps] for row in taps])


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    transposed: bool = False,
) -> Tensor:
    bias = None if bias is None else bias.to(x.dtype)
    return convolve(x, cast(weight, x.dtype), bias, [stride] * 2, [padding] * 2, transposed)


class _Filter(torch.autograd.Function):
    """A depthwise convolution with a fixed symmetric kernel, or its transpose.

    Each is the other's backward. Autograd's own double backward would loop over the channels.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernel: Tensor, stride: int, padding: int, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(kernel)
        ctx.transpose = stride, padding, not transposed
        if transposed and stride == 1:  # the same as a wider padding, which has faster kernels
            transposed, padding = False, 3 - padding
        convolve = F.conv_transpose2d if transposed else F.conv2d
        # oneDNN's half-precision kernel for the transpose is 20 times slower.
        dtype = torch.promote_types(x.dtype, torch.float32) if transposed and x.is_cpu else x.dtype
        with manual_precision(x.device):
            out = convolve(
                x.to(dtype), kernel.to(dtype), stride=stride, padding=padding, groups=len(kernel)
            )
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _Filter.apply(grad, *ctx.saved_tensors, *ctx.transpose), None, None, None, None


class Blur(nn.Module):
    """The [1, 3, 3, 1] low-pass filter. With `stride=2` it downsamples, or upsamples if `up`."""

    kernel: Tensor

    def __init__(self, channels: int, padding: int = 1, stride: int = 1, up: bool = False) -> None:
        super().__init__()
        self.padding, self.stride, self.up = padding, stride, up
        gain = stride**2 if up else 1  # makes up for the zeros between the pixels
        self.register_buffer(
            "kernel", (blur_kernel() * gain).repeat(channels, 1, 1, 1), persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        return _Filter.apply(x, self.kernel.to(x.dtype), self.stride, self.padding, self.up)


class Dense(nn.Module):
    def __init__(
        self, n_in: int, n_out: int, activate: bool = False, lr_scale: float = 1, bias: float = 0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n_out, n_in) / lr_scale)
        self.bias = nn.Parameter(torch.full((n_out,), float(bias)))
        self.activate = activate
        self.gain = lr_scale * (_GAIN if activate else 1)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addmm(
            self.bias, x, self.weight.T, beta=self.gain, alpha=self.gain / math.sqrt(x.shape[1])
        )
        return F.leaky_relu_(x, _SLOPE) if self.activate else x


class Conv(nn.Module):
    """Convolution, bias, leaky ReLU and clamp, times `gain`. `down` adds a blur and stride 2."""

    def __init__(
        self,
        n_in: int,
        n_out: int,
        kernel: int,
        clamp: float | None,
        down: bool = False,
        gain: float = 1,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n_out, n_in, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(n_out))
        self.blur = Blur(n_in, padding=2) if down else nn.Identity()
        self.stride, self.padding = (2, 0) if down else (1, kernel // 2)
        self.gain = gain * _GAIN
        self.scale = self.gain / math.sqrt(n_in * kernel**2)
        self.clamp = None if clamp is None else clamp * gain

    def forward(self, x: Tensor) -> Tensor:
        x = _convolve(
            self.blur(x), self.weight * self.scale, self.bias * self.gain, self.stride, self.padding
        )
        return _clamp(F.leaky_relu_(x, _SLOPE), self.clamp)


class Shortcut(nn.Module):
    """The linear branch of a residual block that halves the size."""

    def __init__(self, n_in: int, n_out: int, gain: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n_out, n_in, 1, 1))
        self.blur = Blur(n_in, stride=2)
        self.scale = gain / math.sqrt(n_in)

    def forward(self, x: Tensor) -> Tensor:
        return _convolve(self.blur(x), self.weight * self.scale)


class StyledConv(nn.Module):
    """A modulated 3x3 convolution, then noise, bias, leaky ReLU and clamp.

    `size` is the output's. `forward` takes the output of the `style` layer, because `Styles`
    computes those for all layers at once.
    """

    noise: Tensor

    def __init__(
        self,
        n_in: int,
        n_out: int,
        w_dim: int,
        size: tuple[int, int],
        clamp: float | None,
        up: bool = False,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n_out, n_in, 3, 3))
        self.bias = nn.Parameter(torch.zeros(n_out))
        self.noise_gain = nn.Parameter(torch.zeros(()))
        self.style = Dense(w_dim, n_in, bias=1)
        self.blur = Blur(n_out) if up else None
        self.register_buffer("noise", torch.randn(1, 1, *size))
        self.clamp = clamp

    def forward(self, x: Tensor, style: Tensor, noise: Tensor | None) -> Tensor:
        """Equations 1 to 3, applied to the features so that one weight serves the whole batch.

        Demodulation cancels any factor on the weight or the style, so neither is scaled.
        """
        weight, floor = self.weight, EPSILON * self.weight[0].numel()
        if x.dtype == torch.float16:  # except here, to prevent overflow
            style = style / torch.linalg.vector_norm(style.detach(), math.inf, 1, keepdim=True)
            weight = weight / (
                torch.linalg.vector_norm(weight.detach(), dim=(1, 2, 3), keepdim=True) + EPSILON
            )
            floor = EPSILON
        # The 4 makes up for the zeros that upsampling inserts.
        gain = _GAIN if self.blur is None else 4 * _GAIN
        energy = style.square() @ weight.square().sum((2, 3)).T
        # This is gain / sqrt(energy + floor), in two kernels.
        demodulation = torch.rsub(energy, floor / gain**2, alpha=-1 / gain**2).rsqrt()

        x = x * style.to(x.dtype)[:, :, None, None]
        if self.blur is None:
            x = _convolve(x, weight, padding=1)
        else:
            x = self.blur(_convolve(x, weight.transpose(0, 1), stride=2, transposed=True))

        x = x * demodulation.to(x.dtype)[:, :, None, None]
        if noise is not None:
            x += (noise * _GAIN * self.noise_gain).to(x.dtype)
        x += (self.bias * _GAIN).to(x.dtype)[:, None, None]
        return _clamp(F.leaky_relu_(x, _SLOPE), self.clamp)


class ToImage(nn.Module):
    """A modulated 1x1 convolution without demodulation. The result has the parameters' dtype."""

    def __init__(self, n_in: int, channels: int, w_dim: int, clamp: float | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, n_in, 1, 1))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.style = Dense(w_dim, n_in, bias=1)
        self.scale = 1 / math.sqrt(n_in)
        self.clamp = clamp

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        # With so few outputs, modulating the weight is cheaper than modulating the features.
        weight = (self.weight.flatten(1) * self.scale * style[:, None]).to(x.dtype)
        # The order of the factors decides the layout of the gradient.
        pixels = x.flatten(2)
        image = (
            (pixels.mT @ weight.mT).mT
            if _prefers_channels_last(x.device, x.dtype)
            else weight @ pixels
        )
        return _clamp(image.unflatten(2, x.shape[2:]) + self.bias[:, None, None], self.clamp)


class Styles(nn.Module):
    """Runs all style layers as one matrix product. `slots` says which w each layer reads."""

    slots: Tensor

    def __init__(self, layers: Sequence[Dense], slots: Sequence[int]) -> None:
        super().__init__()
        self.widths = [len(layer.bias) for layer in layers]
        columns = [slot for slot, width in zip(slots, self.widths) for _ in range(width)]
        self.register_buffer("slots", torch.tensor(columns), persistent=False)

    def forward(self, layers: Sequence[Dense], w: Tensor) -> Sequence[Tensor]:
        weight = torch.cat([layer.weight for layer in layers])
        bias = torch.cat([layer.bias for layer in layers])
        styles = F.linear(w / math.sqrt(w.shape[-1]), weight, bias)
        if w.ndim == 3:
            # Every w went through every layer, which is cheaper than one kernel launch per layer.
            styles = styles.gather(1, self.slots.expand(len(w), 1, -1)).squeeze(1)
        return styles.split(self.widths, 1)


def append_stddev(x: Tensor, group: int) -> Tensor:
    """Adds a channel with the standard deviation of each sample's group (ProGAN, section 3).

    A group is `group` consecutive samples, where NVlabs takes every (batch / group)-th.
    """
    batch, _, height, width = x.shape
    group = min(group, batch)
    if group < 1 or batch % group:
        raise ValueError(
            f"a batch of {batch} cannot be split into stddev groups of {group}; "
            "set mbstd to a divisor"
        )
    groups = x.unflatten(0, (-1, group))
    variance = (groups - groups.mean(1, keepdim=True)).square().mean(1, keepdim=True)
    stddev = (variance + EPSILON).sqrt().mean((2, 3, 4), keepdim=True)
    channel = stddev.expand(-1, group, 1, height, width)
    return cast(torch.cat([groups, channel], 2).flatten(0, 1), x.dtype)
