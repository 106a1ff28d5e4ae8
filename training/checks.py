"""`Run`'s rules, checked as the first step goes by. A script that breaks one gets a warning with its line and the cure.

Only the primary rank looks, since it always has a micro-batch. After the first step nothing here waits for the device,
except at a save.
"""

import dataclasses
import itertools
import random
import sys
import traceback
import weakref
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

import distributed as dist
from distributed.report import describe
from runtime.console import notice

from .script import script_line
from .state import State, checksum, leaves

_STREAMS: dict[type, Any] = {
    torch.Generator: torch.Generator.get_state,
    random.Random: random.Random.getstate,
    np.random.Generator: lambda stream: stream.bit_generator.state,
    np.random.RandomState: lambda stream: (
        stream.get_state()[1].tobytes() + b"%d" % stream.get_state()[2]
    ),
}
_NAME_IT = "Name it in Run(...), or a resumed run will differ."


def _script_frames() -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if (place := describe([(frame, 0)])) and "/" not in place]


def _variables(frames: list[FrameType]) -> Iterator[tuple[str, Any]]:
    """The script's variables, and the first things that its containers and plain objects hold."""
    for scope in (scope for frame in frames for scope in (frame.f_locals, frame.f_globals)):
        for name, value in [*scope.items()]:
            if not name.startswith("__") and not isinstance(value, type):
                yield from _with_contents(name, value, depth=2)


def _with_contents(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield name, value
    items: Iterable[tuple[str, Any]] = ()
    if type(value) in (list, tuple, dict, OrderedDict):
        items = (
            (f"[{key!r}]", x)
            for key, x in (value.items() if isinstance(value, dict) else enumerate(value))
        )
    elif not (hasattr(type(value), "load_state_dict") or isinstance(value, Dataset)) and (
        dataclasses.is_dataclass(value)
        or isinstance(value, Namespace)
        or type(value).__module__ == "__main__"
    ):
        items = ((f".{key}", x) for key, x in getattr(value, "__dict__", {}).items())
    for part, item in list(itertools.islice(items, 100 if depth else 0)):
        yield from _with_contents(name + part, item, depth - 1)


def _held(value: Any) -> int:
    """How many batches a list or queue holds, as a replay buffer does."""
    return sum(isinstance(x, Tensor) and x.dim() > 0 for _, x in leaves(list(value)[-100:]))


class Checks:
    def __init__(self, state: State) -> None:
        self._state, self._said, self._phases = state, set[object](), set[str]()
        self._saved = {id(value) for value in state.objects.values()}
        self._unsaved: list[tuple[str, Any, object]] = []
        self._before: dict[str, Any] = {}  # the variables of the loop's function, as the loop began
        self._pools: dict[str, tuple[Any, int]] = {}
        self._frames: list[FrameType] = []
        self._marks: dict[str, object] = {}
        self._line = ""
        self._first_step = True
        self._new_phase = self._suspect = False

    def warn(self, about: object, text: str, line: str = "") -> None:
        if about not in self._said:
            self._said.add(about)
            notice(f"warning: {line or script_line()}: {text}")

    def _tensors(self) -> dict[str, Tensor]:
        """The saved tensors that a forward could reach. SyncBatchNorm's are the same on all ranks."""
        objects = {
            name: x for name, x in self._state.objects.items() if not isinstance(x, Optimizer)
        }
        layers = (layer for module in self._state.modules.values() for layer in module.modules())
        shared = {
            id(x)
            for layer in layers
            if isinstance(layer, dist.SyncBatchNorm)
            for x in layer.buffers()
        }
        tensors = ((name, x) for name, x in leaves(objects) if isinstance(x, Tensor))
        return {name: x for name, x in tensors if id(x) not in shared and not x.is_inference()}

    def _mark(self) -> dict[str, object]:
        """A version counts writes in place. Those through `.data`, and some kernels' own, show only in the values."""
        modules = self._state.modules
        return {
            name: (
                x._version,
                name.partition(".")[0] in modules and x.data_ptr(),
                self._first_step and checksum(x),
            )
            for name, x in self._tensors().items()
        }

    def before_loop(self, phase: str) -> None:
        if phase not in self._phases:
            self._phases.add(phase)
            self._new_phase = True
            if dist.is_primary():
                self._marks = self._mark()

    def after_loop(self, line: str) -> None:
        before, self._marks = self._marks, {}
        if before and (
            changed := [
                name for name, mark in self._mark().items() if before.get(name, mark) != mark
            ]
        ):
            self._suspect, more = True, f" and {len(changed) - 1} more" * (len(changed) > 1)
            text = (
                f"this micro-batch loop changes {changed[0]}{more}, so the result depends on how the batch is cut, and "
                "on the number of ranks. Use dist.SyncBatchNorm for BatchNorm, and run.sum after the loop for "
                "statistics. Keep spectral norm in eval mode, and iterate it once a step (docs/editing.md)."
            )
            self.warn(changed[0], text, line)

    def _contents(self, value: Any, saved: set[int]) -> object:
        """All that an object holds which no checkpoint does."""
        getter = next(
            (getter for kind, getter in _STREAMS.items() if isinstance(value, kind)), None
        )
        return [
            (name, checksum(x) if isinstance(x, Tensor) else x)
            for name, x in leaves(getter(value) if getter else value)
            if isinstance(x, int | float | bytes)
            or (isinstance(x, Tensor) and _storage(x) not in saved)
        ]

    def _storages(self) -> set[int]:
        return {_storage(x) for _, x in leaves(self._state.objects) if isinstance(x, Tensor)}

    @dist.primary_only
    def before_training(self) -> None:
        """Note what the script holds that has state, and that `Run` was not given."""
        if not self._first_step:
            return
        self._frames, self._line, saved, seen = (
            _script_frames(),
            script_line(),
            self._storages(),
            set(self._saved),
        )
        for name, value in _variables(self._frames):
            stateful = isinstance(value, (Tensor, *_STREAMS)) or hasattr(
                type(value), "load_state_dict"
            )
            if stateful and id(value) not in seen:
                seen.add(id(value))
                with suppress(Exception):  # it is none of our business if it cannot say
                    held = (
                        weakref.ref(value)
                        if isinstance(value, Tensor | nn.Module)
                        else lambda x=value: x
                    )
                    self._unsaved.append((name, held, self._contents(value, saved)))
        for (
            owner,
            module,
        ) in self._state.modules.items():  # a state dict leaves out buffers that are not persistent
            for name, buffer in module.named_buffers():
                if _storage(buffer) not in saved:
                    self._unsaved.append(
                        (
                            f"{owner}.{name}",
                            partial(module.get_buffer, name),
                            self._contents(buffer, saved),
                        )
                    )
        own = [(name, value) for name, value in _variables(self._frames[:1]) if name != "_"]
        self._before = {
            name: value for name, value in own if isinstance(value, int | float | Tensor)
        }
        self._pools = {
            name: (value, _held(value)) for name, value in own if type(value) in (list, deque)
        }

    def stepped(self, optimizer: Optimizer) -> None:
        if (
            id(optimizer) not in self._saved
            and id(optimizer) not in self._said
            and dist.is_primary()
        ):
            name = next(
                (name for name, x in _variables(_script_frames()) if x is optimizer),
                type(optimizer).__name__,
            )
            self._said.add(id(optimizer))
            self.warn(name, f"the optimiser `{name}` is stepped, and is not saved. {_NAME_IT}")

    def look_for_unsaved(self) -> None:
        saved = self._storages() if self._unsaved else set()
        for name, held, before in self._unsaved:
            with suppress(Exception):
                if (value := held()) is not None and self._contents(value, saved) != before:
                    cure = (
                        "Draw from the global generators."
                        if isinstance(value, tuple(_STREAMS))
                        else _NAME_IT
                    )
                    self.warn(
                        name.partition("[")[0],
                        f"`{name}` changes in this loop, and is not saved. {cure}",
                        self._line,
                    )

    def after_step(self, pending: bool) -> None:
        """Every rank calls this. Ranks that have drifted apart are refused now, and not at the first save."""
        if self._first_step:
            self.look_for_unsaved()
            for name, value in _variables(self._frames[:1]):
                if isinstance(value, Tensor) and self._before.get(name, value) is not value:
                    text = (
                        f"`{name}` is set before this loop and replaced in it, and the new value is not saved. If "
                        "later steps read it, name a tensor in Run(...) and change that in place, as with copy_."
                    )
                    self.warn(name.partition("[")[0], text, self._line)
            for name in (
                name for name, (pool, count) in self._pools.items() if _held(pool) > count
            ):
                text = f"`{name}` collects tensors, and is not saved. If later steps read it, a resumed run will differ."
                self.warn(name, text, self._line)
            self._frames, self._before, self._pools = [], {}, {}
        if pending and dist.is_primary():
            text = (
                "a step ends with gradients that no run.step has used, and a save would lose them. To accumulate, "
                "raise --batch: it is cut into micro-batches."
            )
            self.warn("pending", text, self._line)
        if dist.get_world_size() > 1 and (
            self._first_step or (self._new_phase and dist.broadcast(self._suspect))
        ):
            self._state.compare_ranks(self._state.objects)
        self._first_step = self._new_phase = self._suspect = False


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
