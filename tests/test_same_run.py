"""A resume is the same run or it is refused, a stop comes first, and shared files leak nothing."""

import itertools
import os
import re
import shutil
import signal
import subprocess
import time

import pytest
import support.transformer
import torch
from support.edits import minimal
from support.jobs import ROOT, assert_same_bits, log_rows, wait_for
from support.stopping import saved_steps
from support.videos import read_back
from support.vqvae import TINY, contents, losses, train

from cli.secrets import is_secret
from training.save import steps_to_prune

GAN = "--size 8 --channel_max 8 --latent 8 --batch 4 --n_sample 2"
STEP = "        run.step(optimizer)\n"
RUN = "optimizer=optimizer, **state)\n"


def test_what_is_kept_spans_the_run_whatever_the_loss():
    kept = []
    for step in range(10, 10_001, 10):
        kept.append(step)
        kept = [x for x in kept if x not in steps_to_prune(kept, 5, 4, [300])]
    assert kept[:2] == [10, 300] and kept[-5:] == [*range(9960, 10_001, 10)] and len(kept) == 10
    assert max(b - a for a, b in itertools.pairwise(kept)) < 5000


def test_a_changed_command_cannot_prune_the_checkpoint_that_it_began_with(jobs):
    train(jobs, "run", "--iter 6 --save_every 2")
    jobs.run("train_vqvae.py", "demo", "--out run --iter 40 --save_every 1 --lr 0.03").ok()
    assert {2, 6, 40} <= set(saved_steps(jobs)) and len(saved_steps(jobs)) == 10


def test_a_renamed_network_is_refused_until_it_is_discarded(jobs):
    jobs.run(minimal(jobs), "demo", "--out run --iter 2").ok()
    renamed, before = minimal(jobs, ("model=model", "net=model")), contents(jobs.cwd / "run")
    jobs.run(renamed, "demo", "--out run --iter 4").refused("`model`", "would drop", "--discard model")
    assert contents(jobs.cwd / "run") == before
    jobs.run(renamed, "demo", "--out run --iter 4 --discard model").ok()
    assert saved_steps(jobs) == [2, 4]


def test_another_seed_is_another_run_and_the_message_has_its_command(jobs):
    jobs.run("train_vqvae.py", "demo", TINY, "--iter 1").ok()
    text = jobs.run("train_vqvae.py", "demo", TINY, "--iter 2 --seed 1").refused("another seed").text
    jobs.run("train_vqvae.py", text.split("train_vqvae.py")[-1].split()).ok()
    assert (jobs.cwd / "runs/vqvae-demo-seed1/checkpoint/000002.pt").exists()


def test_every_files_size_counts_on_a_resume(jobs, write_images):
    data = write_images(names=100)
    train(jobs, "run", "--iter 1", data=data)
    shutil.copy(write_images("other", 1, (9, 9)) / "0.png", data / "12.png")
    jobs.run("train_vqvae.py", data, "--out run --iter 2").refused("other data", "12.png has changed")


def test_an_exception_that_main_catches_saves_no_half_step(jobs):
    script = minimal(jobs, (STEP, STEP + "        1 / (step - 3)\n"))
    text = script.read_text().replace("@training.command\ndef main", "def train")
    script.write_text(text.replace("main()\n", "") + CATCHING)
    assert "half way" in jobs.run(script, "demo", "--out run --save_every 2").ok().text
    assert saved_steps(jobs) == [2]


CATCHING = """
@training.command
def main():
    try:
        train()
    except ZeroDivisionError:
        pass
main()
"""


def test_noise_after_run_and_in_validation_is_the_same_on_any_ranks_and_every_time(jobs, write_images):
    validate = """        for image, _ in run.val_batches() if run.eval_due else ():
            run.log(val_loss=run.randn(len(image), 5).square())
"""
    with_val = "val=Pictures(args.val, (2, 2)), " + RUN + "    print('drew', torch.rand(1).item())\n"
    script, flags = (
        minimal(jobs, (RUN, with_val), (STEP, STEP + validate)),
        ["--eval_every 2 --val", write_images(names=11)],
    )
    texts = [jobs.run(script, "demo", flags, f"--out on{n}", ranks=n).ok().text for n in (1, 2)]
    assert len(set(drawn := re.findall(r"drew (0\.\d+)", "".join(texts)))) == 1 and len(drawn) == 3
    scores = [row["val_loss"] for n in (1, 2) for row in log_rows(jobs.cwd / f"on{n}")]
    assert scores == pytest.approx([scores[0]] * 4, rel=1e-6)


@pytest.mark.parametrize(
    "noise", ["torch.randn_like(image)", "torch.nn.Dropout()(image)", "__import__('numpy').random.rand()"]
)
def test_a_global_generator_in_the_loop_is_named_and_no_two_ranks_draw_alike(jobs, noise):
    draw = f"            print('drew', float(torch.as_tensor({noise}).sum()), flush=True)\n            run.backward("
    text = jobs.run(minimal(jobs, ("            run.backward(", draw)), "demo", "--iter 1", ranks=2).ok().text
    assert text.count("global generator") == 1 and "run.randn" in text
    assert len(set(re.findall(r"drew (-?\d+\.\d+)", text))) == 2


def test_a_stop_while_a_gan_is_scored_saves_the_step_and_the_resume_ends_as_an_unbroken_run(jobs, write_images):
    slow = """
        import os, runpy, sys, time
        from model.stylegan2 import Generator
        def generate(self, *inputs, plain=Generator.generate, **options):
            if "STALL" in os.environ:
                open("scoring", "w").close()
                time.sleep(0.5)
            return plain(self, *inputs, **options)
        Generator.generate = generate
        runpy.run_module("train_gan", run_name="__main__")
    """
    script = jobs.script(slow)
    flags = ["demo", GAN, "--deterministic --iter 4 --eval_every 2 --sample_every 0 --features none --val", "demo"]
    job = jobs.start(script, flags, "--out run", ranks=2, env={"STALL": "1"})
    wait_for((jobs.cwd / "scoring").exists)
    start = time.monotonic()
    os.kill(job.pid, signal.SIGTERM)
    assert "saved at step 2" in job.wait().ok().text and time.monotonic() - start < 25  # torchrun allows 30
    assert not log_rows(jobs.cwd / "run")
    for out in ("run", "unbroken"):
        jobs.run(script, flags, "--out", out).ok()
    assert losses(jobs.cwd / "run") == losses(jobs.cwd / "unbroken")
    for name in ("best.pt", "000004.pt"):
        assert_same_bits(*jobs.cwd.glob(f"*/checkpoint/{name}"))


def test_best_is_never_a_step_from_before_the_discriminator_joined(jobs):
    flags = "--size 8 --widths 4,4 --groups 2 --batch 4 --gan_loss hinge --gan_start 3 --gan_ramp 0 --lr 0.05"
    jobs.run("train_vqgan.py", "demo", flags, "--val demo --eval_every 2 --iter 4 --out run").ok()
    assert torch.load(jobs.cwd / "run/checkpoint/best.pt")["step"] == 4


def test_a_missing_network_is_refused_and_never_replaced(jobs):
    jobs.run("train_gan.py", "demo", GAN, "--val demo").refused("inception", "--features none")
    jobs.run("evaluate.py", "demo", "demo", "--size 8").refused("inception", "--features none")


def test_a_collapsed_codebook_is_named(jobs):
    flags = "--size 32 --channel 16 --n_res_channel 8 --embed_dim 8 --n_embed 2048 --batch 16 --lr 3e-2 --iter 60"
    assert "codebook has collapsed" in jobs.run("train_vqvae.py", "demo", flags).ok().text


def test_a_file_that_git_ignores_is_never_copied(jobs):
    subprocess.run(["git", "init", "-q"], cwd=jobs.cwd, check=True)
    for name, text in {".gitignore": "keys.py", "keys.py": "KEY = 'private'", "helper.py": "X = 1"}.items():
        jobs.script(text, name)
    jobs.run(minimal(jobs, ("import torch,", "import helper, keys, torch,")), "demo", "--out run").ok()
    assert any(jobs.cwd.glob("run/code/helper*")) and not any(jobs.cwd.glob("run/code/keys*"))
    assert not any(b"private" in data for data in contents(jobs.cwd / "run").values())


def test_an_export_and_a_snapshot_hold_no_local_path(jobs, write_images):
    shutil.copytree(ROOT / "tests/formats/687e09e", home := jobs.cwd / "private_name")
    support.transformer.train(jobs, "text", "--iter 1 --text_encoder", home / "t5", data=home / "codes")
    jobs.run("convert_weight.py", "text", "text.safetensors").ok()
    jobs.run("train_gan.py", home / "images", GAN, "--iter 1 --features none --out gan --val", write_images()).ok()
    for name in ("text.safetensors", "gan/snapshot/000001.pt"):
        assert jobs.cwd.name.encode() not in (jobs.cwd / name).read_bytes()


def test_an_export_plays_as_its_checkpoint_does(jobs, run):
    flags = "--frames 3 --frame_stride 2 --fps 10 --hop 30 --name codes demo"
    run("extract_code", "--ckpt", support.transformer.MAGVIT, flags.split()).ok()
    last = support.transformer.train(jobs, "run", "--iter 1", data="codes")
    run("convert_weight", last, "video.safetensors").ok()
    for name, path in (("a.gif", last), ("b.gif", "video.safetensors")):
        run("sample", "--ckpt", path, "--seeds 0", name).ok()
    assert (jobs.cwd / "a.gif").read_bytes() == (jobs.cwd / "b.gif").read_bytes()
    assert read_back(jobs.cwd / "b.gif")[1] == 5


def test_a_flag_that_only_sounds_secret_is_stored():
    assert not is_secret("image_key", "first_stage_image") and not is_secret("mask_token", "<extra_id_0>")
    assert is_secret("hf_token", "abc") and is_secret("api_key", "word")


def test_another_tokenizers_codes_are_refused_by_ckpt_and_start_afresh_in_finetune(jobs, run, write_images):
    for seed in (0, 1):
        tokenizer = train(jobs, f"tokenizer{seed}", "--iter 1 --seed", seed)
        run("extract_code", "--ckpt", tokenizer, "--name", f"codes{seed}", write_images()).ok()
    first = support.transformer.train(jobs, "run", "--iter 1", data="codes0")
    command = ["train_transformer.py", "codes1", "--iter 2 --lr 1e-12 --out other"]
    jobs.run(*command, "--ckpt", first).refused("another tokenizer's codes", "--finetune")
    assert "embed.0.weight: for another tokenizer's codes" in jobs.run(*command, "--seed 1 --finetune", first).ok().text
    old, new = (torch.load(path)["state"]["model"] for path in (first, jobs.cwd / "other/checkpoint/000002.pt"))
    changed = {key.partition(".")[0] for key in old if not torch.allclose(old[key], new[key], atol=1e-6)}
    assert changed == {"embed", "heads"}
    jobs.run("train_transformer.py", "codes0", "--out run --iter 2 --muon").refused("--muon changes")
