"""GAN losses and regularisers, and the patch discriminator of the image tokenizers."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from .ops.convolution import apply_layer

# Adds up a step's parts, as `training.Run.sum` does.
_Sum = Callable[[Sequence[Tensor], Sequence[int]], Tensor]


def d_logistic_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return F.softplus(-real_logits).mean() + F.softplus(fake_logits).mean()


def g_nonsaturating_loss(fake_logits: Tensor) -> Tensor:
    return F.softplus(-fake_logits).mean()


def d_hinge_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return (F.relu(1 - real_logits).mean() + F.relu(1 + fake_logits).mean()) / 2


def r1_penalty(logits: Tensor, inputs: Tensor) -> Tensor:
    """Mescheder et al. 2018, eq. 9, without the factor gamma / 2. `inputs` are images or clips."""
    (slope,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
    return slope.square().sum(tuple(range(1, slope.dim()))).mean()


def relativistic_loss(higher: Tensor, lower: Tensor) -> Tensor:
    """The relativistic loss (Jolicoeur-Martineau 2019): for D `higher` is real, for G fake."""
    return F.softplus(lower - higher).mean()


def feature_loss(fake: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """Feature matching (Wang et al. 2018), relative to the size of each layer's features."""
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
    """PatchGAN (Isola et al. 2017), without BatchNorm, so that samples stay independent."""

    def __init__(
        self, channels: int, size: tuple[int, int], width: int = 32, style: str = "fine"
    ) -> None:
        """The style `patchgan` has the paper's layers, and sees 70 px. `fine` sees 20 or 40."""
        super().__init__()
        if style == "patchgan":
            widths = [channels, width, 2 * width, 4 * width]
            layers = [_Conv(a, b, 4, stride=2) for a, b in itertools.pairwise(widths)]
            self.layers = nn.ModuleList([*layers, _Conv(4 * width, 8 * width, 4)])
            self.head = _Conv(8 * width, 1, 4)
        else:
            levels = range(2 if min(size) <= 64 else 3)
            widths = [width // 4, *(width * 2**level for level in levels)]
            # A first layer with a stride would overlook the speckles with which a decoder fools it.
            first, last = _Conv(channels, widths[0], 3), _Conv(widths[-1], widths[-1], 3)
            layers = [_Conv(a, b, 4, stride=2) for a, b in itertools.pairwise(widths)]
            self.layers = nn.ModuleList([first, *layers, last])
            self.head = _Conv(widths[-1], 1, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and each layer's features."""
        features = [x := F.leaky_relu(layer(x), 0.2) for layer in self.layers]
        return self.head(x).float(), features


class _RunningPair:
    """Two moving averages. They change only between steps, so micro-batching has no effect."""

    def __init__(self, device: torch.device, decay: float) -> None:
        self._means, self._decay = torch.zeros(2, device=device), decay
        self._parts: list[Tensor] = []

    def update(self, total: _Sum, keep: bool = True) -> None:
        """Call once a step on every rank. If `keep` is False, the step's values are dropped."""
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
    """The LeCam regulariser (Tseng et al. 2021), which limits the gap between D's logits."""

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
    """VQGAN's adaptive weight (Esser et al. 2021, eq. 7), as a running statistic.

    It scales the adversarial gradient to `share` times the other losses', and is at most `limit`.
    The two are compared at the weights of the decoder's `last_layer`, as in the paper, or else at
    the pixels. Hooks measure them in the one backward pass, so the weight lags, and starts at 0.
    If `fixed`, it is simply `share`.
    """

    def __init__(
        self,
        device: torch.device,
        share: float,
        limit: float,
        fixed: bool = False,
        last_layer: nn.Conv2d | None = None,
    ) -> None:
        super().__init__(device, decay=0.9)
        self._share, self._limit = share, limit
        self._fixed = torch.tensor(share, device=device) if fixed else None
        self._layer = None if fixed else last_layer
        self._inputs: list[Tensor] = []  # of that layer, until `split` takes them
        if self._layer:
            self._layer.register_forward_pre_hook(self._keep_input)

    def _keep_input(self, layer: nn.Module, inputs: Sequence[Tensor]) -> None:
        self._inputs[:] = [inputs[0].detach()] if torch.is_grad_enabled() else []

    def _combine(self, parts: list[Tensor], total: _Sum) -> Tensor:
        """The two norms, for the whole batch."""
        if self._layer:
            return total(parts, (2, self._layer.weight.numel())).norm(dim=1)
        return total([norms.square() for norms in parts], (2,)).sqrt()

    @property
    def value(self) -> Tensor:
        if self._fixed is not None:
            return self._fixed
        return (self._share * self._means[0] / self._means[1].clamp(min=1e-20)).clamp(
            max=self._limit
        )

    def split(self, out: Tensor, ramp: float = 1) -> tuple[Tensor, Tensor]:
        """Two copies of `out`: for the other losses, and for D, with a weighted gradient."""
        weight = self.value if ramp == 1 else ramp * self.value
        layer = self._layer
        inputs = self._inputs.pop() if layer else out.detach()
        measured = torch.zeros((2, layer.weight.numel()) if layer else (2,), device=out.device)
        self._parts.append(measured)

        def branch(index: int, factor: Tensor | None) -> Tensor:
            def measure(gradient: Tensor) -> Tensor:
                if layer:
                    measured[index] = conv2d_weight(
                        inputs.float(), layer.weight.shape, gradient, padding=layer.padding
                    ).flatten()
                else:
                    measured[index] = gradient.norm()
                return gradient if factor is None else gradient * factor

            copy = out.to(torch.float32, copy=True)
            copy.register_hook(measure)
            return copy

        return branch(0, None), branch(1, weight)
