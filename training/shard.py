"""--shard: splits an optimiser's state among the ranks, with torch's ZeroRedundancyOptimizer."""

import inspect
from typing import Any

import torch.distributed as c10d
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

import distributed as dist
from distributed.checkpoint import on_cpu
from distributed.collective import checked
from errors import as_user_error


def _send(value: StateDict | None, source: int) -> StateDict | None:
    box = [value]
    checked("the optimiser's state", lambda: c10d.broadcast_object_list(box, source))
    return box[0]


class ShardedOptimizer:
    """Steps in place of the script's optimiser, which keeps its settings but holds no state.

    State is saved and loaded in the plain optimiser's format. It travels one parameter at a time,
    on the CPU, where ZeRO's own methods would put whole shards on every GPU.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._plain = optimizer
        kind = type(optimizer)
        accepted = inspect.signature(kind).parameters
        defaults = {name: x for name, x in optimizer.defaults.items() if name in accepted}
        with as_user_error("--shard"):
            groups: Any = [dict(group) for group in optimizer.param_groups]
            self._zero = ZeroRedundancyOptimizer(groups, kind, **defaults)
        self.local: Optimizer = self._zero.optim  # of this rank's parameters

        everything = [p for group in optimizer.param_groups for p in group["params"]]
        own = {p: n for n, p in enumerate(p for x in self.local.param_groups for p in x["params"])}
        # From a parameter's number in the plain optimiser to its number here, and to its rank.
        self._numbers = {number: own[p] for number, p in enumerate(everything) if p in own}
        ranks = enumerate(dist.all_gather(list(self._numbers)))
        self._owners = dict(sorted((number, rank) for rank, numbers in ranks for number in numbers))

    def step(self) -> None:
        for plain, sharded in zip(self._plain.param_groups, self._zero.param_groups):
            sharded.update({name: x for name, x in plain.items() if name != "params"})
        self._plain._opt_called = True  # type: ignore[attr-defined]  # or schedulers would warn
        checked("run.step(--shard)", self._zero.step)

    def gather(self) -> dict[int, StateDict]:
        """On rank 0, the `state` entry of the plain optimiser's state dict."""
        local = self.local.state_dict()["state"]
        gathered = {}
        for number, owner in self._owners.items():
            entry = _send(on_cpu(local.get(self._numbers.get(number))), owner)
            if entry and dist.is_primary():
                gathered[number] = entry
        return gathered

    def scatter(self, state: dict[int, StateDict]) -> StateDict:
        """From that entry on rank 0, which is emptied, to a state dict for `local` on each rank."""
        own = {}
        for number in dist.broadcast(list(state)):
            entry = _send(state.pop(number, None), 0)
            if number in self._numbers:
                own[self._numbers[number]] = entry
        return self.local.state_dict() | {"state": own}
