"""Reconstructions by the video tokenizer, and clips from its tokens. A clip passes through a few frames at a time."""

import itertools
import math
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import distributed as dist
import media
import training
from _progress import counted
from errors import UnreadableError, UserError
from sources._base import spread
from video import _ANIMATIONS, save_video

from ._clip_inputs import Clip, decoded_clips, reconstructed_clips
from ._load import load_magvit
from ._output import PICTURES, claim_folder, is_folder, keep_apart, numbered

FLAGS = ("ckpt", "input", "codes", "size", "n_sample", "format", "stills")

_CLIPS_IN_ONE_FILE, _SHEET_FRAMES = 16, 9


def run(args: Namespace, checkpoint: dict[str, Any]) -> None:
    if (args.input is None) == (args.codes is None):
        raise UserError(f"{args.ckpt} is a video tokenizer. Give it either --input DATA or --codes LMDB.")
    folder = is_folder(args.out, tuple(dict.fromkeys(_ANIMATIONS + PICTURES)))
    if args.format and not folder:
        raise UserError(f"--format is for the files in a folder, and {args.out} has its own. Drop one of them.")
    keep_apart(args.out, args.input or args.codes)
    model = load_magvit(args, checkpoint)
    clips = decoded_clips(args, model) if args.codes else reconstructed_clips(args, checkpoint, model)
    chosen = spread(len(clips), args.n_sample or (len(clips) if folder else _CLIPS_IN_ONE_FILE))
    own = [clips[index] for index in chosen]

    if folder:
        stems = [numbered(index, len(clips), clip.name) for index, clip in zip(chosen, own)]
        _write_folder(args.out, own, stems, args.format or "png")
    elif dist.is_primary():
        (_write_animation if Path(args.out).suffix.lower() in _ANIMATIONS else _write_sheet)(args.out, own)
    ranks = dist.all_gather([(clip.decibels, clip.scored) for clip in own if clip.scored])
    if frames := sum(count for scores in ranks for _, count in scores):
        decibels = sum(total for scores in ranks for total, _ in scores)
        training.notice(f"Mean PSNR over {frames} frames: {decibels / frames:.2f} dB")


def _write_folder(out: str, clips: Sequence[Clip], stems: Sequence[str], format: str) -> None:
    names = [stem if format == "png" and clip.length > 1 else f"{stem}.{format}" for clip, stem in zip(clips, stems)]
    claim_folder(out, names, lambda name: media._is_picture(name) or name[:6].isdecimal())
    share, written = list(zip(clips, names))[dist.get_rank() :: dist.get_world_size()], 0
    with training.progress_bar(sum(clip.length for clip, _ in share), "frame") as bar:
        for clip, name in share:
            frames, path = counted((frame for _, frame in clip.pairs()), bar), Path(out, name)
            try:
                if format != "png":
                    save_video(frames, path, clip.fps)
                elif clip.length > 1:
                    _write_frames(frames, path)
                else:
                    media.save_image(next(frames), path)
                written += 1
            except UnreadableError as error:
                tqdm.write(f"{error}; left out")
    if not (written := sum(dist.all_gather(written))):
        raise UserError("none of the chosen clips can be read. Repair them, or raise --n_sample.")
    training.notice(f"Wrote {written} clips to {out}")


def _write_frames(frames: Iterable[Tensor], folder: Path) -> None:
    earlier = None
    with media._staged(folder) as partial:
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


def _write_animation(out: str, clips: Sequence[Clip]) -> None:
    """Several clips play side by side at the first one's rate, and one that has ended shows black."""
    columns = math.ceil(math.sqrt(len(clips)))

    def grids() -> Iterator[Tensor]:
        for pairs in itertools.zip_longest(*(clip.pairs() for clip in clips)):
            black = -torch.ones_like(next(filter(None, pairs))[1])
            cells = [pair[1] if pair else black for pair in pairs] + [black] * (-len(clips) % columns)
            yield torch.cat([torch.cat(cells[n : n + columns], 2) for n in range(0, len(cells), columns)], 1)

    with training.progress_bar(max(clip.length for clip in clips), "frame") as bar:
        count = save_video(counted(grids(), bar), out, clips[0].fps)
    print(f"Wrote {out}: {count} frames at {clips[0].fps:.4g} a second")


def _write_sheet(out: str, clips: Sequence[Clip]) -> None:
    """A row of each clip's first frames, under a row of their inputs if there are any. Pictures share their rows."""
    rows = [list(itertools.islice(clip.pairs(), _SHEET_FRAMES)) for clip in clips]
    if all(len(row) == 1 for row in rows):
        rows = [[row[0] for row in rows[start : start + 8]] for start in range(0, len(rows), 8)]
    columns, black = max(map(len, rows)), -torch.ones_like(rows[0][0][1])
    lines = [line for row in rows for line in zip(*row) if line[0] is not None]
    media.save_image(torch.stack([x for line in lines for x in (*line, *[black] * columns)[:columns]]), out, columns)
    print(f"Wrote {out}" + (": each row of inputs, then their reconstructions" if len(lines) > len(rows) else ""))
