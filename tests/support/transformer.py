"""Tiny runs of train_transformer.py."""

from support.jobs import ROOT
from support.vqvae import assert_no_alarm

TINY = "--width 16 --depth 1 --heads 2 --batch 6 --n_sample 2 --log_every 1"

MAGVIT = ROOT / "tests/formats/magvit.pt"  # 8 px, and two frames under a token


def train(jobs, out, *flags, data="demo", ranks=1, script="train_transformer.py"):
    assert_no_alarm(jobs.run(script, data, TINY, "--out", out, *flags, ranks=ranks).ok().text)
    return max((jobs.cwd / out / "checkpoint").glob("0*.pt"))
