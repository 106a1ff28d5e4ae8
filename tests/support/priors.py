"""Tiny PixelSNAIL networks."""

import pytest
import torch

from model.pixelsnail import PixelSNAIL, PriorConfig

TINY = {"n_embed": 7, "channel": 16, "n_block": 2, "n_res_block": 1, "n_res_channel": 6, "n_cond_res_block": 1}

both_levels = pytest.mark.parametrize("hier", ["top", "bottom"])


def tiny(hier, grid=(3, 5), dropout=0.1, **sizes):
    torch.manual_seed(0)
    return PixelSNAIL(PriorConfig(hier=hier, grid=grid, **{**TINY, "n_out_res_block": 1, **sizes}), dropout)


def inputs(config, batch=2):
    codes = torch.randint(config.n_embed, (batch, *config.grid))
    condition = torch.randint(config.n_embed, (batch, *config.condition_grid)) if config.hier == "bottom" else None
    return codes, condition, torch.randint(config.n_class, (batch,)) if config.n_class else None
