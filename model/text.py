"""A frozen text encoder, such as T5, from the `transformers` library."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .tokenizer import tokenizer_id

_ENTRY_BYTES = 4096  # an upper bound on a cache entry's key and bookkeeping, for 120 tokens


@dataclass
class TextTokenizer:
    """Texts to token ids [N, length], cut at `length` and padded with -1."""

    tokenizer: Any
    length: int

    def __call__(self, texts: Sequence[str]) -> Tensor:
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.length)["input_ids"]
        return torch.tensor([row + [-1] * (self.length - len(row)) for row in rows])

    def losses(self, texts: Sequence[str]) -> Tensor:
        """How many of the texts are cut, and how many have characters that it does not know."""
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.length + 1)["input_ids"]
        unknown = self.tokenizer.unk_token_id
        return torch.tensor([[len(row) > self.length, unknown in row] for row in rows]).sum(0)


class TextEncoder:
    """Token ids to a vector for each token. It is no nn.Module, so no checkpoint stores it.

    `name` is a model on the Hugging Face hub, or a folder. With `wanted_id`, other weights or
    another vocabulary are refused.
    """

    cache_bytes = 2.0**28  # what is left of the budget for the encodings that a CPU keeps

    def __init__(self, name: str, length: int, wanted_id: str = "") -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # loader workers are forked
        try:
            import transformers

            transformers.logging.disable_progress_bar()
            transformers.logging.set_verbosity_error()  # or it lists T5's unused decoder weights
            options: dict[str, Any] = {"trust_remote_code": False}
            network, report = transformers.AutoModelForTextEncoding.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **options
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        except ImportError as error:
            raise ValueError(f"text needs a package: pip install transformers ({error})") from error
        except (OSError, ValueError) as error:
            raise ValueError(
                f"text_encoder {name} cannot be loaded. Give a folder, or a name on the Hugging "
                f"Face hub such as google/flan-t5-small. ({str(error).splitlines()[0]})"
            ) from error
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise ValueError(f"text_encoder {name} lacks weights, such as {min(missing)}.")
        if length > (most := getattr(network.config, "max_position_embeddings", length)):
            raise ValueError(f"text_length {length} is more than the {most} tokens of {name}.")
        network.pooler = None  # it is unused, and random if the file lacks it
        self._network, self.width = network.eval().requires_grad_(False), network.config.hidden_size
        self.tokens = TextTokenizer(tokenizer, length)
        self._cache: dict[bytes, Tensor] = {}
        contents = repr((tokenizer_id(network), sorted(tokenizer.get_vocab().items())))
        self.id = hashlib.sha256(contents.encode()).hexdigest()[:16]
        if wanted_id not in ("", self.id):
            raise ValueError(
                f"text_encoder {name} has other weights or another vocabulary than the one that "
                "the transformer was trained with. Give that one."
            )

    @torch.no_grad()
    def __call__(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors [N, tokens, width], and a mask [N, tokens] that is false for padding."""
        mask = ids >= 0
        if ids.is_cpu:  # one text at a time, so that cached and fresh results are bit-identical
            vectors = pad_sequence([self._cached(row[row >= 0]) for row in ids], batch_first=True)
            return vectors, mask[:, : vectors.shape[1]]
        if self._network.device != ids.device:
            self._network.to(ids.device)
        kind = ids.device.type
        bf16 = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16
        with torch.autocast(kind, torch.bfloat16, bf16):  # T5 overflows in fp16
            return self._network(ids.clamp(min=0), mask.long())[0].float(), mask

    def _cached(self, ids: Tensor) -> Tensor:
        if (vectors := self._cache.get(key := ids.numpy().tobytes())) is None:
            with torch.autocast("cpu", enabled=False):
                vectors = self._network(ids[None])[0][0]
            if (size := vectors.nbytes + _ENTRY_BYTES) <= self.cache_bytes:
                self._cache[key], self.cache_bytes = vectors, self.cache_bytes - size
        return vectors
