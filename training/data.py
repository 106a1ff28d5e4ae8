"""What a run knows about its data: how to recognise it again, and what to say about it in the plan.

A user's own dataset needs none of the methods that are asked for here. Without them it is known by its length.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import media
from distributed.checkpoint import replacing
from runtime.console import some

_READING = 2  # counts the changes to which files are samples, their order and their labels
_VECTORS = 256  # labels that a checkpoint keeps, to draw with


def _ask(data: Any, method: str, default: Any, *arguments: Any) -> Any:
    own: Callable[..., Any] | None = getattr(data, method, None)
    return own(*arguments) if callable(own) else default


class Data:
    def __init__(self, dataset: Any, path: object) -> None:
        self.dataset, classes = dataset, list(map(str, getattr(dataset, "classes", [])))
        self.fingerprint: str = _ask(dataset, "fingerprint", str(len(dataset)))
        self.record = {
            "path": str(path),
            "fingerprint": self.fingerprint,
            "length": len(dataset),
            "classes": classes,
        }
        self.record["reading"], self._kept = _READING, 0
        self.record |= {"tokenizer": dataset.tokenizer} if hasattr(dataset, "tokenizer") else {}
        if classes:
            self.record["used"] = _ask(dataset, "used_classes", [])
            self.record["vectors"] = _ask(dataset, "label_vectors", [], _VECTORS)

    def was(self, fingerprint: str | None, checkpoint: dict[str, Any], suffix: str = "") -> bool:
        """Whether it had this fingerprint, which `checkpoint` holds, as the release that wrote the file read it."""
        if fingerprint == self.fingerprint + suffix:
            return True
        older = checkpoint.get("data", {}).get("reading", 1) < _READING
        return older and any(
            fingerprint == x + suffix for x in _ask(self.dataset, "earlier_fingerprints", [])
        )

    def keep_decoded(self, gibibytes: float) -> None:
        self._kept = _ask(self.dataset, "keep_decoded", 0, gibibytes * 2**30)

    def keep_listing(self, path: Path) -> None:
        if listing := _ask(self.dataset, "listing", None):
            with replacing(path) as file:
                file.write(listing)

    def difference(self, path: Path) -> str | None:
        """One file in which it differs from the data whose listing is at `path`."""
        with suppress(OSError):
            return _ask(self.dataset, "difference", None, path.read_bytes())
        return None

    def __str__(self) -> str:
        record, size = self.record, getattr(self.dataset, "size", None)
        text = f"{record['path']}: {record['length']:,} samples"
        if isinstance(size, tuple) and len(size) == 2:
            text += f" at {media.format_size(size)} px"
        if record.get("vectors"):
            text += f", with label vectors of {len(record['classes'])}"
        elif record["classes"]:
            text += f" in {len(record['classes']):,} classes"
        return text + f" ({self._kept / 2**20:,.0f} MB, kept in memory)" * (self._kept >= 2**20)

    def warnings(self) -> list[str]:
        used, classes = set(self.record.get("used", ())), self.record["classes"]
        empty = [name for number, name in enumerate(classes) if used and number not in used]
        lines = [_ask(self.dataset, "enlarged", None)]
        if empty:
            lines.append(
                f"{len(empty):,} of the {len(classes):,} classes have no sample: {some(empty, 5)}. They are never "
                "drawn, but each takes weights. Labels that run from 0 with no gap, or names, avoid that."
            )
        return [f"warning: {line.removeprefix('warning: ')}" for line in lines if line]
