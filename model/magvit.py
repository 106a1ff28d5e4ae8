"""The MagViT2 video tokenizer (Yu et al. 2024, "Language Model Beats Diffusion")."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .ops.causal import (
    AdaptiveNorm,
    CausalConv,
    FrameNorm,
    Memory,
    ResBlock,
    SpaceAttention,
    TimeAttention,
    Upsample,
)
from .quantize import Quantized, QuantizerConfig, make_quantizer, quantizer_class
from .settings import SettingError, check_size
from .spec import Levels
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class MagViTConfig(QuantizerConfig):
    """The defaults are the paper's shape: 17x128x128 pixels to 5x16x16 tokens of 18 bits."""

    # What it is trained on; it runs on any multiple of `space_compression`.
    size: tuple[int, int] = (128, 128)
    channels: int = 3
    channel: int = 128
    # For each level; the last holds for any further ones.
    channel_mult: tuple[int, ...] = (1, 2, 2, 4)
    n_res_block: int = 4
    space_compression: int = 8
    time_compression: int = 4
    space_attention: bool = False
    time_attention: int = 0  # its window, in frames of tokens
    quantizer: str = "lfq"
    embed_dim: int = 18  # for FSQ and VQ
    bits: int = 18
    levels: tuple[int, ...] = (8, 8, 8, 5, 5, 5)
    n_embed: int = 1024

    def __post_init__(self) -> None:
        for name in ("space_compression", "time_compression"):
            if getattr(self, name) not in (1, 2, 4, 8, 16, 32):
                raise SettingError(
                    name, f"must be 1, 2, 4, 8, 16 or 32, not {getattr(self, name)}."
                )
        check_size(self.size, self.space_compression, "a token")

    def check_frames(self, frames: int) -> None:
        """Raise ValueError unless `forward` takes clips of this length."""
        step = self.time_compression
        if spare := (frames - 1) % step:
            raise SettingError(
                "frames",
                f"{frames} must be 1 plus a multiple of {step}, the time compression. "
                f"Try {frames - spare} or {frames - spare + step}.",
            )


def _latent_width(config: MagViTConfig) -> int:
    return getattr(config, quantizer_class(config.quantizer).width_option)


def _levels(config: MagViTConfig) -> tuple[list[int], list[tuple[int, int]]]:
    """Each level's width, and the (time, space) strides between levels. Space is halved first."""
    in_space = config.space_compression.bit_length() - 1
    in_time = config.time_compression.bit_length() - 1
    count = max(in_space, in_time)
    widths = [config.channel * config.channel_mult[: level + 1][-1] for level in range(count + 1)]
    return widths, [
        (2 if n >= count - in_time else 1, 2 if n < in_space else 1) for n in range(count)
    ]


class _Blocks(nn.ModuleDict):
    """Residual blocks, then attention. They have names, so `--finetune` can add or drop some."""

    recompute = False

    def __init__(
        self, config: MagViTConfig, in_channel: int, channel: int, attend: bool = False
    ) -> None:
        super().__init__(
            {
                str(n): ResBlock(channel if n else in_channel, channel)
                for n in range(config.n_res_block)
            }
        )
        if attend and config.space_attention:
            self["space"] = SpaceAttention(channel)
        if attend and config.time_attention:
            self["time"] = TimeAttention(channel, config.time_attention)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        for block in self.values():
            if self.recompute and memory is None and torch.is_grad_enabled():
                x = checkpoint(block, x, None, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x, memory)
        return x


class _Encoder(nn.Module):
    def __init__(self, config: MagViTConfig) -> None:
        super().__init__()
        widths, strides = _levels(config)
        self.stem = CausalConv(config.channels, widths[0])
        self.levels = nn.ModuleList(
            _Blocks(config, a, b) for a, b in zip([widths[0], *widths], widths)
        )
        self.down = nn.ModuleList(
            CausalConv(width, width, *stride) for width, stride in zip(widths, strides)
        )
        self.middle = _Blocks(config, widths[-1], widths[-1], attend=True)
        self.norm = FrameNorm(widths[-1])
        self.head = nn.Linear(widths[-1], _latent_width(config))

    def forward(self, clip: Tensor, memory: Memory) -> Tensor:
        x = self.stem(clip, memory)
        for level, down in zip(self.levels, self.down):
            x = down(level(x, memory), memory)
        x = F.silu(self.norm(self.middle(self.levels[-1](x, memory), memory))).movedim(1, -1)
        # The signs of these numbers are the tokens.
        with torch.autocast(x.device.type, enabled=False):
            return self.head(x.float()).movedim(-1, 1)


class _Decoder(nn.Module):
    def __init__(self, config: MagViTConfig) -> None:
        super().__init__()
        widths, strides = _levels(config)
        widths, strides = widths[::-1], strides[::-1]
        inputs = [widths[0], *widths[:-1]]
        times = itertools.accumulate(strides, lambda total, stride: total * stride[0], initial=1)
        self.stem = CausalConv(_latent_width(config), widths[0])
        self.middle = _Blocks(config, widths[0], widths[0], attend=True)
        self.adapt = nn.ModuleList(
            AdaptiveNorm(a, _latent_width(config), time) for a, time in zip(inputs[:-1], times)
        )
        self.levels = nn.ModuleList(_Blocks(config, a, b) for a, b in zip(inputs, widths))
        self.up = nn.ModuleList(
            Upsample(width, width, *stride) for width, stride in zip(widths, strides)
        )
        self.norm = FrameNorm(widths[-1])
        self.head = CausalConv(widths[-1], config.channels)

    def forward(self, values: Tensor, memory: Memory) -> Tensor:
        x = self.middle(self.stem(values, memory), memory)
        for adapt, level, up in zip(self.adapt, self.levels, self.up):
            x = up(level(adapt(x, values), memory), memory)
        return self.head(F.silu(self.norm(self.levels[-1](x, memory))), memory)


class MagViT(Tokenizer):
    """Clips [N, C, T, H, W] in [-1, 1] to integer tokens [N, T', H', W'], and back.

    The first frame has tokens of its own, and each `time_compression` frames after it share theirs.
    An image is a clip of one frame. `recompute` turns on activation checkpointing.
    """

    video = True

    def __init__(
        self, config: MagViTConfig, recompute: bool = False, **quantizer_recipe: float
    ) -> None:
        super().__init__()
        self.config = config
        self.encoder = _Encoder(config)
        self.decoder = _Decoder(config)
        self.quantizer = make_quantizer(config, _latent_width(config), **quantizer_recipe)
        self.n_embed = self.quantizer.n_embed
        self.time_compression = config.time_compression
        for module in self.modules():
            if isinstance(module, _Blocks):
                module.recompute = recompute
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, clip: Tensor) -> tuple[Tensor, dict[str, Quantized]]:
        """For training, on the whole clip: its reconstruction, and the quantiser's output."""
        levels = self.quantize(clip)
        return self.decoder(levels["code"].values, None), levels

    def quantize(self, clip: Tensor) -> dict[str, Quantized]:
        self._check(clip)
        self.config.check_frames(clip.shape[2])
        return {"code": self.quantizer(self.encoder(clip, None))}

    def encode(self, clip: Tensor) -> Tensor:
        """The tokens of a clip of any length."""
        self._check(clip)
        return torch.stack(list(self.encode_stream(clip.unbind(2))), 1)

    def decode(self, tokens: Tensor, frames: int | None = None) -> Tensor:
        """Decode tokens. `frames`, the clip's true length, cuts off the padding of `encode`."""
        return torch.stack(list(self.decode_stream(tokens.unbind(1)))[:frames], 2)

    @torch.no_grad()
    def encode_stream(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        """Encode frames [N, C, H, W] to frames of tokens [N, H', W'] in constant memory.

        It always encodes one group at a time, so the tokens do not depend on the clip's length.
        """
        memory: Memory = {}
        source = iter(frames)
        wanted = 1
        while group := list(itertools.islice(source, wanted)):
            group += group[-1:] * (wanted - len(group))
            clip = torch.stack(group, 2).contiguous(memory_format=torch.channels_last_3d)
            self._check(clip)
            yield self.quantizer(self.encoder(clip, memory)).codes[:, 0]
            wanted = self.config.time_compression

    @torch.no_grad()
    def decode_stream(self, tokens: Iterable[Tensor]) -> Iterator[Tensor]:
        """Decode frames of tokens [N, H', W'] to frames [N, C, H, W] in constant memory."""
        memory: Memory = {}
        for codes in tokens:
            yield from self.decoder(self.quantizer.lookup(codes[:, None]), memory).unbind(2)

    def code_stream(self, frames: Iterable[Tensor]) -> Iterator[Levels]:
        return ({"tokens": tokens} for tokens in self.encode_stream(frames))

    def frame_stream(self, codes: Iterable[Levels]) -> Iterator[Tensor]:
        return self.decode_stream(frame["tokens"] for frame in codes)

    def _check(self, clip: Tensor) -> None:
        channels = self.config.channels
        cell = self.config.space_compression
        if (
            clip.dim() != 5
            or clip.shape[1] != channels
            or clip.shape[3] % cell
            or clip.shape[4] % cell
        ):
            raise ValueError(
                f"a clip must be [N, {channels}, T, H, W] with H and W multiples of {cell}, "
                f"not {list(clip.shape)}."
            )
