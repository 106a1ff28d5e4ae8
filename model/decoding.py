"""From logits to codes. Each seed has its own noise, so a sample does not depend on the rest of its batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def labels_for(
    seeds: Sequence[int], labels: Any, n_class: int, usual: Tensor | None = None
) -> Tensor:
    """`labels` may be one class for all seeds, or a class or a vector for each.

    With None the seeds take turns at the `usual` labels, which are those that the data held, or else at all classes.
    """
    if labels is None and usual is not None:
        return usual[[seed % len(usual) for seed in seeds]]
    given = torch.as_tensor(
        [seed % max(1, n_class) for seed in seeds] if labels is None else labels
    )
    return given if given.dim() else given.expand(len(seeds))


def usual_labels(data: dict[str, Any]) -> Tensor | None:
    """From a checkpoint's record of its data: some of its label vectors, or the classes that had samples."""
    return torch.tensor(labels) if (labels := data.get("vectors") or data.get("used")) else None


def check_options(seeds: Sequence[int], temperature: float, top_k: int, top_p: float) -> None:
    if len(seeds) == 0 or min(seeds) < 0:
        raise ValueError("give one seed or more, and no negative one")
    if not 0 <= temperature < math.inf:
        raise ValueError(
            f"temperature is {temperature}: give a finite number above 0, or 0 for greedy sampling"
        )
    if top_k < 0:
        raise ValueError(f"top_k is {top_k}: give the number of codes to keep, or 0 for all")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p is {top_p}: give a probability above 0, or 1 to keep all codes")


def streams(seeds: Sequence[int], *key: int) -> list[np.random.Generator]:
    """They run on the host, so that a seed means the same on every device."""
    return [
        np.random.default_rng(np.random.SeedSequence(int(seed), spawn_key=key)) for seed in seeds
    ]


def gumbel(
    streams: Sequence[np.random.Generator], shape: Sequence[int], device: torch.device
) -> Tensor:
    """Noise [N, *shape], with which the largest logit is a draw from their softmax.

    That has one near tie for rounding to flip; inverting the CDF would have one for each code.
    """
    uniform = torch.from_numpy(
        np.stack([stream.random(tuple(shape), dtype=np.float32) for stream in streams])
    )
    return -(-uniform.to(device, non_blocking=True).clamp(min=2**-25).log()).log()


def truncate(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Rules out all but the `top_k` likeliest codes, then all but the fewest of those whose mass reaches `top_p`."""
    if not top_k and top_p == 1:
        return logits
    ranked = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1])).values
    if top_p < 1:
        mass = F.softmax((ranked - ranked[..., :1]) / temperature, -1)
        ranked = ranked.masked_fill(mass.cumsum(-1) - mass > top_p, math.inf)
    return logits.masked_fill(logits < ranked.amin(-1, keepdim=True), -math.inf)
