"""Encode every picture or video once, in order, and store its codes. Under torchrun the ranks share the work.

Examples:
  torchrun --nproc_per_node=2 extract_code.py --ckpt VQVAE.pt --name photos_codes photos.zip
  python extract_code.py --ckpt MAGVIT.pt --name tokens --npy token_arrays clips/
"""

import itertools
import json
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

import distributed as dist
import media
import training
from _progress import counted
from checkpoints import open_checkpoint, tokenizer_id
from dataset import Pictures
from errors import UnreadableError, UserError
from model import VQVAE, MagViT
from sampling._clip_inputs import find_videos, input_frames
from sampling._load import load_magvit, load_vqvae, open_input
from sampling._output import numbered
from scoring._work import measuring
from sources._codes import code_row, read_row
from sources._lmdb import Reader, writing
from training import flags

__all__: list[str] = []

_Row = tuple[int, Any, dict[str, np.ndarray]]  # index, label, and the codes of each level


def _encode(args: Namespace, model: VQVAE, data: Pictures) -> Iterator[list[_Row]]:
    """This rank's rows, a batch at a time."""
    for indices, (images, labels) in training.read_in_order(data, args.batch, args.device, args.workers):
        top, bottom = (codes.cpu().numpy() for codes in model.encode(images))
        yield [(i, label, {"top": t, "bottom": b}) for i, label, t, b in zip(indices, labels.tolist(), top, bottom)]


def _in_order(batches: Iterator[list[_Row]]) -> Iterator[_Row]:
    """All ranks' rows by index. A rank that left out unreadable pictures runs ahead, and its rows wait."""
    waiting: list[_Row] = []
    while arrived := [rows for rows in dist.all_gather(next(batches, [])) if rows]:
        complete = min(rows[-1][0] for rows in arrived)
        waiting = sorted([*waiting, *(row for rows in arrived for row in rows)], key=lambda row: row[0])
        yield from (row for row in waiting if row[0] <= complete)
        waiting = [row for row in waiting if row[0] > complete]
    yield from waiting


def _extract_pictures(args: Namespace, checkpoint: dict[str, Any]) -> None:
    model = load_vqvae(args, checkpoint)
    data = open_input(args.path, model.config.size, checkpoint, labels=None)
    for note in data.notes:
        training.notice(note)

    (height, width), n_embed = model.config.size, model.top_quantizer.n_embed
    grids = {"top": (height // 8, width // 8), "bottom": (height // 4, width // 4)}
    tokenizer = {"id": tokenizer_id(model), "path": args.ckpt, "kind": "vqvae", "old_relu": model.config.old_relu}
    meta = {
        "size": (height, width),
        "grids": grids,
        "n_embed": n_embed,
        "classes": data.classes,
        "tokenizer": tokenizer,
    }

    with ExitStack() as stack:
        writer = stack.enter_context(writing(args.name, "--name", meta)) if dist.is_primary() else None
        bar = stack.enter_context(training.progress_bar(len(data), "picture"))
        for index, label, codes in _in_order(_encode(args, model, data)):
            if writer:
                writer.add_row(code_row(writer.length, data.name(index), label, **codes))
                bar.update()
    if writer:
        shapes = " and ".join(f"{level} {rows}x{columns}" for level, (rows, columns) in grids.items())
        training.notice(f"Wrote {writer.length} of {len(data)} pictures to {args.name}: {shapes}, {n_embed} codes.")


def _encode_video(model: MagViT, frames: Iterator[Tensor], fps: float) -> dict[str, np.ndarray] | None:
    count = itertools.count()
    try:
        stream = model.encode_stream(frame for frame, _ in zip(frames, count))
        tokens = np.stack([codes[0].cpu().numpy().astype(np.int32) for codes in stream])
    except UnreadableError as error:
        tqdm.write(f"{error}; left out")
        return None
    rate = Fraction(fps).limit_denominator(1001).as_integer_ratio()
    return {"tokens": tokens, "frames": np.array(next(count)), "rate": np.array(rate)}


def _extract_videos(args: Namespace, checkpoint: dict[str, Any]) -> None:
    """One row of tokens for each video, however long."""
    model = load_magvit(args, checkpoint)
    config, videos = model.config, find_videos(args.path, args, checkpoint, model)
    grid = [side // config.space_compression for side in config.size]
    meta = {
        "size": config.size,
        "grids": {"tokens": grid},
        "time_compression": config.time_compression,
        "n_embed": model.quantizer.n_embed,
        "tokenizer": {"id": tokenizer_id(model), "path": args.ckpt, "kind": "magvit"},
    }
    rank, ranks = dist.get_rank(), dist.get_world_size()

    with ExitStack() as stack:
        writer = stack.enter_context(writing(args.name, "--name", meta)) if dist.is_primary() else None
        bar = stack.enter_context(training.progress_bar(sum(video.length for video in videos[rank::ranks]), "frame"))
        for start in range(0, len(videos), ranks):
            turn, own = videos[start : start + ranks], None
            if rank < len(turn):
                frames = counted(input_frames(turn[rank], args, checkpoint, model), bar)
                own = _encode_video(model, frames, turn[rank].fps)
            for video, arrays in zip(turn, dist.all_gather(own)):
                if writer and arrays:
                    writer.add_row(code_row(writer.length, video.name, 0, **arrays))
        if writer and not writer.length:
            raise UserError(f"nothing in {args.path} can be read. Repair the files named above.")
    if writer:
        shape = f"{grid[0]}x{grid[1]} tokens a frame, {meta['n_embed']} codes"
        training.notice(f"Wrote {writer.length} of {len(videos)} clips to {args.name}: {shape}.")


def _save_levels(reader: Reader, folder: Path) -> dict[str, Any]:
    """One array for each level, written a row at a time."""
    kinds = dict.fromkeys(reader.meta["grids"], np.int16 if reader.meta["n_embed"] <= 2**15 else np.int32)
    names = []
    with ExitStack() as stack:
        files = {key: stack.enter_context(open(folder / f"{key}.npy", "wb")) for key in [*kinds, "label"]}
        for index in range(reader.length):
            row = read_row(reader, index)
            names.append(str(row["name"]))
            for key, file in files.items():
                array = row[key].astype(kinds.get(key, row[key].dtype))
                if index == 0:
                    header = {"descr": array.dtype.str, "fortran_order": False, "shape": (reader.length, *array.shape)}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(array.tobytes())
    return {"names": names}


def _save_clips(reader: Reader, folder: Path) -> dict[str, Any]:
    """Clips differ in length, so each gets an array of its own."""
    clips = []
    for index in range(reader.length):
        row = read_row(reader, index)
        file = f"{numbered(index, reader.length, str(row['name']))}.npy"
        np.save(folder / file, row["tokens"].astype(np.int32))
        fps = float(np.divide(*row["rate"]))
        clips.append({"file": file, "name": str(row["name"]), "frames": int(row["frames"]), "fps": fps})
    return {"clips": clips}


def _make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("input and output").add_argument
    add("path", metavar="DATA", help="a folder, zip or LMDB of pictures, or `demo`; for a video tokenizer also video")
    add("--ckpt", required=True, metavar="FILE", help="a VQ-VAE, ours or upstream's, or a video tokenizer")
    add("--name", "--out", required=True, metavar="LMDB", help="the new folder to write")
    add("--npy", metavar="DIR", help="also write the codes as plain .npy arrays, in this new folder")
    add("--size", type=flags.size, help="pixels: 64, or 64x96 for height and width (default: as in training)")

    add = parser.add_argument_group("VQ-VAE").add_argument
    add("--batch", type=flags.positive, default=32, help="pictures at a time on each rank")
    add("--old_relu", action="store_true", help="upstream's VQ-VAE was trained before 2021-01-23")

    add = parser.add_argument_group("video tokenizer").add_argument
    add("--stills", action="store_true", help="each picture is a sample, and not a frame of its folder's video")
    parser.add_launch_flags()
    return parser


@training.command
def _main() -> None:
    parser = _make_parser()
    args = parser.parse_args()
    args.device = training.join(args)
    if args.npy and (os.path.exists(args.npy) or Path(args.name).resolve().is_relative_to(Path(args.npy).resolve())):
        raise UserError(f"--npy {args.npy} exists already, or --name would make it. Choose another name.")
    checkpoint = open_checkpoint(args.ckpt, ("vqvae", "magvit"))
    video, model = checkpoint["kind"] == "magvit", f"the {checkpoint['kind']} in {args.ckpt}"
    parser._unused(["old_relu" if video else "stills"], f"to {model}")
    if video:
        parser._unused(["batch", "workers"], f"for {model}", harmless=True)
    extract, save = (_extract_videos, _save_clips) if video else (_extract_pictures, _save_levels)

    with measuring(args.device), ExitStack() as stack:
        if folder := stack.enter_context(media._staged(Path(args.npy))) if args.npy and dist.is_primary() else None:
            folder.mkdir()  # now, so that a place that cannot be written costs no work
        extract(args, checkpoint)
        if folder:
            reader = Reader(args.name, "extract_code.py")
            (folder / "meta.json").write_text(json.dumps(reader.meta | save(reader, folder)))


if __name__ == "__main__":
    _main()
