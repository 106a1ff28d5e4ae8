"""The flags that name a model and its sampling options, and the code that reads them."""

import argparse
import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

import distributed as dist
from errors import UserError, as_user_error
from model.kinds import KINDS, keywords
from model.pixelsnail_sampler import PriorPair
from model.precision import DTYPES, amp_name
from model.settings import Settings
from model.spec import CODE_FIELDS

from . import flags
from .console import notice
from .launch import check_compiler
from .models import LoadedModel, open_model
from .ranks import check_same
from .tokenizers import attach_tokenizer, sized_for

if TYPE_CHECKING:
    from model.text import TextEncoder

# Each goes to the keyword of that name in a network's `generate`: (spellings, type, help).
OPTIONS: dict[str, tuple[str, Callable[[str], object], str]] = {
    "guidance": (
        "--guidance",
        flags.weight,
        "classifier-free guidance scale (default: mostly 1, none)",
    ),
    "guidance_interval": (
        "--guidance_interval",
        flags.interval,
        "diffusion: guide only between these times, as in 0.2,1; 0 is noise",
    ),
    "negative_prompt": (
        "--negative_prompt",
        str,
        "diffusion: the text that guidance moves away from",
    ),
    "sampler": (
        "--sampler",
        str,
        "diffusion: euler, heun or sde; ddim for DiT (default: the model's)",
    ),
    "steps": ("--steps", flags.samples, "sampling steps (default: the model's)"),
    "truncation": ("--truncation --trunc", flags.real, "GAN: truncation psi (default: 1, none)"),
    "noise": ("--noise", str, "GAN: noise maps, const (default; random in scores), random or none"),
    "temperature": ("--temp --temperature", flags.weight, "0 is greedy (default: the model's)"),
    "top_k": ("--top_k", flags.natural, "top-k sampling (default: 0, all codes)"),
    "top_p": ("--top_p", flags.fraction, "nucleus sampling (default: 1, all codes)"),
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
# The keywords of `generate` that a mode fills in for each batch.
_CONDITIONS = ("prompt", "input", "given", "mask", "turn", "strength")


def add_option_flags(parser: flags.Parser) -> list[str]:
    """A flag for each of OPTIONS, and for each other keyword of a kind's `generate` or modes.

    Call it last. It returns their names. Values stay text until `read_options` has the model.
    """
    add = parser.add_argument_group("sampling options").add_argument
    names = [add(*x[0].split(), dest=name, help=x[2]).dest for name, x in OPTIONS.items()]
    for kind_name, kind in KINDS.items():
        functions = [(getattr(kind.network, "generate", None), 3), *((x, 2) for x in kind.modes)]
        for function, skip in functions:
            for name, x in keywords(function, skip).items() if callable(function) else ():
                if name not in (*parser.defaults(), *_CONDITIONS):
                    is_switch = type(x.default) is bool or x.annotation in (bool, "bool")
                    action = flags.Switch if is_switch else "store"
                    add(f"--{name}", action=action, help=f"of a {kind_name} model")
                    names.append(name)
    return names


def convert_option(name: str, value: object, default: object) -> object:
    """An option's text as a value. A keyword of a user's has the type of its default."""
    convert: Callable[[str], object] = flags.literal
    if name in OPTIONS and (OPTIONS[name][1] is not str or type(default) is not float):
        convert = OPTIONS[name][1]
    elif type(default) is float or type(default) is str:
        convert = type(default)
    try:
        return convert(value) if isinstance(value, str) else value
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise UserError(f"{OPTIONS.get(name, [f'--{name}'])[0].split()[0]}: {error}") from error


def read_options(model: LoadedModel, typed: flags.Flags) -> Settings:
    """Keywords for `model.generate`: the `typed` flags that it takes, and else its defaults."""
    options = {name: x for name, x in model.options.items() if name not in _CONDITIONS}
    for name, default in options.items():
        if name in typed:
            options[name] = convert_option(name, typed[name], default)
        elif default is inspect.Parameter.empty:
            raise UserError(f"{model} needs --{name}.")
    if options.get("guidance") not in (None, 1) and model.spec.label_dropout == 0:
        raise UserError(
            f"--guidance needs a model that was also trained on unlabelled samples, and {model} "
            "was trained with --label_dropout 0."
        )
    return options


class _Once(argparse.Action):
    def __call__(
        self, _: object, args: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        if getattr(args, self.dest, None) not in (None, value):
            raise argparse.ArgumentError(self, "it is given twice, and this script takes one model")
        setattr(args, self.dest, value)


def add_model_flags(parser: flags.Parser, generators: bool = True, several: bool = False) -> None:
    """The flags that `open_models` reads. Without `generators`, only those for a tokenizer."""
    add = parser.add_argument_group("the model").add_argument
    text = "a checkpoint, ours or upstream's, or a run folder"
    if several:
        add("--ckpt", action="append", metavar="FILE", help=f"{text}; repeat the flag for more")
    else:
        add("--ckpt", action=_Once, metavar="FILE", help=text)
    add("--state", metavar="NAME", help="which saved weights to use (default: the EMA, if any)")
    add("--size", type=flags.size, help="pixels: 64, or 64x96 (default: as in training)")
    add(
        "--old_relu",
        action=flags.Switch,
        help="upstream's VQ-VAE is from before 2021-01-23 (default: whichever fits the images)",
    )
    flags.add_config_flag(add)
    add(
        "--amp",
        choices=list(DTYPES),
        help="mixed precision (default: off; bf16 if large, on a GPU)",
    )
    add("--compile", action="store_true", help="use torch.compile")
    if generators:
        add("--text_encoder", metavar="NAME", help="the model's text encoder, if it has moved")
        add(
            "--tokenizer",
            "--vqvae",
            metavar="FILE",
            help="decodes a generator's codes or latents (default: the one it was trained with)",
        )
        add("--top", metavar="FILE", help="in place of --ckpt: the top PixelSNAIL prior")
        add("--bottom", metavar="FILE", help="with --top: the bottom PixelSNAIL prior")


def open_models(given: flags.Flags, device: torch.device, decode: bool = True) -> LoadedModel:
    """The model that the flags `given` name. If it must `decode`, it comes with its tokenizer."""
    path, top, bottom = (given.get(name) for name in ("ckpt", "top", "bottom"))
    common: flags.Flags = {name: given.get(name) for name in ("state", "size", "old_relu")}
    settings = dict(given.get("config") or ())
    if top and bottom and not path:
        if settings or given.get("text_encoder"):
            raise UserError("--config and --text_encoder do not apply without --ckpt. Drop them.")
        model = _open_priors(top, bottom, given.get("tokenizer"), device, **common)
    elif top or bottom or not path:
        raise UserError("give either --ckpt FILE, or both --top and --bottom.")
    else:
        model = open_model(path, device, **common, **settings)
        _open_text_encoder(model, given.get("text_encoder"))
        if model.generates or decode or given.get("tokenizer"):
            attach_tokenizer(model, given.get("tokenizer"))
    check_same(
        {"the model": model.network, "the tokenizer": model.tokenizer and model.tokenizer.network}
    )
    _accelerate(model, given.get("amp"), bool(given.get("compile")))
    return model


def _open_text_encoder(model: LoadedModel, name: str | None) -> None:
    if not model.spec.text_encoder:
        if name:
            raise UserError(f"--text_encoder does not apply to {model}, which has none. Drop it.")
    elif name:
        model.network.config = replace(model.network.config, text_encoder=name)


def _accelerate(model: LoadedModel, amp: str | None, compiled: bool) -> None:
    if compiled:
        check_compiler(model.device)
    dtype = DTYPES[amp or "off"]
    if model.tokenizer:
        model.tokenizer.accelerate(dtype, compiled)
    if not amp and (dtype := getattr(model.network, "default_precision", dtype)) != torch.float32:
        notice(f"The {model.file.kind} runs in {amp_name(dtype)}. --amp off uses float32.")
    model.accelerate(dtype, compiled)


def load_text_encoder(model: LoadedModel) -> "TextEncoder | None":
    """The model's text encoder, or None. Its first use may have to download it."""
    with dist.extra_time(), as_user_error():
        return model.network.text_encoder if model.spec.text_encoder else None


def _open_priors(
    top_path: str,
    bottom_path: str,
    vqvae_path: str | None,
    device: torch.device,
    state: str | None,
    size: tuple[int, int] | None,
    old_relu: bool | None,
) -> LoadedModel:
    """A top and a bottom PixelSNAIL and their VQ-VAE, as one generator."""
    top, bottom = (
        open_model(_in_checkpoint_folder(path), device, state, "pixelsnail", size)
        for path in (top_path, bottom_path)
    )
    above, below = top.network.config, bottom.network.config
    if (above.hier, below.hier) != ("top", "bottom"):
        raise UserError(
            f"--top is a {above.hier} prior and --bottom a {below.hier} one. Are they swapped?"
        )
    compared = (
        [*CODE_FIELDS, "classes"] if top.spec.classes and bottom.spec.classes else CODE_FIELDS
    )
    difference = top.spec.difference(bottom.spec, compared)
    if below.grid != tuple(2 * side for side in above.grid):
        difference = f"grids ({below.grid} is not twice {above.grid})"
    if difference:
        raise UserError(
            f"--top {top_path} and --bottom {bottom_path} differ in their {difference}. "
            "Train both on the same codes."
        )
    attach_tokenizer(
        top, vqvae_path and _in_checkpoint_folder(vqvae_path), kind="vqvae", old_relu=old_relu
    )
    assert top.tokenizer
    vqvae = sized_for(top.tokenizer, "top", above.grid)
    if vqvae.network.n_embed != above.n_embed:
        raise UserError(
            f"the priors have {above.n_embed} codes, and {vqvae} has {vqvae.network.n_embed}. "
            "Give the VQ-VAE that they were trained with."
        )
    file = replace((bottom if bottom.spec.classes else top).file, kind="priors", step=None)
    return LoadedModel(PriorPair([top.network, bottom.network]), file, top.states, vqvae)


def _in_checkpoint_folder(path: str) -> str:
    """rosinality's sample.py takes file names inside `checkpoint/`."""
    inside = os.path.join("checkpoint", path)
    return inside if not os.path.exists(path) and os.path.exists(inside) else path
