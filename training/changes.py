"""What has changed between a checkpoint and the present command: flags, defaults and code."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import media
from cli.code import LIBRARY_FOLDERS, SourceFiles
from cli.flags import Flags
from cli.secrets import is_secret
from model.checkpoint import Checkpoint

from .flags import LENGTHS, UNSTORED
from .state import PLAIN

# These flags cannot change what a loss measures. Any other might, including one that a user adds.
_NEUTRAL_FLAGS = {
    *(*LENGTHS, "lr", "sched", "warmup", "clip", "batch", "micro_batch", "seed", "cfg", "amp"),
    *("deterministic", "mirror", "save_every", "sample_every", "log_every", "eval_every"),
    *("keep", "keep_older", "n_sample", "val", "features", "activation_checkpointing"),
}


def show(value: object) -> str:
    """A flag's value as it is typed."""
    if isinstance(value, tuple | list):
        return ",".join(map(show, value))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def changed_flags(before: Mapping[str, object], now: Mapping[str, object]) -> dict[str, str]:
    """For each flag that differs, a phrase such as `--lr changes from 0.001 to 0.01`."""
    pairs = {name: (show(was), show(now.get(name, was))) for name, was in before.items()}
    return {name: f"--{name} changes from {a} to {b}" for name, (a, b) in pairs.items() if a != b}


def storable(flags: Mapping[str, object]) -> Flags:
    """The flags that a checkpoint keeps. They load without running code, and hold no secret."""

    def plain(value: object) -> bool:
        if type(value) is tuple or type(value) is list:
            return all(map(plain, value))
        return type(value) in PLAIN

    return {
        k: x for k, x in flags.items() if k not in UNSTORED and plain(x) and not is_secret(k, x)
    }


@dataclass
class Command:
    """The present command and code, to compare with a checkpoint's."""

    flags: Flags  # those that are stored
    typed: Collection[str]
    defaults: Flags  # for a new run, with its preset
    plain_defaults: Flags  # the parser's own
    code: SourceFiles

    def changed_flags(self, checkpoint: Checkpoint) -> dict[str, str]:
        """A flag that is newer than the checkpoint counts as having had its default."""
        newer = {k: x for k, x in self.plain_defaults.items() if x is not None or k in self.typed}
        before = (newer if checkpoint.run else {}) | checkpoint.flags
        changes = changed_flags(before, self.flags)
        return {name: text for name, text in changes.items() if name not in checkpoint.architecture}

    def changed_files(self, checkpoint: Checkpoint) -> list[str]:
        return self.code.changed_since(checkpoint.run.get("code", {}))

    def edits(self, checkpoint: Checkpoint) -> list[str]:
        """Phrases for the changed files that may define the model or the loss."""
        library = (*LIBRARY_FOLDERS, "distributed")
        files = [x for x in self.changed_files(checkpoint) if x.partition("/")[0] not in library]
        return [f"{name} has changed" for name in files]

    def loss_change(self, checkpoint: Checkpoint) -> str | None:
        """Why a loss in this checkpoint might not be comparable with the present one."""
        changes = self.changed_flags(checkpoint)
        before, now = (media.fixed_crop(x.get("crop")) for x in (checkpoint.flags, self.flags))
        if before == now:
            changes.pop("crop", None)  # validation never crops at random
        reasons = [text for name, text in changes.items() if name not in _NEUTRAL_FLAGS]
        return next(iter([*reasons, *self.edits(checkpoint)]), None)

    def report(self, checkpoint: Checkpoint) -> list[str]:
        """A line for each change, and for each edited default that the run does not take."""
        lines = list(self.changed_flags(checkpoint).values())
        lines += [f"{x} has changed since this checkpoint" for x in self.changed_files(checkpoint)]
        if not self.edits(checkpoint):
            return lines
        for name in changed_flags(checkpoint.run.get("defaults", {}), self.defaults):
            new, used = show(self.defaults[name]), show(self.flags.get(name))
            if new != used and name not in self.typed:
                how = f"to change it, type --{name} {new}"
                if name in checkpoint.architecture:
                    how = "that needs a new --out"
                lines.append(
                    f"The default of --{name} is now {new}, but the run keeps its own "
                    f"{used}; {how}."
                )
        return lines
