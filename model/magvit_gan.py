"""The video tokenizer's 3D discriminator."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .magvit import MagViTConfig
from .ops.convolution import apply_layer

_SLOPE = 0.2


class _Conv(nn.Conv3d):
    def __init__(self, in_channel: int, out_channel: int, kernel: int, stride: int = 1) -> None:
        super().__init__(in_channel, out_channel, kernel, stride, (0, kernel // 2, kernel // 2))
        nn.init.kaiming_normal_(self.weight, _SLOPE)  # there is no norm to keep the signal's scale

    def forward(self, x: Tensor) -> Tensor:
        # The CPU's bf16 kernel gives wrong gradients if it pads two frames itself (torch 2.14).
        pad = self.kernel_size[0] // 2
        return apply_layer(self, F.pad(x, (0, 0, 0, 0, pad, pad)) if pad else x, (0, pad, pad))


class _Halve(nn.Module):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.down = _Conv(in_channel, out_channel, 3, stride=2)
        self.conv = _Conv(out_channel, out_channel, 3)
        self.skip = _Conv(in_channel, out_channel, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        inner = F.leaky_relu(self.conv(F.leaky_relu(self.down(x), _SLOPE)), _SLOPE)
        return (inner + self.skip(x)) * math.sqrt(0.5)


class ClipDiscriminator(nn.Module):
    """One logit for each clip [N, C, T, H, W]. No weight depends on T."""

    def __init__(self, config: MagViTConfig) -> None:
        super().__init__()
        halvings = min(5, max(1, min(config.size).bit_length() - 3))  # down to about 4x4
        widths = [config.channel * min(4, 2**level) for level in range(halvings + 1)]
        self.stem = _Conv(config.channels, widths[0], 3)
        self.blocks = nn.Sequential(*itertools.starmap(_Halve, itertools.pairwise(widths)))
        self.mix = nn.Linear(widths[-1], widths[-1])
        self.head = nn.Linear(widths[-1], 1)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, clip: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and each block's features."""
        x = F.leaky_relu(self.stem(clip), _SLOPE)
        features = [x := block(x) for block in self.blocks]
        x = F.leaky_relu(self.mix(x.movedim(1, -1)), _SLOPE)
        return self.head(x).float().flatten(1).mean(1), features
