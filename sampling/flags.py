"""The flags that sample.py, evaluate.py and extract_code.py share, and the code that reads them."""

import inspect
from argparse import ArgumentParser, Namespace
from typing import Any

import torch

from checkpoints import LoadedModel, check_shape, open_model, open_tokenizer
from errors import UserError
from model.tokenizer import Tokenizer
from training import flags

from .pixelsnail import open_priors

# Each goes to the argument of that name in a network's `generate`: (spellings, type, help).
GENERATE_FLAGS: dict[str, tuple[str, Any, str]] = {
    "truncation": (
        "--truncation --trunc",
        flags.real,
        "GAN: truncation psi; 0 gives the mean image (default: 1, none)",
    ),
    "temperature": ("--temp", flags.weight, "temperature; 0 is greedy (default: 1; masked: 0.8)"),
    "top_k": ("--top_k", flags.natural, "top-k sampling (default: 0, all codes)"),
    "top_p": ("--top_p", flags.fraction, "nucleus sampling (default: 1, all codes)"),
    "guidance": (
        "--guidance",
        flags.weight,
        "transformer: classifier-free guidance scale (default: 1, none)",
    ),
    "steps": (
        "--steps",
        flags.samples,
        "masked transformer: decoding steps (default: 2 * sqrt(codes in a sample))",
    ),
}


def add_generate_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("generator settings").add_argument
    for name, (spellings, convert, text) in GENERATE_FLAGS.items():
        add(*spellings.split(), dest=name, type=convert, help=text)


def generate_options(args: Any, model: LoadedModel) -> dict[str, Any]:
    """Keyword arguments for `model.generate`, with the network's defaults for absent flags."""
    if args.guidance not in (None, 1) and model.file["flags"].get("label_dropout") == 0:
        raise UserError(
            f"--guidance needs a model that was also trained on unlabelled samples, and {model} "
            "was trained with --label_dropout 0."
        )
    accepted = inspect.signature(model.network.generate).parameters
    options = {}
    for name, (spellings, _, _) in GENERATE_FLAGS.items():
        value = getattr(args, name)
        if name in accepted:
            options[name] = accepted[name].default if value is None else value
        elif value is not None:
            raise UserError(f"{spellings.split()[0]} does not apply to {model}. Drop it.")
    return options


def add_model_flags(parser: ArgumentParser, generators: bool = True) -> None:
    """The flags that `open_models` reads. Without `generators`, only those for a tokenizer."""
    add = parser.add_argument_group("the model").add_argument
    add("--ckpt", metavar="FILE", help="a checkpoint, ours or upstream's")
    add("--state", metavar="NAME", help="which saved weights to use (default: the EMA, if any)")
    add("--size", type=flags.size, help="pixels: 64, or 64x96 (default: as in training)")
    add("--old_relu", action="store_true", help="upstream's VQ-VAE was trained before 2021-01-23")
    if generators:
        add(
            "--tokenizer",
            "--vqvae",
            metavar="FILE",
            help="decodes a generator's codes (default: the one that it was trained with)",
        )
        add("--top", metavar="FILE", help="in place of --ckpt: the top PixelSNAIL prior")
        add("--bottom", metavar="FILE", help="with --top: the bottom PixelSNAIL prior")


def open_models(args: Any, device: torch.device) -> LoadedModel | None:
    """The model that the flags name, if any. A generator of codes comes with its tokenizer."""
    if args.top and args.bottom and not args.ckpt:
        return open_priors(
            args.top, args.bottom, args.tokenizer, device, args.state, args.size, args.old_relu
        )
    if args.top or args.bottom:
        raise UserError("give either --ckpt FILE, or both --top and --bottom.")
    if not args.ckpt:
        return None

    model = open_model(args.ckpt, device, args.state, size=args.size, old_relu=args.old_relu)
    generates = hasattr(model.network, "generate") and not isinstance(model.network, Tokenizer)
    if generates and "tokenizer" in model.file.get("data", {}):
        subject = f"{args.ckpt} was trained on"
        model.tokenizer = open_tokenizer(args.tokenizer, device, model.codes_from, subject)
        if {"levels", "n_embed"} <= (shape := model.file["architecture"]).keys():
            check_shape(subject, shape["levels"], shape["n_embed"], model.tokenizer)
    elif args.tokenizer:
        raise UserError(f"--tokenizer or --vqvae does not apply to {model}. Drop it.")
    return model


class ReadFlags:
    """Stands in for `args` and notes which flags are read. One that is never read has no effect."""

    def __init__(self, args: Namespace) -> None:
        self.peek = args  # reading from this does not count
        self.unread = set(vars(args))

    def __getattr__(self, name: str) -> Any:
        self.unread.discard(name)
        return getattr(self.peek, name)
