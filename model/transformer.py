"""A transformer over any tokenizer's codes: autoregressive (LlamaGen) or masked (MaskGIT).

A sample is one sequence. It goes frame by frame, within a frame from the coarsest level to the
finest, and within a level row by row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .decoding import check_options, labels_for, streams
from .dropout import Dropout
from .tokenizer import Levels
from .transformer_sampler import Sampler

_MAX_LENGTH = 2**16  # codes in a sample
_SCORING_STEPS = 8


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
    style: str = "lockstep"  # or "llamagen", for its published files (docs/published.md)

    def __post_init__(self) -> None:
        if isinstance(self.grids, int):  # as in `--config grids=24`
            object.__setattr__(self, "grids", ((self.grids, self.grids),))
        if self.heads is None:  # from an importer
            raise ValueError(
                "heads is not stored in LlamaGen's files, and this is none of the published sizes. "
                "Give --config heads=N, or with --finetune, --heads N."
            )
        if self.style == "llamagen" and (self.objective, len(self.grids), self.frames) != (
            "ar",
            1,
            1,
        ):
            raise ValueError(
                "objective must be ar for LlamaGen's GPT, on one level of image codes."
            )
        if self.style == "llamagen" and (self.heads < 1 or self.width % (4 * self.heads)):
            raise ValueError(f"heads must split LlamaGen's width {self.width} into multiples of 4.")
        if self.objective not in ("ar", "masked"):
            raise ValueError(f"objective must be ar or masked, not {self.objective}.")
        if self.width % (2 * self.heads) or self.width < 8 * self.heads:
            raise ValueError(
                f"width {self.width} must give each of {self.heads} heads an even number from 8 up."
            )
        if self.max_digit < 2:
            raise ValueError("max_digit must be at least 2.")
        if self.length > _MAX_LENGTH:
            raise ValueError(
                f"grids of {self.length:,} codes are past the limit of {_MAX_LENGTH:,} in a sample."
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


def _rotary_angles(config: TransformerConfig) -> Tensor:
    """Rotary position embeddings (Su et al. 2021), as angles [length, head width / 2].

    Positions are measured in cells of the finest level, so that the levels line up. Successive
    channel pairs cycle through the axes (time, row, column), at ever longer wavelengths.
    """
    finest, levels = max(grid[-2] for grid in config.grids), []
    time = torch.arange(config.frames, dtype=torch.float32)
    for *_, height, width in config.grids:
        space = [(torch.arange(side) + 0.5) * finest / height for side in (height, width)]
        levels.append(torch.stack(torch.meshgrid(time, *space, indexing="ij"), 3).flatten(1, 2))
    places = torch.cat(levels, 1).flatten(0, 1)[:, 0 if config.frames > 1 else 1 :]
    pairs, axes = torch.arange(config.width // config.heads // 2), places.shape[1]
    return places[:, pairs % axes] * 100 ** (-(pairs // axes * axes) / len(pairs)) * math.pi / 2


def _rotation(config: TransformerConfig) -> tuple[Tensor, Tensor]:
    """Factors for each position's query and key, and for their copies with each pair swapped."""
    if config.style == "llamagen":
        # Half the pairs turn by the input code's row and half by its column. The first input is
        # the class, whose query and key are zeroed.
        quarter = config.width // config.heads // 4
        cells = torch.cartesian_prod(*map(torch.arange, config.grids[0][-2:]))
        angles = (cells[..., None] * 10000 ** (-torch.arange(quarter) / quarter)).flatten(1)
        cos, sin = (
            F.pad(x, (0, 0, 1, -1))[:, None, None, :, None] for x in (angles.cos(), angles.sin())
        )
        return cos, torch.cat([-sin, sin], 4)
    # An autoregressive model's input is the previous code. So its key is rotated to that code's
    # position, and its query to the position that it predicts.
    queries = _rotary_angles(config)
    keys = queries.roll(1, 0) if config.objective == "ar" else queries
    angles = torch.stack([queries, keys], 1)[:, :, None, None]
    return angles.cos(), torch.cat([-angles.sin(), angles.sin()], 3)


def _norm(config: TransformerConfig) -> nn.Module:
    return (nn.RMSNorm if config.style == "llamagen" else nn.LayerNorm)(config.width, eps=1e-5)


def _linear(config: TransformerConfig, inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=config.style != "llamagen")


class _SwiGLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value


def _mlp(config: TransformerConfig) -> nn.Sequential:
    width, gated = config.width, config.style == "llamagen"
    inner = 256 * math.ceil(8 * width // 3 / 256) if gated else 4 * width
    return nn.Sequential(
        _norm(config),
        _linear(config, width, 2 * inner if gated else inner),
        _SwiGLU() if gated else nn.GELU(),
        _linear(config, inner, width),
    )


class _Block(nn.Module):
    def __init__(self, config: TransformerConfig, dropout: float) -> None:
        super().__init__()
        width, self.heads, self.causal = config.width, config.heads, config.objective == "ar"
        # LlamaGen rotates neighbouring channels together. We pair a head's two halves.
        self.pairs, self.pair_axis = ((-1, 2), 5) if config.style == "llamagen" else ((2, -1), 4)
        self.norm = _norm(config)
        self.qkv, self.out = _linear(config, width, 3 * width), _linear(config, width, width)
        self.mlp = _mlp(config)
        self.out_dropout, self.mlp_dropout = Dropout(dropout), Dropout(dropout)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor | None, start: int
    ) -> Tensor:
        """`cache` [2, N, heads, length, head width] holds the keys and values before `start`."""
        qkv = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, *self.pairs))
        pair, value = qkv.split([2, 1], 2)
        rotated = torch.addcmul(pair * cos, pair.flip(self.pair_axis), sin).to(value.dtype)
        query, key, value = (
            part.flatten(3).transpose(1, 2) for part in (*rotated.unbind(2), value.squeeze(2))
        )
        if cache is not None:
            end = start + x.shape[1]
            cache[0, :, :, start:end], cache[1, :, :, start:end] = key, value
            key, value = cache[:, :, :, :end]
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_causal=self.causal and start == 0
        )
        x = x + self.out_dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.mlp_dropout(self.mlp(x))


class Transformer(nn.Module):
    """Labels are class numbers [N], where -1 means none, or vectors [N, n_class].

    An unconditional network ignores them. A large vocabulary is predicted one digit at a time,
    each given the digits before it, so no layer is as wide as the vocabulary.
    """

    class_table = ("label.weight", 0)  # the tensor and axis that hold a row for each class
    usual_labels: Tensor | None = None  # the labels that its training data held
    cos: Tensor
    sin: Tensor
    level: Tensor  # of each position in the sequence

    def __init__(self, config: TransformerConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.radices, width = config, config.radices, config.width
        self.cells = [math.prod(grid[-2:]) for grid in config.grids]
        # Each level has its own codebook, so embeddings and heads have separate rows for each.
        rows = [len(config.levels) * radix for radix in self.radices]
        self.embed = nn.ModuleList(nn.Embedding(count, width) for count in rows)
        if config.style != "llamagen":
            self.unknown = nn.Parameter(torch.zeros(width))  # the mask token, and the start token
            self.place = nn.Embedding(sum(self.cells), width)
            self.time = nn.Embedding(config.frames, width)
        self.label = nn.Embedding(config.n_class + 1, width)
        self.blocks = nn.ModuleList(_Block(config, dropout) for _ in range(config.depth))
        # These two feed each digit of a code into the prediction of the next digit.
        self.earlier = nn.ModuleList(nn.Embedding(count, width) for count in rows[:-1])
        self.mix = nn.ModuleList(_mlp(config) for _ in rows[:-1])
        self.heads = nn.ModuleList(
            nn.Sequential(_norm(config), _linear(config, width, count)) for count in rows
        )
        self._initialise()

        for name, factor in zip(("cos", "sin"), _rotation(config)):
            self.register_buffer(name, factor, persistent=False)
        level = [number for number, count in enumerate(self.cells) for _ in range(count)]
        self.register_buffer("level", torch.tensor(level * config.frames), persistent=False)

    def _initialise(self) -> None:
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Embedding):
                nn.init.normal_(layer.weight, std=0.2)
            elif isinstance(layer, nn.Linear):
                gain = 0.1 if name.startswith("heads") else 1
                if name.endswith((".out", ".3")):  # the last layer of a residual branch
                    gain = (2 * self.config.depth) ** -0.5
                nn.init.normal_(layer.weight, std=0.5 * gain / math.sqrt(layer.in_features))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def sequence(self, codes: Levels) -> Tensor:
        """The codes of all levels as one sequence [N, length]. `unflatten` is the inverse."""
        config = self.config
        shapes = {level: tuple(x.shape[1:]) for level, x in codes.items()}
        wanted = dict(zip(config.levels, map(tuple, config.grids)))
        as_clips = [{level: (1, *x)[-3:] for level, x in y.items()} for y in (shapes, wanted)]
        if as_clips[0] != as_clips[1]:
            raise ValueError(f"it takes codes of the shape {wanted}, and these have {shapes}")
        parts = [codes[x].reshape(len(codes[x]), config.frames, -1) for x in config.levels]
        return torch.cat(parts, 2).flatten(1)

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
        """Label embeddings [N, width]. `unlabelled` drops labels, for classifier-free guidance."""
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
        """The last block's output [N, positions, width] at the positions `span` of `codes`.

        An autoregressive model sees the codes before each position. A masked one sees all codes
        that are not `hidden`.
        """
        positions = torch.arange(*span.indices(codes.shape[1]), device=codes.device)
        seen = positions - 1 if self.config.objective == "ar" else positions
        level, digits = self.level[seen], self.digits(codes[:, seen])
        x = sum(
            table(digit + level * radix)
            for table, digit, radix in zip(self.embed, digits, self.radices)
        )
        missing, cells = (seen < 0 if hidden is None else hidden)[..., None], sum(self.cells)
        if self.config.style == "llamagen":  # the class is the first input, and enters nowhere else
            x = torch.where(missing, condition[:, None], x)
        else:
            place = self.place(positions % cells) + self.time(positions // cells)
            x = torch.where(missing, self.unknown, x) + place + condition[:, None]
        cos, sin = self.cos[span], self.sin[span]
        for number, block in enumerate(self.blocks):
            x = block(x, cos, sin, caches[number] if caches else None, span.start)
        return x

    def predict_digits(
        self, x: Tensor, level: Tensor, choose: Callable[[int, Tensor], Tensor]
    ) -> None:
        """Call `choose(n, logits)` for each digit in turn, given the digits that it returned."""
        for number, (head, radix) in enumerate(zip(self.heads, self.radices)):
            logits = head(x).unflatten(-1, (-1, radix))
            if logits.shape[2] > 1:  # keep each position's own level
                index = level.expand(x.shape[:-1])[..., None, None].expand(-1, -1, 1, radix)
                logits = logits.gather(2, index)
            digit = choose(number, logits.squeeze(2).float())
            if number < len(self.mix):
                x = x + self.earlier[number](digit + level * radix)
                x = x + self.mix[number](x)

    def forward(self, codes: Tensor, condition: Tensor, hidden: Tensor | None = None) -> Tensor:
        """Each code's cross-entropy in nats [N, length]. If masked, it is valid where `hidden`."""
        digits, nats = self.digits(codes), []

        def true_digit(number: int, logits: Tensor) -> Tensor:
            nats.append(-logits.log_softmax(2).gather(2, digits[number][..., None]).squeeze(2))
            return digits[number]

        self.predict_digits(self.features(codes, condition, hidden), self.level, true_digit)
        return sum(nats[1:], nats[0])

    def nats(self, codes: Levels, labels: Tensor) -> Levels:
        """Each code's negative log-likelihood. A masked model uses 8 steps in a fixed order."""
        sequence, condition = self.sequence(codes), self.condition(labels)
        if self.config.objective == "ar":
            return self.unflatten(self(sequence, condition))
        order = torch.randperm(self.config.length, generator=torch.Generator().manual_seed(0))
        revealed_at = (order * _SCORING_STEPS // len(order)).to(sequence.device)
        parts = (
            self(sequence, condition, revealed_at >= step) * (revealed_at == step)
            for step in range(_SCORING_STEPS)
        )
        return self.unflatten(sum(parts, torch.zeros((), device=sequence.device)))

    @property
    def generate_defaults(self) -> dict[str, Any]:
        """What `generate` uses for the options that are None."""
        if self.config.objective == "ar":
            return {"temperature": 1.0}
        # Codes that are sampled together cannot see each other, so a lower temperature is safer.
        return {"temperature": 0.8, "steps": min(64, 2 * math.isqrt(self.config.length))}

    @torch.no_grad()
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
        """One sample's codes for each seed. Codes in `given` are kept, except where they are -1.

        `guidance` is the scale of classifier-free guidance, and `steps` is for a masked model.
        `turn` gives the same seeds fresh noise, for the next window of a long clip.
        """
        config, device, masked = self.config, self.level.device, self.config.objective == "masked"
        defaults = self.generate_defaults
        temperature = defaults["temperature"] if temperature is None else temperature
        check_options(seeds, temperature, top_k, top_p)
        if steps is not None and (not masked or steps < 1):
            raise ValueError("steps of parallel decoding are for a masked model, from 1 up")
        if guidance != 1 and not config.n_class:
            raise ValueError("classifier-free guidance needs a model that was trained with --cond")
        labels = labels_for(seeds, labels, config.n_class, self.usual_labels)
        numbered = config.n_class and labels.dim() == 1
        if numbered and not -1 <= labels.min() <= labels.max() < config.n_class:
            raise ValueError(f"a label is unknown to this model: use 0 to {config.n_class - 1}")

        blank = torch.full((len(seeds), config.length), -1)
        codes = blank if given is None else self.sequence(given).cpu()
        hidden, count = codes < 0, int((codes[0] < 0).sum())
        if (hidden != hidden[:1]).any():
            raise ValueError("all samples of a batch must be given the same positions")
        if not masked and hidden[0, : config.length - count].any():
            raise ValueError(
                "an autoregressive model can only continue the start of a sample. "
                "For inpainting, train one with --objective masked"
            )

        codes, noise = codes.clamp(min=0).to(device), streams(seeds, 2, turn)
        sampler = Sampler(
            self, codes, labels.to(device), noise, temperature, top_k, top_p, guidance
        )
        with torch.autocast(device.type, enabled=False):
            if not count:
                return self.unflatten(codes)
            if masked:
                x = sampler.parallel(hidden.to(device), count, steps or defaults["steps"])
            else:
                x = sampler.autoregressive(config.length - count)
        if not x.isfinite().all():
            raise ValueError(
                "its logits are not finite: training diverged. Use an earlier checkpoint"
            )
        return self.unflatten(codes)
