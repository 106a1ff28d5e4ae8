"""Reads the images in a tree of files: a folder, a zip or tar shards."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator

import media
from errors import UserError

from .base import Source
from .labels import Labels
from .listing import Listing, joined, probe
from .options import ReadOptions
from .tree import Names, Tree, is_table


class Files(Source):
    def __init__(self, tree: Tree, need_labels: bool | None, options: ReadOptions) -> None:
        self.path, self._tree = tree.path, tree
        rest = list(itertools.filterfalse(media.is_image, tree.files))
        self._files = Names(filter(media.is_image, tree.files)) if rest else tree.files
        suffixes = Counter(
            os.path.splitext(file)[1].lower() or "no extension"
            for file in rest
            if not is_table(file)
        )
        others = ", ".join(f"{count} {suffix}" for suffix, count in suffixes.most_common(4))
        if not self._files:
            found = f"only other files ({others})" if others else "it is empty"
            cure = "Give PNGs, JPEGs or the like"
            if suffixes.keys() & {".gz", ".tgz"}:
                cure = "Shards such as .tar.gz must be uncompressed, so run gunzip on them"
            raise UserError(f"{self.path} holds no images: {found}. {cure}.")
        self._labels = Labels(tree, self._files.portable(), need_labels, options=options)
        self.labels, self.classes = self._labels.values, self._labels.classes
        skipped = [f"{self.path}: skipping files that are not images ({others})"] if others else []
        self.notes = [*skipped, *self._tree.notes, *self._labels.notes]

    def __len__(self) -> int:
        return len(self._files)

    def name(self, index: int) -> str:
        return self._labels.names[index]

    def read(self, index: int) -> bytes:
        return self._tree.read(self._files[index])

    def caption(self, index: int) -> str:
        return self._labels.caption(index)

    def listing(self) -> Listing:
        facts = {"label": self.labels.tolist()} if self.classes else {}
        return Listing(self._labels.names, facts, probe(len(self), self.read))

    def index_text(self) -> Iterator[str]:
        start = len(self._labels.root)
        yield from joined("\n", (name[start:] for name in self._labels.names))
        yield self._labels.fingerprint_text()

    def contents(self) -> str:
        return self._tree.signature(self._files)
