"""A transformer over any tokenizer's codes: autoregressive (LlamaGen) or masked (MaskGIT).

A sample is one sequence. It goes frame by frame, within a frame from the coarsest level to the
finest, and within a level row by row.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .decoding import check_options, labels_for, streams
from .dropout import Dropout
from .text import TextEncoder
from .tokenizer import Levels
from .transformer_config import TransformerConfig
from .transformer_sampler import Sampler

_SCORING_STEPS = 8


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


class Condition(NamedTuple):
    """A label or a caption, as the blocks take it."""

    vector: Tensor  # [N, width]
    words: Sequence[Tensor] = ()  # each block's keys and values [2, N, heads, tokens, head width]
    mask: Tensor | None = None  # [N, 1, 1, tokens], false for padding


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
        self,
        x: Tensor,
        rotation: tuple[Tensor, Tensor],
        span: slice | Tensor,
        cache: Tensor | None,
        words: Tensor | None,
        word_mask: Tensor | None,
    ) -> Tensor:
        """`cache` [2, N, heads, length, head width] holds the keys and values before `span`."""
        qkv = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, *self.pairs))
        (pair, value), (cos, sin) = qkv.split([2, 1], 2), rotation
        rotated = torch.addcmul(pair * cos, pair.flip(self.pair_axis), sin).to(value.dtype)
        query, key, value = (
            part.flatten(3).transpose(1, 2) for part in (*rotated.unbind(2), value.squeeze(2))
        )
        causal, mask = self.causal and isinstance(span, slice) and span.start == 0, None
        if cache is not None:
            cache[:, :, :, span] = torch.stack([key, value])
            key, value = cache[:, :, :, : span.stop] if isinstance(span, slice) else cache
        if isinstance(span, Tensor):  # static shapes: the whole cache, with its future masked
            mask = torch.arange(key.shape[2], device=x.device) <= span[:, None]
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
        if words is not None:
            # Cross-attention that shares the block's query and output layer, so it costs little.
            query = pair[:, :, 0].flatten(3).transpose(1, 2)
            mixed = mixed + F.scaled_dot_product_attention(query, words[0], words[1], word_mask)
        x = x + self.out_dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.mlp_dropout(self.mlp(x))


class Transformer(nn.Module):
    """Labels are class numbers [N], where -1 means none, or vectors [N, n_class].

    With a text encoder they are captions, as `text_encoder.tokens` gives them. An unconditional
    network ignores them. A vocabulary above `max_digit` is predicted one digit at a time, each
    given the digits before it, so no layer is as wide as the vocabulary.
    """

    class_table = ("label.weight", 0)  # the tensor and axis that hold a row for each class
    usual_labels: Tensor | None = None  # the labels that its training data held
    precision = torch.float32  # of the matrix products in `generate` and `nats`
    compiled_sampling = False  # whether `generate` compiles its decoding step
    cos: Tensor
    sin: Tensor
    level: Tensor  # of each position in the sequence

    def __init__(
        self, config: TransformerConfig, dropout: float = 0.0, token_dropout: float = 0.0
    ) -> None:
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
        self.token_dropout = Dropout(token_dropout)
        self.blocks = nn.ModuleList(_Block(config, dropout) for _ in range(config.depth))
        # These two feed each digit of a code into the prediction of the next digit.
        self.earlier = nn.ModuleList(nn.Embedding(count, width) for count in rows[:-1])
        self.mix = nn.ModuleList(_mlp(config) for _ in rows[:-1])
        self.heads = nn.ModuleList(
            nn.Sequential(_norm(config), _linear(config, width, count)) for count in rows
        )
        if config.text_encoder:
            self.word_norm = nn.LayerNorm(config.text_width)
            self.word_in = nn.Linear(config.text_width, width)
            self.word_kv = nn.Linear(width, config.depth * 2 * width)
        self._initialise()

        for name, factor in zip(("cos", "sin"), _rotation(config)):
            self.register_buffer(name, factor, persistent=False)
        level = [number for number, count in enumerate(self.cells) for _ in range(count)]
        self.register_buffer("level", torch.tensor(level * config.frames), persistent=False)

    def _initialise(self) -> None:
        for name, layer in self.named_modules():
            if self.config.style == "llamagen" and isinstance(layer, nn.Embedding | nn.Linear):
                nn.init.normal_(layer.weight, std=0 if name.startswith("heads") else 0.02)
            elif isinstance(layer, nn.Embedding):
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

    @cached_property
    def text_encoder(self) -> TextEncoder:
        """It is loaded by its name on first use, unless another has been assigned."""
        return TextEncoder(self.config.text_encoder, self.config.text_length, self.config.text_id)

    def condition(self, labels: Tensor, unlabelled: Tensor | None = None) -> Condition:
        """`unlabelled` [N] drops labels or captions, for classifier-free guidance."""
        config, none = self.config, self.label.weight[-1].expand(len(labels), -1)
        dropped = none.new_zeros(len(none), dtype=torch.bool) if unlabelled is None else unlabelled
        if config.text_encoder:
            vectors, mask = self.text_encoder(labels)
            words = self.word_in(self.word_norm(vectors))
            kept = (mask & ~dropped[:, None])[..., None]
            mean = (words * kept).sum(1) / mask.sum(1, keepdim=True)
            pairs = (self.word_kv(words) * kept).unflatten(2, (config.depth, 2, config.heads, -1))
            return Condition(
                none + mean, pairs.permute(2, 3, 0, 4, 1, 5).unbind(), mask[:, None, None]
            )
        if not config.n_class:
            return Condition(none)
        if labels.dim() == 2:
            own = labels.to(none.dtype) @ self.label.weight[:-1]
        else:
            own = self.label(labels % (config.n_class + 1))
        return Condition(torch.where(dropped[:, None], none, own))

    def features(
        self,
        codes: Tensor,
        condition: Condition,
        hidden: Tensor | None = None,
        caches: Sequence[Tensor] = (),
        span: slice | Tensor = slice(0, None),
    ) -> Tensor:
        """The last block's output [N, positions, width] at the positions `span` of `codes`.

        An autoregressive model sees the codes before each position. A masked one sees all codes
        that are not `hidden`. With `span` as a tensor, no shape depends on the position.
        """
        positions = torch.arange(codes.shape[1], device=codes.device)[span]
        seen = positions - 1 if self.config.objective == "ar" else positions
        level, digits = self.level[seen], self.digits(codes[:, seen])
        x = sum(
            table(digit + level * radix)
            for table, digit, radix in zip(self.embed, digits, self.radices)
        )
        missing, cells = (seen < 0 if hidden is None else hidden)[..., None], sum(self.cells)
        if self.config.style == "llamagen":  # the class is the first input, and enters nowhere else
            x = torch.where(missing, condition.vector[:, None], x)
        else:
            place = self.place(positions % cells) + self.time(positions // cells)
            x = torch.where(missing, self.unknown, x) + place + condition.vector[:, None]
        x, rotation = self.token_dropout(x), (self.cos[span], self.sin[span])
        for block, cache, words in itertools.zip_longest(self.blocks, caches, condition.words):
            x = block(x, rotation, span, cache, words, condition.mask)
        return x

    def predict_digits(
        self, x: Tensor, level: Tensor, choose: Callable[[int, Tensor], Tensor], guidance: float = 1
    ) -> None:
        """Call `choose(n, logits)` for each digit in turn, given the digits that it returned.

        For classifier-free guidance (Ho and Salimans 2022), `x` is [2, N, positions, width]: with
        the labels, and without. The last layer is linear, so guiding its input halves its work.
        """
        for number, (head, radix) in enumerate(zip(self.heads, self.radices)):
            norm, linear = head.children()
            normed = norm(x)
            guided = normed[1].lerp(normed[0], guidance) if x.dim() == 4 else normed
            logits = linear(guided).unflatten(-1, (-1, radix))
            if logits.shape[2] > 1:  # keep each position's own level
                index = level.expand(logits.shape[:2])[..., None, None].expand(-1, -1, 1, radix)
                logits = logits.gather(2, index)
            digit = choose(number, logits.squeeze(2).float())
            if number < len(self.mix):
                x = x + self.earlier[number](digit + level * radix)
                x = x + self.mix[number](x)

    def forward(
        self,
        codes: Tensor,
        condition: Condition,
        hidden: Tensor | None = None,
        smoothing: float = 0.0,
    ) -> Tensor:
        """Each code's cross-entropy in nats [N, length]. If masked, it is valid where `hidden`."""
        digits, nats = self.digits(codes), []

        def true_digit(number: int, logits: Tensor) -> Tensor:
            logs = logits.log_softmax(2)
            own = logs.gather(2, digits[number][..., None]).squeeze(2)
            nats.append(-(own.lerp(logs.mean(2), smoothing) if smoothing else own))
            return digits[number]

        self.predict_digits(self.features(codes, condition, hidden), self.level, true_digit)
        return sum(nats[1:], nats[0])

    def _autocast(self) -> torch.autocast:
        half = self.precision != torch.float32
        return torch.autocast(self.level.device.type, self.precision if half else None, half)

    def nats(self, codes: Levels, labels: Tensor) -> Levels:
        """Each code's negative log-likelihood. A masked model uses 8 steps in a fixed order."""
        with self._autocast():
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
        steps = min(64, 2 * math.isqrt(self.config.length))
        if self.config.order == "confidence":  # MaskBit's settings for 12 bits
            return {"temperature": 1.0, "steps": 64, "choice_temperature": 8.2, "guidance_power": 3}
        # Codes that are sampled together cannot see each other, so a lower temperature is safer.
        return {"temperature": 0.8, "steps": steps, "guidance_power": 0}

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
        choice_temperature: float | None = None,
        guidance_power: float | None = None,
    ) -> Levels:
        """One sample's codes for each seed. Codes in `given` are kept, except where they are -1.

        With a text encoder, `labels` may be one prompt, or one for each seed. `guidance` is the
        scale of classifier-free guidance. `turn` gives the same seeds fresh noise, for the next
        window of a long clip. `Sampler.parallel` explains the options of a masked model.
        """
        config, device, masked = self.config, self.level.device, self.config.objective == "masked"
        names = "steps", "choice_temperature", "guidance_power"
        pairs = zip(names, (steps, choice_temperature, guidance_power))
        decoding: dict[str, Any] = {name: x for name, x in pairs if x is not None}
        if (decoding and not masked) or (steps is not None and steps < 1):
            raise ValueError(
                "the steps (from 1 up), choice temperature and guidance power of parallel decoding "
                "are for a masked model"
            )
        decoding = self.generate_defaults | decoding
        default_temperature = decoding.pop("temperature")
        temperature = default_temperature if temperature is None else temperature
        check_options(seeds, temperature, top_k, top_p)
        if guidance != 1 and not (config.n_class or config.text_encoder):
            raise ValueError(
                "classifier-free guidance needs a model that was trained with --cond or with text"
            )
        if config.text_encoder and not isinstance(labels, Tensor):
            prompts: Any = [labels] * len(seeds) if isinstance(labels, str | None) else labels
            if not all(isinstance(x, str) and x.strip() for x in prompts):
                raise ValueError("this model takes text, so give a prompt that is not empty")
            labels = self.text_encoder.tokens(prompts)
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
        if not count:
            return self.unflatten(codes)
        with self._autocast():
            options = temperature, top_k, top_p, guidance
            sampler = Sampler(self, codes, labels.to(device), noise, *options)
            if masked:
                x = sampler.parallel(hidden.to(device), count, **decoding)
            else:
                x = sampler.autoregressive(config.length - count)
        if not x.isfinite().all():
            raise ValueError(
                "its logits are not finite: training diverged. Use an earlier checkpoint"
            )
        return self.unflatten(codes)
