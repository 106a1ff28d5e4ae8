"""The command-line parsers that the scripts share, and types for their flags."""

import argparse
import difflib
import re
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import dataset
import media
from distributed.job import DEFAULT_TIMEOUT
from errors import UserError
from runtime.console import notice
from sources.options import ReadOptions

from .schedule import SCHEDULES

_T = TypeVar("_T")
Defaults = Callable[[argparse.Namespace], dict[str, Any]]

# These apply to one launch. Every other flag, including a user's own, is stored with the run.
UNSTORED = {
    *("path", "out", "ckpt", "finetune", "device", "workers", "compile", "timeout", "time_limit"),
    *("tensorboard", "wandb", "dry_run", "n_gpu", "dist_url", "local_rank", "kinds_file"),
    *("decoded_gb", "shard"),
}
_FEATURES = "feature network for --val: none, inception, a timm name, or i3d (docs/evaluation.md)"
_PRECISIONS = ("off", "bf16", "fp16")
Switch = argparse.BooleanOptionalAction  # --flag and --no-flag
_PATHS = ("DATA", "DIR", "FILE", "LMDB", "OUT", "CKPT", "SAMPLES", "PATHS", "FILES", "NAME")
_SECRET_NAME = re.compile(
    r"(^|[_-])(token|(api|access)?key|secret|passw(or)?d|credentials?|auth)$", re.I
)
_SECRET_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30}|\bsk-[\w-]{20}|://[^/\s]*:[^/\s]*@")
LENGTHS = ("iter", "epoch", "kimg")


def _number(
    convert: Callable[[str], _T], allowed: Callable[[Any], bool], wanted: str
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
positive, natural = up_to(2**63 - 1), up_to(2**64 - 1, 0)
samples, width, depth = up_to(10**7), up_to(2**16), up_to(1000)
rate = _number(float, lambda x: 0 < x <= _HUGE, "a number above 0, up to 1e30")
real = _number(float, lambda x: abs(x) <= _HUGE, "a number, up to 1e30")
weight = _number(float, lambda x: 0 <= x <= _HUGE, "a number from 0 up to 1e30")
fraction = _number(float, lambda x: 0 <= x <= 1, "a number from 0 to 1")
fps = _number(float, lambda x: 0.01 <= x <= 1000, "frames a second, from 0.01 to 1000")
_data_fps = _number(float, lambda x: x == 0 or 0.01 <= x <= 1000, "0, or 0.01 to 1000")
_range = _number(media.parse_range, bool, "LOW,HIGH with LOW below HIGH, such as 0,4095")
_length = _number(float, lambda x: 0 < x <= 1e12, "a number above 0, up to 1e12")
_SIZES = f"64, or 64x96 for height and width, up to {media.LONGEST_SIDE}"
size = _number(_sides, lambda x: 0 < min(x) <= max(x) <= media.LONGEST_SIDE, _SIZES)
_duration = _number(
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


def _amp(text: str) -> str:
    # Apex's levels, which upstream takes.
    return {"O0": "off", "O1": "fp16", "O2": "fp16"}.get(text, text)


def is_secret(name: str, value: object) -> bool:
    """Whether a flag holds a token, key or password, judging by its name or its value."""
    if isinstance(value, list | tuple):
        return any(is_secret(name, item) for item in value)
    return isinstance(value, str) and bool(
        value and (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))
    )


def redacted(words: list[str], typed: dict[str, Any]) -> list[str]:
    """The words of a command line, with `***` in place of the secrets among its `typed` flags."""
    values = ((name, x if isinstance(x, list | tuple) else [x]) for name, x in typed.items())
    secrets = [re.escape(x) for name, items in values for x in items if is_secret(name, x)]
    pattern = rf"^(--[\w-]+=|-\w)?({'|'.join(secrets)})$"
    return [re.sub(pattern, r"\1***", word) for word in words] if secrets else words


class _Help(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32, width=120)

    def add_usage(
        self, usage: str | None, actions: Any, groups: Any, prefix: str | None = None
    ) -> None:
        needed = [action for action in actions if action.required or not action.option_strings]
        self._prog += " [flags]"
        super().add_usage(usage, needed, [], prefix)

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        if getattr(action.type, "__name__", "") == "whole":
            return "N"
        return (
            "X"
            if action.type in (rate, real, weight, fraction, fps, _data_fps, _length)
            else action.dest.upper()
        )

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

    def _get_value(self, action: argparse.Action, text: str) -> Any:
        if not text and action.metavar in _PATHS and text is not action.default:
            raise argparse.ArgumentError(action, "it is empty. Is a shell variable not set?")
        return super()._get_value(action, text)

    def defaults(self) -> dict[str, Any]:
        """Each flag's default, converted as a typed value would be."""
        return {
            x.dest: self._get_value(x, x.default)
            if x.default and type(x.default) is str
            else x.default
            for x in reversed(self._actions)
        }

    def add_launch_flags(self, batch: int | None = 0) -> None:
        """The flags that `training.join` reads, and `--batch` unless its default is 0."""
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
            type=_duration,
            default=DEFAULT_TIMEOUT,
            help="seconds before a stall is reported",
        )
        add("--n_gpu", type=up_to(1024), help="start this many ranks, in place of torchrun")
        add("--dist_url", default="auto", help="with --n_gpu, the rendezvous: tcp://127.0.0.1:PORT")
        add(
            "--kinds",
            dest="kinds_file",
            metavar="FILE",
            help="a Python file that adds rows to model.KINDS",
        )
        add("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)  # from old launchers

    def add_data_flags(self, video: bool = False) -> None:
        """The flags that `ReadOptions.of(args)` collects for a dataset. `video` adds `--fps`."""
        add = self.add_argument_group("reading the data (docs/data.md)").add_argument
        switch: dict[str, Any] = {"action": "store_true", "default": None}
        add("--image_column", metavar="NAME", help="which column or array holds the images")
        add("--label_column", metavar="NAME", help="the column of labels, or `folder` or `none`")
        add("--caption_column", metavar="NAME", help="the column of captions, or `none`")
        add("--all_splits", **switch, help="read train, val and test splits as one dataset")
        add("--range", type=_range, metavar="LOW,HIGH", help="black and white values above 8 bits")
        add("--raw_pixels", **switch, help="ignore colour profiles, EXIF rotation and alpha")
        if video:
            add("--fps", type=_data_fps, help="frame rate to read at (default: the commonest)")

    def refuse(self, names: Collection[str], why: str, harmless: bool = False) -> None:
        """Refuse any of these flags that was typed. If ignoring it is `harmless`, only warn."""
        for flag in (word.partition("=")[0] for word in sys.argv[1:]):
            if (action := self._option_string_actions.get(flag)) and action.dest in names:
                if not harmless:
                    raise UserError(f"{flag} does not apply {why}. Drop it.")
                notice(f"warning: {flag} does nothing {why}")

    def typed(self, argv: list[str] | None) -> dict[str, Any]:
        """Only the flags that are on the command line."""
        defaults = {action: action.default for action in self._actions if action.option_strings}
        for action in defaults:
            action.default = argparse.SUPPRESS
        try:
            return {k: x for k, x in vars(self.parse_args(argv)).items() if k not in self._defaults}
        finally:
            for action, default in defaults.items():
                action.default = default


class TrainingParser(Parser):
    """The flags of every training script, which adds its own to `architecture` and `recipe`.

    kind: the model's name in checkpoints and in the default run folder.
    demo: defaults for the data named `demo`.
    variant: a flag whose value is also part of the default run folder's name.
    defaults: the script's defaults for `batch`, `lr`, and one of `iter`, `epoch` and `kimg`.
    """

    def __init__(
        self,
        description: str | None,
        kind: str,
        demo: dict[str, Any],
        variant: str | None = None,
        **defaults: Any,
    ) -> None:
        super().__init__(description)
        self.kind, self.demo, self.variant = kind, demo, variant
        self._rules: list[Defaults] = []
        self._default_size: Callable[..., tuple[int, int]] | None = None
        self.add_argument("path", nargs="?", metavar="DATA", help="training data (default: a demo)")
        self.architecture = self.add_argument_group("architecture (taken from a checkpoint)")
        self.recipe = self.add_argument_group("recipe (taken from a checkpoint unless typed)")

        add = self.recipe.add_argument
        add("--batch", type=up_to(2**20), help="global batch size, over all ranks together")
        add(
            "--micro_batch",
            type=natural,
            default=0,
            help="samples per forward pass, for gradient accumulation; 0 chooses",
        )
        add("--lr", type=rate, help="learning rate")
        add("--seed", type=natural, default=0, help="for the weights, the data order and all noise")
        add("--amp", type=_amp, choices=_PRECISIONS, default="off", help="mixed precision")
        add("--deterministic", action=Switch, help="bit-identical results on any number of ranks")

        add = self.add_argument_group("length of the whole run (give one)").add_argument
        add("--iter", type=positive, help="steps")
        add("--epoch", type=_length, help="passes over the data")
        add("--kimg", type=_length, help="thousands of samples")

        add = self.add_argument_group("the run").add_argument
        add("--out", metavar="DIR", help=f"the run folder (default: runs/{kind}-DATA)")
        add("--ckpt", metavar="FILE", help="resume from this checkpoint")
        add("--finetune", metavar="FILE", help="take this file's weights and start at step 0")
        add("--val", metavar="DATA", help="validation data; the best step is kept as best.pt")
        add("--no-val", dest="val", action="store_const", help="resume without the run's --val")
        add("--features", metavar="NAME", default="none", help=_FEATURES)
        add("--save_every", type=natural, default=1000, help="steps; the last is always saved")
        add("--keep", type=natural, default=5, help="checkpoints to keep; 0 keeps all")
        add("--sample_every", type=natural, default=500, help="steps; 0 writes no sample grids")
        add("--log_every", type=positive, default=10, help="steps")
        add("--eval_every", type=natural, default=1000, help="steps; the last is always validated")
        add("--time_limit", type=_duration, help="save and stop after this long: 90m, 4h, 3:50:00")
        add("--decoded_gb", type=weight, default=2, help="GiB of memory to cache decoded data in")
        add("--compile", action="store_true", help="use torch.compile")
        add("--shard", action="store_true", help="split the optimiser's state among the ranks")
        add("--tensorboard", action="store_true", help="also log to TensorBoard")
        add("--wandb", action="store_true", help="also log to Weights & Biases")
        add("--dry_run", action="store_true", help="check everything, print the plan, and exit")
        self.add_launch_flags()
        self.set_defaults(**defaults)

    def set_defaults(self, **defaults: Any) -> None:
        super().set_defaults(**defaults)
        for action in self._actions:  # argparse's own copy of them would count as typed
            self._defaults.pop(action.dest, None)

    def add_defaults(self, rule: Defaults) -> None:
        """`rule(args)` returns defaults that depend on other flags. A preset wins over them."""
        self._rules.insert(0, rule)

    def add_presets(self, names: Sequence[str], rule: Defaults) -> None:
        """Add `--cfg`. `rule(args)` returns the defaults of the preset `args.cfg`."""
        self.recipe.add_argument("--cfg", "--preset", choices=names, help="a preset of defaults")
        self._rules.append(rule)

    def fill(self, args: argparse.Namespace) -> dict[str, Any]:
        """The defaults from all rules and presets."""
        return {name: value for rule in self._rules for name, value in rule(args).items()}

    def fit_size(self, args: argparse.Namespace) -> dict[str, Any]:
        """A smaller default for `--size`, if the one in `args` would enlarge the data."""
        with suppress(UserError):  # the script may have its own reader; if not, it fails later
            if self._default_size:
                side = min(args.size)
                found = self._default_size(args.path, side, ReadOptions.of(args))
                return {} if found == (side, side) else {"size": found}
        return {}

    def add_picture_flags(
        self,
        resample: str,
        mirror: bool = False,
        default_size: Callable[..., tuple[int, int]] = dataset.default_size,
    ) -> None:
        """The flags that `dataset.Pictures` takes. For video, give `clips.default_size`."""
        self._default_size, add = default_size, self.architecture.add_argument
        text = "64, or 64x96 for height and width; smaller data lowers the default"
        add("--size", type=size, default="256", help=text)
        add("--channels", type=int, choices=(1, 3, 4), default=3, help="grey, RGB or RGBA")
        add = self.recipe.add_argument
        add("--crop", choices=media.CROPS, default="center", help="how to crop; adm is as in ADM")
        add("--resample", choices=media.FILTERS, default=resample, help="the resize filter")
        add("--mirror", action=Switch, default=mirror, help="random horizontal flips")

    def add_schedule_flags(self, warmup: int = 0, decay: str | None = None) -> None:
        """The flags of `training.learning_rate`. `--decay_lr` picks the schedule `decay`."""
        add = self.recipe.add_argument
        add("--sched", choices=SCHEDULES, default="none", help="learning-rate schedule")
        add("--warmup", type=natural, default=warmup, help="steps of linear learning-rate warm-up")
        for flag, name in {"--decay_lr": decay, "--no-decay_lr": "none"}.items() if decay else ():
            add(flag, dest="sched", action="store_const", const=name, help=f"--sched {name}")
