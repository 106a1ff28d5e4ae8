"""Read a movie file through PyAV, by frame number, even if its frame rate varies."""

from __future__ import annotations

import itertools
import math
import os
import struct
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image

import media
from errors import import_extra

from .options import ReadOptions
from .video_reader import Frames, Opener, Video, back_off

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

# An allow list, because a playlist would send FFmpeg to other files and to the network.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf"
# Colour matrices, by their numbers in H.273. FFmpeg can convert these to RGB.
_MATRICES = (0, 1, 2, 3, 4, 5, 6, 7, 9)
_BT709, _BT601, _UNTAGGED = 1, 6, (2, 3)
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's alpha
_SEEK_AFTER = 100  # frames; over a shorter gap, continuing to decode is faster than seeking
_TRUNCATED = "it is truncated; copy or download it again"


class Movie(Video):
    """Times are counted in ticks, the units of the stream's time base."""

    has_rate = True

    def __init__(self, name: str, opener: Opener, options: ReadOptions) -> None:
        self.name = name
        self.opener = opener
        with media.decoder_errors(), opener(name) as file:
            if _ends_early(file):
                raise ValueError(_TRUNCATED)
        with self._open() as (container, stream):
            if not options.raw_pixels:
                codec = stream.codec_context
                media.check_colour_space(codec.color_primaries, codec.color_trc)
            if not (rate := stream.average_rate or stream.guessed_rate) or stream.time_base is None:
                raise ValueError("it has no frame rate")
            ticks = float(1 / (rate * stream.time_base))  # per frame, according to the header
            times = _times_from_index(container, stream)
            times = _times_from_packets(container, stream, ticks) if times is None else times
            is_mpeg = container.format.name in ("mpeg", "mpegts")
        gaps = np.diff(np.unique(times)) if times[-1] > times[0] else np.array([ticks])
        self.length = len(times)
        self._origin = int(times[0])
        self._ticks = float(gaps[gaps <= 2 * np.median(gaps)].mean())  # per frame, without pauses
        self._times = None if _is_steady(times) else times  # most movies need no table
        self.fps = float(rate) * (1 if abs(ticks / self._ticks - 1) < 0.05 else ticks / self._ticks)
        # MPEG streams state no length, so only a broken last frame shows a cut. Frames are stored
        # out of order, and the one that is stored last is among the last 8.
        if is_mpeg and any(x.is_corrupt for x, _ in self._decode_from(max(0, self.length - 8))):
            raise ValueError(_TRUNCATED)

    @property
    def _av(self) -> ModuleType:
        return import_extra("av", "av", f"reading {self.name}")

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        """PyAV's container and its video stream."""
        av = self._av
        options = {"format_whitelist": _CONTAINERS}
        with media.decoder_errors(), self.opener(self.name) as file:
            try:
                with av.open(file, container_options=options, metadata_errors="ignore") as movie:
                    yield movie, _video_stream(movie)
            except av.InvalidDataError as error:
                raise ValueError("it is damaged, truncated, or not a video") from error

    def _time(self, number: int) -> int:
        if self._times is None:
            return self._origin + round(number * self._ticks)
        return int(self._times[number])

    def _number(self, time: int) -> int:
        if self._times is None:
            return max(0, round((time - self._origin) / self._ticks))
        return int(np.searchsorted(self._times, time))

    def _decode_from(self, start: int) -> Generator[tuple[VideoFrame, Fraction | int], None, None]:
        """PyAV's frames from number `start` on, each with the pixel aspect ratio."""
        for target in back_off(start):  # a seek can land after the frame that was asked for
            with self._open() as (container, stream):
                if target:
                    # Only the first packet names the x264 version, and FFmpeg needs that to
                    # decode the 4:4:4 of old versions.
                    if "420" not in str(stream.codec_context.pix_fmt):
                        next(container.demux(stream)).decode()
                    container.seek(self._time(target), stream=stream)
                frames = self._numbered(container, stream, start, after_seek=target > 0)
                if (first := next(frames, None)) and (not target or first[0] <= start):
                    aspect = stream.sample_aspect_ratio or 1
                    frames = itertools.chain([first], frames)
                    yield from ((frame, aspect) for number, frame in frames if number >= start)
                    return

    def _numbered(
        self, container: InputContainer, stream: VideoStream, start: int, after_seek: bool
    ) -> Iterator[tuple[float, VideoFrame]]:
        """Each frame with its number. Where a timestamp is missing or repeated, count instead."""
        number = math.inf if after_seek else -1
        previous = None
        has_times = after_seek and container.format.name.startswith(("mov", "matroska"))
        needed = self._time(start) - self._ticks / 2 if has_times else -math.inf
        for frame in self._decode(container, stream, needed):
            # An AVI's timestamps follow the order of decoding, so only a key frame's is right.
            trusted = after_seek and (container.format.name != "avi" or number == math.inf)
            if trusted and frame.pts is not None and frame.pts != previous:
                number = self._number(frame.pts)
            else:
                number += 1
            previous = frame.pts
            yield number, frame

    def _decode(
        self, container: InputContainer, stream: VideoStream, needed: float
    ) -> Iterator[VideoFrame]:
        """Before the time `needed`, it skips the frames that no other frame refers to."""
        decoder = stream.codec_context
        has_alpha = any(key.lower() == "alpha_mode" for key in stream.metadata)
        if has_alpha and (codec := _ALPHA_DECODERS.get(decoder.name)):
            decoder = self._av.CodecContext.create(codec, "r")
            decoder.options = _decoder_options()
            decoder.thread_count = 1
        for packet in container.demux(stream):
            is_early = packet.pts is not None and packet.pts < needed
            decoder.skip_frame = "NONREF" if is_early else "DEFAULT"
            yield from decoder.decode(packet)

    def frames(self, numbers: Iterable[int], size: tuple[int, int], channels: int) -> Frames:
        scaler = self._av.video.reformatter.VideoReformatter()
        position = math.inf
        for wanted in numbers:
            if not position <= wanted <= position + _SEEK_AFTER:
                decoded = self._decode_from(wanted)
                position = wanted - 1
            while position < wanted:
                if (found := next(decoded, None)) is None:
                    return
                frame, aspect = found
                position += 1
                self.drifts |= frame.pts is not None and self._number(frame.pts) != position
            with media.decoder_errors():
                image = self._to_rgb(frame, aspect, size, scaler)
            yield media.with_channels(_upright(image, frame), channels)

    def _to_rgb(
        self,
        frame: VideoFrame,
        aspect: Fraction | int,
        size: tuple[int, int],
        scaler: VideoReformatter,
    ) -> Image.Image:
        has_alpha = any(component.is_alpha for component in frame.format.components)
        # Shrinking to twice `size` is several times faster before the conversion to RGB. It would
        # mix the colours of transparent pixels into their neighbours, though.
        sides = (frame.width * aspect, frame.height)
        scale = 1 if has_alpha else min(1, 2 * max(size) / min(sides))
        width, height = (max(1, round(side * scale)) for side in sides)
        media.check_pixels(width, height)  # the aspect ratio can be anything
        if frame.colorspace in _UNTAGGED:  # as players decide
            frame.colorspace = _BT709 if frame.height >= 720 or frame.width >= 1280 else _BT601
        # Without these two flags, FFmpeg's fast conversion is one or two levels too dark.
        flags = self._av.video.reformatter.Interpolation
        method = flags.AREA | flags.ACCURATE_RND | flags.FULL_CHR_H_INT
        layout = "rgba" if has_alpha else "rgb24"
        rgb = scaler.reformat(frame, width, height, layout, interpolation=method, threads=1)
        return Image.fromarray(rgb.to_ndarray())


def _ends_early(file: IO[bytes]) -> bool:
    """Whether an ASF, Ogg or Matroska file is cut. FFmpeg reads those up to the cut in silence."""
    head = file.read(2**16)
    size = file.seek(0, os.SEEK_END)
    if head.startswith(b"\x30\x26\xb2\x75") and (at := head.find(b"\xa1\xdc\xab\x8c\x47\xa9")) > 0:
        return int.from_bytes(head[at + 40 : at + 48], "little") > size  # in its File Properties
    if head.startswith(b"OggS"):  # a stream's last page has the flag 4
        file.seek(max(0, size - 2**16))
        page = b"OggS\0" + file.read().rpartition(b"OggS\0")[2].ljust(22, b"\0")
        return not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    at = 0
    while head.startswith(b"\x1a\x45\xdf\xa3") and at < size:  # each element: an id and a size
        file.seek(at)
        element = file.read(12).ljust(12, b"\x01")
        start = 9 - element[0].bit_length()  # both give their length by their leading zeros
        length = 9 - element[min(start, 11)].bit_length()
        if start > 4 or length > 8:
            return False  # padding after the last element
        unknown = 2 ** (7 * length) - 1  # as in a live recording: its children follow
        content = int.from_bytes(element[start : start + length], "big") & unknown
        at += start + length + (0 if content == unknown else content)
    return at > size


def _video_stream(container: InputContainer) -> VideoStream:
    stream: Any = container.streams.best("video")  # PyAV's stubs give it no video attributes
    if stream is None or stream.codec_context is None:
        raise ValueError("it has no video track that FFmpeg can decode")
    media.check_pixels(stream.width, stream.height)
    if (matrix := stream.codec_context.colorspace) not in _MATRICES:
        raise ValueError(
            f"its colour matrix, number {matrix} in H.273, is not supported; convert it to BT.709"
        )
    stream.codec_context.options = _decoder_options()
    stream.thread_count = 1  # the loader's workers already run in parallel
    return stream


def _decoder_options() -> dict[str, str]:
    """Later frames can be larger than the header says, so the decoder gets the limit too."""
    return {"max_pixels": str(min(Image.MAX_IMAGE_PIXELS or 2**31, 2**31 - 1))}


def _upright(image: Image.Image, frame: VideoFrame) -> Image.Image:
    """Flip and rotate a frame as its display matrix says."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = struct.unpack_from("5i", matrix)
        if a * d < b * c:  # it mirrors. The angle comes from a and b, which this flip leaves alone
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image.rotate(frame.rotation, expand=True)


def _is_steady(times: np.ndarray) -> bool:
    """Whether a constant rate puts every frame within a fifth of a frame of its time."""
    line, step = np.linspace(times[0], times[-1], len(times), retstep=True)
    return len(times) == 1 or bool(np.abs(times - line).max() < step / 5)


def _times_from_index(container: InputContainer, stream: VideoStream) -> np.ndarray | None:
    """The frames' times, if the header lists them all at a steady rate, as in most MP4s."""
    index = getattr(stream, "index_entries", ())
    entries = [(x.timestamp, x.pos + x.size, x.is_discard) for x in index]
    times, ends, discarded = np.array(entries, np.int64).reshape(-1, 3).T
    if container.size is not None and (ends > container.size).any():
        raise ValueError(_TRUNCATED)
    if not 0 < len(times) == stream.frames or discarded.any() or not _is_steady(times):
        return None
    # The index holds decoding times, which are earlier than display times.
    first = next(container.demux(stream)).pts
    return times - times[0] + ((stream.start_time or 0) if first is None else first)


def _times_from_packets(container: InputContainer, stream: VideoStream, ticks: float) -> np.ndarray:
    """The frames' times, from one pass through the file that decodes nothing."""
    packets = []
    is_cut = False
    with suppress(IndexError):  # PyAV raises it after the last packet if a track began late
        for packet in (packet for packet in container.demux() if packet.size):
            is_cut = packet.is_corrupt
            if packet.stream_index == stream.index:
                packets.append((packet.pts, packet.is_keyframe, packet.is_discard))
    # A recording can begin between key frames. The frames before the first cannot be decoded.
    begin = next((n for n, (_, is_key, _) in enumerate(packets) if is_key), 0)
    shown = [time for time, _, discarded in packets[begin:] if not discarded]
    if not (known := [time for time in shown if time is not None]):
        raise ValueError("it has no frames")
    times = np.sort(known)
    if is_cut:
        raise ValueError(_TRUNCATED)

    if not packets[begin][2]:
        times = times[times >= known[0]]  # earlier ones refer to frames before the key frame
    is_interlaced = getattr(stream.codec_context, "field_order", 0) > 1
    if is_interlaced and container.format.name == "mpegts":  # a frame can be two packets
        slots = np.floor((times - times[0]) / ticks + 0.25)
        return times[np.unique(slots, return_index=True)[1]]
    # An MPEG program stream has timestamps on only some of its frames.
    return times if len(known) == len(shown) else times[0] + np.arange(len(shown)) * ticks
