"""How one upstream script's command line is recognised, read and written again in our flags."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import distributed as dist
from errors import UserError
from runtime.console import notice
from training.flags import Parser

_TRUE, _FALSE = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off")

# Our flags with their values. True is a switch, None and False are left out, and a name with no dash is a positional.
Native = dict[str, Any]


class Command(argparse.Namespace):
    """Upstream's flags as attributes. Those that our script has too are not translated, and are passed on."""

    parser: Parser  # our script's
    passed: dict[str, list[str]]  # their words, by their names in `parser`
    own: dict[str, Any]  # and their values

    def words(self, native: Native) -> list[str]:
        """A flag that the user typed wins over one that the translation would add."""
        actions, words = self.parser._option_string_actions, []
        for name, value in native.items():
            if not name.startswith("-"):
                words.append(str(value))
            elif (
                value is not None
                and value is not False
                and getattr(actions.get(name), "dest", None) not in self.own
            ):
                words += _spelt(name, [] if value is True else [str(value)])
        return words + [word for typed in self.passed.values() for word in typed]

    def ignore(self, why: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                notice(f"warning: --{name} does nothing here: {why}")

    def drop(self, when: str, *names: str) -> None:
        """Do not pass these on, since upstream ignores them and we would not."""
        for name in filter(self.own.__contains__, names):
            del self.own[name]
            notice(f"warning: {self.passed.pop(name)[0].partition('=')[0]} does nothing {when}")


def _spelt(flag: str, values: list[str]) -> list[str]:
    return (
        [f"{flag}={values[0]}"]
        if len(values) == 1 and values[0].startswith("-")
        else [flag, *values]
    )


@dataclass(frozen=True)
class Dialect:
    name: str
    flags: dict[str, Any]  # its spellings, with spaces between them, and argparse's options
    native: Callable[[Command], Native]
    signs: Sequence[str] = ()  # any of these flags tells that a command is its
    guess: Callable[[Command], bool] | None = None  # or else this does
    shadows: Sequence[str] = ()  # our script has these as switches, and there they take a value

    def translate(self, parser: Parser, argv: list[str]) -> list[str] | None:
        """None if the command is not this script's."""
        if parser._option_string_actions.keys() & set(
            self.signs
        ):  # an edited script has taken them for its own
            return None
        sure = any(word.partition("=")[0] in self.signs for word in argv)
        if not (sure or self.guess):
            return None
        try:
            command = self._parse(parser, argv)
        except UserError:
            if sure:
                raise
            return None
        return (
            command.words(self.native(command))
            if sure or (self.guess and self.guess(command))
            else None
        )

    def _parse(self, parser: Parser, argv: list[str]) -> Command:
        command, reader = Command(parser=parser, passed={}, own={}), _Reader(self.name)
        ours = {
            flag: x
            for flag, x in parser._option_string_actions.items()
            if x.nargs != 0 or flag not in self.shadows
        }
        for flag, action in ours.items():
            reader.add_argument(
                flag, action=_PassOn, nargs=action.nargs, const=action, default=argparse.SUPPRESS
            )
        for names, options in self.flags.items():
            first, *others = names.split()
            setattr(command, dest := first.lstrip("-").replace("-", "_"), options.get("default"))
            spellings = [
                first,
                first[:2] + first[2:].replace("-", "_"),
                *others,
            ]  # NVlabs' README has both
            if not first.startswith("-"):
                reader.add_argument(first, **options)
            elif free := [x for x in dict.fromkeys(spellings) if x not in ours]:
                reader.add_argument(*free, dest=dest, **options)
        return reader.parse_args(argv, command)


class _Reader(Parser):
    def error(self, message: str) -> NoReturn:
        try:
            super().error(message)
        except UserError as error:  # our --help does not list upstream's flags
            cause = str(error).rpartition(" (see ")[0]
            raise UserError(
                f"{cause} (read as a command of {self.description}; see docs/upstream.md)"
            ) from None


class _PassOn(argparse.Action):
    def __call__(self, _: object, command: Any, values: Any, flag: Any = None) -> None:
        texts = [values] if isinstance(values, str) else values or []
        command.passed.setdefault(self.const.dest, []).extend(_spelt(flag, texts))
        command.own[self.const.dest] = command.parser._get_values(self.const, list(texts))


def _boolean(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise argparse.ArgumentTypeError(f"expected 1 or 0, got {text!r}")
    return text.lower() in _TRUE


def _network(text: str) -> str:
    """A local file. NVlabs' name for a snapshot also serves in a run folder of ours."""
    if re.match(r"(?!file:)\w+://", text):
        raise argparse.ArgumentTypeError(
            f"URLs are not fetched. Download {text}, and give the file's path"
        )
    path = Path(os.path.expanduser(text.removeprefix("file://")))
    kimg = re.fullmatch(r"network-snapshot-(\d+)\.pkl", path.name)
    files = [
        file
        for folder in ("checkpoint", "snapshot")
        for file in sorted(path.parent.glob(f"{folder}/*.pt"))
    ]
    if (
        path.exists()
        or not kimg
        or not (files := [file for file in files if file.stem.isdecimal()])
    ):
        return str(path)
    newest = max(files, key=lambda file: int(file.stem))
    batch = dist.load_checkpoint(newest)["flags"]["batch"]
    if found := [file for file in files if int(file.stem) * batch // 1000 == int(kimg[1])]:
        return str(max(found, key=lambda file: int(file.stem)))
    raise argparse.ArgumentTypeError(
        f"{path.parent} saved nothing at {int(kimg[1])} kimg. Its newest file is {newest}"
    )


BOOLEAN: dict[str, Any] = {"type": _boolean, "nargs": "?", "const": True}
PATH: dict[str, Any] = {
    "type": os.path.expanduser,
    "metavar": "FILE",
}  # no shell expands the ~ in --outdir=~/runs
NETWORK = PATH | {"type": _network}
REQUIRED = {"required": True}
