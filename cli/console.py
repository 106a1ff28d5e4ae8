"""Messages and progress bars, printed once for all ranks."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

import distributed as dist
from errors import UnreadableError

_T = TypeVar("_T")


@dist.primary_only
def notice(text: str) -> None:
    """Print once for the whole job, above the progress bar."""
    tqdm.write(text)
    sys.stdout.flush()


def some(names: Sequence[object], most: int = 20) -> str:
    """A list for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


class _Bar(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        # Printing a notice refreshes the bar, which would show it before its delay has passed.
        if not self.delay or self.format_dict["elapsed"] >= self.delay:
            super().display(msg, pos)


def progress_bar(total: int, unit: str, done: int = 0, aside: str | None = None) -> tqdm:
    """A bar on rank 0. With `aside`, a secondary task's name, it appears only if that is slow."""
    pause = 0.2 if sys.stderr.isatty() else 30  # a batch job's log file needs few lines
    return _Bar(
        desc=aside,
        total=total,
        initial=done,
        unit=unit,
        disable=not dist.is_primary(),
        mininterval=pause,
        maxinterval=60,
        dynamic_ncols=True,
        delay=max(2, pause) if aside else 0,
        leave=not aside,
    )


def with_progress(items: Iterable[_T], bar: tqdm | None = None) -> Iterator[_T]:
    """Yield `items`, restarting the time-out for each, so that waiting ranks see progress."""
    source = iter(items)
    while True:
        with dist.extra_time():
            try:
                item = next(source)
            except StopIteration:
                return
            yield item
        if bar is not None:
            bar.update()


@contextmanager
def leaving_out() -> Iterator[None]:
    """Report an unreadable sample, on whichever rank met it, and continue."""
    try:
        yield
    except UnreadableError as error:
        tqdm.write(f"{error}; left out")
