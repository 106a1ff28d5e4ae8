"""Group norm for channels-last networks."""

import torch.nn.functional as F
from torch import Tensor, nn

from .convolution import manual_precision


def group_norm(layer: nn.GroupNorm, x: Tensor) -> Tensor:
    """It keeps the precision of `x`. CUDA's autocast would save and return float32 copies.

    The half-precision kernel accumulates in float32 anyway.
    """
    weight: Tensor = layer.weight
    bias: Tensor = layer.bias
    if layer.affine and not x.is_cpu:
        weight, bias = weight.to(x.dtype), bias.to(x.dtype)
    with manual_precision(x.device):
        return F.group_norm(x, layer.num_groups, weight, bias, layer.eps)
