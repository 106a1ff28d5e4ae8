"""Writes samples to OUT: a folder with a file for each, a sample grid, an animation or an .npz."""

import itertools
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

import distributed as dist
import media
from cli import outputs
from cli.console import leaving_out, notice, progress_bar, with_progress
from distributed.checkpoint import staged
from errors import UserError, import_extra
from model.spec import Size
from sources.arrays import append_row
from sources.options import ReadOptions
from sources.passes import EvalContext
from video import ANIMATIONS, check_length, save_video

from .prompts import GRID_SAMPLES

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".mp4", ".npz")
_METADATA = "metadata.jsonl"
NONE_READABLE = "none of the chosen samples can be read. Repair them, or raise --n_sample."


class Job(NamedTuple):
    """What every mode gets to know of the command, apart from its own flags."""

    out: str
    context: EvalContext
    options: ReadOptions  # for reading --input
    size: Size | None
    old_relu: bool | None

    @property
    def default_inputs(self) -> int | None:
        """How many of the inputs are used without --n_sample. None is all."""
        return None if is_folder(self.out) or is_npz(self.out) else GRID_SAMPLES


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
    # Writes one file on rank 0, in place of that grid, and returns the end of the "Wrote" line.
    save: Callable[[Path, float | None], str] | None = None
    labels: Tensor | None = None  # for an .npz
    captions: Sequence[str] = ()  # for a folder's metadata.jsonl
    crop: str = "center"  # that of the model's training data
    fps: float | None = None  # in place of each clip's own rate
    batched: bool = True  # whole videos are not
    for_scores: Callable[[Tensor], Tensor] = lambda images: images  # for an .npz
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


def is_animation(out: str | Path, moving: bool = True) -> bool:
    """A GIF or a WebP can be a still image too, if the samples are not `moving`."""
    return Path(out).suffix.lower() in (ANIMATIONS if moving else (".mp4",))


def is_npz(out: str) -> bool:
    return Path(out).suffix.lower() == ".npz"


def write(
    samples: Samples,
    out: str,
    format: str,
    shared: bool,
    inputs: outputs.Paths,
    overwrite: bool,
    job: object,
) -> None:
    """Compute the samples and write them to `out`. The rest is as in `outputs.writing`."""
    if format == "mp4" or is_animation(out, moving=False):
        import_extra("av", "av", "writing MP4")
    if is_folder(out):
        # A clip of PNG frames is a folder, and which samples are clips is not known yet.
        names = [*samples.names, *(f"{name}.{format}" for name in samples.names)]
        names += [_METADATA] if samples.captions else []
        with outputs.writing(out, inputs, overwrite, names=names, job=job, shared=shared) as output:
            count = _write_folder(samples, output, format)
        notice(f"Wrote {count} to {out}")
    elif is_npz(out):
        with outputs.writing(out, inputs, overwrite, job=job) as output:
            count = _write_npz(samples, output)
        notice(f"Wrote {count} to {out}")
    else:
        with outputs.writing(out, inputs, overwrite) as output:  # with no job, it is not resumed
            if not samples.save:
                detail = _write_grid(samples, output.path)
            else:
                detail = samples.save(output.path, samples.fps) if dist.is_primary() else ""
        notice(f"Wrote {out}{detail}")
    samples.report()


def _write_folder(samples: Samples, output: outputs.Output, format: str) -> str:
    done = output.pieces.names
    todo = [n for n, x in enumerate(samples.names) if not {x, f"{x}.{format}"} & done]
    for sample in samples.compute(todo):
        name = samples.names[sample.number]
        with leaving_out():
            if format != "png":
                save_video(
                    sample.frames, output.path / f"{name}.{format}", samples.fps or sample.fps
                )
            elif sample.length == 1:
                with staged(output.path / f"{name}.png") as file:
                    _save_png(next(iter(sample.frames)), file, samples.crop)
            else:
                with staged(output.path / name) as folder:
                    folder.mkdir()
                    for n, frame in enumerate(sample.frames):
                        _save_png(frame, folder / f"{n:06d}.png", samples.crop)
    if not (names := [name for name in output.pieces.collect() if name != _METADATA]):
        raise UserError(NONE_READABLE)
    if samples.captions and dist.is_primary():
        captions = dict(zip(samples.names, samples.captions))
        rows = ({"file_name": x, "text": captions[x.removesuffix(f".{format}")]} for x in names)
        with staged(output.path / _METADATA) as file:
            file.write_text(
                "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in rows), "utf-8"
            )
    return f"{len(names)} {'images' if all(x.endswith('.png') for x in names) else 'clips'}"


def _save_png(image: Tensor, path: Path, crop: str) -> None:
    info = PngInfo()
    if crop != "center":  # evaluate.py must crop the real images in the same way
        info.add_text("crop", crop)
    media.to_image(image).save(path, "PNG", pnginfo=info)


def _write_npz(samples: Samples, output: outputs.Output) -> str:
    """The layout of ADM's evaluator: `arr_0` is uint8 [N, H, W, 3], and `arr_1` the labels."""
    pieces = output.pieces
    done = output.pieces.done
    for sample in samples.compute([n for n in range(len(samples.names)) if n not in done]):
        if sample.length > 1:
            raise UserError("an .npz holds images, and these are clips. Give a folder as OUT.")
        with leaving_out():
            pixels = samples.for_scores(next(iter(sample.frames))[None])[0]
            image = media.with_channels(media.to_image(pixels), 3)
            pieces.save(sample.number, torch.from_numpy(np.array(image)))
    if not (numbers := [int(Path(name).stem) for name in pieces.collect()]):
        raise UserError(NONE_READABLE)
    images = pieces.load()
    if dist.is_primary():
        with zipfile.ZipFile(output.path, "w") as archive:
            with archive.open("arr_0.npy", "w", force_zip64=True) as file:
                for n, pixels in enumerate(images):
                    append_row(file, pixels.numpy(), n, len(numbers))
            if samples.labels is not None:
                with archive.open("arr_1.npy", "w", force_zip64=True) as file:
                    np.save(file, samples.labels[numbers].numpy())
    return f"{len(numbers)} images"


def _write_grid(samples: Samples, path: Path) -> str:
    """All samples in one file. In a still image each clip is a row."""
    numbers = range(len(samples.names))
    own = [x._replace(frames=torch.stack([*x.frames])) for x in samples.compute(numbers)]
    cells = sorted(itertools.chain(*dist.all_gather(own)), key=lambda x: x.number)
    if not cells:
        raise UserError(NONE_READABLE)
    length = cells[0].length
    columns = samples.columns
    if samples.fps and length == 1:
        raise UserError("--fps does not apply to still images, but to clips or --interpolate.")
    if dist.is_primary() and is_animation(path, length > 1):
        return write_animation(cells, path, samples.fps, columns)
    if dist.is_primary():
        frames = torch.stack([frame for cell in cells for frame in cell.frames])
        media.save_image(frames, path, length * (columns or 1) if length > 1 else columns)
    return ""


def write_animation(
    clips: Sequence[Sample], path: Path, fps: float | None, columns: int | None = None
) -> str:
    """The clips play side by side, and one that has ended shows black."""

    def grids() -> Iterator[Tensor]:
        for frames in itertools.zip_longest(*(clip.frames for clip in clips)):
            black = -torch.ones_like(next(x for x in frames if x is not None))
            yield media.grid(torch.stack([black if x is None else x for x in frames]), columns)

    fps = fps or clips[0].fps
    length = max(clip.length for clip in clips)
    frames = grids()
    first = list(itertools.islice(frames, 1))
    for frame in first:
        check_length(path, length, (frame.shape[1], frame.shape[2]))
    with progress_bar(length, "frame", aside="writing") as bar:
        count = save_video(with_progress(itertools.chain(first, frames), bar), path, fps)
    return f": {count} frames at {fps:.4g} a second"
