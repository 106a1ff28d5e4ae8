"""Reads any model file, ours or another project's, into our checkpoint format (docs/formats.md).

No code in a file is run. The importers are loaded only when a file is not ours.
"""

import argparse
import glob
import os
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from ..migrate import FORMAT, migrate

# The weights that a folder or a repository stands for, in order of preference.
_IN_FOLDER = (
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    *("model.safetensors", "pytorch_model.bin"),
)
# Lightning's .ckpt files name these beside the weights. An inert class takes the place of each.
_LIGHTNING_GLOBALS = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    *("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig"),
    *("omegaconf.base.ContainerMetadata", "omegaconf.base.Metadata", "omegaconf.nodes.AnyNode"),
    *("typing.Any", "collections.defaultdict", "builtins.dict", "builtins.list", "builtins.int"),
)


class _Inert:
    def __init__(self, *_: object) -> None:
        pass


def _torch_load(path: Path) -> Any:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if record := archive.testzip():  # torch writes checksums, but does not read them
                    raise zipfile.BadZipFile(f"wrong checksum in {record}")
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (EOFError, LookupError, RuntimeError, pickle.PickleError, zipfile.BadZipFile) as error:
        raise ValueError("it is damaged, holds Python objects, or is not a checkpoint") from error


def locate(path: str | os.PathLike[str]) -> Path:
    """The local file that `path` stands for. `hf://OWNER/NAME[/FILE]` is downloaded once."""
    if not os.fspath(path).startswith("hf://"):
        inside = (file for name in _IN_FOLDER if (file := Path(path, name)).is_file())
        return next(inside, Path(path))
    if not (match := re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?/?(.*)", os.fspath(path))):
        raise ValueError("write it as hf://OWNER/NAME or hf://OWNER/NAME/FILE.")
    from huggingface_hub import snapshot_download

    repo, revision, given = match[1], match[2], PurePosixPath(match[3])
    for name in [given] * bool(given.name) + [given / name for name in _IN_FOLDER]:
        beside = ["config.json", "*.yaml"] if name.suffix else []
        folder = PurePosixPath(glob.escape(str(name.parent)))
        wanted = [str(folder / x) for x in (glob.escape(name.name), *beside)]
        try:
            file = Path(snapshot_download(repo, revision=revision, allow_patterns=wanted), name)
        except Exception as error:  # of the hub's client, or of its HTTP library
            raise ValueError(f"it cannot be downloaded: {' '.join(str(error).split())}") from error
        if file.is_file():
            return file
    raise ValueError(f"no model is there. Name its file, as in hf://{repo}/FILE.pt")


def read(
    path: str | os.PathLike[str], unpack: Callable[[Path], Any] = _torch_load
) -> dict[str, Any]:
    """A file that cannot be used is a ValueError that names it. `unpack` opens torch's files."""
    if os.path.isdir(path) and locate(path).is_dir():
        raise ValueError(f"{path} is a folder. Give a .pt file from a run's checkpoint folder.")
    try:
        file = _read(locate(path), unpack)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except ModuleNotFoundError as error:
        package = {"yaml": "pyyaml"}.get(error.name or "", error.name)
        raise ValueError(
            f"{path} needs a package. Install it with: pip install {package}"
        ) from error
    file["path"] = os.fspath(path)
    if "tokenizer" in file:  # a weights-only file holds its own
        file["tokenizer"]["path"] = file["data"]["tokenizer"]["path"] = file["path"]
    return file | {"notes": [f"{path}: {note}" for note in file.get("notes", [])]}


def _read(path: Path, unpack: Callable[[Path], Any]) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix == ".pkl":
        from .nvlabs import from_nvlabs

        return from_nvlabs(path).as_checkpoint()
    if suffix == ".safetensors":
        from .portable import read_safetensors

        content = read_safetensors(path)
    else:
        names = _LIGHTNING_GLOBALS if suffix == ".ckpt" else ()
        with torch.serialization.safe_globals([(_Inert, name) for name in names]):
            content = unpack(path)
    if isinstance(content, dict) and isinstance(content.get("format"), int) and "kind" in content:
        if content["format"] > FORMAT:
            raise ValueError("it was written by a newer Lockstep. Update this one.")
        return migrate(content)

    from . import llamagen, pixelsnail, rosinality, vqgan, vqvae

    for importer in (vqvae, pixelsnail, rosinality, vqgan, llamagen):
        if isinstance(content, dict) and importer.matches(content):
            return importer.convert(content, path)
    raise ValueError(
        "it is neither a Lockstep checkpoint nor a format in docs/published.md or docs/upstream.md."
    )
