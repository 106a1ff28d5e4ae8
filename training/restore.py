"""Finds the checkpoint that a run starts from, checks that it is the same run, and loads it."""

import itertools
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import StateDict

import distributed as dist
import media
from cli.console import notice, some
from cli.flags import Flags
from cli.models import open_checkpoint
from cli.script import this_command
from errors import UserError, as_user_error
from model.checkpoint import Checkpoint
from model.migrate import path_hash
from model.settings import Settings
from model.spec import CODE_FIELDS, DataSpec, JsonObject, match_classes
from sources.data import Data

from .changes import Command, changed_flags, show
from .flags import LENGTHS
from .folder import RunFolder, read_header
from .nodes import check_newest_is_on_rank_0
from .state import TrainingState

_NO_FIT = "To keep the weights that fit, use --finetune and a new --out."


@dataclass(repr=False)
class Start:
    """Where a run starts from. `setup` passes it on to `Run`, as `args.start`."""

    kind: str
    folder: RunFolder
    file: Checkpoint | None  # only rank 0 has its `state`
    mode: str  # where the file is from: new, folder, ckpt or finetune
    origin: str | None  # a hash of the path of the --ckpt or --finetune that the run began with
    typed: Flags  # the flags on the command line
    words: list[str]  # the command line, without its secrets
    time: float = 0
    defaults: Flags = field(default_factory=dict)  # for a new run, with its preset
    plain_defaults: Flags = field(default_factory=dict)  # the parser's own

    @property
    def resumed(self) -> Checkpoint | None:
        return None if self.mode == "finetune" else self.file

    def command(self, *more: object, without: Collection[str] = ()) -> str:
        """This command with other flags, on a line of its own, for a message."""
        return f"\n  {this_command(self.words, without, *more)}"

    def new_run(self, *more: object, name: str = "") -> str:
        """The same for a run in a new folder."""
        base = f"{self.folder.path}-{name}" if name else str(self.folder.path)
        folders = itertools.chain([base], (f"{base}-{n}" for n in itertools.count(2)))
        out = next(itertools.filterfalse(os.path.exists, folders))
        without = ["--out", "--ckpt", "--finetune"] if more else ["--out"]
        return self.command("--out", out, *more, without=without)


def find_start(kind: str, out: str, typed: Flags, words: list[str], lock: bool) -> Start:
    """Rank 0 decides, so that nodes with separate disks cannot start from different steps."""
    given = typed.get("ckpt") or typed.get("finetune")
    origin = given and path_hash(os.path.realpath(given))
    start = Start(kind, RunFolder(Path(out)), None, "new", origin, typed, words)
    if dist.is_primary():
        if lock and start.folder.path.exists():
            start.folder.lock()
        if newest := start.folder.newest_checkpoint(kind):
            start = replace(start, file=newest, mode="folder", origin=newest.run["origin"])
            _check_same_command(start, newest, given)
        elif given:
            start.file = open_checkpoint(given, kind, dict(typed.get("config") or ()))
            start.mode = "ckpt" if typed.get("ckpt") else "finetune"
            if start.mode == "ckpt" and start.file.step is None:
                raise UserError(f"--ckpt {given} has no training state to resume. Use --finetune.")
    header = start.file and replace(start.file, state={}, tokenizer=None)
    header, start.mode, start.origin = dist.broadcast((header, start.mode, start.origin))
    start.file = start.file or header
    check_newest_is_on_rank_0(start.folder.path, max(start.folder.steps(), default=0))
    return start


def _check_same_command(start: Start, newest: Checkpoint, given: str | None) -> None:
    """A folder resumes from its newest checkpoint. Refuse if the command meant another run."""
    out = start.folder.path
    typed = start.typed
    if (seed := typed.get("seed")) not in (None, had := newest.flags.get("seed", seed)):
        raise UserError(
            f"{out} holds the run of --seed {had}, and another seed is another run. To start "
            f"that one:{start.new_run(name=f'seed{seed}')}"
        )
    if not given:
        return
    flag = "--ckpt" if typed.get("ckpt") else "--finetune"
    path = Path(given).resolve()
    commands = start.folder.commands()
    used_before = any(x.rpartition("=")[2] == given for words in commands for x in words)
    if not path.is_relative_to(out.resolve()):
        if not used_before and path_hash(str(path)) != start.origin:
            raise UserError(
                f"{out} holds a run that did not begin with {given}. To resume it, drop {flag}. To "
                f"start from that file, give a new --out:{start.new_run()}"
            )
        return
    # A file of the run itself must be its newest, or have been so when this command first ran.
    repeated = used_before and changed_flags(newest.flags, typed).keys() <= set(LENGTHS)
    is_newest = path.is_dir() or ((header := read_header(path)) and header.step == newest.step)
    if not repeated and (flag == "--finetune" or not is_newest):
        raise UserError(
            f"{out} has reached step {newest.step}, and would resume there and not from {given}. "
            f"To resume, drop {flag}. To branch from that file, give a new --out:{start.new_run()}"
        )


def check_architecture(
    start: Start, architecture: Settings, flags: Collection[str], may_differ: str = ""
) -> None:
    if not (resumed := start.resumed):
        return
    for name in sorted(changed_flags(resumed.architecture, architecture).keys() - {may_differ}):
        as_text: Callable[..., str] = media.format_size if name == "size" else show
        wanted = as_text(architecture[name])
        subject = f"--{name} {wanted}" if name in flags else f"{name} = {wanted}, from the data,"
        raise UserError(
            f"{subject} contradicts {resumed.path}, which has "
            f"{as_text(resumed.architecture[name])}. "
            "To resume, keep the file's value. For another architecture, give a new --out, with "
            f"--finetune to keep the weights that fit:{start.new_run('--finetune', resumed.path)}"
        )


def check_same_data(start: Start, data: Data, spec: DataSpec, record: JsonObject) -> None:
    """A run's folder takes only its own data, and --ckpt only data that its weights fit."""
    if not (resumed := start.resumed) or not dist.is_primary():
        return
    before = resumed.data
    compared = ("fingerprint", "contents") if before.get("fingerprint") else ("length",)
    if start.mode == "folder" and any(before.get(x, record[x]) != record[x] for x in compared):
        example = None
        with dist.extra_time(), suppress(OSError):
            example = data.difference(start.folder.listing.read_bytes())
        if not resumed.run.get("code"):  # it is from an earlier release
            example = "; ".join(filter(None, [example, "CHANGELOG.md lists data that was misread"]))
        regrouped = len(resumed.spec.classes) != len(spec.classes)
        flag = "--finetune" if regrouped or resumed.spec.difference(spec, CODE_FIELDS) else "--ckpt"
        raise UserError(
            f"{start.folder.path} belongs to other data: {before['length']} samples at "
            f"{before['path']}, which differ from the {len(data)} now at {data}"
            f"{f' ({example})' if example else ''}. Give a new --out. To build on this run, add "
            f"--ckpt or --finetune:{start.new_run(flag, resumed.path)}"
        )
    if difference := resumed.spec.difference(spec, CODE_FIELDS):
        raise UserError(
            f"{resumed.path} was trained on another tokenizer's codes than {data}: they differ in "
            f"their {difference}. To keep the other "
            f"weights:{start.new_run('--finetune', resumed.path)}"
        )


def restore(start: Start, state: TrainingState, spec: DataSpec, command: Command) -> None:
    """On rank 0, load the file into the objects that are named in `Run(...)`."""
    assert start.file
    file = start.file
    saved = start.file.state
    file.state = {}
    if not command.flags.get("old_relu"):  # a VQ-VAE's one note suggests that flag
        for note in file.notes:
            notice(note)
    saved |= _published_weights(file, saved)
    if start.mode == "finetune" and command.flags.get("freeze") == "encoder" and "ema" in saved:
        saved["model"] = saved["ema"]  # whose codes are the ones to keep
    _match_classes(start, state, saved, spec.classes)
    if start.mode == "finetune":
        _finetune(
            state, saved, file.path, new_codes=bool(file.spec.difference(spec, ["tokenizer"]))
        )
    else:
        _resume(start, file, state, saved, command)
        for line in filter(None, [file.data.get("on_resume"), *command.report(file)]):
            notice(line)


def _published_weights(file: Checkpoint, saved: StateDict) -> StateDict:
    """A file that was not saved by training has one network, which is its EMA if it has one."""
    from model.kinds import KINDS

    kind = KINDS.get(file.kind)
    if kind and file.step is None and kind.ema in saved:
        is_gan = "d" in saved and kind.state in saved  # its discriminator knows the trained one
        return {} if is_gan else {kind.state: saved[kind.ema]}
    return {}


def _resume(
    start: Start, file: Checkpoint, state: TrainingState, saved: StateDict, command: Command
) -> None:
    """Load everything. Where the script now passes another setting, such as a rate, that wins."""
    discarded = start.typed.get("discard") or ()
    copies = _find_copies(state, saved)
    for name in sorted(saved.keys() - state.objects.keys() - set(discarded)):
        if _is_network(saved[name]):
            raise UserError(
                f"{file.path} holds the network `{name}`, which this run would drop. If it was "
                f"renamed, give it its old name in Run(...). To go on without it:"
                f"{start.command('--discard', name)}"
            )
    for name in state.optimizers.keys() & saved:
        own = state.initial["optimizer_classes"][name]
        if file.run.get("optimizer_classes", {}).get(name, own) != own:
            del saved[name]

    for name in [name for name in state.objects if name in saved]:
        try:
            _take_new_settings(state, name, saved[name], file.run)
            if name in state.modules and (misfits := _misfits(state.modules[name], saved[name])):
                raise ValueError("; ".join(f"{key}: {why}" for key, why in [*misfits.items()][:3]))
            state.load(name, saved[name])
            saved[name] = None  # to free its memory
        except (ValueError, RuntimeError) as error:
            if name in discarded and name not in state.modules:
                del saved[name]
                continue
            changes = [x for k, x in command.changed_flags(file).items() if k not in LENGTHS]
            cause = f" In this command {' and '.join(changes)}." if changes else ""
            cure = (
                f"Undo that change. Or, to start `{name}` afresh:{start.command('--discard', name)}"
            )
            raise UserError(
                f"`{name}` does not fit {file.path} ({error}).{cause} "
                f"{_NO_FIT if name in state.modules else cure}"
            ) from error

    for name in sorted(saved.keys() ^ state.objects.keys() - copies.keys()):
        fate = "in the file, but is no longer used" if name in saved else "new, and starts afresh"
        notice(f"`{name}` is {fate}")
    _refresh_copies(state, copies)


def _is_network(saved: object) -> bool:
    """Whether this is a module's state dict with weights, and not an optimiser's or a statistic."""
    values = list(saved.values()) if isinstance(saved, dict) else []
    return any(isinstance(x, Tensor) and x.dim() > 1 for x in values)


def _take_new_settings(state: TrainingState, name: str, saved: StateDict, run: StateDict) -> None:
    """Put into an object's saved state the settings that the script now gives otherwise."""
    value = state.objects[name]
    if name in state.optimizers:
        before = run.get("optimizers", {}).get(name) or itertools.repeat({})
        for group, now, was in zip(
            saved["param_groups"], state.initial["optimizers"][name], before
        ):
            group.update({key: x for key, x in now.items() if key not in was or was[key] != x})
        return
    now = state.initial["built"].get(name, {})
    edited = [
        key for key, was in run.get("built", {}).get(name, {}).items() if now.get(key, was) != was
    ]
    if edited and isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau):
        raise ValueError(
            f"its {edited[0]} has changed, and a saved scheduler cannot follow that; "
            "training.learning_rate can"
        )
    for key in edited:
        saved[key] = value.state_dict()[key]


def _finetune(state: TrainingState, saved: StateDict, path: str, new_codes: bool) -> None:
    """Load the weights that fit, and list the others."""
    copies = _find_copies(state, saved)
    copied = 0
    left_out = []
    for name, module in state.modules.items():
        if name in copies or not list(module.parameters()):  # such as ADA's p, from the old data
            continue
        if name not in saved:
            left_out.append(f"{name}: not in the file")
            continue
        misfits = _misfits(module, saved[name])
        if new_codes:
            if not hasattr(module, "code_layers"):
                raise UserError(
                    f"--finetune {path} learnt another tokenizer's codes. Name the weights of "
                    f"`{name}` that depend on them in its `code_layers` (docs/editing.md)."
                )
            stale = [key for key in saved[name] if key.startswith(module.code_layers)]
            misfits |= dict.fromkeys(stale, "for another tokenizer's codes, so it starts afresh")
        fitting = {key: value for key, value in saved[name].items() if key not in misfits}
        module.load_state_dict(fitting, strict=False)
        copied += len(fitting)
        left_out += [f"{name}.{key}: {why}" for key, why in misfits.items()]

    if not copied:
        raise UserError(f"--finetune {path}: none of its weights fit. Drop the architecture flags.")
    rest = "\n  ".join([" These did not fit:", *left_out]) if left_out else ""
    notice(f"Took {copied} tensors from {path}.{rest}")
    _refresh_copies(state, copies)


def _misfits(module: nn.Module, saved: StateDict) -> dict[str, str]:
    """The reason for each tensor that cannot be loaded."""
    own = module.state_dict()
    reasons = {key: "not in the file" for key in own if key not in saved}
    for key, value in saved.items():
        if key not in own:
            reasons[key] = "only in the file"
        elif isinstance(value, Tensor) and value.shape != own[key].shape:
            reasons[key] = f"{list(value.shape)} in the file, {list(own[key].shape)} here"
    return reasons


def _find_copies(state: TrainingState, saved: StateDict) -> dict[str, str]:
    """The networks, such as a new EMA, that the file lacks and that copy one that it has."""

    def same(first: str, second: str) -> bool:
        a, b = (list(state.modules[name].parameters()) for name in (first, second))
        return len(a) == len(b) > 0 and all(torch.equal(x, y.to(x)) for x, y in zip(a, b))

    pairs = itertools.product(state.modules.keys() - saved, state.modules.keys() & saved)
    return {name: source for name, source in sorted(pairs) if same(name, source)}


def _refresh_copies(state: TrainingState, copies: dict[str, str]) -> None:
    for name, source in copies.items():
        inner = getattr(state.modules[name], "module", state.modules[name])  # in an AveragedModel
        inner.load_state_dict(state.modules[source].state_dict(), strict=False)
        notice(f"`{name}` is not in the file, so it starts as a copy of the loaded `{source}`")


def _match_classes(
    start: Start, state: TrainingState, saved: StateDict, new: Sequence[str]
) -> None:
    """Reorder the class embeddings in `saved` from the file's classes to the `new` ones.

    A module declares its class embedding with `class_table = ("embed.weight", axis)`.
    """
    assert start.file
    old = start.file.spec.classes
    if old == tuple(new):
        return
    with as_user_error(f"{start.file.path} and the data"):
        numbers = match_classes(new, old, start.typed.get("match_classes"))
    if numbers == list(range(len(old))):
        return
    if not (tables := [row for row in _class_tables(state) if row[1] in saved.get(row[0], ())]):
        if len(old) != len(new):
            return  # its embedding does not fit, and is refused or listed as such
        raise UserError(
            f"{start.file.path} has the classes {some(old)}, and the data has {some(new)}. "
            "To match them by name, set `class_table` (docs/editing.md). To match them in order, "
            "add --match_classes order."
        )
    pairs = [(ours, theirs) for ours, theirs in enumerate(numbers) if theirs is not None]

    def reordered(stored: Tensor, fresh: Tensor, axis: int, gain: float = 1) -> Tensor:
        # Rows past the classes, such as the one for "no label", stay at the end.
        extra = [(len(new) + n, len(old) + n) for n in range(stored.shape[axis] - len(old))]
        target, source = torch.tensor([*pairs, *extra], dtype=torch.long).view(-1, 2).T
        rows = stored.index_select(axis, source) * gain
        return fresh.detach().cpu().index_copy(axis, target, rows)

    for name, key, table, axis in tables:
        stored = saved[name][key]
        if stored.shape[1 - axis] != table.shape[1 - axis]:
            continue  # it does not fit anyway, and will be listed
        # StyleGAN2's layer, whose inputs are the classes, divides by the root of their number.
        gain = math.sqrt(len(new) / len(old)) if axis else 1
        saved[name] = saved[name] | {key: reordered(stored, table, axis, gain)}
        for moments in _optimizer_entries(state, saved, table):
            for kind, x in moments.items():
                if isinstance(x, Tensor) and x.shape == stored.shape:
                    moments[kind] = reordered(x, x.mean(axis, keepdim=True).expand_as(table), axis)

    lists = {
        "Kept": [new[ours] for ours, _ in pairs],
        "New, and starting afresh": [name for name, theirs in zip(new, numbers) if theirs is None],
        "Dropped": [old[theirs] for theirs in set(range(len(old))) - set(numbers)],
    }
    parts = [f"{what}: {some(sorted(names))}." for what, names in lists.items() if names]
    notice(" ".join(["Classes are matched by name.", *parts]))


def _class_tables(state: TrainingState) -> Iterator[tuple[str, str, Tensor, int]]:
    for name, module in state.modules.items():
        for prefix, layer in module.named_modules():
            key, axis = getattr(layer, "class_table", ("", 0))
            if key and (table := dict(layer.named_parameters()).get(key)) is not None:
                yield name, f"{prefix}.{key}".lstrip("."), table, axis


def _optimizer_entries(
    state: TrainingState, saved: StateDict, parameter: Tensor
) -> Iterator[StateDict]:
    for name in state.optimizers.keys() & saved:
        order = [p for group in state.optimizers[name].param_groups for p in group["params"]]
        yield from (saved[name]["state"].get(n, {}) for n, p in enumerate(order) if p is parameter)
