"""What the training loops share: flags, the batch plan, the run folder, the log, and `Run`, which composes them."""

from runtime.console import notice, progress_bar
from runtime.evaluation import read_in_order

from . import flags
from .launch import join
from .run import Run
from .schedule import cycle, set_lr
from .script import command, command_line
from .start import setup, warn_unused

__all__ = [
    "Run",
    "command",
    "command_line",
    "cycle",
    "flags",
    "join",
    "notice",
    "progress_bar",
    "read_in_order",
    "set_lr",
    "setup",
    "warn_unused",
]
