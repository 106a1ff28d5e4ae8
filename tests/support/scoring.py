"""Runs evaluate.py for the tests, in this process or on several ranks, with a small network named `small`."""

import contextlib
import io
import json
import math
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import evaluate
from metrics import networks
from metrics.features import Distance, Features

CPU = torch.device("cpu")


class Small(Features):
    """Stands in for timm, whose import takes longer than these tests, and for its weights."""

    name, resize = "small", "none"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(3, 6, 3)

    def forward(self, images):
        rows = self.conv(images.expand(-1, 3, -1, -1)).relu().mean((2, 3))
        return rows, 10 * rows


class SmallStages(Small):
    def forward(self, images):
        return [self.conv(images)]


@contextlib.contextmanager
def small_networks():
    """It also lets a job resume what pytest's own process, which has other files loaded, has begun."""
    small = {"_timm_features": lambda _: Small(), "_timm_distance": lambda _: Distance("small", SmallStages())}
    with patch.multiple(networks, **small), patch("cli.outputs.SourceFiles", lambda: SimpleNamespace(paths={})):
        yield


class Payload:
    def __reduce__(self):
        return print, ("it ran",)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCKSTEP_CACHE", ".cache")
    monkeypatch.setenv("TORCH_HOME", ".torch")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def words(arguments):
    for argument in arguments:
        if isinstance(argument, list):
            yield from words(argument)
        else:
            yield from argument.split() if isinstance(argument, str) else [str(argument)]


def score(*arguments):
    """The scores, their settings and what was printed, from this process."""
    (parser, option_flags), text = evaluate.make_parser(), io.StringIO()
    with patch.object(sys, "argv", ["evaluate.py", *words(arguments)]), small_networks():
        args = parser.parse_intermixed_args()
        args.device, args.workers = CPU, 0
        with contextlib.redirect_stdout(text):
            ((scores, settings),) = evaluate.evaluate(parser, args, option_flags)
    return scores, json.loads(json.dumps(settings)), text.getvalue()


def run(jobs, script, *arguments, ranks=1):
    """One of our scripts, as a job."""
    return jobs.run(Path(__file__), script, *words(arguments), "--workers 0", ranks=ranks)


def score_as_job(jobs, *arguments, ranks=1):
    text = run(jobs, "evaluate", *arguments, ranks=ranks).ok().text
    scores = json.loads(text.splitlines()[-1])
    return scores, scores.pop("settings"), text


def on_one_and_three_ranks(jobs, *arguments, batch=4):
    one, settings, _ = score(*arguments, "--batch 7")
    shutil.rmtree(".cache", ignore_errors=True)
    three, same_settings, text = score_as_job(jobs, *arguments, "--batch", batch, ranks=3)
    assert three == {name: None if math.isnan(x) else pytest.approx(x, rel=1e-4, abs=1e-7) for name, x in one.items()}
    assert settings == same_settings
    return three, settings, text


if __name__ == "__main__":
    sys.argv.pop(0)
    with small_networks():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def write_dinov2(folder):
    """A tiny DINOv2 with random weights, as the hub stores one."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4, "image_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.2] * 3}))
    return folder
