"""An idle TCP connection from each rank to the next, which the kernel breaks the moment that rank dies.

NCCL says nothing of a death. A missing heartbeat cannot either, since a live rank misses its beats while native code
holds the GIL. Nothing is ever accepted, sent or read, so this needs no thread of the other rank's.
"""

import os
import socket
from contextlib import suppress

_KEEPALIVE = {
    "TCP_KEEPIDLE": 5,
    "TCP_KEEPINTVL": 3,
    "TCP_KEEPCNT": 4,
}  # a lost node shows after 17 s


class Lifeline:
    def __init__(self, master: str) -> None:
        family, *_, place = socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(
                place
            )  # this sends nothing, and picks the interface by which the job's first node is reached
            self._listener = socket.create_server((route.getsockname()[0], 0), family=family)
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self._line: socket.socket | None = None
        os.register_at_fork(
            after_in_child=self._listener.close
        )  # a loader worker must not keep it open

    def connect(self, address: tuple[str, int]) -> bool:
        try:
            line = socket.create_connection(address, timeout=5)
        except OSError:  # behind a firewall, only the time-out can tell
            return False
        line.settimeout(None)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._line = line
        return True

    def wait(self) -> None:
        """Until the other rank is gone, or this one lets go."""
        with suppress(OSError):
            if self._line:
                self._line.recv(1)

    def let_go(self) -> None:
        with suppress(OSError):
            if self._line:
                self._line.shutdown(socket.SHUT_RD)
