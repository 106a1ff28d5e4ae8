"""One video, read from any frame on: a movie file, an animation, or a row of pictures."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from PIL import Image

import media
from errors import UserError, import_extra

from .base import Label
from .demo import Demo

MOVIES = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".flv", ".wmv")
# Not all that FFmpeg opens: a playlist would send it to other files and to the network, whatever the file's name.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf"
_UNTAGGED, _RESERVED = 2, 3
_MATRICES = (0, 1, 2, 3, 4, 5, 6, 7, 9)  # H.273's numbers for the colour matrices that can be turned into RGB

Opener = Callable[[str], IO[bytes]]
Frames = Generator[Image.Image, None, None]


class Video(ABC):
    """It holds no open file and no frame. Whatever cannot be read raises ValueError with the reason."""

    name: str
    length: int  # frames; an estimate where a movie's rate varies
    fps = 25.0  # where the source has none
    label: Label = 0

    @abstractmethod
    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        """Every `stride`th frame from `start` to the end, upright. They may be shrunk, but still cover `size`."""


class Stills(Video):
    def __init__(self, name: str, files: Sequence[Any], read: Callable[[Any], bytes]) -> None:
        self.name, self.length, self.files, self._read = name, len(files), files, read

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        for index in range(start, self.length, stride):
            try:
                yield media.decode(self._read(self.files[index]), channels)
            except ValueError as error:
                raise ValueError(f"{self.files[index]}: {error}" if self.length > 1 else error) from error


class DemoVideo(Video):
    """A camera that circles over one of the demo's pictures."""

    def __init__(self, index: int, length: int) -> None:
        self.name, self.length, self._index = f"{index:03d}", length, index
        self.label = index % len(Demo.classes)

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        height, width = size
        picture = Demo((3 * height, 3 * width)).picture(self._index, channels)
        for index in range(start, self.length, stride):
            angle = self._index + (-1) ** self._index * index / 6
            left, top = width * (1 + math.cos(angle)) / 2, height * (1 + math.sin(angle)) / 2
            box = (left, top, min(left + 2 * width, picture.width), min(top + 2 * height, picture.height))
            yield picture.resize((width, height), Image.Resampling.BILINEAR, box)


class Animation(Video):
    """A GIF or WebP. These have no key frames, so Pillow passes through every frame before the wanted one."""

    def __init__(self, name: str, opener: Opener) -> None:
        self.name, self.opener = name, opener
        with self._open() as image:
            self.length = getattr(image, "n_frames", 1)
            if self.length == 1:
                return
            times = []
            for index in range(min(self.length, 30)):  # durations are rounded, so one would not give the rate
                image.seek(index)
                check_pixels(*image.size)  # a GIF's later frame can enlarge it
                image.load()
                times.append(image.info.get("duration") or 100)  # as players show a frame that has none
            self.fps = 1000 * len(times) / sum(times)

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        with reasons(), self.opener(self.name) as file, Image.open(file, formats=("GIF", "WEBP")) as image:
            check_pixels(*image.size)
            yield image

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        with self._open() as image:
            for index in range(start, self.length, stride):
                image.seek(index)
                check_pixels(*image.size)
                yield media.with_channels(image, channels)


class Movie(Video):
    def __init__(self, name: str, opener: Opener) -> None:
        self.name, self.opener = name, opener
        with self._open() as (container, stream):
            if not (rate := stream.average_rate or stream.guessed_rate):
                raise ValueError("it has no frame rate")
            self.fps, self._origin = float(rate), stream.start_time or 0
            self._ticks = float(1 / (rate * stream.time_base))  # for each frame, in the stream's unit of time
            self.length = self._measure(container, stream)

    def _measure(self, container: Any, stream: Any) -> int:
        """From the last packets, which are not decoded. The header may have no length, or promise too much."""
        ticks = stream.duration or (container.duration or 0) / 1e6 / stream.time_base
        promised = round(ticks / self._ticks)
        for start in back_off(promised):
            self._seek(container, stream, start)
            packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
            ends = ((p.dts if p.pts is None else p.pts, p.duration or self._ticks) for p in packets)
            if (end := max((time + span for time, span in ends if time is not None), default=None)) is not None:
                length = round((end - self._origin) / self._ticks)
                if stream.frames and length < min(promised, stream.frames) - 2:
                    raise ValueError(f"it is cut short, after about {length} of its {stream.frames} frames")
                return min(length, stream.frames or length)
        raise ValueError("it has no frames")

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        av = import_extra("av", "av", f"reading {self.name}")
        options = {"container_options": {"format_whitelist": _CONTAINERS}, "metadata_errors": "ignore"}
        with reasons(), self.opener(self.name) as file, av.open(file, "r", **options) as container:
            if (stream := container.streams.best("video")) is None or stream.codec_context is None:
                raise ValueError("it has no video track that FFmpeg can decode")
            check_pixels(stream.width, stream.height)
            if (matrix := stream.codec_context.colorspace) not in _MATRICES:
                raise ValueError(f"its colour matrix, number {matrix} in H.273, is not supported; convert it to BT.709")
            # The size can change after the header.
            stream.codec_context.options = {"max_pixels": str(min(Image.MAX_IMAGE_PIXELS or 2**31, 2**31 - 1))}
            stream.thread_count = 1  # the loader's workers are the parallelism
            yield container, stream

    def _seek(self, container: Any, stream: Any, frame: int) -> None:
        container.seek(self._origin + round(frame * self._ticks), stream=stream)

    def _decode_from(self, start: int) -> Generator[tuple[Any, Any], None, None]:
        due = self._origin + (start - 0.5) * self._ticks
        for key in back_off(start):  # some containers land after the frame that they are asked for
            with self._open() as (container, stream):
                if key:
                    # Only the first packet says which x264 wrote the file, and an old one's 4:4:4 is noise without it.
                    next(container.demux(stream)).decode()
                    self._seek(container, stream, key)
                frames = container.decode(stream)
                first = next(frames, None)
                if first is not None and (not key or first.pts <= due + self._ticks):
                    for frame in itertools.chain([first], frames):
                        if not start or frame.pts >= due:
                            yield frame, stream.sample_aspect_ratio or 1
                    return

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        scaler = import_extra("av.video.reformatter", "av", f"reading {self.name}").VideoReformatter()
        for frame, aspect in itertools.islice(self._decode_from(start), 0, None, stride):
            # Shrinking to twice the size before the change to RGB is several times quicker than after it.
            sides = (frame.width * aspect, frame.height)
            scale = min(1, 2 * max(size) / min(sides))
            width, height = (max(1, round(side * scale)) for side in sides)
            check_pixels(width, height)  # a tag can stretch a frame by any amount
            if frame.colorspace == _RESERVED:
                frame.colorspace = _UNTAGGED
            with reasons():
                small = scaler.reformat(frame, width, height, "rgb24", interpolation="AREA", threads=1)
            image = Image.fromarray(small.to_ndarray()).rotate(frame.rotation, expand=True)
            yield media.with_channels(image, channels)


def back_off(start: int) -> Iterator[int]:
    """`start`, then ever earlier frames, down to 0."""
    step = 2
    while start > 0:
        yield start
        start, step = start - step, 4 * step
    yield 0


def check_pixels(width: int, height: int) -> None:
    if Image.MAX_IMAGE_PIXELS and width * height > Image.MAX_IMAGE_PIXELS:
        raise _too_large()


def _too_large() -> ValueError:
    return ValueError(f"its frames are larger than Pillow's limit of {Image.MAX_IMAGE_PIXELS:,} pixels; scale it down")


@contextmanager
def reasons() -> Iterator[None]:
    try:
        yield
    except (MemoryError, UserError):
        raise
    except Image.DecompressionBombError as error:
        raise _too_large() from error
    except Exception as error:  # FFmpeg and Pillow raise many kinds on damaged bytes
        if isinstance(error, Image.UnidentifiedImageError) or type(error).__name__ == "InvalidDataError":
            raise ValueError("it is damaged, cut short, or not a video") from error
        raise ValueError(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error
