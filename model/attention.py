"""The attention that the transformer over codes and the diffusion transformer share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Rotation(NamedTuple):
    """Rotary position embeddings (Su et al. 2021), for queries and keys [N, L, 2, heads, ...].

    The last two axes hold a head's pairs of channels, and `axis` is the one along each pair.
    """

    cos: Tensor
    sin: Tensor  # negated for the first of each pair
    axis: int = 5

    def __call__(self, x: Tensor) -> Tensor:
        x = x.unflatten(4, (-1, 2) if self.axis == 5 else (2, -1))
        return torch.addcmul(x * self.cos, x.flip(self.axis), self.sin).flatten(4)


class Words(NamedTuple):
    """One block's keys and values for a caption."""

    pairs: Tensor  # [2, N, heads, tokens, head width]
    mask: Tensor  # [N, 1, 1, tokens], false for padding


def attend(
    query_key: Tensor,
    value: Tensor,
    rotation: Rotation | None,
    words: Words | None,
    causal: bool = False,
    cache: Tensor | None = None,
    span: slice | Tensor = slice(0, None),
) -> Tensor:
    """From [N, L, 2, heads, head width] and [N, L, 1, heads, head width], to [N, L, width].

    `cache` [2, N, heads, length, head width] holds the keys and values before the positions `span`.
    """
    rotated = rotation(query_key).to(value.dtype) if rotation else query_key.to(value.dtype)
    query, key, value = (x.transpose(1, 2) for x in (*rotated.unbind(2), value.squeeze(2)))
    mask = None
    if cache is not None:
        cache[:, :, :, span] = torch.stack([key, value])
        key, value = cache[:, :, :, : span.stop] if isinstance(span, slice) else cache
    if isinstance(span, Tensor):  # static shapes: the whole cache, with its future masked
        mask = torch.arange(key.shape[2], device=key.device) <= span[:, None]
    causal = causal and isinstance(span, slice) and span.start == 0
    mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
    if words:
        # Cross-attention that shares the block's query and output layer, so it costs little.
        query = query_key[:, :, 0].transpose(1, 2).to(value.dtype)
        key, value = words.pairs
        mixed = mixed + F.scaled_dot_product_attention(query, key, value, words.mask)
    return mixed.transpose(1, 2).flatten(2)


class SwiGLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value
