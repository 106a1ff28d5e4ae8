"""A transformer's completions: a clip continued, to any length, or an image's masked part filled in."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import distributed as dist
import media
from checkpoints import LoadedModel
from dataset import Pictures
from errors import UnreadableError, UserError, as_user_error
from model import Transformer
from model.tokenizer import codes_of, pixels_of
from runtime.console import counted, leaving_out, notice
from runtime.evaluation import EvalContext, spread
from sources.base import numbered
from sources.tree import portable
from training import flags

from .draw import Seeded, seed_stems
from .inputs import Batched, Inputs, WholeVideos, fit_for
from .output import Output, is_folder, keep_apart
from .reconstruct import Given
from .way import flag


@dataclass(kw_only=True)
class Complete(Given, Seeded):
    """A transformer's completions of --input, and its long clips."""

    title = "a transformer's completions"

    keep_frames: int | None = flag(
        "continue each clip from this many of its first frames", type=flags.samples
    )
    frames: int | None = flag(
        "the length of a clip; past the trained one a window slides", type=flags.samples
    )
    mask: str | None = flag("masked: fill in what is white in this image", metavar="FILE")
    decoded: bool = flag(
        "show the given part as the tokenizer renders it", False, action="store_true"
    )

    def suits(self, model: LoadedModel) -> bool:
        return isinstance(model.network, Transformer) and bool(
            self.input or self.frames or self.keep_frames or self.mask
        )

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        yield from super().idle(model)
        config = model.network.config
        yield "keep_frames frames", config.frames == 1, f"to {model}, which draws single images"
        yield (
            "mask",
            config.objective == "ar",
            f"to {model}, which only goes forward. Train with --objective masked",
        )
        yield "keep_frames frames", self.mask, "with --mask"
        yield "mask decoded", not self.input, "without --input"

    def run(self, model: LoadedModel, work: EvalContext) -> None:
        assert model.tokenizer
        step, made = model.tokenizer.network.time_compression, model.codes_from or {}
        window = 1 + (model.network.config.frames - 1) * step
        keep, length = (
            self.keep_frames or 1 + (window - 1) // step // 2 * step,
            self.frames or window,
        )
        keep = keep if self.keep_frames else min(keep, window - step)
        if self.input and not (self.mask or self.keep_frames):
            raise UserError(
                "--input needs --keep_frames N to continue a clip, or --mask FILE to fill in an image."
            )
        if self.keep_frames and ((keep - 1) % step or (keep >= length and self.input)):
            fitting = ", ".join(map(str, range(1, length, step)[:8]))
            raise UserError(
                f"--keep_frames {keep} must be the first frame and whole groups of {step}, and fewer than the clip's "
                f"{length} frames. Try {fitting}, or give more --frames."
            )
        if keep >= window and not self.input:
            raise UserError(
                f"--keep_frames {keep} must be fewer than the {window} frames of the window that slides."
            )
        hole = self._read_mask(model.tokenizer).to(work.device) if self.mask else None

        inputs, seeds = None, self.chosen_seeds(16) if not self.input else self.seeds or [0]
        places, stems = [0], seed_stems(seeds)
        if self.input:
            keep_apart(self.out, self.input)
            fit = fit_for(model.tokenizer)
            inputs = (
                WholeVideos(
                    self.input, fit | {"stride": made.get("frame_stride", 1)}, False, True, work
                )
                if window > 1
                else Batched(Pictures(self.input, **fit, labels=None), work)
            )
            places = spread(
                inputs.count, self.n_sample or (inputs.count if is_folder(self.out) else 16)
            )
            names = [numbered(place, inputs.count, inputs.item(place).name) for place in places]
            stems = [f"{name}_{stem}" if self.seeds else name for name in names for stem in stems]
        samples = list(itertools.product(places, seeds))
        labels = self._labels(model, inputs, samples)

        output = Output(self.out, stems, self.format, self.fps or made.get("fps", 25))
        for part in work.deal(
            len(samples),
            "samples",
            min(work.batch, math.ceil(len(samples) / dist.get_world_size())),
        ):
            starts = {
                n: _first_frames(inputs, samples[n][0], window if self.mask else keep) for n in part
            }
            if own := [n for n in part if inputs is None or starts[n] is not None]:
                start = torch.cat([x for x in starts.values() if x is not None]) if inputs else None
                chosen = [samples[n][1] for n in own], labels[own]
                if hole is not None and start is not None:
                    output.add(own, self._fill(model, *chosen, start, hole))
                else:
                    output.add(
                        own, self._extend(model, *chosen, start, min(keep, window - step), length)
                    )
        output.finish(self.columns or (len(seeds) if inputs and self.seeds else None))

    def _labels(
        self, model: LoadedModel, inputs: Inputs | None, samples: list[tuple[int, int]]
    ) -> Tensor:
        """An input's class is that of its folder, if the model knows that name. Otherwise it is drawn with none."""
        if inputs is None or self.label is not None:
            return self.labels(model, [seed for _, seed in samples])
        known = {name: number for number, name in enumerate(model.classes)}
        own: list[Any] = [inputs.item(place).label for place, _ in samples]
        if isinstance(own[0], list) and len(own[0]) == len(known):
            return torch.tensor(own)
        folders = Path(portable(os.path.abspath(self.input or ""))).parts[
            :-3:-1
        ]  # as in `--input data/cat/1.png`
        usual = next((known[name] for name in folders if name in known), -1)
        labels = torch.tensor(
            [
                known.get(inputs.classes[x], usual) if inputs.classes and type(x) is int else usual
                for x in own
            ]
        )
        if known and (labels < 0).any():
            if self.guidance not in (None, 1) or model.file["flags"].get("label_dropout") == 0:
                raise UserError(
                    f"the class of some of --input {self.input} is not known, and is needed. Give --label."
                )
            notice(
                "An input that is in no folder named after a class is completed with no label. --label gives one."
            )
        return labels

    def _read_mask(self, tokenizer: LoadedModel) -> Tensor:
        """[1, 1, 1, H, W], true where it is white."""
        try:
            with as_user_error(f"--mask {self.mask}"):
                hole = media.to_tensor(media.decode(Path(self.mask or "").read_bytes(), 1)) > 127
        except OSError as error:
            raise UserError(f"cannot read --mask {self.mask}: {error.strerror}") from error
        if (size := tuple(hole.shape[1:])) != (wanted := tuple(tokenizer.network.config.size)):
            sizes = [media.format_size((height, width)) for height, width in (size, wanted)]
            raise UserError(
                f"--mask {self.mask} has the size {sizes[0]}, and the model's is {sizes[1]}. Resize it."
            )
        if not hole.any():
            raise UserError(
                f"--mask {self.mask} has no white part, so there is nothing to fill in."
            )
        return hole[None, None]

    def _fill(
        self, model: LoadedModel, seeds: Sequence[int], labels: Tensor, clip: Tensor, hole: Tensor
    ) -> Tensor:
        """Every code that the hole touches is drawn again. The others must not see what was in it."""
        assert model.tokenizer
        given = codes_of(model.tokenizer.network, _smeared(clip, hole))
        for level, codes in given.items():
            touched = F.adaptive_max_pool2d(hole[0].float(), codes.shape[-2:]) > 0
            given[level] = codes.masked_fill(touched, -1)
        out = model.draw(seeds, labels, **self.options(model), given=given).view_as(clip)
        return out if self.decoded else torch.where(hole, out, clip)

    def _extend(
        self,
        model: LoadedModel,
        seeds: Sequence[int],
        labels: Tensor,
        start: Tensor | None,
        context: int,
        length: int,
    ) -> Tensor:
        """Each window begins with the last frames so far, coded afresh, since a first frame has codes of its own."""
        assert model.tokenizer
        tokenizer, config, options = (
            model.tokenizer.network,
            model.network.config,
            self.options(model),
        )
        frames = list((model.draw(seeds, labels, **options) if start is None else start).unbind(2))
        new = (
            (config.frames - 1) * tokenizer.time_compression + 1 - context
        )  # frames from each window
        for turn in counted(range(1, 1 + math.ceil((length - len(frames)) / new))):
            codes = codes_of(tokenizer, torch.stack(frames[-context:], 2).clamp(-1, 1))
            given = {
                k: F.pad(x, (0, 0, 0, 0, 0, config.frames - x.shape[1]), value=-1)
                for k, x in codes.items()
            }
            drawn = model.draw(seeds, labels, **options, given=given, turn=turn).unbind(2)
            frames += drawn[context:]
        if self.decoded and start is not None:
            frames[: start.shape[2]] = pixels_of(tokenizer, codes_of(tokenizer, start)).unbind(2)
        return torch.stack(frames[:length], 2)


def _first_frames(inputs: Inputs | None, place: int, count: int) -> Tensor | None:
    """[1, C, T, H, W], or None if it cannot be read."""
    with leaving_out():
        if inputs is not None:
            if len(frames := list(itertools.islice(inputs.stream(place), count))) < count:
                raise UnreadableError(
                    f"{inputs.item(place).name} has {len(frames)} of the {count} frames to be given"
                )
            return torch.stack(frames, 2)
    return None


def _smeared(clip: Tensor, hole: Tensor) -> Tensor:
    """The hole is painted with the mean of the nearest pixels outside it."""
    weight = (~hole).float()
    clip = clip * weight
    while weight.any() and not weight.all():
        sums, counts = (F.avg_pool3d(F.pad(x, (1, 1, 1, 1)), (1, 3, 3), 1) for x in (clip, weight))
        clip = torch.where(weight > 0, clip, sums / counts.clamp(min=1e-9))
        weight = (counts > 0).float()
    return clip
