"""New pictures from a VQ-VAE and its two priors."""

import math
import os
from argparse import Namespace
from typing import Any

import torch

import distributed as dist
import training
from checkpoints import build_prior, open_checkpoint, tokenizer_id
from errors import UserError, blame
from model import VQVAE, PixelSNAIL, sample_codes

from ._choices import choose_label, choose_seeds, labels_for, seed_stems
from ._output import Output
from ._vqvae import load_vqvae

FLAGS = ("vqvae", "top", "bottom", "n_sample", "seeds", "label", "columns", "temp", "top_k", "top_p", "old_relu")


def find(path: str) -> str:
    """Upstream's script takes names inside `checkpoint/`."""
    inside = os.path.join("checkpoint", path)
    return inside if not os.path.exists(path) and os.path.exists(inside) else path


def load_pipeline(args: Namespace, top_file: dict[str, Any]) -> tuple[VQVAE, PixelSNAIL, PixelSNAIL, dict[str, Any]]:
    """The three networks on the device, if they belong together, and the file that knows the classes."""
    args.old_relu |= (top_file.get("data", {}).get("tokenizer") or {}).get("old_relu", False)  # as it made the codes
    vqvae = load_vqvae(args, open_checkpoint(find(args.vqvae), "vqvae"))
    files = {"top": top_file, "bottom": open_checkpoint(find(args.bottom), "pixelsnail")}
    top, bottom = (build_prior(file).to(args.device) for file in files.values())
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
    return vqvae, top, bottom, (labelled or [top_file])[0]


def run(args: Namespace, checkpoint: dict[str, Any]) -> None:
    if not args.top_p:
        raise UserError("--top_p 0 leaves no code to draw. For the likeliest code, use --temp 0.")
    vqvae, top, bottom, labelled = load_pipeline(args, checkpoint)
    n_class = labelled["architecture"]["n_class"]
    seeds, label = choose_seeds(args, args.batch), choose_label(args.label, n_class, labelled)
    output = Output(args.out, seed_stems(seeds))
    options = {"temperature": args.temp, "top_k": args.top_k, "top_p": args.top_p}

    batch = min(args.batch, math.ceil(len(seeds) / dist.get_world_size()))
    starts = range(dist.get_rank() * batch, len(seeds), dist.get_world_size() * batch)
    with training.progress_bar(len(starts) * (top.config.grid[0] + bottom.config.grid[0]), "row") as bar:
        for start in starts:
            chosen = seeds[start : start + batch]
            codes: list[Any] = [None]  # each level is the condition of the next
            labels = torch.tensor(labels_for(chosen, label, n_class), device=args.device)
            for prior, path in ((top, args.top), (bottom, args.bottom)):
                with blame(path), dist.extra_time():
                    own = labels if prior.config.n_class else None
                    codes.append(sample_codes(prior, chosen, codes[-1], own, progress=bar.update, **options))
            output.add(range(start, start + len(chosen)), vqvae.decode(*codes[1:]))
    output.finish(args.columns)
