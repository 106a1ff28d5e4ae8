"""Helpers for the data that `evaluate.py` opens: labels, sizes and reference statistics."""

import io
from collections.abc import Sequence
from contextlib import suppress

import torch
from PIL import Image
from torch import Tensor

import media
from cli.console import notice, some
from dataset import open_source
from errors import UnreadableError, UserError, as_user_error
from model.spec import match_classes
from sources.data import Data
from sources.database import is_lmdb
from sources.options import ReadOptions
from sources.video_index import Videos
from sources.video_reader import Video

_FULL_SIZE = (media.LONGEST_SIDE, media.LONGEST_SIDE)  # so that no frame is scaled down


def renumber(labels: Tensor, data: Data, classes: Sequence[str], by: str | None = None) -> Tensor:
    """Converts labels of `data` to the numbering of a model with these `classes`."""
    if not classes:
        return torch.zeros(len(labels), dtype=torch.long, device=labels.device)
    if labels.dim() == 2 and labels.shape[1] == len(classes):
        return labels
    with as_user_error(f"{data} and the model"):
        numbers = match_classes(data.classes, classes, by)
    matched = [numbers[label] for label in labels.tolist()] if labels.dim() == 1 else [None]
    if None in matched:
        raise UserError(
            f"{data} has the classes {some(data.classes)}, which are not among the model's "
            f"{len(classes)}: {some(classes)}. Give data with the training set's classes, or "
            "with none."
        )
    return torch.tensor(matched, device=labels.device)


def labels_like(
    data: Data,
    classes: Sequence[str],
    count: int,
    by: str | None = None,
    rows: Sequence[int] | None = None,
) -> Tensor | None:
    """`count` labels in the data's own proportions, or those of its `rows`.

    It returns None if the data or the model has none.
    """
    if not classes:
        return None
    if not data.classes:
        notice(f"{data} has no labels, so the samples are spread evenly over the model's classes")
        return None
    if rows:
        return renumber(torch.tensor([data.label(row) for row in rows]), data, classes, by)
    labels = torch.tensor(sorted(data.label(index) for index in range(len(data))))
    quantiles = (2 * torch.arange(count) + 1) * len(labels) // (2 * count)
    return renumber(labels[quantiles], data, classes, by)


def list_videos(path: str, options: ReadOptions) -> list[Video]:
    return Videos(path, _FULL_SIZE, stills=False, together=True, options=options).videos


def first_size(path: str, video: bool, options: ReadOptions) -> tuple[int, int]:
    """The height and width of the first readable image or frame."""
    sized = path != "demo" and not is_lmdb(path)  # these two serve several sizes
    if sized and video:
        for clip in list_videos(path, options):
            with suppress(ValueError):
                return clip.sides()
    elif sized:
        source = open_source(path, None, False, options=options)
        for index in range(len(source)):
            with suppress(UnreadableError):
                return source.image(index, 1).size[::-1]
    raise UserError(f"the size of the images in {path} is not known. Give --size.")


def recorded_crop(path: str, options: ReadOptions) -> str:
    """`sample.py` notes the model's crop in each PNG, unless it is `center`."""
    with suppress(UserError, ValueError, OSError):
        first = open_source(path, None, False, options=options).read(0)
        return Image.open(io.BytesIO(first), formats=["PNG"]).info.get("crop", "center")
    return "center"


class NoImages(Data):
    """The dataset of an .npz that holds only statistics."""

    def __len__(self) -> int:
        return 0


def stride_of_samples(path: str, frames: int, stride: int, options: ReadOptions) -> int:
    """A generator trained on every nth frame writes only those, so its clips get no stride."""
    if stride == 1 or any(
        video.length > (frames - 1) * stride for video in list_videos(path, options)
    ):
        return stride
    notice(
        f"The clips in {path} are too short for --frame_stride {stride}, "
        "so it applies only to the real data."
    )
    return 1
