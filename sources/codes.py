"""Any tokenizer's codes, in an LMDB or in plain arrays. An LMDB's row is an .npz, or upstream's pickle."""

import hashlib
import io
import os
import zipfile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from errors import UnreadableError, UserError
from model.importers.unpickle import unpickle
from runtime.evaluation import spread

from .arrays import Arrays, is_arrays
from .base import Label
from .database import Reader, is_lmdb

_SURVEYED_ROWS = 256


def code_row(index: int, name: str, label: Label, **codes: np.ndarray) -> dict[str, bytes]:
    file = io.BytesIO()
    arrays: dict[str, Any] = {
        key: array.astype(np.min_scalar_type(array.max())) for key, array in codes.items()
    }
    np.savez(
        file,
        name=name,
        label=np.asarray(label, np.float32 if isinstance(label, list) else np.int64),
        **arrays,
    )
    return {str(index): file.getvalue()}


class _Rows(Reader):
    def row(self, index: int) -> dict[str, Any]:
        if (data := self.get(str(index))) is None:
            raise ValueError("its key is missing")
        if self.meta:
            return dict(np.load(io.BytesIO(data), allow_pickle=False))
        top, bottom, name = unpickle(data, {"dataset.CodeRow": lambda *fields: fields})
        return {"top": np.asarray(top), "bottom": np.asarray(bottom), "name": name, "label": 0}


class Codes(Dataset[tuple[Tensor, ...]]):
    """The codes of each level and then the label, from what `extract_code.py` or upstream wrote.

    `grids` has each level's shape: [h, w], or [T, h, w] for clips. Whole videos differ in T, and are not `uniform`.
    `n_embed` is for upstream's LMDBs, which do not record it. Without it, it is the power of two above the codes seen.
    """

    def __init__(
        self, path: str | os.PathLike[str], labels: bool | None = False, n_embed: int | None = None
    ) -> None:
        self._path = path = os.fspath(path)
        make = "Make one with extract_code.py --ckpt TOKENIZER --name LMDB DATA."
        if not (is_lmdb(path) or is_arrays(path)):
            raise UserError(
                f"{path} {'is not an LMDB of codes' if os.path.exists(path) else 'does not exist'}. {make}"
            )
        self._store = _Rows(path, "extract_code.py") if is_lmdb(path) else Arrays(path)
        self.meta = meta = self._store.meta
        if "grids" not in meta and (
            meta or not isinstance(self._store, _Rows) or self._store.get("0") is None
        ):
            raise UserError(f"{path} does not hold codes. {make}")
        if labels and not meta.get("classes"):
            raise UserError(
                f"{path} has no labels. Extract the codes from class folders, or drop --cond."
            )
        self.classes: list[str] = meta.get("classes", []) if labels is not False else []
        self._numbers: list[int] = []
        self.tokenizer: dict[str, Any] | None = meta.get("tokenizer")
        if self.tokenizer and "size" in meta:
            self.tokenizer = {"size": meta["size"], **self.tokenizer}
        self.notes = (
            [f"{path} has labels, which are unused here"]
            if meta.get("classes") and not self.classes
            else []
        )

        self._sides = {
            level: tuple(grid)
            for level, grid in meta.get("grids", {"top": (), "bottom": ()}).items()
        }
        rows = self._survey()
        self.grids: dict[str, Any] = {level: rows[0][level].shape for level in self._sides}
        self._sides = {level: grid[-2:] for level, grid in self.grids.items()}
        self.uniform = all(
            row[level].shape[:-2] == grid[:-2] for row in rows for level, grid in self.grids.items()
        )
        largest = max(int(row[level].max()) for row in rows for level in self.grids)
        self.n_embed: int = meta.get("n_embed") or n_embed or 2 ** largest.bit_length()
        if not (meta or n_embed):
            self.notes.append(
                f"{path} records no vocabulary; {self.n_embed} fits its codes. --n_embed sets another."
            )
        self._check_range(largest)
        for level in self.grids:
            counts = np.unique(
                np.concatenate([row[level].ravel() for row in rows]), return_counts=True
            )[1]
            if counts.max() >= 0.95 * counts.sum():
                self.notes.append(
                    f"warning: the {level} codes have collapsed: one code fills {counts.max() / counts.sum():.0%} of "
                    "the positions, so a prior learns nothing from them. Train the tokenizer longer, with restarts on."
                )

    def _read(self, index: int) -> dict[str, Any]:
        try:
            row = self._store.row(index)
            for level, sides in self._sides.items():
                codes = row[level]
                if codes.ndim not in (2, 3) or codes.shape[-2:] != (sides or codes.shape):
                    raise ValueError(
                        f"its {level} codes have the shape {list(codes.shape)}, not {list(sides)}"
                    )
                if codes.dtype.kind not in "iu" or codes.min() < 0:
                    raise ValueError(f"its {level} codes are not whole numbers from 0 up")
        except (
            ValueError,
            TypeError,
            LookupError,
            EOFError,
            OSError,
            MemoryError,
            zipfile.BadZipFile,
        ) as error:
            raise UnreadableError(f"cannot read row {index} of {self._path}: {error}") from error
        return row

    def _survey(self) -> list[dict[str, Any]]:
        rows, failure = [], None
        for index in spread(len(self), _SURVEYED_ROWS):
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
                f"{self._path} has the code {code}, past a vocabulary of {self.n_embed}. {fix}"
            )

    def __len__(self) -> int:
        return self._store.length

    def __str__(self) -> str:
        return self._path

    def row(self, index: int) -> dict[str, Any]:
        """All that is stored for a sample (docs/formats.md)."""
        row = self._read(range(len(self))[index])
        self._check_range(max(int(row[level].max()) for level in self.grids))
        return row

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        row = self.row(index)
        if self.uniform and any(row[level].shape != grid for level, grid in self.grids.items()):
            raise UnreadableError(
                f"row {index} of {self._path} is not a grid of codes like the first row"
            )
        levels = (torch.from_numpy(row[level].astype(np.int64)) for level in self.grids)
        return *levels, torch.as_tensor(self._label(row))

    def _label(self, row: dict[str, Any]) -> Any:
        if not self.classes:
            return 0
        return self._numbers[int(row["label"])] if self._numbers else row["label"]

    def renumber(self, classes: list[str]) -> None:
        """Take another dataset's numbers for the classes, if it has them all."""
        numbers = {name: number for number, name in enumerate(classes)}
        if (
            self.classes != classes
            and set(self.classes) <= numbers.keys()
            and not self.label_vectors(1)
        ):
            self._numbers, self.classes = [numbers[name] for name in self.classes], classes

    def used_classes(self) -> list[int]:
        return self.meta.get("used", []) if self.classes else []

    def label_vectors(self, count: int) -> list[list[float]]:
        labels = [row["label"] for row in self._survey()] if self.classes else []
        return [labels[n].tolist() for n in spread(len(labels), count) if np.ndim(labels[n])]

    def name(self, index: int) -> str:
        """The image or video that this row was made from."""
        return str(self._read(index)["name"])

    def fingerprint(self) -> str:
        labels = [np.asarray(row["label"]).tolist() for row in self._survey()]
        return hashlib.sha256(repr((self.earlier_fingerprints(), labels)).encode()).hexdigest()[:16]

    def earlier_fingerprints(self) -> list[str]:
        """What earlier releases stored, which left out the labels."""
        digest = hashlib.sha256(b"%d" % len(self))
        for row in (
            self._survey()
        ):  # not the rows' bytes: an .npz may hold the time at which it was written
            digest.update(b"".join(row[level].astype(np.int64).tobytes() for level in self.grids))
        return [digest.hexdigest()[:16]]
