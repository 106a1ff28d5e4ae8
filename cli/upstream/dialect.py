"""Recognises one upstream script's command line, parses it, and rewrites it with our flags."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import distributed as dist
from cli.console import notice
from cli.flags import Flags, Parser
from errors import UserError

_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("0", "false", "f", "no", "n", "off")

# Our flags and their values. True is a switch, None and False are left out, and a name without
# dashes is a positional argument.
Native = dict[str, object]
_Argument = dict[str, Any]  # the keywords of argparse's `add_argument`


class Command(argparse.Namespace):
    """A parsed upstream command. Its attributes are the flags that only upstream has.

    Flags that our script has too are passed on as they were typed.
    """

    parser: Parser  # our script's
    passed: dict[str, list[str]]  # the words of the flags that are passed on, by their `dest`
    own: Flags  # and their parsed values

    def words(self, native: Native) -> list[str]:
        """Our command line. A flag that the user typed wins over the one in `native`."""
        actions = self.parser._option_string_actions
        words = []
        for name, value in native.items():
            typed = name in actions and actions[name].dest in self.own
            if not name.startswith("-"):
                words.append(str(value))
            elif not (typed or value is None or value is False):
                words += _spell(name, [] if value is True else [str(value)])
        return words + [word for typed in self.passed.values() for word in typed]

    def ignore(self, why: str, *names: str) -> None:
        """Warn about any of these upstream flags that was given."""
        for name in names:
            if getattr(self, name) is not None:
                notice(f"warning: --{name} does nothing here: {why}")

    def drop(self, when: str, *names: str) -> None:
        """Do not pass these flags on: upstream ignores them, and our script would not."""
        for name in self.own.keys() & names:
            del self.own[name]
            notice(f"warning: {self.passed.pop(name)[0].partition('=')[0]} does nothing {when}")


def _spell(flag: str, values: list[str]) -> list[str]:
    negative = len(values) == 1 and values[0].startswith("-")  # argparse would see a flag
    return [f"{flag}={values[0]}"] if negative else [flag, *values]


@dataclass(frozen=True)
class Dialect:
    """One upstream script."""

    name: str
    signs: Sequence[str]  # a command with any of these flags is meant for it
    flags: dict[str, _Argument]  # by a flag's spellings, separated by spaces
    native: Callable[[Command], Native]
    shadows: Sequence[str] = ()  # flags that mean something else in our script

    def matches(self, parser: Parser, argv: list[str]) -> bool:
        """Never, if a user's edited script has taken one of upstream's signs as its own flag."""
        taken = parser._option_string_actions.keys() & self.flags.keys() & set(self.signs)
        return not taken and any(word.partition("=")[0] in self.signs for word in argv)

    def translate(self, parser: Parser, argv: list[str]) -> list[str]:
        command = Command(parser=parser, passed={}, own={})
        reader = _Reader(self.name)
        for flag, action in parser._option_string_actions.items():
            if flag not in self.shadows:
                reader.add_argument(
                    flag,
                    action=_PassOn,
                    nargs=action.nargs,
                    const=action,
                    default=argparse.SUPPRESS,
                )
        for names, options in self.flags.items():
            first, *others = names.split()
            dest = first.lstrip("-").replace("-", "_")
            setattr(command, dest, options.get("default"))
            # NVlabs' README has both --dry-run and --dry_run.
            spellings = {first, first[:2] + first[2:].replace("-", "_"), *others}
            if not first.startswith("-"):
                reader.add_argument(first, **options)
            elif free := spellings - reader._option_string_actions.keys():
                reader.add_argument(*sorted(free), dest=dest, **options)
        reader.parse_args(argv, command)
        return command.words(self.native(command))


class _Reader(Parser):
    def error(self, message: str) -> NoReturn:
        """Point to the manual, since our --help does not list upstream's flags."""
        try:
            super().error(message)
        except UserError as error:
            cause = str(error).rpartition(" (see ")[0]
            raise UserError(
                f"{cause} (read as a command for {self.description}; see docs/upstream.md)"
            ) from None


class _PassOn(argparse.Action):
    """Records a flag of our own script, whose action is `const`."""

    def __call__(
        self,
        _: object,
        command: argparse.Namespace,
        values: str | Sequence[str] | None,
        flag: str | None = None,
    ) -> None:
        texts = [values] if isinstance(values, str) else list(values or ())
        words = _spell(self.option_strings[0], texts)
        command.passed.setdefault(self.const.dest, []).extend(words)
        command.own[self.const.dest] = command.parser._get_values(self.const, list(texts))


def _boolean(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise argparse.ArgumentTypeError(f"expected 1 or 0, got {text!r}")
    return text.lower() in _TRUE


def network_file(text: str) -> str:
    """A local path. In a run folder of ours, NVlabs' name for a snapshot means the same kimg."""
    if re.match(r"(?!file:|hf:)\w+://", text):
        raise argparse.ArgumentTypeError(
            f"URLs are not fetched. Download {text}, and give the file's path"
        )
    path = os.path.expanduser(text.removeprefix("file://"))
    kimg = re.fullmatch(r"network-snapshot-(\d+)\.pkl", os.path.basename(path))
    saved = {
        int(file.stem): file
        for folder in ("snapshot", "checkpoint")  # a checkpoint wins, as it holds more
        for file in Path(path).parent.glob(f"{folder}/*.pt")
        if file.stem.isdecimal()
    }
    if os.path.exists(path) or not (kimg and saved):
        return path
    newest = saved[max(saved)]
    batch = dist.load_checkpoint(newest)["flags"]["batch"]
    if not (steps := [step for step in saved if step * batch // 1000 == int(kimg[1])]):
        raise argparse.ArgumentTypeError(
            f"that run saved nothing at {int(kimg[1])} kimg. Its newest file is {newest}"
        )
    return str(saved[max(steps)])


# Options for argparse, to be joined with `|`. No shell expands the ~ in --outdir=~/runs.
PATH: _Argument = {"type": os.path.expanduser, "metavar": "FILE"}
BOOLEAN: _Argument = {"type": _boolean, "nargs": "?", "const": True}
REQUIRED = {"required": True}
