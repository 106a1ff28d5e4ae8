"""`Run` composes the pieces. It never calls a model: the loop is the script's."""

import math
import os
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import distributed as dist
from model.decoding import usual_labels
from runtime.console import notice, progress_bar
from runtime.evaluation import read_in_order, spread
from runtime.loader import Reader, in_workers, to_device
from runtime.seeds import derive, seed_all
from runtime.stop import stop

from . import script
from .changes import names_in_caller
from .checks import Checks
from .feed import Feed
from .keeper import Keeper
from .loop import Loop, unfinished
from .plan import batch_indices, make_plan
from .script import misuse
from .sheet import save_sheet
from .start import start_of, total_steps
from .state import State
from .update import Updater, draw_rows, sum_parts

_COMPILE_SECONDS = 3600


class Run:
    """One training run on `data`, any map-style dataset. What is named in `state` is saved and restored.

    Every micro-batch is a multiple of `group`. The default one is at most `max_micro_batch`, and with
    `fixed_micro_batch` it is the same on any number of ranks, as a loss that depends on it needs. `snapshot` names
    a part of `state` that each save also keeps in a small file of its own, for good. `measure` says what
    `val_loss` is: when it changes, as when `val` does, best.pt starts over. A loss above `worst_loss` has exploded.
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
        worst_loss: float = math.inf,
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
        smaller = (
            f"--micro_batch {' or '.join(map(str, plan.smaller[:2]))}, " if plan.smaller else ""
        )
        script.memory_advice = f"It ran {plan.micro_batch} samples at a time. Try {smaller}--amp bf16 or a smaller --size."

        self._keeper = keeper = Keeper(args, data, val, self._state, snapshot, measure)
        keeper.health.worst = worst_loss
        self._step, self.images = keeper.step, keeper.images
        self.total_steps = total_steps(args, len(data), self._step, self.images)
        self._updater = Updater(plan, args.deterministic, args.amp == "fp16", keeper.phases)
        self._checks, self._feed = Checks(self._state), Feed(iter(()), 0, 0)
        self._stopping: bool | None = (
            None  # None until this step's gradients have carried the ranks' wishes
        )
        self._batches: list[Any] = []
        self._occasions: Counter[str] = Counter()
        self._loop: str | None = None  # "train" or "val", inside a loop over this rank's share
        self._place: tuple[object, int] = (
            "",
            0,
        )  # the loop over micro-batches, and which of the batch's this one is
        self._shared, self._shared_seeded = torch.Generator(self._device), False
        self._over = False  # the last step is done, or the run has been stopped
        self._cut_short: str | None = None  # the line of such a loop that was left before its end
        keeper.describe(plan, self.total_steps)
        if args.dry_run:
            sys.exit(0)

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1. After each: logging, saving, and stopping if anyone asked.

        A `break`, on all ranks, saves the step too. The data is read ahead, so the loop must not change the dataset.
        """
        self._held = Loop(
            self._steps
        )  # so that a script which calls `next` has its last step saved as it ends
        return self._held

    def _steps(self) -> Iterator[int]:
        unfinished.save()
        args, plan, keeper = self.args, self.plan, self._keeper
        if self._over:
            return None
        if self._step >= self.total_steps:
            self._over = True
            return (
                None
                if self._step > keeper.step
                else keeper.changes.nothing_to_do(args, self.checkpoint, self._step)
            )
        own, first = len(plan.indices(dist.get_rank())), self._step + 1
        tasks = batch_indices(
            len(self._data),
            args.seed,
            self.images,
            self.total_steps - self._step,
            plan,
            dist.get_rank(),
        )
        workers, pin = args.workers if own else 0, self._device.type == "cuda"
        reader, ahead = Reader(self._data, replace=True), 2 * math.ceil(own / (workers or 1))

        with ExitStack() as stack:
            stack.enter_context(
                stop.listening(args.time_limit and self._start.began + args.time_limit)
            )
            loader = stack.enter_context(in_workers(reader, tasks, workers, ahead, pin))
            stack.enter_context(keeper.open(self._step))
            self._bar = stack.enter_context(progress_bar(self.total_steps, "step", self._step))
            self._feed = feed = Feed(loader, own, plan.micro_batch)
            if dist.any_rank(feed.empty):
                return notice(f"Stopped by {feed.reason()} before any data arrived.")
            self._checks.before_training()
            self._row_start = time.monotonic(), self.images

            for step in range(first, self.total_steps + 1):
                self._step, self._stopping, self._batches = (
                    step,
                    None,
                    self.receive(step < self.total_steps),
                )
                self._occasions.clear()
                self._seed("step")
                unfinished.begin(self._save_where_left)
                try:
                    with dist.extra_time(_COMPILE_SECONDS if args.compile and step == first else 0):
                        yield step
                except GeneratorExit:
                    unfinished.loop_closed()
                    raise
                unfinished.forget()
                if self._stopping is None:
                    self._stopping = dist.any_rank(feed.stopping)
                self._end_step(last=self._stopping)
                if self._stopping and step < self.total_steps:
                    notice(
                        f"Stopped by {feed.reason()} and saved at step {step}. The same command goes on from there."
                    )
                    break
        self._batches, self._over = [], True

    def receive(self, more: bool) -> list[Any]:
        taken = self._feed.take(more)
        self._keeper.means.failures += [failure for _, failures in taken for failure in failures]
        return [to_device(batch, self._device) for batch, _ in taken]

    def _end_step(self, last: bool) -> None:
        args, row = self.args, {}
        self.images += args.batch
        self._checks.after_step(self._updater.pending)
        if self._due(args.log_every) or self.eval_due:
            (began, images), self._row_start = self._row_start, (time.monotonic(), self.images)
            row = self._keeper.log_row(
                self._step, self.images, (self.images - images) / (time.monotonic() - began)
            )
            self._bar.set_postfix({name: row[name] for name in list(row)[:3]}, refresh=False)
        if regular := last or self._due(args.save_every):
            self._checks.look_for_unsaved()
        self._keeper.save(
            self._step, self.images, row, regular, final=last or self._step == self.total_steps
        )
        self._bar.update()

    def _save_where_left(self) -> None:
        self._loop = None
        if self._occasions["run.step"]:
            self._end_step(last=True)
        else:  # no gradient of this step was used
            self._step -= 1
            self._keeper.save(self._step, self.images, {}, regular=True, final=True)
        notice(f"The script left its loop, so step {self._step} is saved.")

    def _seed(self, *place: object) -> None:
        seed_all(self._device, self.args.seed, self._step, *place)

    def _occasion(self, name: str) -> tuple[str, int]:
        """Tells apart the loops and draws of one step, which all ranks make in the same order."""
        self._outside_loop(name)
        self._occasions[name] += 1
        return name, self._occasions[name]

    def _outside_loop(self, name: str) -> None:
        if self._loop is not None:
            raise misuse(
                f"{name} is inside a micro-batch loop, which ranks go round unequally often. Move it out."
            )
        if line := self._cut_short:
            text = "this loop is left before its last micro-batch, so what is trained on depends on the ranks. "
            self._checks.warn(line, text + "To pass over a micro-batch, use `continue`.", line)

    def micro_batches(self, phase: str = "main") -> Iterator[Any]:
        """This rank's share of the step's batch, each under its own seed. Every phase sees the same batch."""
        caller = sys._getframe(1)
        if self._over:
            raise misuse(
                "run.steps() has ended, so there is no batch. Go through it lazily, and not as a list."
            )
        loop = partial(
            self._micro_batches,
            phase,
            f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}",
        )
        return Loop(
            lambda: loop() if self._batches else iter(list(loop()))
        )  # `zip` would never start an idle rank's

    def _micro_batches(self, phase: str, line: str) -> Iterator[Any]:
        occasion, left = self._occasion(f"run.micro_batches({phase!r})"), len(self._batches)
        self._updater.begin(phase, self._state.parameters())
        self._checks.before_loop(phase)
        self._loop = "train"
        try:
            for index, batch in zip(self.plan.indices(dist.get_rank()), self._batches):
                self._seed(occasion, index)
                self._place, self._shared_seeded, left = (occasion, index), False, left - 1
                try:
                    yield batch
                finally:  # `zip` and `break` close the loop instead of going on with it
                    self._updater.end_micro_batch(index)
        finally:
            self._loop, self._cut_short = None, line if left else None
            if not sys.is_finalizing():
                self._seed(occasion, "after")
                self._checks.after_loop(line)

    def rand(self, *shape: int) -> Tensor:
        """As `torch.rand` on the device, but each sample gets the same numbers however the batch is cut.

        The first axis must go through this micro-batch's samples in order, with equally many rows for each.
        """
        return self._by_place(torch.rand, shape)

    def randn(self, *shape: int) -> Tensor:
        """The same for `torch.randn`."""
        return self._by_place(torch.randn, shape)

    def _by_place(self, draw: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        if self._loop != "train":
            return draw(*shape, device=self._device)
        (occasion, index), count = self._place, self.plan.count
        if (
            not self._shared_seeded
        ):  # every micro-batch draws the whole batch's numbers, and keeps its own
            self._shared.manual_seed(derive(self.args.seed, self._step, occasion, "by place"))
            self._shared_seeded = True
        whole = draw(count * shape[0], *shape[1:], device=self._device, generator=self._shared)
        return whole if count == 1 else whole[index * shape[0] : (index + 1) * shape[0]].clone()

    def val_batches(self) -> Iterator[Any]:
        """This rank's share of the validation data. Log `val_loss` here; the lowest mean is kept as best.pt."""
        if self._val is None:
            raise misuse(
                "run.val_batches needs validation data. Give Run(...) a `val`, and ask run.eval_due first."
            )
        occasion, args = self._occasion("run.val_batches"), self.args
        batches = read_in_order(
            self._val,
            self.plan.micro_batch,
            self._device,
            args.workers,
            self._keeper.means.failures,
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
            raise misuse(
                "run.backward belongs inside `for ... in run.micro_batches()`, or every rank would add it."
            )
        if loss.numel() != 1:
            raise misuse(
                f"run.backward takes the mean over the micro-batch, not a loss of shape {list(loss.shape)}."
            )
        self._updater.backward(loss, **options)
        self._keeper.note_loss(self._step, loss.detach().float(), self.plan.count)

    def average_gradients(self, *modules: nn.Module | Tensor) -> None:
        """After this, every rank holds the same, unscaled gradient of the mean loss over the global batch."""
        self._outside_loop("run.average_gradients")
        everything = (
            p
            for module in modules
            for p in ([module] if isinstance(module, Tensor) else module.parameters())
        )
        if parameters := [p for p in dict.fromkeys(everything) if p.requires_grad]:
            self._stopping = self._updater.average(parameters, self._feed.stopping)

    def step(self, optimizer: Optimizer) -> bool:
        """Update and clear the gradients. If they were not finite, every rank skips the update and gets False."""
        self._occasion("run.step")
        self._checks.stepped(optimizer)
        with self._keeper.advising(self._step):
            done, searching = self._updater.step(optimizer)
        if not done:
            self._keeper.skipped += 1
            if not searching:
                self._keeper.skipped_steps.add(self._step)
                notice(f"step {self._step}: a gradient is not finite, so the update is skipped")
        return done

    def sum(self, parts: Sequence[Tensor], shape: Sequence[int] = ()) -> Tensor:
        """The float32 sum over all ranks of `parts`, tensors of `shape` collected in a micro-batch loop."""
        self._outside_loop("run.sum")
        return sum_parts(parts, shape, self._device, self.plan, self.args.deterministic)

    def draw(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """`shape[0]` random rows out of all ranks' `parts`, the same ones however the batch is cut."""
        seed = derive(self.args.seed, self._step, self._occasion("run.draw"))
        return draw_rows(parts, torch.zeros(tuple(shape), device=self._device), self.plan, seed)

    def log(self, **values: Tensor | float) -> None:
        """A row of the log holds each name's mean over all elements, ranks and steps since the row before."""
        if (
            self._loop is not None or dist.is_primary()
        ):  # outside a loop, all ranks hold the same value
            self._keeper.means.add(values, drop_non_finite=self._loop != "val")
        if "val_loss" in values:
            self._keeper.scored_with = names_in_caller(1)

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

    @property
    def usual_labels(self) -> Tensor | None:
        """Some of the data's label vectors, or the classes that have samples in it. None if it does not say."""
        return usual_labels(self._keeper.data.record)

    def preview(self, count: int) -> Any:
        """A fixed batch of up to `count` samples to show, from the validation data if there is any."""
        data = self._data if self._val is None else self._val
        batch, *_ = Reader(data, replace=True)[
            [(index, index) for index in spread(len(data), count)]
        ]
        return to_device(batch, self._device)

    @dist.primary_only
    def save_image(self, images: Tensor, columns: int | None = None, name: str = "sample") -> None:
        """Write images or clips in [-1, 1] as `<name>/<step>.png` in the run folder. Clips get a GIF too."""
        path = self._keeper.folder.path / name / f"{self._step:06d}.png"
        save_sheet(images, path, columns)
        if self._keeper.log:
            self._keeper.log.show(self._step, name, path)
