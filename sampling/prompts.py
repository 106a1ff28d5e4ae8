"""Prompts for a transformer that takes text: reading them, and pairing them with seeds."""

import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from checkpoints import LoadedModel
from errors import UserError
from sources.captions import report_losses

from .generator import seed_names


class Prompted(NamedTuple):
    """One entry in each field for each sample."""

    seeds: list[int]
    labels: Tensor  # the prompts' tokens
    captions: list[str]
    names: list[str]


def read_prompts(typed: Sequence[str] | None, path: str | None) -> list[str]:
    """Those of --prompt, and then the lines of --prompts that are not blank."""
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
    if not (prompts := prompts + [line.strip() for line in lines if line.strip()]):
        raise UserError(
            "this model takes text. Give --prompt TEXT, or --prompts FILE with one on each line."
        )
    return prompts


def prompted(
    model: LoadedModel, prompts: list[str], seeds: Sequence[int] | None, count: int | None
) -> Prompted:
    """Each prompt with each of `seeds`, or else `count` samples that each have their own seed."""
    if seeds:
        pairs = list(itertools.product(range(len(prompts)), seeds))
    elif (count := count or math.ceil(16 / len(prompts)) * len(prompts)) < len(prompts):
        raise UserError(f"--n_sample {count} is fewer than the {len(prompts)} prompts. Raise it.")
    else:
        pairs = [(seed * len(prompts) // count, seed) for seed in range(count)]
    tokens, (numbers, own) = model.network.text_encoder.tokens, map(list, zip(*pairs))
    report_losses(tokens.losses(prompts), len(prompts), "prompts", tokens.length)
    names = [f"{number:06d}_{name}" for number, name in zip(numbers, seed_names(own))]
    return Prompted(own, tokens(prompts)[numbers], [prompts[n] for n in numbers], names)
