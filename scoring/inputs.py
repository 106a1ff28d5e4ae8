"""The sets that are scored: a part of one, the size of its pictures, and which pictures of two sets belong together."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import Subset

from dataset import Pictures
from errors import UnreadableError, UserError
from runtime.work import spread
from sources.database import is_lmdb
from sources.files import Files
from sources.tree import portable
from sources.video import Stills
from sources.videos import Videos

_FRAME = re.compile(r"(^|/)\d{6,}_[^/]*/\d{6}\.png$")  # as sample.py names one


def limited(data: Any, count: int | None) -> Any:
    return data if count is None or count >= len(data) else _Part(data, spread(len(data), count))


class _Part(Subset):
    dataset: Any

    def __str__(self) -> str:
        return f"{len(self):,} samples of {self.dataset}"

    @property
    def classes(self) -> Sequence[str]:
        return self.dataset.classes

    def label(self, index: int) -> Any:
        return self.dataset.label(self.indices[index])

    @property
    def digest(self) -> Callable[[int], bytes]:
        of_whole = self.dataset.digest  # missing here if it is missing there
        return lambda index: of_whole(self.indices[index])


def own_size(path: str) -> tuple[int, int]:
    """That of the first picture which can be read."""
    if not os.path.exists(path) and path != "demo":
        raise UserError(f"{path} does not exist. Give a folder of pictures, a zip or an LMDB.")
    if path != "demo" and not is_lmdb(path):
        files = Files(path, need_labels=False)
        for index in range(len(files)):
            with suppress(UnreadableError):
                width, height = files.picture(index, 1).size
                return height, width
    raise UserError(f"the size of the pictures in {path} is not known. Give --size.")


def partners(real: Pictures, fake: Pictures, size: tuple[int, int]) -> Sequence[int]:
    """Each picture's place in `fake`: its own, unless that holds `sample.py`'s clips, where 2.png preceded 10.png."""
    if len(real) != len(fake):
        raise UserError(f"--paired: {real} has {len(real)} pictures and {fake} has {len(fake)}. Give one for each.")
    if str(real) == "demo" or is_lmdb(str(real)) or not any(_FRAME.search(fake.name(n)) for n in range(len(fake))):
        return range(len(real))
    videos = Videos(str(real), size, stills=False).videos
    played = [portable(file) for video in videos if isinstance(video, Stills) for file in video.files]
    if len(played) != len(real) or not all(isinstance(video, Stills) for video in videos):
        raise UserError(f"--paired: {fake} holds clips, and {real} is not only folders of frames. Score with --ckpt.")
    places = {name: place for place, name in enumerate(played)}
    return [places[real.name(n)] for n in range(len(real))]
