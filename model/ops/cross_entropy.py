"""A linear layer and its cross-entropy together, so that the logits never exist all at once."""

from typing import Any

import torch
from torch import Tensor

from .convolution import manual_precision
from .linear import linear, transposed_product

# Logits computed at once: 16 MB are reused by a CPU's allocator, and more save launches on a GPU.
_CPU_LOGITS, _GPU_LOGITS = 2**22, 2**27


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, share: Tensor, smoothing: float
) -> Tensor:
    """The sum over the rows of `x` of their cross-entropy times their `share`, from 0 to 1."""
    with manual_precision(x.device) as half:
        x, weight = x.to(half or weight.dtype), weight.to(half or weight.dtype)
        return _LinearCrossEntropy.apply(x, weight, bias, target, share, smoothing)


class _LinearCrossEntropy(torch.autograd.Function):
    """The result is one number, so the forward pass can compute its gradients, chunk by chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        share: Tensor,
        smoothing: float,
    ) -> Tensor:
        exact = torch.promote_types(x.dtype, torch.float32)
        rows = max(1, (_CPU_LOGITS if x.is_cpu else _GPU_LOGITS) // len(weight))
        d_weight = None
        d_bias = None if bias is None else torch.zeros_like(bias)
        gain = share.sum().clamp(min=1).rsqrt()  # or a sum over many rows would overflow fp16
        nats, d_x = [], []
        for part, index, factor in zip(
            *(y.split(rows) for y in (x, target[:, None], share[:, None]))
        ):
            logits = linear(part, weight, None if bias is None else bias.to(x))
            log_probs = logits.log_softmax(1, exact)
            own = log_probs.gather(1, index)
            nats.append(
                -factor * (own.lerp(log_probs.mean(1, True), smoothing) if smoothing else own)
            )

            # The logits' gradient is their softmax, minus the smoothed one-hot target.
            d_logits = log_probs.exp_().scatter_(1, index, own.exp() - (1 - smoothing))
            d_logits = (d_logits.sub_(smoothing / len(weight)) if smoothing else d_logits).to(
                x.dtype
            )
            d_x.append(factor * linear(d_logits, weight.T))
            factor = factor * gain
            more = transposed_product(d_logits, (factor * part).to(x.dtype)).to(exact)
            d_weight = more if d_weight is None else d_weight.add_(more)
            if d_bias is not None:
                d_bias += (factor.T.to(x.dtype) @ d_logits)[0]
        ctx.save_for_backward(torch.cat(d_x), gain, d_weight, d_bias)
        return torch.cat(nats).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        d_x, gain, d_weight, d_bias = ctx.saved_tensors
        factor = gradient / gain
        d_bias = None if d_bias is None else factor * d_bias
        return gradient * d_x, factor * d_weight, d_bias, None, None, None
