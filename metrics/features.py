"""Networks that judge images. They take [N, C, H, W] in [-1, 1] with 1, 3 or 4 channels, at any size."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_LEAST_SIDE = 32  # most classifiers halve an image five times
_DIRECTIONS = 32  # few, so that some hundred clips fill the covariance


def rgb(images: Tensor) -> Tensor:
    """Of images or clips. Grey is repeated, and alpha laid over white."""
    if images.shape[1] == 4:
        return 1 + (images[:, :3] - 1) * (images[:, 3:] + 1) / 2
    return images.expand(-1, 3, *images.shape[2:])


def _resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """Pillow's bicubic filter, without its rounding.

    On CUDA, `F.interpolate` has no deterministic backward for it, and runs out of shared memory at large factors.
    """
    if images.shape[2:] == tuple(size):
        return images
    images = images.to(torch.promote_types(images.dtype, torch.float32))
    rows, columns = (
        _bicubic(old, new, images.device).to(images) for old, new in zip(images.shape[2:], size)
    )
    with torch.autocast(images.device.type, enabled=False):
        return rows @ images @ columns.T


def _bicubic(old: int, new: int, device: torch.device) -> Tensor:
    """[new, old]: Keys' kernel with a = -0.5, widened when it shrinks."""
    source, target = (
        torch.arange(count, dtype=torch.float64, device=device) + 0.5 for count in (old, new)
    )
    x = ((source - target[:, None] * (old / new)).abs() / max(1, old / new)).clamp(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights / weights.sum(1, keepdim=True)


class _Standardize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.register_buffer("mean", 2 * torch.tensor(config["mean"])[:, None, None] - 1)
        self.register_buffer("std", 2 * torch.tensor(config["std"])[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


class Features(nn.Module):
    """Turns images into vectors [N, width], and into class logits if it is a classifier. `name` goes into scores."""

    name: str
    resize: str  # how an image reaches the network's size

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError


class Thumbnails(Features):
    """Needs no weights, and sees only colour and layout."""

    name, resize = "pixels", "antialiased bicubic to 8x8"

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        return _resize(rgb(images), (8, 8)).flatten(1), None


class InceptionFeatures(Features):
    """Around torch-fidelity's port of the network of 2015-12-05, which takes bytes."""

    resize = "TensorFlow 1's bilinear to 299x299"

    def __init__(self, name: str, network: nn.Module) -> None:
        super().__init__()
        self.name, self.network = name, network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network((rgb(images) * 127.5 + 128).clamp(0, 255).to(torch.uint8))


class TimmFeatures(Features):
    """What a timm model's last linear layer would read. The whole image is resized; nothing is cropped."""

    def __init__(self, name: str, network: Any, size: Sequence[int]) -> None:
        super().__init__()
        self.name, self.size, self.resize = (
            name,
            size,
            f"antialiased bicubic to {size[0]}x{size[1]}",
        )
        self.network = network.to(memory_format=torch.channels_last)
        self.standardize = _Standardize(network.pretrained_cfg)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        maps = self.network.forward_features(
            self.standardize(_resize(rgb(images), self.size).clamp(-1, 1))
        )
        logits = self.network.forward_head(maps) if self.network.num_classes else None
        return self.network.forward_head(maps, pre_logits=True), logits


def over_time(rows: Tensor) -> Tensor:
    """From an image network's vectors [N, T, width] to one for each clip, which sees its content and its motion.

    Along each of some fixed directions, it holds where the frames lie on average and how far they travel. Frames that
    flicker or are out of order travel too far, and frozen ones too little.
    """
    places = rows.double() @ _directions(rows.shape[2]).to(rows.device)
    return torch.cat([places.mean(1), places.diff(dim=1).abs().sum(1)], 1)


@cache
def _directions(width: int) -> Tensor:
    """A random projection that keeps lengths on average. NumPy promises never to change this stream."""
    return (
        torch.from_numpy(np.random.RandomState(0).standard_normal((width, _DIRECTIONS)))
        / _DIRECTIONS**0.5
    )


class Distance(nn.Module):
    """Zhang et al. 2018, eq. 1: the squared difference of unit-length features, summed over a network's stages.

    `stages` returns their maps [N, C, h, w]. With VGG16 and the paper's `weights` for its channels, this is LPIPS.
    Pictures keep their size, unless the network needs a fixed `size`.
    """

    def __init__(
        self,
        name: str,
        stages: Callable[[Tensor], Sequence[Tensor]],
        config: dict[str, Any] = _IMAGENET,
        size: Sequence[int] | None = None,
        weights: Sequence[Tensor] = (),
    ) -> None:
        super().__init__()
        self.name, self.stages, self.size, self.standardize = (
            name,
            stages,
            size,
            _Standardize(config),
        )
        self.scales = nn.ParameterList(weight.reshape(-1, 1, 1).sqrt() for weight in weights)
        self.to(memory_format=torch.channels_last)

    def embed(self, images: Tensor) -> list[Tensor]:
        size = self.size or [max(side, _LEAST_SIDE) for side in images.shape[2:]]
        maps = self.stages(self.standardize(_resize(rgb(images), size)))
        if str(getattr(self.stages, "output_fmt", "")).endswith("NHWC"):
            maps = [x.movedim(3, 1) for x in maps]
        maps = [x.float() for x in maps]  # a training loss runs under autocast
        units = [x * (x.square().sum(1, keepdim=True) + 1e-20).rsqrt() for x in maps]
        return [x * scale for x, scale in zip(units, self.scales)] or units

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return between(self.embed(first), self.embed(second))


class Perceptual(nn.Module):
    """A `Distance` as a loss: the mean over the batch and, so that all networks have one scale, over the stages."""

    def __init__(self, distance: Distance) -> None:
        super().__init__()
        self.distance = distance

    def forward(self, out: Tensor, target: Tensor) -> Tensor:
        ours, theirs = self.distance.embed(out), self.distance.embed(target)
        return between(ours, theirs).mean() / (
            1 if self.distance.scales else len(ours)
        )  # LPIPS weighs its own


def between(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """The distance between two results of `embed`, so that a fixed target goes through the network once."""
    return torch.stack([(a - b).square().sum(1).mean((1, 2)) for a, b in zip(first, second)]).sum(0)


class VGGStages(nn.Module):
    """The activations before each pooling, from the `features` of torchvision's VGG."""

    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = layers[:-1]

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for layer in self.layers:
            if isinstance(layer, nn.MaxPool2d):
                maps.append(x)
            x = layer(x)
        return [*maps, x]


def shrink(images: Tensor, side: int = 256) -> Tensor:
    """Average whole blocks of pixels while the short side stays `side` or more, as StyleGAN2 does before LPIPS."""
    factor = min(images.shape[2:]) // side
    return F.avg_pool2d(images, factor) if factor > 1 else images
