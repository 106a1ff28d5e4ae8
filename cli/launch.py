"""Starts or joins the ranks of a job, and sets up each rank's device."""

import ctypes
import os
import platform
import runpy
import shutil
import signal
import socket
import sys
from argparse import Namespace
from typing import NamedTuple, NoReturn
from urllib.parse import urlsplit

import torch

import distributed as dist
from errors import UserError

from .code import ROOT
from .console import notice
from .flags import Parser
from .ranks import check_command

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_kinds_files: set[str] = set()


class Launch(NamedTuple):
    device: torch.device
    workers: int  # for the data loader


def join(args: Namespace) -> Launch:
    """Start the ranks that `--n_gpu` asks for, and join them.

    It refuses if the ranks differ in their code or flags.
    """
    if args.device is not None:
        _check_device(args.device)
    if args.n_gpu not in (None, dist.get_world_size()):
        if "RANK" in os.environ or dist.get_world_size() > 1:
            raise UserError(
                f"--n_gpu {args.n_gpu} contradicts the launcher's {dist.get_world_size()} ranks. "
                "Drop it."
            )
        _start_ranks(args.n_gpu, args.dist_url)
    device = dist.init(args.timeout, args.device)
    if args.dist_url != "auto" and not args.n_gpu:
        notice("warning: without --n_gpu, --dist_url will have no effect")
    add_kinds(args.kinds_file)
    check_command(vars(args))

    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Reuse freed memory. By default the kernel maps and zeroes each large tensor again.
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
    if device.type == "cuda" and not getattr(args, "compile", False):
        # Newer torch hands some plain ops to Triton, which needs a C compiler.
        generated = getattr(torch.backends, "python_native", None)
        for language in getattr(generated, "available_dsls", ()):
            getattr(generated, language).disable()
    return Launch(device, _default_workers(device) if args.workers is None else args.workers)


def _default_workers(device: torch.device) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    each = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(64, max(1, each - 1)) if device.type == "cuda" else min(8, each // 4)


def add_kinds(path: str | None) -> None:
    """Run the file of `--kinds`, once."""
    if not path or (real := os.path.realpath(path)) in _kinds_files:
        return
    if not os.path.isfile(path):
        raise UserError(
            f"--kinds {path} is not a file. Give the Python file that adds to model.KINDS."
        )
    _kinds_files.add(real)
    sys.path.append(os.path.dirname(real))
    runpy.run_path(path, run_name="kinds")


def add_kinds_early() -> None:
    """`add_kinds` before the flags are parsed, since a kind may bring flags of its own."""
    parser = Parser(None)
    parser.add_kinds_flag()
    words = [word for word in sys.argv[1:] if word not in ("-h", "--help")]
    add_kinds(parser.parse_known_args(words)[0].kinds_file)


def _check_device(name: str) -> None:
    kind, _, index = name.partition(":")
    if not (name in ("cpu", "cuda") or (kind == "cuda" and index.isdecimal())):
        raise UserError(f"--device {name} is not supported. Use cpu or cuda.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"--device {name}: torch sees {torch.cuda.device_count()} GPUs here. Try --device cpu."
        )


def _start_ranks(count: int, url: str) -> NoReturn:
    """Run torchrun in this process, to start `count` ranks of the same command."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    try:
        listener = socket.create_server(("127.0.0.1", 0 if url == "auto" else urlsplit(url).port))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(
            f"--dist_url {url} cannot be used ({error}). Leave it out to take a free port."
        ) from error
    host, port = listener.getsockname()
    # torchrun's own store would listen on all interfaces. It reuses this one, on the same port.
    _store = torch.distributed.TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    options = [f"--nproc_per_node={count}", f"--master_addr={host}", f"--master_port={port}"]
    # The ranks must find the project as this process did, which `python .` may have arranged.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    options += ["-m", "--", "lockstep"] if "lockstep.distributed" in sys.modules else ["--"]
    # These would kill torchrun, which passes SIGTERM on.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGTERM))
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # torchrun would undo nohup
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        torchrun([*options, *sys.argv])
    except ChildFailedError:
        sys.exit(1)  # the ranks have said why
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    sys.exit(0)


def choose_kernels(deterministic: bool) -> None:
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.set_num_threads(1)  # a sum's order depends on how many threads share it


def check_compiler(device: torch.device) -> None:
    if device.type == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
        raise UserError(
            "--compile needs a C++ compiler on the CPU. Install g++, set CXX, or drop the flag."
        )
