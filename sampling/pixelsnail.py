"""Joins a top and a bottom PixelSNAIL prior and their VQ-VAE into one generator."""

import os

import torch

from checkpoints import (
    LoadedModel,
    check_codes,
    held_tokenizer,
    open_model,
    open_tokenizer,
    places_near,
)
from errors import UserError
from model.pixelsnail_sampler import PriorPair


def open_priors(
    top_path: str,
    bottom_path: str,
    vqvae_path: str | None,
    device: torch.device,
    state: str | None = None,
    size: tuple[int, int] | None = None,
    old_relu: bool = False,
) -> LoadedModel:
    top = open_model(_find(top_path), device, state, "pixelsnail", size)
    bottom = open_model(_find(bottom_path), device, state, "pixelsnail", size)
    above, below = top.network.config, bottom.network.config
    if (above.hier, below.hier) != ("top", "bottom"):
        raise UserError(
            f"--top is a {above.hier} prior and --bottom a {below.hier} one. Are they swapped?"
        )
    if "tokenizer" in top.file and not vqvae_path:
        vqvae = held_tokenizer(top)
    else:
        vqvae = open_tokenizer(
            vqvae_path and _find(vqvae_path),
            device,
            top.codes_from,
            f"--top {top_path} learnt",
            [*places_near(top), *places_near(bottom)],
            kind="vqvae",
            size=(8 * above.grid[0], 8 * above.grid[1]),
            old_relu=old_relu,
        )
    check_codes(f"--bottom {bottom_path} learnt", bottom.codes_from, vqvae.identity())
    if not above.n_embed == below.n_embed == vqvae.network.n_embed:
        raise UserError(
            f"--top has {above.n_embed} codes, --bottom {below.n_embed} and {vqvae} "
            f"{vqvae.network.n_embed}. Give the VQ-VAE that the priors were trained with."
        )
    if below.grid != tuple(2 * side for side in above.grid):
        raise UserError(
            f"--bottom's grid {below.grid} is not twice --top's {above.grid}. "
            "Train both on the same codes."
        )
    if top.classes and bottom.classes and top.classes != bottom.classes:
        raise UserError(
            "--top and --bottom were trained on different classes. Train both on the same codes."
        )
    file = (bottom if bottom.classes else top).file | {"kind": "priors", "step": None}
    return LoadedModel(PriorPair(top.network, bottom.network), file, top.state, vqvae)


def _find(path: str) -> str:
    """rosinality's sample.py takes file names inside `checkpoint/`."""
    inside = os.path.join("checkpoint", path)
    return inside if not os.path.exists(path) and os.path.exists(inside) else path
