"""What the training scripts share: flags, `setup`, and `Run` with its parts (docs/editing.md)."""

from cli.console import notice, progress_bar
from cli.launch import join
from cli.script import command, command_line

from . import flags
from .data import open_codes, open_data, open_text_encoder, use_captions
from .run import Run
from .schedule import cycle, learning_rate, set_lr
from .startup import make_config, setup, warn_unused

__all__ = [
    "Run",
    "command",
    "command_line",
    "cycle",
    "flags",
    "join",
    "learning_rate",
    "make_config",
    "notice",
    "open_codes",
    "open_data",
    "open_text_encoder",
    "progress_bar",
    "set_lr",
    "setup",
    "use_captions",
    "warn_unused",
]
