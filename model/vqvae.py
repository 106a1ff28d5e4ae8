"""The two-level VQ-VAE-2 (Razavi et al. 2019, figure 2a)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .quantize import Quantized, QuantizerConfig, Reducer, make_quantizer
from .settings import SettingError, check_size
from .spec import Levels
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class VQVAEConfig(QuantizerConfig):
    size: tuple[int, int] = (256, 256)  # in training; it runs on any multiple of 8
    channels: int = 3
    channel: int = 128
    n_res_block: int = 2
    n_res_channel: int = 32
    embed_dim: int = 64
    quantizer: str = "vq"
    old_relu: bool = False

    def __post_init__(self) -> None:
        check_size(self.size, 8, "a top code")
        if self.channel < 2:
            raise SettingError(
                "channel", "must be at least 2, as the outer layers have half as many."
            )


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
    """Images [N, C, H, W] in [-1, 1] to top codes [N, H/8, W/8] and bottom codes [N, H/4, W/4]."""

    def __init__(self, config: VQVAEConfig, **quantizer_recipe: float) -> None:
        super().__init__()
        self.config = config
        channel = config.channel
        dim = config.embed_dim
        self.bottom_encoder = _Encoder(config, [config.channels, channel // 2, channel])
        self.top_encoder = _Encoder(config, [channel, channel // 2])
        self.top_projection = nn.Conv2d(channel, dim, 1)
        self.top_quantizer = make_quantizer(config, dim, **quantizer_recipe)
        self.top_decoder = _Decoder(config, dim, [dim])
        self.bottom_projection = nn.Conv2d(dim + channel, dim, 1)
        self.bottom_quantizer = make_quantizer(config, dim, **quantizer_recipe)
        self.top_upsample = _doubling(dim, dim)
        self.decoder = _Decoder(config, 2 * dim, [channel // 2, config.channels])
        self.n_embed = self.top_quantizer.n_embed
        self._initialise()
        self.to(memory_format=torch.channels_last)

    def _initialise(self) -> None:
        """Unit gain, and blocks near the identity. Torch's default starves the top codes."""
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
                taps = math.prod(layer.kernel_size) / (
                    math.prod(layer.stride) if layer.transposed else 1
                )
                gain = 0.1 if name.endswith("widen") else 1
                nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.in_channels * taps))
                nn.init.zeros_(layer.bias)

    def forward(self, image: Tensor) -> tuple[Tensor, dict[str, Quantized]]:
        """The reconstruction, and the quantiser's output on each level."""
        levels = self.quantize(image)
        return self._render(levels["top"].values, levels["bottom"].values), levels

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        top, bottom = self.quantize(image).values()
        return top.codes, bottom.codes

    def decode(self, top: Tensor, bottom: Tensor | None) -> Tensor:
        """With `bottom` None the mean bottom code is used, to show what the top codes hold."""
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
        self, outputs: Sequence[dict[str, Quantized]], reducer: Reducer
    ) -> dict[str, Tensor]:
        """Call once a step with each micro-batch's levels. Returns code use and perplexity."""
        stats: dict[str, Tensor] = {}
        for level, quantizer in (("top", self.top_quantizer), ("bottom", self.bottom_quantizer)):
            own = quantizer.update([levels[level] for levels in outputs], reducer)
            stats |= {f"{level}_{name}": value for name, value in own.items()}
        return stats

    def quantize(self, image: Tensor) -> dict[str, Quantized]:
        features = self.bottom_encoder(image)
        top = self.top_quantizer(self.top_projection(self.top_encoder(features)))
        joined = torch.cat([self.top_decoder(top.values), features], 1)
        return {"top": top, "bottom": self.bottom_quantizer(self.bottom_projection(joined))}

    def _render(self, top: Tensor, bottom: Tensor) -> Tensor:
        return self.decoder(torch.cat([self.top_upsample(top), bottom], 1))
