"""Codes as plain .npy arrays beside a meta.json, for tools that read no LMDB (docs/formats.md)."""

import json
import os
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from errors import UserError

from .base import numbered


def is_arrays(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "meta.json"))


def rate_of(fps: float) -> np.ndarray:
    """Frames a second as a row keeps them: numerator and denominator."""
    return np.array(Fraction(fps).limit_denominator(1001).as_integer_ratio())


def save_arrays(codes: Any, folder: Path, whole_videos: bool) -> None:
    """One array for each level, written a row at a time. Whole videos differ in length, so each gets its own."""
    kinds = dict.fromkeys(
        codes.grids, np.int16 if codes.n_embed <= 2**15 and not whole_videos else np.int32
    )
    listed: list[Any] = []
    with ExitStack() as stack:
        files = {
            x: stack.enter_context(open(folder / f"{x}.npy", "wb"))
            for x in [*kinds, "label"]
            if not whole_videos
        }
        for index in range(len(codes)):
            row = codes.row(index)
            for key, file in files.items():
                array = row[key].astype(kinds.get(key, row[key].dtype))
                if index == 0:
                    header = {
                        "descr": array.dtype.str,
                        "fortran_order": False,
                        "shape": (len(codes), *array.shape),
                    }
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(array.tobytes())
            if not whole_videos:
                listed.append(str(row["name"]))
                continue
            name = f"{numbered(index, len(codes), str(row['name']))}.npy"
            for level, file_name in _files(name, list(kinds)).items():
                np.save(folder / file_name, row[level].astype(kinds[level]))
            facts = {
                "frames": int(row["frames"]),
                "fps": float(np.divide(*row["rate"])),
                "label": row["label"].tolist(),
            }
            listed.append({"file": name, "name": str(row["name"]), **facts})
    (folder / "meta.json").write_text(
        json.dumps(codes.meta | {"clips" if whole_videos else "names": listed})
    )


def _files(name: str, levels: list[str]) -> dict[str, str]:
    return {
        level: f"{Path(name).stem}.{level}.npy" if n else Path(name).name
        for n, level in enumerate(levels)
    }


class Arrays:
    """Reads such a folder as rows. The arrays may be a user's own, with more or fewer rows than meta.json names."""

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
