"""A GAN to project into."""

from dataclasses import asdict

import torch

import media
from model.stylegan2 import Generator
from model.stylegan2_config import GANConfig

PIXELS = "--perceptual none"


def generator(**changes):
    torch.manual_seed(0)
    g = Generator(GANConfig(**{"size": (16, 16), "latent": 8, "w_dim": 8, "n_mlp": 1, "channel_max": 8} | changes))
    for name, parameter in g.requires_grad_(False).named_parameters():
        if name.endswith("noise_gain"):
            parameter.fill_(0.1)
        elif name.endswith("to_image.weight"):
            parameter *= 0.15  # so that the images stay in range
    return g


def save_gan(jobs, classes=(), **changes):
    """Writes gan.pt, and two of its images in in/, each in its class's folder."""
    g = generator(n_class=len(classes), **changes)
    file = {"format": 1, "kind": "gan", "step": None, "flags": {}, "data": {"classes": list(classes)}}
    torch.save(file | {"architecture": asdict(g.config), "state": {"g_ema": g.state_dict()}}, jobs.cwd / "gan.pt")
    for n, image in enumerate(g(torch.randn(2, 8), torch.arange(2))):
        media.save_image(image, jobs.cwd / "in" / (classes[n] if classes else "") / f"{'ab'[n]}.png")
    return g
