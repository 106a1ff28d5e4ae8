"""Keeps the files of `--val` out of the training data."""

import os
from collections.abc import Callable

from errors import UserError

from .paths import is_inside, on_disk, split_archive
from .tree import Tree, portable, walk


class HeldOut:
    """What the data at `val` shares with the data at `path`. The same dataset shares nothing."""

    def __init__(self, path: str, val: str | None, open_tree: Callable[[str], Tree]) -> None:
        self._path = path
        self._val = val or ""
        self._open_tree = open_tree
        self._theirs = on_disk(val) if val and val != "demo" else []
        self._same_files = bool(self._theirs) and (
            set(map(_inode, on_disk(path))) == set(map(_inode, self._theirs))
        )

    def remove_files(self, tree: Tree, is_sample: Callable[[str], bool]) -> None:
        """For a tree on disk: remove the files that the validation data has too."""
        if self._same_files or not self._theirs:
            return
        trees = map(self._open_tree, self._theirs)
        theirs = list(filter(os.path.exists, (x.location(file) for x in trees for file in x.files)))
        inodes = set(map(_inode, theirs))
        # A stat of each of a million files takes minutes on a network disk.
        # Without links, only a file of the same name can be the same file.
        names = {os.path.basename(os.path.realpath(file)) for file in theirs}
        all_suspect = not os.path.isdir(tree.path) or any(os.stat(x).st_nlink > 1 for x in theirs)
        links = set() if all_suspect else {x for x, entry in walk(tree.path) if entry.is_symlink()}

        def is_shared(file: str) -> bool:
            suspect = all_suspect or file in links or os.path.basename(file) in names
            return suspect and _inode(tree.location(file)) in inodes

        self._remove(tree, is_sample, is_shared)

    def remove_members(self, tree: Tree, is_sample: Callable[[str], bool]) -> None:
        """For an archive: remove the folder of it that is the validation data."""
        folder = split_archive(self._val)[1]
        if self._same_files and folder != split_archive(self._path)[1]:
            self._remove(tree, is_sample, lambda file: is_inside(portable(file), folder))

    def _remove(
        self, tree: Tree, is_sample: Callable[[str], bool], is_shared: Callable[[str], bool]
    ) -> None:
        before = sum(map(is_sample, tree.files))
        tree.keep(lambda file: not is_shared(file))
        if count := before - sum(map(is_sample, tree.files)):
            if count == before:
                raise UserError(
                    f"--val {self._val} holds all of {self._path}, so nothing is left to train on. "
                    f"Hold out only a part, or give --val {self._path} to score the training data."
                )
            files = "1 file is" if count == 1 else f"{count:,} files are"
            tree.notes.append(
                f"{self._path}: {files} left out of training, being in --val {self._val}"
            )


def _inode(path: str) -> tuple[int, int] | None:
    """What identifies a file or folder on disk, or None for a link that leads nowhere."""
    return ((stat := os.stat(path)).st_dev, stat.st_ino) if os.path.exists(path) else None
