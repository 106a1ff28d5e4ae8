"""The run folder: its lock, its checkpoints, and the record of what was run. Only the primary rank writes to it."""

import errno
import fcntl
import hashlib
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import distributed as dist
from checkpoints import open_checkpoint
from distributed.checkpoint import DamagedCheckpointError, replacing
from errors import UserError, blame_writing
from runtime.console import notice

from .script import ROOT

_LOCK_WAIT = 5  # seconds; the ranks of a killed launcher need a moment to notice


def script() -> tuple[Path, bytes]:
    """The running script and its text, which is empty in a notebook."""
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or "notebook")
    return path, path.read_bytes() if path.is_file() else b""


def digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:8]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.best = path, path / "checkpoint" / "best.pt"
        self._lock: int | None = None
        self._damaged: list[Path] = []

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoint" / f"{step:06d}.pt"

    def steps(self) -> list[int]:
        numbered = [path for path in (self.path / "checkpoint").glob("*.pt") if path.stem.isdecimal()]
        return sorted(int(path.stem) for path in numbered if path == self.checkpoint(int(path.stem)))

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
                    raise UserError(f"{self.path} is in use by another job ({holder}). Stop it, or give another --out.")
                time.sleep(0.2)
            os.write(self._lock, f"process {os.getpid()} on {socket.gethostname()}".ljust(200).encode())
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise UserError(f"--out {self.path} cannot be the run folder: {reason}. Choose another.") from error

    def _try_lock(self, file: int) -> bool:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            notice(f"{self.path} cannot be locked ({error.strerror}). Take care to run one job in it at a time.")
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
                raise UserError(f"{self.path} holds another kind of run ({checkpoint['kind']}). Give another --out.")
            return checkpoint
        if self._damaged:
            raise UserError(f"every checkpoint in {self.path} is damaged. Restore one, or start again in a new --out.")
        if any(self.path.glob("snapshot/*.pt")):
            raise UserError(f"{self.path} has an earlier run's snapshots, but no checkpoint. Give a new --out.")
        return None

    def begin(self, step: int) -> None:
        """The first writes, made once everything has been checked."""
        self.lock()
        path, text = script()
        with blame_writing(self.path):
            for damaged in self._damaged:
                damaged.rename(damaged.with_suffix(".pt.damaged"))
            if max(self.steps(), default=0) > step:
                raise UserError(f"another job has just saved in {self.path}. Run the command again to resume it.")
            for partial in self.path.glob("*/.*.partial"):
                partial.unlink()
        if text and not any(self.path.glob(f"script/*-{digest(text)}.py")):
            with replacing(self.path / "script" / f"{path.stem}-{step:06d}-{digest(text)}.py") as file:
                file.write(text)
        facts = f"from step {step}, {dist.get_world_size()} ranks, commit {_commit()}, torch {torch.__version__}"
        with blame_writing(self.path / "commands.txt") as record, open(record, "ab") as file:
            file.write(os.fsencode(f"# {time.strftime('%Y-%m-%d %H:%M:%S')}, {facts}\n{shlex.join(sys.argv)}\n"))

    def prune(self, keep: int) -> None:
        for step in self.steps()[:-keep] if keep else []:
            with blame_writing(self.checkpoint(step)) as path:
                path.unlink(missing_ok=True)

    def best_score(self, val: str) -> float:
        """Read from best.pt itself, which may be newer than the checkpoint that the run resumes from."""
        try:
            run = dist.load_checkpoint(self.best)["run"]
        except dist.CheckpointError:
            return float("inf")
        if run["val"] != val:
            notice(f"--val has changed, or its measure has, so the next score replaces {self.best}")
            return float("inf")
        return run["best"]


def _commit() -> str:
    if not (ROOT / ".git").exists():
        return "unknown"
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10).stdout.strip() or "unknown"
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"
