"""Data loading: worker processes that survive a stop signal, and copies to the device."""

import atexit
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils.collate import default_collate_fn_map

from cli.stop import SIGNALS, GaveUp, stop
from errors import UnreadableError, WorkerDiedError
from model.seeds import derive, seed_all
from model.spec import Batch

_T = TypeVar("_T")

_TRIES = 64  # unreadable samples in a row that stop a run

# A micro-batch: each sample's index, and the seed for its crop and flip.
BatchIndices = list[tuple[int, int]]


def _collate(samples: list[Batch], **_: object) -> Batch:
    columns = {name: [getattr(x, name) for x in samples] for name in vars(samples[0])}
    return replace(
        samples[0], **{k: default_collate(x) for k, x in columns.items() if x[0] is not None}
    )


default_collate_fn_map[Batch] = _collate  # so that a user's own DataLoader can batch them too


class Samples(Protocol):
    """Any map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Loaded(NamedTuple):
    samples: Any  # collated, as the dataset's own type; None if none could be read
    indices: list[int]  # those that were read
    failures: list[str]  # why others were not


@dataclass
class Reader(Dataset[Loaded]):
    """Reads one batch. An unreadable sample is replaced by another if `replace`, or left out."""

    data: Samples
    replace: bool

    def __getitem__(self, batch: BatchIndices) -> Loaded:
        samples = []
        indices = []
        failures = []
        for index, seed in batch:
            for attempt in range(_TRIES if self.replace else 1):
                seed_all(None, seed, attempt)
                try:
                    samples.append(self.data[index])
                    indices.append(index)
                    break
                except UnreadableError as error:
                    failures.append(str(error))
                    index = derive(seed, "instead", attempt) % len(self.data)
        return Loaded(default_collate(samples) if samples else None, indices, failures)


def _end_with_parent(_: int) -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _unchanged(item: _T) -> _T:
    return item


@contextmanager
def in_workers(
    reader: Dataset[_T],
    tasks: Iterable[object],
    workers: int,
    ahead: int = 2,
    pin: bool = False,
    may_give_up: bool = False,
) -> Iterator[Iterator[_T]]:
    """`reader[task]` for each task, from workers that ignore signals but die with the rank.

    With `may_give_up`, the results end early if a stop has been asked for and no sample arrives.
    """
    if workers and multiprocessing.get_start_method() != "fork":
        # Starting it later would unblock the signals.
        multiprocessing.resource_tracker.ensure_running()
    # Launchers signal the workers too, and a dead worker would end the rank before it has saved.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                reader,
                batch_size=None,
                sampler=tasks,
                num_workers=workers,
                collate_fn=_unchanged,
                pin_memory=pin,
                worker_init_fn=_end_with_parent,
                prefetch_factor=ahead if workers else None,
                generator=torch.Generator(),  # or it would draw from the global one
            )
            iterator = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    processes = getattr(iterator, "_workers", [])
    if processes:  # or a worker's death would raise wherever the rank happens to be, even in a save
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False  # type: ignore[attr-defined]

    def kill() -> None:
        for process in processes:
            process.kill()

    def close() -> None:
        if sys.is_finalizing():  # `atexit` has done it, and a new thread would now wait for ever
            return
        timer = threading.Timer(1, kill)  # one that is stuck in a read ignores all else
        with suppress(RuntimeError):  # no thread starts at exit
            timer.start()
        getattr(iterator, "_shutdown_workers", lambda: None)()
        timer.cancel()
        kill()

    atexit.register(close)  # multiprocessing's own clean-up would wait for SIGTERM to work
    try:
        yield _results(iterator, processes, may_give_up)
    finally:
        atexit.unregister(close)
        close()


def _results(
    iterator: Iterator[_T], processes: list[multiprocessing.Process], may_give_up: bool
) -> Iterator[_T]:
    while True:
        try:
            with stop.interruptible() if may_give_up else nullcontext():
                result = next(iterator)
        except (StopIteration, GaveUp):
            return
        except (OSError, EOFError, RuntimeError) as error:
            ended = wait([process.sentinel for process in processes], 1 if processes else 0)
            for process in (x for x in processes if x.sentinel in ended):
                process.join(1)  # its pipes close a moment before it has an exit code
                if (code := process.exitcode) is not None:
                    how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
                    raise WorkerDiedError(f"its worker, process {process.pid}, by {how}") from error
            raise
        yield result


def to_device(batch: _T, device: torch.device) -> _T:
    """Images travel as uint8, and become channels-last floats in [-1, 1] on the device."""

    def move(tensor: Tensor) -> Tensor:
        tensor = tensor.to(device, non_blocking=True)
        if tensor.dtype != torch.uint8 or tensor.dim() not in (4, 5):
            return tensor
        layout = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        return torch.div(
            tensor, 127.5, out=torch.empty_like(tensor, dtype=torch.float32, memory_format=layout)
        ).sub_(1)

    return tree_map_only(
        (Tensor, Batch), lambda x: x.map(move) if isinstance(x, Batch) else move(x), batch
    )
