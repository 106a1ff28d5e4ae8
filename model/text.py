"""A frozen text encoder, such as T5, from the `transformers` library."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .settings import SettingError, Settings
from .tokenizer import tokenizer_id

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ENTRY_BYTES = 4096  # an upper bound on a cache entry's key and bookkeeping, for 120 tokens


@dataclass
class TextTokenizer:
    """Texts to token ids [N, length], cut at `length` and padded with -1."""

    tokenizer: "PreTrainedTokenizerBase"
    length: int

    def __call__(self, texts: Sequence[str]) -> Tensor:
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.length)["input_ids"]
        return torch.tensor([row + [-1] * (self.length - len(row)) for row in rows])

    def losses(self, texts: Sequence[str]) -> Tensor:
        """How many of the texts are cut, and how many have characters that it does not know."""
        if not texts:
            return torch.zeros(2, dtype=torch.long)
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.length + 1)["input_ids"]
        unknown = self.tokenizer.unk_token_id
        return torch.tensor([[len(row) > self.length, unknown in row] for row in rows]).sum(0)

    def warnings(self, losses: Tensor, what: str) -> list[str]:
        """`what` follows a count, as in "of 20 prompts"."""
        faults = (
            f"are cut at {self.length} tokens",
            "have characters that the text encoder does not know",
        )
        return [f"warning: {n:,} {what} {fault}" for n, fault in zip(losses.tolist(), faults) if n]


class TextEncoder:
    """Texts to a vector for each token. It is no nn.Module, so no checkpoint stores it.

    `name` is a model on the Hugging Face hub, or a folder. With `wanted_id`, other weights or
    another vocabulary are refused.
    """

    cache_bytes = 2.0**28  # what is left of the budget for the encodings that a CPU keeps

    def __init__(self, name: str, length: int, wanted_id: str | None = None) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # loader workers are forked
        try:
            import transformers

            transformers.logging.disable_progress_bar()
            transformers.logging.set_verbosity_error()  # or it lists T5's unused decoder weights
            network, report = transformers.AutoModelForTextEncoding.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except ImportError as error:
            raise ValueError(f"text needs a package: pip install transformers ({error})") from error
        except (OSError, ValueError) as error:
            raise SettingError(
                "text_encoder",
                f"{name} cannot be loaded. Give --text_encoder with a folder, or a name on the "
                f"Hugging Face hub such as google/flan-t5-small. ({str(error).splitlines()[0]})",
            ) from error
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise SettingError("text_encoder", f"{name} lacks weights, such as {min(missing)}.")
        if length > (most := getattr(network.config, "max_position_embeddings", length)):
            raise SettingError("text_length", f"{length} is more than the {most} tokens of {name}.")
        if len(tokenizer) < network.config.vocab_size / 2:  # the library makes up an empty one
            raise SettingError(
                "text_encoder",
                f"{name} lacks its tokenizer's files, so all words would look alike. Copy "
                "tokenizer.json and tokenizer_config.json there too.",
            )
        network.pooler = None  # it is unused, and random if the file lacks it
        self._network = network.eval().requires_grad_(False)
        self.width: int = network.config.hidden_size
        self.name = name
        self.tokens = TextTokenizer(tokenizer, length)
        self._cache: dict[bytes, Tensor] = {}
        contents = repr((tokenizer_id(network), sorted(tokenizer.get_vocab().items())))
        self.id = hashlib.sha256(contents.encode()).hexdigest()[:16]
        if wanted_id and wanted_id != self.id:
            raise SettingError(
                "text_encoder",
                f"{name} has other weights or another vocabulary than the one that "
                "the model was trained with. Give that one.",
            )

    def settings(self, stored: Settings) -> Settings:
        """The fields of a network's config that name this encoder.

        It keeps the name in the `stored` ones if it is the same encoder, which may have moved.
        """
        name = stored["text_encoder"] if stored.get("text_id") == self.id else self.name
        return {"text_encoder": name, "text_id": self.id, "text_width": self.width}

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """Vectors [N, tokens, width], and a mask [N, tokens] that is false for padding."""
        ids = self.tokens(texts).to(device, non_blocking=True)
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
                self._cache[key] = vectors
                self.cache_bytes -= size
        return vectors
