"""A transformer over any tokenizer's codes, trained to predict the next code (LlamaGen) or masked ones (MaskGIT).

A sample is one sequence: frame by frame, in each the coarsest level first, and each level row by row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import transformer_sampler
from .tokenizer import Levels

__all__ = ["Transformer", "TransformerConfig"]

_LONGEST = 2**16  # codes in a sample
_SCORING_STEPS = 8


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    objective: str = "ar"
    levels: tuple[str, ...] = ("tokens",)
    grids: tuple[tuple[int, ...], ...] = (
        (16, 16),
    )  # for each level [h, w], or [T, h, w] for clips
    n_embed: int = 1024
    n_class: int = 0  # or the width of a label vector; 0 is unconditional
    width: int = 768
    depth: int = 12
    heads: int = 12
    max_digit: int = 4096

    def __post_init__(self) -> None:
        if self.objective not in ("ar", "masked"):
            raise ValueError(f"objective must be ar or masked, not {self.objective}.")
        if self.width % (2 * self.heads) or self.width < 8 * self.heads:
            raise ValueError(
                f"width {self.width} must give each of {self.heads} heads an even number from 8 up."
            )
        if self.max_digit < 2:
            raise ValueError("max_digit must be at least 2.")
        if self.length > _LONGEST:
            raise ValueError(
                f"grids of {self.length:,} codes are past the limit of {_LONGEST:,} in a sample."
            )

    @property
    def length(self) -> int:
        return sum(map(math.prod, self.grids))

    @property
    def frames(self) -> int:
        """Of codes."""
        return math.prod(self.grids[0][:-2])

    @property
    def radices(self) -> list[int]:
        """A code is this many digits, the lowest first. LFQ's are groups of its bits; 2^18 gives 512 and 512."""
        left, radices = self.n_embed, list[int]()
        while left > self.max_digit:
            count = math.ceil(math.log(left) / math.log(self.max_digit) - 1e-9)
            primes = _factors(left)
            radix = primes[0] ** primes.count(
                primes[0]
            )  # such as the 8, 8, 8 of FSQ's 8, 8, 8, 5, 5, 5
            if radix > self.max_digit or left // radix > self.max_digit ** (count - 1):
                radix = 1
                for prime in primes:
                    if radix == 1 or (radix**count < left and radix * prime <= self.max_digit):
                        radix *= prime
            radices, left = [*radices, radix], left // radix
        return radices + [left] * (left > 1 or not radices)


def _factors(number: int) -> list[int]:
    smallest = next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)
    return [number] if smallest == number else [smallest, *_factors(number // smallest)]


def _places(config: TransformerConfig) -> Tensor:
    """Each code's frame, row and column [length, 3], in cells of the finest level, so that the levels line up."""
    finest, levels = max(grid[-2] for grid in config.grids), []
    for *_, height, width in config.grids:
        axes = [(torch.arange(side) + 0.5) * finest / height for side in (height, width)]
        grid = torch.meshgrid(
            torch.arange(config.frames, dtype=torch.float32), *axes, indexing="ij"
        )
        levels.append(torch.stack(grid, 3).flatten(1, 2))
    return torch.cat(levels, 1).flatten(0, 1)


def _angles(config: TransformerConfig) -> Tensor:
    """Rotary positions (Su et al. 2021) [length, head's width / 2]. The axes take turns, at ever longer waves."""
    places = _places(config)[:, 0 if config.frames > 1 else 1 :]
    pairs, axes = torch.arange(config.width // config.heads // 2), places.shape[1]
    return places[:, pairs % axes] * 100 ** (-(pairs // axes * axes) / len(pairs)) * math.pi / 2


def _mlp(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    )


class _Block(nn.Module):
    def __init__(self, config: TransformerConfig, dropout: float) -> None:
        super().__init__()
        width, self.heads, self.causal = config.width, config.heads, config.objective == "ar"
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp, self.dropout = _mlp(width), nn.Dropout(dropout)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor | None, start: int
    ) -> Tensor:
        """`cache` [2, N, heads, length, width] has the keys and values before `start`, and takes these too."""
        pair, value = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, 2, -1)).split([2, 1], 2)
        turned = torch.addcmul(pair * cos, pair.flip(4), sin).to(value.dtype)
        query, key, value = (
            part.flatten(3).transpose(1, 2) for part in (*turned.unbind(2), value.squeeze(2))
        )
        if cache is not None:
            end = start + x.shape[1]
            cache[0, :, :, start:end], cache[1, :, :, start:end] = key, value
            key, value = cache[:, :, :, :end]
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_causal=self.causal and start == 0
        )
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class Transformer(nn.Module):
    """Labels are class numbers [N], where -1 is none, or vectors [N, n_class]. An unconditional network ignores them.

    A large vocabulary is predicted a digit at a time, each given those before it, so no layer is as wide as it.
    """

    class_table = ("label.weight", 0)
    usual_labels: Tensor | None = None  # those that its data held
    cos: Tensor
    level: Tensor
    sin: Tensor

    def __init__(self, config: TransformerConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.radices, width = config, config.radices, config.width
        self.cells = [math.prod(grid[-2:]) for grid in config.grids]
        # Each level has codes of its own, so every table has rows, and every head outputs, for each level.
        rows = [len(config.levels) * radix for radix in self.radices]
        self.embed = nn.ModuleList(nn.Embedding(count, width) for count in rows)
        self.unknown = nn.Parameter(
            torch.zeros(width)
        )  # stands for a masked code, or for none before the first
        self.place, self.time = (
            nn.Embedding(sum(self.cells), width),
            nn.Embedding(config.frames, width),
        )
        self.label = nn.Embedding(config.n_class + 1, width)
        self.blocks = nn.ModuleList(_Block(config, dropout) for _ in range(config.depth))
        self.earlier = nn.ModuleList(nn.Embedding(count, width) for count in rows[:-1])
        self.mix = nn.ModuleList(_mlp(width) for _ in rows[:-1])
        self.heads = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, count)) for count in rows
        )
        self._initialise()

        angles = _angles(config)
        # The input at a position of `ar` is the code before it: its key lies there, and its query at the next code.
        angles = torch.stack(
            [angles, angles.roll(1, 0) if config.objective == "ar" else angles], 1
        )[:, :, None, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], 3), persistent=False)
        level = (
            torch.arange(len(self.cells))
            .repeat_interleave(torch.tensor(self.cells))
            .repeat(config.frames)
        )
        self.register_buffer("level", level, persistent=False)

    def _initialise(self) -> None:
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Embedding):
                nn.init.normal_(layer.weight, std=0.2)
            elif isinstance(layer, nn.Linear):
                closes_branch = name.endswith((".out", ".3"))
                gain = (
                    (2 * self.config.depth) ** -0.5
                    if closes_branch
                    else 0.1
                    if name.startswith("heads")
                    else 1
                )
                nn.init.normal_(layer.weight, std=0.5 * gain / math.sqrt(layer.in_features))
                nn.init.zeros_(layer.bias)

    def sequence(self, codes: Levels) -> Tensor:
        """[N, length]."""
        config = self.config
        shapes = {level: tuple(x.shape[1:]) for level, x in codes.items()}
        wanted = dict(zip(config.levels, map(tuple, config.grids)))
        if {level: (1, *shape)[-3:] for level, shape in shapes.items()} != {
            k: (1, *x)[-3:] for k, x in wanted.items()
        }:
            raise ValueError(f"it takes codes of the shape {wanted}, and these have {shapes}")
        return torch.cat(
            [codes[x].reshape(len(codes[x]), config.frames, -1) for x in config.levels], 2
        ).flatten(1)

    def unflatten(self, sequence: Tensor) -> Levels:
        parts = sequence.unflatten(1, (self.config.frames, -1)).split(self.cells, 2)
        return {
            level: x.reshape(-1, *grid)
            for level, x, grid in zip(self.config.levels, parts, self.config.grids)
        }

    def digits(self, codes: Tensor) -> list[Tensor]:
        if len(self.radices) == 1:
            return [codes]
        return [
            codes // math.prod(self.radices[:n]) % radix for n, radix in enumerate(self.radices)
        ]

    def condition(self, labels: Tensor, unlabelled: Tensor | None = None) -> Tensor:
        """[N, width]. Where `unlabelled` is true, the label is left out, as guidance needs."""
        none = self.label.weight[-1].expand(len(labels), -1)
        if not self.config.n_class:
            return none
        if labels.dim() == 2:
            own = labels.to(none.dtype) @ self.label.weight[:-1]
        else:
            own = self.label(labels % (self.config.n_class + 1))
        return own if unlabelled is None else torch.where(unlabelled[:, None], none, own)

    def features(
        self,
        codes: Tensor,
        condition: Tensor,
        hidden: Tensor | None = None,
        caches: Sequence[Tensor] = (),
        span: slice = slice(0, None),
    ) -> Tensor:
        """For the positions `span` of `codes` [N, length], what the heads predict from: [N, positions, width].

        For `ar` that follows from the codes before each; for `masked`, from all that are not `hidden`.
        """
        positions = torch.arange(*span.indices(codes.shape[1]), device=codes.device)
        seen = positions - 1 if self.config.objective == "ar" else positions
        level, digits = self.level[seen], self.digits(codes[:, seen])
        x = sum(
            table(digit + level * radix)
            for table, digit, radix in zip(self.embed, digits, self.radices)
        )
        x = torch.where((seen < 0 if hidden is None else hidden)[..., None], self.unknown, x)
        cells = sum(self.cells)
        x = x + (self.place(positions % cells) + self.time(positions // cells)) + condition[:, None]
        cos, sin = self.cos[span], self.sin[span]
        for number, block in enumerate(self.blocks):
            x = block(x, cos, sin, caches[number] if caches else None, span.start)
        return x

    def walk_digits(
        self, x: Tensor, level: Tensor, choose: Callable[[int, Tensor], Tensor]
    ) -> None:
        """`choose(n, logits)` is asked for each digit in turn, given those that it chose before."""
        for number, (head, radix) in enumerate(zip(self.heads, self.radices)):
            logits = head(x).unflatten(-1, (-1, radix))
            index = level.expand(x.shape[:-1])[..., None, None].expand(-1, -1, 1, radix)
            digit = choose(
                number,
                (logits.gather(2, index) if logits.shape[2] > 1 else logits).squeeze(2).float(),
            )
            if number < len(self.mix):
                x = x + self.earlier[number](digit + level * radix)
                x = x + self.mix[number](x)

    def forward(self, codes: Tensor, condition: Tensor, hidden: Tensor | None = None) -> Tensor:
        """Each code's cross-entropy in nats [N, length]. For `masked`, it means something only where `hidden`."""
        digits, nats = self.digits(codes), []

        def true_digit(number: int, logits: Tensor) -> Tensor:
            nats.append(-logits.log_softmax(2).gather(2, digits[number][..., None]).squeeze(2))
            return digits[number]

        self.walk_digits(self.features(codes, condition, hidden), self.level, true_digit)
        return sum(nats[1:], nats[0])

    def nats(self, codes: Levels, labels: Tensor) -> Levels:
        """For scoring. For `masked` it is the likelihood under decoding in 8 steps of a fixed, scattered order."""
        sequence, condition = self.sequence(codes), self.condition(labels)
        if self.config.objective == "ar":
            return self.unflatten(self(sequence, condition))
        order = torch.randperm(self.config.length, generator=torch.Generator().manual_seed(0))
        turns = (order * _SCORING_STEPS // len(order)).to(sequence.device)
        parts = (
            self(sequence, condition, turns >= turn) * (turns == turn)
            for turn in range(_SCORING_STEPS)
        )
        return self.unflatten(sum(parts, torch.zeros((), device=sequence.device)))

    def generate(
        self,
        seeds: Sequence[int],
        labels: Any = None,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        guidance: float = 1.0,
        steps: int | None = None,
        given: Levels | None = None,
        turn: int = 0,
    ) -> Levels:
        """A sample's codes for each seed. The codes in `given` are kept, and those that are -1 there are drawn.

        `steps` is for `masked`. `turn` gives a seed other noise, for the next window of a long clip.
        """
        if (
            temperature is None
        ):  # codes that are drawn in one step cannot agree with each other, so they risk less
            temperature = 1.0 if self.config.objective == "ar" else 0.8
        choice = transformer_sampler.Choice(temperature, top_k, top_p, guidance)
        return self.unflatten(
            transformer_sampler.sample(self, seeds, labels, choice, steps, given, turn)
        )
