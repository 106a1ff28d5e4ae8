"""Loads a checkpoint into the objects named in `Run(...)`, to resume or to fine-tune."""

import copy
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from checkpoints import is_numbered
from errors import UserError, as_user_error
from runtime.console import notice, some

from .state import State, leaves

_SCHEDULER_PROGRESS = ("last_epoch", "_step_count", "_last_lr")


def resume(state: State, saved: dict[str, Any], run: dict[str, Any], path: str) -> None:
    """Load everything. Where the script now passes another setting, such as a rate, that wins."""
    copies, edited = _find_copies(state, saved), set[int]()
    for name, optimizer in state.optimizers.items():
        family = state.initial["families"][name]
        if run.get("families", {}).get(name, family) != family:
            del saved[name]
        if name not in saved or _apply_new_settings(state, name, saved[name], run):
            edited.add(id(optimizer))
    for name in sorted(saved.keys() ^ state.objects.keys() - copies.keys()):
        fate = "in the file, but is no longer used" if name in saved else "new, and starts afresh"
        notice(f"`{name}` is {fate}")

    schedulers = {}
    for name, value in ((name, x) for name, x in state.objects.items() if name in saved):
        if isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau):
            schedulers[name] = value
            continue
        for key in _edited_settings(state, name, run.get("built", {}).get(name, {})):
            saved[name][key] = value.state_dict()[key]
        try:
            if name in state.modules and (misfits := _misfits(value, saved[name])):
                raise ValueError("; ".join(f"{key}: {why}" for key, why in [*misfits.items()][:3]))
            state.load(name, saved.pop(name))  # popped, to free its memory
        except (ValueError, RuntimeError) as error:
            cure = "To keep the weights that fit, use --finetune and a new --out."
            raise UserError(f"`{name}` does not fit {path} ({error}). {cure}") from error
    _refresh_copies(state, copies)

    for name, scheduler in schedulers.items():
        stored = {key: x for key, x in saved[name].items() if key not in _SCHEDULER_PROGRESS}
        if _edited_settings(state, name, run.get("built", {}).get(name) or stored):
            edited.add(id(scheduler.optimizer))
    for name, scheduler in list(schedulers.items()):
        # A LambdaLR is always replayed, because its function may read a flag that has changed.
        alone = len(schedulers) == 1 and isinstance(scheduler, LambdaLR)
        if id(scheduler.optimizer) not in edited and not alone:
            schedulers.pop(name).load_state_dict(saved[name])
    _replay(state, schedulers, saved)


def _apply_new_settings(state: State, name: str, saved: Any, run: dict[str, Any]) -> bool:
    """Put into an optimiser's saved state the settings that the script has changed, if any."""
    before, changed = run.get("optimizers", {}).get(name) or itertools.repeat({}), False
    for group, now, was in zip(saved["param_groups"], state.initial["optimizers"][name], before):
        changes = {key: x for key, x in now.items() if key not in was or was[key] != x}
        group.update(changes)
        changed |= bool(changes)
    return changed


def _edited_settings(state: State, name: str, before: dict[str, Any]) -> list[str]:
    now = state.initial["built"].get(name, {})
    return [key for key, was in before.items() if now.get(key, was) != was]


def _replay(state: State, schedulers: dict[str, Any], saved: dict[str, Any]) -> None:
    """Step new schedulers up to the saved step. Their saved state would undo a new rate."""
    for name, optimizer in state.optimizers.items():
        if any(scheduler.optimizer is optimizer for scheduler in schedulers.values()):
            for group, initial in zip(optimizer.param_groups, state.initial["optimizers"][name]):
                group.update(copy.deepcopy(initial))
    steps = {
        name: next(x for key, x in leaves(saved[name]) if key.endswith("last_epoch"))
        for name in schedulers
    }
    with warnings.catch_warnings(), as_user_error("the new schedule does not reach the saved step"):
        warnings.simplefilter("ignore")  # torch warns that the optimiser has not stepped
        for step, name in itertools.product(range(max(steps.values(), default=0)), schedulers):
            if step < steps[name]:
                schedulers[name].step()


def finetune(state: State, saved: dict[str, Any], path: str) -> None:
    """Load the weights that fit, and list the others."""
    copies, copied, left_out = _find_copies(state, saved), 0, list[str]()
    for name, module in state.modules.items():
        if name in copies or not list(module.parameters()):  # such as ADA's p, from the old data
            continue
        if name not in saved:
            left_out.append(f"{name}: not in the file")
            continue
        misfits = _misfits(module, saved[name])
        fitting = {key: value for key, value in saved[name].items() if key not in misfits}
        module.load_state_dict(fitting, strict=False)
        copied += len(fitting)
        left_out += [f"{name}.{key}: {why}" for key, why in misfits.items()]
    if not copied:
        raise UserError(f"--finetune {path}: none of its weights fit. Drop the architecture flags.")
    rest = "\n  ".join([" These did not fit:", *left_out]) if left_out else ""
    notice(f"Took {copied} tensors from {path}.{rest}")
    _refresh_copies(state, copies)


def _misfits(module: nn.Module, saved: dict[str, Any]) -> dict[str, str]:
    """The reason for each tensor that cannot be loaded."""
    own = module.state_dict()
    reasons = {key: "not in the file" for key in own if key not in saved}
    for key, value in saved.items():
        if key not in own:
            reasons[key] = "only in the file"
        elif isinstance(value, Tensor) and value.shape != own[key].shape:
            reasons[key] = f"{list(value.shape)} in the file, {list(own[key].shape)} here"
    return reasons


def _find_copies(state: State, saved: dict[str, Any]) -> dict[str, str]:
    """The networks, such as a new EMA, that the file lacks and that copy one that it has."""

    def same(first: str, second: str) -> bool:
        a, b = (list(state.modules[name].parameters()) for name in (first, second))
        return len(a) == len(b) > 0 and all(torch.equal(x, y.to(x)) for x, y in zip(a, b))

    pairs = itertools.product(state.modules.keys() - saved, state.modules.keys() & saved)
    return {name: source for name, source in sorted(pairs) if same(name, source)}


def _refresh_copies(state: State, copies: dict[str, str]) -> None:
    for name, source in copies.items():
        inner = getattr(state.modules[name], "module", state.modules[name])  # in an AveragedModel
        inner.load_state_dict(state.modules[source].state_dict(), strict=False)
        notice(f"`{name}` is not in the file, so it starts as a copy of the loaded `{source}`")


def match_classes(
    state: State, saved: dict[str, Any], old: Sequence[str], new: Sequence[str]
) -> None:
    """Reorder the class embeddings in `saved` from the classes `old` to `new`, by name.

    A module declares its class embedding with `class_table = ("embed.weight", axis)`.
    """
    if not (old and new) or list(old) == list(new):
        return None
    if all(name.isdecimal() for name in (*old, *new)):  # folders sort as text: 1, 10, 11, 2
        old, new = ([name.lstrip("0") or "0" for name in names] for names in (old, new))
    elif is_numbered(old) != is_numbered(new):
        return notice("The file's classes or the data's have no names, so they are taken in order.")
    tables = [row for row in _class_tables(state) if row[1] in saved.get(row[0], ())]
    if not tables:
        return notice(
            f"warning: the file has the classes {some(old)}, and the data has {some(new)}. They "
            "are taken in order. To match them by name, set `class_table` (docs/editing.md)."
        )
    numbers = {name: number for number, name in enumerate(old)}
    pairs = [(number, numbers[name]) for number, name in enumerate(new) if name in numbers]

    def reordered(stored: Tensor, fresh: Tensor, axis: int, gain: float = 1) -> Tensor:
        # Rows past the classes, such as the one for "no label", stay at the end.
        extra = [(len(new) + n, len(old) + n) for n in range(stored.shape[axis] - len(old))]
        target, source = torch.tensor([*pairs, *extra], dtype=torch.long).view(-1, 2).T
        rows = stored.index_select(axis, source) * gain
        return fresh.detach().cpu().index_copy(axis, target, rows)

    for name, key, table, axis in tables:
        stored = saved[name][key]
        if stored.shape[1 - axis] != table.shape[1 - axis]:
            continue  # it does not fit anyway, and will be listed
        # StyleGAN2's layer, whose inputs are the classes, divides by the root of their number.
        gain = math.sqrt(len(new) / len(old)) if axis else 1
        saved[name] = saved[name] | {key: reordered(stored, table, axis, gain)}
        for moments in _optimizer_entries(state, saved, table):
            for kind, x in moments.items():
                if isinstance(x, Tensor) and x.shape == stored.shape:
                    moments[kind] = reordered(x, x.mean(axis, keepdim=True).expand_as(table), axis)
    lists = {"Kept": {*old} & {*new}, "New, and starting afresh": {*new} - {*old}}
    lists["Dropped"] = {*old} - {*new}
    parts = [f"{what}: {some(sorted(names))}." for what, names in lists.items() if names]
    return notice(" ".join(["Classes are matched by name.", *parts]))


def _class_tables(state: State) -> Iterator[tuple[str, str, Tensor, int]]:
    for name, module in state.modules.items():
        for prefix, layer in module.named_modules():
            key, axis = getattr(layer, "class_table", ("", 0))
            if key and (table := dict(layer.named_parameters()).get(key)) is not None:
                yield name, f"{prefix}.{key}".lstrip("."), table, axis


def _optimizer_entries(state: State, saved: dict[str, Any], parameter: Tensor) -> Iterator[Any]:
    for name in state.optimizers.keys() & saved:
        order = [p for group in state.optimizers[name].param_groups for p in group["params"]]
        yield from (saved[name]["state"].get(n, {}) for n, p in enumerate(order) if p is parameter)
