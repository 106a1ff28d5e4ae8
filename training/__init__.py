"""What the training scripts share: flags, `setup`, and `Run` with its parts (docs/editing.md)."""

from runtime.console import notice, progress_bar

from . import flags
from .launch import join
from .resume import setup, warn_unused
from .run import Run
from .schedule import cycle, learning_rate, set_lr
from .script import command, command_line

__all__ = [
    "Run",
    "command",
    "command_line",
    "cycle",
    "flags",
    "join",
    "learning_rate",
    "notice",
    "progress_bar",
    "set_lr",
    "setup",
    "warn_unused",
]
