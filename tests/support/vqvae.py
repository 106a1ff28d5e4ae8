"""Tiny runs of train_vqvae.py, and comparing runs."""

import re

import pytest
import torch

from support.jobs import log_rows, tensors

TINY = "--size 16 --channel 8 --n_res_channel 4 --embed_dim 4 --n_embed 16 --batch 12 --log_every 2 --n_sample 2"


def assert_no_alarm(text):
    """Every stock script and recipe that a test trains passes through here."""
    assert not re.search(r"warning: (\S+\.py:\d|the loss has exploded)", text), text


def train(jobs, out, *flags, ranks=1, data="demo", script="train_vqvae.py"):
    assert_no_alarm(jobs.run(script, data, TINY, "--out", out, *flags, ranks=ranks).ok().text)
    return max((jobs.cwd / out / "checkpoint").glob("0*.pt"))


def losses(folder):
    return [{key: x for key, x in row.items() if key != "images_per_second"} for row in log_rows(folder)]


def assert_one_step_agrees(checkpoints):
    """In the log, and in Adam's second moments, which hold the gradients."""
    one, *others = checkpoints
    for other in others:
        assert losses(other.parents[1]) == [pytest.approx(row, rel=1e-3, abs=1e-6) for row in losses(one.parents[1])]
        theirs = tensors(other)
        for name, ours in (item for item in tensors(one).items() if item[0].endswith("exp_avg_sq")):
            assert (ours.sqrt() - theirs[name].sqrt()).abs().max() <= 2e-3 * ours.max().sqrt() + 1e-7, name


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


class OneRank:
    """What `Run` does for a quantiser, with no other ranks."""

    def sum(self, parts, shape):
        return torch.stack(parts).sum(0)

    def draw(self, parts, shape):
        rows = torch.cat(parts)
        return rows[torch.randint(len(rows), shape[:1])]
