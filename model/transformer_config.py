"""The transformer's architecture, and how it splits a large vocabulary into digits."""

import math
from dataclasses import dataclass

from .settings import SettingError

_MAX_LENGTH = 2**16  # codes in a sample


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    objective: str = "ar"  # autoregressive, or "masked"
    levels: tuple[str, ...] = ("tokens",)
    grids: tuple[tuple[int, ...], ...] = ((16, 16),)  # each level's (h, w), or (T, h, w) for clips
    n_embed: int = 1024
    n_class: int = 0  # or the length of a label vector; 0 is unconditional
    width: int = 768
    depth: int = 12
    heads: int = 12
    max_digit: int = 4096  # a larger vocabulary is split into digits; see `radices`
    style: str = "lockstep"  # or "llamagen", LlamaGen's GPT exactly
    order: str = "random"  # in which a masked model reveals codes by default, or "confidence"
    text_encoder: str = ""  # its name, for a model that takes captions and no labels
    text_id: str = ""  # `TextEncoder.id`
    text_width: int = 0
    text_length: int = 120  # tokens in a caption

    def __post_init__(self) -> None:
        if isinstance(self.grids, int):  # as in `--config grids=24`
            object.__setattr__(self, "grids", ((self.grids, self.grids),))
        if self.grids is None:  # from an importer
            raise SettingError(
                "grids",
                "is not stored in LlamaGen's published files. Give --config grids=16 for a model "
                "of 256 px, or --config grids=24 for one of 384 px.",
            )
        if self.heads is None:
            raise SettingError(
                "heads",
                "is not stored in LlamaGen's files, and this is none of the published sizes. "
                "Give --config heads=N, or with --finetune, --heads N.",
            )
        plain = (self.objective, len(self.grids), self.frames) == ("ar", 1, 1)
        if self.style == "llamagen" and not plain:
            raise SettingError(
                "style", "llamagen needs the objective ar, on one level of image codes."
            )
        if self.style == "llamagen" and (self.heads < 1 or self.width % (4 * self.heads)):
            raise SettingError(
                "heads", f"must split LlamaGen's width {self.width} into multiples of 4."
            )
        if self.objective not in ("ar", "masked"):
            raise SettingError("objective", f"must be ar or masked, not {self.objective}.")
        if self.width % (2 * self.heads) or self.width < 8 * self.heads:
            raise SettingError(
                "width",
                f"{self.width} must give each of {self.heads} heads an even number from 8 up.",
            )
        if self.max_digit < 2:
            raise SettingError("max_digit", "must be at least 2.")
        if self.length > _MAX_LENGTH:
            raise ValueError(
                f"a sample has {self.length:,} codes, which is past the limit of {_MAX_LENGTH:,}. "
                "Run extract_code.py again, for smaller images or shorter clips."
            )

    @property
    def length(self) -> int:
        return sum(map(math.prod, self.grids))

    @property
    def frames(self) -> int:
        """The number of frames of codes, which is 1 for images."""
        return math.prod(self.grids[0][:-2])

    @property
    def radices(self) -> list[int]:
        """The base of each digit of a code, lowest first. 2^18 codes give [512, 512].

        Digits keep LFQ's bits and FSQ's levels whole: levels 8, 8, 8, 5, 5, 5 give [512, 125].
        """
        left, radices = self.n_embed, list[int]()
        while left > self.max_digit:
            count = math.ceil(math.log(left) / math.log(self.max_digit) - 1e-9)  # digits to come
            primes = _prime_factors(left)
            radix = primes[0] ** primes.count(primes[0])
            if radix > self.max_digit or left // radix > self.max_digit ** (count - 1):
                radix = primes[0]  # split more evenly instead
                for prime in primes[1:]:
                    if radix**count < left and radix * prime <= self.max_digit:
                        radix *= prime
            radices, left = [*radices, radix], left // radix
        return [*radices, left] if left > 1 or not radices else radices


def _prime_factors(number: int) -> list[int]:
    smallest = next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)
    return [number] if smallest == number else [smallest, *_prime_factors(number // smallest)]
