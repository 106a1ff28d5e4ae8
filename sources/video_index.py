"""Find the videos at a path: one file, a folder, a zip, tar shards, or the generated `demo`."""

import os
import posixpath
import re
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from functools import partial

from PIL import Image

import distributed as dist
import media
from cli.console import progress_bar, with_progress
from distributed.shares import shares
from errors import UnreadableError, UserError

from .base import Source, describe_sizes
from .containers import open_data
from .demo import Demo
from .files import Files
from .labels import lookalikes
from .listing import Listing, probe
from .options import DEFAULT_OPTIONS, ReadOptions
from .pyav_reader import Movie
from .tree import Names, Tree, path_order, portable
from .video_reader import ANIMATED, MOVIES, Animation, DemoVideo, Retimed, Stills, Video, at_rate

_DEMO_VIDEOS, _DEMO_FRAMES = 256, 33
_SIGN = r"(?:(?<![^\0_= ])-)?"  # a dash is a minus sign only if it does not join two words
_INTEGER = re.compile(rf"({_SIGN}[0-9]+)")
# This does not take v1.2 or 1.2.3 for a decimal.
_DECIMAL = re.compile(rf"({_SIGN}(?<![vV.0-9])[0-9]+\.[0-9]+(?!\.?[0-9])|{_SIGN}[0-9]+)")

# The numbers in a frame's name, but not the 0 of cam0_001, which names a series.
_COUNTER = re.compile(r"([A-Za-z][0-9]+(?=[_-]\D*[0-9]))|[-0-9.]+")


class Videos:
    """The videos at `path`, in `videos`, and why the other files cannot be read, in `broken`.

    Each folder of images is one video. With `stills`, each image is a video of one frame.
    With `together`, every rank must make this call, and they share the reading of headers.
    All videos get the frame rate `fps`, unless that is 0. It is `options.fps` or the commonest.
    """

    def __init__(
        self,
        path: str,
        size: tuple[int, int],
        stills: bool,
        together: bool = False,
        labels: bool = False,
        held_out: str | None = None,
        options: ReadOptions = DEFAULT_OPTIONS,
    ) -> None:
        self._path = path
        self._options = options
        self._need_labels = None if labels else False
        self.videos: list[Video] = []
        self.broken: dict[str, str] = {}
        self.notes: list[str] = []
        self.classes: Sequence[str] = []  # found only with `labels`
        if path == "demo":
            self._data: Source | Tree = Demo(size)
            self.videos = [DemoVideo(n, 1 if stills else _DEMO_FRAMES) for n in range(_DEMO_VIDEOS)]
        else:
            self._data = open_data(path, size, is_sample, self._need_labels, held_out, options)
        if isinstance(self._data, Tree):
            self._search(self._data, stills, together)
            if self.videos:
                self._table = self._choose_rows(self._data)
                self.notes += self._table.notes
        else:
            self._table = self._data  # it gives each video's label and caption
        if isinstance(self._data, Source) and not self.videos:
            if not stills:
                raise UserError(f"{path} holds single images, not videos. Use it with --frames 1.")
            rows = self._data
            rows.value_range = options.range
            rows.raw = bool(options.raw_pixels)
            decode = partial(_decode_row, rows)
            self.videos = [Stills(rows.name(n), [n], decode) for n in range(len(rows))]
        self.fps = self._set_rate(path, 0 if stills and options.fps is None else options.fps)

        if labels and self.videos:
            table = self._table
            self.classes = table.classes
            self.notes += lookalikes(path, self.classes)
            for index, video in enumerate(self.videos if self.classes else ()):
                video.label = table.label(index)

    def _choose_rows(self, tree: Tree) -> Source:
        table = Files(tree, Names(video.name for video in self.videos), is_sample)
        table.choose(self._need_labels, self._options, gaps=True)
        by_name = {video.name: video for video in self.videos}
        self.videos = [by_name[name] for name in table.files]
        return table

    def failures(self) -> list[str]:
        return [f"cannot read {x} in {self._path}: {why}" for x, why in sorted(self.broken.items())]

    def caption(self, index: int) -> str:
        """The caption of `videos[index]`, or ""."""
        return self._table.caption(index)

    def _set_rate(self, path: str, fps: float | None) -> float:
        if fps is None:
            rates = [video.fps for video in self.videos if video.has_rate] or [Video.fps]
            commonest = statistics.multimode(f"{rate:.2g}" for rate in rates)  # 29.97 counts as 30
            fps = round(statistics.median_low(x for x in rates if f"{x:.2g}" in commonest), 3)
        self.videos = [at_rate(video, fps) for video in self.videos] if fps else self.videos
        if changed := [video.original for video in self.videos if isinstance(video, Retimed)]:
            self.notes.append(
                f"{path}: frames are dropped or repeated to reach {fps:g} a second in "
                f"{len(changed):,} video(s), such as {changed[0].name} ({changed[0].fps:.4g})"
            )
        return fps

    def _search(self, tree: Tree, stills: bool, together: bool) -> None:
        files = sorted(tree.files)
        folders = defaultdict(list)
        others = Counter[str]()
        candidates = [file for file in files if file.lower().endswith((*MOVIES, *ANIMATED))]
        candidates += _animated_pngs(tree, files)
        movies = {os.path.splitext(file)[0] for file in candidates if file.lower().endswith(MOVIES)}
        headers = _read_headers(tree, candidates, self._options, together)
        # A bad TIFF among still ones is a bad frame. Leaving it out would make a jump in the video.
        of_frames = {posixpath.dirname(file) for file, video in headers.items() if video is None}
        for file in files:
            video = headers.get(file)
            stem, suffix = os.path.splitext(file)
            is_frame = suffix.lower() in (".tif", ".tiff") and posixpath.dirname(file) in of_frames
            if isinstance(video, str) and not is_frame:
                self.broken[file] = video
            elif isinstance(video, Video):
                self.videos.append(video)
            elif not media.is_image(file):
                others[suffix.lower() or "no extension"] += 1
            elif stem in movies:  # a thumbnail
                others[f"{suffix.lower()} named after a movie"] += 1
            else:
                folders[file if stills else posixpath.dirname(portable(file))].append(file)
        decode = partial(_decode_file, tree, self._options)
        for folder, frames in folders.items():
            name = portable(frames[0]) if len(frames) == 1 else folder
            name = name or os.path.basename(os.path.abspath(tree.path))
            if series := _several_series(frames):
                self.broken[name] = (
                    f"it mixes several series of frames ({series}); give each a folder"
                )
            else:
                self.videos.append(
                    Stills(name, [frames[n] for n in _natural_order(frames)], decode)
                )
        if stills:  # the order of `Pictures`, so that reconstructions pair up with their inputs
            self.videos.sort(key=lambda video: path_order(video.name))
        else:
            self.videos = [self.videos[n] for n in _natural_order([x.name for x in self.videos])]

        skipped = ", ".join(f"{count} {kind}" for kind, count in others.most_common(4))
        if not self.videos and not self.broken:
            found = f"only other files ({skipped})" if skipped else "it is empty"
            raise UserError(
                f"{tree.path} holds no videos: {found}. Give movies, GIFs or folders of frames."
            )
        if skipped:
            note = f"{tree.path}: skipping files that are neither videos nor frames ({skipped})"
            self.notes.append(note)

    def listing(self) -> Listing:
        """Every movie and frame, in path order, with a digest of the first bytes of a few."""
        if isinstance(data := self._data, Source):
            return data.listing()
        rows = []
        for video in self.videos:
            if isinstance(video, Stills):
                rows += [(file, 1, video.label) for file in video.files]
            else:
                rows.append((video.name, getattr(video, "original", video).length, video.label))
        rows.sort(key=lambda row: (path_order(row[0]), row[0]))
        files, lengths, labels = map(list, zip(*rows))
        facts = {"number of frames": lengths} | ({"label": labels} if self.classes else {})
        digests = probe(len(files), lambda index: data.read(files[index], 2**16))
        return Listing(list(map(portable, files)), facts, digests, data.sizes(files).tolist())

    def fingerprint(self) -> str:
        return (self._data if isinstance(self._data, Source) else self.listing()).fingerprint()

    def contents(self) -> str:
        """A phrase that differs for most copies of the data that have other files."""
        if isinstance(self._data, Source):
            return self._data.contents()
        return describe_sizes(self._data.sizes(list(filter(is_sample, self._data.files))))


def is_sample(file: str) -> bool:
    return media.is_image(file) or file.lower().endswith(MOVIES)


def _decode_file(tree: Tree, options: ReadOptions, file: str, channels: int) -> Image.Image:
    data = tree.read(file)
    if _is_animated_png(data):
        raise ValueError("it is an animated PNG; give it the extension .apng")
    return media.decode(data, channels, options.range, bool(options.raw_pixels))


def _decode_row(rows: Source, index: int, channels: int) -> Image.Image:
    try:
        return rows.image(index, channels)
    except UnreadableError as error:
        raise ValueError(error.__cause__ or error) from error


def _is_animated_png(data: bytes) -> bool:
    return data.startswith(b"\x89PNG") and b"\0\0\0\x08acTL" in data[:4096]


def _animated_pngs(tree: Tree, files: list[str]) -> list[str]:
    """The PNGs of each folder whose first is animated. Opening all would make the start slow."""
    folders = defaultdict(list)
    for file in files:
        if file.lower().endswith(".png"):
            folders[posixpath.dirname(file)].append(file)
    animated = []
    for pngs in with_progress(folders.values()):
        with suppress(ValueError):
            if _is_animated_png(tree.read(pngs[0], 4096)):
                animated += pngs
    return animated


def _several_series(frames: list[str]) -> str:
    """Names such as "img_#.png, flow_#.png" if a folder's images are not all one sequence."""
    names = (os.path.splitext(posixpath.basename(portable(frame))) for frame in frames)
    series = Counter(_COUNTER.sub(lambda x: x[1] or "#", stem) + end.lower() for stem, end in names)
    # If no two names share a pattern, the numbering says nothing about series.
    if 1 < len(series) < len(frames):
        return ", ".join(name for name, _ in series.most_common(4))
    return ""


def _natural_order(names: list[str]) -> list[int]:
    """The indices that sort 2 before 10, 0.25 before 0.5, and v1.2 before v1.10."""
    if len(names) == 1:
        return [0]
    keys = list(map(path_order, names))
    tails = {x.partition(".")[2] for key in keys for x in _DECIMAL.findall(key)} - {"", "0"}
    # The digits after a point are a counter in 1.9 and 1.10, but a fraction in 1.05 and 1.5.
    is_counter = (
        len(set(map(len, tails))) > 1
        and any(tail.endswith("0") for tail in tails)
        and not any(tail.startswith("0") for tail in tails)
    )
    split = (_INTEGER if is_counter else _DECIMAL).split
    parts = [[Decimal(x) if n % 2 else x for n, x in enumerate(split(key))] for key in keys]
    return sorted(range(len(names)), key=lambda index: (parts[index], names[index]))


def _read_header(tree: Tree, file: str, options: ReadOptions) -> Movie | Animation | str | None:
    """The video in `file`, or the reason why it cannot be read, or None for a still image."""
    try:
        if file.lower().endswith(MOVIES):
            return Movie(file, tree.open, options)
        if file.lower().endswith(".webp"):
            # Pillow would read the whole file and allocate its canvas, so look at the header.
            head = tree.read(file, 30)
            if not (len(head) == 30 and head[12:16] == b"VP8X" and head[20] & 0x02):
                return None
            with media.decoder_errors():
                media.check_pixels(
                    *(1 + int.from_bytes(head[n : n + 3], "little") for n in (24, 27))
                )
        animation = Animation(file, tree.open, options)
        return animation if animation.length > 1 else None
    except ValueError as error:
        return str(error)


def _read_headers(
    tree: Tree, files: list[str], options: ReadOptions, together: bool
) -> dict[str, Movie | Animation | str | None]:
    headers = {}
    if together:
        own = _read_headers(
            tree, [files[n] for (n,) in shares(len(files))], options, together=False
        )
        headers = {file: video for part in dist.all_gather(own) for file, video in part.items()}
        for video in (video for video in headers.values() if isinstance(video, Video)):
            video.opener = tree.open  # another rank may have the data at another path
    rest = [file for file in files if file not in headers]
    bar = progress_bar(len(rest), "file", aside="reading headers")
    with warnings.catch_warnings(), ThreadPoolExecutor(8) as pool, bar:
        warnings.simplefilter("ignore")  # Pillow's, about odd metadata and files that we reject
        found = list(
            with_progress(pool.map(lambda file: _read_header(tree, file, options), rest), bar)
        )
    return headers | dict(zip(rest, found))
