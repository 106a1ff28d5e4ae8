"""The flags that sample.py, evaluate.py and extract_code.py share, and the code that reads them."""

import ast
import inspect
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from functools import partial
from typing import Any

import torch

import distributed as dist
from checkpoints import LoadedModel, open_with_tokenizer
from errors import UserError, as_user_error
from model.text import TextEncoder
from model.tokenizer import Tokenizer
from model.transformer import Transformer
from runtime.console import notice
from runtime.precision import DTYPES, default_amp, speed_up
from training import flags, script
from training.launch import check_compiler

from .pixelsnail import open_priors

# Each goes to the argument of that name in a network's `generate`: (spellings, type, help).
GENERATE_FLAGS: dict[str, tuple[str, Any, str]] = {
    "truncation": (
        "--truncation --trunc",
        flags.real,
        "GAN: truncation psi; 0 gives the mean image (default: 1, none)",
    ),
    "temperature": (
        "--temp",
        flags.weight,
        "temperature; 0 is greedy (default: 1; masked with --order random: 0.8)",
    ),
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
        "masked transformer: decoding steps (default: 64; --order random: at most 2 * sqrt(codes))",
    ),
    "choice_temperature": (
        "--choice_temp",
        flags.weight,
        "masked transformer: keep the most confident codes first, under this much noise",
    ),
    "guidance_power": (
        "--guidance_power",
        flags.weight,
        "masked transformer: how late guidance rises to its scale; 0 is constant",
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
    defaults, options = getattr(model.network, "generate_defaults", {}), {}
    for name, (spellings, _, _) in GENERATE_FLAGS.items():
        value = getattr(args, name)
        if name in accepted:
            options[name] = defaults.get(name, accepted[name].default) if value is None else value
        elif value is not None:
            raise UserError(f"{spellings.split()[0]} does not apply to {model}. Drop it.")
    return options


def add_model_flags(parser: ArgumentParser, generators: bool = True, several: bool = False) -> None:
    """The flags that `open_models` reads. Without `generators`, only those for a tokenizer."""
    add = parser.add_argument_group("the model").add_argument
    add(
        "--ckpt",
        action="append" if several else "store",
        metavar="FILE",
        help="a checkpoint, ours or upstream's" + "; repeat the flag for more" * several,
    )
    add("--state", metavar="NAME", help="which saved weights to use (default: the EMA, if any)")
    add("--size", type=flags.size, help="pixels: 64, or 64x96 (default: as in training)")
    add(
        "--old_relu",
        action=BooleanOptionalAction,
        help="upstream's VQ-VAE is from before 2021-01-23 (default: whichever fits the images)",
    )
    add(
        "--config",
        type=_setting,
        action="append",
        metavar="KEY=VALUE",
        help="a setting that an upstream file does not record, as in heads=16",
    )
    add(
        "--amp",
        choices=list(DTYPES),
        help="mixed precision (default: off, but bf16 on a GPU for a transformer from --cfg B up)",
    )
    add("--compile", action="store_true", help="use torch.compile on a transformer or a tokenizer")
    if generators:
        add("--text_encoder", metavar="NAME", help="the model's text encoder, if it has moved")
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
    for name in ("config", "text_encoder", "amp", "compile"):
        if getattr(args, name) and not args.ckpt:
            raise UserError(f"--{name} does not apply without --ckpt. Drop it.")
    if args.top and args.bottom and not args.ckpt:
        return open_priors(
            args.top, args.bottom, args.tokenizer, device, args.state, args.size, args.old_relu
        )
    if args.top or args.bottom:
        raise UserError("give either --ckpt FILE, or both --top and --bottom.")
    if not args.ckpt:
        return None

    model = open_with_tokenizer(args.ckpt, device, args.tokenizer, **model_options(args))
    if model.takes_text:
        config = model.network.config
        with dist.extra_time(), as_user_error():  # it may be downloaded
            name = args.text_encoder or config.text_encoder
            model.network.text_encoder = TextEncoder(name, config.text_length, config.text_id)
    elif args.text_encoder:
        raise UserError(f"--text_encoder does not apply to {model}, which takes no text. Drop it.")
    return accelerated(model, args.amp, args.compile)


def accelerated(model: LoadedModel, amp: str | None, compiled: bool) -> LoadedModel:
    """Apply --amp and --compile to a transformer and its tokenizer, or to a tokenizer alone."""
    network, tokenizer = model.network, model.tokenizer or model
    if not isinstance(network, Transformer | Tokenizer):
        if compiled or amp not in (None, "off"):
            raise UserError(f"--amp and --compile do not apply to {model}. Drop them.")
        return model
    if compiled:
        check_compiler(model.device)
    tokenizer.speed_up = partial(speed_up, dtype=DTYPES[amp or "off"], compiled=compiled)
    tokenizer.speed_up(tokenizer.network)
    if isinstance(network, Transformer):
        script.memory_advice = "Try a smaller --batch."
        if not amp and (amp := default_amp(network.config.width, model.device)) != "off":
            notice(f"The transformer runs in {amp}. --amp off uses float32.")
        network.precision, network.compiled_sampling = DTYPES[amp or "off"], compiled
        for layer in (x for x in network.modules() if isinstance(x, torch.nn.Linear)):
            layer.to(network.precision)  # once, where autocast would do it at every step
    model.amp = None if amp == "off" else amp
    return model


def model_options(args: Any) -> dict[str, Any]:
    """The flags that go to `checkpoints.open_model`."""
    options = {name: getattr(args, name) for name in ("state", "size", "old_relu")}
    return options | {"config": dict(args.config or ())}


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.isidentifier()):
        raise ArgumentTypeError(f"expected KEY=VALUE, as in heads=16, got {text!r}")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value


class ReadFlags:
    """Stands in for `args` and notes which flags are read. One that is never read has no effect."""

    def __init__(self, args: Namespace) -> None:
        self.peek = args  # reading from this does not count
        self.unread = set(vars(args))

    def __getattr__(self, name: str) -> Any:
        self.unread.discard(name)
        return getattr(self.peek, name)
