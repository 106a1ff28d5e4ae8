"""`Recorder` counts a run's steps, and writes its log, sample grids and checkpoints."""

import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from torch import Tensor
from torch.optim.optimizer import StateDict

import distributed as dist
import media
from cli.console import notice, progress_bar
from cli.flags import Flags
from errors import UserError, as_write_error

from . import begin
from .changes import Command
from .health import DivergedError
from .logger import Logger, Means, Row
from .restore import Start
from .save import Saver


class Recorder:
    """Every rank calls every method but `save_image`. Only rank 0 writes."""

    def __init__(
        self, start: Start, command: Command, saver: Saver, n_samples: int, micro_batches: int
    ) -> None:
        resumed = start.resumed
        progress = resumed.run if resumed else {}
        self.step: int = (resumed and resumed.step) or 0
        self.images: int = resumed.images if resumed else 0  # samples seen before this step
        self.means = Means(progress, n_samples)
        self.phases: StateDict = progress.get("phases", {})  # the `Updater` changes it
        self.saver = saver
        self._start = start
        self._micro_batches = micro_batches
        self._health = begin.health_of(resumed, command)
        self._warned = False  # of the present divergence
        self._logger: Logger | None = None

    @contextmanager
    def writing(self, args: Namespace, flags: Flags, total_steps: int) -> Iterator[None]:
        """Opens the log and the progress bar. `flags` are those that may be shown in the log."""
        if dist.is_primary():
            folder = self._start.folder.path
            self._logger = Logger(folder, self.step, flags, args.tensorboard, args.wandb)
        self._row_time = time.monotonic()
        self._row_images = self.images
        try:
            with progress_bar(total_steps, "step", self.step) as self.bar:
                yield
        finally:
            self.saver.flush()  # an exception must not cut a save short

    def close(self) -> None:
        if self._logger:
            self._logger.close()

    def log_row(self) -> Row:
        self.saver.check_write(wait=False)
        self._gather()
        now = time.monotonic()
        speed = (self.images - self._row_images) / (now - self._row_time)
        self._row_time = now
        self._row_images = self.images
        row = self.means.take() | {"images": self.images, "images_per_second": speed}
        if self._logger:
            self._logger.write(self.step, row)
        self.bar.set_postfix({name: row[name] for name in list(row)[:3]}, refresh=False)
        return row

    def save(
        self,
        earlier: StateDict | None,
        regular: bool = True,
        best: bool = False,
        wait: bool = True,
        unvalidated: list[str] | None = None,
    ) -> None:
        """See `Saver.save`. `unvalidated` has the updates of a step that is yet to validate."""
        self._gather()
        if self._logger:
            self._logger.sync(self.step)
        progress: StateDict = {"phases": self.phases, "health": asdict(self._health)}
        progress |= self.means.state_dict() | {"unvalidated": unvalidated}
        with self.advising():
            self.saver.save(self.step, self.images, progress, regular, best, wait, earlier)

    def _gather(self) -> None:
        """Collect what the ranks have logged, and check the losses for divergence."""
        for step, loss in self.means.gather().items():
            self._health.update(step, loss / self._micro_batches)
        if self._health.diverged and not self._warned:
            problem = "the loss has exploded, or updates keep being skipped"
            notice(f"warning: {problem}. {self._advice()}")
        self._warned = self._health.diverged

    def _advice(self) -> str:
        self.saver.flush()
        return begin.recovery_advice(self._start, self._health.good_step)

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Add to a DivergedError, which all ranks raise together, how to recover."""
        try:
            yield
        except DivergedError as error:
            self._warned = True
            self._gather()
            raise UserError(f"{error} {dist.broadcast(self._advice())}") from error

    def save_image(
        self, images: Tensor, columns: int | None, name: str, captions: Sequence[str] | None
    ) -> None:
        path = self._start.folder.path / name / f"{self.step:06d}.png"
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
            self._logger.add_image(self.step, name, path)
