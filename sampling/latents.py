"""Points in a GAN's W: read from the files that projectors write, and moved along closed-form directions."""

import functools
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import distributed as dist
from checkpoints import tokenizer_id
from errors import UserError
from model import Generator
from model.ops.styled import StyledConv
from runtime.console import notice

_NPZ_BYTES, _NPZ_LATENTS = 2**30, 100_000  # a small file can unpack to any size


class Point(NamedTuple):
    name: str
    seed: int  # for random noise
    load: Callable[[], list[Tensor]]  # its w [1, layers, width], then the noise of each layer

    @property
    def short_name(self) -> str:
        return str(self.seed) if self.name.removeprefix("seed").isdecimal() else self.name


def saved_points(paths: Sequence[str], g: Generator, flag: str = "--latents") -> list[Point]:
    """Every file is checked now and read again when it is drawn, so any number fit in memory."""
    read, own, points = functools.lru_cache(1)(_read), tokenizer_id(g.synthesis), list[Point]()
    config, stored = g.config, g.synthesis.stored_noise()

    def load(file: Path, name: str) -> list[Tensor]:
        entry = read(file)[name]
        parts = [entry["latent"].expand(1, config.n_style, -1), *(entry.get("noise") or stored)]
        return [part.detach().to(g.w_avg) for part in parts]

    foreign = None
    for path in map(Path, paths):
        files = (
            sorted(x for x in path.iterdir() if x.suffix in (".pt", ".npz"))
            if path.is_dir()
            else [path]
        )
        if not files:
            raise UserError(
                f"{flag} {path} holds no .pt or .npz file. Give the --out of projector.py."
            )
        for file in files:
            for name, entry in read(file).items():
                fits = entry["latent"].shape in ((config.w_dim,), (config.n_style, config.w_dim))
                if not fits or [x.shape for x in entry.get("noise", ())] not in (
                    [],
                    [x.shape for x in stored],
                ):
                    raise UserError(
                        f"{file} belongs to a generator of another shape. Give the --ckpt that made it."
                    )
                foreign = foreign if entry.get("generator", own) == own else file
                points.append(
                    Point(Path(name).stem, len(points), functools.partial(load, file, name))
                )
    if foreign:
        notice(f"{foreign} was projected into other weights, so its image will differ")
    return points


def _read(file: Path) -> dict[str, dict[str, Any]]:
    """For each image's name its `latent`, and its `noise` if it has any: ours, rosinality's or NVlabs' file."""
    wrong = UserError(
        f"{file} holds no latents. Give a file that projector.py wrote, or an .npz with the array `w`."
    )
    if file.suffix == ".npz":
        try:
            with np.load(file, allow_pickle=False) as arrays:
                if (
                    arrays.zip.getinfo("w.npy").file_size > _NPZ_BYTES
                    or len(ws := arrays["w"]) > _NPZ_LATENTS
                ):
                    raise UserError(
                        f"{file} holds more than {_NPZ_LATENTS:,} latents or 1 GiB. Split it."
                    )
                entries = {
                    f"{file.stem}-{n}": {"latent": torch.from_numpy(w)} for n, w in enumerate(ws)
                }
        except OSError as error:
            raise UserError(f"cannot read {file}: {error.strerror}") from error
        except (
            EOFError,
            KeyError,
            MemoryError,
            TypeError,
            ValueError,
            zipfile.BadZipFile,
        ) as error:
            raise wrong from error
    else:
        entries = dist.load_checkpoint(file)
    values = entries.values() if isinstance(entries, dict) else ()
    if not (
        values and all(isinstance(x, dict) and isinstance(x.get("latent"), Tensor) for x in values)
    ):
        raise wrong
    return entries


def directions(generator: Generator, styles: Sequence[int]) -> Tensor:
    """Unit vectors in W [w_dim, w_dim], from the one that moves these styles most (SeFa: Shen and Zhou 2021, eq. 6).

    They come from the convolutions' style layers; those of the colour outputs are left out.
    """
    layers = [layer for layer in generator.synthesis.modules() if isinstance(layer, StyledConv)]
    matrix = (
        torch.cat([layers[style].style.weight for style in styles if style < len(layers)])
        .cpu()
        .double()
    )
    vectors = torch.linalg.eigh(matrix.T @ matrix).eigenvectors.T.flip(0)
    signs = vectors.gather(
        1, vectors.abs().argmax(1, keepdim=True)
    ).sign()  # each solver picks its own
    return (vectors * signs).to(generator.w_avg)


def _saved_directions(path: str, g: Generator) -> Tensor:
    """Those that rosinality's closed_form_factorization.py writes, one in each column."""
    vectors = file.get("eigvec") if isinstance(file := dist.load_checkpoint(path), dict) else None
    if not isinstance(vectors, Tensor) or vectors.dim() != 2:
        raise UserError(
            f"{path} holds no `eigvec`. Give a file that closed_form_factorization.py wrote."
        )
    if len(vectors) != g.config.w_dim:
        raise UserError(
            f"{path} belongs to a generator of another shape. Give the --ckpt that made it."
        )
    return vectors.detach().T.to(g.w_avg)


def moved(
    points: list[Point],
    g: Generator,
    numbers: list[int],
    layers: list[int] | None,
    far: float,
    stops: Sequence[float],
    factors: str | None = None,
) -> list[Point]:
    """Each point along each of the directions `numbers`, at each of `stops` times `far`."""
    n_style = g.config.n_style
    layers = layers or list(range(n_style))
    if max(layers) >= n_style or min(layers) == n_style - 1:
        raise UserError(
            f"--direction_layers: give some of 0 to {n_style - 1}, and not the last alone."
        )
    vectors = (_saved_directions(factors, g) if factors else directions(g, layers)) * far
    if max(numbers) >= len(vectors):
        raise UserError(
            f"--direction {max(numbers)}: this generator has directions 0 to {len(vectors) - 1}."
        )

    def load(start: Point, number: int, stop: float) -> list[Tensor]:
        w, *noise = start.load()
        w = w.clone()
        w[:, layers] += stop * vectors[number]
        return [w, *noise]

    return [
        Point(
            f"{x.name}_direction{number}_{stop:+g}",
            x.seed,
            functools.partial(load, x, number, stop),
        )
        for x in points
        for number in numbers
        for stop in stops
    ]
