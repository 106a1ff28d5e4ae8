"""Recognises tokens, keys and passwords among a script's flags, so that they are never stored."""

import re

_NAME = re.compile(r"(^|[_-])(token|(api|access)?key|secret|passw(or)?d|credentials?|auth)$", re.I)
_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30}|\bsk-[\w-]{20}|://[^/\s]*:[^/\s]*@")


def is_secret(name: str, value: object) -> bool:
    """By the flag's name, such as `hf_token`, or by a value that is a well-known kind of token."""
    if isinstance(value, list | tuple):
        return any(is_secret(name, item) for item in value)
    return isinstance(value, str) and bool(value and (_NAME.search(name) or _VALUE.search(value)))


def redacted(argv: list[str]) -> list[str]:
    """A command line with `***` in place of each secret."""
    words = []
    for before, word in zip(["", *argv], argv):
        if word.startswith("--"):
            flag, _, value = word.partition("=")
            words.append(f"{flag}=***" if is_secret(flag, value) else word)
        else:
            words.append(
                "***" if is_secret(before if before.startswith("--") else "", word) else word
            )
    return words
