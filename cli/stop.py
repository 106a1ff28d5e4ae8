"""Turns signals and --time_limit into a request to stop, which a stuck worker cannot block."""

import io
import itertools
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn, TypeVar

import distributed as dist

_T = TypeVar("_T")
_Handler = Callable[[int, FrameType | None], object] | int | None

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_PATIENCE = 5  # seconds for a sample to arrive after a signal; torchrun allows 30 for everything


class GaveUp(BaseException):
    """Interrupts a wait or a sample grid. It is not an Exception, so nothing swallows it."""


class _Stop:
    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        # While a run validates: saves it and exits. All ranks call it together.
        self.abandon_validation: Callable[[], NoReturn] | None = None
        self._deadline: float | None = None
        self._patience = 0  # seconds, inside `interruptible`
        self._handlers: dict[int, _Handler] = {}  # those that ours have replaced

    def reason(self) -> str | None:
        if self.signal is not None:
            return self.signal.name
        if self._deadline is not None and time.monotonic() > self._deadline:
            return "--time_limit"
        return None

    @contextmanager
    def listening(self, deadline: float | None) -> Iterator[None]:
        numbers = list(SIGNALS) if threading.current_thread() is threading.main_thread() else []
        if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            numbers.remove(signal.SIGHUP)  # under nohup
        self._deadline = deadline
        self._handlers = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            self.signal = self._deadline = self.abandon_validation = None
            while self._handlers:
                signal.signal(*self._handlers.popitem())

    def _note(self, number: int, _: object) -> None:
        # SIGTERM may come twice unasked: from SLURM and from torchrun.
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = signal.Signals(number)
        self._set_alarm(self._patience)
        for file in (1, 2):
            _mute_if_blocked(file)

    def _set_alarm(self, seconds: int) -> None:
        if self._handlers:
            self._handlers.setdefault(signal.SIGALRM, signal.signal(signal.SIGALRM, self._give_up))
            signal.alarm(seconds)

    def _give_up(self, *_: object) -> None:
        if self._patience:
            raise GaveUp

    @contextmanager
    def interruptible(self, patience: int = _PATIENCE) -> Iterator[None]:
        """A block that raises GaveUp if it outlasts a stop request by `patience` seconds."""
        try:
            self._patience = patience
            if self.signal:
                self._set_alarm(patience)
            elif self._deadline is not None:
                self._set_alarm(patience + max(0, math.ceil(self._deadline - time.monotonic())))
            yield
        finally:
            self._patience = 0
            if self.signal or self._deadline is not None:
                self._set_alarm(0)

    def between(self, items: Iterable[_T], count: int) -> Iterator[_T]:
        """This rank's `items`, of `count` on all ranks. Before each, validation may stop."""
        if self.abandon_validation is None:
            yield from items
            return
        source = iter(items)
        for _ in range(math.ceil(count / dist.get_world_size())):  # as often on every rank
            item = list(itertools.islice(source, 1))
            if dist.any_rank(self.reason() is not None):
                self.abandon_validation()
            yield from item


stop = _Stop()


def _mute(file: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), file)


def _mute_if_blocked(file: int) -> None:
    if not select.select([], [file], [], 1)[1]:
        _mute(file)


class _OptionalOutput:
    """A stream that drops its text if the reader is gone, as `tee` is after Ctrl-C."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            if stop.signal:
                _mute_if_blocked(self._stream.fileno())
            action(*arguments)
        except OSError:
            _mute(self._stream.fileno())


def ignore_broken_output() -> None:
    """From now on no `print`, a script's own included, can end the run."""
    for name, original in (("stdout", sys.__stdout__), ("stderr", sys.__stderr__)):
        if original is not None and getattr(sys, name) is original:
            setattr(sys, name, _OptionalOutput(original))
