"""The Muon optimiser (Jordan et al. 2024) for chosen matrices, with AdamW for all other weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)  # the paper's Newton-Schulz coefficients


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values moved close to 1, by five Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x, (linear, cubic, quintic) = matrix / matrix.norm().clamp(min=1e-7), _QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class MuonAdamW(AdamW):
    """AdamW, except in the parameter groups that have `"muon": True`.

    `torch.optim.Muon` works only in bf16. That magnifies the rounding by which rank counts differ,
    and is ten times slower on most CPUs. Here a group asks for it with `"bf16": True`.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in (p for p in group["params"] if group.get("muon") and p.grad is not None):
                if not self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p)
                momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - _MOMENTUM)
                nesterov = p.grad.lerp(momentum, _MOMENTUM)
                update = orthogonalised(nesterov.bfloat16() if group.get("bf16") else nesterov)
                # An update as large as AdamW's, so that both take one rate (Liu et al. 2025).
                gain = 0.2 * math.sqrt(max(p.shape))
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.add_(update, alpha=-group["lr"] * gain)
                p.grad = None  # so that AdamW passes over it
        return super().step(closure)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Adam's own expects a step count in the state of every parameter.
        torch.optim.Optimizer.__setstate__(self, state)


def make_optimizer(
    model: nn.Module, blocks: nn.Module | None, lr: float, weight_decay: float, bf16: bool
) -> MuonAdamW:
    """AdamW, with weight decay on the matrices. Muon takes over the matrices in `blocks`."""
    for_muon = [p for p in blocks.parameters() if p.dim() > 1] if blocks else []
    taken = set(for_muon)
    rest = [p for p in model.parameters() if p not in taken]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in rest if p.dim() > 1]},
        {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if for_muon:
        groups.append({"params": for_muon, "muon": True, "bf16": bf16 and for_muon[0].is_cuda})
    return MuonAdamW(groups, lr, (0.9, 0.95), weight_decay=weight_decay, fused=True)
