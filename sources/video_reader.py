"""Read the frames of one video: an animation, a TIFF stack or a folder of images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO, Generic, TypeVar

from PIL import Image

import media

from .base import Label
from .demo import Demo
from .options import ReadOptions

MOVIES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx"),
    *(".flv", ".wmv", ".asf", ".mpg", ".mpeg", ".mpe", ".vob", ".ts", ".mts", ".m2ts", ".m2t"),
    *(".ogv", ".mxf"),
)

ANIMATED = (".gif", ".webp", ".apng", ".avif", ".tif", ".tiff")  # each can also be a still image

_Key = TypeVar("_Key")
Opener = Callable[[str], IO[bytes]]
Frames = Generator[Image.Image, None, None]


class Video(ABC):
    """It holds no open file and no frame. A read that fails raises ValueError with the reason."""

    name: str
    length: int  # in frames
    fps = 25.0
    has_rate = False  # whether `fps` comes from the file
    can_seek = True  # whether a frame can be reached without decoding all the earlier ones
    drifts = False  # whether counting its frames has ever disagreed with their timestamps
    label: Label = 0

    @abstractmethod
    def frames(self, numbers: Iterable[int], size: tuple[int, int], channels: int) -> Frames:
        """The frames with these numbers. They may be shrunk, but still cover `size`.

        `numbers` is read one at a time. The frames end early if a movie has fewer than it lists.
        """

    def sides(self) -> tuple[int, int]:
        """The height and width of the first frame."""
        with closing(self.frames([0], (media.LONGEST_SIDE, media.LONGEST_SIDE), 1)) as frames:
            for frame in frames:
                return frame.height, frame.width
        raise ValueError("none of its frames can be decoded")


class Stills(Video, Generic[_Key]):
    """A video with an image for each frame: a file's name, or an index in a container."""

    def __init__(
        self, name: str, files: Sequence[_Key], decode: Callable[[_Key, int], Image.Image]
    ) -> None:
        self.name = name
        self.length = len(files)
        self.files = files
        self._decode = decode

    def frames(self, numbers: Iterable[int], size: tuple[int, int], channels: int) -> Frames:
        for index in numbers:
            try:
                yield self._decode(self.files[index], channels)
            except ValueError as error:
                prefix = f"{self.files[index]}: " if self.length > 1 else ""
                raise ValueError(f"{prefix}{error}") from error


class DemoVideo(Video):
    """A camera that circles over one of the demo's images."""

    def __init__(self, index: int, length: int) -> None:
        self.name = f"{index:03d}"
        self.length = length
        self._index = index

    def _angle(self, frame: int) -> float:
        return self._index + (-1) ** self._index * frame / 6

    def motion(self, first: int, last: int) -> str:
        """The end of a caption: where the shape goes between two frames, against the camera."""
        start, end = self._angle(first), self._angle(last)
        if not 0 < abs(end - start) < math.pi:
            return " moving in a circle" if last > first else ""
        right, down = math.cos(start) - math.cos(end), math.sin(start) - math.sin(end)
        ways = {"right": right, "left": -right, "down": down, "up": -down}
        return f" moving {max(ways, key=ways.__getitem__)}"

    def frames(self, numbers: Iterable[int], size: tuple[int, int], channels: int) -> Frames:
        height, width = size
        image = Demo((3 * height, 3 * width)).image(self._index, channels)
        for index in numbers:
            angle = self._angle(index)
            left, top = width * (1 + math.cos(angle)) / 2, height * (1 + math.sin(angle)) / 2
            right, bottom = min(left + 2 * width, image.width), min(top + 2 * height, image.height)
            box = (left, top, right, bottom)
            yield image.resize((width, height), Image.Resampling.BILINEAR, box)

    def sides(self) -> tuple[int, int]:
        return media.LONGEST_SIDE, media.LONGEST_SIDE  # it is generated at any size


class Animation(Video):
    """A GIF, WebP, APNG, AVIF or TIFF stack, read through Pillow."""

    can_seek = False

    def __init__(self, name: str, opener: Opener, options: ReadOptions) -> None:
        self.name = name
        self.opener = opener
        self._options = options
        with self._open() as image:
            self.length = media.count_frames(image)
            if self.length > 1 and image.format != "TIFF":
                # Durations are rounded, so the rate needs several. Players take 0 as 100 ms.
                durations = []
                for frame in self._seek(image, range(min(self.length, 30))):
                    frame.load()
                    durations.append(frame.info.get("duration") or 100)
                self.fps = 1000 * len(durations) / sum(durations)
                self.has_rate = True

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        with media.decoder_errors(), self.opener(self.name) as file:
            yield media.open_image(file)

    @staticmethod
    def _seek(image: Image.Image, numbers: Iterable[int]) -> Frames:
        for number in numbers:
            image.seek(number)
            media.check_pixels(*image.size)  # a later frame can enlarge a GIF
            yield image

    def frames(self, numbers: Iterable[int], size: tuple[int, int], channels: int) -> Frames:
        value_range = self._options.range
        raw = bool(self._options.raw_pixels)
        with self._open() as image:
            for frame in self._seek(image, numbers):
                yield media.decode_frame(frame, channels, value_range, raw)


class Retimed(Video):
    """A video at another frame rate. Frames are dropped or repeated, never blended."""

    def __init__(self, original: Video, fps: float, step: float) -> None:
        self.original = original
        self.fps = fps
        self._step = step  # original frames per frame
        self.name = original.name
        self.can_seek = original.can_seek
        self.length = math.ceil(original.length / step - 1e-6)

    def frames(self, numbers: Iterable[int], size: tuple[int, int], channels: int) -> Frames:
        originals = (math.floor(number * self._step + 1e-9) for number in numbers)
        with closing(self.original.frames(originals, size, channels)) as frames:
            for frame in frames:
                self.drifts = self.original.drifts
                yield frame


def at_rate(video: Video, fps: float) -> Video:
    """`video` at `fps`. One with no rate of its own is taken to have this one."""
    step = video.fps / fps if video.has_rate else 1
    # Playing 24 or 29.97 frames a second as 25 or 30 is smoother than repeating a frame at times.
    if abs(round(step) / step - 1) < 0.05:
        step = round(step)
    if step != 1:
        return Retimed(video, fps, step)
    video.fps = fps
    return video


def back_off(start: int) -> list[int]:
    """Frame numbers to try in turn: `start`, then earlier ones in growing steps, and last 0."""
    earlier = (start - 2 * (4**n - 1) // 3 for n in range(start.bit_length()))
    return [*(number for number in earlier if number > 0), 0]
