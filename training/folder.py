"""The run folder: its lock, its checkpoints, and the record of the commands and code that ran."""

import hashlib
import itertools
import os
import re
import shlex
import sys
import time
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch

import distributed as dist
from cli.code import ROOT, SourceFiles, git, may_be_ignored, short_hash, version
from cli.console import notice
from cli.lock import Lock
from cli.models import open_checkpoint
from distributed.checkpoint import DamagedCheckpointError
from errors import UserError, as_write_error
from model.checkpoint import Checkpoint

_LOCK_WAIT = 5  # seconds; the ranks of a killed launcher need a moment to exit
_OWN_PARTIAL = re.compile(
    r"\.(\d{6,}\.(pt|png|gif)|best\.pt|log\.jsonl|\.samples)(\.\d+)?\.partial"
)


def read_header(path: Path) -> Checkpoint | None:
    """A checkpoint whose tensors stay on the disk, or None if it is damaged or missing."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return Checkpoint.from_dict(torch.load(path, "cpu", weights_only=True, mmap=True))
    return None


class RunFolder:
    """Only rank 0 writes to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "checkpoint" / "best.pt"
        self.listing = path / ".samples"  # the samples' names, to say which one has changed
        self._unsaved = path / ".unsaved"  # exists until the run's first checkpoint
        self._lock: Lock | None = None
        self._damaged: list[Path] = []

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoint" / f"{step:06d}.pt"

    def snapshot(self, step: int) -> Path:
        return self.path / "snapshot" / f"{step:06d}.pt"

    def steps(self) -> list[int]:
        numbered = [path for path in self.path.glob("checkpoint/*.pt") if path.stem.isdecimal()]
        return sorted(
            int(path.stem) for path in numbered if path == self.checkpoint(int(path.stem))
        )

    def lock(self) -> None:
        """Hold the folder until this process ends."""
        try:
            cure = "Stop it, or give another --out."
            self._lock = self._lock or Lock(self.path / ".lock", cure, _LOCK_WAIT)
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise UserError(f"--out {self.path} cannot be the run folder: {reason}.") from error

    def newest_checkpoint(self, kind: str) -> Checkpoint | None:
        """The checkpoint to resume, or None if a new run may use the folder."""
        paths = [self.checkpoint(step) for step in reversed(self.steps())]
        if self.best.exists():
            paths.append(self.best)
        for path in paths:
            try:
                checkpoint = open_checkpoint(path)
            except UserError as error:
                cause = error.__cause__ and error.__cause__.__cause__
                if not isinstance(cause, DamagedCheckpointError):
                    raise
                notice(f"{error}; falling back to the checkpoint before it")
                self._damaged.append(path)
                continue
            if checkpoint.kind != kind or not checkpoint.run:
                raise UserError(
                    f"{self.path} holds another kind of run ({checkpoint.kind}). Give "
                    "another --out."
                )
            return checkpoint

        if self._damaged:
            raise UserError(f"every checkpoint in {self.path} is damaged. Give a new --out.")
        if any(self.path.glob("snapshot/*.pt")):
            raise UserError(f"{self.path} has snapshots, but no checkpoint. Give a new --out.")
        # Outputs may only be those of an attempt that was cut off before its first save.
        repeated = any(words[1:] == sys.argv[1:] for words in self.commands()[-1:])
        attempted = repeated or self._unsaved.exists()
        if (outputs := self._outputs()) and not attempted:
            raise UserError(
                f"{outputs[0]} is from another run, with no checkpoint. Give a new --out."
            )
        return None

    def commands(self) -> list[list[str]]:
        """The commands that have run here, each as its words."""
        with suppress(OSError, ValueError):
            lines = os.fsdecode((self.path / "commands.txt").read_bytes()).splitlines()
            return [shlex.split(line) for line in lines if not line.startswith("#")]
        return []

    def _outputs(self) -> list[Path]:
        """What a new run would overwrite."""
        log = self.path / "log.jsonl"
        samples = self.path / "sample"
        outputs = []
        if log.is_file() and log.stat().st_size > 0:
            outputs.append(log)
        if any(samples.glob("[0-9]*.png")):
            outputs.append(samples)
        return outputs

    def begin(self, step: int, code: SourceFiles, arguments: list[str]) -> None:
        """The first writes, made once everything has been checked."""
        self.lock()
        with as_write_error(self.path):
            for damaged in self._damaged:
                damaged.rename(damaged.with_suffix(".pt.damaged"))
            if max(self.steps(), default=0) > step:
                raise UserError(
                    f"another job has just saved in {self.path}. Run the command again."
                )
            if not (self.steps() or self.best.exists()):
                self._set_outputs_aside()
                self._unsaved.touch()
            for folder in ("", "checkpoint", "snapshot", "sample"):
                for partial in (self.path / folder).glob(".*.partial"):
                    if partial.is_file() and _OWN_PARTIAL.fullmatch(partial.name):
                        partial.unlink()
        self.keep_code(code, code.texts, step)
        header = (
            f"# {time.strftime('%Y-%m-%d %H:%M:%S')}, from step {step}, {dist.get_world_size()} "
            f"ranks, {version()}, torch {torch.__version__}"
        )
        # The script's folder is left out, because a launcher may have made its path absolute.
        command = shlex.join([code.script, *arguments])
        with as_write_error(self.path / "commands.txt") as record, open(record, "ab") as file:
            file.write(os.fsencode(f"{header}\n{command}\n"))

    def keep_code(self, code: SourceFiles, names: Collection[str], step: int) -> None:
        """Copy the script, and each other file that differs from the checkout's commit.

        A file that git ignores may hold secrets, so it is never copied.
        """
        committed = git(ROOT, "--git-dir=.git", "ls-tree", "-r", "HEAD")[1] if names else ""
        for name, text in ((name, code.texts[name]) for name in names):
            blob = hashlib.sha1(b"blob %d\0%b" % (len(text), text)).hexdigest()  # git's name for it
            path = self.path / ("script" if name == code.script else "code") / name
            ending = f"-{short_hash(text)}.py"
            kept = any(copy.read_bytes() == text for copy in path.parent.glob(f"*{ending}"))
            wanted = not kept and (name == code.script or blob not in committed)
            if wanted and not may_be_ignored(code.paths[name]):
                with as_write_error(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.with_name(f"{path.stem}-{step:06d}{ending}").write_bytes(text)

    def _set_outputs_aside(self) -> None:
        if outputs := self._outputs():
            folders = (self.path / "earlier" / str(n) for n in itertools.count(1))
            aside = next(folder for folder in folders if not folder.exists())
            aside.mkdir(parents=True)
            for path in outputs:
                path.rename(aside / path.name)
            notice(
                f"An earlier attempt saved no checkpoint. Its log and samples are now in {aside}."
            )

    def remove(self, steps: Collection[int]) -> None:
        """Call after each save."""
        with as_write_error(self.path):
            self._unsaved.unlink(missing_ok=True)
            for step in steps:
                self.checkpoint(step).unlink(missing_ok=True)

    def retire_best(self, step: int) -> Path:
        with as_write_error(self.best):
            return self.best.rename(self.best.with_name(f"best-{step:06d}.pt"))
