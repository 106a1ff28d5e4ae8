"""Converts the PixelSNAIL checkpoints of rosinality/vq-vae-2-pytorch."""

import re
from collections.abc import Mapping
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional as F

from ..pixelsnail import CausalConv, Conv, Normed, PixelSNAIL, PriorConfig

_ABOVE, _LEFT, _CONDITION = (
    "horizontal.conv.conv",
    "vertical.conv.conv",
    "cond_resnet.blocks.0.conv",
)

# Our layer's name becomes upstream's by these substitutions, in order.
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


def _state_dict(checkpoint: object) -> dict[str, object]:
    state = checkpoint.get("model", checkpoint) if isinstance(checkpoint, Mapping) else None
    if not isinstance(state, Mapping):
        return {}
    return {str(key).removeprefix("module."): value for key, value in state.items()}


def _misfit(problem: str) -> ValueError:
    return ValueError(
        f"this checkpoint does not fit the PixelSNAIL of rosinality/vq-vae-2-pytorch: {problem}. "
        "It is damaged, or was saved by a changed network"
    )


class _Reader:
    """Hands out a file's tensors by name and shape, and knows which were never asked for."""

    def __init__(self, state: dict[str, object]) -> None:
        self.state, self.unread = state, set(state)

    def take(self, key: str, *shape: int | None) -> Tensor:
        """The tensor in float32. None in `shape` allows any size."""
        tensor = self.state.get(key)
        if not isinstance(tensor, Tensor):
            raise _misfit(f"it has no tensor {key}")
        if tensor.ndim != len(shape) or any(
            size not in (None, found) for size, found in zip(shape, tensor.shape)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise _misfit(f"{key} has shape {list(tensor.shape)}, not [{wanted}]")
        self.unread.discard(key)
        return tensor.detach().to("cpu", torch.float32, copy=True)

    def has(self, prefix: str) -> bool:
        return any(key.startswith(prefix) for key in self.state)

    def length(self, pattern: str, start: int = 0) -> int:
        """How many modules are numbered in a row from `start`."""
        return next(n for n in count() if not self.has(pattern.format(start + n)))


def _read_config(file: _Reader) -> PriorConfig:
    _, _, height, width = file.take("background", 1, 2, None, None).shape
    channel, n_embed, _, _ = file.take(f"{_ABOVE}.weight_v", None, None, 2, 5).shape
    return PriorConfig(
        hier="bottom" if file.has("cond_resnet.") else "top",
        grid=(height, width),
        n_embed=n_embed,
        channel=channel,
        n_res_channel=len(
            file.take("blocks.0.resblocks.0.conv1.conv.conv.weight_v", None, channel, 5, 5)
        ),
        n_block=file.length("blocks.{}."),
        n_res_block=file.length("blocks.0.resblocks.{}."),
        n_out_res_block=file.length("out.{}.conv1."),
        n_cond_res_block=file.length("cond_resnet.blocks.{}.", start=1),
    )


def _read_layer(file: _Reader, name: str, layer: Normed) -> dict[str, Tensor]:
    out_channel, in_channel = layer.direction.shape[0], layer.direction.shape[1] // layer.taps
    side = {CausalConv: 5, Conv: 3}.get(type(layer), 1)
    window = () if "causal_attention" in name else (side, side)
    direction = file.take(f"{name}.weight_v", out_channel, in_channel, *window).reshape(
        out_channel, in_channel, -1
    )
    state = {
        # A causal kernel's masked taps come last. Files hold stale values there, which must stay out of the norm.
        "direction": direction[:, :, : layer.taps].transpose(1, 2).flatten(1).contiguous(),
        "gain": file.take(f"{name}.weight_g", out_channel, 1, *(1 for _ in window)).reshape(
            out_channel, 1
        ),
    }
    if layer.bias is not None:
        state["bias"] = file.take(f"{name}.bias", out_channel)
    return state


def _read_table(
    file: _Reader, name: str, n_embed: int, channel: int, *window: int
) -> tuple[Tensor, Tensor]:
    """A convolution of one-hot codes as look-ups [1 + n_embed, *window, channel], entry 0 empty, and its bias."""
    direction = file.take(f"{name}.weight_v", channel, n_embed, *window)
    length = torch.linalg.vector_norm(direction, dim=(1, 2, 3), keepdim=True)
    kernel = direction * file.take(f"{name}.weight_g", channel, 1, 1, 1) / length
    return F.pad(kernel.movedim(0, 3), (0, 0, 0, 0, 0, 0, 1, 0)), file.take(f"{name}.bias", channel)


def _read_embeddings(file: _Reader, config: PriorConfig) -> dict[str, Tensor]:
    """Each bias goes into one tap of the table, since a tap contributes exactly one entry to every position."""
    above, above_bias = _read_table(file, _ABOVE, config.n_embed, config.channel, 2, 5)
    left, left_bias = _read_table(file, _LEFT, config.n_embed, config.channel, 3, 2)
    # Upstream shifts these two outputs, so the first row or column gets no bias: there, these taps are off the grid.
    above[1:, 1, 2] += above_bias
    left[1:, 2, 1] += left_bias
    window = F.pad(above, (0, 0, 0, 0, 0, 1)) + F.pad(left, (0, 0, 0, 3))
    state = {"embed.table": window.flatten(1, 2)[:, :-3].contiguous()}

    if config.hier == "bottom":
        table, bias = _read_table(file, _CONDITION, config.n_embed, config.n_res_channel, 3, 3)
        table[1:, 1, 1] += bias
        state["embed_condition.0.table"] = table.flatten(1, 2).contiguous()
    return state


def is_upstream_prior(checkpoint: object) -> bool:
    """Whether a loaded file looks like one of upstream's priors. It reads only the keys."""
    return not {f"{_ABOVE}.weight_v", f"{_LEFT}.weight_v"}.isdisjoint(_state_dict(checkpoint))


def import_upstream_prior(checkpoint: object) -> tuple[PriorConfig, dict[str, Tensor]]:
    """The architecture and a `PixelSNAIL` state dict for a loaded file. Sizes come from its tensors, not its `args`."""
    if not is_upstream_prior(checkpoint):
        raise ValueError(
            "this is no PixelSNAIL checkpoint of rosinality/vq-vae-2-pytorch: "
            "give a file that its train_pixelsnail.py saved, such as pixelsnail_top_420.pt"
        )
    file = _Reader(_state_dict(checkpoint))
    config = _read_config(file)
    state = _read_embeddings(file, config)
    with torch.device("meta"):
        prior = PixelSNAIL(config)

    for ours, layer in prior.named_modules():
        if isinstance(layer, Normed):
            theirs = f"out.{config.n_out_res_block + 1}.conv" if ours == "to_logits" else ours
            for pattern, replacement in _RENAMES:
                theirs = re.sub(pattern, replacement, theirs)
            state |= {
                f"{ours}.{key}": tensor for key, tensor in _read_layer(file, theirs, layer).items()
            }

    if unread := sorted(file.unread):
        more = f" and {len(unread) - 3} more" if len(unread) > 3 else ""
        raise _misfit(f"it also has {', '.join(unread[:3])}{more}")
    return config, state
