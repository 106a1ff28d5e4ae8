"""Tells whether a step that the script has left, or is validating, has had all its updates."""

import dis
import inspect
import sys
import traceback
from types import CodeType, FrameType

from .state import TrainingState


class Updates:
    """Compares what this step has updated with what both of the last two steps did."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._counts: dict[str, int] = {}
        self._last = self._before_last = set(state.optimizers)
        self.stepped: list[str] = []  # the optimiser of each `run.step` in this step

    def begin_step(self) -> None:
        self._counts = self._state.write_counts()
        self.stepped = []

    def end_step(self) -> None:
        self._before_last = self._last
        self._last = self.made()

    def made(self) -> set[str]:
        """The names of the objects that this step has updated."""
        counts = self._state.write_counts()
        return {*self.stepped, *(name for name in counts if counts[name] != self._counts[name])}

    def missing(self) -> list[str]:
        """Those that it has yet to update, with the optimisers first."""
        names = (self._last & self._before_last) - self.made()
        return sorted(names, key=lambda name: (name not in self._state.optimizers, name))

    def optimizers_are_done(self) -> bool:
        """An optimiser that has never stepped, as of a discriminator that joins later, is ignored."""
        optimizers = self._state.optimizers
        waiting = [name for name in self.missing() if name in optimizers and optimizers[name].state]
        return bool(self.stepped) and not waiting


def looping_frame() -> FrameType:
    """The script's frame that advances or closes the calling generator, also through tqdm's."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def is_unwinding(frame: FrameType) -> bool:
    """Whether an exception is taking `frame` out of its loop.

    Python closes a generator in the same way after an exception as after `break` or `return`.
    But those two are at an instruction that drops the iterator, and which cannot raise.
    """
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] not in ("POP_TOP", "POP_ITER")


def is_exiting_from(code: CodeType) -> bool:
    """Whether the script is ending by a `sys.exit` inside this function, which is like a `break`."""
    error = sys.exc_info()[1]
    frames = traceback.walk_tb(error.__traceback__) if isinstance(error, SystemExit) else ()
    return any(frame.f_code is code for frame, _ in frames)
