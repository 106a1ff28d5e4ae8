"""Train a MagViT2 tokenizer on video, or with --frames 1 on images.

Running the same command again resumes the run.

Example: torchrun --nproc_per_node=2 train_magvit.py clips/ --size 64 --frames 9 --iter 5000
"""

from argparse import Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import distributed as dist
import tokenizer_training as shared
import training
from errors import UserError, as_user_error
from model.average import make_average, update_average
from model.magvit import MagViT, MagViTConfig
from model.magvit_gan import ClipDiscriminator
from model.quantize import QUANTIZERS, Quantized
from sources.data import Data
from training import Run, flags

# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "small": {
        "size": (32, 32), "frames": 9, "channel": 16, "channel_mult": (1, 1, 2), "n_res_block": 1,
        "space_compression": 4, "quantizer": "vq", "n_embed": 512, "embed_dim": 8,
        "batch": 4, "micro_batch": 4, "iter": 3000, "mirror": True,
        "lr": 2e-3, "warmup": 50, "sched": "linear", "ema_decay": 0.99, "gan_weight": 0,
    },
    "paper": {  # the paper's network, with Open-MAGVIT2's recipe for UCF-101 (docs/magvit.md)
        **asdict(MagViTConfig()), "frames": 17, "crop": "random", "batch": 128, "iter": 149_000,
        "lr": 1e-4, "betas": (0.5, 0.9), "warmup": 149, "sched": "cosine", "clip": 0,
        "mse_weight": 0, "l1_weight": 1, "commit_weight": 0.25, "entropy_weight": 0.1,
        "sharpness": 400, "perceptual": "lpips", "perceptual_weight": 1, "every_frame": True,
        "gan_start": 0, "gan_loss": "hinge_logistic", "gan_weight": 0.3, "gan_fixed": True,
        "d_betas": (0.5, 0.9), "r1": 0, "lecam": 0.05,
    },
}
DEMO = {
    "size": (32, 32), "frames": 5, "channel": 16, "channel_mult": (1,), "n_res_block": 1,
    "space_compression": 4, "batch": 4, "micro_batch": 2, "iter": 500,
    "lr": 1e-3, "warmup": 20, "gan_start": 480,
}
# fmt: on


def tokenizer_losses(
    run: Run, out: Tensor, clip: Tensor, levels: dict[str, Quantized], perceptual: shared.Perceptual
) -> dict[str, Tensor]:
    """Each loss is logged under its name, and weighted by the flag `--NAME_weight`, if any."""
    losses = {"mse": F.mse_loss(out, clip), "commit": levels["code"].loss}
    if run.args.l1_weight:
        losses["l1"] = F.l1_loss(out, clip)
    if perceptual is not None and run.args.every_frame:
        losses["perceptual"] = perceptual(*(x.transpose(1, 2).flatten(0, 1) for x in (out, clip)))
    elif perceptual is not None:  # on one random frame, which is much cheaper
        rows = torch.arange(len(clip), device=clip.device)
        frames = (run.rand(len(clip)) * clip.shape[2]).long()
        losses["perceptual"] = perceptual(out[rows, :, frames], clip[rows, :, frames])
    return losses


def train(args: Namespace, data: Data, val: Data | None, model: MagViT) -> Run:
    perceptual = shared.open_perceptual(args)
    optimizer = torch.optim.Adam(model.parameters(), args.lr, args.betas, fused=True)
    ema = make_average(model) if args.ema_decay else None
    adversary = shared.Adversary(args, lambda: ClipDiscriminator(model.config))
    if args.compile:
        model.compile()

    state = {"model": model, "ema": ema, "optimizer": optimizer, **adversary.state}
    cap = 2**26 // (args.frames * args.size[0] * args.size[1] * args.channel)  # 1 with --cfg paper
    run = Run(args, data, val=val, max_micro_batch=cap, watch="mse", **state)
    if adversary.state and not adversary.active(run.total_steps):
        training.notice(f"This run ends before the discriminator joins, at step {args.gan_start}.")
    validate = shared.Validator(
        args, val, partial(tokenizer_losses, run, perceptual=perceptual), adversary
    )
    check_codebook = shared.CodebookCheck(run, model)
    preview, _ = run.preview(args.n_sample)

    for step in run.steps():
        lr = training.learning_rate(args.lr, step, run.total_steps, args.sched, args.warmup)
        training.set_lr(optimizer, lr)

        outputs = []
        quantizer_losses = shared.QuantizerLosses(run, model)
        for clip, _ in run.micro_batches("g"):  # this rank's share of the batch
            with run.autocast():
                out, levels = model(clip)
                out, gan_losses = adversary.generator_loss(run, step, out, clip)
                losses = tokenizer_losses(run, out, clip, levels, perceptual)
                losses |= quantizer_losses(levels) | gan_losses
            run.backward(shared.weighted_sum(args, losses))
            run.log(**losses)
            outputs.append(levels["code"])

        run.average_gradients(model)
        if args.clip:
            clip_grad_norm_(model.parameters(), args.clip)
        updated = run.step(optimizer)  # False if the gradient was not finite
        if updated:
            usage = model.quantizer.update(outputs, run)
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
                frames = torch.cat([preview, out], 2).transpose(1, 2).flatten(0, 1)
                run.save_image(frames, columns=max(2, args.frames))  # each clip above its output
    return run


def make_parser() -> flags.TrainingParser:
    parser = flags.TrainingParser(__doc__, "magvit", DEMO, batch=32, lr=3e-4, iter=200_000)
    parser.add_presets(list(PRESETS), lambda args: PRESETS.get(args.cfg, {}))
    parser.add_picture_flags(resample="bilinear")
    parser.add_data_flags(video=True)
    parser.add_schedule_flags(warmup=1000, decay="linear")

    add, widths = parser.architecture.add_argument, flags.list_of(flags.width)
    add("--channel", type=flags.width, default=64, help="base width, also of the discriminator")
    add("--channel_mult", type=widths, default="1,2,2,4", help="width factors; the last repeats")
    add("--n_res_block", type=flags.depth, default=2, help="residual blocks on each level")
    add("--space_compression", type=flags.positive, default=8, help="pixels per token, on a side")
    add("--time_compression", type=flags.positive, default=4, help="frames per token")
    add("--space_attention", action=flags.Switch, default=False, help="attention within a frame")
    add("--time_attention", type=flags.natural, default=0, help="frames to attend over; 0 is off")
    add("--embed_dim", type=flags.width, default=18, help="fsq, vq: width of a token's vector")

    add = parser.recipe.add_argument
    add("--frames", type=flags.positive, default=17, help="1 plus a multiple of --time_compression")
    add("--frame_stride", type=flags.positive, default=1, help="take every nth frame")
    add("--mse_weight", type=flags.weight, default=5.0, help="weight of the squared error")
    add("--l1_weight", type=flags.weight, default=0.0, help="weight of the absolute error")
    add("--every_frame", action=flags.Switch, help="perceptual loss on all frames, not on one")
    add("--betas", type=flags.betas, default="0.9,0.99", help="Adam's")
    add("--commit_weight", type=flags.weight, default=0.05, help="weight of the commitment loss")
    add("--activation_checkpointing", action=flags.Switch, help="less memory, but a slower step")

    shared.add_tokenizer_flags(parser)
    parser.set_defaults(size="128", clip=1.0, ema_decay=0.999, n_sample=4, entropy_weight=0.02)
    parser.set_defaults(quantizer="lfq", bits=18, levels="8,8,8,5,5,5", n_embed=1024)
    parser.set_defaults(gan_start=10_000, gan_loss="logistic", gan_weight=0.1, gan_ramp=0)
    parser.set_defaults(adversarial_share=1.0, r1=10.0, d_reg_every=16)
    return parser


@training.command
def main() -> None:
    args = training.setup(make_parser())
    if QUANTIZERS[args.quantizer].width_option != "embed_dim":
        training.warn_unused(args, f"with --quantizer {args.quantizer}", "embed_dim")
    if args.perceptual == "none":
        training.warn_unused(args, "without --perceptual", "every_frame")
    slow_conv3d = torch.__version__.startswith("2.9.") and args.device.type == "cuda"
    if slow_conv3d and args.amp != "off":  # pytorch#166122
        raise UserError(
            "torch 2.9 runs half-precision 3D convolutions without cuDNN, in several times the "
            "time and memory. Install torch 2.10 or later, or give --amp off."
        )
    config = training.make_config(MagViTConfig, args)
    with as_user_error():
        config.check_frames(args.frames)
        model = MagViT(config, bool(args.activation_checkpointing), **shared.quantizer_recipe(args))

    data, val = training.open_data(args)
    args.fps = data.base_spec.fps  # so that a resume reads at the same rate
    run = train(args, data, val, model.to(args.device))

    sample = run.sample_command("--input", args.path, Path(args.out, "result.png"))
    training.notice(f"To see its reconstructions:\n  {sample}")


if __name__ == "__main__":
    main()
