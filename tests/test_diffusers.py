"""An autoencoder goes back to diffusers."""

import json
import shutil

import pytest
import torch
from support.jobs import ROOT

from model import load

diffusers = pytest.importorskip("diffusers")
TINY = "--size 32 --widths 4,8,8 --groups 2 --embed_dim 4 --attn_levels 1 --batch 4 --gan_weight 0 --sample_every 0"


def opened(folder):
    name = json.loads((folder / "config.json").read_text())["_class_name"]
    network, report = getattr(diffusers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return network.requires_grad_(False)


@pytest.mark.parametrize("quantizer", ["kl", "vq", "nearest", "cosine"])
def test_it_gives_the_same_pixels_there_and_opens_here_again(jobs, run, quantizer):
    jobs.run("train_vqgan.py", "demo", TINY, "--iter 3 --lr 1e-4 --out run --quantizer", quantizer).ok()
    run("convert_weight", "run", "vae-1.5/").ok()
    ours, theirs, again = load("run"), opened(jobs.cwd / "vae-1.5"), load("vae-1.5", unit_range=False)
    image = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
    for other in (theirs(image).sample, again(image)[0]):
        torch.testing.assert_close(other, ours(image)[0], atol=1e-4, rtol=0)
    assert again.config.size == (32, 32)
    run("convert_weight", "run", "vae-1.5/").refused("--overwrite")
    if quantizer == "kl":
        latents = theirs.encode(image).latent_dist.sample()
        assert latents.std() * theirs.config.scaling_factor == pytest.approx(1, abs=0.25)
        run("convert_weight", "run", "shared.safetensors").ok()
        run("convert_weight", "shared.safetensors", "other").refused("--scaling_factor")
        run("convert_weight", "shared.safetensors", "other --scaling_factor 0.5").ok()
        assert opened(jobs.cwd / "other").config.scaling_factor == 0.5


@pytest.mark.parametrize("stated", [{}, {"scaling_factor": 0.13025}])
def test_a_fine_tuned_model_keeps_its_scaling_factor(jobs, run, shared, stated):
    original = shutil.copytree(
        shared / "upstream/published/diffusers_kl", jobs.cwd / "it", copy_function=shutil.copyfile
    )
    options = json.loads((original / "config.json").read_text())
    del options["scaling_factor"]  # as in sd-vae-ft-mse
    (original / "config.json").write_text(json.dumps(options | stated))
    flags = "--iter 1 --batch 1 --d_width 4 --sample_every 0 --freeze encoder --out run --finetune"
    jobs.run("train_vqgan.py", "demo", flags, original).ok()
    run("convert_weight", "run", "vae").ok()
    before, after, image = opened(original), opened(jobs.cwd / "vae"), torch.rand(1, 3, 32, 32)
    assert after.config.scaling_factor == before.config.scaling_factor
    assert torch.equal(*(x.encode(image).latent_dist.parameters for x in (before, after)))


def test_what_diffusers_cannot_hold_is_refused(jobs, run):
    jobs.run("train_vqgan.py", "demo", TINY, "--iter 1 --quantizer fsq --out run").ok()
    run("convert_weight", "run", "vae/").refused("quantiser fsq", ".safetensors")
    run("convert_weight", ROOT / "tests/formats/magvit.pt", "vae/").refused(".safetensors")
    assert not list(jobs.cwd.glob("vae*"))
