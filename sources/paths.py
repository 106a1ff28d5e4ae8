"""Finds the files that DATA names. It may be a glob, a brace pattern or a folder in an archive."""

import fnmatch
import glob
import os
import posixpath
import re

from errors import UserError

_MAX_PATHS = 100_000  # from one brace pattern
_BRACES = re.compile(r"\{(?:([0-9]{1,20})\.\.([0-9]{1,20})|([^{}]*,[^{}]*))\}")


def split_archive(path: str) -> tuple[str, str]:
    """`data.zip/train` as ("data.zip", "train/"). Any other path is (path, "")."""
    match = re.fullmatch(r"(.*?\.(?:zip|tar))/(.*?)/*", path, re.IGNORECASE | re.DOTALL)
    if match and os.path.isfile(match[1]):
        return match[1], match[2] and f"{match[2]}/"
    return path, ""


def is_inside(member: str, folder: str) -> bool:
    """Whether an archive's member is below `folder`, which may hold wildcards."""
    return member.startswith(folder) or fnmatch.fnmatchcase(member, f"{folder}*")


def expand(path: str) -> list[str]:
    """The paths that a pattern stands for, which need not exist. An existing path is no pattern."""
    if os.path.lexists(path):
        return [path]
    patterns = [path]
    while match := _BRACES.search(patterns[0]):
        first, last, words = match.groups()
        choices = words.split(",") if words else range(int(first), int(last) + 1)
        if not choices or len(patterns) * len(choices[: _MAX_PATHS + 1]) > _MAX_PATHS:
            raise UserError(f"{path} must stand for 1 to {_MAX_PATHS:,} files. Check its numbers.")
        texts = [str(choice).zfill(len(first or "")) for choice in choices]
        patterns = [x.replace(match[0], text, 1) for x in patterns for text in texts]
    return [found for x in patterns for found in sorted(glob.glob(x, recursive=True)) or [x]]


def on_disk(path: str) -> list[str]:
    """The existing files and folders that DATA is read from."""
    return list(filter(os.path.exists, expand(split_archive(path)[0])))


def input_files(*paths: str | None) -> list[str]:
    """The files and folders behind a command's inputs, which may be patterns or absent."""
    return [file for path in paths if path and path != "demo" for file in on_disk(path)]


def common_folder(names: list[str]) -> str:
    """The deepest folder that holds all of `names`, with its slash, or ""."""
    folder, slash, _ = posixpath.commonprefix(names).rpartition("/")
    return folder + slash
