"""Finds the videos at a path: one file, a folder or zip at any depth, or the generated set named `demo`."""

import hashlib
import os
import posixpath
import re
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from PIL import Image

import distributed as dist
import media
from errors import UserError
from runtime.console import counted, progress_bar
from runtime.work import shares, spread

from .database import is_lmdb
from .demo import Demo
from .labels import Labels, is_table
from .picture_lmdb import PictureLMDB
from .tree import Tree, path_order, portable
from .video import MOVIES, Animation, DemoVideo, Movie, Stills, Video, check_pixels

_DEMO_VIDEOS, _DEMO_FRAMES = 256, 33


def _natural(name: str) -> tuple[list[Any], str]:
    """Sorts 2.png before 10.png."""
    parts = re.split(r"([0-9]+)", path_order(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


class _Tree(Tree):
    def __init__(self, path: str) -> None:
        single = os.path.isfile(path) and (media.is_picture(path) or path.lower().endswith(MOVIES))
        super().__init__(path, single, f"is neither a whole zip nor a video ({', '.join(MOVIES)}, .gif, .webp).")
        self.files = sorted(self.files, key=_natural)


def _probe(tree: _Tree, file: str) -> Movie | Animation | str | None:
    """The video, or why it cannot be read, or None for a still WebP."""
    try:
        if file.lower().endswith(".webp"):  # Pillow would read the whole file, and set its canvas aside
            head = tree.read(file, 30)
            if not (len(head) == 30 and head[12:16] == b"VP8X" and head[20] & 0x02):
                return None
            check_pixels(1 + int.from_bytes(head[24:27], "little"), 1 + int.from_bytes(head[27:], "little"))
        return (Movie if file.lower().endswith(MOVIES) else Animation)(file, tree.open)
    except ValueError as error:
        return str(error)


def _scan(tree: _Tree, files: list[str], together: bool) -> dict[str, Movie | Animation | str | None]:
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
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # such a file is refused by name
        return probed | dict(zip(rest, list(counted(pool.map(lambda file: _probe(tree, file), rest), bar))))


class Videos:
    """Each folder of pictures is one video, or with `stills` each picture is. `broken` has the reason for each file.

    With `together` every rank makes this call, and each opens only its share of the movies.
    """

    def __init__(
        self, path: str, size: tuple[int, int], stills: bool, together: bool = False, labels: bool = False
    ) -> None:
        self.videos: list[Video] = []
        self.broken: dict[str, str] = {}
        self.notes: list[str] = []
        self.classes: list[str] = []  # found only with `labels`
        if path == "demo":
            self.videos = [DemoVideo(index, 1 if stills else _DEMO_FRAMES) for index in range(_DEMO_VIDEOS)]
            self.fingerprint, self.classes = "demo", list(Demo.classes) if labels else []
        elif not os.path.exists(path):
            raise UserError(f"{path or repr(path)} does not exist. Give a video, a folder or zip of them, or `demo`.")
        elif is_lmdb(path):
            if not stills:
                raise UserError(f"{path} is an LMDB, which holds single pictures. Use it with --frames 1.")
            rows = PictureLMDB(path, size)
            self.videos = [Stills(rows.name(index), [index], rows.read) for index in range(len(rows))]
            self.fingerprint, self.classes = rows.fingerprint(), list(rows.classes) if labels else []
            for index, video in enumerate(self.videos if self.classes else ()):
                video.label = rows.label(index)
        else:
            self._search(path, stills, together, labels)

    def _search(self, path: str, stills: bool, together: bool, labels: bool) -> None:
        tree, folders, strays = _Tree(path), defaultdict(list), Counter[str]()
        moving = [file for file in tree.files if file.lower().endswith((*MOVIES, ".gif", ".webp"))]
        movies = {os.path.splitext(file)[0] for file in moving if file.lower().endswith(MOVIES)}
        probed = _scan(tree, moving, together)

        for file in tree.files:
            video, (stem, suffix) = probed.get(file), os.path.splitext(file)
            if isinstance(video, str):
                self.broken[file] = video
            elif video and (video.length > 1 or isinstance(video, Movie)):
                self.videos.append(video)
            elif is_table(file):
                continue
            elif not media.is_picture(file):
                strays[suffix.lower() or "no extension"] += 1
            elif stem in movies:
                strays[f"{suffix.lower()} named after a movie"] += 1
            else:
                folders[portable(file) if stills else posixpath.dirname(portable(file))].append(file)
        for name, files in folders.items():
            whole = portable(files[0]) if len(files) == 1 else name or os.path.basename(os.path.abspath(path))
            self.videos.append(Stills(whole, files, tree.read))
        # Stills are in the order of `Pictures`, so that their reconstructions pair up with them.
        self.videos.sort(key=lambda video: path_order(video.name) if stills else _natural(video.name))

        others = ", ".join(f"{count} {kind}" for kind, count in strays.most_common(4))
        if not self.videos and not self.broken:
            found = f"only other files ({others})" if others else "it is empty"
            raise UserError(f"{path} holds no videos: {found}. Give MP4s, GIFs or the like, or folders of frames.")
        if others:
            self.notes.append(f"{path}: passing over files that are neither videos nor frames ({others})")
        if labels and self.videos:
            table = Labels(tree, path, [portable(x.name) for x in self.videos], needed=False)
            self.classes, self.notes = table.classes, self.notes + table.notes
            for index, labelled in enumerate(self.videos):
                labelled.label = table[index]

        used = [file for files in (moving, *folders.values()) for file in files if file not in self.broken]
        digest = hashlib.sha256(repr(sorted(video.length for video in self.videos)).encode())
        for index in spread(len(used), 16):
            with suppress(ValueError):
                digest.update(tree.read(used[index], 2**16))
        self.fingerprint = digest.hexdigest()[:16]
