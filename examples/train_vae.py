"""A complete trainer for a new kind of model, a small VAE. Copy it and change it.

Example: python . examples/train_vae.py photos.zip --size 32 --iter 2000
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import training
from model import KINDS, Kind
from training import Run, flags


@dataclass
class Config:  # the flags of the group `architecture`
    size: tuple[int, int]
    channels: int
    latent: int


class VAE(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, shape = config, (config.channels, *config.size)
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 256), nn.SiLU())
        self.mean, self.log_std = nn.Linear(256, config.latent), nn.Linear(256, config.latent)
        hidden = nn.Linear(config.latent, 256), nn.SiLU()
        self.decoder = nn.Sequential(
            *hidden, nn.Linear(256, math.prod(shape)), nn.Unflatten(1, shape)
        )

    def generate(
        self, seeds: Sequence[int], labels: Tensor | None = None, temperature: float = 1.0
    ) -> Tensor:
        """sample.py and evaluate.py call this, with --temp as `temperature`."""
        z = [
            torch.randn(self.config.latent, generator=torch.Generator().manual_seed(seed))
            for seed in seeds
        ]
        return self.decoder(temperature * torch.stack(z).to(self.mean.weight))


KINDS["vae"] = Kind(Config, VAE)


@training.command
def main() -> None:
    parser = flags.TrainingParser(
        __doc__, "vae", demo={"size": (16, 16)}, batch=64, lr=1e-3, iter=1000
    )
    parser.add_picture_flags(resample="lanczos")
    parser.add_data_flags()
    parser.architecture.add_argument("--latent", type=flags.width, default=32, help="width of z")
    args = training.setup(parser)

    data, _ = training.open_data(args)
    model = VAE(Config(**args.architecture)).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    run = Run(args, data, model=model, optimizer=optimizer)

    for _ in run.steps():
        for image, _label in run.micro_batches():
            hidden = model.encoder(image)
            mean, log_std = model.mean(hidden), model.log_std(hidden)
            out = model.decoder(mean + log_std.exp() * run.randn(*mean.shape))
            error = (out - image).square().sum((1, 2, 3)).mean()
            kl = ((mean.square() + (2 * log_std).exp() - 1) / 2 - log_std).sum(1).mean()
            run.backward(error + kl)
            run.log(error=error, kl=kl)
        run.average_gradients(model)
        run.step(optimizer)
        if run.sample_due:
            run.save_image(model.generate(range(64)))

    sample = training.command_line(
        "sample", "--kinds", __file__, "--ckpt", run.checkpoint, "out.png"
    )
    training.notice(f"To sample from it:\n  {sample}")


if __name__ == "__main__":
    main()
