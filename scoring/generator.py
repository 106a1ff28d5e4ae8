"""What is particular to scoring a generator: its samples' labels, its bits per code, and a GAN's path length."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import distributed as dist
from errors import UserError
from model import Generator
from model.tokenizer import Levels
from runtime.console import notice
from runtime.work import Table, Work

from .features import Distance, shrink
from .metrics import trimmed_mean

PATH_STEP = 1e-4


def class_numbers(data: Any, names: Sequence[str], n_class: int) -> list[int]:
    """The model's number for each class of `data`: by name, or else by order. A model may know no `names`."""
    if set(data.classes) <= set(names):
        return [names.index(name) for name in data.classes]
    if len(data.classes) != n_class:
        raise UserError(
            f"{data} has {len(data.classes)} classes, which are not among the model's {n_class}. "
            "Give data with the classes of the training set, or with none."
        )
    return list(range(n_class))


def labels_like(data: Any, names: Sequence[str], n_class: int, count: int) -> Tensor:
    """A label for each of `count` samples, in the data's own proportions."""
    if not (n_class and data.classes):
        if n_class:
            notice(f"{data} has no labels, so the samples go evenly through the {n_class} classes")
        return torch.arange(count) % max(1, n_class)
    labels = torch.tensor(sorted(data.label(index) for index in range(len(data))))
    labels = labels[(2 * torch.arange(count) + 1) * len(labels) // (2 * count)]
    numbers = torch.tensor(class_numbers(data, names, n_class))
    return labels if labels.dim() == 2 else numbers[labels]


def bits_per_code(network: Any, batches: Iterable[tuple[Levels, Tensor]]) -> tuple[dict[str, float], int]:
    """For each level that `network.nats` scores, over all ranks' (codes, labels); and the number of samples."""
    sums, count = defaultdict(list), 0
    for codes, labels in batches:
        count += len(labels)
        for level, nats in network.nats(codes, labels).items():
            sums[level].append(float(nats.double().flatten(1).mean(1).sum()))
    ranks = dist.all_gather((count, sums))
    count, levels = sum(count for count, _ in ranks), max((own for _, own in ranks), key=len)
    return {
        level: math.fsum(x for _, own in ranks for x in own[level]) / count / math.log(2) for level in levels
    }, count


def path_length(
    g: Generator, seeds: Sequence[int], labels: Tensor, truncation: float, distance: Distance, work: Work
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
