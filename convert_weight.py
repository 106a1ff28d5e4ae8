"""Export a GAN or a VQ-VAE in an upstream repository's format, for the tools built on it.

An OUT that ends in .pkl is for NVlabs' stylegan2-ada-pytorch, and any other for rosinality's code.
CKPT is one of our checkpoints or one of upstream's, including NVlabs' TensorFlow pickles.

Examples:
  python convert_weight.py runs/gan-photos/checkpoint/010000.pt photos.pkl
  python convert_weight.py runs/gan-photos/checkpoint/010000.pt photos.pt
  python convert_weight.py runs/vqvae-photos/checkpoint/010000.pt vqvae.pt
"""

import os
import warnings
from argparse import Namespace
from pathlib import Path

import torch

import distributed as dist
import gan_presets
import training
import upstream
from checkpoints import LoadedModel, is_numbered, open_checkpoint, open_model
from distributed.checkpoint import replacing
from errors import UserError, as_user_error
from model.importers.rosinality import discriminator_to_rosinality, to_rosinality
from model.importers.to_nvlabs import to_nvlabs
from model.importers.vqvae import export_vqvae
from model.kinds import build
from model.stylegan2 import Discriminator, Generator
from runtime.console import notice, some
from training import flags


def training_pair(model: LoadedModel) -> tuple[Generator, Discriminator | None]:
    """The generator that was trained (or its EMA), and the discriminator if the file has one."""
    file = open_checkpoint(model.file["path"])
    g = build(file, "g")[0] if "g" in file["state"] else model.network
    if "d" not in file["state"]:
        return g, None
    ours = {"mbstd", "batch", "cfg", "size"} <= file["flags"].keys()
    d = Discriminator(g.config, gan_presets.stddev_group(Namespace(**file["flags"])) if ours else 4)
    try:
        d.load_state_dict(file["state"]["d"])
    except RuntimeError as error:
        raise ValueError(
            "its `d` is not the discriminator in model/. Convert a file from snapshot/."
        ) from error
    return g, d


def write_nvlabs(model: LoadedModel, out: str) -> str:
    """Like the other writers, it returns the name of what can open the file."""
    g, d = training_pair(model)
    data = to_nvlabs(model.network, g, d)
    if dist.is_primary():
        with replacing(Path(out)) as file:
            file.write(data)
    if d is None:
        notice(f"warning: {model} has no discriminator, so the file gets an untrained one.")
    if model.network.class_means:
        notice("The format has one mean w for all classes, so truncated images differ from ours.")
    if not is_numbered(model.classes):
        notice(f"The format has no class names. From 0 up, they are {some(model.classes)}.")
    return "NVlabs' legacy.py"


def write_rosinality(model: LoadedModel, out: str, with_g: bool, with_d: bool) -> str:
    converted, config = to_rosinality(model.network), model.network.config
    if with_g:
        converted["g"] = to_rosinality(training_pair(model)[0])["g_ema"]
    if with_d:
        if (d := training_pair(model)[1]) is None:
            raise ValueError("it has no discriminator. Drop --disc.")
        converted["d"] = discriminator_to_rosinality(d)
    dist.save_checkpoint(converted, out)
    return (
        f"Generator(size={config.size[0]}, style_dim={config.latent}, n_mlp={config.n_mlp}, "
        f"channel_multiplier={config.channel_multiplier:g})"
    )


def write_vqvae(model: LoadedModel, out: str) -> str:
    dist.save_checkpoint(export_vqvae(model.network), out)
    return (
        "VQVAE(in_channel={channels}, channel={channel}, n_res_block={n_res_block}, "
        "n_res_channel={n_res_channel}, embed_dim={embed_dim}, n_embed={n_embed})"
    ).format_map(vars(model.network.config))


@training.command
def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("path", metavar="CKPT", help="the file to read")
    parser.add_argument(
        "out", nargs="?", metavar="OUT", help="the file to write (default: NAME-g_ema.pt, here)"
    )
    add = parser.add_argument_group("the model").add_argument
    add("--state", metavar="NAME", help="which saved weights to write (default: the EMA)")
    add("--gen", action="store_true", help="rosinality's format: also write `g`, without the EMA")
    add("--disc", action="store_true", help="rosinality's format: also write the discriminator")
    upstream.translate(parser, "convert_weight")
    args = parser.parse_intermixed_args()

    model = open_model(args.path, torch.device("cpu"), args.state)
    if (kind := model.file["kind"]) not in ("gan", "vqvae"):
        raise UserError(f"{args.path} holds a {kind}. Upstream's formats take a gan or a vqvae.")
    out = args.out or f"{Path(args.path).stem}-{'g_ema' if kind == 'gan' else kind}.pt"
    if os.path.lexists(out):
        raise UserError(f"{out} exists already. Remove it, or give another OUT.")
    if (pickled := Path(out).suffix.lower() == ".pkl") and kind == "vqvae":
        raise UserError(f"{out}: NVlabs' .pkl holds only GANs. End a VQ-VAE's name with .pt.")
    if kind == "vqvae" or pickled:
        parser.refuse(["gen", "disc"], "outside rosinality's format for a GAN")

    with as_user_error(args.path), warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        if kind == "vqvae":
            reader = write_vqvae(model, out)
        elif pickled:
            reader = write_nvlabs(model, out)
        else:
            reader = write_rosinality(model, out, args.gen, args.disc)
    for remark in dict.fromkeys(str(remark.message) for remark in remarks):
        notice(f"warning: {remark}")
    notice(f"Wrote {out}, for {reader}")


if __name__ == "__main__":
    main()
