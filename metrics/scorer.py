"""`Scorer` scores reconstructions or generated samples against a dataset."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import StackDataset

import distributed as dist
from cli.console import notice
from distributed.shares import summed
from errors import UserError
from model.decoding import labels_for
from model.precision import eval_context
from model.spec import Batch, DataSpec, Levels
from model.tokenizer import Tokenizer, codes_of, pixels_of, psnr
from sources.data import Data, as_data
from sources.loader import Samples

from .features import Features, Perceptual, Thumbnails, clip_length, frames
from .scores import (
    NEIGHBOUR,
    SPLITS,
    count_of,
    frechet_distance,
    frechet_error,
    inception_scores,
    kernel_distances,
    manifold_share,
    mean_and_std,
    score_name,
    ssim,
)
from .statistics import (
    MAX_VECTORS,
    Collector,
    ScoringContext,
    Statistics,
    dataset_statistics,
    describe,
    gather_lists,
    hash_dataset,
)

FID_IMAGES, FVD_CLIPS = 50_000, 2048  # generated for a published score
_MIN_IMAGES = 10_000  # the least that Heusel et al. 2017 advise

Scores = dict[str, float]


def load_perceptual(name: str, device: torch.device) -> Perceptual | None:
    """The training loss that `--perceptual` names, or None for `none`."""
    from .networks import load_distance

    distance = load_distance(name, device)
    return None if distance is None else Perceptual(distance)


def load_features(name: str, device: torch.device, flag: str) -> Features | None:
    """The frozen feature network that `flag` names, or None for `none`."""
    from . import networks

    return networks.load_features(name, device, flag)


def default_batch(spec: DataSpec) -> int:
    """How many samples to score at a time: about two million pixels, and at most 64."""
    return max(1, min(64, 2**21 // math.prod(spec.size or (256, 256)) // (spec.frames or 1)))


def _prefixed(prefix: str, scores: Scores) -> Scores:
    return {prefix + name: score for name, score in scores.items()}


class Scorer:
    """Scores against `data`, with the networks that `features` and `perceptual` name.

    With `data` None there is nothing to score, and no network is loaded.
    A `generative` model is compared by thumbnails if there is no feature network.
    `classes` are the class names of a conditional generator.
    """

    def __init__(
        self,
        data: Samples | None,
        features: str | None = "none",
        *,
        generative: bool = False,
        classes: Sequence[str] = (),
        perceptual: str | None = "none",
        device: torch.device | str = "cpu",
        batch: int | None = None,
        workers: int = 0,
    ) -> None:
        from .inputs import NoImages, labels_like
        from .networks import load_networks

        self.data = NoImages() if data is None else as_data(data)
        batch = batch or default_batch(self.data.base_spec)
        self.work = ScoringContext(torch.device(device), batch, workers)
        names = ("none", "none") if data is None else (features, perceptual)
        self.features, self.distance = load_networks(*names, self.work.device)
        if generative and self.features is None:
            self.features = Thumbnails()
        self.counts: dict[str, int] = {}  # of the samples behind the last scores
        self.originals: Statistics | None = None  # kept from the first pass of `reconstructions`
        self.reference: dict[str, Tensor] = {}  # published moments, to use in place of the data's
        self._warned = False
        self._n_class = len(classes)

        # Mismatched classes and short clips are refused now, not after hours of training.
        self._labels = None
        if generative and data is not None:
            self._labels = labels_like(self.data, classes, min(len(data), MAX_VECTORS))
        spec = self.data.base_spec
        if self.features and spec.size and (spec.content == "pixels" or spec.frames):
            self.features.check_length(spec.frames or 1)

    @property
    def distance_name(self) -> str:
        """The name of the Fréchet distance between images, such as `fid`, or "" with no network."""
        return score_name("fd", self.features.name) if self.features else ""

    def reconstructions(self, n_embed: int = 0) -> "Reconstructions":
        """An accumulator for one pass of a tokenizer over the data."""
        return Reconstructions(self, n_embed)

    def tokenizer(self, tokenizer: Tokenizer, prefix: str = "") -> Scores:
        """Scores its reconstructions of the data, and its codebook usage."""
        scores = self.reconstructions(tokenizer.n_embed)

        def reconstruct(x: Tensor) -> dict[str, Any]:
            codes = codes_of(tokenizer, x)
            named = {level if len(codes) > 1 else "code": own for level, own in codes.items()}
            return scores.measure(pixels_of(tokenizer, codes, clip_length(x)), x, named)

        with eval_context(self.work.device):
            batches = self.work.images(self.data, "reconstructions")
            for _, measured in self.work.map("reconstructions", reconstruct, batches):
                scores.accumulate(measured)
        return scores.finish(prefix)

    def pairs(self, copies: Data) -> Scores:
        """Scores a dataset that holds a reconstruction of each sample, in the same order."""
        scores = self.reconstructions()

        def compare(pair: Sequence[Batch]) -> dict[str, Any]:
            return scores.measure(pair[1].input, pair[0].input, {})

        batches = self.work.read(StackDataset(self.data, copies), "pairs")
        for _, measured in self.work.map("pairs", compare, batches):
            scores.accumulate(measured)
        return scores.finish()

    def generator(self, g: Any, prefix: str = "", **options: Any) -> Scores:
        """Scores as many samples as the data has, up to 50,000, from fixed seeds."""
        seeds = range(min(len(self.data), MAX_VECTORS))
        labels = labels_for(seeds, self._labels, self._n_class, getattr(g, "default_labels", None))
        labels = labels.to(self.work.device)
        scores = self.generated(
            len(seeds), lambda part: g.generate(seeds[part], labels[part], **options), labels
        )
        return _prefixed(prefix, scores)

    def generated(
        self, count: int, make: Callable[[slice], Tensor], labels: Tensor | None = None
    ) -> Scores:
        """Scores `count` samples. Each rank calls `make` for its own parts of them."""
        parts = ((part, slice(part.start, part.stop)) for part in self.work.deal(count, "samples"))
        return self.samples(count, parts, make, labels)

    def samples(
        self,
        count: int,
        batches: Iterable[tuple[Sequence[int], Any]],
        make: Callable[[Any], Tensor] = lambda batch: batch,
        labels: Tensor | None = None,
        targets: Callable[[Any], Tensor] | None = None,
    ) -> Scores:
        """Scores `count` images or clips: `make(batch)` for this rank's (indices, batch) pairs.

        With `targets`, each is also compared with the one that it should be.
        A score that needs more samples than there are is NaN. Clips have only Fréchet distances.
        """
        work, features = self.work, self.features
        assert features is not None
        name = partial(score_name, network=features.name)

        def measure(batch: object) -> tuple[dict[str, Tensor], dict[str, list[float]]]:
            out = make(batch)
            values = self.compare(out, targets(batch)) if targets else {}
            return features.extract(out, logits=True), values

        keep = ("images", "logits", "spatial", "frames", "clips")
        collector, compared = Collector(count, keep, self.data.base_spec.frames or 1), []
        with eval_context(work.device):
            own = self.statistics
            for indices, (vectors, values) in work.map("samples", measure, batches):
                collector.add(vectors, indices)
                compared.append(values)
            real, fake = own._replace(**self.reference), collector.finish(work.device)
            scores = self.distances(real, fake)
            if count_of(real.spatial_moments) and count_of(fake.spatial_moments):
                scores[name("sfd")] = frechet_distance(real.spatial_moments, fake.spatial_moments)
            scores = _with_errors(scores, name, real, fake, collector, labels)
            scores |= exact_means(gather_lists(compared))
            if self.reference:
                self.counts["n_real"] = count_of(own.moments)  # behind the other scores
            if count_of(real.clip_moments):
                return scores
            x, y = real.rows.to(work.device), fake.rows.to(work.device)
            scores |= mean_and_std(name("kd"), kernel_distances(x, y, work))
            scores[name("precision")] = manifold_share(y, x, work)
            scores[name("recall")] = manifold_share(x, y, work)
        if len(logits := collector.rows["logits"]):
            scores |= mean_and_std(name("score"), inception_scores(logits))
        return scores

    def compare(self, out: Tensor, image: Tensor) -> dict[str, list[float]]:
        """The PSNR, SSIM and perceptual distance of each image or frame."""
        out, image = frames(_as_saved(out)), frames(image)
        values = {"psnr": psnr(out, image), "ssim": ssim(out, image)}
        if distance := self.distance:
            parts = list(map(distance, out.split(16), image.split(16)))
            values[score_name("perceptual", distance.name)] = torch.cat(parts)
        return {name: x.tolist() for name, x in values.items()}

    def prior(self, decode: Callable[[Batch, Sequence[int]], Tensor], prefix: str = "") -> Scores:
        """Scores a generator against a dataset of codes. Empty if there is no feature network.

        `decode(batch, seeds)` returns the decoded batch, followed by as many generated samples.
        """
        if self.features is None:
            return {}
        sides = Collector(), Collector()
        with eval_context(self.work.device):
            for indices, batch in self.work.read(self.data, "samples"):
                for side, images in zip(sides, decode(batch, indices).chunk(2)):
                    side.add(self.features.extract(images))
            real, fake = (side.finish(self.work.device) for side in sides)
        return _prefixed(prefix, self.distances(real, fake))

    def distances(self, real: Statistics, fake: Statistics, prefix: str = "") -> Scores:
        """The Fréchet distances between images or frames, and between clips. It sets `counts`."""
        network, scores = (self.features or Thumbnails).name, {}
        self.counts = {"n_real": count_of(real.moments), "n_sample": count_of(fake.moments)}
        if self.features and self.features.min_frames == 1:
            scores[score_name(f"{prefix}fd", network)] = frechet_distance(
                real.moments, fake.moments
            )
        clips = real.clip_moments, fake.clip_moments
        if moving := all(map(count_of, clips)):
            scores[score_name(f"{prefix}fvd", network)] = frechet_distance(*clips)
            self.counts |= dict(zip(("n_real_clips", "n_sample_clips"), map(count_of, clips)))
        if self.features and not self._warned:
            _warn_if_few(*(clips if moving else (real.moments, fake.moments)), moving)
            self._warned = True
        return scores

    def settings(self) -> dict[str, object]:
        """What the last scores depend on."""
        networks = {"features": describe(self.features), "perceptual": describe(self.distance)}
        return {"data_hash": self._data_hash, **self.counts, **networks}

    @cached_property
    def _data_hash(self) -> str:
        return hash_dataset(self.data, self.work)

    @cached_property
    def statistics(self) -> Statistics:
        """Of the data."""
        assert self.features is not None
        return dataset_statistics(self.data, self._data_hash, self.features, self.work)


def _as_saved(out: Tensor) -> Tensor:
    """Rounded to 8 bits as in a PNG, except that a NaN stays one."""
    return (out.float() * 127.5 + 128).clamp(0, 255).floor() / 127.5 - 1


def exact_means(values: dict[str, list[float]]) -> Scores:
    """fsum is exact, so a mean does not depend on which rank had which batch."""
    return {name: math.fsum(x) / len(x) for name, x in values.items()}


def _with_errors(
    scores: Scores,
    name: Callable[[str], str],
    real: Statistics,
    fake: Statistics,
    collector: Collector,
    labels: Tensor | None,
) -> Scores:
    """Each Fréchet distance, followed by its standard error."""
    rows = collector.rows
    distances = {
        "fd": (real.moments, fake.moments, fake.rows if len(fake.rows) else rows["frames"]),
        "sfd": (real.spatial_moments, fake.spatial_moments, rows["spatial"]),
        "fvd": (real.clip_moments, fake.clip_moments, rows["clips"]),
    }
    classes = None if labels is None or labels.dim() > 1 else labels.cpu()[list(collector.kept)]
    both = {}
    for metric, (first, second, own) in distances.items():
        if (key := name(metric)) in scores:
            whole = len(own) == len(collector.kept)  # an unreadable sample has no row
            both[key] = scores[key]
            both[f"{key}_se"] = frechet_error(first, second, own, classes if whole else None)
    return both


def _warn_if_few(real: Tensor, fake: Tensor, clips: bool) -> None:
    fewest = min(count_of(real), count_of(fake))
    if fewest >= (FVD_CLIPS if clips else _MIN_IMAGES):
        return
    text = (
        f"warning: {count_of(real):,} real and {count_of(fake):,} generated "
        f"{'clips' if clips else 'images'} are too few for a Fréchet distance to publish, which "
        f"takes {FVD_CLIPS if clips else FID_IMAGES:,}. With fewer it comes out too high, so "
        "compare it only at equal counts."
    )
    if fewest < len(real):
        text += f" The covariance of its {len(real) - 1} features is singular."
    if fewest < 2 * SPLITS:
        text += (
            f" Distances need 2 samples, precision and recall {NEIGHBOUR + 1}, "
            f"and the Inception score {2 * SPLITS}."
        )
    notice(text)


class Reconstructions:
    """`add` this rank's batches, then `finish` on all ranks. Each image or frame counts once."""

    def __init__(self, scorer: Scorer, n_embed: int) -> None:
        self._scorer = scorer
        self._n_embed = n_embed
        self._values: list[dict[str, list[float]]] = []
        self._code_counts: Levels = {}
        self._real, self._fake = Collector(), Collector()

    def add(self, out: Tensor, image: Tensor, **codes: Tensor) -> None:
        """Takes images [N, C, H, W] or clips [N, C, T, H, W] in [-1, 1], and codes by level."""
        self.accumulate(self.measure(out, image, codes))

    def measure(self, out: Tensor, image: Tensor, codes: Levels) -> dict[str, Any]:
        """What `accumulate` needs of a batch. It is small enough to save."""
        scorer, real, fake = self._scorer, {}, {}
        with eval_context(image.device):
            # Even with no network, clips are compared as thumbnails: PSNR cannot see flicker.
            if network := scorer.features or (clip_length(image) > 1 and Thumbnails()):
                fake = network.extract(_as_saved(out))
                real = network.extract(image) if scorer.originals is None else {}
            values = scorer.compare(out, image)
        # Continuous latents have no codebook.
        discrete = {level: x.int() for level, x in codes.items() if not x.is_floating_point()}
        return {"values": values, "real": real, "fake": fake, "codes": discrete}

    def accumulate(self, measured: dict[str, Any]) -> None:
        self._values.append(measured["values"])
        self._real.add(measured["real"])
        self._fake.add(measured["fake"])
        for level, codes in measured["codes"].items():
            counts = codes.flatten().cpu().bincount(minlength=self._n_embed)
            self._code_counts[level] = counts + self._code_counts.get(level, 0)

    def finish(self, prefix: str = "") -> Scores:
        scorer = self._scorer
        if not (values := gather_lists(self._values)):
            raise UserError(f"none of the samples in {scorer.data} can be read. Repair them.")
        scores = exact_means(values)
        for level in max(dist.all_gather(list(self._code_counts)), key=len):
            counts: Any = summed(self._code_counts.get(level))
            entropy = torch.special.entr(counts.double() / counts.sum()).sum()
            scores[f"{level}_use"] = float((counts > 0).double().mean())
            scores[f"{level}_perplexity"] = float(entropy.exp())
        scorer.originals = scorer.originals or self._real.finish(scorer.work.device)
        scores |= scorer.distances(scorer.originals, self._fake.finish(scorer.work.device), "r")
        scorer.counts |= dict.fromkeys(("n_real", "n_sample"), len(values["psnr"]))
        return _prefixed(prefix, scores)
