"""Encode every picture or video once, in order, and store its codes. Under torchrun the ranks share the work.

Examples:
  torchrun --nproc_per_node=2 extract_code.py --ckpt VQVAE.pt --name photos_codes photos.zip
  python extract_code.py --ckpt MAGVIT.pt --name tokens --npy token_arrays clips/
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import distributed as dist
import training
from dataset import Codes
from distributed.checkpoint import staged
from errors import UserError, blame_writing
from model import Tokenizer
from runtime.console import leaving_out
from runtime.work import Work, measuring
from sampling.inputs import Inputs, Reading
from sampling.models import Files
from sampling.way import add_flags, from_flags
from sources.arrays import rate_of, save_arrays
from sources.codes import code_row
from sources.database import writing
from training import flags

__all__: list[str] = []

_Row = tuple[int, dict[str, np.ndarray]]  # a sample's index, and its arrays


def _encode(tokenizer: Tokenizer, inputs: Inputs) -> Iterator[list[_Row]]:
    """This rank's rows, a batch at a time."""
    for indices, frames in inputs.batches(range(inputs.count)):
        with leaving_out():
            count = itertools.count()
            stream = tokenizer.code_stream(frame for frame, _ in zip(frames, count))
            steps = [{level: x.cpu().numpy().astype(np.int32) for level, x in codes.items()} for codes in stream]
            levels, length = {level: np.stack([x[level] for x in steps], 1) for level in steps[0]}, next(count)
            rows = [(index, {level: x[n] for level, x in levels.items()}) for n, index in enumerate(indices)]
            if inputs.batched and length == 1:  # pictures
                yield [(index, {level: x[0] for level, x in row.items()}) for index, row in rows]
            else:
                yield [(n, row | {"frames": np.array(length), "rate": rate_of(inputs.item(n).fps)}) for n, row in rows]


def _in_order(batches: Iterator[list[_Row]]) -> Iterator[_Row]:
    """All ranks' rows by index. A rank that left out unreadable samples runs ahead, and its rows wait."""
    waiting: list[_Row] = []
    while arrived := [rows for rows in dist.all_gather(next(batches, [])) if rows]:
        complete = min(rows[-1][0] for rows in arrived)
        waiting = sorted([*waiting, *(row for rows in arrived for row in rows)], key=lambda row: row[0])
        yield from (row for row in waiting if row[0] <= complete)
        waiting = [row for row in waiting if row[0] > complete]
    yield from waiting


def _make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("input and output").add_argument
    add("path", metavar="DATA", help="a folder, zip or LMDB of pictures or videos, or `demo`")
    add("--name", "--out", required=True, metavar="LMDB", help="the new folder to write")
    add("--npy", metavar="DIR", help="also write the codes as plain .npy arrays, in this new folder")
    add_flags(parser, [Files, Reading])
    parser.add_launch_flags(batch=32)
    return parser


@training.command
def _main() -> None:
    parser = _make_parser()
    args = parser.parse_args()
    if not args.ckpt:
        raise UserError("give the tokenizer with --ckpt FILE (see extract_code.py --help)")
    if args.npy and (os.path.exists(args.npy) or Path(args.name).resolve().is_relative_to(Path(args.npy).resolve())):
        raise UserError(f"--npy {args.npy} exists already, or --name would make it. Choose another name.")
    device = training.join(args)
    model = from_flags(Files, args).open(device)
    if not isinstance(tokenizer := model.network, Tokenizer):
        raise UserError(f"{model} is no tokenizer. Give a VQ-VAE or a MagViT.")
    parser.refuse([] if tokenizer.video else ["stills"], f"to {model}")
    inputs = from_flags(Reading, args).open_inputs(
        args.path, model, Work(device, args.batch, args.workers), labels=True
    )
    parser.refuse([] if inputs.batched else ["batch", "workers"], "for whole videos", harmless=True)

    meta: dict[str, Any] = {"size": tokenizer.config.size, "grids": tokenizer.grids, "n_embed": tokenizer.n_embed}
    meta |= {"time_compression": tokenizer.time_compression, "classes": inputs.classes, "tokenizer": model.identity()}
    with measuring(device), ExitStack() as arrays:
        if args.npy and dist.is_primary():  # now, so that a place that cannot be written costs no work
            folder = arrays.enter_context(staged(arrays.enter_context(blame_writing(Path(args.npy)))))
            folder.mkdir()
        with ExitStack() as stack:
            writer = stack.enter_context(writing(args.name, "--name", meta)) if dist.is_primary() else None
            for index, row in _in_order(_encode(tokenizer, inputs)):
                if writer:
                    item = inputs.item(index)
                    writer.add_row(code_row(writer.length, item.name, item.label, **row))
            if not writer:
                return
            if not writer.length:
                raise UserError(f"nothing in {args.path} can be read. Repair the files named above.")
        if args.npy:
            save_arrays(Codes(args.name), folder, whole_videos=not inputs.batched)
    shapes = " and ".join(f"{level} {'x'.join(map(str, grid))}" for level, grid in meta["grids"].items())
    print(f"Wrote {writer.length} of {inputs.count} samples to {args.name}: {shapes}, {tokenizer.n_embed} codes.")


if __name__ == "__main__":
    _main()
