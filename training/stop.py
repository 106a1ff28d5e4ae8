"""Signals and the time limit ask for a stop. The ranks agree on it, and save, at the end of a step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.loader import SIGNALS


class Stop:
    def __init__(self, deadline: float | None) -> None:
        self._deadline = deadline
        self._signal: signal.Signals | None = None

    def reason(self) -> str | None:
        if self._signal is not None:
            return self._signal.name
        return "--time_limit" if self._deadline is not None and time.monotonic() > self._deadline else None

    def _note(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:  # SIGTERM may come twice unasked: from SLURM and from torchrun
            raise KeyboardInterrupt
        self._signal = signal.Signals(number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = list(SIGNALS) if threading.current_thread() is threading.main_thread() else []
        if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            numbers.remove(signal.SIGHUP)  # under nohup
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
