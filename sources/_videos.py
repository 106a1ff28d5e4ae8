"""Finds the videos at a path: one file, a folder or zip at any depth, or the generated set named `demo`."""

import hashlib
import os
import posixpath
import re
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from tqdm import tqdm

import media
from errors import UserError

from ._base import spread
from ._labels import portable
from ._lmdb import is_lmdb
from ._picture_lmdb import PictureLMDB
from ._tree import Tree
from ._video import MOVIES, Animation, DemoVideo, Movie, Stills, Video, _reasons

_DEMO_VIDEOS, _DEMO_FRAMES = 256, 33


def _natural(name: str) -> tuple[list[Any], str]:
    """Sorts 2.png before 10.png."""
    parts = re.split(r"([0-9]+)", portable(name).replace("/", "\0"))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _is_still_webp(head: bytes) -> bool:
    """Pillow would read the whole file to tell."""
    return not (len(head) == 21 and head[12:16] == b"VP8X" and head[20] & 0x02)


class _Tree(Tree):
    def __init__(self, path: str) -> None:
        single = os.path.isfile(path) and (media.is_picture(path) or path.lower().endswith(MOVIES))
        super().__init__(path, single, f"is neither a whole zip nor a video ({', '.join(MOVIES)}, .gif, .webp).")
        self.files = sorted(self.files, key=_natural)

    def read(self, file: str, limit: int = -1) -> bytes:
        with _reasons(), self.open(file) as stream:
            return stream.read(limit)


class Videos:
    """Each folder of pictures is one video, or with `stills` each picture is. `broken` has the reason for each file."""

    def __init__(self, path: str, size: tuple[int, int], stills: bool) -> None:
        self.videos: list[Video] = []
        self.broken: dict[str, str] = {}
        self.notes: list[str] = []
        if path == "demo":
            self.videos = [DemoVideo(index, 1 if stills else _DEMO_FRAMES) for index in range(_DEMO_VIDEOS)]
            self.fingerprint = "demo"
        elif not os.path.exists(path):
            raise UserError(f"{path or repr(path)} does not exist. Give a video, a folder or zip of them, or `demo`.")
        elif is_lmdb(path):
            if not stills:
                raise UserError(f"{path} is an LMDB, which holds single pictures. Use it with --frames 1.")
            rows = PictureLMDB(path, size)
            self.videos = [Stills(rows.name(index), [index], rows.read) for index in range(len(rows))]
            self.fingerprint = rows.fingerprint()
        else:
            self._search(path, stills)

    def _search(self, path: str, stills: bool) -> None:
        tree, folders, strays = _Tree(path), defaultdict(list), Counter[str]()

        def probe(file: str) -> Video | None:
            try:
                if file.lower().endswith(".webp") and _is_still_webp(tree.read(file, 21)):
                    return None
                return (Movie if file.lower().endswith(MOVIES) else Animation)(file, tree.open)
            except ValueError as error:
                self.broken[file] = str(error)
                return None

        moving = [file for file in tree.files if file.lower().endswith((*MOVIES, ".gif", ".webp"))]
        with ThreadPoolExecutor(8) as pool:
            quiet = os.environ.get("RANK", "0") != "0"
            results = tqdm(pool.map(probe, moving), "reading headers", len(moving), leave=False, delay=3, disable=quiet)
            probed = dict(zip(moving, list(results)))

        for file in tree.files:
            if (video := probed.get(file)) and (video.length > 1 or isinstance(video, Movie)):
                self.videos.append(video)
            elif media.is_picture(file) and file not in self.broken:
                folders[portable(file) if stills else posixpath.dirname(portable(file))].append(file)
            elif file not in self.broken:
                strays[os.path.splitext(file)[1].lower() or "no extension"] += 1
        for name, files in folders.items():
            whole = portable(files[0]) if len(files) == 1 else name or os.path.basename(os.path.abspath(path))
            self.videos.append(Stills(whole, files, tree.read))
        self.videos.sort(key=lambda video: _natural(video.name))

        others = ", ".join(f"{count} {kind}" for kind, count in strays.most_common(4))
        if not self.videos and not self.broken:
            found = f"only other files ({others})" if others else "it is empty"
            raise UserError(f"{path} holds no videos: {found}. Give MP4s, GIFs or the like, or folders of frames.")
        if others:
            self.notes.append(f"{path}: passing over files that are neither videos nor pictures ({others})")

        used = [file for files in (moving, *folders.values()) for file in files if file not in self.broken]
        digest = hashlib.sha256(repr(sorted(video.length for video in self.videos)).encode())
        for index in spread(len(used), 16):
            with suppress(ValueError):
                digest.update(tree.read(used[index], 2**16))
        self.fingerprint = digest.hexdigest()[:16]
