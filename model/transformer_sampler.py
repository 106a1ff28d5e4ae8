"""Samples codes from the transformer: one by one with a KV cache, or in parallel as in MaskGIT."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .conditioning import Labels
from .decoding import code_noise, gumbel, truncate

_NOISE_CHUNK = 2**14  # random numbers generated at a time for each sample


@functools.cache
def _compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """The compiled method, also where the caller has turned the compiler off for other networks."""
    return torch.compiler.set_stance("default")(torch.compile(method))


class Sampler:
    """Fills in one batch of `codes` [N, length] in place, with one random stream for each sample.

    With classifier-free guidance the model runs on 2N rows, and the second half has no label.
    """

    def __init__(
        self,
        model: Any,  # a Transformer
        codes: Tensor,
        labels: Labels,
        streams: list[np.random.Generator],
        temperature: float,
        top_k: int,
        top_p: float,
        guidance: float,
    ) -> None:
        self.model, self.codes, self.streams = model, codes, streams
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.guidance = guidance
        self.condition = (model.condition if guidance == 1 else model.guided_condition)(labels)

    def autoregressive(self, first: int) -> Tensor:
        """Sample the codes from position `first` on. Returns the last features."""
        model, config, vector = self.model, self.model.config, self.condition.vector
        shape = (2, len(vector), config.heads, config.length, config.width // config.heads)
        caches = [vector.new_zeros(shape, dtype=model.precision) for _ in model.blocks]
        positions = torch.arange(config.length, device=vector.device)
        chunk = _NOISE_CHUNK // sum(model.radices) + 1
        for at in range(first, config.length):
            if (column := (at - first) % chunk) == 0:
                noise = self._noise(min(chunk, config.length - at))
            if model.compiled_sampling and at > first:  # one graph for every position
                own = noise[:, column, None].clone(memory_format=torch.contiguous_format)
                x, codes = _compiled(Sampler._step)(self, caches, positions[[at]], own)
            else:  # the prefix fills the cache in one pass
                span = slice(0 if at == first else at, at + 1)
                x, codes = self._step(caches, span, noise[:, column, None])
            self.codes[:, at, None] = codes
        return x

    def _step(
        self, caches: list[Tensor], span: slice | Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = self.model.features(self._doubled(self.codes), self.condition, None, caches, span)
        return x, self._choose(x[:, -1:], self.model.level[span][-1:], noise, self.guidance)[0]

    def _features(self, mask: Tensor) -> Tensor:
        return self.model.features(self._doubled(self.codes), self.condition, self._doubled(mask))

    def parallel(
        self,
        mask: Tensor,
        count: int,
        steps: int,
        guidance_power: float,
        choice_temperature: float | None = None,
    ) -> Tensor:
        """Sample the `count` masked codes of each row in `steps` passes. Returns the last features.

        MaskGIT's cosine schedule reveals few codes at first, while little is known, and many at
        the end. With a `choice_temperature`, each step samples all masked codes and keeps the most
        confident, under noise that falls from that temperature to 0. Without one, the order is
        random. Guidance rises on MaskBit's power-cosine schedule, which is constant at power 0.
        """
        model = self.model
        steps = min(steps, count)
        left = count
        features = _compiled(Sampler._features) if model.compiled_sampling else Sampler._features
        order = gumbel(self.streams, mask.shape[1:], mask.device)
        order = order.masked_fill(~mask, -math.inf).argsort(dim=1, descending=True, stable=True)
        for step in range(1, steps + 1):
            scheduled = math.floor(count * math.cos(math.pi / 2 * step / steps))
            after = max(steps - step, min(left - 1, scheduled))  # every step reveals at least one
            share = (1 - math.cos(math.pi * ((step - 1) / steps) ** guidance_power)) / 2
            tried = left - after if choice_temperature is None else left
            rows = order[:, :tried]
            x = features(self, mask).take_along_dim(self._doubled(rows)[..., None], 1)
            guidance = 1 + (self.guidance - 1) * share
            codes, logs = self._choose(x, model.level[rows], self._noise(tried), guidance, True)
            if choice_temperature is not None:
                noise = gumbel(self.streams, (left,), mask.device)
                confidence = logs + choice_temperature * (1 - step / steps) * noise
                best = confidence.argsort(dim=1, descending=True, stable=True)
                order, codes = order.gather(1, best), codes.gather(1, best)
            now, order = order[:, : left - after], order[:, left - after :]
            self.codes.scatter_(1, now, codes[:, : left - after])
            mask = mask.scatter(1, now, False)
            left = after
        return x

    def _doubled(self, x: Tensor) -> Tensor:
        return x if self.guidance == 1 else torch.cat([x, x])

    def _noise(self, positions: int) -> Tensor:
        noise = code_noise(self.streams, positions, sum(self.model.radices), self.codes.device)
        return noise if self.temperature == 1 else noise.mul_(self.temperature)

    def _choose(
        self, x: Tensor, level: Tensor, noise: Tensor, guidance: float, scored: bool = False
    ) -> tuple[Tensor, Any]:
        """Codes [N, positions] from their features and, if `scored`, their log-probabilities.

        `top_k` and `top_p` apply to each digit.
        """
        radices, parts, logs = self.model.radices, [], []

        def choose_digit(number: int, logits: Tensor) -> Tensor:
            noisy = logits
            if self.temperature:
                noisy = truncate(logits, self.temperature, self.top_k, self.top_p)
                noisy = noisy + noise.split(radices, 2)[number]
            digit = noisy.max(2).indices  # on a CPU this is faster than argmax
            parts.append(digit * math.prod(radices[:number]) if number else digit)
            if scored:
                tempered = (logits / (self.temperature or 1)).log_softmax(2)
                logs.append(tempered.gather(2, digit[..., None]).squeeze(2))
            return digit

        x = x if self.guidance == 1 else x.unflatten(0, (2, -1))
        self.model.predict_digits(x, level, choose_digit, guidance)
        return sum(parts[1:], parts[0]), sum(logs)
