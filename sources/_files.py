"""Pictures in a folder or a zip, at any depth."""

import os
import posixpath
import zipfile
import zlib
from collections import Counter
from typing import Any

import numpy as np

import media
from errors import UserError

from ._base import Label, Source
from ._labels import labels_from_folders, labels_from_json, path_order, portable
from ._names import Names
from ._tree import Tree

_MAX_BYTES = 2**30  # more than any picture within Pillow's limit; a file is read whole before that is checked


class Files(Source):
    def __init__(self, path: str, need_labels: bool) -> None:
        self.path, single = path, media._is_picture(path) and not os.path.isdir(path)
        self._tree = Tree(
            path, single, "is not a zip, or is cut short. Give a folder of pictures, a zip or an LMDB's folder."
        )
        files = sorted(self._tree.files, key=path_order)
        self._files = Names(filter(media._is_picture, files))
        others = [file for file in files if not media._is_picture(file)]
        tables = sorted((file for file in others if portable(file).split("/")[-1] == "dataset.json"), key=len)
        kinds = Counter(os.path.splitext(file)[1].lower() or "no extension" for file in others if file not in tables)
        strays = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(4))
        if not self._files:
            found = f"only other files ({strays})" if strays else "it is empty"
            raise UserError(f"{path} holds no pictures: {found}. Give a folder or zip with PNG, JPEG or the like.")
        self.notes = [f"{path}: passing over files that are not pictures ({strays})"] if strays else []

        # A zip of a folder has that folder's name before everything.
        names = [portable(file) for file in self._files]
        self._root = posixpath.dirname(posixpath.commonprefix([names[0], names[-1]]))
        table = next((t for t in tables if f"{self._root}/".startswith(portable(t)[: -len("dataset.json")])), None)
        if table is None:
            labels, self.classes = labels_from_folders([self._below_root(name) for name in names])
        else:
            labels, self.classes = self._read_labels(table, names, need_labels)
        self._labels = np.array(labels)

    def _read_labels(self, table: str, names: list[str], needed: bool) -> tuple[list[Any], list[str]]:
        where, start = os.path.join(self.path, table), len(portable(table)) - len("dataset.json")
        try:
            text = self._read(table)
        except ValueError as error:
            raise UserError(f"cannot read {where}: {error}") from error
        labels, classes, problem = labels_from_json(text, [n[start:] for n in names], where)
        if problem and needed:
            raise UserError(problem)
        self.notes = [*self.notes, f"{problem} Labels are unused here."] if problem else self.notes
        return labels, classes

    def _read(self, file: str) -> bytes:
        try:
            with self._tree.open(file, _MAX_BYTES) as stream:
                return stream.read()
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(getattr(error, "strerror", None) or str(error)) from error

    def _below_root(self, name: str) -> str:
        return name[len(self._root) :].lstrip("/")

    def __len__(self) -> int:
        return len(self._files)

    def name(self, index: int) -> str:
        return portable(self._files[index])

    def label(self, index: int) -> Label:
        return self._labels[index].tolist() if len(self._labels) else 0

    def read(self, index: int) -> bytes:
        return self._read(self._files[index])

    def index_text(self) -> str:
        return "\n".join(self._below_root(portable(file)) for file in self._files) + repr(self._labels.tolist())
