"""Generation from given images or clips: image to image, inpainting and video prediction."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import media
from cli.console import leaving_out, notice, with_progress
from cli.models import LoadedModel
from cli.ranks import check_same
from dataset import open_pixels
from distributed.shares import spread
from errors import UnreadableError, UserError, as_user_error
from model.settings import Settings
from model.spec import DataSpec, Levels, match_classes
from model.tokenizer import pixels_of
from sources.base import numbered
from sources.tree import portable

from .generator import batches, new_samples
from .inputs import Batched, Inputs, WholeVideos
from .output import Job, Sample, Samples, unbatch
from .prompts import prompted, read_prompts, seed_labels, seed_names


def translate(
    model: LoadedModel,
    job: Job,
    *,
    input: str,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    prompt: Sequence[str] | None = None,
    prompts: str | None = None,
    **options: object,
) -> Samples:
    """Image to image, for a `generate` that has the keyword `input`."""
    spec = model.pixels
    if spec.source_size:
        spec = replace(spec, size=spec.source_size, frames=None)

    def run(seeds: Sequence[int], labels: Tensor, clips: Tensor, **text: object) -> Tensor:
        return model.generate(seeds, labels, input=clips.squeeze(2), **text, **options)

    inputs = _open(input, spec, job)
    texts = read_prompts(model, prompt, prompts)
    return _for_each(
        model, job, run, inputs, spec.frames or 1, seeds, n_sample, label, texts, options
    )


def vary(
    model: LoadedModel,
    job: Job,
    *,
    input: str,
    strength: float,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    prompt: Sequence[str] | None = None,
    prompts: str | None = None,
    **options: object,
) -> Samples:
    """Add noise to each input, and remove it again (SDEdit: Meng et al. 2022)."""

    def run(seeds: Sequence[int], labels: Tensor, clips: Tensor, **text: object) -> Tensor:
        given = model.encode(clips)
        return model.generate(seeds, labels, given=given, strength=strength, **text, **options)

    spec = model.pixels
    texts = read_prompts(model, prompt, prompts)
    inputs = _open(input, spec, job)
    return _for_each(
        model, job, run, inputs, spec.frames or 1, seeds, n_sample, label, texts, options
    )


def inpaint(
    model: LoadedModel,
    job: Job,
    *,
    input: str,
    mask: str,
    decoded: bool = False,
    strength: float | None = None,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    prompt: Sequence[str] | None = None,
    prompts: str | None = None,
    **options: object,
) -> Samples:
    """Regenerate every code that the white part of `mask` touches."""
    spec = model.pixels
    assert spec.size
    hole = _read_mask(mask, spec.size).to(model.device)
    options |= {} if strength is None else {"strength": strength}
    check_same({"--mask": hole.cpu().numpy().tobytes()})

    def run(seeds: Sequence[int], labels: Tensor, clips: Tensor, **text: object) -> Tensor:
        given = model.encode(_painted_over(clips, hole) if strength is None else clips)
        touched = {}
        for level, x in given.items():
            pooled = F.adaptive_max_pool2d(hole[0, 0].float(), x.shape[-2:])
            touched[level] = pooled.expand(x.shape[1], -1, -1) > 0
        out = model.generate(seeds, labels, given=given, mask=touched, **text, **options)
        return out.view_as(clips) if decoded else torch.where(hole, out.view_as(clips), clips)

    inputs = _open(input, spec, job)
    texts = read_prompts(model, prompt, prompts)
    return _for_each(
        model, job, run, inputs, spec.frames or 1, seeds, n_sample, label, texts, options
    )


def predict(
    model: LoadedModel,
    job: Job,
    *,
    input: str,
    keep_frames: int,
    frames: int | None = None,
    decoded: bool = False,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    prompt: Sequence[str] | None = None,
    prompts: str | None = None,
    **options: object,
) -> Samples:
    """Continue the first `keep_frames` of each input."""
    run = _sliding_window(model, keep_frames, frames, True, decoded, options)
    inputs = _open(input, model.pixels, job)
    texts = read_prompts(model, prompt, prompts)
    return _for_each(model, job, run, inputs, keep_frames, seeds, n_sample, label, texts, options)


def extend(
    model: LoadedModel,
    job: Job,
    *,
    frames: int,
    keep_frames: int | None = None,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    prompt: Sequence[str] | None = None,
    prompts: str | None = None,
    **options: object,
) -> Samples:
    """New clips of any length."""
    run = _sliding_window(model, keep_frames, frames, False, False, options)
    return new_samples(
        model, job, run, seeds, n_sample, label, read_prompts(model, prompt, prompts)
    )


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


def _sliding_window(
    model: LoadedModel,
    keep: int | None,
    length: int | None,
    has_input: bool,
    decoded: bool,
    options: Settings,
) -> Callable[..., Tensor]:
    """Extends clips to `length` frames, with windows that overlap by `keep` frames."""
    window = model.pixels.frames or 1
    step = model.tokenizer.network.time_compression if model.tokenizer else 1
    length = length or window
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

    def padded(start: Levels) -> dict[str, Levels]:
        """A whole window that begins with `start`, and the mask of the rest."""
        given, mask = {}, {}
        for level, x in start.items():
            given[level] = x.new_zeros(len(x), 1 + (window - 1) // step, *x.shape[2:])
            given[level][:, : x.shape[1]] = x
            is_new = torch.arange(given[level].shape[1], device=x.device) >= x.shape[1]
            mask[level] = is_new[:, None, None].expand(-1, *x.shape[-2:])
        return {"given": given, "mask": mask}

    def run(
        seeds: Sequence[int], labels: Tensor, start: Tensor | None = None, **text: object
    ) -> Tensor:
        first = model.generate(seeds, labels, **text, **options) if start is None else start
        frames = list(first.unbind(2))
        windows = math.ceil((length - len(frames)) / (window - overlap))
        for turn in with_progress(range(1, windows + 1)):
            # Encode the overlap again: a window's first frame has codes of its own.
            known = padded(model.encode(torch.stack(frames[-overlap:], 2).clamp(-1, 1)))
            clip = model.generate(seeds, labels, turn=turn, **known, **text, **options)
            frames += clip.unbind(2)[overlap:]
        if decoded and model.tokenizer:
            again = pixels_of(model.tokenizer.network, model.encode(first))
            frames[: first.shape[2]] = again.unbind(2)
        return torch.stack(frames[:length], 2)

    return run


def _open(path: str, spec: DataSpec, job: Job) -> Inputs:
    if not (spec.size and spec.channels):
        raise UserError(
            "--input needs the model's image size, which its training data did not say."
        )
    if (spec.frames or 1) == 1:
        return Batched(
            open_pixels(path, replace(spec, frames=None), job.options, None), job.context
        )
    options = job.options._replace(fps=spec.play_rate) if spec.fps else job.options
    return WholeVideos(path, spec, options, False, True, job.context)


def _for_each(
    model: LoadedModel,
    job: Job,
    run: Callable[..., Tensor],
    inputs: Inputs,
    length: int,
    seeds: Sequence[int] | None,
    count: int | None,
    label: str | None,
    prompts: list[str],
    options: Settings,
) -> Samples:
    """`run` on the first `length` frames of evenly spaced inputs, for each seed and prompt."""
    variants = seed_names(seeds) if seeds else []
    texts = list[str]()
    if prompts:
        seeds, texts, variants = prompted(prompts, seeds or [0], None)
    chosen = spread(inputs.count, count or job.default_inputs or inputs.count)
    indices = [index for index in chosen for _ in seeds or [0]]
    own = [*seeds] * len(chosen) if seeds else [0] * len(chosen)
    if not seeds and model.spec.content != "codes":
        own = chosen  # or all outputs of a diffusion model would show the same noise
    texts *= len(chosen)
    if label is None:
        labels = _input_labels(model, inputs, indices, options.get("guidance", 1) != 1)
    else:
        labels = seed_labels(label, model, indices)

    def compute(numbers: Sequence[int]) -> Iterator[Sample]:
        for part in batches(numbers, job.context):
            starts = {}
            for n in part:
                with leaving_out():
                    starts[n] = _first_frames(inputs, indices[n], length)
            if part := list(starts):
                text = {"prompt": [texts[n] for n in part]} if texts else {}
                out = run(
                    [own[n] for n in part], labels[part], torch.cat([*starts.values()]), **text
                )
                yield from unbatch(part, out, model.spec.play_rate)

    suffixes = itertools.cycle([f"_{name}" for name in variants] or [""])
    names = [numbered(n, inputs.count, inputs.item(n).name) + next(suffixes) for n in indices]
    return Samples(names, compute, len(variants) or None, captions=texts)


def _first_frames(inputs: Inputs, index: int, count: int) -> Tensor:
    """[1, C, T, H, W]."""
    frames = list(itertools.islice(inputs.stream(index), count))
    if len(frames) < count:
        name = inputs.item(index).name
        raise UnreadableError(f"{name} has {len(frames)} of the {count} frames that are needed")
    return torch.stack(frames, 2)


def _input_labels(model: LoadedModel, inputs: Inputs, indices: list[int], guided: bool) -> Tensor:
    """Each input's class, matched by name, or -1 for none."""
    known = model.spec.classes
    own = [inputs.item(index).label for index in indices]
    if isinstance(own[0], list) and len(own[0]) == len(known):
        return torch.tensor(own)
    # As in `--input cat/1.png`, a folder above the inputs may name their class.
    folders = Path(portable(os.path.abspath(inputs.path))).parts[:-3:-1]
    fallback = next((known.index(name) for name in folders if name in known), -1)
    numbers = dict(enumerate(match_classes(inputs.classes, known, "name")))
    found = [numbers.get(x) if type(x) is int else None for x in own]
    labels = torch.tensor([fallback if number is None else number for number in found])
    if known and (labels < 0).any():
        if guided or not (model.spec.label_dropout or model.file.upstream):
            raise UserError(
                f"the class of some of --input {inputs.path} is not known. Give --label."
            )
        notice("Inputs outside a folder named after a class get no label. --label gives one.")
    return labels if known else torch.zeros_like(labels)
