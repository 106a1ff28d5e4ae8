"""What is particular to scoring a generator: its samples' labels, its bits per code, and a GAN's path length."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import distributed as dist
from checkpoints import is_numbered
from errors import UserError
from model import Generator
from model.tokenizer import Levels
from runtime.console import notice, some
from runtime.evaluation import EvalContext, Table

from .features import Distance, shrink
from .scores import trimmed_mean

PATH_STEP = 1e-4


def renumber(labels: Tensor, data: Any, names: Sequence[str]) -> Tensor:
    """Labels of `data` as a model with the classes `names` numbers them: by name, or by order if a side has none."""
    if not names:
        return torch.zeros(len(labels), dtype=torch.long, device=labels.device)
    by_order = labels.dim() == 2 or is_numbered(names) != is_numbered(data.classes)
    numbers = {name: number for number, name in enumerate(names)}
    own = [] if labels.dim() == 2 else [data.classes[label] for label in labels.tolist()]
    if all(name in numbers for name in own) and labels.dim() == 1:
        return torch.tensor([numbers[name] for name in own], device=labels.device)
    if by_order and len(data.classes) == len(names):
        return labels
    raise UserError(
        f"{data} has the classes {some(data.classes)}, which are not among the model's {len(names)}: {some(names)}. "
        "Give data with the classes of the training set, or with none."
    )


def labels_like(data: Any, names: Sequence[str], count: int) -> Tensor | None:
    """A label for each of `count` samples, in the data's own proportions. None if the data or the model has none."""
    if not (names and data.classes):
        if names:
            notice(
                f"{data} has no labels, so the samples go evenly through those that the model has seen"
            )
        return None
    labels = torch.tensor(sorted(data.label(index) for index in range(len(data))))
    return renumber(labels[(2 * torch.arange(count) + 1) * len(labels) // (2 * count)], data, names)


def bits_per_code(
    network: Any, batches: Iterable[tuple[Levels, Tensor]]
) -> tuple[dict[str, float], int]:
    """For each level that `network.nats` scores, over all ranks' (codes, labels); and the number of samples."""
    sums, count = defaultdict(list), 0
    for codes, labels in batches:
        count += len(labels)
        for level, nats in network.nats(codes, labels).items():
            sums[level].append(float(nats.double().flatten(1).mean(1).sum()))
    ranks = dist.all_gather((count, sums))
    count, levels = sum(count for count, _ in ranks), max((own for _, own in ranks), key=len)
    return {
        level: math.fsum(x for _, own in ranks for x in own[level]) / count / math.log(2)
        for level in levels
    }, count


def path_length(
    g: Generator,
    seeds: Sequence[int],
    labels: Tensor,
    truncation: float,
    distance: Distance,
    work: EvalContext,
) -> float:
    """The distance over a short step in W, divided by the step's square (Karras et al. 2019, eq. 3, at t = 0)."""
    lengths = Table(len(seeds))
    for part in work.deal(len(seeds), "path length"):
        own = slice(part.start, part.stop)
        w, towards = (g.seeded_w(seeds[own], labels[own], truncation, nth) for nth in (0, 1))
        noise = g.draw_noise(seeds[own])
        ends = (shrink(g.synthesis(end, noise)) for end in (w, w.lerp(towards, PATH_STEP)))
        lengths.put(part, distance(*ends) / PATH_STEP**2)
    return trimmed_mean(lengths.gather())
