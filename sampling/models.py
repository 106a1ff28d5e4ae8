"""Which files `sample.py` and `evaluate.py` open: one checkpoint, or a generator of codes with its tokenizer."""

import os
from dataclasses import dataclass

import torch

from checkpoints import LoadedModel, check_codes, check_shape, open_model, open_tokenizer
from errors import UserError
from model import Tokenizer
from model.pixelsnail_sampler import PriorPair
from training import flags

from .way import flag


@dataclass(kw_only=True)
class Files:
    """The model."""

    ckpt: str | None = flag("any checkpoint, ours or upstream's", metavar="FILE")
    state: str | None = flag(
        "which saved weights to use (default: the averaged ones, if any)", metavar="NAME"
    )
    size: tuple[int, int] | None = flag(
        "pixels: 64, or 64x96 (default: as in training)", type=flags.size
    )
    old_relu: bool = flag(
        "upstream's VQ-VAE was trained before 2021-01-23", False, action="store_true"
    )

    def open(self, device: torch.device) -> LoadedModel:
        assert self.ckpt
        return open_model(self.ckpt, device, self.state, size=self.size, old_relu=self.old_relu)


@dataclass(kw_only=True)
class Models(Files):
    """Generators of codes."""

    tokenizer: str | None = flag(
        "the tokenizer that made the codes (default: where it was then)",
        names=("--tokenizer", "--vqvae"),
        metavar="FILE",
    )
    top: str | None = flag("in place of --ckpt: a top PixelSNAIL", metavar="FILE")
    bottom: str | None = flag("and its bottom one", metavar="FILE")

    @property
    def given(self) -> bool:
        if (self.top or self.bottom) and (self.ckpt or not (self.top and self.bottom)):
            raise UserError("give either --ckpt FILE, or both --top and --bottom.")
        return bool(self.ckpt or self.top)

    def open(self, device: torch.device) -> LoadedModel:
        if not self.ckpt:
            return self._open_priors(device)
        model = super().open(device)
        draws_codes = hasattr(model.network, "generate") and "tokenizer" in model.file.get(
            "data", {}
        )
        if draws_codes and not isinstance(model.network, Tokenizer):
            model.tokenizer = open_tokenizer(
                self.tokenizer, device, model.codes_from, f"{self.ckpt} learnt"
            )
            if {"levels", "n_embed"} <= (shape := model.file["architecture"]).keys():
                check_shape(
                    f"{self.ckpt} draws", shape["levels"], shape["n_embed"], model.tokenizer
                )
        elif self.tokenizer:
            raise UserError(f"--tokenizer or --vqvae does not apply to {model}. Drop it.")
        return model

    def _open_priors(self, device: torch.device) -> LoadedModel:
        assert self.top and self.bottom
        top, bottom = (
            open_model(_find(x), device, self.state, "pixelsnail", self.size)
            for x in (self.top, self.bottom)
        )
        above, below = top.network.config, bottom.network.config
        if (above.hier, below.hier) != ("top", "bottom"):
            raise UserError(
                f"--top is a {above.hier} prior and --bottom a {below.hier} one. Are they swapped?"
            )
        path, size = (
            self.tokenizer and _find(self.tokenizer),
            (8 * above.grid[0], 8 * above.grid[1]),
        )
        vqvae = open_tokenizer(
            path,
            device,
            top.codes_from,
            f"--top {self.top} learnt",
            kind="vqvae",
            size=size,
            old_relu=self.old_relu,
        )
        check_codes(f"--bottom {self.bottom} learnt", bottom.codes_from, vqvae.identity())
        if not above.n_embed == below.n_embed == vqvae.network.n_embed:
            raise UserError(
                f"--top has {above.n_embed} codes, --bottom {below.n_embed} and {vqvae} {vqvae.network.n_embed}. "
                "Give the priors their own VQ-VAE."
            )
        if below.grid != tuple(2 * side for side in above.grid):
            raise UserError(
                f"--bottom's grid {below.grid} is not twice --top's {above.grid}. Train both on one LMDB."
            )
        if top.classes and bottom.classes and top.classes != bottom.classes:
            raise UserError(
                "--top and --bottom were trained on different classes. Train both on the same codes."
            )
        file = (bottom if bottom.classes else top).file | {"kind": "priors", "step": None}
        return LoadedModel(PriorPair(top.network, bottom.network), file, top.state, vqvae)


def _find(path: str) -> str:
    """Upstream's script takes names inside `checkpoint/`."""
    inside = os.path.join("checkpoint", path)
    return inside if not os.path.exists(path) and os.path.exists(inside) else path
