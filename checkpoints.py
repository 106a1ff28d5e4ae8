"""Opens any model file for a script: as a dict in our format (docs/formats.md), or as a network that is ready."""

import os
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import distributed as dist
import media
from errors import UserError
from model import VQVAE, Generator, MagViT, PixelSNAIL, Tokenizer, importers
from model.decoding import labels_for, usual_labels
from model.kinds import build, is_average
from model.tokenizer import pixels_of, tokenizer_id
from runtime.console import notice

__all__ = [
    "build_generator",
    "build_magvit",
    "build_prior",
    "build_vqvae",
    "find_tokenizer",
    "open_checkpoint",
    "open_tokenizer",
    "tokenizer_id",
]


def _read(path: str | os.PathLike[str], kind: str | Collection[str] | None) -> dict[str, Any]:
    try:
        file = importers.read(path, dist.load_checkpoint)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}" if isinstance(error, OSError) else error
        ) from error
    if kind is not None and file["kind"] not in (
        kinds := [kind] if isinstance(kind, str) else kind
    ):
        raise UserError(
            f"{path} holds a {file['kind']} model, and a {' or '.join(kinds)} is needed here."
        )
    if classes := file.get("data", {}).get(
        "classes"
    ):  # as datasets now spell them, however their files do
        file["data"]["classes"] = [unicodedata.normalize("NFC", name) for name in classes]
    return file


def open_checkpoint(
    path: str | os.PathLike[str], kind: str | Collection[str] | None = None
) -> dict[str, Any]:
    """The file's `kind`, `architecture`, `state` and `flags`; and its `step`, which is None if it cannot resume."""
    file = _read(path, kind)
    if file["kind"] == "gan":  # either generator stands in for the other
        for lacking, other in (("g", "g_ema"), ("g_ema", "g")):
            if lacking not in file["state"] and other in file["state"]:
                file["state"][lacking] = file["state"][other]
    return file


def _build(checkpoint: dict[str, Any], state: str | None, **changes: Any) -> tuple[Any, list[str]]:
    try:
        return build(checkpoint, state, **changes)
    except ValueError as error:
        raise UserError(
            f"--{error}" if str(error).partition(" ")[0] in changes else error
        ) from error


def build_vqvae(checkpoint: dict[str, Any], **changes: Any) -> VQVAE:
    """The trained network, on the CPU. `changes` replace entries of the architecture, such as `size`."""
    return _build(checkpoint, "model", **changes)[0]


def build_magvit(checkpoint: dict[str, Any], **changes: Any) -> MagViT:
    """The averaged network, on the CPU. `changes` replace entries of the architecture, such as `size`."""
    return _build(checkpoint, "ema", **changes)[0]


def build_prior(checkpoint: dict[str, Any]) -> PixelSNAIL:
    """The trained network, on the CPU."""
    return _build(checkpoint, "model")[0]


def build_generator(checkpoint: dict[str, Any]) -> Generator:
    """The averaged generator, on the CPU. It truncates every class towards the one `w_avg`."""
    generator = _build(checkpoint, "g_ema")[0]
    generator.class_means = None
    return generator


def is_numbered(classes: Sequence[str]) -> bool:
    """Whether they are only 0, 1, 2 and so on, and have no names."""
    return all(name == str(number) for number, name in enumerate(classes))


@dataclass
class LoadedModel:
    """A network on its device, and what its file says about it."""

    network: Any
    file: dict[str, Any]
    state: str
    tokenizer: "LoadedModel | None" = None  # for a generator of codes

    def __str__(self) -> str:
        return f"the {self.file['kind']} in {self.file['path']}"

    @cached_property
    def classes(self) -> list[str]:
        """A name for each class that it tells apart. Upstream's files have only numbers."""
        count = self.file["architecture"].get("n_class", 0)
        return (
            (self.file.get("data", {}).get("classes") or list(map(str, range(count))))
            if count
            else []
        )

    def usual_labels(self, seeds: Sequence[int]) -> Tensor:
        """The seeds take turns at the labels that the data held."""
        return labels_for(seeds, None, len(self.classes), usual_labels(self.file.get("data", {})))

    @property
    def codes_from(self) -> dict[str, Any] | None:
        """The `identity` of the tokenizer whose codes it learnt."""
        return self.file.get("data", {}).get("tokenizer")

    @property
    def fitting(self) -> dict[str, Any]:
        """The crop of its training, but never at random, and the filter; by default that of its upstream."""
        if self.tokenizer:
            return self.tokenizer.fitting
        flags, usual = (
            self.file.get("flags", {}),
            "bilinear" if isinstance(self.network, Tokenizer) else "lanczos",
        )
        return {
            "crop": media.fixed_crop(flags.get("crop")),
            "resample": flags.get("resample", usual),
        }

    def identity(self) -> dict[str, Any]:
        """What codes keep of the tokenizer that made them, to find it and to know it again."""
        config, path = self.network.config, self.file["path"]
        found = {"id": tokenizer_id(self.network), "path": path, "absolute": os.path.abspath(path)}
        return found | {
            "kind": self.file["kind"],
            "size": config.size,
            "old_relu": getattr(config, "old_relu", False),
        }

    def that_made(self, made_by: dict[str, Any] | None, subject: str) -> "LoadedModel":
        """This tokenizer as it was when it made some codes: perhaps with other weights of the same file."""
        if not made_by:
            return self
        config, device = self.network.config, next(self.network.parameters()).device
        changes = {"size": config.size}
        if made_by.get("old_relu") or getattr(
            config, "old_relu", False
        ):  # upstream's file does not say so itself
            changes |= {"old_relu": True} if hasattr(config, "old_relu") else {}
        for state in self.file["state"]:
            if tokenizer_id(network := _build(self.file, state, **changes)[0]) == made_by["id"]:
                if state != self.state:
                    notice(f"The codes are from `{state}`, so those weights are used instead.")
                return LoadedModel(network.to(device), self.file, state)
        check_codes(subject, made_by, self.identity())
        return self

    def generate(self, seeds: Any, labels: Tensor, **options: Any) -> Tensor:
        """A generator's images or clips."""
        try:
            out = self.network.generate(
                seeds, labels.to(next(self.network.parameters()).device), **options
            )
        except ValueError as error:
            raise UserError(f"{self.file['path']}: {error}") from error
        out = pixels_of(self.tokenizer.network, out) if self.tokenizer else out
        return out.squeeze(2) if out.dim() == 5 else out  # a clip of one frame is an image

    draw = generate


def open_model(
    path: str,
    device: torch.device,
    state: str | None = None,
    kind: str | None = None,
    size: tuple[int, int] | None = None,
    old_relu: bool = False,
    tokenizer: bool = False,
) -> LoadedModel:
    """As `model.load`, and it says which weights it took. A tokenizer runs at `size`; a generator must have it."""
    file = _read(path, kind)
    architecture, changes = file["architecture"], dict[str, Any]()
    if old_relu:
        if "old_relu" not in architecture:
            raise UserError(f"--old_relu does not apply to the {file['kind']} in {path}. Drop it.")
        if not (file.get("upstream") or architecture["old_relu"]):
            raise UserError(
                f"--old_relu contradicts {path}, which has the newer block. Drop the flag."
            )
        changes["old_relu"], file["notes"] = True, []  # its one note would ask for the flag
    network, names = _build(file, state, **changes)
    if tokenizer and not isinstance(network, Tokenizer):
        raise UserError(
            f"the {file['kind']} in {path} is no tokenizer. Give one, such as a VQ-VAE or a MagViT."
        )
    if size and size != (own := tuple(architecture.get("size", ()))):
        if not isinstance(network, Tokenizer):
            has = media.format_size(own) if own else "the size of its codes"
            raise UserError(
                f"--size {media.format_size(size)} contradicts {path}, which has {has}. Drop it."
            )
        network, names = _build(file, state, **changes, size=size)
    elif not size and file.get("upstream") and file["kind"] == "vqvae":
        notice(f"{path} stores no image size, so it is upstream's 256. --size sets another.")

    if len(names) > 1 or is_average(names[0]):
        others = (
            f" It also has {' and '.join(f'`{x}`' for x in names[1:])}, which --state chooses."
            * (len(names) > 1)
        )
        notice(f"Using the weights `{names[0]}` of {path}.{others}")
    unfit = [name for name in file["state"] if is_average(name) and name not in names]
    for note in [
        *file.get("notes", []),
        *(f"{path}: `{x}` does not fit the network, and is unused" for x in unfit),
    ]:
        notice(note)
    return LoadedModel(
        network.to(device),
        file | {"state": {name: file["state"][name] for name in names}},
        names[0],
    )


def check_codes(subject: str, made_by: dict[str, Any] | None, given: dict[str, Any] | None) -> None:
    """Refuse codes from one tokenizer with another. `subject` has or learnt them; upstream's files name none."""
    if made_by and given and made_by["id"] != given["id"]:
        raise UserError(
            f"{subject} the codes of {made_by['path']}, and {given['path']} did not make them: it has other weights, "
            "for which they mean something else. Use the one tokenizer throughout."
        )


def _last_seen(made_by: dict[str, Any] | None) -> str | None:
    """The project may have moved as a whole, and then the path as it was typed still holds."""
    return next(
        (
            made_by[key]
            for key in ("absolute", "path")
            if made_by and os.path.exists(made_by.get(key, ""))
        ),
        None,
    )


def check_shape(
    subject: str, levels: Collection[str], n_embed: int, tokenizer: LoadedModel
) -> None:
    """For codes that name no tokenizer, this is all that can be checked."""
    own = tokenizer.network
    if list(levels) != list(own.grids) or n_embed > own.n_embed:
        raise UserError(
            f"{subject} {n_embed} codes on the levels {', '.join(levels)}, but {tokenizer} has {own.n_embed} on "
            f"{', '.join(own.grids)}. Give the tokenizer that made them."
        )


def find_tokenizer(codes: Any, path: str | None, device: torch.device) -> Tokenizer | None:
    """For a trainer: the network that made a dataset of codes, which then notes its place; or else None."""
    if path and not os.path.exists(path):  # the flag may be a stored one
        notice(f"warning: --tokenizer {path} does not exist")
    named, trained = path if path and os.path.exists(path) else None, None
    with (
        nullcontext() if named else suppress(UserError)
    ):  # training needs none, so one that has changed is no obstacle
        trained = open_tokenizer(named, device, codes.tokenizer, f"{codes} holds")
    if not all(dist.all_gather(trained is not None)) or trained is None:
        notice(
            "No images will be written, as the codes' tokenizer is gone or has changed. --tokenizer FILE names it."
        )
        return None
    check_shape(f"{codes} has", codes.grids, codes.n_embed, trained)
    codes.tokenizer = (codes.tokenizer or {}) | trained.identity()
    return trained.network


def open_tokenizer(
    path: str | None,
    device: torch.device,
    made_by: dict[str, Any] | None,
    subject: str,
    **options: Any,
) -> LoadedModel:
    """The tokenizer `made_by` names, at `path` or else where it was, with the very weights that made the codes.

    `subject` begins a refusal, as in "codes holds". `options` are those of `open_model`.
    """
    if not (path := path or _last_seen(made_by)):
        where = (
            f"{made_by['path']}, which is no longer there" if made_by else "an unknown tokenizer"
        )
        raise UserError(f"{subject} the codes of {where}. Give that file with --tokenizer.")
    if made_by:
        options["size"] = options.get("size") or tuple(made_by.get("size", ())) or None
        options["old_relu"] = options.get("old_relu") or made_by.get("old_relu", False)
    return open_model(path, device, tokenizer=True, **options).that_made(made_by, subject)
