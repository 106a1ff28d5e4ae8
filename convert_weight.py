"""Export a model: as one weights-only file to share, or in an upstream repository's format.

The extension of OUT chooses the format. A .safetensors holds any model, with its tokenizer if it
generates codes. A .pkl is for NVlabs' stylegan2-ada-pytorch, and a .pt for rosinality's StyleGAN2
or VQ-VAE. CKPT is any model file, ours or upstream's.

Examples:
  python convert_weight.py runs/transformer_ar-codes/checkpoint/010000.pt photos.safetensors
  python convert_weight.py runs/gan-photos/checkpoint/010000.pt photos.pkl
  python convert_weight.py runs/vqvae-photos/checkpoint/010000.pt vqvae.pt
"""

import warnings
from argparse import SUPPRESS, Namespace
from functools import partial
from pathlib import Path

import torch

import gan_presets
import training
import upstream
from checkpoints import (
    LoadedModel,
    held_tokenizer,
    is_numbered,
    open_checkpoint,
    open_model,
    open_tokenizer,
    open_with_tokenizer,
    places_near,
)
from distributed import save_checkpoint
from errors import UserError, as_user_error, import_extra
from model.importers.rosinality import discriminator_to_rosinality, to_rosinality
from model.importers.to_nvlabs import to_nvlabs
from model.importers.vqvae import export_vqvae
from model.kinds import build, weights_only
from model.stylegan2 import Discriminator, Generator
from runtime import outputs
from runtime.console import notice, some
from sampling.flags import add_model_flags, model_options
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


def write_nvlabs(model: LoadedModel, out: Path) -> str:
    """Like the other writers, it returns the name of what can open the file."""
    g, d = training_pair(model)
    out.write_bytes(to_nvlabs(model.network, g, d))
    if d is None:
        notice(f"warning: {model} has no discriminator, so the file gets an untrained one.")
    if model.network.class_means:
        notice("The format has one mean w for all classes, so truncated images differ from ours.")
    if not is_numbered(model.classes):
        notice(f"The format has no class names. From 0 up, they are {some(model.classes)}.")
    return "NVlabs' legacy.py"


def write_rosinality(model: LoadedModel, out: Path, with_g: bool, with_d: bool) -> str:
    converted, config = to_rosinality(model.network), model.network.config
    if with_g:
        converted["g"] = to_rosinality(training_pair(model)[0])["g_ema"]
    if with_d:
        if (d := training_pair(model)[1]) is None:
            raise ValueError("it has no discriminator. Drop --disc.")
        converted["d"] = discriminator_to_rosinality(d)
    save_checkpoint(converted, out)
    return (
        f"Generator(size={config.size[0]}, style_dim={config.latent}, n_mlp={config.n_mlp}, "
        f"channel_multiplier={config.channel_multiplier:g})"
    )


def write_vqvae(model: LoadedModel, out: Path) -> str:
    save_checkpoint(export_vqvae(model.network), out)
    return (
        "VQVAE(in_channel={channels}, channel={channel}, n_res_block={n_res_block}, "
        "n_res_channel={n_res_channel}, embed_dim={embed_dim}, n_embed={n_embed})"
    ).format_map(vars(model.network.config))


def write_weights_only(model: LoadedModel, out: Path) -> str:
    portable = import_extra("model.importers.portable", "safetensors", "A .safetensors file")
    if tokenizer := model.tokenizer:  # record the tokenizer, which an upstream file does not
        model.file["data"] = model.file.get("data", {}) | {"tokenizer": tokenizer.identity()}
    file = weights_only(model.network, model.file)
    held = {"tokenizer": weights_only(tokenizer.network, tokenizer.file)} if tokenizer else {}
    portable.write_safetensors(file | held, out)
    return "sample.py, evaluate.py, --finetune and model.load"


def open_source_model(args: Namespace) -> LoadedModel:
    """The model, with its tokenizer if it generates codes."""
    cpu, options = torch.device("cpu"), model_options(args)
    if open_checkpoint(args.path)["kind"] != "pixelsnail":
        return open_with_tokenizer(args.path, cpu, args.tokenizer, **options)
    prior = open_model(args.path, cpu, args.state)  # one of two priors; sample.py pairs them
    if "tokenizer" in prior.file and not args.tokenizer:
        prior.tokenizer = held_tokenizer(prior)
    else:
        where = (args.tokenizer, cpu, prior.codes_from, f"{args.path} learnt", places_near(prior))
        prior.tokenizer = open_tokenizer(*where, size=args.size, old_relu=args.old_relu)
    return prior


@training.command
def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("path", metavar="CKPT", help="the file to read")
    parser.add_argument(
        "out", nargs="?", metavar="OUT", help="the file to write (default: NAME-g_ema.pt, here)"
    )
    add_model_flags(parser, generators=False)
    add = parser.add_argument_group("what to write").add_argument
    add("--ckpt", help=SUPPRESS)  # it is positional here
    add("--tokenizer", metavar="FILE", help="a generator's (default: the one it was trained with)")
    add("--gen", action="store_true", help="rosinality's format: also write `g`, without the EMA")
    add("--disc", action="store_true", help="rosinality's format: also write the discriminator")
    outputs.add_flag(parser)
    upstream.translate(parser, "convert_weight")
    args = parser.parse_intermixed_args()
    parser.refuse(["ckpt"], "here, where CKPT comes first")

    model = open_source_model(args)
    kind = model.file["kind"]
    out = args.out or f"{Path(args.path).stem}-{'g_ema' if kind == 'gan' else kind}.pt"
    if (suffix := Path(out).suffix.lower()) == ".safetensors":
        write = write_weights_only
    elif kind == "gan" and suffix == ".pkl":
        write = write_nvlabs
    elif kind == "gan":
        write = partial(write_rosinality, with_g=args.gen, with_d=args.disc)
    elif kind == "vqvae" and suffix != ".pkl":
        write = write_vqvae
    else:
        raise UserError(
            f"{out} cannot hold {model}. A .pkl is for a gan, and a .pt for a gan or a vqvae. "
            "A .safetensors takes any model."
        )
    if kind != "gan" or suffix in (".pkl", ".safetensors"):
        # A .pkl holds both anyway.
        parser.refuse(["gen", "disc"], "outside rosinality's format for a GAN", suffix == ".pkl")

    inputs = [args.path, *filter(None, [args.tokenizer])]
    with (
        outputs.writing(out, inputs, args.overwrite, replace=False) as output,
        as_user_error(args.path),
        warnings.catch_warnings(record=True) as remarks,
    ):
        warnings.simplefilter("always")
        reader = write(model, output.path)
    for remark in dict.fromkeys(str(remark.message) for remark in remarks):
        notice(f"warning: {remark}")
    notice(f"Wrote {out}, for {reader}")


if __name__ == "__main__":
    main()
