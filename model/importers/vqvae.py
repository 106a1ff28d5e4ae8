"""Imports and exports the VQ-VAE state dicts of rosinality/vq-vae-2-pytorch."""

import zipfile
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from ..checkpoint import Checkpoint
from ..vqvae import VQVAE, VQVAEConfig
from .weights import Weights, count, imported, unwrapped


def matches(content: StateDict) -> bool:
    return "quantize_t.embed" in unwrapped(content)


def convert(content: StateDict, path: Path) -> Checkpoint:
    config, state = import_vqvae(content)
    note = (
        "it is in torch's format from before July 2020, and upstream changed its residual block "
        "in January 2021. So it most likely needs --old_relu."
    )
    notes = [] if zipfile.is_zipfile(path) else [note]
    return imported("vqvae", config, {"model": state}, notes=notes)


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
        layers |= {f"{ours}.{name}": f"{theirs}.blocks.{n}" for name, n in numbers.items()}
        layers |= {
            f"{ours}.blocks.{block}.{name}": f"{theirs}.blocks.{first_block + block}.conv.{n}"
            for block in range(n_res_block)
            for name, n in (("narrow", 1), ("widen", 3))
        }
    buffers = {"codebook": "embed", "counts": "cluster_size", "sums": "embed_avg"}
    return {
        f"{ours}.{kind}": f"{theirs}.{kind}"
        for ours, theirs in layers.items()
        for kind in ("weight", "bias")
    } | {
        f"{level}_quantizer.{ours}": f"quantize_{level[0]}.{theirs}"
        for level in ("top", "bottom")
        for ours, theirs in buffers.items()
    }


def _transposed(state: StateDict) -> StateDict:
    """Upstream's codebooks have a column for each code, and ours a row."""
    return {
        key: value.t().contiguous() if ".embed" in key and isinstance(value, Tensor) else value
        for key, value in state.items()
    }


def import_vqvae(content: StateDict) -> tuple[VQVAEConfig, dict[str, Tensor]]:
    tensors = _transposed(unwrapped(content))
    n_res_block = count(tensors, r"enc_b\.blocks\.(\d+)\.conv\.1\.weight")
    weights = Weights(tensors, _names(n_res_block))
    n_embed, embed_dim = weights.shape("top_quantizer.codebook", 2)
    narrow = "bottom_encoder.blocks.0.narrow.weight"
    config = VQVAEConfig(
        channels=weights.shape("bottom_encoder.down.0.weight", 4)[1],
        channel=weights.shape("bottom_encoder.conv.weight", 4)[0],
        n_res_block=n_res_block,
        n_res_channel=weights.shape(narrow, 4)[0] if n_res_block else VQVAEConfig.n_res_channel,
        embed_dim=embed_dim,
        n_embed=n_embed,
    )
    with torch.device("meta"):
        network = VQVAE(config)
    return config, weights.state_for(network)


def export_vqvae(network: VQVAE) -> dict[str, Tensor]:
    """The state dict for upstream's class, or a ValueError if that would compute other images."""
    config = network.config
    names = _names(network.config.n_res_block)
    if config.quantizer != "vq" or config.old_relu:
        has = "the older residual block" if config.old_relu else f"the quantizer {config.quantizer}"
        raise ValueError(f"this VQ-VAE does not fit rosinality's format: it has {has}")
    return _transposed(
        {names[key]: x.cpu().contiguous() for key, x in network.state_dict().items()}
    )
