"""Pairs reconstructions with their originals by name, for `evaluate.py --paired`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

import media
from cli.console import notice, some
from distributed.shares import spread
from errors import UnreadableError, UserError
from model.spec import Batch
from sources.base import numbered
from sources.data import Data, Part
from sources.options import ReadOptions
from sources.tree import portable
from sources.video_reader import MOVIES

from .features import resize
from .inputs import list_videos

_PROBES = 64  # pairs whose pixels are compared
_MAX_MISMATCH = 0.25  # of their comparisons. Right pairs give about 0, and shuffled ones 0.5
_SHUFFLED = "the reconstructions do not resemble the originals of the same number"
_SAMPLE_PY = re.compile(r"\d{6,}_.+")
_SAMPLE_PY_FRAME = re.compile(r"\d{6,}_[^/]+/\d{6}\.png")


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


def _match(
    real: Data, fake: Data, originals: list[str], copies: list[str]
) -> list[tuple[int, int]]:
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


def paired(real: Data, fake: Data, video: bool, options: ReadOptions) -> tuple[Part, Part]:
    """Both datasets in matching order. With `video`, each video is paired clip by clip."""
    names = [[data.name(n) for n in range(len(data))] for data in (real, fake)]
    if video or (names[0] != names[1] and all(map(_SAMPLE_PY_FRAME.fullmatch, names[1]))):
        pairs = _match_videos(real, fake, names, video, options)
    else:
        pairs = _match(real, fake, *names)
    first, second = (Part(data, own) for data, own in zip((real, fake), zip(*pairs)))
    # A name that is only a number may be a position in some other order, or in a subset.
    numbers = all(posixpath.basename(_without_extension(x)).isdecimal() for x in names[0])
    from_sample_py = all(_SAMPLE_PY.fullmatch(x) for x in names[1])
    if numbers and not from_sample_py and (len(pairs) < len(real) or _look_shuffled(first, second)):
        problem = "some have no reconstruction" if len(pairs) < len(real) else _SHUFFLED
        raise UserError(
            f"--paired: the files in {real} are only numbered, and {problem}, so the numbers in "
            f"{fake} may stand for other files. Name each reconstruction after its own original "
            "and remove the other originals, or score the tokenizer with --ckpt."
        )
    return first, second


def _look_shuffled(real: Part, fake: Part) -> bool:
    """Whether reconstructions are often closer to another original than to their own."""

    def thumbnail(sample: Batch) -> Tensor:
        return resize(sample.input.flatten(0, -3)[None].float(), (16, 16)).flatten()

    pairs = []
    for index in spread(len(real), _PROBES):
        with suppress(UnreadableError):
            pairs.append((thumbnail(real[index]), thumbnail(fake[index])))
    if len(pairs) < 2:
        return False
    originals, copies = map(torch.stack, zip(*pairs))
    distances = torch.cdist(copies, originals, compute_mode="donot_use_mm_for_euclid_dist")
    closer = int((distances < distances.diag()[:, None]).sum())
    return closer > _MAX_MISMATCH * len(pairs) * (len(pairs) - 1)


def _match_videos(
    real: Data, fake: Data, names: list[list[str]], clips: bool, options: ReadOptions
) -> list[tuple[int, int]]:
    """Pairs the videos by name, and then their `clips`, or else their frames' files, in order."""
    by_name = defaultdict(list)
    for side, own in enumerate(names):
        for index, name in enumerate(own):
            by_name[side, name].append(index)

    def samples(side: int, video: Any) -> list[int]:
        own = [video.name] if clips else map(portable, getattr(video, "files", ()))
        return [index for name in own for index in by_name[side, name]]

    originals, copies = (
        list_videos(str(real), options),
        list_videos(str(fake), options.for_other_data()),
    )
    pairs: list[tuple[int, int]] = []
    for n, m in _match(real, fake, [x.name for x in originals], [x.name for x in copies]):
        a, b = originals[n], copies[m]
        if a.length != b.length:
            raise UserError(
                f"--paired: {a.name} in {real} has {a.length} frames, and {b.name} in {fake} has "
                f"{b.length}. Give them the same length, or score the tokenizer with --ckpt."
            )
        pairs += zip(samples(0, a), samples(1, b))
    if not pairs:
        raise UserError(f"--paired: {real} and {fake} share no whole clip. Give a lower --frames.")
    return pairs
