"""A GAN's modes: images from seeds or latents, style mixing, edits and interpolation."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import media
from cli.console import notice, with_progress
from cli.models import LoadedModel
from errors import UserError
from model.stylegan2 import Generator
from sources.base import numbered
from sources.passes import EvalContext

from .generator import batches, generate, seeds_or_count
from .latents import Point, directions, mixed, moved, saved_directions, saved_points, seeded
from .output import Job, Sample, Samples, is_animation, is_folder, write_animation
from .prompts import GRID_SAMPLES, seed_labels, seed_names


class Cell(NamedTuple):
    """One output image. Most show one point; `arrange` can tile several."""

    name: str
    points: Sequence[Point]
    arrange: Callable[[Tensor], Tensor] = media.grid


def from_seeds(
    model: LoadedModel,
    job: Job,
    *,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    truncation_mean: int | None = None,
    interpolate: int | None = None,
    layout: str | None = None,
    sample: int = 1,
    pics: int | None = None,
    **options: Any,
) -> Samples:
    moves = interpolate or is_animation(job.out, moving=False)
    if pics and (seeds or n_sample):
        raise UserError("--pics does not apply with --seeds or --n_sample. Drop it.")
    default = 4 if moves or layout == "nvlabs" else GRID_SAMPLES
    own = seeds_or_count(seeds, n_sample, pics * sample if pics else default)
    if not (moves or layout or sample > 1):
        _recentre(model, options["truncation"], truncation_mean)
        return generate(model, job, seeds=own, label=label, **options)
    points = _seeded(model, own, label, layout, options["truncation"], truncation_mean)
    if layout == "nvlabs":
        cells = [Cell(f"seed{x.seed:04d}", [x]) for x in points]
    elif moves and not layout:
        return interpolation(
            model.network, points, interpolate or 30, options["noise"], job.context
        )
    else:
        cells = grouped(points, sample, layout == "rosinality")
    return images(
        model.network, cells, options["noise"], job.context, None if layout == "nvlabs" else 1
    )


def from_latents(
    model: LoadedModel,
    job: Job,
    *,
    latents: Sequence[str],
    noise: str = "const",
    interpolate: int | None = None,
    layout: str | None = None,
    sample: int = 1,
) -> Samples:
    g = model.network
    points = saved_points(latents, g)
    if layout == "nvlabs":
        cells = [Cell(f"proj{n:02d}", [x]) for n, x in enumerate(points)]
    elif layout or sample > 1:
        cells = grouped(points, sample, layout == "rosinality")
    elif interpolate or is_animation(job.out, moving=False):
        return interpolation(g, points, interpolate or 30, noise, job.context)
    else:
        cells = in_order(points)
    return images(g, cells, noise, job.context)


def mix_styles(
    model: LoadedModel,
    job: Job,
    *,
    mix: list[int] | tuple[str, ...],
    mix_layers: Sequence[int] | None = None,
    latents: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    truncation_mean: int | None = None,
    layout: str | None = None,
    **options: Any,
) -> Samples:
    """`mix` holds seeds, or the paths of latents."""
    g = model.network
    nvlabs = layout == "nvlabs"
    if layout == "rosinality":
        raise UserError("--mix does not apply to --layout rosinality. Drop it.")
    seeding = (label, layout, options["truncation"], truncation_mean)
    rows = _points(model, latents, seeds, n_sample, *seeding, alone=not isinstance(mix, list))
    columns = (
        _seeded(model, mix, *seeding) if isinstance(mix, list) else saved_points(mix, g, "--mix")
    )
    coarse = min(7, g.config.n_style) if nvlabs else g.config.n_style // 2
    cells = _mixing_cells(g, rows, columns, mix_layers or range(coarse), nvlabs)
    if is_folder(job.out) and not nvlabs:
        cells = cells[1:]  # without the empty corner
    return images(g, cells, options["noise"], job.context, len(columns) + 1)


def edit(
    model: LoadedModel,
    job: Job,
    *,
    direction: list[int],
    direction_layers: Sequence[int] | None = None,
    degree: float = 5.0,
    factors: str | None = None,
    latents: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    truncation_mean: int | None = None,
    interpolate: int | None = None,
    layout: str | None = None,
    **options: Any,
) -> Samples:
    g = model.network
    truncation = options["truncation"]
    noise = options["noise"]
    if layout == "nvlabs":
        raise UserError("--direction does not apply to --layout nvlabs. Drop it.")
    points = _points(model, latents, seeds, n_sample, label, layout, truncation, truncation_mean)
    moved_by = partial(_edited, g, points, direction, direction_layers, degree, factors=factors)
    if layout:  # rosinality's script truncates after editing
        return images(
            g, [rosinality_edit(moved_by((truncation, 0, -truncation)))], noise, job.context
        )
    if interpolate or is_animation(job.out, moving=False):
        return interpolation(g, moved_by((-1, 1)), interpolate or 30, noise, job.context)
    return images(g, in_order(moved_by((-1, -0.5, 0, 0.5, 1))), noise, job.context, 5)


def _recentre(model: LoadedModel, truncation: float, count: int | None) -> None:
    if count and truncation == 1:
        notice("warning: --truncation_mean does nothing without --truncation")
    elif count:
        model.network.recentre(count)


def _seeded(
    model: LoadedModel,
    seeds: Sequence[int],
    label: str | None,
    layout: str | None,
    truncation: float,
    truncation_mean: int | None,
) -> list[Point]:
    _recentre(model, truncation, truncation_mean)
    if layout == "nvlabs" and label is not None and not model.spec.classes:  # theirs only warns
        notice(f"warning: --class does nothing for {model}, which is unconditional")
        label = None
    rows = zip(seed_names(seeds), seeds, seed_labels(label, model, seeds))
    return [seeded(model.network, *row, truncation) for row in rows]


def _points(
    model: LoadedModel,
    latents: Sequence[str] | None,
    seeds: Sequence[int] | None,
    count: int | None,
    label: str | None,
    layout: str | None,
    truncation: float,
    truncation_mean: int | None,
    alone: bool = True,
) -> list[Point]:
    """Those of --latents, or else of the seeds. `alone` says that no other points are seeded."""
    if not latents:
        return _seeded(
            model, seeds_or_count(seeds, count, 4), label, layout, truncation, truncation_mean
        )
    unused = {"--seeds": seeds, "--n_sample": count}
    if alone:
        unused |= {"--label": label, "--truncation": truncation != 1}  # type: ignore[dict-item]
    for flag in filter(unused.get, unused):
        raise UserError(f"{flag} does not apply to --latents. Drop it.")
    return saved_points(latents, model.network)


def render(g: Generator, points: Sequence[Point], noise: str, batch: int) -> Iterator[Tensor]:
    """Each point's image. `noise` is const, random or none."""
    if noise not in ("const", "random", "none"):
        raise UserError(f"--noise {noise}: give const, random or none.")
    for start in with_progress(range(0, len(points), batch)):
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


def _mixing_cells(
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


def _edited(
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
    g: Generator, points: list[Point], between: int, noise: str, context: EvalContext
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
    clip = Sample(0, render(g, frames, noise, context.batch), len(frames))
    samples.save = partial(write_animation, [clip])
    return samples
