"""What differs between a checkpoint and the command that resumes it."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import media
from errors import UserError
from runtime.console import notice

from .code import Code
from .flags import LENGTHS
from .script import ROOT
from .start import Start, show

# These leave the loss what it was.
_SCHEDULE = {
    *LENGTHS,
    "lr",
    "batch",
    "micro_batch",
    "seed",
    "amp",
    "deterministic",
    "keep",
    "sched",
    "warmup",
    "clip",
}
_SCHEDULE |= {
    "save_every",
    "sample_every",
    "log_every",
    "eval_every",
    "n_sample",
    "val",
    "features",
    "cfg",
}


def changed_flags(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """For each, a phrase such as `--lr changes from 0.001 to 0.01`."""
    pairs = {name: (show(was), show(now.get(name, was))) for name, was in before.items()}
    return {
        name: f"--{name} changes from {was} to {new}"
        for name, (was, new) in pairs.items()
        if was != new
    }


def tell_changed(files: Iterable[str]) -> None:
    for name in files:
        notice(f"{name} has changed since this checkpoint; the new version is used and kept")


class Changes:
    def __init__(self, start: Start, flags: dict[str, Any], code: Code) -> None:
        resumed = start.resumed
        self._start, self._now, self._run = start, flags, resumed.get("run", {})
        newer = {
            name: x
            for name, x in start.plain_defaults.items()
            if x is not None or name in start.typed
        }
        changed = changed_flags(
            (newer if self._run else {}) | resumed.get("flags", {}), flags
        )  # it lacks later flags
        self.flags = {
            name: text for name, text in changed.items() if name not in resumed["architecture"]
        }
        self.files = code.changed_since(self._run)

    @property
    def may_change_loss(self) -> bool:
        return bool(self.files or self.flags.keys() - _SCHEDULE)

    def tell(self) -> None:
        for line in filter(None, [self._start.resumed.get("on_resume"), *self.flags.values()]):
            notice(line)
        tell_changed(self.files)
        for name, was in self._run.get("defaults", {}).items() if self.files else ():
            new, used = show(self._start.defaults.get(name, was)), show(self._now.get(name, was))
            if new not in (show(was), used) and name not in self._start.typed:
                how = (
                    "another architecture needs a new --out"
                    if name in self._start.resumed["architecture"]
                    else None
                )
                notice(
                    f"The default of --{name} is now {new}, but the run keeps its own {used}; "
                    f"{how or f'to change it, type --{name} {new}'}."
                )

    def nothing_to_do(self, args: Namespace, path: object, step: int) -> None:
        """The same command again is done, as after a requeue. Another one would have had no effect at all."""
        more = "To train on, raise --iter, --epoch or --kimg."
        plumbing = {folder.name for folder in ROOT.iterdir() if folder.is_dir()} - {"model"}
        edits = [
            f"{x} has changed"
            for x in self.files
            if "code" in self._run and x.partition("/")[0] not in plumbing
        ]
        if self._start.mode == "folder" and not (self.flags or edits):
            return notice(f"{path} is already at step {step}. {more}")
        asked = (
            f", though {' and '.join([*self.flags.values(), *edits][:3])}"
            if self.flags or edits
            else ""
        )
        raise UserError(
            f"{path} is already at step {step}, so nothing would be trained{asked}. For another experiment, give "
            f"another --out than {args.out}. {more}"
        )


def names_in_caller(depth: int) -> set[str]:
    """The attributes that a function up the stack reads. For the one that logs `val_loss`, its flags are among them."""
    return set(sys._getframe(depth + 1).f_code.co_names)


def measures_differ(before: dict[str, Any], now: dict[str, Any], read: set[str]) -> str | None:
    """Why two values of `val_loss`, under these flags, cannot be compared."""
    before, now = (
        {**flags, "crop": media.fixed_crop(flags.get("crop"))} for flags in (before, now)
    )
    relevant = (read - _SCHEDULE) | {"crop", "resample", "frames", "frame_stride"}
    return next(
        (text for name, text in changed_flags(before, now).items() if name in relevant), None
    )
