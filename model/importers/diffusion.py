"""Imports DiT, SiT, REPA, LightningDiT, JiT and diffusers' DiT as our one diffusion network."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import Checkpoint
from ..diffusion import Diffusion
from ..diffusion_config import DiffusionConfig
from ..positions import sine_table
from .weights import Weights, count, imported, renamed, unwrapped

# Applied in order, these substitutions turn any format's key into ours.
_RENAMES = (
    (r"^net\.", ""),
    (r"^transformer_blocks\.0\.norm1\.emb\.timestep_embedder\.linear_1", "time.0"),
    (r"^transformer_blocks\.0\.norm1\.emb\.timestep_embedder\.linear_2", "time.2"),
    (r"^(transformer_blocks\.0\.norm1\.emb\.class|y)_embedder\.embedding_table", "label"),
    (r"^transformer_blocks", "blocks"),
    (r"^(pos_embed\.proj|x_embedder\.proj1?)\.", "embed.0."),
    (r"^x_embedder\.proj2", "embed.1"),
    (r"^pos_embed$", "position"),
    (r"^in_context_posemb", "class_position"),
    (r"^t_embedder\.mlp", "time"),
    (r"adaLN_modulation\.1|norm1\.linear|^proj_out_1", "modulation"),
    (r"^(final_layer\.linear|proj_out_2)", "head"),
    (r"^final_layer\.", ""),
    (r"norm(_final|1)\.weight", "norm.weight"),
    (r"norm2", "mlp_norm"),
    (r"attn\.proj|attn1\.to_out\.0", "out"),
    (r"attn1?\.", ""),
    (r"mlp\.(fc1|w12)|ff\.net\.0\.proj", "mlp.0"),
    (r"mlp\.(fc2|w3)|ff\.net\.2", "mlp.2"),
)
_COPY = re.compile(r"transformer_blocks\.([1-9]\d*)(\.norm1\.emb\..*)")  # of block 0's embedders
_HEADS = {384: 6, 768: 12, 1024: 16, 1152: 16}  # by width, in DiT's four sizes
_SD_VAE = "hf://stabilityai/sd-vae-ft-ema"
_VA_VAE = "hf://hustvl/vavae-imagenet256-f16d32-dinov2/vavae-imagenet256-f16d32-dinov2.pt"


def _state(content: dict[str, Any]) -> dict[str, Any]:
    """The weights that upstream samples from."""
    return unwrapped(
        next((content[x] for x in ("model_ema1", "ema", "model") if x in content), content)
    )


def matches(content: dict[str, Any]) -> bool:
    return bool(
        {"t_embedder.mlp.0.weight", "net.t_embedder.mlp.0.weight", "proj_out_1.weight"}
        & _state(content).keys()
    )


def convert(content: dict[str, Any], path: Path, settings: Mapping[str, Any] = {}) -> Checkpoint:
    state, args = _state(content), getattr(content.get("args"), "__dict__", {})
    family = _family(state, args, settings)
    transport = content.get("config", {}).get("transport", args)
    path_type, prediction = transport.get("path_type", "linear"), transport.get("prediction", "v")
    if path_type.lower() != "linear" or prediction not in ("v", "velocity"):
        raise ValueError(
            f"it predicts the {prediction} on a {path_type} path. Only velocities on a linear "
            "path are supported."
        )
    for key, copy in ((key, match) for key in list(state) if (match := _COPY.fullmatch(key))):
        own, first = state.pop(key), state[f"transformer_blocks.0{copy[2]}"]
        if not (own.is_meta or torch.equal(own, first)):
            raise ValueError(
                f"its block {copy[1]} has other embeddings than block 0, as after training in "
                "diffusers. Only files that were converted from DiT's are supported."
            )
    weights = renamed({k: x for k, x in state.items() if not k.startswith("projectors.")}, _RENAMES)
    fields, vae = _shapes(weights, family) | {"family": family}, None
    if family == "jit":
        fields |= {
            "predicts": "data",
            "noise_scale": args.get("noise_scale", 2.0 if fields["grid"][0] == 512 else 1.0),
        }
    elif family == "lightningdit":
        fields, vae = fields | _lightningdit_fields(content, path), _VA_VAE
    else:
        fields, vae = fields | {"latent_std": (1 / 0.18215,)}, _SD_VAE
    if family in ("dit", "diffusers_dit"):
        fields["predicts"] = "noise"
    if family == "diffusers_dit":
        fields |= _diffusers_fields(path)
        own = path.parent.parent / "vae"
        vae = str(own) if own.is_dir() else vae
    fields["level"] = "code" if vae else ""
    config = DiffusionConfig(**dict[str, Any](fields, heads=fields["heads"] or 1))

    spec: dict[str, Any] = {"size": config.grid, "channels": config.channels}
    if vae:
        spec = {"content": "latents", "grids": {"code": config.grid}, "channels": 3}
    file = imported("diffusion", config, {"ema": _convert(weights, config)}, crop="adm", **spec)
    file.architecture["heads"] = fields["heads"]
    file.data["tokenizer_path"] = vae
    return file


def _family(state: dict[str, Any], args: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    marks = {
        "net.": "jit",
        "proj_out_1": "diffusers_dit",
        "feat_rope.": "lightningdit",
        "projectors.": "repa",
    }
    found = [name for mark, name in marks.items() if any(key.startswith(mark) for key in state)]
    if not found and "model" in args:
        found = ["sit" if "path_type" in args else "dit"]
    allowed = found[:1] or ["sit", "dit", "repa"]
    if (family := settings.get("family", found and found[0])) not in allowed:
        why = "it is another family's" if found else "a bare file of DiT and one of SiT look alike"
        raise ValueError(
            f"{why}. Give --config family={' or --config family='.join(allowed[:2])}. In Python, "
            f'that is load(FILE, family="{allowed[0]}").'
        )
    return family


def _shapes(weights: Weights, family: str) -> dict[str, Any]:
    """What the tensors' names and shapes tell. `heads` is None if they do not."""
    first, channels, patch, _ = weights.shape("embed.0.weight", 4)
    labels, width = weights.shape("label.weight", 2)
    side = math.isqrt(weights.shape("position", 2)[0]) * patch if "position" in weights else patch
    heads = _HEADS.get(width)
    for key in ("blocks.0.q_norm.weight", "feat_rope.freqs_cos"):
        heads = width // weights.shape(key, 1)[0] if key in weights else heads
    return {
        "grid": (side, side),
        "channels": channels,
        "n_class": labels - 1,
        "patch": patch,
        "width": width,
        "depth": count(weights.names, r"blocks\.(\d+)"),
        "heads": heads,
        "rms_norm": "norm.weight" in weights,
        "swiglu": any(".w12." in key for key in weights.tensors),
        "rope": family in ("jit", "lightningdit"),
        "qk_norm": family == "jit",
        "bottleneck": first if "embed.1.weight" in weights else 0,
        "class_tokens": weights.shape("class_position", 2)[0] if "class_position" in weights else 0,
    }


def _lightningdit_fields(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """A bare file is taken to have the published configuration."""
    options = content.get("config") or {}
    if not options and path.with_name("config.yaml").is_file():
        import yaml

        options = yaml.safe_load(path.with_name("config.yaml").read_bytes())
    data = options.get("data", {"latent_norm": True, "latent_multiplier": 1})
    multiplier = data.get("latent_multiplier", 0.18215)
    fields: dict[str, Any] = {
        "time_shift": options.get("sample", {}).get("timestep_shift", 0.3) or 1
    }
    if not data.get("latent_norm"):
        return fields | {"latent_std": (1 / multiplier,)}
    if not (file := path.with_name("latents_stats.pt")).is_file():
        return fields | {"latent_std": ()}
    statistics = torch.load(file, "cpu", weights_only=True)
    mean, std = statistics["mean"].flatten(), statistics["std"].flatten() / multiplier
    return fields | {"latent_mean": tuple(mean.tolist()), "latent_std": tuple(std.tolist())}


def _diffusers_fields(path: Path) -> dict[str, Any]:
    def read(file: Path) -> dict[str, Any]:
        return json.loads(file.read_bytes()) if file.is_file() else {}

    options = read(path.with_name("config.json"))
    if (options.get("norm_type"), options.get("activation_fn")) != (
        "ada_norm_zero",
        "gelu-approximate",
    ):
        raise ValueError(
            "it needs a config.json beside it, with ada_norm_zero and gelu-approximate."
        )
    scheduler = read(path.parent.parent / "scheduler" / "scheduler_config.json")
    usual = {
        "beta_schedule": "linear",
        "beta_start": 1e-4,
        "beta_end": 0.02,
        "prediction_type": "epsilon",
    }
    for name in (name for name, value in usual.items() if scheduler.get(name, value) != value):
        raise ValueError(
            f"its scheduler's {name} is not DiT's {usual[name]}, which is the only one supported."
        )
    scale = read(path.parent.parent / "vae" / "config.json").get("scaling_factor", 0.18215)
    return {
        "grid": (options["sample_size"],) * 2,
        "heads": options["num_attention_heads"],
        "mlp_eps": options.get("norm_eps", 1e-5),
        "latent_std": (1 / scale,),
    }


def _convert(weights: Weights, config: DiffusionConfig) -> dict[str, Tensor]:
    def put(key: str, tensor: Tensor) -> None:
        weights.tensors[weights.names.get(key, key)] = tensor

    def raw(key: str) -> Tensor:
        name, tensor = weights.find(key)
        weights.unused.discard(name)
        return tensor.float()

    weights.unused -= {"feat_rope.freqs_cos", "feat_rope.freqs_sin"}
    put("embed.0.weight", raw("embed.0.weight").permute(0, 2, 3, 1).flatten(1))
    sign = -1 if config.family == "repa" else 1  # it predicts noise minus data
    for key in ("head.weight", "head.bias"):  # without the channels of a learned variance
        put(
            key,
            sign * raw(key).unflatten(0, (config.patch**2, -1))[:, : config.channels].flatten(0, 1),
        )
    if config.family == "repa":
        # Its time is 1 - t. Each cosine and sine of that is a rotation of those of t.
        cosines, sines = raw("time.0.weight").chunk(2, 1)
        angles = 10000 ** (-torch.arange(128, device=sines.device) / 128)
        cos, sin = angles.cos(), angles.sin()
        put(
            "time.0.weight",
            torch.cat([cosines * cos + sines * sin, cosines * sin - sines * cos], 1),
        )
    for block in (f"blocks.{n}" for n in range(config.depth)):
        if config.qk_norm:
            put(f"{block}.qk_gain", torch.cat([raw(f"{block}.{x}_norm.weight") for x in "qk"]))
        for part in ("weight", "bias") if config.family == "diffusers_dit" else ():
            put(f"{block}.qkv.{part}", torch.cat([raw(f"{block}.to_{x}.{part}") for x in "qkv"]))
    if "position" not in weights:
        put("position", sine_table(config))
    with torch.device("meta"):
        network = Diffusion(config)
    return weights.state_for(network)
