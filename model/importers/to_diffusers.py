"""Writes a VQGAN as diffusers' AutoencoderKL or VQModel."""

import json
import re
from pathlib import Path

import torch

from ..vqgan import VQGAN, VQGANConfig
from .weights import substitute

# Applied in order, these substitutions turn our key into diffusers'.
_RENAMES = (
    (r"^encoder\.levels(\.\d+)\.resample", r"encoder.down_blocks\1.downsamplers.0.conv"),
    (r"^decoder\.levels(\.\d+)\.resample", r"decoder.up_blocks\1.upsamplers.0.conv"),
    (r"^encoder\.levels", "encoder.down_blocks"),
    (r"^decoder\.levels", "decoder.up_blocks"),
    (r"\.middle\.", ".mid_block."),
    (r"\.blocks\.", ".resnets."),
    (r"\.attention\.", ".attentions."),
    (r"\.shortcut\.", ".conv_shortcut."),
    (r"\.([qkv])\.", r".to_\1."),
    (r"\.out\.", ".to_out.0."),
    (r"\.norm\.", ".group_norm."),
    (r"\.norm_out\.", ".conv_norm_out."),
)


def _unsupported(config: VQGANConfig) -> str | None:
    """A feature of this network that diffusers' autoencoders lack."""
    if config.quantizer in ("fsq", "lfq", "dot"):
        return f"the quantiser {config.quantizer}"
    if config.style != "vqgan":
        return f"the style {config.style}"
    if config.stem:
        return "a first convolution of another width"
    if config.quantizer == "kl" and config.z_channels != config.embed_dim:
        return "--z_channels that differs from --embed_dim"
    if config.quantizer != "kl" and not (config.quant_conv and config.post_quant_conv):
        return "a quantiser without 1x1 layers"
    return None


def _options(config: VQGANConfig) -> dict[str, object]:
    attention = ["Attn" * (n in config.attn_levels) for n in range(len(config.widths))]
    height, width = config.size
    options: dict[str, object] = {
        "in_channels": config.channels,
        "out_channels": config.channels,
        "block_out_channels": config.widths,
        "down_block_types": [f"{x}DownEncoderBlock2D" for x in attention],
        "up_block_types": [
            f"{x * config.decoder_attention}UpDecoderBlock2D" for x in attention[::-1]
        ],
        "layers_per_block": config.n_res_block,
        "act_fn": "silu",
        "latent_channels": config.z_channels,
        "norm_num_groups": config.groups,
        "mid_block_add_attention": config.mid_attention,
        "sample_size": height if height == width != 32 else config.size,  # a plain 32 means unset
    }
    if config.quantizer == "kl":
        layers = {
            "use_quant_conv": config.quant_conv,
            "use_post_quant_conv": config.post_quant_conv,
        }
        return {"_class_name": "AutoencoderKL", **options, **layers}
    codebook = {"num_vq_embeddings": config.n_embed, "vq_embed_dim": config.embed_dim}
    return {"_class_name": "VQModel", **options, **codebook}


def to_diffusers(network: VQGAN, out: Path, scaling_factor: float | None) -> str:
    """Returns the class that opens the folder `out`."""
    try:
        from safetensors.torch import save_file
    except ImportError as error:
        raise ValueError("diffusers' format needs a package: pip install safetensors") from error

    config, weights = network.config, {}
    if feature := _unsupported(config):
        raise ValueError(f"diffusers has no autoencoder with {feature}. Export a .safetensors.")
    last = len(config.widths) - 1
    for key, tensor in network.state_dict().items():
        name = re.sub(r"(?<=^decoder\.levels\.)\d+", lambda n: str(last - int(n[0])), key)
        if not key.startswith("quantizer."):
            weights[substitute(name, _RENAMES)] = tensor.contiguous()
    if not network.continuous:  # of unit-length entries, the nearest has the largest cosine too
        entries = network.quantizer.lookup(torch.arange(config.n_embed))
        weights["quantize.embedding.weight"] = entries.contiguous()

    options = _options(config) | dict(config.latent_options)
    if scaling_factor:
        options["scaling_factor"] = scaling_factor
    out.mkdir()
    save_file(weights, out / "diffusion_pytorch_model.safetensors", {"format": "pt"})
    (out / "config.json").write_text(json.dumps(options, indent=2) + "\n")
    return f"diffusers' {options['_class_name']}.from_pretrained"
