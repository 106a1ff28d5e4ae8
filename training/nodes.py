"""Checks for jobs on several nodes, whose disks may hold different code, data or checkpoints."""

import json
import os
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import distributed as dist
from distributed.checkpoint import replacing
from distributed.job import job
from errors import UserError

from .flags import is_secret
from .folder import SourceFiles
from .script import LIBRARY_FOLDERS, ROOT

# These flags may differ between ranks, because they change no result.
_PER_RANK_FLAGS = {"local_rank", "device", "workers", "timeout", "time_limit", "decoded_gb"}
_SAMPLED_VALUES = 2**16  # of each tensor, so that a large model is as quick to compare
_NOTE = ".saved_elsewhere"


def check_same(things: Mapping[str, Any]) -> None:
    """Raises a UserError if any of `things` differs between the ranks. Every rank must call it.

    A key is what the message calls the thing, such as "DATA" or "--ckpt". A value is a module, a
    tensor, a dataset, or a small plain value. Keys that some rank lacks are not compared.
    """
    if dist.get_world_size() == 1:
        return
    with dist.extra_time():
        own = {name: _summary(value) for name, value in things.items()}
    ranks = dist.all_gather(own, any_line=True)  # an edit on one node may have moved the line
    differing = [
        name
        for name, value in ranks[0].items()
        if all(name in rank for rank in ranks) and any(rank[name] != value for rank in ranks)
    ]
    if differing:
        values = [rank[differing[0]] for rank in ranks]
        usual = values.index(Counter(values).most_common(1)[0][0])
        odd = next(rank for rank, value in enumerate(values) if value != values[usual])
        also = f" These differ too: {', '.join(differing[1:6])}." if differing[1:] else ""
        raise UserError(
            f"{differing[0]} differs between the ranks: {_name(odd)} has {values[odd]}, but "
            f"{_name(usual)} has {values[usual]}.{also} Give every node the same command and "
            "the same files."
        )


def _name(rank: int) -> str:
    assert job.watchdog is not None
    return f"rank {rank} on {job.watchdog.members[rank].host}"


def _summary(value: Any) -> str:
    if isinstance(value, nn.Module | Tensor):
        state = (
            dist.unwrap(value).state_dict().values() if isinstance(value, nn.Module) else [value]
        )
        checksum = 0
        for tensor in filter(torch.is_tensor, state):
            step = tensor.numel() // _SAMPLED_VALUES | 1  # odd, so that it visits every column
            sample = tensor.detach().flatten()[::step].to("cpu", torch.float32)
            checksum = zlib.crc32(sample.numpy().tobytes(), checksum)
        return f"weights with checksum {checksum:08x}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes with checksum {zlib.crc32(value):08x}"
    if hasattr(value, "signature"):
        return value.signature()
    if hasattr(value, "__getitem__") and not isinstance(value, str | tuple | list | dict | range):
        return f"{len(value):,} samples"
    return json.dumps(value, default=_plain_text, skipkeys=True, ensure_ascii=False)


def _plain_text(value: Any) -> str:
    """The text of most other objects holds an address in memory, which differs on every rank."""
    return str(value) if isinstance(value, Path | range) else type(value).__name__


def check_command(args: Namespace) -> None:
    """Compares the code, and then the flags, between the ranks."""
    if dist.get_world_size() == 1:
        return
    # These count even if they are not imported yet. A user's unrelated files do not.
    paths = [ROOT / f"{name}.py" for name in ("checkpoints", "clips", "dataset", "media", "video")]
    for folder in ("model", "distributed", *LIBRARY_FOLDERS):
        paths += sorted((ROOT / folder).rglob("[!.]*.py"))
    code = {str(path.relative_to(ROOT)): path.read_bytes() for path in paths}
    loaded = SourceFiles()
    if kinds := getattr(args, "kinds_file", None):
        code[f"--kinds {kinds}"] = Path(kinds).read_bytes()
    flags = {
        "DATA" if name == "path" else f"--{name}": value
        for name, value in vars(args).items()
        if name not in _PER_RANK_FLAGS and not is_secret(name, value)
    }
    check_same({"the script": loaded.script} | code | loaded.texts | flags)


def note_checkpoint(folder: Path, checkpoint: Path, step: int) -> None:
    """On a node that cannot see rank 0's new checkpoint, leaves a note that says where it is."""
    if dist.get_local_rank() == 0 and not checkpoint.exists():
        assert job.watchdog is not None
        with suppress(dist.CheckpointError), replacing(folder / _NOTE) as file:
            file.write(f"{step} {job.watchdog.members[0].host}".encode())


def check_newest_is_on_rank_0(folder: Path, newest: int) -> None:
    """Refuses to start if another disk has a later step of this run than rank 0's has.

    `newest` is the last step of which this rank sees a checkpoint in `folder`, or 0.
    """
    noted = 0, ""
    with suppress(OSError, ValueError):
        number, host = (folder / _NOTE).read_text().split(" ", 1)
        noted = int(number), host
    ranks = dist.all_gather((newest, *noted))
    here = f"step {ranks[0][0]}" if ranks[0][0] else "no checkpoint"
    for rank, (seen, saved, host) in enumerate(ranks):
        if seen > ranks[0][0]:
            raise UserError(
                f"rank {rank} sees step {seen} in {folder}, but rank 0 sees {here}: their nodes do "
                f"not share that folder. Copy it from {_name(rank)} to rank 0's node."
            )
        if saved > ranks[0][0]:
            raise UserError(
                f"this run was saved at step {saved} in {folder} on {host}, but {_name(0)} sees "
                f"{here} there. Copy that folder to rank 0's node. To give up those steps "
                f"instead, delete {folder / _NOTE} where {_name(rank)} sees it."
            )


def restart_without_stopped_nodes() -> None:
    """Call after a save, on a rank that stops only because another rank got a signal.

    torchrun restarts only ranks that fail. So if it has several nodes and --max-restarts, this
    rank will exit with code 1.
    """
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    if job.watchdog and nodes > 1 and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        job.watchdog.wants_restart = True
        if dist.get_local_rank() == 0:
            print("Another node was stopped. Exit code 1 will make torchrun resume the run.")
