"""The model registry `KINDS`, and `load`, which opens a checkpoint of any model in it."""

import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import exporters
from .checkpoint import Checkpoint
from .decoding import default_labels
from .diffusion import Diffusion
from .diffusion_config import DiffusionConfig
from .magvit import MagViT, MagViTConfig
from .pixelsnail import PixelSNAIL, PriorConfig
from .pixelsnail_sampler import PriorPair
from .settings import SettingError
from .stylegan2 import GANConfig, Generator
from .transformer import Transformer
from .transformer_config import TransformerConfig
from .vqgan import VQGAN, VQGANConfig
from .vqvae import VQVAE, VQVAEConfig


@dataclass(frozen=True)
class Kind:
    """What a model is and what it can do (docs/editing.md).

    A `Tokenizer` also reconstructs, and a network with `generate` generates. Both are scored.
    """

    config: Callable[..., Any]  # a dataclass, whose fields a checkpoint keeps as `architecture`
    network: Callable[[Any], nn.Module]  # takes that config
    state: str = "model"  # the network's name in `Run(...)`
    ema: str = "ema"  # and that of its EMA, which is preferred
    # Each is a function, or the name of one in `sampling.MODES` or in `metrics.models.SCORES`.
    modes: Sequence[str | Callable[..., Any]] = ()
    scores: Sequence[str | Callable[..., Any]] = ()
    score_options: Mapping[str, Any] = field(default_factory=dict)  # for `generate`, when scoring
    exports: Mapping[str, Callable[..., str]] = field(default_factory=dict)  # by OUT's extension
    on_load: Callable[[Any, Checkpoint], None] | None = None  # finishes a network that is opened


def _recentre(generator: Generator, file: Checkpoint) -> None:
    """The stored mean w tracked the non-EMA mapping network, so it is computed again."""
    labels_are_lost = file.spec.vectors and not file.data.get("vectors")
    if not (file.upstream or labels_are_lost):  # a published file keeps its authors' mean
        generator.recentre()


def _note_grids(network: Transformer, file: Checkpoint) -> None:
    """An upstream file has no grid until the user gives it."""
    file.spec = replace(file.spec, grids=dict(zip(network.config.levels, network.config.grids)))


KINDS = {
    "vqvae": Kind(VQVAEConfig, VQVAE, exports={".pt": exporters.rosinality_vqvae}),
    "vqgan": Kind(VQGANConfig, VQGAN, exports={"": exporters.diffusers}),
    "magvit": Kind(MagViTConfig, MagViT),
    "pixelsnail": Kind(PriorConfig, PixelSNAIL, modes=["one_prior"], scores=["stored_codes"]),
    "priors": Kind(dict, PriorPair, modes=["both_priors"], scores=["bits_per_code"]),
    "transformer": Kind(
        TransformerConfig,
        Transformer,
        modes=["inpaint", "predict", "extend"],
        scores=["bits_per_code"],
        on_load=_note_grids,
    ),
    "diffusion": Kind(DiffusionConfig, Diffusion, modes=["inpaint", "predict", "extend", "vary"]),
    "gan": Kind(
        GANConfig,
        Generator,
        state="g",
        ema="g_ema",
        modes=["mix_styles", "edit", "from_latents", "from_seeds"],
        scores=["path_length"],
        score_options={"noise": "random"},  # as in published FIDs
        exports={".pt": exporters.rosinality_gan, ".pkl": exporters.nvlabs},
        on_load=_recentre,
    ),
}


def load(path: str | os.PathLike[str], state: str | None = None, **settings: Any) -> Any:
    """The network in any checkpoint, ours or upstream's, on the CPU and as `sample.py` uses it.

    `state` names the saved weights to take; the default is the EMA, if the file has one.
    `settings` replace entries of the architecture, such as `size`, or give what an upstream file
    does not record. An unusable file raises ValueError.
    """
    from .importers import read

    return build(read(path, settings), state, **settings)[0]


def kind_of(file: Checkpoint) -> Kind:
    if file.kind not in KINDS:
        raise ValueError(
            f"{file.path} holds a {file.kind} model, which model/kinds.py does not list. Add a "
            "row there, or give --kinds FILE with the Python file that adds it (docs/editing.md)."
        )
    return KINDS[file.kind]


def keywords(function: Callable[..., Any], skip: int = 0) -> dict[str, inspect.Parameter]:
    """The named parameters of `function`, after the first `skip`."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return {x.name: x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}


def sampling_options(network: nn.Module) -> dict[str, Any]:
    """The keywords of `generate` after the seeds and the labels, with their defaults.

    If they depend on the config, the network lists them in its `sampling_options`.
    """
    if hasattr(network, "sampling_options"):
        return dict(network.sampling_options)  # type: ignore[arg-type]
    if not callable(generate := getattr(network, "generate", None)):
        return {}
    return {name: x.default for name, x in keywords(generate, 2).items()}


class _WithoutInitialisation(TorchFunctionMode):
    """Skips the random filling of parameters, which takes longer than loading them."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter) and func.__name__.endswith(("uniform_", "normal_")):
            return target
        return func(*args, **kwargs or {})


def build(file: Checkpoint, state: str | None = None, **changes: Any) -> tuple[Any, list[str]]:
    """The network, and the names of the saved states that fit it, first the one that it holds."""
    kind = kind_of(file)
    known = file.architecture | getattr(kind.config, "__dataclass_fields__", {})
    if unknown := sorted(changes.keys() - known.keys()):
        raise ValueError(f"{file.path} has no setting `{unknown[0]}`. It has {', '.join(known)}.")
    try:
        # Opening a file leaves the caller's random numbers as they were.
        with torch.random.fork_rng(devices=[]), _WithoutInitialisation():
            network = kind.network(kind.config(**file.architecture | changes))
        names = _load_weights(network, kind, file.state, state)
    except (RuntimeError, TypeError) as error:
        if "can't allocate memory" in str(error):
            raise
        raise ValueError(
            f"{file.path} does not fit the network in model/. Use the code that trained it. {error}"
        ) from error
    except ValueError as error:
        if isinstance(error, SettingError) and error.setting in changes:
            raise
        raise ValueError(f"{file.path}: {error}") from None

    network.eval().requires_grad_(False)
    if (labels := default_labels(file.spec, file.data.get("vectors"))) is not None:
        network.default_labels = labels
    if kind.on_load:
        kind.on_load(network, file)
    return network, names


def _load_weights(
    network: nn.Module, kind: Kind, saved: dict[str, Any], wanted: str | None
) -> list[str]:
    keys = set(network.state_dict())
    fitting = {name: weights for name in saved if (weights := _weights(saved[name], keys))}
    # The manual promises that a name such as `model_ema` also marks an EMA.
    averages = [
        name for name in fitting if re.search(r"(^|[^a-z])(ema|swa|avg|average)", name.lower())
    ]
    names = [x for x in dict.fromkeys([kind.ema, *averages, kind.state, *fitting]) if x in fitting]
    chosen = wanted or (names[0] if names else kind.state)
    if names and chosen not in names:
        raise ValueError(
            f"it holds no such network as `{chosen}`. Its network is saved as "
            f"{' and '.join(names)}."
        )
    if chosen not in saved:
        raise ValueError(f"it holds no such network as `{chosen}`. It has {', '.join(saved)}.")
    network.load_state_dict(fitting.get(chosen, saved[chosen]))
    return list(dict.fromkeys([chosen, *names]))


def _weights(saved: Any, keys: set[str]) -> dict[str, Tensor] | None:
    """The network's own tensors, also from inside a wrapper such as torch's AveragedModel."""
    if not isinstance(saved, dict):
        return None
    for prefix in ("", "module.", "ema_model."):
        weights = {k.removeprefix(prefix): x for k, x in saved.items() if str(k).startswith(prefix)}
        if weights.keys() == keys:
            return weights
    return None


def config_of(network: nn.Module, kind: Kind | None) -> dict[str, Any] | None:
    """The fields of the config that `network` keeps as an attribute, if it keeps one."""
    for name, value in vars(network).items():
        if is_dataclass(value) and (type(value) is kind.config if kind else name == "config"):
            return asdict(value)  # type: ignore[arg-type]
    return None


def weights_only(network: nn.Module, file: Checkpoint, name: str | None = None) -> Checkpoint:
    """A file of just this network, to share. It samples as `file` does."""
    kind = kind_of(file)
    weights = {key: tensor.cpu() for key, tensor in network.state_dict().items()}
    current = replace(file, architecture=config_of(network, kind) or file.architecture)
    shared = current.shared(name or kind.state, weights)
    shared.upstream = file.upstream and kind.on_load is not None  # so that it does the same again
    return shared
