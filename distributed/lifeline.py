"""Idle TCP connections, which the kernel breaks when the process or the node at the other end dies.

NCCL does not report a dead peer. A missing heartbeat does not prove a death either, because a live
rank misses its heartbeats while native code holds the GIL. Nothing is accepted, sent or read on a
lifeline, so it does not depend on any thread of the other process.
"""

import os
import select
import socket
import threading

# A lost node is noticed after 5 + 3 * 4 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 4}


def listen(address: str) -> int:
    """Opens a port that stays open for as long as this process lives, and returns its number."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    os.register_at_fork(after_in_child=listener.close)  # a loader worker must not keep it open
    return listener.getsockname()[1]


def breaks(address: tuple[str, int], cancel: threading.Event) -> bool:
    """Connects, then waits until the connection breaks (True) or `cancel` is set (False)."""
    with socket.create_connection(address, timeout=5) as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        broken = False
        # Waiting once more after a break lets a job that is ending normally cancel first.
        while not cancel.wait(0.5) and not broken:
            broken = bool(select.select([line], [], [], 0)[0])
    return not cancel.is_set()
