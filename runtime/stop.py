"""Turns signals and --time_limit into a request to stop, which a stuck worker cannot block."""

import io
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_PATIENCE = 5  # seconds for a sample to arrive after a signal; torchrun allows 30 for everything


class GaveUp(BaseException):
    """Interrupts a wait for data. It is not an Exception, so a dataset cannot swallow it."""


class _Stop:
    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.gave_up = False  # whether a wait was cut short, so that scores would be incomplete
        self._deadline: float | None = None
        self._waiting = False

    def reason(self) -> str | None:
        if self.signal is not None:
            return self.signal.name
        return (
            "--time_limit"
            if self._deadline is not None and time.monotonic() > self._deadline
            else None
        )

    @contextmanager
    def listening(self, deadline: float | None) -> Iterator[None]:
        numbers = list(SIGNALS) if threading.current_thread() is threading.main_thread() else []
        if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            numbers.remove(signal.SIGHUP)  # under nohup
        self._deadline = deadline
        self._before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            self.signal, self.gave_up, self._deadline = None, False, None
            for number, handler in self._before.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        # SIGTERM may come twice unasked: from SLURM and from torchrun.
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._before.setdefault(signal.SIGALRM, signal.signal(signal.SIGALRM, self._give_up))
        self.signal = signal.Signals(number)
        signal.alarm(_PATIENCE if self._waiting else 0)
        for file in (1, 2):
            _mute_if_blocked(file)

    def _give_up(self, *_: object) -> None:
        if self._waiting:
            self.gave_up = True
            raise GaveUp

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block that raises GaveUp if it outlasts a signal by some seconds."""
        if self.gave_up:
            raise GaveUp
        try:
            self._waiting = True
            if self.signal:
                signal.alarm(_PATIENCE)
            yield
        finally:
            self._waiting = False
            if self.signal:
                signal.alarm(0)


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

    def __getattr__(self, name: str) -> Any:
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
