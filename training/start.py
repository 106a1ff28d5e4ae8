"""Where a run starts from, and which flags hold there."""

import math
import os
import time
from argparse import Namespace
from collections.abc import Collection
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import distributed as dist
import media
from checkpoints import open_checkpoint
from errors import UserError
from model import KINDS
from runtime.console import notice
from runtime.seeds import seed_all
from runtime.stop import outlive_readers

from .flags import LENGTHS, UNSTORED, TrainingParser
from .folder import RunFolder
from .launch import choose_kernels, join
from .log import check_extras


@dataclass
class Start:
    """What `setup` hands to `Run`."""

    kind: str
    folder: RunFolder
    checkpoint: dict[str, Any] | None  # its `state` is on the primary rank alone
    mode: str  # new, folder, ckpt or finetune
    origin: str | None  # the file that the folder began with
    began: float
    typed: Collection[str] = ()  # the flags that are on the command line
    defaults: dict[str, Any] = field(
        default_factory=dict
    )  # what each would be in a new run, if it were not typed
    plain_defaults: dict[str, Any] = field(default_factory=dict)  # and without a preset

    @property
    def resumed(self) -> dict[str, Any]:
        return self.checkpoint if self.checkpoint and self.mode != "finetune" else {}


_starts: dict[str, Start] = {}


def start_of(args: Namespace) -> Start:
    """What `setup` found for the run in `args.out`."""
    if not _starts:
        raise UserError("Run needs the flags that training.setup(parser) returns. Call that first.")
    return _starts.get(args.out) or list(_starts.values())[-1]


def setup(parser: TrainingParser, argv: list[str] | None = None) -> Namespace:
    """Parse the flags, join the ranks, and find the checkpoint to start from. Build the model after this.

    A typed flag comes first, then the checkpoint's, then the default. Besides the flags, the result has `device`,
    and `architecture` as a dict. In a notebook, pass `argv`.
    """
    began = time.monotonic()
    outlive_readers()
    args, typed = parser.parse_args(argv), parser.typed(argv)
    if len(lengths := [f"--{name}" for name in LENGTHS if name in typed]) > 1:
        raise UserError(f"{' and '.join(lengths)} both set the length of the run. Give one.")
    if args.ckpt and args.finetune:
        raise UserError("--ckpt goes on with a run and --finetune starts a new one. Give one.")
    args.device = join(args)
    check_extras(args)
    if args.path is None:
        if args.ckpt or args.finetune:
            raise UserError(
                "DATA is missing. Put the path of the data first on the command line, or `demo`."
            )
        notice(
            "No data was given, so this is a short demo on generated images. For yours, give a folder or zip."
        )
        args.path = "demo"
    args.out = args.out or os.path.join(
        "runs", f"{_model_name(parser, args, typed)}-{_data_name(args.path)}"
    )
    if args.path != "demo" and Path(os.path.realpath(args.out)).is_relative_to(
        os.path.realpath(args.path)
    ):
        raise UserError(
            f"--out {args.out} lies inside {args.path}, so its samples would become data. Choose another."
        )

    start = _find_start(args, typed, parser.kind, began)
    _settle_flags(parser, args, typed, start)
    if start.resumed:
        check_architecture(args, start.resumed)
    for name in ("eval_every", "features"):
        if typed.get(name, 0) not in (0, "none") and not args.val:
            raise UserError(f"--{name} has nothing to score. Give --val DATA too.")

    choose_kernels(args)
    seed_all(args.device, args.seed, "weights")
    start.typed, _starts[args.out] = set(typed), start
    return args


def warn_unused(args: Namespace, when: str, *names: str) -> None:
    """Tell the user if they typed any of these flags, which do nothing `when` ("without --augment")."""
    if typed := [f"--{name}" for name in names if name in start_of(args).typed]:
        notice(f"warning: {when}, {' and '.join(typed)} will have no effect")


def _settle_flags(
    parser: TrainingParser, args: Namespace, typed: dict[str, Any], start: Start
) -> None:
    if (
        start.checkpoint
        and start.kind in KINDS
        and is_dataclass(config := KINDS[start.kind].config)
    ):
        # A field that is newer than the file has the value with which the config would open that file.
        newer = {
            x.name: x.default for x in fields(config) if x.default is not MISSING and x.name in args
        }
        start.checkpoint["architecture"] = newer | start.checkpoint["architecture"]
    architecture = start.checkpoint["architecture"] if start.checkpoint else {}
    stored, demo = start.resumed.get("flags", {}), parser.demo if args.path == "demo" else {}
    if typed.get("cfg", stored.get("cfg")) == "small":  # which is as quick as a demo, and better
        demo = {}
    if start.mode == "ckpt" and start.resumed.get("data", {}).get("path") != args.path:
        stored = stored | {"val": None}  # it was held out from other data
    new_preset = "cfg" in typed and typed["cfg"] != stored.get("cfg")
    if new_preset and stored.get("cfg"):  # what the old preset filled in goes with it
        old = parser.fill(Namespace(**vars(args) | stored))
        stored = {
            key: x
            for key, x in stored.items()
            if key in LENGTHS or key not in old or show(x) != show(old[key])
        }
    preset: dict[str, Any] = {}
    for _ in range(
        3
    ):  # a preset's values may follow from each other: size, then batch, then R1's weight
        for layer in (
            preset,
            demo,
            stored,
            preset if new_preset and stored else {},
            architecture,
            typed,
        ):
            if any(layer.get(name) for name in LENGTHS):
                layer = dict.fromkeys(LENGTHS) | layer
            vars(args).update(
                {key: value for key, value in layer.items() if key in args and key not in UNSTORED}
            )
        preset = parser.fill(args)
    overruled = [
        x
        for x in architecture
        if new_preset and show(preset.get(x, architecture[x])) != show(architecture[x])
    ]
    if kept := [f"--{name} {show(architecture[name])}" for name in overruled if name not in typed]:
        notice(
            f"--cfg {args.cfg} does not change the architecture of a checkpoint, so it keeps {', '.join(kept)}."
        )
    start.plain_defaults = storable(Namespace(**parser.defaults()))
    start.defaults = storable(Namespace(**parser.defaults() | preset | demo))
    names = [action.dest for action in parser.architecture._group_actions]
    args.architecture = architecture | {name: getattr(args, name) for name in names}


def _model_name(parser: TrainingParser, args: Namespace, typed: dict[str, Any]) -> str:
    if parser.variant is None:
        return parser.kind
    variant, given = getattr(args, parser.variant), args.ckpt or args.finetune
    if parser.variant not in typed and given:
        read = dist.primary_only(
            lambda: open_checkpoint(given, parser.kind)["architecture"][parser.variant]
        )
        variant = dist.broadcast(read())
    return f"{parser.kind}_{variant}"


def _data_name(path: str) -> str:
    whole = Path(os.path.abspath(path))
    return whole.stem if whole.is_file() else whole.name


def _find_start(args: Namespace, typed: dict[str, Any], kind: str, began: float) -> Start:
    """The primary rank decides for all, so ranks that do not share a disk cannot start from different steps."""
    folder, given = RunFolder(Path(args.out)), args.ckpt or args.finetune
    checkpoint, mode, origin = None, "new", given and os.path.realpath(given)
    if dist.is_primary():
        if folder.path.exists() and not args.dry_run:
            folder.lock()
        if checkpoint := folder.newest_checkpoint(kind):
            mode, began_with = "folder", checkpoint["run"]["origin"]
            if given and Path(origin).is_relative_to(folder.path.resolve()):
                _check_own_file(args, typed, folder, given, checkpoint)
            elif given and not _same_file(origin, began_with):
                raise UserError(
                    f"{args.out} holds a run that did not begin with {given}. Give a new --out to start from that "
                    f"file, or drop {'--ckpt' if args.ckpt else '--finetune'} to go on with the run."
                )
            origin = began_with
        else:
            folder.check_unused()
        if given and not checkpoint:
            checkpoint, mode = open_checkpoint(given, kind), "ckpt" if args.ckpt else "finetune"
            if args.ckpt and checkpoint["step"] is None:
                raise UserError(
                    f"--ckpt {given} has weights but no training state to go on from. Use --finetune."
                )

    header = checkpoint and {key: value for key, value in checkpoint.items() if key != "state"}
    header, mode, origin = dist.broadcast((header, mode, origin))
    newest = dist.all_gather(max(folder.steps(), default=0))
    if max(newest) > newest[0]:
        raise UserError(
            f"rank {newest.index(max(newest))} sees step {max(newest)} in {args.out}, but rank 0 sees "
            f"{newest[0] or 'no checkpoint'}: their nodes do not share that folder. Copy it to rank 0's node."
        )
    return Start(kind, folder, checkpoint or header, mode, origin, began)


def _check_own_file(
    args: Namespace, typed: dict[str, Any], folder: RunFolder, given: str, newest: dict[str, Any]
) -> None:
    """A file of the run itself must be its newest, or have been so when this command first ran."""
    same = all(
        show(x) == show(typed.get(name, x))
        for name, x in newest["flags"].items()
        if name not in LENGTHS
    )
    if same and any(
        word.rpartition("=")[2] == given for words in folder.commands() for word in words
    ):
        return
    if args.finetune or open_checkpoint(given)["step"] != newest["step"]:
        raise UserError(
            f"{args.out} has gone on to step {newest['step']}, and would resume there and not from {given}. To branch "
            f"from that file, give a new --out. To go on, drop {'--ckpt' if args.ckpt else '--finetune'}."
        )


def _same_file(given: str, began_with: str | None) -> bool:
    """The project may have moved since, and then the name must do."""
    if began_with is None or os.path.exists(began_with):
        return given == began_with
    return os.path.basename(given) == os.path.basename(began_with)


def show(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(show, value))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def check_architecture(
    args: Namespace, checkpoint: dict[str, Any], free: Collection[str] = ()
) -> None:
    for name, stored in checkpoint["architecture"].items():
        if name not in free and show(wanted := args.architecture.get(name, stored)) != show(stored):
            if name == "size":
                wanted, stored = media.format_size(wanted), media.format_size(stored)
            subject = (
                f"--{name} {show(wanted)}"
                if name in args
                else f"{name} = {show(wanted)}, from the data,"
            )
            raise UserError(
                f"{subject} contradicts {checkpoint['path']}, which has {show(stored)}. To go on, keep the file's "
                "value. For another architecture give a new --out, with --finetune to keep the weights that fit."
            )


def storable(args: Namespace) -> dict[str, Any]:
    """The flags that a checkpoint keeps: those that can be loaded again without running code."""

    def plain(value: Any) -> bool:
        if type(value) in (tuple, list):
            return all(map(plain, value))
        return value is None or type(value) in (bool, int, float, str)

    return {key: value for key, value in vars(args).items() if key not in UNSTORED and plain(value)}


def total_steps(args: Namespace, data_length: int, step: int, images: int) -> int:
    if args.iter:
        return args.iter
    wanted = round(args.kimg * 1000 if args.kimg else args.epoch * data_length)
    return step + math.ceil(
        (max(wanted, 1) - images) / args.batch
    )  # the batch may have changed on the way
