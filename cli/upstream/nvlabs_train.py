"""Translates the command of NVlabs' train.py: its recipe, its run folders and its subsets."""

import hashlib
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import torch

import media
from cli.console import notice
from cli.lock import Lock
from errors import UserError, as_user_error, as_write_error
from sources.nvlabs import writing_pngs
from training import flags
from training.folder import RunFolder

from .dialect import BOOLEAN, PATH, REQUIRED, Command, Dialect, Native, network_file
from .nvlabs import GPUS, METRICS, open_data, ranks, shapes

_TICK = 4000  # images; --snap counts ticks
_SOURCE_NETS = (
    "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained/"
    "transfer-learning-source-nets/{}.pkl"
)
_PUBLISHED = {
    "ffhq256": "ffhq-res256-mirror-paper256-noaug",
    "ffhq512": "ffhq-res512-mirror-stylegan2-noaug",
    "ffhq1024": "ffhq-res1024-mirror-stylegan2-noaug",
    "celebahq256": "celebahq-res256-mirror-paper256-kimg100000-ada-target0.5",
    "lsundog256": "lsundog-res256-paper256-kimg100000-noaug",
}


def _resume(text: str) -> str:
    return network_file(_SOURCE_NETS.format(_PUBLISHED[text]) if text in _PUBLISHED else text)


def _train(command: Command) -> Native:
    own = command.own
    parser = command.parser
    assert isinstance(parser, flags.TrainingParser)
    source = open_data(command, command.data, False)
    found = shapes(source)
    if len(sizes := sorted({shape[:2] for shape in found})) > 1 and "size" not in own:
        raise UserError(
            f"--data {command.data} has images of several sizes, such as "
            f"{' and '.join(map(media.format_size, sizes[:2]))}. Add --size 256, or another."
        )
    size = own.get("size", sizes[0])
    on_gpu = own.get("device") != "cpu" and torch.cuda.device_count() > 0
    native = {
        "path": command.data,
        "--size": media.format_size(size),
        "--channels": max(shape[2] for shape in found),
        "--cfg": "auto",
        **(_auto(size, command.gpus or 1) if own.get("cfg", "auto") == "auto" else {}),
        "--cond" if command.cond else "--no-cond": True,
        "--mirror": command.mirror,
        "--raw_pixels": True,
        **_augmentation(command),
        "--finetune": command.resume != "noresume" and command.resume,
        "--dry_run": command.dry_run,
        "--amp": "off" if command.fp32 else on_gpu and "fp16",
    }

    preset = parser.fill(parser.parse_args(command.words(native)))
    batch = own.get("batch") or native.get("--batch") or preset["batch"]
    steps = command.snap * math.ceil(_TICK / batch)
    native |= {"--save_every": steps, "--sample_every": steps}
    if command.metrics and "val" not in own:
        native |= {"--val": command.data, "--eval_every": steps}
        notice(
            "--metrics: the scores go into log.jsonl. They use as many samples as the data has, "
            "and leave out the perceptual path length."
        )
    command.ignore("kernels and memory layout are automatic", "nhwc", "nobench", "allow_tf32")
    if command.subset not in (None, len(source)):
        native["path"] = _subset(command)
    if "out" not in own:
        with nullcontext() if _is_dry_run(command) else _locked(command):
            native["--out"] = _run_folder(command, native)
    return native | ranks(command.gpus)


def _auto(size: tuple[int, int], gpus: int) -> Native:
    """NVlabs' batch follows --gpus. R1 and the EMA follow that batch, even if --batch is given."""
    area = math.prod(size)
    per_gpu = 2 ** int(math.log2(max(1, min(32, 4096 / area**0.5))))
    batch = max(gpus, min(64, gpus * per_gpu))
    return {
        "--batch": batch,
        "--r1": f"{0.0002 * area / batch:g}",
        "--ema_kimg": f"{batch / 3.2:g}",
    }


def _augmentation(command: Command) -> Native:
    mode = command.aug or "ada"
    if mode == "fixed" and command.p is None:
        raise UserError("--aug fixed needs its probability. Give one, as in --p=0.3.")
    for name, needed in (("p", "fixed"), ("target", "ada")):
        if getattr(command, name) is not None and mode != needed:
            raise UserError(
                f"--{name} does not apply to --aug {mode}. Drop it, or give --aug={needed}."
            )
    if mode == "noaug" or command.p == 0:  # our --augment_p 0 would mean adaptive
        return {"--no-augment": True}
    return {"--augment_p": command.p, "--ada_target": command.target}


def _subset(command: Command) -> str:
    """Copy the images that NVlabs' --subset would choose into a zip beside the runs."""
    source = open_data(command, command.data, None)
    count = command.subset
    seed = command.own.get("seed", 0)
    data = Path(command.data).resolve()
    if count > len(source):
        raise UserError(f"--subset {count} is more than the {len(source)} images in {command.data}")
    name = f"{data.stem}-subset{count}-seed{seed}-{source.fingerprint()[:8]}.zip"
    path = Path(command.outdir, name)
    if path.resolve().is_relative_to(data):
        raise UserError(f"--outdir {command.outdir} lies inside --data. Choose another folder.")
    if not path.exists() and _is_dry_run(command):
        notice(f"--subset: a dry run does not write {path}, so this plan is for all of the data")
        return command.data
    chosen = np.random.RandomState(seed % 2**32).permutation(len(source))[:count]
    with _locked(command):
        if not path.exists():
            with writing_pngs(str(path), True, source.classes) as add, as_user_error(data):
                for index in sorted(chosen.tolist()):
                    add(index, source.read(index), source.label(index))
    return str(path)


def _is_dry_run(command: Command) -> bool:
    return command.dry_run or "dry_run" in command.own


@contextmanager
def _locked(command: Command) -> Iterator[None]:
    """One process at a time writes in --outdir: other jobs, and ranks that have not met yet."""
    with (
        as_write_error(Path(command.outdir)) as folder,
        Lock(folder / ".outdir.lock", "Try again.", wait=3600),
    ):
        yield


def _run_name(command: Command) -> str:
    """The name that NVlabs' script gives a run, such as `cats-mirror-auto1-gamma10`."""

    def numbered(word: str, value: float | None) -> str | None:
        return None if value is None else f"{word}{value:.10g}"

    own = command.own
    cfg = command.own.get("cfg", "auto")
    parts = [
        Path(os.path.abspath(command.data)).stem,
        command.cond and "cond",
        numbered("subset", command.subset),
        command.mirror and "mirror",
        f"auto{command.gpus or 1}" if cfg == "auto" else cfg,
        numbered("gamma", own.get("r1")),
        numbered("kimg", own.get("kimg")),
        numbered("batch", own.get("batch")),
        command.aug,
        numbered("p", command.p),
        numbered("target", command.target),
        own.get("augpipe"),
        command.resume and ("noresume" if command.resume == "noresume" else "resumecustom"),
        numbered("freezed", own.get("freezed")),
    ]
    return "-".join(filter(None, parts))


def _run_folder(command: Command, native: Native) -> Path:
    """Claim the next numbered folder in --outdir, unless this very run already has one there."""

    def identity(words: list[str]) -> list[object]:
        """What can differ between two runs of the same name."""
        typed = command.parser.typed(words)
        files = [os.path.abspath(typed.get(name) or "") for name in ("path", "finetune")]
        return [*files, typed.get("seed", 0), typed.get("amp") == "off"]

    name = _run_name(command)
    wanted = identity(command.words(native))
    claim = f".run-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:16]}"  # an empty file
    numbers = {
        path: int(match[0])
        for path in Path(command.outdir).glob("*/")
        if (match := re.match(r"\d+", path.name))
    }
    for path in sorted((x for x in numbers if x.name.partition("-")[2] == name), reverse=True):
        with suppress(UserError):  # an older version of the script may have had other flags
            earlier = (identity(words[1:]) for words in RunFolder(path).commands())
            if (path / claim).exists() or wanted in earlier:
                return path
    path = Path(command.outdir, f"{max(numbers.values(), default=-1) + 1:05d}-{name}")
    if not _is_dry_run(command):
        path.mkdir()
        (path / claim).touch()
    return path


TRAIN = Dialect(
    "NVlabs' train.py",
    ["--outdir", "--data"],
    {
        "--outdir": PATH | REQUIRED,
        "--data": PATH | REQUIRED,
        "--gpus": GPUS,
        "--metrics": METRICS,
        "--snap": {"type": flags.samples, "default": 50},
        "--subset": {"type": flags.positive},
        "--aug": {"choices": ("noaug", "ada", "fixed")},
        "--p": {"type": flags.fraction},
        "--target": {"type": flags.fraction},
        "--resume": PATH | {"type": _resume},
        "--dry-run -n": {"action": "store_true"},
        **dict.fromkeys(["--cond", "--mirror", "--fp32"], BOOLEAN),
        **dict.fromkeys(["--nhwc", "--nobench", "--allow-tf32"], BOOLEAN),
    },
    _train,
    shadows=["--cond", "--mirror"],
)
