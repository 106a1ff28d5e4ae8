"""The command of NVlabs' train.py: its recipe, its run folders and its subsets."""

import fcntl
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import media
from dataset import open_source
from errors import UserError, as_user_error, as_write_error
from runtime.console import notice
from sources.nvlabs import writing_pngs
from training import flags
from training.folder import RunFolder

from .dialect import BOOLEAN, NETWORK, PATH, REQUIRED, Command, Dialect, Native
from .nvlabs import GPUS, METRICS, ranks, shapes

_TICK = 4000  # images
_SOURCE_NETS = "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained/transfer-learning-source-nets"
_PUBLISHED = {
    "ffhq256": "ffhq-res256-mirror-paper256-noaug",
    "ffhq512": "ffhq-res512-mirror-stylegan2-noaug",
    "ffhq1024": "ffhq-res1024-mirror-stylegan2-noaug",
    "celebahq256": "celebahq-res256-mirror-paper256-kimg100000-ada-target0.5",
    "lsundog256": "lsundog-res256-paper256-kimg100000-noaug",
}


def _resume(text: str) -> str:
    return NETWORK["type"](f"{_SOURCE_NETS}/{_PUBLISHED[text]}.pkl" if text in _PUBLISHED else text)


def _train(command: Command) -> Native:
    source, own = open_source(command.data, command.own.get("size"), False), command.own
    found = shapes(source)
    if len(sizes := sorted({shape[:2] for shape in found})) > 1 and "size" not in own:
        two = " and ".join(map(media.format_size, sizes[:2]))
        raise UserError(
            f"--data {command.data} has images of several sizes, such as {two}. Add --size 256, or another."
        )
    size = own.get("size", sizes[0])
    native = {
        "path": command.data,
        "--size": media.format_size(size),
        "--channels": max(x[2] for x in found),
    }
    native |= {"--cfg": "auto"} | (
        _auto(size, command.gpus or 1) if own.get("cfg", "auto") == "auto" else {}
    )
    native |= {
        "--cond" if command.cond else "--no-cond": True,
        "--mirror": command.mirror,
    } | _augmentation(command)
    native |= {
        "--finetune": command.resume != "noresume" and command.resume,
        "--dry_run": command.dry_run,
    }
    on_gpu = own.get("device") != "cpu" and torch.cuda.device_count() > 0
    native |= {"--amp": "off" if command.fp32 else on_gpu and "fp16"}

    parser = command.parser
    assert isinstance(parser, flags.TrainingParser)
    preset = parser.fill(parser.parse_args(command.words(native)))
    steps = command.snap * math.ceil(
        _TICK / (own.get("batch") or native.get("--batch") or preset["batch"])
    )
    native |= {"--save_every": steps, "--sample_every": steps}
    if command.metrics and "val" not in own:
        native |= {"--val": command.data, "--eval_every": steps}
        notice(
            "--metrics: the scores go into log.jsonl, from as many samples as the data has, and with no path length."
        )
    command.ignore(
        "the kernels and memory layout are chosen for you", "nhwc", "nobench", "allow_tf32"
    )
    if command.subset not in (None, len(source)):
        native["path"] = _subset(command)
    return (
        native | {"--out": "out" not in own and _run_folder(command, native)} | ranks(command.gpus)
    )


def _auto(size: tuple[int, int], gpus: int) -> Native:
    """Their batch follows --gpus. R1 and the average follow that batch, even where --batch then replaces it."""
    area = math.prod(size)
    batch = max(gpus, min(64, gpus * 2 ** int(math.log2(max(1, min(32, 4096 / area**0.5))))))
    return {
        "--batch": batch,
        "--r1": f"{0.0002 * area / batch:g}",
        "--ema_kimg": f"{batch / 3.2:g}",
    }


def _augmentation(command: Command) -> Native:
    mode = command.aug or "ada"
    if mode == "fixed" and command.p is None:
        raise UserError("--aug fixed needs its probability. Give one, as in --p=0.3.")
    for flag, value, needed in (("--p", command.p, "fixed"), ("--target", command.target, "ada")):
        if value is not None and mode != needed:
            raise UserError(
                f"{flag} does not apply to --aug {mode}. Drop it, or give --aug={needed}."
            )
    if mode == "noaug" or command.p == 0:  # to us a probability of 0 means an adaptive one
        return {"--no-augment": True}
    return {"--augment_p": command.p, "--ada_target": command.target}


def _subset(command: Command) -> str:
    """A zip, beside the runs, of the images that their script would choose."""
    source = open_source(command.data, command.own.get("size"), None)
    count, seed = command.subset, command.own.get("seed", 0)
    if count > len(source):
        raise UserError(
            f"--subset {count} is more than the {len(source)} images in {command.data}. Give fewer."
        )
    path = Path(
        command.outdir,
        f"{_data_name(command)}-subset{count}-seed{seed}-{source.fingerprint()[:8]}.zip",
    )
    if path.resolve().is_relative_to(Path(command.data).resolve()):
        raise UserError(
            f"--outdir {command.outdir} lies inside --data {command.data}. Choose another."
        )
    if not path.exists() and (command.dry_run or "dry_run" in command.own):
        notice(f"--subset: a dry run does not write {path}, so this plan is for all of the data")
        return command.data
    with as_write_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(
            path.with_name(".subset.lock"), "w"
        ) as lock:  # the ranks have not met yet, so the first one writes
            with suppress(OSError):
                fcntl.lockf(lock, fcntl.LOCK_EX)
            if not path.exists():
                with (
                    writing_pngs(str(path), True, source.classes) as add,
                    as_user_error(command.data),
                ):
                    for index in sorted(
                        np.random.RandomState(seed % 2**32)
                        .permutation(len(source))[:count]
                        .tolist()
                    ):
                        add(index, source.read(index), source.label(index))
    return str(path)


def _data_name(command: Command) -> str:
    return Path(os.path.abspath(command.data)).stem


def _description(command: Command) -> str:
    """The name that their script gives a run."""

    def numbers(values: dict[str, Any], **names: str) -> list[str]:
        return [
            f"{word}{values[name]:.10g}"
            for word, name in names.items()
            if values.get(name) is not None
        ]

    own, theirs, cfg = command.own, vars(command), command.own.get("cfg", "auto")
    parts = [
        _data_name(command),
        command.cond and "cond",
        *numbers(theirs, subset="subset"),
        command.mirror and "mirror",
    ]
    parts += [
        f"auto{command.gpus or 1}" if cfg == "auto" else cfg,
        *numbers(own, gamma="r1", kimg="kimg", batch="batch"),
    ]
    parts += [command.aug, *numbers(theirs, p="p", target="target"), own.get("augpipe")]
    parts += [command.resume and ("noresume" if command.resume == "noresume" else "resumecustom")]
    return "-".join(filter(None, [*parts, *numbers(own, freezed="freezed")]))


def _run_folder(command: Command, native: Native) -> Path:
    """The next numbered folder in --outdir, unless this very run has one there already."""

    def identity(words: list[str]) -> list[Any]:
        """What sets runs apart, and their names do not show."""
        typed = command.parser.typed(words)
        files = [os.path.abspath(typed.get(name) or "") for name in ("path", "finetune")]
        return [*files, typed.get("seed", 0), typed.get("amp") == "off"]

    name, wanted = _description(command), identity(command.words(native))
    runs = {
        x: match
        for x in Path(command.outdir).glob("[0-9]*")
        if x.is_dir() and (match := re.match(r"\d+", x.name))
    }
    for path in sorted((x for x in runs if x.name.partition("-")[2] == name), reverse=True):
        with suppress(UserError):  # another version of the script may have had other flags
            if any(identity(words[1:]) == wanted for words in RunFolder(path).commands()):
                return path
    return Path(
        command.outdir, f"{max((int(x[0]) for x in runs.values()), default=-1) + 1:05d}-{name}"
    )


TRAIN = Dialect(
    "NVlabs' train.py",
    {"--outdir": PATH | REQUIRED, "--data": PATH | REQUIRED, "--gpus": GPUS, "--metrics": METRICS}
    | {"--snap": {"type": flags.samples, "default": 50}, "--subset": {"type": flags.positive}}
    | {"--aug": {"choices": ("noaug", "ada", "fixed")}, "--resume": NETWORK | {"type": _resume}}
    | {
        "--p": {"type": flags.fraction},
        "--target": {"type": flags.fraction},
        "--dry-run -n": {"action": "store_true"},
    }
    | dict.fromkeys(
        ["--cond", "--mirror", "--fp32", "--nhwc", "--nobench", "--allow-tf32"], BOOLEAN
    ),
    _train,
    signs=["--outdir", "--data"],
    shadows=["--cond", "--mirror"],
)
