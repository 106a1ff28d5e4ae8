"""The run folder: its lock, its checkpoints, and the record of the commands and code that ran."""

import errno
import fcntl
import hashlib
import itertools
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import distributed as dist
from checkpoints import open_checkpoint
from distributed.checkpoint import DamagedCheckpointError
from distributed.report import is_users
from errors import UserError, as_write_error
from model.migrate import migrate
from runtime.console import notice

from .script import ROOT

_LOCK_WAIT = 5  # seconds; the ranks of a killed launcher need a moment to exit
_OWN_PARTIAL = re.compile(
    r"\.(\d{6,}\.(pt|png|gif)|best\.pt|log\.jsonl|\.samples)(\.\d+)?\.partial"
)


def _git(*arguments: str) -> str:
    """Git's output, or nothing if the project is not a checkout."""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["git", f"--git-dir={ROOT / '.git'}", *arguments]
        return os.fsdecode(
            subprocess.run(command, cwd=ROOT, capture_output=True, timeout=10).stdout
        )
    return ""


def _short_hash(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:8]


def read_header(path: str | Path) -> dict[str, Any]:
    """A checkpoint whose tensors stay on the disk, or an empty dict if it is damaged or missing."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return migrate(torch.load(path, "cpu", weights_only=True, mmap=True))
    return {}


class SourceFiles:
    """The script, and the loaded Python files that are in the checkout or beside the script."""

    def __init__(self) -> None:
        script = Path(getattr(sys.modules["__main__"], "__file__", None) or "notebook").absolute()
        self.script, self._folders = script.name, (ROOT, script.parent.resolve())
        self.texts = {self.script: script.read_bytes()} if script.is_file() else {}
        self.scan()

    def scan(self) -> set[str]:
        """Read the files that were imported since the last scan, and return their names."""
        known = set(self.texts)
        for module in (getattr(x, "__dict__", {}) for x in list(sys.modules.values())):
            name, path = module.get("__name__", ""), str(module.get("__file__"))
            # Files are named by their module, so that the project may move.
            name = name.replace(".", "/") + "/__init__" * path.endswith("__init__.py") + ".py"
            candidate = is_users(path) or path.startswith(f"{ROOT}/distributed/")
            if (
                candidate
                and path.endswith(".py")
                and name not in known
                and not name.startswith("__")
            ):
                file = Path(path)
                ours = file.resolve() in [(folder / name).resolve() for folder in self._folders]
                if ours and file.is_file():
                    self.texts[name] = file.read_bytes()
        return self.texts.keys() - known

    def hashes(self) -> dict[str, Any]:
        return {"code": {name: _short_hash(text) for name, text in self.texts.items()}}

    def changed_since(self, run: dict[str, Any]) -> list[str]:
        before, now = run.get("code", {}), self.hashes()["code"]
        return sorted(name for name in now.keys() & before.keys() if now[name] != before[name])


class RunFolder:
    """Only rank 0 writes to it."""

    def __init__(self, path: Path) -> None:
        self.path, self.best = path, path / "checkpoint" / "best.pt"
        self.listing = path / ".samples"  # the samples' names, to say which one has changed
        self._unsaved = path / ".unsaved"  # exists until the run's first checkpoint
        self._lock: int | None = None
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
        """A POSIX lock dies with its process, is not inherited by workers, and works on NFS."""
        if self._lock is not None:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            deadline = time.monotonic() + _LOCK_WAIT
            while not self._try_lock(self._lock):
                if time.monotonic() > deadline:
                    holder = os.read(self._lock, 200).decode(errors="replace").strip()
                    cure = "Stop it, or give another --out."
                    raise UserError(f"{self.path} is in use by another job ({holder}). {cure}")
                time.sleep(0.2)
            os.write(
                self._lock, f"process {os.getpid()} on {socket.gethostname()}".ljust(200).encode()
            )
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise UserError(f"--out {self.path} cannot be the run folder: {reason}.") from error

    def _try_lock(self, file: int) -> bool:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            notice(f"{self.path} cannot be locked ({error.strerror}). Run only one job in it.")
        return True

    def newest_checkpoint(self, kind: str) -> dict[str, Any]:
        """The checkpoint to resume, or an empty dict if a new run may use the folder."""
        paths = [self.checkpoint(step) for step in reversed(self.steps())]
        for path in paths + [self.best] * self.best.exists():
            try:
                checkpoint = open_checkpoint(path)
            except DamagedCheckpointError as error:
                notice(f"{error}; falling back to the checkpoint before it")
                self._damaged.append(path)
                continue
            if checkpoint["kind"] != kind or "run" not in checkpoint:
                raise UserError(
                    f"{self.path} holds another kind of run ({checkpoint['kind']}). "
                    "Give another --out."
                )
            return checkpoint
        if self._damaged:
            raise UserError(f"every checkpoint in {self.path} is damaged. Give a new --out.")
        if any(self.path.glob("snapshot/*.pt")):
            raise UserError(f"{self.path} has snapshots, but no checkpoint. Give a new --out.")
        # Outputs may only be those of an attempt that was cut off before its first save.
        attempted = self._unsaved.exists() or [x[1:] for x in self.commands()[-1:]] == [
            sys.argv[1:]
        ]
        if (outputs := self._outputs()) and not attempted:
            raise UserError(
                f"{outputs[0]} is from another run, with no checkpoint. Give a new --out."
            )
        return {}

    def commands(self) -> list[list[str]]:
        """The commands that have run here, each as its words."""
        with suppress(OSError, ValueError):
            lines = os.fsdecode((self.path / "commands.txt").read_bytes()).splitlines()
            return [shlex.split(line) for line in lines if not line.startswith("#")]
        return []

    def _outputs(self) -> list[Path]:
        """What a new run would overwrite."""
        log, samples = self.path / "log.jsonl", self.path / "sample"
        has_log = log.is_file() and log.stat().st_size > 0
        return [log] * has_log + [samples] * any(samples.glob("[0-9]*.png"))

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
        commit = _git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*").strip()
        header = (
            f"# {time.strftime('%Y-%m-%d %H:%M:%S')}, from step {step}, {dist.get_world_size()} "
            f"ranks, commit {commit or 'unknown'}, torch {torch.__version__}"
        )
        # The script's folder is left out, because a launcher may have made its path absolute.
        command = shlex.join([code.script, *arguments])
        with as_write_error(self.path / "commands.txt") as record, open(record, "ab") as file:
            file.write(os.fsencode(f"{header}\n{command}\n"))

    def keep_code(self, code: SourceFiles, names: Collection[str], step: int) -> None:
        """Copy the script, and each other file that differs from the checkout's commit."""
        committed = _git("ls-tree", "-r", "HEAD") if names else ""
        for name, text in ((name, code.texts[name]) for name in names):
            blob = hashlib.sha1(b"blob %d\0%b" % (len(text), text)).hexdigest()  # git's name for it
            path = self.path / ("script" if name == code.script else "code") / name
            ending = f"-{_short_hash(text)}.py"
            kept = any(copy.read_bytes() == text for copy in path.parent.glob(f"*{ending}"))
            if not kept and (name == code.script or blob not in committed):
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

    def prune(self, keep: int, spared: Collection[int]) -> None:
        with as_write_error(self.path):
            self._unsaved.unlink(missing_ok=True)
            for step in set(self.steps()[:-keep] if keep else []) - set(spared):
                self.checkpoint(step).unlink(missing_ok=True)

    def retire_best(self, step: int) -> Path:
        with as_write_error(self.best):
            return self.best.rename(self.best.with_name(f"best-{step:06d}.pt"))
