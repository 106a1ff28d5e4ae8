"""Imports the class-conditional GPT of FoundationVision/LlamaGen as our transformer."""

from pathlib import Path

import torch
from torch.optim.optimizer import StateDict

from ..checkpoint import Checkpoint
from ..transformer import Transformer
from ..transformer_config import TransformerConfig
from .weights import Weights, count, imported, unwrapped

_CLASS_TABLE = "cls_embedding.embedding_table.weight"
_HEADS = {3200: 32, 4096: 32}  # by width. All its smaller models have heads of 64 channels
_BLOCK = {  # our layers and theirs; `mlp.1` is their `w1` and `w3`, joined
    "norm": "attention_norm",
    "qkv": "attention.wqkv",
    "out": "attention.wo",
    "mlp.0": "ffn_norm",
    "mlp.3": "feed_forward.w2",
}


def _state_dict(content: StateDict) -> StateDict:
    """Files from FSDP have the weights at the top level."""
    return unwrapped(
        next((content[x] for x in ("model", "module", "state_dict") if x in content), content)
    )


def matches(content: StateDict) -> bool:
    return {"tok_embeddings.weight", _CLASS_TABLE} <= _state_dict(content).keys()


def convert(content: StateDict, path: Path) -> Checkpoint:
    """No file stores its heads, so they are those of the published model of that width."""
    states = {"model": _state_dict(content), "ema": unwrapped(content.get("ema"))}
    weights = Weights(states["model"])
    n_embed, width = weights.shape("tok_embeddings.weight", 2)
    heads = _HEADS.get(width, None if width % 64 else width // 64)
    config = TransformerConfig(
        style="llamagen",
        levels=("code",),
        n_embed=n_embed,
        max_digit=n_embed,
        n_class=weights.shape(_CLASS_TABLE, 2)[0] - 1,
        width=width,
        depth=count(states["model"], r"layers\.(\d+)"),
        heads=heads or 1,
    )
    with torch.device("meta"):
        network = Transformer(config)
    converted = {name: _convert(state, network) for name, state in states.items() if state}
    spec = {"content": "codes", "n_embed": n_embed, "crop": "adm", "score_size": (256, 256)}
    file = imported("transformer", config, converted, (), **spec)
    file.architecture |= {"heads": heads, "grids": None}
    args = getattr(content.get("args"), "__dict__", {})  # only training's files have their flags
    if "image_size" in args:
        side = args["image_size"] // args.get("downsample_size", 16)
        file.architecture["grids"] = ((side, side),)
    return file


def _convert(state: StateDict, network: Transformer) -> dict[str, torch.Tensor]:
    names = {
        "embed.0.weight": "tok_embeddings.weight",
        "label.weight": _CLASS_TABLE,
        "heads.0.0.weight": "norm.weight",
        "heads.0.1.weight": "output.weight",
    }
    weights = Weights(state, names)
    shapes = network.state_dict()
    for n in range(network.config.depth):
        names |= {f"blocks.{n}.{a}.weight": f"layers.{n}.{b}.weight" for a, b in _BLOCK.items()}
        half = shapes[f"blocks.{n}.mlp.3.weight"].T.shape
        halves = [weights.take(f"layers.{n}.feed_forward.{x}.weight", half) for x in ("w1", "w3")]
        weights.tensors[f"blocks.{n}.mlp.1.weight"] = torch.cat(halves)
    return weights.state_for(network)
