"""Weights-only .safetensors files, and the path from a published tokenizer to one."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support.jobs import ROOT
from support.published import close, expected

import media
import model
from cli.model_flags import open_models
from errors import UserError
from model.importers import read
from model.stylegan2 import Generator
from model.stylegan2_config import GANConfig

STORED, CPU = ROOT / "tests/formats", torch.device("cpu")


def header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()["lockstep"]


@pytest.mark.parametrize("name", ["gan/checkpoint/000002.pt", "vqvae/checkpoint/000002.pt", "magvit.pt"])
def test_any_kind_comes_back_with_nothing_private(convert, name):
    file = torch.load(STORED / name)
    file["flags"] |= {"hf_token": "private", "perceptual": "/private/vgg.pt"}
    file["data"]["path"] = "/private/data"
    torch.save(file, "private.pt")
    convert("private.pt", "a.safetensors")
    before, after = model.load("private.pt"), model.load("a.safetensors")
    assert before.config == after.config and "private" not in header("a.safetensors")
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert os.stat("a.safetensors").st_mode == os.stat("private.pt").st_mode
    assert list(read("a.safetensors").spec.classes) == file["data"]["classes"]
    with pytest.raises(UserError, match="input"):
        convert("a.safetensors", "a.safetensors", "--overwrite")


def test_label_vectors_stay_behind_and_one_must_then_be_given(convert):
    file = torch.load(STORED / "gan/checkpoint/000002.pt")
    file["architecture"]["n_class"], label = 2, [0.625, 4.0]
    file["state"] = {"g_ema": Generator(GANConfig(**file["architecture"])).state_dict()}
    file["data"]["vectors"] = [label]
    torch.save(file, "a.pt")
    convert("a.pt", "a.safetensors")
    assert "0.625" not in header("a.safetensors")
    before, after = model.load("a.pt"), model.load("a.safetensors")
    assert torch.equal(after.generate([3], [label], 0.5), before.generate([3], [label], 0.5))
    with pytest.raises(ValueError, match="--label"):
        after.generate([3])


def test_a_prior_takes_its_vqvae_along(convert):
    vqvae = STORED / "vqvae/checkpoint/000002.pt"
    convert(STORED / "pixelsnail/checkpoint/000002.pt", "a.safetensors", "--tokenizer", vqvae)
    convert("a.safetensors", "b.safetensors")
    held = read("b.safetensors").tokenizer.state["model"]
    torch.testing.assert_close(held, dict(model.load(vqvae).state_dict()), rtol=0, atol=0)


def test_the_stored_file_of_this_format_opens():
    shared = open_models({"ckpt": str(STORED / "transformer.safetensors")}, CPU)
    assert shared.generate([0], shared.default_labels([0])).isfinite().all() and shared.tokenizer


def test_llamagens_gpt_is_sampled_shared_and_fine_tuned(jobs, shared, convert, write_images):
    published = shared / "upstream/published"
    gpt, vq = published / "llamagen_gpt/c2i.pt", published / "llamagen_vq/vq_c2i.pt"
    golden = expected(published, "llamagen_gpt")
    with pytest.raises(UserError, match="--tokenizer"):
        convert(gpt, "gpt.safetensors", "--config", "grids=8")
    convert(gpt, "gpt.safetensors", "--tokenizer", vq, "--config", "grids=8")
    both = open_models({"ckpt": "gpt.safetensors"}, CPU)
    close(both.generate(range(3), golden["greedy_labels"], temperature=0, guidance=2), golden["guided_pictures"])
    assert both.tokenizer.network.config.size == (32, 32) and both.pixels.crop == "adm"

    write_images("images", ["a/0.png", "b/0.png"], (32, 32))
    jobs.run("extract_code.py", "images", "--name codes --ckpt", vq).ok()
    flags = "--iter 1 --batch 2 --lr 1e-12 --sample_every 0 --out run --finetune"
    jobs.run("train_transformer.py", "codes", flags, gpt).ok()
    tuned, start = (model.load(path, grids=8).state_dict() for path in ("run/checkpoint/000001.pt", gpt))
    assert len(tuned.pop("label.weight")) == 3
    torch.testing.assert_close(tuned, {key: start[key] for key in tuned})


def test_the_manuals_five_commands(jobs, shared, write_images):
    write_images("images", [f"{name}/{n}.png" for name in ("cat", "dog") for n in range(2)], (16, 16))
    tokenizer = shutil.copy(shared / "upstream/published/llamagen_vq/vq_c2i.pt", jobs.cwd)
    last = "run/checkpoint/000002.pt"
    jobs.run("extract_code.py", "images/", "--name codes --ckpt", tokenizer).ok()
    jobs.run("train_transformer.py", "codes", "--cfg small --cond --out run --iter 2 --batch 2 --depth 1").ok()
    jobs.run("sample.py", "--ckpt", last, "--guidance 2 --n_sample 2 samples.png").ok()
    jobs.run("sample.py", "--ckpt", last, "--guidance 2 --n_sample 3 samples.npz").ok()
    jobs.run("convert_weight.py", last, "model.safetensors").ok()
    assert np.load(jobs.cwd / "samples.npz")["arr_0"].shape == (3, 16, 16, 3)
    text = header(jobs.cwd / "model.safetensors")
    assert json.loads(text)["spec"]["classes"] == ["cat", "dog"] and "/" not in text and "vq_c2i" not in text

    for name in ("run", "codes"):
        shutil.rmtree(jobs.cwd / name)
    (jobs.cwd / "vq_c2i.pt").unlink()
    jobs.run("sample.py", "--ckpt model.safetensors --guidance 2 --n_sample 2 again.png").ok()
    first, again = (media.decode((jobs.cwd / name).read_bytes()) for name in ("samples.png", "again.png"))
    assert first.tobytes() == again.tobytes()


def test_a_kl_model_reconstructs_and_is_scored_and_gives_latents(jobs, shared, write_images):
    write_images(names=2, size=(32, 32))
    vae = ["--ckpt", shared / "upstream/published/diffusers_kl"]
    jobs.run("sample.py", vae, "--input data out.png").ok()
    scores = jobs.run("evaluate.py", vae, "data", "--features none --perceptual none").ok().text
    assert json.loads(scores.splitlines()[-1])["settings"]["crop"] == "adm" and "psnr" in scores
    assert "code 8x8, latents" in jobs.run("extract_code.py", "data", vae, "--name codes").ok().text
