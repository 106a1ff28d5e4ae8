"""How a script ends on a mistake, and how it names another script."""

import functools
import io
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import distributed as dist
from distributed.report import PLUMBING
from errors import UserError

ROOT = Path(__file__).resolve().parent.parent
PLUMBING.update(str(ROOT / name) for name in ("training", "runtime", "sampling", "scoring", "sources"))

memory_advice = "Try a smaller --batch or --size."  # `Run` knows better once it has a plan


def command(main: Callable[[], None]) -> Callable[[], None]:
    """Wraps a script's `main`: a user's mistake on any rank ends all ranks, with one message and no traceback."""

    @functools.wraps(main)
    def wrapper() -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # any file name can be printed
        try:
            return main()
        except (UserError, dist.CheckpointError) as error:
            message = str(error).rpartition("UserError: ")[2].rstrip()  # a loader worker adds its traceback
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
                raise
            message = f"rank {dist.get_rank()} ran out of memory. {memory_advice}"
        except KeyboardInterrupt:
            if dist.get_world_size() > 1:
                raise  # the watchdog tells the other ranks
            sys.exit(130)
        dist.abort(f"error: {message}")

    return wrapper


def command_line(script: str, *arguments: object) -> str:
    """The command that runs another of our scripts from here, in a checkout or installed."""
    installed = ROOT.parent.name.endswith("-packages")
    path = ROOT / f"{script}.py"
    program = ["-m", "lockstep", script] if installed else [path.name if Path.cwd() == ROOT else str(path)]
    return shlex.join(["python", *program, *map(str, arguments)])
