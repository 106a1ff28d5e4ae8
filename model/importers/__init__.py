"""Reads any model file, ours or upstream's, as a dict in our format (docs/formats.md). No file's code is run."""

import argparse
import os
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..augment import AdaptiveP
from .nvlabs import from_nvlabs
from .pixelsnail import import_upstream_prior, is_upstream_prior
from .rosinality import from_rosinality, is_rosinality
from .stylegan2 import ImportedGAN
from .vqvae import import_vqvae, is_upstream_vqvae

FORMAT = 1

# Rosinality's training flags that mean the same here. Its `ada_every` is not one: upstream ignores it.
_GAN_FLAGS = (
    *(
        "iter",
        "batch",
        "n_sample",
        "lr",
        "r1",
        "path_regularize",
        "path_batch_shrink",
        "d_reg_every",
        "g_reg_every",
    ),
    *("mixing", "augment", "augment_p", "ada_target", "ada_length"),
)

# How to tell each file that torch saved, and how to convert it.
_IMPORTERS: list[tuple[Callable[[Any], bool], Callable[[Any, Path], dict[str, Any]]]] = [
    (
        lambda file: (
            isinstance(file, dict) and isinstance(file.get("format"), int) and "kind" in file
        ),
        lambda x, _: x,
    ),
    (is_upstream_vqvae, lambda file, path: _from_vqvae(file, path)),
    (is_upstream_prior, lambda file, _: _imported("pixelsnail", *import_upstream_prior(file))),
    (is_rosinality, lambda file, path: _from_gan(from_rosinality(file), path)),
]


def _unpack(path: Path) -> Any:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if record := archive.testzip():  # torch writes checksums, but does not read them
                    raise zipfile.BadZipFile(f"wrong checksum in {record}")
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (
        EOFError,
        LookupError,
        RuntimeError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
    ) as error:
        raise ValueError(
            f"{path} is damaged, holds Python objects, or is not a checkpoint"
        ) from error


def read(path: str | os.PathLike[str], unpack: Callable[[Path], Any] = _unpack) -> dict[str, Any]:
    """What is wrong with the file comes as a ValueError that names it."""
    if os.path.isdir(path):
        raise ValueError(
            f"{path} is a folder. Give one of the .pt files in a run's checkpoint folder."
        )
    if Path(path).suffix.lower() == ".pkl":
        return _from_gan(from_nvlabs(path), Path(path)) | {"path": os.fspath(path)}
    content = unpack(Path(path))
    if not (
        convert := next((convert for matches, convert in _IMPORTERS if matches(content)), None)
    ):
        raise ValueError(
            f"{path} is neither a Lockstep checkpoint nor one of the upstream files in docs/upstream.md."
        )
    try:
        file = convert(content, Path(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if file["format"] > FORMAT:
        raise ValueError(
            f"{path} was written by a newer Lockstep, in format {file['format']}. Update this one."
        )
    return file | {"path": os.fspath(path)}


def _imported(kind: str, config: Any, weights: dict[str, Any]) -> dict[str, Any]:
    header = {"format": FORMAT, "kind": kind, "upstream": True, "step": None, "flags": {}}
    return header | {"architecture": asdict(config), "state": {"model": weights}}


def _from_vqvae(content: Any, path: Path) -> dict[str, Any]:
    note = (
        f"{path} is in torch's format from before July 2020, and upstream changed its residual block in January 2021. "
        "So it most likely needs --old_relu."
    )
    return _imported("vqvae", *import_vqvae(content)) | {
        "notes": [] if zipfile.is_zipfile(path) else [note]
    }


def _from_gan(gan: ImportedGAN, path: Path) -> dict[str, Any]:
    parts = ("g", "d", "g_ema", "g_optim", "d_optim")
    state = {name: getattr(gan, name) for name in parts if getattr(gan, name) is not None}
    file = _imported("gan", gan.config, {}) | {
        "state": state,
        "notes": [f"{path}: {note}" for note in gan.notes],
    }
    file |= {"data": {"path": gan.data_path}} if gan.data_path else {}
    if len(state) == len(parts):
        flags = {
            name: gan.args[name]
            for name in _GAN_FLAGS
            if isinstance(gan.args.get(name), int | float)
        }
        step = int(path.stem) if path.stem.isdecimal() else 0  # upstream keeps it in the name alone
        file |= {"step": step, "images": step * flags.get("batch", 16), "flags": flags}
        if "batch" in flags:
            file["on_resume"] = (
                f"{path}: its --batch {flags['batch']} was for each GPU. Here it is for all together."
            )
        state["ada"] = AdaptiveP(min(gan.ada_p or 0, 1)).state_dict()
    return file
