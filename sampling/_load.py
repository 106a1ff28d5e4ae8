"""From a command's flags and a checkpoint to the tokenizer, and to input that is fitted as it was in training."""

from argparse import Namespace
from typing import Any

import media
import training
from checkpoints import build_magvit, build_vqvae
from dataset import Pictures
from errors import UserError
from model import VQVAE, MagViT
from training._loader import check_readable


def load_vqvae(args: Namespace, checkpoint: dict[str, Any]) -> VQVAE:
    """The network on the device, with `--size` and `--old_relu` applied."""
    changes: dict[str, Any] = {"size": args.size} if args.size else {}
    if checkpoint.get("upstream") and not args.size:
        training.notice(f"{checkpoint['path']} stores no picture size, so it is upstream's 256. --size sets another.")
    if args.old_relu:
        if not (checkpoint.get("upstream") or checkpoint["architecture"]["old_relu"]):
            raise UserError(f"--old_relu contradicts {checkpoint['path']}, which has the newer block. Drop the flag.")
        changes["old_relu"] = True
    return build_vqvae(checkpoint, **changes).to(args.device)


def load_magvit(args: Namespace, checkpoint: dict[str, Any]) -> MagViT:
    """The network on the device, with `--size` applied."""
    return build_magvit(checkpoint, **({"size": args.size} if args.size else {})).to(args.device)


def as_trained(checkpoint: dict[str, Any]) -> tuple[str, str]:
    """The crop, but never at random, and the filter. A file that names no filter had that of its upstream."""
    flags, usual = checkpoint.get("flags", {}), "bilinear" if checkpoint["kind"] in ("vqvae", "magvit") else "lanczos"
    return media.fixed_crop(flags.get("crop")), flags.get("resample", usual)


def open_input(path: str, size: tuple[int, int], checkpoint: dict[str, Any], labels: bool | None = False) -> Pictures:
    crop, resample = as_trained(checkpoint)
    data = Pictures(path, size, checkpoint["architecture"]["channels"], crop=crop, resample=resample, labels=labels)
    check_readable(data)
    return data
