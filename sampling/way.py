"""A flag is declared once, as a field of the class whose code reads it. Its docstring heads the group in `--help`."""

import inspect
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeVar

from checkpoints import LoadedModel
from runtime.evaluation import EvalContext
from training import flags

_Flags = TypeVar("_Flags")


def flag(help: str, default: Any = None, names: Iterable[str] = (), **options: Any) -> Any:
    """`names` are its spellings, by default the field's own name. `options` are argparse's."""
    return field(default=default, metadata={"names": tuple(names), "help": help, **options})


def add_flags(parser: ArgumentParser, classes: Iterable[type]) -> dict[str, str]:
    """Returns, for each flag, the heading of its group."""
    headings = {}
    for cls in dict.fromkeys(base for leaf in classes for base in reversed(leaf.__mro__[:-1])):
        heading = (cls.__doc__ or "").partition("\n")[0].rstrip(".")
        group = parser.add_argument_group(heading)
        for own in (
            x for x in fields(cls) if x.name in inspect.get_annotations(cls) and x.metadata
        ):
            options = dict(own.metadata)
            names = options.pop("names") or [f"--{own.name}"]
            group.add_argument(*names, dest=own.name, default=own.default, **options)
            headings[own.name] = heading[0].lower() + heading[1:]
    return headings


def from_flags(cls: type[_Flags], args: Namespace) -> _Flags:
    return cls(**{own.name: getattr(args, own.name) for own in fields(cls) if own.name in args})  # type: ignore[arg-type]


@dataclass(kw_only=True)
class Way:
    """The output."""

    title: ClassVar[str]  # what a message calls this way

    out: str
    n_sample: int | None = flag(
        "how many (default: 16; with a folder as OUT, every input)", type=flags.samples
    )
    format: str | None = flag(
        "of each clip in a folder (default: PNG frames)", choices=("png", "gif", "webp", "mp4")
    )

    def suits(self, model: LoadedModel) -> bool:
        """Whether the model and the flags call for this way. `sample.py` takes the first that does."""
        raise NotImplementedError

    def idle(self, model: LoadedModel) -> Iterable[tuple[str, object, str]]:
        """Rows of: some of its flags, whether they could not work just now, and why."""
        return ()

    def harmless(self, model: LoadedModel) -> list[str]:
        """The flags that would change nothing, and only get a warning."""
        return ["workers"]

    def run(self, model: LoadedModel, work: EvalContext) -> None:
        raise NotImplementedError
