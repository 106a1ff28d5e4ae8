"""Reads labels from class folders, or from a `dataset.json` in NVlabs' format."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from errors import UserError

from .tree import Tree, common_folder, is_table, portable

_MAX_CLASSES = 1_000_000
_EXAMPLE = '{"labels": [["cat/1.png", 0], ["dog/2.png", 1]]}'
# How a list of labels begins, even in broken JSON. Other tools also write a dataset.json.
_HAS_LABELS = re.compile(r"""labels["']?\s*:\s*\[\s*[\[(]""")

Numbered = tuple[list[Any], list[str]]  # a label for each sample, and a name for each class


class _MissingLabelError(ValueError):
    """The table is valid, but it does not list every sample."""


def class_numbers(count: int) -> list[str]:
    """The names of classes that have only numbers."""
    return list(map(str, range(count)))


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
    """The labels of the samples `names` in `tree`.

    A faulty dataset.json is an error if `needed` is True, and only a note if it is False.
    With None it is an error unless another tool wrote it or, with `gaps`, it only omits samples.
    """

    def __init__(
        self, tree: Tree, names: list[str], needed: bool | None, gaps: bool = False
    ) -> None:
        self.root, self.notes = common_folder(names), list[str]()
        tables = [x for x in tree.files if is_table(x) and self.root.startswith(_folder_of(x))]
        found = self._read(tree, min(tables, key=len), names, needed, gaps) if tables else None
        labels, self.classes = found or _from_folders([x[len(self.root) :] for x in names])
        self.values = np.array(labels)

    def __getitem__(self, index: int) -> Any:
        """The class number or label vector, or 0 if there are no labels."""
        return self.values[index].tolist() if len(self.values) else 0

    def _read(
        self, tree: Tree, table: str, names: list[str], needed: bool | None, gaps: bool
    ) -> Numbered | None:
        """None if the file is not meant as a table of labels."""
        text, start = None, len(_folder_of(table))
        try:
            text = tree.read(table)
            return _from_json(text, [name[start:] for name in names])
        except ValueError as error:
            message = f"{os.path.join(tree.path, table)}: {error}."
            foreign = text is not None and not _HAS_LABELS.search(
                text.decode(json.detect_encoding(text), "replace")
            )
            harmless = foreign or (gaps and isinstance(error, _MissingLabelError))
            if needed or (needed is None and not harmless):
                raise UserError(message) from error
        if foreign:
            self.notes.append(f"{tree.path}: skipping {table}, which is not a table of labels")
            return None
        self.notes.append(f"{message} Labels are unused here.")
        return [], []


def _folder_of(table: str) -> str:
    return portable(table).removesuffix("dataset.json")


def _from_folders(names: list[str]) -> Numbered:
    """Each sample's first folder is its class, if every sample is in a folder."""
    if not all("/" in name for name in names):
        return [], []
    return _number_names([name.partition("/")[0] for name in names])


def _number_names(words: list[str], order: list[str] | None = None) -> Numbered:
    """Number class names in `order`, or else sorted. Two Unicode forms of a name are one class."""
    forms = {word: unicodedata.normalize("NFC", word) for word in order or set(words)}
    classes = list(dict.fromkeys(forms.values())) if order else sorted(set(forms.values()))
    numbers = {name: number for number, name in enumerate(classes)}
    return [numbers[forms[word]] for word in words], classes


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
        return [], []
    if not isinstance(rows, list):
        raise ValueError(f'it has no list under "labels". Write it as {_EXAMPLE}')
    table: dict[str, Any] = {}
    for row in rows:
        if not (isinstance(row, list) and len(row) == 2 and type(row[0]) is str and _kind(row[1])):
            raise ValueError(
                f"{row!r:.80} is not a file name and a class from 0 up. Write it as {_EXAMPLE}"
            )
        name, label = row
        if _kind(label) != _kind(rows[0][1]):
            raise ValueError(f"{name} has {_kind(label)}, but {rows[0][0]} has {_kind(rows[0][1])}")
        label = unicodedata.normalize("NFC", label) if isinstance(label, str) else label
        if table.setdefault(portable(name), label) != label:
            raise ValueError(f"it gives {name} two different labels. Keep one")
    if missing := [name for name in names if name not in table]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise _MissingLabelError(
            f"it has no label for {missing[0]}{more}. Add it there, or remove the image"
        )
    return number_labels([table[name] for name in names], document.get("class_names"))


def number_labels(labels: list[Any], names: Any = None) -> Numbered:
    """Labels of one kind, as class numbers or vectors. `names` may name the class numbers."""
    if isinstance(labels[0], list):
        return [list(map(float, label)) for label in labels], class_numbers(len(labels[0]))
    if isinstance(labels[0], str) and not all(x.isdecimal() and len(x) < 100 for x in labels):
        return _number_names(labels)
    labels = list(map(int, labels))
    if max(labels) >= _MAX_CLASSES:
        raise ValueError(
            f"it has the class {max(labels)}. Number the classes from 0 up, or give them names"
        )
    if isinstance(names, list) and len(names) > max(labels) and set(map(type, names)) == {str}:
        return _number_names([names[label] for label in labels], names)
    return labels, class_numbers(max(labels) + 1)


def _kind(label: Any) -> str | None:
    """What sort of label this is, in words, or None if it is not a valid one."""
    if isinstance(label, list):
        return f"a vector of {len(label)}" if label and all(map(_is_number, label)) else None
    if isinstance(label, str):
        return "a class name"
    return "a class number" if _is_number(label) and label >= 0 and label == int(label) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e38  # fits float32, and is not NaN
