"""Score a model, or a set of images or clips, against real data. Under torchrun the ranks share the work.

The last line printed is JSON: the scores, and under "settings" what they depend on.

Examples:
  python evaluate.py --ckpt GAN_OR_TOKENIZER.pt photos.zip
  python evaluate.py --vqvae VQVAE.pt --top TOP.pt --bottom BOTTOM.pt photos.zip
  python evaluate.py --ckpt TOP.pt photos_codes
  python evaluate.py photos.zip samples/
  python evaluate.py videos/ samples/ --frames 16 --features i3d=i3d_pretrained_400.pt
"""

import json
import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch.utils.data import StackDataset

import media
import training
import upstream
from checkpoints import LoadedModel, check_codes
from clips import Clips
from dataset import Pictures, open_codes
from errors import UserError
from metrics import Scorer
from metrics.distribution import CLIPS, named
from metrics.generator import PATH_STEP, bits_per_code, labels_like, path_length, renumber
from metrics.inputs import hinting_at_frames, limited, own_size, paired, stride_of_samples
from metrics.scorer import batch_for
from metrics.statistics import KEPT
from model import Generator, Tokenizer
from model.tokenizer import codes_of
from runtime.evaluation import EvalContext, check_readable, eval_context
from sampling.draw import Options
from sampling.models import Models
from sampling.way import add_flags, from_flags
from training import flags

__all__: list[str] = []

_Result = tuple[
    dict[str, float], dict[str, Any]
]  # the scores, and the settings that they depend on

_DRAWING = ["n_sample", "seed", *(own.name for own in fields(Options))]
_FITTING = ["crop", "resample", "frames", "frame_stride"]


def _fit(args: Namespace, **defaults: Any) -> dict[str, Any]:
    """How the data is read: as the flags say, or else as in training."""
    defaults = {
        "frames": None,
        "frame_stride": 1,
        "crop": "center",
        "resample": "lanczos",
    } | defaults
    return defaults | {name: value for name in _FITTING if (value := getattr(args, name))}


def _open(path: str, fit: dict[str, Any], labels: bool = False) -> Any:
    size, frames, stride, rest = (
        fit["size"],
        fit["frames"],
        fit["frame_stride"],
        {x: fit[x] for x in _FITTING[:2]},
    )
    if not frames:
        check_readable(
            data := Pictures(path, size, fit["channels"], **rest, labels=None if labels else False)
        )
        return data
    clips = Clips(
        path,
        size,
        fit["channels"],
        **rest,
        frames=frames,
        stride=stride,
        together=True,
        labels=labels,
    )
    for note in clips.notes:
        training.notice(note)
    return clips


def _scorer(
    args: Namespace, data: Any, fit: dict[str, Any], perceptual: bool, **options: Any
) -> Scorer:
    work = {"device": args.device, "workers": args.workers}
    work["batch"] = args.batch or batch_for(*fit["size"], fit["frames"] or 1)
    networks = {"features": args.features, "perceptual": args.perceptual if perceptual else "none"}
    return Scorer(data=limited(data, args.n_real), **networks, **work, **options)


def _two_sets(args: Namespace) -> _Result:
    if not (size := args.size):
        size = own_size(args.samples, moving=bool(args.frames))
        training.notice(
            f"Both sets are fitted to {media.format_size(size)}, the first sample's. --size sets another."
        )
    fit = _fit(args, size=size, channels=args.channels or 3)
    stride = (
        stride_of_samples(args.samples, fit["frames"], fit["frame_stride"]) if fit["frames"] else 1
    )
    real, fake = _open(args.path, fit), _open(args.samples, fit | {"frame_stride": stride})
    if not args.paired:
        scorer, chosen = (
            _scorer(args, real, fit, perceptual=False, generative=True),
            limited(fake, args.n_sample),
        )
        scores = scorer.samples(len(chosen), scorer.work.images(chosen, "features of the samples"))
        return scores, fit | scorer.settings()

    real, fake = paired(real, fake, windows=(args.frames or 1) > 1)
    scorer = _scorer(args, real, fit, perceptual=True)
    tally = scorer.reconstructions()
    for _indices, pair in scorer.work.read(limited(StackDataset(real, fake), args.n_real), "pairs"):
        original, made = (x if args.frames else x[0] for x in pair)  # images come with labels
        tally.add(made, original)
    return tally.finish(), fit | scorer.settings()


def _tokenizer(args: Namespace, model: LoadedModel) -> _Result:
    config, trained = model.network.config, model.file["flags"]
    window = (
        {name: trained.get(name, 1) for name in ("frames", "frame_stride")}
        if model.network.video
        else {}
    )
    fit = _fit(args, size=config.size, channels=config.channels, **model.fitting, **window)
    scorer = _scorer(args, _open(args.path, fit), fit, perceptual=True)
    scores = scorer.tokenizer(model.network)
    return scores, fit | scorer.settings() | {"old_relu": getattr(config, "old_relu", None)}


def _generator(args: Namespace, model: LoadedModel) -> _Result:
    options, is_gan = from_flags(Options, args).options(model), isinstance(model.network, Generator)
    options |= {"noise": "random"} if is_gan else {}  # as published scores have it
    draw: Callable[..., torch.Tensor] = partial(model.draw, **options)

    _, channels, *frames, height, width = draw([0], model.usual_labels([0])).shape
    count = args.n_sample or (CLIPS if math.prod(frames) > 1 else KEPT)
    if (args.seed + 1) * count > 2**32:
        raise UserError(
            f"--seed {args.seed} and --n_sample {count} pass the last seed, 2^32. Give a smaller --seed."
        )
    seeds = range(args.seed * count, (args.seed + 1) * count)
    window = (
        {"frames": frames[0], "frame_stride": (model.codes_from or {}).get("frame_stride", 1)}
        if frames
        else {}
    )
    fit = _fit(args, size=(height, width), channels=channels, **model.fitting, **window)
    data = _open(args.path, fit, labels=bool(model.classes))
    if (labels := labels_like(data, model.classes, count)) is None:
        labels = model.usual_labels(seeds)
    scorer = _scorer(args, data, fit, perceptual=is_gan, generative=True)
    scores, settings = scorer.drawn(draw, seeds, labels), fit | options | {"seed": args.seed}

    if scorer.distance:
        length = path_length(
            model.network, seeds, labels, options["truncation"], scorer.distance, scorer.work
        )
        scores[named("ppl", scorer.distance.name)] = length
        settings["ppl"] = {"space": "w", "sampling": "end", "step": PATH_STEP, "crop": False}
    if model.tokenizer and hasattr(model.network, "nats"):
        if model.classes and not data.classes:
            training.notice(
                "There are no bits per code, since this model needs each sample's label"
            )
        else:
            batches = scorer.work.images(real := scorer.data, "codes")
            labelled = (
                (x, torch.tensor([*map(real.label, n)], device=args.device)) for n, x in batches
            )
            coded = (
                (codes_of(model.tokenizer.network, x), renumber(y, data, model.classes))
                for x, y in labelled
            )
            scores |= {
                f"{level}_bits_per_code": x
                for level, x in bits_per_code(model.network, coded)[0].items()
            }
    if model.tokenizer:
        path, config = model.tokenizer.file["path"], model.tokenizer.network.config
        settings |= {
            model.tokenizer.file["kind"]: path,
            "old_relu": getattr(config, "old_relu", None),
        }
    return scores, settings | scorer.settings()


def _prior(args: Namespace, model: LoadedModel) -> _Result:
    """One PixelSNAIL draws no image, so it is scored on codes."""
    config = model.network.config
    data, _ = open_codes(args.path, None, None if model.classes else False, config.n_embed)
    if model.classes and not data.classes:
        raise UserError(
            f"{args.ckpt} is conditional, and {args.path} has no labels. Extract it from class folders."
        )
    check_codes(f"{args.ckpt} learnt", model.codes_from, data.tokenizer)
    if (data.grids[config.hier], data.n_embed) != (config.grid, config.n_embed):
        raise UserError(
            f"{args.path} holds other codes than {args.ckpt} learnt. Extract them at its VQ-VAE's size."
        )
    rows = EvalContext(args.device, args.batch or 16, args.workers).read(
        limited(data, args.n_real), "codes"
    )
    coded = (
        (dict(zip(data.grids, batch)), renumber(batch[-1], data, model.classes))
        for _, batch in rows
    )
    bits, count = bits_per_code(model.network, coded)
    settings = {
        "hier": config.hier,
        "n_embed": config.n_embed,
        "grid": config.grid,
        "n_real": count,
    }
    return {"bits_per_code": bits.get(config.hier, math.nan)}, settings


def _make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("what to score").add_argument
    add("path", metavar="DATA", help="the real data: a folder, zip, LMDB or video, or `demo`")
    add(
        "samples",
        nargs="?",
        metavar="SAMPLES",
        help="images, or with --frames videos, to score in place of a model",
    )
    add(
        "--paired",
        action="store_true",
        help="SAMPLES are reconstructions of DATA, paired by name or else by order",
    )
    add_flags(parser, [Models])

    add = parser.add_argument_group(
        "networks (NAME=FILE reads local weights; a timm NAME@96 sees 96 px)"
    ).add_argument
    add(
        "--features",
        metavar="NAME",
        help="none, inception, i3d=FILE or a timm name (default: inception if at hand)",
    )
    add(
        "--perceptual",
        metavar="NAME",
        help="none, lpips or a timm name (default: as --features; lpips for inception, i3d)",
    )

    add = parser.add_argument_group("the real data").add_argument
    add("--n_real", type=flags.positive, help="use this many samples, evenly spaced (default: all)")
    add(
        "--channels",
        type=int,
        choices=(1, 3, 4),
        help="with SAMPLES: grey, RGB or RGBA (default: 3)",
    )
    add(
        "--crop",
        choices=("center", "pad"),
        help="to reach the size's shape (default: as in training, or center)",
    )
    add(
        "--resample",
        choices=media.FILTERS,
        help="the resize filter (default: as in training, or lanczos)",
    )
    add(
        "--frames",
        type=flags.positive,
        help="video: frames in each window (default: as in training; SAMPLES are images)",
    )
    add(
        "--frame_stride",
        type=flags.positive,
        help="video: take every nth frame (default: as in training)",
    )

    add = parser.add_argument_group("the samples").add_argument
    add(
        "--n_sample",
        type=flags.samples,
        help="how many (default: 50,000 images, 2,048 clips, or all of SAMPLES)",
    )
    add("--seed", type=flags.natural, default=0, help="another number gives other samples")
    add_flags(parser, [Options])
    parser.add_launch_flags(batch=None)
    return parser


@training.command
def _main() -> None:
    parser = _make_parser()
    upstream.translate(parser, "evaluate")
    args = parser.parse_intermixed_args()
    if (files := from_flags(Models, args)).given == bool(args.samples):
        raise UserError(
            "give one thing to score: --ckpt FILE, a second path after DATA, or --top and --bottom with their --vqvae "
            "(see evaluate.py --help)"
        )
    args.device = training.join(args)
    model = files.open(args.device) if files.given else None

    networks = [
        name for name in ("features", "perceptual") if getattr(args, name) != "none"
    ]  # any can do without
    perceptual, sets_only = (
        networks[-1:] if "perceptual" in networks else [],
        ["paired", "channels"],
    )
    if model is None:
        parser.refuse(
            ["n_sample"] if args.paired else [], "with --paired, where --n_real limits the pairs"
        )
        parser.refuse(
            [] if args.paired else perceptual,
            "without --paired: it compares an image with its original",
        )
        parser.refuse(
            [] if args.frames else ["frame_stride"],
            "without --frames, where each image is a sample",
        )
        idle = [*_DRAWING[1:], "state", "old_relu", "tokenizer"]
        score = partial(_two_sets, args)
    elif isinstance(model.network, Tokenizer):
        idle, score = [*_DRAWING, *sets_only], partial(_tokenizer, args, model)
    elif hasattr(model.network, "generate"):
        idle = [
            *sets_only,
            "frames",
            "frame_stride",
            *([] if isinstance(model.network, Generator) else perceptual),
        ]
        score = partial(_generator, args, model)
    elif model.file["kind"] == "pixelsnail":
        idle, score = [*_DRAWING, *_FITTING, *sets_only, *networks], partial(_prior, args, model)
    else:
        raise UserError(
            f"{model} is no Tokenizer, and has no `generate` method. See docs/editing.md."
        )
    parser.refuse(idle, f"to {model or f'the samples in {args.samples}'}")
    with eval_context(args.device), hinting_at_frames(model is None and not args.frames):
        scores, settings = score()

    width = max(map(len, scores))
    training.notice("\n".join(f"{name:<{width}}  {score:.5g}" for name, score in scores.items()))
    about = (
        {"kind": model.file["kind"], "step": model.file.get("step"), "state": model.state}
        if model
        else {}
    )
    given = {name: getattr(args, name) for name in ("samples", "ckpt", "top", "bottom")}
    settings = {
        "kind": "clips" if args.frames else "images",
        "data": args.path,
        **given,
        **about,
        **settings,
    }
    settings |= {"frame_stride": None} if not settings.get("frames") else {}
    settings |= {"device": args.device.type, "torch": torch.__version__}
    numbers = {
        name: float(f"{x:.7g}") if math.isfinite(x) else None for name, x in scores.items()
    }  # JSON has no NaN
    training.notice(
        json.dumps(
            numbers | {"settings": {name: x for name, x in settings.items() if x is not None}}
        )
    )


if __name__ == "__main__":
    _main()
