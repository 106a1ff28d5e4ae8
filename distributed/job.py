"""This process's rank, and `init`, which joins the other ranks under torchrun or SLURM."""

import functools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as c10d

from . import network
from .report import RankStatus
from .watchdog import Watchdog

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT = 1800


@dataclass
class Job:
    device: torch.device | None = None
    watchdog: Watchdog | None = None


job = Job()


def _variable(torchrun: str, slurm: str, default: int) -> int:
    # Only srun's tasks have SLURM_STEP_NUM_TASKS. A shell from `srun --pty` has it too.
    in_srun = "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PTY_PORT" not in os.environ
    return int(os.environ.get(torchrun, os.environ.get(slurm, default) if in_srun else default))


def get_rank() -> int:
    return c10d.get_rank() if c10d.is_initialized() else _variable("RANK", "SLURM_PROCID", 0)


def get_local_rank() -> int:
    return _variable("LOCAL_RANK", "SLURM_LOCALID", 0)


def get_world_size() -> int:
    if c10d.is_initialized():
        return c10d.get_world_size()
    return _variable("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)


def is_primary() -> bool:
    return get_rank() == 0


def primary_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Runs `function` on rank 0 and returns None elsewhere. It must not call a collective."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if is_primary() else None

    return wrapper


def init(timeout: float = DEFAULT_TIMEOUT, device: str | None = None) -> torch.device:
    """Joins the other ranks, starts the watchdog and returns this rank's device.

    `timeout` is in seconds without progress. `device` is "cpu" or "cuda"; the default is a GPU if
    there is one. A second call only changes these two settings.
    """
    if job.device is None or device is not None:
        job.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if job.device.type == "cuda":
            if job.device.index is None:  # srun may show each task only its own GPU
                job.device = torch.device("cuda", get_local_rank() % torch.cuda.device_count())
            torch.cuda.set_device(job.device)  # or barriers and object collectives use GPU 0

    if job.watchdog is None:
        if "RANK" in os.environ or get_world_size() > 1 or c10d.is_initialized():
            _join(job.device, timeout)
        else:
            job.watchdog = Watchdog(0, 0, 1, timeout, None)
            job.watchdog.meet(c10d.HashStore(), timeout)
            if not (hasattr(sys, "ps1") or sys.flags.inspect or "ipykernel" in sys.modules):
                job.watchdog.start()  # but an interactive prompt may be idle for hours
    assert job.watchdog is not None
    job.watchdog.timeout = timeout
    return job.device


def _join(device: torch.device, timeout: float) -> None:
    rank = get_rank()
    world_size = get_world_size()
    master = _master()
    seconds = max(timeout, 60)
    store_rank = None if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else 0
    watchdog = Watchdog(rank, get_local_rank(), world_size, timeout, store_rank)
    if master and store_rank is None:
        watchdog.watch_store(master)  # torchrun's store is up first, and torch would retry for ever
    store = c10d.PrefixStore("lockstep", _connect(master, rank == store_rank, seconds))
    state = watchdog.state
    if master:
        if store_rank not in (None, rank):
            watchdog.watch_store(master)
        state.address, state.master = network.route(*master)
        local = network.is_loopback(state.address)
        state.host += "" if local else f" ({state.address})"
        # A node that reaches the store by loopback does not know its outside address yet.
        state.port = network.listen("" if local and not _single_node() else state.address)
    if device.type == "cuda":
        state.gpu = str(torch.cuda.get_device_properties(device).uuid)

    attempt = watchdog.meet(store, seconds)
    _choose_interface(watchdog.members, rank)
    job.watchdog = watchdog
    watchdog.start()
    gpus = {member.gpu for member in watchdog.members if member.gpu}
    nccl = len(gpus) == world_size  # NCCL refuses two ranks on one GPU
    try:
        if not c10d.is_initialized():
            c10d.init_process_group(
                "cpu:gloo,cuda:nccl" if nccl else "gloo",
                store=c10d.PrefixStore("torch", attempt),
                rank=rank,
                world_size=world_size,
                timeout=timedelta(days=7, seconds=timeout),  # NCCL's would kill us with no report
                device_id=device if nccl else None,
            )
    finally:
        if world_size > 1:
            watchdog.hook_exceptions()  # not earlier: torch's own hook would swallow our output


def _choose_interface(members: list[RankStatus], rank: int) -> None:
    """Points gloo at the interface that leads to the store.

    By default it uses the address of the host's name, which may be 127.0.1.1 or not exist. For the
    same reason, the store's own node has to learn its address from the other nodes.
    """
    outside = [member.master for member in members if not network.is_loopback(member.master)]
    for member in members:
        if outside and network.is_loopback(member.address):
            member.address = outside[0]
    if name := network.interface(members[rank].address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _single_node() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == str(get_world_size())


def _master() -> tuple[str, int] | None:
    """The address and port of the store, where the ranks meet."""
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        # The first node: gpu[07-09],cpu1 gives gpu07.
        address = address or re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).split(",")[0]
        port = port or str(
            15000 + (int(os.environ["SLURM_JOB_ID"]) * 7 + int(os.environ["SLURM_STEP_ID"])) % 15000
        )
    if address and port:
        return "127.0.0.1" if _single_node() else address, int(port)
    return None


def _connect(master: tuple[str, int] | None, serve: bool, seconds: float) -> c10d.Store:
    if c10d.is_initialized():
        return c10d.distributed_c10d._get_default_store()
    if master is None:
        sys.exit(
            "error: RANK or WORLD_SIZE is set, but not MASTER_ADDR and MASTER_PORT. "
            "Start the job with torchrun."
        )
    try:
        limit = timedelta(seconds=seconds)
        return c10d.TCPStore(*master, is_master=serve, timeout=limit, wait_for_workers=False)
    except (OSError, RuntimeError) as error:
        sys.exit(
            f"error: rank {get_rank()} cannot meet the others at MASTER_ADDR:MASTER_PORT "
            f"{master[0]}:{master[1]}: {error}"
        )


@contextmanager
def extra_time(seconds: float | None = None) -> Iterator[None]:
    """Lets this block take `seconds` more than the time-out; by default, twice the time-out.

    Only the slow rank needs to enter it. The other ranks then wait for that rank.
    """
    if seconds is None:
        seconds = job.watchdog.timeout if job.watchdog else 0
    deadline = time.monotonic() + seconds
    deadlines = job.watchdog.deadlines if job.watchdog else []
    deadlines.append(deadline)
    try:
        yield
    finally:
        deadlines.remove(deadline)


def abort(message: str) -> NoReturn:
    """Ends every rank with exit code 1. If several ranks call this, one message is printed."""
    if get_world_size() == 1:
        sys.exit(message)
    if job.watchdog is None:
        init(device="cpu")
    assert job.watchdog is not None
    job.watchdog.end_job(message)
