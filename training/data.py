"""What a checkpoint records about its dataset, and the checks of a dataset against the flags.

A user's own dataset needs none of the methods that are called here.
"""

from argparse import Namespace
from collections.abc import Collection
from typing import Any

import media
from errors import UserError
from runtime.console import some

_VECTORS = 256  # label vectors that a checkpoint keeps, to sample with


def ask(dataset: Any, method: str, default: Any = None, *arguments: Any) -> Any:
    """Call one of a dataset's optional methods."""
    own = getattr(dataset, method, None)
    return own(*arguments) if callable(own) else default


def fingerprint(dataset: Any) -> str:
    return ask(dataset, "fingerprint", str(len(dataset)))


def data_record(dataset: Any, path: str) -> dict[str, Any]:
    classes = list(map(str, getattr(dataset, "classes", [])))
    record = {"path": path, "fingerprint": fingerprint(dataset), "length": len(dataset)}
    record["classes"] = classes
    if hasattr(dataset, "tokenizer"):
        record["tokenizer"] = dataset.tokenizer
    if classes:
        record["used"] = ask(dataset, "used_classes", [])
        record["vectors"] = ask(dataset, "label_vectors", [], _VECTORS)
    return record


def describe_data(dataset: Any, record: dict[str, Any]) -> str:
    text, size = f"{record['path']}: {record['length']:,} samples", getattr(dataset, "size", None)
    if isinstance(size, tuple) and len(size) == 2:
        text += f" at {media.format_size(size)} px"
    if rate := getattr(dataset, "frame_rate", 0):
        text += f" and {rate:g} frames a second"
    if record.get("vectors"):
        text += f", with label vectors of {len(record['classes'])}"
    elif record["classes"]:
        text += f" in {len(record['classes']):,} classes ({some(record['classes'], 10)})"
    return text


def data_warnings(dataset: Any, record: dict[str, Any]) -> list[str]:
    used, classes = set(record.get("used", ())), record["classes"]
    lines = [ask(dataset, "enlarged")]
    if empty := [name for number, name in enumerate(classes) if used and number not in used]:
        lines.append(
            f"{len(empty):,} of the {len(classes):,} classes have no sample: {some(empty, 5)}. "
            "They are never sampled, but each takes weights. To avoid that, use class names, or "
            "numbers from 0 with no gaps."
        )
    return [f"warning: {line.removeprefix('warning: ')}" for line in lines if line]


def check_data_flags(args: Namespace, typed: Collection[str], dataset: Any, val: Any) -> None:
    """Refuse a flag that only the dataset could apply, if the dataset does not say that it does."""
    if args.val and val is None:
        raise UserError("--val does nothing, because the script gives Run(...) no `val`. Drop it.")
    if (
        "label_column" in typed
        and args.label_column != "none"
        and not getattr(dataset, "classes", None)
    ):
        raise UserError("--label_column does nothing, because this run uses no labels. Drop it.")
    for name in ("mirror", "crop", "resample"):
        value = getattr(args, name, None)
        if (value is True or (value and name in typed)) and not _has_setting(dataset, name, value):
            raise UserError(
                f"--{name} does nothing, because {type(dataset).__name__} does not apply it. "
                f"{'Give --no-mirror' if value is True else 'Drop the flag'}, or apply it in the "
                f"dataset and set its attribute `{name}` to {value!r}."
            )


def _has_setting(dataset: Any, name: str, value: object) -> bool:
    """It also looks inside torch's Subset and ConcatDataset."""
    if hasattr(dataset, name):
        return getattr(dataset, name) == value
    parts = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", [])
    return bool(parts) and all(_has_setting(part, name, value) for part in parts)
