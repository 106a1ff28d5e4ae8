"""Encode a dataset with a tokenizer and store the codes. Under torchrun the ranks share the work.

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
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch

import distributed as dist
import training
from checkpoints import LoadedModel, open_model
from clips import Clips
from errors import UserError
from model.tokenizer import Tokenizer, stacked
from runtime.console import leaving_out
from runtime.evaluation import EvalContext, eval_context, spread
from sampling.flags import add_model_flags
from sampling.inputs import Batched, Inputs, fit_for, open_inputs
from sources.arrays import rate_of, save_arrays, save_clip_arrays
from sources.codes import Codes, code_row
from sources.database import new_output, writing
from training import flags

Row = tuple[int, dict[str, np.ndarray]]  # a sample's index, and its arrays


def encode(tokenizer: Tokenizer, inputs: Inputs, mirror: bool) -> Iterator[list[Row]]:
    """This rank's rows, a batch at a time."""
    for indices, frames in inputs.batches(range(inputs.count)):
        with leaving_out():
            counter = itertools.count()  # a file's header may be wrong about its length
            both = (torch.cat([x, x.flip(3)]) if mirror else x for x, _ in zip(frames, counter))
            codes = {k: x.cpu().numpy() for k, x in stacked(tokenizer.code_stream(both)).items()}
            length, rows = next(counter), []
            for n, index in enumerate(indices * (1 + mirror)):
                if inputs.batched and length == 1:  # an image
                    rows.append((index, {level: x[n, 0] for level, x in codes.items()}))
                else:
                    clip = {"frames": np.array(length), "rate": rate_of(inputs.item(index).fps)}
                    rows.append((index, {level: x[n] for level, x in codes.items()} | clip))
            yield rows


def in_order(batches: Iterator[list[Row]]) -> Iterator[Row]:
    """All ranks' rows by index. A rank that left out unreadable samples runs ahead, and waits."""
    waiting: list[Row] = []
    while arrived := [rows for rows in dist.all_gather(next(batches, [])) if rows]:
        complete = min(rows[-1][0] for rows in arrived)
        waiting = sorted(itertools.chain(waiting, *arrived), key=lambda row: row[0])
        yield from (row for row in waiting if row[0] <= complete)
        waiting = [row for row in waiting if row[0] > complete]
    yield from waiting


def open_windows(
    args: Namespace, model: LoadedModel, context: EvalContext
) -> tuple[Inputs, dict[str, Any]]:
    """Windows of video, and what a generator of their codes needs to know about them."""
    step = model.network.time_compression
    if spare := (args.frames - 1) % step:
        raise UserError(
            f"--frames {args.frames} must be 1 plus a multiple of {step}, the tokenizer's temporal "
            f"compression. Try {args.frames - spare} or {args.frames - spare + step}."
        )
    stride = args.frame_stride or model.file["flags"].get("frame_stride", 1)
    window = {"frames": args.frames, "stride": stride, "hop": args.hop or args.frames * stride}
    clips = Clips(args.path, **fit_for(model), **window, together=True, labels=True)
    fps = statistics.median(map(clips.fps, spread(len(clips), 64)))
    facts = {"frames": args.frames, "frame_stride": stride, "fps": fps}
    return Batched(clips, context, args.frames), facts


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("input and output").add_argument
    add("path", metavar="DATA", help="a folder, zip or LMDB of images or videos, or `demo`")
    add("--name", "--out", required=True, metavar="LMDB", help="the new folder to write")
    add("--npy", metavar="DIR", help="also write the codes as .npy arrays, in this new folder")
    add("--mirror", action="store_true", help="also store each sample flipped horizontally")

    add = parser.add_argument_group("video (train_transformer.py needs windows)").add_argument
    add("--frames", type=flags.positive, help="encode windows this long (default: whole videos)")
    add("--frame_stride", type=flags.positive, help="take every nth frame (default: as trained)")
    add("--hop", type=flags.positive, help="frames between window starts (default: no overlap)")
    add("--stills", action="store_true", help="video tokenizer: take each image on its own")
    add_model_flags(parser, generators=False)
    parser.add_launch_flags(batch=32)
    return parser


@training.command
def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    if not args.ckpt:
        raise UserError("give the tokenizer with --ckpt FILE (see extract_code.py --help)")
    both = [os.path.realpath(path) for path in (args.name, args.npy or "")]
    if args.npy and os.path.commonpath(both) in both:
        raise UserError(f"--npy {args.npy} overlaps with --name. Choose another name.")
    device = training.join(args)
    model = open_model(args.ckpt, device, args.state, None, args.size, args.old_relu, True)
    tokenizer, context = model.network, EvalContext(device, args.batch, args.workers)
    parser.refuse([] if tokenizer.video else ["stills"], f"to {model}")
    if args.frames:
        parser.refuse(["stills"], "with --frames")
        inputs, window = open_windows(args, model, context)
    else:
        parser.refuse(["frame_stride", "hop"], "without --frames")
        inputs, window = open_inputs(args.path, model, args.stills, context, labels=True), {}
    parser.refuse([] if inputs.batched else ["batch", "workers"], "for whole videos", harmless=True)

    meta: dict[str, Any] = {
        "size": tokenizer.config.size,
        "grids": tokenizer.grids,
        "n_embed": tokenizer.n_embed,
        "time_compression": tokenizer.time_compression,
        "classes": list(inputs.classes),
        "tokenizer": model.identity() | window,
    }
    with eval_context(device), ExitStack() as outer:
        if args.npy and dist.is_primary():
            arrays = outer.enter_context(new_output(args.npy, "--npy"))
        with writing(args.name, "--name", meta) if dist.is_primary() else nullcontext() as writer:
            used = set()
            for index, row in in_order(encode(tokenizer, inputs, args.mirror)):
                if writer:
                    name, label, *_ = inputs.item(index)
                    writer.add_row(code_row(writer.length, name, label, **row))
                    used |= {label} if inputs.classes and isinstance(label, int) else set()
            meta["used"] = sorted(used)
            if not writer:
                return
            if not writer.length:
                raise UserError(f"nothing in {args.path} can be read. Repair the files above.")
        if args.npy:
            arrays.mkdir()
            (save_arrays if inputs.batched else save_clip_arrays)(Codes(args.name), arrays)
    shapes = " and ".join(f"{k} {'x'.join(map(str, x))}" for k, x in meta["grids"].items())
    print(
        f"Wrote {writer.length} of {inputs.count * (1 + args.mirror)} samples to {args.name}: "
        f"{shapes}, {tokenizer.n_embed} codes."
    )


if __name__ == "__main__":
    main()
