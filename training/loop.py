"""What happens when a script leaves one of `Run`'s loops before its end."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Generic, TypeVar

import distributed as dist
from distributed.job import job
from errors import UserError

_T = TypeVar("_T")
# Where a `for` drops its iterator: at `break` and `return`, or once a wrapper such as `islice` has had enough.
_ENDS = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR")


class Loop(Generic[_T]):
    """Each `for` gets a generator of its own, which ends with it even where the script has given this a name."""

    def __init__(self, start: Callable[[], Iterator[_T]]) -> None:
        self._start, self._begun = start, list[Iterator[_T]]()

    def __iter__(self) -> Iterator[_T]:
        return self._begun.pop() if self._begun else self._start()

    def __next__(self) -> _T:
        self._begun = self._begun or [self._start()]
        return next(self._begun[0])

    def close(self) -> None:
        self._begun.clear()


class _Unfinished:
    """The step that a script is in, and has not finished by going round its loop."""

    def __init__(self) -> None:
        self._save: Callable[[], None] | None = None
        self._torn = False

    def begin(self, save: Callable[[], None]) -> None:
        self._save, self._torn = save, False

    def forget(self) -> None:
        self._save = None

    def save(self, even_if_torn: bool = False) -> None:
        save, self._save = self._save, None
        if save and (even_if_torn or not self._torn):
            save()

    def loop_closed(self) -> None:
        """An exception closes a generator just as `break` does. Only the script's place in its code tells which."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
            frame = frame.f_back
        if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] not in _ENDS:
            self._torn = True
            return
        try:
            self.save()
        except (
            UserError,
            dist.CheckpointError,
        ) as error:  # no exception gets out of a generator that is closing
            assert job.watchdog is not None
            job.watchdog.end_job(f"error: {error}")


unfinished = _Unfinished()
