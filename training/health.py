"""Detects a diverged run from its losses, so that its last healthy checkpoint is never pruned."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from errors import UserError

_EXPLODED, _RISEN = 100, 3  # multiples of the lowest loss so far
_FLOOR = 0.1  # a lowest loss below this counts as this, so that a new loss term is no explosion
_WINDOW = 5  # steps. Their median ignores one bad batch, or the spike of a lazy regulariser


class DivergedError(UserError):
    pass


@dataclass
class Health:
    """It is the same on all ranks, and is stored in the checkpoint."""

    recent: list[float] = field(default_factory=list)
    lowest: float = math.inf  # the lowest median of `recent` so far
    diverged: bool = False
    good_step: int = 0  # the last step whose loss had not exploded
    low_step: int = 0  # the last step whose loss had not even tripled

    def update(self, step: int, loss: float, worst: float) -> None:
        """`loss` is the step's total, or NaN if it was skipped. Above `worst` it has exploded."""
        loss = math.inf if math.isnan(loss) else abs(loss)
        self.recent = [*self.recent[1 - _WINDOW :], loss]
        level = statistics.median_low(self.recent)
        if len(self.recent) == _WINDOW or self.lowest == math.inf:
            self.lowest = min(self.lowest, level)
        limit = min(_EXPLODED * max(self.lowest, _FLOOR), worst)
        # A run has recovered only when its loss is back where it was.
        recovered = level < min(2 * self.lowest + _FLOOR / 10, limit)
        self.diverged = not recovered if self.diverged else level >= limit
        if not self.diverged and loss < limit:
            self.good_step = step
            if level <= _RISEN * max(self.lowest, _FLOOR):
                self.low_step = step

    def healthy(self, saved: Sequence[int]) -> list[int]:
        """Of the `saved` steps: the newest that is known to be healthy, and one that may be.

        The loss of step n tests the weights that were saved after step n - 1.
        """
        proven = [step for step in saved if step < self.good_step][-1:]
        return proven + [step for step in saved if step == self.good_step]

    def before_rise(self, saved: Sequence[int]) -> list[int]:
        return [step for step in saved if step <= self.low_step][-1:]
