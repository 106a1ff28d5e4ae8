"""The StyleGAN2 generator and discriminator (Karras et al., arXiv:1912.04958).

Class conditioning and mixed precision follow ADA (arXiv:2006.06676): under `torch.autocast` the
four highest resolutions run in half precision, and everything else stays in float32. A forward
pass changes no state and never synchronises with the device. Blocks are numbered from the lowest
resolution, so a tensor has the same name at every image size.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .decoding import labels_for
from .ops import styled as ops
from .ops.convolution import manual_precision
from .spec import GivenLabels
from .stylegan2_config import GANConfig, level_size, level_widths


class Generator(nn.Module):
    """Maps z [batch, latent] to images [batch, channels, height, width], nominally in [-1, 1].

    The two halves can be called separately. `mapping(z, labels)` returns w [batch, w_dim].
    `synthesis(w, noise)` takes that, or one w per layer [batch, config.n_style, w_dim].

    Labels are class indices [batch] or float vectors [batch, n_class]. An unconditional network
    ignores them. Noise is "random", "stored", "none", or a list of tensors shaped like
    `synthesis.stored_noise()`, with a batch dimension of 1 or of the batch size.
    """

    w_avg: Tensor  # the centre for truncation, which the training script keeps up to date
    default_labels: Tensor | None = None  # the labels that occurred in the training data
    class_means: "_ClassMeans | None" = None  # if set, each class has its own centre

    def __init__(self, config: GANConfig) -> None:
        super().__init__()
        self.config = config
        self.mapping = _Mapping(
            config.latent, config.n_class, config.w_dim, config.n_mlp, config.lr_mlp
        )
        self.synthesis = _Synthesis(config)
        self.register_buffer("w_avg", torch.zeros(config.w_dim))

    def forward(
        self,
        z: Tensor,
        labels: Tensor | None = None,
        truncation: float = 1,
        noise: str | Sequence[Tensor] = "random",
    ) -> Tensor:
        return self.synthesis(self.truncated_w(z, labels, truncation), noise)

    def truncated_w(self, z: Tensor, labels: Tensor | None, truncation: float) -> Tensor:
        w = self.mapping(z, labels)
        if truncation == 1:
            return w
        if self.class_means is None or labels is None or labels.dim() == 2:  # 2: label vectors
            return self.w_avg.lerp(w, truncation)
        return self.class_means.of(self, labels).lerp(w, truncation)

    def recentre(self, count: int = 4096) -> None:
        """Recompute the truncation centres from `count` latents, one centre per class."""
        self.w_avg.copy_(mean_w(self, count=count))
        self.class_means = _ClassMeans(count) if self.config.n_class else None

    def seeded_w(
        self, seeds: Sequence[int], labels: GivenLabels = None, truncation: float = 1, nth: int = 0
    ) -> Tensor:
        """The w of each seed's `nth` latent. The first is the z that NVlabs' generate.py uses."""
        shape = (nth + 1, self.config.latent)
        z = np.stack([np.random.RandomState(seed).randn(*shape)[nth] for seed in seeds])
        labels = labels_for(seeds, labels, self.config.n_class, self.default_labels)
        like = self.w_avg
        return self.truncated_w(torch.from_numpy(z).to(like), labels.to(like.device), truncation)

    def draw_noise(self, streams: Sequence[torch.Generator | int]) -> list[Tensor]:
        """Random noise for every layer, from one generator or seed per sample."""
        device = self.w_avg.device
        rngs = [
            x if isinstance(x, torch.Generator) else torch.Generator(device).manual_seed(int(x))
            for x in streams
        ]
        return [
            torch.stack(
                [torch.randn(stored.shape[1:], generator=rng, device=rng.device) for rng in rngs]
            ).to(stored)
            for stored in self.synthesis.stored_noise()
        ]

    def generate(
        self,
        seeds: Sequence[int],
        labels: GivenLabels = None,
        truncation: float = 1,
        noise: str = "const",
    ) -> Tensor:
        """The images that `sample.py` generates for these seeds, which also seed random noise."""
        w = self.seeded_w(seeds, labels, truncation)
        if noise == "random":
            return self.synthesis(w, self.draw_noise(seeds))
        return self.synthesis(w, "stored" if noise == "const" else noise)


class Discriminator(nn.Module):
    """Maps images, and labels as the generator takes them, to logits [batch, 1].

    `mbstd` is the size of a minibatch-stddev group. A group is a run of consecutive samples, so
    the groups stay the same when a batch is split into micro-batches.
    """

    def __init__(self, config: GANConfig, mbstd: int = 4) -> None:
        super().__init__()
        self.config = config
        self.mbstd = mbstd
        widths = level_widths(config, config.d_widths)
        finest = config.n_level - 1
        # Keyed by level, so that fine-tuning at another size does not load it into the wrong one.
        self.from_image = nn.ModuleDict(
            {str(finest): ops.Conv(config.channels, widths[-1], 1, config.conv_clamp)}
        )
        self.blocks = nn.ModuleDict(
            {
                str(level): _DownBlock(widths[level], widths[level - 1], config)
                for level in range(finest, 0, -1)
            }
        )
        self.conv = ops.Conv(widths[0] + 1, widths[0], 3, config.conv_clamp)
        self.dense = ops.Dense(
            widths[0] * math.prod(level_size(config, 0)), widths[0], activate=True
        )
        self.out = ops.Dense(widths[0], widths[0] if config.n_class else 1)
        self.mapping: _Mapping | None = None
        if config.n_class:
            self.mapping = _Mapping(0, config.n_class, widths[0], config.d_n_mlp, config.d_lr_mlp)

    def forward(self, image: Tensor, labels: Tensor | None = None) -> Tensor:
        shape = (self.config.channels, *self.config.size)
        n_level = self.config.n_level
        full = self.out.weight.dtype
        if image.shape[1:] != shape:
            raise ValueError(
                f"the discriminator takes a batch of {list(shape)} images, not {list(image.shape)}"
            )

        with manual_precision(image.device) as half:
            x = ops.cast(image, ops.level_dtype(n_level - 1, n_level, half, full))
            x = self.from_image[str(n_level - 1)](x)
            for level, block in self.blocks.items():
                x = block(ops.cast(x, ops.level_dtype(int(level), n_level, half, full)))
            x = self.conv(ops.append_stddev(x.to(full), self.mbstd))
            x = self.out(self.dense(x.flatten(1)))
            if self.mapping is None:
                return x
            # Projection onto the label (Miyato and Koyama, arXiv:1802.05637).
            return (x * self.mapping(None, labels)).sum(1, keepdim=True) / math.sqrt(x.shape[1])

    def first_parameters(self, n_layer: int) -> list[nn.Parameter]:
        """The parameters that Freeze-D freezes: the input layer, then each convolution in turn."""
        layers = [
            *self.from_image.values(),
            *(layer for block in self.blocks.values() for layer in block.children()),
        ]
        if not 0 <= n_layer <= len(layers):
            raise ValueError(
                f"cannot freeze {n_layer} layers of this discriminator; give 0 to {len(layers)}"
            )
        return [parameter for layer in layers[:n_layer] for parameter in layer.parameters()]


@torch.no_grad()
def mean_w(generator: Generator, label: int | None = None, count: int = 4096) -> Tensor:
    """The mean w of `count` fixed latents, for one class or over all the training classes."""
    config = generator.config
    device = generator.w_avg.device
    z = torch.randn(count, config.latent, generator=torch.Generator().manual_seed(0))
    labels = labels_for(range(count), label, config.n_class, generator.default_labels)
    return generator.mapping(z.to(device), labels.to(device)).mean(0)


class _ClassMeans:
    """The mean w of each class, computed when it is first needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.known = dict[int, Tensor]()

    def of(self, generator: Generator, labels: Tensor) -> Tensor:
        classes = labels.tolist()
        for label in set(classes) - set(self.known):
            self.known[label] = mean_w(generator, label, self.count)
        return torch.stack([self.known[label].to(generator.w_avg) for label in classes])


class _Mapping(nn.Module):
    """An MLP on the normalised latent and label embedding. The discriminator's has no latent."""

    class_table = ("embed.weight", 1)

    def __init__(self, latent: int, n_class: int, width: int, depth: int, lr_scale: float) -> None:
        super().__init__()
        self.n_class = n_class
        self.embed = ops.Dense(n_class, width) if n_class else None
        n_in = latent + (width if n_class else 0)
        self.layers = nn.Sequential(
            *(
                ops.Dense(width if index else n_in, width, activate=True, lr_scale=lr_scale)
                for index in range(depth)
            )
        )

    def forward(self, z: Tensor | None, labels: Tensor | None = None) -> Tensor:
        like = next(self.parameters())
        with manual_precision(like.device):
            parts = [] if z is None else [z.to(like.dtype)]
            if self.embed is not None:
                parts.append(self._embedded(self.embed, labels))
            return self.layers(torch.cat([ops.normalize(part) for part in parts], 1))

    def _embedded(self, layer: ops.Dense, labels: Tensor | None) -> Tensor:
        if labels is not None and labels.ndim == 1 and not labels.is_floating_point():
            # The same as applying the layer to one-hot vectors.
            rows = F.embedding(labels.long(), layer.weight.T)
            return layer.bias.add(rows, alpha=self.n_class**-0.5)
        if labels is not None and labels.shape[1:] == (self.n_class,):
            return layer(labels.to(layer.weight.dtype))
        given = "none" if labels is None else f"{labels.dtype} {list(labels.shape)}"
        raise ValueError(
            f"this network is conditional: it needs labels, as class indices [batch] below "
            f"{self.n_class} or as vectors [batch, {self.n_class}], but got {given}"
        )


class _Synthesis(nn.Module):
    """The skip generator of figure 7b: each level adds its image to the upsampled sum so far."""

    def __init__(self, config: GANConfig) -> None:
        super().__init__()
        self.config = config
        widths = level_widths(config, config.g_widths)
        self.const = nn.Parameter(torch.randn(1, widths[0], *level_size(config, 0)))
        self.blocks = nn.ModuleList(
            _UpBlock(level, widths, config) for level in range(config.n_level)
        )
        self.enlarge = ops.Blur(config.channels, stride=2, up=True)
        # A block's first layer shares its w with the previous block's output layer.
        slots = [
            slot
            for level in range(config.n_level)
            for slot in range(max(0, 2 * level - 1), 2 * level + 2)
        ]
        self.styles = ops.Styles(self._style_layers(), slots)

    def _style_layers(self) -> list[ops.Dense]:
        styled = (ops.StyledConv, ops.ToImage)
        return [x.style for block in self.blocks for x in block.children() if isinstance(x, styled)]

    def forward(self, w: Tensor, noise: str | Sequence[Tensor] = "random") -> Tensor:
        n_style = self.config.n_style
        w_dim = self.config.w_dim
        full = self.const.dtype
        if w.shape[1:] not in ((w_dim,), (n_style, w_dim)):
            raise ValueError(
                f"w must be [batch, {w_dim}] or [batch, {n_style}, {w_dim}], not {list(w.shape)}"
            )
        noises = iter(self._noises(noise, len(w)))

        with manual_precision(w.device) as half:
            styles = iter(self.styles(self._style_layers(), w.to(full)))
            x = self.const.expand(len(w), -1, -1, -1)
            image = None
            for level, block in enumerate(self.blocks):
                x = ops.cast(x, ops.level_dtype(level, len(self.blocks), half, full))
                x, detail = block(x, styles, noises)
                image = detail if image is None else self.enlarge(image) + detail
        assert image is not None
        return image.contiguous()

    def stored_noise(self) -> list[Tensor]:
        """The fixed noise of every layer, in order. Each is [1, 1, height, width]."""
        return [layer.noise for layer in self.modules() if isinstance(layer, ops.StyledConv)]

    def _noises(self, noise: str | Sequence[Tensor], batch: int) -> Sequence[Tensor | None]:
        stored = self.stored_noise()
        if not isinstance(noise, str):
            if [item.shape[1:] for item in noise] != [item.shape[1:] for item in stored]:
                raise ValueError(
                    f"noise must be {len(stored)} tensors shaped like those of stored_noise()"
                )
            return noise
        if noise == "random":
            return [
                torch.randn(batch, *item.shape[1:], device=item.device, dtype=item.dtype)
                for item in stored
            ]
        if noise == "stored":
            return stored
        if noise == "none":
            return [None] * len(stored)
        raise ValueError(
            f"noise is {noise!r}; give 'random', 'stored', 'none' or a list of tensors"
        )


class _UpBlock(nn.Module):
    def __init__(self, level: int, widths: Sequence[int], config: GANConfig) -> None:
        super().__init__()
        width = widths[level]
        size = level_size(config, level)
        w_dim = config.w_dim
        clamp = config.conv_clamp
        self.up = (
            ops.StyledConv(widths[level - 1], width, w_dim, size, clamp, up=True) if level else None
        )
        self.conv = ops.StyledConv(width, width, w_dim, size, clamp)
        self.to_image = ops.ToImage(width, config.channels, w_dim, clamp)

    def forward(
        self, x: Tensor, styles: Iterator[Tensor], noises: Iterator[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        if self.up is not None:
            x = self.up(x, next(styles), next(noises))
        x = self.conv(x, next(styles), next(noises))
        return x, self.to_image(x, next(styles))


class _DownBlock(nn.Module):
    def __init__(self, n_in: int, n_out: int, config: GANConfig) -> None:
        super().__init__()
        residual = config.d_arch == "resnet"
        gain = math.sqrt(0.5) if residual else 1  # the sum of two branches keeps the variance
        self.conv = ops.Conv(n_in, n_in, 3, config.conv_clamp)
        self.down = ops.Conv(n_in, n_out, 3, config.conv_clamp, down=True, gain=gain)
        self.skip = ops.Shortcut(n_in, n_out, gain) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        out = self.down(self.conv(x))
        return out if self.skip is None else out + self.skip(x)
