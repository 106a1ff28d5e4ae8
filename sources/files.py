"""A tree of files as a table: its samples, with their sidecars, metadata and folders as columns."""

import functools
import itertools
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import media
from cli.console import some
from distributed.shares import spread
from errors import UserError

from .labels import NO_LABELS, Numbered, add_folders, from_json, number_names
from .listing import joined
from .metadata import Metadata, UnrelatedError
from .options import ReadOptions
from .paths import common_folder
from .splits import are_classes
from .table import Table
from .tree import Names, Tree, portable

# How a list of labels begins, even in broken JSON. Other tools also write a dataset.json.
_HAS_LABELS = re.compile(r"""labels["']?\s*:\s*\[\s*[\[(]""")
_ARCHIVE = re.compile(r"[^/]*\.(?:tar|zip)/")


def open_images(tree: Tree, need_labels: bool | None, options: ReadOptions) -> "Files":
    rest = list(itertools.filterfalse(media.is_image, tree.files))
    suffixes = Counter(os.path.splitext(file)[1].lower() or "no extension" for file in rest)
    others = ", ".join(f"{count} {suffix}" for suffix, count in suffixes.most_common(4))
    if len(rest) == len(tree.files):
        found = f"only other files ({others})" if others else "it is empty"
        cure = "Give PNGs, JPEGs or the like"
        if suffixes.keys() & {".gz", ".tgz"}:
            cure = "Shards such as .tar.gz must be uncompressed, so run gunzip on them"
        raise UserError(f"{tree.path} holds no images: {found}. {cure}.")
    if rest:
        tree.keep(media.is_image)
        tree.notes.insert(0, f"{tree.path}: skipping files that are not images ({others})")
    table = Files(tree, tree.files, media.is_image)
    table.choose(need_labels, options)
    return table


class Files(Table):
    """Each of `samples`, a file or a folder of frames, is a row. Not so a row's second image."""

    def __init__(self, tree: Tree, samples: Names, is_sample: Callable[[str], bool]) -> None:
        super().__init__(tree)
        self._keys = samples  # the file by which each row is known
        self._files = {"file_name": samples}  # for each image column, each row's file or ""
        self._metadata: dict[str, list[object]] = {}
        self._conflicts: dict[str, str] = {}
        if tree.has_fields:
            self._group_fields(samples)
        try:
            self._join(Metadata(tree, is_sample))
        except UnrelatedError as error:
            self.fault = error
        self.image_columns = list(self._files)
        self.preferred = [*self.preferred, *self._metadata]
        columns = dict.fromkeys([*self._metadata, *(x for x in tree.fields if "json" not in x)])
        for row in spread(len(self._keys), 16):
            try:
                columns |= dict.fromkeys(tree.row(self._keys[row]))
            except UserError as error:
                self.fault = error
        self.columns = list(columns)

    def _group_fields(self, samples: Names) -> None:
        """In a shard, the files of one key are one row. A field that all rows have is the image."""
        rows: dict[str, dict[str, str]] = defaultdict(dict)
        for file in samples:
            key = self._tree.key(file)
            rows[key][file[len(key) + 1 :].lower()] = file
        if len(rows) < len(samples):
            fields = Counter(field for row in rows.values() for field in row).most_common()
            self._keys = Names(min(row.values()) for row in rows.values())
            self._files = {x: Names(row.get(x, "") for row in rows.values()) for x, _ in fields}
            if fields[0][1] == len(rows) > fields[1][1]:
                self.preferred = [fields[0][0]]

    def _join(self, metadata: Metadata) -> None:
        if not metadata.rows:
            return
        key, *seconds = metadata.path_columns
        by_name = {portable(file): file for file in self._tree.files}
        by_name |= {_ARCHIVE.sub("", name): file for name, file in by_name.items()}
        named = {row.get(x) or "" for row in metadata.rows.values() for x in seconds}
        if others := {by_name.get(name) for name in named - metadata.rows.keys()} - {None}:
            self._keys = Names(x for x in self._keys if x not in others)
            self._files = {"file_name": self._keys}
        names = [x if x in metadata.rows else _ARCHIVE.sub("", x) for x in self._keys.portable()]
        self._conflicts = metadata.conflicts
        for column in metadata.columns:
            cells = {name: row.get(column) for name, row in metadata.rows.items()}
            if column not in metadata.path_columns:
                try:
                    add_folders(cells, names, column)
                except UserError as error:
                    self._conflicts[column] = str(error)
                self._metadata[column] = list(map(cells.get, names))
            elif column != key:
                paths = (cells.get(name) or "" for name in names)
                self._files[column] = Names(by_name.get(path, path) for path in paths)
        if key != "file_name" and "file_name" in self._files:
            self._files = {key: self._files.pop("file_name"), **self._files}

    def _rows(self, column: str) -> tuple[int, Sequence[int]]:
        self._check_conflict(column)
        files = self._files[column]
        return len(files), files.empty()

    def _name(self, column: str, row: int) -> str:
        return portable(self._files[column][row])

    def _read(self, column: str, row: int) -> bytes:
        self._tree.guess = row
        return self._tree.read(self._files[column][row])

    def _check_conflict(self, column: str) -> None:
        if column in self._conflicts:
            raise UserError(f"{self._conflicts[column].rstrip('.')}. Keep one.")

    def _cells(self, column: str) -> Sequence[object]:
        self._check_conflict(column)
        return self._metadata.get(column) or self._tree.column(column, self._keys)

    def _cell(self, column: str, row: int) -> object:
        if column in self._metadata:
            return self._metadata[column][row]
        self._tree.guess = row
        return self._tree.row(self._keys[row], column).get(column)

    @property
    def files(self) -> Names:
        """Each sample's file."""
        files = self._files[self.image_column]
        return files if len(files) == len(self.rows) else Names(files[row] for row in self.rows)

    def names(self) -> Names:
        return self.files.portable()

    @functools.cache  # noqa: B019
    def sizes(self) -> np.ndarray:
        return self._tree.sizes(self.files)

    def index_text(self) -> Iterator[str]:
        yield from joined("\n", (name[len(self._root) :] for name in self.names()))
        yield repr(self._plain_labels.tolist())
        if self._need_labels is not False and not np.array_equal(self.labels, self._plain_labels):
            yield repr(self.labels.tolist())

    def _find_labels(self) -> Numbered:
        """From a dataset.json, or else from a column, or else from class folders."""
        names = self.names()
        given = self._options.label_column
        folders = names.folders
        self._root = common_folder(list(folders))
        top = {folder: folder[len(self._root) :].partition("/")[0] for folder in folders}
        in_archives = all(_ARCHIVE.fullmatch(f"{name}/") for name in top.values())
        listed = self._listed_labels(names, False if given else self._need_labels)
        # Stored fingerprints cover these, whichever labels are used.
        self._plain_labels, _ = listed or _by_folder(names, {} if in_archives else top)
        if given in ("folder", "none"):
            return _by_folder(names, top if given == "folder" else {})
        if found := (None if given else listed) or self._column_labels():
            return found

        # Class folders are the first level at which the folders are not splits or shards.
        below = {folder: _ARCHIVE.sub("", folder) for folder in top}
        while True:
            start = len(common_folder(list(below.values())))
            level = {folder: path[start:].partition("/")[0] for folder, path in below.items()}
            if not all(level.values()) or are_classes(set(level.values())):
                break
            below = {folder: path[start:].partition("/")[2] for folder, path in below.items()}
        skipped = all(top.values()) and not all(level.values()) and not in_archives
        if skipped and self._need_labels is not False:
            why = ValueError(
                f"its folders ({some(sorted(set(top.values())), 3)}) look like splits or shards. "
                "If they are classes, add --label_column folder"
            )
            return self._refuse_labels(self.path, why, bool(self._need_labels))
        return _by_folder(names, level)

    def _listed_labels(self, names: Names, needed: bool | None) -> Numbered | None:
        """Those in the dataset.json above all samples, or None if there is no table of labels."""
        folders = {x: portable(x).removesuffix("dataset.json") for x in self._tree.tables}
        if not (tables := [x for x, folder in folders.items() if self._root.startswith(folder)]):
            return None
        table = min(tables, key=len)
        text = None
        try:
            text = self._tree.tables[table].read(table)
            return from_json(text, [name[len(folders[table]) :] for name in names])
        except ValueError as error:
            words = text and text.decode(json.detect_encoding(text), "replace")
            if needed or words is None or _HAS_LABELS.search(str(words)):
                return self._refuse_labels(os.path.join(self.path, table), error, needed)
        self.notes = [*self.notes, f"{self.path}: skipping {table}, which is not a table of labels"]
        return None


def _by_folder(names: Names, classes: dict[str, str]) -> Numbered:
    """The labels, given the class of each folder, if every folder has one."""
    if not (classes and all(classes.values())):
        return NO_LABELS
    numbers, words = number_names([re.sub(r"\.(tar|zip)$", "", x) for x in classes.values()])
    number = dict(zip(classes, numbers.tolist()))
    return np.array([number[name[: name.rfind("/") + 1]] for name in names]), words
