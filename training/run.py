"""`Run`, which a training loop calls for its batches, updates, logs and checkpoints."""

import math
import multiprocessing
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as c10d
from torch import Tensor, nn
from torch.optim import Optimizer

import distributed as dist
import media
from distributed.job import job
from errors import UserError
from runtime.console import notice, progress_bar
from runtime.evaluation import check_readable, read_in_order, spread
from runtime.loader import Reader, in_workers, to_device
from runtime.seeds import SampleRandom, derive, seed_all
from runtime.stop import stop

from . import script
from .batches import Prefetcher, batch_indices, make_plan
from .checkpoint import Checkpointer
from .data import ask, check_data_flags, data_warnings, describe_data
from .gradients import Updater, draw_rows, sum_parts
from .health import DivergedError
from .logger import Logger, Means, Row
from .nodes import restart_without_stopped_nodes
from .script import misuse, script_line
from .state import State

_COMPILE_SECONDS = 3600  # extra time for the first step under --compile


class Run:
    """One training run on `data`, any map-style dataset. It never calls a model.

    `state` names the objects to save and restore; None is skipped. The other options:

    val: held-out data for `val_batches`.
    measure: the name of the metric behind `val_loss`. When it changes, best.pt starts over.
    max_micro_batch: the cap on the default micro-batch.
    group: every micro-batch is a multiple of this.
    snapshot: the name in `state` that each save also writes to a small file that is never pruned.
    worst_loss: a loss above this counts as diverged.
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
        snapshot: str | None = None,
        worst_loss: float = math.inf,
        **state: Any,
    ) -> None:
        if "resume_info" not in args:
            raise misuse("Run needs the `args` that training.setup(parser) returns.")
        self.args, self._info, self._device = args, args.resume_info, args.device
        self._data, self._val, self._worst_loss = data, val, worst_loss
        self._state = State(state, args.shard)
        check_data_flags(args, self._info.typed, data, val)
        self.plan = plan = make_plan(
            args.batch,
            args.micro_batch,
            dist.get_world_size(),
            max_micro_batch,
            group,
            fixed=bool(args.deterministic),
            even=bool(self._state.sync_norms),
        )
        self.micro_batch = plan.micro_batch
        cures = [f"--micro_batch {' or '.join(map(str, plan.smaller[:2]))}"] * bool(plan.smaller)
        cures += ["--amp bf16"] * (args.amp == "off") + ["a smaller --size"] * ("size" in args)
        cures += ["a smaller model"]
        script.memory_advice = f"It ran {plan.micro_batch} samples at once. Try {', '.join(cures)}."

        self._checkpointer = Checkpointer(args, data, val, self._state, snapshot, measure)
        self.data_record = self._checkpointer.data
        resumed, progress = self._info.resumed, self._info.resumed.get("run", {})
        self._step, self.images = resumed.get("step", 0), resumed.get("images", 0)
        self.total_steps = args.iter or self._step + self._steps_left()
        samples = len(data) + (0 if val is None else len(val))
        self._means = Means(progress.get("means", {}), progress.get("skipped", 0), samples)
        sync_norm, phases = bool(self._state.sync_norms), progress.get("phases", {})
        self._updater = Updater(plan, args.deterministic, args.amp, sync_norm, phases)
        self._logger: Logger | None = None
        modules = self._state.modules.values()
        self._noise = SampleRandom(plan.micro_batch, plan.count, self._device, modules)

        self.batches: list[Any] = []  # this rank's micro-batches in the current step
        self._calls: Counter[str] = Counter()  # how often this step has called each method
        self._loop: str | None = None  # "train" or "val", inside a loop over this rank's batches
        self._in_step = self._over = False
        self._stopping: bool | None = None  # None until an all-reduce says whether a rank asked
        self._stepped: set[str] = set()  # the optimisers of this step
        self._earlier = (set(self._state.optimizers),) * 2  # and of the two steps before
        self._phases: set[str] = set()
        self._warned: set[str] = set()
        self._new_phase = self._cut_short = False

        self._print_plan()
        if args.dry_run:
            sys.exit(0)
        if script.on_success is not None:
            script.on_success.append(self.finish)

    def _steps_left(self) -> int:
        args = self.args
        wanted = round(args.kimg * 1000 if args.kimg else args.epoch * len(self._data))
        return math.ceil((max(wanted, 1) - self.images) / args.batch)  # --batch may have changed

    def _print_plan(self) -> None:
        args, data, val, cached = self.args, self._data, self._val, 0
        if not args.workers or multiprocessing.get_start_method() == "fork":
            cached = ask(data, "keep_decoded", 0, args.decoded_gb * 2**30) / 2**20
        if dist.is_primary():
            for dataset in (data,) if val is None else (data, val):
                self._means.failures += check_readable(dataset)
            notes = [*getattr(data, "notes", []), *getattr(val, "notes", [])]
            for note in dict.fromkeys([*notes, *data_warnings(data, self.data_record)]):
                notice(note)
        self._means.gather()

        about = describe_data(data, self.data_record)
        about += f" ({cached:,.0f} MB, kept in memory)" if cached >= 1 else ""
        about += f", and {len(val):,} held out in {args.val}" if val else ""
        modules = self._state.modules
        sizes = {name: sum(p.numel() for p in x.parameters()) for name, x in modules.items()}
        device = f"{args.device.type}, {'float32' if args.amp == 'off' else args.amp}"
        device += ", deterministic" if args.deterministic else ""
        if args.device.type == "cuda" and self.plan.world_size > 1 and c10d.get_backend() == "gloo":
            device += "; ranks share a GPU, so they communicate through gloo, which is slow"
        epochs = (self.images + max(0, self.total_steps - self._step) * args.batch) / len(data)
        origin = f", resuming from {self._info.resumed['path']}" if self._info.resumed else ""
        notice(
            f"data   {about}\n"
            f"model  {', '.join(f'{n:,} parameters ({name})' for name, n in sizes.items() if n)}\n"
            f"batch  {self.plan} ({device})\n"
            f"steps  {self._step} to {self.total_steps} ({epochs:.4g} epochs){origin}\n"
            f"out    {args.out}{' (a dry run: nothing is written)' if args.dry_run else ''}"
        )

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1. After each it logs, saves, and stops if asked.

        The data is read ahead, so the loop must not change the dataset.
        """
        if self._in_step and script.on_success is None:  # a notebook's cell may have raised
            raise misuse(
                f"step {self._step} was left unfinished. After a `break`, call run.finish(). After "
                "an exception, start again from training.setup, which resumes the last checkpoint."
            )
        self.finish()  # in case an earlier loop was left with `break`
        args, first = self.args, self._step + 1
        if self._step >= self.total_steps and self._step == self._info.resumed.get("step"):
            self._checkpointer.nothing_to_train()
        if self._over or self._step >= self.total_steps:
            return
        with self._training() as prefetcher:
            if dist.any_rank(prefetcher.starved):
                notice(f"Stopped by {prefetcher.stop_reason()} before any data arrived.")
                return
            self._row_start = time.monotonic(), self.images
            for step in range(first, self.total_steps + 1):
                self._step, self.batches = step, self.receive(more=step < self.total_steps)
                self._in_step, self._stopping, self._stepped = True, None, set()
                self._calls.clear()
                self._seed("step")
                try:
                    with dist.extra_time(_COMPILE_SECONDS if args.compile and step == first else 0):
                        yield step
                except GeneratorExit:  # a `break` or an exception: only `finish` tells which
                    self._state.freeze()
                    if script.on_success is None and not sys.is_finalizing():
                        notice(f"Step {step} is not saved until the script calls run.finish().")
                    raise
                if self._stopping is None:
                    self._stopping = dist.any_rank(prefetcher.stopping)
                self._end_step(last=self._stopping)
                if self._stopping and step < self.total_steps:
                    reason = prefetcher.stop_reason()
                    notice(
                        f"Stopped by {reason} and saved at step {step}. The same command resumes."
                    )
                    if reason.startswith("SIG") and not stop.signal:
                        restart_without_stopped_nodes()
                    break
        self.batches, self._over = [], True
        self.finish()

    @contextmanager
    def _training(self) -> Iterator[Prefetcher]:
        """The signal handlers, loader workers and progress bar, for as long as the loop runs."""
        args, plan, rank, watchdog = self.args, self.plan, dist.get_rank(), job.watchdog
        assert watchdog is not None
        own, left = len(plan.indices(rank)), self.total_steps - self._step
        indices = batch_indices(len(self._data), args.seed, self.images, left, plan, rank)
        workers, reader = args.workers if own else 0, Reader(self._data, replace=True)
        ahead, pin = 2 * math.ceil(own / (workers or 1)), self._device.type == "cuda"
        with ExitStack() as stack:
            deadline = args.time_limit and self._info.start_time + args.time_limit
            stack.enter_context(stop.listening(deadline))
            loader = stack.enter_context(in_workers(reader, indices, workers, ahead, pin))
            self._checkpointer.begin(self._step)
            stack.callback(self._checkpointer.flush)  # an exception must not cut a save short
            if dist.is_primary():
                flags = self._checkpointer.flags
                self._logger = Logger(
                    Path(args.out), self._step, flags, args.tensorboard, args.wandb
                )
            watchdog.folder, watchdog.strict = Path(args.out), True
            stack.callback(setattr, watchdog, "strict", False)
            self._bar = stack.enter_context(progress_bar(self.total_steps, "step", self._step))
            self._prefetcher = Prefetcher(loader, own, plan.micro_batch)
            yield self._prefetcher

    def receive(self, more: bool) -> list[Any]:
        """This step's micro-batches, on the device."""
        results = self._prefetcher.take(more)
        self._means.failures += [failure for *_, failures in results for failure in failures]
        return [to_device(batch, self._device) for batch, *_ in results]

    def finish(self) -> None:
        """Save the step at which the script left `steps()` with `break`, and close the log.

        `@command` calls this when `main` returns. It refuses a step that lacks an update which the
        last two steps had.
        """
        if self._in_step:
            self._in_step, self._loop = False, None
            missing = (self._earlier[0] & self._earlier[1]) - self._stepped
            if self._stepped and missing:
                raise UserError(
                    f"the loop was left in step {self._step} before `{min(missing)}` was stepped, "
                    "so that half step was not saved. Put `break` at the end of the loop."
                )
            if self._stepped:
                self._end_step(last=True)
            else:
                self._step -= 1
                self._save(regular=True, best=False, final=True)
            notice(f"The script left its loop, so step {self._step} is saved.")
        self._state.frozen = {}
        if self._logger:
            self._logger.close()

    def _end_step(self, last: bool) -> None:
        self._in_step, self._earlier = False, (self._earlier[1], self._stepped)
        self.images += self.args.batch
        if self._updater.pending:
            self._warn(
                "a step ends with gradients that no run.step has used, and a save would lose them. "
                "For gradient accumulation, raise --batch: it is split into micro-batches."
            )
        if self._new_phase:  # refuse ranks that drift apart now, and not at the first save
            self._new_phase = False
            self._state.compare_ranks()
        row = self._log_row() if self._due(self.args.log_every) or self.eval_due else {}
        regular = last or self._due(self.args.save_every)
        if (best := self._checkpointer.is_best(row.get("val_loss"))) or regular:
            self._save(regular, best, final=last or self._step == self.total_steps)
        self._bar.update()

    def _gather(self) -> None:
        """Collect what the ranks have logged, and check the losses for divergence."""
        health, was_diverged = self._checkpointer.health, "diverged" in self._warned
        for step, loss in self._means.gather().items():
            health.update(step, loss / self.plan.count, self._worst_loss)
        if health.diverged and not was_diverged:
            advice = self._checkpointer.recovery_advice()
            notice(f"warning: the loss has exploded, or updates keep being skipped. {advice}")
        (self._warned.add if health.diverged else self._warned.discard)("diverged")

    def _log_row(self) -> Row:
        self._checkpointer.check_write(wait=False)
        self._gather()
        (began, images), self._row_start = self._row_start, (time.monotonic(), self.images)
        speed = (self.images - images) / (self._row_start[0] - began)
        row = self._means.take() | {"images": self.images, "images_per_second": speed}
        if self._logger:
            self._logger.write(self._step, row)
        self._bar.set_postfix({name: row[name] for name in list(row)[:3]}, refresh=False)
        return row

    def _save(self, regular: bool, best: bool, final: bool) -> None:
        self._gather()
        if self._logger:
            self._logger.sync(self._step)
        progress = {"phases": self._updater.phases, **self._means.state_dict()}
        with self._advising():
            self._checkpointer.save(self._step, self.images, progress, regular, best, final)

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Add to a DivergedError, which all ranks raise together, how to recover."""
        try:
            yield
        except DivergedError as error:
            self._warned.add("diverged")
            self._gather()
            advice = dist.broadcast(self._checkpointer.recovery_advice())
            raise UserError(f"{error} {advice}") from error

    def _warn(self, text: str, line: str = "") -> None:
        if text not in self._warned:
            self._warned.add(text)
            notice(f"warning: {line or script_line()}: {text}")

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
        """This rank's share of the step's batch. Every phase of a step sees the same batch."""
        if self._over:
            raise misuse("run.steps() has ended. Iterate over it lazily, and not as a list.")
        loop = self._micro_batches(phase, "" if phase in self._phases else script_line())
        return loop if self.batches else iter(list(loop))  # `zip` would not start an empty loop

    def _micro_batches(self, phase: str, first_use: str) -> Iterator[Any]:
        """`first_use` is the script's line, on a phase's first pass, when the rules are checked."""
        call, left = self._count_call(f"run.micro_batches({phase!r})"), len(self.batches)
        self._updater.begin(phase, self._state.parameters())
        self._phases.add(phase)
        self._new_phase |= bool(first_use)
        before = self._state.versions() if first_use and dist.is_primary() else {}
        self._loop = "train"
        try:
            for index, batch in zip(self.plan.indices(dist.get_rank()), self.batches):
                self._seed(call, index)
                left -= 1
                if not left:
                    self._updater.before_last_micro_batch()
                try:
                    with self._noise.micro_batch((self.args.seed, self._step, call), index):
                        yield batch
                finally:  # `zip` and `break` close the generator here
                    self._updater.end_micro_batch(index)
        finally:
            self._loop, self._cut_short = None, left > 0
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

    def rand(self, *shape: int) -> Tensor:
        """Like `torch.rand` on the device, but a sample's numbers do not depend on micro-batching.

        The first axis must go through the micro-batch's samples in order, with equally many rows
        for each.
        """
        return self._random(torch.rand, shape)

    def randn(self, *shape: int) -> Tensor:
        """The same for `torch.randn`."""
        return self._random(torch.randn, shape)

    def _random(self, draw: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        if self._loop != "train":
            return draw(*shape, device=self._device)
        return self._noise.generate(draw, shape)

    def val_batches(self) -> Iterator[Any]:
        """This rank's share of the validation data. The lowest mean `val_loss` becomes best.pt."""
        if self._val is None:
            raise misuse("run.val_batches needs a `val` in Run(...). Check run.eval_due first.")
        call, args = self._count_call("run.val_batches"), self.args
        batches = read_in_order(
            self._val, self.micro_batch, self._device, args.workers, self._means.failures
        )
        self._loop = "val"
        try:
            for indices, batch in batches:
                seed_all(self._device, args.seed, "val", indices[0])
                yield batch
        finally:
            self._loop = None
            self._seed(call, "after")

    def autocast(self) -> AbstractContextManager:
        dtype = torch.float16 if self.args.amp == "fp16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, enabled=self.args.amp != "off")

    def backward(self, loss: Tensor, **options: Any) -> None:
        """`loss` is the mean over this micro-batch. `options` go to `Tensor.backward`."""
        if self._loop != "train":
            raise misuse("run.backward belongs inside `for ... in run.micro_batches()`.")
        if loss.numel() != 1:
            raise misuse(f"run.backward takes a mean, not a loss of shape {list(loss.shape)}.")
        self._updater.backward(loss, **options)
        self._means.add_loss(self._step, loss.detach().float())

    def average_gradients(self, *modules: nn.Module | Tensor) -> None:
        """Give every rank the unscaled gradient of the mean loss over the global batch."""
        self._count_call("run.average_gradients")
        if self._cut_short:
            self._warn(
                "the micro-batch loop before this line was left early, so the gradient depends on "
                "the number of ranks. To skip a micro-batch, use `continue`."
            )
        everything = (
            p for x in modules for p in ([x] if isinstance(x, Tensor) else x.parameters())
        )
        if parameters := [p for p in dict.fromkeys(everything) if p.requires_grad]:
            self._stopping = self._updater.average(parameters, self._prefetcher.stopping)

    def step(self, optimizer: Optimizer) -> bool:
        """Update the weights and clear the gradients. If those are not finite, skip the update."""
        self._count_call("run.step")
        names = {name for name, x in self._state.optimizers.items() if x is optimizer}
        if not names:
            raise misuse(
                "this optimiser is not named in Run(...), so a resume would lose its state."
            )
        self._stepped |= names
        stepper = self._state.sharded.get(min(names), optimizer)
        with self._advising():
            done, searching = self._updater.step(optimizer, stepper.step)
        self._means.skipped += not done
        if not (done or searching):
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
        if self._loop is not None or dist.is_primary():  # outside a loop, all ranks have the same
            self._means.add(values, drop_non_finite=self._loop != "val")

    def _due(self, every: int) -> bool:
        return self._step == self.total_steps or (every > 0 and self._step % every == 0)

    @property
    def sample_due(self) -> bool:
        return self.args.sample_every > 0 and (self._step == 1 or self._due(self.args.sample_every))

    @property
    def eval_due(self) -> bool:
        return self._val is not None and self._due(self.args.eval_every)

    @property
    def checkpoint(self) -> Path:
        """After the loop, the file of the last whole step."""
        step, resumed = self._step - (self._in_step and not self._stepped), self._info.resumed
        return (
            Path(resumed["path"])
            if step == resumed.get("step")
            else self._info.folder.checkpoint(step)
        )

    def sample_command(self, *arguments: object) -> str:
        """The `sample.py` command for this run's checkpoint, to print at the end."""
        kinds = ["--kinds", self.args.kinds_file] if self.args.kinds_file else []
        return script.command_line("sample", *kinds, "--ckpt", self.checkpoint, *arguments)

    def preview(self, count: int) -> Any:
        """A fixed batch of up to `count` samples, from the validation data if there is any."""
        data = self._data if self._val is None else self._val
        batch, *_ = Reader(data, replace=True)[[(n, n) for n in spread(len(data), count)]]
        return to_device(batch, self._device)

    @dist.primary_only
    def save_image(self, images: Tensor, columns: int | None = None, name: str = "sample") -> None:
        """Write a grid of images in [-1, 1] as `<name>/<step>.png`. Clips also get a GIF."""
        path = self._info.folder.path / name / f"{self._step:06d}.png"
        if images.dim() == 5 and images.shape[2] > 1:
            from video import save_video

            save_video(media.grid(images, columns).unbind(1), path.with_suffix(".gif"), fps=10)
            columns = images.shape[2]  # in the PNG, each clip is a row of frames
        frames = images.transpose(1, 2).flatten(0, 1) if images.dim() == 5 else images
        media.save_image(frames, path, columns)
        if self._logger:
            self._logger.add_image(self._step, name, path)
