"""Generate or reconstruct images and video with a trained model. Under torchrun the ranks share it.

OUT is a sample grid, an animation, an .npz for ADM's evaluator or, with no extension, a folder.
If the job is stopped, the same command resumes a folder or an .npz.

Examples:
  python sample.py --ckpt VQVAE.pt --input photos.zip out.png
  python sample.py --vqvae VQVAE.pt --top TOP.pt --bottom BOTTOM.pt --n_sample 8 out.png
  python sample.py --ckpt GAN.pt --seeds 0-7,85 --truncation 0.7 out.png
  python sample.py --ckpt GAN.pt --latents projected --direction 0-2 out.png
  python sample.py --ckpt MAGVIT.pt --input clip.mp4 out.mp4
  python sample.py --ckpt TRANSFORMER.pt --label cat --guidance 2 out.png
  python sample.py --ckpt TRANSFORMER.pt --prompt "a green bag" --guidance 2 out.png
  python sample.py --ckpt TRANSFORMER.pt --input clip.mp4 --keep_frames 5 --frames 33 out.mp4
"""

import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import training
import upstream
from checkpoints import LoadedModel
from errors import UserError
from model.stylegan2 import Generator
from model.tokenizer import Tokenizer, tokenizer_id
from model.transformer import Transformer
from runtime import outputs
from runtime.evaluation import EvalContext, eval_context
from sampling import gan, latents, output, transformer
from sampling.flags import (
    ReadFlags,
    add_generate_flags,
    add_model_flags,
    generate_options,
    open_models,
)
from sampling.generator import generate, seed_labels, seed_names
from sampling.inputs import adapt_to_data, fit_for, input_files, open_inputs
from sampling.latents import Point
from sampling.output import Samples, is_animation, is_folder, is_npz
from sampling.prompts import prompted, read_prompts
from sampling.tokenizer import StoredCodes, reconstruct
from sources.options import ReadOptions
from training import flags
from training.nodes import check_same

GRID_SAMPLES = 16  # the default number
HARMLESS = ("batch", "workers", "truncation_mean")  # if these go unused, a warning is enough


def choose(args: ReadFlags, model: LoadedModel) -> Samples:
    """The samples that the flags ask for.

    Read a flag only where it takes effect: `main` refuses those that were typed and never read.
    """
    network = model.network
    generates = hasattr(network, "generate")
    if (args.prompt or args.prompts) and not model.takes_text:
        raise UserError(
            f"{model} takes no prompt. Text needs a transformer trained with --text_encoder."
        )
    if isinstance(network, Tokenizer) and (not generates or args.input or args.codes):
        return from_tokenizer(args, model)
    if isinstance(network, Generator):
        return from_gan(args, model)
    if isinstance(network, Transformer) and (args.input or args.frames):
        return from_transformer(args, model)
    if model.file["kind"] == "pixelsnail":
        raise UserError(f"{args.ckpt} is one prior. Give both, as --top and --bottom.")
    if not generates:
        raise UserError(f"{model} is no Tokenizer and has no `generate`. See docs/editing.md.")
    seeds = seeds_of(args, args.batch if model.file["kind"] == "priors" else GRID_SAMPLES)
    run = partial(model.generate, **generate_options(args, model))
    return new_samples(args, model, run, seeds, fps_of(args, model))


def new_samples(
    args: ReadFlags, model: LoadedModel, run: Callable, seeds: Sequence[int], fps: float = 25
) -> Samples:
    context = EvalContext(model.device, args.batch)
    if model.takes_text:
        texts = read_prompts(args.prompt, args.prompts)
        own = prompted(model, texts, args.seeds, None if args.seeds else args.n_sample)
        samples = generate(run, own.seeds, own.labels, context, fps)
        samples.names, samples.captions = own.names, own.captions
        if len(own.seeds) > len(texts) > 1 and len(own.seeds) % len(texts) == 0:
            samples.columns = len(own.seeds) // len(texts)  # a row for each prompt
        return samples
    labels = seed_labels(args.label, model, seeds)
    samples = generate(run, seeds, labels, context, fps)
    samples.labels = labels if model.classes else None
    return samples


def seeds_of(args: ReadFlags, default_count: int) -> Sequence[int]:
    return args.seeds or range(args.n_sample or default_count)


def input_count(args: ReadFlags) -> int | None:
    return args.n_sample or (None if is_folder(args.out) or is_npz(args.out) else GRID_SAMPLES)


def fps_of(args: ReadFlags, model: LoadedModel) -> float:
    animated = args.peek.format not in (None, "png") or is_animation(args.out)
    return (animated and args.fps) or (model.codes_from or {}).get("fps", 25)


def data_flags(args: ReadFlags) -> Namespace:
    """The flags for reading --input. That leaves out --fps, which is the output's rate here."""
    names = {*ReadOptions._fields, "size", "old_relu"} - {"fps"}
    return Namespace(**{name: getattr(args, name) for name in names})


def from_tokenizer(args: ReadFlags, model: LoadedModel) -> Samples:
    if bool(args.input) == bool(args.codes):
        raise UserError(f"{model} is a tokenizer. Give it either --input DATA or --codes LMDB.")
    if args.codes:
        if args.size:
            raise UserError("--size does not apply to --codes, which have their size. Drop it.")
        codes = StoredCodes(args.codes, model, model.device)
        return reconstruct(codes.model.network, codes, input_count(args))
    video = model.network.video  # whole videos go one at a time
    context = EvalContext(model.device, *(() if video else (args.batch, args.workers)))
    model = adapt_to_data(model, args.input, data_flags(args))
    # evaluate.py resizes the originals with this filter, for every tokenizer.
    fit = fit_for(model, data_flags(args)) | {"resample": "bilinear"}
    inputs = open_inputs(args.input, model, fit, video and args.stills, context)
    return reconstruct(model.network, inputs, input_count(args))


def from_transformer(args: ReadFlags, model: LoadedModel) -> Samples:
    options, context = generate_options(args, model), EvalContext(model.device, args.batch)
    fps = fps_of(args, model)
    if not args.input:
        task = transformer.prediction(model, args.keep_frames, args.frames, False, False, options)
        return new_samples(args, model, task.run, seeds_of(args, GRID_SAMPLES), fps)
    if args.mask:
        task = transformer.inpainting(model, args.mask, args.decoded, options)
    elif keep := args.keep_frames:
        task = transformer.prediction(model, keep, args.frames, True, args.decoded, options)
    else:
        raise UserError("--input needs --keep_frames N for video prediction, or --mask to inpaint.")
    count, guided = input_count(args), args.guidance not in (None, 1)
    assert model.tokenizer
    fit = fit_for(model.tokenizer, data_flags(args))
    prompts, label = None, None if model.takes_text else args.label
    if model.takes_text:
        prompts = prompted(model, read_prompts(args.prompt, args.prompts), args.seeds or [0], None)
    return transformer.complete(
        model, task, args.input, fit, count, args.seeds, label, guided, context, fps, prompts
    )


def from_gan(args: ReadFlags, model: LoadedModel) -> Samples:
    g, context = model.network, EvalContext(model.device, args.batch)
    if args.channel_multiplier not in (None, has := g.config.channel_multiplier):
        raise UserError(f"--channel_multiplier contradicts {model}, which has {has:g}. Drop it.")
    if args.peek.truncation not in (None, 1) and args.truncation_mean:
        g.recentre(args.truncation_mean)
    nvlabs, rosinality = args.layout == "nvlabs", args.layout == "rosinality"
    if nvlabs and not model.classes and args.label is not None:  # their script only warns
        training.notice(f"warning: --class does nothing for {model}, which is unconditional")
        args.peek.label = None

    def seeded(seeds: Sequence[int]) -> list[Point]:
        truncation = generate_options(args, model)["truncation"]
        rows = zip(seed_names(seeds), seeds, seed_labels(args.label, model, seeds))
        return [latents.seeded(g, *row, truncation) for row in rows]

    def points() -> list[Point]:
        return latents.saved_points(args.latents, g) if args.latents else seeded(seeds_of(args, 4))

    def edited(stops: Sequence[float]) -> list[Point]:
        if not args.direction:
            return points()
        return gan.edits(
            g, points(), args.direction, args.direction_layers, args.degree, stops, args.factors
        )

    columns = None
    if not rosinality and args.mix:
        by_seed = isinstance(args.mix, list)
        styles = seeded(args.mix) if by_seed else latents.saved_points(args.mix, g, "--mix")
        coarse = min(7, g.config.n_style) if nvlabs else g.config.n_style // 2
        cells = gan.style_mixing(g, points(), styles, args.mix_layers or range(coarse), nvlabs)
        cells = cells[1:] if is_folder(args.out) and not nvlabs else cells  # no empty corner
        columns = len(styles) + 1
    elif nvlabs:
        cells = [
            gan.Cell(f"proj{n:02d}" if args.latents else f"seed{x.seed:04d}", [x])
            for n, x in enumerate(points())
        ]
    elif rosinality and args.direction:
        scale = 1 if args.truncation is None else args.truncation  # theirs truncates after editing
        cells = [gan.rosinality_edit(edited((scale, 0, -scale)))]
    elif not rosinality and (args.interpolate or is_animation(args.out, moving=False)):
        between = args.interpolate or 30
        fps = fps_of(args, model)
        return gan.interpolation(g, edited((-1, 1)), between, args.noise, context, fps)
    elif not rosinality and (args.latents or args.direction):
        cells = gan.in_order(edited((-1, -0.5, 0, 0.5, 1)))
        columns = 5 if args.direction else None
    elif args.latents:
        cells = gan.grouped(points(), args.sample, rosinality)
    else:
        seeds = args.seeds or range(args.n_sample or (args.pics or 0) * args.sample or GRID_SAMPLES)
        if args.sample == 1 and not rosinality:
            noise = "stored" if args.noise == "const" else args.noise
            run = partial(model.generate, **generate_options(args, model), noise=noise)
            return new_samples(args, model, run, seeds)
        cells, columns = gan.grouped(seeded(seeds), args.sample, rosinality), 1
    return gan.images(g, cells, args.noise, context, columns)


def seeds_or_paths(text: str) -> list[int] | tuple[str, ...]:
    return flags.ranges(text) if re.fullmatch(r"[\d\s,-]*", text) else flags.list_of(str)(text)


def add_sampling_flags(parser: flags.Parser) -> None:
    count, ranges, paths = flags.samples, flags.ranges, flags.list_of(str)
    add = parser.add_argument_group("the output").add_argument
    add("--n_sample", type=count, help="without --seeds, how many (default: 16, or all inputs)")
    add("--columns", type=count, help="columns of a grid, not a folder (default: square)")
    add("--format", choices=("png", "gif", "webp", "mp4"), help="file type of clips in a folder")
    add("--fps", type=flags.fps, help="frame rate of an animation: clips or --interpolate")

    add = parser.add_argument_group("new samples").add_argument
    add("--seeds", type=ranges, help="one for each new sample, as in 0-7,85; not with --latents")
    add("--label", "--class", help="a class name or number, or a vector as in 4,20")
    add("--prompt", action="append", metavar="TEXT", help="a text prompt; repeat the flag for more")
    add("--prompts", metavar="FILE", help="a file with a text prompt on each line")
    add_generate_flags(parser)

    add = parser.add_argument_group("reconstruction, inpainting and video prediction").add_argument
    add("--input", metavar="DATA", help="images or videos for a tokenizer or a transformer")
    add("--codes", metavar="DIR", help="tokenizer: decode this output of extract_code.py")
    add("--stills", action="store_true", help="video tokenizer: take each image on its own")
    add("--mask", metavar="FILE", help="masked transformer: inpaint --input where this is white")
    add("--keep_frames", type=count, help="video prediction from N frames of --input")
    add("--frames", type=count, help="transformer: frames in a clip (default: as in training)")
    add("--decoded", action="store_true", help="transformer: show --input as it is reconstructed")

    add = parser.add_argument_group("GANs").add_argument
    add("--noise", choices=("const", "random", "none"), default="const", help="a GAN's noise maps")
    add("--truncation_mean", type=count, help="latents in --truncation's mean w (default: 4096)")
    add("--latents", type=paths, metavar="PATHS", help="GAN: files or folders from projector.py")
    add("--interpolate", type=count, help="GAN: a loop with N frames for each seed (MP4: 30)")
    add("--mix", type=seeds_or_paths, metavar="SEEDS", help="GAN: style mixing by seeds or latents")
    add("--mix_layers", type=ranges, help="layers taken from --mix (default: the first half)")
    add("--direction", type=ranges, help="GAN: edit along these SeFa directions, as in 0-2")
    add("--degree", type=flags.real, default=5.0, help="how far an edit such as --direction 0 goes")
    add("--direction_layers", type=ranges, help="layers that --direction moves (default: all)")
    add("--factors", metavar="FILE", help="rosinality's factor.pt, for --direction")

    add = parser.add_argument_group("GANs, as in upstream's scripts").add_argument
    add("--layout", choices=("nvlabs", "rosinality"), help="GAN: name and tile files as they do")
    add("--pics", type=count, help="GAN: how many images, without --seeds or --n_sample")
    add("--sample", type=count, default=1, help="GAN: seeds in each image")
    add("--channel_multiplier", type=flags.rate, help="GAN: only checked against the file")


def all_inputs(args: Namespace) -> list[Any]:
    """Everything that the command reads, none of which it may replace."""
    names = "ckpt tokenizer top bottom kinds_file input codes mask factors prompts"
    saved = [*(args.latents or ()), *(args.mix if isinstance(args.mix, tuple) else ())]
    files = [file for path in saved for file in latents.latent_files(path)]
    return [*input_files(*(getattr(args, name) for name in names.split())), *files]


@training.command
def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("out", metavar="OUT", help="an image, an animation, an .npz or a folder")
    add_sampling_flags(parser)
    parser.add_data_flags()
    helps = {action.dest: action.help for action in parser._actions}
    add_model_flags(parser)
    outputs.add_flag(parser)
    parser.add_launch_flags(batch=16)
    upstream.translate(parser, "sample")
    args = ReadFlags(parser.parse_args())
    folder = is_folder(args.out)
    device = training.join(args.peek)
    model = open_models(args, device)
    if not model and args.codes:
        model = StoredCodes(args.codes, None, device).model
    if not model:
        raise UserError("give --ckpt FILE, or --top and --bottom (see sample.py --help)")
    tokenizer = model.tokenizer and model.tokenizer.network
    check_same({"the model": model.network, "the tokenizer": tokenizer})

    with eval_context(device):
        samples = choose(args, model)
        samples.crop = model.fitting["crop"]
        format = (folder and args.format) or "png"
        if not (folder or samples.save or is_npz(args.out)):
            samples.columns = args.columns or samples.columns
        for name in sorted(args.unread & helps.keys() - {*HARMLESS}):
            parser.refuse([name], f"to this command with {model} (--help says: {helps[name]})")
        parser.refuse(args.unread & {*HARMLESS}, f"in this command with {model}", harmless=True)

        weights = [tokenizer_id(x.network) for x in (model, model.tokenizer) if x]
        output.write(
            samples,
            args.out,
            format,
            shared=bool(args.layout),
            inputs=all_inputs(args.peek),
            overwrite=args.overwrite,
            job=(outputs.job_flags(args.peek), weights, samples.names),
        )


if __name__ == "__main__":
    main()
