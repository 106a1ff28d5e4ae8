"""SyncBatchNorm that runs on any device, and allows unequal or empty batches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .collective import call_site, sum_in_place


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, site: str) -> Tensor:
        ctx.name = name
        ctx.site = site  # the stack of the backward pass does not show the layer
        return sum_in_place(tensor.clone(), name, site)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(gradient, f"backward of {ctx.name}", ctx.site), None, None


def _sum_over_ranks(sums: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_sum_over_ranks)(sums)
    # An empty rank's input may not require grad, but that rank must join the backward all-reduce.
    return _Sum.apply(
        sums if sums.requires_grad else sums.requires_grad_(), "SyncBatchNorm", call_site()
    )


class SyncBatchNorm(_BatchNorm):
    """BatchNorm over the samples of all ranks, with torch's arguments and buffer names.

    In training, every rank must run the layer forward and backward. A rank without samples passes
    a tensor of shape [0, features, ...].
    """

    def forward(self, input: Tensor) -> Tensor:
        if not 2 <= input.dim() <= 5 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected [N, {self.num_features}, ...] in 2 to 5 dimensions, "
                f"got {list(input.shape)}"
            )
        if self.training or self.running_mean is None or self.running_var is None:
            mean, variance = self._statistics(input)
        else:
            mean, variance = self.running_mean, self.running_var

        dtype = torch.promote_types(input.dtype, torch.float32)
        shape = (-1, *[1] * (input.dim() - 2))
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        pivot = mean.detach().to(dtype)  # subtracted first, so that a large mean costs no precision
        shift = (pivot - mean) * scale + (0 if self.bias is None else self.bias)
        scaled = (input - pivot.view(shape)) * scale.to(dtype).view(shape)
        return (scaled + shift.to(dtype).view(shape)).to(input.dtype)

    def _statistics(self, input: Tensor) -> tuple[Tensor, Tensor]:
        # In float32, E[x²] - E[x]² would lose too many digits.
        exact = input.double()
        axes = (0, *range(2, input.dim()))
        rows = exact.new_full((self.num_features,), input.numel() // self.num_features)
        sums = torch.stack([rows, exact.sum(axes), exact.square().sum(axes)])
        count, total, squares = _sum_over_ranks(sums) if self.training else sums
        count = count.detach()
        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)

        tracked = self.num_batches_tracked
        if (
            self.training
            and tracked is not None
            and self.running_mean is not None
            and self.running_var is not None
        ):
            with torch.no_grad():
                enough = count[0] > 1  # a variance needs two values
                tracked += enough
                rate = enough.double() * (
                    1 / tracked.clamp(min=1) if self.momentum is None else self.momentum
                )
                self.running_mean += rate * (mean - self.running_mean)
                self.running_var += rate * (
                    variance * count / (count - 1).clamp(min=1) - self.running_var
                )
        return mean, variance

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module) -> nn.Module:
        """Replaces every BatchNorm layer. The tensors are shared, so an optimiser stays valid."""
        if isinstance(module, _BatchNorm):
            layer = cls(
                module.num_features,
                module.eps,
                module.momentum,
                module.affine,
                module.track_running_stats,
            )
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(layer, name, getattr(module, name))
            return layer.train(module.training)
        for name, child in module._modules.items():
            module._modules[name] = None if child is None else cls.convert_sync_batchnorm(child)
        return module
