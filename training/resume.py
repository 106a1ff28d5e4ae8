"""`setup`: finds the checkpoint that a run starts from, and merges its flags with the command's."""

import os
import re
import time
from argparse import Namespace
from collections.abc import Collection
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import distributed as dist
import media
import model
from checkpoints import open_checkpoint
from errors import UserError
from model.migrate import path_hash
from runtime.console import notice
from runtime.seeds import seed_all
from runtime.stop import ignore_broken_output
from sources.paths import on_disk

from .flags import LENGTHS, UNSTORED, TrainingParser, is_secret
from .folder import RunFolder, read_header
from .launch import choose_kernels, join
from .logger import check_extras
from .nodes import check_newest_is_on_rank_0
from .state import PLAIN


@dataclass(repr=False)
class ResumeInfo:
    """What `setup` passes on to `Run`, as `args.resume_info`."""

    kind: str
    folder: RunFolder
    checkpoint: dict[str, Any]  # empty for a new run. Only rank 0 has its `state`
    mode: str  # where the checkpoint is from: new, folder, ckpt or finetune
    origin: str | None  # a hash of the path of the --ckpt or --finetune that the run began with
    typed: dict[str, Any]  # the flags on the command line
    start_time: float = 0
    defaults: dict[str, Any] = field(default_factory=dict)  # for a new run, with its preset
    plain_defaults: dict[str, Any] = field(default_factory=dict)  # the parser's own

    @property
    def resumed(self) -> dict[str, Any]:
        return {} if self.mode == "finetune" else self.checkpoint


def setup(parser: TrainingParser, argv: list[str] | None = None) -> Namespace:
    """Parse the flags, join the ranks, and find the checkpoint. Build the model after this.

    A typed flag wins over the checkpoint's, which wins over the default. The result also has
    `device`, and `architecture` as a dict. In a notebook, pass `argv`.
    """
    start_time = time.monotonic()
    ignore_broken_output()
    args, typed = parser.parse_args(argv), parser.typed(argv)
    if len(lengths := [f"--{name}" for name in LENGTHS if name in typed]) > 1:
        raise UserError(f"{' and '.join(lengths)} both set the length of the run. Give one.")
    if args.ckpt and args.finetune:
        raise UserError("--ckpt resumes a run and --finetune starts a new one. Give one.")
    args.device = join(args)
    check_extras(args.tensorboard, args.wandb)
    if args.path is None:
        if args.ckpt or args.finetune:
            raise UserError("DATA is missing. Put the path of the data first, or `demo`.")
        notice("No DATA was given, so this is a short demo on generated data.")
        args.path = "demo"
    args.out = args.out or _default_out(parser, args, typed)
    for data in {args.path, args.val} - {None, "demo"}:
        if any(Path(args.out).resolve().is_relative_to(Path(x).resolve()) for x in on_disk(data)):
            raise UserError(
                f"--out {args.out} is inside {data}, so its samples would become data. "
                "Choose another folder."
            )

    info = args.resume_info = _find_checkpoint(args, typed, parser.kind)
    info.start_time = start_time
    _merge_flags(parser, args, info)
    check_architecture(args, info.resumed)
    for name in ("eval_every", "features"):
        if typed.get(name, 0) not in (0, "none") and not args.val:
            raise UserError(f"--{name} has nothing to score. Give --val DATA too.")
    choose_kernels(args)
    seed_all(args.device, args.seed, "weights")
    return args


def warn_unused(args: Namespace, when: str, *names: str) -> None:
    """Warn if any of these flags was typed, as they do nothing `when` ("without --augment")."""
    if typed := [f"--{name}" for name in names if name in args.resume_info.typed]:
        notice(f"warning: {when}, {' and '.join(typed)} will have no effect")


def _merge_flags(parser: TrainingParser, args: Namespace, info: ResumeInfo) -> None:
    typed, architecture = info.typed, info.checkpoint.get("architecture", {})
    if info.checkpoint and is_dataclass(config := getattr(model.KINDS.get(info.kind), "config", 0)):
        # An option that is newer than the file takes the config's default, as `load` would.
        for x in fields(config):
            if x.default is not MISSING and x.name in args:
                architecture.setdefault(x.name, x.default)

    if info.mode == "finetune" and info.checkpoint.get("upstream") and info.kind != "gan":
        architecture.pop("size", None)  # an imported tokenizer runs at any size: the data decides

    info.plain_defaults, stored = storable(parser.defaults()), info.resumed.get("flags", {})
    if "run" in info.resumed and typed.get("cfg", stored.get("cfg")) == stored.get("cfg"):
        # A flag that is newer than the run keeps its plain default, whatever the preset now says.
        stored = {name: x for name, x in info.plain_defaults.items() if x is not None} | stored
    if info.mode == "ckpt" and info.resumed.get("data", {}).get("path") != args.path:
        stored = stored | {"val": None}  # it was held out from other data
    # The preset `small` is as quick as the demo, and better.
    is_demo = args.path == "demo" and typed.get("cfg", stored.get("cfg")) != "small"
    demo = parser.demo if is_demo else {}
    new_preset = bool(stored) and "cfg" in typed and typed["cfg"] != stored.get("cfg")
    if new_preset and stored.get("cfg"):  # forget the values that came from the old preset
        old = parser.fill(Namespace(**vars(args) | stored))
        inherited = {key for key, x in old.items() if show(x) == show(stored.get(key))}
        stored = {key: x for key, x in stored.items() if key in LENGTHS or key not in inherited}

    preset: dict[str, Any] = {}
    fitted: dict[str, Any] = {}
    for turn in range(5):  # the defaults depend on each other: size, then batch, then R1's weight
        if turn == 2 and not any("size" in x for x in (demo, stored, architecture, typed)):
            fitted = parser.fit_size(args)
        for layer in (
            preset,
            fitted,
            demo,
            stored,
            preset if new_preset else {},
            architecture,
            typed,
        ):
            if any(layer.get(name) for name in LENGTHS):
                layer = dict.fromkeys(LENGTHS) | layer
            vars(args).update({k: x for k, x in layer.items() if k in args and k not in UNSTORED})
        preset = parser.fill(args)

    if "cfg" in typed and typed["cfg"] != info.resumed.get("flags", {}).get("cfg"):
        overruled = changed_flags(architecture, preset).keys() - typed.keys()
        if kept := [f"--{name} {show(x)}" for name, x in architecture.items() if name in overruled]:
            notice(f"--cfg cannot change a file's architecture, so it keeps {', '.join(kept)}.")
    info.defaults = storable(parser.defaults() | preset | demo)
    names = [action.dest for action in parser.architecture._group_actions]
    args.architecture = architecture | {name: getattr(args, name) for name in names}


def _default_out(parser: TrainingParser, args: Namespace, typed: dict[str, Any]) -> str:
    name, data = parser.kind, Path(os.path.abspath(args.path))
    if flag := parser.variant:
        variant, given = getattr(args, flag), args.ckpt or args.finetune
        if flag not in typed and given:
            read = dist.primary_only(lambda: open_checkpoint(given, name)["architecture"][flag])
            variant = dist.broadcast(read())
        name += f"_{variant}"
    own = data.stem if data.is_file() else data.name
    if not data.exists():  # a pattern, or a folder in an archive: `train` alone would say little
        own = "-".join(re.findall(r"\w+", f"{data.parent.stem} {data.stem}"))
    return os.path.join("runs", f"{name}-{own if args.path != 'demo' else 'demo'}")


def _find_checkpoint(args: Namespace, typed: dict[str, Any], kind: str) -> ResumeInfo:
    """Rank 0 decides, so that nodes with separate disks cannot start from different steps."""
    folder, given = RunFolder(Path(args.out)), args.ckpt or args.finetune
    checkpoint, mode, origin = dict[str, Any](), "new", given and path_hash(os.path.realpath(given))
    if dist.is_primary():
        if folder.path.exists() and not args.dry_run:
            folder.lock()
        if checkpoint := folder.newest_checkpoint(kind):
            mode, origin = "folder", checkpoint["run"]["origin"]
            if given:
                _check_given_file(args, typed, folder, checkpoint)
        elif given:
            checkpoint, mode = open_checkpoint(given, kind), "ckpt" if args.ckpt else "finetune"
            if args.ckpt and checkpoint["step"] is None:
                raise UserError(f"--ckpt {given} has no training state to resume. Use --finetune.")

    header = {key: value for key, value in checkpoint.items() if key != "state"}
    header, mode, origin = dist.broadcast((header, mode, origin))
    check_newest_is_on_rank_0(folder.path, max(folder.steps(), default=0))
    return ResumeInfo(kind, folder, checkpoint or header, mode, origin, typed)


def _check_given_file(
    args: Namespace, typed: dict[str, Any], folder: RunFolder, newest: dict[str, Any]
) -> None:
    """A folder resumes from its newest checkpoint. Refuse if the command meant another file."""
    flag, given = ("--ckpt", args.ckpt) if args.ckpt else ("--finetune", args.finetune)
    path = Path(given).resolve()
    used_before = any(x.rpartition("=")[2] == given for words in folder.commands() for x in words)
    if not path.is_relative_to(folder.path.resolve()):
        if not used_before and path_hash(str(path)) != newest["run"]["origin"]:
            raise UserError(
                f"{args.out} holds a run that did not begin with {given}. Give a new --out to "
                f"start from that file, or drop {flag} to resume the run."
            )
        return
    # A file of the run itself must be its newest, or have been so when this command first ran.
    repeated = used_before and changed_flags(newest["flags"], typed).keys() <= set(LENGTHS)
    if not repeated and (args.finetune or read_header(given).get("step") != newest["step"]):
        raise UserError(
            f"{args.out} has reached step {newest['step']}, and would resume there and not from "
            f"{given}. To branch from that file, give a new --out. To resume, drop {flag}."
        )


def show(value: Any) -> str:
    """A flag's value as it is typed."""
    if isinstance(value, tuple | list):
        return ",".join(map(show, value))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def changed_flags(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """For each flag that differs, a phrase such as `--lr changes from 0.001 to 0.01`."""
    pairs = {name: (show(was), show(now.get(name, was))) for name, was in before.items()}
    return {name: f"--{name} changes from {a} to {b}" for name, (a, b) in pairs.items() if a != b}


def check_architecture(
    args: Namespace, checkpoint: dict[str, Any], may_differ: Collection[str] = ()
) -> None:
    stored = checkpoint.get("architecture", {})
    for name in (x for x in changed_flags(stored, args.architecture) if x not in may_differ):
        as_text = media.format_size if name == "size" else show
        wanted = as_text(args.architecture[name])
        subject = f"--{name} {wanted}" if name in args else f"{name} = {wanted}, from the data,"
        raise UserError(
            f"{subject} contradicts {checkpoint['path']}, which has {as_text(stored[name])}. To "
            "resume, keep the file's value. For another architecture, give a new --out, with "
            "--finetune to keep the weights that fit."
        )


def storable(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that a checkpoint keeps. They load without running code, and hold no secret."""

    def plain(value: Any) -> bool:
        return all(map(plain, value)) if type(value) in (tuple, list) else type(value) in PLAIN

    kept = {name: x for name, x in flags.items() if name not in UNSTORED and plain(x)}
    return {name: x for name, x in kept.items() if not is_secret(name, x)}
