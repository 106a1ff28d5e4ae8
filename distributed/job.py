"""Who this process is, and how it joins the other ranks."""

import functools
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as c10d

from .watchdog import GRACE, Watchdog

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT = 1800


@dataclass
class Job:
    device: torch.device | None = None
    watchdog: Watchdog | None = None


job = Job()


def _variable(torchrun: str, slurm: str, default: int) -> int:
    # A batch script has SLURM_NTASKS too, but only srun's tasks have SLURM_STEP_NUM_TASKS; so has a --pty shell.
    in_srun = "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PTY_PORT" not in os.environ
    return int(os.environ.get(torchrun, os.environ.get(slurm, default) if in_srun else default))


def get_rank() -> int:
    return c10d.get_rank() if c10d.is_initialized() else _variable("RANK", "SLURM_PROCID", 0)


def get_local_rank() -> int:
    return _variable("LOCAL_RANK", "SLURM_LOCALID", 0)


def get_world_size() -> int:
    return (
        c10d.get_world_size()
        if c10d.is_initialized()
        else _variable("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)
    )


def is_primary() -> bool:
    return get_rank() == 0


def primary_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Run `function` on rank 0 and return None elsewhere. It must not call a collective."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if is_primary() else None

    return wrapper


def init(timeout: float = DEFAULT_TIMEOUT, device: str | None = None) -> torch.device:
    """Join the job, start the watchdog and return this rank's device. A second call joins nothing again.

    `timeout` is in seconds without progress. `device` is "cpu" or "cuda", by default a GPU if there is one.
    """
    if job.device is None or device is not None:
        job.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if job.device.type == "cuda":
            if job.device.index is None:  # srun may show each task its own GPU alone
                job.device = torch.device("cuda", get_local_rank() % torch.cuda.device_count())
            torch.cuda.set_device(job.device)  # or barriers and object collectives land on GPU 0

    if job.watchdog is None:
        rank, world_size = get_rank(), get_world_size()
        launched = "RANK" in os.environ or world_size > 1 or c10d.is_initialized()
        host = (
            None if not launched or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else 0
        )
        met = threading.Event()
        if launched and host is None and all(_master()):
            threading.Thread(target=_end_with_launcher, args=[met], daemon=True).start()
        try:
            store, backend = (
                _meet(job.device, host, max(timeout, 60)) if launched else (c10d.HashStore(), None)
            )
            # A client serves one call at a time, and torch's own calls block.
            job.watchdog = Watchdog(store.clone(), rank, world_size, timeout, host)
        finally:
            met.set()
        if launched or not (hasattr(sys, "ps1") or sys.flags.inspect or "ipykernel" in sys.modules):
            job.watchdog.start(_master()[0])  # but not where a person may leave a prompt idle
        if launched and not c10d.is_initialized():
            c10d.init_process_group(
                backend,
                store=c10d.PrefixStore("torch", store),
                rank=rank,
                world_size=world_size,
                timeout=timedelta(
                    days=7, seconds=timeout
                ),  # NCCL's own time-out would kill us without a report
                device_id=None if backend == "gloo" else job.device,
            )
        if world_size > 1:
            job.watchdog.hook_exceptions()
    job.watchdog.timeout = timeout
    return job.device


def _master() -> tuple[str | None, str | None]:
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        address = (
            address or re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).split(",")[0]
        )  # gpu[07-09],cpu1 gives gpu07
        port = port or str(
            15000 + (int(os.environ["SLURM_JOB_ID"]) * 7 + int(os.environ["SLURM_STEP_ID"])) % 15000
        )
    return address, port


def _connect(host: int | None, seconds: float) -> c10d.Store:
    if c10d.is_initialized():
        return c10d.distributed_c10d._get_default_store()
    address, port = _master()
    if not (address and port):
        sys.exit(
            "error: RANK or WORLD_SIZE is set, but not MASTER_ADDR and MASTER_PORT. Start the job with torchrun."
        )
    try:
        limit = timedelta(seconds=seconds)
        return c10d.TCPStore(
            address, int(port), is_master=get_rank() == host, timeout=limit, wait_for_workers=False
        )
    except (OSError, RuntimeError) as error:
        sys.exit(_unreachable(error))


def _unreachable(error: Exception) -> str:
    address, port = _master()
    return f"error: rank {get_rank()} cannot meet the others at MASTER_ADDR:MASTER_PORT {address}:{port}: {error}"


def _end_with_launcher(met: threading.Event) -> None:
    """torchrun's store is up before its ranks, so a refusal means that it is gone. torch would go on trying."""
    address, port = _master()
    while not met.wait(GRACE):
        try:
            socket.create_connection((address, int(port or 0)), GRACE).close()
        except TimeoutError:
            continue
        except OSError as error:
            try:
                print(_unreachable(error), file=sys.stderr, flush=True)
            finally:
                os._exit(1)


def _meet(device: torch.device, host: int | None, seconds: float) -> tuple[c10d.Store, str]:
    """Wait for all ranks. Return a part of the store that no earlier attempt has used, and the backend.

    torchrun's store outlives a restart, and its restart count differs between nodes. So each rank takes a ticket,
    and believes only a name for the attempt that rank 0 published after seeing that ticket.
    """
    store = c10d.PrefixStore("lockstep", _connect(host, seconds))
    ticket = store.add("tickets", 1)
    deadline, complain = time.monotonic() + seconds, time.monotonic() + 60
    primary, keys = is_primary(), [f"gpu/{rank}" for rank in range(get_world_size())]
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "none"

    while True:
        if primary:
            store.set("attempt", f"{ticket} {store.add('tickets', 0)}")
        name, last_ticket = (
            store.get("attempt").split() if store.check(["attempt"]) else (b"0", b"0")
        )
        attempt = c10d.PrefixStore(name.decode(), store)
        if int(last_ticket) >= ticket:
            attempt.set(keys[get_rank()], gpu)
            if primary and attempt.check(keys):
                gpus = attempt.multi_get(keys)  # NCCL refuses two ranks on one GPU
                own_gpus = b"none" not in gpus and len(set(gpus)) == len(gpus)
                attempt.set("backend", "cpu:gloo,cuda:nccl" if own_gpus else "gloo")
            if attempt.check(["backend"]):
                return attempt, attempt.get("backend").decode()
        if time.monotonic() > deadline + (0 if primary else 5):
            missing = (
                [f"rank {rank}" for rank, key in enumerate(keys) if not attempt.check([key])]
                if primary
                else []
            )
            sys.exit(
                f"Not every rank reached init() in {seconds:g} s.\nculprit: {', '.join(missing) or 'rank 0'}"
            )
        if primary and time.monotonic() > complain:
            complain += seconds
            print(
                f"Still waiting for all {len(keys)} ranks to start, for up to {seconds:g} s.",
                file=sys.stderr,
            )
        time.sleep(0.05)


@contextmanager
def extra_time(seconds: float | None = None) -> Iterator[None]:
    """Let this block take `seconds` more than the time-out, or twice the time-out. Only the slow rank need enter it.

    Put it around each piece of a long job that has no collective, and the ranks that finish early wait for this one.
    """
    deadline = time.monotonic() + (
        job.watchdog.timeout if seconds is None and job.watchdog else seconds or 0
    )
    deadlines = job.watchdog.deadlines if job.watchdog else []
    deadlines.append(deadline)
    try:
        yield
    finally:
        deadlines.remove(deadline)


def abort(message: str) -> NoReturn:
    """End every rank with exit code 1. Of the ranks that call this, only the first has its message printed."""
    if get_world_size() == 1:
        sys.exit(message)
    if job.watchdog is None:
        init(device="cpu")
    assert job.watchdog is not None
    job.watchdog.end_job(message)
