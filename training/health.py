"""Notices that a run's loss has risen far above its own lowest. It only warns."""

import math
import statistics
from dataclasses import dataclass, field

from errors import UserError

_RISE = 3  # times the lowest loss
_WINDOW = 9  # steps. Their median ignores a few bad batches, and a lazy regulariser's spikes


class DivergedError(UserError):
    pass


@dataclass
class Health:
    """It is the same on all ranks, and is stored in the checkpoint."""

    recent: list[float] = field(default_factory=list)
    lowest: float = math.inf  # the lowest median of `recent` so far
    largest_fall: float = 0  # between two medians: the scale of a loss that can be negative
    highest: float = -math.inf
    diverged: bool = False
    good_step: int = 0  # the last step whose loss had not risen

    def update(self, step: int, loss: float) -> None:
        """`loss` is NaN if the step was skipped."""
        loss = math.inf if math.isnan(loss) else loss
        self.recent = [*self.recent[1 - _WINDOW :], loss]
        level = statistics.median_low(self.recent)
        if math.isfinite(level) and (len(self.recent) == _WINDOW or self.lowest == math.inf):
            self.lowest = min(self.lowest, level)
            self.highest = max(self.highest, level)
            self.largest_fall = max(self.largest_fall, self.highest - level)
        scale = self.lowest if self.lowest > 0 else max(-self.lowest, self.largest_fall)
        limit = self.lowest + (_RISE - 1) * scale
        # A run has recovered only when its loss is nearly back where it was.
        threshold = self.lowest + scale if self.diverged else limit
        self.diverged = level == math.inf or level > threshold
        if not self.diverged and loss <= limit and math.isfinite(loss):
            self.good_step = step
