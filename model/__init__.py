"""The networks, their losses and their file formats. Nothing here communicates or parses flags."""

from typing import Any

from .average import update_average as update_average
from .spec import Batch as Batch
from .spec import DataSpec as DataSpec
from .tokenizer import Tokenizer as Tokenizer


def __getattr__(name: str) -> Any:
    """`load`, `KINDS` and `Kind` need every network, so they are imported on first use."""
    if name not in ("load", "KINDS", "Kind"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import kinds

    return getattr(kinds, name)
