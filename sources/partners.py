"""--source: matches a second set of images to the first, for image-to-image models."""

import re

import numpy as np

from errors import UserError

from .base import Source
from .paths import common_folder


class Partners(Source):
    """For each image of `targets`, the one in `other` with its path, but for the extension."""

    def __init__(self, targets: Source, other: Source) -> None:
        self.path = other.path
        self._other = other
        ours, theirs = ([_pair_key(x) for x in own.names()] for own in (targets, other))
        if not set(ours) <= set(theirs):  # a zip of a folder adds that folder's name
            ours, theirs = _below_root(ours), _below_root(theirs)
        numbers = {key: number for number, key in enumerate(theirs)}
        if len(numbers) < len(theirs):
            twice = next(n for n, key in enumerate(theirs) if numbers[key] != n)
            raise UserError(
                f"--source {other.path} has {other.name(twice)} and another file of that name. "
                "Keep one."
            )
        if alone := [n for n, key in enumerate(ours) if key not in numbers]:
            raise UserError(
                f"{targets.name(alone[0])} in {targets.path} has no partner in --source "
                f"{other.path}, like {len(alone):,} files in all. Give each pair one relative path."
            )
        self._numbers = np.array([numbers[key] for key in ours])
        if len(spare := np.setdiff1d(range(len(other)), self._numbers)):
            self.notes = [
                f"--source {other.path}: skipping {len(spare):,} files with no partner in "
                f"{targets.path}, such as {other.name(spare[0])}"
            ]

    def __len__(self) -> int:
        return len(self._numbers)

    def name(self, index: int) -> str:
        return self._other.name(int(self._numbers[index]))

    def read(self, index: int) -> bytes:
        return self._other.read(int(self._numbers[index]))

    def contents(self) -> str:
        return self._other.contents()


def _pair_key(name: str) -> str:
    return re.sub(r"[^/]*\.(tar|zip)/|\.[^./]*$", "", name)


def _below_root(names: list[str]) -> list[str]:
    start = len(common_folder(names))
    return [name[start:] for name in names]
