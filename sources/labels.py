"""Labels from class folders, or from a `dataset.json` as NVlabs writes it."""

import json
import math
import os
import posixpath
from typing import Any

import numpy as np

from errors import UserError, blame

from .tree import Tree, portable

_MAX_CLASSES = 1_000_000
_FORM = '{"labels": [["cat/1.png", 0], ["dog/2.png", 1]]}'


def is_table(file: str) -> bool:
    return portable(file).split("/")[-1] == "dataset.json"


class Labels:
    """For the samples `names` in `tree`, which are sorted. Unless they are `needed`, missing ones are only a note."""

    def __init__(self, tree: Tree, path: str, names: list[str], needed: bool) -> None:
        # A zip of a folder has that folder's name before everything.
        self.root = posixpath.dirname(posixpath.commonprefix(names))
        self.notes: list[str] = []
        tables = sorted((file for file in tree.files if file.endswith(".json") and is_table(file)), key=len)
        table = next((t for t in tables if f"{self.root}/".startswith(portable(t)[: -len("dataset.json")])), None)
        if table is None:
            labels, self.classes = _from_folders([self.below_root(name) for name in names])
        else:
            where, start = os.path.join(path, table), len(portable(table)) - len("dataset.json")
            with blame(f"cannot read {where}"):
                text = tree.read(table)
            labels, self.classes, problem = _from_json(text, [name[start:] for name in names], where)
            if problem and needed:
                raise UserError(problem)
            self.notes = [f"{problem} Labels are unused here."] if problem else []
        self.values = np.array(labels)

    def below_root(self, name: str) -> str:
        return name[len(self.root) :].lstrip("/")

    def __getitem__(self, index: int) -> Any:
        """A class's number or a vector; 0 where there are no labels."""
        return self.values[index].tolist() if len(self.values) else 0


def _number(words: list[str]) -> tuple[list[int], list[str]]:
    numbers = {word: number for number, word in enumerate(sorted(set(words)))}
    return [numbers[word] for word in words], list(numbers)


def _from_folders(names: list[str]) -> tuple[list[int], list[str]]:
    """The labels and class names, if every picture lies in a folder."""
    return _number([name.partition("/")[0] for name in names]) if all("/" in name for name in names) else ([], [])


def _from_json(text: bytes, names: list[str], where: str) -> tuple[list[Any], list[str], str | None]:
    """The labels of `names` and the class names; or neither, and a message about pictures that have no label."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        raise UserError(
            f"{where}, line {error.lineno}, column {error.colno}, near {near!r}: {error.msg}. It must be plain JSON, "
            "with no comments and no comma before ] or }."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not JSON in UTF-8 ({error}). Save it again as UTF-8.") from error

    rows = document.get("labels", False) if isinstance(document, dict) else False
    if rows is None:
        return [], [], None
    if not isinstance(rows, list):
        raise UserError(f'{where} has no list under "labels". Write it as {_FORM}, with null for no labels.')
    table: dict[str, Any] = {}
    for row in rows:
        if not (isinstance(row, list) and len(row) == 2 and isinstance(row[0], str) and _kind(row[1])):
            raise UserError(f"{where}: {row!r:.80} is not a file name and a class from 0 up. Write it as {_FORM}.")
        if _kind(row[1]) != _kind(rows[0][1]):
            raise UserError(f"{where}: {row[0]} has {_kind(row[1])}, but {rows[0][0]} has {_kind(rows[0][1])}.")
        if table.setdefault(portable(row[0]), row[1]) != row[1]:
            raise UserError(f"{where} gives {row[0]} two different labels. Keep one.")

    if missing := [name for name in names if name not in table]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        return [], [], f"{where} has no label for {missing[0]}{more}. Add it there, or remove the picture."
    labels = [table[name] for name in names]
    if isinstance(labels[0], list):
        return [[float(x) for x in label] for label in labels], [str(n) for n in range(len(labels[0]))], None
    if isinstance(labels[0], str) and not all(label.isdecimal() for label in labels):
        return *_number(labels), None
    labels = [int(label) for label in labels]
    if max(labels) >= _MAX_CLASSES:
        raise UserError(f"{where} has the class {max(labels)}. Number the classes from 0 up, or give them names.")
    return labels, [str(number) for number in range(max(labels) + 1)], None


def _kind(label: Any) -> str | None:
    def is_number(value: Any) -> bool:
        return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))

    if isinstance(label, list):
        return f"a vector of {len(label)}" if label and all(map(is_number, label)) else None
    if isinstance(label, str):
        return "a class name"
    return "a class number" if is_number(label) and label >= 0 and label == int(label) else None
