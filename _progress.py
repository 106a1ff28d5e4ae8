"""Long work outside a training loop: each piece moves a bar, and counts as progress for the ranks that wait."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

import distributed as dist

_T = TypeVar("_T")


def late_bar(total: int, what: str) -> tqdm:
    """Shown only for a long wait."""
    pause = 0.2 if sys.stderr.isatty() else 30
    quiet = not dist.is_primary()
    return tqdm(desc=what, total=total, delay=max(2, pause), mininterval=pause, leave=False, disable=quiet)


def counted(items: Iterable[_T], bar: tqdm) -> Iterator[_T]:
    """`items`, each with its own extra time in which to be made and used."""
    source = iter(items)
    while True:
        with dist.extra_time():
            try:
                item = next(source)
            except StopIteration:
                return
            yield item
        bar.update()


def deal(count: int, size: int, bar: tqdm) -> Iterator[range]:
    """This rank's pieces of `range(count)`, cut in the same places on any number of ranks. `bar` counts for all."""
    stride = size * dist.get_world_size()
    with bar:
        for start in range(dist.get_rank() * size, count, stride):
            with dist.extra_time():
                yield range(start, min(start + size, count))
            bar.update(min(stride, count - bar.n))
