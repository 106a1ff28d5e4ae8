"""The diffusion transformer's architecture."""

import math
from dataclasses import dataclass

from .settings import SettingError

_MAX_TOKENS = 2**16


@dataclass(frozen=True, kw_only=True)
class DiffusionConfig:
    """The defaults are SiT's network."""

    grid: tuple[int, ...] = (32, 32)  # of the pixels or latents: (h, w), or (T, h, w) for clips
    channels: int = 4
    level: str = ""  # the name of the tokenizer's latents, or "" for pixels
    latent_mean: tuple[float, ...] = (0.0,)  # for each channel, or one for all
    latent_std: tuple[float, ...] = (1.0,)  # empty if an upstream file does not say
    n_class: int = 0  # or the length of a label vector; 0 is unconditional
    source_shape: tuple[int, ...] = ()  # the channels, height and width of a source image

    patch: int = 2
    overlap: int = 0  # how far a patch reaches into its neighbours, at the input and the output
    width: int = 768
    depth: int = 12
    heads: int = 12
    rms_norm: bool = False
    swiglu: bool = False
    rope: bool = False
    qk_norm: bool = False
    bottleneck: int = 0  # JiT's: the width between the patch embedding's two layers
    class_tokens: int = 0  # JiT's: they join after a third of the blocks
    predicts: str = "velocity"  # or "data", as JiT does, or "noise", as DiT does
    noise_scale: float = 1.0
    time_scale: float = 1.0  # of the time's sine features
    mlp_eps: float = 1e-6  # of the norm before each MLP
    family: str = "lockstep"  # whose conventions its sampler follows
    time_shift: float = 1.0  # of the sampler's steps

    text_encoder: str = ""  # as in TransformerConfig
    text_id: str = ""
    text_width: int = 0
    text_length: int = 120

    def __post_init__(self) -> None:
        if self.heads is None:  # from an importer
            raise SettingError(
                "heads",
                "is not stored in this file, which has none of the published sizes. Give --config "
                "heads=N, or in Python load(FILE, heads=N).",
            )
        if self.heads < 1 or self.width % (4 * self.heads):
            raise SettingError(
                "width", f"{self.width} must give each of {self.heads} heads a multiple of 4."
            )
        if any(side % self.patch for side in self.grid[-2:]):
            height, width = self.grid[-2:]
            fitting = [str(n) for n in range(1, 33) if not (height % n or width % n)]
            raise SettingError(
                "patch",
                f"{self.patch} does not divide the {height}x{width} "
                f"{'latents' if self.level else 'pixels'}. Try {', '.join(fitting)}.",
            )
        if math.prod(self.tokens) > _MAX_TOKENS:
            raise SettingError(
                "patch",
                f"{self.patch} gives {math.prod(self.tokens):,} tokens, and the limit is "
                f"{_MAX_TOKENS:,}. Raise it, or train on latents.",
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample: [C, h, w], or [T, C, h, w]."""
        return (*self.grid[:-2], self.channels, *self.grid[-2:])

    @property
    def tokens(self) -> tuple[int, int, int]:
        """Along the time, the height and the width."""
        return math.prod(self.grid[:-2]), self.grid[-2] // self.patch, self.grid[-1] // self.patch

    @property
    def routed_blocks(self) -> tuple[int, int]:
        """The first block that tokens may skip in training, and the one at which they return."""
        return min(2, self.depth // 4), self.depth - min(4, math.ceil(self.depth / 3))

    @property
    def aligned_block(self) -> int:
        """REPA's eighth, or the one at a third of a shallower model."""
        return min(7, (self.depth - 1) // 3)
