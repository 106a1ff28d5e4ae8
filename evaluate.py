"""Score a model, or a set of images or videos, against real data: FID, KID, PSNR, LPIPS and more.

Under torchrun the ranks share the work. The last line printed is JSON: the scores, and under
"settings" everything that they depend on. If it is stopped, the same command resumes.

Examples:
  python evaluate.py --ckpt GAN_OR_TOKENIZER.pt photos.zip
  python evaluate.py --ckpt A.pt --ckpt B.pt photos.zip
  python evaluate.py --vqvae VQVAE.pt --top TOP.pt --bottom BOTTOM.pt photos.zip
  python evaluate.py --ckpt TOP.pt photos_codes
  python evaluate.py photos.zip samples/
  python evaluate.py VIRTUAL_imagenet256_labeled.npz samples.npz
  python evaluate.py videos/ samples/ --frames 16 --features i3d=i3d_pretrained_400.pt
"""

import io
import json
import math
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from typing import Any

import torch

import media
from cli import flags, upstream
from cli.console import notice
from cli.launch import add_kinds_early, join
from cli.model_flags import add_model_flags, add_option_flags, open_models, read_options
from cli.models import LoadedModel
from cli.script import command
from errors import UserError
from metrics.models import Evaluation, scores_of, two_sets
from metrics.scorer import Scores
from model.precision import amp_name, eval_context
from model.spec import DataSpec
from model.tokenizer import tokenizer_id
from sampling.inputs import adapt_to_data
from sources.options import ReadOptions

Result = tuple[Scores, dict[str, Any]]  # the scores, and the settings that they depend on
READING_FLAGS = ("crop", "resample", "frames", "frame_stride")


def refuse_unused(
    parser: flags.Parser, args: Namespace, option_flags: Sequence[str], model: LoadedModel | None
) -> None:
    networks = [name for name in ("features", "perceptual") if getattr(args, name) != "none"]
    perceptual = set(networks) - {"features"}
    if model is None:
        if args.paired:
            parser.refuse(["n_sample"], "with --paired, where --n_real limits the pairs")
        else:
            parser.refuse(perceptual, "without --paired: it compares an image with its original")
        if not args.frames:
            parser.refuse(["frame_stride", "fps"], "without --frames")
        of_models = "seed state old_relu tokenizer config text_encoder amp compile match_classes"
        parser.refuse([*option_flags, *of_models.split()], f"to the samples in {args.samples}")
        return

    unused = {"paired", "channels", *option_flags}
    if model.generates and not model.is_tokenizer:
        unused |= {"frames", "frame_stride", "fps"}
        unused -= model.options.keys()
        if "path_length" not in model.kind.scores:
            unused |= perceptual
    else:
        unused |= {"seed", "n_sample"}
        if not model.is_tokenizer:
            unused |= {*READING_FLAGS, *ReadOptions._fields, *networks}
    parser.refuse(unused, f"to {model}")


def new_evaluation(args: Namespace, reading: DataSpec, unfinished: ExitStack) -> Evaluation:
    names = "path features perceptual n_real n_sample seed match_classes device batch workers"
    task = Evaluation(
        reading=reading,
        options=ReadOptions.of(args),
        unfinished=unfinished,
        **{name: getattr(args, name) for name in names.split()},
    )
    task.settings = {"data": args.path, "device": args.device.type, "torch": str(torch.__version__)}
    task.settings |= {name: getattr(args, name) for name in ("samples", "top", "bottom", "config")}
    return task


def finished(task: Evaluation, scores: Scores) -> Result:
    settings = task.settings | (task.scorer.settings() if hasattr(task, "scorer") else {})
    return scores, {name: value for name, value in settings.items() if value is not None}


def score_model(
    task: Evaluation, model: LoadedModel, ckpt: str | None, typed: dict[str, Any]
) -> Result:
    amp = None if model.dtype == torch.float32 else amp_name(model.dtype)
    task.settings |= {"kind": model.file.kind, "ckpt": ckpt and model.file.path, "amp": amp}
    task.settings |= {"step": model.file.step, "state": model.state}
    task.identity = [tokenizer_id(x.network) for x in (model, model.tokenizer) if x]
    if model.generates:
        task.sampling = read_options(model, {**model.kind.score_options, **typed})
    scores: Scores = {}
    for score in scores_of(model):
        scores |= score(model, task)
    return finished(task, scores)


def evaluate(parser: flags.Parser, args: Namespace, option_flags: Sequence[str]) -> list[Result]:
    """A result for each --ckpt. The work is saved until the last one is finished."""
    reading = DataSpec(**{x: getattr(args, x) for x in ("size", "channels", *READING_FLAGS)})
    with ExitStack() as unfinished, eval_context(args.device):
        if args.samples:
            refuse_unused(parser, args, option_flags, None)
            task = new_evaluation(args, reading, unfinished)
            task.settings["kind"] = "clips" if args.frames else "images"
            return [finished(task, two_sets(task, args.samples, args.paired))]

        paths = list(dict.fromkeys(args.ckpt or [None]))
        for path in paths[1:]:  # a mistake in the last file should not wait for the others' scores
            with redirect_stdout(io.StringIO()):
                model = open_models(vars(args) | {"ckpt": path}, torch.device("cpu"), decode=False)
            scores_of(model)
            refuse_unused(parser, args, option_flags, model)

        results: list[Result] = []
        size = args.size
        for path in paths:
            model = open_models(vars(args) | {"ckpt": path}, args.device, decode=False)
            refuse_unused(parser, args, option_flags, model)
            # A table has one protocol, the first model's.
            if model.is_tokenizer:
                if size and size != tuple(model.network.config.size):
                    model = model.rebuilt(size=size)
                model = adapt_to_data(model, args.path, ReadOptions.of(args), size, args.old_relu)
                size = tuple(model.network.config.size)
            if not results:
                first = model.pixels
                reading = reading.updated(
                    crop=args.crop or first.crop, raw_pixels=bool(first.raw_pixels) or None
                )
            task = new_evaluation(args, reading, unfinished)
            results.append(score_model(task, model, path, parser.typed()))
        return results


def table(results: list[Result]) -> str:
    """A row for each score, and a column for each model. Settings that differ get rows too."""
    columns = [{name: f"{x:.5g}" for name, x in scores.items()} for scores, _ in results]
    for name in ("step", "size", "crop", "frames", "ckpt"):
        values = [str(settings.get(name, "-")) for _, settings in results]
        if len(set(values)) > 1:
            columns = [{name: value} | column for value, column in zip(values, columns)]
    names = list(dict.fromkeys(name for column in columns for name in column))
    cells = [names, *([column.get(name, "-") for name in names] for column in columns)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in cells]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded))


def make_parser() -> tuple[flags.Parser, list[str]]:
    """The parser, and the names of the sampling options."""
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("what to score").add_argument
    add("path", metavar="DATA", help="the real data: any dataset that training takes")
    add("samples", nargs="?", metavar="SAMPLES", help="images or videos, in place of a model")
    add("--paired", action="store_true", help="SAMPLES are reconstructions, named as in DATA")
    add_model_flags(parser, several=True)

    title = "networks (NAME=FILE reads local weights; a timm NAME@96 runs at 96 px)"
    add = parser.add_argument_group(title).add_argument
    add(
        "--features",
        metavar="NAME",
        help="for FID: none, inception, i3d=FILE or a timm name (default: inception)",
    )
    add(
        "--perceptual",
        metavar="NAME",
        help="none, lpips or a timm name (default: as --features, but lpips for inception and i3d)",
    )

    add = parser.add_argument_group("the real data").add_argument
    add("--n_real", type=flags.positive, help="use this many samples, evenly spaced (default: all)")
    add("--channels", type=int, choices=(1, 3, 4), help="with SAMPLES: grey, RGB (default) or RGBA")
    add(
        "--crop",
        choices=("center", "pad", "adm"),
        help="adm is as in ADM's evaluator (default: the model's own, or center)",
    )
    add(
        "--resample",
        choices=media.FILTERS,
        help="the resize filter (default: bilinear for reconstructions, lanczos for generators)",
    )
    add(
        "--frames",
        type=flags.positive,
        help="frames in a clip; with it, SAMPLES are videos (default: as in training)",
    )
    add(
        "--frame_stride",
        type=flags.positive,
        help="video: take every nth frame (default: as in training)",
    )
    parser.add_data_flags(video=True)

    add = parser.add_argument_group("the samples").add_argument
    add(
        "--n_sample",
        type=flags.samples,
        help="how many (default: 50,000 images, 2,048 clips, or all of SAMPLES)",
    )
    add("--seed", type=flags.natural, default=0, help="another number gives other samples")
    flags.add_match_flag(add)
    parser.add_launch_flags(batch=None)
    add_kinds_early()
    return parser, add_option_flags(parser)


@command
def main() -> None:
    parser, option_flags = make_parser()
    upstream.translate(parser, "evaluate")
    args = parser.parse_intermixed_args()
    if bool(args.ckpt or args.top or args.bottom) == bool(args.samples):
        raise UserError(
            "give one thing to score: --ckpt FILE, a second path after DATA, or --top and --bottom "
            "with their --vqvae (see evaluate.py --help)"
        )
    args.device, args.workers = join(args)
    results = evaluate(parser, args, option_flags)

    notice(table(results))
    records = [
        {name: float(f"{x:.7g}") if math.isfinite(x) else None for name, x in scores.items()}
        | {"settings": settings}
        for scores, settings in results
    ]  # JSON has no NaN
    notice(json.dumps(records if len(records) > 1 else records[0]))


if __name__ == "__main__":
    main()
