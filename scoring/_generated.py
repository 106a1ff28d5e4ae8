"""What `evaluate.py` does for models that draw: a GAN, a prior, and a VQ-VAE with its two priors."""

import math
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import distributed as dist
from checkpoints import build_generator, build_prior
from dataset import open_codes
from errors import UserError
from model import PixelSNAIL, code_loss
from model._latent_space import PATH_STEP
from sampling._pipeline import Pipeline
from sampling._seeded import Seeded
from training import notice

from ._distribution import named
from ._generator import Samples, class_numbers, labels_like
from ._inputs import Result, limited, make_scorer, open_data
from ._statistics import KEPT
from ._work import Work


def _seeds(args: Namespace) -> range:
    count = args.n_sample or KEPT
    if (args.seed + 1) * count > 2**32:
        raise UserError(f"--seed {args.seed} and --n_sample {count} pass the last seed, 2^32. Give a smaller --seed.")
    return range(args.seed * count, (args.seed + 1) * count)


def _classes(checkpoint: dict[str, Any]) -> list[str]:
    return checkpoint.get("data", {}).get("classes", [])


def gan(args: Namespace, checkpoint: dict[str, Any]) -> Result:
    g, seeds = build_generator(checkpoint).to(args.device), _seeds(args)
    if args.size not in (None, g.config.size):
        raise UserError(f"--size contradicts {args.ckpt}, whose pictures have one size. Drop it.")
    args.size, n_class = g.config.size, g.config.n_class
    data = open_data(args, args.path, g.config.channels, checkpoint, labels=None if n_class else False)
    seeded = Seeded(g, args.truncation, stored_mean=bool(checkpoint.get("upstream")))
    samples = Samples(seeded, labels_like(data, _classes(checkpoint), n_class, len(seeds)), seeds.start)
    scorer = make_scorer(args, data, generative=True, perceptual=True)
    scores = scorer.samples(len(seeds), samples.pictures(scorer._work))
    settings = scorer._settings() | {"seed": args.seed, "truncation": args.truncation, "noise": "random"}
    if distance := scorer._distance:
        scores[named("ppl", distance.name)] = samples.path_length(distance, scorer._work)
        settings["ppl"] = {"space": "w", "sampling": "end", "step": PATH_STEP, "crop": False}
    return scores, settings


def _bits(priors: Iterable[PixelSNAIL], batches: Iterable[tuple[Tensor, Tensor, Tensor]]) -> tuple[dict, int]:
    """Each prior's bits per code over all ranks' (top, bottom, label), and the number of samples."""
    sums: dict[PixelSNAIL, list[float]] = {prior: [] for prior in priors}
    count = 0
    for top, bottom, label in batches:
        count += len(top)
        for prior, own in sums.items():
            codes, condition = (top, None) if prior.config.hier == "top" else (bottom, top)
            nats = code_loss(prior(codes, condition, label if prior.config.n_class else None), codes)
            own.append(float(nats.double().mean((1, 2)).sum()))
    ranks = dist.all_gather((count, list(sums.values())))
    count = sum(count for count, _ in ranks)
    totals = [math.fsum(x for _, own in ranks for x in own[n]) for n in range(len(sums))]
    return {prior.config.hier: x / (count or math.nan) / math.log(2) for prior, x in zip(sums, totals)}, count


def _renumbered(data: Any, checkpoint: dict[str, Any], device: torch.device) -> Tensor:
    """From the data's labels to the prior's."""
    n_class = checkpoint["architecture"]["n_class"]
    return torch.tensor(class_numbers(data, _classes(checkpoint), n_class) if n_class else [0], device=device)


def prior(args: Namespace, checkpoint: dict[str, Any]) -> Result:
    model = build_prior(checkpoint).to(args.device)
    config, made_by = model.config, checkpoint.get("data", {}).get("tokenizer")
    data, _ = open_codes(args.path, None, None if config.n_class else False, config.n_embed)
    if config.n_class and not data.classes:
        raise UserError(f"{args.ckpt} is conditional, and {args.path} has no labels. Extract it from class folders.")
    foreign = made_by and data.tokenizer and made_by["id"] != data.tokenizer["id"]
    if foreign or (data.grids[config.hier], data.n_embed) != (config.grid, config.n_embed):
        raise UserError(
            f"{args.path} holds other codes than {args.ckpt} learnt. Extract them with its VQ-VAE, at its size."
        )
    numbers = _renumbered(data, checkpoint, args.device)
    rows = Work(args.device, args.batch or 16, args.workers).read(limited(data, args.n_real), "codes")
    bits, count = _bits([model], ((top, bottom, numbers[label]) for _, (top, bottom, label) in rows))
    settings = {"hier": config.hier, "n_embed": config.n_embed, "grid": config.grid, "n_real": count}
    return {"bits_per_code": bits[config.hier]}, settings


def pipeline(args: Namespace, checkpoint: dict[str, Any]) -> Result:
    models, seeds = Pipeline(args, checkpoint), _seeds(args)
    vqvae, labelled, n_class = models.vqvae, models.labelled, models.n_class
    data = open_data(args, args.path, vqvae.config.channels, models.vqvae_file, labels=None if n_class else False)
    labels = labels_like(data, _classes(labelled), n_class, len(seeds)).to(args.device)
    scorer = make_scorer(args, data, generative=True, perceptual=False)

    parts = scorer._work.deal(len(seeds), "samples")
    pictures = ((x, models.draw(seeds[x.start : x.stop], labels[x.start : x.stop])) for x in parts)
    scores = scorer.samples(len(seeds), pictures)
    if n_class and not data.classes:
        notice("There are no bits per code, since these priors need each picture's label")
    else:
        numbers, batches = _renumbered(data, labelled, args.device), scorer._work.read(scorer._data, "codes")
        coded = ((*vqvae.encode(image), numbers[label]) for _, (image, label) in batches)
        bits, _ = _bits([models.top, models.bottom], coded)
        scores |= {f"{hier}_bits_per_code": value for hier, value in bits.items()}
    files = {"vqvae": args.vqvae, "top": args.top, "bottom": args.bottom, "old_relu": vqvae.config.old_relu}
    return scores, scorer._settings() | files | models.options | {"seed": args.seed, "step": None}
