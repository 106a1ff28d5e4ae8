"""A researcher's own model works with every script, with no edit outside its file."""

import json
import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from support.jobs import ROOT, assert_same_bits
from support.stored import FILES

from model import load

EXAMPLE = ROOT / "examples/train_vae.py"
KINDS = """
    import torch
    from model import KINDS, Kind

    class Tiny(torch.nn.Linear):
        def __init__(self, config):
            super().__init__(1, 1)

    class Codes(Tiny):
        def generate(self, seeds, labels, solver="euler", fast=False):
            code = torch.tensor([seed + (solver == "heun") + 2 * fast for seed in seeds])[:, None, None]
            return {"top": code.expand(-1, 1, 1), "bottom": code.expand(-1, 2, 2)}

    class Painter(Tiny):
        def generate(self, seeds, labels, prompt=None, size=(4, 4)):
            return torch.tensor([len(x) / 10 for x in prompt])[:, None, None, None].expand(-1, 1, *size)

    class Negative(Tiny):
        def generate(self, seeds, labels, input):
            return -input

    for network in (Codes, Painter, Negative):
        KINDS[network.__name__.lower()] = Kind(dict, network)
"""


def pixels(path):
    return np.asarray(Image.open(path), int)


@pytest.fixture
def own(jobs):
    """`own(kind)` writes a checkpoint, and returns the flags that open it."""

    def write(kind):
        spec = {"size": (8, 8), "channels": 3} if kind == "negative" else {}
        state = {"model": torch.nn.Linear(1, 1).state_dict()}
        torch.save({"format": 3, "kind": kind, "architecture": {}, "spec": spec, "state": state}, jobs.cwd / "own.pt")
        return ["--kinds", jobs.script(KINDS, "own.py"), "--ckpt own.pt"]

    return write


def test_the_example_trains_samples_is_scored_and_is_exported(jobs):
    flags = "--cond --deterministic --batch 8 --iter 4"
    text = jobs.run("__main__.py", EXAMPLE, "demo", flags, "--out one").ok().text
    jobs.run("__main__.py", EXAMPLE, "demo", flags, "--out two", ranks=2).ok()
    assert_same_bits(*jobs.cwd.glob("*/checkpoint/000004.pt"))
    assert torch.load(jobs.cwd / "one/checkpoint/000004.pt")["architecture"]["num_classes"] == 3
    _, script, *arguments = shlex.split(text.splitlines()[-1])
    jobs.run(script, arguments).ok()
    assert Image.open(jobs.cwd / "out.png").size == (64, 64)

    kinds = ["--kinds", EXAMPLE]
    jobs.run("convert_weight.py", kinds, "one", "vae.safetensors").ok()
    commands = {
        "folder": "--ckpt one --label square",
        "export": "--ckpt vae.safetensors --label square",
        "bf16": "--ckpt one --label square --amp bf16",
        "other": "--ckpt one --label circle",
        "limited": "--ckpt one --label square --z_limit 0.1",
    }
    texts = {name: jobs.run("sample.py", kinds, x, f"{name}.png").ok().text for name, x in commands.items()}
    assert "its newest checkpoint is one/checkpoint/000004.pt" in texts["folder"]
    change = {name: np.abs(pixels(jobs.cwd / f"{name}.png") - pixels(jobs.cwd / "folder.png")).max() for name in texts}
    assert change["export"] == 0 < change["bf16"] < 4 < min(change["other"], change["limited"])

    scored = jobs.run("evaluate.py", kinds, "--ckpt one demo --features none --n_sample 9 --z_limit 2").ok().text
    scores = json.loads(scored.splitlines()[-1])
    assert scores["fd_pixels"] > 0 and scores["settings"]["z_limit"] == 2


def test_each_keyword_is_a_flag_and_codes_are_decoded_and_exported_with_their_tokenizer(jobs, own):
    model, tokenizer = own("codes"), ["--tokenizer", FILES["vqvae"]]
    jobs.run("sample.py", model, "no.png").refused("--tokenizer")
    jobs.run("sample.py", model, tokenizer, "--seeds 0 --solver heun --fast a.png").ok()
    jobs.run("convert_weight.py", model[:2], tokenizer, "own.pt", "own.safetensors").ok()
    jobs.run("sample.py", model[:2], "--ckpt own.safetensors --seeds 3 b.png").ok()
    wanted = load(FILES["vqvae"]).from_codes({"top": torch.full((1, 1, 1), 3), "bottom": torch.full((1, 2, 2), 3)})
    for name in ("a.png", "b.png"):
        assert np.abs(pixels(jobs.cwd / name) - (wanted[0].permute(1, 2, 0).numpy() + 1) * 127.5).max() <= 1


def test_a_kind_takes_text_another_size_or_an_input(jobs, own, write_images):
    jobs.run("sample.py", own("painter"), "--prompt 12345 --size 2x6 --seeds 0 text.png").ok()
    assert pixels(jobs.cwd / "text.png").tolist() == [[191] * 6] * 2
    data = write_images(names=1, size=(8, 8))
    jobs.run("sample.py", own("negative"), "--input data negative.png").ok()
    assert (pixels(jobs.cwd / "negative.png") + pixels(data / "0.png") == 255).all()


def test_a_second_checkpoint_is_refused_and_for_other_flags_the_last_wins(run, tmp_path):
    run("sample", "--ckpt", FILES["vqvae"], "--ckpt", FILES["gan"], "no.png").refused("--ckpt", "twice")
    run("sample", "--ckpt", FILES["gan"], "--seeds 1 --seeds 2 out").ok()
    assert [path.name for path in tmp_path.glob("out/*")] == ["seed000002.png"]
