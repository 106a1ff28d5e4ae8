"""Translates command lines written for NVlabs' and rosinality's scripts into ours.

Only a command that the script's own parser rejects is translated, so a valid command of ours
never changes its meaning.
"""

import sys
from contextlib import suppress

from cli.console import notice
from cli.flags import Parser
from cli.script import this_command
from errors import UserError


def translate(parser: Parser, script: str) -> None:
    """If `sys.argv` is an upstream command, replace it with ours and print the result."""
    with suppress(UserError):
        parser.parse_intermixed_args()
        return

    from . import nvlabs, nvlabs_train, rosinality  # most commands need none of them

    dialects = {
        "train_gan": [nvlabs_train.TRAIN],
        "sample": [
            nvlabs.STYLE_MIXING,
            nvlabs.GENERATE,
            rosinality.APPLY_FACTOR,
            rosinality.GENERATE,
        ],
        "projector": [nvlabs.PROJECTOR],
        "evaluate": [nvlabs.CALC_METRICS],
        "prepare_data": [nvlabs.DATASET_TOOL],
        "convert_weight": [rosinality.CONVERT_WEIGHT],
    }
    for dialect in dialects[script]:
        if dialect.matches(parser, sys.argv[1:]):
            sys.argv[1:] = dialect.translate(parser, sys.argv[1:])
            line = this_command(sys.argv[1:])
            notice(f"This is a command for {dialect.name}. Running it as:\n  {line}")
            return
