"""Finds the tokenizer that made a set of codes, and keeps copies of it where they are needed."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from distributed.checkpoint import replacing
from errors import UserError
from model.spec import DataSpec
from model.tokenizer import tokenizer_id

from .console import notice
from .models import LoadedModel, build_model, open_model


def _copy_name(identifier: str | None) -> str:
    return f"tokenizer-{identifier}.pt"


def _locate(codes: DataSpec, places: Sequence[str | None]) -> str | None:
    """A copy in one of the folders among `places`, or else the first model among them."""
    known = [place for place in places if place]
    copies = [os.path.join(place, _copy_name(codes.tokenizer)) for place in known]
    models = [x for x in known if x.startswith("hf://") or os.path.isfile(x) or _is_diffusers(x)]
    return next(iter([*filter(os.path.exists, copies), *models]), None)


def _is_diffusers(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "config.json"))


def open_tokenizer(
    path: str | None,
    device: torch.device,
    codes: DataSpec,
    subject: str,
    places: Sequence[str | None] = (),
    kind: str | None = None,
    old_relu: bool | None = None,
) -> LoadedModel:
    """The tokenizer that made `codes`: the file `path`, or else one from `places`.

    `places` has folders that may hold a copy, and ends with the original's path, if that is known.
    `subject` begins an error message, as in "codes/ holds".
    """
    found = _locate(codes, places)
    made_by = places[-1] if places else None
    if not (path := path or found):
        where = f"{made_by}, which is no longer there" if made_by else "an unknown tokenizer"
        raise UserError(f"{subject} the codes of {where}. Give that file with --tokenizer.")
    recorded = codes if codes.tokenizer else DataSpec()
    old_relu = old_relu or recorded.old_relu
    tokenizer = open_model(path, device, None, kind, recorded.size, old_relu, tokenizer=True)
    if codes.tokenizer and not codes.encoder and found not in (None, path):
        original = open_model(str(found), torch.device("cpu"), tokenizer=True, quiet=True)
        if tokenizer_id(original.network) == codes.tokenizer:  # older codes record no encoder
            codes = replace(codes, encoder=original.codes_spec().encoder)
    return matching(tokenizer, codes, subject, made_by)


def matching(
    tokenizer: LoadedModel, codes: DataSpec, subject: str, made_by: str | None
) -> LoadedModel:
    """The tokenizer with the weights that made `codes`, which may not be its EMA."""
    settings = (
        {"old_relu": True} if codes.old_relu and "old_relu" in tokenizer.file.architecture else {}
    )
    for state in tokenizer.states:
        candidate = tokenizer
        if settings or state != tokenizer.state:
            candidate = tokenizer.rebuilt(state, **settings)
        if not codes.difference(candidate.codes_spec(), ["tokenizer"]):
            if state != tokenizer.state:
                notice(f"The codes are from `{state}`, so those weights are used instead.")
            _check_shape(candidate, codes, subject)
            return candidate
    raise UserError(
        f"{subject} the codes of {made_by or 'another tokenizer'}, and {tokenizer.file.path} did "
        "not make them: it has other weights. Use the same tokenizer throughout. With no flag for "
        "one, sample.py finds it by itself."
    )


def _check_shape(tokenizer: LoadedModel, codes: DataSpec, subject: str) -> None:
    """For codes that record no tokenizer, this is the only check."""
    own = tokenizer.network
    levels = list(codes.grids or own.grids)
    if levels != list(own.grids) or (codes.n_embed or 0) > own.n_embed:
        raise UserError(
            f"{subject} {codes.n_embed} codes on the levels {', '.join(levels)}, but {tokenizer} "
            f"has {own.n_embed} on {', '.join(own.grids)}. Give the tokenizer that made them."
        )


def places_near(generator: LoadedModel) -> list[str | None]:
    """Where its tokenizer may be: its own folder, its run's, its codes', and the original path."""
    folder = os.path.dirname(os.path.realpath(generator.file.path))
    data = generator.file.data
    near = [os.path.relpath(folder), os.path.relpath(os.path.dirname(folder))]
    return [*near, data.get("path"), data.get("tokenizer_path")]


def attach_tokenizer(
    model: LoadedModel, path: str | None, kind: str | None = None, old_relu: bool | None = None
) -> None:
    """Give a generator the tokenizer that decodes its samples, if it has one or `path` is one."""
    spec = model.spec
    subject = f"{model.file.path} was trained on"
    if path and model.is_tokenizer:
        raise UserError(f"--tokenizer or --vqvae does not apply to {model}. Drop it.")
    if model.file.tokenizer and not path:
        model.tokenizer = build_model(model.file.tokenizer, model.device, quiet=True)
    elif path or spec.content != "pixels":
        model.tokenizer = open_tokenizer(
            path, model.device, spec, subject, places_near(model), kind, old_relu
        )
    if model.tokenizer and spec.grids and not spec.tokenizer:
        model.tokenizer = sized_for(model.tokenizer, *next(iter(spec.grids.items())))


def sized_for(tokenizer: LoadedModel, level: str, grid: Sequence[int]) -> LoadedModel:
    """The tokenizer at the image size that gives this grid."""
    own = tokenizer.network
    sides = zip(own.config.size, own.grids[level], grid[-2:])
    return tokenizer.rebuilt(size=tuple(side // has * wanted for side, has, wanted in sides))


def save_copy(tokenizer: LoadedModel, folder: Path) -> None:
    """Store it beside its codes, or in the run of a generator of them."""
    with replacing(folder / _copy_name(tokenizer_id(tokenizer.network))) as file:
        torch.save(tokenizer.weights_only().as_dict(), file)


def keep_copy(codes: DataSpec, places: Sequence[str | None], run_folder: Path) -> None:
    """Give a run its own copy of its codes' tokenizer, so that it can outlive both."""
    name = _copy_name(codes.tokenizer)
    if (run_folder / name).exists() or not (found := _locate(codes, places)):
        return
    if os.path.basename(found) == name:
        with open(found, "rb") as source, replacing(run_folder / name) as file:
            shutil.copyfileobj(source, file)
    else:
        with suppress(UserError):  # older codes have no copy, and their tokenizer may have changed
            save_copy(open_tokenizer(found, torch.device("cpu"), codes, ""), run_folder)
