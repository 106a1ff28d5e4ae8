"""Opens a trainer's DATA and --val as its flags say, and describes them."""

import os
from argparse import Namespace
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch

import dataset
import distributed as dist
import media
from cli.console import notice, some
from cli.ranks import check_same
from errors import UserError, as_user_error
from model.spec import CODE_FIELDS, DataSpec
from model.tokenizer import Tokenizer
from sources.data import Data
from sources.loader import Samples
from sources.options import ReadOptions

from .startup import warn_unused

if TYPE_CHECKING:
    from model.text import TextEncoder

_VECTORS = 256  # label vectors that a checkpoint keeps, to sample with
_OTHER_CONTENT = {
    "codes": "continuous latents, and this model needs discrete codes. Use train_diffusion.py.",
    "latents": (
        "discrete codes, and diffusion needs continuous latents. Use train_transformer.py, or "
        "extract with a KL autoencoder such as hf://stabilityai/sd-vae-ft-mse."
    ),
}


def _wants_labels(args: Namespace) -> bool | None:
    """--cond if it is set. Otherwise labels are used if the starting checkpoint had any."""
    if "cond" not in args or getattr(args, "text_encoder", None):
        return False
    if args.cond is None:
        return None if args.start.file and args.start.file.spec.classes else False
    return args.cond


def open_data(
    args: Namespace, labels: bool = False, captions: bool = False
) -> tuple[Data, Data | None]:
    """The images of DATA and of --val, or their clips if there is a flag --frames.

    The samples have labels under --cond, or with `labels`. They have captions with `captions`.
    """
    names = ("size", "channels", "crop", "resample", "frames", "frame_stride")
    spec = DataSpec().updated(**{name: getattr(args, name, None) for name in names})
    options = ReadOptions.of(args)
    wanted = labels or _wants_labels(args)
    data = dataset.open_pixels(
        args.path, spec, options, wanted, training=True, mirror=args.mirror, held_out=args.val
    )
    val = None
    if args.val:
        split = (
            getattr(args, "val_split", None) or (args.val == args.path and options.split) or None
        )
        source = getattr(args, "val_source", None) or options.source
        options = options._replace(split=split, source=source)
        val = dataset.open_pixels(
            args.val, data.base_spec, options, None if data.classes else False
        )
        if data.base_spec.source_size != val.base_spec.source_size:
            raise UserError(f"only one of {data} and --val {val} has source images. Give both.")
    if captions:
        for own in filter(None, (data, val)):
            own.use_captions()
    return data, val


def open_codes(
    args: Namespace, flag: str = "tokenizer", n_embed: int | None = None, content: str = "codes"
) -> tuple[Data, Data | None, Tokenizer | None]:
    """The codes or latents of DATA and of --val, and their tokenizer if it is found.

    `flag` may name that tokenizer. `n_embed` is the vocabulary of codes that record none.
    """
    from cli.tokenizers import open_tokenizer
    from sources.codes import open_codes as read

    sources = getattr(args, "source_column", "none") != "none"
    data = read(args.path, _wants_labels(args), n_embed, sources)
    if data.base_spec.content != content:
        raise UserError(f"{data} holds {_OTHER_CONTENT[content]}")
    # A flag that is restored on a resume may be out of date, so it is only a place to look.
    given = args.start.typed.get(flag)
    if given and not os.path.exists(given) and not given.startswith("hf://"):
        if not data.base_spec.tokenizer:
            raise UserError(f"--{flag} {given} does not exist.")
        notice(f"--{flag} {given} does not exist, so the codes' own tokenizer is used")
        given = None
    places = [args.out, getattr(args, flag), *data.tokenizer_places]
    tokenizer = problem = None
    try:
        tokenizer = open_tokenizer(given, args.device, data.base_spec, f"{data} holds", places)
    except UserError as error:
        if given:
            raise
        problem = str(error)
    if problems := list(filter(None, dist.all_gather(problem))):
        if args.val and args.features != "none":
            raise UserError(
                f"--features scores images, so it needs the tokenizer. Give --{flag} FILE."
            )
        notice(f"No images will be written: {problems[0]}")
        tokenizer = None
    elif tokenizer and tokenizer.file.path == getattr(args, flag):  # the user has named this file
        if not (data.base_spec.tokenizer or n_embed) and args.path != "demo":
            data = read(args.path, _wants_labels(args), tokenizer.network.n_embed)
        known = tokenizer.codes_spec()
        data.base_spec = data.base_spec.updated(tokenizer=known.tokenizer, encoder=known.encoder)
        data.base_spec = data.base_spec.updated(size=known.size, old_relu=known.old_relu)
        data.tokenizer_places = [data.path, tokenizer.file.path]
    network = tokenizer.network if tokenizer else None
    check_same({"the tokenizer": network})

    val = None
    if args.val:
        val = read(args.val, bool(data.classes), data.base_spec.n_embed, sources)
        if data.base_spec.source_size != val.base_spec.source_size:
            raise UserError(f"--val {val} and {data} differ in their sources. Extract both alike.")
        if difference := val.base_spec.difference(data.base_spec, CODE_FIELDS):
            raise UserError(
                f"--val {val} and {data} differ in their {difference}. Extract both in the "
                "same way."
            )
        with as_user_error(f"--val {val} and {data}"):
            val.renumber(data.classes)
    if not (data.uniform and (val is None or val.uniform)):
        raise UserError(
            f"{val if data.uniform else data} holds whole videos of different lengths. "
            "Extract windows with extract_code.py --frames 9."
        )
    return data, val, network


def open_text_encoder(args: Namespace) -> "TextEncoder | None":
    """The encoder that --text_encoder names. A resume takes only the one that it began with."""
    if not args.text_encoder:
        warn_unused(args, "without --text_encoder", "text_length")
        return None
    if args.cond:
        raise UserError("--cond and --text_encoder exclude each other. Name the class in captions.")
    from model.text import TextEncoder

    resumed = args.start.resumed
    with dist.extra_time(), as_user_error():  # it may be downloaded
        text = TextEncoder(
            args.text_encoder, args.text_length, resumed and resumed.spec.text_encoder
        )
    text.cache_bytes = args.decoded_gb * 2**30
    check_same({"--text_encoder": text.id})
    return text


def use_captions(text: "TextEncoder", *datasets: Data | None) -> None:
    """Make each sample come with its caption, and say how many the encoder cannot take whole."""
    for data in filter(None, datasets):
        losses = [torch.zeros(2, dtype=torch.long)]
        data.use_captions(lambda texts: losses.append(text.tokens.losses(texts)))  # noqa: B023
        data.base_spec = data.base_spec.updated(text_encoder=text.id)
        counts = dist.all_reduce(torch.stack(losses).sum(0))
        for line in text.tokens.warnings(counts, f"of {len(data):,} captions in {data}"):
            notice(line)


def spec_of(data: Data, flags: Mapping[str, Any]) -> DataSpec:
    """The data's own description. What a user's dataset does not say, the flags may."""
    names = ("size", "channels", "label_dropout")
    unknown = [name for name in names if getattr(data.spec, name) is None]
    if data.spec.content != "pixels":
        unknown = ["label_dropout"]
    return data.spec.updated(**{name: flags.get(name) for name in unknown})


def data_record(data: Data) -> dict[str, Any]:
    """What a checkpoint keeps about its data that must not be shared."""
    record = {"path": data.path, "length": len(data)}
    record |= {"fingerprint": data.fingerprint(), "contents": data.contents()}
    if data.spec.vectors:
        record["vectors"] = data.label_vectors(_VECTORS)
    if data.tokenizer_places:
        record["tokenizer_path"] = data.tokenizer_places[-1]
    return record


def describe_data(data: Data) -> str:
    spec, text = data.spec, f"{data}: {len(data):,} samples"
    if spec.content == "pixels" and spec.size:
        text += f" at {media.format_size(spec.size)} px"
    if spec.content == "pixels" and spec.fps:
        text += f" and {spec.fps:g} frames a second"
    if spec.source_size:
        text += f", with sources of {media.format_size(spec.source_size)} px"
    if spec.vectors:
        text += f", with label vectors of {len(spec.classes)}"
    elif spec.classes:
        text += f" in {len(spec.classes):,} classes ({some(spec.classes, 10)})"
    return text


def data_warnings(data: Data) -> list[str]:
    used, classes = set(data.spec.used), data.spec.classes
    lines = list(filter(None, [data.enlarged()]))
    if empty := [name for number, name in enumerate(classes) if used and number not in used]:
        lines.append(
            f"warning: {len(empty):,} of the {len(classes):,} classes have no sample: "
            f"{some(empty, 5)}. They are never sampled, but each takes weights. To avoid that, use "
            "class names, or numbers from 0 with no gaps."
        )
    return lines


def check_data_flags(
    flags: Mapping[str, Any], typed: Collection[str], data: Samples, val: Samples | None
) -> None:
    """Refuse a flag that only the dataset could apply, if the dataset does not say that it does."""
    if flags["val"] and val is None:
        raise UserError("--val does nothing, because the script gives Run(...) no `val`. Drop it.")
    if (
        "label_column" in typed
        and flags["label_column"] != "none"
        and not getattr(data, "classes", None)
    ):
        raise UserError("--label_column does nothing, because this run uses no labels. Drop it.")
    for name in ("mirror", "crop", "resample"):
        value = flags.get(name)
        if (value is True or (value and name in typed)) and not _has_setting(data, name, value):
            raise UserError(
                f"--{name} does nothing, because {type(data).__name__} does not apply it. "
                f"{'Give --no-mirror' if value is True else 'Drop the flag'}, or apply it in the "
                f"dataset and set its attribute `{name}` to {value!r}."
            )


def _has_setting(data: object, name: str, value: object) -> bool:
    """It also looks inside torch's Subset and ConcatDataset."""
    if hasattr(data, name):
        return getattr(data, name) == value
    parts = [data.dataset] if hasattr(data, "dataset") else getattr(data, "datasets", [])
    return bool(parts) and all(_has_setting(part, name, value) for part in parts)
