"""New samples from seeds, by any network that has a `generate` method."""

import inspect
import math
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

import distributed as dist
from checkpoints import LoadedModel, is_numbered
from errors import UserError
from runtime.console import notice, some
from runtime.evaluation import EvalContext
from training import flags

from .output import Output, is_folder
from .way import Way, flag


@dataclass(kw_only=True)
class Options:
    """How a generator draws.

    Each goes to the argument of its name in the network's `generate`, and is refused where there is none.
    """

    truncation: float | None = flag(
        "GAN: 1, the default, leaves w alone; 0 is the mean image",
        names=("--truncation", "--trunc"),
        type=flags.real,
    )
    temperature: float | None = flag(
        "0 takes the likeliest code (default: 1; masked: 0.8)", names=["--temp"], type=flags.weight
    )
    top_k: int | None = flag("draw among this many likeliest codes; 0 for all", type=flags.natural)
    top_p: float | None = flag(
        "draw among the likeliest codes that reach this probability", type=flags.fraction
    )
    guidance: float | None = flag(
        "transformer: how hard to follow the label; 1, the default, is none", type=flags.weight
    )
    steps: int | None = flag(
        "masked transformer: of decoding (default: twice the root of its codes)", type=flags.samples
    )

    def options(self, model: LoadedModel) -> dict[str, Any]:
        """Those that the network takes, with its own defaults where no flag is given."""
        taken, chosen = inspect.signature(model.network.generate).parameters, {}
        if self.guidance not in (None, 1) and model.file["flags"].get("label_dropout") == 0:
            raise UserError(
                f"--guidance needs a model that has seen samples with no label: {model} has --label_dropout 0."
            )
        for own in fields(Options):
            if (value := getattr(self, own.name)) is not None and own.name not in taken:
                name = (own.metadata["names"] or [f"--{own.name}"])[0]
                raise UserError(f"{name} does not apply to {model}. Drop it.")
            if own.name in taken:
                chosen[own.name] = taken[own.name].default if value is None else value
        return chosen


@dataclass(kw_only=True)
class Seeded(Options, Way):
    """New samples."""

    seeds: list[int] | None = flag(
        "one for each sample, as in 0-7,85 (default: from 0 up)", type=flags.ranges
    )
    label: str | None = flag(
        "a class by name or number, or a vector as in 4,20 (default: each in turn)",
        names=("--label", "--class"),
    )
    columns: int | None = flag(
        "of the grid, if OUT is one file (default: a square)", type=flags.samples
    )
    fps: float | None = flag(
        "frames a second of an animation (default: as in the data, or 25)", type=flags.fps
    )

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        yield "columns", is_folder(self.out), f"to a folder, which {self.out} is"

    def chosen_seeds(self, default_count: int) -> Sequence[int]:
        if self.seeds and self.n_sample:
            raise UserError("--seeds and --n_sample both say how many samples. Give one.")
        return self.seeds or range(self.n_sample or default_count)

    def labels(self, model: LoadedModel, seeds: Sequence[int]) -> Tensor:
        if (label := choose_label(self.label, model)) is not None:
            return torch.tensor([label] * len(seeds))
        if model.classes:
            notice("No --label, so the seeds take turns at the labels that the data held.")
        return model.usual_labels(seeds)


@dataclass(kw_only=True)
class Draw(Seeded):
    title = "new samples"

    def suits(self, model: LoadedModel) -> bool:
        return hasattr(model.network, "generate")

    def run(self, model: LoadedModel, work: EvalContext) -> None:
        options, seeds = (
            self.options(model),
            self.chosen_seeds(work.batch if model.file["kind"] == "priors" else 16),
        )
        labels = self.labels(model, seeds)
        output = Output(
            self.out,
            seed_stems(seeds),
            self.format,
            self.fps or (model.codes_from or {}).get("fps", 25),
        )
        for part in work.deal(
            len(seeds), "samples", min(work.batch, math.ceil(len(seeds) / dist.get_world_size()))
        ):
            output.add(
                part,
                model.draw(
                    seeds[part.start : part.stop], labels[part.start : part.stop], **options
                ),
            )
        output.finish(self.columns)


def seed_stems(seeds: Sequence[int]) -> list[str]:
    """File names that sort by seed."""
    digits = max(6, len(str(max(seeds))))
    return [f"seed{seed:0{digits}d}" for seed in seeds]


def choose_label(label: str | None, model: LoadedModel) -> int | list[float] | None:
    """`--label` as a number or a vector. A class's name comes before a number that looks the same."""
    names, path, data = model.classes, model.file["path"], model.file.get("data", {})
    if label is None:
        return None
    if not names:
        raise UserError(f"--label {label}: {path} was trained without labels. Drop the flag.")
    name, used = unicodedata.normalize("NFC", label), data.get("used") or range(len(names))
    if (name not in names and "," in label) or data.get("vectors"):
        with suppress(ValueError):
            if len(vector := [float(x) for x in label.split(",")]) == len(names) and all(
                map(math.isfinite, vector)
            ):
                return vector
    if vectors := data.get("vectors"):
        example = ",".join(f"{x:g}" for x in vectors[0])
        raise UserError(
            f"--label {label}: {path} takes a vector of {len(names)} numbers, as in --label={example}"
        )
    number = names.index(name) if name in names else int(label) if label.isdecimal() else -1
    if number in used:
        return number
    numbers = f"0 to {len(names) - 1}" if len(used) == len(names) else some(used)
    named = "" if is_numbered(names) else f", or {some([names[n] for n in used])}"
    raise UserError(f"--label {label} is not a class that {path} has seen. Give {numbers}{named}.")
