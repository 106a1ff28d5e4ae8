"""The commands of NVlabs/stylegan2-ada-pytorch, but for its training."""

import argparse
import importlib.util
import os
from contextlib import suppress

import distributed as dist
from checkpoints import open_checkpoint
from dataset import open_source
from errors import UserError
from runtime.console import notice
from runtime.evaluation import spread
from sources.base import Source
from training import flags

from .dialect import BOOLEAN, NETWORK, PATH, REQUIRED, Command, Dialect, Native

# What evaluate.py calls each of their metrics, if it has it.
_SCORES = {
    "fid50k_full": "fid",
    "kid50k_full": "kid",
    "pr50k3_full": "precision and recall",
    "is50k": "inception_score",
}
_LIMITED = {
    "fid50k": "fid",
    "kid50k": "kid",
    "pr50k3": "precision and recall",
}  # against 50,000 real images
_METRICS = _SCORES | _LIMITED | {"ppl2_wend": "ppl"}
_CROPPED = ("ppl_zfull", "ppl_wfull", "ppl_zend", "ppl_wend")


def _metrics(text: str) -> list[str]:
    names = [] if text.lower() in ("", "none") else text.split(",")
    for name in (name for name in names if name not in _METRICS):
        why = "crops faces, which is not done here" if name in _CROPPED else "is unknown"
        raise argparse.ArgumentTypeError(
            f"{name} {why}. Give none, or some of {', '.join(_METRICS)}"
        )
    return names


METRICS = {"type": _metrics, "default": ["fid50k_full"]}
GPUS = {"type": flags.up_to(1024)}


def ranks(gpus: int | None) -> Native:
    """`--gpus` starts the ranks, unless a launcher has done so."""
    launched = "RANK" in os.environ or dist.get_world_size() > 1
    if launched and gpus not in (None, dist.get_world_size()):
        notice(
            f"warning: --gpus {gpus} starts no ranks, since the launcher has started {dist.get_world_size()}"
        )
    return {} if launched or gpus == 1 else {"--n_gpu": gpus}


def shapes(source: Source) -> list[tuple[int, int, int]]:
    """The height, width and channels of some of its images."""
    found = []
    for index in spread(len(source), 64):
        with suppress(ValueError):
            found.append(source.measure(index))
    if not found:
        raise UserError(f"the images in {source.path} cannot be read. Repair or remove them.")
    return found


def _drawing(command: Command) -> Native:
    folder = os.path.join(command.outdir, "")
    return {
        "--ckpt": command.network,
        "--layout": "nvlabs",
        "out": folder,
        "--noise": command.noise_mode,
    }


def _generate(command: Command) -> Native:
    if command.projected_w is None:
        if "seeds" not in command.own:
            raise UserError(
                "--seeds is missing. Give some, as in --seeds=0-7, or give --projected-w."
            )
        return _drawing(command)
    command.drop("with --projected-w", "seeds", "truncation", "label")
    return _drawing(command) | {"--latents": command.projected_w}


def _style_mixing(command: Command) -> Native:
    return _drawing(command) | {
        "--seeds": command.rows,
        "--mix": command.cols,
        "--mix_layers": command.styles,
    }


def _numbers(text: str) -> str:
    flags.ranges(text)
    return text


def _projector(command: Command) -> Native:
    video = command.save_video is not False
    if command.save_video is None and importlib.util.find_spec("av") is None:
        video = False
        notice(
            "warning: there will be no proj.mp4, which needs the package av. Install it with: pip install av"
        )
    native = {
        "--ckpt": command.network,
        "files": command.target,
        "--out": command.outdir,
        "--layout": "nvlabs",
    }
    return native | {
        "--step": command.num_steps,
        "--seed": 303,
        "--noise_regularize": "1e5",
        "--progress": video and "mp4",
    }


def _calc_metrics(command: Command) -> Native:
    if not (metrics := command.metrics):
        raise UserError(
            f"--metrics none leaves nothing to score. Give some of {', '.join(_METRICS)}."
        )
    limited = [name for name in metrics if name in _LIMITED]
    if limited and (full := [name for name in metrics if name.endswith("_full")]):
        raise UserError(
            f"--metrics {limited[0]} and {full[0]} need different real images. Run one command for each."
        )
    if not (
        data := command.data or open_checkpoint(command.network, "gan").get("data", {}).get("path")
    ):
        raise UserError(f"{command.network} does not say what it was trained on. Give --data.")
    if not (command.data or data == "demo" or os.path.exists(data)):
        raise UserError(f"{command.network} was trained on {data}, which is not here. Give --data.")
    command.ignore(
        "real images are scored as they are, as in NVlabs' _full metrics",
        *["mirror"] * bool(command.mirror),
    )
    command.ignore("it always reports its progress", *["verbose"] * (command.verbose is False))
    named = "; ".join(f"{name} is {_METRICS[name]}" for name in metrics)
    notice(
        f"The scores are in the last line, as JSON, and in no file. With NVlabs' networks, {named}."
    )
    native = {"--ckpt": command.network, "path": data, "--n_real": bool(limited) and 50_000}
    return native | {"--perceptual": "ppl2_wend" not in metrics and "none"} | ranks(command.gpus)


def _dataset_tool(command: Command) -> Native:
    height, width = command.height, command.width
    if command.transform and not (height and width):
        raise UserError(f"--transform {command.transform} needs both --width and --height.")
    if bool(height) != bool(width):  # the other side stays as it is
        own = shapes(open_source(command.source, None, False))[0]
        height, width = height or own[0], width or own[1]
    native = {
        "path": command.source,
        "--out": command.dest,
        "--folder": not command.dest.lower().endswith(".zip"),
    }
    native |= {
        "--size": height and f"{height}x{width}",
        "--crop": height and _CROPS[command.transform],
    }
    return native | {"--resample": command.resize_filter, "--limit": command.max_images}


_CROPS = {None: "stretch", "center-crop": "square", "center-crop-wide": "wide"}
_FILES = {"--network": NETWORK | REQUIRED, "--outdir": PATH | REQUIRED}
_DRAWING = _FILES | {"--noise-mode": {"choices": ("const", "random", "none")}}
_NUMBERS, _SIDE = {"type": _numbers}, {"type": flags.up_to(8192)}

GENERATE = Dialect("NVlabs' generate.py", _DRAWING | {"--projected-w": PATH}, _generate, [*_FILES])
STYLE_MIXING = Dialect(
    "NVlabs' style_mixing.py",
    _DRAWING | {"--rows": _NUMBERS | REQUIRED, "--cols": _NUMBERS | REQUIRED, "--styles": _NUMBERS},
    _style_mixing,
    ["--rows", "--cols"],
)
PROJECTOR = Dialect(
    "NVlabs' projector.py",
    _FILES
    | {
        "--target": PATH | REQUIRED,
        "--num-steps": {"type": flags.samples},
        "--save-video": BOOLEAN,
    },
    _projector,
    [*_FILES, "--target"],
)
CALC_METRICS = Dialect(
    "NVlabs' calc_metrics.py",
    {"--network": NETWORK | REQUIRED, "--metrics": METRICS, "--data": PATH, "--gpus": GPUS}
    | {"--mirror": BOOLEAN, "--verbose": BOOLEAN},
    _calc_metrics,
    ["--network"],
)
DATASET_TOOL = Dialect(
    "NVlabs' dataset_tool.py",
    {
        "--source": PATH | REQUIRED,
        "--dest": PATH | REQUIRED,
        "--max-images": {"type": flags.positive},
    }
    | {
        "--resize-filter": {"choices": ("box", "lanczos")},
        "--transform": {"choices": [*filter(None, _CROPS)]},
    }
    | {"--width": _SIDE, "--height": _SIDE},
    _dataset_tool,
    ["--source", "--dest"],
)
