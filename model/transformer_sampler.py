"""Draws codes from the transformer: one at a time with a key-value cache, or many at a time in a few steps."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .decoding import check_options, gumbel, labels_for, streams, truncate
from .tokenizer import Levels

if TYPE_CHECKING:
    from .transformer import Transformer

_NOISE_CELLS = 2**14  # numbers drawn for a sample at a time


class Choice(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    guidance: float


@torch.no_grad()
def sample(
    model: "Transformer",
    seeds: Sequence[int],
    labels: Any,
    choice: Choice,
    steps: int | None,
    given: Levels | None,
    turn: int,
) -> Tensor:
    config, device = model.config, model.level.device
    check_options(seeds, *choice[:3])
    if steps is not None and (config.objective == "ar" or steps < 1):
        raise ValueError(
            "steps of parallel decoding are for a masked model, from 1 up; `ar` draws a code at a time"
        )
    if choice.guidance != 1 and not config.n_class:
        raise ValueError("guidance needs a model that was trained with --cond")
    labels = labels_for(seeds, labels, config.n_class, model.usual_labels)
    if (
        config.n_class
        and labels.dim() == 1
        and not -1 <= labels.min() <= labels.max() < config.n_class
    ):
        raise ValueError(f"a label is unknown to this model: use 0 to {config.n_class - 1}")

    condition = model.condition(labels.to(device))
    if choice.guidance != 1:  # the second half of the batch has no label
        condition = torch.cat(
            [condition, model.condition(torch.full((len(seeds),), -1, device=device))]
        )
    codes = (
        torch.full((len(seeds), config.length), -1)
        if given is None
        else model.sequence(given).cpu()
    )
    wanted = codes < 0
    if (wanted != wanted[:1]).any():
        raise ValueError("all samples of a batch must be given the same positions")
    drawer = _Drawer(
        model, condition, choice, streams(seeds, 2, turn), codes.clamp(min=0).to(device)
    )
    with torch.autocast(device.type, enabled=False):
        if config.objective == "ar":
            drawer.one_by_one(wanted[0])
        else:
            drawer.in_steps(
                wanted.to(device), int(wanted[0].sum()), steps or default_steps(config.length)
            )
    if not drawer.finite:
        raise ValueError(
            "its logits are not finite, so its training diverged: use an earlier checkpoint"
        )
    return drawer.codes


def default_steps(length: int) -> int:
    return min(64, 2 * math.isqrt(length))


class _Drawer:
    def __init__(
        self,
        model: "Transformer",
        condition: Tensor,
        choice: Choice,
        noise: list[np.random.Generator],
        codes: Tensor,
    ) -> None:
        self.model, self.condition, self.choice, self.noise, self.codes = (
            model,
            condition,
            choice,
            noise,
            codes,
        )
        self.finite: Tensor | bool = True

    def _both(self, x: Tensor) -> Tensor:
        return x if self.choice.guidance == 1 else torch.cat([x, x])

    def _guided(self, logits: Tensor) -> Tensor:
        """Classifier-free guidance (Ho and Salimans 2022), on the logits."""
        if self.choice.guidance == 1:
            return logits
        labelled, unlabelled = logits.chunk(2)
        return unlabelled.lerp(labelled, self.choice.guidance)

    def _gumbel(self, count: int) -> Tensor:
        return self.choice.temperature * gumbel(
            self.noise, (count, sum(self.model.radices)), self.codes.device
        )

    def _draw(self, x: Tensor, level: Tensor, noise: Tensor) -> Tensor:
        """Codes [N, positions] from features. `top_k` and `top_p` hold for each digit."""
        (temperature, top_k, top_p, _), radices = self.choice, self.model.radices
        noises, parts = noise.split(radices, 2), []

        def choose(number: int, logits: Tensor) -> Tensor:
            logits = self._guided(logits)
            digit = (
                truncate(logits, temperature, top_k, top_p) + noises[number]
                if temperature
                else logits
            ).argmax(2)
            parts.append(digit * math.prod(radices[:number]) if number else digit)
            return self._both(digit)

        self.model.walk_digits(x, level, choose)
        return sum(parts[1:], parts[0])

    def one_by_one(self, wanted: Tensor) -> None:
        model, config, first = self.model, self.model.config, int((~wanted).sum())
        if wanted[:first].any():
            raise ValueError(
                "an `ar` model can only go on from the start of a sample. To fill in, train a masked one"
            )
        shape = (2, len(self.condition), config.heads, config.length, config.width // config.heads)
        caches, chunk = (
            [self.condition.new_empty(shape) for _ in model.blocks],
            _NOISE_CELLS // sum(model.radices) + 1,
        )
        for at in range(first, config.length):
            if (column := (at - first) % chunk) == 0:
                noise = self._gumbel(min(chunk, config.length - at))
            span = slice(
                0 if at == first else at, at + 1
            )  # the given codes fill the cache in one pass
            x = model.features(self._both(self.codes), self.condition, None, caches, span)[:, -1:]
            self.codes[:, at : at + 1] = self._draw(
                x, model.level[at], noise[:, column : column + 1]
            )
        self.finite = first == config.length or x.isfinite().all()

    def in_steps(self, hidden: Tensor, count: int, steps: int) -> None:
        """MaskGIT's cosine schedule: few codes are drawn at first, while little is known, and many at the end."""
        model, steps = self.model, min(steps, count)
        left = [count]
        for step in range(1, steps + 1):
            left.append(
                max(
                    steps - step,
                    min(left[-1] - 1, math.floor(count * math.cos(math.pi / 2 * step / steps))),
                )
            )
        order = gumbel(self.noise, hidden.shape[1:], hidden.device).masked_fill(~hidden, -math.inf)
        order = order.argsort(dim=1, descending=True, stable=True)
        for before, after in itertools.pairwise(left):
            x = model.features(self._both(self.codes), self.condition, self._both(hidden))
            now = order[:, count - before : count - after]
            both = self._both(now)
            own = x.gather(1, both[..., None].expand(-1, -1, x.shape[2]))
            self.codes.scatter_(
                1, now, self._draw(own, model.level[both], self._gumbel(before - after))
            )
            hidden = hidden.scatter(1, now, False)
            self.finite = own.isfinite().all()
