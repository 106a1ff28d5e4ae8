"""Writes NVlabs' dataset format: numbered PNGs and a dataset.json, in a zip or a folder."""

import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from distributed.checkpoint import staged
from errors import as_write_error
from model.spec import class_numbers

from .base import Label


@contextmanager
def writing_pngs(
    path: str | Path, as_zip: bool, classes: Sequence[str]
) -> Iterator[Callable[..., None]]:
    """Gives a function that stores a PNG under its index, with its label, caption and source."""
    with as_write_error(path), staged(Path(path)) as partial, ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(partial, "w")) if as_zip else None
        rows = []
        metadata = []

        def write(name: str, data: bytes) -> None:
            if archive:
                member = zipfile.ZipInfo(name)  # a fixed date: the same data gives the same zip
                member.external_attr = 0o100644 << 16
                archive.writestr(member, data)
            else:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(data)

        def add(
            index: int, png: bytes, label: Label, caption: str = "", source: bytes = b""
        ) -> None:
            name = f"{index // 1000:05d}/img{index:08d}.png"
            write(name, png)
            rows.append((name, label))
            metadata.append({"file_name": name, "text": caption})
            if source:
                write(f"source/{name}", source)
                metadata[-1]["source_file_name"] = f"source/{name}"

        yield add
        table: dict[str, object] = {"labels": rows if classes else None}
        if tuple(classes) != class_numbers(len(classes)):
            table["class_names"] = list(classes)
        write("dataset.json", json.dumps(table).encode())
        if any(row["text"] or "source_file_name" in row for row in metadata):
            write("metadata.jsonl", "".join(json.dumps(row) + "\n" for row in metadata).encode())
