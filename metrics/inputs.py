"""The sets that are scored: a part of one, the size of its images, and which samples of two sets belong together."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from torch.utils.data import Subset

import media
from clips import Clips
from dataset import Pictures, open_source
from errors import UnreadableError, UserError
from runtime.console import notice
from runtime.evaluation import spread
from sources.database import is_lmdb
from sources.packed import is_packed
from sources.tree import portable
from sources.video_index import Videos
from sources.video_reader import MOVIES, Stills, Video

from .names import Pairs, correspond

_FRAME = re.compile(r"(^|/)\d{6,}_[^/]*/\d{6}\.png$")  # as sample.py names one
_UNSHRUNK = (media.LONGEST_SIDE, media.LONGEST_SIDE)
_PAIRS_SHOWN, _ALONE_SHOWN = 3, 20


def limited(data: Any, count: int | None) -> Any:
    return data if count is None or count >= len(data) else _Part(data, spread(len(data), count))


class _Part(Subset):
    dataset: Any

    def __str__(self) -> str:
        return (
            f"{len(self):,} samples of {self.dataset}"
            if len(self) < len(self.dataset)
            else str(self.dataset)
        )

    @property
    def classes(self) -> Sequence[str]:
        return self.dataset.classes

    def label(self, index: int) -> Any:
        return self.dataset.label(self.indices[index])

    @property
    def digest(self) -> Callable[[int], bytes]:
        of_whole = self.dataset.digest  # missing here if it is missing there
        return lambda index: of_whole(self.indices[index])


def own_size(path: str, moving: bool = False) -> tuple[int, int]:
    """That of the first image which can be read, or if the samples are `moving` that of the first such frame."""
    if not os.path.exists(path) and path != "demo":
        raise UserError(
            f"{path} does not exist. Give a folder or zip of {'videos' if moving else 'images'}."
        )
    if path != "demo" and not is_lmdb(path):
        if moving:
            for video in _videos(path):
                with (
                    suppress(ValueError, StopIteration),
                    closing(video.frames(0, 1, _UNSHRUNK, 1)) as frames,
                ):
                    width, height = next(frames).size
                    return height, width
        else:
            files = open_source(path, None, need_labels=False)
            for index in range(len(files)):
                with suppress(UnreadableError):
                    width, height = files.image(index, 1).size
                    return height, width
    raise UserError(f"the size of the images in {path} is not known. Give --size.")


@contextmanager
def hinting_at_frames(applies: bool) -> Iterator[None]:
    """A reader of images that meets movies names them, but does not know the flag that would read them."""
    try:
        yield
    except UserError as error:
        if (
            applies
            and "--frames" not in str(error)
            and any(kind in str(error).lower() for kind in MOVIES)
        ):
            raise UserError(f"{error} For videos, give --frames, such as --frames 16.") from error
        raise


def _videos(path: str) -> list[Video]:
    return Videos(path, _UNSHRUNK, stills=False, together=True).videos


def stride_of_samples(path: str, frames: int, stride: int) -> int:
    """A generator that learnt every nth frame draws only those, so its clips are too short to be thinned again."""
    if stride == 1 or any(video.length > (frames - 1) * stride for video in _videos(path)):
        return stride
    notice(
        f"The clips in {path} are too short for --frame_stride {stride}, so it applies only to the real data."
    )
    return 1


def paired(real: Pictures | Clips, fake: Pictures | Clips, windows: bool) -> tuple[Any, Any]:
    """The samples that have a partner, and their partners. With `windows` both sets are videos cut into such."""
    names = [[data.name(n) for n in range(len(data))] for data in (real, fake)]
    if windows:
        places = [_places(own) for own in names]
        pairs = [
            x
            for a, b in _video_pairs(real, fake)
            for x in zip(places[0][a.name], places[1][b.name])
        ]
    elif (
        any(map(_FRAME.search, names[1]))
        and names[0] != names[1]
        and str(real) != "demo"
        and not is_packed(str(real))
    ):
        # sample.py numbered these frames as they played, with 2.png before 10.png, so their names say nothing.
        places, pairs = [_places(own) for own in names], []
        for a, b in _video_pairs(real, fake):
            if not (isinstance(a, Stills) and isinstance(b, Stills)):
                raise UserError(
                    f"--paired: {a.name} or {b.name} is a movie. Give --frames, such as --frames 16."
                )
            pairs += [
                (places[0][portable(x)][0], places[1][portable(y)][0])
                for x, y in zip(a.files, b.files)
            ]
    else:
        pairs = _partners(real, fake, names[0], names[1], "images")
    if not pairs:
        raise UserError(
            f"--paired: no video that is in both {real} and {fake} fills a window. Lower --frames."
        )
    first, second = zip(*sorted(pairs))
    return _Part(real, first), _Part(fake, second)


def _places(names: Sequence[str]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[name].append(place)
    return places


def _video_pairs(real: Any, fake: Any) -> list[tuple[Video, Video]]:
    given, made = _videos(str(real)), _videos(str(fake))
    found = _partners(real, fake, [x.name for x in given], [x.name for x in made], "videos")
    pairs = [(given[a], made[b]) for a, b in found]
    for a, b in pairs:
        if a.length != b.length:
            raise UserError(
                f"--paired: {a.name} in {real} has {a.length} frames, and {b.name} in {fake} has {b.length}. "
                "Give them the same length, or score the tokenizer itself with --ckpt."
            )
    return pairs


def _partners(real: Any, fake: Any, given: Sequence[str], made: Sequence[str], what: str) -> Pairs:
    """By name, or else by order. The user is told which, and what is left over."""
    pairs, how = correspond(given, made), "Pairs follow the names"
    if pairs is None:
        if len(given) != len(made):
            raise UserError(
                f"--paired: {real} has {len(given)} {what} and {fake} has {len(made)}, and their names do not pair "
                "most of them up. Give one for each, or name each after its original."
            )
        pairs = [(n, n) for n in range(len(given))]
        how = "warning: the names do not correspond, so pairs follow the sorted order"
    notice(f"{how}: {_some([f'{given[a]} with {made[b]}' for a, b in pairs], _PAIRS_SHOWN)}")
    for data, names, used in zip((real, fake), (given, made), map(set, zip(*pairs))):
        if alone := [name for place, name in enumerate(names) if place not in used]:
            notice(
                f"warning: left out of {data} for lack of a partner: {_some(alone, _ALONE_SHOWN)}"
            )
    return pairs


def _some(items: Sequence[str], count: int) -> str:
    return ", ".join(items[:count]) + (
        f" and {len(items) - count:,} more" if len(items) > count else ""
    )
