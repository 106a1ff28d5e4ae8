"""The commands of rosinality/stylegan2-pytorch that differ from ours."""

import os
from pathlib import Path

from checkpoints import open_checkpoint
from errors import UserError
from runtime.console import notice
from training import flags

from .dialect import PATH, REQUIRED, Command, Dialect, Native

_DEFAULT_CKPT = "stylegan2-ffhq-config-f.pt"


def _drawing(command: Command, default: float) -> Native:
    if (truncation := command.own.get("truncation", default)) > 1:
        command.drop("above 1, as in rosinality's script", "truncation")
    truncated = {"--truncation": truncation, "--truncation_mean": 4096} if truncation < 1 else {}
    return {"--layout": "rosinality", "--noise": "random", **truncated}


def _is_generate(command: Command) -> bool:
    """It has no flag that we lack. What tells it from a command of ours that forgot OUT is that it draws from a GAN."""
    own = command.own
    theirs = {
        "ckpt",
        "size",
        "sample",
        "pics",
        "truncation",
        "truncation_mean",
        "channel_multiplier",
    }
    if own.keys() - theirs - {"device", "batch", "n_gpu", "timeout", "local_rank"}:
        return False
    path = own.get("ckpt", _DEFAULT_CKPT)
    return bool(own.keys() & {"sample", "pics"}) or (
        os.path.isfile(path) and open_checkpoint(path)["kind"] == "gan"
    )


def _generate(command: Command) -> Native:
    return {"--ckpt": _DEFAULT_CKPT, "--pics": 20, **_drawing(command, 1), "out": "sample/"}


def _apply_factor(command: Command) -> Native:
    if not (saved := os.path.exists(command.factor)):
        notice(
            f"warning: {command.factor} does not exist, so the directions are found in --ckpt. Signs may differ."
        )
    degree, count = command.own.get("degree", command.d), command.n
    native = {
        "--direction": command.index,
        "--degree": degree,
        "--n_sample": count,
        "--factors": saved and command.factor,
    }
    return (
        native
        | _drawing(command, 0.7)
        | {"out": f"{command.out_prefix}_index-{command.index}_degree-{degree}.png"}
    )


def _factorize(command: Command) -> Native:
    raise UserError(
        f"{command.checkpoint} stands where OUT should. To draw from it, give it as --ckpt. The step of rosinality's "
        "closed_form_factorization.py is not needed here, since directions are found in the checkpoint itself."
    )


def _convert_weight(command: Command) -> Native:
    command.ignore("the file is read without NVlabs' code", "repo")
    command.ignore("it is read from the file", "channel_multiplier")
    return {"path": command.path, "out": f"{Path(command.path).stem}.pt"}


GENERATE = Dialect("rosinality's generate.py", {}, _generate, guess=_is_generate)
APPLY_FACTOR = Dialect(
    "rosinality's apply_factor.py",
    {
        "factor": {},
        "--index -i": {"type": flags.up_to(2**16, 0), "default": 0},
        "--out_prefix": {"default": "factor"},
    }
    | {"-d": {"type": flags.real, "default": 5}, "-n": {"type": flags.samples, "default": 7}},
    _apply_factor,
    signs=["--index", "-i", "-d", "-n", "--out_prefix"],
    guess=lambda command: command.factor.endswith(".pt"),
)
FACTORIZE = Dialect(
    "rosinality's closed_form_factorization.py",
    {"checkpoint": {}, "--out": {}},
    _factorize,
    guess=lambda command: command.checkpoint.endswith(".pt") and not command.own,
)
CONVERT_WEIGHT = Dialect(
    "rosinality's convert_weight.py",
    {"path": PATH, "--repo": REQUIRED, "--channel_multiplier": {"type": flags.rate}},
    _convert_weight,
    signs=["--repo"],
)
