"""The samples by which a generator is scored. Each follows from its own seed, whatever its batch or rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from errors import UserError
from model._features import Distance
from model._latent_space import Latents, path_lengths
from model._metrics import trimmed_mean
from sampling._seeded import Seeded
from training import notice

from ._work import Table, Work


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
    labels = torch.tensor(sorted(data._label(index) for index in range(len(data))))
    labels = labels[(2 * torch.arange(count) + 1) * len(labels) // (2 * count)]
    numbers = torch.tensor(class_numbers(data, names, n_class))
    return labels if labels.dim() == 2 else numbers[labels]


@dataclass
class Samples:
    """Sample n is `sample.py`'s for the seed `first + n`, with random noise as published scores have it."""

    seeded: Seeded
    labels: Tensor
    first: int = 0

    def _draw(self, part: range, count: int) -> tuple[list[Tensor], list[Tensor]]:
        """`count` w's for each sample, and its noise."""
        seeds = [self.first + n for n in part]
        return self.seeded.w(seeds, self.labels[part.start : part.stop], count), self.seeded.noise(seeds)

    def pictures(self, work: Work) -> Iterator[tuple[range, Tensor]]:
        for part in work.deal(len(self.labels), "samples"):
            (w,), noise = self._draw(part, 1)
            yield part, self.seeded.g.synthesis(w, noise)

    def path_length(self, distance: Distance, work: Work) -> float:
        lengths = Table(len(self.labels))
        for part in work.deal(len(self.labels), "path length"):
            (w, towards), noise = self._draw(part, 2)
            lengths.put(part, path_lengths(self.seeded.g, Latents(w, noise), towards, distance))
        return trimmed_mean(lengths.gather())
