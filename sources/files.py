"""Reads the images in a folder or a zip, at any depth."""

import os
from collections import Counter

import media
from errors import UserError

from .base import Label, Source
from .held_out import leave_out
from .labels import Labels
from .tree import Names, Tree, is_table, path_order, portable


class Files(Source):
    def __init__(self, path: str, need_labels: bool | None, held_out: str | None = None) -> None:
        self.path = path
        self._tree = Tree(
            path,
            single=media.is_image(path) and not os.path.isdir(path),
            not_zip="is not a zip, or is cut short. Give a folder of images, a zip or an LMDB.",
        )
        leave_out(self._tree, held_out, media.is_image)
        # The inner sort orders names that differ only in their Unicode form.
        files = sorted(sorted(self._tree.files), key=path_order)
        self._files = Names(filter(media.is_image, files))
        suffixes = Counter(
            os.path.splitext(file)[1].lower() or "no extension"
            for file in files
            if not (media.is_image(file) or is_table(file))
        )
        others = ", ".join(f"{count} {suffix}" for suffix, count in suffixes.most_common(4))
        if not self._files:
            found = f"only other files ({others})" if others else "it is empty"
            raise UserError(f"{path} holds no images: {found}. Give PNGs, JPEGs or the like.")
        self._labels = Labels(self._tree, list(map(portable, self._files)), need_labels)
        self.classes = self._labels.classes
        skipped = [f"{path}: skipping files that are not images ({others})"] if others else []
        self.notes = [*skipped, *self._tree.notes, *self._labels.notes]

    def __len__(self) -> int:
        return len(self._files)

    def name(self, index: int) -> str:
        return portable(self._files[index])

    def label(self, index: int) -> Label:
        return self._labels[index]

    def read(self, index: int) -> bytes:
        return self._tree.read(self._files[index])

    def index_text(self) -> str:
        names = (portable(file)[len(self._labels.root) :] for file in self._files)
        return "\n".join(names) + repr(self._labels.values.tolist())
