"""`ReadOptions`, the flags that say how to read DATA. Every dataset takes them as one value."""

from typing import NamedTuple

from model.spec import DataSpec


class ReadOptions(NamedTuple):
    """Each field is the flag of the same name, and None means that it was not given."""

    range: tuple[float, float] | None = None
    fps: float | None = None
    raw_pixels: bool | None = None
    image_column: str | None = None
    label_column: str | None = None
    caption_column: str | None = None
    source: str | None = None
    source_column: str | None = None
    split: str | None = None
    all_splits: bool | None = None
    pairs: bool | None = None  # no flag: the script takes sources, also stored ones

    @classmethod
    def of(cls, args: object) -> "ReadOptions":
        """From parsed flags."""
        options = cls(**{name: getattr(args, name, None) for name in cls._fields})
        return options._replace(pairs=hasattr(args, "source_column") or None)

    def for_other_data(self) -> "ReadOptions":
        """Without the flags that are only about DATA."""
        return self._replace(source=None, source_column=None, split=None, pairs=None)

    def following(self, spec: DataSpec) -> "ReadOptions":
        """Where no flag says how to read pixels, they are read as those of `spec` were."""
        unset = [name for name in ("range", "fps", "raw_pixels") if getattr(self, name) is None]
        return self._replace(**{name: getattr(spec, name) for name in unset})


DEFAULT_OPTIONS = ReadOptions()
