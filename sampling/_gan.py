"""Pictures from a GAN: by seed, as a style-mixing grid, or as a walk through w."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import distributed as dist
import media
import training
import video
from _progress import counted
from checkpoints import build_generator
from errors import UserError

from ._choices import choose_label, choose_seeds, labels_for, seed_stems
from ._output import Output, is_folder, numbered, shares
from ._seeded import Seeded

FLAGS = (
    *("ckpt", "size", "n_sample", "seeds", "label", "columns", "truncation", "truncation_mean", "noise"),
    *("mix", "mix_layers", "interpolate", "fps", "pics", "sample", "channel_multiplier"),
    *("latents", "direction", "degree", "direction_layers"),
)


class Painter:
    """A generator with the flags that every way of sampling shares."""

    def __init__(self, args: Namespace, checkpoint: dict[str, Any]) -> None:
        self.g = g = build_generator(checkpoint).to(args.device)
        for name, show in (("size", media._format_size), ("channel_multiplier", "{:g}".format)):
            given, stored = getattr(args, name), getattr(g.config, name)
            if given is not None and given != stored:
                raise UserError(f"--{name} {show(given)} contradicts {args.ckpt}, which has {show(stored)}. Drop it.")
        for note in checkpoint.get("notes", []):
            training.notice(note)
        self._args = args
        self._label = None if args.latents else choose_label(args.label, g.config.n_class, checkpoint)
        # A published file's own mean gives its authors' pictures. Ours truncate towards the mean of the class.
        stored_mean = bool(checkpoint.get("upstream")) and not args.truncation_mean
        self._seeded = Seeded(g, args.truncation, stored_mean, args.truncation_mean or 4096)

    def w(self, seeds: Sequence[int]) -> Tensor:
        """[seeds, layers, width]."""
        (w,) = self._seeded.w(seeds, torch.tensor(labels_for(seeds, self._label, self.g.config.n_class)))
        return w[:, None].expand(-1, self.g.config.n_style, -1)

    def paint(self, w: Tensor, seeds: Sequence[int]) -> Tensor:
        """`seeds` are for `--noise random`, which then does not depend on the batch."""
        if self._args.noise != "random":
            return self.g.synthesis(w, "none" if self._args.noise == "none" else "stored")
        return self.g.synthesis(w, self._seeded.noise(seeds))


def is_moving(args: Namespace) -> bool:
    return bool(args.interpolate) or Path(args.out).suffix.lower() == ".mp4"


def run(args: Namespace, checkpoint: dict[str, Any]) -> None:
    ways = [f"--{name}" for name in ("mix", "interpolate", "pics") if getattr(args, name)]
    if len(ways) > 1:
        raise UserError(f"{' and '.join(ways)} do not go together. Give one.")
    painter, each = Painter(args, checkpoint), args.sample or 1
    seeds = choose_seeds(args, args.pics * each if args.pics else 4 if ways else 16)
    if args.mix:
        _mixing_grid(args, painter, seeds)
    elif is_moving(args):
        if len(seeds) < 2:
            raise UserError("--interpolate needs at least two --seeds to move between.")
        animate(args, painter.w(seeds), painter.paint)
    else:
        if len(seeds) % each:
            raise UserError(f"--sample {each} must divide the number of seeds, {len(seeds)}.")
        output = Output(args.out, seed_stems(seeds[::each]))
        for share in shares(len(seeds) // each, max(1, args.batch // each)):
            chosen = seeds[share.start * each : share.stop * each]
            images = painter.paint(painter.w(chosen), chosen)
            output.add(share, images.unflatten(0, (-1, each)).permute(0, 2, 3, 1, 4).flatten(3))  # side by side
        output.finish(args.columns or (1 if each > 1 else None))


def _mixing_grid(args: Namespace, painter: Painter, seeds: Sequence[int]) -> None:
    """`seeds` down the side and `--mix` along the top. A cell is its row's picture with its column's layers."""
    n_style = painter.g.config.n_style
    layers = args.mix_layers or list(range(n_style // 2))
    if max(layers) >= n_style:
        raise UserError(f"--mix_layers {max(layers)}: this generator has layers 0 to {n_style - 1}.")
    cells = [(row, column) for row in (None, *seeds) for column in (None, *args.mix)]
    output = Output(
        args.out,
        [numbered(n, len(cells), f"{row}-{column}".replace("None", "only")) for n, (row, column) in enumerate(cells)],
    )
    folder = is_folder(args.out)
    for share in shares(len(cells), args.batch):
        pairs = [[seed for seed in cells[n] if seed is not None] or [0] for n in share]
        w = painter.w([pair[0] for pair in pairs]).clone()
        w[:, layers] = painter.w([pair[-1] for pair in pairs])[:, layers]
        images = painter.paint(w, [pair[0] for pair in pairs])
        if share.start == 0:  # the corner belongs to no seed
            images[0] = 1
            share, images = (share[1:], images[1:]) if folder else (share, images)
        output.add(share, images)
    output.finish(columns=len(args.mix) + 1)


def animate(args: Namespace, keys: Tensor, paint: Callable[[Tensor, Sequence[int]], Tensor]) -> None:
    """A loop through the w's in `keys`, easing in and out of each. `paint` gets w's and their frame numbers."""
    between = args.interpolate or 30
    count = between * len(keys)

    def frames(numbers: range) -> Tensor:
        start = torch.tensor(numbers, device=keys.device) // between
        time = torch.tensor([number % between / between for number in numbers], device=keys.device)[:, None, None]
        return paint(keys[start].lerp(keys[(start + 1) % len(keys)], time.square() * (3 - 2 * time)), numbers)

    if is_folder(args.out, video._ANIMATIONS):
        output = Output(args.out, [numbered(number, count) for number in range(count)])
        for share in shares(count, args.batch):
            output.add(share, frames(share))
        output.finish()
    elif dist.is_primary():  # one file is written in order, by one rank
        batches = (frames(range(start, min(start + args.batch, count))) for start in range(0, count, args.batch))
        with training.progress_bar(count, "frame") as bar:
            video.save_video(counted(itertools.chain.from_iterable(batches), bar), args.out, args.fps or 25)
        training.notice(f"Wrote {args.out}: {count} frames")
