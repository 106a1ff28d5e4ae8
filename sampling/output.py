"""OUT: with an extension one image or animation, without it a folder with a file for each sample."""

import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

import distributed as dist
import media
from distributed.checkpoint import staged
from errors import UserError, as_write_error
from runtime.console import counted, notice, progress_bar
from video import ANIMATIONS, save_video

_FILES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".mp4")


def is_folder(out: str, suffixes: Sequence[str] = _FILES) -> bool:
    suffix = Path(out).suffix.lower()
    if not suffix or out.endswith("/") or os.path.isdir(out):
        return True
    if suffix not in suffixes:
        raise UserError(
            f"{out}: cannot write {suffix}. Use {', '.join(suffixes)}, or end a folder's name with /."
        )
    return False


def keep_apart(out: str, source: str) -> None:
    if source != "demo" and Path(out).resolve().is_relative_to(Path(source).resolve()):
        raise UserError(
            f"{out} would be written into the input, {source}. Choose a place outside it."
        )


def claim_folder(out: str, stems: Sequence[str]) -> None:
    """Refuse a folder in which other samples would be mixed with the new ones."""
    if os.path.isfile(out):
        raise UserError(
            f"{out} is a file, and without an extension OUT must be a folder. Choose another name."
        )
    if dist.is_primary() and os.path.isdir(out):
        names, own = [name for name in os.listdir(out) if name[0] != "."], set(stems)
        samples = (x for x in names if media.is_image(x) or x.removeprefix("seed")[:6].isdecimal())
        if others := [name for name in samples if not {name, os.path.splitext(name)[0]} & own]:
            raise UserError(
                f"{out} already holds other images, such as {min(others)}. Give an empty folder."
            )
    dist.synchronize()


class Output:
    """Takes each rank's samples by index. `stems` name them in a folder; one file is a grid of them all.

    The sample with the index `blank` is only a white cell of that grid.
    """

    def __init__(
        self,
        out: str,
        stems: Sequence[str],
        format: str | None = None,
        fps: float = 25,
        blank: int | None = None,
    ) -> None:
        self._out, self._stems, self._format, self._fps, self._blank = (
            out,
            stems,
            format or "png",
            fps,
            blank,
        )
        self._folder, self._count, self._what = is_folder(out), 0, "images"
        self._cells: dict[int, Tensor] = {}
        if self._folder:
            claim_folder(out, stems)
        elif format:
            raise UserError(
                f"--format is for the files in a folder, and {out} has its own. Drop one of them."
            )

    def add(self, indices: Sequence[int], samples: Tensor) -> None:
        """Images [N, C, H, W], or clips [N, C, T, H, W]."""
        for index, sample in zip(indices, samples.float().cpu()):
            frames = sample.transpose(0, 1) if sample.dim() == 4 else sample[None]
            if not self._folder:
                self._cells[index] = (
                    torch.ones_like(frames) if index == self._blank else frames.clone()
                )
            elif index != self._blank:
                self.write(index, frames, len(frames), self._fps)

    def write(self, index: int, frames: Iterable[Tensor], length: int, fps: float) -> None:
        """One sample into the folder, a frame at a time."""
        path = Path(self._out, self._stems[index])
        if self._format != "png":
            save_video(frames, f"{path}.{self._format}", fps)
        elif length > 1:
            write_frames(frames, path)
        else:
            media.save_image(next(iter(frames)), f"{path}.png")
        self._count, self._what = self._count + 1, "clips" if length > 1 else self._what

    def finish(self, columns: int | None = None) -> None:
        ranks = dist.all_gather((self._count, self._cells))
        cells = [
            cell
            for _, cell in sorted((x for _, own in ranks for x in own.items()), key=lambda x: x[0])
        ]
        if not (count := sum(count for count, _ in ranks) + len(cells)):
            raise UserError(
                "none of the chosen samples can be read. Repair them, or raise --n_sample."
            )
        if self._folder:
            notice(f"Wrote {count} {self._what} to {self._out}")
        elif dist.is_primary() and is_animation(self._out, len(cells[0]) > 1):
            write_animation(self._out, cells, len(cells[0]), self._fps, columns)
        elif dist.is_primary():
            media.save_image(
                torch.cat(cells), self._out, len(cells[0]) if len(cells[0]) > 1 else columns
            )
            notice(f"Wrote {self._out}")


def is_animation(out: str, moving: bool) -> bool:
    """A GIF or a WebP can be a still image too."""
    return Path(out).suffix.lower() in (ANIMATIONS if moving else (".mp4",))


def write_animation(
    out: str, clips: Sequence[Iterable[Tensor]], length: int, fps: float, columns: int | None = None
) -> None:
    """Several clips play side by side, and one that has ended shows black."""
    columns = min(len(clips), columns or math.ceil(math.sqrt(len(clips))))

    def grids() -> Iterator[Tensor]:
        for frames in itertools.zip_longest(*clips):
            black = -torch.ones_like(next(frame for frame in frames if frame is not None))
            cells = [black if frame is None else frame for frame in frames] + [black] * (
                -len(clips) % columns
            )
            yield torch.cat(
                [torch.cat(cells[n : n + columns], 2) for n in range(0, len(cells), columns)], 1
            )

    with progress_bar(length, "frame", aside=out) as bar:
        count = save_video(counted(grids(), bar), out, fps)
    notice(f"Wrote {out}: {count} frames at {fps:.4g} a second")


def write_frames(frames: Iterable[Tensor], folder: Path) -> None:
    earlier = None
    with as_write_error(folder), staged(folder) as partial:
        for index, frame in enumerate(frames):
            media.save_image(frame, partial / f"{index:06d}.png")
        if folder.is_dir():
            earlier = folder.rename(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    if earlier:  # only its frames are ever deleted, wherever this is cut off
        for file in list(earlier.iterdir()):
            if file.match("[0-9]" * 6 + ".png"):
                file.unlink()
            else:
                file.rename(folder / file.name)
        earlier.rmdir()
