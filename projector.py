"""Project images into a GAN's latent space (GAN inversion). Under torchrun the ranks share them.

Each image gives a PNG and a .pt file in --out. Running the command again skips finished images.

Example: python projector.py --ckpt GAN.pt --w_plus --progress gif face.png more_faces/
"""

import math
import shutil
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset
from tqdm import tqdm

import distributed as dist
import media
import video
from cli import flags, outputs, upstream
from cli.console import notice, progress_bar, some, with_progress
from cli.launch import join
from cli.models import LoadedModel, open_model
from cli.ranks import check_same
from cli.script import command, command_line
from dataset import open_pixels
from distributed.checkpoint import on_cpu, replacing, staged
from errors import UserError, import_extra
from metrics.features import Distance
from metrics.networks import load_distance
from metrics.statistics import describe
from model.precision import eval_context
from model.seeds import derive
from model.settings import Settings
from model.stylegan2 import Generator
from model.tokenizer import digest, psnr, tokenizer_id
from sampling.projection import Latents, Search, mean_and_std, project
from sampling.prompts import parse_label
from sources.base import numbered
from sources.data import Data, Label
from sources.options import ReadOptions
from sources.passes import EvalContext, check_readable
from sources.paths import input_files

_FRAMES = 50  # of a progress animation


class _Task(NamedTuple):
    name: str
    file: Path
    record: Settings  # everything that the result depends on; it is saved too


def own_label(data: Data, index: int, model: LoadedModel) -> int | list[float]:
    """An image's label in its dataset, or else the class that one of its folders is named after."""
    names = model.spec.classes
    label = data.label(index)
    subject = f"{data.name(index)} in {data}"
    if isinstance(label, list) and len(label) == len(names):
        return label
    if isinstance(label, list) or model.spec.vectors:
        raise UserError(
            f"{model} takes a vector of {len(names)} numbers, and {subject} has no such label. "
            "Give --label, or a dataset.json with such vectors."
        )
    # A dataset does not count a folder that holds all of its images as a class.
    folders = Path(Path(str(data)).resolve().name, data.name(index)).parent.parts[::-1]
    seen = [names[number] for number in model.spec.used or range(len(names))]
    found = [name for name in ([data.classes[label]] if data.classes else folders) if name in names]
    if not found or found[0] not in seen:
        fault = f"is {found[0]}, which had no data in training" if found else "is not known"
        raise UserError(
            f"{model} is conditional, and the class of {subject} {fault}. Give --label, or give "
            f"folders that are named after the classes: {some(seen)}."
        )
    return names.index(found[0])


def all_labels(
    label: str | None, sets: list[Data], model: LoadedModel
) -> list[int | tuple[float, ...] | None]:
    if label is None and model.spec.classes:
        labels: list[Label | None] = [
            own_label(data, n, model) for data in sets for n in range(len(data))
        ]
    else:
        labels = [None if label is None else parse_label(label, model)] * sum(map(len, sets))
    return [tuple(x) if isinstance(x, list) else x for x in labels]  # they are used as keys


def finished_psnr(task: _Task, out: str, suffixes: list[str], overwrite: bool) -> float | None:
    """The PSNR of this projection, if an earlier run finished it with the same settings.

    A result that is already in `out` is copied, so that it is part of the new set too.
    """
    file = task.file if task.file.exists() else Path(out, task.file.name)
    try:
        (saved,) = dist.load_checkpoint(file).values()
        same = all(saved[key] == task.record[key] for key in ("target", "generator"))
    except dist.CheckpointError:
        return None
    except (AttributeError, LookupError, TypeError, ValueError):
        same = False
    if not (same or overwrite):
        raise UserError(
            f"{file} is from another image or --ckpt. Give another --out, or --overwrite."
        )
    files = [file.with_suffix(suffix) for suffix in suffixes]
    if not (same and task.record.items() <= saved.items() and all(x.exists() for x in files)):
        return None
    for finished in files if file != task.file else ():
        with staged(task.file.with_name(finished.name)) as copy:
            shutil.copy2(finished, copy)
    return saved["psnr"]


def project_batch(
    args: Namespace,
    g: Generator,
    distance: Distance | None,
    tasks: list[_Task],
    targets: Tensor,
    bar: tqdm,
) -> list[float]:
    """Project one batch and write its files. Returns each image's PSNR."""
    labels = [task.record["label"] for task in tasks]
    starts = {label: mean_and_std(g, label) for label in set(labels)}
    # Seeded by the image itself, so that neither its position nor its batch matters.
    seeds = [derive(args.seed, task.record["target"]) for task in tasks]
    streams = [torch.Generator(args.device).manual_seed(seed) for seed in seeds]
    search = Search(**tasks[0].record["search"])
    frames = []

    def render(found: Latents) -> Tensor:
        noise = "stored" if args.layout else found.noise  # NVlabs' file keeps no noise
        return g.synthesis(found.w, noise)

    steps = project(g, targets, [starts[label] for label in labels], streams, distance, search)
    for step, found in enumerate(with_progress(steps, bar)):
        if args.progress and step % math.ceil(args.step / _FRAMES) == 0:
            frames.append(media.to_uint8(render(found)).cpu())

    with eval_context(args.device):  # the precision that sample.py uses
        images = render(found)
    if not images.isfinite().all():
        raise UserError(f"the projection of {tasks[0].name}'s batch diverged. Try a smaller --lr.")
    scores = psnr(images, targets).tolist()
    for n, (name, file, record) in enumerate(tasks):
        media.save_image(images[n], file.with_suffix(".png"))
        if args.progress:
            # The last frame is repeated, so that the animation pauses there.
            clip = [*(frame[n] / 127.5 - 1 for frame in frames), *[images[n].cpu()] * 10]
            beside = (torch.cat([targets[n].cpu(), frame], 2) for frame in clip)
            video.save_video(with_progress(beside), file.with_suffix(f".{args.progress}"), fps=15)
        if args.layout:
            media.save_image(targets[n], file.with_name("target.png"))
            with replacing(file.with_name("projected_w.npz")) as stream:
                np.savez(stream, w=found.w[n].expand(1, g.config.n_style, -1).cpu().numpy())
        else:
            noise = [layer[n : n + 1].clone() for layer in found.noise]
            result = {"latent": found.w[n].clone(), "noise": noise, **record, "psnr": scores[n]}
            with replacing(file) as stream:  # last, since it marks the image as finished
                torch.save(on_cpu({name: result}), stream)
    return scores


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    fraction, weight = flags.fraction, flags.weight
    add = parser.add_argument_group("input and output").add_argument
    add("files", nargs="+", metavar="FILES", help="images, or folders or zips of them")
    add("--ckpt", required=True, metavar="FILE", help="the GAN, ours or upstream's")
    add("--state", metavar="NAME", help="which saved weights to use (default: the EMA)")
    add("--out", metavar="DIR", default="projected", help="the folder to write")
    add("--label", "--class", help="a class, or a vector as in 4,20 (default: each image's own)")
    add("--progress", choices=("gif", "webp", "mp4"), help="also animate each optimisation")
    add("--layout", choices=["nvlabs"], help="for one image: write NVlabs' three files")
    add("--size", type=flags.size, help="pixels; only checked against the file")

    add = parser.add_argument_group("the optimisation").add_argument
    add("--w_plus", action="store_true", help="W+, a w for each layer: closer, but harder to edit")
    add("--step", type=flags.samples, default=1000, help="steps of Adam")
    add("--lr", type=flags.rate, default=0.1, help="learning rate")
    add("--lr_rampup", type=fraction, default=0.05, help="share of the steps for lr warm-up")
    add("--lr_rampdown", type=fraction, default=0.25, help="share of the steps for lr decay")
    add("--noise", type=weight, default=0.05, help="noise on w, in standard deviations of w")
    add("--noise_ramp", type=fraction, default=0.75, help="share of steps until --noise is 0")
    add("--seed", type=flags.natural, default=0, help="for --noise and the initial noise maps")

    add = parser.add_argument_group("the loss").add_argument
    add("--perceptual", metavar="NAME", help="lpips (default), a timm NAME[=FILE], or none")
    add("--mse", type=weight, default=0.0, help="weight of the mean squared error")
    add("--noise_regularize", type=weight, help="loss weight (default: 1e5; less under 256 px)")
    parser.add_data_flags()
    outputs.add_flag(parser)
    parser.add_launch_flags(batch=None)
    return parser


@command
def main() -> None:
    parser = make_parser()
    upstream.translate(parser, "projector")
    args = parser.parse_intermixed_args()
    args.device, args.workers = join(args)
    model = open_model(args.ckpt, args.device, args.state, "gan", args.size)
    g = model.network
    size = model.network.config.size
    if args.progress == "mp4":
        import_extra("av", "av", "--progress mp4")

    sets = []
    for path in args.files:
        labelled = None if model.spec.classes and args.label is None else False
        sets.append(open_pixels(path, model.pixels, ReadOptions.of(args), labelled))
        check_same({"--ckpt": g, path: sets[-1]})
        check_readable(sets[-1])
    names = [data.name(n) for data in sets for n in range(len(data))]
    labels = all_labels(args.label, sets, model)
    stems = ["proj"] if args.layout else [numbered(n, len(names), x) for n, x in enumerate(names)]
    if len(names) > len(stems):
        raise UserError(f"--layout nvlabs takes one image, not {len(names)}. Give one, or drop it.")
    suffixes = [".png", *([f".{args.progress}"] if args.progress else []), ".pt"]
    files = [stem + suffix for stem in stems for suffix in suffixes]
    files = [*files[:-1], "target.png", "projected_w.npz"] if args.layout else files

    distance = load_distance(args.perceptual, args.device)
    if args.noise_regularize is None:  # 1e5 would freeze a small image's noise maps
        args.noise_regularize = 1e5 * min(1, math.prod(size) / 256**2) ** 3
    settings = {
        "generator": tokenizer_id(g.synthesis),
        "search": {field.name: getattr(args, field.name) for field in fields(Search)},
        "perceptual": describe(distance),
        "seed": args.seed,
    }
    share = math.ceil(len(names) / dist.get_world_size())
    batch = min(share, args.batch or max(1, min(32, 2**19 // math.prod(size))))  # 8 at 256 px

    scores = list[float]()
    skipped = 0
    batches = EvalContext(args.device, batch, args.workers).read(ConcatDataset(sets), "images")
    job = (settings, files, labels, args.progress)
    inputs = input_files(model.file.path, *args.files)
    shared = bool(args.layout)  # NVlabs' scripts share a folder
    with (
        outputs.writing(args.out, inputs, args.overwrite, True, files, job, shared) as output,
        progress_bar(math.ceil(share / batch) * args.step, "step") as bar,
    ):
        for indices, (targets, _) in batches:
            tasks = []
            for n, target in zip(indices, targets):
                record = settings | {"label": labels[n], "target": digest([media.to_uint8(target)])}
                tasks.append(_Task(names[n], output.path / f"{stems[n]}.pt", record))
            earlier = [
                None if args.layout else finished_psnr(x, args.out, suffixes, args.overwrite)
                for x in tasks
            ]
            if None in earlier:
                scores += project_batch(args, g, distance, tasks, targets, bar)
            else:
                scores += [x for x in earlier if x is not None]
                skipped += len(tasks)
                bar.update(args.step)

    scores = [score for own in dist.all_gather(scores) for score in own]
    note = f", {skipped} of them earlier" if (skipped := sum(dist.all_gather(skipped))) else ""
    saved = Path(args.out, "projected_w.npz") if args.layout else args.out
    again = command_line("sample", "--ckpt", args.ckpt, "--latents", saved, "again.png")
    notice(
        f"Projected {len(scores)} images into {args.out}{note}. Mean PSNR "
        f"{sum(scores) / len(scores):.2f} dB, the lowest {min(scores):.2f}.\n"
        f"To generate them again:\n  {again}"
    )


if __name__ == "__main__":
    main()
