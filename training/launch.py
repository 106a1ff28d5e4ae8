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
from typing import NoReturn
from urllib.parse import urlsplit

import torch

import distributed as dist
from errors import UserError
from runtime.console import notice

from .nodes import check_command
from .script import ROOT

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def join(args: Namespace) -> torch.device:
    """Start the ranks that `--n_gpu` asks for, join them, and return this rank's device.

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
    if path := getattr(args, "kinds_file", None):
        if not os.path.isfile(path):
            raise UserError(
                f"--kinds {path} is not a file. Give the Python file that adds to model.KINDS."
            )
        sys.path.append(os.path.dirname(os.path.abspath(path)))
        runpy.run_path(path, run_name="kinds")
    check_command(args)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Reuse freed memory. By default the kernel maps and zeroes each large tensor again.
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(option, value)
    if device.type == "cuda" and not getattr(args, "compile", False):
        # Newer torch hands some plain ops to Triton, which needs a C compiler.
        generated = getattr(torch.backends, "python_native", None)
        for language in getattr(generated, "available_dsls", ()):
            getattr(generated, language).disable()
    if args.workers is None:
        cores = (
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count() or 1
        )
        each = cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        args.workers = min(64, max(1, each - 1)) if device.type == "cuda" else min(8, each // 4)
    return device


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


def choose_kernels(args: Namespace) -> None:
    torch.backends.cudnn.benchmark = not args.deterministic
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.set_num_threads(1)  # a sum's order depends on how many threads share it
    if args.compile:
        check_compiler(args.device)


def check_compiler(device: torch.device) -> None:
    if device.type == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
        raise UserError(
            "--compile needs a C++ compiler on the CPU. Install g++, set CXX, or drop the flag."
        )
