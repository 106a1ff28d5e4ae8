"""Writes samples to OUT: a folder with a file for each, a sample grid, or an animation."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import distributed as dist
import media
from distributed.checkpoint import staged
from errors import UserError, as_write_error
from runtime.console import counted, leaving_out, notice, progress_bar
from video import ANIMATIONS, save_video

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".mp4")
NONE_READABLE = "none of the chosen samples can be read. Repair them, or raise --n_sample."


class Sample(NamedTuple):
    """An image or a clip. `frames` may be lazy, so that a long video is never held in memory."""

    number: int
    frames: Iterable[Tensor]  # each [C, H, W]
    length: int = 1
    fps: float = 25


@dataclass
class Samples:
    """What a sampling function returns. Nothing is computed until `write` asks for it."""

    names: Sequence[str]  # a file name for each sample, without its extension
    compute: Callable[[Sequence[int]], Iterable[Sample]]  # this rank's share of these numbers
    columns: int | None = None  # of the sample grid; by default it is square
    save: Callable[[str], None] | None = None  # writes one file, on rank 0, in place of that grid
    report: Callable[[], None] = lambda: None  # runs on all ranks at the end


def unbatch(numbers: Iterable[int], batch: Tensor, fps: float = 25) -> Iterator[Sample]:
    """Split images [N, C, H, W] or clips [N, C, T, H, W] into samples."""
    clips = batch.transpose(1, 2) if batch.dim() == 5 else batch[:, None]
    return (Sample(n, clip, len(clip), fps) for n, clip in zip(numbers, clips.float().cpu()))


def is_folder(out: str) -> bool:
    suffix = Path(out).suffix.lower()
    if not suffix or out.endswith("/") or os.path.isdir(out):
        return True
    if suffix not in _SUFFIXES:
        raise UserError(
            f"OUT is {out}, and {suffix} cannot be written. Use {', '.join(_SUFFIXES)}, or end a "
            "folder's name with /. A model goes after --ckpt."
        )
    return False


def is_animation(out: str, moving: bool = True) -> bool:
    """A GIF or a WebP can be a still image too, if the samples are not `moving`."""
    return Path(out).suffix.lower() in (ANIMATIONS if moving else (".mp4",))


def keep_apart(out: str, source: str) -> None:
    if source != "demo" and Path(out).resolve().is_relative_to(Path(source).resolve()):
        raise UserError(
            f"{out} would be written into the input, {source}. Choose a place outside it."
        )


def claim_folder(out: str, stems: Sequence[str]) -> None:
    """Refuse a folder in which other samples would be mixed with the new ones."""
    if os.path.isfile(out):
        raise UserError(f"{out} is a file, but OUT without an extension is a folder. Rename one.")
    if dist.is_primary() and os.path.isdir(out):
        names, own = [name for name in os.listdir(out) if name[0] != "."], set(stems)
        samples = (x for x in names if media.is_image(x) or x.removeprefix("seed")[:6].isdecimal())
        if others := [name for name in samples if not {name, os.path.splitext(name)[0]} & own]:
            raise UserError(
                f"{out} already holds other images, such as {min(others)}. Give an empty folder."
            )
    dist.synchronize()


def write_folder(samples: Samples, out: str, format: str, shared: bool) -> None:
    """A file for each sample. A `shared` folder may hold other images too."""
    if not shared:
        claim_folder(out, samples.names)
    lengths = []
    for sample in samples.compute(range(len(samples.names))):
        path = Path(out, samples.names[sample.number])
        with leaving_out():
            if format != "png":
                save_video(sample.frames, f"{path}.{format}", sample.fps)
            elif sample.length > 1:
                write_frames(sample.frames, path)
            else:
                media.save_image(next(iter(sample.frames)), f"{path}.png")
            lengths.append(sample.length)
    if not (lengths := list(itertools.chain(*dist.all_gather(lengths)))):
        raise UserError(NONE_READABLE)
    notice(f"Wrote {len(lengths)} {'clips' if max(lengths) > 1 else 'images'} to {out}")


def write_grid(samples: Samples, out: str) -> None:
    """All samples in one file. In a still image each clip is a row."""
    numbers = range(len(samples.names))
    own = [x._replace(frames=torch.stack([*x.frames])) for x in samples.compute(numbers)]
    cells = sorted(itertools.chain(*dist.all_gather(own)), key=lambda x: x.number)
    if not cells:
        raise UserError(NONE_READABLE)
    length = cells[0].length
    if dist.is_primary() and is_animation(out, length > 1):
        write_animation(cells, out, samples.columns)
    elif dist.is_primary():
        frames = torch.stack([frame for cell in cells for frame in cell.frames])
        media.save_image(
            frames, out, length * (samples.columns or 1) if length > 1 else samples.columns
        )
        notice(f"Wrote {out}")


def write_animation(clips: Sequence[Sample], out: str, columns: int | None = None) -> None:
    """The clips play side by side, and one that has ended shows black."""

    def grids() -> Iterator[Tensor]:
        for frames in itertools.zip_longest(*(clip.frames for clip in clips)):
            black = -torch.ones_like(next(x for x in frames if x is not None))
            yield media.grid(torch.stack([black if x is None else x for x in frames]), columns)

    with progress_bar(max(clip.length for clip in clips), "frame", aside="writing") as bar:
        count = save_video(counted(grids(), bar), out, clips[0].fps)
    notice(f"Wrote {out}: {count} frames at {clips[0].fps:.4g} a second")


def write_frames(frames: Iterable[Tensor], folder: Path) -> None:
    """A clip as numbered PNGs. An earlier clip stays until the new one is whole."""
    earlier = None
    with as_write_error(folder), staged(folder) as partial:
        for index, frame in enumerate(frames):
            media.save_image(frame, partial / f"{index:06d}.png")
        if folder.is_dir():
            earlier = folder.rename(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    if earlier:  # delete its frames, and keep any other files
        for file in list(earlier.iterdir()):
            if file.match("[0-9]" * 6 + ".png"):
                file.unlink()
            else:
                file.rename(folder / file.name)
        earlier.rmdir()
