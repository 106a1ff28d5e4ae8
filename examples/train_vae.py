"""A complete trainer for a new kind of model, a small class-conditional VAE. Copy it and change it.

Example: python . examples/train_vae.py photos.zip --size 32 --cond --iter 2000
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import training
from model import KINDS, Kind
from training import Run, flags


@dataclass
class Config:  # the flags of the group `architecture`, and what the data decides
    size: tuple[int, int]
    channels: int
    latent: int
    num_classes: int = 0


class VAE(nn.Module):
    class_table = ("label.weight", 0)  # so that --finetune can match classes by name

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        shape = (config.channels, *config.size)
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 256), nn.SiLU())
        self.mean = nn.Linear(256, config.latent)
        self.log_std = nn.Linear(256, config.latent)
        self.label = nn.Embedding(max(1, config.num_classes), 256)
        self.hidden = nn.Linear(config.latent, 256)
        self.pixels = nn.Sequential(nn.Linear(256, math.prod(shape)), nn.Unflatten(1, shape))

    def decode(self, z: Tensor, labels: Tensor) -> Tensor:
        return self.pixels(F.silu(self.hidden(z) + self.label(labels)))

    def generate(self, seeds: Sequence[int], labels: Tensor, z_limit: float = 3.0) -> Tensor:
        """sample.py and evaluate.py call this. Each keyword becomes a flag, here --z_limit."""
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        z = torch.stack([torch.randn(self.config.latent, generator=x) for x in generators])
        return self.decode(z.clamp(-z_limit, z_limit).to(labels.device), labels)


KINDS["vae"] = Kind(Config, VAE)


@training.command
def main() -> None:
    parser = flags.TrainingParser(
        __doc__, "vae", demo={"size": (16, 16)}, batch=64, lr=1e-3, iter=1000
    )
    parser.add_picture_flags(resample="lanczos")
    parser.add_data_flags()
    parser.architecture.add_argument("--latent", type=flags.width, default=32, help="width of z")
    parser.recipe.add_argument("--cond", action=flags.Switch, help="condition on labels")
    args = training.setup(parser)

    data, _ = training.open_data(args)
    model = VAE(Config(**args.architecture, num_classes=len(data.classes))).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    run = Run(args, data, model=model, optimizer=optimizer)

    _, labels = run.preview(64)

    for _ in run.steps():
        for image, label in run.micro_batches():
            hidden = model.encoder(image)
            mean, log_std = model.mean(hidden), model.log_std(hidden)
            out = model.decode(mean + log_std.exp() * run.randn(*mean.shape), label)
            error = (out - image).square().sum((1, 2, 3)).mean()
            kl = ((mean.square() + (2 * log_std).exp() - 1) / 2 - log_std).sum(1).mean()
            run.backward(error + kl)
            run.log(error=error, kl=kl)
        run.average_gradients(model)
        run.step(optimizer)
        if run.sample_due:
            run.save_image(model.generate(range(len(labels)), labels))

    training.notice(f"To sample from it:\n  {run.sample_command('--kinds', __file__, 'out.png')}")


if __name__ == "__main__":
    main()
