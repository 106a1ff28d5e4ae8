"""The run folder: its lock, its checkpoints, and the record of what was run. Only the primary rank writes to it."""

import errno
import fcntl
import itertools
import os
import re
import shlex
import socket
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import distributed as dist
from checkpoints import open_checkpoint
from distributed.checkpoint import DamagedCheckpointError
from errors import UserError, as_write_error
from runtime.console import notice

from .code import Code, commit

_LOCK_WAIT = 5  # seconds; the ranks of a killed launcher need a moment to notice
_UNSAVED = ".unsaved"  # marks a run until its first checkpoint
_OWN_PARTIAL = re.compile(
    r"\.(\d{6,}\.(pt|png|gif)|best\.pt|log\.jsonl|\.samples)(\.\d+)?\.partial"
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.best = path, path / "checkpoint" / "best.pt"
        self.listing = path / ".samples"  # of the samples' names, to tell which has changed
        self._lock: int | None = None
        self._damaged: list[Path] = []

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoint" / f"{step:06d}.pt"

    def steps(self) -> list[int]:
        numbered = [
            path for path in (self.path / "checkpoint").glob("*.pt") if path.stem.isdecimal()
        ]
        return sorted(
            int(path.stem) for path in numbered if path == self.checkpoint(int(path.stem))
        )

    def lock(self) -> None:
        """The system drops a POSIX lock when its process dies, forked workers do not inherit it, and NFS has it."""
        if self._lock is not None:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            deadline = time.monotonic() + _LOCK_WAIT
            while not self._try_lock(self._lock):
                if time.monotonic() > deadline:
                    holder = os.read(self._lock, 200).decode(errors="replace").strip()
                    raise UserError(
                        f"{self.path} is in use by another job ({holder}). Stop it, or give another --out."
                    )
                time.sleep(0.2)
            os.write(
                self._lock, f"process {os.getpid()} on {socket.gethostname()}".ljust(200).encode()
            )
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise UserError(
                f"--out {self.path} cannot be the run folder: {reason}. Choose another."
            ) from error

    def _try_lock(self, file: int) -> bool:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            notice(
                f"{self.path} cannot be locked ({error.strerror}). Take care to run one job in it at a time."
            )
        return True

    def newest_checkpoint(self, kind: str) -> dict[str, Any] | None:
        paths = [self.checkpoint(step) for step in reversed(self.steps())]
        for path in paths or [self.best] * self.best.exists():
            try:
                checkpoint = open_checkpoint(path)
            except DamagedCheckpointError as error:
                notice(f"{error}; falling back to the checkpoint before it")
                self._damaged.append(path)
                continue
            if checkpoint["kind"] != kind or "run" not in checkpoint:
                raise UserError(
                    f"{self.path} holds another kind of run ({checkpoint['kind']}). Give another --out."
                )
            return checkpoint
        if self._damaged:
            raise UserError(
                f"every checkpoint in {self.path} is damaged. Restore one, or start again in a new --out."
            )
        if any(self.path.glob("snapshot/*.pt")):
            raise UserError(
                f"{self.path} has an earlier run's snapshots, but no checkpoint. Give a new --out."
            )
        return None

    def commands(self) -> list[list[str]]:
        """Those that have run here, each as its words."""
        with suppress(OSError, ValueError):
            lines = os.fsdecode((self.path / "commands.txt").read_bytes()).splitlines()
            return [shlex.split(line) for line in lines if not line.startswith("#")]
        return []

    def _traces(self) -> list[Path]:
        """What a new run would write over."""
        log, samples = self.path / "log.jsonl", self.path / "sample"
        return [log] * (log.is_file() and log.stat().st_size > 0) + [samples] * any(
            samples.glob("[0-9]*.png")
        )

    def check_unused(self) -> None:
        """With no checkpoint here, only an attempt that was cut off before its first save may have left traces."""
        attempt = (self.path / _UNSAVED).exists() or self.commands()[-1:] == [sys.argv]
        if (traces := self._traces()) and not attempt:
            raise UserError(
                f"{traces[0]} is from another run, which left no checkpoint to resume. Give a new --out."
            )

    def begin(self, step: int, code: Code) -> None:
        """The first writes, made once everything has been checked."""
        self.lock()
        with as_write_error(self.path):
            for damaged in self._damaged:
                damaged.rename(damaged.with_suffix(".pt.damaged"))
            if max(self.steps(), default=0) > step:
                raise UserError(
                    f"another job has just saved in {self.path}. Run the command again to resume it."
                )
            if not (self.steps() or self.best.exists()):
                self._set_aside()
                (self.path / _UNSAVED).touch()
            for folder in (
                self.path,
                *(self.path / name for name in ("checkpoint", "snapshot", "sample")),
            ):
                for partial in folder.glob(".*.partial"):
                    if partial.is_file() and _OWN_PARTIAL.fullmatch(partial.name):
                        partial.unlink()
            code.keep(self.path, step)
        facts = f"from step {step}, {dist.get_world_size()} ranks, commit {commit()}, torch {torch.__version__}"
        with as_write_error(self.path / "commands.txt") as record, open(record, "ab") as file:
            file.write(
                os.fsencode(
                    f"# {time.strftime('%Y-%m-%d %H:%M:%S')}, {facts}\n{shlex.join(sys.argv)}\n"
                )
            )

    def _set_aside(self) -> None:
        if traces := self._traces():
            aside = next(
                x for n in itertools.count(1) if not (x := self.path / "earlier" / str(n)).exists()
            )
            aside.mkdir(parents=True)
            for trace in traces:
                trace.rename(aside / trace.name)
            notice(
                f"An earlier attempt saved no checkpoint. Its log and samples are now in {aside}."
            )

    def prune(self, keep: int, spared: Collection[int]) -> None:
        with as_write_error(self.path):
            (self.path / _UNSAVED).unlink(missing_ok=True)
            for step in set(self.steps()[:-keep] if keep else []) - set(spared):
                self.checkpoint(step).unlink(missing_ok=True)

    def best_so_far(self) -> dict[str, Any] | None:
        """Read from best.pt itself, which may be newer than the checkpoint that the run resumes from."""
        try:
            return {
                key: value
                for key, value in dist.load_checkpoint(self.best).items()
                if key != "state"
            }
        except dist.CheckpointError:
            return None

    def retire_best(self, step: int) -> Path:
        with as_write_error(self.best):
            return self.best.rename(self.best.with_name(f"best-{step:06d}.pt"))
