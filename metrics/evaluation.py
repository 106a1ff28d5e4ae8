"""`Evaluation`, which opens the data for one column of evaluate.py, and what needs no model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import media
from cli.console import notice
from cli.ranks import check_same
from dataset import open_pixels
from errors import UserError
from model.precision import eval_context
from model.spec import DataSpec
from model.tokenizer import digest
from sources.data import Data, limited
from sources.options import ReadOptions
from sources.passes import check_readable

from .features import InceptionFeatures
from .inputs import (
    NoImages,
    first_size,
    recorded_crop,
    stride_of_samples,
)
from .pairs import paired
from .reference import read_reference, write_reference
from .scorer import Scorer, Scores
from .statistics import hash_dataset

# Real images are resized alike for all models, so that their scores can be compared.
RECONSTRUCTION_FILTER = "bilinear"
GENERATION_FILTER = "lanczos"
_READ = (
    "size",
    "channels",
    "frames",
    "frame_stride",
    "fps",
    "crop",
    "resample",
    "range",
    "raw_pixels",
)


@dataclass
class Evaluation:
    """What one column of evaluate.py's table is computed from."""

    path: str  # of the real data
    reading: DataSpec  # the fields that the flags or the table's protocol set
    options: ReadOptions
    features: str | None
    perceptual: str | None
    n_real: int | None
    n_sample: int | None
    seed: int
    match_classes: str | None
    device: torch.device
    batch: int | None
    workers: int
    unfinished: ExitStack  # finished batches stay on the disk until it is closed
    settings: dict[str, Any] = field(default_factory=dict)  # all that the scores depend on
    identity: Sequence[str] = ()  # and the hashes of the weights
    sampling: dict[str, Any] = field(default_factory=dict)  # keywords for `generate`
    # `generation` leaves these for the scores that come after it.
    scorer: Scorer = field(init=False)
    seeds: Sequence[int] = field(init=False)
    labels: Tensor = field(init=False)

    def spec(self, own: DataSpec, **defaults: Any) -> DataSpec:
        """How to read data: as the flags say, or else as `defaults`, or else as `own`."""
        return replace(own, **defaults).updated(**{x: getattr(self.reading, x) for x in _READ})

    def open(self, path: str, spec: DataSpec, labels: bool = False) -> Data:
        options = self.options if path == self.path else self.options.for_other_data()
        data = open_pixels(path, spec, options, None if labels else False)
        if spec.frames:
            for note in data.notes:
                notice(note)
        else:
            check_readable(data)
        check_same({path: data, "the size of the samples": spec.size})
        return data

    def score_against(self, data: Data, spec: DataSpec, **options: Any) -> Scorer:
        options |= {"device": self.device, "batch": self.batch, "workers": self.workers}
        self.scorer = Scorer(limited(data, self.n_real), self.features, **options)
        known = spec.updated(fps=data.base_spec.fps)
        self.settings |= {x: getattr(known, x) for x in _READ}
        self.settings |= {k: x for k, x in self.options._asdict().items() if x is not None}
        return self.scorer

    def make_resumable(self, *more: object) -> None:
        """From now on, finished batches are saved. A rerun with the same settings reuses them."""
        self.scorer.work.stack = self.unfinished
        self.scorer.work.job = repr((self.identity, self.settings, self.scorer.settings(), more))


def generation_scorer(
    task: Evaluation, spec: DataSpec, labels: bool = False, perceptual: str | None = "none"
) -> Scorer:
    """It takes DATA's own FID statistics if it has them."""
    options = {"generative": True, "perceptual": perceptual}
    if (reference := read_reference(task.path)) is None:
        return task.score_against(task.open(task.path, spec, labels), spec, **options)

    # As in ADM's evaluator, the file's images keep their size and its labels are not used.
    data: Data = NoImages()
    if reference.has_images:
        data = task.open(task.path, replace(spec, size=first_size(task.path, False, task.options)))
    scorer = task.score_against(data, spec, **options)
    if isinstance(scorer.features, InceptionFeatures):
        scorer.reference = reference.moments
        task.settings["reference_statistics"] = digest(reference.moments.values())
        check_same({f"the statistics in {task.path}": task.settings["reference_statistics"]})
        notice(f"FID uses the statistics in {task.path}, and the other scores its images.")
    elif reference.has_images:
        notice(f"The statistics in {task.path} are Inception's, so its images are used.")
    else:
        raise UserError(f"{task.path} holds only Inception statistics. Give --features inception.")
    return scorer


def save_statistics(task: Evaluation, out: Path | None) -> None:
    """Writes a reference batch of the real data, on the rank that has an `out`."""
    spec = task.spec(DataSpec(channels=3, crop="center", resample=GENERATION_FILTER))
    spec = spec.updated(size=spec.size or first_size(task.path, False, task.options))
    scorer = task.score_against(task.open(task.path, spec), spec)
    if not isinstance(scorer.features, InceptionFeatures):
        raise UserError("a reference batch holds Inception's statistics. Drop --features.")
    task.make_resumable()
    with eval_context(task.device):
        statistics = scorer.statistics
    if out:
        write_reference(scorer.data, statistics, out)


def two_sets(task: Evaluation, samples: str, as_pairs: bool) -> Scores:
    """Scores the images or videos at `samples`, which may be reconstructions of the real ones."""
    options = task.options.for_other_data()
    resample = RECONSTRUCTION_FILTER if as_pairs else GENERATION_FILTER
    spec = task.spec(DataSpec(channels=3, crop=recorded_crop(samples, options), resample=resample))
    if not spec.size:
        spec = replace(spec, size=(size := first_size(samples, bool(spec.frames), options)))
        notice(
            f"Images are resized to {media.format_size(size)}, the size of the first sample. "
            "--size sets another."
        )
    real = task.open(task.path, spec) if as_pairs else generation_scorer(task, spec).data
    spec = spec.updated(fps=real.base_spec.fps)
    options = options.following(spec)
    stride = spec.frame_stride and stride_of_samples(
        samples, spec.frames or 1, spec.frame_stride, options
    )
    fake = task.open(samples, replace(spec, frame_stride=stride))
    if as_pairs:
        real, fake = paired(real, fake, (spec.frames or 1) > 1, task.options.following(spec))
        task.score_against(real, spec, perceptual=task.perceptual)

    scorer = task.scorer
    fake = limited(fake, task.n_real if as_pairs else task.n_sample)
    task.settings["samples_hash"] = hash_dataset(fake, scorer.work)
    task.make_resumable()
    if as_pairs:
        return scorer.pairs(fake)
    return scorer.samples(len(fake), scorer.work.images(fake, "features of the samples"))
