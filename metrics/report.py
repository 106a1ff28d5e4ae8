"""Shows the results of evaluate.py as a table, and a sweep of sampling options as a plot."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .scorer import Scores


class Result(NamedTuple):
    scores: Scores
    settings: dict[str, object]  # all that the scores depend on

    def record(self) -> dict[str, object]:
        """For JSON, which has no NaN."""
        scores = {
            k: float(f"{x:.7g}") if math.isfinite(x) else None for k, x in self.scores.items()
        }
        return {**scores, "settings": self.settings}


def differing(results: Sequence[Result], names: Sequence[str]) -> list[str]:
    return [name for name in names if len({str(x.settings.get(name)) for x in results}) > 1]


def table(results: Sequence[Result], options: Sequence[str] = ()) -> str:
    """A row for each score, and a column for each result. Settings that differ get rows too."""
    shown = differing(results, ["ckpt", "frames", "crop", "size", "step", *options])
    columns = [
        {name: str(settings.get(name, "-")) for name in shown}
        | {name: f"{x:.5g}" for name, x in scores.items()}
        for scores, settings in results
    ]
    names = list(dict.fromkeys(name for column in columns for name in column))
    cells = [names, *([column.get(name, "-") for name in names] for column in columns)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in cells]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded))


def plot_sweep(results: Sequence[Result], options: Sequence[str], out: Path) -> None:
    """A panel for each score over the first option, with a line for each setting of the others."""
    from matplotlib.figure import Figure

    across, *others = options
    lines = defaultdict(list)
    for result in results:
        keys = differing(results, ["ckpt", *others])
        lines[", ".join(f"{key} {result.settings.get(key)}" for key in keys)].append(result)
    names = [name for name in results[0].scores if not name.endswith(("_se", "_std"))]
    columns = math.ceil(math.sqrt(len(names)))
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, title=name, xlabel=across)
        for label, line in lines.items():
            values = [result.settings.get(across) for result in line]
            axes.errorbar(
                [x if isinstance(x, int | float) else str(x) for x in values],
                [result.scores.get(name, math.nan) for result in line],
                [result.scores.get(f"{name}_se", 0) for result in line],
                marker="o",
                capsize=3,
                label=" " + label.replace("$", r"\$"),  # matplotlib drops "_x", and typesets "$x$"
            )
    if len(lines) > 1:
        figure.axes[0].legend(fontsize="small")
    figure.savefig(out, dpi=110)
