"""Find the latents and noise from which a GAN draws your pictures. Under torchrun the ranks share the pictures.

Each picture gives a PNG and a .pt file in --out. The same command again skips those that are done, and other
settings replace them.

Example: python projector.py --ckpt GAN.pt --w_plus --progress gif face.png more_faces/
"""

import math
import os
from argparse import Namespace
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset
from tqdm import tqdm

import distributed as dist
import media
import training
import upstream
import video
from checkpoints import LoadedModel, open_model
from dataset import Pictures
from distributed.checkpoint import on_cpu, replacing
from errors import UserError, import_extra
from metrics.features import Distance
from metrics.networks import load_distance
from metrics.statistics import describe
from model import Generator, psnr
from model.tokenizer import digest, tokenizer_id
from runtime.console import counted, some
from runtime.evaluation import check_readable, eval_context
from runtime.seeds import derive
from sampling.draw import choose_label
from sampling.output import claim_folder, keep_apart
from sampling.projection import Latents, Search, centre_and_spread, project
from sources.base import numbered
from training import flags

__all__: list[str] = []

_FRAMES = 50  # of a progress animation


class _Task(NamedTuple):
    name: str
    file: Path
    record: dict[str, Any]  # all that the result depends on, which is saved with it


def _own_label(data: Pictures, index: int, model: LoadedModel) -> int | list[float]:
    """A picture's label in its data, or else the class that one of its folders names."""
    names, record, own = model.classes, model.file.get("data", {}), data.label(index)
    subject = f"{data.name(index)} in {data}"
    if isinstance(own, list) and len(own) == len(names):
        return own
    if isinstance(own, list) or record.get("vectors"):
        raise UserError(
            f"{model} takes a vector of {len(names)} numbers, and {subject} has no such label. Give --label, or a "
            "dataset.json with such vectors."
        )
    # To a dataset, a folder that holds all of its pictures is no class.
    folders = Path(Path(str(data)).resolve().name, data.name(index)).parent.parts[::-1]
    seen = [names[number] for number in record.get("used") or range(len(names))]
    found = [name for name in ([data.classes[own]] if data.classes else folders) if name in names]
    if not found or found[0] not in seen:
        fault = f"is {found[0]}, which had no data in training" if found else "is not known"
        raise UserError(
            f"{model} is conditional, and the class of {subject} {fault}. Give --label, or give folders that are "
            f"named after the classes: {some(seen)}."
        )
    return names.index(found[0])


def _labels(label: str | None, sets: list[Pictures], model: LoadedModel) -> list[Any]:
    if label is not None or not model.classes:
        labels = [choose_label(label, model)] * sum(map(len, sets))
    else:
        labels = [_own_label(data, n, model) for data in sets for n in range(len(data))]
    return [tuple(x) if isinstance(x, list) else x for x in labels]  # they serve as keys


def _earlier_score(args: Namespace, task: _Task) -> float | None:
    """The PSNR of this very projection, if an earlier run has finished it. Only other settings may replace one."""
    try:
        (saved,) = dist.load_checkpoint(task.file).values()
        same = all(saved[key] == task.record[key] for key in ("target", "generator"))
    except dist.CheckpointError:
        return None
    except (AttributeError, LookupError, TypeError, ValueError):
        same = False
    if not same:
        raise UserError(
            f"{task.file} is from another picture or another --ckpt. Remove it, or give another --out."
        )
    suffixes = [".png", *([f".{args.progress}"] if args.progress else [])]
    done = task.record.items() <= saved.items() and all(
        task.file.with_suffix(x).exists() for x in suffixes
    )
    return saved["psnr"] if done else None


def _project(
    args: Namespace,
    g: Generator,
    distance: Distance | None,
    tasks: list[_Task],
    targets: Tensor,
    bar: tqdm,
) -> list[float]:
    """Project one batch and write its files. Returns each picture's PSNR."""
    starts = {
        label: centre_and_spread(g, label) for label in {task.record["label"] for task in tasks}
    }
    # Seeded by the picture itself, so that neither its place nor its company matters.
    streams = [
        torch.Generator(args.device).manual_seed(derive(args.seed, task.record["target"]))
        for task in tasks
    ]
    search, frames = Search(**tasks[0].record["search"]), []

    def draw(found: Latents) -> Tensor:
        return g.synthesis(
            found.w, "stored" if args.layout else found.noise
        )  # NVlabs' file keeps no noise

    steps = project(
        g, targets, [starts[task.record["label"]] for task in tasks], streams, distance, search
    )
    for step, found in enumerate(counted(steps, bar)):
        if args.progress and step % math.ceil(args.step / _FRAMES) == 0:
            frames.append(media.to_uint8(draw(found)).cpu())

    with eval_context(args.device):  # as sample.py will draw them
        images = draw(found)
    if not images.isfinite().all():
        raise UserError(
            f"the projection of {tasks[0].name} or its batch is not finite. Try a smaller --lr."
        )
    scores = psnr(images, targets).tolist()
    for n, (name, file, record) in enumerate(tasks):
        media.save_image(images[n], file.with_suffix(".png"))
        if args.progress:
            pictures = [
                *(frame[n] / 127.5 - 1 for frame in frames),
                *[images[n].cpu()] * 10,
            ]  # it rests at the end
            beside = (torch.cat([targets[n].cpu(), picture], 2) for picture in pictures)
            with dist.extra_time():
                video.save_video(beside, file.with_suffix(f".{args.progress}"), fps=15)
        if args.layout:
            media.save_image(targets[n], file.with_name("target.png"))
            with replacing(file.with_name("projected_w.npz")) as stream:
                np.savez(stream, w=found.w[n].expand(1, g.config.n_style, -1).cpu().numpy())
            continue
        latents = {
            "latent": found.w[n].clone(),
            "noise": [layer[n : n + 1].clone() for layer in found.noise],
        }
        with replacing(file) as stream:  # last, since it says that the picture is done
            torch.save(on_cpu({name: latents | record | {"psnr": scores[n]}}), stream)
    return scores


def _make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("input and output").add_argument
    add("files", nargs="+", metavar="FILES", help="pictures, or folders or zips of them")
    add("--ckpt", required=True, metavar="FILE", help="the GAN, ours or upstream's")
    add("--state", metavar="NAME", help="which saved weights to use (default: the averaged ones)")
    add("--out", metavar="DIR", default="projected", help="the folder to write")
    add(
        "--label",
        "--class",
        help="a class by name or number, or a vector as in 4,20 (default: each picture's own)",
    )
    add("--progress", choices=("gif", "webp", "mp4"), help="also write each search as an animation")
    add(
        "--layout",
        choices=["nvlabs"],
        help="for one picture: write target.png, proj.png and projected_w.npz",
    )
    add("--size", type=flags.size, help="pixels; only checked, since it is read from the file")

    add = parser.add_argument_group("the search").add_argument
    add(
        "--w_plus", action="store_true", help="a w for each layer: closer, but less fit for editing"
    )
    add("--step", type=flags.samples, default=1000, help="steps of Adam")
    add("--lr", type=flags.rate, default=0.1, help="learning rate")
    add(
        "--lr_rampup",
        type=flags.fraction,
        default=0.05,
        help="share of the steps over which it rises",
    )
    add(
        "--lr_rampdown",
        type=flags.fraction,
        default=0.25,
        help="share of the steps over which it falls",
    )
    add(
        "--noise",
        type=flags.weight,
        default=0.05,
        help="w is shaken by this, in units of its spread",
    )
    add(
        "--noise_ramp",
        type=flags.fraction,
        default=0.75,
        help="share of the steps over which the shaking fades",
    )
    add("--seed", type=flags.natural, default=0, help="for the shaking and the first noise")

    add = parser.add_argument_group("the loss").add_argument
    add(
        "--perceptual",
        metavar="NAME",
        help="lpips, a timm name[=FILE], or none for pixels (default: lpips if at hand)",
    )
    add("--mse", type=flags.weight, default=0.0, help="weight of the mean squared error")
    add(
        "--noise_regularize",
        type=flags.weight,
        help="penalises structure in the noise (default: 1e5; less under 256 px)",
    )
    parser.add_launch_flags(batch=None)
    return parser


@training.command
def _main() -> None:
    parser = _make_parser()
    upstream.translate(parser, "projector")
    args = parser.parse_intermixed_args()
    args.device = training.join(args)
    model = open_model(args.ckpt, args.device, args.state, "gan", args.size)
    g, size = model.network, model.network.config.size
    if args.progress == "mp4":
        import_extra("av", "av", "--progress mp4")

    for path in args.files:
        keep_apart(args.out, path)
    by_folder = None if g.config.n_class and args.label is None else False
    sets = [
        Pictures(path, size, g.config.channels, **model.fitting, labels=by_folder)
        for path in args.files
    ]
    for data in sets:
        check_readable(data)
    names, labels = (
        [data.name(n) for data in sets for n in range(len(data))],
        _labels(args.label, sets, model),
    )
    stems = (
        ["proj"] if args.layout else [numbered(n, len(names), name) for n, name in enumerate(names)]
    )
    files = [Path(args.out, f"{stem}.pt") for stem in stems]
    if len(names) > len(stems):
        raise UserError(
            f"--layout nvlabs has room for one picture, and these are {len(names)}. Give one, or drop it."
        )
    if not args.layout or os.path.isfile(
        args.out
    ):  # NVlabs' script shares its folder, and replaces its own files
        claim_folder(args.out, stems)

    distance = load_distance(args.perceptual, args.device)
    if (
        args.noise_regularize is None
    ):  # upstream's weight would freeze a small picture's noise (docs/projection.md)
        args.noise_regularize = 1e5 * min(1, math.prod(size) / 256**2) ** 3
    search = Search(**{field.name: getattr(args, field.name) for field in fields(Search)})
    shared = {
        "generator": tokenizer_id(g.synthesis),
        "search": asdict(search),
        "perceptual": describe(distance),
    }
    batch = args.batch or max(1, min(32, 2**19 // math.prod(size)))  # 8 pictures of 256 px
    batch = min(batch, math.ceil(len(names) / dist.get_world_size()))

    scores, skipped = list[float](), 0
    with training.progress_bar(
        math.ceil(len(names) / batch / dist.get_world_size()) * args.step, "step"
    ) as bar:
        for indices, (targets, _) in training.read_in_order(
            ConcatDataset(sets), batch, args.device, args.workers
        ):
            own = [
                {"label": labels[n], "target": digest([media.to_uint8(x)])}
                for n, x in zip(indices, targets)
            ]
            tasks = [
                _Task(names[n], files[n], shared | x | {"seed": args.seed})
                for n, x in zip(indices, own)
            ]
            earlier = [
                x
                for task in tasks
                if not args.layout and (x := _earlier_score(args, task)) is not None
            ]
            if len(earlier) == len(tasks):
                scores, skipped = scores + earlier, skipped + len(tasks)
                bar.update(args.step)
            else:
                scores += _project(args, g, distance, tasks, targets, bar)

    ranks = dist.all_gather((scores, skipped))
    scores, skipped = [score for own, _ in ranks for score in own], sum(count for _, count in ranks)
    saved = Path(args.out, "projected_w.npz") if args.layout else args.out
    again = training.command_line("sample", "--ckpt", args.ckpt, "--latents", saved, "again.png")
    training.notice(
        f"Projected {len(scores)} pictures into {args.out}"
        + (f", {skipped} of them earlier" if skipped else "")
        + ". "
        f"Mean PSNR {sum(scores) / len(scores):.2f} dB, the lowest {min(scores):.2f}.\nTo draw them again:\n  {again}"
    )


if __name__ == "__main__":
    _main()
