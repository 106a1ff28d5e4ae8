"""Opens model files for the scripts. `LoadedModel` is a network with what its file says."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

import media
from errors import UserError, as_user_error
from model.checkpoint import Checkpoint
from model.decoding import default_labels, labels_for
from model.precision import accelerate
from model.settings import SettingError, Settings
from model.spec import DataSpec, Levels
from model.tokenizer import Tokenizer, codes_of, encoder_id, pixels_of, tokenizer_id

from .console import notice

if TYPE_CHECKING:  # it imports every network, so it waits until a file is opened
    from model.kinds import Kind

_FROM_TOKENIZER = ("channels", "crop", "resample", "range", "raw_pixels")


def open_checkpoint(
    path: str | os.PathLike[str], kind: str | None = None, settings: Mapping[str, object] = {}
) -> Checkpoint:
    """Any model file. `settings` may tell an importer what the file does not."""
    from model import importers

    with as_user_error():
        file = importers.read(path, settings)
    if kind not in (None, file.kind):
        raise UserError(f"{path} holds a {file.kind} model, and a {kind} is needed here.")
    return file


@dataclass
class LoadedModel:
    network: Any  # on its device
    file: Checkpoint
    states: list[str]  # the file's weights that fit the network, first those that it has
    tokenizer: "LoadedModel | None" = None  # for a generator of codes or latents
    dtype: torch.dtype = torch.float32
    compiled: bool = False

    def __str__(self) -> str:
        return f"the {self.file.kind} in {self.file.path}"

    @property
    def kind(self) -> "Kind":
        from model.kinds import kind_of

        return kind_of(self.file)

    @property
    def state(self) -> str:
        return self.states[0]

    @property
    def spec(self) -> DataSpec:
        return self.file.spec

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def is_tokenizer(self) -> bool:
        return isinstance(self.network, Tokenizer)

    @property
    def generates(self) -> bool:
        return hasattr(self.network, "generate")

    @cached_property
    def options(self) -> Settings:
        """The keywords of `generate`, with their defaults."""
        from model.kinds import sampling_options

        return sampling_options(self.network)

    @property
    def pixels(self) -> DataSpec:
        """The images or clips that it takes or gives, with a centre crop for a random one."""
        spec = self.spec
        coder = self.tokenizer or self
        if self.tokenizer:
            theirs = self.tokenizer.spec
            unknown = [name for name in _FROM_TOKENIZER if getattr(spec, name) is None]
            spec = spec.updated(**{name: getattr(theirs, name) for name in unknown})
            if spec.grids and len(grid := next(iter(spec.grids.values()))) == 3:
                spec = replace(spec, frames=1 + (grid[0] - 1) * coder.network.time_compression)
        if coder.is_tokenizer:
            config = coder.network.config
            spec = replace(spec, size=tuple(config.size), channels=config.channels)
        resample = spec.resample or ("bilinear" if coder.is_tokenizer else "lanczos")
        return replace(spec, content="pixels", crop=media.fixed_crop(spec.crop), resample=resample)

    def codes_spec(self) -> DataSpec:
        """The fields that say which tokenizer made a set of codes."""
        network = self.network
        return DataSpec(
            content="latents" if network.continuous else "codes",
            size=tuple(network.config.size),
            n_embed=network.n_embed,
            tokenizer=tokenizer_id(network),
            encoder=encoder_id(network),
            old_relu=getattr(network.config, "old_relu", None),
        )

    def weights_only(self) -> Checkpoint:
        from model.kinds import weights_only

        return weights_only(self.network, self.file)

    def rebuilt(self, state: str | None = None, **changes: Any) -> "LoadedModel":
        """The same model with other weights from its file, or with changes to its architecture."""
        model = build_model(self.file, self.device, state or self.state, quiet=True, **changes)
        model.accelerate(self.dtype, self.compiled)
        return model

    def accelerate(self, dtype: torch.dtype, compiled: bool) -> None:
        self.dtype = dtype
        self.compiled = compiled
        accelerate(self.network, dtype, compiled)

    def default_labels(self, seeds: Sequence[int]) -> Tensor:
        """A label for each seed, cycling through those that the training data had."""
        seen = default_labels(self.spec, self.file.data.get("vectors"))
        with as_user_error(self.file.path):
            return labels_for(seeds, None, len(self.spec.classes), seen)

    def encode(self, clips: Tensor) -> Levels:
        """Clips [N, C, T, H, W] as a generator takes them, with time on axis 1."""
        if self.tokenizer:
            return codes_of(self.tokenizer.network, clips)
        return {"pixels": clips.transpose(1, 2)}

    def generate(self, seeds: Sequence[int], labels: Tensor, /, **options: object) -> Tensor:
        """Images [N, C, H, W] or clips [N, C, T, H, W]. Codes and latents are decoded."""
        with as_user_error(self.file.path):
            out = self.network.generate(seeds, labels.to(self.device), **options)
        if isinstance(out, dict):
            if not self.tokenizer:
                raise UserError(f"{self} generates codes or latents. Give --tokenizer FILE.")
            out = pixels_of(self.tokenizer.network, out)
        elif self.tokenizer:
            raise UserError(f"--tokenizer or --vqvae does not apply to {self}. Drop it.")
        return out.float().squeeze(2) if out.dim() == 5 else out.float()  # one frame is an image

    def at_score_size(self, images: Tensor) -> Tensor:
        """Images at the size at which the model's paper scores them."""
        size = self.spec.score_size
        if size and images.shape[-1] > size[1]:
            return F.interpolate(images, size, mode="bicubic")
        return images


def build_model(
    file: Checkpoint,
    device: torch.device,
    state: str | None = None,
    quiet: bool = False,
    **changes: Any,
) -> LoadedModel:
    from model.kinds import build

    try:
        network, names = build(file, state, **changes)
    except SettingError as error:
        flag = error.setting in ("size", "text_encoder")
        raise UserError(f"--{error}" if flag else f"--config {error}") from error
    except ValueError as error:
        raise UserError(error) from error
    config = getattr(network, "config", None)  # it has expanded shorthand such as grids=24
    changed = {name: getattr(config, name, value) for name, value in changes.items()}
    model = LoadedModel(
        network.to(device), replace(file, architecture=file.architecture | changed), names
    )
    if not quiet:
        if len(names) > 1 or names[0] != model.kind.state:
            others = "".join(f" --state {name} takes `{name}` instead." for name in names[1:])
            notice(f"Using the weights `{names[0]}` of {file.path}.{others}")
        if model.kind.ema in file.state.keys() - names:
            notice(f"{file.path}: `{model.kind.ema}` does not fit the network, and is unused")
        for note in file.notes:
            notice(note)
    return model


def open_model(
    path: str,
    device: torch.device,
    state: str | None = None,
    kind: str | None = None,
    size: tuple[int, int] | None = None,
    old_relu: bool | None = None,
    tokenizer: bool = False,
    quiet: bool = False,
    **settings: object,
) -> LoadedModel:
    """Like `model.load`, but it says which weights it took, and its errors are UserErrors.

    A tokenizer is rebuilt at `size`. Any other model must have that size, or take it as an option.
    With `tokenizer`, the file must hold one.
    """
    file = open_checkpoint(path, kind, settings)
    if old_relu:
        if "old_relu" not in file.architecture:
            raise UserError(f"--old_relu does not apply to the {file.kind} in {path}. Drop it.")
        if not (file.upstream or file.architecture["old_relu"]):
            raise UserError(f"--old_relu contradicts {path}, which has the newer block. Drop it.")
        settings["old_relu"] = True
        file.notes = []  # its only note would suggest this flag
    # The optimisers' state is twice as large as the weights.
    file.state = {k: x for k, x in file.state.items() if k == state or not _is_optimizer(x)}
    model = build_model(file, device, state, quiet, **settings)
    if tokenizer and not model.is_tokenizer:
        raise UserError(f"{model} is no tokenizer. Give one, such as a VQ-VAE or a MagViT.")
    own = tuple(file.architecture.get("size") or file.spec.size or ())
    if size and size != own and "size" not in model.options:
        if not model.is_tokenizer:
            has = media.format_size((own[0], own[1])) if own else "the size of its codes"
            raise UserError(
                f"--size {media.format_size(size)} contradicts {path}, which has {has}. Drop it."
            )
        return model.rebuilt(size=size)
    return model


def _is_optimizer(saved: object) -> bool:
    return isinstance(saved, dict) and "param_groups" in saved
