"""Wraps a dataset of codes to return captions in place of labels, for text conditioning."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

import distributed as dist
from errors import UnreadableError, UserError
from runtime.console import counted, notice
from runtime.evaluation import shares


def report_losses(losses: Tensor, count: int, what: str, length: int) -> None:
    """`losses` is the sum of `TextTokenizer.losses` over `count` texts."""
    faults = f"are cut at {length} tokens", "have characters that the text encoder does not know"
    for number, fault in zip(losses.tolist(), faults):
        if number:
            notice(f"warning: {number:,} of {count:,} {what} {fault}")


def captions_of(data: Any, indices: Sequence[int]) -> list[str]:
    """The captions of these samples. A sample that has none is refused."""
    captions = [data.caption(index) for index in indices]
    for index in (index for index, text in zip(indices, captions) if not text.strip()):
        raise UserError(
            f"{data.name(index) or index} in {data} has no caption, and a text model needs one "
            "for every sample. Add it to the images or videos (docs/data.md), or remove the sample."
            + " Then run extract_code.py again."
            * hasattr(data, "n_embed")
        )
    return captions


class Captioned(Dataset[tuple[Tensor, ...]]):
    """Each sample is the codes of each level and then its caption, as `tokens` gives it.

    The ranks share one pass over the captions, which checks and counts them and keeps none.
    """

    def __init__(self, codes: Any, tokens: Any) -> None:
        self._codes, self._tokens, self.tokenizer = codes, tokens, codes.tokenizer
        getattr(codes, "drop_flipped_views", lambda: None)()
        self.notes, self.places = getattr(codes, "notes", []), getattr(codes, "places", [])
        losses, checksum = torch.zeros(2, dtype=torch.long), 0
        for part in counted(shares(len(codes), 1024)):
            captions: list[str] = []
            for index in part:
                with suppress(UnreadableError):  # training reports it
                    captions += captions_of(codes, [index])
            losses += tokens.losses(captions) if captions else 0
            checksum += int(hashlib.sha256(ascii((part, captions)).encode()).hexdigest(), 16)
        self._checksum = sum(dist.all_gather(checksum))
        report_losses(dist.all_reduce(losses), len(codes), f"captions in {codes}", tokens.length)

    def __len__(self) -> int:
        return len(self._codes)

    def __str__(self) -> str:
        return str(self._codes)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        sample, caption = self._codes.with_caption(index)
        return *sample[:-1], self._tokens([caption])[0]

    def caption(self, index: int) -> str:
        return self._codes.caption(index)

    def fingerprint(self) -> str:
        """It covers every caption, so changing a caption changes the fingerprint."""
        both = f"{self._codes.fingerprint()} {self._checksum}"
        return hashlib.sha256(both.encode()).hexdigest()[:16]
