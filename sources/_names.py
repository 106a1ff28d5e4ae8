"""A list of names that costs a loader worker no memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np


class Names(Sequence[str]):
    """Strings packed into one. Reading a plain list writes reference counts, so each forked worker would copy it."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        self._text = "".join(names)
        self._bounds = np.cumsum([0, *map(len, names)])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return self._text[self._bounds[index] : self._bounds[index + 1]]

    def __iter__(self) -> Iterator[str]:
        return (self._text[start:end] for start, end in itertools.pairwise(self._bounds.tolist()))
