"""Writing video, a frame at a time, so that its length costs no memory."""

import io
import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

from PIL import GifImagePlugin, Image
from torch import Tensor

import media
from distributed.checkpoint import staged
from errors import UserError, as_write_error, import_extra

__all__ = ["save_video"]

ANIMATIONS = (".gif", ".webp", ".mp4")


def save_video(frames: Iterable[Tensor], path: str | os.PathLike[str], fps: float = 25) -> int:
    """Write frames [C, H, W] in [-1, 1] as a GIF, WebP or MP4, and return how many there were.

    Only WebP keeps alpha; the others lay it over white. The file gets its name once it is whole.
    """
    path, suffix = Path(path), Path(path).suffix.lower()
    if suffix not in ANIMATIONS:
        raise UserError(
            f"{path}: cannot write a video as {suffix or 'a folder'}. Use {', '.join(ANIMATIONS)}."
        )
    write = {".gif": _write_gif, ".webp": _write_webp, ".mp4": _write_mp4}[suffix]
    count = 0

    def images() -> Iterator[Image.Image]:
        nonlocal count
        for frame in frames:
            count += 1
            yield _to_image(frame, keep_alpha=suffix == ".webp")
        if not count:
            raise UserError(f"cannot write {path}: there are no frames.")

    with as_write_error(path), staged(path) as partial, open(partial, "wb") as file:
        write(images(), file, fps)
    return count


def _to_image(frame: Tensor, keep_alpha: bool) -> Image.Image:
    image = Image.fromarray(media.to_uint8(frame).cpu().permute(1, 2, 0).squeeze(2).numpy())
    return media.with_channels(image, 4 if keep_alpha and image.mode == "RGBA" else 3)


def _durations(fps: float, tick: int, least: int) -> Iterator[int]:
    """Milliseconds for each frame, in whole ticks, with the rounding carried over so that the mean rate is right."""
    ticks = max(least, 1000 / fps) / tick
    return (tick * (round((n + 1) * ticks) - round(n * ticks)) for n in itertools.count())


# Pillow's own animation writers hold every frame, and merge equal ones. These two have it code single frames.


def _write_gif(images: Iterator[Image.Image], file: BinaryIO, fps: float) -> None:
    for image, duration in zip(
        images, _durations(fps, tick=10, least=20)
    ):  # players slow down anything shorter
        indexed = image.quantize(256)
        if not file.tell():
            file.writelines(GifImagePlugin.getheader(indexed, info={"loop": 0})[0])
        parts = GifImagePlugin.getdata(indexed, duration=duration, include_color_table=True)
        file.writelines(parts)
        parts.clear()  # the list belongs to a class, which only the garbage collector would free
    file.write(b";")


def _chunk(name: bytes, data: bytes) -> bytes:
    return name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)


def _three_bytes(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(3, "little") for number in numbers)


def _write_webp(images: Iterator[Image.Image], file: BinaryIO, fps: float) -> None:
    for image, duration in zip(images, _durations(fps, tick=1, least=1)):
        extent = _three_bytes(image.width - 1, image.height - 1)
        if not file.tell():
            features = 0x02 | (0x10 if image.mode == "RGBA" else 0)  # animation, alpha
            file.write(b"RIFF\0\0\0\0WEBP" + _chunk(b"VP8X", struct.pack("<I", features) + extent))
            file.write(_chunk(b"ANIM", bytes(6)))  # a clear background, and loop for ever
        still = io.BytesIO()
        image.save(still, "WEBP", lossless=True, exact=True)
        pixels = still.getvalue()[12:]  # after its header, a lossless still is one VP8L chunk
        file.write(
            _chunk(b"ANMF", _three_bytes(0, 0) + extent + _three_bytes(duration) + b"\x02" + pixels)
        )  # no blend
    length = file.tell() - 8
    file.seek(4)
    file.write(struct.pack("<I", length))


def _write_mp4(images: Iterator[Image.Image], file: BinaryIO, fps: float) -> None:
    av = import_extra("av", "av", "writing MP4")
    first = next(images)
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), options={"crf": "16"}
        )
        stream.width, stream.height = first.size
        stream.pix_fmt = (
            "yuv444p" if first.width % 2 or first.height % 2 else "yuv420p"
        )  # 4:2:0 needs even sides
        stream.codec_context.colorspace = (
            6  # BT.601, as converted below; untagged, players guess it from the size
        )
        for image in itertools.chain([first], images):
            frame = av.VideoFrame.from_image(image).reformat(
                format=stream.pix_fmt, dst_colorspace="ITU601"
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
