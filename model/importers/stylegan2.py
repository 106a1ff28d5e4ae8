"""What all importers share: the architecture is read from the shapes, and the tensors are checked against it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..ops.styled import blur_kernel
from ..stylegan2 import Discriminator, Generator
from ..stylegan2_config import GANConfig, level_widths
from .stylegan2_keys import count

_MEAN_W_SAMPLES = 4096


@dataclass
class ImportedGAN:
    """What a foreign file held, in our terms. A part that it lacked is None.

    `g`, `d` and `g_ema` load strictly into networks built from `config`, and `g_optim` and `d_optim` into
    `Adam(network.parameters())`.
    """

    config: GANConfig
    g: dict[str, Tensor] | None = field(default=None, repr=False)
    d: dict[str, Tensor] | None = field(default=None, repr=False)
    g_ema: dict[str, Tensor] | None = field(default=None, repr=False)
    g_optim: dict[str, Any] | None = field(default=None, repr=False)
    d_optim: dict[str, Any] | None = field(default=None, repr=False)
    ada_p: float | None = None
    mbstd: int | None = None  # also None where the whole batch was one group
    args: dict[str, Any] = field(default_factory=dict)  # the flags of the run that wrote it
    data_path: str | None = None  # where that run found its data
    notes: list[str] = field(default_factory=list)  # what was made up or left out, to tell the user


@dataclass
class Foreign:
    """One network of a file."""

    tensors: dict[str, Tensor]  # under their keys, with the axes in our order
    table: dict[str, str]  # our keys to theirs
    settings: dict[str, Any] = field(
        default_factory=dict
    )  # the fields of GANConfig that shapes cannot tell

    def __contains__(self, key: str) -> bool:
        return self.table.get(key) in self.tensors

    def shape(self, key: str, ndim: int) -> tuple[int, ...]:
        """The last axes of the tensor that we call `key`."""
        if key not in self:
            raise ValueError(f"it lacks {self.table.get(key, key)}")
        shape = self.tensors[self.table[key]].shape
        if len(shape) < ndim or 0 in shape:
            raise ValueError(
                f"{self.table[key]} has the shape {list(shape)}, which cannot be right"
            )
        return tuple(shape[-ndim:])


def assemble(networks: Mapping[str, Foreign], multiplier: float | None = None) -> ImportedGAN:
    """Joins whichever of g, d and g_ema there are. `multiplier` is the file's own word for it, used if it fits."""
    fields: dict[str, Any] = {}
    for part, network in networks.items():
        try:
            found = (_discriminator_fields if part == "d" else _generator_fields)(
                network
            ) | network.settings
        except ValueError as error:
            raise ValueError(f"{part} is not a whole StyleGAN2 network: {error}") from None
        for name, value in found.items():
            if fields.setdefault(name, value) != value:
                raise ValueError(
                    f"its networks disagree: {name} is {fields[name]}, but {value} in {part}"
                )

    gan = ImportedGAN(_with_formula(GANConfig(**fields), multiplier))
    for part, network in networks.items():
        state = _checked_state(part, network, gan.config)
        if part != "d":
            gan.notes += [f"{part} {note}" for note in _fill_in(state, gan.config)]
        setattr(gan, part, state)
    return gan


def skeleton(part: str, config: GANConfig) -> torch.nn.Module:
    """The network with its names and shapes, but no values."""
    with torch.device("meta"):
        return Discriminator(config) if part == "d" else Generator(config)


def fitted(name: str, tensor: Any, shape: torch.Size) -> Tensor:
    """A float32 copy in our shape, from which theirs may differ in axes of length 1."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise ValueError(f"{name} is not a tensor of real numbers")
    if [side for side in tensor.shape if side != 1] != [side for side in shape if side != 1]:
        raise ValueError(
            f"{name} has the shape {list(tensor.shape)}, where the other tensors call for {list(shape)}"
        )
    copy = torch.empty(shape, dtype=torch.float32).copy_(tensor.detach().reshape(shape))
    if not copy.isfinite().all():
        raise ValueError(f"{name} holds values that are not finite")
    return copy


def is_our_blur(kernel: Tensor) -> bool:
    return kernel.shape == (4, 4) and torch.allclose(
        (kernel / kernel.sum()).float().cpu(), blur_kernel()
    )


def _generator_fields(network: Foreign) -> dict[str, Any]:
    n_level = count(network.table, r"synthesis\.blocks\.(\d+)")
    w_dim, n_in = network.shape("mapping.layers.0.weight", 2)
    n_class = _n_class(network)
    return {
        "size": tuple(side << n_level - 1 for side in network.shape("synthesis.const", 2)),
        "channels": network.shape("synthesis.blocks.0.to_image.weight", 4)[0],
        "latent": n_in - w_dim if n_class else n_in,
        "w_dim": w_dim,
        "n_mlp": count(network.table, r"mapping\.layers\.(\d+)"),
        "n_class": n_class,
        "g_widths": tuple(
            network.shape(f"synthesis.blocks.{level}.conv.weight", 4)[0] for level in range(n_level)
        ),
    }


def _discriminator_fields(network: Foreign) -> dict[str, Any]:
    n_level = count(network.table, r"blocks\.(\d+)") + 1
    convs = ["conv.weight", *(f"blocks.{level}.conv.weight" for level in range(1, n_level))]
    fields: dict[str, Any] = {
        "channels": network.shape(f"from_image.{n_level - 1}.weight", 4)[1],
        "n_class": _n_class(network),
        "d_arch": "resnet" if n_level == 1 or "blocks.1.skip.weight" in network else "plain",
        "d_widths": tuple(network.shape(key, 4)[0] for key in convs),
    }
    if fields["n_class"]:
        fields["d_n_mlp"] = count(network.table, r"mapping\.layers\.(\d+)")
    # The dense layer tells only the area of level 0; any shape but the usual has to come from a generator.
    if network.shape("dense.weight", 2)[1] == 16 * fields["d_widths"][0]:
        fields["size"] = (2 << n_level, 2 << n_level)
    return fields


def _n_class(network: Foreign) -> int:
    return network.shape("mapping.embed.weight", 2)[1] if "mapping.embed.weight" in network else 0


def _with_formula(config: GANConfig, hint: float | None) -> GANConfig:
    """Says the widths by `channel_multiplier` and `channel_max`, and keeps the lists only where those fall short."""
    widths = config.g_widths or config.d_widths
    from_finest = widths[-1] * 2 ** (len(widths) - 1) / 4096
    hints = [hint] if isinstance(hint, int | float) and 0 < hint < 4096 else []
    candidates = [
        replace(config, channel_multiplier=m, channel_max=max(widths))
        for m in (*hints, 2, 1, from_finest)
    ]
    best = next(
        (candidate for candidate in candidates if level_widths(candidate) == widths), candidates[-1]
    )
    g_widths, d_widths = (
        () if given == level_widths(best) else given for given in (best.g_widths, best.d_widths)
    )
    return replace(best, g_widths=g_widths, d_widths=d_widths)


def _checked_state(part: str, network: Foreign, config: GANConfig) -> dict[str, Tensor]:
    shapes = {key: tensor.shape for key, tensor in skeleton(part, config).state_dict().items()}
    missing = [
        key for key in shapes if key not in network and not key.endswith(("w_avg", ".noise"))
    ]
    if missing:
        raise ValueError(f"{part} lacks {_some(network.table.get(key, key) for key in missing)}")
    unknown = network.tensors.keys() - {network.table.get(key) for key in shapes}
    if unknown:
        raise ValueError(f"{part} has tensors that StyleGAN2 does not: {_some(sorted(unknown))}")
    return {
        key: fitted(f"{network.table[key]} of {part}", network.tensors[network.table[key]], shape)
        for key, shape in shapes.items()
        if key in network
    }


def _fill_in(state: dict[str, Tensor], config: GANConfig) -> list[str]:
    """Adds the buffers that a generator may lack, the same on every call, and says which."""
    notes = []
    generator = skeleton("g", config)
    assert isinstance(generator, Generator)
    noises = {
        key: noise
        for key, noise in generator.named_buffers()
        if key.endswith(".noise") and key not in state
    }
    if noises:
        random = torch.Generator().manual_seed(0)
        state |= {key: torch.randn(noise.shape, generator=random) for key, noise in noises.items()}
        notes.append("has no stored noise, so it was drawn from a fixed seed")
    if "w_avg" not in state:
        if config.n_class:
            raise ValueError("its conditional generator lacks the mean w")
        weights = {
            key.removeprefix("mapping."): state[key] for key in state if key.startswith("mapping.")
        }
        generator.mapping.load_state_dict(weights, assign=True)
        z = torch.randn(_MEAN_W_SAMPLES, config.latent, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            state["w_avg"] = generator.mapping(z).mean(0)
        notes.append(f"has no mean w, so it was averaged over {_MEAN_W_SAMPLES} latents")
    return notes


def probability(value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, int | float) or not 0 <= value < math.inf:  # NVlabs' p has no cap
        raise ValueError("its ADA probability is not a number from 0 up")
    return float(value)


def _some(names: Iterable[str]) -> str:
    first, *rest = names
    return first + (f" and {len(rest)} more" if rest else "")
