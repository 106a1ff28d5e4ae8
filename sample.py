"""Make images and video with a trained model. Under torchrun the ranks share the work.

OUT with an extension is one image or animation. Without, it is a folder with a file for each sample.

Examples:
  python sample.py --ckpt VQVAE.pt --input photos.zip out.png
  python sample.py --vqvae VQVAE.pt --top TOP.pt --bottom BOTTOM.pt --n_sample 8 out.png
  python sample.py --ckpt GAN.pt --seeds 0-7,85 --truncation 0.7 out.png
  python sample.py --ckpt GAN.pt --latents projected --direction 0-2 out.png
  python sample.py --ckpt MAGVIT.pt --input clip.mp4 out.mp4
  python sample.py --ckpt TRANSFORMER.pt --label cat --guidance 2 out.png
  python sample.py --ckpt TRANSFORMER.pt --input clip.mp4 --keep_frames 5 --frames 33 out.mp4
"""

import os

import training
import upstream
from errors import UserError
from runtime.evaluation import EvalContext, eval_context
from sampling.complete import Complete
from sampling.draw import Draw
from sampling.gan import Edit, Grid, Mixing, Walk
from sampling.layouts import NVlabsMixing, NVlabsPictures, RosinalityEdit, RosinalityPictures
from sampling.models import Models
from sampling.reconstruct import Reconstruct
from sampling.way import Way, add_flags, from_flags
from training import flags

__all__: list[str] = []

_UPSTREAMS = [NVlabsMixing, NVlabsPictures, RosinalityEdit, RosinalityPictures]
# The first that suits is taken.
WAYS: list[type[Way]] = [Reconstruct, *_UPSTREAMS, Mixing, Walk, Edit, Grid, Complete, Draw]


@training.command
def _main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("out", metavar="OUT", help="an image, an animation or a folder")
    add_flags(parser, [Models])
    headings = add_flags(parser, reversed(WAYS))
    parser.add_launch_flags(batch=16)
    upstream.translate(parser, "sample")
    args = parser.parse_args()
    if args.out.endswith(".pt") and not os.path.isdir(
        args.out
    ):  # from the parser, as it may be upstream's command
        parser.error(
            f"OUT is {args.out}, and must be an image, an animation or a folder. Give a model with --ckpt"
        )
    if not (files := from_flags(Models, args)).given:
        raise UserError(
            "give --ckpt FILE, or --top and --bottom with their --vqvae (see sample.py --help)"
        )
    device = training.join(args)
    model = files.open(device)

    way = next((way for way in (from_flags(cls, args) for cls in WAYS) if way.suits(model)), None)
    if way is None and model.file["kind"] == "pixelsnail":
        raise UserError(
            f"{args.ckpt} is a prior. Give it as --top or --bottom, with the other prior and --vqvae."
        )
    if way is None:
        raise UserError(
            f"{model} is no Tokenizer, and has no `generate` method. See docs/editing.md."
        )
    for name in headings.keys() - vars(way).keys():  # no flag is ignored in silence
        parser.refuse([name], f"to {way.title}, from {model}. It is for {headings[name]}")
    for names, idle, why in way.idle(model):
        parser.refuse(names.split() if idle else [], why)
    parser.refuse(way.harmless(model), f"for {way.title}, from {model}", harmless=True)

    with eval_context(device):
        way.run(model, EvalContext(device, args.batch, args.workers))


if __name__ == "__main__":
    _main()
