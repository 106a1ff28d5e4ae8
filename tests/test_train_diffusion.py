"""train_diffusion.py, and sample.py and evaluate.py on its checkpoints."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support.gan import sample
from support.jobs import ROOT, assert_same_bits, log_rows
from support.scoring import write_dinov2
from support.vqvae import assert_no_alarm, assert_one_step_agrees, losses

import media
from model import load
from model.diffusion_sampler import SAMPLERS, flow_times, integrate

TINY = "--width 16 --depth 3 --heads 2 --batch 6 --n_sample 2 --log_every 1 --sample_every 0 --sched none --warmup 0"
EVERY_OPTION = "--rms_norm --swiglu --rope --qk_norm --bottleneck 4 --overlap 1 --route 0.5 --label_dropout 0.4"
STORED = ROOT / "tests/formats"


def train(jobs, out, *flags, data="demo --size 8", ranks=1):
    assert_no_alarm(jobs.run("train_diffusion.py", data, TINY, "--out", out, *flags, ranks=ranks).ok().text)
    return max((jobs.cwd / out / "checkpoint").glob("0*.pt"))


def images(folder):
    return torch.stack([media.to_tensor(Image.open(path)) for path in sorted(folder.rglob("*.png"))]).int()


@pytest.fixture
def pairs(write_images):
    names = [f"{'ab'[n % 2]}/{n}.png" for n in range(6)]
    write_images("data", names, (8, 8))
    write_images("small", names, (4, 4))


@pytest.mark.parametrize("case", ["latents with a source", "clips", "text"])
def test_the_same_bits_on_any_ranks_and_across_a_resume_and_close_ones_by_default(jobs, run, pairs, case):
    if case == "clips":
        data, flags = "demo --size 8", "--frames 3 --cond --class_tokens 2 --route 0"
    elif case == "text":
        data, flags = "demo --size 8", ["--sit --mirror --text_encoder", STORED / "687e09e/t5"]
    else:
        run("extract_code", "data --source small --name latents --ckpt", STORED / "0.3.0/vae.safetensors").ok()
        data, flags = "latents", f"--cond --val latents --eval_every 2 --repa a/b@8={write_dinov2(jobs.cwd / 'dino')}"
    flags = [EVERY_OPTION, flags]
    exact = [flags, "--deterministic --micro_batch 1"]
    train(jobs, "resumed", exact, "--iter 2", data=data, ranks=2)
    one = train(jobs, "one", exact, "--iter 4", data=data)
    assert_same_bits(one, train(jobs, "resumed", "--iter 4", data=data, ranks=3))
    assert losses(jobs.cwd / "one") == losses(jobs.cwd / "resumed")
    assert_one_step_agrees([train(jobs, f"on{n}", flags, "--iter 2 --lr 1e-4", data=data, ranks=n) for n in (1, 3)])


def test_a_rank_that_stalls_is_named(jobs):
    script = jobs.script("""
        import time, distributed as dist, train_diffusion
        route = train_diffusion.random_route
        train_diffusion.random_route = lambda *inputs: time.sleep(99 * dist.get_rank()) or route(*inputs)
        train_diffusion.main()
    """)
    result = jobs.run(script, "demo", TINY, "--size 8 --timeout 3", ranks=2)
    assert len(result.culprits) == 1 and "rank 1" in result.culprits[0]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_sampler_converges_to_a_gaussian_whose_velocity_is_known(sampler):
    mean, std, generator = 2.0, 0.5, torch.Generator().manual_seed(0)

    def velocity(x, t, start):
        return mean + (t * std**2 - (1 - t)) / ((t * std) ** 2 + (1 - t) ** 2) * (x - t * mean)

    def randn():
        return torch.randn(50_000, generator=generator)

    few, many = (integrate(velocity, randn(), flow_times(steps, 1), sampler, randn) for steps in (2, 200))
    assert (many.mean(), many.std()) == pytest.approx((mean, std), abs=0.01)
    assert abs(many.std() - std) < abs(few.std() - std)


@pytest.mark.parametrize("recipe", ["--predicts data", "--predicts velocity --route 0.5"])
def test_the_samples_follow_the_label(jobs, recipe):
    for name, colour in (("blue", (0, 0, 255)), ("red", (255, 0, 0))):
        (jobs.cwd / "data" / name).mkdir(parents=True)
        for n, grain in enumerate(np.random.default_rng(0).integers(0, 20, (50, 4, 4, 3), np.uint8)):
            Image.fromarray(np.uint8(colour) ^ grain).save(jobs.cwd / "data" / name / f"{n}.png")
    flags = "--cfg small --size 4 --overlap 0 --width 32 --cond --iter 200 --batch 16 --sched linear --log_every 50"
    colours = load(train(jobs, "run", flags, recipe, data="data")).generate([0, 1]).mean((2, 3))
    torch.testing.assert_close(colours, torch.tensor([[-1.0, -1, 1], [1, -1, -1]]) * 0.93, atol=0.25, rtol=0)


def test_a_sample_follows_from_its_seed_and_each_mode_works(jobs, run, pairs):
    last = train(
        jobs, "run", "--cfg small --predicts velocity --cond --iter 3 --val small --sample_every 3", data="data"
    )
    assert Image.open(jobs.cwd / "run/sample/000003.png").size == (16, 16)
    options = "--label b --guidance 2 --guidance_interval 0.2,0.9 --steps 4 --sampler sde"
    many = sample(jobs, last, options, "--n_sample 5", ranks=2)
    assert (many[3] - sample(jobs, last, options, "--seeds 3")[0]).abs().max() <= 1 < (many[3] - many[2]).abs().max()

    hole = np.zeros((8, 8), np.uint8)
    hole[2:5, 4:] = 255
    Image.fromarray(hole).save("mask.png")
    original, inside = images(jobs.cwd / "data/a"), torch.from_numpy(hole > 0)
    filled = sample(jobs, last, "--input data/a --mask mask.png")
    assert torch.equal(filled[..., ~inside], original[..., ~inside]) and (filled != original)[..., inside].any()
    near, far = ((sample(jobs, last, "--input data/a --strength", x) - original).abs().sum() for x in (0.05, 0.9))
    assert near < far / 4

    text = run("evaluate", "data --features none --n_sample 8 --guidance 1,2 --steps 1,2 --ckpt", last).ok().text
    records = json.loads(text.splitlines()[-1])
    assert [(x["settings"]["steps"], x["settings"]["guidance"]) for x in records] == [(1, 1), (1, 2), (2, 1), (2, 2)]
    alone = run("evaluate", "data --features none --n_sample 8 --guidance 2 --steps 2 --batch 3 --ckpt", last).ok().text
    assert json.loads(alone.splitlines()[-1])["fd_pixels"] == pytest.approx(records[3]["fd_pixels"], rel=1e-3)
    run("evaluate", "data --features none --n_sample 10000000 --sampler euler,huen --ckpt", last).refused("huen")
    assert "come from" not in text and Image.open("guidance.png").width > 500
    for flags, *words in [
        ("--sampler rk4", "euler or heun or sde"),
        ("--negative_prompt x --guidance 2", "--negative_prompt"),
        ("--guidance_interval 0.9,0.2", "--guidance_interval"),
        ("--input data --strength 2", "strength"),
        ("--top_k 3", "--top_k"),
    ]:
        run("sample", "--ckpt", last, flags, "no.png").refused(*words)


def test_the_validation_loss_has_fixed_noise(jobs, pairs):
    train(jobs, "run", "--iter 2 --lr 1e-12 --eval_every 1 --val small --size 4", data="data")
    first, second = log_rows(jobs.cwd / "run")
    assert first["val_loss"] == pytest.approx(second["val_loss"]) and first["loss"] != pytest.approx(second["loss"])


def test_a_model_with_a_source_is_scored_against_its_targets(jobs, run, pairs):
    last = train(jobs, "run", "--cfg small --source small --iter 3 --sample_every 3", data="data")
    assert sample(jobs, last, "--input small").shape == (6, 3, 8, 8)
    scoring = ["data --features none --steps 2 --ckpt", last]
    one, two = (
        json.loads(jobs.run("evaluate.py", scoring, "--source small --batch", n, ranks=n).ok().text.splitlines()[-1])
        for n in (1, 2)
    )
    assert one["settings"]["n_sample"] == 6 and 3 < one["psnr"] < 20
    assert [one[x] for x in ("psnr", "ssim", "fd_pixels")] == pytest.approx(
        [two[x] for x in ("psnr", "ssim", "fd_pixels")], abs=1e-2
    )
    run("evaluate", scoring).refused("--source")
    run("sample", "--ckpt", last, "no.png").refused("--input")


def test_clips_are_predicted_from_their_first_frames_and_text_takes_a_negative_prompt(jobs, run):
    last = train(jobs, "run", "--frames 3 --iter 2 --text_encoder", STORED / "687e09e/t5")
    model, prompt = load(last), {"prompt": "a red circle", "guidance": 3, "steps": 2}
    clip = model.generate([0], **prompt)
    assert clip.shape == (1, 3, 3, 8, 8) and not clip.allclose(model.generate([0], negative_prompt="blue", **prompt))
    media.save_image(torch.zeros(3, 8, 8), jobs.cwd / "first/0.png")
    run("sample", "--ckpt", last, "--input first --keep_frames 1 --prompt circle --steps 2 out").ok()
    first, *later = images(jobs.cwd / "out")
    assert (first == 128).all() and len(later) == 2 and (later[0] != 128).any()


def test_latents_stay_decodable_in_checkpoints_and_exports(jobs, run, pairs):
    shutil.copy(STORED / "0.3.0/vae.safetensors", jobs.cwd)
    run("extract_code", "data --name latents --ckpt vae.safetensors").ok()
    last = train(jobs, "run", "--iter 2 --sample_every 2", data="latents")
    jobs.run("train_transformer.py", "latents").refused("train_diffusion.py")
    jobs.run("train_diffusion.py", "latents", "--size 16").refused("--size", "extract_code.py")
    shutil.rmtree("latents")
    (jobs.cwd / "vae.safetensors").unlink()
    run("convert_weight", last, "shared.safetensors").ok()
    wanted = sample(jobs, last, "--n_sample 2")
    shutil.rmtree("run")
    assert wanted.shape == (2, 3, 8, 8) and torch.equal(sample(jobs, "shared.safetensors", "--n_sample 2"), wanted)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([STORED / "codes"], ["discrete codes", "train_transformer.py"]),
        ("demo --size 10 --patch 4", ["--patch 4 does not divide the 10x10 pixels", "1, 2, 5, 10"]),
        ("demo --size 1024 --patch 2", ["262,144 tokens"]),
        ("demo --width 30", ["--width 30"]),
        ("demo --route 0.5 --class_tokens 2", ["--route 0"]),
        ("demo --tokenizer vae.pt", ["--tokenizer", "extract_code.py"]),
    ],
)
def test_bad_input_gets_one_clear_message(jobs, command, words):
    jobs.run("train_diffusion.py", command).refused(*words)


def test_a_dit_is_not_fine_tuned(jobs, shared):
    dit = shared / "upstream/diffusion/dit/training.pt"
    jobs.run("train_diffusion.py", "demo", "--config heads=2 --finetune", dit).refused("predicts noise")
