"""Tiny runs of train_magvit.py."""

from support.vqvae import assert_no_alarm

TINY = (
    "--size 16 --frames 5 --channel 8 --channel_mult 1 --n_res_block 1 --space_compression 4 --bits 8 --batch 3 "
    "--micro_batch 0 --warmup 2 --log_every 1 --sample_every 0"
)


def train(jobs, out, *flags, ranks=1, data="demo", script="train_magvit.py"):
    assert_no_alarm(jobs.run(script, data, TINY, "--out", out, *flags, ranks=ranks).ok().text)
    return max((jobs.cwd / out / "checkpoint").glob("0*.pt"))
