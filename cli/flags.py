"""The command-line parser that the scripts share, and types for their flags."""

import argparse
import ast
import difflib
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn, TypeVar

import media
from distributed.job import DEFAULT_TIMEOUT
from errors import UserError

from .console import notice

_T = TypeVar("_T")
Flags = dict[str, Any]  # the value of each flag, by its name
Switch = argparse.BooleanOptionalAction  # --flag and --no-flag
_PATHS = ("DATA", "DIR", "FILE", "LMDB", "OUT", "CKPT", "SAMPLES", "PATHS", "FILES", "NAME")


def _number(
    convert: Callable[[str], _T], allowed: Callable[[_T], bool], wanted: str
) -> Callable[[str], _T]:
    def parse(text: str) -> _T:
        try:
            if allowed(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


def _sides(text: str) -> tuple[int, int]:
    height, cross, width = text.lower().replace("\N{MULTIPLICATION SIGN}", "x").partition("x")
    return int(height), int(width if cross else height)


def _seconds(text: str) -> float:
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return sum(int(part) * unit for part, unit in zip(match.groups(), (3600, 60, 1)))
    unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}.get(text[-1:])
    return float(text[:-1]) * unit if unit else float(text)


def up_to(most: int, least: int = 1) -> Callable[[str], int]:
    """The type of a flag that takes a whole number."""
    parse = _number(
        int, lambda x: least <= x <= most, f"a whole number from {least} up to {most:,}"
    )
    parse.__name__ = "whole"
    return parse


_HUGE = 1e30  # float32 still holds it
positive = up_to(2**63 - 1)
natural = up_to(2**64 - 1, 0)
samples = up_to(10**7)
width = up_to(2**16)
depth = up_to(1000)
rate = _number(float, lambda x: 0 < x <= _HUGE, "a number above 0, up to 1e30")
real = _number(float, lambda x: abs(x) <= _HUGE, "a number, up to 1e30")
weight = _number(float, lambda x: 0 <= x <= _HUGE, "a number from 0 up to 1e30")
fraction = _number(float, lambda x: 0 <= x <= 1, "a number from 0 to 1")
fps = _number(float, lambda x: 0.01 <= x <= 1000, "frames a second, from 0.01 to 1000")
_data_fps = _number(float, lambda x: x == 0 or 0.01 <= x <= 1000, "0, or 0.01 to 1000")
_range = _number(media.parse_range, bool, "LOW,HIGH with LOW below HIGH, such as 0,4095")
length = _number(float, lambda x: 0 < x <= 1e12, "a number above 0, up to 1e12")
_SIZES = f"64, or 64x96 for height and width, up to {media.LONGEST_SIDE}"
size = _number(_sides, lambda x: 0 < min(x) <= max(x) <= media.LONGEST_SIDE, _SIZES)
duration = _number(
    _seconds, lambda x: 0 < x <= 1e9, "seconds, or a time such as 90m, 4h or 3:50:00"
)


def list_of(item: Callable[[str], _T]) -> Callable[[str], tuple[_T, ...]]:
    """The type of a flag whose values are separated by commas."""
    return lambda text: tuple(item(part.strip()) for part in text.rstrip(", ").split(","))


betas = _number(
    list_of(float),
    lambda x: len(x) == 2 and all(0 <= beta < 1 for beta in x),
    "two numbers from 0 to below 1, such as 0.9,0.99",
)


interval = _number(
    list_of(float),
    lambda x: len(x) == 2 and 0 <= x[0] < x[1] <= 1,
    "two rising times from 0 (noise) to 1 (data), such as 0.2,1",
)


def ranges(text: str) -> list[int]:
    """The type of a flag such as `--seeds 0-7,85`."""
    spans = [
        re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part) for part in text.rstrip(", ").split(",")
    ]
    bounds = [(int(span[1]), int(span[2] or span[1])) for span in spans if span]
    total = sum(high + 1 - low for low, high in bounds)
    if (
        len(bounds) < len(spans)
        or not all(low <= high < min(2**32, low + 10**7) for low, high in bounds)
        or total > 10**7
    ):
        raise argparse.ArgumentTypeError(
            f"expected up to 10^7 numbers below 2^32 and rising ranges, as in 0-7,85, got {text!r}"
        )
    return [number for low, high in bounds for number in range(low, high + 1)]


class _Help(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32, width=120)

    def add_usage(
        self,
        usage: str | None,
        actions: Iterable[argparse.Action],
        groups: object,
        prefix: str | None = None,
    ) -> None:
        needed = [action for action in actions if action.required or not action.option_strings]
        self._prog += " [flags]"
        super().add_usage(usage, needed, [], prefix)

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        if getattr(action.type, "__name__", "") == "whole":
            return "N"
        if action.type in (rate, real, weight, fraction, fps, _data_fps, length):
            return "X"
        return action.dest.upper()

    def _get_help_string(self, action: argparse.Action) -> str:
        shown = action.default is not False and action.default not in (None, argparse.SUPPRESS)
        return f"{action.help} (default: %(default)s)" if shown else action.help or ""


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that shows defaults in `--help`, and raises UserError on a mistake."""

    def __init__(self, description: str | None) -> None:
        # With "resolve", a script's own flag replaces a shared one of the same name.
        super().__init__(
            description=description,
            formatter_class=_Help,
            allow_abbrev=False,
            conflict_handler="resolve",
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # as in --range -1000,2000

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments:.*?(--[\w-]+)", message):
            close = difflib.get_close_matches(unknown[1], self._option_string_actions, 1)
            message += f". Did you mean {close[0]}?" if close else ""
        if re.match(r"unrecognized arguments:.*\.(tar|parquet)$", message):
            message = "the shell has expanded DATA into several files. Put the pattern in quotes"
        raise UserError(f"{message.removeprefix('argument ')} (see {self.prog} --help)")

    def _get_value(self, action: argparse.Action, text: str) -> object:
        if not text and action.metavar in _PATHS and text is not action.default:
            raise argparse.ArgumentError(action, "it is empty. Is a shell variable not set?")
        return super()._get_value(action, text)

    def defaults(self) -> Flags:
        """Each flag's default, converted as a typed value would be."""
        values = {}
        for action in reversed(self._actions):
            default = action.default
            if type(default) is str and default not in ("", argparse.SUPPRESS):
                default = self._get_value(action, default)
            values[action.dest] = default
        return values

    def add_launch_flags(self, batch: int | None = 0) -> None:
        """The flags that `launch.join` reads, and `--batch` unless its default is 0."""
        add = self.add_argument_group("processes and devices").add_argument
        if batch != 0:
            text = "samples at once on each rank" + ("" if batch else " (default: by their size)")
            add("--batch", type=up_to(2**20), default=batch, help=text)
        add("--device", help="cpu or cuda (default: a GPU if there is one)")
        add(
            "--workers",
            type=up_to(1024, 0),
            help="loader workers per rank (default: by free cores)",
        )
        add(
            "--timeout",
            type=duration,
            default=DEFAULT_TIMEOUT,
            help="seconds before a stall is reported",
        )
        add("--n_gpu", type=up_to(1024), help="start this many ranks, in place of torchrun")
        add("--dist_url", default="auto", help="with --n_gpu, the rendezvous: tcp://127.0.0.1:PORT")
        self.add_kinds_flag()
        add("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)  # from old launchers

    def add_kinds_flag(self) -> None:
        add = self.add_argument_group("a model of your own (docs/editing.md)").add_argument
        text = "a Python file that adds rows to model.KINDS"
        add("--kinds", dest="kinds_file", metavar="FILE", help=text)

    def add_data_flags(self, video: bool = False, source: bool = False) -> None:
        """The flags that `ReadOptions.of(args)` collects for a dataset.

        `video` adds `--fps`. With `source`, each image can have a source image as its condition.
        """
        add = self.add_argument_group("reading the data (docs/data.md)").add_argument
        switch = functools.partial(add, action="store_true", default=None)
        add("--image_column", metavar="NAME", help="which column or array holds the images")
        add("--label_column", metavar="NAME", help="the column of labels, or `folder` or `none`")
        add("--caption_column", metavar="NAME", help="the column of captions, or `none`")
        add("--split", metavar="NAME", help="read only this split of DATA, such as train")
        switch("--all_splits", help="read train, val and test splits as one dataset")
        add("--range", type=_range, metavar="LOW,HIGH", help="black and white values above 8 bits")
        switch("--raw_pixels", help="ignore colour profiles, EXIF rotation and alpha")
        if source:
            add("--source", metavar="DATA", help="source images, with the same relative paths")
            add("--source_column", metavar="NAME", help="or their column, or `none`")
        if video:
            add("--fps", type=_data_fps, help="frame rate to read at (default: the commonest)")

    def refuse(self, names: Collection[str], why: str, harmless: bool = False) -> None:
        """Refuse any of these flags that was typed. If ignoring it is `harmless`, only warn."""
        for flag in (word.partition("=")[0] for word in sys.argv[1:]):
            if (action := self._option_string_actions.get(flag)) and action.dest in names:
                if not harmless:
                    raise UserError(
                        f"{flag} does not apply {why}. Drop it. (--help says: {action.help})"
                    )
                notice(f"warning: {flag} does nothing {why}")

    def typed(self, argv: list[str] | None = None) -> Flags:
        """Only the flags that are on the command line."""
        defaults = {action: action.default for action in self._actions if action.option_strings}
        for action in defaults:
            action.default = argparse.SUPPRESS
        try:
            parsed = vars(self.parse_intermixed_args(argv))
            return {name: x for name, x in parsed.items() if name not in self._defaults}
        finally:
            for action, default in defaults.items():
                action.default = default


def add_match_flag(add: Callable[..., object]) -> None:
    text = "how to match named classes with a model's numbered ones, or the reverse"
    add("--match_classes", choices=("order", "name"), help=text)


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not (equals and key.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, as in heads=16, got {text!r}")
    return key, literal(value)


def literal(text: str) -> object:
    """A number, a tuple, True or None as Python writes it. Anything else stays text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def add_config_flag(add: Callable[..., object]) -> None:
    text = "a setting that an upstream file does not record, as in heads=16"
    add("--config", type=_setting, action="append", metavar="KEY=VALUE", help=text)
