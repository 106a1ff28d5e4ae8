"""Chooses the columns with the images, labels and captions, and reads metadata.csv and .jsonl."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from cli.console import some
from errors import UserError

from .tree import Tree, portable

_FILE_NAME = re.compile("^file[ _]?name$", re.IGNORECASE)
_USUAL = {
    "image": ("image", "images", "img"),
    "label": ("label", "labels", "class", "class_name", "class_id", "category", "y"),
    "caption": ("text", "caption", "captions", "prompt"),
}
# In WebDataset and in ADM's arrays these have a fixed meaning, so no other column competes.
_FIXED = {"image": "arr_0", "label": "cls arr_1", "caption": "txt"}


def choose_column(
    path: str, role: str, columns: Sequence[str], given: str | None, typed: Sequence[str] = ()
) -> str | None:
    """The column for a role: the one `given` by its flag, or the only candidate, or None.

    The candidates are the columns `typed` for that role in the file, or else the usual names.
    """
    flag = f"--{role}_column"
    if given and given not in (*columns, "none"):
        raise UserError(
            f"{flag} {given}: {path} has no such column. It has: {some(columns) or 'none'}."
        )
    if given:
        return given if given in columns else None
    found = (
        [name for name in columns if name in _FIXED[role].split()]
        or typed
        or [name for name in columns if name.lower() in _USUAL[role]]
    )
    if len(found) > 1:
        raise UserError(
            f"{path} has several columns that could be the {role}: {some(found)}. "
            f"Choose one, as in {flag} {found[0]}."
        )
    return found[0] if found else None


def as_caption(value: Any) -> str:
    """A cell as a caption. Of a list of captions, as COCO has, the first is used."""
    if isinstance(value, list):
        return as_caption(value[0]) if value else ""
    return (
        ""
        if value is None
        else value.decode(errors="replace")
        if type(value) is bytes
        else str(value)
    )


def read_metadata(tree: Tree, tables: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The rows of these metadata.csv and metadata.jsonl files, by the path that each describes."""
    rows: dict[str, dict[str, Any]] = {}
    for table in tables:
        folder, slash, _ = portable(table).rpartition("/")
        try:
            data = tree.read(table)
            text = io.StringIO(data.decode(json.detect_encoding(data)), newline="")
            for line, row in (_csv_rows if table.endswith(".csv") else _jsonl_rows)(text):
                if not isinstance(row, dict) or not isinstance(row.get("file_name"), str):
                    raise ValueError(f"line {line} has no file_name")
                name = folder + slash + portable(row.pop("file_name"))
                if rows.setdefault(name, row) != row:
                    raise ValueError(f"line {line} is a second, different row for {name}")
        except (ValueError, csv.Error, RecursionError) as error:
            raise UserError(
                f"cannot read {os.path.join(tree.path, table)}: {error}. "
                "Correct it, and save it as UTF-8."
            ) from error
    return rows


def _jsonl_rows(text: io.StringIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text, 1):
        try:
            yield from [(number, json.loads(line))] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg})") from error


def _csv_rows(text: io.StringIO) -> Iterator[tuple[int, Any]]:
    """The header is the first row with a cell `file_name`, which also tells the delimiter."""
    for delimiter in ",;\t|":
        text.seek(0)
        above = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        rows = ([_FILE_NAME.sub("file_name", cell.strip()) for cell in row] for row in above)
        if header := next((row for row in rows if "file_name" in row), None):
            break
    else:
        raise ValueError("it has no column named file_name")
    if len(named := list(filter(None, header))) > len(set(named)):
        raise ValueError("two of its columns have the same name")
    # Without `strict`, a quote that is never closed would swallow all later rows.
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above.line_num
    try:
        for row in ([cell.strip() for cell in row] for row in reader):
            line = above.line_num + reader.line_num
            if any(row[len(header) :]):
                raise ValueError(f"line {line} has too many cells; quote any with a {delimiter!r}")
            if any(row):
                yield line, {name: cell or None for name, cell in zip(header, row) if name}
    except csv.Error as error:
        raise ValueError(f"line {line + 1} has a misplaced quote ({error})") from error
