"""Reads and writes reference batches: Inception's statistics in an .npz, as ADM stores them."""

import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cli.console import with_progress
from distributed.shares import spread
from errors import UnreadableError, UserError
from media import to_uint8
from sources.data import Data

from .features import rgb
from .scores import mean_and_covariance, moments_of_gaussian
from .statistics import Statistics

_IMAGES = 10_000  # in each of ADM's batches, for precision and recall
_COUNT = 50_000  # a file does not say how many images its statistics are from
# For each field of `Statistics`: the names of its mean and covariance, and their width.
_ARRAYS = {"moments": ("mu", "sigma", 2048), "spatial_moments": ("mu_s", "sigma_s", 2023)}


class Reference(NamedTuple):
    moments: dict[str, Tensor]  # by their fields in `Statistics`; pytorch-fid has no spatial ones
    has_images: bool


def read_reference(path: str) -> Reference | None:
    if not (path.lower().endswith(".npz") and zipfile.is_zipfile(path)):
        return None
    found = {}
    try:
        with np.load(path) as arrays:  # reads only the arrays that are asked for
            for field, (mu, sigma, width) in _ARRAYS.items():
                if mu not in arrays or sigma not in arrays:
                    break
                mean, covariance = (torch.from_numpy(arrays[x].astype(float)) for x in (mu, sigma))
                if (mean.shape, covariance.shape) != ((width,), (width, width)):
                    raise UserError(
                        f"{mu} and {sigma} in {path} have the shapes {list(mean.shape)} and "
                        f"{list(covariance.shape)}, so they are not statistics of Inception's "
                        f"{width} features."
                    )
                found[field] = moments_of_gaussian(mean, covariance, _COUNT)
            return Reference(found, "arr_0" in arrays) if found else None
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read the statistics in {path}: {error}") from error


def write_reference(data: Data, statistics: Statistics, out: Path) -> None:
    images = []
    for index in with_progress(spread(len(data), _IMAGES)):
        with suppress(UnreadableError):  # the pass for the statistics has named it
            images.append(to_uint8(rgb(data[index].input[None] / 127.5 - 1)).permute(0, 2, 3, 1))
    arrays: dict[str, Any] = {}
    for field, (mu, sigma, _) in _ARRAYS.items():
        arrays[mu], arrays[sigma] = mean_and_covariance(getattr(statistics, field))
    with open(out, "wb") as file:
        np.savez(file, torch.cat(images).contiguous(), **arrays)
