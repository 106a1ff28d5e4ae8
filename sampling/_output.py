"""OUT: with an extension one file, without it a folder with a file for each sample."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

import distributed as dist
import media
import training
from _progress import deal
from errors import UserError

PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def is_folder(out: str, suffixes: Sequence[str] = PICTURES) -> bool:
    suffix = Path(out).suffix.lower()
    if not suffix or out.endswith("/") or os.path.isdir(out):
        return True
    if suffix not in suffixes:
        raise UserError(f"{out}: cannot write {suffix}. Use {', '.join(suffixes)}, or end a folder's name with /.")
    return False


def keep_apart(out: str, source: str) -> None:
    if source != "demo" and Path(out).resolve().is_relative_to(Path(source).resolve()):
        raise UserError(f"{out} would be written into the input, {source}. Choose a place outside it.")


def numbered(index: int, count: int, name: str = "") -> str:
    """A file's stem that sorts by `index`, and shows the input's own name."""
    stem = os.fsencode(PurePosixPath(name).stem)[:120].decode(errors="ignore")
    return f"{index:0{max(6, len(str(count - 1)))}d}" + (f"_{stem}" if stem else "")


def claim_folder(out: str, names: Sequence[str], is_sample: Callable[[str], object] = media._is_picture) -> None:
    """Refuse a folder in which other samples would be mixed with the new ones, `names`."""
    if os.path.isfile(out):
        raise UserError(f"{out} is a file, and without an extension OUT must be a folder. Choose another name.")
    if dist.is_primary() and os.path.isdir(out):
        others = {name for name in os.listdir(out) if is_sample(name) and name[0] != "."} - set(names)
        if others:
            raise UserError(f"{out} already holds other pictures, such as {min(others)}. Give an empty folder.")
    dist.synchronize()


def shares(count: int, batch: int) -> Iterator[range]:
    """This rank's batches of `range(count)`, with a progress bar for all ranks."""
    return deal(count, batch, training.progress_bar(count, "sample"))


class Output:
    """Takes each rank's samples by index. `stems` name them in a folder; one picture is a grid of them all."""

    def __init__(self, out: str, stems: Sequence[str]) -> None:
        self._out, self._stems, self._folder = out, stems, is_folder(out)
        self._cells: dict[int, Tensor] = {}
        self._count = 0
        if self._folder:
            claim_folder(out, [f"{stem}.png" for stem in stems])

    def add(self, indices: Sequence[int], images: Tensor) -> None:
        for index, image in zip(indices, images.float().cpu()):
            self._count += 1
            if self._folder:
                media.save_image(image, Path(self._out, f"{self._stems[index]}.png"))
            else:
                self._cells[index] = image.clone()

    def finish(self, columns: int | None = None) -> None:
        ranks = dist.all_gather((self._count, self._cells))
        cells = {index: image for _, own in ranks for index, image in own.items()}
        if cells and dist.is_primary():
            media.save_image(torch.stack([cells[index] for index in sorted(cells)]), self._out, columns)
        count = sum(count for count, _ in ranks)
        training.notice(f"Wrote {count} pictures to {self._out}" if self._folder else f"Wrote {self._out}")
