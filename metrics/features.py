"""Wrappers that turn a network into a feature extractor (for FID) or a distance (for LPIPS).

All take images [N, C, H, W] in [-1, 1], with 1, 3 or 4 channels, at any size.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import media
from errors import UserError

_InputStatistics = Mapping[str, Sequence[float]]  # each channel's `mean` and `std`
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_MIN_SIDE = 32  # most classifiers halve an image five times
_DIRECTIONS = 32  # few, so that some hundred clips are enough to estimate a covariance
_CHUNK = 32  # images in the network at once


def frames(batch: Tensor) -> Tensor:
    """Flattens clips [N, C, T, H, W] to images [N T, C, H, W]. Images are returned as they are."""
    return batch.transpose(1, 2).flatten(0, 1) if batch.dim() == 5 else batch


def clip_length(batch: Tensor) -> int:
    return batch.shape[2] if batch.dim() == 5 else 1


def rgb(images: Tensor) -> Tensor:
    """Repeats a grey channel, or composites alpha over white. It takes clips too."""
    if images.shape[1] == 4:
        return 1 + (images[:, :3] - 1) * (images[:, 3:] + 1) / 2
    return images.expand(-1, 3, *images.shape[2:])


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """Pillow's antialiased bicubic filter, without its rounding, as two matrix products.

    On CUDA, `F.interpolate` has no deterministic backward pass for this filter, and runs out of
    shared memory at large factors.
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
    """The matrix [new, old] of Keys' kernel with a = -0.5, which is widened for downscaling."""
    source, target = (
        torch.arange(count, dtype=torch.float64, device=device) + 0.5 for count in (old, new)
    )
    x = ((source - target[:, None] * (old / new)).abs() / max(1, old / new)).clamp(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights / weights.sum(1, keepdim=True)


class _Normalize(nn.Module):
    """From [-1, 1] to the input statistics in a timm config."""

    def __init__(self, config: _InputStatistics) -> None:
        super().__init__()
        self.mean = nn.Buffer(2 * torch.tensor(config["mean"])[:, None, None] - 1)
        self.std = nn.Buffer(2 * torch.tensor(config["std"])[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


class Features(nn.Module):
    """A subclass's `forward` returns feature vectors [N, width], and class logits or None."""

    name: str  # appears in the names of its scores
    resize: str  # how an image is brought to the network's size, for a score's settings
    min_frames = 1  # above 1, `forward` takes whole clips [N, C, T, H, W] and not images

    def check_length(self, length: int) -> None:
        if length < self.min_frames:
            found = f"have {length}" if length > 1 else "are images"
            raise UserError(
                f"--features {self.name} needs clips of {self.min_frames} frames or more, and "
                f"these {found}. Score longer clips (--frames), or give an image network, "
                "such as inception."
            )

    def maps(self, images: Tensor) -> Tensor:
        """The last layer's features at each place, [N, width, h, w]."""
        raise UserError(f"{self.name} has no feature maps. Try facebook/dinov2-small.")

    @torch.no_grad()
    def frame_maps(self, samples: Tensor) -> Tensor:
        return self.maps(frames(samples))

    def map_width(self) -> int:
        return self.frame_maps(next(self.parameters()).new_zeros(1, 3, 8, 8)).shape[1]

    def extract(self, samples: Tensor, logits: bool = False) -> dict[str, Tensor]:
        """The vectors of a batch: `images` and perhaps `logits`, or `frames` and `clips`."""
        self.check_length(length := clip_length(samples))
        # Rounded as they would be saved, so that a model scores the same as a folder of its PNGs.
        samples = media.to_uint8(samples) / 127.5 - 1
        if self.min_frames > 1:
            rows = torch.cat([self(x)[0] for x in samples.split(max(1, 2 * _CHUNK // length))])
            return {"frames": rows.new_zeros(len(rows) * length, 0), "clips": rows}  # only counted
        parts, classes = zip(*map(self, frames(samples).split(_CHUNK)))
        rows = torch.cat(parts)
        if length > 1:
            return {"frames": rows, "clips": _clip_vectors(rows.unflatten(0, (-1, length)))}
        if logits and classes[0] is not None:
            return {"images": rows, "logits": torch.cat(classes)}
        return {"images": rows}


def _clip_vectors(rows: Tensor) -> Tensor:
    """One vector for each clip, from the path that its frames' vectors [N, T, width] trace.

    The path's mean is the content. Its length is too large if frames flicker, and too small if
    they freeze. Its displacement and the signed area that it sweeps tell the direction of time,
    the second also for motion that ends where it began.
    """
    path = rows.double() @ _directions(rows.shape[2]).to(rows.device)
    mean, steps = path.mean(1), path.diff(dim=1)
    offsets = path[:, :-1] - mean[:, None]
    area = (offsets * steps.roll(1, 2) - offsets.roll(1, 2) * steps).sum(1)
    side = area.sign() * area.abs().sqrt()  # a length, like the other three
    # Fewer and smaller than the others, since each adds noise to a distance between small sets.
    arrow = torch.cat([steps.sum(1)[:, ::2], side[:, ::2]], 1) / 2
    return torch.cat([mean, steps.abs().sum(1), arrow], 1)


@cache
def _directions(width: int) -> Tensor:
    """A random projection that keeps lengths on average. NumPy never changes this stream."""
    normal = np.random.RandomState(0).standard_normal((width, _DIRECTIONS))
    return torch.from_numpy(normal) / _DIRECTIONS**0.5


class Thumbnails(Features):
    """8x8 thumbnails as features. They need no weights, and show only colour and layout."""

    name, resize = "pixels", "antialiased bicubic to 8x8"

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        return resize(rgb(images), (8, 8)).flatten(1), None


class InceptionFeatures(Features):
    """Wraps torch-fidelity's port of the 2015-12-05 Inception, which takes uint8 images."""

    resize = "TensorFlow 1's bilinear to 299x299"

    def __init__(self, name: str, network: nn.Module) -> None:
        super().__init__()
        self.name, self.network = name, network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(media.to_uint8(rgb(images)))

    def extract(self, samples: Tensor, logits: bool = False) -> dict[str, Tensor]:
        """Images also get sFID's `spatial` features: 7 channels of TensorFlow's mixed_6/conv."""
        spatial: list[Tensor] = []

        def keep(layer: nn.Module, inputs: object, maps: Tensor) -> None:
            spatial.append(maps[:, :7].permute(0, 2, 3, 1).flatten(1).clone())

        with self.network.get_submodule("Mixed_6d.branch1x1").register_forward_hook(keep):
            vectors = super().extract(samples, logits)
        return vectors | {"spatial": torch.cat(spatial)} if "images" in vectors else vectors


class _Resizing(Features):
    """The whole image is resized for the network, with no crop."""

    def __init__(
        self, name: str, network: Any, size: Sequence[int], statistics: _InputStatistics
    ) -> None:
        super().__init__()
        self.name = name
        self.size = size
        self.resize = f"antialiased bicubic to {size[0]}x{size[1]}"
        self.network = network.to(memory_format=torch.channels_last)
        self.normalize = _Normalize(statistics)

    def prepared(self, images: Tensor) -> Tensor:
        return self.normalize(resize(rgb(images), self.size).clamp(-1, 1))


class TimmFeatures(_Resizing):
    """The input of a timm model's last linear layer."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        maps = self.network.forward_features(self.prepared(images))
        logits = self.network.forward_head(maps) if self.network.num_classes else None
        return self.network.forward_head(maps, pre_logits=True), logits

    def maps(self, images: Tensor) -> Tensor:
        options = {"indices": 1, "norm": True, "intermediates_only": True}
        return self.network.forward_intermediates(self.prepared(images), **options)[0]


class HubFeatures(_Resizing):
    """The pooled output of a model from `transformers`. DINOv2's is its class token."""

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        return self.network(self.prepared(images)).pooler_output.flatten(1), None

    def maps(self, images: Tensor) -> Tensor:
        hidden = self.network(self.prepared(images)).last_hidden_state
        if hidden.dim() == 4:
            return hidden
        side = self.size[0] // self.network.config.patch_size
        return hidden[:, -side * side :].mT.unflatten(2, (side, side))  # without class tokens


class Distance(nn.Module):
    """The squared difference of unit-length features, summed over a network's stages.

    This is eq. 1 of Zhang et al. 2018: with VGG16 and the paper's channel `weights`, it is LPIPS.
    `stages` returns the feature maps. Images keep their size, unless `size` is given.
    """

    def __init__(
        self,
        name: str,
        stages: Callable[[Tensor], Sequence[Tensor]],
        config: _InputStatistics = _IMAGENET,
        size: Sequence[int] | None = None,
        weights: Sequence[Tensor] = (),
    ) -> None:
        super().__init__()
        self.name, self.stages, self.size = name, stages, size
        self.normalize = _Normalize(config)
        self.scales = nn.ParameterList(weight.reshape(-1, 1, 1).sqrt() for weight in weights)
        self.to(memory_format=torch.channels_last)

    def embed(self, images: Tensor) -> list[Tensor]:
        size = self.size or [max(side, _MIN_SIDE) for side in images.shape[2:]]
        maps = self.stages(self.normalize(resize(rgb(images), size)))
        if str(getattr(self.stages, "output_fmt", "")).endswith("NHWC"):
            maps = [x.movedim(3, 1) for x in maps]
        maps = [x.float() for x in maps]  # a training loss runs under autocast
        units = [x * (x.square().sum(1, keepdim=True) + 1e-20).rsqrt() for x in maps]
        return [x * scale for x, scale in zip(units, self.scales)] or units

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return between(self.embed(first), self.embed(second))


def between(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """The distance between two results of `Distance.embed`, so that a target is embedded once."""
    return torch.stack([(a - b).square().sum(1).mean((1, 2)) for a, b in zip(first, second)]).sum(0)


class Perceptual(nn.Module):
    """A `Distance` as a training loss, averaged over the batch.

    Without LPIPS' weights it is also averaged over the stages, so all networks have one scale.
    """

    def __init__(self, distance: Distance) -> None:
        super().__init__()
        self.distance = distance

    def forward(self, out: Tensor, target: Tensor) -> Tensor:
        maps, target_maps = self.distance.embed(out), self.distance.embed(target)
        return between(maps, target_maps).mean() / (1 if self.distance.scales else len(maps))


class VGGStages(nn.Module):
    """The activations before each pooling layer in the `features` of torchvision's VGG."""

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
    """Average-pools large images to no less than `side` pixels, as StyleGAN2 does before LPIPS."""
    factor = min(images.shape[2:]) // side
    return F.avg_pool2d(images, factor) if factor > 1 else images
