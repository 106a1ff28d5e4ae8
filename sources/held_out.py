"""Keeps the files of `--val` out of the training data."""

import os
from collections.abc import Callable
from contextlib import suppress

from errors import UserError

from .tree import Names, Tree, walk


def leave_out(tree: Tree, held_out: str | None, is_sample: Callable[[str], bool]) -> None:
    """Take from `tree` every file that `held_out` has too, as if it had never been there. DATA itself is allowed."""
    if (
        not held_out
        or held_out == "demo"
        or not os.path.exists(held_out)
        or os.path.samefile(tree.path, held_out)
    ):
        return
    try:
        shared = _shared(tree.path, held_out)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    # Both sets may use one dataset.json.
    kept = [
        file
        for file in tree.files
        if file not in shared or os.path.basename(file) == "dataset.json"
    ]
    count = sum(map(is_sample, tree.files)) - sum(map(is_sample, kept))
    if count and not any(map(is_sample, kept)):
        raise UserError(
            f"--val {held_out} holds all of {tree.path}, so nothing is left to train on. "
            f"Hold out only a part, or give --val {tree.path} to score the training data."
        )
    tree.files = Names(kept)
    if count:
        files = "1 file is" if count == 1 else f"{count:,} files are"
        tree.notes.append(
            f"{tree.path}: {files} left out of training, since --val {held_out} has the same"
        )


def _shared(path: str, other: str) -> set[str]:
    """The names in `path` of the files on disk that `other` has too."""
    ids, names, hard_links = set(), set(), False
    for file in [entry.path for _, entry in walk(other)] if os.path.isdir(other) else [other]:
        with suppress(OSError):  # a link that leads nowhere
            stat = os.stat(file)
            ids.add((stat.st_dev, stat.st_ino))
            names.add(os.path.basename(os.path.realpath(file)))
            hard_links |= stat.st_nlink > 1

    def is_shared(file: str) -> bool:
        with suppress(OSError):
            return ((stat := os.stat(file)).st_dev, stat.st_ino) in ids
        return False

    if not os.path.isdir(path):
        return {os.path.basename(path)} if is_shared(path) else set()
    # Asking about each of a million files would take minutes on a network disk.
    suspects = (x for x in walk(path) if hard_links or x[1].name in names or x[1].is_symlink())
    return {name for name, entry in suspects if is_shared(entry.path)}
