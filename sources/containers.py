"""Opens DATA with the reader for its kind of container. Each reader is imported only if needed."""

import os
import re
from collections.abc import Callable

from distributed.shares import spread
from errors import UserError

from .base import Source
from .held_out import HeldOut
from .options import ReadOptions
from .paths import is_inside, split_archive
from .splits import check_one_split
from .tree import Names, Tree, is_table, portable

_ARCHIVE = re.compile(r"(?i:\.tar\.gz|\.tgz)$|images[-.]idx3-ubyte(\.gz)?$")
_ARRAYS = (".npy", ".npz")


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
        if is_packed(path):
            return _open_packed(path, size, need_labels, options)
        return _open_files(
            path, is_sample, need_labels, HeldOut(path, held_out), options, max_shards
        )
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _open_packed(
    path: str, size: tuple[int, int] | None, need_labels: bool | None, options: ReadOptions
) -> Source:
    if path.lower().endswith(_ARRAYS):
        from .image_arrays import ImageArray

        return ImageArray(path, need_labels, options)
    if os.path.isdir(path):
        from .image_lmdb import ImageLMDB

        return ImageLMDB(path, size)
    from .cifar_mnist import Archive

    return Archive(path, need_labels)


def _open_files(
    path: str,
    is_sample: Callable[[str], bool],
    need_labels: bool | None,
    held_out: HeldOut,
    options: ReadOptions,
    max_shards: int | None,
) -> Source | Tree:
    top, inner = split_archive(path)
    tree: Tree
    if os.path.isfile(top) and not (is_sample(top) or top.endswith((".tar", ".parquet"))):
        from .zips import Zip

        tree, base, containers = Zip(top), top, []
    else:
        tree = Tree(top)
        held_out.remove_files(tree, lambda x: is_sample(x) or x.endswith((".tar", ".parquet")))
        base, containers = tree.folder, _containers(tree, is_sample)
        containers = [containers[n] for n in spread(len(containers), max_shards or len(containers))]
    if containers and containers[0].endswith(".parquet"):
        from .parquet import Parquet

        if not options.all_splits:
            check_one_split(path, base, containers, [])
        return Parquet(tree, containers, need_labels, options)
    if containers:
        from .shards import Shards

        base = tree.location(containers[0]) if len(containers) == 1 else base
        tree = Shards(tree, containers, is_sample, options.image_column)
    if inner:
        tree.files = Names(x for x in tree.files if is_table(x) or is_inside(portable(x), inner))
        tree.path = path
    held_out.remove_members(tree, is_sample)
    if not options.all_splits:
        folders = {x[: x.rfind("/") + 1] for x in filter(is_sample, tree.files.portable())}
        check_one_split(path, base, folders, tree.files.tables())
    return tree


def _containers(tree: Tree, is_sample: Callable[[str], bool]) -> list[str]:
    """The shards, or else the parquet files, in a tree on disk. Empty if it has samples itself."""
    found = [file for file in tree.files if file.endswith((".tar", ".parquet"))]
    found = [file for file in found if file.endswith(".tar")] or found
    if not (found and any(map(is_sample, tree.files))):
        return found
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
