"""Opens DATA with the reader for its kind of container. Each reader is imported only if needed."""

import os
import re
from collections.abc import Callable

from distributed.shares import spread
from errors import UserError

from .base import Source
from .held_out import HeldOut
from .metadata import LISTS, Metadata
from .options import ReadOptions
from .paths import is_inside, split_archive
from .splits import has_splits, in_split
from .tree import Names, Tree, portable

_ARCHIVE = re.compile(r"(?i:\.tar\.gz|\.tgz)$|images[-.]idx3-ubyte(\.gz)?$")
_ARRAYS = (".npy", ".npz")
_CONTAINERS = ((".tar",), (".parquet",), (".arrow",), (".zip",), (".npz",))  # by priority


def is_packed(path: str) -> bool:
    """Whether `path` is an LMDB, an array file, or the CIFAR-10 or MNIST download."""
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, "data.mdb"))
    return os.path.isfile(path) and (bool(_ARCHIVE.search(path)) or path.lower().endswith(_ARRAYS))


def open_data(
    path: str,
    size: tuple[int, int] | None,
    is_sample: Callable[[str], bool],
    need_labels: bool | None,
    held_out: str | None,
    options: ReadOptions,
    max_shards: int | None = None,
) -> Source | Tree:
    """A `Source` for a container of single images, or else the `Tree` of the files at `path`.

    `is_sample` tells images or videos from other files. For a quick look at the data, `max_shards`
    opens only that many shards or parquet files. See `dataset.Pictures` for the rest.
    """
    try:
        if is_packed(path) and not path.lower().endswith(_ARRAYS):
            return _open_fixed(path, size, need_labels, options)
        return _open(path, is_sample, need_labels, held_out, options, max_shards)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _open_fixed(
    path: str, size: tuple[int, int] | None, need_labels: bool | None, options: ReadOptions
) -> Source:
    """These have no columns to choose among."""
    from .cifar_mnist import Archive
    from .image_lmdb import ImageLMDB

    if options.split:
        raise UserError(f"{path} has no split `{options.split}`. Drop the flag.")
    source = ImageLMDB(path, size) if os.path.isdir(path) else Archive(path, need_labels)
    if options.source_column == "none" or not (options.source_column or options.pairs):
        source.sources = None
    elif options.source_column and not (source.sources and options.source_column == "source"):
        raise UserError(f"--source_column {options.source_column}: {path} has no such column.")
    return source


def open_tree(path: str, is_sample: Callable[[str], bool]) -> Tree:
    """The files on disk at `path`. If it is a table of paths, they are the files that it names."""
    tree = Tree(path)
    if not os.path.isfile(path):
        return tree
    is_list = path.lower().endswith(LISTS)
    if path.endswith(".parquet"):
        from .arrow import image_columns

        is_list = not image_columns(path)
    if is_list:
        tree.tables = {os.path.basename(path): tree}
        metadata = Metadata(tree, is_sample)
        files = [
            row[x] for row in metadata.rows.values() for x in metadata.path_columns if row.get(x)
        ]
        tree.list_files(files)
        tree.tables = {os.path.basename(path): tree}
        if files and not os.path.exists(tree.location(files[0])) and os.path.exists(files[0]):
            tree.folder = ""  # its paths begin at the working folder
            tree.tables = dict.fromkeys(tree.tables, Tree(path))
    return tree


def _open(
    path: str,
    is_sample: Callable[[str], bool],
    need_labels: bool | None,
    val: str | None,
    options: ReadOptions,
    max_shards: int | None,
) -> Source | Tree:
    top, inner = split_archive(path)
    tree = open_tree(top, is_sample)
    held_out = HeldOut(path, val, lambda other: open_tree(other, is_sample))
    held_out.remove_files(tree, lambda x: is_sample(x) or x.endswith(sum(_CONTAINERS, ())))
    containers = _containers(tree, is_sample)
    if chosen := in_split(path, containers, options):
        containers = [file for file in containers if file in chosen]
        tree.in_split = True
    containers = [containers[n] for n in spread(len(containers), max_shards or len(containers))]

    if containers and containers[0].lower().endswith((".parquet", ".arrow", *_ARRAYS)):
        from .arrow import ArrowTable
        from .image_arrays import ImageArrays

        kind = ImageArrays if containers[0].lower().endswith(_ARRAYS) else ArrowTable
        table = kind(tree, containers)
        table.choose(need_labels, options)
        return table
    if containers:
        from .archives import Archives

        tree = Archives(tree, containers)
    if inner:
        tree.keep(lambda file: is_inside(file, inner))
        tree.path = path
    held_out.remove_members(tree, is_sample)
    names = tree.files.portable()
    folders = (
        Names(filter(is_sample, names)).folders if has_splits(names.folders) else names.folders
    )
    if chosen := in_split(path, folders, options):
        tree.keep(lambda file: (name := portable(file))[: name.rfind("/") + 1] in chosen)
        tree.in_split = True
    return tree


def _containers(tree: Tree, is_sample: Callable[[str], bool]) -> list[str]:
    """The files in a tree on disk that hold its samples. Empty if it has samples itself."""
    if os.path.isfile(tree.path) and not (tree.tables or is_sample(tree.path)):
        return list(tree.files)  # of any name, so that the message can say what is wrong with it
    others = [file for file in tree.files if not is_sample(file)]
    kinds = _CONTAINERS if os.path.isdir(tree.path) else (*_CONTAINERS, _ARRAYS)
    by_kind = ([x for x in others if x.endswith(kind)] for kind in kinds)
    found = next(filter(None, by_kind), [])
    # `datasets` keeps the results of its `map` beside a saved table.
    found = [x for x in found if not re.search(r"(^|/)cache-\w+\.arrow$", x)]
    if not found or len(others) == len(tree.files):
        return found
    if found[0].endswith((".zip", ".npz")):  # such as the download beside its unpacked files
        return []
    # Loose samples are the data, unless they are a few previews beside far larger containers.
    rest = sum(map(tree.size, found)) / 2 - 2**20
    for file in filter(is_sample, tree.files):
        if (rest := rest - tree.size(file)) < 0:
            return []
    pattern = os.path.join(
        tree.folder, os.path.dirname(found[0]), "*" + os.path.splitext(found[0])[1]
    )
    raise UserError(
        f"{tree.path} holds both {file} and {found[0]}. To read files like the latter, give "
        f"'{pattern}'. To read files like the former, move the latter away."
    )
