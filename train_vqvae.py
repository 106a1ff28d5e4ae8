"""Train a two-level VQ-VAE-2. The same command again resumes the run.

Example: torchrun --nproc_per_node=2 train_vqvae.py photos.zip --size 64 --batch 32 --iter 3000
"""

import copy
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam

import distributed as dist
import training
from dataset import Pictures
from errors import as_user_error
from media import fixed_crop
from metrics import Perceptual, Scorer, load_perceptual
from model import VQVAE, VQVAEConfig, update_average
from model.adversarial import (
    AdaptiveWeight,
    LeCam,
    PatchDiscriminator,
    feature_loss,
    r1_penalty,
    relativistic_loss,
)
from training import Run, flags

__all__: list[str] = []

GAN_RAMP, R1_EVERY = 400, 8  # steps


@dataclass
class Critic:
    """What --gan_start adds to a checkpoint."""

    discriminator: PatchDiscriminator
    d_optimizer: Adam
    lecam: LeCam
    adaptive: AdaptiveWeight


def adversarial_loss(
    args: Namespace, critic: Critic, step: int, out: Tensor, image: Tensor
) -> tuple[Tensor, Tensor]:
    """`out` as the other losses should see it, and the discriminator's loss on it."""
    ramp = (
        min(1, (step - args.gan_start) / GAN_RAMP) ** 2
    )  # an untrained discriminator's advice wrecks the codes
    out, judged = critic.adaptive.split(
        out, ramp
    )  # this weighs the gradient of `judged` on its way back
    critic.discriminator.requires_grad_(False)
    fake_score, fake_features = critic.discriminator(judged.clamp(-1, 1))
    real_score, real_features = critic.discriminator(image)
    critic.discriminator.requires_grad_(True)
    loss = feature_loss(fake_features, real_features).lerp(
        relativistic_loss(fake_score, real_score), args.fooling
    )
    # Only by overshooting can a decoder give pure black or white. Without that, D would win on the background alone.
    return torch.where((image.abs() == 1) & (out * image > 1), image, out), loss


def train_discriminator(
    args: Namespace, run: Run, critic: Critic, step: int, fakes: list[Tensor]
) -> None:
    penalize = args.r1 > 0 and step % R1_EVERY == 0
    for (image, _), fake in zip(run.micro_batches("d"), fakes):
        both = torch.cat([image, fake.clamp(-1, 1)]).requires_grad_(penalize)
        with run.autocast():
            scores, _ = critic.discriminator(both)
        d_loss = relativistic_loss(*scores.chunk(2))
        penalty = (
            args.r1 / 2 * R1_EVERY * r1_penalty(scores, both) / scores[0].numel() if penalize else 0
        )
        run.backward(d_loss + args.lecam * critic.lecam(*scores.chunk(2)) + penalty)
        run.log(d=d_loss)
    run.average_gradients(critic.discriminator)
    critic.lecam.update(run.sum, run.step(critic.d_optimizer))


@torch.no_grad()
def validate(args: Namespace, run: Run, model: VQVAE, scorer: Scorer) -> None:
    training_mode = model.training
    model.eval()
    scores = scorer.reconstructions(model.n_embed)
    for image, _ in run.val_batches():
        out, latent_loss, (top, bottom) = model(image)
        mse = (
            (out - image).square().mean((1, 2, 3))
        )  # for each image, so that a short last batch weighs less
        run.log(val_loss=mse + args.latent_weight * latent_loss, val_mse=mse)
        scores.add(out, image, top=top.codes, bottom=bottom.codes)
    run.log(**scores.finish("val_"))
    model.train(training_mode)


@torch.no_grad()
def reconstruct(model: VQVAE, images: Tensor, chunk: int) -> Tensor:
    """The images, then their reconstructions."""
    training_mode = model.training
    model.eval()
    outs = [model.decode(*model.encode(part)) for part in images.split(chunk)]
    model.train(training_mode)
    return torch.cat([images, *outs])


def train(
    args: Namespace,
    run: Run,
    model: VQVAE,
    optimizer: Adam,
    perceptual: Perceptual | None,
    scorer: Scorer,
    ema: VQVAE | None,
    critic: Critic | None,
) -> None:
    preview, _ = run.preview(args.n_sample)

    for step in run.steps():
        lr = args.lr * (
            training.cycle(step, run.total_steps, warmup=0.05) if args.sched == "cycle" else 1
        )
        training.set_lr(optimizer, lr)
        judge = critic if critic and step >= args.gan_start else None

        fakes = []
        seen = []
        for image, _ in run.micro_batches():
            with run.autocast():
                out, latent_loss, levels = model(image)
                extra: Tensor | float = 0.0
                if judge:
                    out, extra = adversarial_loss(args, judge, step, out, image)
                    fakes.append(out.detach())
                    run.log(g=extra, gan_weight=judge.adaptive.value)
                mse = F.mse_loss(out, image)
                if perceptual is not None:
                    distance = perceptual(out, image)
                    extra = extra + args.perceptual_weight * distance
                    run.log(perceptual=distance)
            if args.quantizer == "lfq":
                token, batch = (
                    sum(x.token_entropy for x in levels),
                    sum(x.batch_entropy for x in levels),
                )
                extra = extra + args.entropy_weight * (token - batch)
                run.log(token_entropy=token, batch_entropy=batch)
            run.backward(mse + args.latent_weight * latent_loss + extra)
            run.log(mse=mse, latent=latent_loss)
            seen.append(levels)

        run.average_gradients(model)
        if args.clip:
            clip_grad_norm_(model.parameters(), args.clip)
        if updated := run.step(optimizer):
            run.log(**model.update_codebooks(seen, run), lr=lr)
        if judge:
            judge.adaptive.update(run.sum, updated)
            training.set_lr(judge.d_optimizer, lr)
            train_discriminator(args, run, judge, step, fakes)
        if ema is not None:
            update_average(
                ema, model, min(args.ema_decay, step / (step + 9))
            )  # it forgets its random start

        if run.eval_due:
            validate(args, run, ema or model, scorer)
        if run.sample_due and dist.is_primary():
            run.save_image(
                reconstruct(ema or model, preview, run.micro_batch), columns=len(preview)
            )


def make_parser() -> flags.TrainingParser:
    demo = {"size": (32, 32), "batch": 32, "iter": 300, "sample_every": 100}
    parser = flags.TrainingParser(__doc__, "vqvae", demo, batch=128, lr=1e-3, epoch=560)
    parser.add_picture_flags(resample="bilinear")
    # A strong pull would freeze LFQ's signs.
    parser.add_defaults(lambda args: {"latent_weight": 0.01 if args.quantizer == "lfq" else 1.0})

    add = parser.architecture.add_argument
    add("--channel", type=flags.width, default=128, help="width of the encoders and decoders")
    add(
        "--n_res_block",
        type=flags.up_to(1000, 0),
        default=2,
        help="residual blocks in each of them",
    )
    add("--n_res_channel", type=flags.width, default=32, help="width inside a residual block")
    add("--embed_dim", type=flags.width, default=64, help="width of a code's vector")
    add(
        "--quantizer",
        choices=("vq", "fsq", "lfq"),
        default="vq",
        help="a learnt codebook, a grid, or signs",
    )
    add("--n_embed", type=flags.up_to(2**24), default=512, help="vq: codes on each level")
    add(
        "--levels",
        type=flags.list_of(flags.positive),
        default="8,8,8",
        help="fsq: the grid; it has their product",
    )
    add("--bits", type=flags.positive, default=9, help="lfq: there are 2^bits codes on each level")
    add("--old_relu", action="store_true", help="upstream's residual block from before 2021-01-23")

    add = parser.recipe.add_argument
    add(
        "--latent_weight",
        type=flags.weight,
        help="weight of the commitment loss (default: 1; lfq: 0.01)",
    )
    add(
        "--entropy_weight", type=flags.weight, default=0.005, help="lfq: weight of the entropy loss"
    )
    add(
        "--perceptual",
        default="none",
        help="a timm name such as vgg16.tv_in1k, a file of weights, lpips or none",
    )
    add("--perceptual_weight", type=flags.weight, default=0.1, help="weight of the perceptual loss")
    add(
        "--decay",
        type=flags.fraction,
        default=0.99,
        help="vq: of the codebook's moving average, for each step",
    )
    add(
        "--restart_below",
        type=flags.weight,
        default=0.1,
        help="vq: redraw codes under this share of the mean use",
    )
    add(
        "--sched",
        choices=("none", "cycle"),
        default="none",
        help="cycle: warm up for 5%%, then fall to zero",
    )
    add("--clip", type=flags.weight, default=0.0, help="the largest gradient norm; 0 does not clip")
    add(
        "--ema_decay",
        type=flags.fraction,
        default=0.0,
        help="keep a moving average of the weights; 0 keeps none",
    )
    add("--n_sample", type=flags.samples, default=12, help="images in each sample sheet")

    add = parser.add_argument_group("an adversarial loss, for sharper images").add_argument
    add(
        "--gan_start",
        type=flags.natural,
        help="the step at which a patch discriminator joins (default: never)",
    )
    add(
        "--gan_weight",
        type=flags.rate,
        default=2.0,
        help="its gradient as a share of the other losses'",
    )
    add(
        "--gan_weight_max",
        type=flags.weight,
        default=1.0,
        help="bound on the adaptive weight that gives this share",
    )
    add(
        "--fooling",
        type=flags.fraction,
        default=0.03,
        help="the loss's share for fooling it, beside matching features",
    )
    add(
        "--r1",
        type=flags.weight,
        default=0.003,
        help="weight of its gradient penalty; 0 turns it off",
    )
    add("--lecam", type=flags.weight, default=0.001, help="weight of the LeCam regulariser")
    return parser


@training.command
def main() -> None:
    args = training.setup(make_parser())
    own = {
        "vq": ["n_embed", "decay", "restart_below"],
        "fsq": ["levels"],
        "lfq": ["bits", "entropy_weight"],
    }
    unused = [name for kind, names in own.items() if kind != args.quantizer for name in names]
    training.warn_unused(args, f"with --quantizer {args.quantizer}", *unused)
    if args.gan_start is None:
        training.warn_unused(
            args, "without --gan_start", "gan_weight", "gan_weight_max", "fooling", "r1", "lecam"
        )
    with as_user_error():
        config = VQVAEConfig(**args.architecture)

    fit = {"size": args.size, "channels": args.channels, "resample": args.resample}
    data = Pictures(args.path, **fit, crop=args.crop, mirror=args.mirror, held_out=args.val)
    val = Pictures(args.val, **fit, crop=fixed_crop(args.crop)) if args.val else None
    perceptual = load_perceptual(args.perceptual, args.device)
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)

    model = VQVAE(config, args.decay, args.restart_below).to(args.device)
    optimizer = Adam(model.parameters(), lr=args.lr, betas=(0.9, 0.99), fused=True)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer}
    ema = critic = None
    if args.ema_decay:
        ema = state["ema"] = copy.deepcopy(model).eval().requires_grad_(False)
    if args.gan_start is not None:
        discriminator = PatchDiscriminator(args.channels, args.size).to(args.device)
        d_optimizer = Adam(discriminator.parameters(), args.lr, betas=(0.0, 0.99), fused=True)
        adaptive = AdaptiveWeight(args.device, args.gan_weight, args.gan_weight_max)
        state |= vars(critic := Critic(discriminator, d_optimizer, LeCam(args.device), adaptive))
    if args.compile:
        model.compile()

    cap = 2**21 // (args.size[0] * args.size[1])  # 32 images of 256 px
    fixed = args.quantizer == "lfq"  # its batch entropy is that of a micro-batch
    run = Run(args, data, val=val, max_micro_batch=cap, fixed_micro_batch=fixed, **state)
    train(args, run, model, optimizer, perceptual, scorer, ema, critic)

    sample = training.command_line(
        "sample", "--ckpt", run.checkpoint, "--input", args.path, f"{args.out}/result.png"
    )
    training.notice(f"To see its reconstructions:\n  {sample}")


if __name__ == "__main__":
    main()
