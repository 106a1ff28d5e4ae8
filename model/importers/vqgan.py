"""Imports published VQGAN-family tokenizers. docs/published.md lists the formats."""

import functools
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..vqgan import VQGAN, VQGANConfig
from .weights import Weights, count, imported, unwrapped

# Applied in order, these substitutions turn any format's key into ours.
_RENAMES = (
    (r"\.(down|up|conv_blocks|down_blocks|up_blocks)\.(?=\d)", ".levels."),
    (r"\.mid\.(block_1|0)\.", ".mid.block.0."),
    (r"\.mid\.(attn_1|1)\.", ".mid.attn.0."),
    (r"\.mid\.(block_2|2)\.", ".mid.block.1."),
    (r"\.mid_block\.(?=\d)", ".mid.block."),
    (r"\.(mid|mid_block)\.", ".middle."),
    (r"\.(block|res|resnets|res_blocks)\.", ".blocks."),
    (r"\.(attn|attentions)\.", ".attention."),
    (r"\.((down|up)sample(rs\.0)?(\.conv1?)?|down_conv|upsample_conv)\.", ".resample."),
    (r"\.(nin|conv)_shortcut\.", ".shortcut."),
    (r"\.(?:to_)?([qkv])(?:uery|ey|alue)?\.", r".\1."),
    (r"\.(proj_out|proj_attn|to_out\.0)\.", ".out."),
    (r"\.group_norm\.", ".norm."),
    (r"\.conv_norm_out\.", ".norm_out."),
    (r"^quantize\.embedding\.weight", "quantizer.codebook"),
)
# The loss networks, the EMA (which is read apart), a usage log, and MaskBit's constants.
_IGNORED = re.compile(r"loss\.|model_ema\.|quantize\.(codebook_used|bits_to_indices|codebook)$")
_CLASSES = {"IBQ": "dot", "VQModel": "nearest", "VQModelInterface": "nearest"}


def _state_dict(content: dict[str, Any]) -> dict[str, Any]:
    return unwrapped(content.get("state_dict", content.get("model", content)))


def matches(content: dict[str, Any]) -> bool:
    return "encoder.conv_in.weight" in _state_dict(content)


def convert(content: dict[str, Any], path: Path) -> Checkpoint:
    tensors = _state_dict(content)
    states = {"model": tensors}
    if "ema" in content:  # LlamaGen's
        states["ema"] = unwrapped(content["ema"])
    elif "model_ema.decay" in tensors:  # Lightning's have each key without its dots
        states["ema"] = {key: tensors.get(f"model_ema.{key.replace('.', '')}") for key in tensors}
    weights = {name: _renamed(state) for name, state in states.items()}

    config = _config(weights["model"], tensors, path)
    with torch.device("meta"):
        network = VQGAN(config)
    # Papers score LlamaGen's tokenizers and the KL autoencoders on ADM's centre crop.
    crop = "adm" if config.quantizer in ("cosine", "kl") else None
    states = {name: x.state_for(network) for name, x in weights.items()}
    file = imported("vqgan", config, states, crop=crop)
    if config.quantizer == "nearest" and "encoder.down.0.block.0.conv1.weight" in tensors:
        file.architecture["quantizer"] = _taming_or_ibq(content, config, path)
    return file


def _renamed(state: dict[str, Any]) -> Weights:
    tensors, names = {key: x for key, x in state.items() if not _IGNORED.match(key)}, {}
    for theirs in tensors:
        ours = functools.reduce(lambda key, rule: re.sub(rule[0], rule[1], key), _RENAMES, theirs)
        names[ours] = theirs
    # Our decoder's level 0 is the finest, which never upsamples. Some formats count the other way.
    if "decoder.levels.0.resample.weight" in names:
        last = count(names, r"decoder\.levels\.(\d+)") - 1
        number = re.compile(r"(?<=^decoder\.levels\.)\d+")
        names = {number.sub(lambda n: str(last - int(n[0])), key): x for key, x in names.items()}
    return Weights(tensors, names)


def _config(weights: Weights, tensors: dict[str, Any], path: Path) -> VQGANConfig:
    """Everything that the tensors' names and shapes tell. Only diffusers' formats need more."""
    levels = range(max(1, count(weights.names, r"encoder\.levels\.(\d+)")))
    widths = tuple(weights.shape(f"encoder.levels.{n}.blocks.0.conv1.weight", 4)[0] for n in levels)
    stem, channels, _, _ = weights.shape("encoder.conv_in.weight", 4)
    z_channels = weights.shape("decoder.conv_in.weight", 4)[1]
    to_decoder = "post_quant_conv.weight" in weights
    fields: dict[str, Any] = {
        "channels": channels,
        "widths": widths,
        "stem": 0 if stem == widths[0] else stem,
        "n_res_block": count(weights.names, r"encoder\.levels\.0\.blocks\.(\d+)"),
        "attn_levels": tuple(
            n for n in levels if f"encoder.levels.{n}.attention.0.q.bias" in weights
        ),
        "mid_attention": "encoder.middle.attention.0.q.bias" in weights,
        "z_channels": z_channels,
        "quant_conv": "quant_conv.weight" in weights,
        "post_quant_conv": to_decoder,
        "embed_dim": weights.shape("post_quant_conv.weight", 4)[1] if to_decoder else z_channels,
        "quantizer": "kl",
    }
    if "quantizer.codebook" in weights:
        llamagen = "encoder.conv_blocks.0.res.0.conv1.weight" in tensors
        fields["quantizer"] = "cosine" if llamagen else "nearest"
        fields["n_embed"] = weights.shape("quantizer.codebook", 2)[0]
    elif "encoder.conv_in.bias" not in weights:
        style = "open_magvit2" if "decoder.adaptive.0.gamma.bias" in weights else "maskbit"
        fields |= {"style": style, "quantizer": "lfq", "bits": z_channels}
    if "encoder.down_blocks.0.resnets.0.conv1.weight" in tensors:
        fields |= _diffusers_fields(path.with_name("config.json"))
    return VQGANConfig(**fields)


def _diffusers_fields(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError("diffusers' weights need their config.json beside them.")
    options = json.loads(path.read_bytes())
    kind, activation = options.get("_class_name"), options.get("act_fn", "silu")
    if kind not in ("VQModel", "AutoencoderKL") or activation not in ("silu", "swish"):
        raise ValueError(
            f"its config.json describes a {kind} with {activation}. Only VQModel and "
            "AutoencoderKL with silu are supported."
        )
    size = options.get("sample_size", 256)
    return {
        "groups": options.get("norm_num_groups", 32),
        "size": tuple(size) if isinstance(size, list) else (size, size),
    }


def _taming_or_ibq(content: dict[str, Any], config: VQGANConfig, path: Path) -> str | None:
    """The two have the same tensors, and choose codes differently. None if nothing tells which."""
    if str(content.get("pytorch-lightning_version")).startswith(("0.", "1.")):
        return "nearest"  # IBQ's code needs Lightning 2
    found = set()
    for file in path.parent.glob("*.yaml"):
        import yaml

        with suppress(yaml.YAMLError, LookupError, TypeError, AttributeError):  # another's YAML
            model = yaml.safe_load(file.read_bytes())["model"]
            options = model.get("init_args") or model["params"]
            if (options["n_embed"], options["embed_dim"]) == (config.n_embed, config.embed_dim):
                name = (model.get("class_path") or model["target"]).rpartition(".")[2]
                found.add(None if options.get("l2_normalize") else _CLASSES.get(name))
    return found.pop() if len(found) == 1 else None
