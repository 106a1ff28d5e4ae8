"""train_magvit.py, run as a user runs it."""

import math
import shutil
import sys

import pytest
import torch
from support.jobs import ROOT, assert_same_bits, free_port, log_rows, tensors
from support.magvit import TINY, train
from support.videos import ClipTensors
from support.vqvae import assert_one_step_agrees, losses

from video import save_video


def part(checkpoint, name):
    return torch.load(checkpoint, weights_only=True)["state"][name]


def write_demo(folder, names, frames):
    for name, clip in zip(names, ClipTensors("demo", (16, 16), frames=33)):
        save_video(clip[:, :frames].transpose(0, 1) / 127.5 - 1, folder / name)


@pytest.mark.parametrize(
    "flags",
    [
        "--mirror --crop random --space_attention --time_attention 2 --activation_checkpointing --sample_every 2",
        "--quantizer vq --n_embed 32 --amp bf16 --batch 2",  # the third rank is idle
    ],
)
def test_the_same_bits_on_1_2_and_3_ranks_and_across_a_resume_with_the_discriminator_on(jobs, flags):
    write_demo(jobs.cwd / "data", ["a.mp4", "b.gif"], 20)
    flags = ["--deterministic --gan_start 2 --d_reg_every 2", flags]
    one = train(jobs, "one", flags, "--iter 6", data="data")
    train(jobs, "resumed", flags, "--iter 3", ranks=2, data="data")
    assert_same_bits(one, train(jobs, "resumed", flags, "--iter 6", ranks=3, data="data"))
    rows = losses(jobs.cwd / "one")
    assert rows == losses(jobs.cwd / "resumed") and rows[-1]["gan_weight"] > 0 and rows[-1]["r1"] > 0
    assert all(tensors(one)[f"state.{name}.means"].all() for name in ("lecam", "adaptive"))


@pytest.mark.parametrize("quantizer", ["lfq", "vq"])
def test_with_no_flag_for_it_steps_with_the_discriminator_agree_to_rounding_on_1_2_and_3_ranks(jobs, quantizer):
    """The adversarial weight is 0 in the first step, so it takes two."""
    flags = f"--iter 2 --batch 6 --gan_start 0 --d_reg_every 1 --quantizer {quantizer} --n_embed 4 --lr 1e-6"
    assert_one_step_agrees([train(jobs, f"on{ranks}", flags, ranks=ranks) for ranks in (1, 2, 3)])


def test_two_clips_are_overfitted_and_the_discriminator_joins_at_step_100_without_harm(jobs):
    write_demo(jobs.cwd / "data", ["a.webp", "b.webp"], 5)
    flags = "--batch 2 --micro_batch 2 --lr 3e-3 --warmup 10 --save_every 33 --gan_weight_max 0.5"
    last = train(jobs, "run", flags, "--gan_start 100 --iter 130", data="data")
    rows = log_rows(jobs.cwd / "run")
    before, after = rows[:99], rows[99:]

    clips = torch.stack(list(ClipTensors(jobs.cwd / "data", (16, 16), frames=5))) / 127.5 - 1
    assert before[-1]["mse"] < clips.var((2, 3, 4)).mean() / 4
    assert [row["lr"] for row in rows[:11:5]] == pytest.approx([3e-4, 1.8e-3, 3e-3])
    assert all(0 < row["token_entropy"] < row["batch_entropy"] < math.log(257) for row in rows)

    assert not any("g" in row or "d" in row for row in before)
    assert not part(last.with_name("000099.pt"), "d_optimizer")["state"]
    assert_same_bits(*(part(last.with_name(f"0000{step}.pt"), "discriminator") for step in (33, 99)))
    assert after[0]["gan_weight"] == 0 and all(0 < row["gan_weight"] <= 0.5 for row in after[1:])
    assert max(row["mse"] for row in after) < 2 * before[-1]["mse"]


def test_short_and_broken_clips_are_named_once_and_no_rank_waits(jobs):
    write_demo(jobs.cwd / "data", ["a.mp4", "b.mp4", "cut.mp4"], 9)
    write_demo(jobs.cwd / "data", ["short.gif"], 2)
    write_demo(jobs.cwd / "held", ["c.gif"], 5)
    write_demo(jobs.cwd / "held", ["brief.gif"], 3)
    (jobs.cwd / "data/cut.mp4").write_bytes((jobs.cwd / "data/cut.mp4").read_bytes()[:1000])
    flags = "--iter 2 --val held --quantizer fsq --amp fp16 --gan_start 0 --out run"
    text = jobs.run("train_magvit.py", "data", TINY, flags, ranks=2).ok().text
    assert text.count("cut.mp4") == text.count("short.gif") == text.count("brief.gif") == 1
    assert log_rows(jobs.cwd / "run")[-1]["val_psnr"] > 0 and (jobs.cwd / "run/checkpoint/best.pt").exists()


def test_an_image_tokenizer_carries_over_to_video(jobs):
    images = train(jobs, "images", "--frames 1 --iter 3 --gan_start 0 --sample_every 3")
    text = jobs.run("train_magvit.py", "demo", "--finetune", images, "--iter 1 --lr 1e-9").ok().text
    assert "Took" in text and "did not fit" not in text
    video = part(jobs.cwd / "runs/magvit-demo/checkpoint/000001.pt", "model")
    assert all(torch.allclose(x, video[name], atol=1e-7) for name, x in part(images, "model").items())


def test_the_decoder_alone_can_be_tuned_and_attention_dropped(jobs):
    first = train(jobs, "first", "--iter 1 --space_attention --gan_weight 0")
    line = "    run = train(args"
    script = jobs.edited("train_magvit.py", (line, f"    model.encoder.requires_grad_(False)\n{line}"))
    text = jobs.run(script, "demo", TINY, "--finetune", first, "--no-space_attention --iter 1 --out tuned").ok().text
    assert "space.qkv.weight: only in the file" in text and "ends before the discriminator joins" in text
    before, after = part(first, "model"), part(jobs.cwd / "tuned/checkpoint/000001.pt", "model")
    assert {name.split(".")[0] for name, x in after.items() if not torch.equal(x, before[name])} == {"decoder"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--frames 8", ["--frames 8", "5 or 9"]),
        ("--size 18", ["--size 18", "16 or 20"]),
        ("--preset paper --bits 30", ["--bits", "24"]),
    ],
)
def test_a_mistake_gets_one_message(jobs, flags, words):
    jobs.run("train_magvit.py", "demo", TINY, flags).refused(*words)
    assert not (jobs.cwd / "runs").exists()


def test_the_paper_preset_has_open_magvit2s_losses_and_an_older_run_keeps_its_own(jobs):
    flags = "--cfg paper --perceptual none --iter 1"
    file = torch.load(path := train(jobs, "run", flags, "--gan_start 0"))
    (row,) = log_rows(jobs.cwd / "run")
    assert row["l1"] > 0 and row["gan_weight"] == pytest.approx(0.3) and "r1" not in row
    assert [file["state"][x]["param_groups"][0]["betas"] for x in ("optimizer", "d_optimizer")] == [(0.5, 0.9)] * 2
    assert (file["flags"]["sharpness"], file["flags"]["mse_weight"], file["flags"]["lecam"]) == (400, 0, 0.05)

    del file["flags"]["sharpness"], file["flags"]["l1_weight"]
    torch.save(file, path)
    stored = torch.load(train(jobs, "run", "--iter 2"))["flags"]
    assert (stored["sharpness"], stored["l1_weight"]) == (8, 0)


def test_without_a_gan_weight_no_discriminator_is_built(jobs):
    assert torch.load(train(jobs, "run", "--gan_weight 0 --iter 1"))["state"].keys() == {"model", "ema", "optimizer"}


def test_a_compiled_run_has_no_graph_break_and_resumes_without_the_flag(jobs):
    eager = "    torch.nn.Module.compile = __import__('functools').partialmethod(torch.nn.Module.compile, **WHOLE)\n"
    eager = eager.replace("**WHOLE", "backend='eager', fullgraph=True")
    script = jobs.edited("train_magvit.py", ("    run = train(args", f"{eager}    run = train(args"))
    flags = ["demo", TINY, "--space_compression 2 --time_compression 2 --gan_start 0 --d_reg_every 2 --out run"]
    jobs.run(script, flags, "--iter 2 --compile").ok()
    jobs.run("train_magvit.py", flags, "--iter 3").ok()
    assert [row["gan_weight"] > 0 for row in log_rows(jobs.cwd / "run")] == [False, True, True]


def test_it_starts_under_accelerate_launch(jobs):
    if not (accelerate := shutil.which("accelerate", path=f"{sys.prefix}/bin")):
        pytest.skip("accelerate is not installed")
    launch = ["launch", "--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port", free_port()]
    job = jobs.python(accelerate, launch, ROOT / "train_magvit.py", "demo", TINY, "--iter 2 --gan_start 0 --out run")
    assert "on 2 ranks" in job.wait().ok().text and len(log_rows(jobs.cwd / "run")) == 2
