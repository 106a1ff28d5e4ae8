"""A transformer's inpainting, video prediction, and clips longer than it was trained on."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import media
from checkpoints import LoadedModel
from dataset import Pictures
from errors import UnreadableError, UserError, as_user_error
from model.tokenizer import codes_of, pixels_of
from runtime.console import counted, leaving_out, notice
from runtime.evaluation import EvalContext, spread
from sources.base import numbered
from sources.tree import portable
from training.nodes import check_same

from .generator import batches, seed_labels, seed_names
from .inputs import Batched, Inputs, WholeVideos
from .output import Sample, Samples, unbatch
from .prompts import Prompted


class Task(NamedTuple):
    """Inpainting or video prediction, ready to run on a batch."""

    given_frames: int  # how many it takes from each input
    run: Callable[..., Tensor]  # (seeds, labels, those frames) -> clips


def window_length(model: LoadedModel) -> int:
    """How many frames the transformer generates at once."""
    assert model.tokenizer
    return 1 + (model.network.config.frames - 1) * model.tokenizer.network.time_compression


def inpainting(model: LoadedModel, mask: str, decoded: bool, options: dict[str, Any]) -> Task:
    """Regenerate every code that the white part of `mask` touches."""
    assert model.tokenizer
    if model.network.config.objective == "ar":
        raise UserError(
            f"--mask does not apply to {model}, which is autoregressive. "
            "Train with --objective masked."
        )
    tokenizer = model.tokenizer.network
    hole = _read_mask(mask, tuple(tokenizer.config.size)).to(model.device)
    check_same({"--mask": hole.cpu().numpy().tobytes()})

    def run(seeds: Sequence[int], labels: Tensor, clip: Tensor) -> Tensor:
        given = codes_of(tokenizer, _painted_over(clip, hole))
        for level, codes in given.items():
            touched = F.adaptive_max_pool2d(hole[0].float(), codes.shape[-2:]) > 0
            given[level] = codes.masked_fill(touched, -1)
        out = model.generate(seeds, labels, **options, given=given).view_as(clip)
        return out if decoded else torch.where(hole, out, clip)

    return Task(window_length(model), run)


def _read_mask(path: str, size: tuple[int, int]) -> Tensor:
    """[1, 1, 1, H, W], true where the image is white or erased."""
    try:
        with as_user_error(f"--mask {path}"):
            hole = media.read_mask(Path(path).read_bytes())
    except OSError as error:
        raise UserError(f"cannot read --mask {path}: {error.strerror}") from error
    if (own := (hole.shape[0], hole.shape[1])) != size:
        raise UserError(
            f"--mask {path} has the size {media.format_size(own)}, and the model's "
            f"is {media.format_size(size)}. Resize it."
        )
    if not hole.any():
        raise UserError(f"--mask {path} has no white part, so there is nothing to inpaint.")
    return hole[None, None, None]


def _painted_over(clip: Tensor, hole: Tensor) -> Tensor:
    """Fill the hole from the pixels around it, so that its content cannot leak into kept codes."""
    known = (~hole).float()
    clip = clip * known
    while known.any() and not known.all():
        sums, counts = (F.avg_pool3d(F.pad(x, (1, 1, 1, 1)), (1, 3, 3), 1) for x in (clip, known))
        clip = torch.where(known > 0, clip, sums / counts.clamp(min=1e-9))
        known = (counts > 0).float()
    return clip


def prediction(
    model: LoadedModel,
    keep: int | None,
    length: int | None,
    has_input: bool,
    decoded: bool,
    options: dict[str, Any],
) -> Task:
    """Extend clips to `length` frames with a sliding window that overlaps by `keep` frames."""
    assert model.tokenizer
    tokenizer, window = model.tokenizer.network, window_length(model)
    step, length = tokenizer.time_compression, length or window
    if window == 1:
        raise UserError(
            f"--keep_frames and --frames do not apply to {model}, which generates single images."
        )
    if keep and ((keep - 1) % step or (keep >= length and has_input)):
        fitting = ", ".join(map(str, range(1, length, step)[:8]))
        raise UserError(
            f"--keep_frames {keep} must be 1 plus a multiple of {step}, and fewer than the clip's "
            f"{length} frames. Try {fitting}, or give more --frames."
        )
    if keep and keep >= window and not has_input:
        raise UserError(f"--keep_frames {keep} must be fewer than the model's {window} frames.")
    overlap = min(keep or 1 + (window - 1) // step // 2 * step, window - step)

    def run(seeds: Sequence[int], labels: Tensor, start: Tensor | None = None) -> Tensor:
        first = model.generate(seeds, labels, **options) if start is None else start
        frames = list(first.unbind(2))
        windows = math.ceil((length - len(frames)) / (window - overlap))
        for turn in counted(range(1, windows + 1)):
            # Encode the overlap again: a window's first frame has codes of its own.
            codes = codes_of(tokenizer, torch.stack(frames[-overlap:], 2).clamp(-1, 1))
            given = {
                level: F.pad(x, (0, 0, 0, 0, 0, model.network.config.frames - x.shape[1]), value=-1)
                for level, x in codes.items()
            }
            clip = model.generate(seeds, labels, **options, given=given, turn=turn)
            frames += clip.unbind(2)[overlap:]
        if decoded:
            frames[: first.shape[2]] = pixels_of(tokenizer, codes_of(tokenizer, first)).unbind(2)
        return torch.stack(frames[:length], 2)

    return Task(keep or 0, run)


def complete(
    model: LoadedModel,
    task: Task,
    path: str,
    fit: dict[str, Any],
    count: int | None,
    seeds: Sequence[int] | None,
    label: str | None,
    guided: bool,
    context: EvalContext,
    fps: float,
    prompts: Prompted | None = None,
) -> Samples:
    """Run `task` on up to `count` evenly spaced inputs, once for each seed or prompt."""
    seeds = prompts.seeds if prompts else seeds
    if window_length(model) > 1:
        if rate := (model.codes_from or {}).get("fps"):  # it includes the codes' --frame_stride
            fit = fit | {"options": fit["options"]._replace(fps=rate)}
        inputs: Inputs = WholeVideos(path, fit, False, True, context)
    else:
        inputs = Batched(Pictures(path, **fit, labels=None), context)
    pairs = list(itertools.product(spread(inputs.count, count or inputs.count), seeds or [0]))
    repeats = len(pairs) // len(seeds or [0])
    if prompts:
        labels = prompts.labels.repeat(repeats, 1)
    elif label is None:
        labels = _input_labels(model, inputs, path, [index for index, _ in pairs], guided)
    else:
        labels = seed_labels(label, model, range(len(pairs)))

    def compute(numbers: Sequence[int]) -> Iterator[Sample]:
        for part in batches(numbers, context):
            starts = {}
            for n in part:
                with leaving_out():
                    starts[n] = _first_frames(inputs, pairs[n][0], task.given_frames)
            if own := list(starts):
                out = task.run(
                    [pairs[n][1] for n in own], labels[own], torch.cat([*starts.values()])
                )
                yield from unbatch(own, out, fps)

    variants = prompts.names if prompts else seed_names(seeds) if seeds else []
    suffixes = itertools.cycle([f"_{name}" for name in variants] or [""])
    names = [numbered(n, inputs.count, inputs.item(n).name) + next(suffixes) for n, _ in pairs]
    captions = prompts.captions * repeats if prompts else []
    return Samples(names, compute, len(variants) or None, captions=captions)


def _first_frames(inputs: Inputs, index: int, count: int) -> Tensor:
    """[1, C, T, H, W]."""
    frames = list(itertools.islice(inputs.stream(index), count))
    if len(frames) < count:
        name = inputs.item(index).name
        raise UnreadableError(f"{name} has {len(frames)} of the {count} frames that are needed")
    return torch.stack(frames, 2)


def _input_labels(
    model: LoadedModel, inputs: Inputs, path: str, indices: list[int], guided: bool
) -> Tensor:
    """Each input's class, matched by name, or -1 for none."""
    known = {name: number for number, name in enumerate(model.classes)}
    own: list[Any] = [inputs.item(index).label for index in indices]
    if isinstance(own[0], list) and len(own[0]) == len(known):
        return torch.tensor(own)
    folders = Path(portable(os.path.abspath(path))).parts[:-3:-1]  # as in `--input cat/1.png`
    fallback = next((known[name] for name in folders if name in known), -1)
    names = [inputs.classes[x] if inputs.classes and type(x) is int else "" for x in own]
    labels = torch.tensor([known.get(name, fallback) for name in names])
    if known and (labels < 0).any():
        if guided or model.file["flags"].get("label_dropout") == 0:
            raise UserError(f"the class of some of --input {path} is not known. Give --label.")
        notice("Inputs outside a folder named after a class get no label. --label gives one.")
    return labels
