"""Exports a StyleGAN2 as a TensorFlow-era pickle, which NVlabs' `legacy.py` converts on loading.

NVlabs' PyTorch pickles would need the source code of their networks. These need only the weights
and a few options.
"""

import pickle

import numpy as np
import torch
from torch import Tensor

from ..settings import Settings
from ..stylegan2 import Discriminator, Generator
from ..stylegan2_config import GANConfig, level_widths
from . import stylegan2_keys as keys
from .nvlabs import UNTRAINED


class _Network:
    """Stands in for NVlabs' class, whose name replaces this one in the pickle."""

    def __init__(self, name: str, options: Settings, arrays: dict[str, np.ndarray]) -> None:
        self.version = 4
        self.name = name
        self.static_kwargs = options
        self.components = {}
        for part in ("synthesis", "mapping"):
            if inside := [key for key in arrays if key.startswith(f"{part}/")]:
                own = {key.partition("/")[2]: arrays.pop(key) for key in inside}
                self.components[part] = _Network(f"G_{part}", {}, own)
        self.variables = list(arrays.items())


def to_nvlabs(
    g_ema: Generator, g: Generator | None = None, d: Discriminator | None = None
) -> bytes:
    """The file's bytes, or a ValueError that says what the format cannot express.

    NVlabs' loader demands all three networks. So `g_ema` stands in for a missing `g`, and an
    untrained discriminator for a missing `d`.
    """
    config = g_ema.config
    if not config.size[0] == config.size[1] == 2 << config.n_level or config.n_level < 2:
        raise ValueError(
            "this GAN does not fit NVlabs' format: its size, "
            f"{config.size[0]}x{config.size[1]}, is not a square power of two from 8 up"
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        critic = _discriminator("D" if d else UNTRAINED, d or Discriminator(config))
    # Protocol 3 spells each global once, as plain text, and has no frames whose length would
    # change with a new name.
    data = pickle.dumps((_generator("G", g or g_ema), critic, _generator("Gs", g_ema)), protocol=3)
    data = data.replace(f"c{__name__}\n_Network\n".encode(), b"cdnnlib.tflib.network\nNetwork\n", 1)
    return data.replace(b"cnumpy._core.multiarray\n", b"cnumpy.core.multiarray\n", 1)  # NumPy 1


def _generator(name: str, g: Generator) -> _Network:
    config = g.config
    options = _shared_options(config, config.g_widths) | {
        "latent_size": config.latent,
        "dlatent_size": config.w_dim,
        "mapping_layers": config.n_mlp,
        "mapping_lrmul": config.lr_mlp,
    }
    names = keys.tensorflow_generator(config.n_level, config.n_mlp)
    return _Network(name, options, _arrays(g, names))


def _discriminator(name: str, d: Discriminator) -> _Network:
    config = d.config
    options = _shared_options(config, config.d_widths) | {
        "mbstd_group_size": d.mbstd,
        "architecture": "resnet" if config.d_arch == "resnet" else "orig",
    }
    if config.n_class:
        options |= {"mapping_layers": config.d_n_mlp, "mapping_lrmul": config.d_lr_mlp}
    names = keys.tensorflow_discriminator(config.n_level, config.d_n_mlp)
    return _Network(name, options, _arrays(d, names))


def _shared_options(config: GANConfig, given: tuple[int, ...]) -> Settings:
    widths = level_widths(config, given)
    least = max(width << level for level, width in enumerate(widths))  # reaches every width
    for base in (int(4096 * config.channel_multiplier), least):
        if widths == tuple(min(base >> level, widths[0]) for level in range(config.n_level)):
            return {
                "resolution": config.size[0],
                "num_channels": config.channels,
                "label_size": config.n_class,
                "fmap_base": 2 * base,  # TensorFlow's is defined at 2 px
                "fmap_max": widths[0],
                "conv_clamp": config.conv_clamp,
            }
    raise ValueError(
        f"this GAN does not fit NVlabs' format: its widths, {list(widths)}, do not halve from "
        "level to level below one maximum"
    )


def _arrays(network: torch.nn.Module, names: dict[str, str]) -> dict[str, np.ndarray]:
    return {
        names[key]: _to_tensorflow(names[key], tensor.float().cpu()).contiguous().numpy()
        for key, tensor in network.state_dict().items()
    }


def _to_tensorflow(name: str, tensor: Tensor) -> Tensor:
    """The inverse of the importer's `_from_tensorflow`."""
    if name.endswith("noise_strength"):
        return tensor.reshape(())
    if name.endswith("mod_bias"):
        return tensor - 1
    if tensor.ndim != 4 or not name.endswith("weight"):
        return tensor.t() if name.endswith("weight") else tensor
    return (tensor.flip(2, 3) if "Conv0_up" in name else tensor).permute(2, 3, 1, 0)
