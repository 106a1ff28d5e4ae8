"""The objects named in `Run(...)`: saving them, restoring them, and checking that the ranks agree."""

import copy
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import distributed as dist
from distributed.checkpoint import on_cpu
from errors import UserError
from runtime.console import notice


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, f"{name}.{key}" if name else str(key))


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
                raise UserError(f"Run cannot save `{name}`. Give a tensor, or something that has a state_dict.")
        self.objects: dict[str, Any] = {
            name: dist.unwrap(x) if isinstance(x, nn.Module) else x for name, x in objects.items()
        }
        self.modules = {name: x for name, x in self.objects.items() if isinstance(x, nn.Module)}
        # How the script built its optimisers, before any schedule: this tells an edit from a schedule's work.
        self.settings = {
            name: [{key: copy.copy(x) for key, x in group.items() if key != "params"} for group in value.param_groups]
            for name, value in self.objects.items()
            if isinstance(value, Optimizer)
        }

    def parameters(self) -> list[Tensor]:
        loose = [value for value in self.objects.values() if isinstance(value, Tensor) and value.requires_grad]
        return [*(p for module in self.modules.values() for p in module.parameters() if p.requires_grad), *loose]

    def resume(self, checkpoint: dict[str, Any]) -> None:
        saved, path = checkpoint.pop("state"), checkpoint["path"]
        for name in sorted(saved.keys() ^ self.objects.keys()):
            notice(f"`{name}` is {'in the file, but is no longer used' if name in saved else 'new, and starts afresh'}")
        for name, value in self.objects.items():
            if name not in saved:
                continue
            try:
                if name in self.modules and (misfits := _misfits(value.state_dict(), saved[name])):
                    raise ValueError("; ".join(f"{key}: {why}" for key, why in list(misfits.items())[:3]))
                if name in self.settings:
                    before = checkpoint.get("run", {}).get("optimizers", {}).get(name) or itertools.repeat({})
                    for group, built, was in zip(saved[name]["param_groups"], self.settings[name], before):
                        group.update({key: x for key, x in built.items() if key not in was or was[key] != x})
                _load(value, saved[name])
            except (ValueError, RuntimeError) as error:
                raise UserError(
                    f"`{name}` does not fit {path} ({error}). To keep what fits, use --finetune and a new --out."
                ) from error

    def finetune(self, checkpoint: dict[str, Any]) -> None:
        saved, copied, left = checkpoint.pop("state"), 0, list[str]()
        for name, module in self.modules.items():
            if not list(module.parameters()):  # statistics of the old run, such as ADA's p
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
            raise UserError(f"--finetune {checkpoint['path']}: none of its weights fit. Drop the architecture's flags.")
        rest = "".join(f"\n  {line}" for line in left)
        notice(f"Took {copied} tensors from {checkpoint['path']}." + (f" These did not fit:{rest}" if left else ""))

    def share(self) -> None:
        """Give every rank the primary's state. It travels on the CPU, so nothing of another rank's lands on GPU 0."""
        for value in self.objects.values() if dist.get_world_size() > 1 else ():
            state = dist.broadcast(on_cpu(value) if dist.is_primary() else None)
            if not dist.is_primary():
                _load(value, state)

    def snapshot(self) -> dict[str, Any]:
        """A copy for saving, once it is known to be finite and the same on all ranks."""
        state = on_cpu(self.objects)
        tensors = dict(_tensors(state))
        sums = {name: zlib.crc32(x.contiguous().view(-1).view(torch.uint8).numpy().data) for name, x in tensors.items()}
        primary = dist.broadcast(sums)
        differing = next((name for name in primary | sums if primary.get(name) != sums.get(name)), None)
        for rank, name in enumerate(dist.all_gather(differing)):
            if name is not None:
                raise UserError(
                    f"rank {rank} and rank 0 have drifted apart, first in {name}, so nothing was saved. Something "
                    "changes it from one rank's data: use run.sum for statistics, and SyncBatchNorm for BatchNorm."
                )
        for name, tensor in tensors.items():
            trained = name.partition(".")[0] in self.modules or name.partition(".")[0] in self.settings
            if tensor.is_floating_point() and not (tensor.isfinite() if trained else ~tensor.isnan()).all():
                raise UserError(f"{name} is not finite, so nothing was saved. Resume with a lower --lr.")
        return state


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
