"""The list of a dataset's files that a run stores, so that a resume can name one that changed."""

import hashlib
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from distributed.shares import spread

from .paths import common_folder

_T = TypeVar("_T")

PROBES = 16  # how many samples have their bytes hashed


def joined(separator: str, texts: Iterable[str]) -> Iterator[str]:
    """`separator.join(texts)` in pieces, so that a million names are never in memory at once."""
    rest = iter(texts)
    start = ""
    while chunk := list(itertools.islice(rest, 10_000)):
        yield start + separator.join(chunk)
        start = separator


def read_spread(count: int, probes: int, read: Callable[[int], _T]) -> Iterator[tuple[int, _T]]:
    """The readable ones of up to `probes` evenly spaced samples, each with its index."""
    for index in spread(count, probes):
        with suppress(ValueError):
            yield index, read(index)


def probe(count: int, read: Callable[[int], bytes]) -> list[tuple[int, str]]:
    """The index and the hash of a few evenly spaced samples."""
    found = read_spread(count, PROBES, read)
    return [(index, hashlib.sha256(data).hexdigest()[:16]) for index, data in found]


class Listing(NamedTuple):
    names: Sequence[str]
    facts: Mapping[str, Sequence[object]]  # such as "label", with a value for each name
    digests: list[tuple[int, str]]
    sizes: Sequence[int] | np.ndarray = ()  # of each file

    def pack(self) -> bytes:
        """The listing as compressed JSON."""
        names = joined(", ", map(json.encoder.encode_basestring_ascii, self.names))
        middle = f"], {json.dumps([self.facts, self.digests])[1:-1]}, ["
        texts = itertools.chain(["[["], names, [middle], joined(",", map(str, self.sizes)), ["]]"])
        packer = zlib.compressobj(1)
        parts = [packer.compress(text.encode()) for text in texts]
        return b"".join([*parts, packer.flush()])

    def fingerprint(self) -> str:
        text = json.dumps([list(self._indices(True)), self.facts, self.digests])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _indices(self, strip: bool) -> dict[str, int]:
        """Each name's index. `strip` drops the top folder, which a zip of a folder adds."""
        start = len(common_folder(list(self.names))) if strip else 0
        return {name[start:]: index for index, name in enumerate(self.names)}

    def difference(self, packed: bytes) -> str | None:
        """A phrase about one file that differs from the listing `packed`, if one is found."""
        try:
            before = Listing(*json.loads(zlib.decompress(packed)))
        except (zlib.error, ValueError, TypeError):
            return None
        # Either side may be a zip with an extra top folder. Take the reading that matches best.
        pairs = [
            (before._indices(a), self._indices(b)) for a in (False, True) for b in (False, True)
        ]
        old, new = min(pairs, key=lambda pair: len(pair[0].keys() ^ pair[1].keys()))
        gone = [f"{before.names[n]} is gone" for name, n in old.items() if name not in new]
        added = [f"{self.names[n]} is new" for name, n in new.items() if name not in old]
        if gone or added:
            return " and ".join(gone[:1] + added[:1])

        old_digests, new_digests = dict(before.digests), dict(self.digests)
        for key, index in new.items():
            name = self.names[index]
            if index != old[key]:
                return f"{name} has another place in the order"
            for fact in sorted(before.facts.keys() | self.facts.keys()):
                then, now = (
                    x.facts[fact][index] if fact in x.facts else None for x in (before, self)
                )
                if then != now:
                    return f"the {fact} of {name} has changed from {then!s:.40} to {now!s:.40}"
            both_have_sizes = len(before.sizes) and len(self.sizes)
            resized = both_have_sizes and before.sizes[index] != self.sizes[index]
            if resized or old_digests.get(index) != new_digests.get(index):
                return f"{name} has changed"
        return None
