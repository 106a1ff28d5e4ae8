"""Finds labels and captions: in NVlabs' `dataset.json`, in columns of metadata, or in folders."""

import functools
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cli.console import some
from distributed.shares import spread
from errors import UserError
from model.spec import class_numbers

from .columns import as_caption, choose_column, read_metadata
from .options import DEFAULT_OPTIONS, ReadOptions
from .paths import common_folder
from .splits import are_classes
from .tree import Tree, portable

_MAX_CLASSES = 1_000_000
_EXAMPLE = '{"labels": [["cat/1.png", 0], ["dog/2.png", 1]]}'
# How a list of labels begins, even in broken JSON. Other tools also write a dataset.json.
_HAS_LABELS = re.compile(r"""labels["']?\s*:\s*\[\s*[\[(]""")

_SHARD_FILE = re.compile(r"[^/]*\.tar/")

Numbered = tuple[np.ndarray, list[str]]  # a label for each sample, and a name for each class
NO_LABELS: Numbered = np.zeros(0), []


class _MissingLabelError(ValueError):
    """The table is valid, but it does not list every sample."""


def lookalikes(path: str, classes: Sequence[str]) -> list[str]:
    """A note, if some class names differ only in case, outer spaces or Unicode form."""
    groups = defaultdict(list)
    for name in classes:
        if not name.isdecimal():
            groups[unicodedata.normalize("NFKC", name).strip().casefold()].append(name)
    alike = [" and ".join(map(repr, names)) for names in groups.values() if len(names) > 1]
    note = f"{path} has separate classes with nearly the same name: {', '.join(alike[:3])}."
    return [f"{note} If they are one class, give them one name."] if alike else []


class Labels:
    """The labels and captions of the samples `names` in `tree`.

    Labels come from a dataset.json, or else from a column of metadata, or else from class folders.
    A faulty table is an error if `needed` is True, and at most a note if it is False.
    With None it is an error unless another tool wrote it or, with `gaps`, it only omits samples.
    """

    def __init__(
        self,
        tree: Tree,
        names: Sequence[str],
        needed: bool | None,
        gaps: bool = False,
        options: ReadOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.names, self.notes = names, list[str]()
        self._tree, self._needed, self._gaps, self._options = tree, needed, gaps, options
        folders = {name[: name.rfind("/") + 1] for name in names}
        self.root, column = common_folder(list(folders)), options.label_column
        tables = tree.files.tables()
        self._metadata = [table for table in tables if not table.endswith(".json")]
        tables = [x for x in tables if x.endswith(".json") and self.root.startswith(_folder_of(x))]

        listed = (
            self._from_table(min(tables, key=len), False if column else needed) if tables else None
        )
        top = {folder: folder[len(self.root) :].partition("/")[0] for folder in folders}
        # Stored fingerprints cover these, whichever labels are used.
        self._plain = listed or self._by_folder({} if _is_shard(top) else top)
        if column in ("folder", "none"):
            found = self._by_folder(top if column == "folder" else {})
        else:
            found = (None if column else listed) or self._from_column() or self._from_folders(top)
        self.values, self.classes = found

    def __getitem__(self, index: int) -> Any:
        """The class number or label vector, or 0 if there are no labels."""
        return self.values[index].tolist() if len(self.values) else 0

    def fingerprint_text(self) -> str:
        """The labels, as a fingerprint covers them."""
        is_other = self._needed is not False and not np.array_equal(self.values, self._plain[0])
        return repr(self._plain[0].tolist()) + (repr(self.values.tolist()) if is_other else "")

    def caption(self, index: int) -> str:
        """The sample's caption, or ""."""
        row, column = self._captions
        return as_caption(row(self.names[index]).get(column)) if column else ""

    @functools.cached_property
    def _captions(self) -> tuple[Callable[[str], Any], str | None]:
        if (given := self._options.caption_column) == "none":
            return self._tree.row, None
        rows, columns = self._read_rows()
        column = choose_column(self._tree.path, "caption", columns, given)
        if rows is None or column is None:
            return self._tree.row, column
        captions = {name: {column: row.get(column)} for name, row in rows.items()}
        _add_folders(captions, self.names, "captions")
        return defaultdict(dict, captions).__getitem__, column

    def _read_rows(self) -> tuple[dict[str, dict[str, Any]] | None, list[str]]:
        """The rows of the metadata files, if there are any, and the names of the columns."""
        rows = read_metadata(self._tree, self._metadata) if self._metadata else None
        some_rows = (self._tree.row(self.names[n]) for n in spread(len(self.names), 16))
        return rows, list(
            {column: 0 for row in (rows.values() if rows else some_rows) for column in row}
        )

    def _from_table(self, table: str, needed: bool | None) -> Numbered | None:
        """The labels in a dataset.json, or None if the file is not meant as a table of labels."""
        text, start = None, len(_folder_of(table))
        try:
            text = self._tree.read(table)
            return _from_json(text, [name[start:] for name in self.names])
        except ValueError as error:
            if (
                needed
                or text is None
                or _HAS_LABELS.search(text.decode(json.detect_encoding(text), "replace"))
            ):
                return self._refuse(os.path.join(self._tree.path, table), error, needed)
        self.notes.append(f"{self._tree.path}: skipping {table}, which is not a table of labels")
        return None

    def _from_column(self) -> Numbered | None:
        """The labels in a column of the metadata, or None if it has no such column."""
        path, given = self._tree.path, self._options.label_column
        if self._needed is False:
            return None
        rows, columns = self._read_rows()
        if not (column := choose_column(path, "label", columns, given)):
            return None
        try:
            if rows is None:
                values = self._tree.column(column, self.names)
            else:
                table = {name: row.get(column) for name, row in rows.items()}
                _add_folders(table, self.names, "labels")
                values = list(map(table.get, self.names))
            return from_column(values, self.names.__getitem__)
        except ValueError as error:
            return self._refuse(f"{path}, column {column}", error, self._needed)

    def _refuse(self, where: str, error: ValueError, needed: bool | None) -> Numbered:
        is_gap = self._gaps and isinstance(error, _MissingLabelError)
        if needed or (needed is None and not is_gap):
            raise UserError(f"{where}: {error}.") from error
        self.notes.append(f"{where}: {error}. Labels are unused here.")
        return NO_LABELS

    def _from_folders(self, top: dict[str, str]) -> Numbered:
        """Class folders: the first level at which the folders are not splits or shards."""
        below = {folder: _SHARD_FILE.sub("", folder) for folder in top}
        while True:
            start = len(common_folder(list(below.values())))
            level = {folder: path[start:].partition("/")[0] for folder, path in below.items()}
            if not all(level.values()) or are_classes(set(level.values())):
                break
            below = {folder: path[start:].partition("/")[2] for folder, path in below.items()}
        if all(top.values()) and not all(level.values()) and not _is_shard(top):
            why = ValueError(
                f"its folders ({some(sorted(set(top.values())), 3)}) look like splits or shards. "
                "If they are classes, add --label_column folder"
            )
            if self._needed is not False:
                return self._refuse(self._tree.path, why, bool(self._needed))
        return self._by_folder(level)

    def _by_folder(self, classes: dict[str, str]) -> Numbered:
        """The labels, given the class of each folder, if every folder has one."""
        if not (classes and all(classes.values())):
            return NO_LABELS
        numbers, names = _number_names([x.removesuffix(".tar") for x in classes.values()])
        number = dict(zip(classes, numbers.tolist()))
        return np.array([number[name[: name.rfind("/") + 1]] for name in self.names]), names


def _is_shard(top: dict[str, str]) -> bool:
    return all(name.endswith(".tar") for name in top.values())


def _folder_of(table: str) -> str:
    return portable(table).removesuffix("dataset.json")


def _add_folders(table: dict[str, Any], names: Sequence[str], what: str) -> None:
    """Give a video that is a folder of frames the value that `table` has for those frames."""
    unlisted = {name for name in names if name not in table}
    for name, value in list(table.items()) if unlisted else ():
        folder = name.rpartition("/")[0]
        if folder in unlisted and table.setdefault(folder, value) != value:
            raise UserError(f"the frames of {folder} have different {what}. Give them the same.")


def from_column(values: list[Any], name: Callable[[int], str], classes: Any = None) -> Numbered:
    """Labels from the cells of a column. `classes` may name the class numbers.

    Hugging Face marks unlabelled samples with -1. A mistake is a ValueError that names the sample.
    """
    if set(map(type, values)) <= {str, type(None)}:
        with suppress(ValueError):  # text that is all numbers, as in a CSV or a .cls file
            numbers = {text: float(text) for text in set(values) if text}
            values = list(map(numbers.get, values))
    missing = [index for index, value in enumerate(values) if value in (None, "", -1)]
    if len(missing) == len(values):
        return NO_LABELS
    if missing:
        raise _MissingLabelError(
            f"{name(missing[0])} has no label ({len(missing):,} of {len(values):,} samples have "
            "none). Add the labels, remove those samples, or give --label_column none"
        )
    _check_kinds(values, name)
    return _number_labels(values, classes)


def _check_kinds(labels: list[Any], name: Callable[[int], str]) -> None:
    first, known = _kind(labels[0]), set()
    for index, label in enumerate(labels):
        if isinstance(label, list | dict) or label not in known:
            if not (kind := _kind(label)):
                raise ValueError(
                    f"{name(index)} has the label {label!r:.60}, which is not a class number from "
                    "0 up, a name or a vector"
                )
            if kind != first:
                raise ValueError(f"{name(index)} has {kind}, but {name(0)} has {first}")
            known.add(() if isinstance(label, list) else label)


def _number_names(words: list[str], order: list[str] | None = None) -> Numbered:
    """Number class names in `order`, or else sorted. Two Unicode forms of a name are one class."""
    forms = {word: unicodedata.normalize("NFC", word) for word in order or set(words)}
    classes = list(dict.fromkeys(forms.values())) if order else sorted(set(forms.values()))
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[forms[word]] for word in words]), classes


def _from_json(text: bytes, names: list[str]) -> Numbered:
    """The labels that a dataset.json gives to `names`. A mistake in it is a ValueError."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{error}. It must be plain JSON in UTF-8, with no comments and no comma before ] or }}"
        ) from error
    rows = document.get("labels", False) if isinstance(document, dict) else False
    if rows is None:
        return NO_LABELS
    if not isinstance(rows, list):
        raise ValueError(f'it has no list under "labels". Write it as {_EXAMPLE}')
    table: dict[str, Any] = {}
    for row in rows:
        if not (isinstance(row, list) and len(row) == 2 and isinstance(row[0], str)):
            raise ValueError(f"{row!r:.80} is not a file name and a label. Write it as {_EXAMPLE}")
        name, label = row
        label = unicodedata.normalize("NFC", label) if isinstance(label, str) else label
        if table.setdefault(portable(name), label) != label:
            raise ValueError(f"it gives {name} two different labels. Keep one")
    _add_folders(table, names, "labels")
    if missing := [name for name in names if name not in table]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise _MissingLabelError(
            f"it has no label for {missing[0]}{more}. Add it there, or remove the image"
        )
    labels = [table[name] for name in names]
    _check_kinds(labels, names.__getitem__)
    return _number_labels(labels, document.get("class_names"))


def _number_labels(labels: list[Any], names: Any = None) -> Numbered:
    """Labels of one kind, as class numbers or vectors. `names` may name the class numbers."""
    if isinstance(labels[0], list):
        return np.array(labels, np.float64), list(class_numbers(len(labels[0])))
    if isinstance(labels[0], str) and not all(x.isdecimal() and len(x) < 100 for x in labels):
        return _number_names(labels)
    if (highest := max(map(int, labels))) >= _MAX_CLASSES:
        raise ValueError(
            f"it has the class {highest}. Number the classes from 0 up, or give them names"
        )
    if isinstance(names, list) and len(names) > highest and set(map(type, names)) == {str}:
        return _number_names([names[int(label)] for label in labels], names)
    return np.fromiter(map(int, labels), np.int64), list(class_numbers(highest + 1))


def _kind(label: Any) -> str | None:
    """What sort of label this is, in words, or None if it is not a valid one."""
    if isinstance(label, list):
        return f"a vector of {len(label)}" if label and all(map(_is_number, label)) else None
    if isinstance(label, str):
        return "a class name"
    return "a class number" if _is_number(label) and label >= 0 and label == int(label) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e38  # fits float32, and is not NaN
