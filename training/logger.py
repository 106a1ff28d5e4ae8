"""Averages logged values over ranks and steps, and writes log.jsonl, TensorBoard and wandb."""

import json
import math
import os
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

import distributed as dist
import media
from cli.console import notice
from cli.flags import Flags
from distributed.checkpoint import replacing
from errors import UserError, as_write_error, import_extra
from model.spec import JsonObject
from sources.passes import too_many_unreadable, unreadable_error

if TYPE_CHECKING:
    import wandb

Row = dict[str, float | None]


class _Entry(NamedTuple):
    name: str | int  # a number stands for the loss of that step
    total: Tensor | float
    count: float  # type: ignore[assignment]
    drop_non_finite: bool
    weight: float = 1  # of both


class Means:
    """Values stay on their device until a row is due, so that logging never stalls the GPU."""

    def __init__(self, saved: StateDict, samples: int) -> None:
        self._samples = samples  # in the training and validation data
        # For each name, the sum and the count over all ranks since the last row.
        self._totals: dict[str | int, list[float]] = saved.get("means", {})
        self.skipped: int = saved.get("skipped", 0)  # updates, since the last row
        self.failures: list[str] = []  # unreadable samples that this rank has met
        self._reported: set[str] = set()
        self._entries: list[_Entry] = []
        self._mark: tuple[int, int] | None = None

    def state_dict(self) -> StateDict:
        return {"means": self._totals, "skipped": self.skipped}

    def add(
        self, values: dict[str, Tensor | float], drop_non_finite: bool, weight: int = 1
    ) -> None:
        """A scalar counts `weight` times. Tensors are copied, as the script may change them."""
        scalars: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
        for name, x in values.items():
            self._totals.setdefault(name, [0, 0])  # keeps the script's order
            if not isinstance(x, Tensor):
                self._entries.append(_Entry(name, float(x), 1, drop_non_finite, weight))
            elif x.dim():
                total = x.detach().sum(dtype=torch.float32)
                self._entries.append(_Entry(name, total, x.numel(), drop_non_finite))
            else:
                scalars[x.device][name] = x.detach().float()
        for group in scalars.values():
            copies = zip(group, torch.stack(list(group.values())))  # in one kernel
            self._entries += [_Entry(name, x, 1, drop_non_finite, weight) for name, x in copies]

    def add_loss(self, step: int, loss: Tensor | float) -> None:
        self._entries.append(
            _Entry(step, loss.reshape(()) if isinstance(loss, Tensor) else loss, 1, False)
        )

    def mark(self) -> None:
        self._mark = len(self._entries), len(self._totals)

    def drop_since_mark(self) -> None:
        if self._mark:
            entries, names = self._mark
            del self._entries[entries:]
            self._totals = dict(list(self._totals.items())[:names])

    def gather(self) -> dict[int, float]:
        """Add up what all ranks have logged. Returns the sum of each step's losses."""
        on_gpu = [x for _, x, *_ in self._entries if isinstance(x, Tensor) and not x.is_cpu]
        copied = iter(torch.stack(on_gpu).tolist() if on_gpu else ())  # one wait for all of them
        own = defaultdict(list)
        for name, x, count, drop_non_finite, weight in self._entries:
            total = next(copied) if isinstance(x, Tensor) and not x.is_cpu else float(x)
            if math.isfinite(total) or not drop_non_finite:
                own[name].append((total * weight, count * weight))
        values, failures = zip(*dist.all_gather((own, set(self.failures))))
        self._mark = None
        self._entries.clear()
        self.failures.clear()

        for name in dict.fromkeys(name for rank in values for name in rank):
            pairs = [self._totals.get(name, (0, 0)), *(x for rank in values for x in rank[name])]
            # fsum is exact, so the result does not depend on which rank had which value.
            total = math.fsum(x if math.isfinite(x) else math.nan for x, _ in pairs)
            self._totals[name] = [total, sum(count for _, count in pairs)]
        for failure in sorted(set().union(*failures) - self._reported):
            self._reported.add(failure)
            notice(f"{failure}; it is not used")
        if too_many_unreadable(len(self._reported), self._samples):
            raise unreadable_error(sorted(self._reported))
        steps = sorted(name for name in self._totals if isinstance(name, int))
        return {step: self._totals.pop(step)[0] for step in steps}

    def take(self) -> Row:
        """The means since the last call. JSON has no NaN, so a mean that is not finite is None."""
        row: Row = {
            str(name): total / count if count and math.isfinite(total) else None
            for name, (total, count) in self._totals.items()
        }
        row |= {"skipped": self.skipped} if self.skipped else {}
        row |= {"unreadable": len(self._reported)} if self._reported else {}
        self._totals = {}
        self.skipped = 0
        return row


@dist.primary_only
def check_extras(**wanted: bool) -> None:
    for name in filter(wanted.get, wanted):
        import_extra(name, name, f"--{name}")


class Logger:
    """Rank 0's writers. Opening one drops the rows after `step`, which will be made again."""

    def __init__(
        self, folder: Path, step: int, flags: Flags, tensorboard: bool, wandb: bool
    ) -> None:
        self._path = folder / "log.jsonl"
        with as_write_error(self._path):
            lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        with replacing(self._path) as file:
            file.writelines(line.rstrip(b"\n") + b"\n" for line in lines if _step_of(line) <= step)

        self._wandb = _open_wandb(folder, flags) if wandb else None
        self._board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # Earlier launches may have run without it, so it gets the rows that it lacks.
            self._known = folder / "tensorboard" / "last_step.txt"
            known = 0
            with suppress(OSError, ValueError):
                known = min(step, int(self._known.read_text()))
            self._board = SummaryWriter(str(self._known.parent), purge_step=known + 1)
            for line in lines:
                if known < _step_of(line) <= step:
                    self._to_board(json.loads(line))

    def write(self, step: int, row: Row) -> None:
        row = {name: float(f"{x:.7g}") if isinstance(x, float) else x for name, x in row.items()}
        with as_write_error(self._path), open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        numbers = {name: value for name, value in row.items() if value is not None}
        if scores := [f"{name} {x:.4g}" for name, x in numbers.items() if name.startswith("val_")]:
            notice(f"step {step}: {', '.join(scores)}")
        self._to_board({"step": step, **row})
        if self._wandb:
            self._wandb.log({"step": step, **numbers})

    def _to_board(self, row: JsonObject) -> None:
        for name, value in row.items():
            if self._board and name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, value, row["step"])

    def add_image(self, step: int, name: str, image: Path) -> None:
        if self._board:
            self._board.add_image(name, media.to_tensor(media.decode(image.read_bytes())), step)
        if self._wandb:
            import wandb

            self._wandb.log({"step": step, name: wandb.Image(str(image))})

    def sync(self, step: int) -> None:
        """Call before a save, so that the log survives any power cut that the checkpoint does."""
        with as_write_error(self._path), open(self._path, "ab") as file:
            os.fsync(file.fileno())
        if self._board:
            self._board.flush()
            with as_write_error(self._known):
                self._known.write_text(str(step))

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()
        self._board = self._wandb = None


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):  # a user's own line, or one that a kill cut short
        return 0 if line.endswith(b"\n") else math.inf


def _open_wandb(folder: Path, flags: Flags) -> "wandb.Run":
    import wandb

    with as_write_error(folder / "wandb_id.txt") as path:
        if not path.exists():
            path.write_text(uuid.uuid4().hex)
    try:
        project = os.environ.get("WANDB_PROJECT", "lockstep")
        run = wandb.init(
            project=project,
            name=folder.name,
            id=path.read_text().strip(),
            resume="allow",
            dir=folder,
        )
    except wandb.Error as error:
        raise UserError(
            f"--wandb: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    run.config.update(flags, allow_val_change=True)
    run.define_metric("*", step_metric="step")  # wandb's own step cannot go back after a resume
    return run
