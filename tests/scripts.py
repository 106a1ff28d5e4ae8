"""Runs a script's `main` inside the test's own process, which is much cheaper than a job. One rank only."""

import importlib
import sys

import pytest
import torch
from jobs import ENV, Result, _words

import distributed as dist
import training
from errors import UserError


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """`run("sample", flags...)` works like `jobs.run("sample.py", flags...)`, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)

    def join(args):
        args.workers = args.workers or 0
        return torch.device("cpu")

    def run(script, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [f"{script}.py", *_words(arguments)])
        try:
            importlib.import_module(script).main.__wrapped__()
        except (UserError, dist.CheckpointError) as error:
            return Result([1], f"{capsys.readouterr().out}error: {error}")
        return Result([0], capsys.readouterr().out)

    monkeypatch.setattr(training, "join", join)
    return run
