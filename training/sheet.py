"""The sheets of samples that a run writes as it goes."""

from pathlib import Path

import torch
from torch import Tensor

import media
from video import save_video


def save_sheet(images: Tensor, path: Path, columns: int | None) -> None:
    """Clips [N, C, T, H, W] get a row each, and play as a grid in a GIF beside `path`."""
    if images.dim() == 5 and (length := images.shape[2]) > 1:
        across = columns if columns and len(images) % columns == 0 else len(images)
        frames = (
            torch.cat([torch.cat(list(row), 2) for row in frame.split(across)], 1)
            for frame in images.unbind(2)
        )
        save_video(frames, path.with_suffix(".gif"), fps=10)
        columns = length
    images = images.transpose(1, 2).flatten(0, 1) if images.dim() == 5 else images
    media.save_image(images, path, columns)
