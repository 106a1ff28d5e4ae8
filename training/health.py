"""Whether a run has diverged, judged by its losses and its skipped updates, and which checkpoints came before that."""

import math
from collections.abc import Sequence
from typing import Any

from errors import UserError

_FACTOR, _FLOOR = (
    100,
    0.1,
)  # a loss has exploded at this many times its lowest level, or times the floor if higher
_RISE = 3  # short of that, a rise by this factor gets no warning, but spares the checkpoint from before it
_STREAK, _WINDOW = 3, 16  # a lazy regulariser's spike lasts one step, and so does an unlucky batch


class DivergedError(UserError):
    pass


class Health:
    """Every rank holds the same `record`, which a checkpoint keeps."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.record: dict[str, Any] = {
            "usual": None,
            "lowest": None,
            "since": None,
            "recent": [],
            **saved,
        }
        self.worst = math.inf

    def forget_level(self) -> None:
        """For when the loss itself has been changed."""
        if not self.diverged:
            self.record |= {"usual": None, "lowest": None}

    @property
    def diverged(self) -> bool:
        return self.record["since"] is not None

    def judge(self, step: int, loss: float, skipped: bool) -> None:
        """`loss` is the sum of the step's losses, over the whole batch."""
        record, loss = self.record, abs(loss)
        limit = math.inf if record["lowest"] is None else _FACTOR * max(record["lowest"], _FLOOR)
        bad = skipped or not loss < min(limit, self.worst)
        recent = record["recent"] = [
            *record["recent"][1 - _WINDOW :],
            (step, loss if math.isfinite(loss) else -1, bad),
        ]
        bad_steps = [number for number, _, was_bad in recent if was_bad]
        if self.diverged:  # it has recovered only once the loss is back where it was
            level = sum(x for _, x, _ in recent) / len(recent)
            if not bad_steps and level <= 2 * (record["usual"] or level) + _FLOOR / 10:
                record["since"] = None
        elif len(streak := self._streak()) >= _STREAK or 2 * len(bad_steps) >= _WINDOW:
            record["since"] = streak[0] if len(streak) >= _STREAK else bad_steps[0]
        elif not bad:
            record["usual"] = (
                loss if record["usual"] is None else 0.9 * record["usual"] + 0.1 * loss
            )
            record["lowest"] = min(
                record["usual"], math.inf if record["lowest"] is None else record["lowest"]
            )

    def _streak(self) -> list[int]:
        """The latest steps, for as far back as they are all bad."""
        recent = self.record["recent"]
        return [step for n, (step, _, _) in enumerate(recent) if all(bad for *_, bad in recent[n:])]

    @property
    def first_bad_step(self) -> int | None:
        return self.record["since"] or next(iter(self._streak()), None)

    def sound(self, saved: Sequence[int], step: int) -> list[int]:
        """Of the steps `saved`, the newest whose weights gave a good loss; then any newer one from before the trouble.

        A step's loss is that of the weights before it, so the last save before a bad step may be spoilt already.
        """
        bad = self.first_bad_step or step + 1
        return [
            *[number for number in saved if number < bad - 1][-1:],
            *(x for x in saved if x == bad - 1),
        ]

    def note_save(self, step: int) -> None:
        """Keep in mind the last checkpoint from before the loss rose a long way, if it ever does."""
        usual, lowest = self.record["usual"], self.record["lowest"]
        if usual is not None and not self.diverged and usual <= _RISE * max(lowest, _FLOOR):
            self.record["last_low"] = step
