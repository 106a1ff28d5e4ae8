"""To and from the bare state dicts that rosinality/vq-vae-2-pytorch saves."""

import re
from typing import Any

import torch
from torch import Tensor

from ..vqvae import VQVAE, VQVAEConfig


def is_upstream_vqvae(file: Any) -> bool:
    return isinstance(file, dict) and any(str(key).endswith("quantize_t.embed") for key in file)


def _names(n_res_block: int) -> dict[str, str]:
    """Upstream's key for each of ours. Its layer numbers count the ReLUs too."""
    after = n_res_block + 2
    layers = {
        "top_projection": "quantize_conv_t",
        "bottom_projection": "quantize_conv_b",
        "top_upsample": "upsample_t",
    }
    for ours, theirs, first_block, numbers in [
        ("bottom_encoder", "enc_b", 5, {"down.0": 0, "down.1": 2, "conv": 4}),
        ("top_encoder", "enc_t", 3, {"down.0": 0, "conv": 2}),
        ("top_decoder", "dec_t", 1, {"conv": 0, "up.0": after}),
        ("decoder", "dec", 1, {"conv": 0, "up.0": after, "up.1": after + 2}),
    ]:
        layers |= {
            f"{ours}.{name}": f"{theirs}.blocks.{number}" for name, number in numbers.items()
        }
        for block in range(n_res_block):
            layers[f"{ours}.blocks.{block}.narrow"] = (
                f"{theirs}.blocks.{first_block + block}.conv.1"
            )
            layers[f"{ours}.blocks.{block}.widen"] = f"{theirs}.blocks.{first_block + block}.conv.3"
    names = {
        f"{ours}.{kind}": f"{theirs}.{kind}"
        for ours, theirs in layers.items()
        for kind in ("weight", "bias")
    }
    for level in ("top", "bottom"):
        for ours, theirs in [
            ("codebook", "embed"),
            ("counts", "cluster_size"),
            ("sums", "embed_avg"),
        ]:
            names[f"{level}_quantizer.{ours}"] = f"quantize_{level[0]}.{theirs}"
    return names


def import_vqvae(file: dict[str, Tensor]) -> tuple[VQVAEConfig, dict[str, Tensor]]:
    file = {str(key).removeprefix("module."): value for key, value in file.items()}
    blocks = [key for key in file if re.fullmatch(r"enc_b\.blocks\.\d+\.conv\.1\.weight", key)]
    names = _names(len(blocks))
    if odd := sorted(set(names.values()) ^ set(file)):
        fault = "has the unknown" if odd[0] in file else "lacks the"
        raise ValueError(f"it {fault} tensor {odd[0]}, so it is not upstream's unchanged VQ-VAE")

    state = {
        ours: file[key].t() if "embed" in key else file[key] for ours, key in names.items()
    }  # a code a column
    n_embed, embed_dim = state["top_quantizer.codebook"].shape
    config = VQVAEConfig(
        channels=state["bottom_encoder.down.0.weight"].shape[1],
        channel=len(state["bottom_encoder.conv.weight"]),
        n_res_block=len(blocks),
        n_res_channel=len(file[blocks[0]]) if blocks else VQVAEConfig.n_res_channel,
        embed_dim=embed_dim,
        n_embed=n_embed,
    )
    with torch.device("meta"):
        expected = VQVAE(config).state_dict()
    for key, tensor in expected.items():
        if tensor.shape != state[key].shape:
            raise ValueError(
                f"{names[key]} has the shape {list(file[names[key]].shape)}, which does not fit the rest"
            )
    return config, state


def export_vqvae(network: VQVAE) -> dict[str, Tensor]:
    """The state dict of upstream's class, or a ValueError if that would compute other images."""
    config, names = network.config, _names(network.config.n_res_block)
    if config.quantizer != "vq" or config.old_relu:
        has = (
            "the older residual block"
            if config.quantizer == "vq"
            else f"the quantizer {config.quantizer}"
        )
        raise ValueError(
            f"this VQ-VAE does not fit rosinality's layout: it has {has}, which upstream's class lacks"
        )
    state = {names[key]: tensor.detach().cpu() for key, tensor in network.state_dict().items()}
    return {
        key: (tensor.t() if "embed" in key else tensor).contiguous()
        for key, tensor in state.items()
    }
