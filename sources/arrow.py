"""Reads parquet and Arrow files whose rows hold encoded images, as Hugging Face stores them."""

import bisect
import functools
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from cli.console import with_progress
from cli.outputs import cache_folder
from errors import UserError, import_extra
from model.spec import JsonObject

from .disk_cache import cached_file, cached_value, make_room
from .table import Table
from .tree import Tree

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_GROUP_BYTES = 2**32  # a worker decompresses one row group at a time
_MAX_ROWS = 10**8


@contextmanager
def _reading(path: str) -> Iterator[ModuleType]:
    """Yields pyarrow. Damage that is met within the block is an error that names the file."""
    pyarrow = import_extra("pyarrow", "pyarrow", f"reading {path}")
    if int(pyarrow.__version__.partition(".")[0]) < 15:  # CVE-2023-47248
        raise UserError(f"this pyarrow can run code from {path}. Run: pip install -U pyarrow")
    import_extra("pyarrow.parquet", "pyarrow", f"reading {path}")
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"{path} is damaged or cut short ({reason}). Copy it again.") from error


@contextmanager
def _parquet(path: str) -> Iterator["pa.parquet.ParquetFile"]:
    with _reading(path) as pyarrow, open(path, "rb") as file:
        yield pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)


@functools.lru_cache(256)
def _mapped(path: str) -> "pa.Table":
    """An Arrow file as a table that stays on the disk."""
    with _reading(path) as pyarrow, pyarrow.memory_map(path) as file:
        reader = pyarrow.ipc.open_file if file.read(6) == b"ARROW1" else pyarrow.ipc.open_stream
        file.seek(0)
        table = reader(file).read_all()
        table.validate()
        return table


def parquet_rows(data: bytes, name: str) -> list[dict[str, object]]:
    with _reading(name) as pyarrow:
        return pyarrow.parquet.ParquetFile(io.BytesIO(data)).read(use_threads=False).to_pylist()


def _schema(path: str) -> "pa.Schema":
    if path.endswith(".arrow"):
        return _mapped(path).schema
    with _parquet(path) as file:
        return file.schema_arrow


def image_columns(path: str) -> list[str]:
    return [x.name for x in _schema(path) if "binary" in str(x.type) and "list" not in str(x.type)]


def _features(schema: "pa.Schema") -> JsonObject:
    """Each column's description by the `datasets` library, which has the names of the classes."""
    with suppress(ValueError, LookupError, TypeError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


class ArrowTable(Table):
    """Arrow files are read in place. Parquet can only decode a row group from its start, which is
    too slow for shuffled reads. So the first read copies the group's column into the disk cache.
    """

    def __init__(self, tree: Tree, files: list[str]) -> None:
        super().__init__(tree)
        self._files = files
        _mapped.cache_clear()  # a file may have been replaced
        first = tree.location(files[0])
        self.image_columns = image_columns(first)
        self.columns = [x for x in _schema(first).names if x not in self.image_columns]
        self._features = _features(_schema(first))
        self.class_columns = [x for x in self.columns if "names" in self._features.get(x, ())]

        self._groups: list[tuple[str, int, int]] = []  # file, number in it, first row in it
        counts: list[int] = []
        unpacked = 0
        for file in with_progress(files):
            path = tree.location(file)
            if file.endswith(".arrow"):
                own = [len(_mapped(path))]
            else:
                with _parquet(path) as parquet:
                    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
                if any(group.total_byte_size > _MAX_GROUP_BYTES for group in groups):
                    raise UserError(
                        f"{path} has a row group over the limit of 4 GiB. Write it again with "
                        "row_group_size=1000."
                    )
                own = [group.num_rows for group in groups]
                unpacked += sum(group.total_byte_size for group in groups)
            firsts = itertools.accumulate(own, initial=0)
            self._groups += zip([file] * len(own), range(len(own)), firsts)
            counts += own
        self._starts = list(itertools.accumulate(counts, initial=0))
        if self._starts[-1] > _MAX_ROWS:
            raise UserError(f"{self.path} is over the limit of {_MAX_ROWS:,} rows.")
        make_room(list(map(tree.location, files)), unpacked)
        if unpacked:
            self.notes.append(f"{self.path}: its images are cached in {cache_folder()}")

    def _paths_with(self, column: str) -> Iterator[str]:
        for path in with_progress(map(self._tree.location, self._files)):
            schema = _schema(path)
            is_alike = _features(schema).get(column) == self._features.get(column)
            if column not in schema.names or not is_alike:
                raise UserError(
                    f"{path} lacks the column {column} as {self._files[0]} has it. Give the files "
                    "of one dataset."
                )
            yield path

    def _rows(self, column: str) -> tuple[int, Sequence[int]]:
        missing: list[int] = []
        start = 0
        for path in self._paths_with(column):
            count, own = cached_value(
                path, f"nulls {column}", functools.partial(_nulls, path, column)
            )
            missing += [start + row for row in own]
            start += count
        return start, missing

    def _cells(self, column: str) -> list[object]:
        batches = (x for path in self._paths_with(column) for x in _batches(path, column))
        return [cell for batch in batches for cell in batch.to_pylist()]

    def _class_names(self, column: str) -> object:
        feature = self._features.get(column, {})
        if column not in self.class_columns and "ClassLabel" in str(feature):
            raise ValueError(
                "its type is List(ClassLabel), with several classes for a sample. Choose another "
                "--label_column, or none"
            )
        return feature.get("names") if column in self.class_columns else None

    def _locate(self, row: int) -> tuple[int, int]:
        """A row's group, counted over all files, and its number in that group."""
        group = bisect.bisect(self._starts, row) - 1
        return group, row - self._starts[group]

    def _name(self, column: str, row: int) -> str:
        group, place = self._locate(row)
        file, _, first = self._groups[group]
        return f"{file}/{first + place:06d}"

    def _cell(self, column: str, row: int) -> object:
        def unpack(cache: BinaryIO) -> None:
            with _reading(path) as pyarrow, _parquet(path) as file:
                schema = pyarrow.schema([file.schema_arrow.field(column)])
                with pyarrow.ipc.new_stream(cache, schema) as writer:
                    for batch in file.iter_batches(64, [number], [column], use_threads=False):
                        writer.write(batch)

        group, place = self._locate(row)
        file, number, _ = self._groups[group]
        path = self._tree.location(file)
        if file.endswith(".parquet"):
            path = str(cached_file(path, f"{column} {number}", unpack))
        return _mapped(path)[column][place].as_py()

    def _read(self, column: str, row: int) -> bytes:
        cell = self._cell(column, row)
        data = cell.get("bytes") if isinstance(cell, dict) else cell
        if not (isinstance(data, bytes) and data):
            raise ValueError("the row holds no image, only a path or nothing")
        return data

    def sizes(self) -> np.ndarray:
        return self._tree.sizes(self._files)

    def index_text(self) -> list[str]:
        chosen = "" if isinstance(self.rows, range) else f" {len(self)} {sum(self.rows)}"
        return [f"{self._starts} {self.image_column} {self.labels.tolist()}{chosen}"]


def _batches(path: str, column: str) -> Iterator["pa.Array"]:
    """A whole column, in pieces."""
    if path.endswith(".arrow"):
        yield from _mapped(path)[column].chunks
    else:
        with _parquet(path) as file:
            yield from (x[0] for x in file.iter_batches(1024, columns=[column], use_threads=False))


def _nulls(path: str, column: str) -> tuple[int, list[int]]:
    """The number of rows, and the null ones. Parquet's statistics mostly save reading them."""
    if path.endswith(".parquet"):
        with _parquet(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
            own = [x.statistics for x in chunks if x.path_in_schema in (column, f"{column}.bytes")]
            if all(x and x.has_null_count and not x.null_count for x in own):
                return file.metadata.num_rows, []
    nulls = [cell for batch in _batches(path, column) for cell in batch.is_null().to_pylist()]
    return len(nulls), np.flatnonzero(nulls).tolist()
