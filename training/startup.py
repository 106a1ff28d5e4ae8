"""`setup`: parses a trainer's flags, and merges them with its checkpoint's."""

import dataclasses
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import distributed as dist
from cli.console import notice
from cli.launch import check_compiler, choose_kernels, join
from cli.models import open_checkpoint
from cli.secrets import redacted
from cli.stop import ignore_broken_output
from errors import UserError
from model.seeds import seed_all
from model.settings import SettingError
from sources.paths import on_disk

from .changes import changed_flags, show, storable
from .flags import LENGTHS, UNSTORED, TrainingParser
from .logger import check_extras
from .restore import Start, check_architecture, find_start

_Config = TypeVar("_Config")


def setup(parser: TrainingParser, argv: list[str] | None = None) -> Namespace:
    """Parse the flags, join the ranks, and find the checkpoint. Build the model after this.

    A typed flag wins over the checkpoint's, which wins over the default. The result also has
    `device`, the flags of the group `architecture` as a dict of that name, and `start`, which says
    where the run starts from. In a notebook, pass `argv`.
    """
    start_time = time.monotonic()
    ignore_broken_output()
    args, typed = parser.parse_args(argv), parser.typed(argv)
    if len(lengths := [f"--{name}" for name in LENGTHS if name in typed]) > 1:
        raise UserError(f"{' and '.join(lengths)} both set the length of the run. Give one.")
    if args.ckpt and args.finetune:
        raise UserError("--ckpt resumes a run and --finetune starts a new one. Give one.")
    if args.config and not args.finetune:
        raise UserError("--config describes the file of --finetune. Give that too, or drop it.")
    args.device, args.workers = join(args)
    check_extras(tensorboard=args.tensorboard, wandb=args.wandb)

    if args.path is None:
        if args.ckpt or args.finetune:
            raise UserError("DATA is missing. Put the path of the data first, or `demo`.")
        notice("No DATA was given, so this is a short demo on generated data.")
        args.path = "demo"
    args.out = args.out or _default_out(parser, vars(args), typed)
    for data in {args.path, args.val} - {None, "demo"}:
        if any(Path(args.out).resolve().is_relative_to(Path(x).resolve()) for x in on_disk(data)):
            raise UserError(
                f"--out {args.out} is inside {data}, so its samples would become data. "
                "Choose another folder."
            )

    words = redacted(sys.argv[1:] if argv is None else argv, typed)
    start = find_start(parser.kind, args.out, typed, words, lock=not args.dry_run)
    start.time = start_time
    start.plain_defaults = storable(parser.defaults())
    merged, start.defaults = _merged_flags(parser, vars(args), start)
    vars(args).update(merged)
    args.start = start
    if getattr(args, "val_split", None) and "val" not in typed:
        is_own = args.val in (None, start.resumed and start.resumed.data.get("path"))
        args.val = args.path if is_own else args.val
    args.architecture = {x.dest: merged[x.dest] for x in parser.architecture._group_actions}
    check_architecture(start, args.architecture, merged)

    for name in ("eval_every", "features"):
        if typed.get(name, 0) not in (0, "none") and not args.val:
            raise UserError(f"--{name} has nothing to score. Give --val DATA too.")
    choose_kernels(bool(args.deterministic))
    if args.compile:
        check_compiler(args.device)
    seed_all(args.device, args.seed, "weights")
    return args


def make_config(config: Callable[..., _Config], args: Namespace, **values: Any) -> _Config:
    """A network's config, from the flags of the group `architecture` and these further `values`.

    A field that has no flag keeps the value in the file that the run starts from.
    """
    stored = args.start.file.architecture if args.start.file else {}
    names = {field.name for field in dataclasses.fields(config)}  # type: ignore[arg-type]
    settings = {name: x for name, x in (stored | args.architecture).items() if name in names}
    try:
        return config(**settings | values)
    except ValueError as error:
        if isinstance(error, SettingError) and error.setting in args:
            raise UserError(f"--{error}") from error
        raise UserError(f"{args.path}: {error}") from error


def warn_unused(args: Namespace, when: str, *names: str) -> None:
    """Warn if any of these flags was typed, as they do nothing `when` ("without --augment")."""
    if typed := [f"--{name}" for name in names if name in args.start.typed]:
        notice(f"warning: {when}, {' and '.join(typed)} will have no effect")


def _file_architecture(start: Start) -> dict[str, Any]:
    if not start.file:
        return {}
    from model.kinds import KINDS

    architecture = start.file.architecture
    # An option that is newer than the file takes the config's default, as `load` would.
    if (kind := KINDS.get(start.kind)) and dataclasses.is_dataclass(kind.config):
        for field in dataclasses.fields(kind.config):
            if field.default is not dataclasses.MISSING:
                architecture.setdefault(field.name, field.default)
    architecture |= dict(start.typed.get("config") or ())
    if (
        start.mode == "finetune"
        and start.file.upstream
        and hasattr(kind and kind.network, "to_codes")
    ):
        return {k: x for k, x in architecture.items() if k != "size"}  # it runs at any size
    if start.mode == "finetune" and start.file.spec.content == "pixels" and start.file.spec.size:
        return {"size": start.file.spec.size} | architecture
    return architecture


def _stored_flags(parser: TrainingParser, flags: Mapping[str, Any], start: Start) -> dict[str, Any]:
    """What a resume takes from its checkpoint."""
    if not (resumed := start.resumed):
        return {}
    stored = resumed.flags
    if start.mode == "ckpt" and resumed.data.get("path") != flags["path"]:
        stored = stored | {"val": None}  # it was held out from other data
    if start.typed.get("cfg", stored.get("cfg")) == stored.get("cfg"):
        # A flag that is newer than the run keeps its plain default, whatever the preset now says.
        newer = {name: x for name, x in start.plain_defaults.items() if x is not None}
        return newer | stored if resumed.run else stored
    if not stored.get("cfg"):
        return stored
    old_preset = parser.fill(Namespace(**{**flags, **stored}))  # forget what came from it
    inherited = {name for name, x in old_preset.items() if show(x) == show(stored.get(name))}
    return {name: x for name, x in stored.items() if name in LENGTHS or name not in inherited}


def _merged_flags(
    parser: TrainingParser, parsed: Mapping[str, Any], start: Start
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Every flag's value, and the defaults that a new run would have."""
    typed, architecture = start.typed, _file_architecture(start)
    stored = _stored_flags(parser, parsed, start)
    old_preset = start.resumed.flags.get("cfg") if start.resumed else None
    new_preset = typed.get("cfg", old_preset) != old_preset
    # The preset `small` is as quick as the demo, and better.
    is_demo = parsed["path"] == "demo" and typed.get("cfg", old_preset) != "small"
    demo = parser.demo if is_demo else {}

    flags = dict(parsed)
    preset: dict[str, Any] = {}
    fitted: dict[str, Any] = {}
    for turn in range(5):  # the defaults depend on each other: size, then batch, then R1's weight
        if turn == 2 and not any("size" in x for x in (demo, stored, architecture, typed)):
            fitted = parser.fit_size(Namespace(**flags))
        again = preset if new_preset and stored else {}
        for layer in (preset, fitted, demo, stored, again, architecture, typed):
            if any(layer.get(name) for name in LENGTHS):
                layer = dict.fromkeys(LENGTHS) | layer
            flags |= {
                name: x for name, x in layer.items() if name in flags and name not in UNSTORED
            }
        preset = parser.fill(Namespace(**flags))

    overruled = changed_flags(architecture, preset).keys() - typed.keys() if new_preset else ()
    if kept := [f"--{name} {show(x)}" for name, x in architecture.items() if name in overruled]:
        notice(f"--cfg cannot change a file's architecture, so it keeps {', '.join(kept)}.")
    return flags, storable(parser.defaults() | preset | demo)


def _default_out(parser: TrainingParser, flags: Mapping[str, Any], typed: Mapping[str, Any]) -> str:
    name, data = parser.kind, Path(os.path.abspath(flags["path"]))
    if flag := parser.variant:
        variant, given = flags[flag], flags["ckpt"] or flags["finetune"]
        if flag not in typed and given:
            read = dist.primary_only(lambda: open_checkpoint(given, name).architecture[flag])
            variant = dist.broadcast(read())
        name += f"_{variant}"
    if flags["path"] == "demo":
        own = "demo"
    elif data.exists():
        own = data.stem if data.is_file() else data.name
    else:  # a pattern, or a folder in an archive: `train` alone would say little
        own = "-".join(re.findall(r"\w+", f"{data.parent.stem} {data.stem}"))
    return os.path.join("runs", f"{name}-{own}")
