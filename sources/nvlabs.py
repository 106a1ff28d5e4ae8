"""Writes NVlabs' dataset format: numbered PNGs and a dataset.json, in a zip or a folder."""

import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from .base import Label
from .database import new_output
from .labels import class_numbers


@contextmanager
def writing_pngs(
    path: str, as_zip: bool, classes: Sequence[str]
) -> Iterator[Callable[[int, bytes, Label], None]]:
    """Gives a function that stores a PNG with its label, under its index in the source."""
    with new_output(path, "--out") as partial, ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(partial, "w")) if as_zip else None
        rows = []

        def write(name: str, data: bytes) -> None:
            if archive:
                member = zipfile.ZipInfo(name)  # a fixed date: the same data gives the same zip
                member.external_attr = 0o100644 << 16
                archive.writestr(member, data)
            else:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(data)

        def add(index: int, png: bytes, label: Label) -> None:
            rows.append((name := f"{index // 1000:05d}/img{index:08d}.png", label))
            write(name, png)

        yield add
        named = (
            {"class_names": list(classes)}
            if classes and classes != class_numbers(len(classes))
            else {}
        )
        write("dataset.json", json.dumps({"labels": rows if classes else None, **named}).encode())
