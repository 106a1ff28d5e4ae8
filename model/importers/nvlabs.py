"""Imports the pickles of NVlabs' StyleGAN2 and StyleGAN2-ADA, from PyTorch and from TensorFlow.

Both kinds hold the source code of their networks, which upstream's loaders execute. We ignore it.
"""

import io
import math
from collections.abc import Callable, Sequence, Sized
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from ..settings import Settings
from . import stylegan2_keys as keys
from .stylegan2 import ImportedGAN, Network, ada_probability, assemble, drop_blurs
from .unpickle import unpickle
from .weights import Weights, count

UNTRAINED = "D_untrained"  # our export's name for a D that is there only for NVlabs' loader

_Sized = TypeVar("_Sized", bound=Sized)

_MAX_FILE_BYTES = 2 << 30  # a snapshot at 1024 pixels has 0.4 GB
_MAX_ENTRIES, _MAX_NAME = 2000, 200  # a network has about 200 modules and 200 tensors
_STORAGE_TYPES = {
    "torch.HalfStorage": "<f2",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
}
_STAND_INS = {
    "dnnlib.tflib.network.Network": lambda: {},
    "dnnlib.util.EasyDict": lambda: {},
    "torch_utils.persistence._reconstruct_persistent_obj": lambda meta: meta,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": lambda *parts: parts[:4],  # the arguments of `_unpack`
    "torch.storage._load_from_bytes": lambda storage: storage,
}


class _Unsupported(ValueError):
    """An undamaged network that ours cannot express."""


def from_nvlabs(path: Path) -> ImportedGAN:
    """Read a `.pkl` of up to 2 GiB. Anything wrong with it is a ValueError."""
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_FILE_BYTES:,}")
    try:
        content = unpickle(path.read_bytes(), _STAND_INS)
        if isinstance(content, tuple | list) and len(content) == 3:
            content = dict(zip(("G", "D", "G_ema"), content))
        elif "variables" in content or "module_src" in content:
            content = {"G_ema": content}
        return _import(content, size)
    except (TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        # Any field can be missing, or of any type.
        raise ValueError("it is damaged, or is not an NVlabs StyleGAN2") from error


def _import(content: StateDict, file_size: int) -> ImportedGAN:
    networks: dict[str, Network] = {}
    notes = []
    for name in ("G_ema", "G", "D"):
        if (source := content.get(name)) is not None and source.get("name") != UNTRAINED:
            read = _tensorflow_network if "variables" in source else _pytorch_network
            try:
                networks[name.lower()] = read(source, name == "D", _Copier(file_size))
            except _Unsupported as error:
                if name != "D" or not networks:
                    raise ValueError(f"{name} {error}, which is not supported") from None
                notes.append(f"d was left out: it {error}, which is not supported")
    if not networks:
        raise ValueError("it holds no G, D or G_ema, so it is not an NVlabs StyleGAN2")

    # `channel_base` and `mbstd` are no fields of GANConfig.
    bases = [settings.pop("channel_base") for _, settings in networks.values()]
    group = networks["d"][1].pop("mbstd") if "d" in networks else None
    gan = assemble(networks, next((_number(base) / 16384 for base in bases if base), None))
    gan.mbstd = None if group is None else max(1, int(_number(group)))
    gan.notes += notes
    if isinstance(path := (content.get("training_set_kwargs") or {}).get("path"), str):
        gan.data_path = path
    if (pipe := content.get("augment_pipe")) is not None:
        gan.ada_p = ada_probability(_Copier(file_size)(_unpack(*pipe["state"]["_buffers"]["p"])))
    return gan


def _pytorch_network(root: StateDict, is_d: bool, copy: "_Copier") -> Network:
    modules = _walk(root, ".", lambda meta: meta["state"]["_modules"])
    states = {prefix: meta["state"] for prefix, meta in modules}
    tensors = {}
    if "synthesis.input." in states:
        raise _Unsupported("is a StyleGAN3")
    for prefix, state in states.items():
        linear = prefix[:-1].rpartition(".")[2] in ("affine", "embed", "skip", "out")
        _expect(
            state,
            activation=["linear" if linear else "lrelu"],
            architecture=["resnet", "orig"] if is_d else ["skip"],
            use_noise=[True],
        )
        for name, packed in _bounded(state["_parameters"] | state["_buffers"]).items():
            if packed is not None:
                tensors[prefix + name] = copy(_unpack(*packed))
    if not drop_blurs(tensors, "resample_filter"):
        raise _Unsupported("has another blur than [1, 3, 3, 1]")

    clamps = {_clamp(state) for prefix, state in states.items() if prefix.endswith("conv1.")}
    if len(clamps) > 1:
        raise _Unsupported("has a different conv_clamp in each layer")
    options = states["" if is_d else "synthesis."].get("_init_kwargs", {})
    settings = {"conv_clamp": clamps.pop()} if clamps else {}
    settings["channel_base"] = options.get("channel_base")
    if "mapping.fc0." in states:
        settings["d_lr_mlp" if is_d else "lr_mlp"] = _number(states["mapping.fc0."]["bias_gain"])
    if not is_d:
        return Weights(tensors, keys.nvlabs_generator(tensors)), settings
    stddev = states.get("b4.mbstd.", {"num_channels": 0})
    _expect(stddev, num_channels=[1])
    settings["mbstd"] = stddev["group_size"]
    return Weights(tensors, keys.nvlabs_discriminator(tensors)), settings


def _tensorflow_network(root: StateDict, is_d: bool, copy: "_Copier") -> Network:
    """A file holds only the options that were given, so upstream's defaults are repeated here."""
    if _number(root["version"]) < 4:
        raise _Unsupported("is older than StyleGAN2")
    options = root["static_kwargs"]
    tensors = {}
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
    for prefix, network in _walk(root, "/", lambda network: network["components"]):
        for name, array in _bounded(network["variables"]):
            if len(name) > _MAX_NAME:
                raise ValueError("a tensor's name is too long")
            if "_lod" in name:
                raise _Unsupported("was grown progressively (StyleGAN, or config A to D)")
            if "LabelConcat" in name:
                raise _Unsupported("is a conditional model from before StyleGAN2-ADA")
            tensor = copy(np.array(array) if type(array) is float else array)
            tensors[prefix + name] = _from_tensorflow(name, tensor)
    tensors.pop("lod", None)  # left over from progressive growing

    base = 2 * _number(options.get("fmap_base", 16384))  # TensorFlow's is defined at 2 px
    settings = {"conv_clamp": _clamp(options), "channel_base": base}
    if not is_d:
        settings["lr_mlp"] = _number(options.get("mapping_lrmul", 0.01))
        n_level = keys.count_levels(tensors, r"synthesis/(\d+)x")
        names = keys.tensorflow_generator(n_level, count(tensors, r"mapping/Dense(\d+)"))
        return Weights(tensors, names), settings
    if "Mapping0/weight" in tensors:
        settings["d_lr_mlp"] = _number(options.get("mapping_lrmul", 0.1))
    before_ada = root.get("build_func_name") == "D_stylegan2"
    settings["mbstd"] = options.get("mbstd_group_size", 4 if before_ada else None)
    depths = keys.count_levels(tensors, r"(\d+)x"), count(tensors, r"Mapping(\d+)")
    return Weights(tensors, keys.tensorflow_discriminator(*depths)), settings


def _from_tensorflow(name: str, tensor: Tensor) -> Tensor:
    if name.endswith("mod_bias"):
        return tensor + 1  # TensorFlow's styles add the 1 at run time
    if tensor.ndim != 4 or not name.endswith("weight"):
        return tensor.t() if name.endswith("weight") else tensor
    tensor = tensor.permute(3, 2, 0, 1)  # from [height, width, in, out]
    # An upsampling kernel is stored for a plain convolution after zero insertion.
    return tensor.flip(2, 3) if "Conv0_up" in name else tensor


def _walk(
    root: StateDict, separator: str, children: Callable[[StateDict], StateDict]
) -> list[tuple[str, StateDict]]:
    """Every module, with the prefix of its tensors' names."""
    found = [("", root)]
    for prefix, module in found:
        if len(prefix) > _MAX_NAME:
            raise ValueError("a module's name is too long")
        below = _bounded(children(module)).items()
        found += [(prefix + name + separator, child) for name, child in below if child is not None]
        _bounded(found)
    return found


def _bounded(entries: _Sized) -> _Sized:
    if len(entries) > _MAX_ENTRIES:
        raise ValueError("it has far more parts than a StyleGAN2")
    return entries


def _unpack(
    storage: bytes, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> np.ndarray:
    """A view of a tensor's values. A storage is five small pickles, a count, and the numbers."""
    header = io.BytesIO(storage[:1024])
    _, _, _, (_, dtype, _, _, length, *_), _ = (unpickle(header, _STORAGE_TYPES) for _ in range(5))
    if dtype not in _STORAGE_TYPES.values():
        raise ValueError("a tensor is of an unknown type")
    values = np.frombuffer(storage, dtype, offset=header.tell() + 8)
    geometry = (offset, *shape, *strides)
    if len(geometry) > 17 or any(type(number) is not int or number < 0 for number in geometry):
        raise ValueError("a tensor has an impossible shape")
    last = offset + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
    if len(values) != length or (last >= length and 0 not in shape):
        raise ValueError("a tensor does not fit in its storage")
    strides = [stride * values.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(values[offset:], shape, strides, writeable=False)


class _Copier:
    """Copies one network's arrays into tensors, up to the size of the file.

    Arrays may overlap, so a small file could otherwise ask for any amount of memory.
    """

    def __init__(self, file_size: int) -> None:
        self.bytes_left = file_size
        self.entries_left = _MAX_ENTRIES

    def __call__(self, array: np.ndarray) -> Tensor:
        self.bytes_left -= array.nbytes
        self.entries_left -= 1
        if self.bytes_left < 0 or self.entries_left < 0:
            raise ValueError("it claims more or larger tensors than the file can hold")
        return torch.from_numpy(np.array(array, np.float32))


def _expect(options: Settings, **allowed: list[object]) -> None:
    for name, values in allowed.items():
        if name in options and (value := options[name]) not in values:
            plain = isinstance(value, str | int | float | None)
            raise _Unsupported(f"has the {name} {value!r:.40}" if plain else f"has its own {name}")


def _number(value: object) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise TypeError("not a number")
    return float(value)


def _clamp(options: Settings) -> float | None:
    return None if options.get("conv_clamp") is None else _number(options["conv_clamp"])
