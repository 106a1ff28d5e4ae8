"""The Python files that a command runs, and what git knows about them."""

import hashlib
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from distributed.report import is_users

ROOT = Path(__file__).resolve().parent.parent
LIBRARY_FOLDERS = ("cli", "training", "sampling", "metrics", "sources")


def git(folder: Path, *arguments: str) -> tuple[int, str]:
    """Git's exit code and output. The code is 128 if git cannot answer."""
    with suppress(OSError, subprocess.TimeoutExpired):
        result = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=10)
        return result.returncode, os.fsdecode(result.stdout)
    return 128, ""


def version() -> str:
    """The checkout's commit, or else the installed package's version."""
    options = "--always --dirty --abbrev=40 --exclude=*".split()
    if commit := git(ROOT, "--git-dir=.git", "describe", *options)[1].strip():
        return f"commit {commit}"
    with suppress(importlib.metadata.PackageNotFoundError):
        return f"version {importlib.metadata.version('lockstep-pytorch')}"
    return "commit unknown"


def may_be_ignored(file: Path) -> bool:
    """Whether git ignores it. If git cannot say, any `.gitignore` above the file might."""
    code, _ = git(file.parent, "check-ignore", "--quiet", "--", file.name)
    if code in (0, 1):
        return code == 0
    return any((folder / ".gitignore").exists() for folder in file.parents)


def short_hash(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:8]


def library_files() -> list[Path]:
    """Ours that a command may come to import. A user's unrelated files do not count."""
    paths = [ROOT / f"{name}.py" for name in ("clips", "dataset", "media", "video")]
    for folder in ("model", "distributed", *LIBRARY_FOLDERS):
        paths += sorted((ROOT / folder).rglob("[!.]*.py"))
    return paths


class SourceFiles:
    """The script, and the loaded Python files that are in the checkout or beside the script.

    Files are named by their module, so that the project may move.
    """

    def __init__(self) -> None:
        script = Path(getattr(sys.modules["__main__"], "__file__", None) or "notebook").absolute()
        self.script = script.name
        self._folders = (ROOT, script.parent.resolve())
        self.paths = {self.script: script} if script.is_file() else {}
        self.texts = {name: path.read_bytes() for name, path in self.paths.items()}
        self.scan()

    def scan(self) -> set[str]:
        """Read the files that were imported since the last scan, and return their names."""
        known = set(self.texts)
        for module in list(sys.modules.values()):
            attributes = getattr(module, "__dict__", {})  # a lazy module would act on getattr
            path = str(attributes.get("__file__"))
            name = attributes.get("__name__", "").replace(".", "/")
            name += "/__init__.py" if path.endswith("__init__.py") else ".py"
            if name in known or name.startswith("__") or not path.endswith(".py"):
                continue
            if is_users(path) or path.startswith(f"{ROOT}/distributed/"):
                file = Path(path).resolve()
                if file.is_file() and file in [(x / name).resolve() for x in self._folders]:
                    self.paths[name] = file
                    self.texts[name] = file.read_bytes()
        return self.texts.keys() - known

    def hashes(self) -> dict[str, str]:
        return {name: short_hash(text) for name, text in self.texts.items()}

    def changed_since(self, hashes: Mapping[str, str]) -> list[str]:
        return sorted(name for name, now in self.hashes().items() if hashes.get(name, now) != now)
