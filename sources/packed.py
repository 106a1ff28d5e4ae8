"""The stores whose images are no files of their own: LMDBs, and the CIFAR and MNIST archives."""

from .archives import Archive, is_archive
from .base import Source
from .database import is_lmdb
from .image_lmdb import ImageLMDB


def is_packed(path: str) -> bool:
    return is_lmdb(path) or is_archive(path)


def open_packed(path: str, size: tuple[int, int] | None, need_labels: bool | None) -> Source:
    return ImageLMDB(path, size) if is_lmdb(path) else Archive(path, need_labels)
