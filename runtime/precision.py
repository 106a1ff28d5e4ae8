"""Mixed precision and torch.compile for a trained network, and the default precision."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from model.quantize import Quantizer

DTYPES = {"off": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_amp(width: int, device: torch.device) -> str:
    """A transformer as wide as --cfg B runs in bf16, if the device is a GPU that has it."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if has_bf16 and width >= 768 else "off"


def speed_up(network: nn.Module, dtype: torch.dtype, compiled: bool) -> None:
    """Run a tokenizer's layers in `dtype`, and perhaps compiled, also inside `eval_context`.

    Their results are float32 as before, and quantisers keep their full precision.
    """
    for layer in network.children() if compiled or dtype != torch.float32 else ():
        if isinstance(layer, nn.ModuleList | nn.ModuleDict):
            speed_up(layer, dtype, compiled)
        elif not isinstance(layer, Quantizer) and list(layer.parameters()):
            _wrap(layer, dtype, compiled)


def _wrap(layer: nn.Module, dtype: torch.dtype, compiled: bool) -> None:
    forward: Callable[..., Any] = layer.forward
    if compiled:
        forward = torch.compiler.set_stance("default")(torch.compile(forward))
    kind, half = next(layer.parameters()).device.type, dtype != torch.float32

    @functools.wraps(forward)
    def faster(*inputs: Any, **options: Any) -> Any:
        with torch.autocast(kind, dtype if half else None, half):
            out = forward(*inputs, **options)
        return tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == dtype else x, out)

    layer.forward = faster
