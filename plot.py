"""Plot the training curves of runs: a panel for each logged value, and a line for each run.

A star marks the step of best.pt. A long log is averaged, with a band from minimum to maximum.

Example: python plot.py runs/vqvae-photos runs/vqvae-photos-fsq curves.png
"""

import json
import math
import os
import warnings
from array import array
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import distributed as dist
from cli import flags, outputs
from cli.console import notice, some
from cli.script import command
from errors import UserError, import_extra
from model.settings import Settings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_POINTS, _PANELS = 500, 100  # the most in one line, and in one figure
_FORMATS = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")
_STYLE = {"text.usetex": False, "font.size": 9, "axes.grid": True, "grid.alpha": 0.3}


class _Log(NamedTuple):
    name: str
    curves: dict[str, np.ndarray]  # each [N, 2]: steps and values
    best: int | None


def _is_number(value: object) -> bool:
    """It is not NaN, and no sum of such numbers overflows."""
    return (type(value) is int or type(value) is float) and abs(value) < 1e100


def _read(run: str) -> _Log:
    path = Path(run) if Path(run).is_file() else Path(run, "log.jsonl")
    pairs: dict[str, array] = defaultdict(lambda: array("d"))
    try:
        with open(path, "rb") as file:
            for line in file:
                # Skip lines that a kill cut short, and those that the user's own code wrote.
                with suppress(ValueError, RecursionError, AttributeError, TypeError):
                    row = json.loads(line)
                    step = row.pop("step", None)
                    for name, value in row.items():
                        if _is_number(step) and _is_number(value):
                            pairs[name].extend((step, value))
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}. Give the --out folder of a training run."
        ) from error
    if not pairs:
        notice(f"warning: {path} has no logged step")
    curves = {name: np.frombuffer(values).reshape(-1, 2) for name, values in pairs.items()}
    curves = {name: x[x[:, 0].argsort(kind="stable")] for name, x in curves.items()}
    return _Log(run, curves, _best_step(path.parent / "checkpoint" / "best.pt"))


def _best_step(path: Path) -> int | None:
    try:
        return dist.load_checkpoint(path)["step"] if path.exists() else None
    except (dist.CheckpointError, LookupError, TypeError):
        notice(f"warning: the step of {path} cannot be read, so it is not marked")
        return None


def _plain(text: str) -> str:
    """A name that any font backend accepts, and that fits a panel."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= 80 else f"...{text[-77:]}"


def _panel(axes: "Axes", name: str, logs: list[_Log], styles: list[Settings]) -> None:
    plotted: list[float] = []
    for log, style in zip(logs, styles):
        if (curve := log.curves.get(name)) is None:
            continue
        parts = np.array_split(curve, min(len(curve), _POINTS))
        steps, values = np.stack([part.mean(0) for part in parts]).T
        axes.plot(steps, values, marker="." if len(steps) < 30 else "", linewidth=1.2, **style)
        if len(curve) > _POINTS:
            low, high = zip(*((part[:, 1].min(), part[:, 1].max()) for part in parts))
            axes.fill_between(steps, low, high, color=style["color"], alpha=0.2, linewidth=0)
        if log.best is not None:
            height = np.interp(log.best, steps, values)
            axes.plot(log.best, height, "*", color=style["color"], ms=12, mec="k", zorder=3)
        plotted.extend(values)
    axes.set_title(_plain(name), parse_math=False)
    axes.set_xlabel("step")
    if min(plotted) > 0 and max(plotted) > 10 * np.median(plotted):
        axes.set_yscale("log")  # or the first steps would flatten the rest


def _figure(logs: list[_Log], names: list[str]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    columns = math.ceil(math.sqrt(len(names)))
    rows = math.ceil(len(names) / columns)
    labels = [_plain(log.name) for log in logs]
    across = max(1, min(len(logs) + 1, int(50 * columns / (max(map(len, labels)) + 10))))
    height = 2.8 * rows + 0.25 * math.ceil((len(logs) + 1) / across)
    figure = Figure(figsize=(max(6, 4 * columns), height), layout="constrained")
    styles: list[Settings] = [
        {"color": f"C{n % 10}", "linestyle": ("-", "--", ":", "-.")[n // 10 % 4]}
        for n in range(len(logs))
    ]
    for number, name in enumerate(names, 1):
        first = figure.axes[0] if figure.axes else None
        _panel(figure.add_subplot(rows, columns, number, sharex=first), name, logs, styles)

    keys = [Line2D([], [], **style) for style in styles]
    if any(log.best is not None for log in logs):
        keys.append(Line2D([], [], marker="*", color="w", ms=12, mec="k"))
        labels.append("best.pt")
    legend = figure.legend(
        keys, ["run"] * len(keys), loc="outside upper center", ncols=across, frameon=False
    )
    # Set the labels afterwards: `legend` drops those with a leading underscore.
    for text, label in zip(legend.get_texts(), labels):
        text.set(text=label, parse_math=False)
    return figure


@command
def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="each run's folder, or its log.jsonl"
    )
    parser.add_argument("out", metavar="OUT", help="the image to write: a .png, or an .svg or .pdf")
    add = parser.add_argument_group("the panels").add_argument
    add(
        "--only",
        type=flags.list_of(str),
        metavar="NAMES",
        help="these names, as in mse,val_loss (default: all)",
    )
    outputs.add_flag(parser)
    args = parser.parse_intermixed_args()
    if (suffix := Path(args.out).suffix.lower()) not in _FORMATS:
        raise UserError(
            f"the last argument, {args.out}, is OUT. It must end in one of {', '.join(_FORMATS)}."
        )
    if dist.get_world_size() > 1:
        raise UserError("start plot.py with python, not torchrun.")
    matplotlib = import_extra("matplotlib", "matplotlib", "plot.py")

    logs = [_read(run) for run in args.runs]
    if not (logged := list(dict.fromkeys(name for log in logs for name in log.curves))):
        raise UserError(
            f"{some(args.runs)}: there is nothing to plot. Wait until a step has been logged."
        )
    if unknown := [name for name in args.only or () if name not in logged]:
        raise UserError(f"--only {unknown[0]}: no run has logged it. They have {some(logged, 50)}.")
    if len(names := list(args.only or logged)) > _PANELS:
        raise UserError(
            f"{len(names):,} names are too many for one image. Choose up to {_PANELS} with --only."
        )
    with (
        matplotlib.rc_context(_STYLE),
        warnings.catch_warnings(),
        outputs.writing(args.out, [*filter(os.path.isfile, args.runs)], args.overwrite) as output,
    ):
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks shows as a box
        _figure(logs, names).savefig(output.path, format=suffix[1:], dpi=110)
    notice(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
