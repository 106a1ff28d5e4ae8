"""Reads and writes codes as plain .npy arrays beside a meta.json (docs/formats.md)."""

import json
import math
import os
from collections.abc import Iterable
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from cli.console import with_progress
from errors import UserError
from model.spec import DataSpec, JsonObject

from .base import numbered

CodeRow = dict[str, Any]  # a sample's arrays by level, and its name, label and so on


class _Codes(Protocol):
    """What is saved of a `Codes`, whose file imports this one."""

    meta: JsonObject
    grids: dict[str, tuple[int, ...]]
    base_spec: DataSpec

    def __len__(self) -> int: ...

    def row(self, index: int) -> CodeRow: ...


def is_arrays(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "meta.json"))


def rate_of(fps: float) -> np.ndarray:
    """Frames a second as a row keeps them: numerator and denominator."""
    return np.array(Fraction(fps).limit_denominator(1001).as_integer_ratio())


def append_row(file: IO[bytes], row: np.ndarray, index: int, count: int) -> None:
    """Write an .npy file of `count` rows, one row at a time."""
    if index == 0:
        header = {"descr": row.dtype.str, "fortran_order": False, "shape": (count, *row.shape)}
        np.lib.format.write_array_header_1_0(file, header)
    file.write(row.tobytes())


def _more(levels: Iterable[str]) -> list[str]:
    """The arrays that only some rows have."""
    return ["source", *(f"{level}_std" for level in levels)]


def save_arrays(codes: _Codes, folder: Path) -> None:
    """One array for each level and one of labels, written a row at a time."""
    dtype = np.int16 if (codes.base_spec.n_embed or 0) <= 2**15 else np.int32
    keys = [key for key in codes.row(0) if key in (*codes.grids, *_more(codes.grids), "label")]
    names = []
    captions = []
    with ExitStack() as stack:
        files = {key: stack.enter_context(open(folder / f"{key}.npy", "wb")) for key in keys}
        for index in with_progress(range(len(codes))):
            row = codes.row(index)
            names.append(str(row["name"]))
            captions.append(str(row.get("caption", "")))
            for key, file in files.items():
                is_codes = key in codes.grids and row[key].dtype.kind != "f"
                array = row[key].astype(dtype) if is_codes else row[key]
                append_row(file, array, index, len(codes))
    _save_meta(codes, folder, names=names, **({"captions": captions} if any(captions) else {}))


def save_clip_arrays(codes: _Codes, folder: Path) -> None:
    """Whole videos differ in length, so each gets its own arrays."""
    clips = []
    for index in with_progress(range(len(codes))):
        row = codes.row(index)
        file = f"{numbered(index, len(codes), str(row['name']))}.npy"
        for level, name in _files(file, list(codes.grids)).items():
            array = row[level]
            np.save(folder / name, array if array.dtype.kind == "f" else array.astype(np.int32))
        facts: JsonObject = {
            key: row[key].tolist() for key in ("name", "frames", "label", "caption") if key in row
        }
        clips.append({"file": file, **facts, "fps": float(np.divide(*row["rate"]))})
    _save_meta(codes, folder, clips=clips)


def _save_meta(codes: _Codes, folder: Path, **rows: object) -> None:
    """`levels` keeps the order of `grids`, which a tool that sorts JSON keys would lose."""
    (folder / "meta.json").write_text(json.dumps(codes.meta | {"levels": [*codes.grids], **rows}))


def _files(name: str, levels: list[str]) -> dict[str, str]:
    return {
        level: f"{Path(name).stem}.{level}.npy" if n else Path(name).name
        for n, level in enumerate(levels)
    }


class Arrays:
    """Such a folder, read by row. A user may have replaced the arrays with other lengths."""

    def __init__(self, path: str) -> None:
        self._folder = Path(path)
        try:
            self.meta: JsonObject = json.loads((self._folder / "meta.json").read_bytes())
            grids = self.meta["grids"]
            self._clips = self.meta.pop("clips", None)
            coarsest_first = sorted(grids, key=lambda level: math.prod(grids[level]))
            self._levels = self.meta.pop("levels", coarsest_first)
            self.meta["grids"] = {level: grids[level] for level in self._levels}
            texts = {key: self.meta.pop(f"{key}s", []) for key in ("name", "caption")}
            lengths = {x: len(self._clips or self._open(f"{x}.npy")) for x in self._levels}
            self.length = lengths[self._levels[0]]
            has_labels = (self._folder / "label.npy").exists()
            self._labels = len(self._open("label.npy")) if has_labels else 0
        except (OSError, ValueError, LookupError, TypeError, EOFError) as error:
            raise UserError(
                f"{path} is not a folder that extract_code.py --npy wrote: {error!r}"
            ) from error
        if not self.length or len(set(lengths.values())) > 1:
            counts = " and ".join(f"{count} rows in {x}.npy" for x, count in lengths.items())
            raise UserError(f"{path} has {counts}. Each level needs one row for every sample.")
        self._more = [x for x in _more(self._levels) if (self._folder / f"{x}.npy").exists()]
        # Names and captions belong to the original arrays.
        self._texts = {key: x for key, x in texts.items() if len(x) == self.length}

    def check_labels(self) -> None:
        if not self._clips and self._labels != self.length:
            raise UserError(
                f"{self._folder / 'label.npy'} has {self._labels} labels for {self.length} rows "
                f"of {self._levels[0]}.npy. Save one label for each row, or train without labels."
            )

    def _open(self, name: str) -> np.ndarray:
        return np.load(self._folder / name, mmap_mode="r", allow_pickle=False)

    def row(self, index: int) -> CodeRow:
        if self._clips:
            clip = self._clips[index]
            row = {
                level: np.array(self._open(name))
                for level, name in _files(clip["file"], self._levels).items()
            }
            return row | {"label": 0, **clip, "rate": rate_of(clip["fps"])}
        row = {x: np.array(self._open(f"{x}.npy")[index]) for x in (*self._levels, *self._more)}
        label = np.array(self._open("label.npy")[index]) if self._labels == self.length else 0
        return row | {"name": "", "label": label} | {k: x[index] for k, x in self._texts.items()}
