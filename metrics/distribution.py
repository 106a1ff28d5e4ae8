"""Scores that compare two sets of features. The ranks share whatever grows with the square of the samples."""

import math

import torch
from torch import Tensor

from runtime.evaluation import EvalContext, Table

from . import scores as metrics
from .statistics import KEPT, Statistics

CLIPS = 2048  # on each side of a published FVD
_IMAGES = 10_000  # the least that Heusel et al. 2017 advise
_CELLS = 2**24  # distances held at once: 64 MB
_PUBLISHED = {"fd_inception": "fid", "rfd_inception": "rfid", "kd_inception": "kid"}
_PUBLISHED |= {
    "score_inception": "inception_score",
    "perceptual_lpips": "lpips",
    "ppl_lpips": "ppl",
}
_PUBLISHED |= {"fvd_i3d": "fvd", "rfvd_i3d": "rfvd"}


def named(score: str, network: str) -> str:
    """Only the published network earns the published name."""
    return _PUBLISHED.get(f"{score}_{network}", f"{score}_{network}")


def frechet(real: Statistics, fake: Statistics) -> float:
    return (
        metrics.frechet_distance(real.moments, fake.moments)
        if min(real.size, fake.size) > 1
        else math.nan
    )


def distances(
    real: Statistics, fake: Statistics, network: str, prefix: str = ""
) -> dict[str, float]:
    """The Fréchet distance of the images or frames, unless the network sees none, and that of the clips, if any."""
    scores = {named(f"{prefix}fd", network): frechet(real, fake)} if real.width else {}
    if real.clips and fake.clips:
        scores[named(f"{prefix}fvd", network)] = frechet(real.clips, fake.clips)
    return scores


def compare(
    real: Statistics, fake: Statistics, network: str, work: EvalContext
) -> dict[str, float]:
    """A score that needs more samples than there are is NaN. Clips have only their `distances`."""
    scores = distances(real, fake, network)
    if real.clips:
        return scores
    x, y, nothing = real.rows.to(work.device), fake.rows.to(work.device), torch.tensor([math.nan])
    fewest = min(len(x), len(y))
    scores |= _with_spread(
        named("kd", network), _kernel_distances(x, y, work) if fewest > 1 else nothing
    )
    scores[named("precision", network)] = (
        _inside(y, x, work) if fewest > metrics.NEIGHBOUR else math.nan
    )
    scores[named("recall", network)] = (
        _inside(x, y, work) if fewest > metrics.NEIGHBOUR else math.nan
    )
    if len(fake.logits):
        splits = (
            metrics.inception_score(fake.logits)
            if len(fake.logits) >= 2 * metrics.SPLITS
            else nothing
        )
        scores |= _with_spread(named("score", network), splits)
    return scores


def too_few(real: Statistics, fake: Statistics) -> str | None:
    """What to tell the user if the sets are small."""
    what, enough, usual, needs = "clips", CLIPS, CLIPS, ""
    if real.clips and fake.clips:
        real, fake = real.clips, fake.clips
    else:
        what, enough, usual = "images", _IMAGES, KEPT
        needs = f", precision and recall {metrics.NEIGHBOUR + 1}, a classifier's score {2 * metrics.SPLITS}"
    if (fewest := min(real.size, fake.size)) >= enough:
        return None
    text = (
        f"{real.size:,} real and {fake.size:,} made {what} are too few for a Fréchet distance to publish, "
        f"which takes {usual:,}. With fewer it is too high, so compare it only at the same counts."
    )
    if fewest <= real.width:
        text += f" Its covariance of {real.width} features is singular."
    return text + (
        f" Distances need 2{needs}." if fewest < (2 * metrics.SPLITS if needs else 2) else ""
    )


def _with_spread(name: str, values: Tensor) -> dict[str, float]:
    return {name: float(values.mean())} | (
        {f"{name}_std": float(values.std(correction=0))} if len(values) > 1 else {}
    )


def _kernel_distances(real: Tensor, fake: Tensor, work: EvalContext) -> Tensor:
    subsets = metrics.kernel_subsets(len(fake), len(real))
    table = Table(len(subsets))
    for (n,) in work.deal(len(subsets), "kernel distance", 1):
        table.put([n], metrics.kernel_distance(fake[subsets[n][0]], real[subsets[n][1]])[None])
    return table.gather()


def _inside(points: Tensor, centres: Tensor, work: EvalContext) -> float:
    """The share of `points` that some centre has within reach of its k-th neighbour (Kynkäänniemi et al. 2019)."""
    norms, size = torch.linalg.vector_norm(centres, dim=1).square(), max(1, _CELLS // len(centres))
    radii, hits = Table(len(centres)), Table(len(points))
    for part in work.deal(len(centres), "neighbours", size):
        squares = metrics.squared_distances(centres[part.start : part.stop], centres, norms)
        radii.put(
            part, squares.topk(metrics.NEIGHBOUR + 1, largest=False).values[:, -1]
        )  # the nearest is itself
    reach = radii.gather().to(work.device)
    for part in work.deal(len(points), "precision and recall", size):
        squares = metrics.squared_distances(points[part.start : part.stop], centres, norms)
        hits.put(part, (squares <= reach).any(1).double())
    return float(hits.gather().mean())
