"""Read the frames of one video: a GIF, a WebP or a folder of images. Movies: see pyav_reader.py."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO, Any

from PIL import Image

import media

from .base import Label
from .demo import Demo

MOVIES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx"),
    *(".flv", ".wmv", ".asf", ".mpg", ".mpeg", ".mpe", ".vob", ".ts", ".mts", ".m2ts", ".m2t"),
    *(".ogv", ".mxf"),
)

Opener = Callable[[str], IO[bytes]]
Frames = Generator[Image.Image, None, None]


class Video(ABC):
    """It holds no open file and no frame. A read that fails raises ValueError with the reason."""

    name: str
    length: int  # in frames
    fps = 25.0  # unless the file has its own rate
    label: Label = 0

    @abstractmethod
    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        """Every `stride`th frame from `start` on. They may be shrunk, but still cover `size`."""

    def sides(self) -> tuple[int, int]:
        """The height and width of the first frame."""
        with closing(self.frames(0, 1, (media.LONGEST_SIDE, media.LONGEST_SIDE), 1)) as frames:
            for frame in frames:
                return frame.height, frame.width
        raise ValueError("none of its frames can be decoded")


class Stills(Video):
    """A video with an image file for each frame."""

    def __init__(self, name: str, files: Sequence[Any], read: Callable[[Any], bytes]) -> None:
        self.name, self.length, self.files, self._read = name, len(files), files, read

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        for index in range(start, self.length, stride):
            try:
                yield media.decode(self._read(self.files[index]), channels)
            except ValueError as error:
                prefix = f"{self.files[index]}: " if self.length > 1 else ""
                raise ValueError(f"{prefix}{error}") from error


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
            right, bottom = min(left + 2 * width, image.width), min(top + 2 * height, image.height)
            box = (left, top, right, bottom)
            yield image.resize((width, height), Image.Resampling.BILINEAR, box)

    def sides(self) -> tuple[int, int]:
        return media.LONGEST_SIDE, media.LONGEST_SIDE  # it is generated at any size


class Animation(Video):
    """A GIF or WebP. It has no key frames, so Pillow decodes every frame up to the wanted one."""

    def __init__(self, name: str, opener: Opener) -> None:
        self.name, self.opener = name, opener
        with self._open() as image:
            self.length = getattr(image, "n_frames", 1)
            if self.length > 1:
                # Durations are rounded, so the rate needs several. Players take 0 as 100 ms.
                frames = self._seek(image, range(min(self.length, 30)))
                durations = [frame.info.get("duration") or 100 for frame in frames]
                self.fps = 1000 * len(durations) / sum(durations)

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        with media.decoder_errors(), self.opener(self.name) as file:
            image = Image.open(file, formats=("GIF", "WEBP"))
            media.check_pixels(*image.size)
            yield image

    @staticmethod
    def _seek(image: Image.Image, numbers: range) -> Frames:
        for number in numbers:
            image.seek(number)
            media.check_pixels(*image.size)  # a later frame can enlarge a GIF
            image.load()
            yield image

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        with self._open() as image:
            for frame in self._seek(image, range(start, self.length, stride)):
                yield media.with_channels(frame, channels)


def back_off(start: int) -> list[int]:
    """Frame numbers to try in turn: `start`, then earlier ones in growing steps, and last 0."""
    earlier = (start - 2 * (4**n - 1) // 3 for n in range(start.bit_length()))
    return [*(number for number in earlier if number > 0), 0]
