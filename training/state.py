"""`TrainingState`: the objects that are named in `Run(...)`, kept the same on all ranks."""

import copy
from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict
from torch.utils._pytree import tree_map, tree_map_only

import distributed as dist
from cli.script import misuse
from distributed.checkpoint import on_cpu
from errors import UserError

if TYPE_CHECKING:
    from .shard import ShardedOptimizer

_T = TypeVar("_T")

PLAIN = (bool, int, float, str, type(None))
_LARGE = 2**20  # bytes


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict, /) -> object: ...


def leaves(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """Every tensor and plain value by its dotted name, also inside anything with a state dict."""
    if isinstance(value, nn.Module):
        value = value.state_dict(keep_vars=True)
    elif hasattr(value, "state_dict"):
        value = value.state_dict()
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def tensors(value: object) -> dict[str, Tensor]:
    return {name: x for name, x in leaves(value) if isinstance(x, Tensor)}


def _checksum(tensor: Tensor) -> int:
    """The sum of its bits as integers, on its own device."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    aligned = len(data) % 4 == data.storage_offset() % 4 == 0
    return int((data.view(torch.int32) if aligned else data).sum(dtype=torch.int32))


def _broadcast(value: _T) -> _T:
    """Large tensors go one at a time, because pickling the whole would copy it twice."""
    large: list[Tensor] = []

    def set_aside(x: Tensor) -> Tensor | EllipsisType:
        if x.nbytes < _LARGE:
            return x
        large.append(x)
        return ...

    skeleton = dist.broadcast(tree_map_only(Tensor, set_aside, value))
    queue = iter(large)
    return tree_map(lambda x: dist.broadcast(next(queue, None)) if x is ... else x, skeleton)


def _settings(optimizer: Optimizer) -> list[StateDict]:
    groups = optimizer.param_groups
    return copy.deepcopy([{k: x for k, x in group.items() if k != "params"} for group in groups])


def _plain_entries(value: Stateful) -> StateDict:
    entries = saved.items() if isinstance(saved := value.state_dict(), dict) else ()
    return {key: x for key, x in entries if all(type(leaf) in PLAIN for _, leaf in leaves(x))}


def load_into(target: Tensor | Stateful, state: Any) -> None:
    if isinstance(target, Tensor):
        target.detach().copy_(state)
        return
    target.load_state_dict(state)
    if isinstance(target, Optimizer):  # a fused one needs its moments in their parameter's layout
        for parameter, entries in target.state.items():
            for key, x in entries.items():
                is_moment = isinstance(x, Tensor) and x.dim() and x.shape == parameter.shape
                if is_moment and x.stride() != parameter.stride():
                    entries[key] = torch.empty_like(parameter, dtype=x.dtype).copy_(x)


class TrainingState:
    def __init__(self, objects: Mapping[str, object], shard: bool) -> None:
        self.objects: dict[str, Any] = {}
        for name, value in objects.items():
            if isinstance(value, Tensor) or hasattr(value, "state_dict"):
                self.objects[name] = dist.unwrap(value) if isinstance(value, nn.Module) else value
            elif value is not None:
                raise misuse(f"Run cannot save `{name}`. It must be a tensor or have a state_dict.")
        self.modules = {name: x for name, x in self.objects.items() if isinstance(x, nn.Module)}
        self.optimizers = {name: x for name, x in self.objects.items() if isinstance(x, Optimizer)}
        self._others = {name: x for name, x in self.objects.items() if name not in self.optimizers}
        layers = (layer for module in self.modules.values() for layer in module.modules())
        self.sync_norms = [layer for layer in layers if isinstance(layer, dist.SyncBatchNorm)]

        # The settings as the script gave them. On a resume they tell an edit from a schedule.
        self.initial: dict[str, StateDict] = {
            "optimizers": {name: _settings(x) for name, x in self.optimizers.items()},
            # The class below torch's Optimizer, so that AdamW counts as Adam.
            "optimizer_classes": {
                k: type(x).mro()[-3].__name__ for k, x in self.optimizers.items()
            },
            "built": {
                name: copy.deepcopy(_plain_entries(x))
                for name, x in self._others.items()
                if not isinstance(x, Tensor | nn.Module)
            },
        }
        self._watched = {
            name: list(tensors({name: x}).values()) for name, x in self._others.items()
        }
        for name, module in self.modules.items():
            self._watched[name] = list(module.parameters())
            self._watched[f"{name}'s buffers"] = list(module.buffers())

        self.sharded: dict[str, ShardedOptimizer] = {}
        self._unsent: dict[str, dict[int, StateDict]] = {}  # their loaded state, until `broadcast`
        if shard and dist.get_world_size() > 1:
            from . import shard as sharding

            self.sharded = {k: sharding.ShardedOptimizer(x) for k, x in self.optimizers.items()}

    def load(self, name: str, saved: StateDict) -> None:
        if name in self.sharded:
            self._unsent[name] = saved["state"]
            saved = saved | {"state": {}}
        load_into(self.objects[name], saved)

    def parameters(self) -> list[Tensor]:
        loose = [x for x in self.objects.values() if isinstance(x, Tensor)]
        everything = [*(p for module in self.modules.values() for p in module.parameters()), *loose]
        return [parameter for parameter in everything if parameter.requires_grad]

    def write_counts(self) -> dict[str, int]:
        """For each object but the optimisers, a number that rises when it is updated."""
        return {
            name: sum(x._version for x in own if not x.is_inference())
            + getattr(self.objects.get(name), "last_epoch", 0)  # a scheduler's
            for name, own in self._watched.items()
        }

    def versions(self) -> dict[str, object]:
        """For each tensor, a value that changes when it does. Optimisers and SyncBatchNorm aside.

        Torch counts writes in place. Writes through `.data` show only in the checksum.
        """
        shared = {id(x) for layer in self.sync_norms for x in layer.buffers()}
        versions: dict[str, object] = {}
        for name, x in tensors(self._others).items():
            if id(x) not in shared and not x.is_inference():
                address = name.partition(".")[0] in self.modules and x.data_ptr()
                versions[name] = x._version, address, _checksum(x)
        return versions

    def copy(self, optimizers: bool) -> StateDict:
        """A copy on the CPU. Without `optimizers`, it has only their settings, such as the rate."""
        saved = self.detached(on_cpu(self.objects if optimizers else self._others))
        if optimizers:
            return saved
        return saved | {name: _settings(x) for name, x in self.optimizers.items()}

    def rewind(self, saved: StateDict) -> None:
        """Go back to a `copy` without optimisers."""
        for name, value in self._others.items():
            load_into(value, saved[name])
        for name, optimizer in self.optimizers.items():
            for group, settings in zip(optimizer.param_groups, saved[name]):
                group.update(settings)

    def detached(self, saved: StateDict) -> StateDict:
        """`saved` with copies of the tensors that training would keep changing."""
        holders = [self.objects, *(x.local for x in self.sharded.values())]
        live = {x.data_ptr() for x in tensors(holders).values() if x.is_cpu}
        return tree_map_only(Tensor, lambda x: x.clone() if x.data_ptr() in live else x, saved)

    def broadcast(self) -> None:
        """Give every rank the state of rank 0. It travels on the CPU, to spare GPU 0's memory."""
        if dist.get_world_size() == 1:
            return
        for value in self.objects.values():
            state = _broadcast(on_cpu(value) if dist.is_primary() else None)
            if not dist.is_primary():
                load_into(value, state)
        for name, sharded in self.sharded.items():
            load_into(sharded.local, sharded.scatter(self._unsent.pop(name, {})))

    def compare_ranks(self) -> None:
        if dist.get_world_size() == 1:
            return
        own = {name: _checksum(x) for name, x in tensors(self.objects).items()}
        primary = dist.broadcast(own)
        first = next((name for name in primary | own if primary.get(name) != own.get(name)), None)
        for rank, name in enumerate(dist.all_gather(first)):
            if name is not None:
                raise UserError(
                    f"rank {rank} and rank 0 have drifted apart, first in {name}, so nothing was "
                    "saved. Something updates it from one rank's data. Use run.sum for statistics, "
                    "and SyncBatchNorm in place of BatchNorm."
                )
