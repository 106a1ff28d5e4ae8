"""For scoring generators: their samples' labels, bits per code, and perceptual path length."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from checkpoints import is_numbered
from errors import UserError
from model.tokenizer import Levels
from runtime.console import notice, some
from runtime.evaluation import Table

from .features import Distance, shrink
from .statistics import ScoringContext, gather_lists

PATH_STEP = 1e-4


def renumber(labels: Tensor, data: Any, classes: Sequence[str]) -> Tensor:
    """Converts labels of `data` to the numbering of a model with these `classes`.

    Classes are matched by name. Label vectors, and classes that one side only numbers, go by order.
    """
    if not classes:
        return torch.zeros(len(labels), dtype=torch.long, device=labels.device)
    if labels.dim() == 1:
        numbers = {name: number for number, name in enumerate(classes)}
        matched = [numbers.get(data.classes[label]) for label in labels.tolist()]
        if None not in matched:
            return torch.tensor(matched, device=labels.device)
    by_order = labels.dim() == 2 or is_numbered(classes) != is_numbered(data.classes)
    if by_order and len(data.classes) == len(classes):
        return labels
    raise UserError(
        f"{data} has the classes {some(data.classes)}, which are not among the model's "
        f"{len(classes)}: {some(classes)}. Give data with the training set's classes, or with none."
    )


def labels_like(data: Any, classes: Sequence[str], count: int) -> Tensor | None:
    """`count` labels in the data's own proportions, or None if the data or the model has none."""
    if not classes:
        return None
    if not data.classes:
        notice(f"{data} has no labels, so the samples are spread evenly over the model's classes")
        return None
    labels = torch.tensor(sorted(data.label(index) for index in range(len(data))))
    quantiles = (2 * torch.arange(count) + 1) * len(labels) // (2 * count)
    return renumber(labels[quantiles], data, classes)


def bits_per_code(
    network: Any,
    batches: Iterable[tuple[Sequence[int], Any]],
    encode: Callable[[Any], tuple[Levels, Tensor]],
    work: ScoringContext,
) -> tuple[dict[str, float], int]:
    """The loss on each level, and the sample count. `encode(batch)` gives codes and labels."""

    def losses(batch: Any) -> dict[str, list[float]]:
        nats = network.nats(*encode(batch))
        return {level: x.double().flatten(1).mean(1).tolist() for level, x in nats.items()}

    nats = gather_lists(values for _, values in work.map("codes", losses, batches))
    bits = {level: math.fsum(x) / len(x) / math.log(2) for level, x in nats.items()}
    return bits, max(map(len, nats.values()), default=0)


def path_length(
    g: Any,
    seeds: Sequence[int],
    labels: Tensor,
    truncation: float,
    distance: Distance,
    work: ScoringContext,
) -> float:
    """A StyleGAN2's perceptual path length in W, at t = 0 (Karras et al. 2019, eq. 3).

    As in NVlabs' code, it is the mean from the 1st to the 99th percentile.
    """

    def lengths_of(part: range) -> Tensor:
        own = seeds[part.start : part.stop]
        w, target = (g.seeded_w(own, labels[part], truncation, nth) for nth in (0, 1))
        noise = g.draw_noise(own)
        ends = (shrink(g.synthesis(end, noise)) for end in (w, w.lerp(target, PATH_STEP)))
        return distance(*ends) / PATH_STEP**2

    table, parts = Table(len(seeds)), work.deal(len(seeds), "path length")
    for indices, values in work.map("path length", lengths_of, ((part, part) for part in parts)):
        table.put(indices, values)
    lengths = table.gather()
    low = lengths.quantile(0.01, interpolation="lower")  # NaN if any length is, and so is the mean
    high = lengths.quantile(0.99, interpolation="higher")
    return float(lengths[(low <= lengths) & (lengths <= high)].double().mean())
