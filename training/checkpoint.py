"""`Checkpointer` restores a run, says what has changed since, and saves and prunes checkpoints."""

import copy
import math
import sys
from argparse import Namespace
from concurrent import futures
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

import distributed as dist
import media
from checkpoints import keep_tokenizer
from distributed.checkpoint import replacing
from errors import UserError
from model.migrate import FORMAT
from runtime.console import notice

from .data import ask, data_record, fingerprint
from .flags import LENGTHS, UNSTORED, redacted
from .folder import SourceFiles, read_header
from .health import Health
from .nodes import check_same, note_checkpoint
from .resume import ResumeInfo, changed_flags, check_architecture, show, storable
from .script import LIBRARY_FOLDERS, quoted
from .state import State, leaves

BACKGROUND_BYTES = 2**26  # a smaller state is written at once, as that takes no time

# These flags cannot change what a loss measures. Any other might, including one that a user adds.
_NEUTRAL_FLAGS = {
    *(*LENGTHS, "lr", "sched", "warmup", "clip", "batch", "micro_batch", "seed", "cfg", "amp"),
    *("deterministic", "mirror", "keep", "save_every", "sample_every", "log_every", "eval_every"),
    *("n_sample", "val", "features", "activation_checkpointing"),
}


class Checkpointer:
    """Creating one checks the data and restores `state`, but writes nothing.

    Every rank calls every method. Only rank 0 reads and writes the files.
    """

    def __init__(
        self, args: Namespace, data: Any, val: Any, state: State, snapshot: str | None, measure: str
    ) -> None:
        self._args, self._dataset, self._state, self._snapshot = args, data, state, snapshot
        self._info: ResumeInfo = args.resume_info
        self._folder, self._resumed = self._info.folder, self._info.resumed
        self._code, self.flags = SourceFiles(), storable(vars(args))
        self.data = data_record(data, str(args.path))
        self._val = None if val is None else fingerprint(val) + measure
        self._best: float | None = None  # the val_loss of best.pt, once that has been read
        self._thread = futures.ThreadPoolExecutor(1)
        self._writing: futures.Future[None] | None = None
        self._unconfirmed: tuple[int, Path] | None = None  # a save that may be unfinished
        self.health = Health(**self._resumed.get("run", {}).get("health", {}))

        # Secrets, and values that are not plain, such as a Path.
        given = {*self._info.typed, *self._resumed.get("flags", {})} & vars(args).keys()
        self._withheld = sorted(given - self.flags.keys() - UNSTORED)
        for name in set(self._resumed.get("run", {}).get("withheld", ())) & vars(args).keys():
            if name not in self._info.typed:
                raise UserError(
                    f"the run did not store --{name}, which may be a secret or is not a plain "
                    "value. Type it again."
                )
        # The flags are compared again, because the data and a checkpoint have now filled some in.
        shared = {"DATA": data, "--val": val, "DATA's fingerprint": self.data["fingerprint"]}
        shared |= {"--val's fingerprint": self._val} | {f"--{k}": x for k, x in self.flags.items()}
        check_same(shared)
        self._check_data()
        if self._info.checkpoint and dist.is_primary():
            self._restore(self._info.checkpoint)
        state.broadcast()
        rescaled = self._resumed and dist.broadcast(self._loss_change(self._resumed))
        if rescaled and not self.health.diverged:  # earlier losses say nothing about the new one
            self.health.lowest, self.health.recent = math.inf, []

    def _check_data(self) -> None:
        args, now, before = self._args, self.data, self._resumed.get("data", self.data)
        made_by = {(record.get("tokenizer") or {}).get("id") for record in (before, now)} - {None}
        if self._info.mode == "ckpt" and len(made_by) > 1:
            notice(f"warning: {self._resumed['path']} was trained on another tokenizer's codes.")

        key = "fingerprint" if before.get("fingerprint") else "length"
        if self._info.mode == "folder" and before[key] != now[key] and dist.is_primary():
            example = None
            with dist.extra_time(), suppress(OSError):
                example = ask(self._dataset, "difference", None, self._folder.listing.read_bytes())
            raise UserError(
                f"{args.out} belongs to other data: {before['length']} samples at "
                f"{before['path']}, which differ from the {now['length']} now at {args.path}"
                f"{f' ({example})' if example else ''}. Give a new --out. To build on this run, "
                f"add --ckpt or --finetune {quoted(self._resumed['path'])}."
            )

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        from . import restore

        numbers = map(str, range(checkpoint["architecture"].get("n_class", 0)))
        old, new = checkpoint.get("data", {}).get("classes") or list(numbers), self.data["classes"]
        # Data that is recognised by its length alone may now have other classes.
        regrouped = self._info.mode == "folder" and old and new
        check_architecture(self._args, self._resumed, ["n_class"] if regrouped else [])
        for note in checkpoint.get("notes", []) if not vars(self._args).get("old_relu") else ():
            notice(note)  # a VQ-VAE's one note suggests --old_relu
        saved = checkpoint.pop("state")
        restore.match_classes(self._state, saved, old, new)
        if not self._resumed:
            return restore.finetune(self._state, saved, checkpoint["path"])
        restore.resume(self._state, saved, checkpoint.get("run", {}), checkpoint["path"])
        return self._report_changes()

    def _changed_flags(self, checkpoint: dict[str, Any]) -> dict[str, str]:
        """A flag that is newer than the checkpoint counts as having had its default."""
        info = self._info
        newer = {k: x for k, x in info.plain_defaults.items() if x is not None or k in info.typed}
        before = (newer if "run" in checkpoint else {}) | checkpoint["flags"]
        changes = changed_flags(before, self.flags)
        return {k: text for k, text in changes.items() if k not in checkpoint["architecture"]}

    def _edits(self, checkpoint: dict[str, Any]) -> list[str]:
        """The changed files that may define the model or the loss."""
        files = self._code.changed_since(checkpoint.get("run", {}))
        library = (*LIBRARY_FOLDERS, "distributed")
        return [f"{name} has changed" for name in files if name.partition("/")[0] not in library]

    def _loss_change(self, checkpoint: dict[str, Any]) -> str | None:
        """Why a loss in this checkpoint might not be comparable with the present one."""
        changes = self._changed_flags(checkpoint)
        if len({media.fixed_crop(x.get("crop")) for x in (checkpoint["flags"], self.flags)}) == 1:
            changes.pop("crop", None)  # validation never crops at random
        reasons = [text for name, text in changes.items() if name not in _NEUTRAL_FLAGS]
        return next(iter([*reasons, *self._edits(checkpoint)]), None)

    def _report_changes(self) -> None:
        run, info = self._resumed.get("run", {}), self._info
        lines = [self._resumed.get("on_resume"), *self._changed_flags(self._resumed).values()]
        lines += [f"{x} has changed since this checkpoint" for x in self._code.changed_since(run)]
        edited_defaults = changed_flags(run.get("defaults", {}), info.defaults)
        for name in (name for name in edited_defaults if name not in info.typed):
            new, used = show(info.defaults[name]), show(self.flags.get(name))
            if new != used and self._edits(self._resumed):
                fixed = name in self._resumed["architecture"]
                how = "that needs a new --out" if fixed else f"to change it, type --{name} {new}"
                lines.append(
                    f"The default of --{name} is now {new}, but the run keeps its own {used}; "
                    f"{how}."
                )
        for line in filter(None, lines):
            notice(line)

    def nothing_to_train(self) -> None:
        """The command that finished the run succeeds, as after a requeue. Any other is refused."""
        changes = [*self._changed_flags(self._resumed).values(), *self._edits(self._resumed)]
        done = f"{self._resumed['path']} is already at step {self._resumed['step']}"
        more = "To train for longer, raise --iter, --epoch or --kimg."
        if changes or self._info.mode != "folder":
            though = f", though {' and '.join(changes[:3])}" if changes else ""
            raise UserError(
                f"{done}, so nothing would be trained{though}. For another experiment, give "
                f"another --out than {self._args.out}. {more}"
            )
        notice(f"{done}. {more}")

    @dist.primary_only
    def begin(self, step: int) -> None:
        """The first writes to the run folder."""
        self._folder.begin(step, self._code, redacted(sys.argv[1:], self._info.typed))
        if self.data.get("tokenizer"):
            keep_tokenizer(self._dataset, self._folder.path)
        same = self._resumed.get("data", {}).get("fingerprint") == self.data["fingerprint"]
        if not (same and self._folder.listing.exists()) and (text := ask(self._dataset, "listing")):
            with replacing(self._folder.listing) as file:
                file.write(text)

    def recovery_advice(self) -> str:
        self.flush()
        paths = [self._folder.checkpoint(x) for x in self.health.healthy(self._folder.steps())]
        paths = paths or ([self._resumed["path"]] if self._info.mode == "ckpt" else [])
        since = f"The trouble began at step {self.health.good_step + 1}."
        if not paths:
            return f"{since} No checkpoint is older. Start again with a lower --lr and a new --out."
        later = f" {paths[-1]} is kept too, but its last update may be the cause."
        return (
            f"{since} The last healthy checkpoint is {paths[0]}, and it will not be pruned."
            f"{later if len(paths) > 1 else ''} To go back, run the command with "
            f"--ckpt {quoted(paths[0])}, a new --out and a lower --lr."
        )

    def is_best(self, val_loss: float | None) -> bool:
        if val_loss is None:
            return False
        best = dist.broadcast(self._score_to_beat()) if self._best is None else self._best
        assert best is not None
        self._best = min(best, val_loss)  # in this order, a NaN is never the best
        return val_loss < best

    @dist.primary_only
    def _score_to_beat(self) -> float:
        """It is read from best.pt, which may be newer than the checkpoint that was resumed."""
        if not (best := read_header(self._folder.best)):
            return math.inf
        other_data = best["run"]["val"] != self._val and "--val has changed, or its metric has"
        if not (why := other_data or self._loss_change(best)):
            return best["run"]["best"]
        kept = self._folder.retire_best(best["step"])
        notice(
            f"{why}, so this score replaces {self._folder.best}. The old one is now {kept.name}."
        )
        return math.inf

    def save(
        self,
        step: int,
        images: int,
        progress: dict[str, Any],
        regular: bool,
        best: bool,
        final: bool,
    ) -> None:
        """Write the step's numbered checkpoint if `regular`, and best.pt if `best`.

        A large state is copied and written in the background, unless the save is `final`.
        """
        self.check_write(wait=True)
        state = self._state.for_saving()
        if dist.is_primary():
            self._keep_late_imports()
            size = sum(x.nbytes for _, x in leaves(state) if isinstance(x, Tensor))
            background = size >= BACKGROUND_BYTES and not final
            state = self._state.detached(state) if background else state
            files = self._files(step, images, state, progress, regular, best)
            # A run that ends well needs no older checkpoint to fall back on.
            steps = sorted({*self._folder.steps(), *[step] * regular})
            ended_well = final and self.health.good_step == step
            spared = self.health.before_rise(steps) + (
                [] if ended_well else self.health.healthy(steps)
            )
            if background:
                self._writing = self._thread.submit(self._write, files, spared)
            else:
                self._write(files, spared)
        self._unconfirmed = step, self._folder.checkpoint(step) if regular else self._folder.best
        self.check_write(wait=False)

    def _keep_late_imports(self) -> None:
        late = self._code.scan()
        for name in late.intersection(self._code.changed_since(self._resumed.get("run", {}))):
            notice(f"{name} has changed since this checkpoint")
        self._folder.keep_code(self._code, late, self._resumed.get("step", 0))

    def _files(
        self,
        step: int,
        images: int,
        state: Any,
        progress: dict[str, Any],
        regular: bool,
        best: bool,
    ) -> dict[Path, dict[str, Any]]:
        """What to write where, in order."""
        header = {
            "format": FORMAT,
            "kind": self._info.kind,
            "architecture": self._args.architecture,
            "flags": self.flags,
            "data": self.data,
            "images": images,
        }
        run = progress | self._state.initial | self._code.hashes()
        run |= {"origin": self._info.origin, "defaults": self._info.defaults}
        run |= {"health": asdict(self.health), "val": self._val, "best": self._best}
        run |= {"withheld": self._withheld}
        # best.pt comes first, because a resume from the other would not score this step again.
        paths = [self._folder.best] * best + [self._folder.checkpoint(step)] * regular
        whole = header | {"step": step, "state": state, "run": copy.deepcopy(run)}
        files = dict.fromkeys(paths, whole)
        if regular and self._snapshot:  # people share these, so they hold no sample's label
            if vectors := self.data.get("vectors"):
                blank = {"vectors": [[0.0] * len(vectors[0])], "vectors_omitted": True}
                header["data"] = self.data | blank
            weights = {"step": None, "state": {self._snapshot: state[self._snapshot]}}
            files[self._folder.snapshot(step)] = header | weights
        return files

    def _write(self, files: dict[Path, dict[str, Any]], spared: list[int]) -> None:
        for path, content in files.items():
            dist.save_checkpoint(content, path)
        self._folder.prune(self._args.keep, spared)

    def check_write(self, wait: bool) -> None:
        """Tell all ranks if the last save is on the disk, and raise its error if it failed."""
        if self._unconfirmed is None:
            return
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()
        # This is also a barrier: no rank exits, or uses the file, before it is written.
        if dist.all_gather(self._writing is None)[0]:
            (step, path), self._unconfirmed = self._unconfirmed, None
            if path != self._folder.best:
                note_checkpoint(self._folder.path, path, step)

    def flush(self) -> None:
        """Wait for a write in the background. This is not a collective."""
        futures.wait([self._writing] if self._writing else [])
