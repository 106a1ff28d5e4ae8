"""Samples codes from the transformer: one by one with a KV cache, or in parallel as in MaskGIT."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .decoding import gumbel, truncate

_NOISE_CHUNK = 2**14  # random numbers generated at a time for each sample


class Sampler:
    """Fills in one batch of `codes` [N, length] in place, with one random stream for each sample.

    With classifier-free guidance the model runs on 2N rows, and the second half has no label.
    """

    def __init__(
        self,
        model: Any,
        codes: Tensor,
        labels: Tensor,
        streams: list[np.random.Generator],
        temperature: float,
        top_k: int,
        top_p: float,
        guidance: float,
    ) -> None:
        self.model, self.codes, self.streams = model, codes, streams
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.guidance, self.condition = guidance, model.condition(labels)
        if guidance != 1:
            unlabelled = model.condition(codes.new_full((len(codes),), -1))
            self.condition = torch.cat([self.condition, unlabelled])

    def autoregressive(self, first: int) -> Tensor:
        """Sample the codes from position `first` on. Returns the last features."""
        model, config = self.model, self.model.config
        shape = (2, len(self.condition), config.heads, config.length, config.width // config.heads)
        caches = [self.condition.new_empty(shape) for _ in model.blocks]
        chunk = _NOISE_CHUNK // sum(model.radices) + 1
        for at in range(first, config.length):
            if (column := (at - first) % chunk) == 0:
                noise = self._noise(min(chunk, config.length - at))
            span = slice(0 if at == first else at, at + 1)  # the prefix fills the cache in one pass
            x = model.features(self._doubled(self.codes), self.condition, None, caches, span)
            self.codes[:, at, None] = self._choose(
                x[:, -1:], model.level[at], noise[:, column, None]
            )
        return x

    def parallel(self, hidden: Tensor, count: int, steps: int) -> Tensor:
        """Sample the `count` hidden codes of each row in a random order. Returns the last features.

        MaskGIT's cosine schedule reveals few codes at first, while little is known, and many at
        the end.
        """
        model, steps, left = self.model, min(steps, count), count
        order = gumbel(self.streams, hidden.shape[1:], hidden.device)
        order = order.masked_fill(~hidden, -math.inf).argsort(dim=1, descending=True, stable=True)
        for step in range(1, steps + 1):
            scheduled = math.floor(count * math.cos(math.pi / 2 * step / steps))
            after = max(steps - step, min(left - 1, scheduled))  # every step reveals at least one
            now = order[:, count - left : count - after]
            rows = self._doubled(now)
            x = model.features(self._doubled(self.codes), self.condition, self._doubled(hidden))
            x = x.gather(1, rows[..., None].expand(-1, -1, x.shape[2]))
            self.codes.scatter_(
                1, now, self._choose(x, model.level[rows], self._noise(left - after))
            )
            hidden, left = hidden.scatter(1, now, False), after
        return x

    def _doubled(self, x: Tensor) -> Tensor:
        return x if self.guidance == 1 else torch.cat([x, x])

    def _noise(self, positions: int) -> Tensor:
        shape = (positions, sum(self.model.radices))
        return self.temperature * gumbel(self.streams, shape, self.codes.device)

    def _choose(self, x: Tensor, level: Tensor, noise: Tensor) -> Tensor:
        """Codes [N, positions] from their features. `top_k` and `top_p` apply to each digit."""
        radices, parts = self.model.radices, []

        def choose_digit(number: int, logits: Tensor) -> Tensor:
            if self.guidance != 1:  # Ho and Salimans 2022, applied to the logits
                labelled, unlabelled = logits.chunk(2)
                logits = unlabelled.lerp(labelled, self.guidance)
            if self.temperature:
                logits = truncate(logits, self.temperature, self.top_k, self.top_p)
                logits = logits + noise.split(radices, 2)[number]
            digit = logits.argmax(2)
            parts.append(digit * math.prod(radices[:number]) if number else digit)
            return self._doubled(digit)

        self.model.predict_digits(x, level, choose_digit)
        return sum(parts[1:], parts[0])
