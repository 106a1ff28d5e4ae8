"""Brings a checkpoint or a set of codes up to date. No other file knows about old formats."""

import hashlib
import os
import unicodedata

from torch.optim.optimizer import StateDict

from .spec import JsonObject, class_numbers

FORMAT = 3  # of checkpoints and exports
CODES_FORMAT = 2

_DECAY_LR = {"gan": "late_linear", "magvit": "linear", "transformer": "cosine"}
_ADVERSARIAL_STATE = ("discriminator", "d_optimizer", "lecam", "adaptive")
_PIXEL_FLAGS = ("crop", "resample", "range", "raw_pixels", "frames", "frame_stride", "fps")


def migrate(file: StateDict) -> StateDict:
    """Update a loaded checkpoint, snapshot or export in place, and return it."""
    if file["format"] == 1:
        _from_format_1(file)
    if file["format"] == 2:
        _from_format_2(file)
    return file


def migrate_codes(meta: JsonObject) -> JsonObject:
    """The `meta` of a set of codes, in the present format."""
    if meta.get("format", 1) == CODES_FORMAT:
        return meta
    tokenizer = meta.get("tokenizer") or {}
    paths = {"tokenizer_path": tokenizer.get("path"), "tokenizer_folder": tokenizer.get("absolute")}
    return meta | {"content": "codes"} | _codes_spec(tokenizer) | paths


def path_hash(path: str) -> str:
    """Checkpoints recognise a path by this, because an absolute path is private."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _from_format_1(file: StateDict) -> None:
    file["format"] = 2
    flags = file.get("flags", {})
    data = file.get("data", {})
    state = file["state"]
    if "classes" in data:
        data["classes"] = [unicodedata.normalize("NFC", name) for name in data["classes"]]
    if "fingerprint" in data and data.pop("reading", 1) == 1:
        data["fingerprint"] = None  # it was computed in another way, so only the length is compared

    if file["kind"] in _DECAY_LR and "run" in file:
        flags["sched"] = _DECAY_LR[file["kind"]] if flags.pop("decay_lr", None) else "none"
    if file["kind"] not in ("pixelsnail", "transformer") and "run" in file:
        flags["all_splits"] = True  # everything in DATA was read
    if file["kind"] == "magvit":
        flags["fps"] = 0  # each video was read at its own rate
    if file["kind"] == "transformer" and "run" in file:
        flags["token_dropout"] = 0.0
    unused = flags.get("gan_weight") == 0 and not state.get("d_optimizer", {}).get("state")
    if file["kind"] == "magvit" and unused:  # the discriminator was built, but never trained
        file["state"] = {name: x for name, x in state.items() if name not in _ADVERSARIAL_STATE}
    if run := file.get("run"):
        run["origin"] = run.get("origin") and path_hash(run["origin"])


def _from_format_2(file: StateDict) -> None:
    """Format 3 gathers in `spec` what was spread over the flags, the data and the architecture."""
    file["format"] = 3
    flags = file.get("flags", {})
    data = file.get("data", {})
    architecture = file["architecture"]
    spec = {name: flags.get(name) for name in (*_PIXEL_FLAGS, "label_dropout")}
    spec |= {name: architecture.get(name) for name in ("size", "channels")}
    spec["classes"] = data.pop("classes", None) or class_numbers(architecture.get("n_class", 0))
    spec["used"] = data.pop("used", ())
    spec["vectors"] = bool(data.get("vectors"))
    spec["text_encoder"] = architecture.get("text_id") or None
    if data.pop("vectors_omitted", False):
        del data["vectors"]

    if "tokenizer" in data or file["kind"] in ("transformer", "pixelsnail"):
        tokenizer = data.pop("tokenizer", None) or {}
        data["tokenizer_path"] = tokenizer.get("absolute") or tokenizer.get("path")
        spec |= {"content": "codes"} | _codes_spec(tokenizer)
    if file["kind"] == "transformer":
        spec["grids"] = dict(zip(architecture["levels"], architecture["grids"]))
        spec["n_embed"] = architecture["n_embed"]
    if file["kind"] == "pixelsnail":
        spec["n_embed"] = architecture["n_embed"]
    file["spec"] = spec

    for stored in (flags, file.get("run", {}).get("defaults", {})):
        if "fooling" in stored:
            stored["adversarial_share"] = stored.pop("fooling")
    if file["kind"] == "vqgan" and "run" in file:
        flags |= {"d_style": "fine", "gan_weight_at": "pixels", "restart_after": 0}
    if run := file.get("run"):
        run["code"] = {}  # the upgrade changed every file, so these hashes would reveal no edit
        run["health"] = {}  # it watched another loss
        if file["kind"] == "vqvae" and run.get("val"):
            run["val"] += "mse + latent"  # what its val_loss measured
        run["optimizer_classes"] = run.pop("families", {})


def _codes_spec(tokenizer: JsonObject) -> JsonObject:
    """From the record of a tokenizer, which also described the windows that it encoded."""
    spec: JsonObject = {
        x: tokenizer[x] for x in ("size", "old_relu", "frames", "frame_stride") if x in tokenizer
    }
    if "fps" in tokenizer:
        spec["fps"] = tokenizer["fps"] * tokenizer.get("frame_stride", 1)
    return spec | {"tokenizer": tokenizer.get("id")}
