"""A run's records: what it starts from, the rows that it logs and the checkpoints that it saves."""

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as c10d

import distributed as dist
from distributed.job import job
from errors import UserError
from model.importers import FORMAT
from runtime.console import notice
from runtime.work import check_readable

from .folder import digest, script
from .log import Log, Means, Row
from .plan import Plan
from .start import check_architecture, show, start_of, storable
from .state import State


def _identity(data: Any) -> dict[str, Any]:
    """A user's own dataset is known by its length, unless it has a `fingerprint` method."""
    fingerprint = data.fingerprint() if hasattr(data, "fingerprint") else str(len(data))
    identity = {
        "fingerprint": fingerprint,
        "length": len(data),
        "classes": list(map(str, getattr(data, "classes", []))),
    }
    return identity | ({"tokenizer": data.tokenizer} if hasattr(data, "tokenizer") else {})


class Keeper:
    """Creating one checks the data and restores the state, but writes nothing. Every rank calls every method."""

    def __init__(self, args: Namespace, data: Any, val: Any, state: State, snapshot: str | None, measure: str) -> None:
        self._args, self._state, self._val, self._snapshot = args, state, val, snapshot
        self._start = start_of(args)
        self.folder, resumed = self._start.folder, self._start.resumed
        saved = resumed.get("run", {})
        self.step, self.images = resumed.get("step", 0), resumed.get("images", 0)
        self.phases, self.skipped = saved.get("phases", {}), saved.get("skipped", 0)
        self.means = Means(saved.get("means", {}))
        self.log: Log | None = None
        self._flags, self._script, self._best = storable(args), digest(script()[1]), math.inf

        self._data = {"path": str(args.path), **_identity(data)}
        self._val_fingerprint = None if val is None else _identity(val)["fingerprint"] + measure
        self._check_data(resumed)
        if dist.is_primary():
            for dataset in (data, val) if val is not None else (data,):
                self.means.failures += check_readable(dataset)
            notes = [*getattr(data, "notes", []), *getattr(val, "notes", [])]
            for note in dict.fromkeys([*notes, *(self._start.checkpoint or {}).get("notes", [])]):
                notice(note)
            if resumed:
                check_architecture(args, resumed)
                state.resume(resumed)
                self._tell_changes(resumed)
            elif self._start.checkpoint:
                state.finetune(self._start.checkpoint)
        state.share()
        self.means.gather()

    def _check_data(self, resumed: dict[str, Any]) -> None:
        args, ranks = self._args, dist.all_gather((self._data["fingerprint"], self._val_fingerprint))
        if others := [rank for rank, seen in enumerate(ranks) if seen != ranks[0]]:
            raise UserError(f"rank {others[0]} finds other data at {args.path} or --val than rank 0. Copy it again.")
        before = resumed.get("data", self._data)
        if self._start.mode == "folder" and before["fingerprint"] != self._data["fingerprint"]:
            raise UserError(
                f"{args.out} belongs to other data: {before['length']} samples at {before['path']}, which differ from "
                f"the {self._data['length']} now at {args.path}. Give a new --out; to build on this run, add "
                f"--ckpt or --finetune {resumed['path']}."
            )

    def _tell_changes(self, resumed: dict[str, Any]) -> None:
        if "on_resume" in resumed:
            notice(resumed["on_resume"])
        for name, before in resumed["flags"].items():
            now = self._flags.get(name, before)
            if show(now) != show(before) and name not in resumed["architecture"]:
                notice(f"--{name} changes from {show(before)} to {show(now)}")
        if resumed.get("run", {}).get("script", self._script) != self._script:
            notice(f"{script()[0].name} has changed since this checkpoint; the new version is used and kept")

    def describe(self, plan: Plan, total_steps: int) -> None:
        args, start, length = self._args, self._start, self._data["length"]
        device = args.device.type + (f", {args.amp}" if args.amp != "off" else "")
        device += ", deterministic" if args.deterministic else ""
        if args.device.type == "cuda" and plan.world_size > 1 and c10d.get_backend() == "gloo":
            device += "; ranks share a GPU, so they talk through gloo, which is slow"
        sizes = {name: sum(p.numel() for p in module.parameters()) for name, module in self._state.modules.items()}
        epochs = (self.images + max(0, total_steps - self.step) * args.batch) / length
        origin = f", resuming from {start.resumed['path']}" if start.resumed else ""
        notice(
            f"data   {args.path}: {length:,} samples"
            + (f", and {len(self._val):,} held out in {args.val}" if self._val else "")
            + "\n"
            f"model  {', '.join(f'{size:,} parameters ({name})' for name, size in sizes.items() if size)}\n"
            f"batch  {plan} ({device})\n"
            f"steps  {self.step} to {total_steps} ({epochs:.4g} epochs){origin}\n"
            f"out    {args.out}" + (" (a dry run: nothing is written)" if args.dry_run else "")
        )

    @contextmanager
    def open(self) -> Iterator[None]:
        """For as long as the loop runs."""
        assert job.watchdog is not None
        if dist.is_primary():
            self.folder.begin(self.step)
            self.log = Log(self.folder.path, self.step, self._args, self._flags)
            if self._val_fingerprint is not None:
                self._best = self.folder.best_score(self._val_fingerprint)
        self._best = dist.broadcast(self._best)
        job.watchdog.folder, job.watchdog.strict = self.folder.path, True
        try:
            yield
        finally:
            job.watchdog.strict = False
            if self.log:
                self.log.close()

    def log_row(self, step: int, images: int, images_per_second: float) -> Row:
        self.means.gather()
        row = self.means.take() | {"images": images, "images_per_second": images_per_second}
        if self.skipped:
            row["skipped"], self.skipped = self.skipped, 0
        if self.log:
            self.log.write(step, row)
        if scores := [f"{name} {x:.4g}" for name, x in row.items() if name.startswith("val_") and x is not None]:
            notice(f"step {step}: {', '.join(scores)}")
        return row

    def save(self, step: int, images: int, row: Row, regular: bool) -> None:
        """Write the step's checkpoint if it is `regular`, and best.pt if `row` has the lowest `val_loss` so far."""
        score = row.get("val_loss")
        paths = [self.folder.checkpoint(step)] if regular else []
        if score is not None and score < self._best:
            self._best = score
            paths.insert(0, self.folder.best)  # first, since a resume from the other would not score this step again
        if not paths:
            return
        self.means.gather()
        checkpoint: dict[str, Any] = {
            "format": FORMAT,
            "kind": self._start.kind,
            "step": step,
            "images": images,
            "architecture": self._args.architecture,
            "flags": self._flags,
            "data": self._data,
            "state": self._state.snapshot(),
            "run": {
                "origin": self._start.origin,
                "script": self._script,
                "optimizers": self._state.settings,
                "phases": self.phases,
                "means": self.means.totals,
                "skipped": self.skipped,
                "val": self._val_fingerprint,
                "best": self._best,
            },
        }
        if self.log:
            self.log.sync()
            for path in paths:
                dist.save_checkpoint(checkpoint, path)
            if regular and self._snapshot:
                small = {key: value for key, value in checkpoint.items() if key != "run"}
                small |= {"step": None, "state": {self._snapshot: checkpoint["state"][self._snapshot]}}
                dist.save_checkpoint(small, self.folder.path / "snapshot" / f"{step:06d}.pt")
            self.folder.prune(self._args.keep)
        dist.synchronize()  # no rank may exit, or count on the file, before it is written
