"""Facts about a dataset for the training plan, from its labels and a few image headers."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import media
from runtime.evaluation import spread

from .listing import PROBES


def used_classes(classes: Sequence[str], count: int, label: Callable[[int], Any]) -> list[int]:
    if not classes or isinstance(label(0), list):
        return []
    used = set()
    # A few evenly spaced samples usually show every class, which saves reading all the labels.
    for index in itertools.chain(spread(count, 8 * len(classes)), range(count)):
        used.add(label(index))
        if len(used) == len(classes):
            break
    return sorted(used)


def label_vectors(wanted: int, count: int, label: Callable[[int], Any]) -> list[list[float]]:
    return [label(index) for index in spread(count, wanted)] if isinstance(label(0), list) else []


def enlarged(
    path: str, size: tuple[int, int], crop: str, count: int, sides: Callable[[int], Sequence[int]]
) -> str | None:
    """A warning if most samples are smaller than `size`. `sides(i)` starts with height, width."""
    found = []
    for index in spread(count, PROBES):
        with suppress(ValueError):
            height, width, *_ = sides(index)
            found.append((height, width))
    too_short = all if crop == "pad" else any  # of the two sides
    small = sorted(own for own in found if too_short(a < b for a, b in zip(own, size)))
    if len(small) <= len(found) / 2:
        return None
    return (
        f"warning: most of {path} is enlarged to reach --size {media.format_size(size)}, which "
        f"adds no detail; a typical sample has the size {media.format_size(small[len(small) // 2])}"
    )
