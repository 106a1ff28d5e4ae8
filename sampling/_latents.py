"""A GAN's saved latents: drawn again, passed between, or moved along closed-form directions."""

import functools
import math
import zipfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import distributed as dist
import training
from checkpoints import tokenizer_id
from errors import UserError
from model import Generator
from model._latent_space import directions

from ._choices import choose_seeds, seed_stems
from ._gan import Painter, animate, is_moving
from ._output import Output, numbered, shares

FLAGS = ("latents", "direction", "degree", "direction_layers")

_STOPS = (-1, -0.5, 0, 0.5, 1)  # along a direction, in units of --degree
_NPZ_BYTES, _NPZ_LATENTS = 2**30, 100_000  # a small file can unpack to any size

# A point is a sample's w for each layer and then its noise, in one vector, so that both move together.
_Point = Callable[[], Tensor]


def run(args: Namespace, checkpoint: dict[str, Any]) -> None:
    painter = Painter(args, checkpoint)
    g = painter.g
    named = _saved(args.latents, g) if args.latents else _seeded(choose_seeds(args, 4), painter)
    moving = is_moving(args)
    if args.direction:
        named = _moved(args, named, g, (-1, 1) if moving else _STOPS)

    def paint(points: Tensor, numbers: Sequence[int]) -> Tensor:
        shapes = [(g.config.n_style, g.config.w_dim), *(layer.shape[1:] for layer in g.synthesis.stored_noise())]
        parts = points.flatten(1).split([math.prod(shape) for shape in shapes], 1)
        w, *noise = (part.reshape(-1, *shape) for part, shape in zip(parts, shapes))
        return g.synthesis(w, noise) if args.noise == "const" else painter.paint(w, numbers)

    if moving:
        if len(named) < 2:
            raise UserError(f"--interpolate needs two latents to move between, and {args.latents[0]} has one.")
        return animate(args, torch.stack([point() for _, point in named])[:, None], paint)
    output = Output(args.out, [numbered(n, len(named), f"{name}.png") for n, (name, _) in enumerate(named)])
    for share in shares(len(named), args.batch):
        output.add(share, paint(torch.stack([named[n][1]() for n in share]), share))
    output.finish(args.columns or (len(_STOPS) if args.direction else None))


def _pack(w: Tensor, noise: Sequence[Tensor], g: Generator) -> Tensor:
    parts = [w.expand(g.config.n_style, -1), *(noise or g.synthesis.stored_noise())]
    return torch.cat([part.detach().to(g.w_avg).flatten() for part in parts])


def _seeded(seeds: Sequence[int], painter: Painter) -> list[tuple[str, _Point]]:
    def point(seed: int) -> Tensor:
        return _pack(painter.w([seed])[0], (), painter.g)

    return [(stem, functools.partial(point, seed)) for stem, seed in zip(seed_stems(seeds), seeds)]


def _saved(paths: Sequence[str], g: Generator) -> list[tuple[str, _Point]]:
    """Every file is checked now and read again when it is drawn, so any number fit in memory."""
    read, own, named = functools.lru_cache(1)(_read), tokenizer_id(g.synthesis), list[tuple[str, _Point]]()
    config, sizes = g.config, [layer.shape[1:] for layer in g.synthesis.stored_noise()]

    def point(file: Path, name: str) -> Tensor:
        return _pack(read(file)[name]["latent"], read(file)[name].get("noise", ()), g)

    foreign = None
    for path in map(Path, paths):
        files = sorted(x for x in path.iterdir() if x.suffix in (".pt", ".npz")) if path.is_dir() else [path]
        if not files:
            raise UserError(f"--latents {path} holds no .pt or .npz file. Give the --out of projector.py.")
        for file in files:
            for name, entry in read(file).items():
                fits = entry["latent"].shape in ((config.w_dim,), (config.n_style, config.w_dim))
                if not fits or [x.shape[1:] for x in entry.get("noise", ())] not in ([], sizes):
                    raise UserError(f"{file} belongs to a generator of another shape. Give the --ckpt that made it.")
                foreign = foreign if entry.get("generator", own) == own else file
                named.append((Path(name).stem, functools.partial(point, file, name)))
    if foreign:
        training.notice(f"{foreign} was projected into other weights, so its picture will differ")
    return named


def _read(file: Path) -> dict[str, dict[str, Any]]:
    """For each picture's name its `latent`, and its `noise` if it has any: ours, rosinality's or NVlabs' file."""
    wrong = UserError(f"{file} holds no latents. Give a file that projector.py wrote, or an .npz with the array `w`.")
    if file.suffix == ".npz":
        try:
            with np.load(file, allow_pickle=False) as arrays:
                if arrays.zip.getinfo("w.npy").file_size > _NPZ_BYTES or len(ws := arrays["w"]) > _NPZ_LATENTS:
                    raise UserError(f"{file} holds more than {_NPZ_LATENTS:,} latents or 1 GiB. Split it.")
                entries = {f"{file.stem}-{n}": {"latent": torch.from_numpy(w)} for n, w in enumerate(ws)}
        except OSError as error:
            raise UserError(f"cannot read {file}: {error.strerror}") from error
        except (EOFError, KeyError, MemoryError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise wrong from error
    else:
        entries = dist.load_checkpoint(file)
    values = entries.values() if isinstance(entries, dict) else ()
    if not (values and all(isinstance(x, dict) and isinstance(x.get("latent"), Tensor) for x in values)):
        raise wrong
    return entries


def _moved(
    args: Namespace, named: list[tuple[str, _Point]], g: Generator, stops: Sequence[float]
) -> list[tuple[str, _Point]]:
    n_style, w_dim = g.config.n_style, g.config.w_dim
    layers = args.direction_layers or list(range(n_style))
    if max(layers) >= n_style or min(layers) == n_style - 1:
        raise UserError(f"--direction_layers: give some of 0 to {n_style - 1}, and not the last alone.")
    if max(args.direction) >= w_dim:
        raise UserError(f"--direction {max(args.direction)}: this generator has directions 0 to {w_dim - 1}.")
    vectors = directions(g, layers) * (args.degree or 5)

    def point(start: _Point, number: int, stop: float) -> Tensor:
        moved = start()
        moved[: n_style * w_dim].view(n_style, w_dim)[layers] += stop * vectors[number]
        return moved

    return [
        (f"{name}_direction{number}_{stop:+g}", functools.partial(point, start, number, stop))
        for name, start in named
        for number in args.direction
        for stop in stops
    ]
