"""Imports the PixelSNAIL checkpoints of rosinality/vq-vae-2-pytorch."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.optimizer import StateDict

from ..checkpoint import Checkpoint
from ..pixelsnail import CausalConv, Conv, Normed, PixelSNAIL, PriorConfig
from .weights import Weights, count, imported, substitute, unwrapped

_ABOVE, _LEFT = "horizontal.conv.conv", "vertical.conv.conv"

# Applied in order, these substitutions turn our layer's name into upstream's.
_RENAMES = (
    (r"units\.(\d+)\.to_hidden", r"resblocks.\1.conv1.conv.conv"),
    (r"units\.(\d+)\.to_gate", r"resblocks.\1.conv2.conv.conv"),
    (r"units\.(\d+)\.from_context", r"resblocks.\1.condition.conv"),
    (r"mix\.(query|key|value)", r"causal_attention.\1"),
    (r"mix\.asking", "query_resblock"),
    (r"mix\.asked", "key_resblock"),
    (r"mix\.merge", "out_resblock"),
    (r"mix$", "out.conv"),
    (r"^embed_condition", "cond_resnet.blocks"),
    (r"^head", "out"),
    (r"to_hidden", "conv1.conv"),
    (r"to_gate", "conv2.conv"),
    (r"from_side", "aux_conv.conv"),
)


def matches(content: StateDict) -> bool:
    return f"{_LEFT}.weight_v" in unwrapped(content.get("model", content))


def convert(content: StateDict, path: Path) -> Checkpoint:
    """The sizes come from the file's tensors, not from its `args`."""
    weights = Weights(unwrapped(content.get("model", content)))
    config = _config(weights)
    weights.take("background", (2, *config.grid))  # a constant, which our network computes
    state = _embeddings(weights, config)
    with torch.device("meta"):
        prior = PixelSNAIL(config)

    for ours, layer in prior.named_modules():
        if isinstance(layer, Normed):
            theirs = f"out.{config.n_out_res_block + 1}.conv" if ours == "to_logits" else ours
            theirs = substitute(theirs, _RENAMES)
            state |= {f"{ours}.{key}": x for key, x in _layer(weights, theirs, layer).items()}
    weights.check_all_used()
    return imported("pixelsnail", config, {"model": state}, content="codes", n_embed=config.n_embed)


def _config(weights: Weights) -> PriorConfig:
    keys = weights.tensors
    height, width = weights.shape("background", 2)
    channel, n_embed, _, _ = weights.shape(f"{_ABOVE}.weight_v", 4)
    return PriorConfig(
        hier="bottom" if count(keys, r"cond_resnet\.blocks\.(\d+)") else "top",
        grid=(height, width),
        n_embed=n_embed,
        channel=channel,
        n_res_channel=weights.shape("blocks.0.resblocks.0.conv1.conv.conv.weight_v", 4)[0],
        n_block=count(keys, r"blocks\.(\d+)"),
        n_res_block=count(keys, r"blocks\.0\.resblocks\.(\d+)"),
        n_out_res_block=count(keys, r"out\.(\d+)\.conv1\."),
        n_cond_res_block=count(keys, r"cond_resnet\.blocks\.([1-9]\d*)"),
    )


def _layer(weights: Weights, name: str, layer: Normed) -> dict[str, Tensor]:
    out_channel, in_channel = layer.direction.shape[0], layer.direction.shape[1] // layer.taps
    side = {CausalConv: 5, Conv: 3}.get(type(layer), 1)
    direction = weights.take(f"{name}.weight_v", (out_channel, in_channel, side, side)).flatten(2)
    state = {
        # A causal kernel's masked taps come last. Files hold stale values there, which must stay
        # out of the weight norm.
        "direction": direction[:, :, : layer.taps].transpose(1, 2).flatten(1).contiguous(),
        "gain": weights.take(f"{name}.weight_g", (out_channel, 1)),
    }
    if layer.bias is not None:
        state["bias"] = weights.take(f"{name}.bias", (out_channel,))
    return state


def _table(weights: Weights, name: str, *shape: int) -> tuple[Tensor, Tensor]:
    """A convolution of one-hot codes as a look-up table, and its bias.

    The table is [1 + n_embed, height, width, channel]. Its entry 0 is zero, for the padding.
    """
    direction = weights.take(f"{name}.weight_v", shape)
    length = torch.linalg.vector_norm(direction, dim=(1, 2, 3), keepdim=True)
    kernel = direction * weights.take(f"{name}.weight_g", length.shape) / length
    table = F.pad(kernel.movedim(0, 3), (0, 0, 0, 0, 0, 0, 1, 0))
    return table, weights.take(f"{name}.bias", shape[:1])


def _embeddings(weights: Weights, config: PriorConfig) -> dict[str, Tensor]:
    """Each bias is folded into one tap, since a tap adds exactly one entry at every position."""
    above, above_bias = _table(weights, _ABOVE, config.channel, config.n_embed, 2, 5)
    left, left_bias = _table(weights, _LEFT, config.channel, config.n_embed, 3, 2)
    # Upstream shifts these two outputs, so the first row or column gets no bias. These are the
    # taps that lie off the grid there.
    above[1:, 1, 2] += above_bias
    left[1:, 2, 1] += left_bias
    window = F.pad(above, (0, 0, 0, 0, 0, 1)) + F.pad(left, (0, 0, 0, 3))
    state = {"embed.table": window.flatten(1, 2)[:, :-3].contiguous()}

    if config.hier == "bottom":
        shape = (config.n_res_channel, config.n_embed, 3, 3)
        table, bias = _table(weights, "cond_resnet.blocks.0.conv", *shape)
        table[1:, 1, 1] += bias
        state["embed_condition.0.table"] = table.flatten(1, 2).contiguous()
    return state
