"""Chooses among a dataset's splits, and tells split and shard folders from classes."""

import re
from collections.abc import Collection

from cli.console import some
from errors import UserError

from .options import ReadOptions
from .paths import common_folder

# As a word of its own: train, train2017, seg_test, validation-00000-of-00004.parquet.
_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test|eval)(?:ing|id|idation)?(?![a-z])", re.I)
# shard_3 or part-1, or a number that is padded to four digits or more, such as 00000.
_SHARD = re.compile(
    r"(shard|part|chunk|batch|split|fold|data|images?|train|val|test)[-_. ]?[0-9]+([-_].*)?"
    r"|(.*[-_.])?0[0-9]{3,}",
    re.IGNORECASE,
)


def _split_of(place: str) -> str:
    return match[1].lower() if (match := _SPLIT.search(place)) else ""


def has_splits(places: Collection[str]) -> bool:
    return any(map(_split_of, places))


def _splits(places: Collection[str]) -> set[str]:
    """Their splits, if most of `places` belong to one and there are several."""
    found = list(filter(None, map(_split_of, places)))
    return set(found) if len(set(found)) > 1 and len(found) > len(places) / 2 else set()


def are_classes(folders: Collection[str]) -> bool:
    """Whether these sibling folders can be classes."""
    one_form = len({re.sub("[0-9]+", "", name) for name in folders}) == 1
    return not (_splits(folders) or (one_form and _SHARD.fullmatch(min(folders))))


def in_split(
    path: str, places: Collection[str], options: ReadOptions, is_column: bool = False
) -> set[str] | None:
    """Those of `places` that --split chooses, or None if they do not name splits.

    `places` are folders, container files, or the values of a column. Several splits are refused
    unless a flag says which to read.
    """
    start = 0 if is_column else len(common_folder(list(places)))
    splits = set(places) if is_column else _splits([place[start:] for place in places])
    if wanted := options.split:
        chosen = {x for x in places if wanted in re.split(r"[/-]|\.[a-z]+$", x)}
        if not chosen and _SPLIT.fullmatch(wanted):  # val is also validation, or val2017
            chosen = {
                x for x in places if _split_of(x[start if splits else 0 :]) == _split_of(wanted)
            }
        if chosen:
            return chosen
    if len(splits) > 1 and (wanted or not options.all_splits):
        problem = f"has no split `{wanted}`, only" if wanted else "holds several splits:"
        raise UserError(
            f"{path} {problem} {some(sorted(splits))}. Choose one with --split NAME (for --val, "
            "--val_split NAME), or add --all_splits to read them together."
        )
    return None
