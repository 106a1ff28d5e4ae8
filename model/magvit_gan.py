"""The tokenizer's adversary: a 3D discriminator, and the running statistics that its losses read."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .magvit import MagViTConfig

__all__ = ["AdaptiveWeight", "ClipDiscriminator", "LeCam"]

_Sum = Callable[[Sequence[Tensor], Sequence[int]], Tensor]  # adds up a step's parts, as `training.Run.sum` does
_SLOPE = 0.2


class _Conv(nn.Conv3d):
    def __init__(self, in_channel: int, out_channel: int, kernel: int, stride: int = 1) -> None:
        super().__init__(in_channel, out_channel, kernel, stride, (0, kernel // 2, kernel // 2))
        nn.init.kaiming_normal_(self.weight, _SLOPE)  # there is no norm to keep the signal's scale

    def forward(self, x: Tensor) -> Tensor:
        # Left to pad two frames itself, the CPU's bf16 kernel puts stray memory into the gradient (torch 2.14).
        pad = self.kernel_size[0] // 2
        return super().forward(F.pad(x, (0, 0, 0, 0, pad, pad)) if pad else x)


class _Halve(nn.Module):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.down, self.conv = _Conv(in_channel, out_channel, 3, stride=2), _Conv(out_channel, out_channel, 3)
        self.skip = _Conv(in_channel, out_channel, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        inner = F.leaky_relu(self.conv(F.leaky_relu(self.down(x), _SLOPE)), _SLOPE)
        return (inner + self.skip(x)) * math.sqrt(0.5)


class ClipDiscriminator(nn.Module):
    """One score for each clip [N, C, T, H, W]. No weight depends on T, so it too carries over from pictures."""

    def __init__(self, config: MagViTConfig) -> None:
        super().__init__()
        halvings = min(5, max(1, min(config.size).bit_length() - 3))  # down to about 4x4
        widths = [config.channel * min(4, 2**level) for level in range(halvings + 1)]
        self.stem = _Conv(config.channels, widths[0], 3)
        self.blocks = nn.Sequential(*itertools.starmap(_Halve, itertools.pairwise(widths)))
        self.mix, self.head = nn.Linear(widths[-1], widths[-1]), nn.Linear(widths[-1], 1)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, clip: Tensor) -> Tensor:
        x = self.blocks(F.leaky_relu(self.stem(clip), _SLOPE)).movedim(1, -1)
        return self.head(F.leaky_relu(self.mix(x), _SLOPE)).float().flatten(1).mean(1)


class _RunningPair:
    """Two moving averages. Within a step they stand still, so it does not matter how the batch is cut."""

    def __init__(self, device: torch.device, decay: float) -> None:
        self._means, self._decay = torch.zeros(2, device=device), decay
        self._parts: list[Tensor] = []

    def update(self, total: _Sum, keep: bool = True) -> None:
        """Call once a step on every rank. Without `keep`, as after a skipped update, the step is forgotten."""
        parts, self._parts = self._parts, []
        if keep:
            self._means.lerp_(self._combine(parts, total), 1 - self._decay)

    def _combine(self, parts: list[Tensor], total: _Sum) -> Tensor:
        sums = total([F.pad(part, (0, 1), value=1) for part in parts], (3,))
        return sums[:2] / sums[2]

    def state_dict(self) -> dict[str, Tensor]:
        return {"means": self._means}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._means.copy_(state["means"])


class LeCam(_RunningPair):
    """Keeps real scores from running far above the usual fake one, and the reverse (Tseng et al. 2021)."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, decay=0.99)

    def __call__(self, real_score: Tensor, fake_score: Tensor) -> Tensor:
        self._parts.append(torch.stack([real_score.mean(), fake_score.mean()]).detach())
        usual_real, usual_fake = self._means
        return F.relu(real_score - usual_fake).square().mean() + F.relu(usual_real - fake_score).square().mean()


class AdaptiveWeight(_RunningPair):
    """Weighs the adversarial gradient on the pixels to be `share` of the other losses', with a weight up to `limit`.

    Both are measured as the step's one backward pass goes by. The weight is 0 until they have been.
    """

    def __init__(self, device: torch.device, share: float, limit: float) -> None:
        super().__init__(device, decay=0.9)
        self._share, self._limit = share, limit

    def _combine(self, parts: list[Tensor], total: _Sum) -> Tensor:
        return total([norms.square() for norms in parts], (2,)).sqrt()  # the norms over the whole batch

    @property
    def value(self) -> Tensor:
        return (self._share * self._means[0] / self._means[1].clamp(min=1e-20)).clamp(max=self._limit)

    def split(self, out: Tensor) -> tuple[Tensor, Tensor]:
        """`out` for the other losses, and `out` for the discriminator. Add its loss with no weight of your own."""
        norms, weight = torch.zeros(2, device=out.device), self.value
        self._parts.append(norms)

        def branch(index: int, factor: Tensor | None) -> Tensor:
            def measure(gradient: Tensor) -> Tensor:
                norms[index] = gradient.norm()
                return gradient if factor is None else gradient * factor

            copy = out.to(torch.float32, copy=True)
            copy.register_hook(measure)
            return copy

        return branch(0, None), branch(1, weight)
