"""Adaptive discriminator augmentation (ADA): Karras et al., arXiv:2006.06676, appendix B."""

import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from .ops.resample import reflect_pad, upfirdn2d
from .ops.warp import warp

_GROUPS = ("blit", "geom", "color", "filter", "noise", "cutout")
_PIPES = {name: (name,) for name in _GROUPS} | {"bgcfnc"[:n]: _GROUPS[:n] for n in range(2, 7)}

# The low-pass filter of Daubechies' symlet 6.
_SYM6 = (
    0.015404109327,
    0.003490712084,
    -0.117990111148,
    -0.048311742586,
    0.491055941927,
    0.787641141030,
    0.337929421728,
    -0.072637522786,
    -0.021060292512,
    0.044724901771,
    0.001767711864,
    -0.007800708325,
)

# The parameters of each transform, one row per image. Zero always means "no change".
_Params = dict[str, Tensor]


class RandomSource(Protocol):
    """The `Run`, or the `torch` module."""

    def rand(self, *shape: int) -> Tensor: ...

    def randn(self, *shape: int) -> Tensor: ...


class Augment(nn.Module):
    """Applies each transform of a pipeline to each image with probability `p`.

    `pipe` is one group (blit, geom, color, filter, noise, cutout), or the initials of the first
    few groups (bg to bgcfnc). The result is twice differentiable, as R1 needs.
    """

    lowpass: Tensor
    bands: Tensor

    def __init__(self, pipe: str = "bgc") -> None:
        super().__init__()
        if pipe not in _PIPES:
            raise ValueError(f"unknown augmentation pipe {pipe!r}: choose from {', '.join(_PIPES)}")
        self.pipe = pipe
        self.register_buffer("lowpass", torch.tensor(_SYM6) / math.sqrt(2), persistent=False)
        self.register_buffer("bands", _octave_bands(), persistent=False)

    def forward(self, images: Tensor, p: Tensor | float, rng: RandomSource) -> Tensor:
        """Augment grey, RGB or RGBA `images` in [-1, 1]. The result is at least float32.

        How many numbers are taken from `rng` does not depend on `p`.
        """
        if images.ndim != 4 or images.shape[1] not in (1, 3, 4) or min(images.shape[2:]) < 2:
            raise ValueError(
                f"expected [batch, 1 or 3 or 4, height > 1, width > 1], got {list(images.shape)}"
            )
        images = images.to(torch.promote_types(images.dtype, torch.float32))
        return self._transform(images, _sample_params(_PIPES[self.pipe], images, p, rng))

    def _transform(self, images: Tensor, params: _Params) -> Tensor:
        groups = _PIPES[self.pipe]
        if "blit" in groups or "geom" in groups:
            source_x, source_y = _inverse_affine(params, *images.shape[2:]).unbind(1)
            images = warp(images, source_x, source_y, self.lowpass)
        if "color" in groups:
            images = _recolor(images, params)
        if "filter" in groups:
            images = _amplify_bands(images, params["bands"], self.bands)
        if "noise" in groups:
            images = images + params["noise"]
        if "cutout" in groups:
            images = _cut_out(images, params["cutout_centre"], params["cutout_size"])
        return images


class AdaptiveP(nn.Module):
    """The augmentation probability `p`, adjusted to keep E[sign(D(real))] at `target` (section 3).

    It changes every `every` steps, at a speed that would take it from 0 to 1 in `length` images.
    The state dict holds `p` and the running sums, but not the settings.
    """

    p: Tensor
    sign_sum: Tensor
    count: Tensor
    steps: Tensor

    def __init__(
        self,
        p: float = 0.0,
        *,
        target: float = 0.6,
        length: float = 500_000,
        every: int = 4,
        cap: float = 1.0,
    ) -> None:
        super().__init__()
        if not 0 <= p <= cap <= 1:
            raise ValueError(f"expected 0 <= p <= cap <= 1, got p = {p} and cap = {cap}")
        if not (length > 0 and every >= 1):
            raise ValueError(f"length and every must be positive, got {length} and {every}")
        self.target = target
        self.length = length
        self.every = every
        self.cap = cap
        self.register_buffer("p", torch.tensor(float(p)))
        self.register_buffer("sign_sum", torch.tensor(0.0))
        self.register_buffer("count", torch.tensor(0.0))
        self.register_buffer("steps", torch.tensor(0))

    @torch.no_grad()
    def update(self, sign_sum: Tensor | float, count: Tensor | int) -> None:
        """Call once per step, with sign(D(real)) summed over the global batch of `count` images."""
        self.sign_sum += sign_sum
        self.count += count
        self.steps += 1

        due = self.steps >= self.every  # a mask, because an `if` would synchronise with the device
        direction = torch.sign(self.sign_sum / self.count.clamp(min=1) - self.target)
        self.p.add_(due * direction * self.count / self.length).clamp_(0, self.cap)
        for total in self.sign_sum, self.count, self.steps:
            total.masked_fill_(due, 0)

    @property
    def at_cap(self) -> bool:
        """Whether `p` has reached its cap. This synchronises with the device."""
        return bool(self.p >= self.cap)


def _sample_params(
    groups: tuple[str, ...], images: Tensor, p: Tensor | float, rng: RandomSource
) -> _Params:
    """The distributions of appendix B. Gains are log2, angles radians, and lengths image sizes."""
    # One row of random numbers per image. The transforms use up its columns in turn.
    chances, uniforms = rng.rand(len(images), 30).to(images).split([19, 11], 1)
    normals = rng.randn(len(images), 12).to(images)
    unused = {"chosen": chances[:, 2:] < p, "uniform": uniforms, "normal": normals}

    def take(kind: str, columns: int) -> Tensor:
        taken = unused[kind][:, :columns]
        unused[kind] = unused[kind][:, columns:]
        return taken

    def uniform(low: float, high: float, columns: int = 1) -> Tensor:
        scaled = take("uniform", columns) * (high - low)
        return scaled.add_(low) if low else scaled

    def normal(std: float, columns: int = 1) -> Tensor:
        return take("normal", columns) * std

    def chosen(columns: int = 1) -> Tensor:
        return take("chosen", columns)

    params = {}
    if "blit" in groups:
        params["xflip"] = chosen() * uniform(0, 2).floor()
        params["rotate90"] = chosen() * uniform(0, 4).floor()
        params["xint"] = chosen() * uniform(-0.125, 0.125, 2)
    if "geom" in groups:
        # At least one of the two rotations is applied with probability p.
        p_rotate = 1 - ((p < 1) * (1 - p)) ** 0.5
        params["scale"] = chosen() * normal(0.2)
        params["rotate_before"] = (chances[:, :1] < p_rotate) * uniform(-math.pi, math.pi)
        params["aniso"] = chosen() * normal(0.2)
        params["rotate_after"] = (chances[:, 1:2] < p_rotate) * uniform(-math.pi, math.pi)
        params["xfrac"] = chosen() * normal(0.125, 2)
    if "color" in groups:
        params["brightness"] = chosen() * normal(0.2)
        params["contrast"] = chosen() * normal(0.5)
        params["lumaflip"] = chosen() * uniform(0, 2).floor()
        params["hue"] = chosen() * uniform(-math.pi, math.pi)
        params["saturation"] = chosen() * normal(1)
    if "filter" in groups:
        params["bands"] = chosen(4) * normal(1, 4)
    if "noise" in groups:
        std = chosen() * normal(0.1).abs()
        params["noise"] = std[:, :, None, None] * rng.randn(*images.shape).to(images)
    if "cutout" in groups:
        params["cutout_size"] = chosen() * 0.5
        params["cutout_centre"] = uniform(0, 1, 2)
    return params


def _inverse_affine(params: _Params, height: int, width: int) -> Tensor:
    """The matrices [batch, 2, 3] that map an output pixel's (x, y, 1) to its source."""
    like = next(iter(params.values()))
    matrix, one = torch.eye(3, dtype=like.dtype, device=like.device).split([2, 1])
    signs = matrix[:, 1:2] - matrix[:, :1]  # -1 for x, and 1 for y
    sides = torch.add(height * matrix[:, 1:2], matrix[:, :1], alpha=width)

    def turn_clockwise(matrix: Tensor, angle: Tensor) -> Tensor:
        return torch.addcmul(angle.cos() * matrix, angle.sin() * signs, matrix.flip(-2))

    own = {name: value[:, :, None] for name, value in params.items()}
    if "xfrac" in own:
        matrix = turn_clockwise(
            matrix.addcmul(own["xfrac"] * sides, one, value=-1), own["rotate_after"]
        )
        # The isotropic scale comes before the first rotation, but commutes with it.
        matrix = matrix / own["scale"].addcmul(own["aniso"], signs, value=-1).exp2()
        matrix = turn_clockwise(matrix, own["rotate_before"])
    if "xint" in own:
        matrix = matrix.addcmul((own["xint"] * sides).round(), one, value=-1)
        matrix = turn_clockwise(matrix, own["rotate90"] * (math.pi / 2))
        matrix[:, :1].sub_(matrix[:, :1] * own["xflip"], alpha=2)
    return matrix


def _recolor(images: Tensor, params: _Params) -> Tensor:
    """The paper's colour matrix, split into its effects along and across the luma axis."""
    brightness, contrast, lumaflip, hue, saturation = (
        params[name][:, :, None, None]
        for name in ("brightness", "contrast", "lumaflip", "hue", "saturation")
    )
    color, alpha = images[:, :3], images[:, 3:]
    luma = color.mean(1, keepdim=True)
    chroma = color - luma
    # The cross product (1, 1, 1) x color, for Rodrigues' rotation formula.
    turned = color.roll(1, dims=1) - color.roll(-1, dims=1)

    luma = (luma + brightness) * (contrast.exp2() * (1 - 2 * lumaflip))
    gain = torch.exp2(contrast + saturation)
    color = luma.addcmul(chroma, gain * hue.cos()).addcmul(turned, gain * hue.sin() / math.sqrt(3))
    return torch.cat([color, alpha], dim=1) if alpha.numel() else color


def _octave_bands() -> Tensor:
    """Filters [4, 43] for the bands that end at pi/8, pi/4, pi/2 and pi. Their sum is identity."""
    # Symlet 2's low-pass filter, convolved with its mirror image.
    halfband = np.array([-1, 0, 9, 16, 9, 0, -1]) / 32
    lowpass = [np.ones(1)]
    for stride in 1, 2, 4:
        stretched = np.zeros(6 * stride + 1)
        stretched[::stride] = halfband
        lowpass.insert(0, np.convolve(lowpass[0], stretched))
    centred = [np.pad(taps, (len(lowpass[0]) - len(taps)) // 2) for taps in lowpass]
    return torch.tensor(np.diff(centred, axis=0, prepend=0), dtype=torch.float32)


def _amplify_bands(images: Tensor, octaves: Tensor, bands: Tensor) -> Tensor:
    # The gains are normalised to keep the power of a 1/f spectrum, which is split 10 : 1 : 1 : 1.
    gain = octaves.exp2()
    excess = (gain.square() - 1) / 13
    power = (1 + 10 * excess[:, :1]) * (1 + excess[:, 1:]).prod(1, keepdim=True)
    taps = ((gain * power.rsqrt())[:, :, None] * bands.to(images)).sum(1)

    # Every image has its own filter, so the batch becomes channels.
    batch, channels, height, width = images.shape
    taps = taps[:, None].expand(-1, channels, -1).flatten(0, 1)
    reach = taps.shape[1] // 2
    planes = reflect_pad(
        images.reshape(1, batch * channels, height, width), (reach, reach, reach, reach)
    )
    return upfirdn2d(upfirdn2d(planes, taps[:, None, :]), taps[:, :, None]).reshape(images.shape)


def _cut_out(images: Tensor, centre: Tensor, size: Tensor) -> Tensor:
    def inside(length: int, centre: Tensor) -> Tensor:
        position = (torch.arange(length, device=images.device) + 0.5) / length
        return (position - centre).abs() < size / 2

    columns, rows = inside(images.shape[3], centre[:, :1]), inside(images.shape[2], centre[:, 1:])
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)
