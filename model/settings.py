"""A network's settings, and how its config rejects one."""

import math
from collections.abc import Sequence
from typing import Any

Settings = dict[str, Any]  # by name: the fields of a config, or the options of `generate`


class SettingError(ValueError):
    """It names the setting, so that a script can name the flag."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(setting, problem)
        self.setting = setting

    def __str__(self) -> str:
        return " ".join(self.args)


def check_size(size: Sequence[int], cell: int, what: str) -> None:
    """Refuse a size that is no multiple of `cell`, and suggest the nearest ones."""

    def text(sides: Sequence[int]) -> str:
        return "x".join(map(str, dict.fromkeys(sides)))

    if any(side < cell or side % cell for side in size):
        below = text([cell * max(1, side // cell) for side in size])
        above = text([cell * max(1, math.ceil(side / cell)) for side in size])
        near = below if below == above else f"{below} or {above}"
        raise SettingError(
            "size",
            f"{text(size)} is not a multiple of {cell}, the pixels under {what}. Try {near}.",
        )
