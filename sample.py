"""Make pictures with a trained model. Under torchrun the ranks share the work.

OUT with an extension is one picture or animation. Without, it is a folder with a file for each sample.

Examples:
  python sample.py --ckpt VQVAE.pt --input photos.zip out.png
  python sample.py --vqvae VQVAE.pt --top TOP.pt --bottom BOTTOM.pt --n_sample 8 out.png
  python sample.py --ckpt GAN.pt --seeds 0-7,85 --truncation 0.7 out.png
  python sample.py --ckpt GAN.pt --latents projected --direction 0-2 out.png
  python sample.py --ckpt MAGVIT.pt --input clip.mp4 out.mp4
"""

from argparse import Namespace
from typing import Any

import training
from checkpoints import open_checkpoint
from errors import UserError
from sampling import _gan, _latents, _magvit, _prior, _vqvae
from sampling._output import PICTURES, is_folder
from sampling._pipeline import find
from scoring._work import measuring
from training import flags

__all__: list[str] = []

_MODES = {"vqvae": _vqvae, "gan": _gan, "pixelsnail": _prior, "magvit": _magvit}


def _make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("any model").add_argument
    add("out", metavar="OUT", help="a picture, an animation or a folder")
    add("--ckpt", metavar="FILE", help="a VQ-VAE, GAN or video tokenizer, ours or upstream's")
    add("--n_sample", type=flags.positive, help="how many (default: 16; priors: --batch; a folder: every input)")
    add("--batch", type=flags.positive, default=16, help="pictures at a time on each rank")

    add = parser.add_argument_group("reconstructions, by a VQ-VAE or a video tokenizer").add_argument
    add("--input", metavar="DATA", help="a picture, video, folder, zip or LMDB, or `demo`")
    add("--size", type=flags.size, help="pixels: 64, or 64x96 for height and width (default: as in training)")
    add("--old_relu", action="store_true", help="upstream's VQ-VAE was trained before 2021-01-23")

    add = parser.add_argument_group("video tokenizer").add_argument
    add("--codes", metavar="LMDB", help="decode these tokens from extract_code.py, in place of --input")
    add("--format", choices=("png", "gif", "webp", "mp4"), help="of each clip in a folder OUT (default: png frames)")
    add("--stills", action="store_true", help="each picture is a sample, and not a frame of its folder's video")

    add = parser.add_argument_group("new pictures, from a GAN or from priors").add_argument
    add("--seeds", type=flags.ranges, help="one for each sample, as in 0-7,85 (default: from 0 up)")
    add("--label", "--class", help="a class, by name or number (default: each in turn)")
    add("--columns", type=flags.positive, help="of the grid, if OUT is one picture (default: a square)")

    add = parser.add_argument_group("priors (give all three files, in place of --ckpt)").add_argument
    add("--vqvae", metavar="FILE", help="the VQ-VAE that made the priors' codes")
    add("--top", metavar="FILE", help="the top prior")
    add("--bottom", metavar="FILE", help="the bottom prior")
    add("--temp", type=flags.weight, default=1.0, help="temperature; 0 takes the likeliest code")
    add("--top_k", type=flags.natural, default=0, help="draw among this many likeliest codes; 0 for all")
    add("--top_p", type=flags.fraction, default=1.0, help="draw among the likeliest codes that reach this probability")

    add = parser.add_argument_group("GAN").add_argument
    add("--truncation", "--trunc", type=flags.real, default=1.0, help="1 leaves w alone, and 0 is the mean picture")
    add("--truncation_mean", type=flags.positive, help="latents in the mean w (default: 4096, or upstream's mean)")
    add("--noise", choices=("const", "random", "none"), default="const", help="const is the stored noise")
    add("--mix", type=flags.ranges, metavar="SEEDS", help="a style-mixing grid, with these seeds as its columns")
    add("--mix_layers", type=flags.ranges, help="the layers that the columns give, as in 0-3 (default: the first half)")
    add("--interpolate", type=flags.positive, metavar="N", help="a loop, N frames for each seed (30 for an MP4)")
    add("--fps", type=flags.rate, help="frames a second of an animation (default: 25)")
    add("--pics", type=flags.positive, help="how many pictures, as in rosinality's generate.py")
    add("--sample", type=flags.positive, help="samples side by side in each picture (default: 1)")
    add("--channel_multiplier", type=flags.rate, help="only checked: it is read from the file")

    add = parser.add_argument_group("a GAN's latents").add_argument
    add("--latents", type=flags.list_of(str), metavar="PATHS", help="in place of seeds: projector.py's --out, or A,B")
    add("--direction", type=flags.ranges, help="move along these closed-form directions, as in 0-2; 0 is the strongest")
    add("--degree", type=flags.rate, help="how far, either way, in w's own units (default: 5)")
    add("--direction_layers", type=flags.ranges, help="the layers to find them in and to move (default: all)")
    parser.add_launch_flags()
    return parser


def _check_flags(parser: flags.Parser, args: Namespace, checkpoint: dict[str, Any]) -> None:
    """No flag is ignored in silence."""
    mode, model = _MODES[checkpoint["kind"]], f"the {checkpoint['kind']} in {checkpoint['path']}"
    parser._unused({name for other in _MODES.values() for name in other.FLAGS} - set(mode.FLAGS), f"to {model}")
    moving = _gan.is_moving(args)
    folder = (args.columns or args.fps) and is_folder(args.out, (*PICTURES, ".mp4"))
    for names, unused, why in [
        ("size stills", args.codes, "to --codes, which have their shape already"),
        ("seeds n_sample label truncation truncation_mean", args.latents, "to --latents"),
        ("mix mix_layers pics sample", args.latents or args.direction, "with --latents or --direction"),
        ("degree direction_layers", not args.direction, "without a direction, such as --direction 0"),
        ("mix_layers", not args.mix, "without --mix"),
        ("pics", args.seeds or args.n_sample, "beside --seeds or --n_sample"),
        ("sample columns", args.mix or moving, "with --mix or --interpolate"),
        ("fps", not moving, "without --interpolate"),
        ("columns fps", folder, f"to a folder, which {args.out} is"),
    ]:
        if unused:
            parser._unused(names.split(), why)
    if args.truncation == 1:
        parser._unused(["truncation_mean"], "without --truncation", harmless=True)
    if mode is not _vqvae:
        parser._unused(["workers", "batch"] if mode is _magvit else ["workers"], f"for {model}", harmless=True)


@training.command
def _main() -> None:
    parser = _make_parser()
    args = parser.parse_args()
    if args.ckpt is None and not (args.vqvae and args.top and args.bottom):
        raise UserError("give --ckpt FILE, or all of --vqvae, --top and --bottom (see sample.py --help)")
    args.device = training.join(args)
    checkpoint = open_checkpoint(args.ckpt, _MODES) if args.ckpt else open_checkpoint(find(args.top), "pixelsnail")
    mode = _MODES[checkpoint["kind"]]
    if mode is _prior and args.ckpt:
        raise UserError(f"{args.ckpt} is a prior. Give it as --top or --bottom, with the other prior and --vqvae.")
    _check_flags(parser, args, checkpoint)
    if any(getattr(args, name) for name in _latents.FLAGS):
        mode = _latents
    with measuring(args.device):
        mode.run(args, checkpoint)


if __name__ == "__main__":
    _main()
