"""Network addresses, and lifelines: idle TCP connections that break when the other end dies.

NCCL does not report a dead peer. A missing heartbeat does not prove a death either, because a live
rank misses its heartbeats while native code holds the GIL. Nothing is accepted, sent or read on a
lifeline, so it depends only on the two kernels.
"""

import fcntl
import os
import select
import socket
import threading
from contextlib import suppress

# A lifeline breaks 5 + 3 * 10 seconds after the last answer, so it survives a cut of up to 27.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 10}
_SIOCGIFADDR = 0x8915  # from Linux's sockios.h


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def route(host: str, port: int) -> tuple[str, str]:
    """The address from which this node reaches `host`, and the address of `host`."""
    family, *_, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # this sends nothing
        return probe.getsockname()[0], probe.getpeername()[0]


def interface(address: str) -> str | None:
    """The name of the interface with this IPv4 address, on Linux."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def listen(address: str) -> int:
    """Opens a port for lifelines that stays open while this process lives. Returns its number."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    os.register_at_fork(after_in_child=listener.close)  # a loader worker must not keep it open
    return listener.getsockname()[1]


def lifeline_breaks(address: tuple[str, int], timeout: float, cancel: threading.Event) -> bool:
    """Connects within `timeout`, then waits for a break (True) or for `cancel` (False)."""
    with socket.create_connection(address, timeout) as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        broken = False
        # Waiting once more after a break lets a job that is ending normally cancel first.
        while not cancel.wait(0.5) and not broken:
            broken = bool(select.select([line], [], [], 0)[0])
    return not cancel.is_set()
