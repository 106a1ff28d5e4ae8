"""A GAN's images under the names, and in the arrangement, that upstream's scripts give them.

As there, they replace files of the same name, and may share their folder with any others.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

import distributed as dist
import media
from checkpoints import LoadedModel
from runtime.console import notice
from runtime.evaluation import EvalContext, Table

from .gan import Edit, Grid, Mixing, Painted
from .latents import Point
from .way import flag


@dataclass(kw_only=True)
class Upstreams(Painted):
    """A GAN's files as upstream's scripts write them."""

    layout: str | None = flag(
        "name and arrange them as that repository does", choices=("nvlabs", "rosinality")
    )

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        yield from super().idle(model)
        yield "columns", True, "with --layout"

    def images(self, model: LoadedModel, points: list[Point]) -> Tensor:
        return (
            self.paint(model.network, (x.load() for x in points), [x.seed for x in points])
            .float()
            .cpu()
        )

    def everything(self, model: LoadedModel, points: list[Point], work: EvalContext) -> Tensor:
        table = Table(len(points))
        for part in work.deal(len(points), "samples"):
            table.put(part, self.images(model, points[part.start : part.stop]))
        return table.gather()

    def done(self, what: str) -> None:
        dist.synchronize()
        notice(f"Wrote {what} to {self.out}")


@dataclass(kw_only=True)
class NVlabsPictures(Upstreams):
    title = "NVlabs' generate.py"

    def suits(self, model: LoadedModel) -> bool:
        return super().suits(model) and self.layout == "nvlabs"

    def harmless(self, model: LoadedModel) -> list[str]:
        return [*super().harmless(model), *["label"] * (not model.classes)]

    def write(self, model: LoadedModel, work: EvalContext) -> None:
        self.label = self.label if model.classes else None
        points = self.points(model)
        for part in work.deal(len(points), "samples"):
            for n, image in zip(part, self.images(model, points[part.start : part.stop])):
                name = f"proj{n:02d}.png" if self.latents else f"seed{points[n].seed:04d}.png"
                media.save_image(image, Path(self.out, name))
        self.done(f"{len(points)} images")


@dataclass(kw_only=True)
class NVlabsMixing(Upstreams, Mixing):
    title = "NVlabs' style_mixing.py"

    def suits(self, model: LoadedModel) -> bool:
        return super().suits(model) and self.layout == "nvlabs"

    def write(self, model: LoadedModel, work: EvalContext) -> None:
        rows, columns, cells = self.cells(
            model, self.mix_layers or range(min(7, model.network.config.n_style))
        )
        images = self.everything(model, cells, work)
        images[0] = -1
        if dist.is_primary():
            for (row, column), image in zip(
                itertools.product([None, *rows], [None, *columns]), images
            ):
                if first := row or column:
                    media.save_image(
                        image,
                        Path(self.out, f"{first.short_name}-{(column or first).short_name}.png"),
                    )
            media.save_image(images, Path(self.out, "grid.png"), len(columns) + 1)
        self.done(f"{len(cells) - 1} images and grid.png")


@dataclass(kw_only=True)
class RosinalityPictures(Upstreams, Grid):
    title = "rosinality's generate.py"

    def suits(self, model: LoadedModel) -> bool:
        return super().suits(model) and self.layout == "rosinality"

    def write(self, model: LoadedModel, work: EvalContext) -> None:
        points = self.points(model, None if self.latents else self.whole_images())
        groups = [
            points[start : start + self.sample] for start in range(0, len(points), self.sample)
        ]
        for (n,) in work.deal(len(groups), "samples", 1):
            media.save_image(
                _framed(self.images(model, groups[n]), 1), Path(self.out, f"{n:06d}.png")
            )
        self.done(f"{len(groups)} images")


@dataclass(kw_only=True)
class RosinalityEdit(Upstreams, Edit):
    title = "rosinality's apply_factor.py"

    def suits(self, model: LoadedModel) -> bool:
        return super().suits(model) and self.layout == "rosinality" and bool(self.direction)

    def write(self, model: LoadedModel, work: EvalContext) -> None:
        """A row each for forward, unmoved and back. It truncates after the move, which shortens that too."""
        scale = 1 if self.truncation is None else self.truncation
        images = self.everything(model, self.edited(model, (scale, 0, -scale)), work).unflatten(
            0, (-1, 3)
        )
        if dist.is_primary():
            media.save_image(_framed(images.transpose(0, 1).flatten(0, 1), len(images)), self.out)
        self.done(f"{3 * len(images)} images")


def _framed(images: Tensor, columns: int) -> Tensor:
    """torchvision's grid, with black lines. It would turn grey into RGB."""
    from torchvision.utils import make_grid  # slow to import

    return make_grid(images, columns, pad_value=-1)[: images.shape[1]]
