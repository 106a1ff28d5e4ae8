"""Train a two-level VQ-VAE-2. Running the same command again resumes the run.

Example: torchrun --nproc_per_node=2 train_vqvae.py photos.zip --size 64 --batch 32 --iter 3000
"""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import distributed as dist
import tokenizer_training as shared
import training
from errors import as_user_error
from model.adversarial import PatchDiscriminator
from model.average import make_average, update_average
from model.quantize import QUANTIZERS, Quantized
from model.vqvae import VQVAE, VQVAEConfig
from sources.data import Data
from training import Run, flags


def tokenizer_losses(
    out: Tensor, image: Tensor, levels: dict[str, Quantized], perceptual: shared.Perceptual
) -> dict[str, Tensor]:
    """Each loss is logged under its name, and weighted by the flag `--NAME_weight`, if any."""
    losses = {"mse": F.mse_loss(out, image), "latent": levels["top"].loss + levels["bottom"].loss}
    if perceptual is not None:
        losses["perceptual"] = perceptual(out, image)
    return losses


def train(args: Namespace, data: Data, val: Data | None, model: VQVAE) -> Run:
    perceptual = shared.open_perceptual(args)
    optimizer = torch.optim.Adam(model.parameters(), args.lr, betas=(0.9, 0.99), fused=True)
    ema = make_average(model) if args.ema_decay else None
    adversary = shared.Adversary(args, lambda: PatchDiscriminator(args.channels, args.size))
    if args.compile:
        model.compile()

    state = {"model": model, "optimizer": optimizer, "ema": ema, **adversary.state}
    cap = 2**21 // (args.size[0] * args.size[1])  # 32 images of 256 px
    run = Run(args, data, val=val, max_micro_batch=cap, watch="mse", **state)
    validate = shared.Validator(
        args, val, partial(tokenizer_losses, perceptual=perceptual), adversary
    )
    check_codebook = shared.CodebookCheck(run, model)
    preview, _ = run.preview(args.n_sample)

    for step in run.steps():
        lr = training.learning_rate(
            args.lr, step, run.total_steps, args.sched, args.warmup, peak=0.05
        )
        training.set_lr(optimizer, lr)

        outputs = []
        quantizer_losses = shared.QuantizerLosses(run, model)
        for image, _ in run.micro_batches():  # this rank's share of the batch
            with run.autocast():
                out, levels = model(image)
                out, gan_losses = adversary.generator_loss(run, step, out, image)
                losses = tokenizer_losses(out, image, levels, perceptual)
                losses |= quantizer_losses(levels) | gan_losses
            run.backward(shared.weighted_sum(args, losses))
            run.log(**losses)
            outputs.append(levels)

        run.average_gradients(model)
        if args.clip:
            clip_grad_norm_(model.parameters(), args.clip)
        updated = run.step(optimizer)  # False if the gradient was not finite
        if updated:
            usage = model.update_codebooks(outputs, run)
            check_codebook(step, usage)
            run.log(**usage, lr=lr)
        adversary.update(run, step, lr, updated)
        if ema is not None:
            update_average(ema, model, args.ema_decay, step)

        if run.eval_due:
            validate(run, step, ema or model)
        if run.sample_due and dist.is_primary():
            with run.sampling():
                out = shared.reconstruct(ema or model, preview, run.micro_batch)
                run.save_image(torch.cat([preview, out]), columns=len(preview))
    return run


def make_parser() -> flags.TrainingParser:
    demo = {"size": (32, 32), "batch": 32, "iter": 300, "sample_every": 100}
    parser = flags.TrainingParser(__doc__, "vqvae", demo, batch=128, lr=1e-3, epoch=560)
    parser.add_picture_flags(resample="bilinear")
    parser.add_data_flags()
    parser.add_schedule_flags()

    add = parser.architecture.add_argument
    add("--channel", type=flags.width, default=128, help="width of the encoders and decoders")
    add("--n_res_block", type=flags.up_to(1000, 0), default=2, help="residual blocks in each")
    add("--n_res_channel", type=flags.width, default=32, help="width inside a residual block")
    add("--embed_dim", type=flags.width, default=64, help="width of a code's vector")
    add("--old_relu", action="store_true", help="upstream's residual block from before 2021-01-23")

    add = parser.recipe.add_argument
    add("--latent_weight", type=flags.weight, help="commitment weight (default: 1; lfq: 0.01)")
    parser.add_defaults(lambda args: {"latent_weight": QUANTIZERS[args.quantizer].latent_weight})
    shared.add_tokenizer_flags(parser)
    return parser


@training.command
def main() -> None:
    args = training.setup(make_parser())
    config = training.make_config(VQVAEConfig, args)
    with as_user_error():
        model = VQVAE(config, **shared.quantizer_recipe(args))

    data, val = training.open_data(args)
    run = train(args, data, val, model.to(args.device))

    sample = run.sample_command("--input", args.path, Path(args.out, "result.png"))
    training.notice(f"To see its reconstructions:\n  {sample}")


if __name__ == "__main__":
    main()
