"""The position embeddings of the transformer over codes, and of the diffusion transformer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .diffusion_config import DiffusionConfig
from .transformer_config import TransformerConfig


def _rotary_angles(config: TransformerConfig) -> Tensor:
    """Rotary position embeddings (Su et al. 2021), as angles [length, head width / 2].

    Positions are measured in cells of the finest level, so that the levels line up. Successive
    channel pairs cycle through the axes (time, row, column), at ever longer wavelengths.
    """
    finest, levels = max(grid[-2] for grid in config.grids), []
    time = torch.arange(config.frames, dtype=torch.float32)
    for *_, height, width in config.grids:
        space = [(torch.arange(side) + 0.5) * finest / height for side in (height, width)]
        levels.append(torch.stack(torch.meshgrid(time, *space, indexing="ij"), 3).flatten(1, 2))
    places = torch.cat(levels, 1).flatten(0, 1)[:, 0 if config.frames > 1 else 1 :]
    pairs, axes = torch.arange(config.width // config.heads // 2), places.shape[1]
    return places[:, pairs % axes] * 100 ** (-(pairs // axes * axes) / len(pairs)) * math.pi / 2


def code_rotation(config: TransformerConfig) -> tuple[Tensor, Tensor]:
    """Factors for each position's query and key, and for their copies with each pair swapped."""
    if config.style == "llamagen":
        # Half the pairs turn by the input code's row and half by its column. The first input is
        # the class, whose query and key are zeroed.
        quarter = config.width // config.heads // 4
        cells = torch.cartesian_prod(*map(torch.arange, config.grids[0][-2:]))
        angles = (cells[..., None] * 10000 ** (-torch.arange(quarter) / quarter)).flatten(1)
        cos, sin = (
            F.pad(x, (0, 0, 1, -1))[:, None, None, :, None] for x in (angles.cos(), angles.sin())
        )
        return cos, torch.cat([-sin, sin], 4)
    # An autoregressive model's input is the previous code. So its key is rotated to that code's
    # position, and its query to the position that it predicts.
    queries = _rotary_angles(config)
    keys = queries.roll(1, 0) if config.objective == "ar" else queries
    angles = torch.stack([queries, keys], 1)[:, :, None, None]
    return angles.cos(), torch.cat([-angles.sin(), angles.sin()], 3)


def sine_angles(places: Tensor, count: int, divisor: float) -> Tensor:
    return places[..., None] * 10000 ** (-torch.arange(count, device=places.device) / divisor)


def _places(config: DiffusionConfig) -> Tensor:
    """Each token's frame, row and column."""
    return torch.cartesian_prod(*map(torch.arange, config.tokens)).double().T


def sine_table(config: DiffusionConfig) -> Tensor:
    """DiT's, which has the column first. A clip's tokens also get their frame's."""
    quarter = config.width // 4
    frame, row, column = sine_angles(_places(config), quarter, quarter)
    table = torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], 1)
    return (table + torch.cat([frame.sin(), frame.cos() - 1] * 2, 1).flip(1)).float()


def patch_rotation(config: DiffusionConfig) -> tuple[Tensor, Tensor]:
    """A head's pairs turn by the row, then by the column, and in clips also by the frame."""
    pairs = config.width // config.heads // 2
    frame, row, column = _places(config)
    each = pairs // (3 if config.tokens[0] > 1 else 2)
    counts = ((row, each), (column, each), (frame, pairs - 2 * each))
    angles = torch.cat([sine_angles(places, count, max(1, count)) for places, count in counts], 1)
    angles = angles.float()[:, None, None, :, None]
    return angles.cos(), torch.cat([-angles.sin(), angles.sin()], 4)
