"""Images from a GAN: by seed, from saved latents, as a style-mixing grid, or as a walk through w."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import distributed as dist
import video
from checkpoints import LoadedModel
from errors import UserError
from model import Generator
from runtime.console import counted, notice, progress_bar
from runtime.evaluation import EvalContext
from sources.base import numbered
from training import flags

from .draw import Seeded, seed_stems
from .latents import Point, moved, saved_points
from .output import Output, is_folder
from .way import flag

_STOPS = (-1, -0.5, 0, 0.5, 1)  # along a direction, in units of --degree


def _seeds_or_paths(text: str) -> list[int] | tuple[str, ...]:
    return flags.ranges(text) if re.fullmatch(r"[\d\s,-]*", text) else flags.list_of(str)(text)


@dataclass(kw_only=True)
class Painted(Seeded):
    """A GAN."""

    truncation_mean: int | None = flag(
        "latents in the mean w (default: 4096, or upstream's mean)", type=flags.samples
    )
    noise: str = flag("const is the stored noise", "const", choices=("const", "random", "none"))
    latents: tuple[str, ...] | None = flag(
        "in place of seeds: projector.py's --out, or A,B", type=flags.list_of(str), metavar="PATHS"
    )
    channel_multiplier: float | None = flag(
        "only checked: it is read from the file", type=flags.rate
    )

    @property
    def seeded(self) -> bool:
        """Whether any point comes from a seed."""
        return not self.latents

    def suits(self, model: LoadedModel) -> bool:
        return isinstance(model.network, Generator)

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        yield from super().idle(model)
        yield "seeds n_sample", self.latents, "to --latents"
        yield "label truncation truncation_mean", not self.seeded, "to --latents"
        yield "format", True, "to a GAN's images"
        yield "fps", not isinstance(self, Walk), "without --interpolate"

    def harmless(self, model: LoadedModel) -> list[str]:
        return ["workers", *["truncation_mean"] * (self.truncation in (None, 1))]

    def run(self, model: LoadedModel, work: EvalContext) -> None:
        g, _ = model.network, self.options(model)
        if self.channel_multiplier not in (None, has := g.config.channel_multiplier):
            raise UserError(
                f"--channel_multiplier contradicts {model}, which has {has:g}. Drop it."
            )
        if self.truncation_mean:
            g.recentre(self.truncation_mean)
        self.write(model, work)

    def write(self, model: LoadedModel, work: EvalContext) -> None:
        raise NotImplementedError

    def points(self, model: LoadedModel, seeds: Sequence[int] | None = None) -> list[Point]:
        """Those of `seeds`, or else of the flags."""
        g = model.network
        if self.latents and not seeds:
            return saved_points(self.latents, g)
        seeds, truncation = seeds or self.chosen_seeds(4), self.options(model)["truncation"]

        def load(seed: int, label: Tensor) -> list[Tensor]:
            w = g.seeded_w([seed], label[None], truncation)
            return [w[:, None].expand(-1, g.config.n_style, -1), *g.synthesis.stored_noise()]

        labels = self.labels(model, seeds)
        return [
            Point(stem, seed, partial(load, seed, x))
            for stem, seed, x in zip(seed_stems(seeds), seeds, labels)
        ]

    def paint(self, g: Generator, latents: Iterable[list[Tensor]], seeds: Sequence[int]) -> Tensor:
        """`seeds` are for `--noise random`, which then does not depend on the batch."""
        w, *noise = map(torch.cat, zip(*latents))
        return g.synthesis(
            w, {"const": noise, "none": "none"}.get(self.noise) or g.draw_noise(seeds)
        )

    def fill(
        self, output: Output, g: Generator, points: Sequence[Point], work: EvalContext
    ) -> None:
        for part in work.deal(len(points), "samples"):
            output.add(
                part,
                self.paint(g, (points[n].load() for n in part), [points[n].seed for n in part]),
            )


@dataclass(kw_only=True)
class Grid(Painted):
    """A GAN's images by seed, as in rosinality's generate.py."""

    title = "a GAN's images by seed"

    pics: int | None = flag("how many images", type=flags.samples)
    sample: int = flag("samples side by side in each image", 1, type=flags.samples)

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        yield from super().idle(model)
        yield (
            "pics",
            self.seeds or self.n_sample or self.latents,
            "beside --seeds, --n_sample or --latents",
        )

    def whole_images(self) -> Sequence[int]:
        seeds = self.chosen_seeds(self.pics * self.sample if self.pics else 16)
        if len(seeds) % self.sample:
            raise UserError(
                f"--sample {self.sample} must divide the number of seeds, {len(seeds)}."
            )
        return seeds

    def write(self, model: LoadedModel, work: EvalContext) -> None:
        each, seeds = self.sample, self.whole_images()
        labels, output = self.labels(model, seeds), Output(self.out, seed_stems(seeds[::each]))
        options = self.options(model) | {"noise": "stored" if self.noise == "const" else self.noise}
        for part in work.deal(len(seeds) // each, "samples", max(1, work.batch // each)):
            own = slice(part.start * each, part.stop * each)
            images = model.draw(seeds[own], labels[own], **options)
            output.add(
                part, images.unflatten(0, (-1, each)).permute(0, 2, 3, 1, 4).flatten(3)
            )  # side by side
        output.finish(self.columns or (1 if each > 1 else None))


@dataclass(kw_only=True)
class Mixing(Painted):
    """A GAN's style mixing, with --mix."""

    title = "style mixing"

    mix: list[int] | tuple[str, ...] | None = flag(
        "a grid with these seeds, or saved latents, as its columns",
        type=_seeds_or_paths,
        metavar="SEEDS",
    )
    mix_layers: list[int] | None = flag(
        "the layers that they give, as in 0-3 (default: the first half)", type=flags.ranges
    )

    @property
    def seeded(self) -> bool:
        return super().seeded or isinstance(self.mix, list)

    def suits(self, model: LoadedModel) -> bool:
        return super().suits(model) and bool(self.mix)

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        yield from super().idle(model)
        yield "columns", True, "with --mix"

    def cells(
        self, model: LoadedModel, layers: Sequence[int]
    ) -> tuple[list[Point], list[Point], list[Point]]:
        """The rows, the columns, and the grid with its margins. A cell is its row's point with its column's layers."""
        g, n_style = model.network, model.network.config.n_style
        if max(layers) >= n_style:
            raise UserError(
                f"--mix_layers {max(layers)}: this generator has layers 0 to {n_style - 1}."
            )
        rows = self.points(model)
        columns = (
            saved_points(self.mix, g, "--mix")
            if isinstance(self.mix, tuple)
            else self.points(model, self.mix)
        )

        def load(row: Point, column: Point) -> list[Tensor]:
            w, *noise = row.load()
            w = w.clone()
            w[:, list(layers)] = column.load()[0][:, list(layers)]
            return [w, *noise]

        pairs = itertools.product([None, *rows], [None, *columns])
        cells = [(row or column or rows[0], column or row or rows[0]) for row, column in pairs]
        return (
            rows,
            columns,
            [row._replace(load=partial(load, row, column)) for row, column in cells],
        )

    def write(self, model: LoadedModel, work: EvalContext) -> None:
        rows, columns, cells = self.cells(
            model, self.mix_layers or range(model.network.config.n_style // 2)
        )
        pairs = itertools.product([None, *rows], [None, *columns])
        names = ["-".join("only" if x is None else x.short_name for x in pair) for pair in pairs]
        output = Output(
            self.out,
            [numbered(n, len(cells), f"{name}.png") for n, name in enumerate(names)],
            blank=0,
        )
        self.fill(output, model.network, cells, work)
        output.finish(len(columns) + 1)


@dataclass(kw_only=True)
class Edit(Painted):
    """A GAN's closed-form directions, with one such as --direction 0."""

    title = "--latents and --direction"

    direction: list[int] | None = flag(
        "move along these, as in 0-2; 0 is the strongest", type=flags.ranges
    )
    degree: float = flag("how far, either way, in w's own units", 5.0, type=flags.real)
    direction_layers: list[int] | None = flag(
        "the layers to find them in and to move (default: all)", type=flags.ranges
    )
    factors: str | None = flag("take the directions from rosinality's factor.pt", metavar="FILE")

    def suits(self, model: LoadedModel) -> bool:
        return super().suits(model) and bool(self.latents or self.direction)

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        yield from super().idle(model)
        yield (
            "degree direction_layers factors",
            not self.direction,
            "without a direction, such as --direction 0",
        )

    def edited(self, model: LoadedModel, stops: Sequence[float]) -> list[Point]:
        if not self.direction:
            return self.points(model)
        points, g = self.points(model), model.network
        return moved(
            points, g, self.direction, self.direction_layers, self.degree, stops, self.factors
        )

    def write(self, model: LoadedModel, work: EvalContext) -> None:
        points = self.edited(model, _STOPS)
        output = Output(
            self.out,
            [numbered(n, len(points), f"{point.name}.png") for n, point in enumerate(points)],
        )
        self.fill(
            output, model.network, [point._replace(seed=n) for n, point in enumerate(points)], work
        )
        output.finish(self.columns or (len(_STOPS) if self.direction else None))


@dataclass(kw_only=True)
class Walk(Edit):
    """A GAN's animations, with --interpolate."""

    title = "an animation"

    interpolate: int | None = flag(
        "a loop, N frames for each seed (30 for an MP4)", type=flags.samples, metavar="N"
    )

    def suits(self, model: LoadedModel) -> bool:
        return Painted.suits(self, model) and bool(
            self.interpolate or Path(self.out).suffix.lower() == ".mp4"
        )

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        yield from super().idle(model)
        yield "columns", True, "with --interpolate"
        yield "fps", is_folder(self.out, video.ANIMATIONS), f"to a folder, which {self.out} is"

    def write(self, model: LoadedModel, work: EvalContext) -> None:
        """It eases in and out of each point, and w and noise move together."""
        g, keys, between = (
            model.network,
            [point.load() for point in self.edited(model, (-1, 1))],
            self.interpolate or 30,
        )
        if len(keys) < 2:
            raise UserError(
                "--interpolate needs at least two --seeds or two latents to move between."
            )

        def load(number: int) -> list[Tensor]:
            start, time = number // between, number % between / between
            return [
                a.lerp(b, time**2 * (3 - 2 * time))
                for a, b in zip(keys[start], keys[(start + 1) % len(keys)])
            ]

        count = between * len(keys)
        if is_folder(self.out, video.ANIMATIONS):
            output = Output(self.out, [numbered(number, count) for number in range(count)])
            self.fill(
                output,
                g,
                [Point("", number, partial(load, number)) for number in range(count)],
                work,
            )
            return output.finish()

        def frames() -> Iterator[Tensor]:
            for start in range(0, count, work.batch):
                numbers = range(start, min(start + work.batch, count))
                yield from self.paint(g, map(load, numbers), numbers)

        if dist.is_primary():  # one file is written in order, by one rank
            with progress_bar(count, "frame") as bar:
                video.save_video(counted(frames(), bar), self.out, self.fps or 25)
            notice(f"Wrote {self.out}: {count} frames")
