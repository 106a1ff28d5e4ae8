"""Writes a StyleGAN2 as NVlabs' TensorFlow code pickled it, which their `legacy.py` converts when it opens the file.

Their PyTorch pickles would need the source of their networks. These need only the weights and a few options.
"""

import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..stylegan2 import Discriminator, Generator
from ..stylegan2_config import GANConfig, level_widths
from . import stylegan2_keys as keys
from .nvlabs import UNTRAINED


class _Network:
    """Stands in for their class, whose name replaces this one in the pickle."""

    def __init__(
        self, name: str, options: dict[str, Any], variables: dict[str, np.ndarray]
    ) -> None:
        self.version, self.name, self.static_kwargs = 4, name, options
        self.variables = [
            (key, x)
            for key, x in variables.items()
            if not key.startswith(("synthesis/", "mapping/"))
        ]
        self.components = {}
        for part in ("synthesis", "mapping"):
            if own := {
                key.partition("/")[2]: x
                for key, x in variables.items()
                if key.startswith(f"{part}/")
            }:
                self.components[part] = _Network(f"G_{part}", {}, own)


def to_nvlabs(
    g_ema: Generator, g: Generator | None = None, d: Discriminator | None = None
) -> bytes:
    """The file's bytes, or a ValueError with what the layout cannot express.

    Their loader demands all three networks, so `g_ema` stands in for a missing `g`, and an untrained one for `d`.
    """
    config = g_ema.config
    if not config.size[0] == config.size[1] == 2 << config.n_level or config.n_level < 2:
        raise _misfit(
            f"its size, {config.size[0]}x{config.size[1]}, is not a square power of two from 8 up"
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        critic = _discriminator("D" if d else UNTRAINED, d or Discriminator(config))
    # Protocol 3 spells each global once, as plain text, and has no frames whose length a new name would change.
    data = pickle.dumps((_generator("G", g or g_ema), critic, _generator("Gs", g_ema)), protocol=3)
    data = data.replace(f"c{__name__}\n_Network\n".encode(), b"cdnnlib.tflib.network\nNetwork\n", 1)
    return data.replace(
        b"cnumpy._core.multiarray\n", b"cnumpy.core.multiarray\n", 1
    )  # NumPy 1 knows only this


def _misfit(reason: str) -> ValueError:
    return ValueError(f"this GAN does not fit NVlabs' layout: {reason}")


def _generator(name: str, g: Generator) -> _Network:
    config = g.config
    options = _shared_options(config, config.g_widths) | {
        "latent_size": config.latent,
        "dlatent_size": config.w_dim,
    }
    options |= {"mapping_layers": config.n_mlp, "mapping_lrmul": config.lr_mlp}
    return _Network(
        name, options, _variables(g, keys.tensorflow_generator(config.n_level, config.n_mlp))
    )


def _discriminator(name: str, d: Discriminator) -> _Network:
    config = d.config
    options = _shared_options(config, config.d_widths) | {"mbstd_group_size": d.mbstd}
    options |= {"architecture": "resnet" if config.d_arch == "resnet" else "orig"}
    options |= (
        {"mapping_layers": config.d_n_mlp, "mapping_lrmul": config.d_lr_mlp}
        if config.n_class
        else {}
    )
    return _Network(
        name, options, _variables(d, keys.tensorflow_discriminator(config.n_level, config.d_n_mlp))
    )


def _shared_options(config: GANConfig, given: tuple[int, ...]) -> dict[str, Any]:
    widths = level_widths(config, given)
    # The config's own base, or else the least that reaches every width. Theirs is counted at two pixels.
    for base in (
        int(4096 * config.channel_multiplier),
        max(width << level for level, width in enumerate(widths)),
    ):
        if widths == tuple(min(base >> level, widths[0]) for level in range(config.n_level)):
            image = {
                "resolution": config.size[0],
                "num_channels": config.channels,
                "label_size": config.n_class,
            }
            return image | {
                "fmap_base": 2 * base,
                "fmap_max": widths[0],
                "conv_clamp": config.conv_clamp,
            }
    raise _misfit(f"its widths, {list(widths)}, do not halve from level to level below one bound")


def _variables(network: torch.nn.Module, table: dict[str, str]) -> dict[str, np.ndarray]:
    state = {
        table[key]: tensor.detach().float().cpu() for key, tensor in network.state_dict().items()
    }
    return {
        name: _to_tensorflow(name, tensor).contiguous().numpy() for name, tensor in state.items()
    }


def _to_tensorflow(name: str, tensor: Tensor) -> Tensor:
    """The inverse of the reader's `_from_tensorflow`."""
    if name.endswith("noise_strength"):
        return tensor.reshape(())
    if name.endswith("mod_bias"):
        return tensor - 1
    if not name.endswith("weight"):
        return tensor
    if tensor.ndim != 4:
        return tensor.t()
    return (tensor.flip(2, 3) if "Conv0_up" in name else tensor).permute(2, 3, 1, 0)
