"""Reduces a large model's gradients in buckets, while the backward pass is still running."""

import functools
from collections.abc import Sequence
from typing import Any

import torch.distributed as c10d
from torch import Tensor

from distributed.collective import checked, sum_in_place
from distributed.gradients import FlatGradients

BUCKET_BYTES = 25 * 2**20  # as in DistributedDataParallel


class BucketedGradients(FlatGradients):
    """The buckets go out in a fixed order, last layers first, so that all ranks agree on it.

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
        self._works: list[Any] = []  # one for each bucket that has gone out
        self._sent: dict[Tensor, tuple[Tensor | None, int]] = {}  # each gradient, with its version
        self._ready: set[Tensor] = set()
        self._hooks: list[Any] = []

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
