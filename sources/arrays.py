"""Reads and writes codes as plain .npy arrays beside a meta.json (docs/formats.md)."""

import json
import os
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from errors import UserError
from runtime.console import counted

from .base import numbered


def is_arrays(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "meta.json"))


def rate_of(fps: float) -> np.ndarray:
    """Frames a second as a row keeps them: numerator and denominator."""
    return np.array(Fraction(fps).limit_denominator(1001).as_integer_ratio())


def save_arrays(codes: Any, folder: Path) -> None:
    """One array for each level and one of labels, written a row at a time."""
    dtype = np.int16 if codes.n_embed <= 2**15 else np.int32
    names = []
    with ExitStack() as stack:
        files = {
            key: stack.enter_context(open(folder / f"{key}.npy", "wb"))
            for key in (*codes.grids, "label")
        }
        for index in counted(range(len(codes))):
            row = codes.row(index)
            names.append(str(row["name"]))
            for key, file in files.items():
                array = row[key] if key == "label" else row[key].astype(dtype)
                if index == 0:
                    shape = (len(codes), *array.shape)
                    header = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(array.tobytes())
    (folder / "meta.json").write_text(json.dumps(codes.meta | {"names": names}))


def save_clip_arrays(codes: Any, folder: Path) -> None:
    """Whole videos differ in length, so each gets its own arrays."""
    clips = []
    for index in counted(range(len(codes))):
        row = codes.row(index)
        file = f"{numbered(index, len(codes), str(row['name']))}.npy"
        for level, name in _files(file, list(codes.grids)).items():
            np.save(folder / name, row[level].astype(np.int32))
        facts = {key: row[key].tolist() for key in ("name", "frames", "label")}
        clips.append({"file": file, **facts, "fps": float(np.divide(*row["rate"]))})
    (folder / "meta.json").write_text(json.dumps(codes.meta | {"clips": clips}))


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
            self.meta: dict[str, Any] = json.loads((self._folder / "meta.json").read_bytes())
            self._levels, self._clips = list(self.meta["grids"]), self.meta.pop("clips", None)
            self._names = self.meta.pop("names", [])
            self.length = len(self._clips or self._open(f"{self._levels[0]}.npy"))
        except (OSError, ValueError, LookupError, TypeError, EOFError) as error:
            raise UserError(
                f"{path} is not a folder that extract_code.py --npy wrote: {error!r}"
            ) from error
        if not self.length:
            raise UserError(f"{path} has no rows. Run extract_code.py again.")

    def _open(self, name: str) -> np.ndarray:
        return np.load(self._folder / name, mmap_mode="r", allow_pickle=False)

    def row(self, index: int) -> dict[str, Any]:
        if self._clips:
            clip = self._clips[index]
            row = {
                level: np.array(self._open(name))
                for level, name in _files(clip["file"], self._levels).items()
            }
            return row | {"label": 0, **clip, "rate": rate_of(clip["fps"])}
        row = {level: np.array(self._open(f"{level}.npy")[index]) for level in self._levels}
        labels = self._open("label.npy") if (self._folder / "label.npy").exists() else np.zeros(0)
        name = self._names[index] if len(self._names) == self.length else ""
        return row | {
            "name": name,
            "label": np.array(labels[index]) if len(labels) == self.length else 0,
        }
