"""Writes a network in another project's format. `Kind.exports` lists these for convert_weight.py.

Each takes the network, its checkpoint and a path, and returns the name of what can open the file.
Its further keywords are flags. What the format loses is a Python warning.
"""

import warnings
from pathlib import Path

import torch

from .checkpoint import Checkpoint
from .running import LatentScale
from .spec import class_numbers
from .stylegan2 import Discriminator, Generator
from .stylegan2_presets import stddev_group
from .vqgan import VQGAN
from .vqvae import VQVAE


def _trained_generator(average: Generator, file: Checkpoint) -> Generator:
    if "g" not in file.state:
        return average
    generator = Generator(average.config)
    generator.load_state_dict(file.state["g"])
    return generator


def _discriminator(average: Generator, file: Checkpoint) -> Discriminator | None:
    if "d" not in file.state:
        return None
    group = 4
    if {"mbstd", "batch", "cfg"} <= file.flags.keys():
        group = stddev_group(file.flags["batch"], file.flags["mbstd"], file.flags["cfg"])
    discriminator = Discriminator(average.config, group)
    try:
        discriminator.load_state_dict(file.state["d"])
    except RuntimeError as error:
        raise ValueError(
            "its `d` is not the discriminator in model/. Convert a file from snapshot/."
        ) from error
    return discriminator


def nvlabs(
    network: Generator, file: Checkpoint, out: Path, gen: bool = False, disc: bool = False
) -> str:
    from .importers.to_nvlabs import to_nvlabs

    if gen or disc:
        warnings.warn("--gen and --disc do nothing, as a .pkl holds both anyway.", stacklevel=1)
    if (d := _discriminator(network, file)) is None:
        warnings.warn("it has no discriminator, so the file gets an untrained one.", stacklevel=1)
    out.write_bytes(to_nvlabs(network, _trained_generator(network, file), d))
    if network.class_means:
        text = "The format has one mean w for all classes, so truncated images differ from ours."
        warnings.warn(text, stacklevel=1)
    if (classes := file.spec.classes) != class_numbers(len(classes)):
        text = f"The format has no class names. From 0 up, they are {', '.join(classes[:20])}."
        warnings.warn(text, stacklevel=1)
    return "NVlabs' legacy.py"


def rosinality_gan(
    network: Generator, file: Checkpoint, out: Path, gen: bool = False, disc: bool = False
) -> str:
    from .importers.rosinality import discriminator_to_rosinality, to_rosinality

    converted, config = to_rosinality(network), network.config
    if gen:
        converted["g"] = to_rosinality(_trained_generator(network, file))["g_ema"]
    if disc:
        if (d := _discriminator(network, file)) is None:
            raise ValueError("it has no discriminator. Drop --disc.")
        converted["d"] = discriminator_to_rosinality(d)
    with open(out, "wb") as stream:
        torch.save(converted, stream)
    return (
        f"Generator(size={config.size[0]}, style_dim={config.latent}, n_mlp={config.n_mlp}, "
        f"channel_multiplier={config.channel_multiplier:g})"
    )


def rosinality_vqvae(network: VQVAE, file: Checkpoint, out: Path) -> str:
    from .importers.vqvae import export_vqvae

    with open(out, "wb") as stream:
        torch.save(export_vqvae(network), stream)
    return (
        "VQVAE(in_channel={channels}, channel={channel}, n_res_block={n_res_block}, "
        "n_res_channel={n_res_channel}, embed_dim={embed_dim}, n_embed={n_embed})"
    ).format_map(vars(network.config))


def diffusers(
    network: VQGAN, file: Checkpoint, out: Path, scaling_factor: float | None = None
) -> str:
    """A model from diffusers keeps its scaling factor. A new one gets unit variance in training."""
    from .importers.to_diffusers import to_diffusers

    is_known = scaling_factor or "scaling_factor" in dict(network.config.latent_options)
    if network.continuous and not is_known:
        if "latent_scale" not in file.state:
            raise ValueError(
                "it does not record the spread of its latents. Give --scaling_factor, which is 1 "
                "over their standard deviation (0.18215 for Stable Diffusion's)."
            )
        (scale := LatentScale()).load_state_dict(file.state["latent_scale"])
        scaling_factor = 1 / scale.std
    return to_diffusers(network, out, scaling_factor)
