"""A diffusion transformer with adaLN-Zero (Peebles and Xie 2023), on pixels or latents.

Time runs from 0, which is noise, to 1, which is data.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Rotation, SwiGLU, Words, attend
from .conditioning import Condition, Conditioned
from .diffusion_config import DiffusionConfig
from .diffusion_sampler import FAMILIES, SAMPLERS, ddim_times, flow_times, integrate, is_guided
from .ops.linear import Linear
from .positions import patch_rotation, sine_angles, sine_table
from .precision import autocast, compile_layers, default_precision
from .seeds import derive
from .spec import Levels

_TIME_FEATURES = 256


def _patches(images: Tensor, patch: int, overlap: int) -> Tensor:
    """From [N, C, H, W] or [N, T, C, H, W] to [N, tokens, values], with the channel last."""
    frames = F.pad(images.flatten(0, -4), (overlap,) * 4) if overlap else images.flatten(0, -4)
    side = patch + 2 * overlap
    windows = frames.unfold(2, side, patch).unfold(3, side, patch).permute(0, 2, 3, 4, 5, 1)
    return windows.reshape(len(images), -1, side * side * images.shape[-3])


def _images(patches: Tensor, config: DiffusionConfig) -> Tensor:
    """The inverse. Where patches overlap, they add up."""
    side, cells = config.patch + 2 * config.overlap, math.prod(config.tokens[1:])
    columns = (
        patches.view(-1, cells, side * side, config.channels).permute(0, 3, 2, 1).flatten(1, 2)
    )
    frames = F.fold(columns, config.grid[-2:], side, padding=config.overlap, stride=config.patch)
    return frames.view(-1, *config.shape)


class _Norm(nn.Module):
    """A norm, followed by a shift and a scale that are each sample's own."""

    def __init__(self, config: DiffusionConfig, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(config.width)) if config.rms_norm else None

    def forward(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        if self.weight is None:
            return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=self.eps), 1 + scale)
        normed = F.rms_norm(x, x.shape[-1:], eps=self.eps)
        return torch.addcmul(shift, normed, (1 + scale) * self.weight)


class _Block(nn.Module):
    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        width = config.width
        inner = 8 * width // 3 if config.swiglu else 4 * width
        self.heads = config.heads
        self.modulation = Linear(width, 6 * width)
        self.norm = _Norm(config)
        self.qkv = Linear(width, 3 * width)
        self.qk_gain = None
        if config.qk_norm:
            self.qk_gain = nn.Parameter(torch.ones(2 * width // config.heads))
        self.out = Linear(width, width)
        self.mlp_norm = _Norm(config, config.mlp_eps)
        self.mlp = nn.Sequential(
            Linear(width, 2 * inner if config.swiglu else inner),
            SwiGLU() if config.swiglu else nn.GELU("tanh"),
            Linear(inner, width),
        )

    def forward(
        self, x: Tensor, vector: Tensor, rotation: Rotation | None, words: Words | None
    ) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(vector).chunk(6, 2)
        qkv = self.qkv(self.norm(x, shift, scale)).unflatten(2, (3, self.heads, -1))
        query_key, value = qkv.split([2, 1], 2)
        if self.qk_gain is not None:
            query_key = F.rms_norm(query_key, qkv.shape[-1:], eps=1e-6) * self.qk_gain.view(
                2, 1, -1
            )
        x = torch.addcmul(x, gate, self.out(attend(query_key, value, rotation, words)))
        return torch.addcmul(x, mlp_gate, self.mlp(self.mlp_norm(x, mlp_shift, mlp_scale)))


class Diffusion(Conditioned):
    """It works on normalised latents or pixels `x`: [N, C, h, w], or [N, T, C, h, w] for clips."""

    code_layers = ("embed.", "head.")  # they know what the tokenizer's channels mean
    precision = torch.float32  # of the matrix products in `sample`
    position: Tensor
    cos: Tensor
    sin: Tensor
    latent_mean: Tensor
    latent_std: Tensor

    def __init__(self, config: DiffusionConfig, zero_init: bool = True) -> None:
        super().__init__()
        self.config = config
        width, values = config.width, (config.patch + 2 * config.overlap) ** 2 * config.channels
        self.embed = nn.Sequential(
            Linear(values, config.bottleneck or width, not config.bottleneck)
        )
        if config.bottleneck:
            self.embed.append(Linear(config.bottleneck, width))
        if config.source_shape:
            channels, height, _ = config.source_shape
            self.source_patch = max(config.patch, math.ceil(height / config.tokens[1]))
            side = self.source_patch + 2 * config.overlap
            self.embed_source = Linear(side * side * channels, width)
        self.time = nn.Sequential(Linear(_TIME_FEATURES, width), nn.SiLU(), Linear(width, width))
        self.label = nn.Embedding(config.n_class + 1, width)
        if config.class_tokens:
            self.class_position = nn.Parameter(0.02 * torch.randn(config.class_tokens, width))
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.depth))
        self.modulation = Linear(width, 2 * width)
        self.norm = _Norm(config)
        self.head = Linear(width, values)
        self.add_text_layers()
        self._initialise(zero_init)

        self.register_buffer("position", sine_table(config))  # a published EMA has its own
        for name, factor in zip(("cos", "sin"), patch_rotation(config)):
            self.register_buffer(name, factor, persistent=False)
        for name in ("latent_mean", "latent_std"):
            by_channel = torch.tensor(getattr(config, name))[:, None, None]
            self.register_buffer(name, by_channel, persistent=False)

    @torch.no_grad()
    def _initialise(self, zero_init: bool) -> None:
        """DiT's. A small model learns sooner without `zero_init`, which opens the blocks' gates."""
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if name.endswith(("modulation", "head")):  # each block begins as the identity
                    nn.init.zeros_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        if self.config.source_shape:  # so that a trained model can be given a source
            nn.init.zeros_(self.embed_source.weight)
        nn.init.normal_(self.label.weight, std=0.02 if zero_init else 0.3)
        if zero_init:
            nn.init.normal_(self.get_parameter("time.0.weight"), std=0.02)
            nn.init.normal_(self.get_parameter("time.2.weight"), std=0.02)
        else:
            for block in self.blocks:
                block.get_parameter("modulation.bias").view(2, 3, -1)[:, 2] = 1

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        condition: Condition,
        source: Tensor | None = None,
        route: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """What it `predicts` at `time` [N], and the tokens of the block that REPA aligns.

        With `route` [N, count], only those tokens pass the middle blocks (Krause et al. 2025).
        """
        config = self.config
        half = _TIME_FEATURES // 2
        divisor = half - (config.family == "diffusers_dit")
        angles = sine_angles(config.time_scale * time, half, divisor)
        vector = self.time(torch.cat([angles.cos(), angles.sin()], 1)) + condition.vector
        vector = F.silu(vector)[:, None]

        tokens = tapped = self.embed(_patches(x, config.patch, config.overlap)) + self.position
        if source is not None:
            size = [side * self.source_patch for side in config.tokens[1:]]
            source = F.interpolate(source, size, mode="bicubic")
            tokens = tokens + self.embed_source(_patches(source, self.source_patch, config.overlap))
        whole = rotation = Rotation(self.cos, self.sin) if config.rope else None
        first, last = config.routed_blocks
        for number, (block, words) in enumerate(
            itertools.zip_longest(self.blocks, condition.words)
        ):
            if route is not None and number == first:
                skipping, index = tokens, route[..., None].expand(-1, -1, config.width)
                tokens = tokens.gather(1, index)
                rotation = whole and Rotation(self.cos[route], self.sin[route])
            if route is not None and number == last:
                tokens, rotation = skipping.scatter(1, index, tokens), whole
            if config.class_tokens and number == config.depth // 3:
                tokens = torch.cat([condition.vector[:, None] + self.class_position, tokens], 1)
                padding = (0, 0) * 4 + (config.class_tokens, 0)  # they are not rotated
                rotation = whole and Rotation(
                    F.pad(self.cos, padding, value=1), F.pad(self.sin, padding)
                )
            tokens = block(tokens, vector, rotation, words)
            if number == config.aligned_block:
                tapped = tokens[:, -len(self.position) :]

        tokens = self.norm(tokens[:, config.class_tokens :], *self.modulation(vector).chunk(2, 2))
        return _images(self.head(tokens).float(), config), tapped

    def inputs(self, data: Tensor | Levels) -> Tensor:
        """`x` from images [N, C, H, W], clips [N, C, T, H, W], or `Levels` of latents."""
        if isinstance(data, Tensor):
            return data.transpose(1, 2).reshape(-1, *self.config.shape) if data.dim() == 5 else data
        mean, std = self._latent_statistics()
        return (next(iter(data.values())).reshape(-1, *self.config.shape) - mean) / std

    def outputs(self, x: Tensor) -> Tensor | Levels:
        """The inverse of `inputs`."""
        if not self.config.level:
            return x.transpose(1, 2) if x.dim() == 5 else x
        mean, std = self._latent_statistics()
        return {self.config.level: x * std + mean}

    def _latent_statistics(self) -> tuple[Tensor, Tensor]:
        if not self.config.latent_std:
            raise ValueError(
                "its latents' statistics are unknown. Put its latents_stats.pt beside it"
            )
        return self.latent_mean, self.latent_std

    @property
    def default_precision(self) -> torch.dtype:
        return default_precision(self.config.width, self.position.device)

    def accelerate(self, dtype: torch.dtype, compiled: bool) -> None:
        self.precision = dtype
        if compiled:
            compile_layers(self.blocks)

    @torch.no_grad()
    def sample(
        self,
        noise: Tensor,
        labels: Any = None,
        steps: int | None = None,
        sampler: str | None = None,
        guidance: float = 1.0,
        guidance_interval: Sequence[float] = (0.0, 1.0),
        negative_prompt: str | None = None,
        source: Tensor | None = None,
        given: Tensor | None = None,
        mask: Tensor | None = None,
        strength: float = 1.0,
    ) -> Tensor:
        """The `x` that each unit normal `noise` leads to. `labels` are classes or prompts.

        It keeps `given` where `mask` is false. With a `strength` below 1 it starts from `given`,
        noised to the time 1 - `strength`.
        """
        config, family = self.config, FAMILIES[self.config.family]
        sampler = sampler or family.sampler
        steps = family.steps if steps is None else steps
        known = ("ddim",) if config.predicts == "noise" else SAMPLERS
        if sampler not in known:
            raise ValueError(f"its sampler must be {' or '.join(known)}, and not {sampler}")
        if steps < 1 or (sampler == "ddim" and steps > 1000) or not 0 < strength <= 1:
            raise ValueError(
                "give steps from 1 up (ddim: to 1000), and a strength from above 0 to 1"
            )
        if noise.shape[1:] != config.shape or bool(config.source_shape) != (source is not None):
            also = "a source image" if config.source_shape else "no source"
            raise ValueError(f"it takes noise of the shape [N, *{config.shape}], and {also}")
        labels = self.checked_labels(range(len(noise)), labels, guidance)
        if negative_prompt and guidance == 1:
            raise ValueError("a negative prompt works through guidance, so give a scale above 1")

        device = self.position.device
        noise = noise.to(device, torch.float32) * config.noise_scale
        ddim = ddim_times(steps, config.family) if sampler == "ddim" else {}
        times = list(ddim) or flow_times(steps, config.time_shift)
        x = noise / ddim[times[0]][1] if ddim else noise
        if given is not None and strength < 1:
            later = [time for time in times[:-1] if time >= 1 - strength] or times[-2:-1]
            times = [*later, 1.0] if ddim else [1 - strength * (1 - time) for time in times]
            x = noise.lerp(given, times[0])

        with autocast(device, self.precision):
            plain = self.condition(labels)
            both = plain if guidance == 1 else self.guided_condition(labels, negative_prompt)

        def velocity(x: Tensor, time: float, start: float) -> Tensor:
            guided = guidance != 1 and is_guided(family, guidance_interval, time, start)
            own_time, scale = ddim.get(time, (time, 1))
            rows = torch.cat([x * scale] * 2) if guided else x * scale
            sources = torch.cat([source] * 2) if guided and source is not None else source
            with autocast(device, self.precision):
                at = torch.full((len(rows),), float(own_time), device=device)
                out, _ = self(rows, at, both if guided else plain, sources)
            if guided:
                out, unlabelled = out.chunk(2)
                part = (..., slice(family.guided_channels), slice(None), slice(None))
                out[part] = unlabelled[part].lerp(out[part], guidance)
            if config.predicts == "data":
                return (out - x) / max(1 - time, family.min_remaining)
            return (x - out) / time if ddim else out

        # Training shows a clip's first frames without noise, but never a part of a frame.
        whole_frames = mask is not None and x.dim() == 5 and bool((mask == mask[..., :1, :1]).all())

        def restore(x: Tensor, time: float) -> Tensor:
            if given is None or mask is None:
                return x
            return torch.where(mask, x, given if whole_frames else noise.lerp(given, time))

        # The SDE's noise follows from the sample's first noise, so the batch cannot change it.
        firsts = noise.flatten(1)[:, :8].tolist() if sampler == "sde" else []
        generators = [torch.Generator().manual_seed(derive(first)) for first in firsts]

        def randn() -> Tensor:
            return config.noise_scale * _draw(generators, config.shape).to(device)

        return integrate(velocity, x, times, sampler, randn, family.last_heun, restore)

    @property
    def sampling_options(self) -> dict[str, Any]:
        """The keywords of `generate` that apply to this model, with their defaults."""
        family = FAMILIES[self.config.family]
        options = {name: getattr(family, name) for name in family._fields[:4]} | {"strength": 1.0}
        if self.config.text_encoder:
            options |= {"prompt": None, "negative_prompt": None}
        if self.config.source_shape:
            options["input"] = None
        return options

    def generate(
        self,
        seeds: Sequence[int],
        labels: Any = None,
        prompt: str | Sequence[str] | None = None,
        input: Tensor | None = None,
        given: Levels | None = None,
        mask: Levels | None = None,
        turn: int = 0,
        **options: Any,
    ) -> Tensor | Levels:
        """Pixels, or a tokenizer's latents, for each seed. `options` are those of `sample`.

        `input` is the source. `turn` gives the same seeds fresh noise, for a clip's next window.
        """
        defaults = {k: x for k, x in self.sampling_options.items() if k not in ("prompt", "input")}
        options = defaults | options
        if not self.conditional and options["guidance"] == defaults["guidance"]:
            options["guidance"] = 1.0  # a published model may have been fine-tuned without classes
        labels = self.checked_labels(seeds, prompt or labels, options["guidance"])
        generators = [torch.Generator().manual_seed(derive(int(seed), turn)) for seed in seeds]
        if given:
            options["given"] = self.inputs(given)
        if mask:
            where = next(iter(mask.values()))  # [T, h, w]
            options["mask"] = where[:, None] if len(self.config.grid) == 3 else where
        x = self.sample(_draw(generators, self.config.shape), labels, source=input, **options)
        if not x.isfinite().all():
            raise ValueError("its samples are not finite: training diverged. Use an earlier one")
        return self.outputs(x)


def _draw(generators: Sequence[torch.Generator], shape: Sequence[int]) -> Tensor:
    """On the CPU, so that every device gets the same noise."""
    return torch.stack([torch.randn(shape, generator=generator) for generator in generators])


def per_sample(values: Tensor, x: Tensor) -> Tensor:
    """`values` [N], shaped to multiply `x`."""
    return values.view(-1, *[1] * (x.dim() - 1))
