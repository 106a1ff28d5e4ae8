"""The video dataset: clips from movie files, GIFs, WebPs, folders of frames, or `demo`."""

import bisect
import functools
import itertools
import os
import random
from collections.abc import Iterator

from torch import Tensor

import media
from errors import UnreadableError, UserError
from model.spec import Batch, DataSpec
from sources import stats
from sources.cache import SampleCache
from sources.clip_reader import ClipReader, Fitting, read_frames
from sources.containers import open_data
from sources.data import Data, Label
from sources.options import DEFAULT_OPTIONS, ReadOptions
from sources.passes import too_many_unreadable
from sources.pyav_reader import Movie
from sources.tree import Tree
from sources.video_index import Videos, is_sample
from sources.video_reader import MOVIES, DemoVideo, Video

_MAX_NOTES = 20  # unusable videos that are named one by one
_MAX_CLIP_PIXELS = 2**27  # 2,048 frames of 256 px; a clip is held in memory


class Clips(Data):
    """Clips of `frames` frames, `stride` apart, as uint8 [C, T, H, W], each with its label.

    A video gives as many samples as clips fit into it end to end. With `frames=1`, each image in a
    folder is a sample. Random starts, crops and flips use Python's `random`, which training seeds
    for each sample.

    shift: start each clip at a random frame in its part of the video, not in the middle.
    hop: start a clip at every `hop`th frame instead.
    labels: look for labels, as `Pictures` does.
    together: every rank makes this call, and they share the reading of the movies' headers.
    held_out: leave out the files that the data at this path has too.
    options: the data flags. `frame_rate` is `options.fps`, or by default the data's commonest.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        size: tuple[int, int],
        channels: int = 3,
        *,
        frames: int = 17,
        stride: int = 1,
        shift: bool = False,
        crop: str = "center",
        mirror: bool = False,
        resample: str = "bilinear",
        together: bool = False,
        labels: bool | None = False,
        hop: int | None = None,
        held_out: str | os.PathLike[str] | None = None,
        options: ReadOptions = DEFAULT_OPTIONS,
    ) -> None:
        if frames * size[0] * size[1] > _MAX_CLIP_PIXELS:
            raise UserError(
                f"--frames {frames} at --size {media.format_size(size)} is over the limit of "
                f"{_MAX_CLIP_PIXELS:,} pixels in a clip. Lower one of them."
            )
        if options.source or options.source_column:
            raise UserError("a source is for images, and these are clips. Drop its flag.")
        self.path = os.fspath(path)
        self.size = size
        self.channels = channels
        self.frames = frames
        self.crop = crop
        self.mirror = mirror
        self.resample = resample
        self._stride = stride
        self._shift = shift
        self._hop = hop
        self._span = span = (frames - 1) * stride + 1
        self._found = Videos(
            self.path,
            size,
            frames == 1,
            together,
            labels is not False,
            os.fspath(held_out or ""),
            options,
        )
        self.frame_rate = self._found.fps
        self._videos = [video for video in self._found.videos if video.length >= span]
        self.classes = self._found.classes
        self.notes = self._found.notes + self._unusable()
        if labels and not self.classes:
            raise UserError(f"{path} has no labels. Put each class in its own folder.")
        self.base_spec = DataSpec(
            "pixels",
            size,
            channels,
            frames,
            stride,
            self.frame_rate,
            crop,
            resample,
            options.range,
            options.raw_pixels,
        )
        counts = (
            1 + (video.length - span) // hop if hop else max(1, video.length // (frames * stride))
            for video in self._videos
        )
        self._first_samples = list(itertools.accumulate(counts, initial=0))
        self._fingerprint = self._found.fingerprint()
        fitting = Fitting(size, channels, crop, resample)
        self._reader = ClipReader(self.path, self._videos, fitting, in_order=not shift)
        self._cache = SampleCache()
        self._first_slots: dict[Video, int] = {}  # in the cache, which has a slot for each start

    def _unusable(self) -> list[str]:
        """Notes on the broken and the short videos. Too many of them are an error."""
        broken = self._found.failures()
        short = [
            f"{x.name} in {self.path} has {x.length} of the {self._span} frames that a clip spans"
            for x in self._found.videos
            if x.length < self._span
        ]
        total = len(broken) + len(self._found.videos)
        if not self._videos or too_many_unreadable(len(broken), total):
            cure = "Repair or remove the files"
            if len(short) > len(broken) and not self._videos:
                cure = "Lower --frames or --frame_stride (images need --frames 1)"
            examples = "".join(f"\n  {line}" for line in (broken + short)[:5])
            problem = (
                "over 5% of it is unreadable" if self._videos else "it has too few usable videos"
            )
            raise UserError(f"{self.path}: {problem}. {cure}:{examples}")
        notes = [f"{line}; it is not used" for line in broken + short]
        if (more := len(notes) - _MAX_NOTES) > 0:
            notes[_MAX_NOTES:] = [f"{more} more videos in {self.path} are broken or too short"]
        return notes

    def __len__(self) -> int:
        return self._first_samples[-1]

    def __getitem__(self, index: int) -> Batch:
        video, starts = self._locate(index)
        start = random.choice(starts) if self._shift else starts[len(starts) // 2]
        flip = self.mirror and random.random() < 0.5
        slot = self._first_slots.get(video, 0) + start if self._shift else index
        numbers = range(start, start + self._span, self._stride)
        clip = self._cache.get(slot, lambda: self._reader.read(video, numbers))
        return self.sample(index, clip.flip(3) if flip else clip)

    def keep_decoded(self, budget: float) -> int:
        starts = (video.length - self._span + 1 for video in self._videos)
        slots = list(itertools.accumulate(starts, initial=0))
        count = slots[-1] if self._shift else len(self)
        shape = (self.frames, *self.size)
        used = self._reader.cache_animations(budget)
        budget = 0 if self.crop == "random" else budget - used
        self._cache = SampleCache(count, (self.channels, *shape), budget)
        self._first_slots = dict(zip(self._videos, slots)) if self._cache.size else {}
        return used + self._cache.size

    def _locate(self, index: int) -> tuple[Video, range]:
        """A sample's video, and the frames at which its clip can start."""
        index = range(len(self))[index]
        number = bisect.bisect(self._first_samples, index) - 1
        video = self._videos[number]
        first, end = self._first_samples[number : number + 2]
        part = index - first
        parts = end - first
        starts = video.length - self._span + 1
        if self._hop:
            return video, range(part * self._hop, part * self._hop + 1)
        return video, range(part * starts // parts, (part + 1) * starts // parts)

    def name(self, index: int) -> str:
        """The path of the sample's video, inside the dataset."""
        return self._locate(index)[0].name

    def label(self, index: int) -> Label:
        return self._locate(index)[0].label if self.classes else 0

    def caption(self, index: int) -> str:
        """The caption of the sample's video, or ""."""
        video, starts = self._locate(index)
        caption = self._found.caption(self._numbers[video])
        start = starts[len(starts) // 2]
        if isinstance(video, DemoVideo):
            caption += video.motion(start, start + self._span - 1)
        return caption

    @functools.cached_property
    def _numbers(self) -> dict[Video, int]:
        return {video: number for number, video in enumerate(self._found.videos)}

    def fps(self, index: int) -> float:
        """The frame rate at which the sample plays in real time."""
        return self._locate(index)[0].fps / self._stride

    def index_hash(self) -> str:
        return self._fingerprint

    @functools.cache  # noqa: B019
    def contents(self) -> str:
        return self._found.contents()

    def listing(self) -> bytes:
        return self._found.listing().pack()

    def difference(self, listing: bytes) -> str | None:
        return self._found.listing().difference(listing)

    def enlarged(self) -> str | None:
        sides = functools.cache(lambda video: video.sides())
        return stats.enlarged(
            self.path, self.size, self.crop, len(self), lambda n: sides(self._locate(n)[0])
        )

    def used_classes(self) -> list[int]:
        """The numbers of the classes that have samples. One with no readable video is an error."""
        videos = self._videos
        return stats.used_classes(
            self.classes, len(videos), lambda n: videos[n].label, lambda n: videos[n].sides()
        )


def default_size(
    path: str, most: int = 256, options: ReadOptions = DEFAULT_OPTIONS
) -> tuple[int, int]:
    """The size to use when none is given: `most`, or less if that would enlarge the videos."""
    if path == "demo":
        return most, most
    options = options._replace(all_splits=True)  # they are checked when the data is opened for use
    tree = open_data(path, None, is_sample, False, None, options)
    if not isinstance(tree, Tree):
        return stats.default_size_of(tree, most)
    movies = [file for file in tree.files if file.lower().endswith(MOVIES)]
    if movies:
        return stats.default_size(
            len(movies), lambda n: Movie(movies[n], tree.open, options).sides(), most
        )
    images = list(filter(media.is_image, tree.files))
    return stats.default_size(len(images), lambda n: media.measure(tree.read(images[n])), most)


def read_video(
    path: str | os.PathLike[str], size: tuple[int, int], channels: int = 3, fps: float | None = None
) -> Iterator[Tensor]:
    """Stream the frames of one file or folder as [C, H, W] in [-1, 1], resized to `size`.

    With `fps`, frames are dropped or repeated to reach that rate.
    """
    found = Videos(os.fspath(path), size, stills=False, options=ReadOptions(fps=fps))
    if found.broken:
        raise UnreadableError("cannot read {}: {}".format(*min(found.broken.items())))
    if len(found.videos) > 1:
        raise UserError(f"{path} holds {len(found.videos)} videos. Give one of them.")
    return play(found.videos[0], size, channels)


def play(
    video: Video,
    size: tuple[int, int],
    channels: int,
    crop: str = "center",
    resample: str = "bilinear",
) -> Iterator[Tensor]:
    """Stream a whole video as frames [C, H, W] in [-1, 1]."""
    frame = None
    for frame in read_frames(video, range(video.length), Fitting(size, channels, crop, resample)):
        yield frame / 127.5 - 1
    if frame is None:
        raise UnreadableError(f"cannot read {video.name}: none of its frames can be decoded")
