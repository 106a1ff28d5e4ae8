"""Runs that are stopped."""

from support.vqvae import TINY

ENDLESS = ["demo", TINY, "--out run --iter 1000000 --log_every 1"]


def logged(jobs, out="run"):
    path = jobs.cwd / out / "log.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def saved_steps(jobs):
    return sorted(int(path.stem) for path in jobs.cwd.glob("run/checkpoint/0*.pt"))
