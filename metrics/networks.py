"""From `--features` and `--perceptual` to a network on every rank. Both take NAME, NAME@SIZE and NAME=FILE."""

import hashlib
import io
import json
import logging
import os
import re
import socket
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

import distributed as dist
from errors import UserError, import_extra
from model.tokenizer import digest
from runtime.console import notice

from .features import Distance, Features, InceptionFeatures, Perceptual, TimmFeatures, VGGStages
from .i3d import I3D

_Network = TypeVar("_Network", bound=nn.Module)

_FIDELITY = "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0"
_INCEPTION_URL = f"{_FIDELITY}/weights-inception-2015-12-05-6726825d.pth"
_VGG_URL = "https://download.pytorch.org/models/vgg16-397923af.pth"
_LPIPS_URL = f"{_FIDELITY}/weights-vgg16-lpips.pth"
_LPIPS_DIGEST = "9153a2043dccf3b5"  # of version 0.1's five layers, which several projects pass on in their own files
_I3D_FILE = "the Kinetics-400 I3D as a plain state dict, such as VideoGPT's i3d_pretrained_400.pt"
_FETCH_SECONDS = 3600
_WEIGHTS = (".safetensors", ".pth", ".pt", ".bin")


class _Choice(NamedTuple):
    flag: str
    name: str
    size: int | None
    files: list[str]

    def __str__(self) -> str:
        return self.name + (f"@{self.size}" if self.size else "")


def load_features(text: str | None, device: torch.device) -> Features | None:
    """With no `text`, Inception if it can be had."""
    return _load("--features", text, "inception", _inception, _other_features, device)


def load_distance(text: str | None, device: torch.device) -> Distance | None:
    """With no `text`, LPIPS if it can be had."""
    return _load("--perceptual", text, "lpips", _lpips, _timm_distance, device)


def load_perceptual(text: str, device: torch.device) -> Perceptual | None:
    """The training loss that `--perceptual` names, or None for `none`."""
    distance = load_distance(text, device)
    return None if distance is None else Perceptual(distance)


def _load(
    flag: str,
    text: str | None,
    standard: str,
    build_standard: Callable[[_Choice], _Network],
    build_other: Callable[[_Choice], _Network],
    device: torch.device,
) -> _Network | None:
    if text == "none":
        return None
    choice = _parse(flag, text or standard, standard)
    # One rank of each node goes first, and the others find its download. All must agree on a failure.
    for first in (True, False):
        problem = None
        if first == (dist.get_local_rank() == 0):
            try:
                with dist.extra_time(_FETCH_SECONDS), torch.random.fork_rng(devices=[]):
                    network = (build_standard if choice.name == standard else build_other)(choice)
            except (UserError, dist.CheckpointError) as error:
                problem = str(error)
        if problem := next(filter(None, dist.all_gather(problem)), None):
            if text:
                raise UserError(problem)
            notice(f"warning: going on with {flag} none. {problem}")
            return None
    if len(set(dist.all_gather(digest(network.state_dict().values())))) > 1:
        raise UserError(
            f"{flag} {choice}: the ranks have different weights. Copy one file to all nodes."
        )
    return network.to(device).eval().requires_grad_(False)


def _parse(flag: str, text: str, standard: str) -> _Choice:
    if "=" not in text and (text.endswith(_WEIGHTS) or os.path.isfile(text)):
        name = "inception" if "inception-2015" in Path(text).name else _network_in(Path(text))
        return _Choice(flag, name, None, [text])
    match = re.fullmatch(r"(?:timm/)?([\w.-]+)(?:@([1-9]\d{0,3}))?(?:=(.+))?", text)
    if not match:
        raise UserError(
            f"{flag} {text}: give none, {standard} or a timm name; for weights in a file, NAME=FILE."
        )
    name, size, files = match.groups()
    if size and name in (standard, "i3d"):
        raise UserError(f"{flag} {text}: {name} is defined with its own size. Drop @{size}.")
    paths = [] if files is None else files.split(",") if name == "lpips" else [files]
    return _Choice(
        flag, name, int(size) if size else None, [os.path.expanduser(path) for path in paths]
    )


def _network_in(file: Path) -> str:
    """Weights do not name their network, so go by the hub's config.json, or by a name such as vgg16-397923af.pth."""
    if file.stem in ("model", "pytorch_model"):
        try:
            return str(json.loads(file.with_name("config.json").read_bytes())["architecture"])
        except (OSError, ValueError, KeyError, TypeError):
            pass
    return "i3d" if file.name.startswith("i3d") else re.split(r"[.-]", file.name)[0]


def _fetch(choice: _Choice, *urls: str) -> list[str]:
    """The user's own files, or else those in torch's cache, which are downloaded if need be."""
    usage = f"{choice.flag} {choice}={','.join(url.rpartition('/')[2] for url in urls)}"
    if choice.files:
        if len(choice.files) != len(urls):
            raise UserError(f"{choice.flag} {choice} takes {len(urls)} files, as in {usage}")
        return choice.files
    paths = [Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2]) for url in urls]
    patience = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)  # a firewall may never answer
    try:
        for url, path in zip(urls, paths):
            if not path.exists():
                if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
                    raise OSError("HF_HUB_OFFLINE is set")
                notice(f"Fetching {url}")
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.hub.download_url_to_file(url, str(path))
    except OSError as error:
        raise UserError(
            f"{choice.flag} {choice}: cannot fetch its weights ({error}). Download {' and '.join(urls)} elsewhere, "
            f"and give {usage}"
        ) from error
    finally:
        socket.setdefaulttimeout(patience)
    return list(map(str, paths))


def _read(
    path: str, wanted: str = "the network's weights alone, as a state dict"
) -> dict[str, Tensor]:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise UserError(
                f"{path} is a TorchScript program, and opening it could run code. Give {wanted}."
            )
    if path.endswith(".safetensors"):
        safetensors = import_extra("safetensors", "safetensors", path)
        try:
            with safetensors.safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"cannot read {path}: {error}") from error
    state = dist.load_checkpoint(path)
    if not (
        isinstance(state, dict)
        and state
        and all(isinstance(value, Tensor) for value in state.values())
    ):
        raise UserError(f"{path} is not a state dict. Give {wanted}.")
    return state


def _is_published(path: str, url: str) -> bool:
    """By torch's convention, a published file's name ends with the start of its SHA-256."""
    total = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            total.update(block)
    return total.hexdigest().startswith(url.removesuffix(".pth").rpartition("-")[2])


def _misfit(choice: _Choice, files: list[str], wanted: str) -> UserError:
    return UserError(
        f"{choice.flag} {choice}: the weights in {' and '.join(files)} do not fit it. Give {wanted}"
    )


def _inception(choice: _Choice) -> Features:
    fidelity = import_extra("torch_fidelity", "torch-fidelity", f"{choice.flag} inception")
    (path,) = _fetch(choice, _INCEPTION_URL)
    checked = io.BytesIO()  # the library would open the file itself in a way that runs code
    torch.save(_read(path), checked)
    checked.seek(0)
    try:
        network = fidelity.FeatureExtractorInceptionV3(
            "inception", ["2048", "logits_unbiased"], checked
        )
    except RuntimeError as error:
        raise _misfit(choice, [path], f"a copy of {_INCEPTION_URL}") from error
    if not choice.files or _is_published(path, _INCEPTION_URL):
        return InceptionFeatures("inception", network)
    notice(
        f"warning: {path} is not the published file, so its scores are not called FID, KID or Inception score"
    )
    return InceptionFeatures("other_inception", network)


def _i3d(choice: _Choice) -> Features:
    if not choice.files:
        raise UserError(
            f"{choice.flag} i3d is never downloaded. Give {choice.flag} i3d=FILE, with {_I3D_FILE}."
        )
    network, state = (
        I3D(),
        {key.removeprefix("module."): x for key, x in _read(choice.files[0], _I3D_FILE).items()},
    )
    try:
        network.load_state_dict(
            {ours: state[theirs] for ours, theirs in network.shared_keys().items()}
        )
    except (KeyError, RuntimeError) as error:
        raise _misfit(choice, choice.files, f"{_I3D_FILE}.") from error
    return network


def _other_features(choice: _Choice) -> Features:
    return _i3d(choice) if choice.name == "i3d" else _timm_features(choice)


def _lpips(choice: _Choice) -> Distance:
    files = _fetch(choice, _VGG_URL, _LPIPS_URL)
    from torchvision.models import vgg  # slow to import

    layers, (trunk, heads) = vgg.make_layers(vgg.cfgs["D"]), map(_read, files)
    try:
        layers.load_state_dict({name: trunk[f"features.{name}"] for name in layers.state_dict()})
        weights = [
            heads[f"lin{n}.model.1.weight"].reshape(width)
            for n, width in enumerate((64, 128, 256, 512, 512))
        ]
    except (KeyError, RuntimeError) as error:
        raise _misfit(
            choice, files, f"copies of {_VGG_URL} and {_LPIPS_URL}, in this order"
        ) from error
    if not choice.files or (_is_published(files[0], _VGG_URL) and digest(weights) == _LPIPS_DIGEST):
        return Distance("lpips", VGGStages(layers), weights=weights)
    notice(
        f"warning: {' and '.join(files)} are not the published files, so their distance is not called LPIPS"
    )
    return Distance("other_vgg16", VGGStages(layers), weights=weights)


def _timm(choice: _Choice, **options: Any) -> tuple[Any, tuple[int, int], bool]:
    """The model, the size that it is to see, and whether it can see no other."""
    timm = import_extra("timm", "timm", f"{choice.flag} {choice}")
    try:
        config = timm.get_pretrained_cfg(choice.name, allow_unregistered=False)
    except RuntimeError as error:
        raise UserError(
            f"{choice.flag} {choice}: timm has no such model. Try resnet18.a1_in1k or "
            "vit_large_patch14_dinov2.lvd142m; for weights in a file, NAME=FILE."
        ) from error
    side = choice.size or (
        224 if "dinov2" in choice.name else None
    )  # as published distances are taken
    size = (side, side) if side else config.input_size[1:]
    if config.fixed_input_size:
        options["img_size"] = size
    if choice.files:
        options["pretrained_cfg_overlay"] = {"state_dict": _read(choice.files[0])}
    logging.getLogger("timm").setLevel(logging.ERROR)
    try:
        return (
            timm.create_model(choice.name, pretrained=True, **options),
            size,
            config.fixed_input_size,
        )
    except MemoryError:
        raise
    except Exception as error:  # the hub's client raises many kinds
        reason = str(error).partition("\n")[0][:160]
        if choice.files:
            raise _misfit(choice, choice.files, f"timm's file for this model ({reason})") from error
        raise UserError(
            f"{choice.flag} {choice}: cannot fetch or build it ({reason}). Download model.safetensors from "
            f"https://huggingface.co/{config.hf_hub_id} elsewhere, and give {choice.flag} {choice}=model.safetensors"
        ) from error


def _tried(choice: _Choice, network: _Network, *inputs: Tensor) -> _Network:
    """A network that cannot take its size must say so now, not at the first score."""
    try:
        with torch.no_grad():
            network.eval()(*inputs)
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"{choice.flag} {choice} does not run ({error}). Try a larger @SIZE, or none."
        ) from error
    return network


def _timm_features(choice: _Choice) -> Features:
    network, size, _ = _timm(choice)
    return _tried(choice, TimmFeatures(str(choice), network, size), torch.zeros(1, 3, 8, 8))


def _timm_distance(choice: _Choice) -> Distance:
    network, size, fixed = _timm(choice, features_only=True)
    distance = Distance(
        str(choice), network, network.pretrained_cfg, size if fixed or choice.size else None
    )
    return _tried(choice, distance, *torch.zeros(2, 1, 3, 8, 8))
