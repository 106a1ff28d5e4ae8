"""What all importers share: reading a state dict, and refusing missing or unknown keys."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import StateDict

from ..checkpoint import Checkpoint
from ..spec import DataSpec, class_numbers

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


class Weights:
    """A foreign state dict. `names` maps our keys to its keys; any other key is used as it is."""

    def __init__(self, tensors: Mapping[str, object], names: dict[str, str] | None = None) -> None:
        self.tensors = dict(tensors)
        self.names = names or {}
        self.unused = set(tensors)

    def __contains__(self, key: str) -> bool:
        return self.names.get(key, key) in self.tensors

    def find(self, key: str) -> tuple[str, Tensor]:
        name = self.names.get(key, key)
        if not isinstance(tensor := self.tensors.get(name), Tensor):
            raise ValueError(f"it lacks the tensor {name}")
        return name, tensor

    def shape(self, key: str, ndim: int) -> tuple[int, ...]:
        """The last `ndim` axes of a tensor, from which the architecture is inferred."""
        name, tensor = self.find(key)
        if tensor.ndim < ndim or 0 in tensor.shape:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, which cannot be right")
        return tuple(tensor.shape[-ndim:])

    def take(self, key: str, shape: Sequence[int]) -> Tensor:
        name, tensor = self.find(key)
        self.unused.discard(name)
        return checked(name, tensor, shape)

    def check_all_used(self) -> None:
        if unused := sorted(self.unused):
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise ValueError(f"it has the unknown tensor {unused[0]}{more}")

    def state_for(self, network: nn.Module, optional: tuple[str, ...] = ()) -> dict[str, Tensor]:
        """The network's state dict. Only keys that end in one of `optional` may be missing."""
        state = {
            key: self.take(key, tensor.shape)
            for key, tensor in network.state_dict().items()
            if key in self or not key.endswith(optional)
        }
        self.check_all_used()
        return state


def substitute(name: str, rules: Sequence[tuple[str, str]]) -> str:
    """`name` after these regular-expression substitutions, applied in order."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def renamed(tensors: Mapping[str, object], rules: Sequence[tuple[str, str]]) -> Weights:
    """The tensors under our names, which `rules` make from their keys."""
    return Weights(tensors, {substitute(key, rules): key for key in tensors})


def checked(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The tensor in float32 and in `shape`, from which it may differ by axes of length 1."""
    if [side for side in tensor.shape if side != 1] != [side for side in shape if side != 1]:
        raise ValueError(
            f"{name} has the shape {list(tensor.shape)}, where the other tensors call for "
            f"{list(shape)}"
        )
    if not (tensor.is_floating_point() and (tensor.is_meta or tensor.isfinite().all())):
        raise ValueError(f"{name} holds values that are not finite real numbers")
    return tensor.detach().to(torch.float32).reshape(tuple(shape)).contiguous()


def unwrapped(state: object) -> StateDict:
    """A state dict without the prefixes of DDP and torch.compile. Anything else gives {}."""
    items = state.items() if isinstance(state, Mapping) else ()
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value for key, value in items}


def count(keys: Collection[str], pattern: str) -> int:
    """How many different numbers the pattern's group finds at the start of the keys."""
    return len({match[1] for key in keys if (match := re.match(pattern, key))})


def imported(
    kind: str, config: "DataclassInstance", state: StateDict, notes: Sequence[str] = (), **spec: Any
) -> Checkpoint:
    """`spec` is what the file's project says about its data. The result cannot be resumed."""
    architecture = asdict(config)
    spec |= {name: architecture.get(name) for name in ("size", "channels") if name not in spec}
    spec["classes"] = class_numbers(architecture.get("n_class", 0))
    return Checkpoint(kind, architecture, state, DataSpec(**spec), upstream=True, notes=[*notes])
