"""Imports published VQGAN-family tokenizers. docs/published.md lists the formats."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..spec import as_tuples
from ..vqgan import LATENT_OPTIONS, VQGAN, VQGANConfig
from .weights import Weights, count, imported, renamed, unwrapped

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
    """A transformer's or a diffusion model's file has its tokenizer as the `first_stage_model`."""
    state = unwrapped(content.get("state_dict", content.get("model", content)))
    prefix = "first_stage_model."
    inner = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
    return inner or state


def matches(content: dict[str, Any]) -> bool:
    return "encoder.conv_in.weight" in _state_dict(content)


def convert(content: dict[str, Any], path: Path, settings: Mapping[str, Any] = {}) -> Checkpoint:
    tensors = _state_dict(content)
    states = {"model": tensors}
    if "ema" in content:  # LlamaGen's
        states["ema"] = unwrapped(content["ema"])
    elif "model_ema.encoderconv_inweight" in tensors:  # Lightning's have each key without its dots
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
    is_vq_model = (
        "encoder.down_blocks.0.resnets.0.conv1.weight" in tensors and config.quantizer != "kl"
    )
    is_known = config.unit_range or "unit_range" in settings
    if is_vq_model and not is_known and _seems_unit_range(config, states["model"]):
        raise ValueError(
            "it seems to take pixels in [0, 1], as in diffusers' training example, but its files "
            "do not say. If so, give --config unit_range=True, and otherwise unit_range=False."
        )
    return file


def _renamed(state: dict[str, Any]) -> Weights:
    weights = renamed({key: x for key, x in state.items() if not _IGNORED.match(key)}, _RENAMES)
    names = weights.names
    # Our decoder's level 0 is the finest, which never upsamples. Some formats count the other way.
    if "decoder.levels.0.resample.weight" in names:
        last = count(names, r"decoder\.levels\.(\d+)") - 1
        number = re.compile(r"(?<=^decoder\.levels\.)\d+")
        names = {number.sub(lambda n: str(last - int(n[0])), key): x for key, x in names.items()}
    return Weights(weights.tensors, names)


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
        "decoder_attention": any(
            re.match(r"decoder\.levels\.\d+\.attention", x) for x in weights.names
        ),
        "mid_attention": "encoder.middle.attention.0.q.bias" in weights,
        "z_channels": z_channels,
        "quant_conv": "quant_conv.weight" in weights,
        "post_quant_conv": to_decoder,
        "embed_dim": weights.shape("post_quant_conv.weight", 4)[1] if to_decoder else z_channels,
        "quantizer": "kl",
    }
    fields["decoder_attention"] |= not fields["attn_levels"]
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
    options = {"scaling_factor": 0.18215} | json.loads(path.read_bytes())  # diffusers' default
    kind, activation = options.get("_class_name"), options.get("act_fn", "silu")
    if kind not in ("VQModel", "AutoencoderKL") or activation not in ("silu", "swish"):
        raise ValueError(
            f"its config.json describes a {kind} with {activation}. Only VQModel and "
            "AutoencoderKL with silu are supported."
        )
    size = options.get("sample_size", 32)
    size = 256 if size == 32 else size  # 32 is diffusers' default, which nothing there uses
    return {
        "groups": options.get("norm_num_groups", 32),
        "size": tuple(size) if isinstance(size, list) else (size, size),
        "unit_range": options.get("lookup_from_codebook", False),  # only aMUSEd sets that
        "latent_options": tuple(
            (x, as_tuples(options[x])) for x in LATENT_OPTIONS if options.get(x) is not None
        ),
    }


def _seems_unit_range(config: VQGANConfig, state: dict[str, Any]) -> bool:
    """Whether it reconstructs values above 0 and not those below, as if trained on [0, 1]."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        (network := VQGAN(config).eval()).load_state_dict(state)
        wave = torch.linspace(0, 6, 4 * config.stride).sin()
        image = (0.5 + 0.3 * wave.outer(wave)).expand(1, config.channels, -1, -1)
        bright, dark = ((network(x)[0] - x).abs().mean() for x in (image, image - 1))
    return bool(bright < 0.15 and dark > max(0.2, 3 * bright))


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
