"""The formulas of the metrics: SSIM, Fréchet distance, KID, precision, recall and Inception score.

Those that take an `EvalContext` split their quadratic work among the ranks.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distributed.shares import Table
from model.ops.linear import linear
from sources.passes import EvalContext

NEIGHBOUR = 3  # the k of precision and recall
SPLITS = 10  # of the Inception score
SUBSETS, SUBSET_SIZE = 100, 1000  # of KID
_SEED = 2020  # torch-fidelity's, so that the same features give its KID and Inception score
_MAX_DISTANCES = 2**24  # held at once: 64 MB
_PUBLISHED_NAMES = {
    "fd_inception": "fid",
    "rfd_inception": "rfid",
    "sfd_inception": "sfid",
    "kd_inception": "kid",
    "score_inception": "inception_score",
    "perceptual_lpips": "lpips",
    "ppl_lpips": "ppl",
    "fvd_i3d": "fvd",
    "rfvd_i3d": "rfvd",
}


def score_name(metric: str, network: str) -> str:
    """A score is called `fid`, `lpips` and so on only if it comes from the published network."""
    return _PUBLISHED_NAMES.get(f"{metric}_{network}", f"{metric}_{network}")


def ssim(out: Tensor, image: Tensor) -> Tensor:
    """Wang et al. 2004, eq. 13, for each image of [N, C, H, W] in [-1, 1].

    The window is a Gaussian of 11 pixels with sigma 1.5, cut to fit a smaller image.
    The result is the mean over channels and window positions, without padding.
    """
    x, y = (out.float().clamp(-1, 1) + 1) / 2, (image.float() + 1) / 2
    maps = torch.cat([x, y, x * x + y * y, x * y], 1)
    groups, taps = maps.shape[1], min(11, *maps.shape[2:])
    offsets = torch.arange(taps, device=x.device) - (taps - 1) / 2
    window = (offsets.square() / (-2 * 1.5**2)).softmax(0)
    maps = F.conv2d(maps, window.expand(groups, 1, 1, taps), groups=groups)
    maps = F.conv2d(maps, window[:, None].expand(groups, 1, taps, 1), groups=groups)
    mean_x, mean_y, squares, product = maps.chunk(4, 1)
    cross, power = mean_x * mean_y, mean_x.square() + mean_y.square()
    luminance = (2 * cross + 0.01**2) / (power + 0.01**2)
    structure = (2 * (product - cross) + 0.03**2) / (squares - power + 0.03**2)
    return (luminance * structure).mean((1, 2, 3))


def moments(rows: Tensor) -> Tensor:
    """The sum of [1, row]ᵀ [1, row] over feature vectors [N, width], in float64.

    This one matrix holds the count, mean and covariance, and the matrices of two sets add up.
    """
    padded = F.pad(rows.double(), (1, 0), value=1)
    return padded.T @ padded


def moments_of_gaussian(mean: Tensor, covariance: Tensor, count: int) -> Tensor:
    """The `moments` of `count` vectors that have this mean and covariance."""
    return count * moments(mean[None]) + (count - 1) * F.pad(covariance.double(), (1, 0, 1, 0))


def count_of(moments: Tensor) -> int:
    return round(float(moments[0, 0]))


def mean_and_covariance(moments: Tensor) -> tuple[Tensor, Tensor]:
    count, mean = moments[0, 0], moments[0, 1:] / moments[0, 0]
    return mean, (moments[1:, 1:] - count * mean.outer(mean)) / (count - 1)


def _root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt()


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Heusel et al. 2017, eq. 6, from the `moments` of two sets. NaN if one has under 2 samples."""
    (mean_a, a), (mean_b, b) = mean_and_covariance(first), mean_and_covariance(second)
    if min(count_of(first), count_of(second)) < 2 or not (a + b).isfinite().all():
        return math.nan
    # With a = r rᵀ, the symmetric rᵀ b r has the eigenvalues of a b.
    # They stay real even if a or b is singular.
    root = _root(a)
    cross = torch.linalg.eigvalsh(root.T @ b @ root).clamp(min=0).sqrt().sum()
    distance = (mean_a - mean_b).square().sum() + a.trace() + b.trace() - 2 * cross
    return float(distance.clamp(min=0))


def frechet_error(real: Tensor, fake: Tensor, rows: Tensor, classes: Tensor | None) -> float:
    """The standard error of `frechet_distance` over seeds, by the delta method.

    `rows` has a row for some or all of the generated samples: its vector, or those of its frames.
    Every seed has the same `classes`, so only the spread within a class counts.
    """
    (real_mean, a), (mean, b) = mean_and_covariance(real), mean_and_covariance(fake)
    if len(rows) < 2 or not (a + b).isfinite().all():
        return math.nan
    # The distance's gradient by b is I - T, where T = r (rᵀ b r)^(-1/2) rᵀ carries b to a.
    root = _root(a)
    values, vectors = torch.linalg.eigh(root.T @ b @ root)
    kept = values > 1e-12 * values.max().clamp(min=0)
    half = root @ vectors[:, kept] / values[kept] ** 0.25
    parts = []
    for part in rows.split(2048):
        x = part.double().unflatten(1, (-1, len(mean))) - mean
        shift = 2 * x @ (mean - real_mean)
        parts.append((shift + x.square().sum(2) - (x @ half).square().sum(2)).mean(1))
    influence = torch.cat(parts)
    variance = influence.var()
    if classes is not None and len(found := classes.unique()) <= len(rows) / 2:
        groups = (influence[classes == number] for number in found)
        variance = torch.stack([len(x) * x.var(correction=0) for x in groups]).sum()
        variance /= len(rows) - len(found)
    return math.sqrt(variance * (rows.shape[1] // len(mean)) / count_of(fake))


def mmd(x: Tensor, y: Tensor) -> Tensor:
    """The unbiased squared MMD of two equally large sets (Bińkowski et al. 2018, eq. 4)."""
    count, width = x.shape
    xx, yy, xy = ((linear(a, b).double() / width + 1) ** 3 for a, b in ((x, x), (y, y), (x, y)))
    return (xx.sum() - xx.trace() + yy.sum() - yy.trace()) / (count * (count - 1)) - 2 * xy.mean()


def kernel_distances(real: Tensor, fake: Tensor, work: EvalContext) -> Tensor:
    """KID's estimates, one for each random subset."""
    if (size := min(SUBSET_SIZE, len(real), len(fake))) < 2:
        return torch.tensor([math.nan])
    count = 1 if len(real) == len(fake) == size else SUBSETS  # all subsets would be the same
    choose = np.random.RandomState(_SEED).choice
    subsets = [[choose(len(x), size, replace=False) for x in (fake, real)] for _ in range(count)]
    estimates = Table(count)
    for (n,) in work.deal(count, "kernel distance", 1):
        estimates.put([n], mmd(fake[subsets[n][0]], real[subsets[n][1]])[None])
    return estimates.gather()


def manifold_share(points: Tensor, centres: Tensor, work: EvalContext) -> float:
    """The share of `points` within the k-nearest-neighbour radius of any of `centres`.

    With real centres this is precision, and with generated ones recall (Kynkäänniemi et al. 2019).
    """
    if min(len(points), len(centres)) <= NEIGHBOUR:
        return math.nan
    norms = torch.linalg.vector_norm(centres, dim=1).square()
    block = max(1, _MAX_DISTANCES // len(centres))

    def squared_distances(x: Tensor) -> Tensor:
        return linear(-2 * x, centres, norms).add_(x.square().sum(1, keepdim=True))

    radii, hits = Table(len(centres)), Table(len(points))
    for part in work.deal(len(centres), "nearest neighbours", block):
        nearest = squared_distances(centres[part]).topk(NEIGHBOUR + 1, largest=False)
        radii.put(part, nearest.values[:, -1])  # k + 1, since the nearest is the centre itself
    radius = radii.gather().to(work.device)
    for part in work.deal(len(points), "precision and recall", block):
        hits.put(part, (squared_distances(points[part]) <= radius).any(1).double())
    return float(hits.gather().mean())


def inception_scores(logits: Tensor) -> Tensor:
    """exp E[KL(p(y|x) || p(y))] for each split of the shuffled samples (Salimans et al. 2016)."""
    if len(logits) < 2 * SPLITS:
        return torch.tensor([math.nan])
    order, scores = np.random.RandomState(_SEED).permutation(len(logits)), []
    for split in np.split(order, [n * len(order) // SPLITS for n in range(1, SPLITS)]):
        p = logits[split].double().softmax(1)
        scores.append(torch.special.entr(p.mean(0)).sum() - torch.special.entr(p).sum(1).mean())
    return torch.stack(scores).exp()


def mean_and_std(name: str, values: Tensor) -> dict[str, float]:
    std = {f"{name}_std": float(values.std(correction=0))} if len(values) > 1 else {}
    return {name: float(values.mean()), **std}
