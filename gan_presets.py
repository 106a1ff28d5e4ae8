"""The GAN's values that follow from other flags: the presets, the stddev group and the networks' shape."""

import math
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from errors import UserError, as_user_error
from model import GANConfig
from runtime.console import notice
from training.start import start_of

__all__ = ["PRESETS", "defaults", "gan_config", "stddev_group"]

_COLUMNS = (
    "kimg",
    "batch",
    "mbstd",
    "channel_multiplier",
    "lr",
    "r1",
    "ema_kimg",
    "ema_ramp",
    "n_mlp",
)
_TABLE = {
    "stylegan2": (25000, 32, 4, 2, 0.002, 10, 10, 0, 8),
    "paper256": (25000, 64, 8, 1, 0.0025, 1, 20, 0, 8),
    "paper512": (25000, 64, 8, 2, 0.0025, 0.5, 20, 0, 8),
    "paper1024": (25000, 32, 4, 2, 0.002, 2, 10, 0, 8),
    "cifar": (100000, 64, 32, 2, 0.0025, 0.01, 500, 0.05, 2),
    "small": (48, 8, 4, 2, 0.014, 0.05, 10, 0.1, 2),
}
# Ours was chosen by measurement (docs/results.md). With minutes to spend, many small updates count for most.
_SMALL = {
    "size": (32, 32),
    "channel_max": 32,
    "latent": 64,
    "d_n_mlp": 0,
    "loss": "r3gan",
    "augment": False,
}
_SMALL |= {"decay_lr": True}
PRESETS = ("auto", *_TABLE)


def _row(args: Namespace) -> dict[str, Any]:
    if args.cfg != "auto":
        return dict(zip(_COLUMNS, _TABLE[args.cfg]))
    side = math.sqrt(args.size[0] * args.size[1])
    batch = 2 ** int(
        math.log2(max(1, min(4096 / side, 32)))
    )  # NVlabs' for one GPU; ours never follows the GPUs
    multiplier, lr = 2 if side >= 512 else 1, 0.002 if side >= 1024 else 0.0025
    return dict(
        zip(
            _COLUMNS,
            (
                25000,
                batch,
                4,
                multiplier,
                lr,
                0.0002 * side**2 / args.batch,
                args.batch / 3.2,
                0.05,
                2,
            ),
        )
    )


def defaults(args: Namespace) -> dict[str, Any]:
    values: dict[str, Any] = {"w_dim": args.latent}
    if args.cfg not in (None, "small") or args.amp == "fp16":
        values["conv_clamp"] = 256.0
    if args.cfg:
        values |= _row(args) | {"mbstd": 0, "augment": True, "mirror": False}
    elif args.path == "demo":  # to show something within a minute
        values |= {"n_mlp": 2, "r1": 0.1, "ema_ramp": 0.05}
    if args.cfg in ("cifar", "small"):
        values |= {"path_regularize": 0, "mixing": 0} | (
            _SMALL if args.cfg == "small" else {"d_arch": "plain"}
        )
    if (
        args.finetune
    ):  # a trained D overfits new data soon, and a trained G needs no warm-up of its average
        values |= {"ada_length": 100_000, "ema_ramp": 0}
    return values


def stddev_group(args: Namespace) -> int:
    """`--mbstd`, or the largest divisor of the batch up to the preset's group."""
    divisors = [size for size in range(1, args.batch + 1) if args.batch % size == 0]
    if args.mbstd and args.mbstd not in divisors:
        raise UserError(
            f"--mbstd {args.mbstd} must divide --batch {args.batch}. Try {', '.join(map(str, divisors))}."
        )
    return args.mbstd or max(
        size for size in divisors if size <= (_row(args)["mbstd"] if args.cfg else 4)
    )


def gan_config(args: Namespace, n_class: int) -> GANConfig:
    """The architecture, which is also noted in `args` for the checkpoint."""
    if args.arch != "stylegan2":
        raise UserError(f"--arch {args.arch} is not supported. Only stylegan2 is.")
    fields = args.architecture | {"n_class": n_class}
    stored = (start_of(args).checkpoint or {}).get("architecture", fields)
    if any(fields[name] != stored[name] for name in ("channel_multiplier", "channel_max")):
        fields |= {
            "g_widths": (),
            "d_widths": (),
        }  # a published file's own widths would hide the flags
    if (
        args.amp == "fp16" and fields.get("conv_clamp") is None
    ):  # a file's architecture has undone the default
        notice("The file has no clamp, and fp16 needs one: activations are now bounded by 256.")
        fields["conv_clamp"] = stored["conv_clamp"] = 256.0
    with as_user_error():
        config = GANConfig(**fields)
    args.architecture = asdict(config)
    return config
