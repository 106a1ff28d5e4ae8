"""Images in a folder or a zip, at any depth."""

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
        self.path, single = path, media.is_image(path) and not os.path.isdir(path)
        self._tree = Tree(
            path,
            single,
            "is not a zip, or is cut short. Give a folder of images, a zip or an LMDB's folder.",
        )
        leave_out(self._tree, held_out, media.is_image)
        files = sorted(
            sorted(self._tree.files), key=path_order
        )  # two spellings of one name keep their order too
        self._files = Names(filter(media.is_image, files))
        others = [file for file in files if not (media.is_image(file) or is_table(file))]
        kinds = Counter(os.path.splitext(file)[1].lower() or "no extension" for file in others)
        strays = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(4))
        if not self._files:
            found = f"only other files ({strays})" if strays else "it is empty"
            raise UserError(
                f"{path} holds no images: {found}. Give a folder or zip with PNG, JPEG or the like."
            )
        self._labels = Labels(self._tree, [portable(file) for file in self._files], need_labels)
        self.classes = self._labels.classes
        self.notes = (
            [f"{path}: passing over files that are not images ({strays})"] if strays else []
        )
        self.notes += [*self._tree.notes, *self._labels.notes]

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
