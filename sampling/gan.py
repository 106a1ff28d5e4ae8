"""A GAN's images from latents: style mixing, edits along directions, and interpolation."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import media
from errors import UserError
from model.stylegan2 import Generator
from runtime.console import counted
from runtime.evaluation import EvalContext
from sources.base import numbered

from .generator import batches
from .latents import Point, directions, mixed, moved, saved_directions
from .output import Sample, Samples, write_animation


class Cell(NamedTuple):
    """One output image. Most show one point; `arrange` can tile several."""

    name: str
    points: Sequence[Point]
    arrange: Callable[[Tensor], Tensor] = media.grid


def render(g: Generator, points: Sequence[Point], noise: str, batch: int) -> Iterator[Tensor]:
    """Each point's image. `noise` is const, random or none."""
    for start in counted(range(0, len(points), batch)):
        part = points[start : start + batch]
        w, *own_noise = map(torch.cat, zip(*(point.load() for point in part)))
        if noise == "random":
            own_noise = g.draw_noise([point.seed for point in part])
        yield from g.synthesis(w, "none" if noise == "none" else own_noise).float().cpu()


def images(
    g: Generator, cells: list[Cell], noise: str, context: EvalContext, columns: int | None = None
) -> Samples:
    def compute(numbers: Sequence[int]) -> Iterator[Sample]:
        for part in batches(numbers, context, len(cells[0].points)):
            rendered = render(g, [x for n in part for x in cells[n].points], noise, context.batch)
            for n in part:
                own = torch.stack([next(rendered) for _ in cells[n].points])
                yield Sample(n, [cells[n].arrange(own)])

    return Samples([cell.name for cell in cells], compute, columns)


def in_order(points: Sequence[Point]) -> list[Cell]:
    """A cell for each point, with names that sort in this order."""
    return [Cell(numbered(n, len(points), f"{x.name}.png"), [x]) for n, x in enumerate(points)]


def grouped(points: Sequence[Point], count: int, rosinality: bool) -> list[Cell]:
    """`count` points in each image: side by side, or as rosinality's generate.py has them."""
    if len(points) % count:
        raise UserError(f"--sample {count} must divide the number of seeds, {len(points)}.")
    groups = [points[start : start + count] for start in range(0, len(points), count)]
    if rosinality:
        return [Cell(f"{n:06d}", x, partial(_framed, columns=1)) for n, x in enumerate(groups)]
    return [Cell(x[0].name, x, partial(media.grid, columns=count)) for x in groups]


def _framed(images: Tensor, columns: int) -> Tensor:
    """Like torchvision's `make_grid`, which rosinality's scripts use."""
    return media.grid(images, columns, gap=2 if len(images) > 1 else 0)


def style_mixing(
    g: Generator, rows: list[Point], columns: list[Point], layers: Sequence[int], nvlabs: bool
) -> list[Cell]:
    """Each row with `layers` from each column, and the unmixed images in the margins.

    The first cell is the empty corner. With `nvlabs` the files are those of their
    style_mixing.py, and the first cell is the whole grid.
    """
    if max(layers) >= g.config.n_style:
        raise UserError(
            f"--mix_layers {max(layers)}: this generator has layers 0 to {g.config.n_style - 1}."
        )
    cells: list[Cell] = []
    for row, column in itertools.product([None, *rows], [None, *columns]):
        first, second = row or column or rows[0], column or row or rows[0]
        if nvlabs:
            name = f"{first.short_name}-{second.short_name}"
        else:
            pair = "-".join(x.short_name if x else "only" for x in (row, column))
            name = numbered(len(cells), (len(rows) + 1) * (len(columns) + 1), f"{pair}.png")
        cells.append(Cell(name, [mixed(first, second, layers)]))

    def whole_grid(images: Tensor) -> Tensor:
        return media.grid(images.index_fill(0, torch.tensor([0]), -1), len(columns) + 1)

    if nvlabs:
        return [Cell("grid", [cell.points[0] for cell in cells], whole_grid), *cells[1:]]
    return [cells[0]._replace(arrange=lambda images: torch.ones_like(images[0])), *cells[1:]]


def edits(
    g: Generator,
    points: list[Point],
    numbers: list[int],
    layers: Sequence[int] | None,
    degree: float,
    stops: Sequence[float],
    factors: str | None,
) -> list[Point]:
    """Each point, moved along each of the directions `numbers` by each of `stops` * `degree`."""
    n_style = g.config.n_style
    layers = layers or range(n_style)
    if max(layers) >= n_style or min(layers) == n_style - 1:
        raise UserError(
            f"--direction_layers: give some of 0 to {n_style - 1}, and not the last alone."
        )
    vectors = (saved_directions(factors, g) if factors else directions(g, layers)) * degree
    if max(numbers) >= len(vectors):
        raise UserError(
            f"--direction {max(numbers)}: this generator has directions 0 to {len(vectors) - 1}."
        )
    mask = vectors.new_tensor([[layer in layers] for layer in range(n_style)])
    offsets = [
        (mask * stop * vectors[number], f"_direction{number}_{stop:+g}")
        for number in numbers
        for stop in stops
    ]
    return [moved(point, *offset) for point in points for offset in offsets]


def rosinality_edit(points: list[Point]) -> Cell:
    """The image of rosinality's apply_factor.py: a column for each three points."""
    rows = [*points[0::3], *points[1::3], *points[2::3]]
    return Cell("factor", rows, partial(_framed, columns=len(points) // 3))


def interpolation(
    g: Generator, points: list[Point], between: int, noise: str, context: EvalContext, fps: float
) -> Samples:
    """A loop through the points, with `between` frames for each. w and noise move together."""
    keys = [point.load() for point in points]
    if len(keys) < 2:
        raise UserError("--interpolate needs at least two --seeds or two latents to move between.")

    def load(frame: int) -> list[Tensor]:
        start, time = frame // between, frame % between / between
        eased = time**2 * (3 - 2 * time)
        return [a.lerp(b, eased) for a, b in zip(keys[start], keys[(start + 1) % len(keys)])]

    frames = [Point("", n, partial(load, n)) for n in range(between * len(keys))]
    cells = [Cell(numbered(n, len(frames)), [x]) for n, x in enumerate(frames)]
    samples = images(g, cells, noise, context)
    clip = Sample(0, render(g, frames, noise, context.batch), len(frames), fps)
    samples.save = partial(write_animation, [clip])
    return samples
