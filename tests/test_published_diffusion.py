"""Published diffusion transformers give their own projects' samples."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from model import load
from model.importers import diffusion

FILES = {
    "sit": ["released.pt", "training.pt"],
    "dit": ["released.pt", "training.pt"],
    "repa": ["released.pt", "training.pt"],
    "lightningdit": ["released.pt", "training.pt"],
    "jit": ["released.pth", "training.pth"],
    "diffusers_dit": ["pipeline", "transformer_old"],
}


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "upstream/diffusion"


def close(actual, wanted):
    assert (actual - wanted).abs().max() <= 5e-5 * wanted.abs().max()


@pytest.mark.parametrize(("family", "name"), [(family, name) for family, names in FILES.items() for name in names])
def test_samples(golden, family, name):
    expected = torch.load(golden / family / "expected.pt")
    settings = {"heads": expected["heads"]} if family in ("sit", "dit", "repa") else {}
    settings |= {"family": family} if name == "released.pt" and family in ("sit", "dit") else {}
    model = load(golden / family / name, **settings)
    steps = expected["steps"] - (family in ("sit", "lightningdit"))  # these two count the grid's points

    def sample(scale=1, **options):
        options = {"steps": steps, "sampler": expected["sampler"]} | options
        return model.sample(scale * expected["noise"], expected["labels"], **options)

    interval = expected.get("interval", torch.zeros(2))
    interval = [1 - x for x in reversed(list(interval))] if family == "repa" else interval
    variants = {
        "sample": {},
        "guided": {"guidance": expected["guidance"]},
        "interval_guided": {"guidance": expected["guidance"], "guidance_interval": [float(x) for x in interval]},
        "heun_sample": {"sampler": "heun"},
        "euler_sample": {"sampler": "euler"},
        "long_sample": {"steps": 50},
        "scaled_sample": {"scale": 2},
    }
    for key in variants.keys() & expected.keys():
        close(sample(**variants[key]), expected[key])


def test_every_published_size_is_inferred(golden, tmp_path):
    for name, published in json.loads((golden / "shapes.json").read_text()).items():
        family, size = name.split("/")
        _, patch, pixels = size.split("-")
        blocks, state = published["blocks"].rstrip("."), {}
        for key, shape in published["shapes"].items():
            for n in range(published["depth"]):
                state[key.replace(f"{blocks}.0.", f"{blocks}.{n}.")] = torch.empty(shape, device="meta")
        options = {"norm_type": "ada_norm_zero", "activation_fn": "gelu-approximate", "sample_size": 32}
        (tmp_path / "config.json").write_text(json.dumps(options | {"num_attention_heads": 16}))
        found = diffusion.convert(state, tmp_path / "file.pt", {"family": family}).architecture
        side = int(pixels) // {"jit": 1, "lightningdit": 16}.get(family, 8)
        wanted = (published["depth"], published["heads"], int(patch), (side, side), 1000)
        assert tuple(found[x] for x in ("depth", "heads", "patch", "grid", "n_class")) == wanted, name
        assert found["noise_scale"] == (2 if name == "jit/L-32-512" else 1)


def test_what_a_file_does_not_say_is_asked_for(golden, tmp_path):
    with pytest.raises(ValueError, match="--config family=sit or --config family=dit"):
        load(golden / "sit/released.pt", heads=3)
    with pytest.raises(ValueError, match="--config heads="):
        load(golden / "sit/released.pt", family="sit")
    with pytest.raises(ValueError, match="another family"):
        load(golden / "dit/training.pt", family="sit", heads=2)
    with pytest.raises(ValueError, match="must be ddim"):
        load(golden / "dit/training.pt", heads=2).generate([0], sampler="euler")
    with pytest.raises(ValueError, match=r"latents_stats\.pt"):
        load(shutil.copy(golden / "lightningdit/released.pt", tmp_path)).generate([0], steps=1)
    file = torch.load(golden / "sit/training.pt", weights_only=False)
    file["args"].path_type = "GVP"
    torch.save(file, tmp_path / "gvp.pt")
    with pytest.raises(ValueError, match="GVP path"):
        load(tmp_path / "gvp.pt", heads=3)


def test_a_pipeline_is_decoded_by_its_own_vae_and_is_scored(golden, run, tmp_path):
    pipeline, expected = golden / "diffusers_dit/pipeline", torch.load(golden / "diffusers_dit/expected.pt")
    pictures = load(pipeline / "vae").from_codes(load(pipeline).outputs(expected["guided"]))
    torch.testing.assert_close(pictures.clamp(-1, 1), expected["guided_pictures"], atol=1e-3, rtol=0)
    run("sample", "--ckpt", pipeline, "--steps 2 --label 207 --seeds 0 out.png").ok()
    assert np.asarray(Image.open(tmp_path / "out.png")).shape == (16, 16, 3)
    text = run("evaluate", "--ckpt", pipeline, "--steps 2 --n_sample 4 --features none", tmp_path / "out.png").ok().text
    assert json.loads(text.splitlines()[-1])["settings"]["guidance"] == 4


@pytest.mark.parametrize("family", ["sit", "repa", "lightningdit", "jit"])
def test_a_flow_model_is_fine_tuned_on_new_classes(golden, jobs, run, family):
    data, flags = "demo", ["--size 16"]
    heads = {"heads": torch.load(golden / family / "expected.pt")["heads"]}
    path = golden / family / FILES[family][1]
    if family != "jit":
        shape = (
            "--size 8 --widths 4,4 --embed_dim 32"
            if family == "lightningdit"
            else "--size 16 --widths 4,4 --embed_dim 4"
        )
        jobs.run("train_vqgan.py", "demo", shape, "--quantizer kl --groups 2 --iter 1 --out vae").ok()
        run("extract_code", "--ckpt vae --name latents", jobs.cwd / "vae/sample").ok()
        data, flags = "latents", []
    flags += ["--cond"] if family == "jit" else []
    command = [data, flags, f"--config heads={heads['heads']} --iter 1 --batch 2 --lr 1e-12 --out run --finetune", path]
    jobs.run("train_diffusion.py", command).ok()
    before, after = load(path, **heads), load(jobs.cwd / "run")
    assert after.config.n_class == (3 if family == "jit" else 0) and after.config.latent_std == before.config.latent_std
    noise = torch.randn(2, *before.config.shape)
    close(after.sample(noise, -1, steps=2), before.sample(noise, -1, steps=2))
