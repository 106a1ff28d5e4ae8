"""What `Run` does before its first step: it checks, restores, and prints the plan."""

import multiprocessing

import torch.distributed as c10d

import distributed as dist
from cli.code import SourceFiles
from cli.console import notice
from cli.flags import Flags
from cli.ranks import check_same
from cli.script import misuse
from distributed.checkpoint import replacing
from errors import UserError
from model.checkpoint import Checkpoint
from model.settings import Settings
from sources.data import Data
from sources.passes import check_readable

from .batches import Plan
from .changes import Command, storable
from .data import data_record, data_warnings, describe_data, spec_of
from .flags import UNSTORED
from .health import Health
from .restore import Start, check_architecture, check_same_data, restore
from .state import TrainingState


def open_run(
    start: Start, flags: Flags, data: Data, val: Data | None, state: TrainingState
) -> tuple[Checkpoint, Command]:
    """Restore `state` on all ranks. Returns what the run's checkpoints share. It writes nothing."""
    command = Command(
        storable(flags), start.typed, start.defaults, start.plain_defaults, SourceFiles()
    )
    resumed = start.resumed
    progress = resumed.run if resumed else {}
    for name in (flags.keys() & progress.get("withheld", ())) - start.typed.keys():
        raise UserError(
            f"the run did not store --{name}, which may be a secret or is not a plain value. "
            "Type it again."
        )
    # The flags are compared again, because the data and a checkpoint have now filled some in.
    check_same({"DATA": data, "--val": val} | {f"--{name}": x for name, x in command.flags.items()})

    spec = spec_of(data, flags)
    record = data_record(data)
    architecture = _architecture(start.kind, state, flags["architecture"])
    check_same_data(start, data, spec, record)
    # Data that is recognised by its length alone may now have other classes.
    regrouped = start.mode == "folder" and resumed and resumed.spec.classes and spec.classes
    if dist.is_primary() and start.file:
        check_architecture(start, architecture, flags, "n_class" if regrouped else "")
        restore(start, state, spec, command)
    state.broadcast()

    given = {*start.typed, *(resumed.flags if resumed else ())} & flags.keys()
    pinned = list(progress.get("pinned", [])) if start.mode == "folder" else []
    if resumed and start.mode == "folder" and (command.report(resumed) or not progress.get("code")):
        pinned = sorted({*pinned, resumed.step})  # the change may turn out to be a mistake
    run = {
        "origin": start.origin,
        "defaults": start.defaults,
        "withheld": sorted(given - command.flags.keys() - UNSTORED),
        "pinned": pinned,
        "val_data": val.fingerprint() if val else "",
    }
    header = Checkpoint(
        start.kind, architecture, {}, spec, flags=command.flags, data=record, run=run
    )
    return header, command


def _architecture(name: str, state: TrainingState, flags: Flags) -> Settings:
    """The network's own config. If it keeps none, the flags must be enough to build it again."""
    from model.kinds import KINDS, build, config_of

    kind = KINDS.get(name)
    main = kind.state if kind else "model"
    networks = sorted(state.modules, key=lambda own: own != main)
    for own in networks if kind else networks[:1]:
        if (config := config_of(state.modules[own], kind)) is not None:
            return config
    if kind and main in state.modules:
        try:
            build(Checkpoint(name, flags, {main: state.modules[main].state_dict()}, path="it"))
        except ValueError as error:
            raise misuse(
                f"a checkpoint of `{main}` could not be opened again ({error}). Let the network "
                "keep its config, as `self.config = config`."
            ) from error
    return flags


def health_of(resumed: Checkpoint | None, command: Command) -> Health:
    """Earlier losses say nothing about a loss that may have changed."""
    if not resumed:
        return Health()
    health = Health(**resumed.run.get("health", {}))
    changed = dist.broadcast(command.loss_change(resumed))
    if health.diverged or (health.recent and not changed):
        return health
    return Health(good_step=resumed.step or 0)


def recovery_advice(start: Start, good_step: int) -> str:
    """The loss of step n tests the weights that were saved after step n - 1."""
    paths = [start.folder.checkpoint(step) for step in start.folder.steps() if step < good_step]
    if not paths and start.mode == "ckpt" and start.file:
        paths = [start.file.path]  # type: ignore[list-item]
    if not paths:
        paths = [start.folder.checkpoint(x) for x in start.folder.steps() if x == good_step]
    since = f"The trouble began at step {good_step + 1}."
    if not paths:
        return f"{since} No checkpoint is older. Start again with a lower --lr and a new --out."
    return (
        f"{since} The last checkpoint from before is {paths[-1]}. To go back to it, lower --lr in:"
        f"{start.new_run('--ckpt', paths[-1])}"
    )


def nothing_to_train(start: Start, command: Command, step: int) -> None:
    """The command that finished the run succeeds, as after a requeue. Any other is refused."""
    if not (resumed := start.resumed) or resumed.step != step:
        return
    changes = [*command.changed_flags(resumed).values(), *command.edits(resumed)]
    done = f"{resumed.path} is already at step {step}"
    more = "To train for longer, raise --iter, --epoch or --kimg."
    if changes or start.mode != "folder":
        though = f", though {' and '.join(changes[:3])}" if changes else ""
        raise UserError(
            f"{done}, so nothing would be trained{though}. {more} For another experiment, give "
            f"another --out than {start.folder.path}:{start.new_run()}"
        )
    notice(f"{done}. {more}")


@dist.primary_only
def first_writes(start: Start, command: Command, data: Data, header: Checkpoint, step: int) -> None:
    folder = start.folder
    folder.begin(step, command.code, start.words)
    if header.spec.tokenizer:
        from cli.tokenizers import keep_copy

        keep_copy(header.spec, data.tokenizer_places, folder.path)
    before = start.resumed.data if start.resumed else {}
    same = all(before.get(key) == header.data[key] for key in ("fingerprint", "contents"))
    if not (same and folder.listing.exists()) and (listing := data.listing()):
        with replacing(folder.listing) as file:
            file.write(listing)


def check_data(data: Data, val: Data | None) -> list[str]:
    """On rank 0, try some samples and print the data's notes. Returns the unreadable ones."""
    if not dist.is_primary():
        return []
    datasets = [data] if val is None else [data, val]
    failures = [failure for own in datasets for failure in check_readable(own)]
    for note in dict.fromkeys([*(x for own in datasets for x in own.notes), *data_warnings(data)]):
        notice(note)
    return failures


def memory_advice(plan: Plan, flags: Flags) -> str:
    cures = []
    if plan.smaller:
        cures.append(f"--micro_batch {' or '.join(map(str, plan.smaller[:2]))}")
    if flags["amp"] == "off":
        cures.append("--amp bf16")
    if "size" in flags:
        cures.append("a smaller --size")
    cures.append("a smaller model")
    return f"It ran {plan.micro_batch} samples at once. Try {', '.join(cures)}."


def print_plan(
    flags: Flags,
    data: Data,
    val: Data | None,
    state: TrainingState,
    plan: Plan,
    step: int,
    images: int,
    total_steps: int,
) -> None:
    """It also turns on the cache of decoded samples, which only forked workers can share."""
    about = describe_data(data)
    if not flags["workers"] or multiprocessing.get_start_method() == "fork":
        cached = data.keep_decoded(flags["decoded_gb"] * 2**30) / 2**20
        about += f" ({cached:,.0f} MB, kept in memory)" if cached >= 1 else ""
    if val:
        about += f", and {len(val):,} held out in {val}"
    sizes = {name: sum(p.numel() for p in x.parameters()) for name, x in state.modules.items()}
    device = f"{flags['device'].type}, {'float32' if flags['amp'] == 'off' else flags['amp']}"
    if flags["deterministic"]:
        device += ", deterministic"
    if flags["device"].type == "cuda" and plan.world_size > 1 and c10d.get_backend() == "gloo":
        device += "; ranks share a GPU, so they communicate through gloo, which is slow"
    epochs = (images + max(0, total_steps - step) * plan.batch) / len(data)
    resumed = flags["start"].resumed
    origin = f", resuming from {resumed.path}" if resumed else ""
    notice(
        f"data   {about}\n"
        f"model  {', '.join(f'{n:,} parameters ({name})' for name, n in sizes.items() if n)}\n"
        f"batch  {plan} ({device})\n"
        f"steps  {step} to {total_steps} ({epochs:.4g} epochs){origin}\n"
        f"out    {flags['out']}{' (a dry run: nothing is written)' if flags['dry_run'] else ''}"
    )
