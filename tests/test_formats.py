"""Files that a release wrote must open, whole, in every later one. Add to tests/formats; never change it.

Its top level is from commit 15fae97, but for transformer.pt. That file and the folder 010fa17 are from that commit.
The folder 0.2.0 and transformer.safetensors are from that version, and the folder 687e09e from its release.
The folder 0.3.0 is from that version.
"""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support.jobs import ROOT, log_rows

from cli.models import open_checkpoint
from dataset import Pictures
from model import load
from model.migrate import FORMAT
from sources.codes import Codes

STORED = ROOT / "tests/formats"


def test_lmdbs():
    images, codes = Pictures(STORED / "pictures", (8, 8), labels=True), Codes(STORED / "codes", labels=True)
    for data in (images, codes):
        assert [(data.name(n), data[n][-1].item()) for n in range(len(data))] == [("blue/0.png", 0), ("red/0.png", 1)]
        assert data.classes == ["blue", "red"]
    assert images[1][0][:, 0, 0].tolist() == [255, 0, 0]
    top, bottom = load(STORED / "vqvae/checkpoint/000002.pt").encode(images[1][0][None] / 127.5 - 1)
    assert torch.equal(codes[1].input["top"], top[0]) and torch.equal(codes[1].input["bottom"], bottom[0])


def test_windows_of_codes_and_their_arrays():
    windows, arrays = (Codes(STORED / "010fa17" / name) for name in ("windows", "arrays"))
    assert len(windows) == len(arrays) == 2 and windows.grids == arrays.grids == {"tokens": (2, 2, 2)}
    assert all(torch.equal(windows[n].input["tokens"], arrays[n].input["tokens"]) for n in range(2))


@pytest.mark.parametrize(
    ("folder", "data", "sched"),
    [
        ("vqvae", STORED / "pictures", "none"),
        ("pixelsnail", STORED / "codes", "none"),
        ("gan", STORED / "pictures", "none"),
        ("0.2.0/vqvae", STORED / "pictures", "none"),
        ("010fa17/vqvae", STORED / "pictures", "none"),
        ("010fa17/gan", STORED / "pictures", "late_linear"),
        ("0.3.0/diffusion", STORED / "0.3.0/latents", "none"),
        ("010fa17/magvit", "demo", "linear"),
        ("010fa17/transformer", STORED / "010fa17/windows", "cosine"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_run_folders_resume_with_their_own_recipe(jobs, folder, data, sched):
    run = shutil.copytree(STORED / folder, jobs.cwd / "run")
    shutil.copytree(STORED / "pictures", jobs.cwd / "pictures")  # one run's --val
    text = jobs.run(f"train_{(STORED / folder).name}.py", data, "--out run --iter 3").ok().text
    assert not any(words in text for words in ("afresh", "no longer used", "replaces")), text
    assert text.count(" changes from ") == 1 and [row["step"] for row in log_rows(run)] == [2, 3], text
    assert torch.load(run / "checkpoint/000003.pt")["flags"]["sched"] == sched
    before, after = (load(run / f"checkpoint/00000{step}.pt").parameters() for step in (2, 3))
    assert 0 < max((old - new).abs().max() for old, new in zip(before, after)) < 0.05


def test_codes_with_views_and_their_tokenizers_copy_decode(jobs):
    jobs.run("sample.py", "--codes", STORED / "0.2.0/codes", "out").ok()
    assert len(list(jobs.cwd.glob("out/*.png"))) == 4


def test_a_magvit_checkpoint_resumes_with_its_discriminator(jobs):
    jobs.run("train_magvit.py", "demo", "--ckpt", STORED / "magvit.pt", "--iter 4 --out run").ok()
    assert log_rows(jobs.cwd / "run")[-1]["gan_weight"] > 0


def test_a_run_with_the_first_kind_of_fingerprint_resumes_on_its_length(jobs, write_images):
    shutil.copytree(STORED / "vqvae", jobs.cwd / "run")
    jobs.run("train_vqvae.py", write_images("three", 3), "--out run --iter 3").refused("other data")
    jobs.run("train_vqvae.py", write_images("two", 2), "--out run --iter 3").ok()
    jobs.run("train_vqvae.py", write_images("other", 2, seed=1), "--out run --iter 4").refused("other data")


def test_every_stored_checkpoint_opens_in_the_present_format_and_one_is_in_it():
    paths = list(STORED.rglob("*.pt"))
    assert {open_checkpoint(path).as_dict()["format"] for path in paths} == {FORMAT}
    assert {torch.load(path)["format"] for path in paths} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [("gan/snapshot/000002.pt", [], "gan.png"), ("0.3.0/diffusion", ["--guidance 2"], "0.3.0/diffusion.png")],
)
def test_a_generator_gives_the_image_that_it_gave(jobs, model, flags, expected):
    jobs.run("sample.py", "--ckpt", STORED / model, flags, "--seeds 0-3 out.png").ok()
    now, then = (np.asarray(Image.open(path), int) for path in (jobs.cwd / "out.png", STORED / expected))
    assert np.abs(now - then).max() <= 1


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("vqgan", ["--input images"], "vqgan.png"),
        ("transformer", ["--seeds 0-3 --guidance 2 --prompt", "a red circle"], "text.png"),
        ("text.safetensors", ["--seeds 0-3 --guidance 2 --prompt", "a red circle"], "text.png"),
    ],
)
def test_a_vqgan_and_a_text_model_give_the_images_that_they_gave(run, tmp_path, model, flags, expected):
    shutil.copytree(STORED / "687e09e", tmp_path, dirs_exist_ok=True)
    run("sample", "--ckpt", model, flags, "out.png").ok()
    now, then = (np.asarray(Image.open(tmp_path / name), int) for name in ("out.png", expected))
    assert np.abs(now - then).max() <= 1


@pytest.mark.parametrize(("kind", "data"), [("vqgan", "images"), ("transformer", "codes")])
def test_a_vqgan_and_a_text_model_resume(jobs, kind, data):
    shutil.copytree(STORED / "687e09e", jobs.cwd, dirs_exist_ok=True)
    text = jobs.run(f"train_{kind}.py", data, "--iter 3 --out", kind).ok().text
    assert text.count(" changes from ") == 1 and "afresh" not in text
    assert [row["step"] for row in log_rows(jobs.cwd / kind)] == [2, 3]
