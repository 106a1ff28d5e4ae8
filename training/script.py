"""How a script ends, early or on a mistake, and how messages name its lines and the other scripts."""

import functools
import io
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import distributed as dist
from distributed.collective import call_site
from distributed.job import job
from distributed.report import PLUMBING, without_plumbing
from errors import UserError
from runtime.loader import WorkerDiedError

from .loop import unfinished

ROOT = Path(__file__).resolve().parent.parent
PLUMBING.update(
    str(ROOT / name) for name in ("training", "runtime", "sampling", "metrics", "sources")
)

memory_advice = "Try a smaller --batch or --size."  # `Run` knows better once it has a plan


def command(main: Callable[[], None]) -> Callable[[], None]:
    """Wraps a script's `main`: a user's mistake on any rank ends all ranks, with one message and no traceback.

    If its parser refuses a command that is one of upstream's, `main` starts again with the translation.
    """

    @functools.wraps(main)
    def wrapper() -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # any file name can be printed
        try:
            return _to_the_end(main)
        except WorkerDiedError as error:
            if job.watchdog is None or not job.watchdog.running:
                raise
            job.watchdog.confess("lost", str(error), error.__traceback__)
        except (UserError, dist.CheckpointError) as error:
            message = (
                str(error).rpartition("UserError: ")[2].rstrip()
            )  # a loader worker adds its traceback
        except (MemoryError, RuntimeError) as error:
            if not (
                isinstance(error, MemoryError | torch.OutOfMemoryError)
                or "can't allocate memory" in str(error)
            ):
                raise
            message = f"rank {dist.get_rank()} ran out of memory. {memory_advice}"
        except KeyboardInterrupt:
            if dist.get_world_size() > 1:
                raise  # the watchdog tells the other ranks
            sys.exit(130)
        dist.abort(f"error: {message}")

    return wrapper


def _to_the_end(main: Callable[[], None]) -> None:
    try:
        main()
    except SystemExit as exit:
        if not exit.code:
            unfinished.save(even_if_torn=True)  # it was this exit that unwound the loop
        raise
    else:
        unfinished.save()
    finally:
        unfinished.forget()  # after an error a step may be half done


def script_line() -> str:
    """The line of the user's code that is running, such as `train_vqvae.py:60`."""
    return without_plumbing(call_site()).partition(" < ")[0]


def misuse(text: str) -> UserError:
    return UserError(f"{script_line()}: {text}")


def command_line(script: str, *arguments: object) -> str:
    """The command that runs one of our scripts from here, in a checkout or installed. A user's own has a full path."""
    installed = ROOT.parent.name.endswith("-packages")
    path = ROOT / f"{script}.py"
    name = path.name if Path.cwd() == path.parent else str(path)
    program = (
        ["-m", "lockstep", path.stem if path.parent == ROOT else name] if installed else [name]
    )
    return shlex.join(["python", *program, *map(str, arguments)])
