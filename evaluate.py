"""Score a model, or a set of pictures, against real data. Under torchrun the ranks share the work.

The last line printed is JSON: the scores, and under "settings" what they depend on.

Examples:
  python evaluate.py --ckpt GAN_OR_TOKENIZER.pt photos.zip
  python evaluate.py --vqvae VQVAE.pt --top TOP.pt --bottom BOTTOM.pt photos.zip
  python evaluate.py --ckpt TOP.pt photos_codes
  python evaluate.py photos.zip samples/
"""

import json
import math
from argparse import Namespace

import torch

import media
import training
from checkpoints import open_checkpoint
from errors import UserError
from sampling._pipeline import find
from scoring import _generated, _given
from scoring._work import measuring
from training import flags

__all__: list[str] = []

# What each mode runs, and which of the flags that not all share it reads.
_PICTURES = "features crop resample"
_MODES = {
    "pictures": (_given.folders, f"{_PICTURES} size channels n_sample paired perceptual"),
    "vqvae": (_given.vqvae, f"{_PICTURES} size old_relu perceptual"),
    "magvit": (_given.magvit, f"{_PICTURES} size frames frame_stride perceptual"),
    "gan": (_generated.gan, f"{_PICTURES} size n_sample seed truncation perceptual"),
    "pixelsnail": (_generated.prior, ""),
    "priors": (_generated.pipeline, f"{_PICTURES} vqvae top bottom old_relu n_sample seed temp top_k top_p"),
}
_KINDS = ("vqvae", "magvit", "gan", "pixelsnail")


def _make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("what to score").add_argument
    add("path", metavar="DATA", help="the real data: a folder, zip, LMDB or video, or `demo`")
    add("samples", nargs="?", metavar="SAMPLES", help="pictures to score, in place of a model")
    add("--ckpt", metavar="FILE", help="a VQ-VAE, GAN, video tokenizer or prior, ours or upstream's")
    add("--vqvae", metavar="FILE", help="in place of --ckpt: the VQ-VAE that made the priors' codes")
    add("--top", metavar="FILE", help="its top prior")
    add("--bottom", metavar="FILE", help="its bottom prior")
    add("--old_relu", action="store_true", help="upstream's VQ-VAE was trained before 2021-01-23")
    add("--paired", action="store_true", help="SAMPLES are reconstructions of DATA, in the same sorted order")
    add("--batch", type=flags.positive, help="samples at a time on each rank (default: by their size)")

    add = parser.add_argument_group("networks (NAME=FILE reads local weights; a timm NAME@96 sees 96 px)").add_argument
    add("--features", metavar="NAME", help="none, inception or a timm name (default: inception if it can be had)")
    add("--perceptual", metavar="NAME", help="none, lpips or a timm name (default: as --features; lpips for inception)")

    add = parser.add_argument_group("the real data").add_argument
    add("--n_real", type=flags.positive, help="use this many samples, evenly spaced (default: all)")
    add("--size", type=flags.size, help="pixels: 64, or 64x96 (default: the model's, or the first in SAMPLES)")
    add("--channels", type=int, choices=(1, 3, 4), help="with SAMPLES: grey, RGB or RGBA (default: 3)")
    add("--crop", choices=("center", "pad"), help="to reach the size's shape (default: as in training, or center)")
    add("--resample", choices=media.FILTERS, help="the resize filter (default: as in training, or lanczos)")
    add("--frames", type=flags.positive, help="video: frames in each window (default: as in training)")
    add("--frame_stride", type=flags.positive, help="video: take every nth frame (default: as in training)")

    add = parser.add_argument_group("the samples").add_argument
    add("--n_sample", type=flags.positive, help="how many (default: 50,000 from a model, or all of SAMPLES)")
    add("--seed", type=flags.natural, default=0, help="another number gives other samples")
    add("--truncation", "--trunc", type=flags.real, default=1.0, help="GAN: 1 leaves w alone")
    add("--temp", type=flags.weight, default=1.0, help="priors: temperature")
    add("--top_k", type=flags.natural, default=0, help="priors: draw among this many likeliest codes; 0 for all")
    add(
        "--top_p", type=flags.fraction, default=1.0, help="priors: draw among the likeliest that reach this probability"
    )
    parser.add_launch_flags()
    return parser


def _report(args: Namespace, kind: str, scores: dict[str, float], settings: dict[str, object]) -> None:
    width = max(map(len, scores))
    training.notice("\n".join(f"{name:<{width}}  {score:.5g}" for name, score in scores.items()))
    given = {name: getattr(args, name) for name in ("samples", "size", "channels", "crop", "resample")}
    settings = {"kind": kind, "data": args.path, **given, **settings}
    settings |= {"device": args.device.type, "torch": torch.__version__}
    numbers = {name: float(f"{x:.7g}") if math.isfinite(x) else None for name, x in scores.items()}  # JSON has no NaN
    training.notice(json.dumps(numbers | {"settings": {name: x for name, x in settings.items() if x is not None}}))


@training.command
def _main() -> None:
    parser = _make_parser()
    args = parser.parse_intermixed_args()
    priors = args.vqvae and args.top and args.bottom
    if sum(map(bool, (args.ckpt, args.samples, priors))) != 1:
        raise UserError(
            "give one thing to score: --ckpt FILE, a second path after DATA, or all of --vqvae, --top and --bottom "
            "(see evaluate.py --help)"
        )
    args.device = training.join(args)
    if priors:
        kind, checkpoint = "priors", open_checkpoint(find(args.top), "pixelsnail")
    else:
        checkpoint = open_checkpoint(args.ckpt, _KINDS) if args.ckpt else {"kind": "pictures"}
        kind = checkpoint["kind"]
    score, own = _MODES[kind]
    foreign = {name for _, names in _MODES.values() for name in names.split()} - set(own.split())
    useless = [name for name in foreign if getattr(args, name) != "none"]  # any model can do without a network
    parser._unused(useless, f"to the {kind} in {args.ckpt or args.samples or args.top}")
    with measuring(args.device):
        scores, settings = score(args, checkpoint)
    _report(args, kind, scores, {"ckpt": args.ckpt, "step": checkpoint.get("step"), **settings})


if __name__ == "__main__":
    _main()
