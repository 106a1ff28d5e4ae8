"""Translates the commands of rosinality/stylegan2-pytorch that differ from ours."""

import os
from pathlib import Path

from cli import flags
from cli.console import notice

from .dialect import PATH, REQUIRED, Command, Dialect, Native


def _sampling(command: Command, default_truncation: float) -> Native:
    if (truncation := command.own.get("truncation", default_truncation)) > 1:
        command.drop("above 1, as in rosinality's script", "truncation")
    truncated = {"--truncation": truncation, "--truncation_mean": 4096} if truncation < 1 else {}
    return {"--layout": "rosinality", "--noise": "random", **truncated}


def _generate(command: Command) -> Native:
    defaults = {"--ckpt": "stylegan2-ffhq-config-f.pt", "--pics": 20}
    return defaults | _sampling(command, 1) | {"out": "sample/"}


def _apply_factor(command: Command) -> Native:
    if not (saved := os.path.exists(command.factor)):
        notice(
            f"warning: {command.factor} does not exist, so the directions are computed from "
            "--ckpt. Their signs may differ."
        )
    degree = command.own.get("degree", command.d)
    return {
        "--direction": command.index,
        "--degree": degree,
        "--n_sample": command.n,
        "--factors": saved and command.factor,
        **_sampling(command, 0.7),
        "out": f"{command.out_prefix}_index-{command.index}_degree-{degree}.png",
    }


def _convert_weight(command: Command) -> Native:
    command.ignore("the file is read without NVlabs' code", "repo")
    command.ignore("it is read from the file", "channel_multiplier")
    return {"path": command.path, "out": f"{Path(command.path).stem}.pt"}


# sample.py has all of this script's flags. It rejects the command only because OUT is missing.
GENERATE = Dialect("rosinality's generate.py", ["--sample", "--pics"], {}, _generate)
APPLY_FACTOR = Dialect(
    "rosinality's apply_factor.py",
    ["--index", "-i", "-d", "-n", "--out_prefix"],
    {
        "factor": {},
        "--index -i": {"type": flags.up_to(2**16, 0), "default": 0},
        "-d": {"type": flags.real, "default": 5},
        "-n": {"type": flags.samples, "default": 7},
        "--out_prefix": {"default": "factor"},
    },
    _apply_factor,
)
CONVERT_WEIGHT = Dialect(
    "rosinality's convert_weight.py",
    ["--repo"],
    {"path": PATH, "--repo": REQUIRED, "--channel_multiplier": {"type": flags.rate}},
    _convert_weight,
)
