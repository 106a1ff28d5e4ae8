"""Reads and writes the LMDBs of images and of codes. The key `length` counts their rows."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from errors import UserError
from model.spec import JsonObject

FORMAT = 1
_LSUN_KEY = re.compile(rb"[0-9a-f]{32,}(\.\w+)?")  # a hash of the image

# lmdb refuses to open a path twice in one process, even after a fork. So readers share handles.
_handles: dict[tuple[int, int], lmdb.Environment] = {}


def _close_handles() -> None:
    while _handles:
        _handles.popitem()[1].close()


os.register_at_fork(after_in_child=_close_handles)


def is_lmdb(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "data.mdb"))


class Reader:
    """An open LMDB. It holds no handle of its own, so it can be pickled for loader workers."""

    def __init__(self, path: str, writer: str, newest: int = FORMAT) -> None:
        self.path = path
        rebuild = f"Build it again with {writer}."
        try:
            stat = os.stat(os.path.join(path, "data.mdb"))
            self._file = (stat.st_dev, stat.st_ino)
            handle = self._handle()
            if stat.st_size < (handle.info()["last_pgno"] + 1) * handle.stat()["psize"]:
                # Reading past the end would be a SIGBUS.
                raise UserError(f"{path} is cut short. Copy it again. Or: {rebuild}")
            length = self.get("length")
            self.meta: JsonObject = json.loads(self.get("meta") or b"{}")
            if length is None and _LSUN_KEY.fullmatch(self.key_from(b"") or b""):
                raise UserError(
                    f"{path} is one of LSUN's LMDBs, which are not read. Export its images to a "
                    "folder with LSUN's data.py, and give that folder."
                )
            if length is None:
                raise UserError(f"{path} is incomplete: it has no `length` key. {rebuild}")
            self.length = int(length)
        except (lmdb.Error, OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read as an LMDB ({error}). {rebuild}") from error
        if self.length < 1:
            raise UserError(f"{path} has no rows. {rebuild}")
        if self.meta.get("format", newest) > newest:
            raise UserError(
                f"{path} was written by a newer Lockstep, in format {self.meta['format']}. "
                "Update this one."
            )

    def _handle(self) -> lmdb.Environment:
        if self._file not in _handles:
            _handles[self._file] = lmdb.open(self.path, readonly=True, lock=False, readahead=False)
        return _handles[self._file]

    def get(self, key: str) -> bytes | None:
        try:
            with self._handle().begin() as transaction:
                return transaction.get(key.encode())
        except lmdb.Error as error:
            raise ValueError(str(error)) from error

    def key_from(self, key: bytes) -> bytes | None:
        """The first key that is not below `key`."""
        with self._handle().begin() as transaction:
            cursor = transaction.cursor()
            return cursor.key() if cursor.set_range(key) else None


class Writer:
    def __init__(self, handle: lmdb.Environment) -> None:
        self._handle = handle
        self._pending: list[tuple[bytes, bytes]] = []
        self._bytes = 0
        self.length = 0

    def add_row(self, entries: dict[str, bytes]) -> None:
        self.length += 1
        self._pending += [(key.encode(), value) for key, value in entries.items()]
        self._bytes += sum(map(len, entries.values()))
        if self._bytes > 2**24:
            self._commit()

    def _commit(self) -> None:
        while self._pending:
            try:
                with self._handle.begin(write=True) as transaction:
                    transaction.cursor().putmulti(self._pending)
                self._pending = []
                self._bytes = 0
            except lmdb.MapFullError:
                # Starting with a huge map fails under limits on file size or address space.
                self._handle.set_mapsize(2 * self._handle.info()["map_size"])

    def finish(self, meta: JsonObject) -> None:
        self._pending += [
            (b"meta", json.dumps({"format": FORMAT, **meta}).encode()),
            (b"length", b"%d" % self.length),
        ]
        self._commit()
        self._handle.sync(True)


@contextmanager
def writing(path: str | Path, flag: str, meta: JsonObject) -> Iterator[Writer]:
    """Build a new LMDB in the folder `path`. `flag` is for the error message."""
    try:
        with lmdb.open(str(path), map_size=2**20, lock=False, sync=False) as handle:
            writer = Writer(handle)
            yield writer
            writer.finish(meta)
    except lmdb.Error as error:
        raise UserError(f"cannot write {flag} {path}: {error}") from error
