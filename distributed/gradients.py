"""Gradient all-reduce through one flat buffer, in place of DistributedDataParallel."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .collective import sum_in_place
from .job import get_world_size


class FlatGradients:
    """One buffer for the gradients of `parameters`, a "was used" flag for each, and `n_flags`."""

    def __init__(self, parameters: Sequence[Tensor], n_flags: int = 0) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        dtype = functools.reduce(torch.promote_types, (p.dtype for p in parameters), torch.float32)
        length = sum(sizes) + len(sizes) + n_flags
        self.buffer = torch.empty(length, dtype=dtype, device=parameters[0].device)
        self.values, self.flags = self.buffer[: sum(sizes)], self.buffer[sum(sizes) :]
        # Fused optimisers need a gradient with its parameter's strides, channels-last included.
        self._views = [
            chunk.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for chunk, p in zip(self.values.split(sizes), parameters)
        ]

    @torch.no_grad()
    def copy_gradients(self, gradients: Sequence[Tensor | None], first: int = 0) -> None:
        """Copies in the gradients of the parameters from number `first` on. None counts as zero."""
        pairs = list(zip(self._views[first:], gradients))
        if unused := [view for view, gradient in pairs if gradient is None]:
            torch._foreach_zero_(unused)
        if used := [(view, x.to_dense()) for view, x in pairs if x is not None]:
            torch._foreach_copy_([view for view, _ in used], [x for _, x in used])

    def copy_flags(self, gradients: Sequence[Tensor | None], flags: Sequence[bool] = ()) -> None:
        marks = [*(gradient is not None for gradient in gradients), *flags]
        self.flags.copy_(torch.tensor(marks, dtype=self.flags.dtype), non_blocking=True)

    def all_reduce(self, gradients: Sequence[Tensor | None], flags: Sequence[bool] = ()) -> None:
        """Fills the buffer with the sum over the ranks."""
        self.copy_gradients(gradients)
        self.copy_flags(gradients, flags)
        sum_in_place(self.buffer, "average_gradients")

    def assign(self, used: Sequence[float]) -> None:
        """Sets each `.grad` to its part of the buffer, or to None if no rank used the parameter."""
        for parameter, view, count in zip(self.parameters, self._views, used):
            parameter.grad = view.to(parameter.dtype) if count else None


def average_gradients(module: nn.Module) -> None:
    """Gives every rank the mean gradient. A parameter that a rank did not use counts as zero."""
    if parameters := [parameter for parameter in module.parameters() if parameter.requires_grad]:
        flat = FlatGradients(parameters)
        flat.all_reduce([parameter.grad for parameter in parameters])
        flat.values /= get_world_size()
        flat.assign(flat.flags.tolist())
