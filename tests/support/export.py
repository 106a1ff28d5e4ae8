"""Running convert_weight.py."""

import sys

import pytest

import convert_weight


@pytest.fixture
def convert(monkeypatch, tmp_path, capsys):
    """Runs convert_weight.py in this process and in `tmp_path`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", [convert_weight.__file__, *map(str, words)])
        convert_weight.main.__wrapped__()
        return capsys.readouterr().out

    return run
