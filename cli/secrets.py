"""Recognises the flags that hold a token, a key or a password, which are never stored."""

import re
from collections.abc import Mapping

_SERVICES = (
    "api|access|auth|secret|private|license|session|bearer|refresh|bot|ssh|hf|hub|huggingface|"
    "wandb|comet|neptune|aws|s3|gcp|azure|github|gh|gitlab|slack|openai|anthropic|kaggle"
)
_SECRET_NAME = re.compile(
    rf"(^|(^|_)({_SERVICES})_?)(token|key)$|(^|_)(secret|passw(or)?d|credentials?|auth)$", re.I
)
_SECRET_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30}|\bsk-[\w-]{20}|://[^/\s]*:[^/\s]*@")
# --image_key and --mask_token hold words, such as `first_stage_image` or `<extra_id_0>`.
_WORDS = re.compile(
    r"(?:(?:[a-z]{1,15}|[A-Z]{1,15}|[A-Z][a-z]{1,15})\d?(?![^\W_])|[\W_]|\d{1,5}\b)*"
)


def is_secret(name: str, value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(is_secret(name, item) for item in value)
    if not (isinstance(value, str) and value):
        return False
    if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value):
        return True
    return name.lower().endswith(("_token", "_key")) and (
        len(value) > 30 or not _WORDS.fullmatch(value)
    )


def redacted(words: list[str], typed: Mapping[str, object]) -> list[str]:
    """The words of a command line, with `***` in place of the secrets among its `typed` flags."""
    values = ((name, x if isinstance(x, list | tuple) else [x]) for name, x in typed.items())
    secrets = [re.escape(str(x)) for name, items in values for x in items if is_secret(name, x)]
    pattern = rf"^(--[\w-]+=|-\w)?({'|'.join(secrets)})$"
    return [re.sub(pattern, r"\1***", word) for word in words] if secrets else words
