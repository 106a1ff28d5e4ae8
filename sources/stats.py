"""Finds a dataset's non-empty classes and default size, from its labels and a few headers."""

import itertools
import statistics
from collections.abc import Callable, Sequence

import distributed as dist
import media
from cli.console import some
from distributed.shares import spread
from errors import UnreadableError, UserError

from .base import Label, Source
from .listing import PROBES, read_spread


def used_classes(
    classes: Sequence[str],
    count: int,
    label: Callable[[int], Label],
    read: Callable[[int], object] = lambda index: None,
) -> list[int]:
    """The classes that have samples. A class none of whose samples can be `read` is an error."""
    if not classes or isinstance(label(0), list):
        return []
    used = set()
    failures = dict[int, Exception]()
    # A few evenly spaced samples usually show every class, which saves reading all the labels.
    for index in itertools.chain(spread(count, 8 * len(classes)), range(count)):
        if not isinstance(number := label(index), list) and number not in used:
            try:
                with dist.extra_time():
                    read(index)
                used.add(number)
            except (ValueError, UnreadableError) as error:
                failures[number] = error
        if len(used) == len(classes):
            break
    if lost := sorted(failures.keys() - used):
        raise UserError(
            f"no file of these classes can be read: {some([classes[n] for n in lost])}. "
            f"Repair or remove their files.\n  {failures[lost[0]]}"
        )
    return sorted(used)


def _sizes(count: int, probes: int, sides: Callable[[int], Sequence[int]]) -> list[tuple[int, int]]:
    return [(height, width) for _, (height, width, *_) in read_spread(count, probes, sides)]


def shapes(source: Source, count: int) -> list[tuple[int, int, int]]:
    """The height, width and channels of up to 64 of the first `count` images."""
    return [shape for _, shape in read_spread(count, 64, source.measure)]


def default_size(count: int, sides: Callable[[int], Sequence[int]], most: int) -> tuple[int, int]:
    """`most`, or for smaller data the largest power of two that does not enlarge it.

    The smallest tenth of the samples is ignored, as most photo sets have a few thumbnails.
    """
    shorter = sorted(map(min, _sizes(count, 32, sides))) or [most]
    side = shorter[len(shorter) // 10]
    side = most if side >= most else 2 ** (side.bit_length() - 1)
    return side, side


def default_size_of(source: Source, most: int) -> tuple[int, int]:
    if stored := getattr(source, "stored_sizes", None):  # an LMDB is read only at its own sizes
        return max([size for size in stored if max(size) <= most] or [min(stored)])
    return default_size(len(source), source.measure, most)


def source_size(images: Source, size: tuple[int, int]) -> tuple[int, int] | None:
    """The size of a source whose partner has `size`. Smaller sources keep their scale."""
    if not (sources := images.sources):
        return None
    heights = _sizes(len(images), PROBES, lambda n: (sources.measure(n)[0], images.measure(n)[0]))
    scale = min(1, statistics.median_low([own / other for own, other in heights] or [1]))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def enlarged(
    path: str, size: tuple[int, int], crop: str, count: int, sides: Callable[[int], Sequence[int]]
) -> str | None:
    """A warning if most samples are smaller than `size`. `sides(i)` starts with height, width."""
    found = _sizes(count, PROBES, sides)
    too_short = all if crop == "pad" else any  # of the two sides
    small = sorted(own for own in found if too_short(a < b for a, b in zip(own, size)))
    if len(small) <= len(found) / 2:
        return None
    return (
        f"warning: most of {path} is enlarged to reach --size {media.format_size(size)}, which "
        f"adds no detail; a typical sample has the size {media.format_size(small[len(small) // 2])}"
    )
