"""The objects named in `Run(...)`: saving them, restoring them, and checking that the ranks agree."""

import copy
import itertools
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

import distributed as dist
from distributed.checkpoint import on_cpu
from errors import UserError, as_user_error
from runtime.console import notice

from .health import DivergedError
from .script import misuse

_PLAIN = (bool, int, float, str, type(None))
_PROGRESS = (
    "last_epoch",
    "_step_count",
    "_last_lr",
    "_get_lr_called_within_step",
    "_is_initial",
)  # a scheduler's


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value by its dotted name, also inside whatever has a state dict."""
    if hasattr(value, "state_dict"):
        value = (
            value.state_dict(keep_vars=True) if isinstance(value, nn.Module) else value.state_dict()
        )
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _plain_entries(value: Any) -> dict[str, Any]:
    saved = value.state_dict()
    entries = saved.items() if isinstance(saved, dict) else ()
    return {
        key: copy.deepcopy(x) for key, x in entries if all(type(x) in _PLAIN for _, x in leaves(x))
    }


def _misfits(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, str]:
    """Why each tensor that cannot be copied cannot, looking both ways."""
    reasons = {key: "not in the file" for key in ours if key not in theirs}
    for key, value in theirs.items():
        if key not in ours:
            reasons[key] = "only in the file"
        elif isinstance(value, Tensor) and value.shape != ours[key].shape:
            reasons[key] = f"{list(value.shape)} in the file, {list(ours[key].shape)} here"
    return reasons


class State:
    def __init__(self, objects: dict[str, Any]) -> None:
        for name, value in objects.items():
            if not (isinstance(value, Tensor) or hasattr(value, "load_state_dict")):
                raise misuse(
                    f"Run cannot save `{name}`. Give a tensor, or something that has a state_dict."
                )
        self.objects: dict[str, Any] = {
            name: dist.unwrap(x) if isinstance(x, nn.Module) else x for name, x in objects.items()
        }
        self.modules = {name: x for name, x in self.objects.items() if isinstance(x, nn.Module)}
        # How the script built its optimisers, before any schedule: this tells an edit from a schedule's work.
        self.settings = {
            name: [
                {key: copy.copy(x) for key, x in group.items() if key != "params"}
                for group in value.param_groups
            ]
            for name, value in self.objects.items()
            if isinstance(value, Optimizer)
        }
        # AdamW is a kind of Adam, and can go on with its state. RMSprop cannot.
        self.families = {
            name: type(self.objects[name]).mro()[-3].__name__ for name in self.settings
        }
        # Likewise the plain values of anything else, such as the decay of an average.
        others = {
            name: x
            for name, x in self.objects.items()
            if not isinstance(x, Tensor | nn.Module | Optimizer)
        }
        self.built = on_cpu({name: _plain_entries(value) for name, value in others.items()})
        # What is not finite by design, such as a causal mask, cannot diverge.
        floats = [(name, x) for name, x in leaves(self.objects) if isinstance(x, Tensor)]
        self._unbounded = {
            name for name, x in floats if x.is_floating_point() and not x.isfinite().all()
        }

    def parameters(self) -> list[Tensor]:
        loose = [
            value
            for value in self.objects.values()
            if isinstance(value, Tensor) and value.requires_grad
        ]
        return [
            *(
                p
                for module in self.modules.values()
                for p in module.parameters()
                if p.requires_grad
            ),
            *loose,
        ]

    def _copies(self, saved: dict[str, Any]) -> dict[str, str]:
        """For each network that the file lacks and that began as a copy of one that it has, that one's name."""

        def same(first: nn.Module, second: nn.Module) -> bool:
            ours, theirs = list(first.parameters()), list(second.parameters())
            return len(ours) == len(theirs) > 0 and all(
                torch.equal(a, b.to(a)) for a, b in zip(ours, theirs)
            )

        pairs = itertools.product(
            self.modules.keys() - saved.keys(), self.modules.keys() & saved.keys()
        )
        return {
            name: other
            for name, other in sorted(pairs)
            if same(self.modules[name], self.modules[other])
        }

    def _copy_again(self, copies: dict[str, str]) -> None:
        for name, other in copies.items():
            inner = getattr(
                self.modules[name], "module", self.modules[name]
            )  # of torch's AveragedModel
            inner.load_state_dict(self.modules[other].state_dict(), strict=False)
            notice(f"`{name}` is not in the file, so it starts as a copy of the loaded `{other}`")

    def resume(self, checkpoint: dict[str, Any]) -> None:
        """Where the script now builds a thing with another value than it did, such as a rate, that value is taken."""
        saved, path, run = checkpoint.pop("state"), checkpoint["path"], checkpoint.get("run", {})
        copies, edited = self._copies(saved), set[int]()
        for name in (
            name
            for name, was in run.get("families", {}).items()
            if self.families.get(name, was) != was
        ):
            del saved[name]
            edited.add(id(self.objects[name]))
        for name in sorted(saved.keys() ^ self.objects.keys() - copies.keys()):
            notice(
                f"`{name}` is {'in the file, but is no longer used' if name in saved else 'new, and starts afresh'}"
            )
        schedulers = {
            name: x for name, x in self.objects.items() if _can_replay(x) and name in saved
        }
        for name, value in self.objects.items():
            if name not in saved or name in schedulers:
                continue
            try:
                if name in self.modules and (misfits := _misfits(value.state_dict(), saved[name])):
                    raise ValueError(
                        "; ".join(f"{key}: {why}" for key, why in list(misfits.items())[:3])
                    )
                if name in self.settings:
                    before = run.get("optimizers", {}).get(name) or itertools.repeat({})
                    for group, built, was in zip(
                        saved[name]["param_groups"], self.settings[name], before
                    ):
                        group.update(
                            changes := {
                                key: x
                                for key, x in built.items()
                                if key not in was or was[key] != x
                            }
                        )
                        edited |= {id(value)} if changes else set()
                for key, was in run.get("built", {}).get(name, {}).items():
                    if self.built.get(name, {}).get(key, was) != was:
                        saved[name][key] = value.state_dict()[key]
                _load(value, saved[name])
            except (ValueError, RuntimeError) as error:
                raise UserError(
                    f"`{name}` does not fit {path} ({error}). To keep what fits, use --finetune and a new --out."
                ) from error
        self._copy_again(copies)

        for name, scheduler in schedulers.items():
            was = run.get("built", {}).get(name) or {
                k: x for k, x in saved[name].items() if k not in _PROGRESS
            }
            if any(self.built[name].get(key, x) != x for key, x in was.items()):
                edited.add(id(scheduler.optimizer))
        for name, scheduler in schedulers.items():
            if id(scheduler.optimizer) not in edited:
                scheduler.load_state_dict(saved[name])
                if (
                    isinstance(scheduler, LambdaLR) and len(schedulers) == 1
                ):  # its function may read a changed flag
                    for group, base, factor in zip(
                        scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas
                    ):
                        group["lr"] = base * factor(scheduler.last_epoch)
        self._replay(
            {name: x for name, x in schedulers.items() if id(x.optimizer) in edited}, saved
        )

    def _replay(self, schedulers: dict[str, Any], saved: dict[str, Any]) -> None:
        """A scheduler's saved state would undo a new rate or length, so the new one is stepped up to the present."""
        for name, settings in self.settings.items():
            if any(x.optimizer is self.objects[name] for x in schedulers.values()):
                for group, built in zip(self.objects[name].param_groups, settings):
                    group.update(copy.deepcopy(built))
        steps = {
            x: next(n for key, n in leaves(saved[x]) if key.endswith("last_epoch"))
            for x in schedulers
        }
        with (
            warnings.catch_warnings(),
            as_user_error("the new schedule does not reach the saved step"),
        ):
            warnings.simplefilter("ignore")  # that the optimiser has not stepped
            for step, name in itertools.product(range(max(steps.values(), default=0)), schedulers):
                if step < steps[name]:
                    schedulers[name].step()

    def finetune(self, checkpoint: dict[str, Any]) -> None:
        saved, copied, left = checkpoint.pop("state"), 0, list[str]()
        copies = self._copies(saved)
        for name, module in self.modules.items():
            if name in copies or not list(
                module.parameters()
            ):  # statistics of the old run, such as ADA's p
                continue
            if name not in saved:
                left.append(f"{name}: not in the file")
                continue
            misfits = _misfits(module.state_dict(), saved[name])
            fitting = {key: value for key, value in saved[name].items() if key not in misfits}
            module.load_state_dict(fitting, strict=False)
            copied += len(fitting)
            left += [f"{name}.{key}: {why}" for key, why in misfits.items()]
        if not copied:
            raise UserError(
                f"--finetune {checkpoint['path']}: none of its weights fit. Drop the architecture's flags."
            )
        rest = "".join(f"\n  {line}" for line in left)
        notice(
            f"Took {copied} tensors from {checkpoint['path']}."
            + (f" These did not fit:{rest}" if left else "")
        )
        self._copy_again(copies)

    def share(self) -> None:
        """Give every rank the primary's state. It travels on the CPU, so nothing of another rank's lands on GPU 0."""
        for value in self.objects.values() if dist.get_world_size() > 1 else ():
            state = dist.broadcast(on_cpu(value) if dist.is_primary() else None)
            if not dist.is_primary():
                _load(value, state)

    def compare_ranks(self, state: dict[str, Any]) -> None:
        sums = {name: checksum(x) for name, x in leaves(state) if isinstance(x, Tensor)}
        primary = dist.broadcast(sums)
        differing = next(
            (name for name in primary | sums if primary.get(name) != sums.get(name)), None
        )
        for rank, name in enumerate(dist.all_gather(differing)):
            if name is not None:
                raise UserError(
                    f"rank {rank} and rank 0 have drifted apart, first in {name}, so nothing was saved. Something "
                    "changes it from one rank's data: use run.sum for statistics, and SyncBatchNorm for BatchNorm."
                )

    def snapshot(self) -> dict[str, Any]:
        """A copy for saving, once it is known to be finite and the same on all ranks."""
        state = on_cpu(self.objects)
        if dist.get_world_size() > 1:
            self.compare_ranks(state)
        parameters = {
            f"{name}.{key}" for name, x in self.modules.items() for key, _ in x.named_parameters()
        }
        for name, x in leaves(state):
            if isinstance(x, Tensor) and x.is_floating_point() and name not in self._unbounded:
                trained = name in parameters or name.partition(".")[0] in self.settings
                if not (
                    x.isfinite() if trained else ~x.isnan()
                ).all():  # a running minimum may well be infinite
                    raise DivergedError(f"{name} is not finite, so nothing was saved.")
        return state


def _can_replay(value: Any) -> bool:
    return isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau)


def _load(target: Any, state: Any) -> None:
    if isinstance(target, Tensor):
        target.detach().copy_(state)
        return
    target.load_state_dict(state)
    if isinstance(target, Optimizer):  # a fused kernel pairs the elements by their place in memory
        for parameter, entries in target.state.items():
            for key, value in entries.items():
                if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                    entries[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
