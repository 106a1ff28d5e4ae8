"""The VQGAN autoencoder (Esser et al. 2021), with the variants that published tokenizers use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .ops.norm import group_norm
from .quantize import QUANTIZERS, Quantized, QuantizerConfig, make_quantizer
from .settings import SettingError, check_size
from .spec import Levels
from .tokenizer import Tokenizer

STYLES = ("vqgan", "open_magvit2", "maskbit")  # docs/published.md lists the differences
LATENT_OPTIONS = (
    *("scaling_factor", "shift_factor", "latents_mean", "latents_std"),
    *("force_upcast", "lookup_from_codebook"),
)


@dataclass(frozen=True)
class VQGANConfig(QuantizerConfig):
    size: tuple[int, int] = (256, 256)  # in training; it runs on any multiple of `stride`
    channels: int = 3
    style: str = "vqgan"
    widths: tuple[int, ...] = (128, 128, 256, 256, 512)  # of each level, the finest first
    stem: int = 0  # the width of the first convolution; 0 is that of level 0
    n_res_block: int = 2
    attn_levels: tuple[int, ...] = (4,)
    decoder_attention: bool = True  # MAR has it on those levels only in the encoder
    mid_attention: bool = True
    groups: int = 32  # of each group norm
    z_channels: int = 256  # the encoder's output, and the decoder's input
    quant_conv: bool = True  # whether a 1x1 layer leads from there to the quantiser
    post_quant_conv: bool = True  # and whether one leads back
    embed_dim: int = 8
    quantizer: str = "cosine"
    unit_range: bool = False  # whether its layers take and give pixels in [0, 1]
    latent_options: tuple[tuple[str, object], ...] = ()  # from diffusers, for the export back to it

    def __post_init__(self) -> None:
        check_size(self.size, self.stride, "a code")
        if self.quantizer is None:  # from an importer
            raise SettingError(
                "quantizer",
                "is unknown, since this file could be taming's (nearest) or IBQ's (dot). "
                "Put its YAML beside it, or give --config quantizer=nearest or --config "
                "quantizer=dot. With --finetune, give --quantizer.",
            )
        if self.quantizer not in QUANTIZERS or self.style not in STYLES:
            raise SettingError(
                "quantizer",
                f"must be one of {', '.join(QUANTIZERS)}, and style one of "
                f"{', '.join(STYLES)}, not {self.quantizer} and {self.style}.",
            )
        if any(width % self.groups for width in (*self.widths, self.stem)):
            raise SettingError(
                "groups", f"{self.groups} must divide each of the widths {self.widths}."
            )
        if any(level >= len(self.widths) for level in self.attn_levels):
            raise SettingError("attn_levels", f"must be from 0 to {len(self.widths) - 1}.")
        if not (self.quant_conv and self.post_quant_conv) and self.embed_dim != self.z_channels:
            raise SettingError("embed_dim", f"must be {self.z_channels} without the 1x1 layers.")

    @property
    def stride(self) -> int:
        """Pixels for each code, on a side."""
        return 2 ** (len(self.widths) - 1)


_Resample = Callable[[VQGANConfig, int], nn.Module] | None


class _Norm(nn.GroupNorm):
    def __init__(self, config: VQGANConfig, width: int, affine: bool = True) -> None:
        super().__init__(config.groups, width, eps=1e-6, affine=affine)
        # The CPU's quicker channels-last kernel loses digits if the mean dwarfs the deviation,
        # as it does after an adaptive norm.
        self.exact = config.style == "open_magvit2"

    def forward(self, x: Tensor) -> Tensor:
        out = group_norm(self, x.contiguous() if self.exact else x)
        return out.contiguous(memory_format=torch.channels_last)  # CUDA's kernel returns NCHW


def _conv(in_width: int, width: int, kernel: int = 3, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(in_width, width, kernel, padding=kernel // 2, bias=bias)


class _ResBlock(nn.Module):
    def __init__(self, config: VQGANConfig, in_width: int, width: int) -> None:
        super().__init__()
        bias = config.style == "vqgan"
        self.norm1, self.conv1 = _Norm(config, in_width), _conv(in_width, width, 3, bias)
        self.norm2, self.conv2 = _Norm(config, width), _conv(width, width, 3, bias)
        # Where MaskBit changes the width, its shortcut reads the branch's output, not the input.
        self.drops_input = config.style == "maskbit" and in_width != width
        shortcut = (width if self.drops_input else in_width, width, 1, bias)
        self.shortcut = nn.Identity() if in_width == width else _conv(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))
        return branch + self.shortcut(branch if self.drops_input else x)


class _Attention(nn.Module):
    """One head over all positions."""

    def __init__(self, config: VQGANConfig, width: int) -> None:
        super().__init__()
        self.norm = _Norm(config, width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        rows = self.norm(x).flatten(2).mT[:, None]
        mixed = F.scaled_dot_product_attention(self.q(rows), self.k(rows), self.v(rows))
        return x + self.out(mixed[:, 0]).mT.unflatten(2, x.shape[2:])


class _Downsample(nn.Conv2d):
    def __init__(self, config: VQGANConfig, width: int) -> None:
        super().__init__(width, width, 3, stride=2, padding=int(config.style == "open_magvit2"))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if self.padding[0] else F.pad(x, (0, 1, 0, 1)))


class _Upsample(nn.Conv2d):
    def __init__(self, config: VQGANConfig, width: int) -> None:
        super().__init__(width, width * (4 if config.style == "open_magvit2" else 1), 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if self.out_channels > self.in_channels:  # depth to space, with the offsets outermost
            y = super().forward(x).unflatten(1, (2, 2, -1)).permute(0, 4, 1, 5, 2, 3)
            return y.flatten(3, 4).flatten(1, 2).movedim(3, 1)
        # Nearest-neighbour doubling and then this 3x3 convolution, as one transposed convolution
        # with a 4x4 kernel. It takes 4/9 of the multiplications.
        kernel = F.pad(self.weight, (1, 1, 1, 1))
        kernel = kernel[:, :, 1:] + kernel[:, :, :-1]
        kernel = kernel[..., 1:] + kernel[..., :-1]
        return F.conv_transpose2d(x, kernel.flip(2, 3).transpose(0, 1), self.bias, 2, 1)


class _AdaptiveNorm(nn.Module):
    """Open-MAGVIT2's: a group norm whose gain and bias follow from the whole image's codes."""

    def __init__(self, config: VQGANConfig, width: int) -> None:
        super().__init__()
        self.norm = _Norm(config, width, affine=False)
        self.gamma, self.beta = (nn.Linear(config.z_channels, width) for _ in range(2))

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        variance, mean = torch.var_mean(z.float(), (2, 3))
        gain, bias = self.gamma((variance + 1e-6).sqrt()), self.beta(mean)
        return self.norm(x) * gain[..., None, None] + bias[..., None, None]


class _Level(nn.Module):
    """Residual blocks, with attention after the first `n_attention`, and then resampling."""

    def __init__(
        self,
        config: VQGANConfig,
        widths: Sequence[int],
        n_attention: int,
        resample: _Resample = None,
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_ResBlock(config, a, b) for a, b in pairwise(widths))
        self.attention = nn.ModuleList(_Attention(config, widths[-1]) for _ in range(n_attention))
        self.resample = resample(config, widths[-1]) if resample else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        for number, block in enumerate(self.blocks):
            x = self.attention[number](block(x)) if number < len(self.attention) else block(x)
        return self.resample(x)


def _levels(
    config: VQGANConfig,
    inputs: Sequence[int],
    depth: int,
    resample: Sequence[_Resample],
    attention: bool,
) -> nn.ModuleList:
    """The levels, finest first, from each one's input width and resampling layer."""
    levels = nn.ModuleList()
    for n, width in enumerate(config.widths):
        n_attention = depth if attention and n in config.attn_levels else 0
        levels.append(_Level(config, [inputs[n], *[width] * depth], n_attention, resample[n]))
    return levels


def _middle(config: VQGANConfig) -> _Level:
    depth = 2 if config.style == "vqgan" else config.n_res_block
    return _Level(config, [config.widths[-1]] * (depth + 1), int(config.mid_attention))


class _Encoder(nn.Module):
    def __init__(self, config: VQGANConfig, out_width: int) -> None:
        super().__init__()
        widths, plain = config.widths, config.style == "vqgan"
        inputs = [config.stem or widths[0], *widths]
        self.conv_in = _conv(config.channels, inputs[0], 3, bias=plain)
        resample = [*[_Downsample] * (len(widths) - 1), None]
        self.levels = _levels(config, inputs, config.n_res_block, resample, True)
        self.middle, self.norm_out = _middle(config), _Norm(config, widths[-1])
        self.conv_out = _conv(widths[-1], out_width, 3 if plain else 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x)
        for level in self.levels:
            x = level(x)
        return self.conv_out(F.silu(self.norm_out(self.middle(x))))


class _Decoder(nn.Module):
    def __init__(self, config: VQGANConfig) -> None:
        super().__init__()
        widths, depth = config.widths, config.n_res_block + (config.style == "vqgan")
        inputs = [*widths[1:], widths[-1]]
        self.conv_in, self.middle = _conv(config.z_channels, widths[-1]), _middle(config)
        adapted = inputs if config.style == "open_magvit2" else []
        self.adaptive = nn.ModuleList(_AdaptiveNorm(config, width) for width in adapted)
        resample = [None, *[_Upsample] * (len(widths) - 1)]
        self.levels = _levels(config, inputs, depth, resample, config.decoder_attention)
        self.norm_out, self.conv_out = _Norm(config, widths[0]), _conv(widths[0], config.channels)

    def forward(self, z: Tensor) -> Tensor:
        x = self.middle(self.conv_in(z))
        for n in reversed(range(len(self.levels))):
            x = self.levels[n](self.adaptive[n](x, z) if self.adaptive else x)
        return self.conv_out(F.silu(self.norm_out(x)))


class VQGAN(Tokenizer):
    """Images [N, C, H, W] in [-1, 1] to one level of codes, `code`, and back."""

    decoder_layers = ("decoder.", "post_quant_conv.")

    def __init__(self, config: VQGANConfig, **quantizer_recipe: object) -> None:
        super().__init__()
        self.config = config
        self.continuous = QUANTIZERS[config.quantizer].continuous
        self.unit_range = config.unit_range or config.style == "maskbit"
        z, dim = config.z_channels, config.embed_dim
        halves = 2 if self.continuous else 1  # the mean and the log-variance
        self.encoder = _Encoder(config, halves * z)
        self.quant_conv = _conv(halves * z, halves * dim, 1) if config.quant_conv else nn.Identity()
        self.quantizer = make_quantizer(config, dim, **quantizer_recipe)
        self.post_quant_conv = _conv(dim, z, 1) if config.post_quant_conv else nn.Identity()
        self.decoder = _Decoder(config)
        self.n_embed = self.quantizer.n_embed
        self.to(memory_format=torch.channels_last)

    @property
    def grids(self) -> dict[str, tuple[int, ...]]:
        return {"code": tuple(side // self.config.stride for side in self.config.size)}

    def encode(self, image: Tensor) -> Tensor:
        """The quantiser's input."""
        image = (image + 1) / 2 if self.unit_range else image
        return self.quant_conv(self.encoder(image))

    def decode(self, values: Tensor) -> Tensor:
        out = self.decoder(self.post_quant_conv(values))
        return 2 * out - 1 if self.unit_range else out

    def quantize(self, image: Tensor, **options: object) -> dict[str, Quantized]:
        """The output of the quantiser, which receives the `options`."""
        return {"code": self.quantizer(self.encode(image), **options)}

    def forward(self, image: Tensor, **options: object) -> tuple[Tensor, dict[str, Quantized]]:
        levels = self.quantize(image, **options)
        return self.decode(levels["code"].values), levels

    def to_codes(self, x: Tensor) -> Levels:
        return {"code": self.quantize(x)["code"].codes}

    def posterior(self, x: Tensor) -> tuple[Levels, Levels]:
        mean, log_variance = self.encode(x).float().chunk(2, 1)
        return {"code": mean}, {"code": (log_variance.clamp(-30, 20) / 2).exp()}

    def from_codes(self, codes: Levels) -> Tensor:
        return self.decode(self.quantizer.lookup(codes["code"]))
