"""Writes a command's output: checks the path, resumes partial work, and moves it into place.

Work in progress lives in `OUT.partial/`, which one job holds at a time (docs/outputs.md).
"""

import hashlib
import io
import itertools
import os
import re
import shutil
from argparse import ArgumentParser
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

import distributed as dist
from distributed.checkpoint import DamagedCheckpointError, discard, staged
from errors import UserError, as_write_error

from .code import SourceFiles, library_files
from .console import notice, with_progress
from .lock import Lock

Paths = Sequence[str | os.PathLike[str]]

_LOCK = "lockstep.lock"
_SAMPLE = re.compile(r"^(seed)?\d{5}|\.(png|jpe?g|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)
_LAUNCH_FLAGS = "out name overwrite batch workers n_worker device timeout n_gpu dist_url local_rank"


def add_flag(parser: ArgumentParser) -> None:
    parser.add_argument_group("existing files").add_argument(
        "--overwrite", action="store_true", help="replace what is at the output path, except inputs"
    )


def job_flags(flags: Mapping[str, object]) -> dict[str, object]:
    """The flags that decide what a command computes, and not just how fast."""
    return {k: x for k, x in sorted(flags.items()) if k not in _LAUNCH_FLAGS.split()}


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lockstep")
    return Path(os.environ.get("LOCKSTEP_CACHE") or home).expanduser()


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _files(path: Path) -> Iterator[Path]:
    """`path` itself, or every file below it."""
    if not path.is_dir():
        return iter([path])
    return (
        Path(folder, name) for folder, _, names in with_progress(os.walk(path)) for name in names
    )


def _stamps(paths: Iterable[str | os.PathLike[str]]) -> set[str]:
    """A hash for each file in `paths`, which changes when the file is edited or replaced."""
    stamps = set()
    for file in (file for path in paths for file in _files(Path(path))):
        with suppress(OSError):
            stat = file.stat()
            stamps.add(_hash((file.name, stat.st_size, stat.st_mtime_ns)))
    return stamps


def _is_among(path: Path, stamps: set[str]) -> bool:
    """Whether `path` holds files, and all of them have one of these stamps."""
    known = (_stamps([file]) & stamps for file in _files(path))
    return bool(next(known, None)) and all(known)


class Pieces:
    """The finished parts of a long job. Each rank writes its own, to its own disk if need be."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        for unfinished in folder.glob(".*"):
            discard(unfinished)
        # What earlier runs finished, on any rank's disk.
        self.names = set(itertools.chain(*dist.all_gather(self._own())))

    def _own(self) -> list[str]:
        return sorted(name for name in os.listdir(self.folder) if not name.startswith("."))

    @property
    def done(self) -> set[int]:
        """The numbers that earlier runs gave to `save`."""
        return {int(Path(name).stem) for name in self.names}

    def save(self, number: int, value: object) -> None:
        """`value` is made of tensors and plain Python values."""
        torch.save(value, data := io.BytesIO())
        with staged(self.folder / f"{number:012d}.pt") as file:
            file.write_bytes(data.getbuffer())

    def clear(self) -> None:
        """Give up the work so far, so that a failing command leaves nothing behind."""
        discard(self.folder)

    def collect(self) -> list[str]:
        """Copy to rank 0's disk the pieces that only other ranks have, and return all names."""
        ranks = dist.all_gather(self._own())
        owners = {name: rank for rank, names in reversed([*enumerate(ranks)]) for name in names}
        chunks = self._chunks([x for x, rank in owners.items() if 0 < rank == dist.get_rank()])
        incoming = self.folder / ".incoming"
        while sent := [*itertools.chain(*dist.all_gather([*itertools.islice(chunks, 32)]))]:
            for name, chunk in sent if dist.is_primary() else ():
                (incoming / name).parent.mkdir(parents=True, exist_ok=True)
                with open(incoming / name, "ab") as file:
                    file.write(chunk)
        for piece in list(incoming.glob("*")) if dist.is_primary() else ():
            discard(self.folder / piece.name)  # a network file system may have shown it late
            piece.rename(self.folder / piece.name)
        if dist.is_primary():
            discard(incoming)
        return sorted(owners)

    def _chunks(self, names: list[str]) -> Iterator[tuple[Path, bytes]]:
        for path in (file for name in names for file in _files(self.folder / name)):
            with open(path, "rb") as file:
                while chunk := file.read(2**20):
                    yield path.relative_to(self.folder), chunk

    def load(self) -> Iterator[Any]:
        """All ranks call this. Rank 0 gets every saved value in order, and the others get none."""
        files = [self.folder / name for name in self.collect() if dist.is_primary()]
        size = sum(file.stat().st_size for file in files)
        return self._values(files, keep=shutil.disk_usage(self.folder).free > 2 * size)

    def _values(self, files: list[Path], keep: bool) -> Iterator[Any]:
        for file in with_progress(files):
            try:
                yield dist.load_checkpoint(file)
            except DamagedCheckpointError as error:  # as after a power cut
                file.unlink()
                raise UserError(f"{error}. Run the command again to redo that piece.") from error
            if not keep:  # make room for the output
                file.unlink()


@contextmanager
def _holding(folder: Path, own: Path) -> Iterator[None]:
    """Lock `folder`. Afterwards delete this job's subfolder `own`, unless it has work to resume."""
    with Lock(folder / _LOCK, "Wait for it, or give another output path."):
        for other in set(folder.glob("job-*")) - {own}:
            notice(
                f"{folder} is from another command, or its inputs or code changed. Starting over."
            )
            discard(other)
        try:
            yield
            discard(own)
        finally:
            if not any(own.glob("pieces/[!.]*")):
                discard(own)
                (folder / _LOCK).unlink(missing_ok=True)


@contextmanager
def resumable(folder: Path, job: object, inputs: Paths = ()) -> Iterator[Pieces]:
    """Pieces that stay in `folder` until the block succeeds. All ranks enter it.

    They are reused only while `repr(job)`, the files in `inputs` and the code stay the same.
    """
    stamps = None
    if dist.is_primary():
        stamps = sorted(_stamps([*inputs, *library_files(), *SourceFiles().paths.values()]))
    own = folder / f"job-{dist.broadcast(_hash((job, stamps)))}"
    try:
        with as_write_error(folder), _holding(folder, own) if dist.is_primary() else nullcontext():
            dist.synchronize()
            pieces = Pieces(own / "pieces")
            if pieces.names:
                notice(f"Resuming: {folder} holds {len(pieces.names):,} finished pieces.")
            yield pieces
            dist.synchronize()
            if not (folder / _LOCK).exists():  # this rank has a disk of its own
                for stale in folder.glob("job-*"):
                    shutil.rmtree(stale, ignore_errors=True)
            dist.synchronize()
    finally:
        with suppress(OSError):
            folder.rmdir()


def check_apart(out: str | os.PathLike[str], inputs: Paths) -> None:
    """Refuse an output that is one of `inputs`, or lies inside one."""
    real = Path(os.path.realpath(out))
    existing = [path for path in (real, *real.parents) if os.path.exists(path)]
    for source in filter(os.path.exists, inputs):
        if any(path.samefile(source) for path in existing):
            raise UserError(
                f"{out} would be written into the input, {source}. Choose a place outside it."
            )


class Output(NamedTuple):
    path: Path  # where to write the file or the folder
    pieces: Pieces


@contextmanager
def writing(
    path: str | os.PathLike[str],
    inputs: Paths = (),
    overwrite: bool = False,
    replace: bool = True,
    names: Collection[str] | None = None,
    job: object = None,
    shared: bool = False,
    flag: str = "",
) -> Iterator[Output]:
    """Yields a temporary path, which becomes `path` if the block succeeds. All ranks enter it.

    By default the output is one file, which rank 0 writes. With `names` it is a folder of those
    entries, which any rank writes atomically and which count as pieces. With empty `names` it is
    a folder that rank 0 fills. A `shared` folder may hold other images too.

    Only Lockstep's own earlier output is replaced, and without `replace` not even that.
    `overwrite` replaces anything but `inputs`. `job` says what is computed, as in `resumable`.
    `flag` is the flag that gave `path`, for messages.
    """
    target = Path(os.path.realpath(path))
    folder = Path(f"{target}.partial")
    if target.is_dir() and (target.is_mount() or not os.access(target.parent, os.W_OK)):
        folder = target / ".partial"
    if not (os.path.isabs(path) or os.path.islink(path)):
        folder = Path(os.path.relpath(folder))  # shorter in messages
    rules = _Rules(Path(path), inputs, overwrite, replace or folder.exists(), shared, flag)
    with as_write_error(path):
        if dist.is_primary():
            rules.replaced(names)
            if target.is_dir() and not os.access(target, os.W_OK):
                raise UserError(f"cannot write {path}: Permission denied")
            folder.mkdir(parents=True, exist_ok=True)
    with resumable(folder, job, inputs if job else ()) as pieces, as_write_error(path):
        scratch = pieces.folder.parent / "output"
        # A job that is resumed may have been stopped just after it published its output.
        rules = rules._replace(replace=replace or bool(pieces.names))
        if dist.is_primary():
            if not rules.replace:
                rules.replaced(names)
            discard(scratch)
            (scratch / "old").mkdir(parents=True)
            (scratch / "new").mkdir()
        new = pieces.folder if names else scratch / "new" / Path(path).absolute().name
        yield Output(new, pieces)
        if names:
            pieces.collect()
        if dist.is_primary():
            old = rules.replaced(None if names is None else {*names, *os.listdir(new)})
            rules.record(new)
            _publish(new, target, old, scratch / "old")


class _Rules(NamedTuple):
    """What may be replaced at `path`."""

    path: Path
    inputs: Paths
    overwrite: bool
    replace: bool
    shared: bool
    flag: str

    @property
    def _record(self) -> Path:
        """A file with the stamps of what Lockstep wrote at `path`."""
        return cache_folder() / "written" / _hash(os.path.realpath(self.path))

    def _recorded(self) -> set[str]:
        with suppress(OSError):
            return set(self._record.read_text().split())
        return set()

    def record(self, new: Path) -> None:
        kept = self._recorded() & _stamps([self.path])
        with suppress(OSError), staged(self._record) as file:
            file.write_text("\n".join(kept | _stamps([new])))

    def replaced(self, names: Collection[str] | None) -> list[Path]:
        """The files that the new output takes the place of. Raises if one of them must stay."""
        path = self.path
        ours = self._recorded()
        check_apart(path, self.inputs)
        if not path.exists():
            return []
        if path.is_dir() == (names is None) or not (path.is_dir() or path.is_file()):
            kind = "a file" if names is None else "a folder"
            raise UserError(f"{path} exists, and is not {kind}. Choose another name.")
        entries = [path] if names is None else sorted(path.glob("[!.]*"))
        if entries and not (self.replace or self.overwrite):
            subject = f"{self.flag} {path}".strip()
            raise UserError(f"{subject} exists already. Choose another name, or add --overwrite.")

        wanted = {path.name} if names is None else set(names)
        stems = {Path(name).stem for name in wanted}
        old = []
        for entry in entries:
            is_ours = _is_among(entry, ours)
            if entry.name in wanted:
                if not (is_ours or self.overwrite):
                    raise UserError(
                        f"{entry} exists, and is not an earlier output of Lockstep's. "
                        "Choose another name, or add --overwrite to replace it."
                    )
                old.append(entry)
            elif self.shared:
                continue
            elif is_ours and (self.overwrite or entry.stem in stems):
                old.append(entry)
            elif _SAMPLE.search(entry.name) and entry.stem not in stems:
                cure = "Give an empty folder"
                if is_ours:
                    cure += ", or add --overwrite"
                raise UserError(f"{path} already holds other images, such as {entry.name}. {cure}.")
        doomed = {os.path.realpath(entry) for entry in old}
        for source in self.inputs:
            real = Path(os.path.realpath(source))
            if doomed.intersection(map(str, (real, *real.parents))):
                raise UserError(f"{path} would replace the input, {source}. Choose another name.")
        return old


def _publish(new: Path, target: Path, old: list[Path], trash: Path) -> None:
    """Move `new` to `target`. At no time does `target` mix old samples with new ones."""
    if new.is_file() or not target.exists():
        os.replace(new, target)
    elif len(old) == len(os.listdir(target)) and target != Path.cwd():
        shutil.copymode(target, new)
        target.rename(trash / "folder")
        new.rename(target)
    else:  # it holds other files, which stay
        for entry in with_progress(old):
            entry.rename(trash / entry.name)
        for entry in with_progress(list(new.iterdir())):
            entry.rename(target / entry.name)
