"""A VQ-VAE and its two priors, which draw pictures together."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

import distributed as dist
from checkpoints import build_prior, open_checkpoint, tokenizer_id
from errors import UserError, blame
from model import sample_codes

from ._load import load_vqvae


def find(path: str) -> str:
    """Upstream's script takes names inside `checkpoint/`."""
    inside = os.path.join("checkpoint", path)
    return inside if not os.path.exists(path) and os.path.exists(inside) else path


class Pipeline:
    """The three networks on the device, if they belong together. `args.size` becomes that of their pictures."""

    def __init__(self, args: Namespace, top_file: dict[str, Any]) -> None:
        if not args.top_p:
            raise UserError("--top_p 0 leaves no code to draw. For the likeliest code, use --temp 0.")
        self.vqvae_file = open_checkpoint(find(args.vqvae), "vqvae")
        files = {"top": top_file, "bottom": open_checkpoint(find(args.bottom), "pixelsnail")}
        self.top, self.bottom = top, bottom = [build_prior(file).to(args.device) for file in files.values()]
        args.size = tuple(8 * side for side in top.config.grid)
        args.old_relu |= (top_file.get("data", {}).get("tokenizer") or {}).get("old_relu", False)  # as for the codes
        self.vqvae = vqvae = load_vqvae(args, self.vqvae_file)
        for (hier, file), config in zip(files.items(), (top.config, bottom.config)):
            subject, made_by = f"--{hier} {file['path']}", file.get("data", {}).get("tokenizer")
            if config.hier != hier:
                raise UserError(f"{subject} is a {config.hier} prior. Are --top and --bottom swapped?")
            if config.n_embed != (n_embed := vqvae.top_quantizer.n_embed):
                raise UserError(
                    f"{subject} has {config.n_embed} codes, but {args.vqvae} has {n_embed}. Give its own VQ-VAE."
                )
            if made_by and made_by["id"] != tokenizer_id(vqvae):
                raise UserError(
                    f"{subject} learnt the codes of {made_by['path']}, and {args.vqvae} differs. Give that file."
                )
        if bottom.config.grid != tuple(2 * side for side in top.config.grid):
            raise UserError(
                f"--bottom has a grid of {bottom.config.grid}, which is not twice --top's {top.config.grid}. "
                "Train both on the same codes."
            )
        labelled = [file for file in files.values() if file["architecture"]["n_class"]]
        if len({(file["architecture"]["n_class"], *file["data"]["classes"]) for file in labelled}) > 1:
            raise UserError("--top and --bottom were trained on different classes. Train both on the same codes.")
        self.labelled = (labelled or [top_file])[0]  # the file that knows the classes
        self.n_class: int = self.labelled["architecture"]["n_class"]
        self.options = {"temperature": args.temp, "top_k": args.top_k, "top_p": args.top_p}
        self._paths = args.top, args.bottom

    def draw(self, seeds: Sequence[int], labels: Tensor, progress: Callable[..., object] | None = None) -> Tensor:
        codes: list[Any] = [None]  # each level is the condition of the next
        for prior, path in zip((self.top, self.bottom), self._paths):
            with blame(path), dist.extra_time():
                own = labels if prior.config.n_class else None
                codes.append(sample_codes(prior, seeds, codes[-1], own, progress=progress, **self.options))
        return self.vqvae.decode(*codes[1:])
