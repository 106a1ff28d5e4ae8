"""Write a generator in rosinality's layout, which most inversion and editing tools load.

It takes our checkpoints and NVlabs' pickles, those of the TensorFlow era too.

Example: python convert_weight.py runs/gan-photos/checkpoint/010000.pt photos.pt
"""

import os
import warnings
from pathlib import Path

import torch

import distributed as dist
import training
from checkpoints import open_model
from errors import UserError, blame
from model.importers.rosinality import to_rosinality
from training import flags

__all__: list[str] = []


@training.command
def _main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("path", metavar="CKPT", help="the file to read")
    parser.add_argument("out", nargs="?", metavar="OUT", help="the file to write (default: NAME-g_ema.pt, here)")
    add = parser.add_argument_group("the model").add_argument
    add("--state", metavar="NAME", help="which saved weights to write (default: the averaged ones)")
    args = parser.parse_args()
    out = args.out or f"{Path(args.path).stem}-g_ema.pt"
    if os.path.exists(out):
        raise UserError(f"{out} exists already. Remove it, or give another OUT.")

    generator = open_model(args.path, torch.device("cpu"), args.state, "gan").network
    with blame(args.path), warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        converted = to_rosinality(generator)
    dist.save_checkpoint(converted, out)
    for remark in remarks:
        training.notice(f"warning: {remark.message}")
    config = generator.config
    training.notice(
        f"Wrote {out}, for Generator(size={config.size[0]}, style_dim={config.latent}, n_mlp={config.n_mlp}, "
        f"channel_multiplier={config.channel_multiplier:g})"
    )


if __name__ == "__main__":
    _main()
