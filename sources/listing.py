"""What a fingerprint covers, file by file, so that a refusal can name one that differs."""

import hashlib
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from runtime.evaluation import spread

from .tree import common_folder

PROBES = 16  # samples whose bytes count


def probe(count: int, read: Callable[[int], bytes]) -> list[tuple[int, str]]:
    """Digests of a few evenly spaced samples, each with its index."""
    digests = []
    for index in spread(count, PROBES):
        with suppress(ValueError):
            digests.append((index, hashlib.sha256(read(index)).hexdigest()[:16]))
    return digests


class Listing(NamedTuple):
    names: list[str]
    facts: dict[str, list[Any]]  # such as "label", with a value for each name
    digests: list[tuple[int, str]]

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(self).encode())

    def fingerprint(self) -> str:
        return hashlib.sha256(
            json.dumps([list(self.places(True)), self.facts, self.digests]).encode()
        ).hexdigest()[:16]

    def places(self, strip: bool) -> dict[str, int]:
        """Each name's index. A zip of a folder has that folder's name before everything, which `strip` removes."""
        start = len(common_folder(self.names)) if strip else 0
        return {name[start:]: index for index, name in enumerate(self.names)}

    def difference(self, packed: bytes) -> str | None:
        """A phrase about one file that is not as in the listing `packed`. A damaged listing tells nothing."""
        try:
            before = Listing(*json.loads(zlib.decompress(packed)))
        except (zlib.error, ValueError, TypeError):
            return None
        pairs = [
            (before.places(old), self.places(new)) for old in (False, True) for new in (False, True)
        ]
        then, now = min(pairs, key=lambda pair: len(pair[0].keys() ^ pair[1].keys()))
        gone = [before.names[index] for name, index in then.items() if name not in now]
        added = [self.names[index] for name, index in now.items() if name not in then]
        if gone and added:
            return f"{gone[0]} is gone and {added[0]} is new"
        if gone or added:
            return f"{gone[0]} is gone" if gone else f"{added[0]} is new"

        digests_then, digests_now = dict(before.digests), dict(self.digests)
        for name, index in now.items():
            if index != then[name]:
                return f"{self.names[index]} has another place in the order"
            for fact in sorted(before.facts.keys() & self.facts.keys()):
                if (old := before.facts[fact][index]) != (new := self.facts[fact][index]):
                    return f"the {fact} of {self.names[index]} has changed from {old!s:.40} to {new!s:.40}"
            if digests_then.get(index) != digests_now.get(index):
                return f"{self.names[index]} has changed"
        if changed := sorted(before.facts.keys() ^ self.facts.keys()):
            return f"{self.names[0]} {'now has a' if changed[0] in self.facts else 'no longer has a'} {changed[0]}"
        return (
            None
            if len(before.names) == len(self.names)
            else "the number of samples with one name has changed"
        )
