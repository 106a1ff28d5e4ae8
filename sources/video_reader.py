"""One video, read from any frame on: an animation or a row of images. Movie files are in movie.py."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from PIL import Image

import media
from errors import UserError

from .base import Label
from .demo import Demo

MOVIES = (
    *(
        ".mp4",
        ".m4v",
        ".mov",
        ".qt",
        ".3gp",
        ".3g2",
        ".f4v",
        ".mkv",
        ".webm",
        ".avi",
        ".divx",
        ".flv",
        ".wmv",
        ".asf",
    ),
    *(".mpg", ".mpeg", ".mpe", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".ogv", ".mxf"),
)

Opener = Callable[[str], IO[bytes]]
Frames = Generator[Image.Image, None, None]


class Video(ABC):
    """It holds no open file and no frame. Whatever cannot be read raises ValueError with the reason."""

    name: str
    length: int  # frames
    fps = 25.0  # where the source has none
    label: Label = 0

    @abstractmethod
    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        """Every `stride`th frame from `start` to the end, upright. They may be shrunk, but still cover `size`."""

    @abstractmethod
    def sides(self) -> tuple[int, int]:
        """The first frame's own height and width, upright."""


class Stills(Video):
    def __init__(self, name: str, files: Sequence[Any], read: Callable[[Any], bytes]) -> None:
        self.name, self.length, self.files, self._read = name, len(files), files, read

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        for index in range(start, self.length, stride):
            try:
                yield media.decode(self._read(self.files[index]), channels)
            except ValueError as error:
                raise ValueError(
                    f"{self.files[index]}: {error}" if self.length > 1 else error
                ) from error

    def sides(self) -> tuple[int, int]:
        return media.measure(self._read(self.files[0]))[:2]


class DemoVideo(Video):
    """A camera that circles over one of the demo's images."""

    def __init__(self, index: int, length: int) -> None:
        self.name, self.length, self._index = f"{index:03d}", length, index
        self.label = index % len(Demo.classes)

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        height, width = size
        image = Demo((3 * height, 3 * width)).image(self._index, channels)
        for index in range(start, self.length, stride):
            angle = self._index + (-1) ** self._index * index / 6
            left, top = width * (1 + math.cos(angle)) / 2, height * (1 + math.sin(angle)) / 2
            box = (
                left,
                top,
                min(left + 2 * width, image.width),
                min(top + 2 * height, image.height),
            )
            yield image.resize((width, height), Image.Resampling.BILINEAR, box)

    def sides(self) -> tuple[int, int]:
        return media.LONGEST_SIDE, media.LONGEST_SIDE  # it is drawn at any size


class Animation(Video):
    """A GIF or WebP. These have no key frames, so Pillow passes through every frame before the wanted one."""

    def __init__(self, name: str, opener: Opener) -> None:
        self.name, self.opener = name, opener
        with self._open() as image:
            self.length = getattr(image, "n_frames", 1)
            if self.length == 1:
                return
            times = []
            for index in range(
                min(self.length, 30)
            ):  # durations are rounded, so one would not give the rate
                image.seek(index)
                media.check_pixels(*image.size)  # a GIF's later frame can enlarge it
                image.load()
                times.append(
                    image.info.get("duration") or 100
                )  # as players show a frame that has none
            self.fps = 1000 * len(times) / sum(times)

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        with (
            reasons(),
            self.opener(self.name) as file,
            Image.open(file, formats=("GIF", "WEBP")) as image,
        ):
            media.check_pixels(*image.size)
            yield image

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        with self._open() as image:
            for index in range(start, self.length, stride):
                image.seek(index)
                media.check_pixels(*image.size)
                yield media.with_channels(image, channels)

    def sides(self) -> tuple[int, int]:
        with self._open() as image:
            return image.height, image.width


def back_off(start: int) -> Iterator[int]:
    """`start`, then ever earlier frames, down to 0."""
    step = 2
    while start > 0:
        yield start
        start, step = start - step, 4 * step
    yield 0


@contextmanager
def reasons() -> Iterator[None]:
    try:
        yield
    except (MemoryError, UserError):
        raise
    except Image.DecompressionBombError as error:
        raise media.too_large() from error
    except Exception as error:  # FFmpeg and Pillow raise many kinds on damaged bytes
        if (
            isinstance(error, Image.UnidentifiedImageError)
            or type(error).__name__ == "InvalidDataError"
        ):
            raise ValueError("it is damaged, cut short, or not a video") from error
        raise ValueError(
            getattr(error, "strerror", None) or str(error) or type(error).__name__
        ) from error
