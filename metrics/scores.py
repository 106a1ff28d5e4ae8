"""The arithmetic of the scores, on tensors. What grows with the square of the samples comes in pieces."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOUR = 3  # the k of precision and recall
SPLITS = 10  # of the Inception score
SUBSETS, SUBSET_SIZE = 100, 1000  # of KID
_SEED = 2020  # torch-fidelity's, so that the same features give its KID and Inception score


def ssim(out: Tensor, image: Tensor) -> Tensor:
    """Wang et al. 2004, eq. 13, for each of [N, C, H, W] in [-1, 1]: the mean over channels and whole windows.

    The window is a Gaussian of 11 pixels with sigma 1.5, cut to fit a smaller image.
    """
    x, y = (out.float().clamp(-1, 1) + 1) / 2, (image.float() + 1) / 2
    maps = torch.cat([x, y, x * x + y * y, x * y], 1)
    groups, taps = maps.shape[1], min(11, *maps.shape[2:])
    window = (
        (torch.arange(taps, device=x.device) - (taps - 1) / 2).square() / (-2 * 1.5**2)
    ).softmax(0)
    for kernel in (window.expand(groups, 1, 1, taps), window[:, None].expand(groups, 1, taps, 1)):
        maps = F.conv2d(maps, kernel, groups=groups)
    mean_x, mean_y, squares, product = maps.chunk(4, 1)
    cross, power = mean_x * mean_y, mean_x.square() + mean_y.square()
    luminance = (2 * cross + 0.01**2) / (power + 0.01**2)
    structure = (2 * (product - cross) + 0.03**2) / (squares - power + 0.03**2)
    return (luminance * structure).mean((1, 2, 3))


def code_use(counts: Tensor) -> tuple[float, float]:
    """The share of the codes that occur, and the perplexity of their frequencies."""
    return float((counts > 0).double().mean()), float(
        torch.special.entr(counts.double() / counts.sum()).sum().exp()
    )


def moments(rows: Tensor) -> Tensor:
    """The sum of [1, row]ᵀ [1, row] in float64. It holds count, mean and covariance, and those of two sets add up."""
    padded = F.pad(rows.double(), (1, 0), value=1)
    return padded.T @ padded


def _gaussian(sums: Tensor) -> tuple[Tensor, Tensor]:
    count, mean = sums[0, 0], sums[0, 1:] / sums[0, 0]
    return mean, (sums[1:, 1:] - count * mean.outer(mean)) / (count - 1)


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Heusel et al. 2017, eq. 6, between two sets' `moments`."""
    (mean_a, a), (mean_b, b) = _gaussian(first), _gaussian(second)
    if not (a.isfinite().all() and b.isfinite().all()):
        return float("nan")
    # With a = r rᵀ, the symmetric rᵀ b r has the eigenvalues of a b, and they stay real if either is singular.
    values, vectors = torch.linalg.eigh(a)
    root = vectors * values.clamp(min=0).sqrt()
    shared = torch.linalg.eigvalsh(root.T @ b @ root).clamp(min=0).sqrt().sum()
    return float(
        ((mean_a - mean_b).square().sum() + a.trace() + b.trace() - 2 * shared).clamp(min=0)
    )


def kernel_subsets(n_fake: int, n_real: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows of both sets for each of KID's estimates."""
    draw, size = np.random.RandomState(_SEED).choice, min(SUBSET_SIZE, n_fake, n_real)
    count = 1 if n_fake == n_real == size else SUBSETS  # every subset would be the whole set
    return [
        (draw(n_fake, size, replace=False), draw(n_real, size, replace=False)) for _ in range(count)
    ]


def kernel_distance(x: Tensor, y: Tensor) -> Tensor:
    """The unbiased squared MMD of two equally large sets, with the cubic kernel (Bińkowski et al. 2018, eq. 4)."""
    count, width = x.shape
    xx, yy, xy = (((a @ b.T).double() / width + 1) ** 3 for a, b in ((x, x), (y, y), (x, y)))
    return (xx.sum() - xx.trace() + yy.sum() - yy.trace()) / (count * (count - 1)) - 2 * xy.mean()


def squared_distances(some: Tensor, rows: Tensor, norms: Tensor) -> Tensor:
    """From each of `some` to each of `rows`, whose squared lengths are `norms`."""
    return torch.addmm(norms, some, rows.T, alpha=-2).add_(some.square().sum(1, keepdim=True))


def inception_score(logits: Tensor) -> Tensor:
    """exp E[KL(p(y|x) || p(y))] (Salimans et al. 2016, section 4) for each split of the shuffled samples."""
    order, scores = np.random.RandomState(_SEED).permutation(len(logits)), []
    for split in range(SPLITS):
        p = (
            logits[order[split * len(order) // SPLITS : (split + 1) * len(order) // SPLITS]]
            .double()
            .softmax(1)
        )
        scores.append(torch.special.entr(p.mean(0)).sum() - torch.special.entr(p).sum(1).mean())
    return torch.stack(scores).exp()


def trimmed_mean(values: Tensor) -> float:
    """The mean from the 1st to the 99th percentile, as perceptual path length takes it."""
    if values.isnan().any():
        return float("nan")
    low, high = (
        values.quantile(0.01, interpolation="lower"),
        values.quantile(0.99, interpolation="higher"),
    )
    return float(values[(low <= values) & (values <= high)].double().mean())
