"""Imports torch once, then forks a job for each request on stdin. Importing it takes longer than most tests.

A job is its ranks, and a launcher that does as torchrun does: it serves the store, and ends all ranks when one fails.
"""

import atexit
import contextlib
import gc
import json
import os
import runpy
import signal
import socket
import sys
import time
from pathlib import Path

import PIL.Image
import torch
import torch._dynamo
import torch._inductor.config
import torch.distributed
import torch.distributed.optim


def serve():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return json.loads(line)
        print(pid, flush=True)
    os._exit(0)


def publish(path, value):
    Path(f"{path}.new").write_text(json.dumps(value))
    os.replace(f"{path}.new", path)


def launch(job):
    """Returns only in a rank."""
    os.setsid()
    os.chdir(job["cwd"])
    os.environ.update(job["env"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(job["files"] + "/output", os.O_WRONLY | os.O_APPEND)
    os.dup2(os.open(job["stdout"], os.O_WRONLY) if job["stdout"] else output, 1)
    os.dup2(output, 2)
    count, listener, pids = job["ranks"], socket.create_server(("127.0.0.1", 0)), []
    port = listener.getsockname()[1]
    for rank in range(count):
        if (pid := os.fork()) == 0:
            listener.close()
            os.setpgid(0, 0)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if count > 1:
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
                os.environ.update(LOCAL_WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
                os.environ.update(TORCHELASTIC_RUN_ID="test", TORCHELASTIC_USE_AGENT_STORE="True")
            return
        pids.append(pid)
    publish(job["files"] + "/pids", pids)
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())  # noqa: F841

    codes, failed = {}, None

    def send(number, *_):
        for pid in set(pids) - set(codes):
            try:
                os.killpg(pid, number)
            except ProcessLookupError:
                os.kill(pid, number)

    signal.signal(signal.SIGTERM, send)
    signal.signal(signal.SIGINT, send)
    while len(codes) < count:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            codes[pid] = os.waitstatus_to_exitcode(status)
        if failed is None and any(codes.values()):
            failed = time.monotonic()
            send(signal.SIGTERM)
        if failed is not None and time.monotonic() > failed + 30:
            send(signal.SIGKILL)
        time.sleep(0.02)
    publish(job["files"] + "/codes", [codes[pid] for pid in pids])
    os._exit(0)


def leave(finished):
    """Runs after the script's own exit handlers. Unloading torch would take as long as a small job does."""
    if finished:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)


if __name__ == "__main__":
    PIL.Image.init()
    gc.freeze()
    request = serve()
    launch(request)
    atexit.register(leave, finished := [])
    sys.argv = request["argv"]
    sys.path[:1] = [os.path.dirname(os.path.abspath(sys.argv[0])), *request["path"]]
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # so that the ranks' lines do not mix
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
    finished.append(True)
