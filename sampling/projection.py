"""GAN inversion: optimises w and noise until a StyleGAN2 generates a given image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from metrics.features import Distance, between, shrink
from model.stylegan2 import Generator


class Latents(NamedTuple):
    """What `generator.synthesis` takes."""

    w: Tensor  # [N, w_dim], or [N, n_style, w_dim]
    noise: list[Tensor]  # for each layer, [N, 1, h, w]


@dataclass(frozen=True)
class Search:
    """The settings of a projection; `projector.py --help` explains them."""

    step: int
    lr: float
    lr_rampup: float
    lr_rampdown: float
    noise: float
    noise_ramp: float
    noise_regularize: float
    mse: float
    w_plus: bool


@torch.no_grad()
def mean_and_std(g: Generator, label: int | Sequence[float] | None) -> tuple[Tensor, Tensor]:
    """The mean w of a class or a label vector, and the RMS distance from it."""
    z = torch.randn(10_000, g.config.latent, generator=torch.Generator().manual_seed(0))
    labels = None if label is None else torch.tensor([label] * len(z), device=g.w_avg.device)
    w = g.mapping(z.to(g.w_avg), labels)
    return w.mean(0), w.var(0, correction=0).sum().sqrt()


def _pyramid(maps: Tensor) -> list[Tensor]:
    """`maps` at full size, half size and so on, down to 8 pixels."""
    levels = [maps]
    while min(levels[-1].shape[2:]) > 8:
        levels.append(F.avg_pool2d(levels[-1], 2))
    return levels


def noise_penalty(noise: Sequence[Tensor]) -> Tensor:
    """Each sample's squared autocorrelation at every scale. It keeps the image out of the noise."""
    levels = (level for layer in noise for level in _pyramid(layer))
    correlations = [(x * x.roll(1, axis)).mean((1, 2, 3)) for x in levels for axis in (2, 3)]
    return torch.stack(correlations).square().sum(0)


def project(
    generator: Generator,
    targets: Tensor,
    starts: Sequence[tuple[Tensor, Tensor]],
    streams: Sequence[torch.Generator],
    distance: Distance | None,
    search: Search,
) -> Iterator[Latents]:
    """Yields the latents of `targets` after each step (Karras et al. 2020, appendix D).

    Each target has its own `mean_and_std` and random stream, and nothing is averaged over the
    batch, so a result does not depend on the batch. With no `distance`, pixels are compared.
    """

    def embed(images: Tensor) -> list[Tensor]:
        return _pyramid(images) if distance is None else distance.embed(shrink(images))

    with torch.no_grad():
        wanted = embed(targets)
    means, stds = (torch.stack(column) for column in zip(*starts))
    w = means[:, None].repeat(1, generator.config.n_style, 1) if search.w_plus else means
    found = Latents(w.requires_grad_(), [x.requires_grad_() for x in generator.draw_noise(streams)])
    optimizer = torch.optim.Adam([w, *found.noise], fused=True)

    for step in range(search.step):
        t = step / search.step
        rise, fall = _ramp(t, search.lr_rampup), _ramp(1 - t, search.lr_rampdown)
        optimizer.param_groups[0]["lr"] = search.lr * rise * (1 - math.cos(math.pi * fall)) / 2
        jitter = torch.stack(
            [torch.randn(w.shape[1:], generator=x, device=x.device) for x in streams]
        )
        strength = stds * search.noise * (1 - _ramp(t, search.noise_ramp)) ** 2

        images = generator.synthesis(
            w + jitter.to(w) * strength.view(-1, *[1] * (w.dim() - 1)), found.noise
        )
        loss = between(embed(images), wanted) + search.noise_regularize * noise_penalty(found.noise)
        if search.mse:
            loss = loss + search.mse * (images - targets).square().mean((1, 2, 3))
        loss.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for layer in found.noise:
                std, mean = torch.std_mean(layer, (1, 2, 3), keepdim=True)
                layer.sub_(mean).div_(std)
        yield Latents(w.detach(), [layer.detach() for layer in found.noise])


def _ramp(t: float, length: float) -> float:
    return min(1, t / length) if length else 1
