"""The tokenizer interface, which extraction, sampling and scoring use."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .spec import Levels


class Tokenizer(nn.Module):
    """Images [N, C, H, W] in [-1, 1] to codes [N, h, w] on each level, and back.

    Clips and their codes also have a time axis. A subclass sets `n_embed`, and a `config` with
    `size` and `channels`. It then implements either `to_codes` and `from_codes`, or `code_stream`
    and `frame_stream`; the other pair is derived.

    A tokenizer with continuous latents returns floats [N, D, h, w] in place of codes.
    """

    config: Any
    n_embed: int = 0  # the vocabulary: every code is below it
    video = False  # whether a frame's codes depend on the frames before it
    time_compression = 1  # frames that share their codes. The first frame always has its own
    decoder_layers: tuple[str, ...] = ()  # the names of the weights that do not affect the codes

    def to_codes(self, x: Tensor) -> Levels:
        return codes_of(self, x)

    def from_codes(self, codes: Levels) -> Tensor:
        return pixels_of(self, codes)

    def posterior(self, x: Tensor) -> tuple[Levels, Levels]:
        """The latents of images, and their standard deviations if it is a VAE."""
        return self.to_codes(x), {}

    def code_stream(self, frames: Iterable[Tensor]) -> Iterator[Levels]:
        """Encode frames one by one, so that a video of any length takes constant memory."""
        return map(self.to_codes, frames)

    def frame_stream(self, codes: Iterable[Levels]) -> Iterator[Tensor]:
        return map(self.from_codes, codes)

    @property
    def grids(self) -> dict[str, tuple[int, ...]]:
        """The height and width of each level's codes, at the config's size."""
        return {level: tuple(codes.shape[-2:]) for level, codes in self._blank_codes().items()}

    @cached_property
    def continuous(self) -> bool:
        return any(codes.is_floating_point() for codes in self._blank_codes().values())

    @torch.no_grad()
    def _blank_codes(self) -> Levels:
        config = self.config
        return self.to_codes(next(self.parameters()).new_zeros(1, config.channels, *config.size))


def codes_of(tokenizer: Tokenizer, x: Tensor) -> Levels:
    """`to_codes` for images and clips alike, also where the tokenizer's own takes only images."""
    if x.dim() == 4:
        return next(tokenizer.code_stream([x]))
    return stacked(tokenizer.code_stream(x.unbind(2)))


def pixels_of(tokenizer: Tokenizer, codes: Levels, length: int | None = None) -> Tensor:
    """`from_codes` for images and clips alike. A clip's true `length` cuts off its padding."""
    frames = list(itertools.islice(tokenizer.frame_stream(unstacked(codes)), length))
    return torch.stack(frames, 2) if _has_time(next(iter(codes.values()))) else frames[0]


def _has_time(codes: Tensor) -> bool:
    return codes.dim() == (5 if codes.is_floating_point() else 4)


def stacked(stream: Iterable[Levels]) -> Levels:
    frames = list(stream)
    return {level: torch.stack([codes[level] for codes in frames], 1) for level in frames[0]}


def unstacked(codes: Levels) -> Iterator[Levels]:
    """A clip's codes a frame at a time. An image is a clip of one frame."""
    columns = (x.unbind(1) if _has_time(x) else [x] for x in codes.values())
    return (dict(zip(codes, frame)) for frame in zip(*columns))


def tokenizer_id(tokenizer: nn.Module) -> str:
    """A hash of the weights. Codes, and models trained on them, are valid only for this one."""
    return digest(tensor for _, tensor in sorted(tokenizer.state_dict().items()))


def encoder_id(tokenizer: Tokenizer) -> str:
    """A hash of the weights that decide the codes. Fine-tuning the decoder does not change it."""
    weights = sorted(tokenizer.state_dict().items())
    return digest(x for name, x in weights if not name.startswith(tokenizer.decoder_layers))


def digest(tensors: Iterable[Tensor]) -> str:
    """A short hash of the tensors' bytes."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()[:16]


def psnr(out: Tensor, image: Tensor) -> Tensor:
    """PSNR in dB for each of [N, ...] in [-1, 1], with `out` clamped. Equal images give 100."""
    error = (out.float().clamp(-1, 1) - image).square().flatten(1).mean(1)
    return -10 * torch.log10((error / 4).clamp(min=1e-10))
