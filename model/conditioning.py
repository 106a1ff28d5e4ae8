"""Conditioning on a class, a label vector or a caption, which the transformers share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .attention import Words
from .decoding import labels_for
from .text import TextEncoder

# Class numbers [N], where -1 means none; or vectors [N, n_class]; or captions.
Labels = Tensor | Sequence[str]


class Condition(NamedTuple):
    """Labels or captions, as the blocks take them."""

    vector: Tensor  # [N, width]
    words: Sequence[Words] = ()  # for each block


class Conditioned(nn.Module):
    """A subclass has `label`, an embedding with a row for each class and a last one for none.

    Its `config` has `n_class`, `width`, `depth`, `heads`, and the fields that name a text encoder.
    """

    class_table = ("label.weight", 0)  # the tensor and axis that hold a row for each class
    default_labels: Tensor | None = None  # the labels that its training data held
    config: Any
    label: nn.Embedding

    def add_text_layers(self) -> None:
        config = self.config
        if config.text_encoder:
            self.word_norm = nn.LayerNorm(config.text_width)
            self.word_in = nn.Linear(config.text_width, config.width)
            self.word_kv = nn.Linear(config.width, config.depth * 2 * config.width)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        """It is loaded by its name on first use, unless another has been assigned."""
        return TextEncoder(self.config.text_encoder, self.config.text_length, self.config.text_id)

    @property
    def conditional(self) -> bool:
        return bool(self.config.n_class or self.config.text_encoder)

    def condition(self, labels: Labels, unlabelled: Tensor | None = None) -> Condition:
        """`unlabelled` [N] drops labels or captions, for classifier-free guidance."""
        config = self.config
        none = self.label.weight[-1].expand(len(labels), -1)
        if unlabelled is None:
            unlabelled = none.new_zeros(len(none), dtype=torch.bool)
        if not isinstance(labels, Tensor):
            vectors, mask = self.text_encoder(labels, none.device)
            words = self.word_in(self.word_norm(vectors))
            kept = (mask & ~unlabelled[:, None])[..., None]
            mean = (words * kept).sum(1) / mask.sum(1, keepdim=True)
            pairs = (self.word_kv(words) * kept).unflatten(2, (config.depth, 2, config.heads, -1))
            by_block = pairs.permute(2, 3, 0, 4, 1, 5).unbind()
            return Condition(none + mean, [Words(x, mask[:, None, None]) for x in by_block])
        if not config.n_class:
            return Condition(none)
        if labels.dim() == 2:
            own = labels.to(none.dtype) @ self.label.weight[:-1]
        else:
            own = self.label(labels % (config.n_class + 1))
        return Condition(torch.where(unlabelled[:, None], none, own))

    def guided_condition(self, labels: Labels, negative_prompt: str | None = None) -> Condition:
        """For 2N rows. The second half has no label, or else the negative prompt."""
        count, device = len(labels), self.label.weight.device
        if negative_prompt:
            return self.condition([*labels, *[negative_prompt] * count])
        both = torch.cat([labels, labels]) if isinstance(labels, Tensor) else [*labels, *labels]
        return self.condition(both, torch.arange(2 * count, device=device) >= count)

    def checked_labels(self, seeds: Sequence[int], labels: Any, guidance: float) -> Labels:
        """One label or prompt for each seed, from one for all, one for each, or None."""
        if guidance != 1 and not self.conditional:
            raise ValueError(
                "classifier-free guidance needs a model that was trained with --cond or with text"
            )
        if self.config.text_encoder:
            prompts = [labels] * len(seeds) if isinstance(labels, str | None) else list(labels)
            if not all(isinstance(x, str) and x.strip() for x in prompts):
                raise ValueError("this model takes text, so give a prompt that is not empty")
            return prompts  # type: ignore[return-value]
        n_class = self.config.n_class
        labels = labels_for(seeds, labels, n_class, self.default_labels)
        if n_class and labels.dim() == 1 and not -1 <= labels.min() <= labels.max() < n_class:
            raise ValueError(f"a label is unknown to this model: use 0 to {n_class - 1}")
        return labels.to(self.label.weight.device)
