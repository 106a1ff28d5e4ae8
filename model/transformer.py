"""A transformer over any tokenizer's codes: autoregressive (LlamaGen) or masked (MaskGIT).

A sample is one sequence. It goes frame by frame, within a frame from the coarsest level to the
finest, and within a level row by row.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .attention import Rotation, SwiGLU, Words, attend
from .conditioning import Condition, Conditioned, Labels
from .decoding import check_options, stepwise_attention, streams
from .dropout import Dropout
from .ops.convolution import manual_precision
from .ops.cross_entropy import linear_cross_entropy
from .ops.linear import Linear
from .positions import code_rotation
from .precision import autocast, default_precision
from .spec import Levels
from .transformer_config import TransformerConfig
from .transformer_sampler import Sampler

_SCORING_STEPS = 8


def _norm(config: TransformerConfig) -> nn.Module:
    return (nn.RMSNorm if config.style == "llamagen" else nn.LayerNorm)(config.width, eps=1e-5)


def _linear(config: TransformerConfig, inputs: int, outputs: int) -> nn.Linear:
    return Linear(inputs, outputs, bias=config.style != "llamagen")


def _mlp(config: TransformerConfig) -> nn.Sequential:
    width, gated = config.width, config.style == "llamagen"
    inner = 256 * math.ceil(8 * width // 3 / 256) if gated else 4 * width
    return nn.Sequential(
        _norm(config),
        _linear(config, width, 2 * inner if gated else inner),
        SwiGLU() if gated else nn.GELU(),
        _linear(config, inner, width),
    )


class _Block(nn.Module):
    def __init__(self, config: TransformerConfig, dropout: float) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.causal = config.objective == "ar"
        self.norm = _norm(config)
        self.qkv = _linear(config, width, 3 * width)
        self.out = _linear(config, width, width)
        self.mlp = _mlp(config)
        self.out_dropout = Dropout(dropout)
        self.mlp_dropout = Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        rotation: Rotation,
        span: slice | Tensor,
        cache: Tensor | None,
        words: Words | None,
    ) -> Tensor:
        query_key, value = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).split([2, 1], 2)
        mixed = attend(query_key, value, rotation, words, self.causal, cache, span)
        x = x + self.out_dropout(self.out(mixed))
        return x + self.mlp_dropout(self.mlp(x))


class Transformer(Conditioned):
    """A vocabulary above `max_digit` is predicted one digit at a time, each given the digits
    before it, so no layer is as wide as the vocabulary.
    """

    code_layers = ("embed.", "earlier.", "heads.")  # they have a row for each code
    precision = torch.float32  # of the matrix products in `generate` and `nats`
    compiled_sampling = False  # whether `generate` compiles its decoding step
    cos: Tensor
    sin: Tensor
    level: Tensor  # of each position in the sequence

    def __init__(
        self, config: TransformerConfig, dropout: float = 0.0, token_dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.config = config
        self.radices = config.radices
        width = config.width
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
        self.add_text_layers()
        self._initialise()

        for name, factor in zip(("cos", "sin"), code_rotation(config)):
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

    def features(
        self,
        codes: Tensor,
        condition: Condition,
        mask: Tensor | None = None,
        caches: Sequence[Tensor] = (),
        span: slice | Tensor = slice(0, None),
    ) -> Tensor:
        """The last block's output [N, positions, width] at the positions `span` of `codes`.

        An autoregressive model sees the codes before each position. A masked one sees all codes
        outside `mask`. With `span` as a tensor, no shape depends on the position.
        """
        positions = torch.arange(codes.shape[1], device=codes.device)[span]
        seen = positions - 1 if self.config.objective == "ar" else positions
        level, digits = self.level[seen], self.digits(codes[:, seen])
        x = sum(
            table(digit + level * radix)
            for table, digit, radix in zip(self.embed, digits, self.radices)
        )
        missing = (seen < 0 if mask is None else mask)[..., None]
        cells = sum(self.cells)
        if self.config.style == "llamagen":  # the class is the first input, and enters nowhere else
            x = torch.where(missing, condition.vector[:, None], x)
        else:
            place = self.place(positions % cells) + self.time(positions // cells)
            x = torch.where(missing, self.unknown, x) + place + condition.vector[:, None]
        x = self.token_dropout(x)
        with manual_precision(x.device) as half:  # or each block would rotate in float32, and cast
            cos, sin = (factor[span].to(half or factor.dtype) for factor in (self.cos, self.sin))
        # LlamaGen rotates neighbouring channels together. We pair a head's two halves.
        rotation = Rotation(cos, sin, 5 if self.config.style == "llamagen" else 4)
        for block, cache, words in itertools.zip_longest(self.blocks, caches, condition.words):
            x = block(x, rotation, span, cache, words)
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
            x = self._with_digit(x, number, digit, level)

    def _with_digit(self, x: Tensor, number: int, digit: Tensor, level: Tensor) -> Tensor:
        """The features that predict the digit after this one."""
        if number == len(self.mix):
            return x
        x = x + self.earlier[number](digit + level * self.radices[number])
        return x + self.mix[number](x)

    def loss(
        self, codes: Tensor, condition: Condition, mask: Tensor | None = None, smoothing: float = 0
    ) -> Tensor:
        """The mean of `forward` over each sample's `mask`, and then over the samples.

        It is quicker and takes far less memory, but has no second derivative.
        """
        x, total = self.features(codes, condition, mask), []
        share = torch.ones_like(codes, dtype=self.cos.dtype)
        if mask is not None:
            share = share * mask / mask.sum(1, keepdim=True)

        def by_level(y: Tensor) -> list[Tensor]:
            parts = y.unflatten(1, (self.config.frames, -1)).split(self.cells, 2)
            return [part.flatten(0, 2) for part in parts]

        for number, (head, digit) in enumerate(zip(self.heads, self.digits(codes))):
            norm, linear = head.children()
            assert isinstance(linear, nn.Linear)
            weights = linear.weight.chunk(len(self.cells))
            biases = (
                [None] * len(weights) if linear.bias is None else linear.bias.chunk(len(weights))
            )
            for parts in zip(by_level(norm(x)), weights, biases, by_level(digit), by_level(share)):
                total.append(linear_cross_entropy(*parts, smoothing))
            x = self._with_digit(x, number, digit, self.level)
        return torch.stack(total).sum() / share.sum()

    def forward(
        self,
        codes: Tensor,
        condition: Condition,
        mask: Tensor | None = None,
        smoothing: float = 0.0,
    ) -> Tensor:
        """Each code's cross-entropy in nats [N, length]. If masked, it is valid inside `mask`."""
        digits, nats = self.digits(codes), []

        def true_digit(number: int, logits: Tensor) -> Tensor:
            logs = logits.log_softmax(2)
            own = logs.gather(2, digits[number][..., None]).squeeze(2)
            nats.append(-(own.lerp(logs.mean(2), smoothing) if smoothing else own))
            return digits[number]

        self.predict_digits(self.features(codes, condition, mask), self.level, true_digit)
        return sum(nats[1:], nats[0])

    def nats(self, codes: Levels, labels: Labels) -> Levels:
        """Each code's negative log-likelihood. A masked model uses 8 steps in a fixed order."""
        with autocast(self.level.device, self.precision):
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
    def default_precision(self) -> torch.dtype:
        return default_precision(self.config.width, self.level.device)

    def accelerate(self, dtype: torch.dtype, compiled: bool) -> None:
        self.precision = dtype
        self.compiled_sampling = compiled
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.to(dtype)  # once, where autocast would do it at every step

    @property
    def sampling_options(self) -> dict[str, Any]:
        """The keywords of `generate` that apply to this model, with their defaults."""
        config = self.config
        options: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "guidance": 1.0}
        if config.text_encoder:
            options["prompt"] = None
        if config.objective == "ar":
            return options
        if config.order == "confidence":  # MaskBit's settings for 12 bits
            return options | {"steps": 64, "choice_temperature": 8.2, "guidance_power": 3}
        options["temperature"] = 0.8  # codes that are sampled together cannot see each other
        steps = min(64, 2 * math.isqrt(config.length))
        return options | {"steps": steps, "choice_temperature": None, "guidance_power": 0}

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
        choice_temperature: float | None = None,
        guidance_power: float | None = None,
        prompt: str | Sequence[str] | None = None,
        given: Levels | None = None,
        mask: Levels | None = None,
        turn: int = 0,
    ) -> Levels:
        """One sample's codes for each seed. The `given` codes are kept where `mask` is false.

        `guidance` is the scale of classifier-free guidance. `turn` gives the same seeds fresh
        noise, for the next window of a long clip. `Sampler.parallel` explains a masked model's
        options.
        """
        config, device, defaults = self.config, self.level.device, self.sampling_options
        parallel: dict[str, Any] = {
            "steps": steps,
            "choice_temperature": choice_temperature,
            "guidance_power": guidance_power,
        }
        if config.objective == "ar" and set(parallel.values()) != {None}:
            raise ValueError("steps, choice_temperature and guidance_power are for a masked model")
        if steps is not None and steps < 1:
            raise ValueError("a masked model takes steps from 1 up")
        if temperature is None:
            temperature = defaults["temperature"]
        check_options(seeds, temperature, top_k, top_p)
        labels = self.checked_labels(seeds, prompt or labels, guidance)

        codes = torch.zeros(len(seeds), config.length, dtype=torch.long, device=device)
        masked = torch.ones(config.length, dtype=torch.bool)
        if given is not None:
            if mask is None:
                raise ValueError("`given` needs a `mask`, which is true for the codes to sample")
            masked = self.sequence({level: x[None] for level, x in mask.items()})[0].cpu()
            codes = self.sequence(given).to(device).masked_fill(masked.to(device), 0)
        count = int(masked.sum())
        if config.objective == "ar" and masked[: config.length - count].any():
            raise ValueError(
                "an autoregressive model can only continue the start of a sample. "
                "For inpainting, train one with --objective masked"
            )
        if not count:
            return self.unflatten(codes)

        with autocast(self.level.device, self.precision):
            noise = streams(seeds, 2, turn)
            sampler = Sampler(self, codes, labels, noise, temperature, top_k, top_p, guidance)
            if config.objective == "ar":
                with stepwise_attention():
                    x = sampler.autoregressive(config.length - count)
            else:
                options = {k: defaults[k] if x is None else x for k, x in parallel.items()}
                x = sampler.parallel(masked.to(device).repeat(len(codes), 1), count, **options)
        if not x.isfinite().all():
            raise ValueError(
                "its logits are not finite: training diverged. Use an earlier checkpoint"
            )
        return self.unflatten(codes)
