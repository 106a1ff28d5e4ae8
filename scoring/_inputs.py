"""From `evaluate.py`'s flags to its data and its `Scorer`."""

import os
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils.data import Subset

from dataset import Pictures
from errors import UnreadableError, UserError
from model._features import InceptionFeatures
from sampling._load import as_trained
from sources._base import spread
from sources._files import Files
from sources._lmdb import is_lmdb
from training._loader import check_readable

from ._networks import load_distance
from ._scorer import Scorer

Result = tuple[dict[str, float], dict[str, Any]]  # the scores, and the settings that they depend on


def fitting(args: Namespace, channels: int, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """As the flags say, or else as in the checkpoint's training. It is noted in `args`."""
    crop, resample = as_trained(checkpoint)
    args.channels, args.crop, args.resample = channels, args.crop or crop, args.resample or resample
    return {name: getattr(args, name) for name in ("size", "channels", "crop", "resample")}


def open_data(
    args: Namespace, path: str, channels: int, checkpoint: dict[str, Any], labels: bool | None = False
) -> Pictures:
    data = Pictures(path, **fitting(args, channels, checkpoint), labels=labels)
    check_readable(data)
    return data


def limited(data: Any, count: int | None) -> Any:
    return data if count is None or count >= len(data) else _Part(data, spread(len(data), count))


class _Part(Subset):
    dataset: Any

    def __str__(self) -> str:
        return f"{len(self):,} samples of {self.dataset}"

    @property
    def _digest(self) -> Callable[[int], bytes]:
        of_whole = self.dataset._digest  # missing here if it is missing there
        return lambda index: of_whole(self.indices[index])


def make_scorer(args: Namespace, data: Any, generative: bool, perceptual: bool) -> Scorer:
    scorer = Scorer(args, limited(data, args.n_real), generative=generative)
    scorer._work.batch = args.batch or scorer._work.batch
    if perceptual:
        # One flag picks both networks, or neither. Inception's usual companion is LPIPS.
        inherited = None if isinstance(scorer._features, InceptionFeatures) else args.features
        scorer._distance = load_distance(args.perceptual or inherited, args.device)
    return scorer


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
