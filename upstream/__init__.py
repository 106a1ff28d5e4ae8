"""Translates the commands of upstream's scripts into ours.

It sees only a command line that the script's own parser has refused, so no native command changes its meaning.
"""

import sys
from contextlib import suppress
from pathlib import Path

from errors import UserError
from runtime.console import notice
from training import command_line
from training.flags import Parser

from . import nvlabs, nvlabs_train, rosinality

# For each of our scripts, or kind of trainer, what it stands in for. The first that knows the command is taken.
_DIALECTS = {
    "train_gan": [nvlabs_train.TRAIN],
    "sample": [
        *(nvlabs.STYLE_MIXING, nvlabs.GENERATE),
        *(rosinality.FACTORIZE, rosinality.APPLY_FACTOR, rosinality.GENERATE),
    ],
    "projector": [nvlabs.PROJECTOR],
    "evaluate": [nvlabs.CALC_METRICS],
    "prepare_data": [nvlabs.DATASET_TOOL],
    "convert_weight": [rosinality.CONVERT_WEIGHT],
}


def translate(parser: Parser, script: str) -> None:
    """If `sys.argv` is one of upstream's commands, put ours in its place and say so."""
    with suppress(UserError):
        parser.parse_intermixed_args()
        return
    for dialect in _DIALECTS[script]:
        if (words := dialect.translate(parser, sys.argv[1:])) is not None:
            sys.argv[1:] = words
            line = command_line(str(Path(sys.argv[0]).resolve().with_suffix("")), *words)
            notice(f"That is a command of {dialect.name}. Here it is the same as:\n  {line}")
            return
