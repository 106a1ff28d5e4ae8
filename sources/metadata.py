"""Reads tables whose rows name files: a CSV, JSON lines, parquet, or a plain list of paths."""

import csv
import io
import itertools
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator

from errors import UserError
from model.spec import JsonObject

from .tree import Tree, portable

LISTS = (".csv", ".tsv", ".jsonl", ".txt", ".lst")  # each can be DATA itself

_FILE_NAME = re.compile("^file[ _]?name$", re.IGNORECASE)
_LINE = re.compile(r"(.*?)(?:[\s,]+([0-9]+))?")  # a path, and perhaps a class number
_Rows = Iterator[tuple[int, object]]  # each with its line's number


class UnrelatedError(UserError):
    """No column of the file names a sample, so it may be another tool's."""


class Metadata:
    """The rows of a tree's tables, by the file that each describes.

    A file may have several rows, as with several captions. Then the first value of a column
    counts, and `conflicts` says where a later one differs.
    """

    def __init__(self, tree: Tree, is_sample: Callable[[str], bool]) -> None:
        self.rows: dict[str, JsonObject] = {}
        self.columns: dict[str, None] = {}
        self.path_columns: dict[str, None] = {}  # the first is the key of `rows`
        self.conflicts: dict[str, str] = {}
        self._is_sample = is_sample
        for table, owner in tree.tables.items():
            if not table.endswith(".json"):
                where = os.path.join(tree.path, table) if os.path.isdir(tree.path) else tree.path
                try:
                    self._add(where, table, _rows(owner.read(table), table, is_sample))
                except (ValueError, LookupError, csv.Error, RecursionError) as error:
                    kind = UnrelatedError if isinstance(error, LookupError) else UserError
                    raise kind(
                        f"cannot read {where}: {error}. Correct it, and save it as UTF-8."
                    ) from error

    def _add(self, where: str, table: str, rows: _Rows) -> None:
        folder = posixpath.dirname(portable(table))
        for line, row in rows:
            cells = row if isinstance(row, dict) else {}
            for column in sorted(cells.keys() - self.columns.keys(), key="file_name".__ne__):
                if (cell := cells[column]) is not None:
                    self.columns[column] = None
                    if column == "file_name" or _is_path(cell, self._is_sample):
                        self.path_columns[column] = None
            key = next(iter(self.path_columns), "file_name")
            if not isinstance(cells.get(key), str):
                raise (ValueError if self.rows else LookupError)(f"line {line} has no {key}")
            for column in self.path_columns:
                if isinstance(path := cells.get(column), str):
                    cells[column] = posixpath.normpath(posixpath.join(folder, portable(path)))
            first = self.rows.setdefault(cells[key], cells)
            for column, cell in cells.items() if first is not cells else ():
                if first.get(column) is None:
                    first[column] = cell
                elif cell not in (None, first[column]):
                    self.conflicts[column] = (
                        f"line {line} of {where} is a second {column} for {cells[key]}"
                    )


def _is_path(cell: object, is_sample: Callable[[str], bool]) -> bool:
    return isinstance(cell, str) and is_sample(cell) and "://" not in cell


def _rows(data: bytes, name: str, is_sample: Callable[[str], bool]) -> _Rows:
    if name.endswith(".parquet"):
        from .arrow import parquet_rows

        return enumerate(parquet_rows(data, name), 1)
    text = io.StringIO(data.decode(json.detect_encoding(data)), newline="")
    if name.lower().endswith((".csv", ".tsv")):
        return _csv_rows(text, is_sample)
    return (_jsonl_rows if name.lower().endswith(".jsonl") else _listed_rows)(text)


def _listed_rows(text: io.StringIO) -> _Rows:
    for number, line in enumerate(text, 1):
        if (match := _LINE.fullmatch(line.strip())) and match[1]:
            yield number, {"file_name": match[1].strip('"'), "label": match[2]}


def _jsonl_rows(text: io.StringIO) -> _Rows:
    for number, line in enumerate(text, 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg})") from error


def _header(text: io.StringIO, is_sample: Callable[[str], bool]) -> tuple[list[str], str, int]:
    """The row with a cell `file_name`, or else the one above the first path. Also the delimiter,
    and the header's line.
    """
    for by_name, delimiter in itertools.product((True, False), ",;\t|"):
        text.seek(0)
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        above: list[str] = []
        line = 0
        for row in itertools.islice(reader, 100):
            cells = [_FILE_NAME.sub("file_name", cell.strip()) for cell in row]
            if by_name and "file_name" in cells:
                return cells, delimiter, reader.line_num
            if not by_name and len(above) > 1 and any(_is_path(x, is_sample) for x in cells):
                return above, delimiter, line
            if any(cells):
                above = cells
                line = reader.line_num
    raise LookupError("it has no column named file_name, and none of paths")


def _csv_rows(text: io.StringIO, is_sample: Callable[[str], bool]) -> _Rows:
    csv.field_size_limit(2**27)
    header, delimiter, line = _header(text, is_sample)
    if len(named := list(filter(None, header))) > len(set(named)):
        raise ValueError("two of its columns have the same name")
    text.seek(0)
    start = len(list(itertools.islice(text, line)))
    # Without `strict`, a quote that is never closed would swallow all later rows.
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in ([cell.strip() for cell in row] for row in reader):
            line = start + reader.line_num
            if any(row[len(header) :]):
                raise ValueError(f"line {line} has too many cells; quote any with a {delimiter!r}")
            if any(row):
                yield line, {name: cell or None for name, cell in zip(header, row) if name}
    except csv.Error as error:
        raise ValueError(f"line {line + 1} has a misplaced quote ({error})") from error
