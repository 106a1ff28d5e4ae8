"""Reads and writes .safetensors files, including our weights-only format (docs/published.md)."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.optim.optimizer import StateDict

from ..checkpoint import Checkpoint
from ..spec import JsonObject, as_tuples

_KEY = "lockstep"  # in the metadata: the checkpoint as JSON, without its tensors


def write_safetensors(checkpoint: Checkpoint, path: Path) -> None:
    """Write what `weights_only` returns, and the tokenizer that it may hold."""
    file = checkpoint.as_dict()
    tensors: dict[str, Tensor] = {}

    def without_tensors(part: StateDict, prefix: str) -> JsonObject:
        ((name, weights),) = part["state"].items()
        tensors.update({prefix + key: x.contiguous().clone() for key, x in weights.items()})
        return part | {"state": name}

    header = without_tensors(file, "model.")
    if "tokenizer" in file:
        header["tokenizer"] = without_tensors(file["tokenizer"], "tokenizer.")
    path.touch()
    mode = path.stat().st_mode  # the library makes a file that only its owner can read
    save_file(tensors, path, {_KEY: json.dumps(header), "format": "pt"})
    path.chmod(mode)


def read_safetensors(path: Path) -> StateDict:
    """One of our files as a checkpoint, or anyone else's as a state dict."""
    path.open("rb").close()  # an OSError with the reason, which the library's lacks
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get(_KEY)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"it is damaged, or is not a safetensors file ({error})") from error
    if header is None:
        return tensors

    def with_tensors(part: JsonObject, prefix: str) -> StateDict:
        own = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
        architecture = as_tuples(part["architecture"])
        return part | {"architecture": architecture, "state": {part["state"]: own}}

    checkpoint = with_tensors(json.loads(header), "model.")
    if "tokenizer" in checkpoint:
        checkpoint["tokenizer"] = with_tensors(checkpoint["tokenizer"], "tokenizer.")
    return checkpoint
