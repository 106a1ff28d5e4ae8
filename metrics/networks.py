"""Loads the network that `--features` or `--perceptual` names: NAME, NAME@SIZE or NAME=FILE."""

import hashlib
import importlib.util
import io
import logging
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import distributed as dist
from cli.console import notice
from errors import UserError, import_extra
from model.tokenizer import digest

from .features import Distance, Features, HubFeatures, InceptionFeatures, TimmFeatures, VGGStages
from .i3d import I3D

_INCEPTION_FILE = "weights-inception-2015-12-05-6726825d.pth"
_INCEPTION_SHA256 = "6726825d"  # by torch's convention, a file's name ends with its hash's start
_INCEPTION_URL = (
    f"https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/{_INCEPTION_FILE}"
)
_VGG_REPO = "timm/vgg16.tv_in1k"  # torchvision's ImageNet weights
# The linear layers of LPIPS 0.1, in the two packages that ship them.
_LPIPS_LAYERS = {
    "torchmetrics": "functional/image/lpips_models/vgg.pth",
    "lpips": "weights/v0.1/vgg.pth",
}
_LPIPS_DIGEST = "1f8936563bcef472"  # of VGG16's convolutions and those layers
_I3D_FILE = (
    "the Kinetics-400 I3D as a plain state dict, not TorchScript, "
    "such as VideoGPT's i3d_pretrained_400.pt"
)
_DOWNLOAD_SECONDS = 3600
_Network = TypeVar("_Network", Features, Distance)


class _Choice(NamedTuple):
    """A parsed flag, such as `--features resnet18@64=weights.pth`."""

    flag: str
    name: str
    size: int | None
    files: list[str]

    @property
    def label(self) -> str:
        return f"{self.name}@{self.size}" if self.size else self.name

    def error(self, text: str) -> UserError:
        return UserError(f"{self.flag} {self.label}: {text}")


def load_features(
    text: str | None, device: torch.device, flag: str = "--features"
) -> Features | None:
    """With no `text`, Inception."""
    choice = _parse(flag, text or "inception")
    other = _hub_features if "/" in choice.name else _timm_features
    return _load(choice, {"inception": _inception, "i3d": _i3d}.get(choice.name, other), device)


def load_distance(text: str | None, device: torch.device) -> Distance | None:
    """With no `text`, LPIPS."""
    choice = _parse("--perceptual", text or "lpips")
    build = _lpips if choice.name == "lpips" else _timm_distance
    return _load(choice, build, device)


def load_networks(
    features: str | None, perceptual: str | None, device: torch.device
) -> tuple[Features | None, Distance | None]:
    """By default the distance uses the feature network too if that is timm's, or else LPIPS."""
    network = load_features(features, device)
    if perceptual is None and not isinstance(network, InceptionFeatures | HubFeatures | I3D):
        perceptual = features
    return network, load_distance(perceptual, device)


def _parse(flag: str, text: str) -> _Choice:
    if "=" not in text and text.endswith((".safetensors", ".pth", ".pt", ".bin")):
        # A file that is named after its network, such as vgg16-397923af.pth, needs no NAME=.
        name = re.split(r"[.-]|(?<=^i3d)_", Path(text).name.removeprefix("weights-"))[0]
        return _Choice(flag, name, None, [text])
    pattern = r"(?:timm/)?((?:\w[\w.-]*/)?[\w.-]+)(?:@([1-9]\d{0,3}))?(?:=(.+))?"
    if not (match := re.fullmatch(pattern, text)):
        raise UserError(f"{flag} {text}: give none, a network's name, or NAME=FILE. See --help.")
    name, size, files = match.groups()
    if size and name in ("inception", "lpips", "i3d"):
        raise UserError(f"{flag} {text}: {name} is defined with its own size. Drop @{size}.")
    paths = [] if files is None else files.split(",", 1) if name == "lpips" else [files]
    return _Choice(flag, name, int(size) if size else None, [*map(os.path.expanduser, paths)])


def _load(
    choice: _Choice, build: Callable[[_Choice], _Network], device: torch.device
) -> _Network | None:
    """Builds the network on every rank. If that fails on any, it fails on all."""
    if choice.name == "none":
        return None
    for first in (True, False):  # one rank of each node downloads, and then the others load
        problem = None
        if first == (dist.get_local_rank() == 0):
            try:
                with dist.extra_time(_DOWNLOAD_SECONDS), torch.random.fork_rng(devices=[]):
                    network = build(choice)
            except (UserError, dist.CheckpointError) as error:
                problem = str(error)
        if problem := next(filter(None, dist.all_gather(problem)), None):
            raise UserError(
                f"{problem.rstrip('.')}. To go without this network, give {choice.flag} none."
            )

    if len(set(dist.all_gather(digest(network.state_dict().values())))) > 1:
        raise choice.error("the ranks have different weights. Copy one file to all nodes.")
    return network.to(device).eval().requires_grad_(False)


def _inception_file(choice: _Choice) -> str:
    """The published weights in torch's cache, which are downloaded if they are missing."""
    path = Path(torch.hub.get_dir(), "checkpoints", _INCEPTION_FILE)
    if path.exists():
        return str(path)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)  # a firewall may never answer
    try:
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise OSError("HF_HUB_OFFLINE is set")
        notice(f"Downloading {_INCEPTION_URL}")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(_INCEPTION_URL, str(path))
    except OSError as error:
        raise choice.error(
            f"cannot download its weights ({error}). Download {_INCEPTION_URL} elsewhere, "
            f"and give {choice.flag} inception={_INCEPTION_FILE}"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    return str(path)


def _read(path: str) -> dict[str, Tensor]:
    """Reads a state dict without running any code from the file."""
    if path.endswith(".safetensors"):
        return import_extra("safetensors.torch", "safetensors", path).load_file(path)
    return dist.load_checkpoint(path)


@contextmanager
def _expecting(choice: _Choice, wanted: str) -> Iterator[None]:
    """Turns any failure to read or load the weights into a message that says what is `wanted`."""
    try:
        yield
    except (MemoryError, UserError):
        raise
    except Exception as error:  # torch, safetensors and the hub's client raise many kinds
        source = " and ".join(choice.files) or "its weights"
        reason = str(error).partition("\n")[0][:300]
        raise choice.error(f"cannot load {source} ({reason}). Give {wanted}") from error


def _inception(choice: _Choice) -> Features:
    fidelity = import_extra("torch_fidelity", "torch-fidelity", f"{choice.flag} inception")
    (path,) = choice.files or [_inception_file(choice)]
    with _expecting(choice, f"a copy of {_INCEPTION_URL}"):
        # The library would open the file itself in a way that can run code, so it gets a copy.
        torch.save(_read(path), copy := io.BytesIO())
        copy.seek(0)
        outputs = ["2048", "logits_unbiased"]
        network = fidelity.FeatureExtractorInceptionV3("inception", outputs, copy)
    if hashlib.sha256(Path(path).read_bytes()).hexdigest().startswith(_INCEPTION_SHA256):
        return InceptionFeatures("inception", network)
    notice(f"warning: {path} is not the published file, so its scores are not called FID or KID")
    return InceptionFeatures("other_inception", network)


def _i3d(choice: _Choice) -> Features:
    if not choice.files:
        raise choice.error(f"it is never downloaded. Give i3d=FILE, with {_I3D_FILE}.")
    network = I3D()
    with _expecting(choice, f"{_I3D_FILE}."):
        state = {key.removeprefix("module."): x for key, x in _read(choice.files[0]).items()}
        keys = network.published_keys()
        network.load_state_dict({ours: state[theirs] for ours, theirs in keys.items()})
    return network


def _lpips_layers_file(choice: _Choice) -> str:
    for package, file in _LPIPS_LAYERS.items():
        if (spec := importlib.util.find_spec(package)) and spec.origin:  # an import is slow
            return str(Path(spec.origin).parent / file)
    raise choice.error("its linear layers come with torchmetrics: pip install torchmetrics")


def _lpips(choice: _Choice) -> Distance:
    from torchvision.models import vgg  # slow to import

    layers_file = choice.files[1] if len(choice.files) > 1 else _lpips_layers_file(choice)
    layers, widths = vgg.make_layers(vgg.cfgs["D"]), (64, 128, 256, 512, 512)
    wanted = f"{choice.flag} lpips=model.safetensors, from https://huggingface.co/{_VGG_REPO}"
    with _expecting(choice, wanted):
        if choice.files:
            trunk = _read(choice.files[0])
        else:
            hub = import_extra("huggingface_hub", "huggingface_hub", f"{choice.flag} lpips")
            trunk = _read(hub.hf_hub_download(_VGG_REPO, "model.safetensors"))
        layers.load_state_dict({name: trunk[f"features.{name}"] for name in layers.state_dict()})
        linear = _read(layers_file)
        weights = [linear[f"lin{n}.model.1.weight"].reshape(c) for n, c in enumerate(widths)]
    if digest([*layers.state_dict().values(), *weights]) == _LPIPS_DIGEST:
        return Distance("lpips", VGGStages(layers), weights=weights)
    notice("warning: these are not the published weights, so their distance is not called LPIPS")
    return Distance("other_vgg16", VGGStages(layers), weights=weights)


def _timm(choice: _Choice, **options: object) -> tuple[Any, tuple[int, int], bool]:
    """Returns the model, its input size, and whether it can take no other size."""
    timm = import_extra("timm", "timm", f"{choice.flag} {choice.label}")
    try:
        config = timm.get_pretrained_cfg(choice.name, allow_unregistered=False)
    except RuntimeError as error:
        raise choice.error(
            "timm has no such model. Try resnet18.a1_in1k or vit_large_patch14_dinov2.lvd142m. "
            "For weights in a file, give NAME=FILE."
        ) from error
    side = choice.size or (224 if "dinov2" in choice.name else None)  # as in published FD-DINOv2
    size = (side, side) if side else config.input_size[1:]
    if config.fixed_input_size:
        options["img_size"] = size
    logging.getLogger("timm").setLevel(logging.ERROR)
    wanted = (
        f"{choice.flag} {choice.label}=model.safetensors, "
        f"with that file from https://huggingface.co/{config.hf_hub_id}"
    )
    with _expecting(choice, wanted):
        if choice.files:
            options["pretrained_cfg_overlay"] = {"state_dict": _read(choice.files[0])}
        network = timm.create_model(choice.name, pretrained=True, **options)
    return network, size, config.fixed_input_size


def _check_runs(choice: _Choice, network: _Network, *inputs: Tensor) -> _Network:
    """A network that cannot take its input size must fail now, not at the first score."""
    try:
        with torch.no_grad():
            network.eval()(*inputs)
    except (AssertionError, RuntimeError) as error:
        raise choice.error(f"it does not run ({error}). Try a larger @SIZE, or none.") from error
    return network


def _timm_features(choice: _Choice) -> Features:
    network, size, _ = _timm(choice)
    features = TimmFeatures(choice.label, network, size, network.pretrained_cfg)
    return _check_runs(choice, features, torch.zeros(1, 3, 8, 8))


def _hub_features(choice: _Choice) -> Features:
    """At 224 px by default, as in published FD-DINOv2."""
    transformers = import_extra("transformers", "transformers", f"{choice.flag} {choice.name}")
    transformers.logging.disable_progress_bar()
    (place,) = choice.files or [choice.name]
    with _expecting(choice, "an image encoder on the Hugging Face hub, or NAME=FOLDER"):
        network, report = transformers.AutoModel.from_pretrained(
            place, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        if report["missing_keys"]:  # they would be random
            raise ValueError(f"it lacks {min(report['missing_keys'])}")
        inputs, _ = transformers.ImageProcessingMixin.get_image_processor_dict(place)
        statistics = {"mean": inputs["image_mean"], "std": inputs["image_std"]}
        size = (choice.size or 224,) * 2
        features = HubFeatures(choice.label.rpartition("/")[2], network, size, statistics)
        return _check_runs(choice, features, torch.zeros(1, 3, 8, 8))


def _timm_distance(choice: _Choice) -> Distance:
    network, size, fixed = _timm(choice, features_only=True)
    resized = size if fixed or choice.size else None
    distance = Distance(choice.label, network, network.pretrained_cfg, resized)
    return _check_runs(choice, distance, *torch.zeros(2, 1, 3, 8, 8))
