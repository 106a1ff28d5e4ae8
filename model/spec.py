"""`DataSpec` says what a sample is, and `Batch` holds samples with their conditions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

Levels = dict[str, Tensor]  # the codes of each level by its name, the coarsest first
Size = tuple[int, int]  # height and width
# For `generate`: one class for all seeds, or a class or a vector for each. None takes turns.
GivenLabels = int | Sequence[int] | Sequence[Sequence[float]] | Tensor | None
JsonObject = dict[str, Any]  # as it is read from JSON, or will be written as JSON

# What a generator has learnt the meaning of. Its weights fit no data that differs in these.
CODE_FIELDS = ("content", "tokenizer", "grids", "n_embed")


@dataclass(frozen=True)
class DataSpec:
    """A dataset makes it, and it travels into codes, checkpoints, exports and scores.

    It holds no path and nothing of any one sample, so it can be shared. None means unknown.
    """

    content: str = "pixels"  # or "codes" or "latents", which a tokenizer made from such pixels

    size: Size | None = None
    channels: int | None = None
    frames: int | None = None  # in a clip; None for images
    frame_stride: int | None = None
    fps: float | None = None  # at which videos are read, before the stride; 0 is their own rate
    crop: str | None = None
    resample: str | None = None
    range: tuple[float, float] | None = None
    raw_pixels: bool | None = None
    score_size: Size | None = None  # its paper scales larger samples down to this, to score them

    grids: dict[str, tuple[int, ...]] | None = None  # each level's (h, w), or (T, h, w) for clips
    n_embed: int | None = None
    tokenizer: str | None = None  # a hash of its weights
    encoder: str | None = None  # a hash of those of its weights that decide the codes
    old_relu: bool | None = None  # a setting of the tokenizer that upstream's files lack
    latent_mean: tuple[float, ...] | None = None  # of each channel
    latent_std: tuple[float, ...] | None = None

    classes: tuple[str, ...] = ()  # a name for each class, or for each entry of a label vector
    used: tuple[int, ...] = ()  # the classes that have samples; empty if that is unknown
    vectors: bool = False  # whether the labels are vectors
    text_encoder: str | None = None  # a hash of its weights and vocabulary
    source_size: Size | None = None  # of the image that is each sample's condition
    label_dropout: float | None = None  # the share of conditions that training drops

    @classmethod
    def from_dict(cls, values: JsonObject) -> "DataSpec":
        """Other keys are ignored, and JSON's lists become tuples again."""
        return cls(**{x.name: as_tuples(values[x.name]) for x in fields(cls) if x.name in values})

    def as_dict(self) -> JsonObject:
        """The fields that are known."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def updated(self, **values: Any) -> "DataSpec":
        """A copy with those of `values` that are not None."""
        return replace(self, **{name: x for name, x in values.items() if x is not None})

    @property
    def play_rate(self) -> float:
        """The frames a second at which a clip plays in real time."""
        return self.fps / (self.frame_stride or 1) if self.fps else 25

    def difference(self, other: "DataSpec", names: Sequence[str]) -> str | None:
        """The first of these fields that both know and that differs, with both values."""
        for name in names:
            ours, theirs = getattr(self, name), getattr(other, name)
            if name == "tokenizer" and self.encoder and self.encoder == other.encoder:
                continue  # only the decoder was fine-tuned, so the codes are the same
            if ours is not None and theirs is not None and ours != theirs:
                return f"{name} ({ours} against {theirs})"
        return None


def as_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_tuples(item) for key, item in value.items()}
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def class_numbers(count: int) -> tuple[str, ...]:
    """The names of classes that have only numbers."""
    return tuple(map(str, range(count)))


def match_classes(
    wanted: Sequence[str], known: Sequence[str], by: str | None = None
) -> list[int | None]:
    """For each of the classes `wanted`, its number among those `known`, or None.

    Classes go by name, and numbers by value. If only one side has names, the two could be the same
    classes in order, or others. Then `by` must say "order" or "name".
    """
    only_numbers = [all(name.isdecimal() for name in names) for names in (wanted, known)]
    same_count = len(wanted) == len(known)
    if by == "order":
        if not same_count:
            raise ValueError(f"{len(wanted)} classes cannot be matched in order with {len(known)}.")
        return list(range(len(wanted)))
    if by is None and same_count and only_numbers[0] != only_numbers[1]:
        raise ValueError(
            f"one side's {len(known)} classes have names, and the other's only numbers. If they "
            "are the same classes in the same order, add --match_classes order. If they are "
            "other classes, add --match_classes name."
        )
    if all(only_numbers):
        wanted, known = ([name.lstrip("0") for name in names] for names in (wanted, known))
    numbers = {name: number for number, name in enumerate(known)}
    return [numbers.get(name) for name in wanted]


@dataclass
class Batch:
    """One sample or a batch of them. It unpacks as `input, condition`."""

    input: Any  # images or clips as a tensor, or `Levels` of codes or latents
    label: Tensor  # a class number or a vector; 0 if the data has no labels
    caption: str | Sequence[str] | None = None  # one for each sample
    source: Tensor | None = None  # the image that `input` is to be generated from

    @property
    def condition(self) -> Any:
        """The source image if there is one, or else the caption, or else the label."""
        if self.source is not None:
            return self.source
        return self.label if self.caption is None else self.caption

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(**tree_map_only(Tensor, function, vars(self)))

    def pin_memory(self) -> "Batch":
        """torch's DataLoader calls this."""
        return self.map(Tensor.pin_memory)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.input, self.condition))

    def __getitem__(self, index: int) -> Any:
        return (self.input, self.condition)[index]

    def __len__(self) -> int:
        return 2
