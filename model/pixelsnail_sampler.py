"""Autoregressive sampling from a PixelSNAIL, with a cache so that each position is computed once.

The sampler runs the prior's own forward code on one position at a time, in a copy whose causal
layers cache their earlier inputs. If you add a layer that mixes positions, add a cached version
to `_cached_copy`. Until then `sample_codes` raises an error.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .decoding import check_options, gumbel, labels_for, stepwise_attention, streams, truncate
from .pixelsnail import (
    N_HEAD,
    REACH,
    CausalAttention,
    CausalConv,
    CausalEmbedding,
    Dense,
    PixelSNAIL,
    conv2d,
)
from .precision import autocast
from .spec import GivenLabels


@dataclass
class _Cursor:
    """The position that is being sampled, shared by all cached layers."""

    batch: int
    height: int
    width: int
    row: int = 0
    column: int = 0


class _CachedDense(nn.Module):
    """Normalises the weight once, not at every position."""

    def __init__(self, layer: Dense) -> None:
        super().__init__()
        self.kernel = layer.kernel()
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.kernel, self.bias)


class _CachedEmbedding(nn.Module):
    """Runs the layer only on the codes in the current position's receptive field."""

    def __init__(self, layer: CausalEmbedding, at: _Cursor) -> None:
        super().__init__()
        self.layer = layer.forward
        self.rows = layer.rows
        self.at = at

    def forward(self, codes: Tensor) -> Tensor:
        row, column = self.at.row, self.at.column
        top, left = max(row - self.rows, 0), max(column - REACH, 0)
        window = codes[:, top : row + 1, left : column + REACH + 1]
        return self.layer(window)[:, -1:, column - left, None]


class _CachedConv(nn.Module):
    """Convolves the rows above once per row. Each position then adds only the taps to its left."""

    def __init__(self, layer: CausalConv, at: _Cursor) -> None:
        super().__init__()
        self.above, left = layer.kernels()
        self.left = left.flatten(1).T
        self.bias = layer.bias
        self.at = at
        # The inputs of the last rows and of the current one, after a margin of zeros.
        self.seen = left.new_zeros(at.batch, layer.rows + 1, REACH + at.width, left.shape[3])

    def forward(self, x: Tensor) -> Tensor:
        column = self.at.column
        if column == 0:
            self.seen = self.seen.roll(-1, 1)
            self.from_above = conv2d(
                self.seen[:, :-1, REACH:], self.above, self.bias, padding=(0, REACH)
            )[:, 0]
        self.seen[:, -1, REACH + column] = x.flatten(1)
        to_left = self.seen[:, -1, column : column + REACH].flatten(1)
        return torch.addmm(self.from_above[:, column], to_left, self.left)[:, None, None]


class _CachedAttention(nn.Module):
    def __init__(self, at: _Cursor) -> None:
        super().__init__()
        self.at = at

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        at = self.at
        position = at.row * at.width + at.column
        q, k, v = (x.reshape(at.batch, N_HEAD, 1, -1) for x in (query, key, value))
        if position == 0:
            self.keys, self.values = q.new_empty(
                2, at.batch, N_HEAD, at.height * at.width, q.shape[3]
            )
        self.keys[:, :, position : position + 1] = k
        self.values[:, :, position : position + 1] = v
        if position == 0:
            return torch.zeros_like(query)
        out = F.scaled_dot_product_attention(
            q, self.keys[:, :, :position], self.values[:, :, :position]
        )
        return out.reshape(query.shape)


def _eval_copy(prior: PixelSNAIL, swaps: dict[int, nn.Module]) -> PixelSNAIL:
    """A copy in eval mode that shares the prior's tensors. `swaps` replaces modules by `id`."""
    shared = {id(tensor): tensor for tensor in chain(prior.parameters(), prior.buffers())}
    return copy.deepcopy(prior, {**shared, **swaps}).eval()


def _cached_copy(prior: PixelSNAIL, at: _Cursor) -> PixelSNAIL:
    """A copy of the prior that computes only the cursor's position."""
    swaps: dict[int, nn.Module] = {}
    for layer in prior.modules():
        if isinstance(layer, Dense):
            swaps[id(layer)] = _CachedDense(layer)
        elif isinstance(layer, CausalEmbedding):
            swaps[id(layer)] = _CachedEmbedding(layer, at)
        elif isinstance(layer, CausalConv):
            swaps[id(layer)] = _CachedConv(layer, at)
        elif isinstance(layer, CausalAttention):
            swaps[id(layer)] = _CachedAttention(at)
    return _eval_copy(prior, swaps)


def _scan(
    prior: PixelSNAIL, codes: Tensor, condition: Tensor | None, label: Tensor | None
) -> Iterator[tuple[int, int, Tensor]]:
    """Yields (row, column, logits) in raster order. The caller writes that code into `codes`."""
    plain = _eval_copy(prior, {})
    place = plain.place(codes)
    context = plain.context(condition, label)
    if context is not None:
        context = context.expand(*codes.shape, -1)

    at = _Cursor(len(codes), *prior.config.grid)
    network = _cached_copy(prior, at)
    for row, column in product(range(at.height), range(at.width)):
        at.row, at.column = row, column
        here = slice(None), slice(row, row + 1), slice(column, column + 1)
        logits = network.logits_at(codes, place[here], None if context is None else context[here])
        yield row, column, logits.flatten(1)


def _check_range(name: str, values: Tensor | None, count: int) -> None:
    if values is not None and len(wrong := values[(values < 0) | (values >= count)]):
        raise ValueError(f"{name} {int(wrong[0])} is unknown to this prior: use 0 to {count - 1}")


def _check_against_forward(prior: PixelSNAIL, cached: Tensor, *inputs: Tensor | None) -> None:
    """Compares the first sample's logits [H, W, n_embed] with those of a full forward pass."""
    first = (None if x is None else x[:1] for x in inputs)
    full = _eval_copy(prior, {})(*first)[0].movedim(0, 2).float()
    if not full.isfinite().all():
        raise ValueError(
            "the prior's logits are not finite, so its training diverged: use an earlier checkpoint"
        )
    error = float((cached - full).norm() / full.norm().clamp(min=1e-30))
    if not error <= max(0.01, 8 * torch.finfo(cached.dtype).eps):  # allows TF32 and half precision
        raise RuntimeError(
            f"the sampler's logits differ from the prior's by {error:.0%}. If you edited the "
            "network, give each layer that mixes positions a cached version in "
            "pixelsnail_sampler.py"
        )


def sample_codes(
    prior: PixelSNAIL,
    seeds: Sequence[int],
    condition: Tensor | None = None,
    label: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Tensor:
    """Samples a grid of codes for each seed, as [N, H, W] on the prior's device.

    `condition` and `label` are as in the prior's forward. Temperature 0 is greedy; `top_k` 0 and
    `top_p` 1 are off. Dropout and autocast are off, and torch's random state is not used. Each
    seed has its own noise, so a sample depends on its batch only through rounding.
    """
    check_options(seeds, temperature, top_k, top_p)
    config = prior.config
    weight = next(prior.parameters())
    device = weight.device
    width = config.grid[1]
    codes = torch.zeros(len(seeds), *config.grid, dtype=torch.long, device=device)
    prior.check_shapes(codes, condition, label)
    _check_range("top code", condition, config.n_embed)
    _check_range("label", label, config.n_class)
    condition, label = (None if x is None else x.to(device) for x in (condition, label))
    # An image's top and bottom codes share its seed, but must not share their noise.
    noises = streams(seeds, int(config.hier == "bottom"))

    with torch.inference_mode(), torch.autocast(device.type, enabled=False), stepwise_attention():
        first = weight.new_empty(*config.grid, config.n_embed)
        for row, column, logits in _scan(prior, codes, condition, label):
            first[row, column] = logits[0]
            if temperature > 0:
                if column == 0:
                    noise = temperature * gumbel(noises, (width, config.n_embed), device)
                logits = truncate(logits.float(), temperature, top_k, top_p) + noise[:, column]
            codes[:, row, column] = logits.argmax(1)
        _check_against_forward(prior, first, codes, condition, label)
    return codes


class PriorPair(nn.Module):
    """A top and a bottom prior, which together generate all of a VQ-VAE's codes."""

    precision = torch.float32

    def __init__(self, priors: Sequence[PixelSNAIL]) -> None:
        super().__init__()
        self.top, self.bottom = priors

    def accelerate(self, dtype: torch.dtype, compiled: bool) -> None:
        """The sampler's caches change at each position, so there is nothing to compile."""
        self.precision = dtype

    def nats(self, codes: dict[str, Tensor], labels: Tensor) -> dict[str, Tensor]:
        return self.top.nats(codes, labels) | self.bottom.nats(codes, labels)

    def generate(
        self,
        seeds: Sequence[int],
        labels: GivenLabels = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> dict[str, Tensor]:
        def sample(prior: PixelSNAIL, condition: Tensor | None) -> Tensor:
            label = None
            if n_class := prior.config.n_class:
                label = labels_for(seeds, labels, n_class, getattr(prior, "default_labels", None))
            with autocast(next(self.parameters()).device, self.precision):
                return sample_codes(
                    prior,
                    seeds,
                    condition,
                    label,
                    temperature=temperature,
                    top_k=top_k,
                    top_p=top_p,
                )

        top = sample(self.top, None)
        return {"top": top, "bottom": sample(self.bottom, top)}
