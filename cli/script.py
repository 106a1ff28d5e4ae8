"""`@command`, which wraps a script's `main`, and helpers for messages about scripts."""

import functools
import io
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch

import distributed as dist
from distributed import report
from distributed.collective import call_site
from distributed.job import job
from errors import UserError, WorkerDiedError

from .code import LIBRARY_FOLDERS, ROOT

report.LIBRARY_FOLDERS.update(str(ROOT / name) for name in LIBRARY_FOLDERS)

memory_advice = "Try a smaller --batch or --size."  # `Run` replaces this once it has a plan
on_success: list[Callable[[], None]] | None = None  # called if `main` ends without an error


def command(main: Callable[[], None]) -> Callable[[], None]:
    """Wrap a script's `main`. A UserError on any rank then ends all ranks with one message."""

    @functools.wraps(main)
    def wrapper() -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # so any file name can be printed
        try:
            return _run(main)
        except WorkerDiedError as error:
            if job.watchdog is None or not job.watchdog.running:
                raise
            job.watchdog.report_failure("lost", str(error), error.__traceback__)
        except (UserError, dist.CheckpointError) as error:
            message = str(error).rpartition("UserError: ")[2].rstrip()  # drop a worker's traceback
        except (MemoryError, RuntimeError) as error:
            on_cpu = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
            if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
                raise
            message = f"rank {dist.get_rank()} ran out of memory. {memory_advice}"
        except KeyboardInterrupt:
            if dist.get_world_size() > 1:
                raise  # the watchdog tells the other ranks
            sys.exit(130)
        dist.abort(f"error: {message}")

    return wrapper


def _run(main: Callable[[], None]) -> None:
    global on_success
    callbacks = on_success = list[Callable[[], None]]()
    try:
        main()
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            callbacks.clear()
        raise
    finally:
        on_success = None
        for callback in callbacks:
            callback()


def script_line() -> str:
    """The line of the user's code that is running, such as `train_vqvae.py:60`."""
    return report.without_library_lines(call_site()).partition(" < ")[0]


def misuse(text: str) -> UserError:
    return UserError(f"{script_line()}: {text}")


def quoted(*arguments: object) -> str:
    """Arguments as they must be typed. A path that starts with a dash gets `./` in front."""
    looks_like_flag = re.compile(r"-(?!-[\w-]+(=.*)?$|[\d.,e-]+$)")
    words = map(str, arguments)
    return shlex.join(f"./{word}" if looks_like_flag.match(word) else word for word in words)


def command_line(script: str, *arguments: object) -> str:
    """The command that runs `script` from the current folder, in a checkout or installed."""
    path = ROOT / f"{script}.py"
    name = path.name if Path.cwd() == path.parent else str(path)
    program = shlex.quote(name)
    if ROOT.parent.name.endswith("-packages"):
        program = f"-m lockstep {path.stem if path.parent == ROOT else program}"
    elif path.parent != ROOT:
        program = f"{shlex.quote(os.path.relpath(ROOT))} {program}"  # so that it finds our modules
    return f"python {program} {quoted(*arguments)}"


def this_command(words: Sequence[str], drop: Collection[str] = (), *more: object) -> str:
    """The running command with the arguments `words`, without the flags `drop`, and with `more`."""
    kept = []
    skip = False
    for word in words:
        if not (skip or word.partition("=")[0] in drop):
            kept.append(word)
        skip = word in drop
    return command_line(str(Path(sys.argv[0]).resolve().with_suffix("")), *kept, *more)
