"""Mixed precision and torch.compile for a trained network, and full precision for scoring."""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from .quantize import Quantizer
from .seeds import same_generators

DTYPES = {"off": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def amp_name(dtype: torch.dtype) -> str:
    """The value of --amp for this type."""
    return next(name for name, own in DTYPES.items() if own == dtype)


def default_precision(width: int, device: torch.device) -> torch.dtype:
    """A transformer as wide as --cfg B runs in bf16, if the device is a GPU that has it."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 and width >= 768 else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, half)


def accelerate(network: nn.Module, dtype: torch.dtype, compiled: bool) -> None:
    """Run a network's layers in `dtype`, and perhaps compiled, also inside `eval_context`.

    Their results are float32 as before, and quantisers keep their full precision. A network that
    knows a better way has a method `accelerate(dtype, compiled)`.
    """
    if callable(own := getattr(network, "accelerate", None)):
        own(dtype, compiled)
    elif compiled or dtype != torch.float32:
        for layer in network.children():
            if isinstance(layer, nn.ModuleList | nn.ModuleDict):
                accelerate(layer, dtype, compiled)
            elif not isinstance(layer, Quantizer) and list(layer.parameters()):
                _wrap(layer, dtype, compiled)


def compile_layers(layers: Iterable[nn.Module]) -> None:
    """Compile each on its own, also for use inside `eval_context`.

    Blocks of one shape then share a compilation, and their gradients arrive one block at a time.
    """
    for layer in layers:
        layer.forward = torch.compiler.set_stance("default")(torch.compile(layer.forward))


def _wrap(layer: nn.Module, dtype: torch.dtype, compiled: bool) -> None:
    compile_layers([layer] if compiled else [])
    forward = layer.forward
    device = next(layer.parameters()).device

    @functools.wraps(forward)
    def faster(*inputs: Any, **options: Any) -> Any:
        with autocast(device, dtype):
            out = forward(*inputs, **options)
        return tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == dtype else x, out)

    layer.forward = faster


@contextmanager
def eval_context(device: torch.device) -> Iterator[None]:
    """Full float32 and no gradients. Afterwards, every random generator is where it was."""
    # Not `allow_tf32`, which cannot be read once a script has set these.
    conv: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    matmul = torch.backends.cuda.matmul
    precisions = conv.fp32_precision, matmul.fp32_precision
    # TF32's rounding is larger than the step of perceptual path length.
    conv.fp32_precision = matmul.fp32_precision = "ieee"
    # Parts of the compiler do read `allow_tf32`. If it is not loaded, nothing is compiled.
    compiler_is_loaded = "torch._dynamo" in sys.modules
    try:
        with (
            torch.compiler.set_stance("force_eager") if compiler_is_loaded else nullcontext(),
            same_generators(device),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        conv.fp32_precision, matmul.fp32_precision = precisions
