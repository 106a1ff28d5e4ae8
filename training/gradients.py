"""Gradient accumulation, the all-reduce and loss scaling: one update, the same on every rank."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

import distributed as dist
from cli.script import misuse
from distributed.collective import sum_in_place
from distributed.gradients import BucketedGradients, FlatGradients
from distributed.pairwise import PairwiseSum, reduce_pairwise

from .batches import Plan
from .health import DivergedError

_FIRST_SCALE, _GROWTH_STEPS = 2.0**16, 2000  # for fp16, as in torch's GradScaler
_MAX_SKIPS = 20


class Updater:
    def __init__(
        self,
        plan: Plan,
        deterministic: bool,
        amp: str,
        sync_norm: bool,
        saved: dict[str, dict[str, Any]],
    ) -> None:
        self._plan = plan
        self._deterministic = deterministic
        self._fp16 = amp == "fp16"
        # SyncBatchNorm has collectives of its own in the backward pass.
        self._may_overlap = plan.world_size > 1 and not (deterministic or sync_norm)
        # For each phase: fp16's loss scale, the updates since it changed, the skips in a row, and
        # the order of the buckets.
        self.phases = saved
        self._phase: str | None = None  # the first phase of the current update
        self._touched: dict[Tensor, None] = {}  # parameters that may hold a gradient
        # Under --deterministic, this rank's gradients from each loop of the update.
        self._sums: list[PairwiseSum] = []
        self._finite: dict[Tensor, bool] = {}  # for each parameter whose gradient is averaged
        self._applied = False  # whether `step` has been called for the current update
        self.pending = False  # whether there are gradients that no `step` has used
        self._buffers: dict[tuple[int, ...], FlatGradients] = {}  # kept from step to step
        # The buffer that followed each phase's loop last time. None if overlap failed there.
        self._expected: dict[str, BucketedGradients | None] = {}
        self._overlapping: BucketedGradients | None = None
        self._last_phase = ""
        # In each phase's first loop, rank 0 notes when each parameter's gradient arrives.
        self._watched: set[str] = set()
        self._hooks: list[RemovableHandle] = []
        self._arrivals: dict[Tensor, int] = {}
        self._clock = itertools.count()

    def begin(self, phase: str, parameters: Sequence[Tensor]) -> None:
        """Start a micro-batch loop. The gradients of two loops with no update between add up."""
        if self._finite and not self._applied:
            raise misuse(
                "run.average_gradients must come after the last micro-batch loop of an update."
            )
        if self._phase is None or self._applied:
            for parameter in self._touched:  # such as a critic's, from the generator's loss
                parameter.grad = None
            self._phase = phase
            self._sums = []
            self._finite = {}
            self._applied = False
            self.phases.setdefault(phase, {"scale": _FIRST_SCALE, "good": 0, "skips": 0})
        self._touched.update(dict.fromkeys(parameters))
        self._sums.append(PairwiseSum())
        if self._may_overlap and phase not in self._watched and dist.is_primary():
            self._watched.add(phase)
            trained = (p for p in parameters if p.requires_grad)
            self._hooks += [
                p.register_post_accumulate_grad_hook(self._record_arrival) for p in trained
            ]
        if self._overlapping:  # the script did not ask for those gradients after all
            self._overlapping.wait()
            self._expected[self._last_phase] = None
        self._overlapping = self._expected.get(phase)
        self._last_phase = phase

    def _record_arrival(self, parameter: Tensor) -> None:
        self._arrivals[parameter] = next(self._clock)

    def before_last_micro_batch(self) -> None:
        if self._overlapping:
            self._overlapping.watch_backward()

    def end_loop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._overlapping:
            self._overlapping.send_rest()

    def _scale(self) -> float:
        return self.phases[self._phase]["scale"] if self._fp16 and self._phase is not None else 1.0

    def backward(self, loss: Tensor, **options: Any) -> None:
        self.pending = True
        loss = loss.float()
        loss.backward(torch.full_like(loss, self._scale() / self._plan.count), **options)

    def end_micro_batch(self, index: int) -> None:
        if self._deterministic:
            gradients = {p: p.grad for p in self._touched if p.grad is not None}
            self._sums[-1].add(range(index, index + 1), gradients)
            for parameter in gradients:
                parameter.grad = None

    def average(self, parameters: Sequence[Tensor], stop: bool) -> bool:
        """Give every rank the global mean gradient. Returns whether any rank asked to stop."""
        if any(parameter in self._finite for parameter in parameters):
            raise misuse(
                "run.average_gradients was called twice for the same gradients. Remove one call."
            )
        if any(parameter not in self._touched for parameter in parameters):
            raise misuse(
                "run.average_gradients needs a micro-batch loop before it, and modules that are "
                "named in Run(...)."
            )
        flat = self._buffer(parameters)
        if flat is self._overlapping:
            self._overlapping = None
        if self._deterministic:
            shares = [self._plan.indices(rank) for rank in range(self._plan.world_size)]
            for own in self._sums:
                own.skip_to(shares[dist.get_rank()])  # if the script left a loop early
            reduce_pairwise(flat, self._sums, shares, [stop, False])
        else:
            flat.all_reduce([parameter.grad for parameter in flat.parameters], [stop, False])
        if self._fp16:
            flat.values /= self._scale()  # after the sum, so that all ranks see the same overflow

        bounds = [bound[None] for bound in flat.values.aminmax()]
        # The one place where an update waits for a GPU (docs/performance.md).
        *used, stops, stale, low, high = torch.cat([flat.flags, *bounds]).tolist()
        if stale:  # as after two backward passes in one micro-batch
            self._expected[self._last_phase] = None
            return self.average(parameters, stop)
        if isinstance(flat, BucketedGradients):
            self._expected.setdefault(self._last_phase, flat)
        flat.assign(used)
        self._finite.update(dict.fromkeys(parameters, math.isfinite(low) and math.isfinite(high)))
        return bool(stops)

    def _buffer(self, parameters: Sequence[Tensor]) -> FlatGradients:
        key = tuple(map(id, parameters))
        if key not in self._buffers:
            large = sum(p.nbytes for p in parameters) > 2 * dist.gradients.BUCKET_BYTES
            if large and self._may_overlap:
                self._buffers[key] = BucketedGradients(self._latest_first(parameters), n_flags=2)
            else:
                self._buffers[key] = FlatGradients(parameters, n_flags=2)
        return self._buffers[key]

    def _latest_first(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """By the arrival of their gradients. The order can change a sum's bits, so it is saved."""
        record, name = self.phases[self._last_phase], f"order of {len(parameters)}"
        if name not in record:
            times = [self._arrivals.get(p, math.inf) for p in parameters]
            record[name] = dist.broadcast(sorted(range(len(times)), key=lambda n: -times[n]))
        return [parameters[n] for n in record[name]]

    def step(self, optimizer: Optimizer, update: Callable[[], object]) -> tuple[bool, bool]:
        """Returns whether it updated, and whether fp16 is still lowering its loss scale."""
        parameters = [
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        ]
        if self._phase is None or not all(parameter in self._finite for parameter in parameters):
            raise misuse(
                "run.step got gradients that were not averaged, so the ranks would drift apart. "
                "Call run.average_gradients on every module that this optimiser trains."
            )
        finite = all(self._finite[parameter] for parameter in parameters)
        lowering_scale = self._scale() > 1
        if finite:
            update()
        if not self._applied:
            self._update_scale(self.phases[self._phase], all(self._finite.values()), lowering_scale)
        self.discard(optimizer)
        return finite, lowering_scale

    def discard(self, optimizer: Optimizer) -> None:
        """End an update, and clear its gradients."""
        optimizer.zero_grad()
        self._applied = True
        self.pending = False

    def _update_scale(self, record: dict[str, float], finite: bool, lowering_scale: bool) -> None:
        if finite:
            record["skips"] = 0
            record["good"] += 1
            if self._fp16 and record["good"] >= _GROWTH_STEPS:
                record["scale"] = min(2 * record["scale"], 2.0**24)
                record["good"] = 0
        elif lowering_scale:
            record["scale"] /= 2
            record["good"] = 0
        else:
            record["skips"] += 1
            if record["skips"] >= _MAX_SKIPS:
                raise DivergedError(
                    f"the gradients were not finite {_MAX_SKIPS} times in a row, so the run stops. "
                    "Look for a loss that divides by zero, or try a lower --lr"
                    + (" or --amp bf16." if self._fp16 else ".")
                )


def sum_parts(
    parts: Sequence[Tensor], shape: Sequence[int], device: torch.device, plan: Plan, in_order: bool
) -> Tensor:
    """The sum over all ranks of what each collected in a micro-batch loop."""
    parts = [part.detach().to(device, torch.float32) for part in parts]
    if odd := [list(part.shape) for part in parts if list(part.shape) != list(shape)]:
        raise misuse(
            f"run.sum was told the shape {list(shape)}, and given a part of shape {odd[0]}."
        )

    def over_ranks(own: Sequence[Tensor]) -> Tensor:
        return sum_in_place(
            sum(own[1:], own[0] + 0) if own else torch.zeros(tuple(shape), device=device), "run.sum"
        )

    if not in_order:
        return over_ranks(parts)
    own, total = by_micro_batch(parts, plan), torch.zeros(tuple(shape), device=device)
    for index in range(plan.count):
        total += over_ranks(own.get(index, []))
    return total


def draw_rows(parts: Sequence[Tensor], zero: Tensor, plan: Plan, seed: int) -> Tensor:
    """Rows chosen by position in the global batch. The rank that has a row fills it in."""
    places = np.random.RandomState(divmod(seed, 2**32)).random_sample(len(zero)) * plan.count
    for index, own in by_micro_batch(parts, plan).items():
        rows = own[0] if len(own) == 1 else torch.cat(list(own))
        mine = np.flatnonzero(places.astype(int) == index)
        both = np.stack([mine, (places[mine] % 1 * len(rows)).astype(int)])
        slots, picks = torch.tensor(both).to(zero.device, non_blocking=True)
        zero.index_add_(0, slots, rows.detach().index_select(0, picks).to(zero.dtype))
    return sum_in_place(zero, "run.draw")


def by_micro_batch(parts: Sequence[Tensor], plan: Plan) -> dict[int, Sequence[Tensor]]:
    indices = plan.indices(dist.get_rank())
    each, left = divmod(len(parts), len(indices) or 1)
    if left:
        raise misuse(
            f"{len(parts)} tensors came from {len(indices)} micro-batches. "
            "Collect equally many from each."
        )
    return {index: parts[n * each : (n + 1) * each] for n, index in enumerate(indices) if each}
