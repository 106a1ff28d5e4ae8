"""Which names of two lists belong together, such as `cats/7.jpg` and `cats/rec_007.png`."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

import media
from sources.base import numbered
from sources.video_reader import MOVIES

Pairs = list[tuple[int, int]]  # a place in each list
_Key = tuple[int | str, ...]  # a name's characters, with each number as one


def correspond(inputs: Sequence[str], outputs: Sequence[str]) -> Pairs | None:
    """A partner for each name of the shorter list, in the order of `inputs`, if one rule finds them all.

    Only `sample.py`'s own names may leave most of the longer list over. In others, so few could agree by chance.
    """
    fewest, most = sorted((len(inputs), len(outputs)))
    for pairs, certain in _attempts(inputs, outputs):
        if len(pairs) == len({b for _, b in pairs}) == fewest and (certain or 2 * fewest >= most):
            return sorted(pairs)
    return None


def _attempts(inputs: Sequence[str], outputs: Sequence[str]) -> Iterator[tuple[Pairs, bool]]:
    """The strictest rule comes first."""
    bare = [[*map(_without_extension, names)] for names in (inputs, outputs)]
    yield _equal(inputs, outputs), False
    yield _equal(*bare), False
    written = [numbered(index, len(inputs), name) for index, name in enumerate(inputs)]
    yield _equal(written, [*map(posixpath.basename, bare[1])]), True
    for first, second in zip(*map(_readings, bare)):
        if len(first) <= len(second):
            yield _framed(first, second), False
        else:
            yield [(a, b) for b, a in _framed(second, first)], False


def _without_extension(name: str) -> str:
    """A folder of frames has none, even with a dot in its name."""
    return (
        posixpath.splitext(name)[0]
        if media.is_image(name) or name.lower().endswith(MOVIES)
        else name
    )


def _equal(first: Sequence[str], second: Sequence[str]) -> Pairs:
    places = {name: place for place, name in enumerate(second)}
    pairs = [(place, places[name]) for place, name in enumerate(first) if name in places]
    return pairs if len(places) == len(second) else []


def _key(text: str) -> _Key:
    """Letter case, zeros that pad a number, and the choice of separator make no difference."""
    parts = re.findall(r"([0-9]+)|(.)", re.sub(r"[\s/_.-]+", "_", text.casefold()))
    return tuple(int(number) if number else character for number, character in parts)


def _readings(names: Sequence[str]) -> Iterator[list[_Key]]:
    yield [*map(_key, names)]
    folders, stems = zip(*map(posixpath.split, names))
    own = [_cores([*map(_key, parts)]) for parts in (folders, stems)]
    yield [
        (*folder, "/", *stem) for folder, stem in zip(*own)
    ]  # each with a prefix and a suffix of its own
    yield [*map(_key, stems)]  # in other folders, or in none
    yield [
        _key(re.sub(r"^[0-9]{6,}_", "", stem)) for stem in stems
    ]  # sample.py's, once the inputs have changed


def _shared(keys: Sequence[_Key], step: int = 1) -> int:
    """The length of the start that all have in common, or with a `step` of -1 of the end."""
    columns = zip(*(key[::step] for key in keys))
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def _cores(keys: Sequence[_Key]) -> list[_Key]:
    """What is left of each without the start and the end that all share."""
    start = _shared(keys)
    end = _shared([key[start:] for key in keys], -1)
    return [key[start : len(key) - end] for key in keys]


def _framed(few: Sequence[_Key], many: Sequence[_Key]) -> Pairs:
    """Finds the one prefix and suffix that, in place of their own, turn all of `few` into names among `many`."""
    cores, places = (
        _cores(few) if len(few) > 1 else few,
        {key: place for place, key in enumerate(many)},
    )
    if len(set(few)) < len(few) or len(places) < len(many):
        return []
    probe, start = (
        max(range(len(few)), key=lambda n: len(cores[n])),
        _shared(few) if len(few) > 1 else 0,
    )
    core, end, fitting = cores[probe], start + len(cores[probe]), []
    for key in many:
        for at in range(len(key) - len(core) + 1):
            if key[at : at + len(core)] == core:
                prefix, suffix = key[:at], key[at + len(core) :]
                if all(prefix + other + suffix in places for other in cores):
                    # If only b1_rec and b2_rec are there, a1 and a2 fit too. The nearer names win, and a tie is none.
                    near = _shared([prefix, few[probe][:start]], -1) + _shared(
                        [suffix, few[probe][end:]]
                    )
                    fitting.append((near, prefix, suffix))
    nearest = max((near for near, _, _ in fitting), default=0)
    best = [(prefix, suffix) for near, prefix, suffix in fitting if near == nearest]
    return (
        [(n, places[best[0][0] + own + best[0][1]]) for n, own in enumerate(cores)]
        if len(best) == 1
        else []
    )
