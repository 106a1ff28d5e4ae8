"""A movie file, read through PyAV by frame number, however its frames are spaced in time."""

import itertools
import math
import struct
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np
from PIL import Image

import media
from errors import import_extra

from .containers import is_cut
from .video_reader import Frames, Opener, Video, back_off, reasons

# Not all that FFmpeg opens: a playlist would send it to other files and to the network, whatever the file's name.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf"
_UNTAGGED, _RESERVED = 2, 3
_MATRICES = (
    0,
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    9,
)  # H.273's numbers for the colour matrices that can be turned into RGB
_PROGRESSIVE = 1  # FFmpeg's field orders above this are interlaced
_REORDERED = 8  # the frame that is stored last is shown among this many last ones
_CUT = "it is cut short; copy or download it again"


@contextmanager
def open_movie(name: str, opener: Opener) -> Iterator[tuple[Any, Any]]:
    """PyAV's container, and its video stream."""
    av = import_extra("av", "av", f"reading {name}")
    options = {"container_options": {"format_whitelist": _CONTAINERS}, "metadata_errors": "ignore"}
    with reasons(), opener(name) as file, av.open(file, "r", **options) as container:
        if (stream := container.streams.best("video")) is None or stream.codec_context is None:
            raise ValueError("it has no video track that FFmpeg can decode")
        media.check_pixels(stream.width, stream.height)
        if (matrix := stream.codec_context.colorspace) not in _MATRICES:
            raise ValueError(
                f"its colour matrix, number {matrix} in H.273, is not supported; convert it to BT.709"
            )
        # The size can change after the header.
        stream.codec_context.options = {
            "max_pixels": str(min(Image.MAX_IMAGE_PIXELS or 2**31, 2**31 - 1))
        }
        stream.thread_count = 1  # the loader's workers are the parallelism
        yield container, stream


class Movie(Video):
    def __init__(self, name: str, opener: Opener) -> None:
        self.name, self.opener = name, opener
        with open_movie(name, opener) as (container, stream):
            with opener(name) as file:
                if is_cut(file, container.format.name, container.size):
                    raise ValueError(_CUT)
            if not (rate := stream.average_rate or stream.guessed_rate):
                raise ValueError("it has no frame rate")
            ticks = float(
                1 / (rate * stream.time_base)
            )  # for each frame, in the stream's unit of time
            times = _from_index(container, stream)
            times = _from_packets(container, stream, ticks) if times is None else times
            is_broadcast = container.format.name in ("mpeg", "mpegts")
        gaps = np.diff(np.unique(times)) if times[-1] > times[0] else np.array([ticks])
        self.length, self._origin = len(times), int(times[0])
        self._ticks = float(gaps[gaps <= 2 * np.median(gaps)].mean())  # pauses aside
        self._times = None if _is_even(times) else times  # most movies need no table
        self.fps = float(rate) * (1 if abs(ticks / self._ticks - 1) < 0.05 else ticks / self._ticks)
        if (
            is_broadcast and not self._ends_whole()
        ):  # these state no length, so only a broken last frame tells
            raise ValueError(_CUT)

    def _ends_whole(self) -> bool:
        with suppress(ValueError):
            last = self._decode_from(max(0, self.length - _REORDERED))
            return not any(frame.is_corrupt for frame, _ in last)
        return False

    def _time(self, frame: int) -> int:
        return (
            self._origin + round(frame * self._ticks)
            if self._times is None
            else int(self._times[frame])
        )

    def _number(self, time: int) -> int:
        if self._times is None:
            return max(0, round((time - self._origin) / self._ticks))
        return int(np.searchsorted(self._times, time))

    def _decode_from(self, start: int) -> Generator[tuple[Any, Any], None, None]:
        for key in back_off(start):  # some containers land after the frame that they are asked for
            with open_movie(self.name, self.opener) as (container, stream):
                if key:
                    # Only the first packet says which x264 wrote the file, and an old one's 4:4:4 is noise without it.
                    next(container.demux(stream)).decode()
                    container.seek(self._time(key), stream=stream)
                frames = self._numbered(container, stream, sought=key > 0)
                if (first := next(frames, None)) and (not key or first[0] <= start):
                    for number, frame in itertools.chain([first], frames):
                        if number >= start:
                            yield frame, stream.sample_aspect_ratio or 1
                    return

    def _numbered(self, container: Any, stream: Any, sought: bool) -> Iterator[tuple[float, Any]]:
        """The frames from here on, each with its number, by counting where a time is missing, repeated or false."""
        number, before = math.inf if sought else -1, None
        for frame in container.decode(stream):
            # An AVI times its frames in the order of decoding, which tells only of a key frame.
            trusted = sought and (container.format.name != "avi" or number == math.inf)
            number = (
                self._number(frame.pts)
                if trusted and frame.pts not in (None, before)
                else number + 1
            )
            before = frame.pts
            yield number, frame

    def frames(self, start: int, stride: int, size: tuple[int, int], channels: int) -> Frames:
        scaler = import_extra(
            "av.video.reformatter", "av", f"reading {self.name}"
        ).VideoReformatter()
        for frame, aspect in itertools.islice(self._decode_from(start), 0, None, stride):
            # Shrinking to twice the size before the change to RGB is several times quicker than after it.
            sides = (frame.width * aspect, frame.height)
            scale = min(1, 2 * max(size) / min(sides))
            width, height = (max(1, round(side * scale)) for side in sides)
            media.check_pixels(width, height)  # a tag can stretch a frame by any amount
            if frame.colorspace == _RESERVED:
                frame.colorspace = _UNTAGGED
            with reasons():
                small = scaler.reformat(
                    frame, width, height, "rgb24", interpolation="AREA", threads=1
                )
            yield media.with_channels(
                _upright(Image.fromarray(small.to_ndarray()), frame), channels
            )

    def sides(self) -> tuple[int, int]:
        with closing(
            self._decode_from(0)
        ) as frames:  # PyAV tells the rotation only of a decoded frame
            for frame, aspect in frames:
                height, width = frame.height, round(frame.width * aspect)
                return (width, height) if frame.rotation % 180 == 90 else (height, width)
        raise ValueError("none of its frames can be decoded")


def _upright(image: Image.Image, frame: Any) -> Image.Image:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = struct.unpack_from("5i", matrix)
        if (
            a * d < b * c
        ):  # it mirrors; the angle comes from a and b, which a flip from top to bottom leaves alone
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image.rotate(frame.rotation, expand=True)


def _is_even(times: np.ndarray) -> bool:
    """Whether a steady rate puts every frame within a fifth of a frame of its time."""
    line, step = np.linspace(times[0], times[-1], len(times), retstep=True)
    return len(times) == 1 or bool(np.abs(times - line).max() < step / 5)


def _from_index(container: Any, stream: Any) -> np.ndarray | None:
    """The frames' times, if the header lists them all at a steady rate, as most MP4s and AVIs do."""
    entries = [
        (x.timestamp, x.pos + x.size, x.is_discard) for x in getattr(stream, "index_entries", ())
    ]
    stamps, ends, hidden = np.array(entries, np.int64).reshape(-1, 3).T
    if (ends > container.size).any():
        raise ValueError(_CUT)
    if not 0 < len(stamps) == stream.frames or hidden.any() or not _is_even(stamps):
        return None
    # The index has the times of decoding, which run ahead of those of display.
    first = next(container.demux(stream)).pts
    return stamps - stamps[0] + ((stream.start_time or 0) if first is None else first)


def _from_packets(container: Any, stream: Any, ticks: float) -> np.ndarray:
    """The frames' times, from a pass through the file that decodes nothing."""
    stamps, cut = list[Any](), False
    with suppress(
        IndexError
    ):  # PyAV can raise it after the last packet, for a track that began late
        for packet in container.demux():
            cut = packet.is_corrupt if packet.size else cut
            if packet.size and packet.stream_index == stream.index:
                stamps.append((packet.pts, packet.is_keyframe, packet.is_discard))
    if cut:
        raise ValueError(_CUT)
    # A recording may begin between key frames, with frames that cannot be decoded.
    begin = next((n for n, (_, is_key, _) in enumerate(stamps) if is_key), 0)
    shown = [time for time, _, hidden in stamps[begin:] if not hidden]
    if not (known := [time for time in shown if time is not None]):
        raise ValueError("it has no frames")
    times = np.sort(known)
    times = (
        times if stamps[begin][2] else times[times >= known[0]]
    )  # these too refer to frames that are gone
    if (
        container.format.name == "mpegts"
        and getattr(stream.codec_context, "field_order", 0) > _PROGRESSIVE
    ):
        slots = np.floor(
            (times - times[0]) / ticks + 0.25
        )  # a frame's two fields may be two packets
        return times[np.unique(slots, return_index=True)[1]]
    return (
        times if len(known) == len(shown) else times[0] + np.arange(len(shown)) * ticks
    )  # MPEG times only some
