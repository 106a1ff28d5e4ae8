"""Causal 3D layers for the video tokenizer: on clips [N, C, T, H, W], no frame sees a later one.

Each layer takes a `Memory`. Pass None for a whole clip. To process a clip in chunks, pass the same
dict, empty at first, with each chunk: the layers cache in it the frames that they will need again.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .norm import group_norm

Memory = dict[nn.Module, Tensor] | None

_HEAD_WIDTH = 64


class CausalConv(nn.Module):
    """A 3x3x3 convolution over a frame and the two before it, zero-padded at the start.

    The weights for earlier frames start at zero, and get no gradient from images. So a network
    that was trained on images is already inflated as in MagViT2: it treats each frame as an image.
    """

    def __init__(
        self, in_channel: int, out_channel: int, time_stride: int = 1, space_stride: int = 1
    ) -> None:
        super().__init__()
        self.stride = (time_stride, space_stride, space_stride)
        flat = nn.Conv2d(in_channel, out_channel, 3)
        self.weight = nn.Parameter(F.pad(flat.weight.detach()[:, :, None], (0, 0, 0, 0, 2, 0)))
        self.bias = nn.Parameter(torch.zeros(out_channel))

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        if memory is None and x.shape[2] == 1:  # a third of the work
            return F.conv3d(x, self.weight[:, :, 2:], self.bias, self.stride, (0, 1, 1))
        x = (
            torch.cat([memory[self], x], 2)
            if memory and self in memory
            else F.pad(x, (0, 0, 0, 0, 2, 0))
        )
        out = F.conv3d(x, self.weight, self.bias, self.stride, (0, 1, 1))
        if memory is not None:
            memory[self] = x[:, :, out.shape[2] * self.stride[0] :].clone()
        return out


class FrameNorm(nn.GroupNorm):
    """Group norm per frame. Statistics over the whole clip would not be causal."""

    def __init__(self, channel: int, affine: bool = True) -> None:
        groups = max(n for n in range(1, 33) if channel % n == 0 and (n == 1 or channel // n >= 4))
        super().__init__(groups, channel, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        out = group_norm(self, x.transpose(1, 2).flatten(0, 1))
        clips = out.unflatten(0, (len(x), -1)).transpose(1, 2)
        return clips.contiguous(memory_format=torch.channels_last_3d)


class AdaptiveNorm(nn.Module):
    """Group norm whose scale and shift come from the token that covers each position."""

    def __init__(self, channel: int, embed_dim: int, time_factor: int) -> None:
        super().__init__()
        self.norm, self.time_factor = FrameNorm(channel, affine=False), time_factor
        self.style = nn.Linear(embed_dim, 2 * channel)
        nn.init.zeros_(self.style.weight)
        nn.init.zeros_(self.style.bias)

    def forward(self, x: Tensor, values: Tensor) -> Tensor:
        style = self.style(values.movedim(1, -1))[:, :, None]
        style = style.expand(-1, -1, self.time_factor, -1, -1, -1).flatten(1, 2)
        # The first token of a clip covers only one frame.
        scale, shift = style[:, -x.shape[2] :, :, None, :, None].chunk(2, -1)
        cells = (
            self.norm(x)
            .movedim(1, -1)
            .unflatten(3, (values.shape[4], -1))
            .unflatten(2, (values.shape[3], -1))
        )
        return torch.addcmul(shift, cells, 1 + scale).flatten(4, 5).flatten(2, 3).movedim(-1, 1)


class ResBlock(nn.Module):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = FrameNorm(in_channel), CausalConv(in_channel, out_channel)
        self.norm2, self.conv2 = FrameNorm(out_channel), CausalConv(out_channel, out_channel)
        self.skip = (
            nn.Identity()
            if in_channel == out_channel
            else nn.Linear(in_channel, out_channel, bias=False)
        )

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        inner = self.conv1(F.silu(self.norm1(x)), memory)
        out = self.conv2(F.silu(self.norm2(inner)), memory)
        return out + self.skip(x.movedim(1, -1)).movedim(-1, 1)


class Upsample(nn.Module):
    """Depth-to-space upsampling. A clip's first frame stays one frame: the mean of its outputs."""

    def __init__(
        self, in_channel: int, out_channel: int, time_factor: int, space_factor: int
    ) -> None:
        super().__init__()
        self.factors = (time_factor, space_factor, space_factor)
        self.conv = CausalConv(in_channel, math.prod(self.factors) * out_channel)
        # Start as a nearest-neighbour resize, which has no checkerboard artefacts.
        weights = self.conv.weight.detach().unflatten(0, (-1, out_channel))
        weights[1:] = weights[0]

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        begins, (n, _, t, h, w) = not memory or self.conv not in memory, x.shape
        time, space, _ = self.factors
        x = self.conv(x, memory).movedim(1, -1).unflatten(-1, (*self.factors, -1))
        x = x.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(n, t * time, h * space, w * space, -1)
        if begins and time > 1:
            x = torch.cat([x[:, :time].mean(1, keepdim=True), x[:, time:]], 1)
        return x.movedim(-1, 1)


class _Attention(nn.Module):
    def __init__(self, channel: int) -> None:
        super().__init__()
        self.heads = channel // _HEAD_WIDTH if channel % _HEAD_WIDTH == 0 else 1
        self.norm = FrameNorm(channel)
        self.qkv, self.out = nn.Linear(channel, 3 * channel), nn.Linear(channel, channel)
        nn.init.zeros_(self.out.weight)  # adding one to a trained network changes nothing at first
        nn.init.zeros_(self.out.bias)

    def _project(self, x: Tensor) -> Tensor:
        """[N, T, H, W, 3, heads, width]."""
        return self.qkv(self.norm(x).movedim(1, -1)).unflatten(-1, (3, self.heads, -1))


class SpaceAttention(_Attention):
    """Attention among the positions of one frame."""

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        query, key, value = self._project(x).flatten(2, 3).flatten(0, 1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        return x + self.out(mixed.reshape(len(x), *x.shape[2:], -1)).movedim(-1, 1)


class TimeAttention(_Attention):
    """Attention to the same position in the last `window` frames, including the current one."""

    def __init__(self, channel: int, window: int) -> None:
        super().__init__(channel)
        self.window = window

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        projected = self._project(x).permute(4, 0, 2, 3, 5, 1, 6)  # [3, N, H, W, heads, T, width]
        query, past = projected[0], projected[1:]
        if memory is not None:
            past = torch.cat([memory[self], past], -2) if self in memory else past
            memory[self] = past[..., -self.window :, :]
        key, value = past
        times = torch.arange(key.shape[-2], device=x.device)
        age = times[-x.shape[2] :, None] - times
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        mixed = scores.masked_fill((age < 0) | (age >= self.window), -math.inf).softmax(-1) @ value
        return x + self.out(mixed.permute(0, 4, 1, 2, 3, 5).flatten(-2)).movedim(-1, 1)
