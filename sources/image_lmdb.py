"""Reads images from an LMDB with rosinality's keys: `32-00000` is the first image at 32 px."""

import copy
import json
import math
import re

import media
from errors import UserError
from model.spec import JsonObject

from .base import Label, Source
from .database import Reader

Files = dict[tuple[int, int], bytes]  # by the size of the image


def row_entries(
    index: int,
    images: Files,
    name: str,
    label: Label,
    caption: str = "",
    sources: Files | None = None,
) -> dict[str, bytes]:
    """The keys and values that store one image, and perhaps its source, at each of its sizes."""
    entries = {
        f"{prefix}{media.format_size(size)}-{index:05d}": data
        for prefix, files in (("", images), ("source-", sources or {}))
        for size, data in files.items()
    }
    info = {"name": name, "label": label} | ({"caption": caption} if caption else {})
    return {**entries, f"info-{index:05d}": json.dumps(info).encode()}


def _sides(size: str) -> tuple[int, int]:
    sides = [int(side) for side in re.findall(r"[0-9]+", size)]
    return sides[0], sides[-1]


class ImageLMDB(Source):
    def __init__(self, path: str, size: tuple[int, int] | None) -> None:
        """With no `size`, the largest stored size is read."""
        self.path = path
        self._reader = Reader(path, "prepare_data.py")
        self.classes = self._reader.meta.get("classes", [])
        sizes = self._sizes()
        if not sizes:
            raise UserError(
                f"{path} holds no images. Is it an LMDB of codes? "
                "Give one that prepare_data.py wrote."
            )
        self.stored_sizes = list(map(_sides, sizes))
        self._size = media.format_size(size or max(self.stored_sizes, key=math.prod))
        if self._size not in sizes:
            raise UserError(
                f"--size {self._size} is not stored in {path}, which has {', '.join(sizes)}. "
                "Choose one of those, or run prepare_data.py with this size."
            )

        if self._reader.get(f"source-{self._size}-00000"):
            self.sources = sources = copy.copy(self)
            sources._size = f"source-{self._size}"

    def _sizes(self) -> list[str]:
        """The stored sizes. Upstream has them only in the keys, so seek from prefix to prefix."""
        sizes = []
        key = self._reader.key_from(b"0")
        while key and key[:1].isdigit() and b"-" in key:
            prefix = key.partition(b"-")[0]
            sizes.append(prefix.decode(errors="replace"))
            key = self._reader.key_from(prefix + b".")
        return sorted(sizes, key=lambda size: (len(size), size))

    def _info(self, index: int) -> JsonObject:
        return json.loads(self._reader.get(f"info-{index:05d}") or b"{}")

    def __len__(self) -> int:
        return self._reader.length

    def name(self, index: int) -> str:
        return self._info(index).get("name", f"{self._size}-{index:05d}")

    def label(self, index: int) -> Label:
        return self._info(index)["label"] if self.classes else 0

    def caption(self, index: int) -> str:
        return self._info(index).get("caption", "")

    def read(self, index: int) -> bytes:
        if (data := self._reader.get(f"{self._size}-{index:05d}")) is None:
            raise ValueError("its key is missing")
        return data
