"""Imports and exports the checkpoints of rosinality/stylegan2-pytorch."""

import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from ..augment import AdaptiveP
from ..checkpoint import Checkpoint
from ..ops.styled import blur_kernel
from ..stylegan2 import Discriminator, Generator
from ..stylegan2_config import GANConfig, level_widths
from . import stylegan2_keys as keys
from .stylegan2 import ImportedGAN, ada_probability, assemble, drop_blurs, skeleton
from .weights import Weights, checked, count, unwrapped

_LR_MLP = 0.01
_MBSTD = 4
_BARE = {"g_ema": "input.input", "d": "final_conv.0.weight"}  # a key of each bare state dict

# Training flags that mean the same here. `ada_every` is not one of them: upstream ignores it.
_FLAGS = (
    *("iter", "batch", "n_sample", "lr", "r1", "path_regularize", "path_batch_shrink"),
    *("d_reg_every", "g_reg_every", "mixing", "augment", "augment_p", "ada_target", "ada_length"),
)


def matches(content: StateDict) -> bool:
    return not unwrapped(content).keys().isdisjoint(["g_ema", "g", "d", *_BARE.values()])


def convert(content: StateDict, path: Path) -> Checkpoint:
    """A file with all three networks and both optimisers can be resumed."""
    gan = from_rosinality(content)
    file = gan.as_checkpoint()
    if len(file.state) == 5:
        flags = {x: gan.args[x] for x in _FLAGS if isinstance(gan.args.get(x), int | float)}
        step = int(path.stem) if path.stem.isdecimal() else 0  # only the file's name has it
        file = replace(file, step=step, images=step * flags.get("batch", 16), flags=flags)
        file.state["ada"] = AdaptiveP(min(gan.ada_p or 0, 1)).state_dict()
        if "batch" in flags:
            file.data["on_resume"] = (
                f"{path}: its --batch {flags['batch']} was for each GPU. Here it is global."
            )
    return file


def from_rosinality(content: StateDict) -> ImportedGAN:
    """Read a checkpoint with any of its parts, or a bare state dict."""
    states = {part: content[part] for part in ("g_ema", "g", "d") if content.get(part) is not None}
    states = states or {part: content for part, key in _BARE.items() if key in unwrapped(content)}
    if not states:
        raise ValueError("it has no g, d or g_ema, so it is not a StyleGAN2 checkpoint")

    networks = {part: _weights(part, state) for part, state in states.items()}
    if isinstance(mean := content.get("latent_avg"), Tensor) and "g_ema" in networks:
        networks["g_ema"].tensors["w_avg"] = mean[0] if mean.ndim == 2 else mean  # one per layer
    args = content.get("args")
    args = unwrapped(vars(args) if isinstance(args, Namespace) else args)

    gan = assemble({part: (x, {}) for part, x in networks.items()}, args.get("channel_multiplier"))
    gan.args = args
    gan.mbstd = _MBSTD if "d" in networks else None
    if content.get("ada_aug_p") is not None:
        gan.ada_p = ada_probability(content["ada_aug_p"])
    for part, name in (("g", "g_optim"), ("d", "d_optim")):
        if part in networks and content.get(name) is not None:
            try:
                setattr(gan, name, _adam(content[name], networks[part], skeleton(part, gan.config)))
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                gan.notes.append(f"{name} was left out, as it is no Adam state of {part}: {error}")
    return gan


def _weights(part: str, state: object) -> Weights:
    tensors = unwrapped(state)
    if not (tensors and all(isinstance(value, Tensor) for value in tensors.values())):
        raise ValueError(f"{part} is not a state dict")
    if "iwt.ll" in tensors or "dwt.ll" in tensors:
        raise ValueError("it is a SWAGAN (--arch swagan), which is not supported")
    if not drop_blurs(tensors, ".kernel"):
        raise ValueError(f"{part} has another blur than [1, 3, 3, 1], which is not supported")
    if part == "d":
        n_level = keys.count_levels(tensors, r"convs\.(\d+)")
        return Weights(tensors, keys.rosinality_discriminator(n_level))
    n_level = keys.count_levels(tensors, r"to_rgbs\.(\d+)", uncounted=1)
    n_mlp = max(1, count(tensors, r"style\.(\d+)"))
    return Weights(tensors, keys.rosinality_generator(n_level, n_mlp))


def _adam(adam: StateDict, weights: Weights, ours: torch.nn.Module) -> StateDict:
    """Adam's state, renumbered in the order of our parameters."""
    parameters = {weights.names[key]: parameter for key, parameter in ours.named_parameters()}
    (group,) = adam["param_groups"]
    # Upstream's order is that of its state dict. Old files number the parameters by address.
    order = [key for key in weights.tensors if key in parameters]
    numbers = dict(zip(order, group["params"], strict=True))
    state = {}
    for index, (key, parameter) in enumerate(parameters.items()):
        if (theirs := adam["state"].get(numbers[key])) is not None:
            state[index] = {"step": torch.tensor(float(theirs["step"]))} | {
                name: checked(f"{name} of {key}", theirs[name], parameter.shape)
                for name in ("exp_avg", "exp_avg_sq")
            }
    return {"state": state, "param_groups": [{**group, "params": list(range(len(parameters)))}]}


def to_rosinality(generator: Generator) -> StateDict:
    """A checkpoint with `g_ema` and `latent_avg`, for tools built on rosinality's generator.

    Raises ValueError if that generator cannot compute the same images. Warns if its table of
    widths must be edited first.
    """
    config = generator.config
    ours = {key: x.to("cpu", torch.float32, copy=True) for key, x in generator.state_dict().items()}
    _check_expressible(config, ours)
    widths = level_widths(config, config.g_widths)
    stock = [
        tuple(512 if level < 4 else 4096 * multiplier >> level for level in range(config.n_level))
        for multiplier in range(1, 33)
    ]
    if widths not in stock:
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
    """The checkpoint's `d`, for a GAN whose generator can be exported."""
    config = d.config
    ours = d.state_dict()
    if config.d_arch != "resnet":
        raise ValueError("rosinality's discriminator has skip connections, and this one has none")
    if config.conv_clamp is not None:
        warnings.warn(
            f"rosinality's Discriminator lacks this one's clamp of {config.conv_clamp:g}",
            stacklevel=2,
        )
    names = keys.rosinality_discriminator(config.n_level)
    return {names[key]: tensor.contiguous() for key, tensor in ours.items()} | {
        f"convs.{block}.{branch}.0.kernel": blur_kernel()
        for block in range(1, config.n_level)
        for branch in ("conv2", "skip")
    }


def _check_expressible(config: GANConfig, state: dict[str, Tensor]) -> None:
    height, width = config.size
    z_dim, w_dim = config.latent, config.w_dim
    square = height == width == 2 << config.n_level
    misfits = {
        f"it is conditional on {config.n_class} classes": config.n_class > 0,
        f"its images have {config.channels} channels, not 3": config.channels != 3,
        f"its size, {height}x{width}, is not a square power of two": not square,
        f"its z and w differ in width ({z_dim} and {w_dim})": z_dim != w_dim,
    }
    if reasons := [reason for reason, applies in misfits.items() if applies]:
        raise ValueError(f"this generator does not fit rosinality's format: {'; '.join(reasons)}")

    # Many generators never reach their clamp, and then compute the same images without it.
    if config.conv_clamp is not None:
        unclamped = _probe(replace(config, conv_clamp=None), state)
        grey_levels = 127.5 * (_probe(config, state) - unclamped).abs().max().item()
        if not grey_levels <= 1:
            raise ValueError(
                "this generator does not fit rosinality's format, which has no clamp: without "
                f"its conv_clamp of {config.conv_clamp:g}, images change by up to "
                f"{grey_levels:.0f} grey levels"
            )


@torch.no_grad()
def _probe(config: GANConfig, state: dict[str, Tensor]) -> Tensor:
    """The images of four fixed latents."""
    z = torch.randn(4, config.latent, generator=torch.Generator().manual_seed(0))
    with torch.random.fork_rng(devices=[]):
        generator = Generator(config)
    generator.load_state_dict(state)
    return torch.cat([generator(one, noise="stored") for one in z.split(1)])
