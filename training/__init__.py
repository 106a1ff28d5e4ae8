"""What the training scripts share: flags, `setup`, and `Run` with its parts (docs/editing.md)."""
# ruff: noqa: F401

from cli.console import notice, progress_bar
from cli.launch import join
from cli.script import command, command_line

from . import flags
from .data import open_codes, open_data, open_text_encoder, use_captions
from .run import Run
from .schedule import cycle, learning_rate, set_lr
from .startup import make_config, setup, warn_unused
