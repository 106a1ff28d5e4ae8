"""`GANConfig`: the architecture of a StyleGAN2, and the image sizes that it supports."""

import math
from dataclasses import dataclass

from .settings import SettingError

_MAX_SIDE = 8192


@dataclass(frozen=True)
class GANConfig:
    """The architecture of a generator and its discriminator.

    Resolutions are numbered as levels. Level 0 is the lowest: 4x4 for a square power of two, 4x8
    for 32x64, 6x10 for 48x80. Each further level doubles both sides.
    """

    size: tuple[int, int] = (256, 256)  # height, width
    channels: int = 3
    latent: int = 512  # dimension of z
    w_dim: int = 512
    n_mlp: int = 8
    n_class: int = 0  # or the length of a label vector; 0 is unconditional
    channel_multiplier: float = 2  # a level has 4096 * this / 2^level feature maps...
    channel_max: int = 512  # ...but at most this many
    d_arch: str = "resnet"  # or "plain", without skip connections
    conv_clamp: float | None = None  # clamps the outputs of convolutions, against float16 overflow

    # The rest is needed to import published checkpoints.
    lr_mlp: float = 0.01  # learning-rate multiplier of the mapping network
    d_n_mlp: int = 8  # depth of a conditional discriminator's label mapping
    d_lr_mlp: float = 0.01
    g_widths: tuple[int, ...] = ()  # feature maps from level 0 on; later levels use the formula
    d_widths: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("size", "g_widths", "d_widths"):
            value = getattr(self, name)
            if not isinstance(value, tuple | list) or not all(_is_int(item, 1) for item in value):
                raise SettingError(name, f"is {value!r}; give a tuple of positive whole numbers")
            object.__setattr__(self, name, tuple(value))
        for name in ("channels", "latent", "w_dim", "n_mlp", "channel_max", "n_class", "d_n_mlp"):
            least = 0 if name in ("n_class", "d_n_mlp") else 1
            if not _is_int(getattr(self, name), least):
                raise SettingError(
                    name, f"is {getattr(self, name)!r}; give a whole number from {least} up"
                )
        for name in ("channel_multiplier", "lr_mlp", "d_lr_mlp", "conv_clamp"):
            value = getattr(self, name)
            positive = type(value) in (int, float) and 0 < value < math.inf
            if not positive and (name, value) != ("conv_clamp", None):
                raise SettingError(name, f"is {value!r}; give a number above 0")
        if self.d_arch not in ("resnet", "plain"):
            raise SettingError("d_arch", f"is {self.d_arch!r}; give 'resnet' or 'plain'")
        _check_size(self.size)

    @property
    def n_level(self) -> int:
        return _doublings(min(self.size)) + 1

    @property
    def n_style(self) -> int:
        """How many w vectors the synthesis network reads."""
        return 2 * self.n_level


def level_size(config: GANConfig, level: int) -> tuple[int, int]:
    halvings = config.n_level - 1 - level
    return config.size[0] >> halvings, config.size[1] >> halvings


def level_widths(config: GANConfig, given: tuple[int, ...] = ()) -> tuple[int, ...]:
    """The number of feature maps at each level: the `given` ones, then the formula's."""
    formula = (
        int(4096 * config.channel_multiplier) >> level
        for level in range(len(given), config.n_level)
    )
    return (
        *given[: config.n_level],
        *(max(1, min(width, config.channel_max)) for width in formula),
    )


def _is_int(value: object, least: int) -> bool:
    return type(value) is int and value >= least


def _doublings(short_side: int) -> int:
    """How many doublings lead from a side of 4 to 7 pixels to this one."""
    return short_side.bit_length() - 3


def _check_size(size: tuple[int, ...]) -> None:
    if len(size) != 2 or min(size) < 4 or max(size) > _MAX_SIDE:
        raise SettingError("size", f"is {size}; give a height and a width from 4 to {_MAX_SIDE}")
    height, width = size
    step = 1 << _doublings(min(size))
    if height % step or width % step:
        near = [
            (height // step * step, width // step * step),
            (-(-height // step) * step, -(-width // step) * step),
        ]
        raise SettingError(
            "size",
            f"{height}x{width} cannot be reached by doubling a grid whose short side is 4 to "
            f"7, so both sides must be multiples of {step}. "
            f"Try {' or '.join(f'{h}x{w}' for h, w in near)}",
        )
