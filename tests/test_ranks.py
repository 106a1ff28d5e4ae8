"""The first and third promises, on the real script."""

import pytest
import torch
from support.jobs import assert_close, assert_same_bits, log_rows, tensors
from support.vqvae import assert_one_step_agrees, losses, train


@pytest.mark.parametrize(
    "flags",
    ["--mirror --clip 0.1 --restart_below 0.9", "--quantizer fsq --amp bf16 --micro_batch 6", "--amp fp16"],
)
def test_deterministic_runs_have_the_same_bits_on_any_ranks_and_across_a_resume(jobs, flags):
    flags = ["--deterministic", flags]
    one = train(jobs, "one", flags, "--iter 8")
    train(jobs, "resumed", flags, "--iter 4", ranks=2)
    assert_same_bits(one, train(jobs, "resumed", flags, "--iter 8", ranks=3))
    assert losses(jobs.cwd / "one") == losses(jobs.cwd / "resumed")
    assert any("exp_avg_sq" in name for name in tensors(one))


def test_without_deterministic_ranks_agree_to_rounding(jobs):
    one = train(jobs, "one", "--iter 4 --micro_batch 2")
    for ranks in (2, 3):
        assert_close(one, train(jobs, f"on{ranks}", "--iter 4 --micro_batch 2", ranks=ranks), 1e-4)
    assert_close(one, train(jobs, "whole", "--iter 4 --micro_batch 12"), 1e-4)


def test_a_resume_on_the_same_ranks_is_exact_without_deterministic(jobs):
    unbroken = train(jobs, "unbroken", "--iter 20 --mirror", ranks=2)
    train(jobs, "resumed", "--iter 10 --mirror", ranks=2)
    assert_same_bits(unbroken, train(jobs, "resumed", "--iter 20 --workers 1", ranks=2))


def test_a_resume_at_step_one_million_reads_only_the_samples_that_follow(jobs):
    first = train(jobs, "run", "--iter 1")
    late = torch.load(first, weights_only=True) | {"step": 10**6, "images": 12 * 10**6}
    torch.save(late, first.with_name("1000000.pt"))
    count = """    reads, read = [], type(data).__getitem__
    type(data).__getitem__ = lambda *sample: reads.append(1) or read(*sample)
"""
    tell = "    print(len(reads), 'reads')\n    return run"
    script = jobs.edited("train_vqvae.py", ("    preview, _ =", count + "    preview, _ ="), ("    return run", tell))
    text = jobs.run(script, "demo", "--out run --iter 1000002 --workers 0").ok().text
    assert f"{2 * 12 + 2} reads" in text  # two steps and the preview
    assert log_rows(jobs.cwd / "run")[-1]["step"] == 1000002 and first.with_name("1000002.pt").exists()


def test_the_adversarial_loss_and_the_average_keep_the_promises(jobs):
    flags = "--gan_start 2 --ema_decay 0.9 --gan_weight_max 1e6 --log_every 1"
    one = train(jobs, "one", flags, "--deterministic --iter 9")
    for steps, ranks in ((1, 2), (5, 3), (9, 2)):  # it stops before D joins, and after; R1 falls in step 8
        resumed = train(jobs, "resumed", flags, "--deterministic --iter", steps, ranks=ranks)
    assert_same_bits(one, resumed)
    assert_one_step_agrees([train(jobs, f"on{n}", flags, "--gan_start 0 --lr 1e-7 --iter 8", ranks=n) for n in (1, 3)])

    plain = train(jobs, "plain", "--deterministic --iter 9 --log_every 1")
    early, late = (
        [{name: row[name] for name in ("mse", "latent")} for row in losses(jobs.cwd / out)] for out in ("plain", "one")
    )
    assert early[0] == late[0] and early[-1] != late[-1] and "state.ema.top_quantizer.codebook" in tensors(one)
    assert {name.split(".")[1] for name in tensors(plain)} == {"model", "optimizer"}
    assert_same_bits(
        *(
            torch.load(x)["state"]["model"]
            for x in (plain, train(jobs, "never", "--deterministic --iter 9 --gan_start 99"))
        )
    )
