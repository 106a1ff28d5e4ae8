"""Opens model files for the scripts, and finds the tokenizer that belongs to a set of codes."""

import os
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import distributed as dist
import media
from distributed.checkpoint import replacing
from errors import UserError, as_user_error
from model.tokenizer import Tokenizer, pixels_of, tokenizer_id
from runtime.console import notice

# What a set of codes records about the tokenizer that made it (`LoadedModel.identity`).
# Upstream's files record nothing.
Identity = dict[str, Any] | None


def _read(path: str | os.PathLike[str], kind: str | None) -> dict[str, Any]:
    from model import importers  # a trainer that starts from scratch does not need them

    try:
        file = importers.read(path, dist.load_checkpoint)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(error) from error
    if kind not in (None, file["kind"]):
        raise UserError(f"{path} holds a {file['kind']} model, and a {kind} is needed here.")
    return file


def open_checkpoint(path: str | os.PathLike[str], kind: str | None = None) -> dict[str, Any]:
    """Any model file as a dict in our format (docs/formats.md)."""
    file = _read(path, kind)
    state = file["state"]
    if file["kind"] == "gan" and (generator := state.get("g", state.get("g_ema"))):
        file["state"] = {"g": generator, "g_ema": generator} | state  # a snapshot has only one
    if file.get("upstream") and "ema" in state:
        state["model"] = state["ema"]  # fine-tuning starts from the published EMA
    return file


def _build(file: dict[str, Any], state: str | None, **changes: Any) -> tuple[Any, list[str]]:
    from model.kinds import build  # it imports every network, which a trainer does not need

    try:
        return build(file, state, **changes)
    except ValueError as error:
        about_flag = str(error).partition(" ")[0] in changes
        raise UserError(f"--{error}" if about_flag else error) from error


def is_numbered(classes: Sequence[str]) -> bool:
    """Whether the class names are just 0, 1, 2 and so on."""
    return all(name == str(number) for number, name in enumerate(classes))


@dataclass
class LoadedModel:
    """A network on its device, with the file that it came from."""

    network: Any
    file: dict[str, Any]
    state: str  # which of the file's weights it has
    tokenizer: "LoadedModel | None" = None  # for a generator of codes
    speed_up: Callable[[Any], None] = field(default=lambda network: None)  # --amp and --compile
    amp: str | None = None  # its mixed precision, if any

    def __str__(self) -> str:
        return f"the {self.file['kind']} in {self.file['path']}"

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @cached_property
    def classes(self) -> list[str]:
        """The class names, if it is conditional. Upstream's files have only numbers."""
        numbers = [str(n) for n in range(self.file["architecture"].get("n_class", 0))]
        return numbers and (self.file.get("data", {}).get("classes") or numbers)

    @property
    def takes_text(self) -> bool:
        return bool(self.file["architecture"].get("text_encoder"))

    def usual_labels(self, seeds: Sequence[int]) -> Tensor:
        """A label for each seed, cycling through those that the training data had."""
        from model.decoding import labels_for, usual_labels

        usual = usual_labels(self.file.get("data", {}))
        with as_user_error(self.file["path"]):
            return labels_for(seeds, None, len(self.classes), usual)

    @property
    def codes_from(self) -> Identity:
        """The tokenizer whose codes this model was trained on."""
        return self.file.get("data", {}).get("tokenizer")

    @property
    def fitting(self) -> dict[str, Any]:
        """The crop and resize filter of its training, with a centre crop for a random one."""
        flags = (self.tokenizer or self).file.get("flags", {})
        is_tokenizer = isinstance((self.tokenizer or self).network, Tokenizer)
        return {
            "crop": media.fixed_crop(flags.get("crop")),
            "resample": flags.get("resample", "bilinear" if is_tokenizer else "lanczos"),
        }

    def identity(self) -> dict[str, Any]:
        """What codes record about this tokenizer, to find and recognise it later."""
        return {
            "id": tokenizer_id(self.network),
            "path": self.file["path"],
            "kind": self.file["kind"],
            "size": self.network.config.size,
            "old_relu": getattr(self.network.config, "old_relu", False),
        }

    def save_in(self, folder: Path) -> None:
        """Store this tokenizer beside its codes, or in the run of a generator of them."""
        from model.kinds import weights_only

        with replacing(folder / _copy_name(tokenizer_id(self.network))) as file:
            torch.save(weights_only(self.network, self.file), file)

    def rebuilt(self, state: str | None = None, **changes: Any) -> "LoadedModel":
        """The same model with other weights from its file, or with changes to its architecture."""
        network, names = _build(self.file, state or self.state, **changes)
        file = self.file | {"architecture": self.file["architecture"] | changes}
        self.speed_up(network.to(self.device))
        return LoadedModel(network, file, names[0], speed_up=self.speed_up)

    def matching(self, made_by: Identity, subject: str) -> "LoadedModel":
        """This tokenizer with the weights that made some codes, which may not be its EMA."""
        if not made_by:
            return self
        # Upstream's file does not record `old_relu`, but the codes do.
        old_relu = made_by.get("old_relu") and "old_relu" in self.file["architecture"]
        for state in self.file["state"]:
            model = self.rebuilt(state, **({"old_relu": True} if old_relu else {}))
            if tokenizer_id(model.network) == made_by["id"]:
                if state != self.state:
                    notice(f"The codes are from `{state}`, so those weights are used instead.")
                return model
        raise _other_tokenizer(subject, made_by["path"], self.file["path"])

    def generate(self, seeds: Any, labels: Tensor, **options: Any) -> Tensor:
        """Images [N, C, H, W] or clips [N, C, T, H, W]. Codes are decoded by the tokenizer."""
        try:
            out = self.network.generate(seeds, labels.to(self.device), **options)
        except ValueError as error:
            raise UserError(f"{self.file['path']}: {error}") from error
        out = pixels_of(self.tokenizer.network, out) if self.tokenizer else out
        return out.squeeze(2) if out.dim() == 5 else out  # a clip of one frame is an image


def open_model(
    path: str,
    device: torch.device,
    state: str | None = None,
    kind: str | None = None,
    size: tuple[int, int] | None = None,
    old_relu: bool = False,
    tokenizer: bool = False,
    config: dict[str, Any] | None = None,
) -> LoadedModel:
    """Like `model.load`, but it says which weights it took, and its errors are UserErrors.

    A tokenizer is rebuilt at `size`; any other model must have that size already.
    With `tokenizer`, the file must hold one. `config` sets what an upstream file does not record.
    """
    from model.kinds import is_average

    file = _read(path, kind)
    architecture, changes = file["architecture"], dict(config or {})
    if changes and not file.get("upstream"):
        raise UserError(f"--config does not apply to {path}, which records its own. Drop it.")
    if old_relu:
        if "old_relu" not in architecture:
            raise UserError(f"--old_relu does not apply to the {file['kind']} in {path}. Drop it.")
        if not (file.get("upstream") or architecture["old_relu"]):
            raise UserError(f"--old_relu contradicts {path}, which has the newer block. Drop it.")
        changes["old_relu"] = True
        file["notes"] = []  # its only note would suggest this flag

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
        changes["size"] = size
        network, names = _build(file, state, **changes)
    built = getattr(network, "config", None)  # it has expanded shorthand such as grids=24
    file["architecture"] = architecture | {k: getattr(built, k, x) for k, x in changes.items()}

    if len(names) > 1 or is_average(names[0]):
        others = "".join(f" --state {name} takes `{name}` instead." for name in names[1:])
        notice(f"Using the weights `{names[0]}` of {path}.{others}")
    unfit = [name for name in file["state"] if is_average(name) and name not in names]
    for note in file.get("notes", []):
        notice(note)
    if unfit:
        notice(f"{path}: `{unfit[0]}` does not fit the network, and is unused")
    file["state"] = {name: file["state"][name] for name in names}  # frees the optimiser's state
    return LoadedModel(network.to(device), file, names[0])


def open_with_tokenizer(
    path: str, device: torch.device, tokenizer_path: str | None = None, **options: Any
) -> LoadedModel:
    """`open_model`, and for a generator of codes also the tokenizer that decodes them."""
    model = open_model(path, device, **options)
    file, subject = model.file, f"{path} was trained on"
    generates = hasattr(model.network, "generate") and not isinstance(model.network, Tokenizer)
    if not (generates and "tokenizer" in file.get("data", {})):
        if tokenizer_path:
            raise UserError(f"--tokenizer or --vqvae does not apply to {model}. Drop it.")
        return model

    if "tokenizer" in file and not tokenizer_path:  # a shared file holds its own
        model.tokenizer = held_tokenizer(model)
    else:
        near = places_near(model)
        model.tokenizer = open_tokenizer(tokenizer_path, device, model.codes_from, subject, near)
    if {"levels", "grids", "n_embed"} <= (shape := file["architecture"]).keys():
        check_shape(subject, shape["levels"], shape["n_embed"], model.tokenizer)
        if not model.codes_from:  # nothing records the image size, so it follows from the grid
            own = model.tokenizer.network
            sides = zip(own.config.size, next(iter(own.grids.values())), shape["grids"][0][-2:])
            size = tuple(side // has * wanted for side, has, wanted in sides)
            model.tokenizer = model.tokenizer.rebuilt(size=size)
    return model


def held_tokenizer(generator: LoadedModel) -> LoadedModel:
    """The tokenizer inside a generator's .safetensors file."""
    network, names = _build(generator.file["tokenizer"], None)
    return LoadedModel(network.to(generator.device), generator.file["tokenizer"], names[0])


def places_near(generator: LoadedModel) -> list[str]:
    """The folders that may have a copy of its tokenizer: its own, its run's, and its codes'."""
    folder = os.path.dirname(os.path.realpath(generator.file["path"]))
    codes = generator.file.get("data", {}).get("path") or ""
    return [os.path.relpath(folder), os.path.relpath(os.path.dirname(folder)), codes]


def _copy_name(identifier: str) -> str:
    return f"tokenizer-{identifier}.pt"


def open_tokenizer(
    path: str | None,
    device: torch.device,
    made_by: Identity,
    subject: str,
    near: Sequence[str] = (),
    **options: Any,
) -> LoadedModel:
    """The tokenizer that made some codes: from `path`, a copy in `near`, or else the original.

    `near` has folders that may hold a copy, and files that may be the original.
    `subject` begins an error message, as in "codes/ holds". `options` are those of `open_model`.
    """
    known = made_by or {}
    copies = [os.path.join(folder, _copy_name(known.get("id", ""))) for folder in near]
    places = [*copies, *filter(os.path.isfile, near), known.get("absolute"), known.get("path")]
    found = (x for x in places if x and (os.path.exists(x) or x.startswith("hf://")))
    if not (path := path or next(found, None)):
        where = f"{known['path']}, which is no longer there" if known else "an unknown tokenizer"
        raise UserError(f"{subject} the codes of {where}. Give that file with --tokenizer.")
    options["size"] = options.get("size") or tuple(known.get("size", ())) or None
    options["old_relu"] = options.get("old_relu") or known.get("old_relu", False)
    return open_model(path, device, tokenizer=True, **options).matching(made_by, subject)


def find_tokenizer(
    codes: Any, path: str | None, device: torch.device, near: Sequence[str] = ()
) -> Tokenizer | None:
    """For a trainer: the tokenizer of a dataset of codes, or None, as training can do without.

    `near` are more places to look, as in `open_tokenizer`.
    """
    if path and not os.path.exists(path) and not path.startswith("hf://"):
        notice(f"warning: --tokenizer {path} does not exist")
        path = None
    places = [*near, *getattr(codes, "places", [])]
    try:
        tokenizer = open_tokenizer(path, device, codes.tokenizer, f"{codes} holds", places)
        problem = None
    except UserError as error:
        if path:
            raise
        problem = str(error)
    if problems := list(filter(None, dist.all_gather(problem))):
        notice(f"No images will be written: {problems[0]}")
        return None
    check_shape(f"{codes} has", codes.grids, codes.n_embed, tokenizer)
    if tokenizer.file["path"] in (path, *near):  # the user has named this file
        codes.tokenizer = (codes.tokenizer or {}) | tokenizer.identity()
    return tokenizer.network


def keep_tokenizer(codes: Any, run_folder: Path) -> None:
    """Give a run its own copy of its codes' tokenizer, so that it can outlive both."""
    name = _copy_name(codes.tokenizer["id"])
    if (run_folder / name).exists():
        return
    if (copy := Path(str(codes), name)).exists():
        with open(copy, "rb") as source, replacing(run_folder / name) as file:
            shutil.copyfileobj(source, file)
        return
    with suppress(UserError):  # older codes have no copy, and their tokenizer may be gone
        near = getattr(codes, "places", [])
        open_tokenizer(None, torch.device("cpu"), codes.tokenizer, "", near).save_in(run_folder)


def check_codes(subject: str, made_by: Identity, given: Identity) -> None:
    """Refuse to use one tokenizer's codes with another tokenizer."""
    if made_by and given and made_by["id"] != given["id"]:
        raise _other_tokenizer(subject, made_by["path"], given["path"])


def _other_tokenizer(subject: str, wanted: str, given: str) -> UserError:
    return UserError(
        f"{subject} the codes of {wanted}, and {given} did not make them: it has other weights. "
        "Use the same tokenizer throughout. With no flag for one, sample.py finds it by itself."
    )


def check_shape(
    subject: str, levels: Collection[str], n_embed: int, tokenizer: LoadedModel
) -> None:
    """Compare levels and vocabulary. For codes that record no tokenizer, that is the only check."""
    own = tokenizer.network
    if list(levels) != list(own.grids) or n_embed > own.n_embed:
        raise UserError(
            f"{subject} {n_embed} codes on the levels {', '.join(levels)}, but {tokenizer} has "
            f"{own.n_embed} on {', '.join(own.grids)}. Give the tokenizer that made them."
        )
