"""Quantisers, which turn vectors [N, C, ...] into integer codes [N, ...] and back.

To add one, write a subclass of `Quantizer` and give it a row in `QUANTIZERS` (docs/editing.md).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import make_dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .settings import SettingError

# Distances computed at once: 4 MB stay in a CPU's cache, and 64 MB save kernel launches on a GPU.
_CPU_CELLS, _GPU_CELLS = 2**20, 2**24

Options = dict[str, tuple[Any, str]]  # name: (default, help). The trainers make a flag of each


class Quantized(NamedTuple):
    values: Tensor  # [N, C, ...], with a straight-through gradient
    codes: Tensor  # [N, ...]
    loss: Tensor  # the commitment loss, unweighted
    inputs: Tensor  # [vectors, width], detached
    losses: Mapping[str, Tensor] = {}  # further losses, named as in the quantiser's `loss_weights`
    stats: Mapping[str, Tensor] = {}  # values that are only logged
    usage: Tensor | None = None  # the mean probability of each code, for `usage_losses`


class Reducer(Protocol):
    """Combines one tensor from each micro-batch of a step, over all ranks. `Run` is one."""

    def sum(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor: ...

    def draw(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor: ...


class Quantizer(nn.Module, ABC):
    """The constructor takes `embed_dim` and, by name, the options in `architecture` and `recipe`.

    `forward` must change no state. What is learnt without the optimiser is learnt in `update`.
    """

    architecture: ClassVar[Options] = {}  # options that shape the weights or the codes
    recipe: ClassVar[Options] = {}  # options that matter only in training
    loss_weights: ClassVar[dict[str, float]] = {}  # the default weight of each further loss
    latent_weight = 1.0  # the VQ-VAE's default weight of the commitment loss
    width_option = "embed_dim"  # the option that is the natural width of its input
    needs_batch_usage = False  # whether it has `usage_losses`
    continuous = False  # whether it gives latents, and no codes
    n_embed: int  # the number of codes

    @abstractmethod
    def forward(self, input: Tensor) -> Quantized: ...

    @abstractmethod
    def lookup(self, codes: Tensor) -> Tensor:
        """The `values` of these codes."""

    def usage_losses(self, output: Quantized, batch_usage: Tensor) -> Quantized:
        """`output`, plus the losses that need `usage` averaged over the whole global batch."""
        return output

    def mean(self) -> Tensor:
        """The mean of all codes' values, [C]."""
        device = next(iter([*self.buffers(), *self.parameters()])).device
        return self.lookup(torch.arange(self.n_embed, device=device)[None]).mean((0, 2))

    @torch.no_grad()
    def update(self, outputs: Sequence[Quantized], reducer: Reducer) -> dict[str, Tensor]:
        """Learn from a step's micro-batches. Returns the fraction of codes used, and perplexity."""
        counts = self._learn(outputs, reducer)
        entropy = torch.special.entr(counts / counts.sum()).sum()
        return {"use": counts.sign().mean(), "perplexity": entropy.exp()}

    def _learn(self, outputs: Sequence[Quantized], reducer: Reducer) -> Tensor:
        """Returns how often the step used each code."""
        return self.count_codes(outputs, reducer)

    def count_codes(self, outputs: Sequence[Quantized], reducer: Reducer) -> Tensor:
        return reducer.sum([self._count(output.codes) for output in outputs], (self.n_embed,))

    def _count(self, codes: Tensor) -> Tensor:
        ones = torch.ones(codes.numel(), device=codes.device)  # bincount would wait for the GPU
        return ones.new_zeros(self.n_embed).index_add_(0, codes.flatten(), ones)


class VQ(Quantizer):
    """Nearest-neighbour quantisation with an EMA codebook (van den Oord et al. 2017, appendix A.1).

    The first update initialises the codebook from the data. Later ones restart each code whose
    running count has fallen below `restart_below` times the mean count.
    """

    architecture: ClassVar[Options] = {"n_embed": (512, "codebook size")}
    recipe: ClassVar[Options] = {
        "decay": (0.99, "EMA decay of the codebook"),
        "restart_below": (0.1, "restart codes whose use is below this fraction of the mean"),
    }
    codebook: Tensor
    counts: Tensor
    sums: Tensor

    def __init__(
        self, embed_dim: int, n_embed: int, decay: float = 0.99, restart_below: float = 0.1
    ) -> None:
        super().__init__()
        if decay > 1:
            raise SettingError("decay", f"must be from 0 to 1, not {decay}.")
        self.n_embed, self.decay, self.restart_below = n_embed, decay, restart_below
        # Near zero, so that the first step has no huge loss for Adam to remember.
        self.register_buffer("codebook", 0.01 * torch.randn(n_embed, embed_dim))
        self.register_buffer("counts", torch.zeros(n_embed))
        self.register_buffer("sums", torch.zeros(n_embed, embed_dim))

    def forward(self, input: Tensor) -> Quantized:
        vectors = input.movedim(1, -1).float()
        rows = vectors.detach().flatten(0, -2)
        codes = nearest_codes(rows, self.codebook).view(vectors.shape[:-1])
        chosen = F.embedding(codes, self.codebook)
        values = chosen + (vectors - vectors.detach())  # straight-through estimator
        return Quantized(values.movedim(-1, 1), codes, F.mse_loss(vectors, chosen), rows)

    def lookup(self, codes: Tensor) -> Tensor:
        return F.embedding(codes, self.codebook).movedim(-1, 1)

    def mean(self) -> Tensor:
        # Weighted by use, because the dead codes in upstream's files are huge.
        return self.sums.sum(0) / self.counts.sum().clamp(min=1e-5)

    def _learn(self, outputs: Sequence[Quantized], reducer: Reducer) -> Tensor:
        n_embed, embed_dim = self.codebook.shape
        shape = (n_embed, embed_dim + 1)  # for each code, the sum of its inputs and their number
        rows = ((x.codes.flatten(), F.pad(x.inputs, (0, 1), value=1)) for x in outputs)
        total = reducer.sum([self.sums.new_zeros(shape).index_add_(0, *x) for x in rows], shape)
        step_counts, trained = total[:, -1], self.sums.any()
        self.counts.lerp_(step_counts, 1 - self.decay)  # eq. 6
        self.sums.lerp_(total[:, :-1], 1 - self.decay)  # eq. 7

        # A restarted code begins just above the threshold, so it restarts again if it stays unused.
        mean = torch.where(trained, self.counts, step_counts).mean()
        alive = trained & (self.counts >= self.restart_below * mean)
        start = mean * min(1, 1.1 * self.restart_below or 1)
        candidates = reducer.draw([x.inputs for x in outputs], (n_embed, embed_dim))
        torch.where(alive, self.counts, start, out=self.counts)
        torch.where(alive[:, None], self.sums, start * candidates, out=self.sums)

        everything = self.counts.sum()
        smoothed = (self.counts + 1e-5) / (everything + n_embed * 1e-5) * everything
        torch.div(self.sums, smoothed[:, None], out=self.codebook)  # eq. 8
        return step_counts


def nearest_codes(rows: Tensor, codebook: Tensor) -> Tensor:
    """For each row, the index of the nearest entry of the codebook."""
    # In float32, because squares overflow fp16, and bf16 picks other codes.
    with torch.autocast(rows.device.type, enabled=False):
        norms = codebook.square().sum(1)  # |x - e|² = |e|² - 2 x·e + a constant
        chunks = rows.split(max(1, (_CPU_CELLS if rows.is_cpu else _GPU_CELLS) // len(codebook)))
        codes = [torch.addmm(norms, x, codebook.T, alpha=-2).min(1).indices for x in chunks]
    return torch.cat(codes) if len(codes) > 1 else codes[0]


class FSQ(Quantizer):
    """Finite scalar quantisation (Mentzer et al. 2023): project, bound each number, and round."""

    architecture: ClassVar[Options] = {
        "levels": ((8, 8, 8), "levels of each dimension; their product is the number of codes")
    }
    latent_weight = 0.0  # it has no commitment loss
    levels: Tensor
    strides: Tensor

    def __init__(self, embed_dim: int, levels: Sequence[int]) -> None:
        super().__init__()
        if min(levels, default=0) < 2 or math.prod(levels) > 2**24:
            raise SettingError(
                "levels", "must each be 2 or more, with a product up to 2^24. Try 8,8,8."
            )
        self.n_embed = math.prod(levels)
        self.project_in = nn.Linear(embed_dim, len(levels))
        self.project_out = nn.Linear(len(levels), embed_dim)
        strides = torch.tensor([1, *levels[:-1]]).cumprod(0)
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        self.register_buffer("strides", strides, persistent=False)

    def forward(self, input: Tensor) -> Quantized:
        with torch.autocast(input.device.type, enabled=False):
            z = self.project_in(input.movedim(1, -1).float())
        bounded = (z.tanh() + 1) / 2 * (self.levels - 1)
        digits = bounded.detach().round()
        values = self._expand(digits + (bounded - bounded.detach()))
        codes = (digits.long() * self.strides).sum(-1).clamp(0, self.n_embed - 1)  # even for NaN
        return Quantized(values, codes, z.new_zeros(()), z.detach().flatten(0, -2))

    def lookup(self, codes: Tensor) -> Tensor:
        return self._expand((codes[..., None] // self.strides % self.levels).float())

    def _expand(self, digits: Tensor) -> Tensor:
        return self.project_out(digits / (self.levels - 1) * 2 - 1).movedim(-1, 1)


class LFQ(Quantizer):
    """Lookup-free quantisation (Yu et al. 2024, section 3.1): project, and keep the signs."""

    architecture: ClassVar[Options] = {"bits": (9, "there are 2^bits codes")}
    recipe: ClassVar[Options] = {"sharpness": (8.0, "a bit's logit for an input of 1")}
    loss_weights: ClassVar[dict[str, float]] = {"entropy": 0.005}
    latent_weight = 0.01  # a stronger pull would freeze the signs
    width_option = "bits"  # with a projection from a wider input, far fewer codes get used
    needs_batch_usage = True
    places: Tensor

    def __init__(self, embed_dim: int, bits: int, sharpness: float = 8.0) -> None:
        super().__init__()
        if not 1 <= bits <= 24:
            raise SettingError("bits", f"must be from 1 to 24, not {bits}.")
        self.bits, self.n_embed, self.sharpness = bits, 2**bits, sharpness
        self.project_in = nn.Identity() if embed_dim == bits else nn.Linear(embed_dim, bits)
        self.project_out = nn.Identity() if embed_dim == bits else nn.Linear(bits, embed_dim)
        self.register_buffer("places", torch.arange(bits), persistent=False)

    def forward(self, input: Tensor) -> Quantized:
        usage, stats = None, {}
        with torch.autocast(input.device.type, enabled=False):
            z = self.project_in(input.movedim(1, -1).float())
            rows = z.flatten(0, -2)
            if self.training:
                stats["token_entropy"], usage = _entropy_and_usage(self.sharpness * rows)
        codes = ((z > 0).long() << self.places).sum(-1)  # eq. 4
        signs = torch.where(z > 0, 1.0, -1.0)
        values = self.project_out(signs + (z - z.detach())).movedim(-1, 1)
        return Quantized(values, codes, F.mse_loss(z, signs), rows.detach(), {}, stats, usage)

    def usage_losses(self, output: Quantized, batch_usage: Tensor) -> Quantized:
        """The entropy loss of eq. 5.

        Averaged over the micro-batches, this cross-entropy has the value and the gradient of the
        whole batch's entropy.
        """
        assert output.usage is not None
        batch_entropy = -(output.usage * batch_usage.log()).sum()
        losses = {"entropy": output.stats["token_entropy"] - batch_entropy}
        return output._replace(
            losses=losses, stats={**output.stats, "batch_entropy": batch_entropy}
        )

    def lookup(self, codes: Tensor) -> Tensor:
        return self.project_out(2 * _binary(codes, self.bits) - 1).movedim(-1, 1)

    def mean(self) -> Tensor:
        return self.project_out(self.places.new_zeros(self.bits, dtype=torch.float32))


def _binary(codes: Tensor, bits: int) -> Tensor:
    return (codes[..., None] >> torch.arange(bits, device=codes.device) & 1).float()


def _entropy_and_usage(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The mean entropy of the tokens' code distributions, and their mean.

    `logits` is [tokens, bits]. A token's bits are independent, so a code's probability is that of
    its low bits times that of its high bits. The mean over tokens is then one matrix product, with
    no [tokens, codes] table.
    """
    log_on, log_off = F.logsigmoid(logits), F.logsigmoid(-logits)
    token_entropy = -(logits.sigmoid() * log_on + (-logits).sigmoid() * log_off).sum(1).mean()

    def probabilities(on: Tensor, off: Tensor) -> Tensor:
        patterns = _binary(torch.arange(2 ** on.shape[1], device=on.device), on.shape[1]).T
        return (on @ patterns + off @ (1 - patterns)).clamp(min=-30).exp()  # no zeros or denormals

    low, high = map(probabilities, log_on.tensor_split(2, 1), log_off.tensor_split(2, 1))
    return token_entropy, (low.T @ high / len(logits)).flatten()


class Nearest(Quantizer):
    """VQGAN's quantiser: the nearest entry of a codebook that the optimiser trains (eq. 4)."""

    architecture = VQ.architecture
    loss_weights: ClassVar[dict[str, float]] = {"codebook": 1.0}

    def __init__(self, embed_dim: int, n_embed: int) -> None:
        super().__init__()
        self.n_embed = n_embed
        self.codebook = nn.Parameter(torch.empty(n_embed, embed_dim).uniform_(-1, 1) / n_embed)

    def normalize(self, vectors: Tensor) -> Tensor:
        return vectors

    def choose(self, rows: Tensor, codebook: Tensor) -> Tensor:
        return nearest_codes(rows, codebook)

    def restart(self, dead: Tensor, inputs: Tensor) -> None:
        """Replace the `dead` entries with their rows of `inputs`."""
        self.codebook.copy_(torch.where(dead[:, None], inputs, self.codebook))

    def forward(self, input: Tensor) -> Quantized:
        with torch.autocast(input.device.type, enabled=False):
            z, codebook = (
                self.normalize(input.movedim(1, -1).float()),
                self.normalize(self.codebook),
            )
            rows = z.detach().flatten(0, -2)
            codes = self.choose(rows, codebook.detach()).view(z.shape[:-1])
        chosen = F.embedding(codes, codebook)
        values = (chosen.detach() + (z - z.detach())).movedim(-1, 1)  # straight-through estimator
        losses = {"codebook": F.mse_loss(chosen, z.detach())}
        return Quantized(values, codes, F.mse_loss(z, chosen.detach()), rows, losses)

    def lookup(self, codes: Tensor) -> Tensor:
        return self.normalize(F.embedding(codes, self.codebook)).movedim(-1, 1)


class Cosine(Nearest):
    """LlamaGen's: inputs and entries are scaled to unit length first (Yu et al. 2022)."""

    def __init__(self, embed_dim: int, n_embed: int) -> None:
        super().__init__(embed_dim, n_embed)
        self.codebook = nn.Parameter(self.normalize(self.codebook.detach()))

    def normalize(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1)


class Dot(Nearest):
    """IBQ's (Shi et al. 2024): the largest dot product, with the gradient of a softmax over all."""

    loss_weights: ClassVar[dict[str, float]] = {"codebook": 1.0, "diversity": 0.01}
    latent_weight = 0.01  # a stronger pull leaves only the longest entries in use

    def __init__(self, embed_dim: int, n_embed: int) -> None:
        super().__init__(embed_dim, n_embed)
        nn.init.normal_(self.codebook)

    def choose(self, rows: Tensor, codebook: Tensor) -> Tensor:
        return torch.cat([(part @ codebook.T).argmax(1) for part in rows.split(1024)])

    def restart(self, dead: Tensor, inputs: Tensor) -> None:
        # An entry wins its own direction only if it is about as long as the longest.
        super().restart(dead, F.normalize(inputs, dim=1) * self.codebook.norm(dim=1).max())

    def forward(self, input: Tensor) -> Quantized:
        hard = super().forward(input)
        if not self.training:
            return hard
        with torch.autocast(input.device.type, enabled=False):
            soft = (input.float().flatten(2).mT @ self.codebook.T).softmax(2)
            through = (soft @ self.codebook.detach()).mT.reshape(input.shape) + self.lookup(
                hard.codes
            )
        # The entropy loss, within each image, so that samples stay independent.
        token, image = (-(p * (p + 1e-9).log()).sum(-1).mean() for p in (soft, soft.mean(1)))
        values = hard.values.detach() + (through - through.detach())
        return hard._replace(values=values, losses={**hard.losses, "diversity": token - image})


class Gaussian(Quantizer):
    """A KL autoencoder's continuous latents. Its input is the mean, then the log-variance."""

    loss_weights: ClassVar[dict[str, float]] = {"kl": 1e-6}
    continuous = True

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.n_embed = 0

    def forward(self, input: Tensor, randn: Callable[..., Tensor] | None = None) -> Quantized:
        """`codes` is the mean. So are the `values`, unless `randn` is given to sample them."""
        mean, log_variance = input.float().chunk(2, 1)
        log_variance = log_variance.clamp(-30, 20)
        values = mean + (log_variance / 2).exp() * randn(*mean.shape) if randn else mean
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        return Quantized(values, mean, kl.new_zeros(()), mean.detach(), {"kl": kl})

    def lookup(self, codes: Tensor) -> Tensor:
        return codes

    def update(self, outputs: Sequence[Quantized], reducer: Reducer) -> dict[str, Tensor]:
        return {}


QUANTIZERS: dict[str, type[Quantizer]] = {
    "vq": VQ,
    "fsq": FSQ,
    "lfq": LFQ,
    "nearest": Nearest,
    "cosine": Cosine,
    "dot": Dot,
    "kl": Gaussian,
}

# The base of a tokenizer's config. It has a field for every quantiser's architecture options.
_OPTIONS = {name: x for row in QUANTIZERS.values() for name, (x, _) in row.architecture.items()}
QuantizerConfig: Any = make_dataclass(
    "QuantizerConfig",
    [(name, type(default), default) for name, default in _OPTIONS.items()],
    frozen=True,
    kw_only=True,
)


def make_quantizer(config: Any, embed_dim: int, **recipe: object) -> Quantizer:
    """The quantiser that `config.quantizer` names."""
    row = quantizer_class(config.quantizer)
    return row(embed_dim, **{name: getattr(config, name) for name in row.architecture}, **recipe)


def quantizer_class(name: str) -> type[Quantizer]:
    if name not in QUANTIZERS:
        raise SettingError("quantizer", f"must be one of {', '.join(QUANTIZERS)}, not {name}.")
    return QUANTIZERS[name]
