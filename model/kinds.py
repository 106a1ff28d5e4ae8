"""The table of model kinds, and `load`, which opens a checkpoint of any of them."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .decoding import usual_labels
from .importers import read
from .magvit import MagViT, MagViTConfig
from .pixelsnail import PixelSNAIL, PriorConfig
from .stylegan2 import GANConfig, Generator
from .transformer import Transformer, TransformerConfig
from .vqvae import VQVAE, VQVAEConfig


class Kind(NamedTuple):
    config: Any  # a dataclass, whose fields a checkpoint keeps as its `architecture`
    network: Callable[[Any], nn.Module]  # takes that config
    state: str = "model"  # the network's name in `Run(...)`. Its EMA is preferred if there is one


KINDS = {
    "vqvae": Kind(VQVAEConfig, VQVAE),
    "magvit": Kind(MagViTConfig, MagViT),
    "pixelsnail": Kind(PriorConfig, lambda config: PixelSNAIL(config, dropout=0)),
    "transformer": Kind(TransformerConfig, Transformer),
    "gan": Kind(GANConfig, Generator, "g"),
}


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
    # A published file keeps its authors' mean.
    if isinstance(network, Generator) and not checkpoint.get("upstream"):
        network.recentre()  # ours followed the live mapping, not the averaged one
    return network, names


def _weights(saved: Any, keys: list[str]) -> dict[str, Tensor] | None:
    """The network's own tensors, also from inside a wrapper such as torch's AveragedModel."""
    for prefix in ("", "module.", "ema_model.") if isinstance(saved, dict) else ():
        weights = {
            key.removeprefix(prefix): x for key, x in saved.items() if str(key).startswith(prefix)
        }
        if weights.keys() == set(keys):
            return weights
    return None
