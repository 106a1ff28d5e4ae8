"""Points in a GAN's latent space W: from seeds or from a projector's files, mixed or edited."""

import functools
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

import distributed as dist
from cli.console import notice
from cli.ranks import check_same
from errors import UserError
from model.ops.styled import StyledConv
from model.stylegan2 import Generator
from model.tokenizer import digest, tokenizer_id

_NPZ_BYTES, _NPZ_LATENTS = 2**30, 100_000  # a small file can unpack to any size
_DAMAGED = (EOFError, KeyError, MemoryError, TypeError, ValueError, zipfile.BadZipFile)


class Point(NamedTuple):
    """The generator's input for one image. It is loaded on demand, so any number fit in memory."""

    name: str
    seed: int  # for --noise random
    load: Callable[[], list[Tensor]]  # w [1, layers, width], then each layer's noise

    @property
    def short_name(self) -> str:
        return str(self.seed) if self.name.removeprefix("seed").isdecimal() else self.name


def seeded(g: Generator, name: str, seed: int, label: Tensor, truncation: float) -> Point:
    def load() -> list[Tensor]:
        w = g.seeded_w([seed], label[None], truncation)
        return [w[:, None].expand(-1, g.config.n_style, -1), *g.synthesis.stored_noise()]

    return Point(name, seed, load)


def mixed(point: Point, other: Point, layers: Sequence[int]) -> Point:
    """Style mixing: `point`, with these layers of w taken from `other`."""

    def load() -> list[Tensor]:
        w, *noise = point.load()
        w = w.clone()
        w[:, list(layers)] = other.load()[0][:, list(layers)]
        return [w, *noise]

    return point._replace(load=load)


def moved(point: Point, offset: Tensor, suffix: str) -> Point:
    """`point`, with `offset` [layers, width] added to its w."""

    def load() -> list[Tensor]:
        w, *noise = point.load()
        return [w + offset, *noise]

    return Point(point.name + suffix, point.seed, load)


def saved_points(paths: Sequence[str], g: Generator, flag: str = "--latents") -> list[Point]:
    """The latents in these files or folders. Each file is checked now, and read again on demand."""
    read = functools.lru_cache(1)(_read)
    points = list[Point]()
    config = g.config
    stored = g.synthesis.stored_noise()
    w_shapes = [(config.w_dim,), (config.n_style, config.w_dim)]
    noise_shapes = [[], [x.shape for x in stored]]

    def load(file: Path, name: str) -> list[Tensor]:
        entry = read(file)[name]
        parts = [entry["latent"].expand(1, config.n_style, -1), *(entry.get("noise") or stored)]
        return [part.detach().to(g.w_avg) for part in parts]

    generators = set()
    digests = []
    for file in (file for path in paths for file in latent_files(path, flag)):
        for name, entry in read(file).items():
            noise = [x.shape for x in entry.get("noise", ())]
            if entry["latent"].shape not in w_shapes or noise not in noise_shapes:
                raise _other_shape(file)
            generators.add(entry.get("generator"))
            digests.append(digest([entry["latent"]]))
            points.append(Point(Path(name).stem, len(points), functools.partial(load, file, name)))
    check_same({flag: " ".join(digests).encode()})
    if generators - {None, tokenizer_id(g.synthesis)}:
        notice(f"Some of {flag} were projected into other weights, so their images will differ")
    return points


def latent_files(name: str, flag: str = "--latents") -> list[Path]:
    path = Path(name)
    files = sorted([*path.glob("*.pt"), *path.glob("*.npz")]) if path.is_dir() else [path]
    if not files:
        raise UserError(f"{flag} {path} holds no .pt or .npz file. Give the --out of projector.py.")
    return files


def _other_shape(path: object) -> UserError:
    return UserError(f"{path} is for a generator of another shape. Give the --ckpt that made it.")


def _read(file: Path) -> dict[str, StateDict]:
    """Image name -> its `latent` and perhaps `noise`, from our, rosinality's or NVlabs' file."""
    entries = _read_npz(file) if file.suffix == ".npz" else dist.load_checkpoint(file)
    values = entries.values() if isinstance(entries, dict) else ()
    if values and all(isinstance(x, dict) and isinstance(x.get("latent"), Tensor) for x in values):
        return entries
    raise UserError(
        f"{file} holds no latents. Give a file from projector.py, or an .npz with the array `w`."
    )


def _read_npz(file: Path) -> dict[str, StateDict]:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            too_large = arrays.zip.getinfo("w.npy").file_size > _NPZ_BYTES
            if too_large or len(ws := arrays["w"]) > _NPZ_LATENTS:
                raise UserError(
                    f"{file} holds more than {_NPZ_LATENTS:,} latents or 1 GiB. Split it."
                )
            return {f"{file.stem}-{n}": {"latent": torch.from_numpy(w)} for n, w in enumerate(ws)}
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    except _DAMAGED:
        return {}


def directions(generator: Generator, styles: Sequence[int]) -> Tensor:
    """Unit vectors in W, one in each row, strongest first (SeFa: Shen and Zhou 2021, eq. 6).

    They come from the style layers of these convolutions. The toRGB layers are left out.
    """
    layers = [x for x in generator.synthesis.modules() if isinstance(x, StyledConv)]
    matrix = torch.cat([layers[n].style.weight for n in styles if n < len(layers)]).cpu().double()
    vectors = torch.linalg.eigh(matrix.T @ matrix).eigenvectors.T.flip(0)
    # Solvers differ in the sign, so make each vector's largest entry positive.
    signs = vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()
    return (vectors * signs).to(generator.w_avg)


def saved_directions(path: str, g: Generator) -> Tensor:
    """The directions that rosinality's closed_form_factorization.py wrote."""
    file = dist.load_checkpoint(path)
    vectors = file.get("eigvec") if isinstance(file, dict) else None
    if not isinstance(vectors, Tensor) or vectors.dim() != 2:
        raise UserError(f"{path} holds no `eigvec`. Give a file from closed_form_factorization.py.")
    if len(vectors) != g.config.w_dim:
        raise _other_shape(path)
    check_same({"--factors": vectors})
    return vectors.detach().T.to(g.w_avg)
