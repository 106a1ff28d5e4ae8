"""New pictures from a VQ-VAE and its two priors."""

import math
from argparse import Namespace
from typing import Any

import torch

import distributed as dist
import training

from ._choices import choose_label, choose_seeds, labels_for, seed_stems
from ._output import Output
from ._pipeline import Pipeline

FLAGS = ("vqvae", "top", "bottom", "n_sample", "seeds", "label", "columns", "temp", "top_k", "top_p", "old_relu")


def run(args: Namespace, checkpoint: dict[str, Any]) -> None:
    models = Pipeline(args, checkpoint)
    seeds, label = choose_seeds(args, args.batch), choose_label(args.label, models.n_class, models.labelled)
    output = Output(args.out, seed_stems(seeds))

    batch = min(args.batch, math.ceil(len(seeds) / dist.get_world_size()))
    starts = range(dist.get_rank() * batch, len(seeds), dist.get_world_size() * batch)
    with training.progress_bar(len(starts) * (models.top.config.grid[0] + models.bottom.config.grid[0]), "row") as bar:
        for start in starts:
            chosen = seeds[start : start + batch]
            labels = torch.tensor(labels_for(chosen, label, models.n_class), device=args.device)
            output.add(range(start, start + len(chosen)), models.draw(chosen, labels, bar.update))
    output.finish(args.columns)
