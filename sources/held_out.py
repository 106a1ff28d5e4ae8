"""Keeps the files of `--val` out of the training data."""

import os
from collections.abc import Callable

from errors import UserError

from .tree import Names, Tree, is_table, walk


def leave_out(tree: Tree, held_out: str | None, is_sample: Callable[[str], bool]) -> None:
    """Remove from `tree` the files that are also in `held_out`, unless that is the same dataset."""
    if not held_out or held_out == "demo" or not os.path.exists(held_out):
        return
    if os.path.samefile(tree.path, held_out):
        return
    shared = _shared_files(tree.path, held_out)
    # Both sets may take their labels from one table.
    tree.files, before = Names(x for x in tree.files if x not in shared or is_table(x)), tree.files
    if count := sum(is_sample(file) for file in before if file in shared):
        if not any(map(is_sample, tree.files)):
            raise UserError(
                f"--val {held_out} holds all of {tree.path}, so nothing is left to train on. "
                f"Hold out only a part, or give --val {tree.path} to score the training data."
            )
        files = "1 file is" if count == 1 else f"{count:,} files are"
        tree.notes.append(f"{tree.path}: {files} left out of training, being in --val {held_out}")


def _shared_files(path: str, other: str) -> set[str]:
    """The names in `path` of the files that are, on disk, also files of `other`."""
    theirs = [entry.path for _, entry in walk(other)] if os.path.isdir(other) else [other]
    stats = [os.stat(file) for file in theirs if os.path.exists(file)]
    inodes = {(stat.st_dev, stat.st_ino) for stat in stats}

    def is_shared(file: str) -> bool:
        return os.path.exists(file) and ((stat := os.stat(file)).st_dev, stat.st_ino) in inodes

    if not os.path.isdir(path):
        return {os.path.basename(path)} if is_shared(path) else set()
    # A stat of each of a million files takes minutes on a network disk.
    # Without links, only a file of the same name can be the same file.
    names = {os.path.basename(os.path.realpath(file)) for file in theirs}
    hard_links = any(stat.st_nlink > 1 for stat in stats)
    return {
        name
        for name, entry in walk(path)
        if (hard_links or entry.name in names or entry.is_symlink()) and is_shared(entry.path)
    }
