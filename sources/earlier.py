"""The fingerprints that release 0.1.0 stored in its runs, from the data as that release found and measured it.

It repeats that release's faults on purpose. A change to how data is listed or measured must leave its results alone.
"""

import hashlib
import json
import os
import posixpath
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import media
from errors import UserError
from runtime.console import counted
from runtime.evaluation import spread

from .pyav_reader import open_movie
from .tree import common_folder, is_hidden, is_visible, path_order, portable
from .video_index import probe_video
from .video_reader import MOVIES, Opener, back_off, reasons

_MOVIES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".3gp",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".flv",
    ".wmv",
)


def earlier_fingerprints(path: str, stills: bool | None = None) -> list[str]:
    """For a folder, a zip or one file: as images, or as videos if `stills` is given. Empty if it was refused."""
    with (
        suppress(ValueError, LookupError, TypeError, OSError, RecursionError, UserError),
        _files(path) as found,
    ):
        return [_images(*found) if stills is None else _videos(*found, stills)]
    return []


@contextmanager
def _files(path: str) -> Iterator[tuple[list[str], Opener]]:
    def opener(file: str) -> IO[bytes]:
        return open(os.path.join(path, file) if os.path.isdir(path) else path, "rb")

    if os.path.isdir(path):
        yield list(_walk(path, "", (), Counter())), opener
    elif media.is_image(path) or path.lower().endswith(MOVIES):
        yield [os.path.basename(path)], opener
    else:
        with zipfile.ZipFile(path) as archive:
            yield sorted(set(filter(is_visible, archive.namelist()))), archive.open


def _walk(folder: str, prefix: str, above: tuple[str, ...], visits: Counter[str]) -> Iterator[str]:
    """A folder counted once for each way to it."""
    if (real := os.path.realpath(folder)) not in above:
        visits[real] += 1
        if visits[real] > 400:
            raise ValueError("that release would not have come to an end")
        for entry in [entry for entry in os.scandir(real) if not is_hidden(entry.name)]:
            name = prefix + entry.name
            yield from (
                _walk(entry.path, f"{name}/", (*above, real), visits) if entry.is_dir() else [name]
            )


def _digest(text: str, files: list[str], opener: Opener, length: int) -> str:
    digest = hashlib.sha256(text.encode(errors="surrogateescape"))
    for index in spread(len(files), 16):
        with suppress(ValueError), reasons(), opener(files[index]) as stream:
            if length > 0 or stream.seek(0, os.SEEK_END) <= 2**30:  # a larger image was not read
                stream.seek(0)
                digest.update(stream.read(length))
    return digest.hexdigest()[:16]


def _images(files: list[str], opener: Opener) -> str:
    files = sorted(files, key=path_order)
    images = list(filter(media.is_image, files))
    names = list(map(portable, images))
    root = common_folder(names)
    below = [name[len(root) :] for name in names]
    labels: list[Any] = (
        [name.partition("/")[0] for name in below] if all("/" in name for name in below) else []
    )
    for table in sorted(
        (file for file in files if posixpath.basename(portable(file)) == "dataset.json"), key=len
    ):
        if root.startswith(folder := portable(table).removesuffix("dataset.json")):
            with reasons(), opener(table) as stream:
                rows = {
                    folder + portable(name): label
                    for name, label in json.load(stream)["labels"] or []
                }
            labels = [rows[name] for name in names] if rows.keys() >= set(names) else []
            if not any(isinstance(x, str) and not x.isdecimal() for x in labels):
                labels = [list(map(float, x)) if isinstance(x, list) else int(x) for x in labels]
            break
    if labels and isinstance(labels[0], str):
        numbers = {word: number for number, word in enumerate(sorted(set(labels)))}
        labels = [numbers[word] for word in labels]
    return _digest("\n".join(below) + repr(labels), images, opener, -1)


def _videos(files: list[str], opener: Opener, stills: bool) -> str:
    def natural(name: str) -> tuple[list[Any], str]:
        return [
            int(x) if n % 2 else x for n, x in enumerate(re.split(r"([0-9]+)", path_order(name)))
        ], name

    files, lengths, moving, folders = sorted(files, key=natural), [], [], defaultdict(list)
    movies = {os.path.splitext(file)[0] for file in files if file.lower().endswith(_MOVIES)}
    for file in counted(files):
        with suppress(ValueError), warnings.catch_warnings():  # a broken file did not count
            warnings.simplefilter("ignore")
            if file.lower().endswith((*_MOVIES, ".gif", ".webp")):
                is_movie = file.lower().endswith(_MOVIES)
                length = (
                    _length(file, opener)
                    if is_movie
                    else getattr(probe_video(file, opener), "length", 1)
                )
                moving.append(file)
                if is_movie or length > 1:
                    lengths.append(length)
                    continue
            if media.is_image(file) and os.path.splitext(file)[0] not in movies:
                folders[portable(file) if stills else posixpath.dirname(portable(file))].append(
                    file
                )
    frames = [file for folder in folders.values() for file in folder]
    return _digest(
        repr(sorted([*lengths, *map(len, folders.values())])), moving + frames, opener, 2**16
    )


def _length(file: str, opener: Opener) -> int:
    """A movie's duration times its mean rate."""
    with open_movie(file, opener) as (container, stream):
        ticks, origin = (
            float(1 / ((stream.average_rate or stream.guessed_rate) * stream.time_base)),
            stream.start_time or 0,
        )
        promised = round(
            (stream.duration or (container.duration or 0) / 1e6 / stream.time_base) / ticks
        )
        for start in back_off(promised):
            container.seek(origin + round(start * ticks), stream=stream)
            packets = (x for x in container.demux(stream) if x.size and not x.is_discard)
            spans = [(x.dts if x.pts is None else x.pts, x.duration or ticks) for x in packets]
            if ends := [time + span for time, span in spans if time is not None]:
                length = round((max(ends) - origin) / ticks)
                if stream.frames and length < min(promised, stream.frames) - 2:
                    break
                return min(length, stream.frames or length)
        raise ValueError("it was broken")
