"""`ReadOptions`, the flags that say how to read DATA. Every dataset takes them as one value."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ReadOptions(NamedTuple):
    """Each field is the flag of the same name, and None means that it was not given."""

    range: tuple[float, float] | None = None
    fps: float | None = None
    raw_pixels: bool | None = None
    image_column: str | None = None
    label_column: str | None = None
    caption_column: str | None = None
    all_splits: bool | None = None

    @classmethod
    def of(cls, args: object, stored: Mapping[str, Any] = {}) -> "ReadOptions":
        """From parsed flags. How pixels are read defaults to the flags `stored` with a model."""
        values = {name: stored.get(name) for name in ("range", "fps", "raw_pixels")}
        typed = {name: getattr(args, name, None) for name in cls._fields}
        return cls(**values | {name: x for name, x in typed.items() if x is not None})


DEFAULT_OPTIONS = ReadOptions()
