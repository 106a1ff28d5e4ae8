"""Opens any model file, ours or upstream's, as a dict in our format (docs/formats.md)."""

import hashlib
import os
from collections.abc import Collection, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import distributed as dist
from errors import UserError, blame
from model import (
    VQVAE,
    AdaptiveP,
    GANConfig,
    Generator,
    MagViT,
    MagViTConfig,
    PixelSNAIL,
    PriorConfig,
    VQVAEConfig,
    mean_w,
)
from model._pixelsnail_upstream import import_upstream_prior, is_upstream_prior
from model._stylegan2_import import ImportedGAN
from model._stylegan2_nvlabs import from_nvlabs
from model._stylegan2_rosinality import from_rosinality, is_rosinality
from model._vqvae_upstream import import_vqvae, is_upstream_vqvae

__all__ = ["build_generator", "build_magvit", "build_prior", "build_vqvae", "open_checkpoint", "tokenizer_id"]

_FORMAT = 1
_Module = TypeVar("_Module", bound=nn.Module)
_Config = TypeVar("_Config")

# Rosinality's training flags that mean the same here. Its `ada_every` is not one: upstream ignores it.
_GAN_FLAGS = (
    *("iter", "batch", "n_sample", "lr", "r1", "path_regularize", "path_batch_shrink", "d_reg_every", "g_reg_every"),
    *("mixing", "augment", "augment_p", "ada_target", "ada_length"),
)


def open_checkpoint(path: str | os.PathLike[str], kind: str | Collection[str] | None = None) -> dict[str, Any]:
    """The file's `kind`, `architecture`, `state` and `flags`; and its `step`, which is None if it cannot resume."""
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder. Give one of the .pt files in a run's checkpoint folder.")
    file = _read(Path(path))
    if file["format"] > _FORMAT:
        raise UserError(f"{path} was written by a newer Lockstep, in format {file['format']}. Update this one.")
    if kind is not None and file["kind"] not in (kinds := [kind] if isinstance(kind, str) else kind):
        raise UserError(f"{path} holds a {file['kind']} model, and a {' or '.join(kinds)} is needed here.")
    if file["kind"] == "gan":  # either generator stands in for the other
        for lacking, other in (("g", "g_ema"), ("g_ema", "g")):
            if lacking not in file["state"] and other in file["state"]:
                file["state"][lacking] = file["state"][other]
    return {**file, "path": os.fspath(path)}


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".pkl":
        try:
            return _from_gan(from_nvlabs(path), path)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {path}: {error.strerror}" if isinstance(error, OSError) else error) from error
    file = dist.load_checkpoint(path)
    if isinstance(file, dict) and isinstance(file.get("format"), int) and "kind" in file:
        return file
    with blame(path):
        if is_upstream_vqvae(file):
            return _imported("vqvae", *import_vqvae(file))
        if is_upstream_prior(file):
            return _imported("pixelsnail", *import_upstream_prior(file))
        if is_rosinality(file):
            return _from_gan(from_rosinality(file), path)
    raise UserError(f"{path} is neither a Lockstep checkpoint nor one of the upstream files in docs/upstream.md.")


def _imported(kind: str, config: Any, weights: dict[str, Any]) -> dict[str, Any]:
    header = {"format": _FORMAT, "kind": kind, "upstream": True, "step": None, "flags": {}}
    return header | {"architecture": asdict(config), "state": {"model": weights}}


def _from_gan(gan: ImportedGAN, path: Path) -> dict[str, Any]:
    parts = ("g", "d", "g_ema", "g_optim", "d_optim")
    state = {name: getattr(gan, name) for name in parts if getattr(gan, name) is not None}
    file = _imported("gan", gan.config, {}) | {"state": state, "notes": [f"{path}: {note}" for note in gan.notes]}
    if len(state) == len(parts):
        flags = {name: gan.args[name] for name in _GAN_FLAGS if isinstance(gan.args.get(name), int | float)}
        step = int(path.stem) if path.stem.isdecimal() else 0  # upstream keeps it in the name alone
        file |= {"step": step, "images": step * flags.get("batch", 16), "flags": flags}
        if "batch" in flags:
            file["on_resume"] = f"{path}: its --batch {flags['batch']} was for each GPU. Here it is for all together."
        state["ada"] = AdaptiveP(min(gan.ada_p or 0, 1)).state_dict()
    return file


def _misfit(checkpoint: dict[str, Any], error: Exception) -> UserError:
    return UserError(f"{checkpoint['path']} does not fit the network in model/. Use the code that trained it. {error}")


def _config(kind: type[_Config], checkpoint: dict[str, Any], **changes: Any) -> _Config:
    try:
        with blame(None if changes else checkpoint["path"]):
            return kind(**checkpoint["architecture"] | changes)
    except TypeError as error:
        raise _misfit(checkpoint, error) from error


def _load_weights(module: _Module, checkpoint: dict[str, Any], name: str) -> _Module:
    try:
        module.load_state_dict(checkpoint["state"][name])
    except (KeyError, RuntimeError) as error:
        raise _misfit(checkpoint, error) from error
    return module.eval().requires_grad_(False)


def build_vqvae(checkpoint: dict[str, Any], **changes: Any) -> VQVAE:
    """The trained network, on the CPU. `changes` replace entries of the architecture, such as `size`."""
    config = _config(VQVAEConfig, checkpoint, **changes)
    with torch.random.fork_rng(devices=[]):  # or a prior's first weights would depend on whether it has --vqvae
        return _load_weights(VQVAE(config), checkpoint, "model")


def build_magvit(checkpoint: dict[str, Any], **changes: Any) -> MagViT:
    """The averaged network, on the CPU. `changes` replace entries of the architecture, such as `size`."""
    return _load_weights(MagViT(_config(MagViTConfig, checkpoint, **changes)), checkpoint, "ema")


def build_prior(checkpoint: dict[str, Any]) -> PixelSNAIL:
    """The trained network, on the CPU."""
    return _load_weights(PixelSNAIL(_config(PriorConfig, checkpoint), dropout=0), checkpoint, "model")


def build_generator(checkpoint: dict[str, Any]) -> Generator:
    """The averaged generator, on the CPU."""
    if "g_ema" not in checkpoint["state"]:
        raise UserError(f"{checkpoint['path']} holds no generator. It can serve --finetune, for the discriminator.")
    generator = _load_weights(Generator(_config(GANConfig, checkpoint)), checkpoint, "g_ema")
    if not checkpoint.get("upstream"):  # the stored mean follows the live mapping, not the averaged one
        generator.w_avg.copy_(mean_w(generator))
    return generator


def tokenizer_id(tokenizer: nn.Module) -> str:
    """Codes, and the priors trained on them, belong to the tokenizer with these very weights."""
    return _digest(tensor for _, tensor in sorted(tokenizer.state_dict().items()))


def _digest(tensors: Iterable[Tensor]) -> str:
    """Tells these values from any others."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.detach().cpu().numpy().tobytes())
    return total.hexdigest()[:16]
