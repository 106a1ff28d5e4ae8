"""What a GAN makes of a seed. It is drawn on the CPU, so that a seed gives the same picture on any device."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from model import Generator, mean_w
from model._latent_space import draw_noise


class Seeded:
    """`truncation` is towards the stored mean w, or else towards the mean of `n_mean` latents in the sample's class."""

    def __init__(self, g: Generator, truncation: float = 1, stored_mean: bool = False, n_mean: int = 4096) -> None:
        self.g, self._truncation, self._stored_mean = g, truncation, stored_mean
        self._centre: Callable[[int], Tensor] = functools.cache(lambda label: mean_w(g, label, n_mean))

    def w(self, seeds: Sequence[int], labels: Tensor, count: int = 1) -> list[Tensor]:
        """`count` times [seeds, width]. The first are from the latents that NVlabs' script draws."""
        g, device = self.g, self.g.w_avg.device
        z = np.stack([np.random.RandomState(seed).randn(count, g.config.latent) for seed in seeds], 1)
        ws = [g.mapping(row, labels.to(device)) for row in torch.from_numpy(z).float().to(device)]
        if self._truncation == 1:
            return ws
        stored = self._stored_mean or labels.dim() == 2  # a vector has no class
        centre = g.w_avg if stored else torch.stack([self._centre(label) for label in labels.tolist()])
        return [centre.lerp(w, self._truncation) for w in ws]

    def noise(self, seeds: Sequence[int]) -> list[Tensor]:
        return draw_noise(self.g, [torch.Generator().manual_seed(seed) for seed in seeds])
