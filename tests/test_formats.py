"""Files that a release wrote must open, whole, in every later one. Add to tests/formats; never change it."""

import shutil

import numpy as np
import pytest
import torch
from jobs import ROOT, log_rows
from PIL import Image

from checkpoints import build_generator, build_prior, build_vqvae, open_checkpoint
from dataset import Codes, Pictures

V1 = ROOT / "tests/formats"


def test_lmdbs():
    images, codes = Pictures(V1 / "pictures", (8, 8), labels=True), Codes(V1 / "codes", labels=True)
    for data in (images, codes):
        assert [(data.name(n), data[n][-1].item()) for n in range(len(data))] == [("blue/0.png", 0), ("red/0.png", 1)]
        assert data.classes == ["blue", "red"]
    assert images[1][0][:, 0, 0].tolist() == [255, 0, 0]
    top, bottom = build_vqvae(open_checkpoint(V1 / "vqvae/checkpoint/000002.pt")).encode(images[1][0][None] / 127.5 - 1)
    assert torch.equal(codes[1][0], top[0]) and torch.equal(codes[1][1], bottom[0])


@pytest.mark.parametrize(("kind", "data"), [("vqvae", "pictures"), ("pixelsnail", "codes"), ("gan", "pictures")])
def test_run_folders_resume(jobs, kind, data):
    run = shutil.copytree(V1 / kind, jobs.cwd / "run")
    text = jobs.run(f"train_{kind}.py", V1 / data, "--out run --iter 3").ok().text
    assert "afresh" not in text and "no longer used" not in text
    assert [row["step"] for row in log_rows(run)] == [2, 3]
    build = {"vqvae": build_vqvae, "pixelsnail": build_prior, "gan": build_generator}[kind]
    before, after = (build(open_checkpoint(run / f"checkpoint/00000{step}.pt")).parameters() for step in (2, 3))
    assert 0 < max((old - new).abs().max() for old, new in zip(before, after)) < 0.02


def test_a_snapshot_gives_the_image_that_it_gave(jobs):
    jobs.run("sample.py", "--ckpt", V1 / "gan/snapshot/000002.pt", "--seeds 0-3 out.png").ok()
    now, then = (np.asarray(Image.open(path), int) for path in (jobs.cwd / "out.png", V1 / "gan.png"))
    assert np.abs(now - then).max() <= 1
