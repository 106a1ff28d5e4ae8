"""A run's records: what it starts from, the rows that it logs and the checkpoints that it saves."""

import math
import multiprocessing
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as c10d
from torch import Tensor

import distributed as dist
from distributed.job import job
from errors import UserError, as_write_error
from model.importers import FORMAT
from runtime.console import notice
from runtime.evaluation import check_readable

from .changes import Changes, measures_differ, tell_changed
from .classes import match_classes
from .code import Code
from .data import Data
from .health import DivergedError, Health
from .log import Log, Means, Row
from .plan import Plan
from .start import check_architecture, start_of, storable
from .state import State


def _classes(checkpoint: dict[str, Any]) -> list[str]:
    numbers = map(str, range(checkpoint["architecture"].get("n_class", 0)))
    return checkpoint.get("data", {}).get("classes") or list(numbers)


class Keeper:
    """Creating one checks the data and restores the state, but writes nothing. Every rank calls every method."""

    def __init__(
        self, args: Namespace, data: Any, val: Any, state: State, snapshot: str | None, measure: str
    ) -> None:
        self._args, self._state, self._val, self._snapshot = args, state, val, snapshot
        self._start = start_of(args)
        self.folder, resumed = self._start.folder, self._start.resumed
        saved = resumed.get("run", {})
        self.step, self.images = resumed.get("step", 0), resumed.get("images", 0)
        self.phases, self.skipped = saved.get("phases", {}), saved.get("skipped", 0)
        self.means = Means(saved.get("means", {}))
        self.log: Log | None = None
        self._flags, self._code, self._best = storable(args), Code(), math.inf
        self.changes, self.health = (
            Changes(self._start, self._flags, self._code),
            Health(saved.get("health", {})),
        )
        if dist.broadcast(self.changes.may_change_loss):
            self.health.forget_level()
        self.skipped_steps: set[int] = set()  # since the last judgement
        self.scored_with: set[str] = set()  # what the code that logs `val_loss` reads
        self._rival: dict[str, Any] | None = None  # best.pt as this launch found it
        self._told = self._unproven = False

        self.data, self._held_out = (
            Data(data, args.path),
            None if val is None else Data(val, args.val),
        )
        self._measure = measure
        self._check_data(resumed)
        if not args.workers or multiprocessing.get_start_method() == "fork":
            self.data.keep_decoded(args.decoded_gb)
        if dist.is_primary():
            for dataset in (data, val) if val is not None else (data,):
                self.means.failures += check_readable(dataset)
            notes = [*getattr(data, "notes", []), *getattr(val, "notes", []), *self.data.warnings()]
            if not getattr(args, "old_relu", False):  # a VQ-VAE's one note would ask for that flag
                notes += (self._start.checkpoint or {}).get("notes", [])
            for note in dict.fromkeys(notes):
                notice(note)
            if resumed:
                # The same data may have other classes than an earlier release found in it.
                regrouped = (
                    self._start.mode == "folder"
                    and _classes(resumed)
                    and self.data.record["classes"]
                )
                check_architecture(args, resumed, ["n_class"] if regrouped else [])
            if checkpoint := self._start.checkpoint:
                match_classes(
                    state.objects,
                    checkpoint["state"],
                    _classes(checkpoint),
                    self.data.record["classes"],
                )
                (state.resume if resumed else state.finetune)(checkpoint)
            self.changes.tell()
        state.share()
        self.means.gather()

    def _check_data(self, resumed: dict[str, Any]) -> None:
        args, now = self._args, self.data.record
        ranks = dist.all_gather(
            (self.data.fingerprint, self._held_out and self._held_out.fingerprint)
        )
        if others := [rank for rank, seen in enumerate(ranks) if seen != ranks[0]]:
            raise UserError(
                f"rank {others[0]} finds other data at {args.path} or --val than rank 0. Copy it again."
            )
        before = resumed.get("data", now)
        made_by = [(record.get("tokenizer") or {}).get("id") for record in (before, now)]
        if self._start.mode == "ckpt" and all(made_by) and made_by[0] != made_by[1]:
            notice(
                f"warning: {resumed['path']} learnt another tokenizer's codes. These mean something else."
            )
        with dist.extra_time():
            if (
                not dist.is_primary()
                or self._start.mode != "folder"
                or before["fingerprint"] == now["fingerprint"]
            ):
                return
            if not self.data.was(before["fingerprint"], resumed):
                example = self.data.difference(self.folder.listing)
                raise UserError(
                    f"{args.out} belongs to other data: {before['length']} samples at {before['path']}, which differ "
                    f"from the {now['length']} now at {args.path}{f' ({example})' if example else ''}. Give a new "
                    f"--out; to build on this run, add --ckpt or --finetune {resumed['path']}."
                )
            notice(
                f"{args.path} is unchanged, but the release that began this run read it in another way. The run goes "
                f"on with {now['length']:,} samples, where it had {before['length']:,}."
            )

    def describe(self, plan: Plan, total_steps: int) -> None:
        args, start, length = self._args, self._start, self.data.record["length"]
        device = args.device.type + (f", {args.amp}" if args.amp != "off" else "")
        device += ", deterministic" if args.deterministic else ""
        if args.device.type == "cuda" and plan.world_size > 1 and c10d.get_backend() == "gloo":
            device += "; ranks share a GPU, so they talk through gloo, which is slow"
        sizes = {
            name: sum(p.numel() for p in module.parameters())
            for name, module in self._state.modules.items()
        }
        epochs = (self.images + max(0, total_steps - self.step) * args.batch) / length
        origin = f", resuming from {start.resumed['path']}" if start.resumed else ""
        notice(
            f"data   {self.data}"
            + (f", and {len(self._val):,} held out in {args.val}" if self._val else "")
            + "\n"
            f"model  {', '.join(f'{size:,} parameters ({name})' for name, size in sizes.items() if size)}\n"
            f"batch  {plan} ({device})\n"
            f"steps  {self.step} to {total_steps} ({epochs:.4g} epochs){origin}\n"
            f"out    {args.out}" + (" (a dry run: nothing is written)" if args.dry_run else "")
        )

    @contextmanager
    def open(self, step: int) -> Iterator[None]:
        """For as long as the loop runs."""
        assert job.watchdog is not None
        if dist.is_primary():
            self.folder.begin(step, self._code)
            before = self._start.resumed.get("data", {}).get("fingerprint")
            if before != self.data.fingerprint or not self.folder.listing.exists():
                self.data.keep_listing(self.folder.listing)
            self.log = Log(self.folder.path, step, self._args, self._flags)
        read_best = dist.primary_only(self.folder.best_so_far)
        self._rival = None if self._val is None else dist.broadcast(read_best())
        self._best = self._rival["run"]["best"] if self._rival else math.inf
        job.watchdog.folder, job.watchdog.strict = self.folder.path, True
        try:
            yield
        finally:
            job.watchdog.strict = False
            if self.log:
                self.log.close()

    def note_loss(self, step: int, loss: Tensor, micro_batches: int) -> None:
        self.means.keep((step, micro_batches), loss, 1, drop_non_finite=False)

    def _gather(self, step: int) -> None:
        """Bring the ranks' logged values together, and judge the steps since the last time."""
        means = self.means
        if means.gather():  # some rank left its share of the validation data unread
            means.totals = {
                name: total
                for name, total in means.totals.items()
                if not str(name).startswith("val_")
            }
        for number, count in sorted(name for name in means.totals if isinstance(name, tuple)):
            self.health.judge(
                number, means.totals.pop((number, count))[0] / count, number in self.skipped_steps
            )
        self.skipped_steps.clear()
        if self.health.diverged and not self._told:
            notice(
                f"warning: the loss has exploded, or updates keep being skipped. {self.way_back(step)}"
            )
        self._told = self.health.diverged

    def way_back(self, step: int) -> str:
        sound = [
            self.folder.checkpoint(number)
            for number in self.health.sound(self.folder.steps(), step)
        ]
        if self._start.mode == "ckpt" and len(sound) < 2:
            sound = sound or [self._start.resumed["path"]]
        since = (
            f"The trouble began at step {first}. " if (first := self.health.first_bad_step) else ""
        )
        if not sound:
            return f"{since}No checkpoint is from before it. Start again with a lower --lr and a new --out."
        later = (
            f" {sound[1]} is kept too, but its own last update may be the cause."
            if len(sound) > 1
            else ""
        )
        return (
            f"{since}The last healthy checkpoint is {sound[0]}, and it will not be pruned.{later} To go back, run the "
            f"command with --ckpt {sound[0]}, a new --out and a lower --lr."
        )

    @contextmanager
    def advising(self, step: int) -> Iterator[None]:
        """A run that diverges, as all ranks find at once, ends with the way back."""
        try:
            yield
        except DivergedError as error:
            self._told = True
            self._gather(step)
            raise UserError(dist.broadcast(f"{error} {self.way_back(step - 1)}")) from error

    def log_row(self, step: int, images: int, images_per_second: float) -> Row:
        self._gather(step)
        row = self.means.take() | {"images": images, "images_per_second": images_per_second}
        if self.skipped:
            row["skipped"], self.skipped = self.skipped, 0
        if self.log:
            self.log.write(step, row)
            if self._unproven:
                self._prune(step, final=False)
        if scores := [
            f"{name} {x:.4g}"
            for name, x in row.items()
            if name.startswith("val_") and x is not None
        ]:
            notice(f"step {step}: {', '.join(scores)}")
        return row

    def _prune(self, step: int, final: bool) -> None:
        """While the run goes on, a checkpoint replaces the one before it only once the next step has gone well."""
        saved = self.folder.steps()
        doubtful = self.health.first_bad_step is not None or not final
        self._unproven = self._args.keep == 1 and step in saved
        spared = self.health.sound(saved, step) if doubtful else []
        self.folder.prune(self._args.keep, [*spared, self.health.record.get("last_low", step)])

    def _start_over_if_unlike(self) -> None:
        """At the first score: is best.pt's of the same kind?"""
        rival, self._rival = self._rival, None
        if rival is None:
            return
        assert self._held_out is not None
        same = self._held_out.was(rival["run"]["val"], rival, self._measure)
        other = None if same else "--val has changed, or its measure has"
        if why := other or measures_differ(
            rival["flags"], self._flags, dist.broadcast(self.scored_with)
        ):
            self._best = math.inf
            if dist.is_primary():
                kept = self.folder.retire_best(rival["step"])
                notice(
                    f"{why}, so this score replaces {self.folder.best}. The best until now is kept as {kept.name}."
                )

    def save(self, step: int, images: int, row: Row, regular: bool, final: bool) -> None:
        """Write the step's checkpoint if it is `regular`, and best.pt if `row` has the lowest `val_loss` so far."""
        paths = [self.folder.checkpoint(step)] if regular else []
        if (score := row.get("val_loss")) is not None:
            self._start_over_if_unlike()
            if score < self._best:
                self._best = score
                paths.insert(
                    0, self.folder.best
                )  # first, as a resume from the other would not score this step again
        if not paths:
            return
        self._gather(step)
        with self.advising(step):
            state = self._state.snapshot()
        if regular:
            self.health.note_save(step)
        if self.log and (late := self._code.look_again()):
            tell_changed(
                late.intersection(self._code.changed_since(self._start.resumed.get("run", {})))
            )
            with as_write_error(self.folder.path):
                self._code.keep(self.folder.path, self.step)
        checkpoint: dict[str, Any] = {
            "format": FORMAT,
            "kind": self._start.kind,
            "step": step,
            "images": images,
            "architecture": self._args.architecture,
            "flags": self._flags,
            "data": self.data.record,
            "state": state,
            "run": {
                "origin": self._start.origin,
                **self._code.record,
                "defaults": self._start.defaults,
                "built": self._state.built,
                "health": self.health.record,
                "optimizers": self._state.settings,
                "families": self._state.families,
                "phases": self.phases,
                "means": self.means.totals,
                "skipped": self.skipped,
                "val": self._held_out and self._held_out.fingerprint + self._measure,
                "best": self._best,
            },
        }
        if self.log:
            self.log.sync(step)
            for path in paths:
                dist.save_checkpoint(checkpoint, path)
            if regular and self._snapshot:
                small = {key: value for key, value in checkpoint.items() if key != "run"}
                small |= {
                    "step": None,
                    "state": {self._snapshot: checkpoint["state"][self._snapshot]},
                }
                dist.save_checkpoint(small, self.folder.path / "snapshot" / f"{step:06d}.pt")
            self._prune(step, final)
        dist.synchronize()  # no rank may exit, or count on the file, before it is written
