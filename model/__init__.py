"""The networks, their losses and their file formats. Nothing here communicates or parses flags."""

from typing import TYPE_CHECKING

from .average import update_average as update_average
from .spec import Batch as Batch
from .spec import DataSpec as DataSpec
from .tokenizer import Tokenizer as Tokenizer

if TYPE_CHECKING:
    from .kinds import KINDS as KINDS
    from .kinds import Kind as Kind
    from .kinds import load as load


def __getattr__(name: str) -> object:
    """`load`, `KINDS` and `Kind` need every network, so they are imported on first use."""
    if name not in ("load", "KINDS", "Kind"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import kinds

    return getattr(kinds, name)
