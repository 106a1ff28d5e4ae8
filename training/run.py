"""`Run`, which a training loop calls for its batches, updates, logs and checkpoints."""

import math
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import distributed as dist
from cli import script
from cli.console import notice
from cli.script import misuse, script_line
from cli.stop import GaveUp, stop
from distributed.job import job
from distributed.shares import spread
from model.precision import DTYPES, autocast
from model.seeds import derive, same_generators, seed_all
from sources.data import as_data
from sources.loader import Reader, Samples, to_device
from sources.passes import EvalContext

from . import begin
from .batches import Prefetcher, make_plan, prefetching
from .data import check_data_flags
from .gradients import Updater, draw_rows, sum_parts
from .nodes import restart_without_stopped_nodes
from .noise import SampleRandom, global_generators
from .record import Recorder
from .save import Saver
from .state import TrainingState
from .whole_step import WholeSteps, looping_frame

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

        # How the global batch is cut into micro-batches. Each rank takes adjacent ones.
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
        saver = Saver(
            start.folder, self._state, self._header, self._command, start.resumed, snapshot
        )
        n_samples = len(self._data) + len(self._val or ())
        self._record = record = Recorder(start, self._command, saver, n_samples, self.plan.count)
        self.total_steps: int = args.iter or record.step + self._steps_left()

        sync_norm = bool(self._state.sync_norms)
        self._updater = Updater(self.plan, args.deterministic, args.amp, sync_norm, record.phases)
        self._noise = SampleRandom(
            self.micro_batch, self.plan.count, self._device, self._state.modules.values()
        )
        unvalidated = start.resumed.run.get("unvalidated") if start.resumed else None
        self._whole = WholeSteps(self._state, record, args.batch, unvalidated)

        self.batches: list[Any] = []  # this rank's micro-batches in the current step
        self._calls: Counter[str] = Counter()  # how often this step has called each method
        self._loop: str | None = None  # "train" or "val", inside a loop over this rank's batches
        self._val_count = 0  # the samples in the current validation batch
        self._ended = False
        self._agreed_stop: bool | None = None  # None until an all-reduce says whether a rank asked
        self._phases: set[str] = set()  # the names of the micro-batch loops so far
        self._new_phase = False
        self._loop_cut_short = False
        self._grid_was_cut = False
        self._warned: set[str] = set()

        record.means.failures += begin.check_data(self._data, self._val)
        record.means.gather()
        progress = record.step, record.images, self.total_steps
        begin.print_plan(vars(args), self._data, self._val, self._state, self.plan, *progress)
        if args.dry_run:
            sys.exit(0)
        if script.on_success is not None:
            script.on_success.append(self.finish)
        seed_all(self._device, args.seed, "before the loop")  # only rank 0 has read samples

    def _steps_left(self) -> int:
        args = self.args
        wanted = round(args.kimg * 1000 if args.kimg else args.epoch * len(self._data))
        return math.ceil((max(wanted, 1) - self.images) / args.batch)  # --batch may have changed

    @property
    def images(self) -> int:
        """The samples seen before this step."""
        return self._record.images

    # The loop over steps.

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1. After each it logs, saves, and stops if asked.

        The data is read ahead, so the loop must not change the dataset. If a stop cut a step's
        validation short, that step is yielded again, and whatever it changes before that is undone.
        """
        record, whole = self._record, self._whole
        if whole.in_step and (script.on_success is None or whole.left_by_exception):
            raise misuse(
                f"step {record.step} was left unfinished. After a `break`, call run.finish(). "
                "After an exception, start again from training.setup, which resumes the last "
                "checkpoint."
            )
        self.finish()  # in case an earlier loop was left with `break`
        whole.looping_code = looping_frame().f_code
        saved_step = record.step
        if self._ended:
            return
        if whole.repeating:  # the last launch was stopped in this step's validation
            self.total_steps = max(self.total_steps, saved_step)
            whole.begin_repeat()
        elif saved_step >= self.total_steps:
            begin.nothing_to_train(self._start, self._command, saved_step)
            return

        first = record.step + 1
        with self._training(saved_step) as prefetcher:
            if dist.any_rank(prefetcher.starved):
                notice(f"Stopped by {prefetcher.stop_reason()} before any data arrived.")
                return
            for step in range(first, self.total_steps + 1):
                self._begin_step(step)
                compiling = self.args.compile and step == first
                try:
                    with dist.extra_time(_COMPILE_SECONDS if compiling else 0):
                        yield step  # the script's loop body runs here
                except GeneratorExit:  # the script has left its loop
                    if not sys.is_finalizing():
                        whole.leave_loop(looping_frame())
                        if script.on_success is None and not whole.left_by_exception:
                            notice(f"Step {step} is not saved until the script calls run.finish().")
                    raise
                whole.end_repeat()
                if self._agreed_stop is None or self._samples() or self._validates():
                    self._agreed_stop = dist.any_rank(prefetcher.stopping)
                    if self._agreed_stop and dist.any_rank(self._grid_was_cut):
                        self._save_unfinished_and_exit()
                self._end_step(last=self._agreed_stop)
                if self._agreed_stop and step < self.total_steps:
                    self._report_stop()
                    break
        self.batches = []
        self._ended = True
        self.finish()

    @contextmanager
    def _training(self, saved_step: int) -> Iterator[Prefetcher]:
        """The signal handlers, loader workers and log, for as long as the loop runs."""
        args = self.args
        watchdog = job.watchdog
        assert watchdog is not None
        deadline = args.time_limit and self._start.time + args.time_limit
        steps = self.total_steps - self._record.step
        reading = prefetching(
            self._data, self.plan, args.seed, max(0, self.images), steps, args.workers, self._device
        )
        with stop.listening(deadline), reading as self._prefetcher:
            begin.first_writes(self._start, self._command, self._data, self._header, saved_step)
            with self._record.writing(args, self._header.flags, self.total_steps):
                watchdog.folder = Path(args.out)
                watchdog.strict = True
                try:
                    yield self._prefetcher
                finally:
                    watchdog.strict = False

    def _begin_step(self, step: int) -> None:
        self._record.step = step
        self.batches = self.receive(more=step < self.total_steps)
        self._agreed_stop = None
        self._whole.begin_step()
        self._calls.clear()
        self._seed("step")

    def receive(self, more: bool) -> list[Any]:
        """This step's micro-batches, on the device. With `more`, the next step's are read ahead."""
        results = self._prefetcher.take(more)
        if not self._whole.repeating:
            self._record.means.failures += [x for *_, failures in results for x in failures]
        return [to_device(batch, self._device) for batch, *_ in results]

    def _end_step(self, last: bool) -> None:
        record = self._record
        stop.abandon_validation = None
        self._whole.end_step()
        if self._updater.pending:
            self._warn(
                "a step ends with gradients that no run.step has used, and a save would lose them. "
                "For gradient accumulation, raise --batch: it is split into micro-batches."
            )
        if self._new_phase:  # refuse ranks that drift apart now, and not at the first save
            self._new_phase = False
            self._state.compare_ranks()
        row = record.log_row() if self._due(self.args.log_every) or self._validates() else {}
        best = False
        if (val_loss := row.get("val_loss")) is not None:
            best = record.saver.is_best(val_loss, self._header.run["val_data"] + self.measure)
        regular = last or self._due(self.args.save_every)
        if best or regular:
            wait = last or record.step == self.total_steps
            record.save(self._whole.left_state, regular, best, wait)
        record.bar.update()

    def _report_stop(self) -> None:
        reason = self._prefetcher.stop_reason()
        step = self._record.step
        notice(f"Stopped by {reason} and saved at step {step}. The same command resumes.")
        if reason.startswith("SIG") and not stop.signal:
            restart_without_stopped_nodes()

    def finish(self) -> None:
        """Save the step at which the script left `steps()` with `break`, and close the log.

        `@command` calls this when `main` returns. Half a step is never saved.
        """
        record, whole = self._record, self._whole
        if whole.in_step:
            whole.in_step = False
            self._loop = None
            if whole.was_cut_by_exception():
                notice(
                    f"An exception ended step {record.step} half way, so that step is not saved."
                )
                self._ended = True
                record.step -= 1
            else:
                if whole.left_after_updates():
                    self._end_step(last=True)
                else:
                    record.step -= 1
                    record.save(whole.left_state)
                notice(f"The script left its loop, so step {record.step} is saved.")
        whole.left_state = None
        record.close()

    # Validation and sample grids, which a stop request may cut short.

    def _due(self, every: int) -> bool:
        step = self._record.step
        return step == self.total_steps or (every > 0 and step % every == 0)

    def _validates(self) -> bool:
        return self._val is not None and self._due(self.args.eval_every)

    def _samples(self) -> bool:
        every = self.args.sample_every
        return every > 0 and (self._record.step == 1 or self._due(every))

    @property
    def eval_due(self) -> bool:
        """Whether to validate in this step. It is the same on all ranks.

        If so it also copies the state, which a stop saves in place of waiting for the validation.
        """
        return self._stoppable(self._validates())

    @property
    def sample_due(self) -> bool:
        """Whether to write a sample grid in this step."""
        return self._stoppable(self._samples())

    def _stoppable(self, due: bool) -> bool:
        between_updates = self._whole.in_step and not (self._loop or self._updater.pending)
        if due and between_updates and self._whole.prepare_for_stop():
            stop.abandon_validation = self._save_unfinished_and_exit
        return due

    def _save_unfinished_and_exit(self) -> NoReturn:
        """Save the step as it was before its validation and sampling, which a resume will do."""
        self._whole.save_unvalidated()
        self._report_stop()
        self.finish()
        sys.exit(0)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """For making a sample grid on one rank. A stop ends the block, and a resume redoes it."""
        try:
            with dist.extra_time(), ExitStack() as stack:
                if self._whole.before_validation:
                    stack.enter_context(stop.interruptible(_GRID_PATIENCE))
                yield
        except GaveUp:
            self._grid_was_cut = True

    def _warn(self, text: str, line: str = "") -> None:
        if text not in self._warned:
            self._warned.add(text)
            notice(f"warning: {line or script_line()}: {text}")

    # What a step calls.

    def _seed(self, *place: object) -> None:
        seed_all(self._device, self.args.seed, self._record.step, *place)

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
        # If the step goes on after a validation, the copy from before that is no whole step.
        self._whole.before_validation = stop.abandon_validation = None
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
                    with self._own_noise((self.args.seed, self._record.step, call), index):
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
        """Prepares `rand`, `randn` and dropout for one batch, and notices other random numbers."""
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
        call = self._count_call("run.val_batches")
        seed = self.args.seed
        context = EvalContext(self._device, self.micro_batch, self.args.workers)
        self._loop = "val"
        try:
            # Between batches, a stop request saves and exits through `_save_unfinished_and_exit`.
            for indices, batch in context.read(
                self._val, "validation", self._record.means.failures
            ):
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

    def backward(self, loss: Tensor, **options: object) -> None:
        """Add this micro-batch's part of the gradient. `loss` is the mean over its samples.

        It is divided by the number of micro-batches on all ranks, so the parts add up to the
        gradient of the global batch's mean. `options` go to `Tensor.backward`.
        """
        if self._loop != "train":
            raise misuse("run.backward belongs inside `for ... in run.micro_batches()`.")
        if loss.numel() != 1:
            raise misuse(f"run.backward takes a mean, not a loss of shape {list(loss.shape)}.")
        self._updater.backward(loss, **options)
        if self._watch is None and not self._whole.repeating:
            self._record.means.add_loss(self._record.step, loss.detach().float())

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
            self._agreed_stop = self._updater.average(parameters, self._prefetcher.stopping)

    def step(self, optimizer: Optimizer) -> bool:
        """Update the weights and clear the gradients. If those are not finite, skip the update."""
        self._count_call("run.step")
        name = next((k for k, x in self._state.optimizers.items() if x is optimizer), None)
        if name is None:
            raise misuse(
                "this optimiser is not named in Run(...), so a resume would lose its state."
            )
        self._whole.stepped.append(name)
        if self._whole.repeating:  # the checkpoint has this update already
            self._updater.discard(optimizer)
            return True
        with self._record.advising():
            done, lowering_scale = self._updater.step(
                optimizer, self._state.sharded.get(name, optimizer).step
            )
        self._record.means.skipped += not done
        if not (done or lowering_scale):
            self._record.means.add_loss(self._record.step, math.nan)
            notice(f"step {self._record.step}: a gradient is not finite, so the update is skipped")
        return done

    def sum(self, parts: Sequence[Tensor], shape: Sequence[int] = ()) -> Tensor:
        """The float32 sum, over all ranks, of tensors that a micro-batch loop has collected."""
        self._count_call("run.sum")
        return sum_parts(parts, shape, self._device, self.plan, self.args.deterministic)

    def draw(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """`shape[0]` random rows from all ranks' `parts`, whatever the micro-batching."""
        seed = derive(self.args.seed, self._record.step, self._count_call("run.draw"))
        return draw_rows(parts, torch.zeros(tuple(shape), device=self._device), self.plan, seed)

    def log(self, **values: Tensor | float) -> None:
        """The log gets each name's mean over all elements, ranks and steps since its last row."""
        if self._whole.repeating:
            return
        if self._loop == "val":  # batches differ in size, so a batch's mean counts for each sample
            self._record.means.add(values, drop_non_finite=False, weight=self._val_count)
        elif self._loop or dist.is_primary():  # outside a loop, all ranks have the same values
            self._record.means.add(values, drop_non_finite=True)
        if self._loop == "train" and self._watch in values:
            self._record.means.add_loss(
                self._record.step, torch.as_tensor(values[self._watch]).detach().float().mean()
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

        The `captions` of its columns go into `<name>/prompts.txt`, for sample.py --prompts.
        """
        if not self._whole.repeating:
            self._record.save_image(images, columns, name, captions)

    @property
    def checkpoint(self) -> Path:
        """After the loop, the file of the last whole step."""
        step = self._record.step
        resumed = self._start.resumed
        if self._whole.in_step and not self._whole.stepped:
            step -= 1
        if resumed and step == resumed.step:
            return Path(resumed.path)
        return self._start.folder.checkpoint(step)

    def sample_command(self, *arguments: object) -> str:
        """The `sample.py` command for this run's checkpoint, to print at the end."""
        kinds = ["--kinds", self.args.kinds_file] if self.args.kinds_file else []
        return script.command_line("sample", *kinds, "--ckpt", self.checkpoint, *arguments)
