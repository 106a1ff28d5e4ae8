"""Compares code, flags, weights and data between the ranks, whose disks may differ."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sized
from pathlib import Path

import torch
from torch import Tensor, nn

import distributed as dist
from distributed.job import job
from errors import UserError

from .code import ROOT, SourceFiles, library_files
from .flags import Flags
from .secrets import is_secret

# These flags may differ between ranks, because they change no result.
_PER_RANK_FLAGS = {"local_rank", "device", "workers", "timeout", "time_limit", "decoded_gb"}
_SAMPLED_VALUES = 2**16  # of each tensor, so that a large model is as quick to compare


def check_same(things: Mapping[str, object]) -> None:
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
        common = values.index(Counter(values).most_common(1)[0][0])
        odd = next(rank for rank, value in enumerate(values) if value != values[common])
        also = f" These differ too: {', '.join(differing[1:6])}." if differing[1:] else ""
        raise UserError(
            f"{differing[0]} differs between the ranks: {rank_name(odd)} has {values[odd]}, but "
            f"{rank_name(common)} has {values[common]}.{also} Give every node the same command and "
            "the same files."
        )


def rank_name(rank: int) -> str:
    assert job.watchdog is not None
    return f"rank {rank} on {job.watchdog.members[rank].host}"


def _summary(value: object) -> str:
    if isinstance(value, nn.Module | Tensor):
        state = [value] if isinstance(value, Tensor) else dist.unwrap(value).state_dict().values()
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
    is_plain = isinstance(value, str | tuple | list | dict | range)
    if isinstance(value, Sized) and hasattr(value, "__getitem__") and not is_plain:
        return f"{len(value):,} samples"
    return json.dumps(value, default=_plain_text, skipkeys=True, ensure_ascii=False)


def _plain_text(value: object) -> str:
    """The text of most other objects holds an address in memory, which differs on every rank."""
    return str(value) if isinstance(value, Path | range) else type(value).__name__


def check_command(flags: Flags) -> None:
    """Compares the code, and then the flags, between the ranks."""
    if dist.get_world_size() == 1:
        return
    code = {str(path.relative_to(ROOT)): path.read_bytes() for path in library_files()}
    if kinds := flags.get("kinds_file"):
        code[f"--kinds {kinds}"] = Path(kinds).read_bytes()
    shared = {
        "DATA" if name == "path" else f"--{name}": value
        for name, value in flags.items()
        if name not in _PER_RANK_FLAGS and not is_secret(name, value)
    }
    loaded = SourceFiles()
    check_same({"the script": loaded.script} | code | loaded.texts | shared)
