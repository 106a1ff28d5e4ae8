"""The `demo` dataset, which needs no download: a coloured shape on a gradient, and its codes."""

import io
import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw

from model.spec import Batch, DataSpec

from .base import Source
from .data import Data
from .listing import Listing

_COLOURS = {
    **{"red": (1, 0, 0), "orange": (1, 0.5, 0), "yellow": (1, 1, 0), "green": (0, 1, 0)},
    **{"cyan": (0, 1, 1), "blue": (0, 0, 1), "purple": (1, 0, 1), "white": (1, 1, 1)},
}


class Demo(Source):
    path = "demo"
    classes: Sequence[str] = ["circle", "square", "triangle"]

    def __init__(self, size: tuple[int, int]) -> None:
        self._size = size

    def __len__(self) -> int:
        return 1024

    def name(self, index: int) -> str:
        return f"{self.classes[self.label(index)]}/{index:04d}.png"

    def label(self, index: int) -> int:
        return index % len(self.classes)

    def caption(self, index: int) -> str:
        draw = random.Random(index).random
        colour = [draw() for _ in range(9)][6:]  # as in `read`
        fill = [part / max(colour) for part in colour]
        name = min(_COLOURS, key=lambda name: math.dist(_COLOURS[name], fill))
        return f"{'an' if name == 'orange' else 'a'} {name} {self.classes[self.label(index)]}"

    def read(self, index: int) -> bytes:
        # `random()` is the only method whose sequence Python promises not to change.
        draw = random.Random(index).random
        height, width = (2 * side for side in self._size)  # twice the size, for smooth edges
        sky, ground, colour = (np.array([draw(), draw(), draw()]) for _ in range(3))
        column = np.linspace(20 + 110 * sky, 20 + 110 * ground, height).astype(np.uint8)
        image = Image.fromarray(column[:, None]).resize((width, height), Image.Resampling.NEAREST)
        circle = (
            width * (0.3 + 0.4 * draw()),
            height * (0.3 + 0.4 * draw()),
            min(height, width) * (2 + draw()) / 9,
        )
        fill = tuple(int(255 * part / colour.max()) for part in colour)
        ImageDraw.Draw(image).regular_polygon(
            circle, (40, 4, 3)[self.label(index)], 360 * draw(), fill
        )
        file = io.BytesIO()
        image.reduce(2).save(file, "PPM")
        return file.getvalue()

    def listing(self) -> Listing:
        return Listing(["demo"], {}, [])  # the same at every size

    def fingerprint(self) -> str:
        return "demo"

    def contents(self) -> str:
        return ""


class DemoCodes(Data):
    """Codes that need no VQ-VAE: the demo's images at 4 and 8 px, with two bits a colour."""

    path = "demo"
    base_spec = DataSpec("codes", grids={"top": (4, 4), "bottom": (8, 8)}, n_embed=64)
    uniform = True

    def __init__(self, labels: bool | None) -> None:
        self._images = Demo((8, 8))
        self.classes = Demo.classes if labels is not False else []

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Batch:
        image = self._images.image(range(len(self))[index], 3)
        levels = {
            level: torch.from_numpy(np.asarray(image.reduce(factor)) // 64 @ np.array([16, 4, 1]))
            for level, factor in (("top", 2), ("bottom", 1))
        }
        return self.sample(index, levels)

    def label(self, index: int) -> int:
        return self._images.label(index) if self.classes else 0

    def caption(self, index: int) -> str:
        return self._images.caption(index)

    def renumber(self, classes: Sequence[str]) -> None:
        if list(classes) != list(self.classes):
            raise ValueError("their classes differ.")

    def index_hash(self) -> str:
        return "demo"
