"""Scores that can be compared: with ADM's evaluator, between models and routes, and across a stop."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.distance import cdist
from support.jobs import ROOT
from support.scoring import Small, isolated, run, score, score_as_job  # noqa: F401

import media
from dataset import Pictures
from errors import UserError
from metrics import networks
from metrics.features import Distance, Features, InceptionFeatures
from model import load

FORMATS = ROOT / "tests/formats"
VQVAE, GAN = (FORMATS / name for name in ("vqvae/checkpoint/000002.pt", "gan/checkpoint/000002.pt"))


def demo(start, stop, size=16):
    data = Pictures("demo", (size, size))
    return torch.stack([data[n][0] for n in range(start, stop)]).permute(0, 2, 3, 1).numpy()


class Pooling(torch.nn.Module):
    """Stands in for Inception, with 12 features."""

    def forward(self, images):
        rows = torch.nn.functional.adaptive_avg_pool2d(images / 16, 2).flatten(1)
        return rows, rows


def test_adms_reference_batch_gives_fid_by_its_statistics_and_precision_and_recall_by_its_images(monkeypatch):
    monkeypatch.setattr("metrics.reference._ARRAYS", {"moments": ("mu", "sigma", 12)})
    monkeypatch.setattr(InceptionFeatures, "extract", Features.extract)  # this stand-in has no spatial features
    monkeypatch.setattr(networks, "_inception", lambda _: InceptionFeatures("inception", Pooling()))
    whole, samples = demo(0, 300), demo(300, 400, size=8) // 8 * 7
    real, fake = (Pooling()(torch.from_numpy(x).permute(0, 3, 1, 2))[0].double().numpy() for x in (whole, samples))
    statistics = {"mu": real.mean(0), "sigma": np.cov(real, rowvar=False)}
    np.savez("reference.npz", whole[:60], **statistics), np.savez("samples.npz", samples)
    scores, settings, _ = score("reference.npz samples.npz")

    a, b = (np.cov(x, rowvar=False) for x in (real, fake))
    fid = np.square(real.mean(0) - fake.mean(0)).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert scores["fid"] == pytest.approx(fid, rel=1e-5) and "reference_statistics" in settings
    for name, points, centres in (("precision", fake, real[:60]), ("recall", real[:60], fake)):
        radii = np.sort(cdist(centres, centres), 1)[:, 3]
        assert 0 < scores[f"{name}_inception"] == (cdist(points, centres) <= radii).any(1).mean() < 1
    assert (settings["n_real"], settings["n_sample"]) == (60, 100)

    scores, settings, text = score("reference.npz samples.npz --features small")
    assert scores["fd_small"] > 0 and "reference_statistics" not in settings and "its images are used" in text

    np.savez("statistics.npz", **statistics)
    scores, _, _ = score("statistics.npz samples.npz")
    assert scores["fid"] == pytest.approx(fid, rel=1e-5) and math.isnan(scores["recall_inception"])
    with pytest.raises(UserError, match="only Inception statistics"):
        score("statistics.npz samples.npz --features small")
    np.savez("statistics.npz", mu=np.zeros(64), sigma=np.eye(64))
    with pytest.raises(UserError, match="not statistics of Inception"):
        score("statistics.npz samples.npz")


def test_a_generator_scores_as_the_npz_of_its_samples(jobs):
    jobs.run("sample.py", "--ckpt", GAN, "--n_sample 24 --noise random samples.npz").ok()
    np.savez("real.npz", demo(0, 30))
    direct, _, _ = score("--ckpt", GAN, "real.npz --n_sample 24 --features small --perceptual none")
    assert score("real.npz samples.npz --features small")[0] == pytest.approx(direct, rel=1e-3)


def edited(path, name, **flags):
    file = torch.load(path)
    torch.save(file | {"flags": file["flags"] | flags}, name)
    return name


@pytest.mark.parametrize("crop", ["center", "adm", "pad"])
def test_a_tokenizer_has_one_score_by_any_route_and_whatever_its_training_filter(jobs, write_images, crop):
    write_images("real", ["a.png", "b.png", "c.png", "d.png"], size=(37, 50))
    plain, other = edited(VQVAE, "plain.pt", crop=crop), edited(VQVAE, "other.pt", crop=crop, resample="nearest")
    direct, settings, _ = score("--ckpt", plain, "real --features small")
    assert score("--ckpt", other, "real --features small")[0] == direct and settings["crop"] == crop
    jobs.run("sample.py", "--ckpt", other, "--input real out").ok()
    paired, settings, _ = score("real out --paired --features small")
    assert paired["psnr"] == pytest.approx(direct["psnr"], abs=1e-3) and settings["crop"] == crop
    assert paired["rfd_small"] == pytest.approx(direct["rfd_small"], rel=1e-3)


def test_several_checkpoints_give_one_table_and_a_bad_one_is_found_first(jobs):
    flags = "demo --n_real 6 --features none"
    lines = run(jobs, "evaluate", "--ckpt", VQVAE, "--ckpt", FORMATS / "magvit.pt", flags).ok().text.splitlines()
    records = json.loads(lines[-1])
    for record, path in zip(records, (VQVAE, FORMATS / "magvit.pt"), strict=True):
        assert record["psnr"] == pytest.approx(score("--ckpt", path, flags)[0]["psnr"])
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert rows["psnr"] == [f"{x['psnr']:.5g}" for x in records] and rows["ckpt"][0] == str(VQVAE)
    with pytest.raises(UserError, match=r"gone\.pt"):
        score("--ckpt", VQVAE, "--ckpt gone.pt no_such_data")


@pytest.mark.parametrize("model", [[GAN, "--n_sample 40"], [VQVAE, "--n_real 40"]], ids=["gan", "vqvae"])
def test_a_stopped_scoring_resumes_on_other_ranks_and_leaves_nothing(jobs, monkeypatch, model):
    np.savez("real.npz", demo(0, 40))
    flags, extract, calls = ["--ckpt", model, "real.npz --features small --batch 4"], Small.extract, []
    expected, _, _ = score(flags)

    def stop_after(limit):
        def counted(*args, **kwargs):
            calls.append(None)
            if len(calls) > limit:
                raise KeyboardInterrupt
            return extract(*args, **kwargs)

        monkeypatch.setattr(Small, "extract", counted)
        calls.clear()

    for ranks in (1, 2):
        shutil.rmtree(".cache")
        stop_after(16)  # of 20: one for each batch of each side
        with pytest.raises(KeyboardInterrupt):
            score(flags)
        stop_after(4)
        scores, _, text = score(flags) if ranks == 1 else score_as_job(jobs, flags, ranks=ranks)
        assert scores == pytest.approx(expected, rel=1e-6) and "Resuming" in text
        assert not list(Path(".cache").glob("unfinished*"))


def test_the_work_of_other_weights_is_not_resumed(monkeypatch):
    flags = ["--ckpt", shutil.copy(VQVAE, "model.pt"), "demo --n_real 8 --features none"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("metrics.scorer.gather_lists", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        score(flags)
    assert list(Path(".cache").glob("unfinished*"))
    file = torch.load("model.pt")
    file["state"]["model"] = {name: 2 * x for name, x in file["state"]["model"].items()}
    torch.save(file, "model.pt")
    assert "Resuming" not in score(flags)[2]


@pytest.mark.parametrize("differs", ["data", "model.pt"])
def test_ranks_with_other_data_or_weights_are_refused(jobs, write_images, differs):
    for rank in "01":
        write_images(f"{rank}/data", 6), shutil.copy(VQVAE, f"{rank}/model.pt")
    if differs == "data":
        Path("1/data/3.png").unlink()
    else:
        file = torch.load(VQVAE)
        file["state"]["model"] = {name: 2 * x for name, x in file["state"]["model"].items()}
        torch.save(file, "1/model.pt")
    script = jobs.script("import os, evaluate\nos.chdir(os.environ['RANK'])\nevaluate.main()")
    result = jobs.run(script, "--ckpt model.pt data --features none", ranks=2)
    result.refused("data" if differs == "data" else "the model", "differs between the ranks", "rank 1")


def test_an_upstream_vqvae_gets_the_residual_block_that_fits_and_small_data_is_not_enlarged(shared):
    path = shared / "upstream/vqvae/vqvae.pt"
    images = torch.from_numpy(demo(0, 8, size=32)).permute(0, 3, 1, 2) / 127.5 - 1
    for old in (False, True):
        network = load(path, old_relu=old)
        for n, image in enumerate(network.from_codes(network.to_codes(images))):
            media.save_image(image, f"{old}/{n}.png")
        forced = {x: score("--ckpt", path, old, "--features none", x)[0] for x in ("--old_relu", "--no-old_relu")}
        scores, settings, _ = score("--ckpt", path, old, "--features none")
        assert scores["psnr"] == max(x["psnr"] for x in forced.values()) and settings["size"] == [32, 32]
        assert settings["old_relu"] == (scores == forced["--old_relu"])


def test_a_masked_models_default_temperature_and_steps_are_in_the_settings(jobs):
    jobs.run("extract_code.py", "--ckpt", VQVAE, "--name codes", write_few()).ok()
    flags = "--objective masked --width 32 --depth 1 --heads 2 --batch 4 --iter 1 --sample_every 0 --out run"
    jobs.run("train_transformer.py", "codes", flags).ok()
    model = "--ckpt run/checkpoint/000001.pt few.npz --n_sample 4 --features none"
    scores, settings, _ = score(model)
    same, _, _ = score(model, "--temp", settings["temperature"], "--steps", settings["steps"])
    assert same == scores and scores["top_bits_per_code"] > 0


def write_few():
    np.savez("few.npz", demo(0, 8))
    return "few.npz"


def test_a_tokenizer_with_continuous_latents_is_scored_with_adms_crop(shared):
    folder = shared / "upstream/published"
    golden = torch.load(next(folder.rglob("diffusers_kl.expected.pt")))
    np.savez("pictures.npz", media.to_uint8(golden["pictures"]).permute(0, 2, 3, 1).numpy())
    model = next(folder.rglob("diffusers_kl/config.json")).parent
    scores, settings, _ = score("--ckpt", model, "pictures.npz --features none --size", golden["pictures"].shape[-1])
    error = (golden["reconstruction"].clamp(-1, 1) - golden["pictures"]).square().mean((1, 2, 3))
    assert scores.keys() == {"psnr", "ssim"} and settings["crop"] == "adm"
    assert scores["psnr"] == pytest.approx(float(-10 * (error / 4).log10().mean()), abs=0.01)


def test_path_length_keeps_float32_under_amp(run, monkeypatch):
    monkeypatch.setattr(networks, "load_distance", lambda *_: Distance("plain", lambda x: [x]))
    flags = ["demo --features none --n_real 4 --n_sample 4 --ckpt", FORMATS / "gan/snapshot/000002.pt"]
    texts = (run("evaluate", flags, "--amp", amp).ok().text for amp in ("off", "bf16"))
    assert len({json.loads(text.splitlines()[-1])["ppl_plain"] for text in texts}) == 1
