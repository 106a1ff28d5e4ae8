"""Score a model, or a set of images or videos, against real data: FID, KID, PSNR, LPIPS and more.

Under torchrun the ranks share the work. The last line printed is JSON: the scores, and under
"settings" everything that they depend on. If it is stopped, the same command resumes.

Examples:
  python evaluate.py --ckpt GAN_OR_TOKENIZER.pt photos.zip
  python evaluate.py --ckpt A.pt --ckpt B.pt photos.zip
  python evaluate.py --ckpt DIFFUSION.pt photos.zip --guidance 1,1.5,2
  python evaluate.py --vqvae VQVAE.pt --top TOP.pt --bottom BOTTOM.pt photos.zip
  python evaluate.py --ckpt TOP.pt photos_codes
  python evaluate.py photos.zip samples/
  python evaluate.py VIRTUAL_imagenet256_labeled.npz samples.npz
  python evaluate.py photos.zip --save_stats photos.npz
  python evaluate.py videos/ samples/ --frames 16 --features i3d=i3d_pretrained_400.pt
"""

import io
import itertools
import json
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import torch

import distributed as dist
import media
from cli import flags, outputs, upstream
from cli.console import notice
from cli.launch import add_kinds_early, join
from cli.model_flags import add_model_flags, add_option_flags, open_models, read_options
from cli.models import LoadedModel
from cli.script import command
from errors import UserError
from metrics.evaluation import Evaluation, save_statistics, two_sets
from metrics.models import scores_of, trial_sample
from metrics.report import Result, differing, plot_sweep, table
from metrics.scorer import Scores
from model.precision import amp_name, eval_context
from model.spec import DataSpec
from model.tokenizer import tokenizer_id
from sampling.inputs import adapt_to_data
from sources.options import ReadOptions

READING_FLAGS = ("crop", "resample", "frames", "frame_stride")


def refuse_unused(
    parser: flags.Parser, args: Namespace, option_flags: Sequence[str], model: LoadedModel | None
) -> None:
    networks = [name for name in ("features", "perceptual") if getattr(args, name) != "none"]
    perceptual = set(networks) - {"features"}
    if not (model and model.spec.source_size):
        parser.refuse(["source"], "here: only a model with a source image takes one")
    if model is None:
        if args.paired:
            parser.refuse(["n_sample"], "with --paired, where --n_real limits the pairs")
        else:
            parser.refuse(perceptual, "without --paired: it compares an image with its original")
        if not args.frames:
            parser.refuse(["frame_stride", "fps"], "without --frames")
        of_models = "seed state old_relu tokenizer config text_encoder amp compile match_classes"
        parser.refuse([*option_flags, *of_models.split()], f"to {args.samples or args.save_stats}")
        return

    unused = {"paired", "channels", *option_flags}
    if model.generates and not model.is_tokenizer:
        unused |= {"frames", "frame_stride", "fps"}
        unused -= model.options.keys()
        if "path_length" not in model.kind.scores and not model.spec.source_size:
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
    return Result(scores, {name: value for name, value in settings.items() if value is not None})


def sweep(model: LoadedModel, typed: Mapping[str, object]) -> list[dict[str, object]]:
    """The sampling options of each column: every combination of the typed lists."""
    lists: dict[str, Sequence[object]] = {k: [x] for k, x in model.kind.score_options.items()}
    for name, default in model.options.items():
        if isinstance(text := typed.get(name), str) and not name.endswith("prompt"):
            lists[name] = text.split("/" if isinstance(default, tuple | list) else ",")
        elif name in typed:
            lists[name] = [text]
    return [read_options(model, dict(zip(lists, x))) for x in itertools.product(*lists.values())]


def score_model(
    task: Evaluation, model: LoadedModel, ckpt: str | None, typed: Mapping[str, object]
) -> Iterator[Result]:
    amp = None if model.dtype == torch.float32 else amp_name(model.dtype)
    task.settings |= {"kind": model.file.kind, "ckpt": ckpt and model.file.path, "amp": amp}
    task.settings |= {"step": model.file.step, "state": model.state}
    task.identity = [tokenizer_id(x.network) for x in (model, model.tokenizer) if x]
    columns = sweep(model, typed) if model.generates else [{}]
    for options in columns[1:]:  # a mistake in the last should not wait for the others' scores
        trial_sample(model, options)
    for task.sampling in columns:
        scores: Scores = {}
        for score in scores_of(model):
            scores |= score(model, task)
        yield finished(task, scores)


def evaluate(parser: flags.Parser, args: Namespace, option_flags: Sequence[str]) -> list[Result]:
    """A result for each --ckpt and sampling option. All work is saved until the last is done."""
    reading = DataSpec(**{x: getattr(args, x) for x in ("size", "channels", *READING_FLAGS)})
    with ExitStack() as unfinished, eval_context(args.device):
        if args.save_stats:
            refuse_unused(parser, args, option_flags, None)
            parser.refuse(["frames", "paired", "n_sample"], "to a reference batch")
            with outputs.writing(args.save_stats, [args.path], args.overwrite) as output:
                task = new_evaluation(args, reading, unfinished)
                save_statistics(task, output.path if dist.is_primary() else None)
            return []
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
            results += score_model(task, model, path, parser.typed())
        return results


@dist.primary_only
def save_plot(results: Sequence[Result], swept: Sequence[str]) -> None:
    numbered = (f"{swept[0]}{f'-{n}' if n > 1 else ''}.png" for n in itertools.count(1))
    out = Path(next(itertools.filterfalse(os.path.exists, numbered)))
    try:
        plot_sweep(results, swept, out)
        notice(f"Wrote {out}")
    except (ImportError, OSError) as error:  # the scores must still be printed
        notice(f"There is no plot ({error}). It needs matplotlib, and a writable folder.")


def make_parser() -> tuple[flags.Parser, list[str]]:
    """The parser, and the names of the sampling options."""
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("what to score").add_argument
    add("path", metavar="DATA", help="the real data: any dataset that training takes")
    add("samples", nargs="?", metavar="SAMPLES", help="images or videos, in place of a model")
    add("--paired", action="store_true", help="SAMPLES are reconstructions, named as in DATA")
    add("--save_stats", metavar="FILE", help="write DATA's reference batch for ADM's evaluator")
    outputs.add_flag(parser)
    add_model_flags(parser, several=True)

    title = "networks (NAME=FILE reads local weights; a timm NAME@96 runs at 96 px)"
    add = parser.add_argument_group(title).add_argument
    add(
        "--features",
        metavar="NAME",
        help="for FID: none, inception, i3d=FILE, or a timm or hub name (default: inception)",
    )
    add(
        "--perceptual",
        metavar="NAME",
        help="none, lpips or a timm name (default: a timm --features, or else lpips)",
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
    parser.add_data_flags(video=True, source=True)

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
    if sum(map(bool, (args.ckpt or args.top or args.bottom, args.samples, args.save_stats))) != 1:
        raise UserError(
            "give one thing to score: --ckpt FILE, a second path after DATA, or --top and --bottom "
            "with their --vqvae (see evaluate.py --help)"
        )
    args.device, args.workers = join(args)
    results = evaluate(parser, args, option_flags)

    if args.save_stats:
        notice(f"Wrote {args.save_stats}")
        return

    swept = [name for name in differing(results, option_flags) if name in parser.typed()]
    notice(table(results, swept))
    if swept:
        save_plot(results, swept)
    records = [result.record() for result in results]
    notice(json.dumps(records if len(records) > 1 else records[0]))


if __name__ == "__main__":
    main()
