"""Brings a checkpoint of an older format up to date. No other file knows about old formats."""

import hashlib
import math
import os
import unicodedata
from typing import Any

FORMAT = 2

_DECAY_LR = {"gan": "late_linear", "magvit": "linear", "transformer": "cosine"}
_ADVERSARIAL_STATE = ("discriminator", "d_optimizer", "lecam", "adaptive")


def migrate(file: dict[str, Any]) -> dict[str, Any]:
    """Update a loaded checkpoint or snapshot in place, and return it."""
    if file["format"] == 1:
        _from_format_1(file)
    return file


def path_hash(path: str) -> str:
    """Checkpoints recognise a path by this, because an absolute path is private."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _from_format_1(file: dict[str, Any]) -> None:
    file["format"] = 2
    flags, data, state = file.get("flags", {}), file.get("data", {}), file["state"]

    if "classes" in data:
        data["classes"] = [unicodedata.normalize("NFC", name) for name in data["classes"]]
    if "fingerprint" in data and data.pop("reading", 1) == 1:
        data["fingerprint"] = None  # it was computed in another way, so only the length is compared

    if file["kind"] in _DECAY_LR and "run" in file:
        flags["sched"] = _DECAY_LR[file["kind"]] if flags.pop("decay_lr", None) else "none"
    if file["kind"] not in ("pixelsnail", "transformer") and "run" in file:
        flags["all_splits"] = True  # everything in DATA was read
    if file["kind"] == "magvit":
        flags["fps"] = 0  # each video was read at its own rate
    if file["kind"] == "transformer" and "run" in file:
        flags["token_dropout"] = 0.0
    unused = flags.get("gan_weight") == 0 and not state.get("d_optimizer", {}).get("state")
    if file["kind"] == "magvit" and unused:  # the discriminator was built, but never trained
        file["state"] = {name: x for name, x in state.items() if name not in _ADVERSARIAL_STATE}

    if run := file.get("run"):
        run["code"] = {}  # the upgrade changed every file, so these hashes would reveal no edit
        run["origin"] = run.get("origin") and path_hash(run["origin"])
        old = run.get("health", {})
        run["health"] = {
            "lowest": old.get("lowest") or math.inf,
            "diverged": old.get("since") is not None,
            "good_step": (old.get("since") or file["step"] + 1) - 1,
            "low_step": old.get("last_low", file["step"]) + 1,
        }
