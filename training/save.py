"""`Saver` writes a run's checkpoints, keeps the best one, and prunes old ones."""

import copy
import math
from collections.abc import Collection, Sequence
from concurrent import futures
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from torch.optim.optimizer import StateDict

import distributed as dist
from cli.console import notice
from distributed.checkpoint import on_cpu
from model.checkpoint import Checkpoint

from .changes import Command
from .folder import RunFolder, read_header
from .health import DivergedError
from .nodes import note_checkpoint
from .state import TrainingState, tensors

BACKGROUND_BYTES = 2**26  # a smaller state is written at once, as that takes no time


def steps_to_prune(
    steps: Sequence[int], keep: int, older: int, pinned: Collection[int]
) -> list[int]:
    """All but the newest `keep`, the `pinned` ones, and `older` more that span the whole run."""
    if not keep:
        return []
    kept = [step for step in steps[:-keep] if step not in pinned]
    pruned = []
    while len(kept) > older:  # never the first: the one whose loss leaves the smallest gap
        following = [*kept[1:], steps[-keep]]
        pruned.append(kept.pop(min(range(1, len(kept)), key=lambda n: following[n] - kept[n - 1])))
    return pruned


def _is_finite(x: Tensor) -> bool:
    if not (x.is_floating_point() and x.numel()):
        return True
    return all(map(math.isfinite, x.detach().aminmax()))


class Saver:
    """Every rank calls every method. Only rank 0 writes.

    `header` is what all of the run's checkpoints share. `snapshot` names the state that each save
    also writes to a small file for sharing.
    """

    def __init__(
        self,
        folder: RunFolder,
        state: TrainingState,
        header: Checkpoint,
        command: Command,
        resumed: Checkpoint | None,
        snapshot: str | None,
    ) -> None:
        self._folder = folder
        self._state = state
        self._header = header
        self._command = command
        self._resumed = resumed
        self._snapshot = snapshot
        # Tensors that are not finite by design, such as a causal mask.
        self._unbounded = {k for k, x in tensors(state.objects).items() if not _is_finite(x)}
        self._val: str | None = None  # the data and the measure of the last val_loss
        self._best = math.inf  # the val_loss of best.pt
        self._thread = futures.ThreadPoolExecutor(1)
        self._writing: futures.Future[None] | None = None
        self._unconfirmed: tuple[int, Path] | None = None  # a save that may be unfinished

    def is_best(self, val_loss: float, val: str) -> bool:
        """`val` identifies the validation data and what `val_loss` measures."""
        if val != self._val:
            self.check_write(wait=True)
            self._val = val
            self._best = dist.broadcast(self._score_to_beat() if dist.is_primary() else math.inf)
        is_best = val_loss < self._best
        if is_best:
            self._best = val_loss
        return is_best

    def _score_to_beat(self) -> float:
        """It is read from best.pt, which may be newer than the checkpoint that was resumed."""
        if not (best := read_header(self._folder.best)):
            return math.inf
        why = self._command.loss_change(best)
        if best.run["val"] != self._val:
            why = "--val has changed, or its metric has"
        if not why:
            return best.run["best"]
        kept = self._folder.retire_best(best.step or 0)
        notice(
            f"{why}, so this score replaces {self._folder.best}. The old one is now {kept.name}."
        )
        return math.inf

    def save(
        self,
        step: int,
        images: int,
        progress: StateDict,
        regular: bool,
        best: bool,
        wait: bool,
        earlier: StateDict | None = None,
    ) -> None:
        """Write the step's numbered checkpoint if `regular`, and best.pt if `best`.

        A large state is copied and written in the background, unless we must `wait`.
        `earlier` is a `TrainingState.copy` to save in place of the present state.
        """
        self.check_write(wait=True)
        state = self._checked_state(earlier)
        if dist.is_primary():
            self._keep_late_imports()
            background = (
                not wait and sum(x.nbytes for x in tensors(state).values()) >= BACKGROUND_BYTES
            )
            run = self._header.run | progress | self._state.initial
            run |= {"code": self._command.code.hashes(), "val": self._val, "best": self._best}
            file = replace(self._header, step=step, images=images, run=copy.deepcopy(run))
            file.state = self._state.detached(state) if background else state
            # best.pt comes first, because a resume from the other would not score this step again.
            files = {self._folder.best: file} if best else {}
            if regular:
                files[self._folder.checkpoint(step)] = file
            if regular and self._snapshot:
                files[self._folder.snapshot(step)] = _snapshot(file, self._snapshot)
            if background:
                self._writing = self._thread.submit(self._write, files)
            else:
                self._write(files)
        self._unconfirmed = step, self._folder.checkpoint(step) if regular else self._folder.best
        self.check_write(wait=False)

    def _checked_state(self, earlier: StateDict | None) -> StateDict:
        """On rank 0, the state on the CPU, checked to be finite and the same on all ranks."""
        own = self._state
        own.compare_ranks()
        state: StateDict = {}
        if dist.is_primary():
            for name, value in own.objects.items():
                state[name] = (earlier or {}).get(name)
                if state[name] is None:
                    state[name] = on_cpu(value)
                elif name in own.optimizers and isinstance(settings := state[name], list):
                    state[name] = on_cpu(value)
                    for group, values in zip(state[name]["param_groups"], on_cpu(settings)):
                        group.update(values)
        for name, sharded in own.sharded.items():
            state.setdefault(name, {})["state"] = sharded.gather()

        weights = {f"{k}.{key}" for k, x in own.modules.items() for key, _ in x.named_parameters()}
        # Tensors that are not trained, such as a running minimum, may be infinite, but not NaN.
        diverged = (
            name
            for name, x in tensors(state).items()
            if name not in self._unbounded and not _is_finite(x)
            if name in weights or name.partition(".")[0] in own.optimizers or x.isnan().any()
        )
        if name := dist.broadcast(next(diverged, "")):
            raise DivergedError(f"{name} is not finite, so nothing was saved.")
        return state

    def _keep_late_imports(self) -> None:
        code = self._command.code
        resumed = self._resumed
        late = code.scan()
        for name in late.intersection(self._command.changed_files(resumed) if resumed else ()):
            notice(f"{name} has changed since this checkpoint")
        self._folder.keep_code(code, late, (resumed and resumed.step) or 0)

    def _write(self, files: dict[Path, Checkpoint]) -> None:
        for path, file in files.items():
            dist.save_checkpoint(file.as_dict(), path)
        flags = self._header.flags
        pinned = self._header.run["pinned"]
        self._folder.remove(
            steps_to_prune(self._folder.steps(), flags["keep"], flags["keep_older"], pinned)
        )

    def check_write(self, wait: bool) -> None:
        """Tell all ranks if the last save is on the disk, and raise its error if it failed."""
        if self._unconfirmed is None:
            return
        if self._writing and (wait or self._writing.done()):
            writing = self._writing
            self._writing = None
            writing.result()
        # This is also a barrier: no rank exits, or uses the file, before it is written.
        if dist.all_gather(self._writing is None)[0]:
            step, path = self._unconfirmed
            self._unconfirmed = None
            if path != self._folder.best:
                note_checkpoint(self._folder.path, path, step)

    def flush(self) -> None:
        """Wait for a write in the background. This is not a collective."""
        if self._writing:
            futures.wait([self._writing])


def _snapshot(file: Checkpoint, name: str) -> Checkpoint:
    """One network as `load` would give it, so that the snapshot samples as the checkpoint does."""
    from model.kinds import build, weights_only

    network, _ = build(replace(file, state={name: file.state[name]}), name)
    return weights_only(network, file, name)
