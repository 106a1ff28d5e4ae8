"""Finds the videos at a path: one file, a folder or zip at any depth, or the generated set named `demo`."""

import os
import posixpath
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any

from PIL import Image

import distributed as dist
import media
from errors import UserError
from runtime.console import counted, progress_bar
from runtime.evaluation import shares

from .base import Source
from .demo import Demo
from .held_out import leave_out
from .labels import Labels, lookalikes
from .listing import Listing, probe
from .packed import is_packed, open_packed
from .pyav_reader import Movie
from .tree import Tree, check_exists, is_table, path_order, portable
from .video_reader import MOVIES, Animation, DemoVideo, Opener, Stills, Video, reasons

_DEMO_VIDEOS, _DEMO_FRAMES = 256, 33
_SIGN = r"(?:(?<![^\0_= ])-)?"  # a dash is a minus only where it joins no words
_WHOLE = re.compile(rf"({_SIGN}[0-9]+)")
_DECIMAL = re.compile(
    rf"({_SIGN}(?<![vV.0-9])[0-9]+\.[0-9]+(?!\.?[0-9])|{_SIGN}[0-9]+)"
)  # but not v1.2 or 1.2.3


def _in_order(names: list[str]) -> list[int]:
    """The indices that sort 2.png before 10.png, 0.25.png before 0.5.png, and v1.2.png before v1.10.png."""
    keys = list(map(path_order, names))
    after_points = {x.partition(".")[2] for key in keys for x in _DECIMAL.findall(key)} - {"", "0"}
    # Nobody writes a fraction as 1.10 beside 1.9, nor counts with 1.05 beside 1.5.
    counts = any(x.endswith("0") for x in after_points) and not any(
        x.startswith("0") for x in after_points
    )
    split = (_WHOLE if counts and len(set(map(len, after_points))) > 1 else _DECIMAL).split
    parts: list[Any] = [
        [Decimal(x) if n % 2 else x for n, x in enumerate(split(key))] for key in keys
    ]
    return sorted(range(len(names)), key=lambda index: (parts[index], names[index]))


def _is_sample(file: str) -> bool:
    return media.is_image(file) or file.lower().endswith(MOVIES)


def probe_video(file: str, opener: Opener) -> Movie | Animation | None:
    """None for a still WebP."""
    if file.lower().endswith(".webp"):  # Pillow would read the whole file, and set its canvas aside
        with reasons(), opener(file) as stream:
            head = stream.read(30)
        if not (len(head) == 30 and head[12:16] == b"VP8X" and head[20] & 0x02):
            return None
        media.check_pixels(
            1 + int.from_bytes(head[24:27], "little"), 1 + int.from_bytes(head[27:], "little")
        )
    return (Movie if file.lower().endswith(MOVIES) else Animation)(file, opener)


def _probe(tree: Tree, file: str) -> Movie | Animation | str | None:
    """The video, or why it cannot be read."""
    try:
        return probe_video(file, tree.open)
    except ValueError as error:
        return str(error)


def _scan(
    tree: Tree, files: list[str], together: bool
) -> dict[str, Movie | Animation | str | None]:
    probed = {}
    if together:
        for part in dist.all_gather(_scan(tree, [files[n] for (n,) in shares(len(files))], False)):
            probed.update(part)
        for video in probed.values():
            if isinstance(video, Video):
                video.opener = tree.open  # not the other rank's, whose path may differ
    rest = [file for file in files if file not in probed]
    bar = progress_bar(len(rest), "file", aside="reading headers")
    with warnings.catch_warnings(), ThreadPoolExecutor(8) as pool, bar:
        warnings.simplefilter(
            "ignore", Image.DecompressionBombWarning
        )  # such a file is refused by name
        return probed | dict(
            zip(rest, list(counted(pool.map(lambda file: _probe(tree, file), rest), bar)))
        )


class Videos:
    """Each folder of images is one video, or with `stills` each image is. `broken` has the reason for each file.

    With `together` every rank makes this call, and each opens only its share of the movies.
    """

    def __init__(
        self,
        path: str,
        size: tuple[int, int],
        stills: bool,
        together: bool = False,
        labels: bool = False,
        held_out: str | None = None,
    ) -> None:
        self.videos: list[Video] = []
        self.broken: dict[str, str] = {}
        self.notes: list[str] = []
        self.classes: Sequence[str] = []  # found only with `labels`
        self.source: Source | None = None  # what holds the videos, unless they are files
        if path == "demo":
            self.videos = [
                DemoVideo(index, 1 if stills else _DEMO_FRAMES) for index in range(_DEMO_VIDEOS)
            ]
            self.source, self.classes = Demo(size), list(Demo.classes) if labels else []
        elif is_packed(path):
            if not stills:
                raise UserError(
                    f"{path} is an LMDB or archive, which holds single images. Use it with --frames 1."
                )
            self.source = rows = open_packed(path, size, None if labels else False)
            self.videos = [
                Stills(rows.name(index), [index], rows.read) for index in range(len(rows))
            ]
            self.classes = rows.classes if labels else []
            for index, video in enumerate(self.videos if self.classes else ()):
                video.label = rows.label(index)
        else:
            check_exists(path, "a video, a folder or zip of them")
            not_zip = f"is neither a whole zip nor a video ({', '.join(MOVIES)}, .gif, .webp)."
            self._tree = Tree(path, os.path.isfile(path) and _is_sample(path), not_zip)
            leave_out(self._tree, held_out, _is_sample)
            self._search(self._tree, stills, together, labels)
        self.notes += lookalikes(path, self.classes)

    def _search(self, tree: Tree, stills: bool, together: bool, labels: bool) -> None:
        path, files, folders, strays = (
            tree.path,
            sorted(tree.files),
            defaultdict(list),
            Counter[str](),
        )
        moving = [file for file in files if file.lower().endswith((*MOVIES, ".gif", ".webp"))]
        movies = {os.path.splitext(file)[0] for file in moving if file.lower().endswith(MOVIES)}
        probed = _scan(tree, moving, together)

        for file in files:
            video, (stem, suffix) = probed.get(file), os.path.splitext(file)
            if isinstance(video, str):
                self.broken[file] = video
            elif video and (video.length > 1 or isinstance(video, Movie)):
                self.videos.append(video)
            elif is_table(file):
                continue
            elif not media.is_image(file):
                strays[suffix.lower() or "no extension"] += 1
            elif stem in movies:
                strays[f"{suffix.lower()} named after a movie"] += 1
            else:
                folders[file if stills else posixpath.dirname(portable(file))].append(file)
        for name, frames in folders.items():
            if len(frames) == 1:
                self.videos.append(Stills(portable(frames[0]), frames, tree.read))
            else:
                name = name or os.path.basename(os.path.abspath(path))
                self.videos.append(
                    Stills(name, [frames[index] for index in _in_order(frames)], tree.read)
                )
        if stills:  # in the order of `Pictures`, so that their reconstructions pair up with them
            self.videos.sort(key=lambda video: path_order(video.name))
        else:
            self.videos = [
                self.videos[index] for index in _in_order([video.name for video in self.videos])
            ]

        others = ", ".join(f"{count} {kind}" for kind, count in strays.most_common(4))
        if not self.videos and not self.broken:
            found = f"only other files ({others})" if others else "it is empty"
            raise UserError(
                f"{path} holds no videos: {found}. Give MP4s, GIFs or the like, or folders of frames."
            )
        if others:
            self.notes.append(
                f"{path}: passing over files that are neither videos nor frames ({others})"
            )
        self.notes += tree.notes
        if labels and self.videos:
            table = Labels(tree, [portable(x.name) for x in self.videos], needed=None, gaps=True)
            self.classes, self.notes = table.classes, self.notes + table.notes
            for index, labelled in enumerate(self.videos):
                labelled.label = table[index]

    def listing(self) -> Listing:
        """Every movie and frame, with the first bytes of a few. The names decide the order."""
        if self.source is not None:
            return self.source.listing()
        rows = [
            (x, 1, video.label)
            for video in self.videos
            if isinstance(video, Stills)
            for x in video.files
        ]
        rows += [
            (video.name, video.length, video.label)
            for video in self.videos
            if not isinstance(video, Stills)
        ]
        files, lengths, labels = map(
            list, zip(*sorted(rows, key=lambda row: (path_order(row[0]), row[0])))
        )
        facts = {"number of frames": lengths} | ({"label": labels} if self.classes else {})
        digests = probe(len(files), lambda index: self._tree.read(files[index], 2**16))
        return Listing(list(map(portable, files)), facts, digests)

    def fingerprint(self) -> str:
        return (self.listing() if self.source is None else self.source).fingerprint()
