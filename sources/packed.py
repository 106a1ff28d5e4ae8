"""Chooses the reader for an LMDB or a CIFAR-10 or MNIST archive, and imports it only then."""

import os
import re

from .base import Source

_ARCHIVE = re.compile(r"(?i:\.tar\.gz|\.tgz)$|images[-.]idx3-ubyte(\.gz)?$")


def is_packed(path: str) -> bool:
    """Whether `path` is a container of single images, as opposed to a tree of files."""
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, "data.mdb"))
    return bool(_ARCHIVE.search(path))


def open_packed(path: str, size: tuple[int, int] | None, need_labels: bool | None) -> Source:
    if os.path.isdir(path):
        from .image_lmdb import ImageLMDB

        return ImageLMDB(path, size)
    from .archives import Archive

    return Archive(path, need_labels)
