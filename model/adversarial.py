"""The adversarial losses that the trainers share, and the running statistics that they read."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .ops.convolution import apply_layer

__all__ = [
    "AdaptiveWeight",
    "LeCam",
    "PatchDiscriminator",
    "d_logistic_loss",
    "feature_loss",
    "g_nonsaturating_loss",
    "r1_penalty",
    "relativistic_loss",
]

_Sum = Callable[
    [Sequence[Tensor], Sequence[int]], Tensor
]  # adds up a step's parts, as `training.Run.sum` does


def d_logistic_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return F.softplus(-real_logits).mean() + F.softplus(fake_logits).mean()


def g_nonsaturating_loss(fake_logits: Tensor) -> Tensor:
    return F.softplus(-fake_logits).mean()


def r1_penalty(logits: Tensor, inputs: Tensor) -> Tensor:
    """Mescheder et al. 2018, eq. 9, without the factor gamma / 2. `inputs` are images or clips."""
    (slope,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
    return slope.square().sum(tuple(range(1, slope.dim()))).mean()


def relativistic_loss(higher: Tensor, lower: Tensor) -> Tensor:
    """For pairs (Jolicoeur-Martineau 2019). D wants the real logit higher than the generated one, and G the reverse."""
    return F.softplus(lower - higher).mean()


def feature_loss(fake: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """Feature matching (Wang et al. 2018). Each layer's distance is relative, so it holds as the features grow."""
    pairs = ((a.float().flatten(1), b.float().flatten(1)) for a, b in zip(fake, real))
    return torch.stack([(a - b).abs().mean(1) / (b.abs().mean(1) + 1e-3) for a, b in pairs]).mean()


class _Conv(nn.Conv2d):
    def __init__(self, in_channel: int, out_channel: int, kernel: int, stride: int = 1) -> None:
        super().__init__(in_channel, out_channel, kernel, stride)
        self.margin = [(kernel - stride) // 2] * 2
        nn.init.kaiming_normal_(self.weight, 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return apply_layer(self, x, self.margin)  # whose second derivative, for R1, is quick


class PatchDiscriminator(nn.Module):
    """A logit for each patch of an image (Isola et al. 2017). It has no norm, so no sample's depends on another."""

    def __init__(self, channels: int, size: tuple[int, int], width: int = 32) -> None:
        super().__init__()
        widths = [width // 4, *(width * 2**level for level in range(2 if min(size) <= 64 else 3))]
        halving = (_Conv(a, b, 4, stride=2) for a, b in itertools.pairwise(widths))
        # A first layer with a stride would overlook the speckles with which a decoder fools it.
        first, last = _Conv(channels, widths[0], 3), _Conv(widths[-1], widths[-1], 3)
        self.layers, self.head = nn.ModuleList([first, *halving, last]), _Conv(widths[-1], 1, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and each layer's features."""
        features = [x := F.leaky_relu(layer(x), 0.2) for layer in self.layers]
        return self.head(x).float(), features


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
        return (
            F.relu(real_score - usual_fake).square().mean()
            + F.relu(usual_real - fake_score).square().mean()
        )


class AdaptiveWeight(_RunningPair):
    """Weighs the adversarial gradient on the pixels to be `share` of the other losses', with a weight up to `limit`.

    Both are measured as the step's one backward pass goes by. The weight is 0 until they have been.
    """

    def __init__(self, device: torch.device, share: float, limit: float) -> None:
        super().__init__(device, decay=0.9)
        self._share, self._limit = share, limit

    def _combine(self, parts: list[Tensor], total: _Sum) -> Tensor:
        return total(
            [norms.square() for norms in parts], (2,)
        ).sqrt()  # the norms over the whole batch

    @property
    def value(self) -> Tensor:
        return (self._share * self._means[0] / self._means[1].clamp(min=1e-20)).clamp(
            max=self._limit
        )

    def split(self, out: Tensor, ramp: float = 1) -> tuple[Tensor, Tensor]:
        """`out` for the other losses, and `out` for the discriminator. Add its loss with no weight but `ramp`."""
        norms, weight = (
            torch.zeros(2, device=out.device),
            self.value if ramp == 1 else ramp * self.value,
        )
        self._parts.append(norms)

        def branch(index: int, factor: Tensor | None) -> Tensor:
            def measure(gradient: Tensor) -> Tensor:
                norms[index] = gradient.norm()
                return gradient if factor is None else gradient * factor

            copy = out.to(torch.float32, copy=True)
            copy.register_hook(measure)
            return copy

        return branch(0, None), branch(1, weight)
