"""Labels from class folders, or from a `dataset.json` as NVlabs writes it."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from errors import UserError

from .tree import Tree, common_folder, is_table, portable

_MAX_CLASSES = 1_000_000
_MANY = 2**16  # more classes than this are IDs with gaps
_FORM = '{"labels": [["cat/1.png", 0], ["dog/2.png", 1]]}'
_ROWS = re.compile(
    r"""labels["']?\s*:\s*\[\s*[\[(]"""
)  # how a table begins, even one with a mistake


class _Unrelated(UserError):
    """Other tools write a dataset.json too."""


class _Incomplete(UserError):
    pass


class _Numbers(Sequence[str]):
    """The names "0", "1" and so on, in no memory."""

    def __init__(self, count: int) -> None:
        self._range = range(count)

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, index: Any) -> Any:
        return (
            list(map(str, self._range[index]))
            if isinstance(index, slice)
            else str(self._range[index])
        )

    def __iter__(self) -> Iterator[str]:
        return map(str, self._range)

    def __eq__(self, other: Any) -> bool:
        return (
            isinstance(other, Sequence)
            and len(other) == len(self)
            and all(a == b for a, b in zip(self, other))
        )


def class_numbers(count: int) -> Sequence[str]:
    """The names of classes that have only numbers. It is a list, unless an ID such as 999999 makes it huge."""
    return list(_Numbers(count)) if count <= _MANY else _Numbers(count)


def lookalikes(path: str, classes: Sequence[str]) -> list[str]:
    """A note about names that are probably meant as one class."""
    groups = defaultdict(list)
    for name in classes if len(classes) <= _MANY else ():
        groups[unicodedata.normalize("NFKC", name).strip().casefold()].append(name)
    alike = [" and ".join(map(repr, names)) for names in groups.values() if len(names) > 1]
    if not alike:
        return []
    more = f", and {len(alike) - 3} more such" if len(alike) > 3 else ""
    return [
        f"{path} has separate classes whose names differ only in case, spaces or form: {', '.join(alike[:3])}{more}. "
        "If they are one class, give them one name."
    ]


class Labels:
    """For the samples `names` in `tree`.

    A dataset.json that gives no labels is an error if they are `needed`, and a note if that is False. With None it is
    an error only if the file is meant as a table of labels; with `gaps`, not even if that table misses a sample.
    """

    def __init__(
        self, tree: Tree, names: list[str], needed: bool | None, gaps: bool = False
    ) -> None:
        self.root, self.notes = common_folder(names), list[str]()
        tables = sorted(filter(is_table, tree.files), key=len)
        table = next(
            (t for t in tables if self.root.startswith(portable(t).removesuffix("dataset.json"))),
            None,
        )
        found: tuple[list[Any], Sequence[str]] | None = None
        try:
            found = _from_table(tree, table, names) if table else None
        except UserError as error:
            harmless = isinstance(error, _Unrelated) or (gaps and isinstance(error, _Incomplete))
            if needed or (needed is None and not harmless):
                raise
            if isinstance(error, _Unrelated):
                self.notes.append(f"{tree.path}: passing over {table}, which is no table of labels")
            else:
                found = [], []
                self.notes.append(f"{error} Labels are unused here.")
        labels, classes = found or _from_folders([name[len(self.root) :] for name in names])
        self.values, self.classes = np.array(labels), classes

    def __getitem__(self, index: int) -> Any:
        """A class's number or a vector; 0 where there are no labels."""
        return self.values[index].tolist() if len(self.values) else 0


def _number(words: list[str], order: list[str] | None = None) -> tuple[list[int], list[str]]:
    """Names that differ only in their Unicode form are one class."""
    forms = {word: unicodedata.normalize("NFC", word) for word in order or words}
    classes = list(dict.fromkeys(forms.values())) if order else sorted(set(forms.values()))
    numbers = {name: number for number, name in enumerate(classes)}
    return [numbers[forms[word]] for word in words], classes


def _from_folders(names: list[str]) -> tuple[list[Any], Sequence[str]]:
    """The labels and class names, if every image lies in a folder."""
    return (
        _number([name.partition("/")[0] for name in names])
        if all("/" in name for name in names)
        else ([], [])
    )


def _from_table(tree: Tree, table: str, names: list[str]) -> tuple[list[Any], Sequence[str]]:
    where, start = os.path.join(tree.path, table), len(portable(table)) - len("dataset.json")
    try:
        text = tree.read(table)
    except ValueError as error:
        raise UserError(
            f"cannot read {where}: {error}. Replace it, or remove it and use class folders."
        ) from error
    try:
        return _from_json(text, [name[start:] for name in names], where)
    except MemoryError as error:
        raise UserError(
            f"{where} does not fit into memory. Remove it, and use class folders."
        ) from error
    except UserError as error:
        if _ROWS.search(text.decode(json.detect_encoding(text), "replace")):
            raise
        raise _Unrelated(error) from error


def _from_json(text: bytes, names: list[str], where: str) -> tuple[list[Any], Sequence[str]]:
    """The labels of `names`, and the class names."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        raise UserError(
            f"{where}, line {error.lineno}, column {error.colno}, near {near!r}: {error.msg}. It must be plain JSON, "
            "with no comments and no comma before ] or }."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{where} is not JSON in UTF-8 ({error}). Save it again as UTF-8."
        ) from error

    rows = document.get("labels", False) if isinstance(document, dict) else False
    if rows is None:
        return [], []
    if not isinstance(rows, list):
        raise UserError(
            f'{where} has no list under "labels". Write it as {_FORM}, with null for no labels.'
        )
    table: dict[str, Any] = {}
    for row in rows:
        if not (
            isinstance(row, list) and len(row) == 2 and isinstance(row[0], str) and _kind(row[1])
        ):
            raise UserError(
                f"{where}: {row!r:.80} is not a file name and a class from 0 up. Write it as {_FORM}."
            )
        if _kind(row[1]) != _kind(rows[0][1]):
            raise UserError(
                f"{where}: {row[0]} has {_kind(row[1])}, but {rows[0][0]} has {_kind(rows[0][1])}."
            )
        label = unicodedata.normalize("NFC", row[1]) if isinstance(row[1], str) else row[1]
        if table.setdefault(portable(row[0]), label) != label:
            raise UserError(f"{where} gives {row[0]} two different labels. Keep one.")

    if missing := [name for name in names if name not in table]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise _Incomplete(
            f"{where} has no label for {missing[0]}{more}. Add it there, or remove the image."
        )
    labels = [table[name] for name in names]
    if isinstance(labels[0], list):
        return [[float(x) for x in label] for label in labels], class_numbers(len(labels[0]))
    if isinstance(labels[0], str) and not all(
        label.isdecimal() and len(label) < 100 for label in labels
    ):
        return _number(labels)
    labels = [int(label) for label in labels]
    if max(labels) >= _MAX_CLASSES:
        raise UserError(
            f"{where} has the class {max(labels)}. Number the classes from 0 up, or give them names."
        )
    named = document.get("class_names")
    if (
        isinstance(named, list)
        and len(named) > max(labels)
        and all(isinstance(name, str) for name in named)
    ):
        return _number([named[label] for label in labels], named)
    return labels, class_numbers(max(labels) + 1)


def _kind(label: Any) -> str | None:
    def is_number(value: Any) -> bool:
        return isinstance(value, int | float) and abs(value) < 1e38  # within float32, and not NaN

    if isinstance(label, list):
        return f"a vector of {len(label)}" if label and all(map(is_number, label)) else None
    if isinstance(label, str):
        return "a class name"
    return "a class number" if is_number(label) and label >= 0 and label == int(label) else None
