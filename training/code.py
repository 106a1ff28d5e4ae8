"""The code that a run was made with: its script, and every other file of the project that it has loaded."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from distributed.report import is_users

from .script import ROOT

_DISTRIBUTED = f"{ROOT / 'distributed'}{os.sep}"


def digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:8]


class Code:
    def __init__(self) -> None:
        script = Path(getattr(sys.modules["__main__"], "__file__", None) or "notebook")
        self.script, self.text = script.name, script.read_bytes() if script.is_file() else b""
        self.files: dict[str, bytes] = {}  # by their place in the imports, so the project may move
        self.look_again()

    def look_again(self) -> set[str]:
        """Returns the files that have been imported since the last look."""
        known = set(self.files)
        for module in list(sys.modules.values()):
            facts = getattr(module, "__dict__", {})
            name, path = facts.get("__name__", ""), str(facts.get("__file__"))
            own = is_users(path) or path.startswith(_DISTRIBUTED)
            if own and path.endswith(".py") and not name.startswith("__") and Path(path).is_file():
                place = name.replace(".", "/") + (
                    "/__init__.py" if path.endswith("__init__.py") else ".py"
                )
                self.files[place] = self.files[place] if place in known else Path(path).read_bytes()
        self.record = {
            "script": digest(self.text),
            "code": {name: digest(x) for name, x in self.files.items()},
        }
        return self.files.keys() - known

    def changed_since(self, record: dict[str, Any]) -> list[str]:
        before = record.get("code", {})
        files = [
            name
            for name, text in self.files.items()
            if before.get(name, digest(text)) != digest(text)
        ]
        return [self.script] * (
            record.get("script", digest(self.text)) != digest(self.text)
        ) + sorted(files)

    def keep(self, folder: Path, step: int) -> None:
        """Write each file of which the folder does not have this version yet."""
        files = {folder / "script" / self.script: self.text} | {
            folder / "code" / x: y for x, y in self.files.items()
        }
        for path, text in files.items():
            pattern = f"*-{digest(text)}.py"
            if text and not any(copy.read_bytes() == text for copy in path.parent.glob(pattern)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.with_name(f"{path.stem}-{step:06d}{pattern[1:]}").write_bytes(text)


def commit() -> str:
    if not (ROOT / ".git").exists():
        return "unknown"
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return (
            subprocess.run(
                command, cwd=ROOT, capture_output=True, text=True, timeout=10
            ).stdout.strip()
            or "unknown"
        )
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"
