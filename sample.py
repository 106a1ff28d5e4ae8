"""Generate or reconstruct images and video with a trained model. Under torchrun the ranks share it.

OUT is a sample grid, an animation, an .npz for ADM's evaluator or, with no extension, a folder.
If the job is stopped, the same command resumes a folder or an .npz.

Examples:
  python sample.py --ckpt VQVAE.pt --input photos.zip out.png
  python sample.py --vqvae VQVAE.pt --top TOP.pt --bottom BOTTOM.pt --n_sample 8 out.png
  python sample.py --ckpt GAN.pt --seeds 0-7,85 --truncation 0.7 out.png
  python sample.py --ckpt GAN.pt --latents projected --direction 0-2 out.png
  python sample.py --ckpt MAGVIT.pt --input clip.mp4 out.mp4
  python sample.py --ckpt DIFFUSION.pt --label cat --guidance 1.5 --sampler heun --steps 20 out.png
  python sample.py --ckpt TRANSFORMER.pt --label cat --guidance 2 out.png
  python sample.py --ckpt TRANSFORMER.pt --prompt "a green bag" --guidance 2 out.png
  python sample.py --ckpt TRANSFORMER.pt --input clip.mp4 --keep_frames 5 --frames 33 out.mp4
"""

import re
from argparse import Namespace

import sampling
from cli import flags, outputs, upstream
from cli.launch import add_kinds_early, join
from cli.model_flags import (
    add_model_flags,
    add_option_flags,
    convert_option,
    open_models,
    read_options,
)
from cli.models import LoadedModel
from cli.script import command
from errors import UserError
from model.kinds import keywords
from model.precision import eval_context
from model.tokenizer import tokenizer_id
from sampling.latents import latent_files
from sampling.output import Job, Samples, is_animation, is_folder, is_npz, write
from sampling.tokenizer import StoredCodes
from sources.options import ReadOptions
from sources.passes import EvalContext
from sources.paths import input_files


def plan_samples(
    parser: flags.Parser,
    mode_flags: set[str],
    option_flags: list[str],
    model: LoadedModel,
    job: Job,
) -> Samples:
    """Calls the mode that the typed flags choose, and refuses the flags that it does not take."""
    typed = parser.typed()
    if typed.keys() & {"prompt", "prompts"} and "prompt" not in model.options:
        raise UserError(f"{model} takes no prompt. Text needs a model trained with --text_encoder.")
    parser.refuse({"strength"} - model.options.keys(), f"to {model}")
    mode = sampling.choose_mode(model, typed)
    own = keywords(mode, 2)
    options = read_options(model, typed) if sampling.takes_options(mode) else {}
    unused = {*mode_flags, *option_flags} - own.keys() - options.keys()
    if "input" not in typed:
        unused |= set(ReadOptions._fields) - {"fps"}
    parser.refuse(unused, f"to this command with {model}")

    values = {name: typed[name] for name in own.keys() & typed.keys()}
    for name in values.keys() & option_flags:
        values[name] = convert_option(name, values[name], own[name].default)
    return mode(model, job, **options | values)


def add_output_settings(
    parser: flags.Parser, args: Namespace, samples: Samples, model: LoadedModel
) -> None:
    is_grid = not (is_folder(args.out) or is_npz(args.out) or samples.save)
    if not is_folder(args.out):
        parser.refuse(["format"], f"to {args.out}, which is no folder")
    if not is_grid:
        parser.refuse(["columns"], "to this output, which is no grid of new samples")
    if args.format in (None, "png") and not is_animation(args.out):
        parser.refuse(["fps"], f"to {args.out}, which is no animation")
    if not samples.batched:
        parser.refuse(["batch", "workers"], "for whole videos, which go one by one", harmless=True)
    samples.columns = args.columns or samples.columns
    samples.fps = args.fps
    samples.crop = model.pixels.crop or "center"
    samples.for_scores = model.at_score_size


def seeds_or_paths(text: str) -> list[int] | tuple[str, ...]:
    return flags.ranges(text) if re.fullmatch(r"[\d\s,-]*", text) else flags.list_of(str)(text)


def add_mode_flags(parser: flags.Parser) -> set[str]:
    """The flags that go to the keywords of a mode. Returns their names."""
    count, ranges, paths = flags.samples, flags.ranges, flags.list_of(str)
    before = set(parser.defaults())
    add = parser.add_argument_group("new samples").add_argument
    add("--n_sample", type=count, help="without --seeds, how many (default: 16, or all inputs)")
    add("--seeds", type=ranges, help="one for each new sample, as in 0-7,85; not with --latents")
    add("--label", "--class", help="a class name or number, or a vector as in 4,20")
    add("--prompt", action="append", metavar="TEXT", help="a text prompt; repeat the flag for more")
    add("--prompts", metavar="FILE", help="a file with a text prompt on each line")

    add = parser.add_argument_group("reconstruction, inpainting and video prediction").add_argument
    add("--input", metavar="DATA", help="images or videos to reconstruct, or to generate from")
    add("--codes", metavar="DIR", help="tokenizer: decode this output of extract_code.py")
    add("--stills", action="store_true", help="video tokenizer: take each image on its own")
    add("--mask", metavar="FILE", help="inpaint --input where this is white")
    add("--strength", type=flags.fraction, help="diffusion: how much of --input to redo, up to 1")
    add("--keep_frames", type=count, help="video prediction from N frames of --input")
    add("--frames", type=count, help="frames in a clip (default: as in training)")
    add("--decoded", action="store_true", help="show --input as it is reconstructed")

    add = parser.add_argument_group("GANs").add_argument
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
    return set(parser.defaults()) - before


def all_inputs(args: Namespace) -> list[str]:
    """Everything that the command reads, none of which it may replace."""
    names = "ckpt tokenizer top bottom kinds_file input codes mask factors prompts"
    saved = [*(args.latents or ()), *(args.mix if isinstance(args.mix, tuple) else ())]
    files = [file for path in saved for file in map(str, latent_files(path))]
    return [*input_files(*(getattr(args, name) for name in names.split())), *files]


def make_parser() -> tuple[flags.Parser, set[str], list[str]]:
    """The parser, and the names of the modes' flags and of the models' options."""
    parser = flags.Parser(__doc__)
    parser.add_argument("out", metavar="OUT", help="an image, an animation, an .npz or a folder")
    add = parser.add_argument_group("the output").add_argument
    add("--columns", type=flags.samples, help="columns of a grid, not a folder (default: square)")
    add("--format", choices=("png", "gif", "webp", "mp4"), help="file type of clips in a folder")
    add("--fps", type=flags.fps, help="frame rate of an animation: clips or --interpolate")
    mode_flags = add_mode_flags(parser)
    parser.add_data_flags()
    add_model_flags(parser)
    add = parser.add_argument_group("checks").add_argument
    add("--channel_multiplier", type=flags.rate, help="GAN: only checked against the file")
    outputs.add_flag(parser)
    parser.add_launch_flags(batch=16)
    add_kinds_early()
    return parser, mode_flags, add_option_flags(parser)


@command
def main() -> None:
    parser, mode_flags, option_flags = make_parser()
    upstream.translate(parser, "sample")
    args = parser.parse_args()
    is_folder(args.out)  # refuses an unknown extension before the work
    device, workers = join(args)

    if args.ckpt or args.top or args.bottom:
        model = open_models(vars(args), device)
    elif args.codes:
        parser.refuse(
            ["config", "text_encoder", "amp", "compile", "state", "tokenizer"], "without --ckpt"
        )
        model = StoredCodes(args.codes, None, device).model
    else:
        raise UserError("give --ckpt FILE, or --top and --bottom (see sample.py --help)")
    has = model.file.architecture.get("channel_multiplier")
    if args.channel_multiplier not in (None, has):
        raise UserError(
            f"--channel_multiplier contradicts {model}, which has {has or 'none'}. Drop it."
        )

    options = ReadOptions.of(args)._replace(fps=None)  # here --fps is the output's
    job = Job(args.out, EvalContext(device, args.batch, workers), options, args.size, args.old_relu)
    with eval_context(device):
        samples = plan_samples(parser, mode_flags, option_flags, model, job)
        add_output_settings(parser, args, samples, model)
        weights = [tokenizer_id(x.network) for x in (model, model.tokenizer) if x]
        write(
            samples,
            args.out,
            args.format or "png",
            shared=bool(args.layout),
            inputs=all_inputs(Namespace(**vars(args) | {"ckpt": args.ckpt and model.file.path})),
            overwrite=args.overwrite,
            job=(outputs.job_flags(vars(args)), weights, samples.names),
        )


if __name__ == "__main__":
    main()
