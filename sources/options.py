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
    all_splits: bool | None = None

    @classmethod
    def of(cls, args: object) -> "ReadOptions":
        """From parsed flags."""
        return cls(**{name: getattr(args, name, None) for name in cls._fields})

    def following(self, spec: DataSpec) -> "ReadOptions":
        """Where no flag says how to read pixels, they are read as those of `spec` were."""
        unset = [name for name in ("range", "fps", "raw_pixels") if getattr(self, name) is None]
        return self._replace(**{name: getattr(spec, name) for name in unset})


DEFAULT_OPTIONS = ReadOptions()
