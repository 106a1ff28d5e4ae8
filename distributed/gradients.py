"""Gradient all-reduce through one flat buffer, in place of DistributedDataParallel."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .collective import sum_in_place
from .job import get_world_size


class FlatGradients:
    """One buffer with a copy of `gradients`, a "was used" flag for each, and then `flags`."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        flags: Sequence[bool] = (),
    ) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        dtype = functools.reduce(
            torch.promote_types, (parameter.dtype for parameter in parameters), torch.float32
        )
        allocate = torch.zeros if any(grad is None for grad in gradients) else torch.empty
        self.buffer = allocate(
            sum(sizes) + len(sizes) + len(flags), dtype=dtype, device=parameters[0].device
        )
        self.values, self.flags = self.buffer[: sum(sizes)], self.buffer[sum(sizes) :]
        # Fused optimisers need a gradient with its parameter's strides, channels-last included.
        chunks = self.values.split(sizes)
        self.views = [
            chunk.as_strided(p.shape, _dense_strides(p)) for chunk, p in zip(chunks, parameters)
        ]
        if used := [
            (view, grad.to_dense()) for view, grad in zip(self.views, gradients) if grad is not None
        ]:
            with torch.no_grad():
                torch._foreach_copy_([view for view, _ in used], [grad for _, grad in used])
        marks = [*(grad is not None for grad in gradients), *flags]
        self.flags.copy_(torch.tensor(marks, dtype=dtype), non_blocking=True)

    def assign(self, used: Sequence[float]) -> None:
        """Sets each `.grad` to its part of the buffer, or to None if no rank used the parameter."""
        for parameter, view, count in zip(self.parameters, self.views, used):
            parameter.grad = view.to(parameter.dtype) if count else None


def _dense_strides(parameter: Tensor) -> tuple[int, ...]:
    return (
        parameter.stride()
        if parameter.is_contiguous()
        else torch.empty_like(parameter, device="meta").stride()
    )


def average_gradients(module: nn.Module) -> None:
    """Gives every rank the mean gradient. A parameter that a rank did not use counts as zero."""
    if parameters := [parameter for parameter in module.parameters() if parameter.requires_grad]:
        flat = FlatGradients(parameters, [parameter.grad for parameter in parameters])
        sum_in_place(flat.buffer, "average_gradients")
        flat.values /= get_world_size()
        flat.assign(flat.flags.tolist())
