"""What the video tokenizer is given: videos to code, or stored tokens to decode."""

import itertools
import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import distributed as dist
import training
from checkpoints import tokenizer_id
from clips import _stream
from errors import UserError
from media import _LONGEST_SIDE
from model import MagViT, psnr
from sources._codes import read_row
from sources._lmdb import Reader, is_lmdb
from sources._video import Video
from sources._videos import Videos

from ._load import as_trained

Pairs = Iterator[tuple[Tensor | None, Tensor]]  # each frame's input, if there is one, and its output


@dataclass
class Clip:
    name: str
    length: int
    fps: float
    source: Callable[[], Pairs]
    scored: int = 0  # frames
    decibels: float = 0.0  # their sum

    def pairs(self) -> Pairs:
        for frame, out in self.source():
            if frame is not None:
                self.scored, self.decibels = self.scored + 1, self.decibels + psnr(out[None], frame[None]).item()
            yield frame, out


def find_videos(path: str, args: Namespace, checkpoint: dict[str, Any], model: MagViT) -> list[Video]:
    stills = args.stills or checkpoint["flags"].get("frames") == 1 or is_lmdb(path)
    found = Videos(path, model.config.size, stills, together=True)
    broken = [f"cannot read {name} in {path}: {why}" for name, why in sorted(found.broken.items())]
    if not found.videos:
        raise UserError(f"{broken[0]}. Repair it, or give another video.")
    for note in (*found.notes, *(f"{line}; left out" for line in broken)):
        training.notice(note)
    return found.videos


def input_frames(video: Video, args: Namespace, checkpoint: dict[str, Any], model: MagViT) -> Iterator[Tensor]:
    """Every frame as [1, C, H, W] on the device, fitted as in training, but never at random."""
    return _feed(_stream(video, model.config.size, model.config.channels, *as_trained(checkpoint)), args.device)


def _feed(frames: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    for frame in frames:
        with dist.extra_time():  # other ranks may be waiting for the end of a very long clip
            yield frame[None].to(device)


def reconstructed_clips(args: Namespace, checkpoint: dict[str, Any], model: MagViT) -> list[Clip]:
    def pairs(video: Video) -> Pairs:
        frames, ahead = itertools.tee(input_frames(video, args, checkpoint, model))
        # zip ends with the input, and so drops the frames that only filled the last group.
        return ((frame[0], out[0]) for frame, out in zip(frames, model.decode_stream(model.encode_stream(ahead))))

    videos = find_videos(args.input, args, checkpoint, model)
    return [Clip(video.name, video.length, video.fps, partial(pairs, video)) for video in videos]


def decoded_clips(args: Namespace, model: MagViT) -> list[Clip]:
    path, make = args.codes, "Make one with extract_code.py --ckpt MAGVIT --name LMDB DATA."
    if not is_lmdb(path):
        raise UserError(f"--codes {path} {'is not an LMDB' if os.path.exists(path) else 'does not exist'}. {make}")
    reader = Reader(path, "extract_code.py")
    tokenizer = reader.meta.get("tokenizer", {})
    if tokenizer.get("kind") != "magvit":
        raise UserError(f"--codes {path} does not hold a video tokenizer's tokens. {make}")
    if tokenizer["id"] != tokenizer_id(model):
        raise UserError(
            f"--codes {path} was made by {tokenizer['path']}, and {args.ckpt} has other weights, for which those "
            "tokens mean something else. Give that checkpoint, or extract the tokens again."
        )

    def pairs(index: int) -> Pairs:
        row = _token_row(reader, index, model)
        tokens = _feed((torch.from_numpy(frame.astype(np.int64)) for frame in row["tokens"]), args.device)
        return ((None, out[0]) for out in itertools.islice(model.decode_stream(tokens), int(row["frames"])))

    rows = ((index, _token_row(reader, index, model)) for index in range(reader.length))
    return [Clip(str(x["name"]), int(x["frames"]), float(np.divide(*x["rate"])), partial(pairs, i)) for i, x in rows]


def _token_row(reader: Reader, index: int, model: MagViT) -> dict[str, Any]:
    """A row that the model can decode, into frames no larger than `--size` allows."""
    config, n_embed = model.config, model.quantizer.n_embed
    with suppress(KeyError, MemoryError, TypeError, ValueError):  # an array's header can claim any shape
        row = read_row(reader, index)
        tokens, (length, *grid) = row["tokens"], row["tokens"].shape
        if (
            grid == reader.meta["grids"]["tokens"]
            and max(grid) * config.space_compression <= _LONGEST_SIDE
            and 0 <= tokens.min() <= tokens.max() < n_embed
            and 0 < int(row["frames"]) <= 1 + (length - 1) * config.time_compression
        ):
            return row
    raise UserError(
        f"row {index} of {reader.path} is not a clip of tokens below {n_embed}, in the grid that the LMDB states and "
        f"for at most {_LONGEST_SIDE} px a side. Extract the tokens again."
    )
