"""Lets only one job at a time write in a folder."""

import atexit
import errno
import fcntl
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from errors import UserError

_HEARTBEAT = 10  # seconds; a marker that is six heartbeats old is a dead job's


class Lock:
    """A POSIX lock dies with its process, is not inherited by workers, and works on NFS.

    Where the file system has no locks, its holder keeps touching a marker file instead.
    """

    def __init__(self, path: Path, cure: str, wait: float = 0) -> None:
        """Takes the lock, or refuses with `cure` after `wait` seconds."""
        self._path = path
        self._marker = path.with_name(f"{path.name}.held")
        self._owner = f"process {os.getpid()} on {socket.gethostname()}"
        self._released = threading.Event()
        self._marked = False
        deadline = time.monotonic() + wait
        while not self._take():
            holder = os.read(self._file, 200).decode(errors="replace").strip()
            os.close(self._file)
            if time.monotonic() >= deadline:
                raise UserError(f"{path.parent} is in use by another job ({holder}). {cure}")
            time.sleep(0.2)
        os.write(self._file, self._owner.ljust(200).encode())

    def _take(self) -> bool:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN) and self._mark()
        return os.fstat(self._file).st_nlink > 0  # or its last holder has just deleted it

    def _mark(self) -> bool:
        if self._marker_is_stale():
            self._marker.unlink(missing_ok=True)
        try:
            with open(self._marker, "x") as file:
                file.write(self._owner)
        except FileExistsError:
            return False
        self._marked = True
        atexit.register(self._unmark)
        threading.Thread(target=self._beat, daemon=True).start()
        return True

    def _marker_is_stale(self) -> bool:
        try:
            _, pid, _, host = self._marker.read_text().split(" ", 3)
            if host != socket.gethostname():
                return time.time() - self._marker.stat().st_mtime > 6 * _HEARTBEAT
            os.kill(int(pid), 0)  # this only asks whether the process exists
        except ProcessLookupError:
            return True
        except (OSError, ValueError):
            return False
        return int(pid) == os.getpid()

    def _beat(self) -> None:
        while not self._released.wait(_HEARTBEAT):
            with suppress(OSError):
                os.utime(self._marker)

    def _unmark(self) -> None:
        if self._marked:
            self._marked = False
            self._released.set()
            self._marker.unlink(missing_ok=True)

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self._unmark()
        os.close(self._file)
