"""The scores of a model. Each is a function of an `Evaluation`, and `Kind.scores` adds more."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import media
from cli.console import notice
from cli.model_flags import load_text_encoder
from cli.models import LoadedModel, build_model
from cli.ranks import check_same
from dataset import open_pixels
from distributed.shares import Table
from errors import UserError
from model.precision import eval_context
from model.spec import CODE_FIELDS, DataSpec, Levels
from model.tokenizer import codes_of, digest
from sources.data import Data, Part, limited
from sources.options import ReadOptions
from sources.passes import check_readable

from .features import InceptionFeatures, shrink
from .inputs import (
    NoImages,
    first_size,
    labels_like,
    recorded_crop,
    renumber,
    stride_of_samples,
)
from .pairs import paired
from .reference import read_reference, write_reference
from .scorer import FID_IMAGES, FVD_CLIPS, Scorer, Scores
from .scores import score_name
from .statistics import ScoringContext, gather_lists, hash_dataset

# Real images are resized alike for all models, so that their scores can be compared.
_RECONSTRUCTION_FILTER = "bilinear"
_GENERATION_FILTER = "lanczos"
_PATH_STEP = 1e-4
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


def _generation_scorer(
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
    spec = task.spec(DataSpec(channels=3, crop="center", resample=_GENERATION_FILTER))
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
    resample = _RECONSTRUCTION_FILTER if as_pairs else _GENERATION_FILTER
    spec = task.spec(DataSpec(channels=3, crop=recorded_crop(samples, options), resample=resample))
    if not spec.size:
        spec = replace(spec, size=(size := first_size(samples, bool(spec.frames), options)))
        notice(
            f"Images are resized to {media.format_size(size)}, the size of the first sample. "
            "--size sets another."
        )
    real = task.open(task.path, spec) if as_pairs else _generation_scorer(task, spec).data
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


def reconstruction(model: LoadedModel, task: Evaluation) -> Scores:
    own = model.pixels
    clip = {"frames": own.frames or 1, "frame_stride": own.frame_stride or 1}
    spec = task.spec(own, resample=_RECONSTRUCTION_FILTER, **clip if model.network.video else {})
    scorer = task.score_against(task.open(task.path, spec), spec, perceptual=task.perceptual)
    task.settings["old_relu"] = getattr(model.network.config, "old_relu", None)
    task.make_resumable()
    return scorer.tokenizer(model.network)


def trial_sample(model: LoadedModel, options: Mapping[str, object]) -> Tensor:
    """One sample, which shows their shape and that the model takes these options."""
    load_text_encoder(model)
    inputs: dict[str, object] = {"prompt": ["a"]} if "prompt" in model.options else {}
    if size := model.spec.source_size:
        inputs["input"] = torch.zeros(1, model.pixels.channels or 3, *size, device=model.device)
    return model.at_score_size(model.generate([0], model.default_labels([0]), **inputs, **options))


def generation(model: LoadedModel, task: Evaluation) -> Scores:
    """A model with a source generates from the data's sources, and is compared with its targets."""
    classes, source_size = model.spec.classes, model.spec.source_size
    takes_text = bool(load_text_encoder(model)) or model.options.get("prompt") is not None
    if (takes_text or source_size) and read_reference(task.path):
        wanted = "sources. Give paired" if source_size else "text. Give captioned"
        raise UserError(f"{task.path} has none of what {model} takes: {wanted} data.")

    _, channels, *frames, height, width = trial_sample(model, task.sampling).shape
    if not hasattr(task, "scorer"):  # the columns of a sweep share it, with the real features
        spec = task.spec(model.pixels, channels=channels, resample=_GENERATION_FILTER, frames=None)
        if frames:
            spec = replace(spec, frames=frames[0], frame_stride=model.spec.frame_stride or 1)
        compares = source_size or "path_length" in model.kind.scores
        perceptual = task.perceptual if compares else "none"
        _generation_scorer(task, replace(spec, size=(height, width)), bool(classes), perceptual)
    scorer, data = task.scorer, task.scorer.data
    if source_size and not data.base_spec.source_size:
        raise UserError(f"{model} needs a source for each image. Give --source or --source_column.")

    count = task.n_sample or (len(data) if source_size else 0)
    count = count or (FVD_CLIPS if frames else FID_IMAGES)
    task.seeds = seeds = range(task.seed * count, (task.seed + 1) * count)
    if seeds.stop > 2**32:
        raise UserError(
            f"--seed {task.seed} and --n_sample {count} pass the last seed, 2^32. Lower --seed."
        )
    rows = [n * len(data) // count for n in range(count)]  # whose captions and sources are used
    labels = labels_like(data, classes, count, task.match_classes, rows if source_size else None)
    task.labels = labels = model.default_labels(seeds) if labels is None else labels
    prompts = []
    if takes_text or ("prompt" in model.options and len(data) and data.caption(0)):
        prompts = data.captions_at(rows)

    task.settings |= task.sampling | {"seed": task.seed}
    if tokenizer := model.tokenizer:
        task.settings[tokenizer.file.kind] = tokenizer.file.path
        task.settings["old_relu"] = getattr(tokenizer.network.config, "old_relu", None)
    task.make_resumable(digest([labels]), prompts, source_size and data.contents())

    def make(numbers: Sequence[int], **source: object) -> Tensor:
        text = {"prompt": [prompts[n] for n in numbers]} if prompts else {}
        own = [seeds[n] for n in numbers], labels[list(numbers)]
        return model.at_score_size(model.generate(*own, **text, **source, **task.sampling))

    if not source_size:
        return scorer.generated(count, lambda part: make(range(count)[part]), labels)
    pairs = ((pair[0], pair) for pair in scorer.work.read(Part(data, rows), "samples"))
    return scorer.samples(
        count, pairs, lambda x: make(x[0], input=x[1].source), labels, lambda x: x[1].input
    )


def path_length(model: LoadedModel, task: Evaluation) -> Scores:
    """A StyleGAN2's perceptual path length in W, at t = 0 (Karras et al. 2019, eq. 3).

    As in NVlabs' code, it is the mean from the 1st to the 99th percentile.
    """
    g, distance, work = model.network, task.scorer.distance, task.scorer.work
    if distance is None:
        return {}
    if model.dtype != torch.float32:  # half precision's rounding is larger than the step
        g = build_model(model.file, model.device, model.state, quiet=True).network

    def lengths_of(part: range) -> Tensor:
        seeds = task.seeds[part.start : part.stop]
        truncation = task.sampling["truncation"]
        w, target = (g.seeded_w(seeds, task.labels[part], truncation, nth) for nth in (0, 1))
        noise = g.draw_noise(seeds)
        ends = (shrink(g.synthesis(end, noise)) for end in (w, w.lerp(target, _PATH_STEP)))
        return distance(*ends) / _PATH_STEP**2

    table, parts = Table(len(task.seeds)), work.deal(len(task.seeds), "path length")
    for indices, values in work.map("path length", lengths_of, ((part, part) for part in parts)):
        table.put(indices, values)
    lengths = table.gather()
    low = lengths.quantile(0.01, interpolation="lower")  # NaN if any length is, and so is the mean
    high = lengths.quantile(0.99, interpolation="higher")
    task.settings["ppl"] = {"space": "w", "sampling": "end", "step": _PATH_STEP, "crop": False}
    mean = lengths[(low <= lengths) & (lengths <= high)].double().mean()
    return {score_name("ppl", distance.name): float(mean)}


def _mean_bits(
    nats_of: Callable[[Any], Levels],
    batches: Iterable[tuple[Sequence[int], Any]],
    work: ScoringContext,
) -> tuple[Scores, int]:
    """The loss on each level, and the number of samples."""

    def losses(batch: Any) -> dict[str, list[float]]:
        return {
            level: x.double().flatten(1).mean(1).tolist() for level, x in nats_of(batch).items()
        }

    nats = gather_lists(values for _, values in work.map("codes", losses, batches))
    bits = {level: math.fsum(x) / len(x) / math.log(2) for level, x in nats.items()}
    return bits, max(map(len, nats.values()), default=0)


def bits_per_code(model: LoadedModel, task: Evaluation) -> Scores:
    """For a generator of codes with `nats`, on data that is encoded as for its training."""
    if read_reference(task.path) or not model.tokenizer:
        return {}
    tokenizer, classes = model.tokenizer.network, model.spec.classes
    spec = task.spec(
        model.pixels, frames=task.settings["frames"], frame_stride=task.settings["frame_stride"]
    )
    data = limited(task.open(task.path, spec, bool(classes)), task.n_real)
    if classes and not data.classes:
        notice("There are no bits per code, since this model needs each sample's label")
        return {}

    def nats_of(pair: tuple[list[int], Any]) -> Levels:
        indices, batch = pair
        labels: Any = renumber(batch.label, data, classes, task.match_classes)
        if model.spec.text_encoder:
            labels = data.captions_at(indices)
        return model.network.nats(codes_of(tokenizer, batch.input), labels)

    work = task.scorer.work
    bits, _ = _mean_bits(nats_of, ((pair[0], pair) for pair in work.read(data, "codes")), work)
    return {f"{level}_bits_per_code": x for level, x in bits.items()}


def stored_codes(model: LoadedModel, task: Evaluation) -> Scores:
    """A single PixelSNAIL generates no images, so it is scored on a dataset of codes."""
    from sources.codes import open_codes

    config, classes = model.network.config, model.spec.classes
    data = open_codes(task.path, None if classes else False, config.n_embed)
    if classes and not data.classes:
        raise UserError(
            f"{model} is conditional, and {data} has no labels. Extract it from class folders."
        )
    difference = data.base_spec.difference(model.spec, CODE_FIELDS)
    if difference or (data.base_spec.grids or {}).get(config.hier) != config.grid:
        raise UserError(
            f"the codes in {data} do not fit {model}: they differ in their "
            f"{difference or 'grids'}. Extract them with its own VQ-VAE."
        )
    check_same({task.path: data})

    def nats_of(batch: Any) -> Levels:
        return model.network.nats(
            batch.input, renumber(batch.label, data, classes, task.match_classes)
        )

    work = ScoringContext(task.device, task.batch or 16, task.workers)
    bits, count = _mean_bits(nats_of, work.read(limited(data, task.n_real), "codes"), work)
    task.settings |= {name: getattr(config, name) for name in ("hier", "n_embed", "grid")}
    task.settings["n_real"] = count
    return {"bits_per_code": bits.get(config.hier, math.nan)}


Score = Callable[[LoadedModel, Evaluation], Scores]
SCORES: dict[str, Score] = {x.__name__: x for x in (path_length, bits_per_code, stored_codes)}


def scores_of(model: LoadedModel) -> list[Score]:
    """The score that follows from the network's interface, and then its kind's own."""
    scores = [SCORES[score] if isinstance(score, str) else score for score in model.kind.scores]
    if model.is_tokenizer:
        return [reconstruction, *scores]
    if model.generates:
        return [generation, *scores]
    if not scores:
        raise UserError(f"{model} is no Tokenizer, and has no `generate`. See docs/editing.md.")
    return scores
