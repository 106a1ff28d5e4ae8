"""Score a model, or a set of images or videos, against real data: FID, KID, PSNR, LPIPS and more.

Under torchrun the ranks share the work. The last line printed is JSON: the scores, and under
"settings" everything that they depend on.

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
from metrics.generator import PATH_STEP, bits_per_code, labels_like, path_length, renumber
from metrics.inputs import first_size, limited, stride_of_samples
from metrics.pairs import paired
from metrics.scorer import FID_IMAGES, FVD_CLIPS, Scorer, Scores
from metrics.scores import score_name
from model.stylegan2 import Generator
from model.tokenizer import Tokenizer, codes_of
from runtime.evaluation import EvalContext, check_readable, eval_context
from sampling.flags import (
    GENERATE_FLAGS,
    add_generate_flags,
    add_model_flags,
    generate_options,
    open_models,
)
from training import flags

Result = tuple[Scores, dict[str, Any]]  # the scores, and the settings that they depend on

GENERATOR_FLAGS = ["seed", *GENERATE_FLAGS]
READING = {"crop": "center", "resample": "lanczos", "frames": None, "frame_stride": None}


def reading(args: Namespace, **defaults: Any) -> dict[str, Any]:
    """How to read the data: as the flags say, or else as in `defaults`, or else as in READING."""
    return READING | defaults | {name: x for name in READING if (x := getattr(args, name))}


def open_data(path: str, how: dict[str, Any], labels: bool = False) -> Any:
    options = {name: how[name] for name in ("size", "channels", "crop", "resample")}
    if not how["frames"]:
        images = Pictures(path, **options, labels=None if labels else False)
        check_readable(images)
        return images
    options |= {"frames": how["frames"], "stride": how["frame_stride"] or 1}
    clips = Clips(path, **options, labels=labels, together=True)
    for note in clips.notes:
        training.notice(note)
    return clips


def make_scorer(args: Namespace, data: Any, **options: Any) -> Scorer:
    work = {"device": args.device, "batch": args.batch, "workers": args.workers}
    return Scorer(limited(data, args.n_real), args.features, **work, **options)


def score_two_sets(args: Namespace) -> Result:
    size = args.size or first_size(args.samples, video=bool(args.frames))
    if not args.size:
        training.notice(
            f"Both sets are resized to {media.format_size(size)}, the size of the first sample. "
            "--size sets another."
        )
    how = reading(args, size=size, channels=args.channels or 3)
    stride = args.frames and stride_of_samples(args.samples, args.frames, args.frame_stride or 1)
    real, fake = open_data(args.path, how), open_data(args.samples, how | {"frame_stride": stride})
    if not args.paired:
        scorer, fake = make_scorer(args, real, generative=True), limited(fake, args.n_sample)
        scores = scorer.samples(len(fake), scorer.work.images(fake, "features of the samples"))
        return scores, how | scorer.settings()

    real, fake = (limited(x, args.n_real) for x in paired(real, fake, (args.frames or 1) > 1))
    scorer = make_scorer(args, real, perceptual=args.perceptual)
    reconstructions = scorer.reconstructions()
    for _, pair in scorer.work.read(StackDataset(real, fake), "pairs"):
        original, out = (x if args.frames else x[0] for x in pair)  # images come with labels
        reconstructions.add(out, original)
    return reconstructions.finish(), how | scorer.settings()


def score_tokenizer(args: Namespace, model: LoadedModel) -> Result:
    config, trained = model.network.config, model.file["flags"]
    clip = {x: trained.get(x, 1) for x in ("frames", "frame_stride") if model.network.video}
    how = reading(args, size=config.size, channels=config.channels, **model.fitting, **clip)
    scorer = make_scorer(args, open_data(args.path, how), perceptual=args.perceptual)
    scores = scorer.tokenizer(model.network)
    return scores, how | scorer.settings() | {"old_relu": getattr(config, "old_relu", None)}


def score_generator(args: Namespace, model: LoadedModel) -> Result:
    is_gan = isinstance(model.network, Generator)
    noise: dict[str, Any] = {"noise": "random"} if is_gan else {}  # as in published FIDs
    options = generate_options(args, model) | noise
    generate = partial(model.generate, **options)

    _, channels, *frames, height, width = generate([0], model.usual_labels([0])).shape
    count = args.n_sample or (FVD_CLIPS if frames else FID_IMAGES)
    seeds = range(args.seed * count, (args.seed + 1) * count)
    if seeds.stop > 2**32:
        raise UserError(
            f"--seed {args.seed} and --n_sample {count} pass the last seed, 2^32. Lower --seed."
        )
    stride = (model.codes_from or {}).get("frame_stride", 1)
    clip = {"frames": frames[0], "frame_stride": stride} if frames else {}
    how = reading(args, size=(height, width), channels=channels, **model.fitting, **clip)
    data = open_data(args.path, how, labels=bool(model.classes))
    if (labels := labels_like(data, model.classes, count)) is None:
        labels = model.usual_labels(seeds)
    perceptual = args.perceptual if is_gan else "none"
    scorer = make_scorer(args, data, generative=True, perceptual=perceptual)
    scores = scorer.generated(generate, seeds, labels)
    settings = how | options | {"seed": args.seed} | scorer.settings()

    if scorer.distance:
        scores[score_name("ppl", scorer.distance.name)] = path_length(
            model.network, seeds, labels, options["truncation"], scorer.distance, scorer.work
        )
        settings["ppl"] = {"space": "w", "sampling": "end", "step": PATH_STEP, "crop": False}
    if tokenizer := model.tokenizer:
        scores |= (
            likelihood(model, tokenizer.network, scorer) if hasattr(model.network, "nats") else {}
        )
        settings[tokenizer.file["kind"]] = tokenizer.file["path"]
        settings["old_relu"] = getattr(tokenizer.network.config, "old_relu", None)
    return scores, settings


def likelihood(model: LoadedModel, tokenizer: Tokenizer, scorer: Scorer) -> Scores:
    """The bits per code of a generator of codes, on the encoded data."""
    data = scorer.data
    if model.classes and not data.classes:
        training.notice("There are no bits per code, since this model needs each sample's label")
        return {}

    def encode(indices: list[int], images: torch.Tensor) -> Any:
        labels = torch.tensor([data.label(index) for index in indices], device=images.device)
        return codes_of(tokenizer, images), renumber(labels, data, model.classes)

    bits, _ = bits_per_code(model.network, (encode(*x) for x in scorer.work.images(data, "codes")))
    return {f"{level}_bits_per_code": x for level, x in bits.items()}


def score_prior(args: Namespace, model: LoadedModel) -> Result:
    """A single PixelSNAIL generates no images, so it is scored on a dataset of codes."""
    config, path = model.network.config, model.file["path"]
    data, _ = open_codes(args.path, None, None if model.classes else False, config.n_embed)
    if model.classes and not data.classes:
        raise UserError(
            f"{path} is conditional, and {args.path} has no labels. Extract it from class folders."
        )
    check_codes(f"{path} was trained on", model.codes_from, data.tokenizer)
    if (data.grids[config.hier], data.n_embed) != (config.grid, config.n_embed):
        raise UserError(
            f"the codes in {args.path} do not fit {path}. Extract them with its own VQ-VAE."
        )
    work = EvalContext(args.device, args.batch or 16, args.workers)
    batches = (
        (dict(zip(data.grids, batch)), renumber(batch[-1], data, model.classes))
        for _, batch in work.read(limited(data, args.n_real), "codes")
    )
    bits, count = bits_per_code(model.network, batches)
    settings = {name: getattr(config, name) for name in ("hier", "n_embed", "grid")}
    return {"bits_per_code": bits.get(config.hier, math.nan)}, settings | {"n_real": count}


def choose(parser: flags.Parser, args: Namespace, model: Any) -> Callable[[], Result]:
    """Picks the function that scores `model`, and refuses the flags that it would ignore."""
    networks = [x for x in ("features", "perceptual") if getattr(args, x) != "none"]
    perceptual = ["perceptual"] if "perceptual" in networks else []
    if model is None:
        if args.paired:
            parser.refuse(["n_sample"], "with --paired, where --n_real limits the pairs")
        else:
            parser.refuse(perceptual, "without --paired: it compares an image with its original")
        parser.refuse([] if args.frames else ["frame_stride"], "without --frames")
        unused = [*GENERATOR_FLAGS, "state", "old_relu", "tokenizer"]
        parser.refuse(unused, f"to the samples in {args.samples}")
        return partial(score_two_sets, args)

    if isinstance(model.network, Tokenizer):
        score, unused = score_tokenizer, [*GENERATOR_FLAGS, "n_sample"]
    elif hasattr(model.network, "generate"):
        no_ppl = [] if isinstance(model.network, Generator) else perceptual
        score, unused = score_generator, ["frames", "frame_stride", *no_ppl]
    elif model.file["kind"] == "pixelsnail":
        score, unused = score_prior, [*GENERATOR_FLAGS, "n_sample", *READING, *networks]
    else:
        raise UserError(f"{model} is no Tokenizer, and has no `generate`. See docs/editing.md.")
    parser.refuse([*unused, "paired", "channels"], f"to {model}")
    return partial(score, args, model)


def evaluate(parser: flags.Parser, args: Namespace) -> Result:
    model = open_models(args, args.device)
    with eval_context(args.device):
        scores, settings = choose(parser, args, model)()
    settings = {
        "kind": model.file["kind"] if model else "clips" if args.frames else "images",
        "data": args.path,
        **{name: getattr(args, name) for name in ("samples", "ckpt", "top", "bottom")},
        **({"step": model.file.get("step"), "state": model.state} if model else {}),
        **settings,
        "device": args.device.type,
        "torch": torch.__version__,
    }
    return scores, {name: x for name, x in settings.items() if x is not None}


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("what to score").add_argument
    add("path", metavar="DATA", help="the real data: any dataset that training takes")
    add("samples", nargs="?", metavar="SAMPLES", help="images or videos, in place of a model")
    add("--paired", action="store_true", help="SAMPLES are reconstructions, named as in DATA")
    add_model_flags(parser)

    title = "networks (NAME=FILE reads local weights; a timm NAME@96 runs at 96 px)"
    add = parser.add_argument_group(title).add_argument
    add(
        "--features",
        metavar="NAME",
        help="for FID: none, inception, i3d=FILE or a timm name (default: inception if available)",
    )
    add(
        "--perceptual",
        metavar="NAME",
        help="none, lpips or a timm name (default: as --features, but lpips for inception and i3d)",
    )

    add = parser.add_argument_group("the real data (default: read as in training)").add_argument
    add("--n_real", type=flags.positive, help="use this many samples, evenly spaced (default: all)")
    add("--channels", type=int, choices=(1, 3, 4), help="with SAMPLES: grey, RGB (default) or RGBA")
    add("--crop", choices=("center", "pad"), help="how to reach the aspect ratio of --size")
    add("--resample", choices=media.FILTERS, help="the resize filter")
    add("--frames", type=flags.positive, help="frames in a clip; it makes SAMPLES count as videos")
    add("--frame_stride", type=flags.positive, help="video: take every nth frame")

    add = parser.add_argument_group("the samples").add_argument
    add(
        "--n_sample",
        type=flags.samples,
        help="how many (default: 50,000 images, 2,048 clips, or all of SAMPLES)",
    )
    add("--seed", type=flags.natural, default=0, help="another number gives other samples")
    add_generate_flags(parser)
    parser.add_launch_flags(batch=None)
    return parser


@training.command
def main() -> None:
    parser = make_parser()
    upstream.translate(parser, "evaluate")
    args = parser.parse_intermixed_args()
    if bool(args.ckpt or args.top or args.bottom) == bool(args.samples):
        raise UserError(
            "give one thing to score: --ckpt FILE, a second path after DATA, or --top and --bottom "
            "with their --vqvae (see evaluate.py --help)"
        )
    args.device = training.join(args)
    scores, settings = evaluate(parser, args)

    width = max(map(len, scores))
    training.notice("\n".join(f"{name:<{width}}  {score:.5g}" for name, score in scores.items()))
    # JSON has no NaN.
    numbers = {name: float(f"{x:.7g}") if math.isfinite(x) else None for name, x in scores.items()}
    training.notice(json.dumps(numbers | {"settings": settings}))


if __name__ == "__main__":
    main()
