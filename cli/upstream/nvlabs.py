"""Translates the commands of NVlabs/stylegan2-ada-pytorch, except for train.py."""

import argparse
import importlib.util
import os

import distributed as dist
from cli import flags
from cli.console import notice
from cli.models import open_checkpoint
from dataset import open_source
from errors import UserError
from sources import stats
from sources.base import Source
from sources.options import ReadOptions

from .dialect import BOOLEAN, PATH, REQUIRED, Command, Dialect, Native, network_file

# NVlabs' metrics, and what evaluate.py calls them.
_METRICS = {
    "fid50k_full": "fid",
    "kid50k_full": "kid",
    "pr50k3_full": "precision and recall",
    "fid50k": "fid",
    "kid50k": "kid",
    "pr50k3": "precision and recall",
    "is50k": "inception_score",
    "ppl2_wend": "ppl",
}
_CROPS = {None: "stretch", "center-crop": "square", "center-crop-wide": "wide"}


def _metrics(text: str) -> list[str]:
    names = [] if text.lower() in ("", "none") else text.split(",")
    if unknown := [name for name in names if name not in _METRICS]:
        raise argparse.ArgumentTypeError(
            f"{unknown[0]} is not supported. Give none, or some of {', '.join(_METRICS)}"
        )
    return names


METRICS = {"type": _metrics, "default": ["fid50k_full"]}
GPUS = {"type": flags.up_to(1024)}


def ranks(gpus: int | None) -> Native:
    """`--gpus` starts the ranks, unless a launcher has already started them."""
    launched = "RANK" in os.environ or dist.get_world_size() > 1
    if launched and gpus not in (None, count := dist.get_world_size()):
        notice(f"warning: --gpus {gpus} starts no ranks, since the launcher has started {count}")
    return {} if launched or gpus == 1 else {"--n_gpu": gpus}


def open_data(command: Command, path: str, labels: bool | None) -> Source:
    """NVlabs' scripts ignore colour profiles and EXIF rotation, as --raw_pixels does."""
    options = ReadOptions.of(argparse.Namespace(**command.own))._replace(raw_pixels=True)
    return open_source(path, command.own.get("size"), labels, options=options)


def shapes(source: Source) -> list[tuple[int, int, int]]:
    if not (found := stats.shapes(source, len(source))):
        raise UserError(f"the images in {source.path} cannot be read. Repair or remove them.")
    return found


def _sampling(command: Command) -> Native:
    return {
        "--ckpt": command.network,
        "--layout": "nvlabs",
        "out": os.path.join(command.outdir, ""),
        "--noise": command.noise_mode,
    }


def _generate(command: Command) -> Native:
    if command.projected_w is not None:
        command.drop("with --projected-w", "seeds", "truncation", "label")
    elif "seeds" not in command.own:
        raise UserError("--seeds is missing. Give some, as in --seeds=0-7, or give --projected-w.")
    return _sampling(command) | {"--latents": command.projected_w}


def _style_mixing(command: Command) -> Native:
    mixing = {"--seeds": command.rows, "--mix": command.cols, "--mix_layers": command.styles}
    return _sampling(command) | mixing


def _projector(command: Command) -> Native:
    video = command.save_video is not False
    if command.save_video is None and importlib.util.find_spec("av") is None:
        video = False
        notice("warning: proj.mp4 needs the package av. Install it with: pip install av")
    return {
        "--ckpt": command.network,
        "files": command.target,
        "--out": command.outdir,
        "--layout": "nvlabs",
        "--step": command.num_steps,
        "--seed": 303,
        "--noise_regularize": "1e5",
        "--progress": video and "mp4",
        "--raw_pixels": True,
    }


def _calc_metrics(command: Command) -> Native:
    if not (metrics := command.metrics):
        raise UserError(f"--metrics none scores nothing. Give some of {', '.join(_METRICS)}.")
    limited = [name for name in metrics if f"{name}_full" in _METRICS]  # to 50,000 real images
    if limited and (full := [name for name in metrics if name.endswith("_full")]):
        raise UserError(
            f"--metrics {limited[0]} and {full[0]} need different real images. "
            "Run one command for each."
        )
    data = command.data or open_checkpoint(command.network, "gan").data.get("path")
    if not (command.data or data == "demo" or os.path.exists(data or "")):
        raise UserError(
            f"{command.network} was trained on {data or 'unnamed data'}, which is not here. "
            "Give --data."
        )
    if command.mirror:
        command.ignore("real images are scored unflipped, as in NVlabs' _full metrics", "mirror")
    if command.verbose is False:
        command.ignore("progress is always shown", "verbose")
    named = "; ".join(f"{name} is {_METRICS[name]}" for name in metrics)
    notice(f"The scores are printed as JSON on the last line. With NVlabs' networks, {named}.")
    return {
        "--ckpt": command.network,
        "path": data,
        "--n_real": 50_000 if limited else None,
        "--perceptual": None if "ppl2_wend" in metrics else "none",
        **ranks(command.gpus),
        "--raw_pixels": True,
    }


def _dataset_tool(command: Command) -> Native:
    height, width = command.height, command.width
    if command.transform and not (height and width):
        raise UserError(f"--transform {command.transform} needs both --width and --height.")
    if bool(height) != bool(width):  # the other side keeps its size
        own = shapes(open_data(command, command.source, False))[0]
        height, width = height or own[0], width or own[1]
    return {
        "path": command.source,
        "--out": command.dest,
        "--folder": not command.dest.lower().endswith(".zip"),
        "--size": height and f"{height}x{width}",
        "--crop": height and _CROPS[command.transform],
        "--resample": command.resize_filter,
        "--limit": command.max_images,
        "--raw_pixels": True,
    }


def _numbers(text: str) -> str:
    """Checked here, so that a mistake is reported under upstream's name for the flag."""
    flags.ranges(text)
    return text


_NETWORK = {"--network": PATH | REQUIRED | {"type": network_file}}
_FILES = _NETWORK | {"--outdir": PATH | REQUIRED}
_NOISE = {"--noise-mode": {"choices": ("const", "random", "none")}}

GENERATE = Dialect(
    "NVlabs' generate.py",
    ["--network", "--outdir"],
    {**_FILES, **_NOISE, "--projected-w": PATH},
    _generate,
)
STYLE_MIXING = Dialect(
    "NVlabs' style_mixing.py",
    ["--rows", "--cols"],
    {
        **_FILES,
        **_NOISE,
        "--rows": {"type": _numbers} | REQUIRED,
        "--cols": {"type": _numbers} | REQUIRED,
        "--styles": {"type": _numbers},
    },
    _style_mixing,
)
PROJECTOR = Dialect(
    "NVlabs' projector.py",
    ["--network", "--outdir", "--target"],
    {
        **_FILES,
        "--target": PATH | REQUIRED,
        "--num-steps": {"type": flags.samples},
        "--save-video": BOOLEAN,
    },
    _projector,
)
CALC_METRICS = Dialect(
    "NVlabs' calc_metrics.py",
    ["--network"],
    {
        **_NETWORK,
        "--metrics": METRICS,
        "--data": PATH,
        "--gpus": GPUS,
        "--mirror": BOOLEAN,
        "--verbose": BOOLEAN,
    },
    _calc_metrics,
)
DATASET_TOOL = Dialect(
    "NVlabs' dataset_tool.py",
    ["--dest"],
    {
        "--source": PATH | REQUIRED,
        "--dest": PATH | REQUIRED,
        "--max-images": {"type": flags.positive},
        "--resize-filter": {"choices": ("box", "lanczos")},
        "--transform": {"choices": ("center-crop", "center-crop-wide")},
        "--width": {"type": flags.up_to(8192)},
        "--height": {"type": flags.up_to(8192)},
    },
    _dataset_tool,
    shadows=["--source"],
)
