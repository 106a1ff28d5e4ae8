"""`model.load`, `--state`, and what it takes to add a kind of model."""

import json

import numpy as np
import pytest
import torch
from support.gan import assert_within_a_level, sample
from support.gan import train as train_gan
from support.jobs import ROOT
from support.stored import FILES
from support.vqvae import train

import media
from dataset import Pictures
from metrics import Scorer
from model import load
from model.tokenizer import tokenizer_id
from sources.codes import Codes

GREYS = """
    from dataclasses import dataclass
    import torch
    import torch.nn.functional as F
    from model import KINDS, Kind, Tokenizer

    @dataclass
    class Config:
        size: tuple
        channels: int

    class Greys(Tokenizer):
        n_embed = 256

        def __init__(self, config):
            super().__init__()
            self.config, self.gain = config, torch.nn.Parameter(torch.ones(()))

        def to_codes(self, x):
            return {"grey": (F.avg_pool2d(x, 2).mean(1) * 127.5 + 128).long()}

        def from_codes(self, codes):
            grey = codes["grey"][:, None].expand(-1, 3, -1, -1) / 127.5 - 1
            return self.gain * F.interpolate(grey, scale_factor=2)

    class Flat(torch.nn.Linear):
        def generate(self, seeds, labels):
            return {"grey": torch.tensor(list(seeds))[:, None, None].expand(-1, 4, 4)}

    KINDS["greys"] = Kind(Config, Greys)
    KINDS["flat"] = Kind(dict, lambda config: Flat(1, 1))
"""


def save(path, kind, architecture, state, **more):
    header = {"format": 1, "kind": kind, "step": 1, "flags": {}, "architecture": architecture}
    torch.save(header | {"state": {"model": state}, **more}, path)


def scores(result):
    return json.loads(result.ok().text.splitlines()[-1])


def test_a_class_and_a_row_make_a_tokenizer_and_a_generator_of_its_codes(jobs):
    for name, grey in (("dark", 40), ("light", 200)):
        media.save_image(torch.full((3, 8, 8), grey / 127.5 - 1), jobs.cwd / f"data/{name}/0.png")
    save(jobs.cwd / "greys.pt", "greys", {"size": (8, 8), "channels": 3}, {"gain": torch.ones(())})
    jobs.run("sample.py", "--ckpt greys.pt --input data out").refused("greys model", "model/kinds.py", "--kinds")
    kinds = ["--kinds", jobs.script(GREYS, "greys.py")]

    jobs.run("extract_code.py", kinds, "--ckpt greys.pt --name codes --npy arrays data", ranks=2).ok()
    codes = Codes(jobs.cwd / "codes", labels=True)
    assert (codes.grids, codes.classes) == ({"grey": (4, 4)}, ["dark", "light"])
    assert [(grid["grey"].unique().tolist(), int(label)) for grid, label in codes] == [([40], 0), ([200], 1)]
    for source in ("--input data", "--codes codes", "--codes arrays"):
        assert sample(jobs, "greys.pt", kinds, source).flatten(1).unique(dim=1).tolist() == [[40], [200]]
    found = scores(jobs.run("evaluate.py", kinds, "--ckpt greys.pt --features none data"))
    assert found["psnr"] > 90 and found["code_use"] == 2 / 256

    text = jobs.run("train_transformer.py", "codes", "--dry_run").ok().text
    assert "No images will be written" in text and "--kinds" in text

    save(
        jobs.cwd / "flat.pt",
        "flat",
        {},
        torch.nn.Linear(1, 1).state_dict(),
        data={"tokenizer": {"id": codes.spec.tokenizer, "path": "greys.pt"}},
    )
    assert sample(jobs, "flat.pt", kinds, "--seeds 7,9").flatten(1).unique(dim=1).tolist() == [[7], [9]]
    assert scores(jobs.run("evaluate.py", kinds, "--ckpt flat.pt --features none --n_sample 9 data"))["fd_pixels"] > 0
    jobs.run("sample.py", kinds, "--ckpt flat.pt --temp 2 no.png").refused("--temp does not apply")


@pytest.mark.parametrize(("name", "prefix"), [("ema", ""), ("model_ema", ""), ("averaged", "module.")])
def test_an_added_average_is_used_and_named_and_codes_keep_the_weights_that_made_them(jobs, run, name, prefix):
    file = torch.load(plain := train(jobs, "run", "--iter 1"))
    run("extract_code", "--ckpt", plain, "--name codes", ROOT / "tests/formats/gan.png").ok()
    file["state"][name] = {prefix + key: x * 0.5 for key, x in file["state"]["model"].items()}
    file["state"][name] |= {"n_averaged": torch.tensor(1)} if prefix else {}
    torch.save(file, jobs.cwd / "both.pt")
    assert tokenizer_id(load(jobs.cwd / "both.pt")) != tokenizer_id(load(jobs.cwd / "both.pt", "model"))

    flags = ["demo", "--features none --n_real 4 --ckpt"]
    averaged, live = (jobs.run("evaluate.py", flags, "both.pt", state) for state in ([], "--state model"))
    assert f"Using the weights `{name}`" in averaged.text and scores(averaged)["settings"]["state"] == name
    assert scores(averaged)["psnr"] != scores(live)["psnr"] == scores(jobs.run("evaluate.py", flags, plain))["psnr"]
    jobs.run("evaluate.py", flags, "both.pt", "--state optimizer").refused("`optimizer`", f"{name} and model")
    assert torch.equal(*(sample(jobs, path, "--codes codes") for path in (plain, "both.pt")))


def test_load_gives_the_images_of_sample_py_with_truncation_by_class(jobs):
    path = train_gan(jobs, "run", "--iter 2 --cond --lr 0.1")
    for state in (None, "g"):
        g, images = load(path, state), sample(jobs, path, "--seeds 0-3 --trunc 0.5", ["--state", state] * bool(state))
        assert_within_a_level(images, g.generate(range(4), truncation=0.5))
        z = torch.from_numpy(np.concatenate([np.random.RandomState(seed).randn(1, 8) for seed in range(4)]))
        assert_within_a_level(images, g(z, torch.arange(4) % 3, truncation=0.5, noise="stored"))


def test_load_opens_upstreams_files(shared):
    folder = shared / "upstream"
    expected = torch.load(folder / "stylegan2_nvlabs/uncond.expected.pt")
    images = load(folder / "stylegan2_nvlabs/uncond.pkl").generate(expected["seeds"].tolist(), truncation=0.7)
    torch.testing.assert_close(images, expected["image_trunc"], atol=1e-4, rtol=0)
    expected, vqvae = torch.load(folder / "vqvae/vqvae.expected.pt"), load(folder / "vqvae/vqvae.pt", size=(32, 32))
    torch.testing.assert_close(
        vqvae.from_codes(vqvae.to_codes(expected["input"])), expected["recon"], atol=1e-4, rtol=0
    )
    assert vqvae.grids == {"top": (4, 4), "bottom": (8, 8)}
    assert load(folder / "pixelsnail/pixelsnail_top.pt").config.grid == (4, 4)
    assert load(folder / "stylegan2_rosinality/000005.pt").config.latent == 48


def test_load_refuses_damaged_files_and_files_with_code(tmp_path):
    whole = bytearray(FILES["vqvae"].read_bytes())
    (tmp_path / "short.pt").write_bytes(whole[:500])
    whole[len(whole) // 8] ^= 1
    (tmp_path / "flipped.pt").write_bytes(whole)
    torch.save({"format": 1, "kind": "gan", "state": print}, tmp_path / "code.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=path.name):
            load(path)


@pytest.mark.parametrize("kind", ["vqvae", "magvit"])
def test_an_image_is_a_clip_of_one_frame(kind):
    tokenizer = load(FILES[kind])
    clip = torch.rand(2, 3, 3, *tokenizer.config.size, generator=torch.Generator().manual_seed(0))
    of_clip, of_image = tokenizer.to_codes(clip), tokenizer.to_codes(clip[:, :, 0])
    assert {level: x.shape[1:] for level, x in of_image.items()} == tokenizer.grids
    assert all(torch.equal(x, of_clip[level][:, 0]) and x.max() < tokenizer.n_embed for level, x in of_image.items())
    torch.testing.assert_close(tokenizer.from_codes(of_image), tokenizer.from_codes(of_clip)[:, :, 0])


def test_scoring_needs_no_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path))
    data = Pictures(ROOT / "tests/formats/pictures", (8, 8))
    assert Scorer(data=data).tokenizer(load(FILES["vqvae"]))["psnr"] > 0
    assert Scorer(data=data, generative=True).generator(load(FILES["vqvae"].parents[2] / "gan/snapshot/000002.pt"))
