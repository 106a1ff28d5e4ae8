"""Reconstructions by a VQ-VAE."""

from argparse import Namespace
from typing import Any

import torch
from torch.utils.data import Subset

import distributed as dist
import media
import training
from errors import UserError
from model import psnr
from sources._base import spread

from ._load import load_vqvae, open_input
from ._output import Output, is_folder, keep_apart, numbered

FLAGS = ("ckpt", "input", "size", "n_sample", "old_relu")

_COLUMNS = 8


def run(args: Namespace, checkpoint: dict[str, Any]) -> None:
    if args.input is None:
        raise UserError(f"{args.ckpt} is a VQ-VAE, which reconstructs pictures. Give them with --input DATA.")
    keep_apart(args.out, args.input)
    model = load_vqvae(args, checkpoint)
    data = open_input(args.input, model.config.size, checkpoint)

    folder = is_folder(args.out)
    chosen = spread(len(data), args.n_sample or (len(data) if folder else 2 * _COLUMNS))
    output = Output(args.out, [numbered(index, len(data), data.name(index)) for index in chosen]) if folder else None
    scores, pairs = list[float](), dict[int, torch.Tensor]()
    with training.progress_bar(len(chosen), "picture") as bar:
        for indices, (images, _) in training.read_in_order(Subset(data, chosen), args.batch, args.device, args.workers):
            outs = model.decode(*model.encode(images))
            scores += psnr(outs, images).tolist()
            if output:
                output.add(indices, outs)
            else:
                pairs.update(zip(indices, torch.stack([images, outs], 1).cpu()))
            bar.update(min(args.batch * dist.get_world_size(), len(chosen) - bar.n))

    ranks = dist.all_gather((scores, pairs))
    if not (scores := [score for own, _ in ranks for score in own]):
        raise UserError(f"none of the pictures chosen from {args.input} can be read. Repair them, or raise --n_sample.")
    if output:
        output.finish()
    elif dist.is_primary():
        pairs = {index: pair for _, own in ranks for index, pair in own.items()}
        _save_sheet(torch.stack([pairs[index] for index in sorted(pairs)]), args.out)
        print(f"Wrote {args.out}: each row of inputs, then their reconstructions")
    training.notice(f"Mean PSNR over {len(scores)} pictures: {sum(scores) / len(scores):.2f} dB")


def _save_sheet(pairs: torch.Tensor, path: str) -> None:
    columns = min(_COLUMNS, len(pairs))
    padded = torch.cat([pairs, -pairs.new_ones(-len(pairs) % columns, *pairs.shape[1:])])
    media.save_image(padded.unflatten(0, (-1, columns)).transpose(1, 2).flatten(0, 2), path, columns)
