"""Errors that are shown to the user as one message, without a traceback."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TypeVar

_Path = TypeVar("_Path")


class UserError(Exception):
    """Its message names the flag or file, the cause and the fix."""


class UnreadableError(UserError):
    """Raise this from a dataset. Training then reports the sample and takes another."""


class WorkerDiedError(RuntimeError):
    """A loader worker was killed."""


@contextmanager
def as_user_error(subject: object = None) -> Iterator[None]:
    """Turn a ValueError, which is how `model/` rejects input, into a UserError about `subject`.

    With no subject, a SettingError names the flag of its setting.
    """
    try:
        yield
    except ValueError as error:
        if subject:
            raise UserError(f"{subject}: {error}") from error
        raise UserError(f"--{error}" if hasattr(error, "setting") else str(error)) from error


@contextmanager
def as_write_error(path: _Path) -> Iterator[_Path]:
    try:
        yield path
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the package {package}. Install it with: pip install {package}"
        ) from error
