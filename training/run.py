"""`Run`, which a training loop calls for its batches, updates, logs and checkpoints."""

import math
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import distributed as dist
import media
from cli import script
from cli.console import notice, progress_bar
from cli.script import misuse, script_line
from cli.stop import GaveUp, stop
from distributed.job import job
from distributed.shares import spread
from errors import UserError, as_write_error
from model.precision import DTYPES, autocast
from model.seeds import derive, same_generators, seed_all
from sources.data import as_data
from sources.loader import Reader, Samples, to_device
from sources.passes import EvalContext

from . import begin
from .batches import Prefetcher, make_plan, prefetching
from .data import check_data_flags
from .gradients import Updater, draw_rows, sum_parts
from .health import DivergedError
from .logger import Logger, Means, Row
from .nodes import restart_without_stopped_nodes
from .noise import SampleRandom, global_generators
from .save import Saver
from .state import TrainingState
from .whole_step import Updates, is_exiting_from, is_unwinding, looping_frame

_COMPILE_SECONDS = 3600  # extra time for the first step under --compile
_GRID_PATIENCE = 2  # seconds that a sample grid may still take after a stop request


class Run:
    """One training run on `data`, any map-style dataset. It never calls a model.

    `state` names the objects to save and restore; None is skipped. The other options:
    val: held-out data for `val_batches`.
    measure: what `val_loss` measures. The script may change it, and then best.pt starts over.
    watch: the logged loss whose rise is a warning. By default it is all that `backward` gets.
    max_micro_batch: the cap on the default micro-batch.
    group: every micro-batch is a multiple of this.
    snapshot: the name in `state` that each save also writes to a small file that is never pruned.
    """

    def __init__(
        self,
        args: Namespace,
        data: Samples,
        *,
        val: Samples | None = None,
        measure: str = "",
        watch: str | None = None,
        max_micro_batch: int = 64,
        group: int = 1,
        snapshot: str | None = None,
        **state: object,
    ) -> None:
        if "start" not in args:
            raise misuse("Run needs the `args` that training.setup(parser) returns.")
        self.args = args
        self.measure = measure
        self._watch = watch
        self._device: torch.device = args.device
        self._start = start = args.start
        check_data_flags(vars(args), start.typed, data, val)
        self._data = as_data(data, str(args.path))
        self._val = None if val is None else as_data(val, str(args.val))
        self._state = TrainingState(state, args.shard)

        # How the global batch is cut into micro-batches, and which rank takes which.
        self.plan = make_plan(
            args.batch,
            args.micro_batch,
            dist.get_world_size(),
            max_micro_batch,
            group,
            fixed=bool(args.deterministic),
            even=bool(self._state.sync_norms),
        )
        self.micro_batch = self.plan.micro_batch
        script.memory_advice = begin.memory_advice(self.plan, vars(args))

        # This restores the state, or refuses if the checkpoint is another run's.
        self._header, self._command = begin.open_run(
            start, vars(args), self._data, self._val, self._state
        )
        self.spec = self._header.spec
        resumed = start.resumed
        progress = resumed.run if resumed else {}
        self._saver = Saver(
            start.folder, self._state, self._header, self._command, resumed, snapshot
        )
        self._step: int = (resumed and resumed.step) or 0
        self.images: int = resumed.images if resumed else 0  # samples seen before this step
        self.total_steps: int = args.iter or self._step + self._steps_left()
        self._health = begin.health_of(resumed, self._command)
        self._means = Means(progress, len(self._data) + len(self._val or ()))
        sync_norm = bool(self._state.sync_norms)
        self._updater = Updater(
            self.plan, args.deterministic, args.amp, sync_norm, progress.get("phases", {})
        )
        self._noise = SampleRandom(
            self.micro_batch, self.plan.count, self._device, self._state.modules.values()
        )
        self._updates = Updates(self._state)
        self._logger: Logger | None = None

        self.batches: list[Any] = []  # this rank's micro-batches in the current step
        self._calls: Counter[str] = Counter()  # how often this step has called each method
        self._loop: str | None = None  # "train" or "val", inside a loop over this rank's batches
        self._val_count = 0  # the samples in the current validation batch
        self._in_step = False
        self._ended = False
        self._stopping: bool | None = None  # None until an all-reduce says whether a rank asked
        self._phases: set[str] = set()  # the names of the micro-batch loops so far
        self._new_phase = False
        self._loop_cut_short = False
        self._left_by_exception = False
        self._left: tuple[bool, list[str]] | None = None  # any update made, and those missing
        self._left_state: dict[str, Any] | None = None  # as it was when the loop was left
        self._warned: set[str] = set()
        # A stop during validation or sampling saves this copy, from before they began.
        self._before_validation: tuple[list[str], dict[str, Any] | None] | None = None
        self._grid_was_cut = False
        # A resume from such a save repeats the step without its updates, to reach the validation.
        self._repeat_until: list[str] | None = progress.get("unvalidated")
        self._repeat_state: dict[str, Any] = {}

        self._means.failures += begin.check_data(self._data, self._val)
        self._means.gather()
        begin.print_plan(
            vars(args),
            self._data,
            self._val,
            self._state,
            self.plan,
            self._step,
            self.images,
            self.total_steps,
        )
        if args.dry_run:
            sys.exit(0)
        if script.on_success is not None:
            script.on_success.append(self.finish)
        seed_all(self._device, args.seed, "before the loop")  # only rank 0 has read samples

    def _steps_left(self) -> int:
        args = self.args
        wanted = round(args.kimg * 1000 if args.kimg else args.epoch * len(self._data))
        return math.ceil((max(wanted, 1) - self.images) / args.batch)  # --batch may have changed

    # The loop over steps.

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1. After each it logs, saves, and stops if asked.

        The data is read ahead, so the loop must not change the dataset.
        """
        if self._in_step and (script.on_success is None or self._left_by_exception):
            raise misuse(
                f"step {self._step} was left unfinished. After a `break`, call run.finish(). After "
                "an exception, start again from training.setup, which resumes the last checkpoint."
            )
        self.finish()  # in case an earlier loop was left with `break`
        saved_step = self._step
        self._looping_code = looping_frame().f_code
        if self._repeat_until is not None and not self._ended:
            self.total_steps = max(self.total_steps, saved_step)
            self._step -= 1
            self.images -= self.args.batch
            self._repeat_state = self._state.copy(optimizers=False)
        elif self._step >= self.total_steps and not self._ended:
            begin.nothing_to_train(self._start, self._command, self._step)
        if self._ended or self._step >= self.total_steps:
            return

        first = self._step + 1
        with self._training(saved_step) as prefetcher:
            if dist.any_rank(prefetcher.starved):
                notice(f"Stopped by {prefetcher.stop_reason()} before any data arrived.")
                return
            for step in range(first, self.total_steps + 1):
                self._begin_step(step)
                try:
                    with dist.extra_time(
                        _COMPILE_SECONDS if self.args.compile and step == first else 0
                    ):
                        yield step
                except GeneratorExit:
                    if not sys.is_finalizing():
                        frame = looping_frame()
                        self._leave_loop(frame.f_code is self._looping_code and is_unwinding(frame))
                    raise
                self._end_repeat()
                if self._stopping is None or self._samples() or self._validates():
                    self._stopping = dist.any_rank(prefetcher.stopping)
                    if self._stopping and dist.any_rank(self._grid_was_cut):
                        self._abandon_validation()
                self._end_step(last=self._stopping)
                if self._stopping and step < self.total_steps:
                    self._report_stop()
                    break
        self.batches = []
        self._ended = True
        self.finish()

    @contextmanager
    def _training(self, saved_step: int) -> Iterator[Prefetcher]:
        """The signal handlers, loader workers and progress bar, for as long as the loop runs."""
        args, watchdog = self.args, job.watchdog
        assert watchdog is not None
        with ExitStack() as stack:
            stack.enter_context(
                stop.listening(args.time_limit and self._start.time + args.time_limit)
            )
            steps = self.total_steps - self._step
            position = max(0, self.images)
            self._prefetcher = stack.enter_context(
                prefetching(
                    self._data, self.plan, args.seed, position, steps, args.workers, self._device
                )
            )
            begin.first_writes(self._start, self._command, self._data, self._header, saved_step)
            stack.callback(self._saver.flush)  # an exception must not cut a save short
            if dist.is_primary():
                flags = self._header.flags
                self._logger = Logger(
                    Path(args.out), self._step, flags, args.tensorboard, args.wandb
                )
            watchdog.folder = Path(args.out)
            watchdog.strict = True
            stack.callback(setattr, watchdog, "strict", False)
            self._bar = stack.enter_context(progress_bar(self.total_steps, "step", self._step))
            self._row_time = time.monotonic()
            self._row_images = self.images
            yield self._prefetcher

    def _begin_step(self, step: int) -> None:
        self._step = step
        self.batches = self.receive(more=step < self.total_steps)
        self._in_step = True
        self._stopping = None
        self._updates.begin_step()
        self._calls.clear()
        self._seed("step")

    def receive(self, more: bool) -> list[Any]:
        """This step's micro-batches, on the device. With `more`, the next step's are read ahead."""
        results = self._prefetcher.take(more)
        if self._repeat_until is None:
            self._means.failures += [failure for *_, failures in results for failure in failures]
        return [to_device(batch, self._device) for batch, *_ in results]

    def _end_step(self, last: bool) -> None:
        self._in_step = False
        self._before_validation = stop.abandon_validation = None
        self._updates.end_step()
        self.images += self.args.batch
        if self._updater.pending:
            self._warn(
                "a step ends with gradients that no run.step has used, and a save would lose them. "
                "For gradient accumulation, raise --batch: it is split into micro-batches."
            )
        if self._new_phase:  # refuse ranks that drift apart now, and not at the first save
            self._new_phase = False
            self._state.compare_ranks()

        row = self._log_row() if self._due(self.args.log_every) or self._validates() else {}
        val_loss, best = row.get("val_loss"), False
        if val_loss is not None:
            val = self._header.run["val_data"] + self.measure
            best = self._saver.is_best(val_loss, val)
        regular = last or self._due(self.args.save_every)
        if best or regular:
            self._save(
                regular, best, wait=last or self._step == self.total_steps, earlier=self._left_state
            )
        self._bar.update()

    def _report_stop(self) -> None:
        reason = self._prefetcher.stop_reason()
        notice(f"Stopped by {reason} and saved at step {self._step}. The same command resumes.")
        if reason.startswith("SIG") and not stop.signal:
            restart_without_stopped_nodes()

    # Leaving the loop early.

    def _leave_loop(self, by_exception: bool) -> None:
        self._left_by_exception = by_exception
        self._left = bool(self._updates.made()), self._updates.missing()
        if not by_exception and dist.is_primary():  # the script may change the state after its loop
            self._left_state = self._state.copy(optimizers=True)
        if script.on_success is None and not by_exception:
            notice(f"Step {self._step} is not saved until the script calls run.finish().")

    def finish(self) -> None:
        """Save the step at which the script left `steps()` with `break`, and close the log.

        `@command` calls this when `main` returns. Half a step is never saved.
        """
        if self._in_step:
            self._in_step = False
            self._loop = None
            self._save_left_step()
        self._left_state = None
        if self._logger:
            self._logger.close()

    def _save_left_step(self) -> None:
        if self._left_by_exception and not is_exiting_from(self._looping_code):
            self._ended = True
            self._step -= 1
            notice(f"An exception ended step {self._step + 1} half way, so that step is not saved.")
            return
        if self._left is None:  # the script still holds the generator
            self._leave_loop(by_exception=False)
        assert self._left is not None
        began, missing = self._left
        self._left = None
        if began and missing:
            raise UserError(
                f"the loop was left in step {self._step} before `{missing[0]}` was updated, "
                "so that half step was not saved. Put `break` at the end of the loop."
            )
        if not began:
            self._step -= 1
            self._save(regular=True, best=False, wait=True, earlier=self._left_state)
        else:
            self._end_step(last=True)
        notice(f"The script left its loop, so step {self._step} is saved.")

    # A stop during validation or sampling.

    def _validates(self) -> bool:
        return self._val is not None and self._due(self.args.eval_every)

    def _samples(self) -> bool:
        every = self.args.sample_every
        return every > 0 and (self._step == 1 or self._due(every))

    def _due(self, every: int) -> bool:
        return self._step == self.total_steps or (every > 0 and self._step % every == 0)

    @property
    def eval_due(self) -> bool:
        if due := self._validates():
            self._prepare_for_stop()
        return due

    @property
    def sample_due(self) -> bool:
        if due := self._samples():
            self._prepare_for_stop()
        return due

    def _prepare_for_stop(self) -> None:
        """Copy the state, since validation may change it for a while, as by swapping in an EMA."""
        stepped = self._updates.stepped
        if not self._in_step or self._loop or self._updater.pending:
            return
        if self._repeat_until is not None:
            if len(stepped) < len(self._repeat_until):
                return
            self._end_repeat()
        is_new = self._before_validation is None or self._before_validation[0] != stepped
        if is_new and (self._updates.optimizers_are_done() or not self._updates.made()):
            state = self._state.copy(optimizers=False) if dist.is_primary() else None
            self._before_validation = list(stepped), state
            self._means.mark()
            stop.abandon_validation = self._abandon_validation

    def _abandon_validation(self) -> NoReturn:
        """Save the step as it was before its validation and sampling, which a resume will do."""
        stepped, state = self._before_validation or (self._updates.stepped, None)
        self._means.drop_since_mark()
        self._in_step = False
        if stepped:
            self.images += self.args.batch
        else:  # the script validates before it trains
            self._step -= 1
        self._save(regular=True, best=False, wait=True, earlier=state, unvalidated=stepped or None)
        self._report_stop()
        self.finish()
        sys.exit(0)

    def _end_repeat(self) -> None:
        if self._repeat_until is not None:
            self._state.rewind(self._repeat_state)
            self._repeat_until = None
            self._repeat_state = {}

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """For making a sample grid on one rank. A stop request ends the block, and a resume redoes it."""
        try:
            with dist.extra_time(), ExitStack() as stack:
                if self._before_validation:
                    stack.enter_context(stop.interruptible(_GRID_PATIENCE))
                yield
        except GaveUp:
            self._grid_was_cut = True

    # Logging and saving.

    def _gather(self) -> None:
        """Collect what the ranks have logged, and check the losses for divergence."""
        health, was_diverged = self._health, "diverged" in self._warned
        for step, loss in self._means.gather().items():
            health.update(step, loss / self.plan.count)
        if health.diverged and not was_diverged:
            self._warned.add("diverged")
            notice(
                f"warning: the loss has exploded, or updates keep being skipped. {self._advice()}"
            )
        elif not health.diverged:
            self._warned.discard("diverged")

    def _advice(self) -> str:
        self._saver.flush()
        return begin.recovery_advice(self._start, self._health.good_step)

    def _log_row(self) -> Row:
        self._saver.check_write(wait=False)
        self._gather()
        now = time.monotonic()
        speed = (self.images - self._row_images) / (now - self._row_time)
        self._row_time = now
        self._row_images = self.images
        row = self._means.take() | {"images": self.images, "images_per_second": speed}
        if self._logger:
            self._logger.write(self._step, row)
        self._bar.set_postfix({name: row[name] for name in list(row)[:3]}, refresh=False)
        return row

    def _save(
        self,
        regular: bool,
        best: bool,
        wait: bool,
        earlier: dict[str, Any] | None,
        unvalidated: list[str] | None = None,
    ) -> None:
        self._gather()
        if self._logger:
            self._logger.sync(self._step)
        progress: dict[str, Any] = {"phases": self._updater.phases, "health": asdict(self._health)}
        progress |= self._means.state_dict() | {"unvalidated": unvalidated}
        with self._advising():
            self._saver.save(self._step, self.images, progress, regular, best, wait, earlier)

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Add to a DivergedError, which all ranks raise together, how to recover."""
        try:
            yield
        except DivergedError as error:
            self._warned.add("diverged")
            self._gather()
            raise UserError(f"{error} {dist.broadcast(self._advice())}") from error

    def _warn(self, text: str, line: str = "") -> None:
        if text not in self._warned:
            self._warned.add(text)
            notice(f"warning: {line or script_line()}: {text}")

    # What a step calls.

    def _seed(self, *place: object) -> None:
        seed_all(self._device, self.args.seed, self._step, *place)

    def _count_call(self, name: str) -> tuple[str, int]:
        """A key for this call within the step, which is the same on all ranks."""
        if self._loop is not None:
            raise misuse(
                f"{name} is inside a micro-batch loop, which ranks repeat unequally often. "
                "Move it after the loop."
            )
        self._updater.end_loop()  # if `zip` or `break` ended the loop
        self._calls[name] += 1
        return name, self._calls[name]

    def micro_batches(self, phase: str = "main") -> Iterator[Any]:
        """This rank's share of the step's batch.

        A step with several loops, such as a GAN's, gives each a `phase`. All see the same batch.
        """
        if self._ended:
            raise misuse("run.steps() has ended. Iterate over it lazily, and not as a list.")
        loop = self._micro_batches(phase, "" if phase in self._phases else script_line())
        return loop if self.batches else iter(list(loop))  # `zip` would not start an empty loop

    def _micro_batches(self, phase: str, first_use: str) -> Iterator[Any]:
        """`first_use` is the script's line, on a phase's first pass, when the rules are checked."""
        call = self._count_call(f"run.micro_batches({phase!r})")
        if self._before_validation:  # the step goes on, so that copy is no whole step
            self._before_validation = stop.abandon_validation = None
        self._updater.begin(phase, self._state.parameters())
        self._phases.add(phase)
        self._new_phase |= bool(first_use)
        before = self._state.versions() if first_use and dist.is_primary() else {}
        left = len(self.batches)
        self._loop = "train"
        try:
            for index, batch in zip(self.plan.indices(dist.get_rank()), self.batches):
                self._seed(call, index)
                left -= 1
                if not left:
                    self._updater.before_last_micro_batch()
                try:
                    with self._own_noise((self.args.seed, self._step, call), index):
                        yield batch
                finally:  # `zip` and `break` close the generator here
                    self._updater.end_micro_batch(index)
        finally:
            self._loop = None
            self._loop_cut_short = left > 0
            if not sys.is_finalizing():
                self._seed(call, "after")
        self._updater.end_loop()

        after = self._state.versions() if before else {}
        if changed := [name for name, version in after.items() if before.get(name) != version]:
            self._warn(
                f"this micro-batch loop changes {changed[0]}, so the result depends on the number "
                "of ranks. Use dist.SyncBatchNorm in place of BatchNorm, and run.sum after the "
                "loop for statistics. For spectral norm, see docs/editing.md.",
                first_use,
            )

    @contextmanager
    def _own_noise(
        self, key: tuple[object, ...], index: int = 0, val_samples: Sequence[int] = ()
    ) -> Iterator[None]:
        """Prepares `rand`, `randn` and dropout for one batch, and notices any other random numbers."""
        before = global_generators(self._device) if dist.is_primary() else {}
        with self._noise.micro_batch(key, index, val_samples):
            yield
        after = global_generators(self._device) if before and not sys.is_finalizing() else {}
        if used := [name for name in after if after[name] != before[name]]:
            self._warn(
                f"this loop draws from {used[0]} global generator, so its result depends on the "
                "micro-batch size and with it on the number of ranks. Use run.rand and run.randn, "
                "and model.dropout.Dropout in place of nn.Dropout. Or fix --micro_batch."
            )

    def rand(self, *shape: int) -> Tensor:
        """Like `torch.rand` on the device, but a sample's numbers do not depend on micro-batching.

        The first axis must go through the micro-batch's samples in order, with equally many rows
        for each. In validation, a sample gets the same numbers every time.
        """
        return self._random(torch.rand, shape)

    def randn(self, *shape: int) -> Tensor:
        """The same for `torch.randn`."""
        return self._random(torch.randn, shape)

    def _random(self, draw: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        if self._loop is None:  # the global generator is then the same on all ranks
            return draw(*shape, device=self._device)
        return self._noise.generate(draw, shape)

    def val_batches(self) -> Iterator[Any]:
        """This rank's share of the validation data. The lowest mean `val_loss` becomes best.pt."""
        if self._val is None:
            raise misuse("run.val_batches needs a `val` in Run(...). Check run.eval_due first.")
        call, seed = self._count_call("run.val_batches"), self.args.seed
        context = EvalContext(self._device, self.micro_batch, self.args.workers)
        self._loop = "val"
        try:
            for indices, batch in context.read(self._val, "validation", self._means.failures):
                seed_all(self._device, seed, "val", indices[0])
                self._val_count = len(indices)
                with self._own_noise((seed, "val"), val_samples=indices):
                    yield batch
        finally:
            self._loop = None
            self._seed(call, "after")

    def autocast(self) -> AbstractContextManager:
        """Mixed precision, if --amp asks for it."""
        return autocast(self._device, DTYPES[self.args.amp])

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Add this micro-batch's part of the gradient. `loss` is the mean over its samples.

        It is divided by the number of micro-batches on all ranks, so the parts add up to the
        gradient of the global batch's mean. `options` go to `Tensor.backward`.
        """
        if self._loop != "train":
            raise misuse("run.backward belongs inside `for ... in run.micro_batches()`.")
        if loss.numel() != 1:
            raise misuse(f"run.backward takes a mean, not a loss of shape {list(loss.shape)}.")
        self._updater.backward(loss, **options)
        if self._watch is None and self._repeat_until is None:
            self._means.add_loss(self._step, loss.detach().float())

    def average_gradients(self, *modules: nn.Module | Tensor) -> None:
        """Give every rank the unscaled gradient of the mean loss over the global batch."""
        self._count_call("run.average_gradients")
        if self._loop_cut_short:
            self._warn(
                "the micro-batch loop before this line was left early, so the gradient depends on "
                "the number of ranks. To skip a micro-batch, use `continue`."
            )
        everything = (
            p for x in modules for p in ([x] if isinstance(x, Tensor) else x.parameters())
        )
        if parameters := [p for p in dict.fromkeys(everything) if p.requires_grad]:
            # A rank's stop request travels with the gradients, which saves a collective.
            self._stopping = self._updater.average(parameters, self._prefetcher.stopping)

    def step(self, optimizer: Optimizer) -> bool:
        """Update the weights and clear the gradients. If those are not finite, skip the update."""
        self._count_call("run.step")
        name = next((k for k, x in self._state.optimizers.items() if x is optimizer), None)
        if name is None:
            raise misuse(
                "this optimiser is not named in Run(...), so a resume would lose its state."
            )
        self._updates.stepped.append(name)
        if self._repeat_until is not None:  # the checkpoint has this update already
            self._updater.discard(optimizer)
            return True
        with self._advising():
            done, lowering_scale = self._updater.step(
                optimizer, self._state.sharded.get(name, optimizer).step
            )
        self._means.skipped += not done
        if not (done or lowering_scale):
            self._means.add_loss(self._step, math.nan)
            notice(f"step {self._step}: a gradient is not finite, so the update is skipped")
        return done

    def sum(self, parts: Sequence[Tensor], shape: Sequence[int] = ()) -> Tensor:
        """The float32 sum, over all ranks, of tensors that a micro-batch loop has collected."""
        self._count_call("run.sum")
        return sum_parts(parts, shape, self._device, self.plan, self.args.deterministic)

    def draw(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """`shape[0]` random rows from all ranks' `parts`, whatever the micro-batching."""
        seed = derive(self.args.seed, self._step, self._count_call("run.draw"))
        return draw_rows(parts, torch.zeros(tuple(shape), device=self._device), self.plan, seed)

    def log(self, **values: Tensor | float) -> None:
        """The log gets each name's mean over all elements, ranks and steps since its last row."""
        if self._repeat_until is not None:
            return
        if self._loop == "val":  # batches differ in size, so a batch's mean counts for each sample
            self._means.add(values, drop_non_finite=False, weight=self._val_count)
        elif self._loop or dist.is_primary():  # outside a loop, all ranks have the same values
            self._means.add(values, drop_non_finite=True)
        if self._loop == "train" and self._watch in values:
            self._means.add_loss(
                self._step, torch.as_tensor(values[self._watch]).detach().float().mean()
            )

    def preview(self, count: int) -> Any:
        """A fixed batch of up to `count` samples, from the validation data if there is any."""
        data = self._val or self._data
        with same_generators(self._device):
            batch, *_ = Reader(data, replace=True)[[(n, n) for n in spread(len(data), count)]]
        return to_device(batch, self._device)

    @dist.primary_only
    def save_image(
        self,
        images: Tensor,
        columns: int | None = None,
        name: str = "sample",
        captions: Sequence[str] | None = None,
    ) -> None:
        """Write a grid of images in [-1, 1] as `<name>/<step>.png`. Clips also get a GIF.

        The `captions` of its columns go into `<name>/prompts.txt`, as sample.py --prompts takes them.
        """
        if self._repeat_until is not None:
            return
        path = self._start.folder.path / name / f"{self._step:06d}.png"
        if images.dim() == 5 and images.shape[2] > 1:
            from video import save_video

            save_video(media.grid(images, columns).unbind(1), path.with_suffix(".gif"), fps=10)
            columns = images.shape[2]  # in the PNG, each clip is a row of frames
        frames = images.transpose(1, 2).flatten(0, 1) if images.dim() == 5 else images
        media.save_image(frames, path, columns)
        if captions:
            with as_write_error(path.with_name("prompts.txt")) as file:
                file.write_text("".join(f"{' '.join(x.split())}\n" for x in captions), "utf-8")
        if self._logger:
            self._logger.add_image(self._step, name, path)

    @property
    def checkpoint(self) -> Path:
        """After the loop, the file of the last whole step."""
        step, resumed = (
            self._step - (self._in_step and not self._updates.stepped),
            self._start.resumed,
        )
        if resumed and step == resumed.step:
            return Path(resumed.path)
        return self._start.folder.checkpoint(step)

    def sample_command(self, *arguments: object) -> str:
        """The `sample.py` command for this run's checkpoint, to print at the end."""
        kinds = ["--kinds", self.args.kinds_file] if self.args.kinds_file else []
        return script.command_line("sample", *kinds, "--ckpt", self.checkpoint, *arguments)
