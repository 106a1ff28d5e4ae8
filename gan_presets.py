"""Presets for train_gan.py, and the other values that it derives from its flags."""

import math
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from errors import UserError, as_user_error
from model.stylegan2_config import GANConfig
from runtime.console import notice

_COLUMNS = "kimg batch mbstd channel_multiplier lr r1 ema_kimg ema_ramp n_mlp"
_TABLE = {
    "stylegan2": (25000, 32, 4, 2, 0.002, 10, 10, 0, 8),
    "paper256": (25000, 64, 8, 1, 0.0025, 1, 20, 0, 8),
    "paper512": (25000, 64, 8, 2, 0.0025, 0.5, 20, 0, 8),
    "paper1024": (25000, 32, 4, 2, 0.002, 2, 10, 0, 8),
    "cifar": (100000, 64, 32, 2, 0.0025, 0.01, 500, 0.05, 2),
    "small": (48, 8, 4, 2, 0.014, 0.05, 10, 0.1, 2),
}
# `small` is tuned for minutes on a CPU, where many small updates do best (docs/results.md).
_SMALL = {
    "size": (32, 32),
    "channel_max": 32,
    "latent": 64,
    "d_n_mlp": 0,
    "loss": "r3gan",
    "augment": False,
    "sched": "late_linear",
}
PRESETS = ("auto", *_TABLE)


def _row(args: Namespace) -> dict[str, Any]:
    if args.cfg != "auto":
        return dict(zip(_COLUMNS.split(), _TABLE[args.cfg]))
    side = math.sqrt(args.size[0] * args.size[1])
    # NVlabs' batch size for one GPU. Ours does not depend on the number of GPUs.
    batch = 2 ** int(math.log2(max(1, min(4096 / side, 32))))
    multiplier, lr = 2 if side >= 512 else 1, 0.002 if side >= 1024 else 0.0025
    r1, ema_kimg = 0.0002 * side**2 / args.batch, args.batch / 3.2
    return dict(zip(_COLUMNS.split(), (25000, batch, 4, multiplier, lr, r1, ema_kimg, 0.05, 2)))


def defaults(args: Namespace) -> dict[str, Any]:
    values: dict[str, Any] = {"w_dim": args.latent}
    if args.cfg not in (None, "small") or args.amp == "fp16":
        values["conv_clamp"] = 256.0
    if args.cfg != "small":
        values["always_lazy"] = args.cfg is not None
        values |= {"d_reg_every": 1} if args.loss == "r3gan" else {}  # as in its paper
    if args.cfg:
        values |= _row(args) | {"mbstd": 0, "augment": True, "mirror": False}
    elif args.path == "demo":  # to show something within a minute
        values |= {"n_mlp": 2, "r1": 0.1, "ema_ramp": 0.05}
    if args.cfg in ("cifar", "small"):
        values |= {"path_regularize": 0, "mixing": 0}
        values |= _SMALL if args.cfg == "small" else {"d_arch": "plain"}
    # A trained D overfits new data soon, and a trained G needs no warm-up of its average.
    if args.finetune:
        values |= {"ada_length": 100_000, "ema_ramp": 0}
    return values


def stddev_group(args: Namespace) -> int:
    """`--mbstd`, or the largest divisor of the batch up to the preset's group."""
    divisors = [size for size in range(1, args.batch + 1) if args.batch % size == 0]
    if args.mbstd and args.mbstd not in divisors:
        raise UserError(
            f"--mbstd {args.mbstd} must divide --batch {args.batch}. "
            f"Try {', '.join(map(str, divisors))}."
        )
    largest = _row(args)["mbstd"] if args.cfg else 4
    return args.mbstd or max(size for size in divisors if size <= largest)


def gan_config(args: Namespace, n_class: int) -> GANConfig:
    """The architecture, which is also noted in `args` for the checkpoint."""
    if args.arch != "stylegan2":
        raise UserError(f"--arch {args.arch} is not supported. Only stylegan2 is.")
    fields = args.architecture | {"n_class": n_class}
    stored = args.resume_info.checkpoint.get("architecture", fields)
    if any(fields[name] != stored[name] for name in ("channel_multiplier", "channel_max")):
        # A published file's explicit widths would override these flags.
        fields |= {"g_widths": (), "d_widths": ()}
    # A loaded file's architecture may have replaced fp16's default clamp with none.
    if args.amp == "fp16" and fields.get("conv_clamp") is None:
        notice("The file has no clamp, and fp16 needs one: activations are now bounded by 256.")
        fields["conv_clamp"] = stored["conv_clamp"] = 256.0
    with as_user_error():
        config = GANConfig(**fields)
    args.architecture = asdict(config)
    return config
