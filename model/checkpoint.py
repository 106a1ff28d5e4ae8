"""`Checkpoint`: any model file in memory, whichever project wrote it (docs/formats.md)."""

import os
from dataclasses import dataclass, field, fields

from torch import Tensor
from torch.optim.optimizer import StateDict

from .migrate import FORMAT, migrate
from .settings import Settings
from .spec import DataSpec, JsonObject

_STORED = ("kind", "architecture", "step", "images", "flags", "data", "run", "state", "upstream")


@dataclass
class Checkpoint:
    kind: str  # its row in KINDS
    architecture: Settings  # the fields of the network's config
    state: StateDict  # a state dict or a tensor for each name in `Run(...)`
    spec: DataSpec = field(default_factory=DataSpec)  # of the training data
    step: int | None = None  # None if it cannot be resumed
    images: int = 0  # samples seen
    flags: JsonObject = field(default_factory=dict)
    data: JsonObject = field(default_factory=dict)  # what is private about the data, as its path
    run: StateDict = field(default_factory=dict)  # what else a resume needs
    upstream: bool = False  # whether another project trained it
    tokenizer: "Checkpoint | None" = None  # an export holds the one that decodes its samples
    path: str = ""
    notes: list[str] = field(default_factory=list)  # an importer's, for the user

    @classmethod
    def from_dict(cls, content: StateDict) -> "Checkpoint":
        if content["format"] > FORMAT:
            raise ValueError("it was written by a newer Lockstep. Update this one.")
        content = migrate(content)
        values = {x.name: content[x.name] for x in fields(cls) if x.name in content}
        values["spec"] = DataSpec.from_dict(content["spec"])
        if "tokenizer" in content:
            values["tokenizer"] = cls.from_dict(content["tokenizer"])
        return cls(**values)

    def as_dict(self) -> StateDict:
        """Plain values and tensors, as they are saved."""
        content = {"format": FORMAT, "spec": self.spec.as_dict()}
        content |= {name: getattr(self, name) for name in _STORED}
        if not self.run:
            del content["run"]
        if self.tokenizer:
            content["tokenizer"] = self.tokenizer.as_dict()
        return content

    def shared(self, name: str, weights: dict[str, Tensor]) -> "Checkpoint":
        """What may leave the machine: the kind, the architecture, the spec and these weights."""
        architecture = {key: _without_folders(x) for key, x in self.architecture.items()}
        return Checkpoint(self.kind, architecture, {name: weights}, self.spec)


def _without_folders(setting: object) -> object:
    """A setting that names a local file, such as a text encoder, keeps only its last part."""
    if isinstance(setting, tuple | list):
        return type(setting)(map(_without_folders, setting))
    if isinstance(setting, str) and (
        setting.startswith(("/", "~", "../")) or os.path.exists(setting)
    ):
        return os.path.basename(setting.rstrip("/"))
    return setting
