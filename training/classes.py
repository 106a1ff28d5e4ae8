"""A network that goes on with other classes keeps what it learnt about each one by name, and not by number.

A module says where it keeps that with `class_table = ("embed.weight", axis)`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from checkpoints import is_numbered
from runtime.console import notice, some


def _tables(objects: dict[str, Any]) -> Iterator[tuple[str, str, Tensor, int]]:
    for name, module in objects.items():
        for prefix, layer in module.named_modules() if isinstance(module, nn.Module) else ():
            key, axis = getattr(layer, "class_table", ("", 0))
            if (table := dict(layer.named_parameters()).get(key) if key else None) is not None:
                yield name, f"{prefix}.{key}".lstrip("."), table, axis


def match_classes(
    objects: dict[str, Any], saved: dict[str, Any], old: Sequence[str], new: Sequence[str]
) -> None:
    """Rewrite the states in `saved`, which were trained on the classes `old`, for `new`."""
    if not (old and new) or list(old) == list(new):
        return
    if is_numbered(old) != is_numbered(new):
        return notice(
            "Either the file's classes or the data's have no names, so they are taken in their order."
        )
    tables = [row for row in _tables(objects) if row[1] in saved.get(row[0], ())]
    if not tables:
        return notice(
            f"warning: the file learnt the classes {some(old)}, and the data has {some(new)}. They are taken in their "
            "order. To match them by name, give the network a `class_table` (docs/editing.md)."
        )
    numbers = {name: number for number, name in enumerate(old)}
    pairs = [(number, numbers[name]) for number, name in enumerate(new) if name in numbers]

    def moved(stored: Tensor, fresh: Tensor, axis: int, gain: float = 1) -> Tensor:
        spare = [
            (len(new) + n, len(old) + n) for n in range(stored.shape[axis] - len(old))
        ]  # such as for no label
        to, source = torch.tensor([*pairs, *spare], dtype=torch.long).view(-1, 2).T
        return fresh.detach().cpu().index_copy(axis, to, stored.index_select(axis, source) * gain)

    for name, key, table, axis in tables:
        stored = saved[name][key]
        if stored.shape[1 - axis] != table.shape[1 - axis]:
            continue  # it does not fit anyway, and is listed as such
        # StyleGAN2's layer, whose inputs are the classes, divides by the root of their number.
        saved[name] = saved[name] | {
            key: moved(stored, table, axis, math.sqrt(len(new) / len(old)) if axis else 1)
        }
        for moments in _moments(objects, saved, table):
            for kind, x in moments.items():
                if isinstance(x, Tensor) and x.shape == stored.shape:
                    moments[kind] = moved(x, x.mean(axis, keepdim=True).expand_as(table), axis)
    kept = {new[number] for number, _ in pairs}
    lists = {"Kept": sorted(kept), "New, and starting afresh": [x for x in new if x not in kept]}
    lists["Dropped"] = [x for x in old if x not in kept]
    notice(
        "Classes are matched by name. "
        + " ".join(f"{what}: {some(x)}." for what, x in lists.items() if x)
    )


def _moments(
    objects: dict[str, Any], saved: dict[str, Any], parameter: Tensor
) -> Iterator[dict[str, Any]]:
    for name, optimizer in objects.items():
        if isinstance(optimizer, Optimizer) and name in saved:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            yield from (
                saved[name]["state"].get(n, {}) for n, p in enumerate(parameters) if p is parameter
            )
