"""Reads Hugging Face parquet files, whose rows hold encoded images."""

import bisect
import itertools
import json
import os
import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import media
from cli.console import counted
from cli.outputs import cache_folder
from errors import UserError, as_user_error, import_extra

from .base import Source
from .columns import as_caption, choose_column
from .disk_cache import cached_file
from .labels import NO_LABELS, from_column
from .options import ReadOptions
from .tree import Tree

_MAX_GROUP_BYTES = 2**32  # a worker decompresses one row group at a time
_MAX_ROWS = 10**8


class Parquet(Source):
    """Parquet can only decode a row group from its start, which is too slow for shuffled reads.

    So the first read from a row group copies its images into the disk cache.
    """

    def __init__(
        self, tree: Tree, files: list[str], need_labels: bool | None, options: ReadOptions
    ) -> None:
        self.path, self._tree, self._files, self._options = tree.path, tree, files, options
        self._groups: list[tuple[str, int, int]] = []  # file, number in it, first row in it
        self._captions: tuple[Any, list[Any]] = None, []  # of the row group read last
        with _opened(tree.location(files[0])) as table:
            schema = table.schema_arrow
        features = _features(schema)
        self._columns: list[str] = schema.names
        binary = [x.name for x in schema if "binary" in str(x.type) and "list" not in str(x.type)]
        self._image = choose_column(self.path, "image", schema.names, options.image_column, binary)
        if self._image not in binary:
            raise UserError(
                f"{self.path} has no column of encoded images; its columns are "
                f"{', '.join(schema.names)}. If it lists URLs, download them with img2dataset."
            )
        label = None
        if need_labels is not False:
            typed = [x for x in schema.names if "names" in features.get(x, ())]
            label = choose_column(self.path, "label", schema.names, options.label_column, typed)

        counts, values = list[int](), list[Any]()
        for file in counted(files):
            with _opened(tree.location(file)) as table:
                other = table.schema_arrow
                for name in filter(None, (self._image, label)):
                    if name not in other.names or _features(other).get(name) != features.get(name):
                        raise UserError(
                            f"{tree.location(file)} lacks the column {name} as {files[0]} has it. "
                            "Give the files of one dataset."
                        )
                counts += self._add_groups(file, table.metadata)
                if sum(counts) > _MAX_ROWS:
                    raise UserError(f"{self.path} is over the limit of {_MAX_ROWS:,} rows.")
                if label:
                    values += table.read([label], use_threads=False)[0].to_pylist()
        self._starts = list(itertools.accumulate(counts, initial=0))
        if not len(self):
            raise UserError(f"{self.path} has no rows. Download it again.")
        with as_user_error(f"{self.path}, column {label}"):
            names = features.get(label, {}).get("names")
            self.labels, self.classes = (
                from_column(values, self.name, names) if label else NO_LABELS
            )
        self.notes = [*tree.notes, f"{self.path}: its images are cached in {cache_folder()}"]

    def _add_groups(self, file: str, metadata: Any) -> list[int]:
        groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        if any(group.total_byte_size > _MAX_GROUP_BYTES for group in groups):
            raise UserError(
                f"{self._tree.location(file)} has a row group over the limit of 4 GiB. "
                "Write it again with row_group_size=1000."
            )
        counts = [group.num_rows for group in groups]
        firsts = itertools.accumulate(counts, initial=0)
        self._groups += zip([file] * len(groups), range(len(groups)), firsts)
        return counts

    def _locate(self, index: int) -> tuple[int, int]:
        """A sample's row group, counted over all files, and its row in that group."""
        group = bisect.bisect(self._starts, index) - 1
        return group, index - self._starts[group]

    def _cells(self, group: int, column: Any) -> Iterator[Any]:
        file, number, _ = self._groups[group]
        with _opened(self._tree.location(file)) as table:
            for batch in table.iter_batches(64, [number], [column], use_threads=False):
                yield from batch[0].to_pylist()

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, index: int) -> str:
        group, row = self._locate(index)
        file, _, first = self._groups[group]
        return f"{file}/{first + row:06d}"

    def caption(self, index: int) -> str:
        column = choose_column(self.path, "caption", self._columns, self._options.caption_column)
        group, row = self._locate(index)
        if column and self._captions[0] != group:
            self._captions = group, list(self._cells(group, column))
        return as_caption(self._captions[1][row]) if column else ""

    def read(self, index: int) -> bytes:
        def unpack(cache: BinaryIO) -> None:
            """The group's files end to end, followed by their offsets."""
            offsets = array("q", [0])
            for cell in self._cells(group, self._image):
                data = cell.get("bytes") if isinstance(cell, dict) else cell
                offsets.append(offsets[-1] + cache.write(data or b""))
            cache.write(offsets)

        group, row = self._locate(index)
        (file, number, _), rows = self._groups[group], self._starts[group + 1] - self._starts[group]
        path = cached_file(self._tree.location(file), f"{self._image} {number}", unpack)
        with media.decoder_errors(), open(path, "rb") as cache:
            cache.seek(-8 * (rows + 1 - row), os.SEEK_END)
            start, end = struct.unpack("2q", cache.read(16))
            if start == end:
                raise ValueError("the row holds no image, only a path or nothing")
            cache.seek(start)
            return cache.read(end - start)

    def index_text(self) -> list[str]:
        return [f"{self._starts} {self._image} {self.labels.tolist()}"]

    def contents(self) -> str:
        return self._tree.signature(self._files)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    """The open file. Damage that is met, also within the block, is an error that names it."""
    pyarrow = import_extra("pyarrow", "pyarrow", f"reading {path}")
    if int(pyarrow.__version__.partition(".")[0]) < 15:  # CVE-2023-47248
        raise UserError(f"this pyarrow can run code from {path}. Run: pip install -U pyarrow")
    parquet = import_extra("pyarrow.parquet", "pyarrow", f"reading {path}")
    try:
        with open(path, "rb") as file:
            yield parquet.ParquetFile(file, page_checksum_verification=True)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"{path} is damaged or cut short ({reason}). Copy it again.") from error


def _features(schema: Any) -> dict[Any, dict[str, Any]]:
    """Each column's description by the `datasets` library, which has the names of the classes."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: x for name, x in features.items() if isinstance(x, dict)}
    return {}
