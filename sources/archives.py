"""`Archives`: the files in zips or tars, such as WebDataset shards, as one tree."""

import bisect
import functools
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import IO, NamedTuple

import numpy as np

import distributed as dist
from cli.console import progress_bar, with_progress
from errors import UserError
from model.spec import JsonObject

from . import tars, zips
from .disk_cache import cached_value, make_room
from .tree import Names, Tree, attach_sidecars, is_sidecar, portable, stem_of

_MAX_MEMBERS = 5_000_000  # in one archive
_FIELD = re.compile(r"((?:.*/)?[^./]*)\.([a-zA-Z][^/]*\.[^/]*)", re.DOTALL)  # 0001.mask.png


def _format(path: str) -> ModuleType:
    return tars if path.endswith(".tar") else zips


class _Index(NamedTuple):
    fields: list[str]
    tails: np.ndarray  # the length of what follows each file's key
    numbers: np.ndarray  # those that open each file and each of its sidecars


class Archives(Tree):
    """The members of the `archives` in `disk`, named like `train-000.tar/0001.jpg`.

    The members of a single archive keep their own names. The index is held in arrays: a ZipFile
    takes 0.6 kB for each member, in every worker.
    """

    def __init__(self, disk: Tree, archives: list[str]) -> None:
        self.path = disk.path
        self.notes = disk.notes
        self.in_split = disk.in_split
        self._paths = list(map(disk.location, archives))
        make_room(self._paths)
        indexes: dict[int, _Index] = {}
        names = [Names(())] * len(archives)
        # Each rank starts at another archive, so ranks that share a cache also share the work.
        start = len(archives) * dist.get_rank() // dist.get_world_size()
        with progress_bar(len(archives), "file", aside="indexing") as bar:
            for n in with_progress([*range(start, len(archives)), *range(start)], bar):
                path = self._paths[n]
                index = cached_value(path, "index", functools.partial(_index, path))
                prefix = f"{portable(archives[n])}/" if len(archives) > 1 else ""
                names[n] = Names(map(prefix.__add__, index["files"]))
                dtype = np.min_scalar_type(max([0, *index["numbers"]]))
                shape = len(names[n]), 1 + len(index["fields"]), index["width"]
                tails = np.array(index["tails"], np.uint16)
                numbers = np.array(index["numbers"], dtype).reshape(shape)
                indexes[n] = _Index(index["fields"], tails, numbers)
                self.has_fields |= len(tails) > 0
                self.notes += [f"{path} {note}" for note in index["notes"]]
        self._indexes = [indexes[n] for n in range(len(archives))]
        self._starts = list(itertools.accumulate(map(len, names), initial=0))
        self._set_names(Names(itertools.chain.from_iterable(names)))
        self.tables |= disk.tables

    def _place(self, index: int) -> tuple[int, int]:
        """A file's archive, and its number in that archive."""
        if index < 0:
            raise FileNotFoundError(2, "no such file")
        archive = bisect.bisect(self._starts, index) - 1
        return archive, index - self._starts[archive]

    def size(self, file: str) -> int:
        archive, number = self._place(self._find(file))
        return int(self._indexes[archive].numbers[number, 0, 0])

    def sizes(self, files: Sequence[str]) -> np.ndarray:
        if files is not self._names:
            return super().sizes(files)
        return np.concatenate([index.numbers[:, 0, 0] for index in self._indexes])

    def stream(self, file: str) -> IO[bytes]:
        archive, number = self._place(self._find(file))
        path = self._paths[archive]
        numbers = self._indexes[archive].numbers
        return _format(path).open_member(path, numbers[number, 0].tolist())

    def key(self, file: str) -> str:
        archive, number = self._place(self._find(file))
        tails = self._indexes[archive].tails
        return file[: len(file) - int(tails[number])] if len(tails) else stem_of(file)

    @functools.cached_property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(field for index in self._indexes for field in index.fields))

    def _read_sidecar(self, index: int, field: str, limit: int) -> bytes | None:
        archive, number = self._place(index)
        path = self._paths[archive]
        fields, _, numbers = self._indexes[archive]
        own = numbers[number, 1 + fields.index(field)].tolist() if field in fields else []
        return _format(path).read_member(path, own, limit) if any(own) else None

    def column(self, name: str, files: Sequence[str]) -> list[object]:
        @functools.cache
        def of_archive(archive: int) -> list[object]:
            members = range(*self._starts[archive : archive + 2])
            with dist.extra_time():
                values = cached_value(
                    self._paths[archive],
                    f"column {name}",
                    lambda: [self._row(index, name).get(name) for index in members],
                )
            return [sys.intern(x) if type(x) is str else x for x in values]  # one copy of a label

        if files is self._names:
            return [value for archive in range(len(self._paths)) for value in of_archive(archive)]
        places = (self._place(index) if index >= 0 else None for index in map(self._find, files))
        return [place and of_archive(place[0])[place[1]] for place in places]


def _shard_keys(names: list[str]) -> Callable[[str], str]:
    """In WebDataset, `0001.jpg` and `0001.mask.png` are fields of the sample `0001`.

    Other dots are part of a name: that of `shop.item_7.png`, or of one with its own sidecar.
    """
    dotted = (_FIELD.fullmatch(name) for name in names if name.count(".") > 1)
    if not (matches := [x for x in dotted if x and not is_sidecar(x[0])]):
        return stem_of
    stems = set(map(stem_of, names))
    described = {stem_of(name) for name in names if is_sidecar(name)}
    is_series = len({x[2] for x in matches}) > len({x[1] for x in matches})
    keys = {}
    for name, key, field in ((x[0], x[1], x[2]) for x in matches):
        is_numbered = is_series and any(map(str.isdigit, stem_of(field)))
        if key in stems or not (is_numbered or stem_of(name) in described):
            keys[name] = key
    return lambda name: keys.get(name) or stem_of(name)


def _index(path: str) -> JsonObject:
    """What `Archives` keeps of one archive, as plain values."""
    members: dict[str, list[int]] = {}
    repeated = ""
    is_tar = _format(path) is tars
    try:
        for name, numbers in _format(path).members(path):
            repeated = name if name in members else repeated
            members[name] = numbers
            if repeated and is_tar:
                raise ValueError(f"it has two files named {name}. Pack it again")
            if len(members) > _MAX_MEMBERS:
                raise ValueError(f"it is over the limit of {_MAX_MEMBERS:,} files. Split it")
    except ValueError as error:
        raise UserError(f"cannot read {path}: {error}.") from error
    names = sorted(members, key=lambda name: name.replace("/", "\0"))  # they are portable
    key_of = _shard_keys(names) if is_tar else stem_of
    files, sidecars = attach_sidecars(names, key_of)
    keys = list(map(key_of, files)) if is_tar else files
    has_fields = len(set(keys)) < len(keys)
    members[""] = [0] * len(next(iter(members.values()), [0]))
    note = f"has several files under one name ({repeated}), and only the last is read"
    return {
        "files": files,
        "fields": list(sidecars),
        "tails": [len(file) - len(key) for file, key in zip(files, keys)] if has_fields else [],
        "numbers": [x for row in zip(files, *sidecars.values()) for n in row for x in members[n]],
        "width": len(members[""]),
        "notes": [f"{note}. Pack it again with a name for each."] if repeated else [],
    }
