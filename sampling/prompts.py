"""The conditions of new samples: a label or a prompt for each seed."""

import itertools
import json
import math
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cli.console import notice, some
from cli.model_flags import load_text_encoder
from cli.models import LoadedModel
from errors import UserError
from model.spec import class_numbers

GRID_SAMPLES = 16  # the default number


class Prompted(NamedTuple):
    """One entry in each field for each sample."""

    seeds: list[int]
    prompts: list[str]
    names: list[str]


def seed_names(seeds: Sequence[int]) -> list[str]:
    """File names that sort by seed."""
    digits = max(6, len(str(max(seeds))))
    return [f"seed{seed:0{digits}d}" for seed in seeds]


def read_prompts(model: LoadedModel, typed: Sequence[str] | None, path: str | None) -> list[str]:
    """Those of --prompt, and then the lines of --prompts that are not blank."""
    if not (typed or path or model.spec.text_encoder):
        return []
    prompts = [text.strip() for text in typed or ()]
    if not all(prompts):
        raise UserError("--prompt is empty. For samples without text, give any with --guidance 0.")
    try:
        data = Path(path).read_bytes() if path else b""
        lines = data.decode(json.detect_encoding(data)).replace("\r", "\n").split("\n")
        "".join(prompts).encode()  # a shell may pass bytes that are no text
    except OSError as error:
        raise UserError(f"cannot read --prompts {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UserError(f"the prompts are not UTF-8 text ({error}). Convert them.") from error
    prompts += [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise UserError(
            "this model takes text. Give --prompt TEXT, or --prompts FILE with one on each line."
        )
    if text := load_text_encoder(model):
        for line in text.tokens.warnings(
            text.tokens.losses(prompts), f"of {len(prompts):,} prompts"
        ):
            notice(line)
    return prompts


def prompted(prompts: list[str], seeds: Sequence[int] | None, count: int | None) -> Prompted:
    """Each prompt with each of `seeds`, or else `count` samples that each have their own seed."""
    count = count or math.ceil(GRID_SAMPLES / len(prompts)) * len(prompts)
    if seeds:
        pairs = list(itertools.product(range(len(prompts)), seeds))
    elif count < len(prompts):
        raise UserError(f"--n_sample {count} is fewer than the {len(prompts)} prompts. Raise it.")
    else:
        pairs = [(seed * len(prompts) // count, seed) for seed in range(count)]
    numbers, own = map(list, zip(*pairs))
    names = [f"{number:06d}_{name}" for number, name in zip(numbers, seed_names(own))]
    return Prompted(own, [prompts[n] for n in numbers], names)


def seed_labels(label: str | None, model: LoadedModel, seeds: Sequence[int]) -> Tensor:
    """A label for each seed: the one that `--label` gives, or else each class in turn."""
    if label is not None:
        return torch.tensor([parse_label(label, model)] * len(seeds))
    if model.spec.classes:
        notice("No --label, so the seeds cycle through the labels of the training data.")
    return model.default_labels(seeds)


def parse_label(label: str, model: LoadedModel) -> int | list[float]:
    """`--label` as a class number or a vector. A class name wins over a number that looks alike."""
    spec = model.spec
    path = model.file.path
    if not (names := spec.classes):
        raise UserError(f"--label {label}: {path} was trained without labels. Drop the flag.")
    name = unicodedata.normalize("NFC", label)
    if (name not in names and "," in label) or spec.vectors:
        with suppress(ValueError):
            vector = [float(x) for x in label.split(",")]
            if len(vector) == len(names) and all(map(math.isfinite, vector)):
                return vector
    if spec.vectors:
        example = ",".join(f"{x:g}" for x in model.file.data.get("vectors", [[0] * len(names)])[0])
        raise UserError(
            f"--label {label}: {path} takes a vector of {len(names)} numbers, "
            f"as in --label={example}"
        )
    used = spec.used or range(len(names))
    if name in names and names.index(name) in used:
        return names.index(name)
    if name not in names and label.isdecimal() and int(label) in used:
        return int(label)
    numbers = f"0 to {len(names) - 1}" if len(used) == len(names) else some(used)
    named = "" if names == class_numbers(len(names)) else f", or {some([names[n] for n in used])}"
    raise UserError(f"--label {label} is not a class that {path} has seen. Give {numbers}{named}.")
