"""The order of samples, and the worker processes that read them."""

import atexit
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate
from tqdm import tqdm

import distributed as dist
from errors import UnreadableError, UserError
from sources._base import spread

from ._plan import Plan
from ._seeds import derive, seed_all
from ._stop import SIGNALS

_TRIES = 64  # unreadable samples in a row that stop a run
_PROBES = 32

Errand = list[tuple[int, int]]  # a micro-batch: each sample's index, and the seed for its crop and flip


def errands(length: int, seed: int, position: int, steps: int, plan: Plan, rank: int) -> Iterator[Errand]:
    """This rank's micro-batches, cut from one endless stream of permutations at `position` samples in."""
    epoch, order = -1, np.arange(0)
    for first in range(position, position + steps * plan.batch, plan.batch):
        for index in plan.indices(rank):
            errand = []
            for place in range(first + index * plan.micro_batch, first + (index + 1) * plan.micro_batch):
                if place // length != epoch:
                    epoch = place // length  # RandomState, because NumPy promises never to change its numbers
                    order = np.random.RandomState(divmod(derive(seed, "order", epoch), 2**32)).permutation(length)
                errand.append((int(order[place % length]), derive(seed, "sample", place)))
            yield errand


@dataclass
class Reader(Dataset):
    """Reads an errand into (batch, the indices read, why others were not). Unreadable samples are replaced or left."""

    data: Any
    replace: bool

    def __getitem__(self, errand: Errand) -> tuple[Any, list[int], list[str]]:
        samples, indices, failures = [], [], []
        for index, seed in errand:
            for attempt in range(_TRIES if self.replace else 1):
                seed_all(None, seed, attempt)
                try:
                    samples.append(self.data[index])
                    indices.append(index)
                    break
                except UnreadableError as error:
                    failures.append(str(error))
                    index = derive(seed, "instead", attempt) % len(self.data)
        return default_collate(samples) if samples else None, indices, failures


def mostly_unreadable(failures: Sequence[str]) -> UserError:
    examples = "".join(f"\n  {failure}" for failure in list(dict.fromkeys(failures))[:3])
    return UserError(f"most of the data is unreadable. Repair or remove these files and their like:{examples}")


def check_readable(data: Any) -> list[str]:
    """Refuse data that is mostly unreadable, going by samples from all over it. Returns the failures met."""
    if len(data) == 0:
        raise UserError("the dataset is empty.")
    probes, failures = spread(len(data), _PROBES), list[str]()
    for tried, index in enumerate(probes, 1):
        failures += Reader(data, replace=False)[[(index, index)]][2]
        if len(failures) > len(probes) / 2:
            raise mostly_unreadable(failures)
        if tried - len(failures) >= len(probes) / 2:
            break
    return failures


def _end_with_parent(_: int) -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _unchanged(item: Any) -> Any:
    return item


@contextmanager
def in_workers(reader: Dataset, tasks: Iterable, workers: int, ahead: int = 2, pin: bool = False) -> Iterator[Iterator]:
    """`reader[task]` for each task in order, from workers that outlive a stop signal but not their parent."""
    if workers and multiprocessing.get_start_method() != "fork":
        multiprocessing.resource_tracker.ensure_running()  # starting it later would unblock the signals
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
    close = getattr(iterator, "_shutdown_workers", lambda: None)
    atexit.register(close)  # multiprocessing's own clean-up would wait for SIGTERM to work
    try:
        yield iterator
    finally:
        atexit.unregister(close)
        close()


def to_device(batch: Any, device: torch.device) -> Any:
    """Pictures travel as uint8, and become channels-last floats in [-1, 1] on the device."""

    def move(tensor: Tensor) -> Tensor:
        tensor = tensor.to(device, non_blocking=True)
        if tensor.dtype != torch.uint8 or tensor.dim() not in (4, 5):
            return tensor
        layout = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        return tensor.to(torch.float32, memory_format=layout).div_(127.5).sub_(1)

    return tree_map_only(Tensor, move, batch)


def read_in_order(
    data: Any, batch: int, device: torch.device, workers: int = 0, failures: list[str] | None = None
) -> Iterator[tuple[list[int], Any]]:
    """This rank's share of `data`, each sample once over all ranks, as (indices, batch on the device).

    An unreadable sample is left out. The reason goes into `failures`, or is printed if there is no such list.
    """
    starts = range(dist.get_rank() * batch, len(data), dist.get_world_size() * batch)
    tasks = ([(index, index) for index in range(start, min(start + batch, len(data)))] for start in starts)
    with in_workers(Reader(data, replace=False), tasks, workers, pin=device.type == "cuda") as results:
        for samples, indices, failed in results:
            if failures is not None:
                failures += failed
            elif failed:
                tqdm.write("\n".join(f"{failure}; left out" for failure in failed))
            if indices:
                with dist.extra_time():
                    yield indices, to_device(samples, device)
