"""`Table`: a dataset as a row for each sample, with named columns. It alone chooses the columns."""

import copy
import re
from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from cli.console import some
from errors import UserError

from .base import Source
from .labels import NO_LABELS, MissingLabelError, Numbered, from_column
from .options import ReadOptions
from .splits import in_split
from .tree import Tree

# A role's usual column names, by priority. WebDataset and ADM's arrays give the first a fixed
# meaning. None stands for the columns whose type is for that role.
_USUAL: dict[str, tuple[str | None, ...]] = {
    "image": ("arr_0|file_name", None),
    "source": ("source(_file_name)?",),
    "label": (
        "cls|arr_1",
        None,
        r"(labels?|class(_name|_id)?|category|y)(\.txt|\.cls)?",
        r".*\.cls",
    ),
    "caption": ("txt", r"(text|captions?|prompt)(\.txt)?", r"(?!label|class).*\.txt"),
    "split": ("split",),
}


def as_caption(value: object) -> str:
    """A cell as a caption. Of a list of captions, as COCO has, the first is used."""
    if isinstance(value, list):
        return as_caption(value[0]) if value else ""
    if isinstance(value, dict):
        raise ValueError(f"holds a struct of {some(list(value))}, and not text")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value).encode(errors="ignore").decode()  # half an emoji


class Table(Source):
    """A container lists its columns, implements the private methods, and calls `choose`.

    A row is a number in the container. An index is a number among the rows that are samples.
    """

    image_columns: Sequence[str] = ()
    columns: Sequence[str] = ()  # the others
    preferred: Collection[str] = ()  # columns that are looked at before the rest
    class_columns: Sequence[str] = ()  # whose type says that they are labels
    fault: UserError | None = None  # why some columns are unknown

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.path = tree.path
        self.notes: list[str] = list(tree.notes)

    @abstractmethod
    def _rows(self, column: str) -> tuple[int, Sequence[int]]:
        """The number of rows, and those whose cell in this image column is null."""

    @abstractmethod
    def _name(self, column: str, row: int) -> str: ...

    @abstractmethod
    def _read(self, column: str, row: int) -> bytes: ...

    @abstractmethod
    def _cells(self, column: str) -> Sequence[object]:
        """Every row's value, with None for null."""

    def _cell(self, column: str, row: int) -> object:
        return self._cells(column)[row]

    def _class_names(self, column: str) -> object:
        """A name for each number in a column of labels, if the container has them."""
        return None

    def choose(self, need_labels: bool | None, options: ReadOptions, gaps: bool = False) -> None:
        """Choose the columns and the rows.

        A fault in the labels is an error if `need_labels` is True, and a note if it is False.
        With None it is an error, unless there may be `gaps` and some samples only lack a label.
        """
        self._options = options
        self._need_labels = need_labels
        self._gaps = gaps
        source = None
        if options.source_column or (options.pairs and not options.source):
            source = self._column("source", self.image_columns, options.source_column)
        others = [name for name in self.image_columns if name != source]
        if not (image := self._column("image", others, options.image_column, others)):
            raise UserError(
                f"{self.path} has no column of images; its columns are {some(self.columns)}. "
                "If it lists URLs, download them with img2dataset."
            )
        self.image_column: str = image

        self._count, missing = self._rows(image)
        self.rows: Sequence[int] = range(self._count)
        if len(missing):
            self.rows = np.setdiff1d(self.rows, missing)  # type: ignore[assignment]
            self.notes.append(f"{self.path}: skipping {len(missing):,} rows that have no {image}")
        self._choose_split()
        if not len(self.rows):
            raise UserError(f"{self.path} has no rows with an image. Download it again.")
        if source:
            if len(alone := np.intersect1d(self.rows, self._rows(source)[1])):
                raise UserError(
                    f"{self._name(image, alone[0])} in {self.path} has no {source}, like "
                    f"{len(alone):,} rows in all. Add their partners, or remove them."
                )
            self.sources = sources = copy.copy(self)
            sources.image_column = source
        self.labels, self.classes = self._find_labels()

    def _column(
        self, role: str, columns: Sequence[str], given: str | None, typed: Sequence[str] = ()
    ) -> str | None:
        """The column for a role: the one `given` by its flag, or the only candidate, or None."""
        flag = f"--{role}_column"
        if given == "none" and given not in columns:
            return None
        if self.fault and role in ("label", "caption"):
            raise self.fault
        if given:
            for name in (given, given.lower(), f"{given}_file_name"):
                if name in columns:
                    return name
            raise UserError(
                f"{flag} {given}: {self.path} has no such column. It has: "
                f"{some(columns) or 'none'}."
            )
        for among in ([name for name in columns if name in self.preferred], columns):
            for usual in _USUAL[role]:
                found = [
                    x for x in among if (re.fullmatch(usual, x, re.I) if usual else x in typed)
                ]
                if len(found) > 1:
                    raise UserError(
                        f"{self.path} has several columns that could be the {role}: "
                        f"{some(found)}. Choose one, as in {flag} {found[0]}."
                    )
                if found:
                    return found[0]
        return None

    def _values(self, column: str) -> Sequence[object]:
        """Each sample's value."""
        cells = self._cells(column)
        if len(cells) != self._count:
            raise UserError(
                f"{self.path}: {column} is not one value for each image. Choose another "
                "--label_column, or none."
            )
        return cells if len(self.rows) == len(cells) else [cells[row] for row in self.rows]

    def _choose_split(self) -> None:
        options = self._options
        chosen = None
        if column := self._column("split", self.columns, None):
            values = list(map(as_caption, self._values(column)))
            if chosen := in_split(self.path, set(values), options, is_column=True):
                self.rows = np.array(self.rows)[[x in chosen for x in values]]  # type: ignore[assignment]
        if options.split and not (chosen or self._tree.in_split):
            raise UserError(f"{self.path} has no split `{options.split}`. Drop the flag.")

    def _find_labels(self) -> Numbered:
        return self._column_labels() or NO_LABELS

    def _column_labels(self) -> Numbered | None:
        """None if there is no such column."""
        if self._need_labels is False:
            return None
        given = self._options.label_column
        if not (column := self._column("label", self.columns, given, self.class_columns)):
            return None
        try:
            return from_column(self._values(column), self.name, self._class_names(column))
        except ValueError as error:
            return self._refuse_labels(f"{self.path}, column {column}", error, self._need_labels)

    def _refuse_labels(self, where: str, error: ValueError, needed: bool | None) -> Numbered:
        is_gap = self._gaps and isinstance(error, MissingLabelError)
        if needed or (needed is None and not is_gap):
            raise UserError(f"{where}: {error}.") from error
        self.notes = [*self.notes, f"{where}: {error}. Labels are unused here."]
        return NO_LABELS

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return self._name(self.image_column, int(self.rows[index]))

    def read(self, index: int) -> bytes:
        return self._read(self.image_column, int(self.rows[index]))

    @cached_property
    def _caption_column(self) -> str | None:
        return self._column("caption", self.columns, self._options.caption_column)

    def caption(self, index: int) -> str:
        if not (column := self._caption_column):
            return ""
        try:
            return as_caption(self._cell(column, int(self.rows[index])))
        except ValueError as error:
            raise UserError(
                f"{self.path}: the column {column} {error}. Choose another --caption_column, "
                "or none."
            ) from error
