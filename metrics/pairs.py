"""Pairs reconstructions with their originals by name, for `evaluate.py --paired`."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import media
from errors import UserError
from runtime.console import notice, some
from sources.base import numbered
from sources.video_reader import MOVIES

from .inputs import Part, list_videos


def match_names(originals: Sequence[str], copies: Sequence[str]) -> list[int] | None:
    """For each of `copies`, the index of its original. None unless one rule matches them all."""
    for keys, wanted in _rules(originals, copies):
        index = {key: n for n, key in enumerate(keys)}
        distinct = len(index) == len(keys) and len(set(wanted)) == len(wanted)
        if distinct and index.keys() >= set(wanted):
            return [index[key] for key in wanted]
    return None


def _rules(
    originals: Sequence[str], copies: Sequence[str]
) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """For each rule: the name that it expects for each original's copy, and the copies' names."""
    yield originals, copies
    stems, copy_stems = ([*map(_without_extension, names)] for names in (originals, copies))
    yield stems, copy_stems
    yield [numbered(n, len(originals), name) for n, name in enumerate(originals)], copy_stems

    # One prefix and suffix around every file name. With some missing, that could be chance.
    if len(originals) == len(copies):
        parts = [posixpath.split(stem) for stem in stems]
        longest = posixpath.basename(max(copy_stems, key=lambda x: len(posixpath.basename(x))))
        length = max(len(name) for _, name in parts)
        for name in {name for _, name in parts if len(name) == length and name in longest}:
            prefix, _, suffix = longest.partition(name)
            if not (prefix[-1:].isdigit() or suffix[:1].isdigit()):  # 7 is not 17 or 70
                yield [posixpath.join(a, prefix + b + suffix) for a, b in parts], copy_stems


def _without_extension(name: str) -> str:
    """A folder of frames has no extension, even with a dot in its name."""
    is_file = media.is_image(name) or name.lower().endswith(MOVIES)
    return posixpath.splitext(name)[0] if is_file else name


def _match(real: Any, fake: Any, originals: list[str], copies: list[str]) -> list[tuple[int, int]]:
    """`match_names` as pairs of indices. It tells the user what was paired and what was not."""
    if (found := match_names(originals, copies)) is None:
        raise UserError(
            f"--paired: the names in {fake} ({some(copies, 3)}) do not match those in {real} "
            f"({some(originals, 3)}). Give each reconstruction the path and name of its original, "
            "with any extension, and remove other files. For videos, give --frames."
        )
    pairs = sorted(zip(found, range(len(copies))))
    notice(f"Paired by name: {some([f'{originals[a]} with {copies[b]}' for a, b in pairs], 3)}")
    if alone := [originals[n] for n in sorted(set(range(len(originals))) - set(found))]:
        notice(f"warning: left out of {real} for lack of a reconstruction: {some(alone)}")
    return pairs


def paired(real: Any, fake: Any, video: bool) -> tuple[Part, Part]:
    """Both datasets in matching order. With `video`, each video is paired clip by clip."""
    names = [[data.name(n) for n in range(len(data))] for data in (real, fake)]
    pairs = _match_clips(real, fake, names) if video else _match(real, fake, *names)
    first, second = zip(*pairs)
    return Part(real, first), Part(fake, second)


def _match_clips(real: Any, fake: Any, names: list[list[str]]) -> list[tuple[int, int]]:
    clips = defaultdict(list)  # the indices of each video's clips
    for side, own in enumerate(names):
        for index, name in enumerate(own):
            clips[side, name].append(index)
    originals, copies = list_videos(str(real)), list_videos(str(fake))
    pairs: list[tuple[int, int]] = []
    for n, m in _match(real, fake, [x.name for x in originals], [x.name for x in copies]):
        a, b = originals[n], copies[m]
        if a.length != b.length:
            raise UserError(
                f"--paired: {a.name} in {real} has {a.length} frames, and {b.name} in {fake} has "
                f"{b.length}. Give them the same length, or score the tokenizer with --ckpt."
            )
        pairs += zip(clips[0, a.name], clips[1, b.name])
    return pairs
