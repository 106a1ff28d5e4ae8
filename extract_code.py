"""Encode every image or video once, in order, and store its codes. Under torchrun the ranks share the work.

Examples:
  torchrun --nproc_per_node=2 extract_code.py --ckpt VQVAE.pt --name photos_codes photos.zip
  python extract_code.py --ckpt MAGVIT.pt --name tokens --npy token_arrays clips/
  python extract_code.py --ckpt MAGVIT.pt --name windows --frames 9 --hop 2 --mirror clips/
"""

import itertools
import os
import statistics
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

import distributed as dist
import training
from checkpoints import LoadedModel, open_model
from clips import Clips
from dataset import Codes
from distributed.checkpoint import staged
from errors import UserError, as_write_error
from model import Tokenizer
from runtime.console import leaving_out
from runtime.evaluation import EvalContext, eval_context, spread
from sampling.inputs import Batched, Inputs, Reading, fit_for
from sampling.models import Files
from sampling.way import add_flags, from_flags
from sources.arrays import rate_of, save_arrays
from sources.codes import code_row
from sources.database import writing
from training import flags

__all__: list[str] = []

_Row = tuple[int, dict[str, np.ndarray]]  # a sample's index, and its arrays


def _encode(tokenizer: Tokenizer, inputs: Inputs, mirror: bool) -> Iterator[list[_Row]]:
    """This rank's rows, a batch at a time."""
    for indices, frames in inputs.batches(range(inputs.count)):
        with leaving_out():
            count = itertools.count()
            both = (
                torch.cat([frame, frame.flip(3)]) if mirror else frame
                for frame, _ in zip(frames, count)
            )
            stream, indices = tokenizer.code_stream(both), indices * (1 + mirror)
            steps = [
                {level: x.cpu().numpy().astype(np.int32) for level, x in codes.items()}
                for codes in stream
            ]
            levels, length = (
                {level: np.stack([x[level] for x in steps], 1) for level in steps[0]},
                next(count),
            )
            rows = [
                (index, {level: x[n] for level, x in levels.items()})
                for n, index in enumerate(indices)
            ]
            if inputs.batched and length == 1:  # images
                yield [(index, {level: x[0] for level, x in row.items()}) for index, row in rows]
            else:
                yield [
                    (n, row | {"frames": np.array(length), "rate": rate_of(inputs.item(n).fps)})
                    for n, row in rows
                ]


def _in_order(batches: Iterator[list[_Row]]) -> Iterator[_Row]:
    """All ranks' rows by index. A rank that left out unreadable samples runs ahead, and its rows wait."""
    waiting: list[_Row] = []
    while arrived := [rows for rows in dist.all_gather(next(batches, [])) if rows]:
        complete = min(rows[-1][0] for rows in arrived)
        waiting = sorted(
            [*waiting, *(row for rows in arrived for row in rows)], key=lambda row: row[0]
        )
        yield from (row for row in waiting if row[0] <= complete)
        waiting = [row for row in waiting if row[0] > complete]
    yield from waiting


def _windows(
    args: Namespace, model: LoadedModel, work: EvalContext
) -> tuple[Inputs, dict[str, Any]]:
    """The inputs, and what a generator of their codes must know to make a clip like them."""
    if spare := (args.frames - 1) % (step := model.network.time_compression):
        raise UserError(
            f"--frames {args.frames} is not the first frame and whole groups of {step}, the frames under a code. "
            f"Try {args.frames - spare} or {args.frames - spare + step}."
        )
    stride = args.frame_stride or model.file["flags"].get("frame_stride", 1)
    window = {"frames": args.frames, "stride": stride, "hop": args.hop or args.frames * stride}
    clips = Clips(args.path, **fit_for(model), **window, together=True, labels=True)
    fps = statistics.median(map(clips.fps, spread(len(clips), 64)))
    return Batched(clips, work, args.frames), {
        "frames": args.frames,
        "frame_stride": stride,
        "fps": fps,
    }


def _make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("input and output").add_argument
    add("path", metavar="DATA", help="a folder, zip or LMDB of images or videos, or `demo`")
    add("--name", "--out", required=True, metavar="LMDB", help="the new folder to write")
    add(
        "--npy", metavar="DIR", help="also write the codes as plain .npy arrays, in this new folder"
    )
    add(
        "--mirror",
        action="store_true",
        help="store a copy of each sample that is flipped sideways too",
    )
    add = parser.add_argument_group(
        "windows of video, as train_transformer.py needs them"
    ).add_argument
    add(
        "--frames",
        type=flags.positive,
        help="in a window, which is encoded on its own (default: whole videos)",
    )
    add(
        "--frame_stride", type=flags.positive, help="take every nth frame (default: as in training)"
    )
    add(
        "--hop",
        type=flags.positive,
        help="frames from one window's start to the next (default: end to end)",
    )
    add_flags(parser, [Files, Reading])
    parser.add_launch_flags(batch=32)
    return parser


@training.command
def _main() -> None:
    parser = _make_parser()
    args = parser.parse_args()
    if not args.ckpt:
        raise UserError("give the tokenizer with --ckpt FILE (see extract_code.py --help)")
    both = [os.path.realpath(path) for path in (args.name, args.npy or "")]
    if args.npy and (os.path.exists(args.npy) or os.path.commonpath(both) in both):
        raise UserError(
            f"--npy {args.npy} exists already, or overlaps with --name. Choose another name."
        )
    device = training.join(args)
    model = open_model(
        args.ckpt, device, args.state, size=args.size, old_relu=args.old_relu, tokenizer=True
    )
    tokenizer = model.network
    parser.refuse([] if tokenizer.video else ["stills"], f"to {model}")
    parser.refuse(
        ["stills"] if args.frames else ["frame_stride", "hop"],
        f"with{'' if args.frames else 'out'} --frames",
    )
    work, made_by = EvalContext(device, args.batch, args.workers), model.identity()
    if args.frames:
        inputs, window = _windows(args, model, work)
        made_by |= window
    else:
        inputs = from_flags(Reading, args).open_inputs(args.path, model, work, labels=True)
    parser.refuse([] if inputs.batched else ["batch", "workers"], "for whole videos", harmless=True)

    meta: dict[str, Any] = {
        "size": tokenizer.config.size,
        "grids": tokenizer.grids,
        "n_embed": tokenizer.n_embed,
    }
    meta |= {
        "time_compression": tokenizer.time_compression,
        "classes": list(inputs.classes),
        "tokenizer": made_by,
    }
    used = set[int]()
    with eval_context(device), ExitStack() as arrays:
        if (
            args.npy and dist.is_primary()
        ):  # now, so that a place that cannot be written costs no work
            folder = arrays.enter_context(
                staged(arrays.enter_context(as_write_error(Path(args.npy))))
            )
            folder.mkdir()
        with ExitStack() as stack:
            writer = (
                stack.enter_context(writing(args.name, "--name", meta))
                if dist.is_primary()
                else None
            )
            for index, row in _in_order(_encode(tokenizer, inputs, args.mirror)):
                if writer:
                    item = inputs.item(index)
                    writer.add_row(code_row(writer.length, item.name, item.label, **row))
                    used |= (
                        {item.label} if inputs.classes and isinstance(item.label, int) else set()
                    )
            meta["used"] = sorted(used)
            if not writer:
                return
            if not writer.length:
                raise UserError(
                    f"nothing in {args.path} can be read. Repair the files named above."
                )
        if args.npy:
            save_arrays(Codes(args.name), folder, whole_videos=not inputs.batched)
    wanted = inputs.count * (1 + args.mirror)
    shapes = " and ".join(
        f"{level} {'x'.join(map(str, grid))}" for level, grid in meta["grids"].items()
    )
    print(
        f"Wrote {writer.length} of {wanted} samples to {args.name}: {shapes}, {tokenizer.n_embed} codes."
    )


if __name__ == "__main__":
    _main()
