"""Collectives that first check that all ranks are making the same call from the same line."""

import sys
import traceback
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
import torch.distributed as c10d
from torch import Tensor

from .job import get_world_size, is_primary, job
from .report import describe

T = TypeVar("T")


def call_site() -> str:
    """The lines of the user's code that led to this call, innermost first."""
    return describe(traceback.walk_stack(sys._getframe()))


def checked(
    name: str, operation: Callable[[], object], site: str | None = None, any_line: bool = False
) -> None:
    """Runs a collective `operation`, after checking that all ranks give this `name` and line."""
    if torch.compiler.is_compiling():  # as a decorator, `disable` would slow down every start
        return torch.compiler.disable(checked)(name, operation, site, any_line)
    watchdog = job.watchdog
    if get_world_size() == 1:
        if watchdog is not None:
            watchdog.state.calls += 1
        return None
    if watchdog is None:
        raise RuntimeError("call init() before any collective")

    state = watchdog.state
    state.place = site or call_site()
    state.detail = f"in {name}"
    state.status = "waiting"
    try:
        watchdog.announce(name if any_line else f"{name} at {state.place}")
        operation()
    except (torch.OutOfMemoryError, torch.AcceleratorError, c10d.DistBackendError):
        raise  # an error on this rank, from CUDA or NCCL, whose whole message matters
    except RuntimeError as error:  # gloo raises this when another rank dies
        state.detail += f", which failed ({str(error).partition(chr(10))[0][:200]}),"
        watchdog.investigate()
    finally:
        state.status = "running"
        state.detail = ""


def sum_in_place(tensor: Tensor, name: str, site: str | None = None) -> Tensor:
    """`all_reduce`, with the name and call site that a report should show."""
    dense = tensor.detach().contiguous()
    checked(f"{name}({list(tensor.shape)}, {tensor.dtype})", lambda: c10d.all_reduce(dense), site)
    if not tensor.is_contiguous():
        tensor.detach().copy_(dense)
    return tensor


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the ranks, in place, and return it."""
    return sum_in_place(tensor, "all_reduce")


def all_gather(value: T, any_line: bool = False) -> list[T]:
    """Every rank's `value`, in rank order. It is pickled, so keep tensors in it on the CPU.

    With `any_line`, the ranks may call it from different lines.
    """
    values = [value] * get_world_size()
    checked("all_gather", lambda: c10d.all_gather_object(values, value), any_line=any_line)
    return values


def broadcast(value: T) -> T:
    """The primary rank's `value`. It is pickled, so keep tensors in it on the CPU."""
    box = [value]
    checked("broadcast", lambda: c10d.broadcast_object_list(box, src=0))
    return value if is_primary() else box[0]


def reduce_dict(values: Mapping[str, Tensor | float], average: bool = True) -> dict[str, Tensor]:
    """The mean, or the sum, of each scalar over the ranks. Every rank gets it."""
    keys = sorted(values)
    scalars = [
        torch.as_tensor(values[key], device=job.device).detach().float().reshape(()) for key in keys
    ]
    total = sum_in_place(
        torch.stack(scalars) if keys else torch.zeros(0, device=job.device), f"reduce_dict{keys}"
    )
    return dict(zip(keys, total / get_world_size() if average else total))


def any_rank(flag: bool | Tensor) -> bool:
    """Whether `flag` is true on any rank. Branch on this, and all ranks take the same path."""
    return bool(sum_in_place(torch.tensor([int(bool(flag))], device=job.device), "any_rank"))


def synchronize() -> None:
    """A barrier. The ranks may call it from different lines."""
    token = torch.zeros(1, device=job.device)
    checked("synchronize", lambda: (c10d.all_reduce(token), token.item()), any_line=True)
