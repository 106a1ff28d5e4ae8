"""Tiny runs of train_gan.py."""

import os

import torch
from PIL import Image

import media
from support.vqvae import assert_no_alarm

TINY = "--size 8 --channel_max 8 --latent 8 --n_mlp 2 --batch 6 --n_sample 4 --log_every 1"


def train(jobs, out, *flags, ranks=1, data="demo", script="train_gan.py", **options):
    assert_no_alarm(jobs.run(script, data, TINY, "--out", out, *flags, ranks=ranks, **options).ok().text)
    return max((jobs.cwd / out / "checkpoint").glob("0*.pt"))


def sample(jobs, checkpoint, *flags, ranks=1):
    """The images of a folder, as [N, C, H, W] of grey levels."""
    out = jobs.cwd / f"out{len(os.listdir(jobs.cwd))}"
    jobs.run("sample.py", "--ckpt", checkpoint, *flags, out, ranks=ranks).ok()
    return torch.stack([media.to_tensor(Image.open(path)) for path in sorted(out.iterdir())]).int()


def assert_within_a_level(images, wanted):
    assert images.shape == wanted.shape and (images - media.to_uint8(wanted)).abs().max() <= 1
