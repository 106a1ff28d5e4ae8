"""Copies the training state (models, optimisers) for a save, and checks that the ranks agree."""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map, tree_map_only

import distributed as dist
from distributed.checkpoint import on_cpu
from errors import UserError

from .health import DivergedError
from .script import misuse

PLAIN = (bool, int, float, str, type(None))
_LARGE = 2**20  # bytes


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value by its dotted name, also inside anything with a state dict."""
    if hasattr(value, "state_dict"):
        value = value.state_dict(**{"keep_vars": True} if isinstance(value, nn.Module) else {})
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def _tensors(value: Any) -> dict[str, Tensor]:
    return {name: x for name, x in leaves(value) if isinstance(x, Tensor)}


def _checksum(tensor: Tensor) -> int:
    """The sum of its bits as integers, on its own device."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    aligned = len(data) % 4 == data.storage_offset() % 4 == 0
    return int((data.view(torch.int32) if aligned else data).sum(dtype=torch.int32))


def _broadcast(value: Any) -> Any:
    """Large tensors go one at a time, because pickling the whole would copy it twice."""
    large = list[Tensor]()

    def set_aside(x: Tensor) -> Any:
        return x if x.nbytes < _LARGE else large.append(x) or ...  # type: ignore[func-returns-value]

    skeleton, queue = dist.broadcast(tree_map_only(Tensor, set_aside, value)), iter(large)
    return tree_map(lambda x: dist.broadcast(next(queue, None)) if x is ... else x, skeleton)


def _finite(x: Tensor) -> bool:
    return not (x.is_floating_point() and x.numel()) or all(
        map(math.isfinite, x.detach().aminmax())
    )


def _plain_entries(value: Any) -> dict[str, Any]:
    entries = saved.items() if isinstance(saved := value.state_dict(), dict) else ()
    return {key: x for key, x in entries if all(type(leaf) in PLAIN for _, leaf in leaves(x))}


def load_into(target: Any, state: Any) -> None:
    if isinstance(target, Tensor):
        target.detach().copy_(state)
    else:
        target.load_state_dict(state)
    # A fused optimiser needs its moments in the memory layout of their parameter.
    for parameter, entries in target.state.items() if isinstance(target, Optimizer) else ():
        for key, value in entries.items():
            if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                if value.stride() == parameter.stride():
                    continue
                entries[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


class State:
    def __init__(self, objects: dict[str, Any], shard: bool) -> None:
        for name, value in objects.items():
            if not (value is None or isinstance(value, Tensor) or hasattr(value, "state_dict")):
                raise misuse(f"Run cannot save `{name}`. It must be a tensor or have a state_dict.")
        self.objects: dict[str, Any] = {
            name: dist.unwrap(x) if isinstance(x, nn.Module) else x
            for name, x in objects.items()
            if x is not None
        }
        self.modules = {name: x for name, x in self.objects.items() if isinstance(x, nn.Module)}
        self.optimizers = {name: x for name, x in self.objects.items() if isinstance(x, Optimizer)}
        layers = (layer for module in self.modules.values() for layer in module.modules())
        self.sync_norms = [layer for layer in layers if isinstance(layer, dist.SyncBatchNorm)]

        # The settings as the script gave them. On a resume they tell an edit from a schedule.
        self.initial: dict[str, Any] = {"optimizers": {}, "families": {}, "built": {}}
        for name, x in self.objects.items():
            if isinstance(x, Optimizer):
                groups = [{k: v for k, v in g.items() if k != "params"} for g in x.param_groups]
                self.initial["optimizers"][name] = copy.deepcopy(groups)
                self.initial["families"][name] = type(x).mro()[-3].__name__  # AdamW's is Adam
            elif not isinstance(x, Tensor | nn.Module):
                self.initial["built"][name] = copy.deepcopy(_plain_entries(x))
        # Tensors that are not finite by design, such as a causal mask.
        self._unbounded = {k for k, x in _tensors(self.objects).items() if not _finite(x)}

        self.frozen: dict[str, Any] = {}  # see `freeze`
        self.sharded: dict[str, Any] = {}
        self._unsent: dict[str, Any] = {}  # their loaded state, until `broadcast`
        if shard and dist.get_world_size() > 1:
            from .shard import ShardedOptimizer

            self.sharded = {name: ShardedOptimizer(x) for name, x in self.optimizers.items()}

    def load(self, name: str, saved: Any) -> None:
        if name in self.sharded:
            self._unsent[name], saved = saved["state"], saved | {"state": {}}
        load_into(self.objects[name], saved)

    def parameters(self) -> list[Tensor]:
        loose = [x for x in self.objects.values() if isinstance(x, Tensor)]
        everything = [*(p for module in self.modules.values() for p in module.parameters()), *loose]
        return [parameter for parameter in everything if parameter.requires_grad]

    def versions(self) -> dict[str, object]:
        """For each tensor, a value that changes when it does. Optimisers and SyncBatchNorm aside.

        Torch counts writes in place. Writes through `.data` show only in the checksum.
        """
        shared = {id(x) for layer in self.sync_norms for x in layer.buffers()}
        objects = {name: x for name, x in self.objects.items() if name not in self.optimizers}
        return {
            name: (
                x._version,
                name.partition(".")[0] in self.modules and x.data_ptr(),
                _checksum(x),
            )
            for name, x in _tensors(objects).items()
            if id(x) not in shared and not x.is_inference()
        }

    def broadcast(self) -> None:
        """Give every rank the state of rank 0. It travels on the CPU, to spare GPU 0's memory."""
        for value in self.objects.values() if dist.get_world_size() > 1 else ():
            state = _broadcast(on_cpu(value) if dist.is_primary() else None)
            if not dist.is_primary():
                load_into(value, state)
        for name, sharded in self.sharded.items():
            load_into(sharded.local, sharded.scatter(self._unsent.pop(name, {})))

    def compare_ranks(self) -> None:
        if dist.get_world_size() == 1:
            return
        own = {name: _checksum(x) for name, x in _tensors(self.objects).items()}
        primary = dist.broadcast(own)
        first = next((name for name in primary | own if primary.get(name) != own.get(name)), None)
        for rank, name in enumerate(dist.all_gather(first)):
            if name is not None:
                raise UserError(
                    f"rank {rank} and rank 0 have drifted apart, first in {name}, so nothing was "
                    "saved. Something updates it from one rank's data. Use run.sum for statistics, "
                    "and SyncBatchNorm in place of BatchNorm."
                )

    @dist.primary_only
    def freeze(self) -> None:
        """Keep a copy for the next save, as the script may change the state after its loop."""
        with suppress(RuntimeError, MemoryError):  # such an error may be why the loop has ended
            self.frozen = self.detached(on_cpu(self.objects))

    def for_saving(self) -> dict[str, Any]:
        """On rank 0, the state on the CPU, checked to be finite and the same on all ranks."""
        self.compare_ranks()
        state = (self.frozen or on_cpu(self.objects)) if dist.is_primary() else {}
        for name, sharded in self.sharded.items():
            state.setdefault(name, {})["state"] = sharded.gather()
        weights = {f"{k}.{key}" for k, x in self.modules.items() for key, _ in x.named_parameters()}
        # Tensors that are not trained, such as a running minimum, may be infinite, but not NaN.
        diverged = (
            name
            for name, x in _tensors(state).items()
            if name not in self._unbounded and not _finite(x)
            if name in weights or name.partition(".")[0] in self.optimizers or x.isnan().any()
        )
        if name := dist.broadcast(next(diverged, "")):
            raise DivergedError(f"{name} is not finite, so nothing was saved.")
        return state

    def detached(self, saved: Any) -> Any:
        """`saved` with copies of the tensors that training would keep changing."""
        live = {x.data_ptr() for x in _tensors(self.objects).values() if x.is_cpu}
        live |= {
            x.data_ptr() for own in self.sharded.values() for x in _tensors(own.local).values()
        }
        return tree_map_only(Tensor, lambda x: x.clone() if x.data_ptr() in live else x, saved)
