"""`Scorer` holds the networks and the real data's statistics, and scores whatever it is shown against them."""

import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import distributed as dist
from errors import UserError
from model import Generator, psnr
from model._features import Distance, Thumbnails
from model._metrics import NEIGHBOUR, SPLITS, code_use, ssim
from sampling._seeded import Seeded
from training import notice

from ._distribution import compare, frechet, named
from ._generator import Samples, labels_like
from ._networks import load_features
from ._statistics import KEPT, Collector, Statistics, collect, content, describe, frames, of_dataset
from ._work import Work, measuring, summed

_ENOUGH = 10_000  # the least that Heusel et al. 2017 advise


class Scorer:
    """Scores against `data`, with the network that `args.features` names. Making it loads that network.

    A `generative` model's samples have no other score, so with no network they are compared as thumbnails.
    With `data` None there is nothing to score, and nothing is loaded. `classes` are a conditional generator's.
    """

    def __init__(self, args: Namespace, data: Any, *, generative: bool = False, classes: Sequence[str] = ()) -> None:
        self._data, self._warned = data, False
        pixels = math.prod(getattr(args, "size", (256, 256))) * (getattr(args, "frames", None) or 1)
        self._work = Work(args.device, max(1, min(64, 2**21 // pixels)), args.workers)
        self._features = None if data is None else load_features(args.features, args.device)
        if generative and self._features is None:
            self._features = Thumbnails()
        self._distance: Distance | None = None
        self._counts: dict[str, int] = {}
        self._labels = None  # found now, so that classes which do not match are refused before training
        if generative and data is not None:
            self._labels = labels_like(data, classes, len(classes), min(len(data), KEPT))

    @property
    def measure(self) -> str:
        """The name of the Fréchet distance, such as `fid`. It is empty if there is no network."""
        return named("fd", self._features.name) if self._features else ""

    def reconstructions(self, n_embed: int = 0) -> "Reconstructions":
        """A fresh tally for one pass of a tokenizer over the data."""
        return Reconstructions(self, n_embed)

    def samples(self, count: int, batches: Iterable[tuple[Sequence[int], Tensor]]) -> dict[str, float]:
        """The scores of `count` pictures, of which this rank has `batches` of (indices, pictures)."""
        assert self._features is not None
        with measuring(self._work.device):
            real, fake = self._real, collect(self._features, count, batches, logits=True)
            self._count(real, fake)
            return compare(real, fake, self._features.name, self._work)

    def generator(self, g: Generator, prefix: str = "") -> dict[str, float]:
        """The scores of as many samples as the data has, up to 50,000. They have the same seeds every time."""
        assert self._labels is not None
        scores = self.samples(len(self._labels), Samples(Seeded(g), self._labels).pictures(self._work))
        return {prefix + name: score for name, score in scores.items()}

    def redrawn(self, draw: Callable[[Any, Sequence[int]], Tensor], prefix: str = "") -> dict[str, float]:
        """For codes: `draw(batch, seeds)` gives their pictures, then as many of a prior's. Empty with no network."""
        if self._features is None:
            return {}
        sides = Collector(self._features), Collector(self._features)
        with measuring(self._work.device):
            for indices, batch in self._work.read(self._data, "samples"):
                for side, images in zip(sides, draw(batch, indices).chunk(2)):
                    side.add(images)
            real, fake = (side.finish() for side in sides)
        self._count(real, fake)
        return {prefix + self.measure: frechet(real, fake)}

    @cached_property
    def _content(self) -> str:
        return content(self._data, self._work)

    @cached_property
    def _real(self) -> Statistics:
        assert self._features is not None
        return of_dataset(self._data, self._content, self._features, self._work)

    def _count(self, of_data: Statistics, of_samples: Statistics) -> None:
        real, fake = of_data.size, of_samples.size
        self._counts = {"n_real": real, "n_sample": fake}
        if min(real, fake) < _ENOUGH and not self._warned:
            self._warned, width = True, len(of_data.moments) - 1
            text = (
                f"warning: {real:,} real and {fake:,} made pictures are too few for a Fréchet distance to publish, "
                "which takes 50,000. With fewer it is too high, so compare it only at the same counts."
            )
            if min(real, fake) <= width:
                text += f" Its covariance of {width} features is singular."
            if min(real, fake) < 2 * SPLITS:
                text += f" Distances need 2, precision and recall {NEIGHBOUR + 1}, a classifier's score {2 * SPLITS}."
            notice(text)

    def _settings(self) -> dict[str, Any]:
        networks = {"features": describe(self._features), "perceptual": describe(self._distance)}
        return {"data_hash": self._content, **self._counts, **networks}


class Reconstructions:
    """`add` this rank's batches, then `finish` on all ranks. Each picture, or frame of a clip, weighs the same."""

    def __init__(self, scorer: Scorer, n_embed: int) -> None:
        self._scorer, self._n_embed, self._count = scorer, n_embed, 0
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._codes: dict[str, Tensor] = {}
        self._collector = scorer._features and Collector(scorer._features)

    def add(self, out: Tensor, image: Tensor, **codes: Tensor) -> None:
        """Pictures [N, C, H, W] or clips [N, C, T, H, W] in [-1, 1], and the codes of each level by its name."""
        out, image, distance = frames(out).float().clamp(-1, 1), frames(image), self._scorer._distance
        self._count += len(image)
        with measuring(image.device):
            scores = {"psnr": psnr(out, image), "ssim": ssim(out, image)}
            if distance is not None:
                name = named("perceptual", distance.name)
                scores[name] = torch.cat([distance(*pair) for pair in zip(out.split(16), image.split(16))])
            if self._collector:
                self._collector.add(out)
        for name, values in scores.items():
            self._sums[name].append(values.double().sum())
        for level, seen in codes.items():
            self._codes[level] = self._codes.get(level, 0) + seen.flatten().cpu().bincount(minlength=self._n_embed)

    def finish(self, prefix: str = "") -> dict[str, float]:
        scorer, mine = self._scorer, {name: torch.stack(sums).tolist() for name, sums in self._sums.items()}
        ranks = dist.all_gather((self._count, mine, list(self._codes)))
        if not (count := sum(count for count, _, _ in ranks)):
            raise UserError(f"none of the samples in {scorer._data} can be read. Repair them.")
        _, names, levels = max(ranks, key=lambda rank: rank[0])
        # fsum is exact, so the result does not depend on which rank had which batch.
        scores = {name: math.fsum(x for _, sums, _ in ranks for x in sums.get(name, ())) / count for name in names}
        for level in levels:
            counts = summed(self._codes.get(level))
            assert counts is not None
            scores[f"{level}_use"], scores[f"{level}_perplexity"] = code_use(counts)
        scorer._counts = {"n_real": count, "n_sample": count}
        if self._collector and scorer._features:
            with measuring(scorer._work.device):
                real, fake = scorer._real, self._collector.finish()
            scorer._count(real, fake)
            scores[named("rfd", scorer._features.name)] = frechet(real, fake)
        return {prefix + name: score for name, score in scores.items()}
