"""Reads any model file, ours or another project's, into our checkpoint format (docs/formats.md).

No code in a file is run. The importers are loaded only when a file is not ours.
"""

import glob
import importlib
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import torch

from ..checkpoint import Checkpoint

# The weights that a folder or a repository stands for, in order of preference.
_IN_FOLDER = (
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    *("diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.fp16.bin"),
    *("model.safetensors", "pytorch_model.bin"),
)
# Lightning's .ckpt files name these beside the weights. An inert class takes the place of each.
_LIGHTNING_GLOBALS = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    *("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig"),
    *("omegaconf.base.ContainerMetadata", "omegaconf.base.Metadata", "omegaconf.nodes.AnyNode"),
    *("typing.Any", "collections.defaultdict", "builtins.dict", "builtins.list", "builtins.int"),
)


# The one reader of torch's files. The installed package has it as lockstep.distributed.
_files = importlib.import_module(__name__.replace("model.importers", "distributed.checkpoint"))


class _Inert:
    def __init__(self, *_: object) -> None:
        pass


def _in_folder(folder: Path) -> Path:
    """A run's newest checkpoint, or the weights of a published model."""
    saved = [
        x for x in (*folder.glob("checkpoint/*.pt"), *folder.glob("*.pt")) if x.stem.isdecimal()
    ]
    if saved:
        return max(saved, key=lambda file: int(file.stem))
    if (folder / "model_index.json").is_file():  # a pipeline of diffusers
        folder = folder / "transformer"
    for name in _IN_FOLDER:
        if (folder / name).is_file():
            return folder / name
    raise ValueError(
        "it is a folder with no checkpoint in it. Give a model's file, or a run folder."
    )


def locate(path: str | os.PathLike[str]) -> Path:
    """The local file that `path` stands for. `hf://OWNER/NAME[/FILE]` is downloaded once."""
    if not os.fspath(path).startswith("hf://"):
        return _in_folder(Path(path)) if os.path.isdir(path) else Path(path)
    if not (match := re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?/?(.*)", os.fspath(path))):
        raise ValueError("write it as hf://OWNER/NAME or hf://OWNER/NAME/FILE.")
    from huggingface_hub import snapshot_download

    repo = match[1]
    revision = match[2]
    given = PurePosixPath(match[3])
    names = [given / name for name in (*_IN_FOLDER, *(f"transformer/{x}" for x in _IN_FOLDER))]
    for name in [given, *names] if given.name else names:
        beside = ["config.json", "*.yaml", "latents_stats.pt"] if name.suffix else []
        folder = PurePosixPath(glob.escape(str(name.parent)))
        wanted = [str(folder / x) for x in (glob.escape(name.name), *beside)]
        if name.parent.name == "transformer":  # of a pipeline
            wanted += [
                str(folder.parent / x)
                for x in ("scheduler/*", "vae/config.json", f"vae/{name.name}")
            ]
        try:
            file = Path(snapshot_download(repo, revision=revision, allow_patterns=wanted), name)
        except Exception as error:  # of the hub's client, or of its HTTP library
            raise ValueError(f"it cannot be downloaded: {' '.join(str(error).split())}") from error
        if file.is_file():
            return file
    raise ValueError(f"no model is there. Name its file, as in hf://{repo}/FILE.pt")


def read(path: str | os.PathLike[str], settings: Mapping[str, object] = {}) -> Checkpoint:
    """A file that cannot be used is a ValueError that names it.

    `settings` may tell an importer what the file does not.
    """
    try:
        located = locate(path)
        file = _read(located, settings)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except _files.CheckpointError as error:
        raise ValueError(error) from error
    except ModuleNotFoundError as error:
        package = {"yaml": "pyyaml"}.get(error.name or "", error.name)
        raise ValueError(
            f"{path} needs a package. Install it with: pip install {package}"
        ) from error
    file.path = os.fspath(path)
    if located.stem.isdecimal() and os.path.isdir(path):
        file.path = str(located)
        file.notes.append(f"its newest checkpoint is {located}")
    if file.tokenizer:
        file.tokenizer.path = file.path
    file.notes = [f"{path}: {note}" for note in file.notes]
    return file


def _read(path: Path, settings: Mapping[str, object]) -> Checkpoint:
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
            content = _files.load_checkpoint(path)
    if isinstance(content, dict) and isinstance(content.get("format"), int) and "kind" in content:
        return Checkpoint.from_dict(content)

    from . import diffusion, llamagen, pixelsnail, rosinality, vqgan, vqvae

    for importer in (vqvae, pixelsnail, rosinality, vqgan, llamagen, diffusion):
        if isinstance(content, dict) and importer.matches(content):
            if importer in (vqgan, diffusion):
                return importer.convert(content, path, settings)
            return importer.convert(content, path)
    raise ValueError(
        "it is neither a Lockstep checkpoint nor a format in docs/published.md or docs/upstream.md."
    )
