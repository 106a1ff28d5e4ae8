"""Save frames as an MP4, a GIF or an animated WebP."""

import itertools
import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

from PIL import Image
from torch import Tensor

import media
from distributed.checkpoint import staged
from errors import UserError, as_write_error, import_extra

ANIMATIONS = (".gif", ".webp", ".mp4")
_ANIMATION_PIXELS = 2**29  # 8,192 frames of 256 px, which Pillow holds in up to 2 GiB


def save_video(frames: Iterable[Tensor], path: str | os.PathLike[str], fps: float = 25) -> int:
    """Write frames [C, H, W] in [-1, 1] to one file, atomically, and return their number.

    An MP4 is streamed, so it can have any length. Only WebP keeps an alpha channel.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in ANIMATIONS:
        raise UserError(
            f"{path}: cannot write a video as {suffix or 'a folder'}. Use {', '.join(ANIMATIONS)}."
        )
    images = map(media.to_image, frames)
    if (first := next(images, None)) is None:
        raise UserError(f"cannot write {path}: there are no frames.")
    channels = 4 if suffix == ".webp" and first.mode == "RGBA" else 3
    converted = (media.with_channels(x, channels) for x in itertools.chain([first], images))
    with as_write_error(path), staged(path) as partial, open(partial, "wb") as file:
        if suffix == ".mp4":
            return _write_mp4(converted, first.size, file, fps)
        return _write_animation(converted, path, file, fps)


def check_length(path: str | os.PathLike[str], frames: int, size: tuple[int, int]) -> None:
    """Refuse a GIF or WebP that would not fit in memory. Call this before making its frames."""
    if Path(path).suffix.lower() != ".mp4" and frames * size[0] * size[1] > _ANIMATION_PIXELS:
        raise UserError(
            f"cannot write {path}: a GIF or WebP of this size can have at most "
            f"{_ANIMATION_PIXELS // (size[0] * size[1]):,} frames. Write an .mp4."
        )


def _write_animation(images: Iterator[Image.Image], path: Path, file: BinaryIO, fps: float) -> int:
    is_gif = path.suffix.lower() == ".gif"
    frames: list[Image.Image] = []
    for image in images:
        check_length(path, len(frames) + 1, image.size)
        frames.append(image.quantize(256) if is_gif else image)
        if len(frames) > 1 and frames[-1].convert("RGBA") == frames[-2].convert("RGBA"):
            _nudge(frames[-1])

    # A GIF counts in 10 ms, and players slow down a frame that is shorter than 20 ms.
    tick, shortest = (10, 20) if is_gif else (1, 1)
    times = [tick * round(n * max(shortest, 1000 / fps) / tick) for n in range(len(frames) + 1)]
    durations = [end - start for start, end in itertools.pairwise(times)]
    options = {"duration": durations, "loop": 0, "lossless": True, "optimize": False}
    frames[0].save(file, path.suffix[1:], save_all=True, append_images=frames[1:], **options)
    return len(frames)


def _nudge(image: Image.Image) -> None:
    """Change one value by one level, because Pillow drops a frame that repeats the last one."""
    if palette := image.getpalette():
        image.putpalette([palette[0] ^ 1, *palette[1:]])
    else:
        *others, last = image.crop((0, 0, 1, 1)).tobytes()
        image.putpixel((0, 0), (*others, last ^ 1))


def _write_mp4(
    images: Iterator[Image.Image], size: tuple[int, int], file: BinaryIO, fps: float
) -> int:
    av = import_extra("av", "av", "writing MP4")
    with av.open(file, "w", format="mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options={"crf": "16"})
        stream.width, stream.height = size
        stream.pix_fmt = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"  # needs even sides
        stream.codec_context.colorspace = 6  # BT.601; without the tag, players guess from the size
        for count, image in enumerate(images, 1):  # noqa: B007
            frame = av.VideoFrame.from_image(image)
            frame = frame.reformat(format=stream.pix_fmt, dst_colorspace="ITU601")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return count
