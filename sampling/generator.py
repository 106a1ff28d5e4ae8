"""New samples from seeds, for any network that has a `generate` method."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

import distributed as dist
from cli.models import LoadedModel
from errors import UserError
from sources.passes import EvalContext

from .output import Job, Sample, Samples, unbatch
from .prompts import GRID_SAMPLES, prompted, read_prompts, seed_labels, seed_names


def generate(
    model: LoadedModel,
    job: Job,
    *,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    prompt: Sequence[str] | None = None,
    prompts: str | None = None,
    **options: object,
) -> Samples:
    run = partial(model.generate, **options)
    return new_samples(
        model, job, run, seeds, n_sample, label, read_prompts(model, prompt, prompts)
    )


def one_prior(model: LoadedModel, job: Job) -> Samples:
    raise UserError(f"{model.file.path} is one prior. Give both, as --top and --bottom.")


def both_priors(
    model: LoadedModel,
    job: Job,
    *,
    seeds: Sequence[int] | None = None,
    n_sample: int | None = None,
    label: str | None = None,
    **options: object,
) -> Samples:
    """As in rosinality's sample.py, --batch is also the default number of samples."""
    count = n_sample if seeds else n_sample or job.context.batch
    return new_samples(model, job, partial(model.generate, **options), seeds, count, label, [])


def seeds_or_count(seeds: Sequence[int] | None, count: int | None, default: int) -> Sequence[int]:
    if seeds and count:
        raise UserError("--n_sample does not apply with --seeds, which says how many. Drop it.")
    return seeds or range(count or default)


def new_samples(
    model: LoadedModel,
    job: Job,
    run: Callable[..., Tensor],
    seeds: Sequence[int] | None,
    count: int | None,
    label: str | None,
    prompts: list[str],
) -> Samples:
    """`run(seeds, labels)` makes a batch of images or clips. With prompts it also gets `prompt`."""
    if model.spec.source_size:
        raise UserError(f"{model} generates from a source image. Give --input DATA.")
    own = seeds_or_count(seeds, count, GRID_SAMPLES)
    names = seed_names(own)
    texts = list[str]()
    if prompts:
        own, texts, names = prompted(prompts, seeds, count)
    labels = seed_labels(label, model, own)

    def compute(numbers: Sequence[int]) -> Iterator[Sample]:
        for part in batches(numbers, job.context):
            text = {"prompt": [texts[n] for n in part]} if texts else {}
            out = run([own[n] for n in part], labels[part], **text)
            yield from unbatch(part, out, model.spec.play_rate)

    samples = Samples(names, compute, captions=texts, labels=labels if model.spec.classes else None)
    if len(own) > len(prompts) > 1 and len(own) % len(prompts) == 0:
        samples.columns = len(own) // len(prompts)  # a row for each prompt
    return samples


def batches(numbers: Sequence[int], context: EvalContext, cost: int = 1) -> Iterator[list[int]]:
    """This rank's share of `numbers`, in batches small enough that no rank is left idle.

    One number takes up `cost` places in a batch.
    """
    size = min(context.batch // cost, math.ceil(len(numbers) / dist.get_world_size()))
    for part in context.deal(len(numbers), "samples", max(1, size)):
        yield [numbers[n] for n in part]
