"""Export a model: as one weights-only file to share, or in another project's format.

The extension of OUT chooses the format. A .safetensors holds any model, with its tokenizer if it
generates codes or latents. A .pkl is for NVlabs' stylegan2-ada-pytorch, and a .pt for rosinality's
StyleGAN2 or VQ-VAE. A folder holds a VQGAN for diffusers. CKPT is ours or upstream's.

Examples:
  python convert_weight.py runs/transformer_ar-codes/checkpoint/010000.pt photos.safetensors
  python convert_weight.py runs/gan-photos/checkpoint/010000.pt photos.pkl
  python convert_weight.py runs/vqvae-photos/checkpoint/010000.pt vqvae.pt
  python convert_weight.py runs/vqgan-photos/checkpoint/010000.pt my-vae/
"""

import warnings
from argparse import SUPPRESS
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from cli import flags, outputs, upstream
from cli.console import notice
from cli.launch import add_kinds_early
from cli.model_flags import add_model_flags, open_models
from cli.models import LoadedModel
from cli.script import command
from errors import UserError, as_user_error, import_extra
from model.kinds import keywords

EXPORT_FLAGS = ("gen", "disc", "scaling_factor")  # for exporters with keywords of these names


def write_weights_only(model: LoadedModel, out: Path) -> str:
    """Like the exporters, it returns the name of what can open the file."""
    portable = import_extra("model.importers.portable", "safetensors", "A .safetensors file")
    file = model.weights_only()
    if model.tokenizer:
        file.tokenizer = model.tokenizer.weights_only()
    for name, value in file.architecture.items():
        if isinstance(value, str) and value != (own := model.file.architecture.get(name, value)):
            notice(f"The file names {own} only as `{value}`. Its users give --config {name}=PATH.")
    portable.write_safetensors(file, out)
    return "sample.py, evaluate.py, --finetune and model.load"


def suffix_of(out: str) -> str:
    """It is empty for a folder."""
    return "" if out.endswith("/") else Path(out).suffix.lower()


def choose_writer(parser: flags.Parser, model: LoadedModel, out: str) -> Callable[[Path], str]:
    suffix, exports = suffix_of(out), model.kind.exports
    if suffix == ".safetensors":
        parser.refuse(EXPORT_FLAGS, "to a .safetensors file")
        return partial(write_weights_only, model)
    if not (export := exports.get(".pt" if suffix in (".pth", ".ckpt") else suffix)):
        formats = " or ".join(f"a {name or 'folder'}" for name in (".safetensors", *exports))
        raise UserError(f"{out} cannot hold {model}. Give {formats}.")
    taken = keywords(export, 3)
    parser.refuse(set(EXPORT_FLAGS) - taken.keys(), f"to {model} in this format")
    options = {name: value for name, value in parser.typed().items() if name in taken}
    return partial(export, model.network, model.file, **options)


@command
def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("path", metavar="CKPT", help="the file to read, or a run folder")
    parser.add_argument(
        "out", nargs="?", metavar="OUT", help="the file to write (default: NAME-g_ema.pt, here)"
    )
    add_model_flags(parser, generators=False)
    add = parser.add_argument_group("what to write").add_argument
    for name in ("--ckpt", "--amp", "--compile"):
        add(name, nargs="?", help=SUPPRESS)
    add("--tokenizer", metavar="FILE", help="a generator's (default: the one it was trained with)")
    add("--gen", action="store_true", help="rosinality's format: also write `g`, without the EMA")
    add("--disc", action="store_true", help="rosinality's format: also write the discriminator")
    add("--scaling_factor", type=flags.rate, help="diffusers' format (default: the model's own)")
    outputs.add_flag(parser)
    parser.add_kinds_flag()
    add_kinds_early()
    upstream.translate(parser, "convert_weight")
    args = parser.parse_intermixed_args()
    parser.refuse(["ckpt"], "here, where CKPT comes first")
    parser.refuse(["amp", "compile"], "to an export")

    model = open_models(vars(args) | {"ckpt": args.path}, torch.device("cpu"))
    name = model.file.kind if model.kind.state == "model" else model.kind.ema
    out = args.out or f"{Path(model.file.path).stem}-{name}.pt"
    write = choose_writer(parser, model, out)
    inputs = [model.file.path, *filter(None, [args.tokenizer])]
    names = None if suffix_of(out) else ()
    with (
        outputs.writing(out, inputs, args.overwrite, replace=False, names=names) as output,
        as_user_error(args.path),
        warnings.catch_warnings(record=True) as remarks,
    ):
        warnings.simplefilter("always")
        reader = write(output.path)
    for remark in dict.fromkeys(str(remark.message) for remark in remarks):
        notice(f"warning: {remark}")
    notice(f"Wrote {out}, for {reader}")


if __name__ == "__main__":
    main()
