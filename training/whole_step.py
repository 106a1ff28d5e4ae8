"""Saves only whole steps: when the script leaves its loop, and when a stop falls in validation."""

import dis
import inspect
import sys
import traceback
from types import CodeType, FrameType

from torch.optim.optimizer import StateDict

import distributed as dist
from errors import UserError

from .record import Recorder
from .state import TrainingState


class WholeSteps:
    """A step is whole once it has updated all that both of the last two steps did.

    A stop during validation or sampling saves the state from before they began. The resumed run
    repeats that step without its updates, to reach them again. `unvalidated` lists those updates.
    """

    def __init__(
        self, state: TrainingState, record: Recorder, batch: int, unvalidated: list[str] | None
    ) -> None:
        self._state = state
        self._record = record
        self._batch = batch
        self._counts: dict[str, int] = {}
        self._last = self._before_last = set(state.optimizers)
        self.stepped: list[str] = []  # the optimiser of each `run.step` in this step
        self.in_step = False

        self._repeat_until = unvalidated
        self._repeat_state: StateDict = {}
        self.before_validation: tuple[list[str], StateDict | None] | None = None

        self.looping_code: CodeType | None = None  # of the script's function that has the loop
        self.left_by_exception = False
        self._left: tuple[bool, list[str]] | None = None  # any update made, and those missing
        self.left_state: StateDict | None = None  # as it was when the loop was left

    def begin_step(self) -> None:
        self._counts = self._state.write_counts()
        self.stepped = []
        self.in_step = True

    def end_step(self) -> None:
        self._before_last = self._last
        self._last = self._made()
        self._record.images += self._batch
        self.before_validation = None
        self.in_step = False

    def _made(self) -> set[str]:
        """The names of the objects that this step has updated."""
        counts = self._state.write_counts()
        return {*self.stepped, *(name for name in counts if counts[name] != self._counts[name])}

    def _missing(self) -> list[str]:
        """Those that it has yet to update, with the optimisers first."""
        names = (self._last & self._before_last) - self._made()
        return sorted(names, key=lambda name: (name not in self._state.optimizers, name))

    # A stop during validation or sampling.

    def prepare_for_stop(self) -> bool:
        """Copy the state, which validation may change for a while, as by swapping in an EMA.

        Returns whether it made a new copy. It makes none while an optimiser has yet to step.
        """
        if self._repeat_until is not None and len(self.stepped) < len(self._repeat_until):
            return False
        self.end_repeat()
        if self.before_validation and self.before_validation[0] == self.stepped:
            return False
        optimizers = self._state.optimizers  # one with no state may belong to a later phase
        waiting = [x for x in self._missing() if x in optimizers and optimizers[x].state]
        if self._made() and (waiting or not self.stepped):
            return False
        state = self._state.copy(optimizers=False) if dist.is_primary() else None
        self.before_validation = list(self.stepped), state
        self._record.means.mark()
        return True

    def save_unvalidated(self) -> None:
        stepped, state = self.before_validation or (self.stepped, None)
        self._record.means.drop_since_mark()
        self.in_step = False
        if stepped:
            self._record.images += self._batch
        else:  # the script validates before it trains
            self._record.step -= 1
        self._record.save(state, unvalidated=stepped or None)

    @property
    def repeating(self) -> bool:
        """Whether the checkpoint already holds what the script is now computing."""
        return self._repeat_until is not None

    def begin_repeat(self) -> None:
        self._record.step -= 1
        self._record.images -= self._batch
        self._repeat_state = self._state.copy(optimizers=False)

    def end_repeat(self) -> None:
        if self.repeating:
            self._state.rewind(self._repeat_state)
            self._repeat_until = None
            self._repeat_state = {}

    # Leaving the loop early.

    def leave_loop(self, frame: FrameType | None) -> None:
        """`frame` is the one that closes the generator of steps."""
        is_loop = frame is not None and frame.f_code is self.looping_code
        self.left_by_exception = bool(frame and is_loop and _is_unwinding(frame))
        self._left = bool(self._made()), self._missing()
        if dist.is_primary() and not self.left_by_exception:
            # The script may change the state after its loop.
            self.left_state = self._state.copy(optimizers=True)

    def was_cut_by_exception(self) -> bool:
        """A `sys.exit` inside the loop's function is like a `break`."""
        error = sys.exc_info()[1]
        frames = traceback.walk_tb(error.__traceback__) if isinstance(error, SystemExit) else ()
        is_exiting = any(frame.f_code is self.looping_code for frame, _ in frames)
        return self.left_by_exception and not is_exiting

    def left_after_updates(self) -> bool:
        """Whether the loop was left after all of the step's updates, and not before any."""
        if self._left is None:  # the script still holds the generator
            self.leave_loop(None)
        assert self._left is not None
        began, missing = self._left
        self._left = None
        if began and missing:
            raise UserError(
                f"the loop was left in step {self._record.step} before `{missing[0]}` was updated, "
                "so that half step was not saved. Put `break` at the end of the loop."
            )
        return began


def looping_frame() -> FrameType:
    """The script's frame that advances or closes the calling generator, also through tqdm's."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _is_unwinding(frame: FrameType) -> bool:
    """Whether an exception is taking `frame` out of its loop.

    Python closes a generator in the same way after an exception as after `break` or `return`.
    But those, and `islice`, are at an instruction that drops or ends the iterator.
    """
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return instruction not in ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR")
