"""`Scorer` holds the networks and the real data's statistics, and scores whatever it is shown against them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import distributed as dist
from errors import UnreadableError, UserError
from model import Generator, Tokenizer, psnr
from model.decoding import labels_for
from model.tokenizer import codes_of, pixels_of
from runtime.console import notice
from runtime.evaluation import EvalContext, eval_context, spread, summed
from runtime.stop import stop

from .distribution import compare, distances, frechet, named, too_few
from .features import InceptionFeatures, Thumbnails
from .generator import labels_like
from .i3d import I3D
from .networks import load_distance, load_features
from .scores import code_use, ssim
from .statistics import (
    KEPT,
    Collector,
    Statistics,
    check_length,
    collect,
    content,
    describe,
    frames,
    is_moving,
    of_dataset,
)

_PROBES = 32  # samples among which a readable one is sought


def batch_for(*sides: int) -> int:
    """How many samples of this shape to score at a time."""
    return max(1, min(64, 2**21 // math.prod(sides)))


class Scorer:
    """Scores against `data`, with the networks that `features` and `perceptual` name. Making it loads them.

    `Scorer(data=images, features="resnet18")` needs no flags. A training script passes its `args`, which then give
    the features, device and workers. With `data` None there is nothing to score, and nothing is loaded.
    A `generative` model's samples have no other score, so with no network they are compared as thumbnails.
    `classes` are a conditional generator's.
    """

    def __init__(
        self,
        data: Any,
        features: str | None = "none",
        *,
        generative: bool = False,
        classes: Sequence[str] = (),
        perceptual: str | None = "none",
        device: torch.device | str = "cpu",
        batch: int | None = None,
        workers: int = 0,
    ) -> None:
        batch = batch or batch_for(
            *getattr(data, "size", None) or (256, 256), getattr(data, "frames", 1)
        )
        self.data, self.work, self._warned = (
            data,
            EvalContext(torch.device(device), batch, workers),
            False,
        )
        self.features = None if data is None else load_features(features, self.work.device)
        if isinstance(self.features, I3D) and self._length:
            check_length(self.features, self._length)  # now, and not after hours of training
        if perceptual is None and not isinstance(self.features, InceptionFeatures | I3D):
            perceptual = features  # one flag picks both networks, or neither. These two usually go with LPIPS
        self.distance = None if data is None else load_distance(perceptual, self.work.device)
        if generative and self.features is None:
            self.features = Thumbnails()
        self._counts: dict[str, int] = {}
        self._n_class, self._labels = (
            len(classes),
            None,
        )  # found now, so that classes which do not match are refused before training
        if generative and data is not None:
            self._labels = labels_like(data, classes, min(len(data), KEPT))

    @property
    def measure(self) -> str:
        """The name of the Fréchet distance, such as `fid`, or `fvd` for clips. It is empty if there is no network."""
        if not self.features:
            return ""
        return named(
            "fvd" if isinstance(self.features, I3D) or (self._length or 1) > 1 else "fd",
            self.features.name,
        )

    def reconstructions(self, n_embed: int = 0) -> "Reconstructions":
        """A fresh tally for one pass of a tokenizer over the data."""
        return Reconstructions(self, n_embed)

    def samples(
        self, count: int, batches: Iterable[tuple[Sequence[int], Tensor]]
    ) -> dict[str, float]:
        """The scores of `count` images or clips, of which this rank has `batches` of (indices, samples)."""
        assert self.features is not None
        with eval_context(self.work.device):
            real, fake = self._real, collect(self.features, count, batches, logits=True)
            self._count(real, fake)
            return compare(real, fake, self.features.name, self.work)

    def tokenizer(self, tokenizer: Tokenizer, prefix: str = "") -> dict[str, float]:
        """The scores of its reconstructions of the data, and of its use of the codes."""
        tally = self.reconstructions(tokenizer.n_embed)
        with eval_context(self.work.device):
            for _, x in self.work.images(self.data, "reconstructions"):
                codes = codes_of(tokenizer, x)
                out = pixels_of(tokenizer, codes, x.shape[2] if x.dim() == 5 else 1)
                tally.add(
                    out,
                    x,
                    **{level if len(codes) > 1 else "code": own for level, own in codes.items()},
                )
        return tally.finish(prefix)

    def drawn(
        self, draw: Callable[..., Tensor], seeds: Sequence[int], labels: Tensor
    ) -> dict[str, float]:
        """The scores of `draw(seeds, labels)`. A sample follows from its seed, whatever its batch or rank."""
        parts = self.work.deal(len(seeds), "samples")
        return self.samples(
            len(seeds),
            ((x, draw(seeds[x.start : x.stop], labels[x.start : x.stop])) for x in parts),
        )

    def generator(self, g: Any, prefix: str = "") -> dict[str, float]:
        """The scores of as many samples from `g.generate` as the data has, up to 50,000, always with the same seeds."""
        seeds = range(min(len(self.data), KEPT))
        labels = labels_for(seeds, self._labels, self._n_class, getattr(g, "usual_labels", None))
        draw = (
            partial(g.generate, noise="random") if isinstance(g, Generator) else g.generate
        )  # as is published
        scores = self.drawn(draw, seeds, labels.to(self.work.device))
        return {prefix + name: score for name, score in scores.items()}

    def redrawn(
        self, draw: Callable[[Any, Sequence[int]], Tensor], prefix: str = ""
    ) -> dict[str, float]:
        """For codes: `draw(batch, seeds)` decodes them, then as many of a prior's. Empty with no network."""
        if self.features is None:
            return {}
        sides = Collector(self.features), Collector(self.features)
        with eval_context(self.work.device):
            for indices, batch in self.work.read(self.data, "samples"):
                for side, images in zip(sides, draw(batch, indices).chunk(2)):
                    side.add(images)
            real, fake = (side.finish() for side in sides)
        self._count(real, fake)
        return {
            prefix + name: score
            for name, score in distances(real, fake, self.features.name).items()
        }

    @cached_property
    def _content(self) -> str:
        return content(self.data, self.work)

    @cached_property
    def _real(self) -> Statistics:
        assert self.features is not None
        return of_dataset(self.data, self._content, self.features, self.work)

    @cached_property
    def _length(self) -> int | None:
        """The frames in a sample of the data, and 1 for an image. Codes do not tell."""
        for index in spread(0 if self.data is None else len(self.data), _PROBES):
            with eval_context(self.work.device), suppress(UnreadableError):
                sample = self.data[index]
                pixels = sample[0] if isinstance(sample, tuple | list) else sample
                if not (
                    isinstance(pixels, Tensor)
                    and (pixels.dtype == torch.uint8 or pixels.is_floating_point())
                ):
                    return None
                return pixels.shape[1] if pixels.dim() == 4 else 1
        return None

    def _count(self, real: Statistics, fake: Statistics) -> None:
        self._counts = {"n_real": real.size, "n_sample": fake.size}
        if real.clips and fake.clips:
            self._counts |= {"n_real_clips": real.clips.size, "n_sample_clips": fake.clips.size}
        if not self._warned and (text := too_few(real, fake)):
            self._warned = True
            notice(f"warning: {text}")

    def settings(self) -> dict[str, Any]:
        networks = {"features": describe(self.features), "perceptual": describe(self.distance)}
        return {"data_hash": self._content, **self._counts, **networks}


class Reconstructions:
    """`add` this rank's batches, then `finish` on all ranks. Each image, or frame of a clip, weighs the same."""

    def __init__(self, scorer: Scorer, n_embed: int) -> None:
        self._scorer, self._n_embed, self._count = scorer, n_embed, 0
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._codes: dict[str, Tensor] = {}
        self._collector = scorer.features and Collector(scorer.features)
        # With no network, clips are still compared as thumbnails. The originals are at hand, so nothing is read twice.
        self._thumbnails = (
            None if scorer.features else (Collector(Thumbnails()), Collector(Thumbnails()))
        )

    def add(self, out: Tensor, image: Tensor, **codes: Tensor) -> None:
        """Images [N, C, H, W] or clips [N, C, T, H, W] in [-1, 1], and the codes of each level by its name."""
        out, distance = out.float().clamp(-1, 1), self._scorer.distance
        with eval_context(image.device):
            if self._collector:
                self._collector.add(out)
            elif self._thumbnails and is_moving(image):
                for side, clips in zip(self._thumbnails, (image, out)):
                    side.add(clips)
            out, image = frames(out), frames(image)
            self._count += len(image)
            scores = {"psnr": psnr(out, image), "ssim": ssim(out, image)}
            if distance is not None:
                name = named("perceptual", distance.name)
                scores[name] = torch.cat(
                    [distance(*pair) for pair in zip(out.split(16), image.split(16))]
                )
        for name, values in scores.items():
            self._sums[name].append(values.double().sum())
        for level, seen in codes.items():
            self._codes[level] = self._codes.get(level, 0) + seen.flatten().cpu().bincount(
                minlength=self._n_embed
            )

    def finish(self, prefix: str = "") -> dict[str, float]:
        scorer, mine = (
            self._scorer,
            {name: torch.stack(sums).tolist() for name, sums in self._sums.items()},
        )
        ranks = dist.all_gather((self._count, mine, list(self._codes)))
        if not (count := sum(count for count, _, _ in ranks)):
            if dist.any_rank(stop.gave_up):  # the run is stopping, and its loader does not answer
                return {}
            raise UserError(f"none of the samples in {scorer.data} can be read. Repair them.")
        _, names, levels = max(ranks, key=lambda rank: rank[0])
        # fsum is exact, so the result does not depend on which rank had which batch.
        scores = {
            name: math.fsum(x for _, sums, _ in ranks for x in sums.get(name, ())) / count
            for name in names
        }
        for level in levels:
            counts = summed(self._codes.get(level))
            assert counts is not None
            scores[f"{level}_use"], scores[f"{level}_perplexity"] = code_use(counts)
        scorer._counts = {"n_real": count, "n_sample": count}
        if self._collector and scorer.features:
            with eval_context(scorer.work.device):
                real, fake = scorer._real, self._collector.finish()
            scorer._count(real, fake)
            scores |= distances(real, fake, scorer.features.name, "r")
        elif self._thumbnails:
            given, made = (side.finish().clips for side in self._thumbnails)
            if given and made:
                scorer._counts |= {"n_real_clips": given.size, "n_sample_clips": made.size}
                scores[named("rfvd", Thumbnails.name)] = frechet(given, made)
        return {prefix + name: score for name, score in scores.items()}
