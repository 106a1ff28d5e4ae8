"""To and from the checkpoints of rosinality/stylegan2-pytorch."""

import re
import warnings
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ops.styled import blur_kernel
from ..stylegan2 import Discriminator, Generator
from ..stylegan2_config import GANConfig, level_widths
from . import stylegan2_keys as keys
from .stylegan2 import Foreign, ImportedGAN, assemble, fitted, is_our_blur, probability, skeleton

_LR_MLP = 0.01
_MBSTD = 4
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


def is_rosinality(checkpoint: Any) -> bool:
    signs = ("g_ema", "g", "d", "input.input", "final_conv.0.weight")
    return isinstance(checkpoint, Mapping) and any(
        _WRAPPERS.sub("", str(key)) in signs for key in checkpoint
    )


def from_rosinality(checkpoint: Any) -> ImportedGAN:
    """Reads a loaded checkpoint with any of its parts, or a bare state dict (a generator's counts as `g_ema`).

    Load the file with `weights_only=True` and `argparse.Namespace` allowed. It holds no step: that is its name.
    """
    if not isinstance(checkpoint, Mapping):
        raise ValueError(f"it holds a {type(checkpoint).__name__}, not a StyleGAN2 checkpoint")
    states = {
        part: checkpoint[part] for part in ("g_ema", "g", "d") if checkpoint.get(part) is not None
    }
    for part, sign in (("g_ema", "input.input"), ("d", "final_conv.0.weight")):
        if not states and any(_WRAPPERS.sub("", str(key)) == sign for key in checkpoint):
            states, checkpoint = {part: checkpoint}, {}
    if not states:
        raise ValueError(
            "it has no g, d or g_ema and is not the state dict of one, so it is no StyleGAN2 checkpoint"
        )

    args = checkpoint.get("args")
    args = dict(
        vars(args) if isinstance(args, Namespace) else args if isinstance(args, Mapping) else {}
    )
    networks = {part: _network(part, state) for part, state in states.items()}
    if isinstance(mean := checkpoint.get("latent_avg"), Tensor) and "g_ema" in networks:
        networks["g_ema"].table["w_avg"] = "latent_avg"
        networks["g_ema"].tensors["latent_avg"] = (
            mean[0] if mean.ndim == 2 else mean
        )  # some repeat it per layer

    gan = assemble(networks, args.get("channel_multiplier"))
    gan.args, gan.mbstd = args, _MBSTD if "d" in networks else None
    if checkpoint.get("ada_aug_p") is not None:
        gan.ada_p = probability(checkpoint["ada_aug_p"])
    for part in ("g", "d"):
        if part in networks and (adam := checkpoint.get(f"{part}_optim")) is not None:
            try:
                setattr(
                    gan,
                    f"{part}_optim",
                    _renumbered(adam, networks[part], skeleton(part, gan.config)),
                )
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                gan.notes.append(
                    f"{part}_optim was left out, as it is no Adam state of {part}: {error}"
                )
    return gan


def to_rosinality(generator: Generator) -> dict[str, Any]:
    """A checkpoint with `g_ema` and `latent_avg`, as the tools built on rosinality's generator load it.

    Raises ValueError if that generator cannot compute the same images, and warns if its table of widths must be
    edited first.
    """
    config = generator.config
    _check_layout(config)
    ours = {
        key: tensor.detach().to("cpu", torch.float32, copy=True)
        for key, tensor in generator.state_dict().items()
    }
    if config.conv_clamp is not None:
        _check_clamp_is_idle(config, ours)
    widths = level_widths(config, config.g_widths)
    if not any(widths == _stock_widths(config.n_level, multiplier) for multiplier in range(1, 33)):
        table = {4 << level: width for level, width in enumerate(widths)}
        warnings.warn(
            f"rosinality's Generator fixes its widths; set its `channels` to {table} to load this",
            stacklevel=2,
        )

    state = {}
    for key, theirs in keys.rosinality_generator(config.n_level, config.n_mlp).items():
        tensor = ours[key]
        if key.startswith("mapping."):
            tensor = tensor * (config.lr_mlp / _LR_MLP)
        elif theirs.endswith(("conv.weight", "noise.weight")):
            tensor = tensor[None]
        elif key.endswith("to_image.bias"):
            tensor = tensor.view(1, -1, 1, 1)
        state[theirs] = tensor
    for index in range(config.n_level - 1):
        state[f"convs.{2 * index}.conv.blur.kernel"] = blur_kernel() * 4
        state[f"to_rgbs.{index}.upsample.kernel"] = blur_kernel() * 4
    return {"g_ema": state, "latent_avg": ours["w_avg"]}


def discriminator_to_rosinality(d: Discriminator) -> dict[str, Tensor]:
    """The checkpoint's `d`, for a GAN whose generator fits."""
    config, ours = d.config, d.state_dict()
    if config.d_arch != "resnet":
        raise ValueError(
            "this discriminator does not fit rosinality's layout: it has no skip connections"
        )
    if config.conv_clamp is not None:
        warnings.warn(
            f"rosinality's Discriminator lacks this one's clamp of {config.conv_clamp:g}",
            stacklevel=2,
        )
    state = {
        theirs: ours[key].contiguous()
        for key, theirs in keys.rosinality_discriminator(config.n_level).items()
    }
    blurs = (
        f"convs.{block}.{branch}.0.kernel"
        for block in range(1, config.n_level)
        for branch in ("conv2", "skip")
    )
    return state | {key: blur_kernel() for key in blurs}


def _network(part: str, state: Any) -> Foreign:
    if not isinstance(state, Mapping) or not all(
        isinstance(value, Tensor) for value in state.values()
    ):
        raise ValueError(f"{part} is not a state dict")
    tensors = {_WRAPPERS.sub("", str(key)): tensor for key, tensor in state.items()}
    if "iwt.ll" in tensors or "dwt.ll" in tensors:
        raise ValueError("it is a SWAGAN (--arch swagan), which is not supported")
    for key in [key for key in tensors if key.endswith(".kernel")]:
        if not is_our_blur(tensors.pop(key)):
            raise ValueError(
                f"{key} of {part} is not the [1, 3, 3, 1] blur, the only one supported"
            )
    if part == "d":
        return Foreign(
            tensors, keys.rosinality_discriminator(keys.count_levels(tensors, r"convs\.(\d+)"))
        )
    n_level = keys.count_levels(tensors, r"to_rgbs\.(\d+)", uncounted=1)
    return Foreign(
        tensors, keys.rosinality_generator(n_level, max(1, keys.count(tensors, r"style\.(\d+)")))
    )


def _renumbered(adam: Mapping[str, Any], network: Foreign, ours: torch.nn.Module) -> dict[str, Any]:
    parameters = {network.table[key]: parameter for key, parameter in ours.named_parameters()}
    (group,) = adam["param_groups"]
    # Their order is that of their state dict. Their numbers are places in it, or in old files addresses.
    numbers = dict(
        zip((key for key in network.tensors if key in parameters), group["params"], strict=True)
    )
    state = {}
    for index, (key, parameter) in enumerate(parameters.items()):
        if (theirs := adam["state"].get(numbers[key])) is not None:
            state[index] = {"step": torch.tensor(float(theirs["step"]))} | {
                name: fitted(f"{name} of {key}", theirs[name], parameter.shape)
                for name in ("exp_avg", "exp_avg_sq")
            }
    return {"state": state, "param_groups": [{**group, "params": list(range(len(parameters)))}]}


def _stock_widths(n_level: int, multiplier: int) -> tuple[int, ...]:
    return tuple(512 if level < 4 else 4096 * multiplier >> level for level in range(n_level))


def _check_layout(config: GANConfig) -> None:
    height, width = config.size
    misfits = {
        f"it is conditional on {config.n_class} classes": config.n_class > 0,
        f"its images have {config.channels} channels, not 3": config.channels != 3,
        f"its size, {height}x{width}, is not a square power of two": not height
        == width
        == 2 << config.n_level,
        f"its z and w differ in width ({config.latent} and {config.w_dim})": config.latent
        != config.w_dim,
    }
    if reasons := [reason for reason, applies in misfits.items() if applies]:
        raise ValueError(f"this generator does not fit rosinality's layout: {'; '.join(reasons)}")


@torch.no_grad()
def _check_clamp_is_idle(config: GANConfig, state: dict[str, Tensor]) -> None:
    """Theirs has no clamp. Many generators never reach their own, so try some latents with it and without."""
    z = torch.randn(4, config.latent, generator=torch.Generator().manual_seed(0))
    images = []
    for variant in (config, replace(config, conv_clamp=None)):
        with torch.random.fork_rng(devices=[]):
            generator = Generator(variant)
        generator.load_state_dict(state)
        images.append(torch.cat([generator(one, noise="stored") for one in z.split(1)]))
    grey_levels = 127.5 * (images[0] - images[1]).abs().max().item()
    if not grey_levels <= 1:
        raise ValueError(
            f"this generator does not fit rosinality's layout, which has no clamp: without its conv_clamp of "
            f"{config.conv_clamp:g}, images change by up to {grey_levels:.0f} grey levels"
        )
