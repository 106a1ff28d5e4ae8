"""Representation alignment (REPA, Yu et al. 2025)."""

import torch.nn.functional as F
from torch import Tensor, nn

from .ops.linear import Linear


class Alignment(nn.Sequential):
    """Projects a diffusion transformer's tokens onto a frozen encoder's features."""

    def __init__(self, width: int, features: int) -> None:
        inner = min(2048, 4 * width)
        super().__init__(
            Linear(width, inner),
            nn.SiLU(),
            Linear(inner, inner),
            nn.SiLU(),
            Linear(inner, features),
        )

    def loss(
        self, tokens: Tensor, maps: Tensor, grid: tuple[int, ...], route: Tensor | None
    ) -> Tensor:
        """One minus the mean cosine, for the `maps` [frames, features, h, w] of the clean images.

        `grid` has the tokens along the time, height and width, of which `route` kept some.
        """
        maps = maps.unflatten(0, (len(tokens), -1)).transpose(1, 2)
        targets = F.interpolate(maps, grid, mode="area").flatten(2).mT
        if route is not None and tokens.shape[1] < targets.shape[1]:
            targets = targets.take_along_dim(route[..., None], 1)
        return 1 - F.cosine_similarity(self(tokens).float(), targets.float(), 2).mean()
