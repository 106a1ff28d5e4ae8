"""Gradient all-reduce through one flat buffer, in place of DistributedDataParallel."""

import functools
from collections.abc import Sequence

import torch
import torch.distributed as c10d
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .collective import checked, sum_in_place
from .job import get_world_size

BUCKET_BYTES = 25 * 2**20  # as in DistributedDataParallel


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
        self.views = [
            chunk.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for chunk, p in zip(self.values.split(sizes), parameters)
        ]

    @torch.no_grad()
    def copy_gradients(self, gradients: Sequence[Tensor | None], first: int = 0) -> None:
        """Copies in the gradients of the parameters from number `first` on. None counts as zero."""
        pairs = list(zip(self.views[first:], gradients))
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
        for parameter, view, count in zip(self.parameters, self.views, used):
            parameter.grad = view.to(parameter.dtype) if count else None


class BucketedGradients(FlatGradients):
    """Reduces in buckets, which can go out while the backward pass is still running.

    The buckets go out from the end of `parameters`, whose order all ranks must agree on.

    They are copies. If a gradient changes after its bucket has gone, the last flag says so, and
    the caller reduces again. With or without overlap, the sums have the same bits.
    """

    def __init__(self, parameters: Sequence[Tensor], n_flags: int) -> None:
        super().__init__(parameters, n_flags)
        self._buckets: list[tuple[int, Sequence[Tensor], Tensor]] = []  # first index, params, data
        last, end, start = len(parameters), len(self.values), len(self.values)
        for first in reversed(range(len(parameters))):
            start -= parameters[first].numel()
            if first == 0 or (end - start) * self.values.itemsize >= BUCKET_BYTES:
                self._buckets.append((first, parameters[first:last], self.values[start:end]))
                last, end = first, start
        self._works: list[c10d.Work] = []  # one for each bucket that has gone out
        self._sent: dict[Tensor, tuple[Tensor | None, int]] = {}  # each gradient, with its version
        self._ready: set[Tensor] = set()
        self._hooks: list[RemovableHandle] = []

    def watch_backward(self) -> None:
        """Call before this rank's last micro-batch."""
        trained = (p for p in self.parameters if p.requires_grad)
        self._hooks = [p.register_post_accumulate_grad_hook(self._on_gradient) for p in trained]

    def _on_gradient(self, parameter: Tensor) -> None:
        self._ready.add(parameter)
        for _, parameters, _ in self._buckets[len(self._works) :]:
            if not self._ready.issuperset(parameters):
                break
            self._send_next()

    def _send_next(self) -> None:
        first, parameters, data = self._buckets[len(self._works)]
        self._sent |= {p: (p.grad, 0 if p.grad is None else p.grad._version) for p in parameters}
        self.copy_gradients([p.grad for p in parameters], first)
        send = functools.partial(c10d.all_reduce, data, async_op=True)
        name = f"average_gradients(bucket of {len(data)})"
        checked(name, lambda: self._works.append(send()), any_line=True)

    def send_rest(self) -> None:
        """Call after the micro-batch loop, before any other collective."""
        while self._hooks:
            self._hooks.pop().remove()
        while len(self._works) < len(self._buckets):
            self._send_next()

    def wait(self) -> None:
        checked("average_gradients(wait)", lambda: [x.wait() for x in self._works], any_line=True)
        self._works, self._sent, self._ready = [], {}, set()

    def all_reduce(self, gradients: Sequence[Tensor | None], flags: Sequence[bool] = ()) -> None:
        self.send_rest()
        changed = any(
            p.grad is not sent or (sent is not None and sent._version != version)
            for p, (sent, version) in self._sent.items()
        )
        self.wait()
        self.copy_flags(gradients, [*flags[:-1], changed])
        sum_in_place(self.flags, "average_gradients")


def average_gradients(module: nn.Module) -> None:
    """Gives every rank the mean gradient. A parameter that a rank did not use counts as zero."""
    if parameters := [parameter for parameter in module.parameters() if parameter.requires_grad]:
        flat = FlatGradients(parameters)
        flat.all_reduce([parameter.grad for parameter in parameters])
        flat.values /= get_world_size()
        flat.assign(flat.flags.tolist())
