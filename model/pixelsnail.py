"""PixelSNAIL (Chen et al. 2018), the autoregressive prior over VQ-VAE-2's top or bottom codes.

Features are [N, H, W, C] throughout. Information passes between positions only through
`CausalEmbedding`, `CausalConv` and `CausalAttention`. The sampler replaces those three with cached
versions, and runs the rest of this file unchanged.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .dropout import Dropout
from .settings import SettingError

N_HEAD = 8
_MAX_EMBED = 2**14
REACH = 2  # columns that a causal layer sees to either side


@dataclass(frozen=True, kw_only=True)
class PriorConfig:
    """The top prior has attention. The bottom prior is conditioned on the top codes instead."""

    hier: str = "top"
    grid: tuple[int, int] = (32, 32)  # height, width
    n_embed: int = 512
    n_class: int = 0  # 0 for no labels
    channel: int = 256
    n_block: int = 4
    n_res_block: int = 4  # in each block
    n_res_channel: int = 256
    n_out_res_block: int = 0
    n_cond_res_block: int = 3  # bottom only

    def __post_init__(self) -> None:
        if self.hier not in ("top", "bottom"):
            raise SettingError("hier", f"is {self.hier!r}: use 'top' or 'bottom'")
        grid = tuple(self.grid) if isinstance(self.grid, (tuple, list)) else ()
        if len(grid) != 2 or any(type(side) is not int or side < 1 for side in grid):
            raise SettingError(
                "grid", f"is {self.grid!r}: give (height, width), two whole numbers of 1 or more"
            )
        object.__setattr__(self, "grid", grid)

        least = dict.fromkeys(("n_embed", "channel", "n_block", "n_res_block", "n_res_channel"), 1)
        least |= dict.fromkeys(("n_class", "n_out_res_block", "n_cond_res_block"), 0)
        for name, bound in least.items():
            if type(value := getattr(self, name)) is not int or value < bound:
                raise SettingError(name, f"is {value!r}: give a whole number of {bound} or more")

        if self.hier == "top" and self.channel % (step := 2 * N_HEAD):
            raise SettingError(
                "channel",
                f"is {self.channel}, but the top prior splits half of it over {N_HEAD} "
                f"attention heads: use a multiple of {step}, "
                f"such as {math.ceil(self.channel / step) * step}",
            )
        if self.n_embed > _MAX_EMBED:
            raise SettingError(
                "n_embed",
                f"{self.n_embed:,} is too large a vocabulary for PixelSNAIL. "
                f"Use a tokenizer with at most {_MAX_EMBED:,} codes",
            )

    @property
    def condition_grid(self) -> tuple[int, int]:
        """The grid of the top codes that condition a bottom prior: half its own, rounded up."""
        return (self.grid[0] + 1) // 2, (self.grid[1] + 1) // 2


def conv2d(
    x: Tensor, kernel: Tensor, bias: Tensor | None = None, padding: tuple[int, int] = (0, 0)
) -> Tensor:
    """Channels-last convolution of [N, H, W, in] by [out, h, w, in]."""
    return F.conv2d(x.movedim(3, 1), kernel.movedim(3, 1), bias, padding=padding).movedim(1, 3)


class Normed(nn.Module):
    """A weight-normalised kernel [out, taps * in] (Salimans and Kingma 2016, eq. 2)."""

    taps = 1

    def __init__(self, in_channel: int, out_channel: int, bias: bool = True) -> None:
        super().__init__()
        bound = (self.taps * in_channel) ** -0.5
        self.direction = nn.Parameter(
            torch.empty(out_channel, self.taps * in_channel).uniform_(-bound, bound)
        )
        # It starts at the expected length of a row of `direction`.
        self.gain = nn.Parameter(torch.full((out_channel, 1), 3**-0.5))
        self.bias = nn.Parameter(torch.empty(out_channel).uniform_(-bound, bound)) if bias else None

    def kernel(self) -> Tensor:
        return self.direction * (
            self.gain / torch.linalg.vector_norm(self.direction, dim=1, keepdim=True)
        )


class Dense(Normed):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.kernel(), self.bias)


class Conv(Normed):
    taps = 9

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.kernel().unflatten(1, (3, 3, -1)), self.bias, padding=(1, 1))


class CausalConv(Normed):
    """Sees the rows above and the positions to the left. Masked taps are not stored or computed."""

    rows = 4
    taps = rows * (2 * REACH + 1) + REACH

    def kernels(self) -> tuple[Tensor, Tensor]:
        above, left = (
            self.kernel().unflatten(1, (self.taps, -1)).split([self.taps - REACH, REACH], dim=1)
        )
        return above.unflatten(1, (self.rows, -1)).contiguous(), left.unsqueeze(1).contiguous()

    def forward(self, x: Tensor) -> Tensor:
        above, left = self.kernels()
        out = conv2d(F.pad(x, (0, 0, 0, 0, self.rows, -1)), above, self.bias, padding=(0, REACH))
        return out + conv2d(F.pad(x, (0, 0, REACH, -1)), left)


class _Embedding(nn.Module):
    """A 3x3 convolution of one-hot codes, as a sum of look-ups. Entry 0 is the padding."""

    window = (3, 3)
    padding = (1, 1, 1, 1)
    taps = 9

    def __init__(self, n_embed: int, channel: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(1 + n_embed, self.taps, channel) * 0.05)

    def forward(self, codes: Tensor) -> Tensor:
        padded = F.pad(codes.long() + 1, self.padding)
        windows = padded.unfold(1, self.window[0], 1).unfold(2, self.window[1], 1).flatten(3)
        tap = torch.arange(self.taps, device=codes.device)
        index = windows[..., : self.taps] * self.taps + tap
        return F.embedding(index, self.table.flatten(0, 1)).sum(3)


class CausalEmbedding(_Embedding):
    """The same over two rows above and the positions to the left, without the code itself."""

    rows = 2
    window = (rows + 1, 2 * REACH + 1)
    padding = (REACH, REACH, rows, 0)
    taps = rows * window[1] + REACH


class CausalAttention(nn.Module):
    """Attention to strictly earlier positions. The first has none, and gets zero."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        size = query.shape[3] // N_HEAD
        # `is_causal` includes the diagonal, so shift the queries back by one and the outputs on.
        inputs = query.flatten(1, 2).roll(-1, 1), key.flatten(1, 2), value.flatten(1, 2)
        q, k, v = (x.unflatten(2, (N_HEAD, size)).transpose(1, 2) for x in inputs)
        if size % 8:  # the fused CUDA kernels need aligned heads
            q, k, v = (F.pad(x, (0, -size % 8)) for x in (q, k, v))
        # Dropping a head's value for all queries at once keeps the fused kernel. Each query sees
        # the same distribution as with dropout on the attention weights.
        if self.training and self.dropout.p:
            v = v * self.dropout(v.new_ones(*v.shape[:3], 1))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=size**-0.5)
        return F.pad(out[..., :size].transpose(1, 2).flatten(2), (0, 0, 1, -1)).reshape(query.shape)


class _Gated(nn.Module):
    """A gated residual unit (van den Oord et al. 2016, eq. 4).

    `side` is added to its hidden layer, and `context` to its gate.
    """

    def __init__(
        self,
        layer: type[Normed],
        channel: int,
        hidden: int,
        dropout: float,
        side: int = 0,
        context: int = 0,
    ) -> None:
        super().__init__()
        self.to_hidden = layer(channel, hidden)
        self.to_gate = layer(hidden, 2 * channel)
        self.from_side = Dense(side, hidden) if side else None
        self.from_context = Dense(context, 2 * channel, bias=False) if context else None
        self.dropout = Dropout(dropout)

    def forward(
        self, x: Tensor, side: Tensor | None = None, context: Tensor | None = None
    ) -> Tensor:
        hidden = self.to_hidden(F.elu(x))
        if self.from_side is not None and side is not None:
            hidden = hidden + self.from_side(F.elu(side))
        gate = self.to_gate(self.dropout(F.elu(hidden)))
        if self.from_context is not None:
            gate = gate + self.from_context(context)
        return x + F.glu(gate)


class _AttentionMix(nn.Module):
    """Ends a top block. Queries come from its output; keys and values from its input and output."""

    def __init__(self, channel: int, dropout: float) -> None:
        super().__init__()
        # `asking` prepares the queries, and `asked` the keys and values. Files hold these names.
        n_query = channel + 2
        n_key = 2 * channel + 2
        width = channel // 2
        self.asking = _Gated(Dense, n_query, channel, dropout)
        self.asked = _Gated(Dense, n_key, channel, dropout)
        self.query = Dense(n_query, width)
        self.key = Dense(n_key, width)
        self.value = Dense(n_key, width)
        self.attend = CausalAttention(dropout)
        self.merge = _Gated(Dense, channel, channel, dropout, side=width)

    def forward(self, before: Tensor, x: Tensor, place: Tensor) -> Tensor:
        for_query = self.asking(torch.cat([x, place], 3))
        for_key = self.asked(torch.cat([before, x, place], 3))
        attended = self.attend(self.query(for_query), self.key(for_key), self.value(for_key))
        return self.merge(x, side=attended)


class _Block(nn.Module):
    def __init__(self, config: PriorConfig, dropout: float) -> None:
        super().__init__()
        channel = config.channel
        hidden = config.n_res_channel
        context = hidden if config.hier == "bottom" or config.n_class else 0
        self.units = nn.ModuleList(
            _Gated(CausalConv, channel, hidden, dropout, context=context)
            for _ in range(config.n_res_block)
        )
        self.mix = (
            _AttentionMix(channel, dropout) if config.hier == "top" else Dense(channel + 2, channel)
        )

    def forward(self, before: Tensor, place: Tensor, context: Tensor | None) -> Tensor:
        x = before
        for unit in self.units:
            x = unit(x, context=context)
        if isinstance(self.mix, _AttentionMix):
            return self.mix(before, x, place)
        return self.mix(torch.cat([x, place.to(x.dtype)], 3))


class PixelSNAIL(nn.Module):
    """Predicts each code from those before it in raster order."""

    class_table = ("embed_label.weight", 0)
    code_layers = ("embed.", "embed_condition.0.", "to_logits.")  # they have a row for each code

    def __init__(self, config: PriorConfig, dropout: float = 0.0) -> None:
        super().__init__()
        if not 0 <= dropout < 1:
            raise SettingError(
                "dropout", f"is {dropout}: give a probability of at least 0 and below 1"
            )
        self.config = config
        channel = config.channel
        hidden = config.n_res_channel

        if config.hier == "bottom":
            units = (_Gated(Conv, hidden, hidden, dropout) for _ in range(config.n_cond_res_block))
            self.embed_condition = nn.Sequential(_Embedding(config.n_embed, hidden), *units)
        if config.n_class:
            self.embed_label = nn.Embedding(config.n_class, hidden)
        self.embed = CausalEmbedding(config.n_embed, channel)
        self.blocks = nn.ModuleList(_Block(config, dropout) for _ in range(config.n_block))
        self.head = nn.Sequential(
            *(_Gated(Dense, channel, hidden, dropout) for _ in range(config.n_out_res_block))
        )
        self.to_logits = Dense(channel, config.n_embed)

    def forward(
        self, codes: Tensor, condition: Tensor | None = None, label: Tensor | None = None
    ) -> Tensor:
        """Logits [N, n_embed, H, W] for codes [N, H, W]. `condition` holds the top codes."""
        self.check_shapes(codes, condition, label)
        logits = self.logits_at(codes, self.place(codes), self.context(condition, label))
        return logits.movedim(3, 1)

    def nats(self, codes: dict[str, Tensor], labels: Tensor) -> dict[str, Tensor]:
        """The cross-entropy of each code on this prior's level."""
        hier = self.config.hier
        condition = codes["top"] if hier == "bottom" else None
        logits = self(codes[hier], condition, labels if self.config.n_class else None)
        return {hier: code_loss(logits, codes[hier])}

    def logits_at(self, codes: Tensor, place: Tensor, context: Tensor | None) -> Tensor:
        x = self.embed(codes)
        for block in self.blocks:
            x = block(x, place, context)
        return self.to_logits(F.elu(self.head(x)))

    def place(self, codes: Tensor) -> Tensor:
        """Each position's row and column in [-0.5, 0.5), as [N, H, W, 2]."""
        axes = [
            (torch.arange(side, device=codes.device) - side / 2) / side for side in self.config.grid
        ]
        grid = torch.stack(torch.meshgrid(axes, indexing="ij"), 2)
        return grid.to(self.embed.table.dtype).expand(*codes.shape, 2)

    def context(self, condition: Tensor | None, label: Tensor | None) -> Tensor | None:
        """The conditioning of every causal unit. It broadcasts to [N, H, W, n_res_channel]."""
        context = None if label is None else self.embed_label(label.long())[:, None, None]
        if condition is None:
            return context
        height, width = self.config.grid
        top = self.embed_condition(condition)
        squares = top[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
        doubled = squares.flatten(3, 4).flatten(1, 2)[:, :height, :width]
        return doubled if context is None else doubled + context

    def check_shapes(self, codes: Tensor, condition: Tensor | None, label: Tensor | None) -> None:
        """Values are not checked, because reading them would synchronise with the device."""
        config = self.config
        batch = codes.shape[0]
        top_shape = (batch, *config.condition_grid) if config.hier == "bottom" else None
        for name, given, shape in (
            ("codes", codes, (batch, *config.grid)),
            ("condition", condition, top_shape),
            ("label", label, (batch,) if config.n_class else None),
        ):
            found = None if given is None else tuple(given.shape)
            if found != shape:
                wanted = f"takes no {name}" if shape is None else f"needs {name} of shape {shape}"
                raise ValueError(
                    f"this {config.hier} prior with {config.n_class} classes {wanted}, "
                    f"but got {found}"
                )


def code_loss(logits: Tensor, codes: Tensor) -> Tensor:
    """Cross-entropy per code, [N, H, W]. `F.cross_entropy` has no deterministic CUDA kernel."""
    log_p = F.log_softmax(
        logits.movedim(1, 3), 3, dtype=torch.promote_types(logits.dtype, torch.float32)
    )
    return -log_p.gather(3, codes.long().unsqueeze(3)).squeeze(3)
