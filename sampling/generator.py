"""New samples from seeds and labels, for any network that has a `generate` method."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

import distributed as dist
from checkpoints import LoadedModel, is_numbered
from errors import UserError
from runtime.console import notice, some
from runtime.evaluation import EvalContext

from .output import Sample, Samples, unbatch


def generate(
    run: Callable[[Sequence[int], Tensor], Tensor],
    seeds: Sequence[int],
    labels: Tensor,
    context: EvalContext,
    fps: float = 25,
) -> Samples:
    """A sample for each seed. `run` turns a batch of seeds and labels into images or clips."""

    def compute(numbers: Sequence[int]) -> Iterator[Sample]:
        for part in batches(numbers, context):
            yield from unbatch(part, run([seeds[n] for n in part], labels[part]), fps)

    return Samples(seed_names(seeds), compute)


def batches(numbers: Sequence[int], context: EvalContext, cost: int = 1) -> Iterator[list[int]]:
    """This rank's share of `numbers`, in batches small enough that no rank is left idle.

    One number takes up `cost` places in a batch.
    """
    size = min(context.batch // cost, math.ceil(len(numbers) / dist.get_world_size()))
    for part in context.deal(len(numbers), "samples", max(1, size)):
        yield [numbers[n] for n in part]


def seed_names(seeds: Sequence[int]) -> list[str]:
    """File names that sort by seed."""
    digits = max(6, len(str(max(seeds))))
    return [f"seed{seed:0{digits}d}" for seed in seeds]


def seed_labels(label: str | None, model: LoadedModel, seeds: Sequence[int]) -> Tensor:
    """A label for each seed: the one that `--label` gives, or else each class in turn."""
    if label is not None:
        return torch.tensor([parse_label(label, model)] * len(seeds))
    if model.classes:
        notice("No --label, so the seeds cycle through the labels of the training data.")
    return model.usual_labels(seeds)


def parse_label(label: str, model: LoadedModel) -> int | list[float]:
    """`--label` as a class number or a vector. A class name wins over a number that looks alike."""
    names, path, data = model.classes, model.file["path"], model.file.get("data", {})
    if not names:
        raise UserError(f"--label {label}: {path} was trained without labels. Drop the flag.")
    name = unicodedata.normalize("NFC", label)
    if (name not in names and "," in label) or data.get("vectors"):
        with suppress(ValueError):
            vector = [float(x) for x in label.split(",")]
            if len(vector) == len(names) and all(map(math.isfinite, vector)):
                return vector
    if vectors := data.get("vectors"):
        example = ",".join(f"{x:g}" for x in vectors[0])
        raise UserError(
            f"--label {label}: {path} takes a vector of {len(names)} numbers, "
            f"as in --label={example}"
        )
    used = data.get("used") or range(len(names))
    number = names.index(name) if name in names else int(label) if label.isdecimal() else -1
    if number in used:
        return number
    numbers = f"0 to {len(names) - 1}" if len(used) == len(names) else some(used)
    named = "" if is_numbered(names) else f", or {some([names[n] for n in used])}"
    raise UserError(f"--label {label} is not a class that {path} has seen. Give {numbers}{named}.")
