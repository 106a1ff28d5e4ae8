"""The Muon optimiser (Jordan et al. 2024) for chosen matrices, with AdamW for all other weights."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW

_MOMENTUM = 0.95
_BATCH_VALUES = 2**26  # in the matrices that are orthogonalised together
_QUINTIC = (3.4445, -4.7750, 2.0315)  # the paper's Newton-Schulz coefficients


def orthogonalised(matrices: Tensor) -> Tensor:
    """[N, m, n] with their singular values moved close to 1, by five Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x


class MuonAdamW(AdamW):
    """AdamW, except in the parameter groups that have `"muon": True`.

    `torch.optim.Muon` works only in bf16. That magnifies the rounding by which rank counts differ,
    and is ten times slower on most CPUs. Here a group asks for it with `"bf16": True`.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in (group for group in self.param_groups if group.get("muon")):
            shapes = defaultdict(list)
            for p in (p for p in group["params"] if p.grad is not None):
                shapes[p.shape].append(p)
            for shape, matrices in shapes.items():
                # A batched product may round by its batch's size, which --shard changes.
                exact = torch.are_deterministic_algorithms_enabled()
                most = 1 if exact else max(1, _BATCH_VALUES // shape.numel())
                for start in range(0, len(matrices), most):
                    self._update(group, matrices[start : start + most])
        return super().step(closure)

    def _update(self, group: dict[str, Any], matrices: list[Any]) -> None:
        for p in (p for p in matrices if not self.state[p]):
            self.state[p]["momentum"] = torch.zeros_like(p)
        momenta = [self.state[p]["momentum"] for p in matrices]
        gradients = [p.grad for p in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)  # Nesterov's
        stacked = torch.stack(gradients)
        updates = orthogonalised(stacked.bfloat16() if group.get("bf16") else stacked)
        updates = updates.to(stacked.dtype, memory_format=torch.contiguous_format)
        # An update as large as AdamW's, so that both take one rate (Liu et al. 2025).
        gain = 0.2 * math.sqrt(max(stacked.shape[1:]))
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(matrices, updates.unbind(), alpha=-group["lr"] * gain)
        for p in matrices:
            p.grad = None  # so that AdamW passes over it

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Adam's own expects a step count in the state of every parameter.
        torch.optim.Optimizer.__setstate__(self, state)


def make_optimizer(
    model: nn.Module,
    for_muon: Sequence[Tensor],
    lr: float,
    weight_decay: float,
    bf16: bool,
    beta2: float = 0.95,
) -> MuonAdamW:
    """AdamW, with weight decay on the matrices. Muon takes over those in `for_muon`."""
    for_muon = [p for p in for_muon if p.dim() > 1]
    taken = set(for_muon)
    rest = [p for p in model.parameters() if p not in taken]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in rest if p.dim() > 1]},
        {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if for_muon:
        groups.append({"params": for_muon, "muon": True, "bf16": bf16 and for_muon[0].is_cuda})
    return MuonAdamW(groups, lr, (0.9, beta2), weight_decay=weight_decay, fused=True)
