"""Samples codes from logits. Each seed has its own noise, so the batch cannot change a sample."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .spec import DataSpec

_DIRECT_NOISE = 1024  # up to this vocabulary, each logit gets a random number of its own
_WINDOWS = 2**22


def labels_for(
    seeds: Sequence[int], labels: Any, n_class: int, defaults: Tensor | None = None
) -> Tensor:
    """One label for each seed. `labels` is one class for all, or a class or a vector for each.

    With None the seeds cycle through the `defaults`, or else through all classes.
    """
    if labels is not None:
        given = torch.as_tensor(labels)
        return given if given.dim() else given.expand(len(seeds))
    if defaults is None:
        return torch.tensor([seed % max(1, n_class) for seed in seeds])
    if not len(defaults):
        raise ValueError(
            "it takes a label vector, and this file holds none of its training data's. Give "
            "--label."
        )
    return defaults[[seed % len(defaults) for seed in seeds]]


def default_labels(spec: DataSpec, vectors: Sequence[Sequence[float]] | None) -> Tensor | None:
    """The labels that the training data held: some `vectors`, or the classes that had samples."""
    if spec.vectors:
        return torch.tensor(vectors or [])
    return torch.tensor(spec.used) if spec.used else None


def check_options(seeds: Sequence[int], temperature: float, top_k: int, top_p: float) -> None:
    if len(seeds) == 0 or min(seeds) < 0:
        raise ValueError("give one seed or more, and no negative one")
    if not 0 <= temperature < math.inf:
        raise ValueError(
            f"temperature is {temperature}: give a finite number, or 0 for greedy sampling"
        )
    if top_k < 0:
        raise ValueError(f"top_k is {top_k}: give the number of codes to keep, or 0 for all")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p is {top_p}: give a probability above 0, or 1 to keep all codes")


def streams(seeds: Sequence[int], *key: int) -> list[np.random.Generator]:
    """One generator for each seed. They run on the CPU, so every device gets the same noise."""
    return [
        np.random.default_rng(np.random.SeedSequence(int(seed), spawn_key=key)) for seed in seeds
    ]


def gumbel(
    streams: Sequence[np.random.Generator], shape: Sequence[int], device: torch.device
) -> Tensor:
    """Gumbel noise [N, *shape]: the argmax of logits plus this is a sample from their softmax.

    Rounding can then flip only one near tie. Inverting the CDF would have one for each code.
    """
    uniform = torch.from_numpy(
        np.stack([stream.random(tuple(shape), dtype=np.float32) for stream in streams])
    )
    return uniform.to(device, non_blocking=True).clamp_(min=2**-25).log_().neg_().log_().neg_()


def code_noise(
    streams: Sequence[np.random.Generator], positions: int, vocabulary: int, device: torch.device
) -> Tensor:
    """Gumbel noise [N, positions, vocabulary].

    A large vocabulary's takes one random number for each position, which picks a window in a long
    table. Probabilities are then right down to about 1e-6.
    """
    if vocabulary <= _DIRECT_NOISE:
        return gumbel(streams, (positions, vocabulary), device)
    offsets = torch.from_numpy(np.stack([x.integers(_WINDOWS, size=positions) for x in streams]))
    return _gumbel_windows(vocabulary, device)[offsets.to(device, non_blocking=True)]


@functools.lru_cache(2)
def _gumbel_windows(width: int, device: torch.device) -> Tensor:
    """Evenly spaced quantiles in a random order, on a ring. NumPy never changes this stream."""
    uniform = (np.random.RandomState(0).permutation(_WINDOWS) + 0.5) / _WINDOWS
    table = np.resize(-np.log(-np.log(uniform)), _WINDOWS + width)
    return torch.from_numpy(table).float().to(device).unfold(0, width, 1)


def stepwise_attention() -> AbstractContextManager[object]:
    """For decoding. cuDNN's attention would build a plan for each length of the KV cache."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def truncate(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Top-k, then nucleus (top-p) filtering. The codes that are ruled out get a logit of -inf."""
    if not top_k and top_p == 1:
        return logits
    ranked = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1])).values
    if top_p < 1:
        mass = F.softmax((ranked - ranked[..., :1]) / temperature, -1)
        ranked = ranked.masked_fill(mass.cumsum(-1) - mass > top_p, math.inf)
    return logits.masked_fill(logits < ranked.amin(-1, keepdim=True), -math.inf)
