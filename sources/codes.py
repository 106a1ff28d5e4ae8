"""A dataset of a tokenizer's codes or latents, read from an LMDB or a folder of .npy arrays."""

import hashlib
import io
import os
import random
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cli.console import some
from distributed.shares import spread
from errors import UnreadableError, UserError
from model.migrate import CODES_FORMAT, migrate_codes
from model.spec import Batch, DataSpec, Levels, match_classes

from .arrays import Arrays, CodeRow, is_arrays
from .base import Label
from .data import Data
from .database import Reader, is_lmdb
from .demo import DemoCodes
from .table import as_caption

_SAMPLED_ROWS = 256
_DAMAGED = (ValueError, TypeError, LookupError, EOFError, OSError, MemoryError, zipfile.BadZipFile)


def code_row(
    index: int, name: str, label: Label, caption: str = "", **codes: np.ndarray
) -> dict[str, bytes]:
    """One sample as an LMDB entry: an .npz, with integers in the smallest type that holds them."""
    arrays: CodeRow = {
        key: x if x.dtype.kind == "f" else x.astype(np.min_scalar_type(x.max()))
        for key, x in codes.items()
    }
    arrays["label"] = np.asarray(label, np.float32 if isinstance(label, list) else np.int64)
    arrays |= {"caption": caption} if caption else {}
    np.savez(file := io.BytesIO(), name=name, **arrays)
    return {str(index): file.getvalue()}


class _Rows(Reader):
    def row(self, index: int) -> CodeRow:
        if (data := self.get(str(index))) is None:
            raise ValueError("its key is missing")
        if self.meta:
            return dict(np.load(io.BytesIO(data), allow_pickle=False))
        from model.importers.unpickle import unpickle  # rosinality's rows are pickles

        top, bottom, name = unpickle(data, {"dataset.CodeRow": lambda *fields: fields})
        return {"top": np.asarray(top), "bottom": np.asarray(bottom), "name": name, "label": 0}


class Codes(Data):
    """A sample's input is the codes of each level, by its name.

    `grids` has each level's shape: [h, w], or [T, h, w] for clips. Whole videos differ in T, and
    then `uniform` is False. `n_embed` is for rosinality's LMDBs, which do not record their
    vocabulary. Its default is the power of two above the largest code in a sample of the rows.

    Latents have channels, as in [D, h, w] or [T, D, h, w]. Each read draws from their posterior.

    extract_code.py may store several views of a sample, such as crops, in adjacent rows. With
    `views`, those rows count as one sample, and each read takes one of them at random.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        labels: bool | None = False,
        n_embed: int | None = None,
        views: bool = False,
        sources: bool = False,
    ) -> None:
        self.path = path = os.fspath(path)
        make = "Make one with extract_code.py --ckpt TOKENIZER --name LMDB DATA."
        if not (is_lmdb(path) or is_arrays(path)):
            fault = "is not an LMDB of codes" if os.path.exists(path) else "does not exist"
            raise UserError(f"{path} {fault}. {make}")
        self._store = store = (
            _Rows(path, "extract_code.py", CODES_FORMAT) if is_lmdb(path) else Arrays(path)
        )
        self.meta = meta = store.meta
        self._views = self._choices = meta.get("views", 1) if views else 1
        if store.length % self._views:
            raise UserError(
                f"{path} should have {self._views} rows for each sample. Extract again."
            )
        upstream = not meta and isinstance(store, _Rows) and store.get("0") is not None
        if "grids" not in meta and not upstream:
            raise UserError(f"{path} does not hold codes. {make}")
        if labels and not meta.get("classes"):
            raise UserError(
                f"{path} has no labels. Extract the codes from class folders, or drop --cond."
            )
        self.classes = meta.get("classes", []) if labels is not False else []
        if self.classes and isinstance(store, Arrays):
            store.check_labels()
        self._numbers: list[int] = []  # set by `renumber`
        described = migrate_codes(meta)
        self.tokenizer_places = [
            path,
            described.get("tokenizer_folder"),
            described.get("tokenizer_path"),
        ]
        unused = meta.get("classes") and not self.classes
        self.notes: list[str] = [f"{path} has labels, which are unused here"] if unused else []

        # `_read` checks each row against `grids`, which the first readable row then completes.
        self._continuous = described["content"] == "latents"
        self.grids: dict[str, tuple[int, ...]] = meta.get("grids", {"top": (), "bottom": ()})
        rows = self._sample_rows()
        self.grids = {level: self.grid_of(rows[0][level]) for level in self.grids}
        self.uniform = all(map(self._is_like_the_first, rows))
        spec = DataSpec.from_dict(described | {"classes": (), "used": (), "vectors": False})
        self.base_spec = replace(
            spec, grids=self.grids, source_size=spec.source_size if sources else None
        )
        if not self._continuous:
            self._find_vocabulary(rows, n_embed)

    def _find_vocabulary(self, rows: list[CodeRow], given: int | None) -> None:
        largest = max(int(row[level].max()) for row in rows for level in self.grids)
        self.n_embed: int = self.meta.get("n_embed") or given or 2 ** largest.bit_length()
        self.base_spec = self.base_spec.updated(n_embed=self.n_embed)
        if not (self.meta or given):
            self.notes.append(
                f"{self.path} records no vocabulary; {self.n_embed} fits its codes. "
                "--n_embed sets another."
            )
        self._check_range(largest)
        for level in self.grids:
            codes = np.concatenate([row[level].ravel() for row in rows])
            if (share := np.unique(codes, return_counts=True)[1].max() / len(codes)) >= 0.95:
                self.notes.append(
                    f"warning: the {level} codes have collapsed: one code fills {share:.0%} of the "
                    "positions, so a prior learns nothing from them. Train the tokenizer longer, "
                    "with codebook restarts on."
                )

    def grid_of(self, codes: np.ndarray) -> tuple[int, ...]:
        return (*codes.shape[:-3], *codes.shape[-2:]) if self._continuous else codes.shape

    def _is_like_the_first(self, row: CodeRow) -> bool:
        return all(self.grid_of(row[level]) == grid for level, grid in self.grids.items())

    def use_captions(self, inspect: Callable[[list[str]], object] = len) -> None:
        super().use_captions(inspect)
        if self._views > 1 and self.meta.get("mirror"):
            self._choices = self._views // 2
            self.notes.append("Flipped views are unused, since a caption may say left or right")

    def _read(self, index: int, view: int = 0) -> CodeRow:
        index = index * self._views + view
        try:
            row = self._store.row(index)
            for level, grid in self.grids.items():
                codes = row[level]
                sides = tuple(grid[-2:])
                has_sides = codes.shape[-2:] == (sides or codes.shape)
                if len(self.grid_of(codes)) not in (2, 3) or not has_sides:
                    raise ValueError(
                        f"its {level} codes have the shape {list(codes.shape)}, not {list(sides)}"
                    )
                if self._continuous:
                    if not np.isfinite(codes).all():
                        raise ValueError("its latents are not finite")
                elif codes.dtype.kind not in "iu" or codes.min() < 0:
                    raise ValueError(f"its {level} codes are not whole numbers from 0 up")
        except _DAMAGED as error:
            raise UnreadableError(f"cannot read row {index} of {self.path}: {error}") from error
        return row

    def _sample_rows(self) -> list[CodeRow]:
        rows = []
        failure = None
        for index in spread(len(self), _SAMPLED_ROWS):
            try:
                rows.append(self._read(index))
            except UnreadableError as error:
                failure = error
        if not rows:
            raise UserError(f"{failure}. No row can be read; run extract_code.py again.")
        return rows

    def _check_range(self, code: int) -> None:
        if code >= self.n_embed:
            fix = "Extract the codes again." if self.meta else "Correct --n_embed."
            raise UserError(
                f"{self.path} has the code {code}, past a vocabulary of {self.n_embed}. {fix}"
            )

    def __len__(self) -> int:
        return self._store.length // self._views

    def row(self, index: int, view: int = 0) -> CodeRow:
        """All that is stored for a sample (docs/formats.md)."""
        row = self._read(range(len(self))[index], view)
        if not self._continuous:
            self._check_range(max(int(row[level].max()) for level in self.grids))
        return row

    def levels(self, row: CodeRow) -> Levels:
        dtype = np.float32 if self._continuous else np.int64
        return {level: torch.from_numpy(row[level].astype(dtype)) for level in self.grids}

    def __getitem__(self, index: int) -> Batch:
        row = self.row(index, random.randrange(self._choices))  # training seeds each sample
        if self.uniform and not self._is_like_the_first(row):
            raise UnreadableError(
                f"row {index} of {self.path} is not a grid of codes like the first row"
            )
        levels = self.levels(row)
        for level, mean in levels.items():
            if f"{level}_std" in row:
                mean += torch.from_numpy(row[f"{level}_std"]) * torch.randn(mean.shape)
        caption = as_caption(str(row.get("caption", ""))) if self.captions else None
        source = torch.from_numpy(row["source"]) if self.base_spec.source_size else None
        return Batch(levels, torch.tensor(self._label(row)), caption, source)

    def _label(self, row: CodeRow) -> Label:
        if not self.classes:
            return 0
        label = np.asarray(row["label"]).tolist()
        return self._numbers[label] if self._numbers else label

    def label(self, index: int) -> Label:
        return self._label(self._read(index))

    def renumber(self, classes: Sequence[str], by: str | None = None) -> None:
        """Number the classes as another dataset or a model does, which must have them all."""
        if list(self.classes) != list(classes):
            numbers = match_classes(self.classes, classes, by)
            if None in numbers or self.label_vectors(1):
                raise ValueError(
                    f"their classes differ: {some(self.classes)} against {some(classes)}."
                )
            self._numbers = numbers  # type: ignore[assignment]
            self.classes = classes

    def used_classes(self) -> Sequence[int]:
        return self.meta.get("used", [])

    def label_vectors(self, count: int) -> list[list[float]]:
        labels = [row["label"] for row in self._sample_rows()] if self.classes else []
        return [labels[n].tolist() for n in spread(len(labels), count) if np.ndim(labels[n])]

    def name(self, index: int) -> str:
        """The image or video that this row was made from."""
        return str(self._read(index)["name"])

    def caption(self, index: int) -> str:
        """The caption of that image or video, or "" if it had none."""
        return as_caption(str(self._read(index).get("caption", "")))

    def index_hash(self) -> str:
        """A hash of the length and of the codes and labels in a sample of the rows."""
        rows = self._sample_rows()
        codes = hashlib.sha256(b"%d" % len(self))
        for row in rows:  # not its bytes: an .npz may hold the time at which it was written
            codes.update(b"".join(x.numpy().tobytes() for x in self.levels(row).values()))
        labels = [np.asarray(row["label"]).tolist() for row in rows]
        both = repr(([codes.hexdigest()[:16]], labels))
        return hashlib.sha256(both.encode()).hexdigest()[:16]


def holds_codes(path: str) -> bool:
    """Whether `path` is from extract_code.py, ours or rosinality's."""
    if not is_lmdb(path):
        return is_arrays(path) and b'"grids"' in Path(path, "meta.json").read_bytes()
    return Reader(path, "its script", CODES_FORMAT).get("0") is not None


def open_codes(
    path: str, labels: bool | None, n_embed: int | None, sources: bool = False
) -> Codes | DemoCodes:
    """For training or scoring, where the views of a sample count as one."""
    return DemoCodes(labels) if path == "demo" else Codes(path, labels, n_embed, True, sources)
