"""The two-level VQ-VAE-2 (Razavi et al. 2019, figure 2a)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .quantize import FSQ, LFQ, VQ, Quantized, Quantizer, Totals
from .tokenizer import Levels, Tokenizer, check_quantizer, check_size

__all__ = ["VQVAE", "VQVAEConfig"]

_Pair = tuple[Quantized, Quantized]  # top, bottom


@dataclass(frozen=True)
class VQVAEConfig:
    size: tuple[int, int] = (256, 256)  # what it is trained on; it runs on any multiple of 8
    channels: int = 3
    channel: int = 128
    n_res_block: int = 2
    n_res_channel: int = 32
    embed_dim: int = 64
    n_embed: int = 512
    quantizer: str = "vq"
    levels: tuple[int, ...] = (8, 8, 8)
    old_relu: bool = False
    bits: int = 9

    def __post_init__(self) -> None:
        check_size(self.size, 8, "a top code")
        check_quantizer(self.quantizer, self.bits, self.levels)
        if self.channel < 2:
            raise ValueError("channel must be at least 2, as the outer layers have half as many.")


class _ResBlock(nn.Module):
    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(config.channel, config.n_res_channel, 3, padding=1)
        self.widen = nn.Conv2d(config.n_res_channel, config.channel, 1)
        self.old_relu = config.old_relu

    def forward(self, x: Tensor) -> Tensor:
        active = F.relu(x)
        return self.widen(self.narrow(active).relu_()).add_(active if self.old_relu else x)


class _Encoder(nn.Module):
    def __init__(self, config: VQVAEConfig, widths: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Conv2d(a, b, 4, stride=2, padding=1) for a, b in pairwise(widths)
        )
        self.conv = nn.Conv2d(widths[-1], config.channel, 3, padding=1)
        self.blocks = nn.Sequential(*(_ResBlock(config) for _ in range(config.n_res_block)))

    def forward(self, x: Tensor) -> Tensor:
        for halve in self.down:
            x = halve(x).relu_()
        return self.blocks(self.conv(x)).relu_()


class _Decoder(nn.Module):
    def __init__(self, config: VQVAEConfig, in_channel: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channel, config.channel, 3, padding=1)
        self.blocks = nn.Sequential(*(_ResBlock(config) for _ in range(config.n_res_block)))
        self.up = nn.ModuleList(_doubling(a, b) for a, b in zip([config.channel, *widths], widths))

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.conv(x))
        for double in self.up:
            x = double(x.relu_())
        return x


def _doubling(in_channel: int, out_channel: int) -> nn.Module:
    return nn.ConvTranspose2d(in_channel, out_channel, 4, stride=2, padding=1)


class VQVAE(Tokenizer):
    """Images [N, C, H, W] in [-1, 1] to top codes [N, H/8, W/8] and bottom codes [N, H/4, W/4], and back."""

    def __init__(
        self, config: VQVAEConfig, decay: float = 0.99, restart_below: float = 0.1
    ) -> None:
        super().__init__()
        self.config = config
        channel, dim = config.channel, config.embed_dim

        def quantizer() -> Quantizer:
            if config.quantizer == "lfq":
                return LFQ(dim, config.bits)
            return (
                FSQ(dim, config.levels)
                if config.quantizer == "fsq"
                else VQ(dim, config.n_embed, decay, restart_below)
            )

        self.bottom_encoder = _Encoder(config, [config.channels, channel // 2, channel])
        self.top_encoder = _Encoder(config, [channel, channel // 2])
        self.top_projection = nn.Conv2d(channel, dim, 1)
        self.top_quantizer = quantizer()
        self.top_decoder = _Decoder(config, dim, [dim])
        self.bottom_projection = nn.Conv2d(dim + channel, dim, 1)
        self.bottom_quantizer = quantizer()
        self.top_upsample = _doubling(dim, dim)
        self.decoder = _Decoder(config, 2 * dim, [channel // 2, config.channels])
        self.n_embed = self.top_quantizer.n_embed
        self._initialise()
        self.to(memory_format=torch.channels_last)

    def _initialise(self) -> None:
        """Unit gain, and blocks near the identity. With torch's default, hardly any signal reaches the top codes."""
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
                taps = math.prod(layer.kernel_size) / (
                    math.prod(layer.stride) if layer.transposed else 1
                )
                gain = 0.1 if name.endswith("widen") else 1
                nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.in_channels * taps))
                nn.init.zeros_(layer.bias)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, _Pair]:
        """The reconstruction, the latent loss, and what `update_codebooks` needs."""
        top, bottom = self._quantize(image)
        return self._render(top.values, bottom.values), top.loss + bottom.loss, (top, bottom)

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        top, bottom = self._quantize(image)
        return top.codes, bottom.codes

    def decode(self, top: Tensor, bottom: Tensor | None) -> Tensor:
        """With no bottom codes, their mean stands everywhere, which shows what the top codes hold alone."""
        if bottom is None:
            values = self.bottom_quantizer.mean()[:, None, None].expand(
                len(top), -1, *(2 * n for n in top.shape[1:])
            )
        else:
            values = self.bottom_quantizer.lookup(bottom)
        return self._render(self.top_quantizer.lookup(top), values)

    def code_stream(self, frames: Iterable[Tensor]) -> Iterator[Levels]:
        return (dict(zip(("top", "bottom"), self.encode(frame))) for frame in frames)

    def frame_stream(self, codes: Iterable[Levels]) -> Iterator[Tensor]:
        return (self.decode(frame["top"], frame["bottom"]) for frame in codes)

    def update_codebooks(
        self, seen: Sequence[_Pair], totals: Totals | None = None
    ) -> dict[str, Tensor]:
        """Call once a step with each micro-batch's levels. Returns each level's code use and perplexity."""
        top = self.top_quantizer.update([levels[0] for levels in seen], totals)
        bottom = self.bottom_quantizer.update([levels[1] for levels in seen], totals)
        return {f"top_{key}": top[key] for key in top} | {
            f"bottom_{key}": bottom[key] for key in bottom
        }

    def _quantize(self, image: Tensor) -> _Pair:
        features = self.bottom_encoder(image)
        top = self.top_quantizer(self.top_projection(self.top_encoder(features)))
        joined = torch.cat([self.top_decoder(top.values), features], 1)
        return top, self.bottom_quantizer(self.bottom_projection(joined))

    def _render(self, top: Tensor, bottom: Tensor) -> Tensor:
        return self.decoder(torch.cat([self.top_upsample(top), bottom], 1))
