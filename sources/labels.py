"""Turns the cells of a column, or NVlabs' `dataset.json`, into class numbers or vectors."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np

from errors import UserError
from model.spec import class_numbers

from .tree import portable

_MAX_CLASSES = 1_000_000
_EXAMPLE = '{"labels": [["cat/1.png", 0], ["dog/2.png", 1]]}'
Numbered = tuple[np.ndarray, list[str]]  # a label for each sample, and a name for each class
NO_LABELS: Numbered = np.zeros(0), []


class MissingLabelError(ValueError):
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


def add_folders(table: dict[str, object], names: Sequence[str], what: str) -> None:
    """Give a video that is a folder of frames the value that `table` has for those frames."""
    unlisted = {name for name in names if name not in table}
    for name, value in list(table.items()) if unlisted else ():
        folder = name.rpartition("/")[0]
        if folder in unlisted and table.setdefault(folder, value) != value:
            raise UserError(f"the frames of {folder} have different {what}. Give them the same.")


def from_column(
    values: Sequence[object], name: Callable[[int], str], classes: object = None
) -> Numbered:
    """Labels from the cells of a column. `classes` may name the class numbers.

    Hugging Face marks unlabelled samples with -1. A mistake is a ValueError that names the sample.
    """
    if set(map(type, values)) <= {str, type(None)}:
        with suppress(ValueError):  # text that is all numbers, as in a CSV or a .cls file
            numbers = {text: float(str(text)) for text in set(values) if text}
            values = list(map(numbers.get, values))
    missing = [index for index, value in enumerate(values) if value in (None, "", -1)]
    if len(missing) == len(values):
        return NO_LABELS
    if missing:
        raise MissingLabelError(
            f"{name(missing[0])} has no label ({len(missing):,} of {len(values):,} samples have "
            "none). Add the labels, remove those samples, or give --label_column none"
        )
    _check_kinds(values, name)
    return _number_labels(values, classes)


def _check_kinds(labels: Sequence[object], name: Callable[[int], str]) -> None:
    first = _kind(labels[0])
    known = set()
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


def number_names(words: Sequence[str]) -> Numbered:
    """Number class names in sorted order. Two Unicode forms of a name are one class."""
    forms = {word: unicodedata.normalize("NFC", word) for word in set(words)}
    classes = sorted(set(forms.values()))
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[forms[word]] for word in words]), classes


def from_json(text: bytes, names: list[str]) -> Numbered:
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
    table: dict[str, object] = {}
    for row in rows:
        if not (isinstance(row, list) and len(row) == 2 and isinstance(row[0], str)):
            raise ValueError(f"{row!r:.80} is not a file name and a label. Write it as {_EXAMPLE}")
        name, label = row
        label = unicodedata.normalize("NFC", label) if isinstance(label, str) else label
        if table.setdefault(portable(name), label) != label:
            raise ValueError(f"it gives {name} two different labels. Keep one")
    add_folders(table, names, "labels")
    if missing := [name for name in names if name not in table]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise MissingLabelError(
            f"it has no label for {missing[0]}{more}. Add it there, or remove the image"
        )
    labels = [table[name] for name in names]
    _check_kinds(labels, names.__getitem__)
    return _number_labels(labels, document.get("class_names"))


def _number_labels(labels: Sequence[Any], names: object = None) -> Numbered:
    """Labels of one kind, as class numbers or vectors. `names` may name the class numbers."""
    if isinstance(labels[0], list):
        return np.array(labels, np.float64), list(class_numbers(len(labels[0])))
    if isinstance(labels[0], str) and not all(x.isdecimal() and len(x) < 100 for x in labels):
        return number_names(labels)
    if (highest := max(map(int, labels))) >= _MAX_CLASSES:
        raise ValueError(
            f"it has the class {highest}. Number the classes from 0 up, or give them names"
        )
    classes = list(class_numbers(highest + 1))
    if isinstance(names, list) and len(names) > highest and set(map(type, names)) == {str}:
        taken: dict[str, None] = {}
        for number, name in enumerate(unicodedata.normalize("NFC", x) for x in names):
            taken[f"{name} ({number})" if name in taken else name] = None  # ImageNet has two cranes
        classes = list(taken)
    return np.fromiter(map(int, labels), np.int32, len(labels)), classes


def _kind(label: object) -> str | None:
    """What sort of label this is, in words, or None if it is not a valid one."""
    if isinstance(label, list):
        return f"a vector of {len(label)}" if label and all(map(_is_number, label)) else None
    if isinstance(label, str):
        return "a class name"
    return "a class number" if _is_number(label) and label >= 0 and label == int(label) else None


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < 1e38  # fits float32, and is not NaN
