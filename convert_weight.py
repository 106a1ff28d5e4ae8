"""Write a GAN or a VQ-VAE in the layout of an upstream repository, for the tools that are built on it.

An OUT that ends in .pkl is for NVlabs' stylegan2-ada-pytorch, and any other for rosinality's code. CKPT is one of our
checkpoints or one of upstream's, NVlabs' pickles of the TensorFlow era too.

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
from model import Discriminator, Generator
from model.importers.rosinality import discriminator_to_rosinality, to_rosinality
from model.importers.to_nvlabs import to_nvlabs
from model.importers.vqvae import export_vqvae
from model.kinds import build
from runtime.console import some
from training import flags

__all__: list[str] = []


def _trained_pair(model: LoadedModel) -> tuple[Generator, Discriminator | None]:
    """The generator that was not averaged, or else the one that is, and the discriminator if the file has one."""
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


def _nvlabs(model: LoadedModel, out: str) -> str:
    g, d = _trained_pair(model)
    data = to_nvlabs(model.network, g, d)
    if dist.is_primary():
        with replacing(Path(out)) as file:
            file.write(data)
    if d is None:
        training.notice(
            f"warning: {model} has no discriminator. NVlabs' loader demands one, so it is an untrained one."
        )
    if model.network.class_means:
        training.notice(
            "The layout has one mean w for all classes, so truncated images will differ from ours."
        )
    if not is_numbered(model.classes):
        training.notice(
            f"The layout has no names for classes. From 0 up, they are {some(model.classes)}."
        )
    return "NVlabs' legacy.py"


def _rosinality(model: LoadedModel, out: str, with_g: bool, with_d: bool) -> str:
    converted, config = to_rosinality(model.network), model.network.config
    if with_g or with_d:
        g, d = _trained_pair(model)
        if with_d and d is None:
            raise ValueError("it has no discriminator. Drop --disc.")
        converted |= {"g": to_rosinality(g)["g_ema"]} if with_g else {}
        converted |= {"d": discriminator_to_rosinality(d)} if with_d and d else {}
    dist.save_checkpoint(converted, out)
    return (
        f"Generator(size={config.size[0]}, style_dim={config.latent}, n_mlp={config.n_mlp}, "
        f"channel_multiplier={config.channel_multiplier:g})"
    )


def _vqvae(model: LoadedModel, out: str) -> str:
    dist.save_checkpoint(export_vqvae(model.network), out)
    config, names = (
        model.network.config,
        ("channel", "n_res_block", "n_res_channel", "embed_dim", "n_embed"),
    )
    return f"VQVAE(in_channel={config.channels}, {', '.join(f'{name}={getattr(config, name)}' for name in names)})"


@training.command
def _main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("path", metavar="CKPT", help="the file to read")
    parser.add_argument(
        "out", nargs="?", metavar="OUT", help="the file to write (default: NAME-g_ema.pt, here)"
    )
    add = parser.add_argument_group("the model").add_argument
    add("--state", metavar="NAME", help="which saved weights to write (default: the averaged ones)")
    add(
        "--gen",
        action="store_true",
        help="rosinality's layout: also write `g`, which is not averaged",
    )
    add("--disc", action="store_true", help="rosinality's layout: also write the discriminator")
    upstream.translate(parser, "convert_weight")
    args = parser.parse_intermixed_args()

    model = open_model(args.path, torch.device("cpu"), args.state)
    if (kind := model.file["kind"]) not in ("gan", "vqvae"):
        raise UserError(
            f"{args.path} holds a {kind} model. Only a gan or a vqvae can be written in upstream's layout."
        )
    out = args.out or f"{Path(args.path).stem}-{'g_ema' if kind == 'gan' else kind}.pt"
    pickled = Path(out).suffix.lower() == ".pkl"
    if os.path.lexists(out):
        raise UserError(f"{out} exists already. Remove it, or give another OUT.")
    if kind == "vqvae" and pickled:
        raise UserError(
            f"{out}: a .pkl is NVlabs' layout, which holds only GANs. End a VQ-VAE's name with .pt."
        )
    parser.refuse(["gen", "disc"] * (kind == "vqvae"), f"to {model}")
    parser.refuse(
        ["gen", "disc"] * pickled,
        "for a .pkl, which always holds all three networks",
        harmless=True,
    )

    with as_user_error(args.path), warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        if kind == "vqvae":
            reader = _vqvae(model, out)
        else:
            reader = (
                _nvlabs(model, out) if pickled else _rosinality(model, out, args.gen, args.disc)
            )
    for remark in dict.fromkeys(str(remark.message) for remark in remarks):
        training.notice(f"warning: {remark}")
    training.notice(f"Wrote {out}, for {reader}")


if __name__ == "__main__":
    _main()
