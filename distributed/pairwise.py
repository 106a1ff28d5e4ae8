"""A sum of micro-batches' gradients whose bits do not depend on which rank had which."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from .gradients import FlatGradients

Gradients = dict[Tensor, Tensor]  # by parameter; one that is missing is zero


def _add(total: Gradients, more: Gradients) -> Gradients:
    if both := [p for p in more if p in total]:
        torch._foreach_add_([total[p] for p in both], [more[p] for p in both])
    return more | total


def _exact(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


class PairwiseSum:
    """Adds micro-batch 0 to 1, 2 to 3, then those two sums, and so on, as soon as it has both.

    So it holds a number of gradients that is logarithmic in that of the micro-batches.
    """

    def __init__(self) -> None:
        self.sums: dict[range, Gradients] = {}  # in order, by the micro-batches that each covers

    def add(self, span: range, gradients: Gradients) -> None:
        """`span` must follow the last one. It takes over the tensors, and changes them."""
        gradients = {p: x.to_dense().to(_exact(p)) for p, x in gradients.items()}
        while span.start // len(span) % 2:
            if (left := range(span.start - len(span), span.start)) not in self.sums:
                break
            gradients = _add(self.sums.pop(left), gradients)
            span = range(left.start, span.stop)
        self.sums[span] = gradients

    def skip_to(self, indices: range) -> None:
        """Count those of `indices` that have not been added as zeros."""
        for index in range(max((x.stop for x in self.sums), default=indices.start), indices.stop):
            self.add(range(index, index + 1), {})


def reduce_pairwise(
    flat: FlatGradients,
    loops: Sequence[PairwiseSum],
    shares: Sequence[range],
    flags: Sequence[bool],
) -> None:
    """Like `flat.all_reduce`, for each loop's sum on this rank. `shares` are all ranks' indices."""
    spans = []
    for share in shares:
        (theirs := PairwiseSum()).skip_to(share)
        spans.append(theirs.sums)
    total: Gradients = {}
    marks = torch.zeros_like(flat.flags)
    for own in loops:
        whole = PairwiseSum()
        for span in chain(*spans):  # one rank has each; adding the others' zeros rounds nothing
            part = own.sums.get(span, {})
            flat.all_reduce([part.pop(p, None) for p in flat.parameters], flags)
            marks += flat.flags
            whole.add(span, {p: x.clone() for p, x in zip(flat.parameters, flat.views)})
        while whole.sums:
            total = _add(total, whole.sums.popitem()[1])
    flat.copy_gradients([total[p] for p in flat.parameters])
    flat.values += 0.0  # -0.0 becomes 0.0, as it does in an all-reduce
    flat.flags.copy_(marks)
