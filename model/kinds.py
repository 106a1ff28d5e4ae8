"""The model registry `KINDS`, and `load`, which opens a checkpoint of any model in it."""

import os
import re
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .decoding import usual_labels
from .importers import read
from .magvit import MagViT, MagViTConfig
from .migrate import FORMAT
from .pixelsnail import PixelSNAIL, PriorConfig
from .stylegan2 import GANConfig, Generator
from .transformer import Transformer
from .transformer_config import TransformerConfig
from .vqgan import VQGAN, VQGANConfig
from .vqvae import VQVAE, VQVAEConfig


class Kind(NamedTuple):
    config: Any  # a dataclass, whose fields a checkpoint keeps as its `architecture`
    network: Callable[[Any], nn.Module]  # takes that config
    state: str = "model"  # the network's name in `Run(...)`. Its EMA is preferred if there is one


KINDS = {
    "vqvae": Kind(VQVAEConfig, VQVAE),
    "vqgan": Kind(VQGANConfig, VQGAN),
    "magvit": Kind(MagViTConfig, MagViT),
    "pixelsnail": Kind(PriorConfig, lambda config: PixelSNAIL(config, dropout=0)),
    "transformer": Kind(TransformerConfig, Transformer),
    "gan": Kind(GANConfig, Generator, "g"),
}

# The training flags that sampling and scoring read. None of them can hold a path or a secret.
_PUBLIC_FLAGS = (
    *("crop", "resample", "range", "raw_pixels"),
    *("frames", "frame_stride", "fps", "label_dropout"),
)


def load(path: str | os.PathLike[str], state: str | None = None, **changes: Any) -> Any:
    """The network in any checkpoint, ours or upstream's, on the CPU and as `sample.py` uses it.

    `state` names the saved weights to take; the default is the EMA, if the file has one. `changes`
    replace entries of the architecture, such as `size`. An unusable file raises ValueError.
    """
    return build(read(path), state, **changes)[0]


def is_average(name: str) -> bool:
    return bool(re.search(r"(^|[^a-z])(ema|swa|avg|average)", name.lower()))


def build(
    checkpoint: dict[str, Any], state: str | None = None, **changes: Any
) -> tuple[Any, list[str]]:
    """The network, and the names of the saved states that fit it, first the one that it holds."""
    path, saved = checkpoint["path"], checkpoint["state"]
    if not (kind := KINDS.get(checkpoint["kind"])):
        raise ValueError(
            f"{path} holds a {checkpoint['kind']} model, which model/kinds.py does not list. Add a "
            "row there, or give --kinds FILE with the Python file that adds it (docs/editing.md)."
        )
    settings = checkpoint["architecture"] | getattr(kind.config, "__dataclass_fields__", {})
    if unknown := sorted(changes.keys() - settings.keys()):
        raise ValueError(f"{path} has no setting `{unknown[0]}`. It has {', '.join(settings)}.")
    try:
        # Opening a file leaves the caller's random numbers as they were.
        with torch.random.fork_rng(devices=[]):
            network = kind.network(kind.config(**checkpoint["architecture"] | changes))
        keys = list(network.state_dict())
        fitting = {name: weights for name in saved if (weights := _weights(saved[name], keys))}
        names = sorted(
            fitting, key=lambda name: (name != state, not is_average(name), name != kind.state)
        )
        chosen = state or (names[0] if names else kind.state)
        if chosen not in saved or (names and chosen not in names):
            has = (
                f"Its network is saved as {' and '.join(names)}"
                if names
                else f"It has {', '.join(saved)}"
            )
            raise ValueError(f"it holds no such network as `{chosen}`. {has}.")
        network.load_state_dict(fitting.get(chosen, saved[chosen]))
    except (RuntimeError, TypeError) as error:
        if "can't allocate memory" in str(error):
            raise
        raise ValueError(
            f"{path} does not fit the network in model/. Use the code that trained it. {error}"
        ) from error
    except ValueError as error:
        about_change = str(error).partition(" ")[0] in changes
        raise (error if about_change else ValueError(f"{path}: {error}")) from None
    network.eval().requires_grad_(False)
    if (usual := usual_labels(checkpoint.get("data", {}))) is not None:
        network.usual_labels = usual
    # A published file keeps its authors' mean w, and so does one without the labels to redo it.
    final = checkpoint.get("upstream") or checkpoint.get("data", {}).get("vectors_omitted")
    if isinstance(network, Generator) and not final:
        network.recentre()  # the stored mean w tracked the non-EMA mapping network
    return network, names


def weights_only(network: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of just this network, to share. It has no path, and nothing of any sample."""
    config, kind = getattr(network, "config", None), checkpoint["kind"]
    flags, data = checkpoint.get("flags", {}), checkpoint.get("data", {})
    public = {key: data[key] for key in ("classes", "used") if key in data}
    if vectors := data.get("vectors"):  # they are samples' own, so only their length is kept
        public |= {"vectors": [[0.0] * len(vectors[0])], "vectors_omitted": True}
    if made_by := data.get("tokenizer"):
        public["tokenizer"] = {x: made_by[x] for x in ("id", "kind", "size") if x in made_by}
    weights = {key: tensor.cpu() for key, tensor in network.state_dict().items()}
    return {
        "format": FORMAT,
        "kind": kind,
        "step": None,
        "upstream": kind == "gan" and checkpoint.get("upstream", False),  # to keep its mean w
        "architecture": asdict(network.config)
        if is_dataclass(config)
        else checkpoint["architecture"],
        "flags": {name: flags[name] for name in _PUBLIC_FLAGS if name in flags},
        "data": public,
        "state": {KINDS[kind].state: weights},
    }


def _weights(saved: Any, keys: list[str]) -> dict[str, Tensor] | None:
    """The network's own tensors, also from inside a wrapper such as torch's AveragedModel."""
    for prefix in ("", "module.", "ema_model.") if isinstance(saved, dict) else ():
        weights = {
            key.removeprefix(prefix): x for key, x in saved.items() if str(key).startswith(prefix)
        }
        if weights.keys() == set(keys):
            return weights
    return None
