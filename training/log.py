"""Means over ranks and steps, and where they go: log.jsonl, TensorBoard and wandb."""

import json
import math
import os
import uuid
from argparse import Namespace
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import distributed as dist
import media
from distributed.checkpoint import replacing
from errors import UserError, as_write_error, import_extra
from runtime.console import notice
from runtime.stop import stop

Row = dict[str, float | None]


class Means:
    """Values wait on their device until a row is due, so logging them never holds up the GPU."""

    def __init__(self, totals: dict[Any, list[float]]) -> None:
        self.totals = totals  # for each name, the sum and count over all ranks since the last row
        self.failures: list[str] = []  # unreadable samples that this rank has met
        self._named: set[str] = set()
        self._entries: list[tuple[Any, Tensor | float, float, bool]] = []

    def add(self, values: dict[Any, Tensor | float], drop_non_finite: bool) -> None:
        """A tensor is copied, since the script may change it later. One kernel copies all the single numbers."""
        singles: dict[torch.device, dict[Any, Tensor]] = defaultdict(dict)
        for name, x in values.items():
            self.totals.setdefault(name, [0, 0])  # in the order of the script
            if not isinstance(x, Tensor):
                self._entries.append((name, float(x), 1, drop_non_finite))
            elif x.dim():
                self.keep(name, x.detach().sum(dtype=torch.float32), x.numel(), drop_non_finite)
            else:
                singles[x.device][name] = x.detach().float()
        for group in singles.values():
            for name, copy in zip(group, torch.stack(list(group.values()))):
                self.keep(name, copy, 1, drop_non_finite)

    def keep(self, name: Any, total: Tensor, count: float, drop_non_finite: bool) -> None:
        """One float32 number that nothing will change."""
        self._entries.append((name, total.reshape(()), count, drop_non_finite))

    def gather(self) -> bool:
        """Add up what all ranks have logged, and name each unreadable sample once. Did any give up on its data?"""
        remote = [x for _, x, _, _ in self._entries if isinstance(x, Tensor) and not x.is_cpu]
        read, mine = (
            iter(torch.stack(remote).tolist() if remote else ()),
            defaultdict(list),
        )  # one wait for them all
        for name, x, count, drop in self._entries:
            if (
                math.isfinite(
                    total := next(read) if isinstance(x, Tensor) and not x.is_cpu else float(x)
                )
                or not drop
            ):
                mine[name].append((total, count))
        ranks = dist.all_gather((mine, set(self.failures), stop.gave_up))
        self._entries.clear()
        self.failures.clear()

        for name in dict.fromkeys(
            [*self.totals, *(name for values, *_ in ranks for name in values)]
        ):
            pairs = [
                self.totals.get(name, (0, 0)),
                *(pair for values, *_ in ranks for pair in values.get(name, [])),
            ]
            # fsum is exact, so the result does not depend on which rank had which value.
            total = math.fsum(x if math.isfinite(x) else math.nan for x, _ in pairs)
            self.totals[name] = [total, sum(count for _, count in pairs)]
        for failure in sorted(
            {failure for _, failures, _ in ranks for failure in failures} - self._named
        ):
            self._named.add(failure)
            notice(f"{failure}; it is not used")
        return any(gave_up for *_, gave_up in ranks)

    def take(self) -> Row:
        """The means since the last call. JSON has no NaN, so a mean that is not finite is None."""
        totals, self.totals = self.totals, {}
        return {
            name: total / count if count and math.isfinite(total) else None
            for name, (total, count) in totals.items()
        }


def check_extras(args: Namespace) -> None:
    if args.tensorboard and dist.is_primary():
        import_extra("tensorboard", "tensorboard", "--tensorboard")
    if args.wandb and dist.is_primary():
        import_extra("wandb", "wandb", "--wandb")


class Log:
    """The primary rank's writers. Opening drops the rows after `step`, which are about to be made again."""

    def __init__(self, folder: Path, step: int, args: Namespace, flags: dict[str, Any]) -> None:
        self._path = folder / "log.jsonl"
        with as_write_error(self._path):
            lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        with replacing(self._path) as file:
            file.writelines(line.rstrip(b"\n") + b"\n" for line in lines if _step_of(line) <= step)

        self._board = self._wandb = None
        if args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # It may have missed rows, so those from the last step that it is known to have are written again.
            self._known = folder / "tensorboard" / "last_step.txt"
            known = 0
            with suppress(OSError, ValueError):
                known = min(step, int(self._known.read_text()))
            self._board = SummaryWriter(str(self._known.parent), purge_step=known + 1)
            for line in lines:
                if known < _step_of(line) <= step:
                    self._to_board(json.loads(line))
        if args.wandb:
            self._wandb = _open_wandb(folder, flags)

    def write(self, step: int, row: Row) -> None:
        row = {name: float(f"{x:.7g}") if isinstance(x, float) else x for name, x in row.items()}
        with as_write_error(self._path), open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        numbers = {name: value for name, value in row.items() if value is not None}
        self._to_board({"step": step, **row})
        if self._wandb:
            self._wandb.log({"step": step, **numbers})

    def _to_board(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if self._board and name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, value, row["step"])

    def show(self, step: int, name: str, image: Path) -> None:
        if self._board:
            self._board.add_image(name, media.to_tensor(media.decode(image.read_bytes())), step)
        if self._wandb:
            import wandb

            self._wandb.log({"step": step, name: wandb.Image(str(image))})

    def sync(self, step: int) -> None:
        """Before a checkpoint: its rows must survive a power cut if it does."""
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


def _open_wandb(folder: Path, flags: dict[str, Any]) -> Any:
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
