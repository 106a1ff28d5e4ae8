"""Runs a script's `main` inside the test's own process, which is much cheaper than a job. One rank only."""

import importlib
import sys

import pytest
import torch

import distributed as dist
from errors import UserError
from support.jobs import ENV, Result, _words


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """`run("sample", flags...)` works like `jobs.run("sample.py", flags...)`, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)

    def join(args):
        return torch.device("cpu"), args.workers or 0

    def run(script, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [f"{script}.py", *_words(arguments)])
        monkeypatch.setattr(importlib.import_module(script), "join", join, raising=False)
        try:
            importlib.import_module(script).main.__wrapped__()
        except (UserError, dist.CheckpointError) as error:
            return Result([1], f"{capsys.readouterr().out}error: {error}")
        return Result([0], capsys.readouterr().out)

    return run
