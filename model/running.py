"""Running statistics of a VQGAN's quantiser. They are training state, and not weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .quantize import Nearest, Quantized, Quantizer, Reducer


class CodeRestarts(nn.Module):
    """Moves a code to a random input once it has missed `patience` times its fair share of them.

    A codebook that the optimiser trains has no gradient for an entry that is never chosen.
    """

    missed: Tensor

    def __init__(self, n_embed: int, patience: int) -> None:
        super().__init__()
        self.patience = patience
        self.register_buffer("missed", torch.zeros(n_embed))

    @torch.no_grad()
    def update(self, quantizer: Quantizer, outputs: Sequence[Quantized], reducer: Reducer) -> None:
        assert isinstance(quantizer, Nearest)
        counts = quantizer.count_codes(outputs, reducer)
        self.missed.add_(counts.mean()).masked_fill_(counts > 0, 0)
        dead = self.missed >= self.patience
        inputs = reducer.draw([x.inputs for x in outputs], quantizer.codebook.shape)
        quantizer.restart(dead, inputs)
        self.missed.masked_fill_(dead, 0)


class LatentScale(nn.Module):
    """The spread of a KL autoencoder's latents, for the scaling factor of its export."""

    sums: Tensor  # of 1, x and x²

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(3))

    @torch.no_grad()
    def update(self, outputs: Sequence[Quantized], reducer: Reducer) -> None:
        parts = [torch.stack([x.values.pow(n).mean() for n in range(3)]) for x in outputs]
        self.sums.lerp_(reducer.sum(parts, (3,)), 0.1)

    @property
    def std(self) -> float:
        _, mean, square = self.sums / self.sums[0]
        return float((square - mean**2).sqrt())
