"""What the StyleGAN2 importers share: inferring the architecture from the tensors' shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.optim.optimizer import StateDict

from ..checkpoint import Checkpoint
from ..ops.styled import blur_kernel
from ..settings import Settings
from ..spec import JsonObject
from ..stylegan2 import Discriminator, Generator
from ..stylegan2_config import GANConfig, level_widths
from .weights import Weights, count, imported

_MEAN_W_SAMPLES = 4096

# One network of a file: its weights, and the fields of GANConfig that their shapes cannot tell.
Network = tuple[Weights, Settings]


@dataclass(repr=False)
class ImportedGAN:
    """A foreign file in our terms. A part that the file lacks is None.

    `g`, `d` and `g_ema` load strictly into networks built from `config`.
    """

    config: GANConfig
    g: dict[str, Tensor] | None = None
    d: dict[str, Tensor] | None = None
    g_ema: dict[str, Tensor] | None = None
    g_optim: StateDict | None = None
    d_optim: StateDict | None = None
    ada_p: float | None = None
    mbstd: int | None = None  # also None if the whole batch was one group
    args: JsonObject = field(default_factory=dict)  # the flags of the run that wrote it
    data_path: str | None = None
    notes: list[str] = field(default_factory=list)  # what was filled in or left out

    def as_checkpoint(self) -> Checkpoint:
        parts = ("g", "d", "g_ema", "g_optim", "d_optim")
        state = {name: getattr(self, name) for name in parts if getattr(self, name) is not None}
        file = imported("gan", self.config, state, self.notes)
        file.data = {"path": self.data_path} if self.data_path else {}
        return file


def assemble(networks: Mapping[str, Network], multiplier: float | None = None) -> ImportedGAN:
    """Join whichever of g, d and g_ema the file has. Its own `multiplier` is used if it fits."""
    fields: Settings = {}
    try:
        for part, (weights, settings) in networks.items():
            found = _discriminator_fields(weights) if part == "d" else _generator_fields(weights)
            for name, value in (found | settings).items():
                if fields.setdefault(name, value) != value:
                    raise ValueError(f"the networks disagree: {name} is {value} and {fields[name]}")
        gan = ImportedGAN(_with_multiplier(GANConfig(**fields), multiplier))
        for part, (weights, _) in networks.items():
            state = weights.state_for(skeleton(part, gan.config), optional=("w_avg", ".noise"))
            if part != "d":
                gan.notes += [f"{part} {note}" for note in _fill_in(state, gan.config)]
            setattr(gan, part, state)
    except ValueError as error:
        raise ValueError(f"{part} is not a StyleGAN2 network: {error}") from None
    return gan


def skeleton(part: str, config: GANConfig) -> nn.Module:
    """The network with its names and shapes, but no values."""
    with torch.device("meta"):
        return Discriminator(config) if part == "d" else Generator(config)


def drop_blurs(tensors: dict[str, Tensor], suffix: str) -> bool:
    """Remove the stored blur kernels. Returns whether all were [1, 3, 3, 1], as ours is."""
    kernels = [tensors.pop(key).float() for key in list(tensors) if key.endswith(suffix)]
    return all(x.shape == (4, 4) and torch.allclose(x / x.sum(), blur_kernel()) for x in kernels)


def ada_probability(value: object) -> float:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(value, int | float) or not 0 <= value < math.inf:  # NVlabs' p has no cap
        raise ValueError("its ADA probability is not a number from 0 up")
    return float(value)


def _generator_fields(weights: Weights) -> Settings:
    n_level = count(weights.names, r"synthesis\.blocks\.(\d+)")
    n_class = _n_class(weights)
    w_dim, n_in = weights.shape("mapping.layers.0.weight", 2)
    convs = [f"synthesis.blocks.{level}.conv.weight" for level in range(n_level)]
    return {
        "size": tuple(side << n_level - 1 for side in weights.shape("synthesis.const", 2)),
        "channels": weights.shape("synthesis.blocks.0.to_image.weight", 4)[0],
        "latent": n_in - w_dim if n_class else n_in,
        "w_dim": w_dim,
        "n_mlp": count(weights.names, r"mapping\.layers\.(\d+)"),
        "n_class": n_class,
        "g_widths": tuple(weights.shape(key, 4)[0] for key in convs),
    }


def _discriminator_fields(weights: Weights) -> Settings:
    n_level = count(weights.names, r"blocks\.(\d+)") + 1
    convs = ["conv.weight", *(f"blocks.{level}.conv.weight" for level in range(1, n_level))]
    fields: Settings = {
        "channels": weights.shape(f"from_image.{n_level - 1}.weight", 4)[1],
        "n_class": _n_class(weights),
        "d_arch": "resnet" if n_level == 1 or "blocks.1.skip.weight" in weights else "plain",
        "d_widths": tuple(weights.shape(key, 4)[0] for key in convs),
    }
    if fields["n_class"]:
        fields["d_n_mlp"] = count(weights.names, r"mapping\.layers\.(\d+)")
    # The dense layer gives only the area of level 0. Any shape but 4x4 must come from a generator.
    if weights.shape("dense.weight", 2)[1] == 16 * fields["d_widths"][0]:
        fields["size"] = (2 << n_level, 2 << n_level)
    return fields


def _n_class(weights: Weights) -> int:
    return weights.shape("mapping.embed.weight", 2)[1] if "mapping.embed.weight" in weights else 0


def _with_multiplier(config: GANConfig, hint: float | None) -> GANConfig:
    """Express the widths by `channel_multiplier` and `channel_max`. List them only if needed."""
    widths = config.g_widths or config.d_widths
    hints = [hint] if isinstance(hint, int | float) and 0 < hint < 4096 else []
    candidates = [
        replace(config, channel_multiplier=multiplier, channel_max=max(widths))
        for multiplier in (*hints, 2, 1, widths[-1] * 2 ** (len(widths) - 1) / 4096)
    ]
    best = next((x for x in candidates if level_widths(x) == widths), candidates[-1])
    return replace(
        best,
        g_widths=() if best.g_widths == level_widths(best) else best.g_widths,
        d_widths=() if best.d_widths == level_widths(best) else best.d_widths,
    )


def _fill_in(state: dict[str, Tensor], config: GANConfig) -> list[str]:
    """Add the buffers that a generator may lack, from a fixed seed. Returns notes that say so."""
    notes = []
    with torch.device("meta"):
        generator = Generator(config)
    noises = {key: x for key, x in generator.named_buffers() if key.endswith(".noise")}
    if missing := [key for key in noises if key not in state]:
        random = torch.Generator().manual_seed(0)
        state |= {key: torch.randn(noises[key].shape, generator=random) for key in missing}
        notes.append("has no stored noise, so it was sampled from a fixed seed")
    if "w_avg" not in state:
        if config.n_class:
            raise ValueError("it is conditional, and lacks the mean w")
        generator.load_state_dict(state, strict=False, assign=True)
        z = torch.randn(_MEAN_W_SAMPLES, config.latent, generator=torch.Generator().manual_seed(0))
        state["w_avg"] = generator.mapping(z).mean(0).detach()
        notes.append(f"has no mean w, so it was averaged over {_MEAN_W_SAMPLES} latents")
    return notes
