"""Recognises the folders and files that are splits or shards of a dataset, and so not classes."""

import os
import re
from collections.abc import Collection

from cli.console import some
from errors import UserError

from .paths import common_folder

# As a word of its own: train, train2017, seg_test, validation-00000-of-00004.parquet.
_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test|eval)(?:ing|id|idation)?(?![a-z])", re.I)
# shard_3 or part-1, or a number that is padded to four digits or more, such as 00000.
_SHARD = re.compile(
    r"(shard|part|chunk|batch|split|fold|data|images?|train|val|test)[-_. ]?[0-9]+([-_].*)?"
    r"|(.*[-_.])?0[0-9]{3,}",
    re.IGNORECASE,
)


def _splits(names: Collection[str]) -> dict[str, re.Match[str]]:
    """An example of each split, if most of `names` belong to one and there are several."""
    matches = list(filter(None, map(_SPLIT.search, sorted(names, reverse=True))))
    found = {match[1].lower(): match for match in matches}
    return found if len(found) > 1 and len(matches) > len(names) / 2 else {}


def are_classes(folders: Collection[str]) -> bool:
    """Whether these sibling folders can be classes."""
    one_form = len({re.sub("[0-9]+", "", name) for name in folders}) == 1
    return not (_splits(folders) or (one_form and _SHARD.fullmatch(min(folders))))


def check_one_split(path: str, base: str, places: Collection[str], tables: Collection[str]) -> None:
    """Refuse data with several splits. `places` are its folders, shards or parquet files.

    Their names, and those of the metadata `tables`, are relative to `base`.
    """
    root = common_folder(list(places))
    splits = _splits([place[len(root) :] for place in places])
    if not splits:
        return
    match = splits.get("train") or splits[min(splits)]
    depth = match.string.count("/", 0, match.start())
    name = match.string.split("/")[depth]
    if name.endswith((".tar", ".parquet")):
        name = re.sub("[0-9]+", "*", name)
    one = root + "*/" * depth + name
    above = [table for table in tables if "/" not in table[len(root) :]]
    one = "{" + ",".join([one, *above]) + "}" if above and os.path.isdir(base) else one
    raise UserError(
        f"{path} holds several splits ({some(sorted(splits))}). Give one of them, as in "
        f"'{os.path.join(base, one)}', or add --all_splits to read them together."
    )
