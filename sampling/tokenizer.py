"""Reconstructs images and videos with any tokenizer, and decodes stored codes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import distributed as dist
import media
from cli.console import leaving_out, notice, with_progress
from cli.models import LoadedModel
from cli.ranks import check_same
from cli.tokenizers import matching, open_tokenizer
from distributed.shares import spread
from errors import UserError
from model.spec import Levels
from model.tokenizer import Tokenizer, psnr, unstacked
from sources.base import numbered
from sources.codes import Codes

from .inputs import Inputs, Item, adapt_to_data, open_inputs
from .output import NONE_READABLE, Job, Sample, Samples, is_animation, unbatch, write_animation

_GRID_FRAMES, _GRID_COLUMNS = 9, 8

# For each frame, a batch of outputs and then the inputs, if there are any.
_Frames = Iterator[tuple[Tensor, ...]]


class StoredCodes(Inputs):
    """The output of extract_code.py. Its streams are of codes."""

    def __init__(self, path: str, model: LoadedModel | None, device: torch.device) -> None:
        """With no `model`, the codes are decoded by the tokenizer that is stored with them."""
        try:
            self._codes = codes = Codes(path, n_embed=model.network.n_embed if model else None)
        except UserError as error:
            raise UserError(f"--codes {error}" if str(error).startswith(path) else error) from error
        check_same({"--codes": codes})
        spec = codes.base_spec
        places = codes.tokenizer_places
        subject = f"--codes {path} holds"
        if model:
            model = matching(model, spec, subject, places[-1])
        else:
            model = open_tokenizer(None, device, spec, subject, places)
        self.path = path
        self.count = len(codes)
        self.model = model

        height = model.network.config.size[0]
        sizes = {
            tuple(side * (height // grid[0]) for side in codes.grids[level][-2:])
            for level, grid in model.network.grids.items()
        }
        if len(sizes) > 1 or max(sizes.pop()) > media.LONGEST_SIDE:
            raise UserError(
                f"row 0 of {codes} has grids that are not those of one image of at most "
                f"{media.LONGEST_SIDE} px a side. Extract the codes again."
            )

    def item(self, index: int) -> Item:
        row = self._codes.row(index)
        spec = self._codes.base_spec
        codes = row[next(iter(self._codes.grids))]
        is_clip = len(self._codes.grid_of(codes)) == 3
        most = 1 + (len(codes) - 1) * self.model.network.time_compression if is_clip else 1
        length = int(row.get("frames", spec.frames or most))
        fps = float(np.divide(*row["rate"])) if "rate" in row else spec.play_rate
        return Item(str(row["name"]), 0, max(1, min(most, length)), fps)

    def stream(self, index: int) -> Iterator[Levels]:
        row = self._codes.row(index)
        codes = {level: x[None] for level, x in self._codes.levels(row).items()}
        return with_progress(
            unstacked({level: x.to(self.model.device) for level, x in codes.items()})
        )


def reconstruct(
    model: LoadedModel, job: Job, *, input: str, stills: bool = False, n_sample: int | None = None
) -> Samples:
    if stills and not model.network.video:
        raise UserError(f"--stills does not apply to {model}, which takes only images. Drop it.")
    model = adapt_to_data(model, input, job.options, job.size, job.old_relu)
    spec = replace(model.pixels, resample="bilinear")  # as evaluate.py resizes the originals
    inputs = open_inputs(input, model, spec, job.options, stills, job.context)
    return _through(model.network, inputs, n_sample or job.default_inputs)


def decode(model: LoadedModel, job: Job, *, codes: str, n_sample: int | None = None) -> Samples:
    if job.size:
        raise UserError("--size does not apply to --codes, which have their size. Drop it.")
    stored = StoredCodes(codes, model, model.device)
    return _through(stored.model.network, stored, n_sample or job.default_inputs)


def _through(tokenizer: Tokenizer, inputs: Inputs, count: int | None) -> Samples:
    """Up to `count` evenly spaced inputs, encoded and decoded. Stored codes are only decoded."""
    chosen = spread(inputs.count, count or inputs.count)
    items = [inputs.item(index) for index in chosen]
    moving = tokenizer.video or any(item.length > 1 for item in items)
    totals = torch.zeros(2, dtype=torch.float64)  # frames, and the sum of their PSNR

    def run(stream: Iterator, length: int) -> _Frames:
        if isinstance(inputs, StoredCodes):
            yield from zip(itertools.islice(tokenizer.frame_stream(stream), length))
            return
        frames, ahead = itertools.tee(stream)
        # zip ends with the input, which drops the frames that only padded the last group.
        for frame, out in zip(frames, tokenizer.frame_stream(tokenizer.code_stream(ahead))):
            totals.add_(totals.new_tensor([len(out), psnr(out, frame).double().sum().item()]))
            yield out, frame

    def clip(number: int, stream: Iterator) -> Sample:
        length, fps = items[number].length, items[number].fps
        return Sample(number, (x[0][0] for x in run(stream, length)), length, fps)

    def compute(numbers: Sequence[int]) -> Iterator[Sample]:
        for places, stream, _ in inputs.batches([chosen[n] for n in numbers]):
            if inputs.batched:
                yield from unbatch([numbers[n] for n in places], next(run(stream, 1))[0])
            else:
                yield clip(numbers[places[0]], stream)

    def save(out: Path, fps: float | None) -> str:
        streams = map(inputs.stream, chosen)
        if is_animation(out, moving):
            return write_animation([clip(n, stream) for n, stream in enumerate(streams)], out, fps)
        return _write_comparison([run(x, item.length) for x, item in zip(streams, items)], out)

    def report() -> None:
        frames, decibels = dist.all_reduce(totals).tolist()
        if frames:
            unit = "frames" if moving else "images"
            notice(f"Mean PSNR over {frames:.0f} {unit}: {decibels / frames:.2f} dB")

    names = [numbered(n, inputs.count, item.name) for n, item in zip(chosen, items)]
    return Samples(names, compute, save=save, report=report, batched=inputs.batched)


def _write_comparison(samples: Sequence[_Frames], out: Path) -> str:
    """Rows of inputs above rows of outputs. A row is one clip's first frames, or several images."""
    rows = []
    for sample in with_progress(samples):
        with leaving_out():
            rows.append(list(itertools.islice(sample, _GRID_FRAMES)))
    if not rows:
        raise UserError(NONE_READABLE)
    if all(len(row) == 1 for row in rows):
        images = [row[0] for row in rows]
        rows = [images[n : n + _GRID_COLUMNS] for n in range(0, len(images), _GRID_COLUMNS)]
    columns = max(map(len, rows))
    black = -torch.ones_like(rows[0][0][0])
    lines = [line for row in rows for line in reversed([*zip(*row)])]
    cells = [x for line in lines for x in (*line, *[black] * columns)[:columns]]
    media.save_image(torch.cat(cells), out, columns)
    return ": each row of inputs, then their reconstructions" if len(lines) > len(rows) else ""
