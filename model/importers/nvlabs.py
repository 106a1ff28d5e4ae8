"""Reads the pickles of NVlabs' StyleGAN2 and StyleGAN2-ADA, from PyTorch and from TensorFlow.

Both kinds carry the source of their networks, which upstream's loaders execute. Here it is a string that nobody reads.
"""

import io
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import stylegan2_keys as keys
from .stylegan2 import Foreign, ImportedGAN, assemble, is_our_blur, probability
from .unpickle import unpickle

UNTRAINED = "D_untrained"  # the name of a discriminator that our export holds only because their loader demands one

_MAX_FILE_BYTES = 2 << 30  # a snapshot at 1024 pixels has 0.4 GB
_MAX_ENTRIES = 2000  # modules or tensors of one network; it has about 200 of each
_MAX_NAME = 200
_STORAGE_TYPES = {
    "torch.HalfStorage": "<f2",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
}
_LINEAR_LAYERS = ("affine", "embed", "skip", "out")


class _PackedTensor(NamedTuple):
    storage: bytes
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_STAND_INS = {
    "dnnlib.tflib.network.Network": lambda: {},
    "dnnlib.util.EasyDict": lambda: {},
    "torch_utils.persistence._reconstruct_persistent_obj": lambda meta: meta,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": lambda *parts: _PackedTensor(*parts[:4]),
    "torch.storage._load_from_bytes": lambda storage: storage,
}


class _Unsupported(ValueError):
    """A sound network of a kind that ours cannot express."""


def from_nvlabs(path: str | os.PathLike[str]) -> ImportedGAN:
    """Reads a `.pkl` of up to 2 GiB, running no code from it. What is wrong with it comes as a ValueError."""
    size = os.path.getsize(path)
    try:
        if size > _MAX_FILE_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_FILE_BYTES:,}")
        return _import(unpickle(Path(path).read_bytes(), _STAND_INS), size)
    except ValueError as error:
        raise ValueError(f"cannot read {path} as an NVlabs StyleGAN2: {error}") from error
    except (TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        # Any field can be missing or of any type.
        raise ValueError(
            f"cannot read {path} as an NVlabs StyleGAN2: it is damaged, or another kind of file"
        ) from error


def _import(content: Any, file_size: int) -> ImportedGAN:
    if isinstance(content, tuple | list) and len(content) == 3:
        content = dict(zip(("G", "D", "G_ema"), content))
    elif isinstance(content, dict) and ("variables" in content or "module_src" in content):
        content = {"G_ema": content}
    if not isinstance(content, dict) or all(
        content.get(name) is None for name in ("G", "D", "G_ema")
    ):
        raise ValueError("it holds no G, D or G_ema")

    networks: dict[str, Foreign] = {}
    notes, mbstd, multiplier = [], None, None
    for name in ("G_ema", "G", "D"):
        if (source := content.get(name)) is None or source.get("name") == UNTRAINED:
            continue
        try:
            read = _tensorflow_network if "variables" in source else _pytorch_network
            networks[name.lower()], group, base = read(source, name == "D", file_size)
        except _Unsupported as error:
            if name != "D" or not networks:
                raise ValueError(f"{name} {error}, which is not supported") from None
            notes.append(f"d was left out: it {error}, which is not supported")
            continue
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {error}") from error
        if group is not None:
            mbstd = max(1, int(_number(group)))
        if base is not None and multiplier is None:
            multiplier = _number(base) / 16384

    gan = assemble(networks, multiplier)
    gan.mbstd = mbstd
    gan.notes += notes
    if isinstance(data := content.get("training_set_kwargs"), dict) and isinstance(
        data.get("path"), str
    ):
        gan.data_path = data["path"]
    if content.get("augment_pipe") is not None:
        gan.ada_p = probability(
            _Copier(file_size)(_unpack(content["augment_pipe"]["state"]["_buffers"]["p"]))
        )
    return gan


def _pytorch_network(root: dict[str, Any], is_d: bool, file_size: int) -> tuple[Foreign, Any, Any]:
    """The network, its stddev group, and the feature maps that its formula would give at one pixel."""
    modules = dict(_walk(root, ".", lambda meta: meta["state"]["_modules"]))
    states = {prefix: meta["state"] for prefix, meta in modules.items()}
    if "synthesis.input." in states:
        raise _Unsupported("is a StyleGAN3")

    copy, tensors = _Copier(file_size), {}
    for prefix, state in states.items():
        activation = "linear" if prefix[:-1].rpartition(".")[2] in _LINEAR_LAYERS else "lrelu"
        _expect(
            state,
            activation=[activation],
            architecture=["resnet", "orig"] if is_d else ["skip"],
            use_noise=[True],
        )
        for name, packed in _few(state["_parameters"] | state["_buffers"]).items():
            if packed is not None:
                tensors[prefix + name] = copy(_unpack(packed))
    for key in [key for key in tensors if key.endswith("resample_filter")]:
        if not is_our_blur(tensors.pop(key)):
            raise _Unsupported("has another blur than [1, 3, 3, 1]")

    clamps = {
        _optional(state.get("conv_clamp"))
        for prefix, state in states.items()
        if prefix.endswith("conv1.")
    }
    settings = {"conv_clamp": clamps.pop()} if clamps else {}
    if clamps:
        raise _Unsupported("has a different conv_clamp in each layer")
    if "mapping.fc0." in states:
        settings["d_lr_mlp" if is_d else "lr_mlp"] = _number(states["mapping.fc0."]["bias_gain"])

    options = states["" if is_d else "synthesis."].get("_init_kwargs", {})
    if not is_d:
        return (
            Foreign(tensors, keys.nvlabs_generator(tensors), settings),
            None,
            options.get("channel_base"),
        )
    stddev = states.get("b4.mbstd.", {"num_channels": 0})
    _expect(stddev, num_channels=[1])
    network = Foreign(tensors, keys.nvlabs_discriminator(tensors), settings)
    return network, stddev["group_size"], options.get("channel_base")


def _tensorflow_network(
    root: dict[str, Any], is_d: bool, file_size: int
) -> tuple[Foreign, Any, Any]:
    """As `_pytorch_network`. A file holds only the options that were given, so their defaults are repeated here."""
    if _number(root["version"]) < 4:
        raise _Unsupported("is older than StyleGAN2")
    options = root["static_kwargs"]
    _expect(
        options,
        architecture=["resnet", "orig"] if is_d else ["skip"],
        nonlinearity=["lrelu"],
        mapping_nonlinearity=["lrelu"],
        resample_kernel=[[1, 3, 3, 1], (1, 3, 3, 1)],
        normalize_latents=[True],
        use_noise=[True],
        mbstd_num_features=[1],
        use_spectral_norm=[False],
        use_pagan=[False],
        score_max=[1],
    )

    copy, tensors = _Copier(file_size), {}
    for prefix, network in _walk(root, "/", lambda network: network["components"]):
        for name, array in _few(network["variables"]):
            if len(name) > _MAX_NAME:
                raise ValueError("a tensor's name is too long")
            if "_lod" in name:
                raise _Unsupported("was grown progressively (StyleGAN, or config A to D)")
            if "LabelConcat" in name:
                raise _Unsupported("takes labels in the way of before StyleGAN2-ADA")
            tensors[prefix + name] = _from_tensorflow(
                name, copy(np.array(array) if type(array) is float else array)
            )
    tensors.pop("lod", None)  # left over from progressive growing

    settings = {"conv_clamp": _optional(options.get("conv_clamp"))}
    base = 2 * _number(options.get("fmap_base", 16384))  # theirs is counted at two pixels
    if not is_d:
        settings["lr_mlp"] = _number(options.get("mapping_lrmul", 0.01))
        depths = (
            keys.count_levels(tensors, r"synthesis/(\d+)x"),
            keys.count(tensors, r"mapping/Dense(\d+)"),
        )
        return Foreign(tensors, keys.tensorflow_generator(*depths), settings), None, base
    if "Mapping0/weight" in tensors:
        settings["d_lr_mlp"] = _number(options.get("mapping_lrmul", 0.1))
    group = options.get(
        "mbstd_group_size", 4 if root.get("build_func_name") == "D_stylegan2" else None
    )
    depths = keys.count_levels(tensors, r"(\d+)x"), keys.count(tensors, r"Mapping(\d+)")
    return Foreign(tensors, keys.tensorflow_discriminator(*depths), settings), group, base


def _from_tensorflow(name: str, tensor: Tensor) -> Tensor:
    if name.endswith("mod_bias"):
        return tensor + 1  # their styles add the 1 when they run
    if not name.endswith("weight"):
        return tensor
    if tensor.ndim != 4:
        return tensor.t()
    tensor = tensor.permute(3, 2, 0, 1)  # from [height, width, in, out]
    return (
        tensor.flip(2, 3) if "Conv0_up" in name else tensor
    )  # stored for a convolution after zero insertion


def _walk(
    root: Any, separator: str, children: Callable[[Any], dict[str, Any]]
) -> Iterator[tuple[str, Any]]:
    """Every module, with the prefix of its tensors' names."""
    found = [("", root)]
    for prefix, module in found:
        yield prefix, module
        below = _few(children(module)).items()
        found += [(prefix + name + separator, child) for name, child in below if child is not None]
        _few(found)
        if len(prefix) > _MAX_NAME:
            raise ValueError("a module's name is too long")


def _few(entries: Any) -> Any:
    if len(entries) > _MAX_ENTRIES:
        raise ValueError("it has far more parts than a StyleGAN2")
    return entries


def _unpack(packed: _PackedTensor) -> np.ndarray:
    """A view of the values. A storage is five small pickles, an 8-byte count, and then the numbers."""
    header = io.BytesIO(packed.storage[:1024])
    _, _, _, (_, dtype, _, _, length, *_), _ = (unpickle(header, _STORAGE_TYPES) for _ in range(5))
    if dtype not in _STORAGE_TYPES.values():
        raise ValueError("a tensor is of an unknown type")
    values = np.frombuffer(packed.storage, dtype, offset=header.tell() + 8)
    geometry = (packed.offset, *packed.shape, *packed.strides)
    if len(geometry) > 17 or any(type(number) is not int or number < 0 for number in geometry):
        raise ValueError("a tensor has an impossible shape")
    last = packed.offset + sum(
        (side - 1) * stride for side, stride in zip(packed.shape, packed.strides, strict=True)
    )
    if len(values) != length or (last >= length and 0 not in packed.shape):
        raise ValueError("a tensor does not fit in its storage")
    strides = [stride * values.itemsize for stride in packed.strides]
    return np.lib.stride_tricks.as_strided(
        values[packed.offset :], packed.shape, strides, writeable=False
    )


class _Copier:
    """Copies one network's arrays into tensors. They may overlap, so a small file could ask for any amount."""

    def __init__(self, file_size: int) -> None:
        self.bytes_left, self.entries_left = file_size, _MAX_ENTRIES

    def __call__(self, array: np.ndarray) -> Tensor:
        self.bytes_left -= array.nbytes
        self.entries_left -= 1
        if self.bytes_left < 0 or self.entries_left < 0:
            raise ValueError("it claims more or larger tensors than the file can hold")
        return torch.from_numpy(np.array(array, np.float32))


def _expect(options: dict[str, Any], **allowed: list[Any]) -> None:
    for name, values in allowed.items():
        if name in options and (value := options[name]) not in values:
            shown = (
                f"{value!r:.40}" if isinstance(value, str | int | float | None) else "of its own"
            )
            raise _Unsupported(f"has the {name} {shown}")


def _number(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise TypeError("not a number")
    return float(value)


def _optional(value: Any) -> float | None:
    return None if value is None else _number(value)
