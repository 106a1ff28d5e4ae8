"""Quantisers for images and video: each turns vectors [N, C, ...] into integer codes [N, ...] and back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["FSQ", "LFQ", "VQ", "Quantized", "Quantizer"]

_CPU_CELLS, _GPU_CELLS = (
    2**20,
    2**24,
)  # distances held at once: 4 MB stay in cache, and 64 MB spare kernel launches
_SHARPNESS = 8.0  # LFQ's logit for each unit of input: a bit that sits on its code is 99.97% sure


class Quantized(NamedTuple):
    values: Tensor  # [N, C, ...], with the gradient passed straight through
    codes: Tensor  # [N, ...]
    loss: Tensor  # a scalar, unweighted
    inputs: Tensor  # [vectors, width], detached
    token_entropy: Tensor | float = 0.0  # LFQ's, in nats: how unsure the mean token is of its code
    batch_entropy: Tensor | float = 0.0  # and how evenly all tokens together use the codes


class Totals(Protocol):
    """Combines one tensor from each micro-batch of a step. `training.Run` does so over all ranks."""

    def sum(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor: ...

    def draw(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor: ...


class _OneProcess:
    def sum(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return torch.stack(list(parts)).sum(0)

    def draw(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        rows = torch.cat(list(parts))
        return rows[torch.randint(len(rows), (shape[0],), device=rows.device)]


class Quantizer(nn.Module, ABC):
    """A forward pass changes nothing. What the quantiser learns outside the optimiser, it learns in `update`."""

    n_embed: int

    @abstractmethod
    def forward(self, input: Tensor) -> Quantized: ...

    @abstractmethod
    def lookup(self, codes: Tensor) -> Tensor:
        """The `values` that go with these codes."""

    def mean(self) -> Tensor:
        """The average of all codes' values, [C]."""
        device = next(iter(self.buffers())).device
        return self.lookup(torch.arange(self.n_embed, device=device)[None]).mean((0, 2))

    @torch.no_grad()
    def update(self, seen: Sequence[Quantized], totals: Totals | None = None) -> dict[str, Tensor]:
        """Take in a step's micro-batches. Returns the share of the codes that it used, and their perplexity."""
        counts = self._learn(seen, totals or _OneProcess())
        return {
            "use": counts.sign().mean(),
            "perplexity": torch.special.entr(counts / counts.sum()).sum().exp(),
        }

    def _learn(self, seen: Sequence[Quantized], totals: Totals) -> Tensor:
        return totals.sum([self._count(part.codes) for part in seen], (self.n_embed,))

    def _count(self, codes: Tensor) -> Tensor:
        ones = torch.ones(codes.numel(), device=codes.device)  # bincount would wait for the GPU
        return ones.new_zeros(self.n_embed).index_add_(0, codes.flatten(), ones)


class VQ(Quantizer):
    """Nearest code, with the codebook a moving average of its inputs (van den Oord et al. 2017, appendix A.1).

    The first update draws the codebook from the data. Later ones redraw each code whose running count has fallen
    under `restart_below` times the mean count.
    """

    codebook: Tensor
    counts: Tensor
    sums: Tensor

    def __init__(
        self, embed_dim: int, n_embed: int, decay: float = 0.99, restart_below: float = 0.1
    ) -> None:
        super().__init__()
        self.n_embed, self.decay, self.restart_below = n_embed, decay, restart_below
        # Near zero, so that the one step before the data arrives has no huge loss for Adam to remember.
        self.register_buffer("codebook", 0.01 * torch.randn(n_embed, embed_dim))
        self.register_buffer("counts", torch.zeros(n_embed))
        self.register_buffer("sums", torch.zeros(n_embed, embed_dim))

    def forward(self, input: Tensor) -> Quantized:
        vectors = input.movedim(1, -1).float()
        rows = vectors.detach().flatten(0, -2)
        codes = self._nearest(rows).view(vectors.shape[:-1])
        chosen = F.embedding(codes, self.codebook)
        values = chosen + (
            vectors - vectors.detach()
        )  # exactly the codes, with the input's gradient
        return Quantized(values.movedim(-1, 1), codes, F.mse_loss(vectors, chosen), rows)

    def _nearest(self, rows: Tensor) -> Tensor:
        with torch.autocast(
            rows.device.type, enabled=False
        ):  # squares overflow fp16, and bf16 picks other codes
            norms = self.codebook.square().sum(
                1
            )  # |x - e|² = |e|² - 2 x·e + a term that no code changes
            chunks = rows.split(max(1, (_CPU_CELLS if rows.is_cpu else _GPU_CELLS) // self.n_embed))
            codes = [
                torch.addmm(norms, chunk, self.codebook.T, alpha=-2).min(1).indices
                for chunk in chunks
            ]
        return torch.cat(codes) if len(codes) > 1 else codes[0]

    def lookup(self, codes: Tensor) -> Tensor:
        return F.embedding(codes, self.codebook).movedim(-1, 1)

    def mean(self) -> Tensor:
        return self.sums.sum(0) / self.counts.sum().clamp(
            min=1e-5
        )  # by use: upstream's dead codes are huge

    def _learn(self, seen: Sequence[Quantized], totals: Totals) -> Tensor:
        n_embed, embed_dim = self.codebook.shape
        shape = (
            n_embed,
            embed_dim + 1,
        )  # for each code, the sum of its inputs and then their number
        rows = ((part.codes.flatten(), F.pad(part.inputs, (0, 1), value=1)) for part in seen)
        total = totals.sum(
            [self.sums.new_zeros(shape).index_add_(0, *pair) for pair in rows], shape
        )
        step_counts, trained = total[:, -1], self.sums.any()
        self.counts.lerp_(step_counts, 1 - self.decay)  # eq. 6
        self.sums.lerp_(total[:, :-1], 1 - self.decay)  # eq. 7

        # A redrawn code starts just over the threshold: unless it finds users, it is redrawn again in some steps.
        mean = torch.where(trained, self.counts, step_counts).mean()
        alive = trained & (self.counts >= self.restart_below * mean)
        start = mean * min(1, 1.1 * self.restart_below or 1)
        drawn = totals.draw([part.inputs for part in seen], (n_embed, embed_dim))
        torch.where(alive, self.counts, start, out=self.counts)
        torch.where(alive[:, None], self.sums, start * drawn, out=self.sums)

        everything = self.counts.sum()
        smoothed = (self.counts + 1e-5) / (everything + n_embed * 1e-5) * everything
        torch.div(self.sums, smoothed[:, None], out=self.codebook)  # eq. 8
        return step_counts


class FSQ(Quantizer):
    """Finite scalar quantisation (Mentzer et al. 2023): project to a few numbers, bound each, and round it."""

    levels: Tensor
    strides: Tensor

    def __init__(self, embed_dim: int, levels: Sequence[int]) -> None:
        super().__init__()
        self.n_embed = math.prod(levels)
        self.project_in, self.project_out = (
            nn.Linear(embed_dim, len(levels)),
            nn.Linear(len(levels), embed_dim),
        )
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        self.register_buffer(
            "strides", torch.tensor([1, *levels[:-1]]).cumprod(0), persistent=False
        )

    def forward(self, input: Tensor) -> Quantized:
        with torch.autocast(input.device.type, enabled=False):
            numbers = self.project_in(input.movedim(1, -1).float())
        bounded = (numbers.tanh() + 1) / 2 * (self.levels - 1)
        digits = bounded.detach().round()
        values = self._expand(digits + (bounded - bounded.detach()))
        codes = (
            (digits.long() * self.strides).sum(-1).clamp(0, self.n_embed - 1)
        )  # NaN must not become an index
        return Quantized(values, codes, numbers.new_zeros(()), numbers.detach().flatten(0, -2))

    def lookup(self, codes: Tensor) -> Tensor:
        return self._expand((codes[..., None] // self.strides % self.levels).float())

    def _expand(self, digits: Tensor) -> Tensor:
        return self.project_out(digits / (self.levels - 1) * 2 - 1).movedim(-1, 1)


class LFQ(Quantizer):
    """Lookup-free quantisation (Yu et al. 2024, section 3.1): project to `bits` numbers, and keep their signs.

    `loss` is the commitment. The entropy loss (eq. 5) is `token_entropy - batch_entropy`; both are exact.
    """

    places: Tensor

    def __init__(self, embed_dim: int, bits: int) -> None:
        super().__init__()
        self.bits, self.n_embed = bits, 2**bits
        self.project_in = nn.Identity() if embed_dim == bits else nn.Linear(embed_dim, bits)
        self.project_out = nn.Identity() if embed_dim == bits else nn.Linear(bits, embed_dim)
        self.register_buffer("places", torch.arange(bits), persistent=False)

    def forward(self, input: Tensor) -> Quantized:
        with torch.autocast(input.device.type, enabled=False):
            numbers = self.project_in(input.movedim(1, -1).float())
            rows = numbers.flatten(0, -2)
            entropies = (
                _entropies(_SHARPNESS * rows) if self.training else ()
            )  # coding has no use for them
        codes = ((numbers > 0).long() << self.places).sum(-1)  # eq. 4
        signs = torch.where(numbers > 0, 1.0, -1.0)
        values = self.project_out(signs + (numbers - numbers.detach())).movedim(-1, 1)
        return Quantized(values, codes, F.mse_loss(numbers, signs), rows.detach(), *entropies)

    def lookup(self, codes: Tensor) -> Tensor:
        return self.project_out(2 * _binary(codes, self.bits) - 1).movedim(-1, 1)

    def mean(self) -> Tensor:
        return self.project_out(self.places.new_zeros(self.bits, dtype=torch.float32))


def _binary(codes: Tensor, bits: int) -> Tensor:
    return (codes[..., None] >> torch.arange(bits, device=codes.device) & 1).float()


def _entropies(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The mean entropy of the tokens' distributions over codes, and the entropy of their mean, from [tokens, bits].

    A softmax over the distances to all codes makes a token's bits independent. So a code's chance is that of its low
    half times that of its high half, and the mean over tokens is one matrix product, with no [tokens, codes] table.
    """
    log_on, log_off = F.logsigmoid(logits), F.logsigmoid(-logits)
    token_entropy = -(logits.sigmoid() * log_on + (-logits).sigmoid() * log_off).sum(1).mean()

    def chances(on: Tensor, off: Tensor) -> Tensor:
        patterns = _binary(torch.arange(2 ** on.shape[1], device=on.device), on.shape[1]).T
        return (
            (on @ patterns + off @ (1 - patterns)).clamp(min=-30).exp()
        )  # no zeros for the log, and no denormals

    low, high = map(chances, log_on.tensor_split(2, 1), log_off.tensor_split(2, 1))
    mean = low.T @ high / len(logits)
    return token_entropy, -(mean * mean.log()).sum()
