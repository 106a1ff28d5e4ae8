"""Any tokenizer's reconstructions, and its stored codes decoded. A video passes through a few frames at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import distributed as dist
import media
from checkpoints import LoadedModel, check_shape
from dataset import Codes
from errors import UserError
from model import Tokenizer, psnr
from model.tokenizer import Levels, unstacked
from runtime.console import counted, leaving_out, notice
from runtime.evaluation import EvalContext, spread
from sources.base import numbered

from .inputs import Inputs, Item, Reading
from .output import Output, is_animation, is_folder, keep_apart, write_animation
from .way import Way, flag

_IN_ONE_FILE, _SHEET_FRAMES, _SHEET_COLUMNS = 16, 9, 8

_Pairs = Iterator[
    tuple[Tensor | None, Tensor]
]  # each frame's input, if there is one, and its output


class StoredCodes(Inputs):
    """Its streams are of codes."""

    def __init__(self, codes: Codes, tokenizer: Tokenizer, work: EvalContext) -> None:
        super().__init__(len(codes), work)
        self._codes, self._step, grids = codes, tokenizer.time_compression, tokenizer.grids
        cells = {level: tokenizer.config.size[0] // grid[0] for level, grid in grids.items()}
        sizes = {
            (cell * codes.grids[level][-2], cell * codes.grids[level][-1])
            for level, cell in cells.items()
        }
        if len(sizes) > 1 or max(*sizes.pop()) > media.LONGEST_SIDE:
            raise UserError(
                f"row 0 of {codes} has grids that are not those of one image of at most {media.LONGEST_SIDE} px a "
                "side. Extract the codes again."
            )

    def item(self, index: int) -> Item:
        row, meta = self._codes.row(index), self._codes.tokenizer or {}
        first = row[next(iter(self._codes.grids))]
        most = 1 + (len(first) - 1) * self._step if first.ndim == 3 else 1
        fps = float(np.divide(*row["rate"])) if "rate" in row else meta.get("fps", 25)
        return Item(
            str(row["name"]),
            0,
            max(1, min(most, int(row.get("frames", meta.get("frames", most))))),
            fps,
        )

    def stream(self, index: int) -> Iterator[Levels]:
        row = self._codes.row(index)
        codes = {
            level: torch.from_numpy(row[level].astype(np.int64))[None]
            for level in self._codes.grids
        }
        return counted(unstacked({level: x.to(self.work.device) for level, x in codes.items()}))


@dataclass(kw_only=True)
class Given:
    """What to start from."""

    input: str | None = flag("an image, video, folder, zip or LMDB, or `demo`", metavar="DATA")


@dataclass(kw_only=True)
class Reconstruct(Reading, Given, Way):
    """A tokenizer's stored codes."""

    title = "a tokenizer's reconstructions"

    codes: str | None = flag(
        "in place of --input: the LMDB or --npy folder from extract_code.py", metavar="DIR"
    )

    def suits(self, model: LoadedModel) -> bool:
        drawing = hasattr(model.network, "generate") and not (self.input or self.codes)
        return isinstance(model.network, Tokenizer) and not drawing

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        yield "size stills", self.codes, "to --codes, which have their shape already"
        yield "stills", not model.network.video, f"to {model}"

    def harmless(self, model: LoadedModel) -> list[str]:
        return ["workers", "batch"] if model.network.video or self.codes else []

    def run(self, model: LoadedModel, work: EvalContext) -> None:
        if not (source := self.input or self.codes) or (self.input and self.codes):
            raise UserError(f"{model} is a tokenizer. Give it either --input DATA or --codes LMDB.")
        keep_apart(self.out, source)
        if self.codes:
            try:
                codes = Codes(self.codes, n_embed=model.network.n_embed)
            except UserError as error:
                raise UserError(
                    f"--codes {error}" if str(error).startswith(source) else error
                ) from error
            model = model.that_made(codes.tokenizer, f"--codes {source} holds")
            check_shape(f"--codes {source} has", codes.grids, codes.n_embed, model)
        inputs = (
            StoredCodes(codes, model.network, work)
            if self.codes
            else self.open_inputs(source, model, work)
        )
        folder = is_folder(self.out)
        chosen = spread(inputs.count, self.n_sample or (inputs.count if folder else _IN_ONE_FILE))
        items, tally = [inputs.item(index) for index in chosen], list[Tensor]()

        def pairs(stream: Iterator, item: Item) -> _Pairs:
            tokenizer = model.network
            if self.codes:
                yield from (
                    (None, out)
                    for out in itertools.islice(tokenizer.frame_stream(stream), item.length)
                )
                return
            frames, ahead = itertools.tee(stream)
            total = torch.zeros(2, dtype=torch.float64)
            tally.append(total)
            # zip ends with the input, and so drops the frames that only filled the last group.
            for frame, out in zip(frames, tokenizer.frame_stream(tokenizer.code_stream(ahead))):
                total += torch.tensor(
                    [len(out), psnr(out, frame).double().sum().item()], dtype=torch.float64
                )
                yield frame, out

        output = Output(
            self.out,
            [numbered(n, inputs.count, x.name) for n, x in zip(chosen, items)],
            self.format,
        )
        moving = model.network.video or any(item.length > 1 for item in items)
        if folder:
            for places, stream in inputs.batches(chosen):
                item = items[places[0]]
                outs = (out for _, out in pairs(stream, item))
                with leaving_out():
                    if inputs.batched:
                        output.add(places, next(outs))
                    else:
                        output.write(places[0], (out[0] for out in outs), item.length, item.fps)
            output.finish()
        elif dist.is_primary():
            samples = [pairs(inputs.stream(index), item) for index, item in zip(chosen, items)]
            if is_animation(self.out, moving):
                clips = [(out[0] for _, out in sample) for sample in samples]
                write_animation(self.out, clips, max(item.length for item in items), items[0].fps)
            else:
                _write_sheet(self.out, samples)

        count, decibels = sum(
            dist.all_gather(sum(tally, torch.zeros(2, dtype=torch.float64)))
        ).tolist()  # type: ignore[union-attr]
        if count:
            notice(
                f"Mean PSNR over {count:.0f} {'frames' if moving else 'images'}: {decibels / count:.2f} dB"
            )


def _write_sheet(out: str, samples: Sequence[_Pairs]) -> None:
    """A row of each clip's first frames, under a row of their inputs if there are any. Images share their rows."""
    rows = []
    for sample in counted(samples):
        with leaving_out():
            rows.append(list(itertools.islice(sample, _SHEET_FRAMES)))
    if not rows:
        raise UserError("none of the chosen samples can be read. Repair them, or raise --n_sample.")
    if all(len(row) == 1 for row in rows):
        rows = [
            [row[0] for row in rows[n : n + _SHEET_COLUMNS]]
            for n in range(0, len(rows), _SHEET_COLUMNS)
        ]
    columns, black = max(map(len, rows)), -torch.ones_like(rows[0][0][1])
    lines = [line for row in rows for line in zip(*row) if line[0] is not None]
    media.save_image(
        torch.cat([x for line in lines for x in (*line, *[black] * columns)[:columns]]),
        out,
        columns,
    )
    notice(
        f"Wrote {out}"
        + (": each row of inputs, then their reconstructions" if len(lines) > len(rows) else "")
    )
