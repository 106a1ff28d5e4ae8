"""Train a MagViT2 tokenizer on video, or with --frames 1 on images. The same command again resumes the run.

Example: torchrun --nproc_per_node=2 train_magvit.py clips/ --size 64 --frames 9 --channel 32 --batch 8 --iter 5000
"""

import copy
from argparse import BooleanOptionalAction, Namespace
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam

import distributed as dist
import training
from clips import Clips
from errors import as_user_error
from media import fixed_crop
from metrics import Perceptual, Scorer, load_perceptual
from model import ClipDiscriminator, MagViT, MagViTConfig, update_average
from model.adversarial import (
    AdaptiveWeight,
    LeCam,
    d_logistic_loss,
    g_nonsaturating_loss,
    r1_penalty,
)
from training import Run, flags

__all__: list[str] = []

PAPER_RECIPE = {
    "frames": 17,
    "lr": 1e-4,
    "commit_weight": 0.25,
    "entropy_weight": 0.1,
    "perceptual": "vgg16.tv_in1k",
}
SMALL = {
    "size": (32, 32),
    "frames": 9,
    "channel": 16,
    "channel_mult": (1, 1, 2),
    "n_res_block": 1,
    "space_compression": 4,
}
SMALL |= {
    "quantizer": "vq",
    "n_embed": 512,
    "embed_dim": 8,
    "batch": 4,
    "micro_batch": 4,
    "iter": 3000,
    "mirror": True,
}
SMALL |= {"lr": 2e-3, "warmup": 50, "decay_lr": True, "ema_decay": 0.99, "gan_weight": 0}
PRESETS = {
    "small": SMALL,
    "paper": asdict(MagViTConfig()) | PAPER_RECIPE,
}  # the config's defaults are the paper's


@dataclass
class State:
    """All that a checkpoint holds."""

    model: MagViT
    ema: MagViT
    optimizer: Adam
    discriminator: ClipDiscriminator
    d_optimizer: Adam
    lecam: LeCam
    adaptive: AdaptiveWeight


def perceptual_loss(run: Run, perceptual: Perceptual, out: Tensor, clip: Tensor) -> Tensor:
    """On one random frame of each clip: all of them would cost more than the tokenizer does."""
    rows, frames = (
        torch.arange(len(clip), device=clip.device),
        (run.rand(len(clip)) * clip.shape[2]).long(),
    )
    return perceptual(out[rows, :, frames], clip[rows, :, frames])


def train_tokenizer(
    args: Namespace, run: Run, state: State, perceptual: Perceptual | None, adversarial: bool
) -> list[Tensor]:
    """One update. Returns each micro-batch's reconstruction."""
    model, fakes, seen = state.model, [], []
    for clip in run.micro_batches("g"):
        with run.autocast():
            out, quantized = model(clip)
            out, judged = state.adaptive.split(out) if adversarial else (out, out)
            mse = F.mse_loss(out, clip)
            entropy = (
                quantized.token_entropy - quantized.batch_entropy
            )  # negative when it goes well
            loss = (
                args.mse_weight * mse
                + args.commit_weight * quantized.loss
                + args.entropy_weight * entropy
            )
            run.log(mse=mse, commit=quantized.loss)
            if args.quantizer == "lfq":
                run.log(
                    entropy=entropy,
                    token_entropy=quantized.token_entropy,
                    batch_entropy=quantized.batch_entropy,
                )
            if perceptual is not None:
                distance = perceptual_loss(run, perceptual, out, clip)
                loss = loss + args.perceptual_weight * distance
                run.log(perceptual=distance)
            if adversarial:
                g_loss = g_nonsaturating_loss(state.discriminator(judged))
                loss = loss + g_loss  # its gradient is weighted on the way back through `judged`
                run.log(g=g_loss, gan_weight=state.adaptive.value)
                fakes.append(out.detach())
        run.backward(
            loss, inputs=[p for p in model.parameters() if p.requires_grad]
        )  # not the discriminator's
        seen.append(quantized)

    run.average_gradients(model)
    if args.clip:
        clip_grad_norm_(model.parameters(), args.clip)
    if updated := run.step(state.optimizer):
        run.log(**model.quantizer.update(seen, run))
    if adversarial:
        state.adaptive.update(run.sum, updated)
    return fakes


def train_discriminator(
    args: Namespace, run: Run, state: State, fakes: list[Tensor], penalize: bool
) -> None:
    discriminator = state.discriminator
    for clip, fake in zip(run.micro_batches("d"), fakes):
        with run.autocast():
            real_score, fake_score = discriminator(torch.cat([clip, fake])).chunk(2)
        d_loss, lecam = d_logistic_loss(real_score, fake_score), state.lecam(real_score, fake_score)
        run.backward(d_loss + args.lecam * lecam)
        run.log(d=d_loss, lecam=lecam, real_score=real_score, fake_score=fake_score)
        if penalize:  # in float32, as its inner gradient has no loss scale, and past --compile, which has no second one
            real = clip.detach().requires_grad_()
            r1 = r1_penalty(discriminator.forward(real), real)
            run.backward(args.r1 / 2 * args.d_reg_every * r1)
            run.log(r1=r1)

    run.average_gradients(discriminator)
    if args.clip:
        clip_grad_norm_(discriminator.parameters(), args.clip)
    state.lecam.update(run.sum, run.step(state.d_optimizer))


@torch.no_grad()
def validate(run: Run, ema: MagViT, scorer: Scorer) -> None:
    scores = scorer.reconstructions(ema.n_embed)
    for clip in run.val_batches():
        out, quantized = ema(clip)
        scores.add(out, clip, code=quantized.codes)
        run.log(val_loss=(out - clip).square().mean((1, 2, 3, 4)))
    run.log(**scores.finish("val_"))


@torch.no_grad()
def reconstruct(ema: MagViT, clips: Tensor, chunk: int) -> Tensor:
    """Each clip's frames, then their reconstructions."""
    outs = torch.cat([ema(part)[0] for part in clips.split(chunk)])
    return torch.cat([clips, outs], 2).transpose(1, 2).flatten(0, 1)


def train(
    args: Namespace, run: Run, state: State, perceptual: Perceptual | None, scorer: Scorer
) -> None:
    preview = run.preview(args.n_sample)

    for step in run.steps():
        warm = min(1, step / max(1, args.warmup))
        training.set_lr(
            state.optimizer,
            args.lr * warm * (1 - step / (run.total_steps + 1) if args.decay_lr else 1),
        )
        training.set_lr(state.d_optimizer, state.optimizer.param_groups[0]["lr"])

        adversarial = args.gan_weight > 0 and step >= args.gan_start
        fakes = train_tokenizer(args, run, state, perceptual, adversarial)
        if adversarial:
            train_discriminator(
                args, run, state, fakes, penalize=args.r1 > 0 and step % args.d_reg_every == 0
            )
        update_average(
            state.ema, state.model, min(args.ema_decay, step / (step + 9))
        )  # it forgets its random start
        run.log(lr=state.optimizer.param_groups[0]["lr"])

        if run.eval_due:
            validate(run, state.ema, scorer)
        if run.sample_due and dist.is_primary():
            run.save_image(
                reconstruct(state.ema, preview, run.micro_batch), columns=max(2, args.frames)
            )


def make_parser() -> flags.TrainingParser:
    demo = {
        "size": (32, 32),
        "frames": 5,
        "channel": 16,
        "channel_mult": (1,),
        "n_res_block": 1,
        "iter": 500,
    }
    demo |= {
        "space_compression": 4,
        "batch": 4,
        "micro_batch": 2,
        "lr": 1e-3,
        "warmup": 20,
        "gan_start": 480,
    }
    parser = flags.TrainingParser(__doc__, "magvit", demo, batch=32, lr=3e-4, iter=200_000)
    parser.add_presets(list(PRESETS), lambda args: PRESETS.get(args.cfg, {}))
    parser.add_picture_flags(resample="bilinear")
    parser.set_defaults(size="128")
    numbers = flags.list_of(flags.width)

    add = parser.architecture.add_argument
    add(
        "--channel",
        type=flags.width,
        default=64,
        help="width of the first level, and of the discriminator's",
    )
    add(
        "--channel_mult",
        type=numbers,
        default="1,2,2,4",
        help="each level's width, in --channel; the last repeats",
    )
    add("--n_res_block", type=flags.depth, default=2, help="residual blocks on each level")
    add(
        "--space_compression",
        type=flags.positive,
        default=8,
        help="pixels along a token's side; a power of 2",
    )
    add(
        "--time_compression",
        type=flags.positive,
        default=4,
        help="frames under a token; a power of 2",
    )
    add(
        "--space_attention",
        action=BooleanOptionalAction,
        default=False,
        help="attend within each frame of tokens",
    )
    add(
        "--time_attention",
        type=flags.natural,
        default=0,
        help="attend to this many frames of tokens; 0 does not",
    )
    add(
        "--quantizer",
        choices=("lfq", "fsq", "vq"),
        default="lfq",
        help="signs, a grid, or a learnt codebook",
    )
    add("--embed_dim", type=flags.width, default=18, help="fsq, vq: width of a token's vector")
    add("--bits", type=flags.positive, default=18, help="lfq: there are 2^bits codes")
    add("--levels", type=numbers, default="8,8,8,5,5,5", help="fsq: the grid; it has their product")
    add("--n_embed", type=flags.up_to(2**24), default=1024, help="vq: codes")

    add = parser.recipe.add_argument
    add(
        "--frames",
        type=flags.positive,
        default=17,
        help="in a sample: 1, plus a multiple of --time_compression",
    )
    add("--frame_stride", type=flags.positive, default=1, help="take every nth frame")
    add("--mse_weight", type=flags.weight, default=5.0, help="weight of the reconstruction loss")
    add("--commit_weight", type=flags.weight, default=0.05, help="weight of the commitment loss")
    add("--entropy_weight", type=flags.weight, default=0.02, help="lfq: weight of the entropy loss")
    add(
        "--perceptual",
        default="none",
        help="a timm name such as vgg16.tv_in1k, a file of weights, lpips or none",
    )
    add("--perceptual_weight", type=flags.weight, default=0.1, help="weight of the perceptual loss")
    add(
        "--gan_start",
        type=flags.natural,
        default=10_000,
        help="the step at which the discriminator joins",
    )
    add(
        "--gan_weight",
        type=flags.weight,
        default=0.1,
        help="its gradient as a share of the others'; 0 is no GAN",
    )
    add(
        "--gan_weight_max",
        type=flags.weight,
        default=1.0,
        help="bound on the adaptive weight that gives this share",
    )
    add("--r1", type=flags.weight, default=10.0, help="gamma of the gradient penalty")
    add("--d_reg_every", type=flags.positive, default=16, help="steps between gradient penalties")
    add("--lecam", type=flags.weight, default=0.001, help="weight of the LeCam regulariser")
    add(
        "--warmup",
        type=flags.natural,
        default=1000,
        help="steps over which the learning rate rises",
    )
    add("--decay_lr", action=BooleanOptionalAction, help="then let it fall in a line to zero")
    add(
        "--ema_decay",
        type=flags.fraction,
        default=0.999,
        help="of the weights' moving average, for each step",
    )
    add("--clip", type=flags.weight, default=1.0, help="the largest gradient norm; 0 does not clip")
    add(
        "--activation_checkpointing",
        action=BooleanOptionalAction,
        help="less memory, for a slower step",
    )
    add("--n_sample", type=flags.samples, default=4, help="clips in each sample sheet")
    return parser


@training.command
def main() -> None:
    args = training.setup(make_parser())
    own = {
        "lfq": ["bits", "entropy_weight"],
        "fsq": ["embed_dim", "levels"],
        "vq": ["embed_dim", "n_embed"],
    }
    unused = sorted({name for names in own.values() for name in names} - set(own[args.quantizer]))
    training.warn_unused(args, f"with --quantizer {args.quantizer}", *unused)
    if not args.gan_weight:
        training.warn_unused(
            args, "with --gan_weight 0", "gan_start", "gan_weight_max", "r1", "d_reg_every", "lecam"
        )
    with as_user_error():
        config = MagViTConfig(**args.architecture)
        config.check_frames(args.frames)

    window = {
        "size": args.size,
        "channels": args.channels,
        "frames": args.frames,
        "stride": args.frame_stride,
    }
    window.update(resample=args.resample, together=True)
    data = Clips(
        args.path, **window, shift=True, crop=args.crop, mirror=args.mirror, held_out=args.val
    )
    val = Clips(args.val, **window, crop=fixed_crop(args.crop)) if args.val else None
    perceptual = load_perceptual(args.perceptual, args.device)
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)

    model = MagViT(config, recompute=bool(args.activation_checkpointing)).to(args.device)
    discriminator = ClipDiscriminator(config).to(args.device)
    state = State(
        model=model,
        ema=copy.deepcopy(model).eval().requires_grad_(False),
        optimizer=Adam(model.parameters(), args.lr, betas=(0.9, 0.99), fused=True),
        discriminator=discriminator,
        d_optimizer=Adam(discriminator.parameters(), args.lr, betas=(0.0, 0.99), fused=True),
        lecam=LeCam(args.device),
        adaptive=AdaptiveWeight(args.device, args.gan_weight, args.gan_weight_max),
    )
    if args.compile:
        model.compile()
        discriminator.compile()

    cap = 2**26 // (
        args.frames * args.size[0] * args.size[1] * args.channel
    )  # one clip of the paper's shape
    run = Run(
        args,
        data,
        val=val,
        max_micro_batch=cap,
        fixed_micro_batch=args.quantizer == "lfq",
        **vars(state),
    )
    if args.gan_weight and args.gan_start > run.total_steps:
        training.notice(
            f"This run ends before the discriminator joins, at --gan_start {args.gan_start}."
        )
    train(args, run, state, perceptual, scorer)

    sample = training.command_line(
        "sample", "--ckpt", run.checkpoint, "--input", args.path, f"{args.out}/result.png"
    )
    training.notice(f"To see its reconstructions:\n  {sample}")


if __name__ == "__main__":
    main()
