"""`Run` composes the pieces. It never calls a model: the loop is the script's."""

import math
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import distributed as dist
import media
from errors import UserError
from runtime.console import notice, progress_bar
from runtime.loader import Reader, in_workers, to_device
from runtime.seeds import derive, seed_all
from runtime.work import mostly_unreadable, read_in_order, spread

from . import script
from .keeper import Keeper
from .plan import errands, make_plan
from .start import start_of, total_steps
from .state import State
from .stop import Stop
from .update import Updater, draw_rows, sum_parts

_COMPILE_SECONDS = 3600


class Run:
    """One training run on `data`, any map-style dataset. What is named in `state` is saved and restored.

    Every micro-batch is a multiple of `group`. The default one is at most `max_micro_batch`, and with
    `fixed_micro_batch` it is the same on any number of ranks, as a loss that depends on it needs. `snapshot` names
    a part of `state` that each save also keeps in a small file of its own, for good. `measure` says what
    `val_loss` is: when it changes, as when `val` does, best.pt starts over.
    """

    def __init__(
        self,
        args: Namespace,
        data: Any,
        *,
        val: Any = None,
        measure: str = "",
        max_micro_batch: int = 64,
        group: int = 1,
        fixed_micro_batch: bool = False,
        snapshot: str | None = None,
        **state: Any,
    ) -> None:
        self.args, self._data, self._val, self._device = args, data, val, args.device
        self._start, self._state = start_of(args), State(state)
        layers = (layer for module in self._state.modules.values() for layer in module.modules())
        even = any(isinstance(layer, dist.SyncBatchNorm) for layer in layers)
        fixed = fixed_micro_batch or bool(args.deterministic)
        self.plan = plan = make_plan(
            args.batch, args.micro_batch, dist.get_world_size(), max_micro_batch, group, fixed, even
        )
        smaller = f"--micro_batch {' or '.join(map(str, plan.smaller[:2]))}, " if plan.smaller else ""
        script.memory_advice = (
            f"It ran {plan.micro_batch} samples at a time. Try {smaller}--amp bf16 or a smaller --size."
        )

        self._keeper = keeper = Keeper(args, data, val, self._state, snapshot, measure)
        self._step, self.images = keeper.step, keeper.images
        self.total_steps = total_steps(args, len(data), self._step, self.images)
        self._updater = Updater(plan, args.deterministic, args.amp == "fp16", keeper.phases)
        self._stop = Stop(args.time_limit and self._start.began + args.time_limit)
        self._stopping: bool | None = None  # None until this step's gradients have carried the ranks' wishes
        self._batches: list[Any] = []
        self._occasions: Counter[str] = Counter()
        self._loop: str | None = None  # "train" or "val", inside a loop over this rank's share
        keeper.describe(plan, self.total_steps)
        if args.dry_run:
            sys.exit(0)

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1. After each: logging, saving, and stopping if anyone asked."""
        args, plan, keeper = self.args, self.plan, self._keeper
        if self._step >= self.total_steps:
            notice(f"{self.checkpoint} is already at step {self._step}. To train on, raise --iter, --epoch or --kimg.")
            return
        own, first = len(plan.indices(dist.get_rank())), self._step + 1
        tasks = errands(len(self._data), args.seed, self.images, self.total_steps - self._step, plan, dist.get_rank())
        workers, pin = args.workers if own else 0, self._device.type == "cuda"

        with ExitStack() as stack:
            stack.enter_context(self._stop.listening())
            loader = stack.enter_context(
                in_workers(Reader(self._data, replace=True), tasks, workers, 2 * math.ceil(own / (workers or 1)), pin)
            )
            stack.enter_context(keeper.open())
            bar = stack.enter_context(progress_bar(self.total_steps, "step", self._step))
            row_time, row_images = time.monotonic(), self.images

            for step in range(first, self.total_steps + 1):
                self._step, self._stopping = step, None
                self._batches = [self.receive(loader) for _ in range(own)]
                self._occasions.clear()
                self._seed("step")
                with dist.extra_time(_COMPILE_SECONDS if args.compile and step == first else 0):
                    yield step
                self.images += args.batch
                if self._stopping is None:
                    self._stopping = dist.any_rank(self._stop.reason() is not None)

                row = {}
                if self._due(args.log_every) or self.eval_due:
                    row = keeper.log_row(step, self.images, (self.images - row_images) / (time.monotonic() - row_time))
                    row_time, row_images = time.monotonic(), self.images
                    bar.set_postfix({name: row[name] for name in list(row)[:3]}, refresh=False)
                keeper.save(step, self.images, row, regular=self._due(args.save_every) or self._stopping)
                bar.update()
                if self._stopping and step < self.total_steps:
                    reason = next(filter(None, dist.all_gather(self._stop.reason())))
                    notice(f"Stopped by {reason} and saved at step {step}. The same command goes on from there.")
                    break
        self._batches = []

    def receive(self, loader: Iterator) -> Any:
        batch, indices, failures = next(loader)
        if len(indices) < self.plan.micro_batch:
            raise mostly_unreadable(failures)
        self._keeper.means.failures += failures
        return to_device(batch, self._device)

    def _seed(self, *place: object) -> None:
        seed_all(self._device, self.args.seed, self._step, *place)

    def _occasion(self, name: str) -> tuple[str, int]:
        """Tells apart the loops and draws of one step, which all ranks make in the same order."""
        self._outside_loop(name)
        self._occasions[name] += 1
        return name, self._occasions[name]

    def _outside_loop(self, name: str) -> None:
        if self._loop is not None:
            raise UserError(f"{name} is inside a micro-batch loop, which ranks go round unequally often. Move it out.")

    def micro_batches(self, phase: str = "main") -> Iterator[Any]:
        """This rank's share of the step's batch, each under its own seed. Every phase sees the same batch."""
        occasion = self._occasion(f"run.micro_batches({phase!r})")
        self._updater.begin(phase, self._state.parameters())
        self._loop = "train"
        try:
            for index, batch in zip(self.plan.indices(dist.get_rank()), self._batches):
                self._seed(occasion, index)
                yield batch
                self._updater.end_micro_batch(index)
        finally:
            self._loop = None
        self._seed(occasion, "after")

    def val_batches(self) -> Iterator[Any]:
        """This rank's share of the validation data. Log `val_loss` here; the lowest mean is kept as best.pt."""
        occasion, args = self._occasion("run.val_batches"), self.args
        batches = read_in_order(
            self._val, self.plan.micro_batch, self._device, args.workers, self._keeper.means.failures
        )
        self._loop = "val"
        try:
            for indices, batch in batches:
                seed_all(self._device, args.seed, "val", indices[0])
                yield batch
        finally:
            self._loop = None
        self._seed(occasion, "after")

    def autocast(self) -> AbstractContextManager:
        dtype = torch.float16 if self.args.amp == "fp16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, enabled=self.args.amp != "off")

    def backward(self, loss: Tensor, **options: Any) -> None:
        """`loss` is the mean over this micro-batch. `options` go to `Tensor.backward`."""
        if self._loop != "train":
            raise UserError("run.backward belongs inside `for ... in run.micro_batches()`, or every rank would add it.")
        self._updater.backward(loss, **options)

    def average_gradients(self, *modules: nn.Module | Tensor) -> None:
        """After this, every rank holds the same, unscaled gradient of the mean loss over the global batch."""
        self._outside_loop("run.average_gradients")
        everything = (
            p for module in modules for p in ([module] if isinstance(module, Tensor) else module.parameters())
        )
        if parameters := [p for p in dict.fromkeys(everything) if p.requires_grad]:
            self._stopping = self._updater.average(parameters, self._stop.reason() is not None)

    def step(self, optimizer: Optimizer) -> bool:
        """Update and clear the gradients. If they were not finite, every rank skips the update and gets False."""
        self._outside_loop("run.step")
        done, searching = self._updater.step(optimizer)
        if not done:
            self._keeper.skipped += 1
            if not searching:
                notice(f"step {self._step}: a gradient is not finite, so the update is skipped")
        return done

    def sum(self, parts: Sequence[Tensor], shape: Sequence[int] = ()) -> Tensor:
        """The float32 sum over all ranks of `parts`, tensors of `shape` collected in a micro-batch loop."""
        self._outside_loop("run.sum")
        return sum_parts(parts, torch.zeros(tuple(shape), device=self._device), self.plan, self.args.deterministic)

    def draw(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """`shape[0]` random rows out of all ranks' `parts`, the same ones however the batch is cut."""
        seed = derive(self.args.seed, self._step, self._occasion("run.draw"))
        return draw_rows(parts, torch.zeros(tuple(shape), device=self._device), self.plan, seed)

    def log(self, **values: Tensor | float) -> None:
        """A row of the log holds each name's mean over all elements, ranks and steps since the row before."""
        if self._loop is not None or dist.is_primary():  # outside a loop, all ranks hold the same value
            for name, value in values.items():
                self._keeper.means.add(name, value, drop_non_finite=self._loop != "val")

    def _due(self, every: int) -> bool:
        return self._step == self.total_steps or (every > 0 and self._step % every == 0)

    @property
    def sample_due(self) -> bool:
        return self.args.sample_every > 0 and (self._step == 1 or self._due(self.args.sample_every))

    @property
    def eval_due(self) -> bool:
        return self._val is not None and self._due(self.args.eval_every)

    @property
    def micro_batch(self) -> int:
        return self.plan.micro_batch

    @property
    def checkpoint(self) -> Path:
        """Where the latest step is saved, once the loop is over."""
        if resumed := self._step == self._keeper.step and self._start.resumed:
            return Path(resumed["path"])
        return self._keeper.folder.checkpoint(self._step)

    def preview(self, count: int) -> Any:
        """A fixed batch of up to `count` samples to show, from the validation data if there is any."""
        data = self._data if self._val is None else self._val
        batch, *_ = Reader(data, replace=True)[[(index, index) for index in spread(len(data), count)]]
        return to_device(batch, self._device)

    @dist.primary_only
    def save_image(self, images: Tensor, columns: int | None = None, name: str = "sample") -> None:
        """Write a grid of pictures in [-1, 1] as `<name>/<step>.png` in the run folder."""
        path = self._keeper.folder.path / name / f"{self._step:06d}.png"
        media.save_image(images, path, columns)
        if self._keeper.log:
            self._keeper.log.show(self._step, name, path)
