"""The I3D network of Carreira and Zisserman 2017, whose Kinetics-400 logits are FVD's features."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .features import Features, rgb

_SIDE = 224
_EPSILON = 1e-5  # as VideoGPT and SEED-Voken run these weights; piergiaj's port has 1e-3

# Each stage's pooling window, then for each block the widths of its four paths' convolutions.
_STAGES = (
    ((1, 3, 3), [[(64,), (96, 128), (16, 32), (32,)], [(128,), (128, 192), (32, 96), (64,)]]),
    (
        (3, 3, 3),
        [
            [(192,), (96, 208), (16, 48), (64,)],
            [(160,), (112, 224), (24, 64), (64,)],
            [(128,), (128, 256), (24, 64), (64,)],
            [(112,), (144, 288), (32, 64), (64,)],
            [(256,), (160, 320), (32, 128), (128,)],
        ],
    ),
    ((2, 2, 2), [[(256,), (160, 320), (32, 128), (128,)], [(384,), (192, 384), (48, 128), (128,)]]),
)


def _padded(x: Tensor, window: Sequence[int], stride: Sequence[int]) -> Tensor:
    """TensorFlow's SAME padding. Zeros are right for max pooling too, since it follows a ReLU."""
    lacking = [
        max(0, span - 1 - (side - 1) % step)
        for side, span, step in zip(x.shape[2:], window, stride)
    ]
    padding = [cells for n in reversed(lacking) for cells in (n // 2, n - n // 2)]
    return F.pad(x, padding) if any(padding) else x


class _Pool(nn.Module):
    def __init__(self, window: Sequence[int], halve: bool = True) -> None:
        super().__init__()
        self.window, self.stride = list(window), [2 if halve and span > 1 else 1 for span in window]

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool3d(_padded(x, self.window, self.stride), self.window, self.stride)


class _Conv(nn.Module):
    def __init__(self, before: int, after: int, span: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv3d(before, after, span, stride, bias=False)
        self.norm = nn.BatchNorm3d(after, _EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(_padded(x, self.conv.kernel_size, self.conv.stride))).relu_()


class _Block(nn.ModuleList):
    """An Inception block: four paths of a 1x1x1 and perhaps a 3x3x3. The last one pools first."""

    def __init__(self, before: int, paths: Sequence[Sequence[int]]) -> None:
        layers: list[list[nn.Module]] = [
            [*map(_Conv, (before, *widths), widths, (1, 3))] for widths in paths
        ]
        layers[-1].insert(0, _Pool((3, 3, 3), halve=False))
        super().__init__(nn.Sequential(*path) for path in layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([path(x) for path in self], 1)


def _published_names() -> Iterator[str]:
    """The names of our `_Conv` layers in the published file, in order."""
    yield from ("Conv3d_1a_7x7", "Conv3d_2b_1x1", "Conv3d_2c_3x3")
    for number, (_, blocks) in enumerate(_STAGES, 3):
        for letter in "bcdef"[: len(blocks)]:
            yield from (
                f"Mixed_{number}{letter}.b{path}" for path in ("0", "1a", "1b", "2a", "2b", "3b")
            )


class I3D(Features):
    """Takes clips [N, C, T, H, W], and returns their logits averaged over time."""

    name, resize = "i3d", f"bilinear to {_SIDE}x{_SIDE}, without antialiasing"
    min_frames = 9  # time is halved three times, rounding up, and the last pooling spans two steps

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            _Conv(3, 64, 7, 2), _Pool((1, 3, 3)), _Conv(64, 64, 1), _Conv(64, width := 192, 3)
        )
        for window, blocks in _STAGES:
            self.trunk.append(_Pool(window))
            for paths in blocks:
                self.trunk.append(_Block(width, paths))
                width = sum(widths[-1] for widths in paths)
        self.head = nn.Conv3d(width, 400, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        planes = rgb(images).flatten(1, 2)
        clips = F.interpolate(planes, (_SIDE, _SIDE), mode="bilinear").unflatten(1, (3, -1))
        steps = self.trunk(clips).mean((3, 4), keepdim=True)
        return self.head((steps[:, :, :-1] + steps[:, :, 1:]) / 2).mean((2, 3, 4)), None

    def published_keys(self) -> dict[str, str]:
        """Maps our keys to those of piergiaj/pytorch-i3d, which VideoGPT's file has too."""
        keys = {f"head.{part}": f"logits.conv3d.{part}" for part in ("weight", "bias")}
        units = (name for name, layer in self.named_modules() if isinstance(layer, _Conv))
        for ours, theirs in zip(units, _published_names(), strict=True):
            keys[f"{ours}.conv.weight"] = f"{theirs}.conv3d.weight"
            keys |= {
                f"{ours}.norm.{x}": f"{theirs}.bn.{x}"
                for x in ("weight", "bias", "running_mean", "running_var")
            }
        return keys
