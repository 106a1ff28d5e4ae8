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
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from typing import Any

import torch

import media
import training
import upstream
from checkpoints import LoadedModel, check_codes
from clips import Clips
from dataset import Pictures, open_codes
from errors import UserError
from metrics.features import InceptionFeatures
from metrics.generator import PATH_STEP, bits_per_code, labels_like, path_length, renumber
from metrics.inputs import (
    NoImages,
    first_size,
    limited,
    read_reference,
    recorded_crop,
    stride_of_samples,
)
from metrics.pairs import paired
from metrics.scorer import FID_IMAGES, FVD_CLIPS, Scorer, Scores
from metrics.scores import moments_of_gaussian, score_name
from metrics.statistics import ScoringContext, hash_dataset
from model.stylegan2 import Generator
from model.tokenizer import Tokenizer, codes_of, digest, tokenizer_id
from runtime.evaluation import check_readable, eval_context
from sampling.flags import (
    GENERATE_FLAGS,
    add_generate_flags,
    add_model_flags,
    generate_options,
    open_models,
)
from sampling.inputs import adapt_to_data
from sources.captions import captions_of
from sources.options import ReadOptions
from training import flags
from training.nodes import check_same

Result = tuple[Scores, dict[str, Any]]  # the scores, and the settings that they depend on

GENERATOR_FLAGS = ["seed", *GENERATE_FLAGS]
READING_FLAGS = ["crop", "resample", "frames", "frame_stride"]
# Real images are resized alike for all models, so that their scores can be compared.
# These are the training scripts' default filters.
RECONSTRUCTION_FILTER, GENERATION_FILTER = "bilinear", "lanczos"


def reading(args: Namespace, model: LoadedModel | None, **defaults: Any) -> dict[str, Any]:
    """How to read the data: as the flags say, or else as in `defaults`, or else as in training."""
    trained = (model.tokenizer or model).file.get("flags", {}) if model else {}
    crop = model.fitting["crop"] if model else "center"
    how = {"crop": crop, "frames": None, "frame_stride": None} | defaults
    how |= {name: x for name in READING_FLAGS if (x := getattr(args, name))}
    return how | {"options": ReadOptions.of(args, trained)}


def open_data(path: str, how: dict[str, Any], labels: bool = False) -> Any:
    """Opens images, or clips if `how` has frames. For clips it notes their frame rate in `how`."""
    options = {name: how[name] for name in ("size", "channels", "crop", "resample", "options")}
    if how["frames"]:
        options |= {"frames": how["frames"], "stride": how["frame_stride"] or 1}
        data: Any = Clips(path, **options, labels=labels, together=True)
        how["options"] = how["options"]._replace(fps=data.frame_rate)
        for note in data.notes:
            training.notice(note)
    else:
        data = Pictures(path, **options, labels=None if labels else False)
        check_readable(data)
    check_same({path: data, "the size of the samples": how["size"]})
    return data


def make_scorer(args: Namespace, data: Any, **options: Any) -> Scorer:
    work = {"device": args.device, "batch": args.batch, "workers": args.workers}
    return Scorer(limited(data, args.n_real), args.features, **work, **options)


def generation_scorer(
    args: Namespace, how: dict[str, Any], labels: bool = False, perceptual: str | None = "none"
) -> Scorer:
    """A scorer for generated samples, which takes DATA's own FID statistics if it has them."""
    if (reference := read_reference(args.path)) is None:
        data = open_data(args.path, how, labels)
        return make_scorer(args, data, generative=True, perceptual=perceptual)

    # As in ADM's evaluator, the file's images keep their size and its labels are not used.
    data = NoImages()
    if reference.has_images:
        data = open_data(args.path, how | {"size": first_size(args.path, False, how["options"])})
    scorer = make_scorer(args, data, generative=True, perceptual=perceptual)
    if isinstance(scorer.features, InceptionFeatures):
        scorer.reference = moments_of_gaussian(reference.mean, reference.covariance, FID_IMAGES)
        how["reference_statistics"] = digest([reference.mean, reference.covariance])
        check_same({f"the statistics in {args.path}": how["reference_statistics"]})
        training.notice(f"FID uses the statistics in {args.path}, and the other scores its images.")
    elif reference.has_images:
        training.notice(f"The statistics in {args.path} are Inception's, so its images are used.")
    else:
        raise UserError(f"{args.path} holds only Inception statistics. Give --features inception.")
    return scorer


def make_resumable(work: ScoringContext, args: Namespace, *settings: Any) -> None:
    """From now on, finished batches are saved. A rerun with the same `settings` reuses them."""
    work.stack, work.job = args.unfinished, (args.identity, settings)
    work.files = [file for file in (__file__, args.kinds_file) if file]


def score_two_sets(args: Namespace) -> Result:
    resample = RECONSTRUCTION_FILTER if args.paired else GENERATION_FILTER
    crop = recorded_crop(args.samples, ReadOptions.of(args))
    how = reading(args, None, channels=args.channels or 3, crop=crop, resample=resample)
    how["size"] = args.size or first_size(args.samples, bool(args.frames), how["options"])
    if not args.size:
        training.notice(
            f"Images are resized to {media.format_size(how['size'])}, the size of the first "
            "sample. --size sets another."
        )
    if args.paired:
        real, fake = open_data(args.path, how), open_samples(args, how)
        real, fake = paired(real, fake, (args.frames or 1) > 1, how["options"])
        scorer = make_scorer(args, real, perceptual=args.perceptual)
    else:
        scorer = generation_scorer(args, how)
        fake = open_samples(args, how)
    fake = limited(fake, args.n_real if args.paired else args.n_sample)
    how["samples_hash"] = hash_dataset(fake, scorer.work)
    make_resumable(scorer.work, args, how, scorer.settings())
    if args.paired:
        return scorer.pairs(fake), how | scorer.settings()
    scores = scorer.samples(len(fake), scorer.work.images(fake, "features of the samples"))
    return scores, how | scorer.settings()


def open_samples(args: Namespace, how: dict[str, Any]) -> Any:
    stride = args.frame_stride
    if stride:
        stride = stride_of_samples(args.samples, args.frames, stride, how["options"])
    return open_data(args.samples, how | {"frame_stride": stride})


def score_tokenizer(args: Namespace, model: LoadedModel) -> Result:
    model = adapt_to_data(model, args.path, args)
    config, trained = model.network.config, model.file["flags"]
    clip = {x: trained.get(x, 1) for x in ("frames", "frame_stride") if model.network.video}
    shape = {"size": config.size, "channels": config.channels, **clip}
    how = reading(args, model, **shape, resample=RECONSTRUCTION_FILTER)
    scorer = make_scorer(args, open_data(args.path, how), perceptual=args.perceptual)
    settings = how | {"old_relu": getattr(config, "old_relu", None)}
    make_resumable(scorer.work, args, settings, scorer.settings())
    return scorer.tokenizer(model.network), settings | scorer.settings()


def caption_tokens(model: LoadedModel, data: Any, indices: list[int]) -> torch.Tensor:
    return model.network.text_encoder.tokens(captions_of(data, indices))


def score_generator(args: Namespace, model: LoadedModel) -> Result:
    is_gan = isinstance(model.network, Generator)
    noise: dict[str, Any] = {"noise": "random"} if is_gan else {}  # as in published FIDs
    options = generate_options(args, model) | noise
    generate: Callable[..., torch.Tensor] = partial(model.generate, **options)

    if model.takes_text and read_reference(args.path):
        raise UserError(f"{model} takes text, and {args.path} has none. Give captioned data.")
    probe = (
        model.network.text_encoder.tokens(["a"]) if model.takes_text else model.usual_labels([0])
    )
    _, channels, *frames, height, width = generate([0], probe).shape
    count = args.n_sample or (FVD_CLIPS if frames else FID_IMAGES)
    seeds = range(args.seed * count, (args.seed + 1) * count)
    if seeds.stop > 2**32:
        raise UserError(
            f"--seed {args.seed} and --n_sample {count} pass the last seed, 2^32. Lower --seed."
        )
    stride = (model.codes_from or {}).get("frame_stride", 1)
    clip = {"frames": frames[0], "frame_stride": stride} if frames else {}
    shape = {"size": (height, width), "channels": channels, **clip}
    how = reading(args, model, **shape, resample=GENERATION_FILTER)
    perceptual = args.perceptual if is_gan else "none"
    scorer = generation_scorer(args, how, bool(model.classes), perceptual)
    labels: torch.Tensor | None
    if model.takes_text:
        evenly = [n * len(scorer.data) // count for n in range(count)]
        labels = caption_tokens(model, scorer.data, evenly)
    elif (labels := labels_like(scorer.data, model.classes, count)) is None:
        labels = model.usual_labels(seeds)
    settings = how | options | {"seed": args.seed}
    make_resumable(scorer.work, args, settings, scorer.settings(), digest([labels]))
    scores = scorer.generated(generate, seeds, labels)
    settings |= scorer.settings()

    if scorer.distance:
        scores[score_name("ppl", scorer.distance.name)] = path_length(
            model.network, seeds, labels, options["truncation"], scorer.distance, scorer.work
        )
        settings["ppl"] = {"space": "w", "sampling": "end", "step": PATH_STEP, "crop": False}
    if tokenizer := model.tokenizer:
        if hasattr(model.network, "nats") and not read_reference(args.path):
            scores |= likelihood(args, model, how, scorer.work)
        settings[tokenizer.file["kind"]] = tokenizer.file["path"]
        settings["old_relu"] = getattr(tokenizer.network.config, "old_relu", None)
    return scores, settings


def likelihood(args: Namespace, model: Any, how: dict[str, Any], work: ScoringContext) -> Scores:
    """The bits per code of a generator of codes, on data that is encoded as for its training."""
    how = how | {"resample": args.resample or model.fitting["resample"]}
    data = limited(open_data(args.path, how, bool(model.classes)), args.n_real)
    if model.classes and not data.classes:
        training.notice("There are no bits per code, since this model needs each sample's label")
        return {}

    def encode(batch: tuple[list[int], torch.Tensor]) -> Any:
        indices, images = batch
        codes = codes_of(model.tokenizer.network, images)
        if model.takes_text:
            return codes, caption_tokens(model, data, indices).to(images.device)
        labels = torch.tensor([data.label(index) for index in indices], device=images.device)
        return codes, renumber(labels, data, model.classes)

    batches = ((batch[0], batch) for batch in work.images(data, "codes"))
    bits, _ = bits_per_code(model.network, batches, encode, work)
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
    check_same({args.path: data})

    def encode(batch: list[torch.Tensor]) -> Any:
        return dict(zip(data.grids, batch)), renumber(batch[-1], data, model.classes)

    work = ScoringContext(args.device, args.batch or 16, args.workers)
    batches = work.read(limited(data, args.n_real), "codes")
    bits, count = bits_per_code(model.network, batches, encode, work)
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
        parser.refuse([] if args.frames else ["frame_stride", "fps"], "without --frames")
        unused = [*GENERATOR_FLAGS, "state", "old_relu", "tokenizer", "config"]
        parser.refuse(unused, f"to the samples in {args.samples}")
        return partial(score_two_sets, args)

    if isinstance(model.network, Tokenizer):
        score, unused = score_tokenizer, [*GENERATOR_FLAGS, "n_sample"]
    elif hasattr(model.network, "generate"):
        no_ppl = [] if isinstance(model.network, Generator) else perceptual
        score, unused = score_generator, ["frames", "frame_stride", "fps", *no_ppl]
    elif model.file["kind"] == "pixelsnail":
        pixels = [*READING_FLAGS, *ReadOptions._fields, *networks]
        score, unused = score_prior, [*GENERATOR_FLAGS, "n_sample", *pixels]
    else:
        raise UserError(f"{model} is no Tokenizer, and has no `generate`. See docs/editing.md.")
    parser.refuse([*unused, "paired", "channels"], f"to {model}")
    return partial(score, args, model)


def evaluate_one(parser: flags.Parser, args: Namespace) -> Result:
    model = open_models(args, args.device)
    networks = [x.network for x in (model, model and model.tokenizer) if x]
    check_same(dict(zip(("the model", "the tokenizer"), networks)))
    settings = {
        "kind": model.file["kind"] if model else "clips" if args.frames else "images",
        "data": args.path,
        **{name: getattr(args, name) for name in ("samples", "ckpt", "top", "bottom", "config")},
        **({"step": model.file.get("step"), "state": model.state} if model else {}),
        "amp": model and model.amp,
        "device": args.device.type,
        "torch": str(torch.__version__),
    }
    args.identity = repr((settings, args.old_relu, [tokenizer_id(x) for x in networks]))
    with eval_context(args.device):
        scores, used = choose(parser, args, model)()
    options = used.pop("options", ReadOptions())._asdict()
    return scores, {name: x for name, x in (settings | used | options).items() if x is not None}


def evaluate(parser: flags.Parser, args: Namespace) -> list[Result]:
    """A result for each --ckpt. The work is saved until the last one is finished."""
    with ExitStack() as args.unfinished:
        each = [Namespace(**vars(args) | {"ckpt": x}) for x in dict.fromkeys(args.ckpt or [None])]
        for own in each[1:]:  # a mistake in the last file should not wait for the others' scores
            with redirect_stdout(io.StringIO()):
                choose(parser, own, open_models(own, torch.device("cpu")))
        return [evaluate_one(parser, own) for own in each]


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


def make_parser() -> flags.Parser:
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
        help="for FID: none, inception, i3d=FILE or a timm name (default: inception if available)",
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
    results = evaluate(parser, args)

    training.notice(table(results))
    records = [
        {name: float(f"{x:.7g}") if math.isfinite(x) else None for name, x in scores.items()}
        | {"settings": settings}
        for scores, settings in results
    ]  # JSON has no NaN
    training.notice(json.dumps(records if len(records) > 1 else records[0]))


if __name__ == "__main__":
    main()
