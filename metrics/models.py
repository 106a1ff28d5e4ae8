"""The scores of a model. Each is a function of an `Evaluation`, and `Kind.scores` adds more."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cli.console import notice
from cli.model_flags import load_text_encoder
from cli.models import LoadedModel, build_model
from cli.ranks import check_same
from distributed.shares import Table
from errors import UserError
from model.spec import CODE_FIELDS, Levels
from model.tokenizer import codes_of, digest
from sources.data import Part, limited

from .evaluation import GENERATION_FILTER, RECONSTRUCTION_FILTER, Evaluation, generation_scorer
from .features import shrink
from .inputs import (
    labels_like,
    renumber,
)
from .reference import read_reference
from .scorer import FID_IMAGES, FVD_CLIPS, Scores, exact_means
from .scores import score_name
from .statistics import ScoringContext, gather_lists

_PATH_STEP = 1e-4


def reconstruction(model: LoadedModel, task: Evaluation) -> Scores:
    own = model.pixels
    clip = {"frames": own.frames or 1, "frame_stride": own.frame_stride or 1}
    spec = task.spec(own, resample=RECONSTRUCTION_FILTER, **clip if model.network.video else {})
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

    if not hasattr(task, "scorer"):  # the columns of a sweep share it, with the real features
        _, channels, *frames, height, width = trial_sample(model, task.sampling).shape
        spec = task.spec(model.pixels, channels=channels, resample=GENERATION_FILTER, frames=None)
        if frames:
            spec = replace(spec, frames=frames[0], frame_stride=model.spec.frame_stride or 1)
        compares = source_size or "path_length" in model.kind.scores
        perceptual = task.perceptual if compares else "none"
        generation_scorer(task, replace(spec, size=(height, width)), bool(classes), perceptual)
    scorer, data = task.scorer, task.scorer.data
    if source_size and not data.base_spec.source_size:
        raise UserError(f"{model} needs a source for each image. Give --source or --source_column.")

    count = task.n_sample or (len(data) if source_size else 0)
    count = count or (FVD_CLIPS if task.settings["frames"] else FID_IMAGES)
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
    bits = {level: x / math.log(2) for level, x in exact_means(nats).items()}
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
