"""Train StyleGAN2, optionally with ADA. Running the same command again resumes the run.

--batch is the global batch, and not per GPU as in rosinality's script. Without --cfg the recipe is
rosinality's. `--cfg small` learns 32 px images in minutes on a CPU. The other presets are NVlabs'.

Example: torchrun --nproc_per_node=2 train_gan.py photos.zip --size 128 --cfg auto --kimg 1000
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam

import distributed as dist
import training
from cli import upstream
from errors import as_user_error
from metrics import Scorer
from model.adversarial import d_logistic_loss, g_nonsaturating_loss, r1_penalty, relativistic_loss
from model.augment import AdaptiveP, Augment
from model.average import make_average, update_average
from model.decoding import default_labels
from model.stylegan2 import Discriminator, Generator
from model.stylegan2_config import GANConfig
from model.stylegan2_presets import PRESETS, preset, stddev_group
from training import Run, flags

ALWAYS_LAZY = "scale the rate for a lazy regulariser even if its weight is 0, as NVlabs does"
AUGPIPES = "blit, geom, color, filter, noise, cutout, bg, bgc, bgcf, bgcfn or bgcfnc"


def path_lengths(images: Tensor, w: Tensor, direction: Tensor) -> Tensor:
    """Eq. 4 of Karras et al. 2020: how far a step in w moves each image along `direction`."""
    projection = (images * direction).sum() / images[0, 0].numel() ** 0.5
    (slope,) = torch.autograd.grad(projection, w, create_graph=True)
    return slope.square().sum(2).mean(1).sqrt()


def sample_latents(
    run: Run, g: Generator, labels: Tensor, mixing: float
) -> tuple[Tensor, list[Tensor]]:
    """A w and a noise map for each layer, with style mixing at probability `mixing`."""
    count, n_style, stored = len(labels), g.config.n_style, g.synthesis.stored_noise()
    sizes = [layer.numel() for layer in stored]
    noise = run.randn(count, sum(sizes)).split(sizes, 1)
    if mixing:
        both = g.mapping(run.randn(2 * count, g.config.latent), interleave(labels, labels, 1))
        first, second = both.view(count, 2, 1, -1).unbind(1)
        chance, place = run.rand(count, 2, 1).split(1, 1)
        layers = torch.arange(n_style, device=labels.device)[:, None]
        w = torch.where((chance < mixing) & (layers > place * (n_style - 1)), second, first)
    else:
        w = g.mapping(run.randn(count, g.config.latent), labels)[:, None].expand(-1, n_style, -1)
    return w, [x.unflatten(1, layer.shape[1:]) for x, layer in zip(noise, stored)]


def interleave(first: Tensor, second: Tensor, group: int) -> Tensor:
    """Alternate groups of the two batches, so that the result stays in sample order."""
    groups = [batch.unflatten(0, (-1, group)) for batch in (first, second)]
    return torch.stack(groups, 1).flatten(0, 2)


def joint_penalty(args: Namespace) -> bool:
    """R3GAN adds its penalties to every update of D. A lazy penalty has an update of its own."""
    return args.loss == "r3gan" and args.d_reg_every == 1


@dataclass
class GAN:
    """Everything that a checkpoint holds."""

    g: Generator
    d: Discriminator
    g_ema: Generator
    g_optim: Adam
    d_optim: Adam
    ada: AdaptiveP
    path_mean: Tensor


def train(
    args: Namespace, run: Run, state: GAN, augment: Callable[[Tensor], Tensor], scorer: Scorer
) -> None:
    g, d, g_ema, ada = state.g, state.d, state.g_ema, state.ada
    d_trained = nn.ParameterList(p for p in d.parameters() if p.requires_grad)
    adaptive = args.augment and not args.augment_p
    fixed_p = args.augment_p if args.augment else 0.0
    warned = False
    # Huang et al. 2024: D ranks pairs, and its penalty covers generated images too.
    r3gan = args.loss == "r3gan"

    @torch.no_grad()
    def with_fakes(real: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        fake = g.synthesis(*sample_latents(run, g, labels, args.mixing))
        return interleave(real, fake, d.mbstd), interleave(labels, labels, d.mbstd)

    def add_gradient_penalty() -> None:
        for real, labels in run.micro_batches("r1"):
            with run.autocast():
                images, labels = with_fakes(real, labels) if r3gan else (real.detach(), labels)
                # `forward` bypasses --compile, because compiled code has no second derivative.
                logits = d.forward(augment(images.requires_grad_()), labels)
            penalty = r1_penalty(logits, images) * (2 if r3gan else 1)  # R1 + R2, from their mean
            run.backward(args.r1 / 2 * args.d_reg_every * penalty)
            run.log(r1=penalty)

    for step in run.steps():
        factor = training.learning_rate(1, step, run.total_steps, args.sched, args.warmup)
        for optimizer in (state.g_optim, state.d_optim):
            training.set_lr(optimizer, factor * optimizer.defaults["lr"])

        signs = []
        for real, labels in run.micro_batches("d"):
            with run.autocast():
                images, labels = with_fakes(real, labels)
                logits = d(augment(images), labels)
            pairs = logits.view(-1, 2, d.mbstd)
            # R3GAN's loss ignores a shift of D's logits, but ADA needs 0 between real and fake.
            if r3gan:
                pairs = pairs - pairs.detach().mean((1, 2), keepdim=True)
            real_logits, fake_logits = pairs.unbind(1)
            loss = (relativistic_loss if r3gan else d_logistic_loss)(real_logits, fake_logits)
            run.backward(loss)
            run.log(
                d=loss, real_score=real_logits, fake_score=fake_logits, real_sign=real_logits.sign()
            )
            signs.append(real_logits.detach().sign().sum())
        if args.r1 and joint_penalty(args):
            add_gradient_penalty()
        run.average_gradients(d)
        if run.step(state.d_optim) and adaptive:
            ada.update(run.sum(signs), args.batch)

        if args.r1 and not joint_penalty(args) and (step - 1) % args.d_reg_every == 0:
            add_gradient_penalty()
            run.average_gradients(d)
            run.step(state.d_optim)

        d_trained.requires_grad_(False)
        ws = []
        for real, labels in run.micro_batches("g"):
            with run.autocast():
                w, noise = sample_latents(run, g, labels, args.mixing)
                fake_logits = d(augment(g.synthesis(w, noise)), labels)
                if r3gan:
                    loss = relativistic_loss(fake_logits, d(augment(real), labels))
                else:
                    loss = g_nonsaturating_loss(fake_logits)
            run.backward(loss)
            run.log(g=loss)
            ws.append(w.detach()[:, 0].sum(0))
        run.average_gradients(g)
        if run.step(state.g_optim):
            g.w_avg.lerp_(run.sum(ws, g.w_avg.shape) / args.batch, 0.005)
        d_trained.requires_grad_(True)

        if args.path_regularize and (step - 1) % args.g_reg_every == 0:
            # Samples per stddev group, so that the total does not depend on the micro-batch size.
            each = max(1, d.mbstd // args.path_batch_shrink)
            totals = []
            for _, labels in run.micro_batches("path"):
                some = labels.unflatten(0, (-1, d.mbstd))[:, :each].flatten(0, 1)
                with run.autocast():
                    w, noise = sample_latents(run, g, some, args.mixing)
                    fake = g.synthesis.forward(w, noise)
                lengths = path_lengths(fake, w, run.randn(*fake.shape))
                penalty = (lengths - state.path_mean).square().mean()
                run.backward(args.path_regularize * args.g_reg_every * penalty)
                run.log(path=penalty, path_length=lengths)
                totals.append(lengths.detach().sum())
            run.average_gradients(g)
            if run.step(state.g_optim):
                state.path_mean.lerp_(run.sum(totals) / (args.batch // d.mbstd * each), 0.01)

        ramp = run.images * args.ema_ramp if args.ema_ramp else float("inf")
        half_life = min(1000 * args.ema_kimg, ramp)
        update_average(g_ema, g, 0.5 ** (args.batch / max(half_life, 1e-8)))

        p = ada.p if adaptive else fixed_p
        run.log(ada_p=p, mean_path_length=state.path_mean)
        if adaptive and not warned and step % args.log_every == 0 and ada.at_cap:
            warned = True
            training.notice(f"warning: ADA's p is at its cap of {ada.cap:g}, and D still overfits.")
        if run.eval_due:
            validate(run, g_ema, scorer)
        if run.sample_due and dist.is_primary():
            with run.sampling():
                run.save_image(preview(g_ema, args.n_sample, run.micro_batch))


def validate(run: Run, g: Generator, scorer: Scorer) -> None:
    scores = scorer.generator(g, "val_", noise="random")  # as in published FIDs
    run.log(val_loss=scores[f"val_{scorer.distance_name}"], **scores)


@torch.no_grad()
def preview(g: Generator, count: int, chunk: int) -> Tensor:
    """Samples of the first seeds, cycling through the data's labels."""
    return torch.cat([g.generate(seeds.tolist()) for seeds in torch.arange(count).split(chunk)])


def lazy_adam(network: nn.Module, lr: float, lazy: bool, every: int) -> Adam:
    """Adam, corrected for a lazy regulariser's extra updates (StyleGAN2, appendix B)."""
    ratio = every / (every + 1) if lazy else 1
    return Adam(network.parameters(), lr=lr * ratio, betas=(0.0, 0.99**ratio), fused=True)


def dependent_defaults(args: Namespace) -> dict[str, Any]:
    values: dict[str, Any] = {"w_dim": args.latent}
    if args.cfg not in (None, "small") or args.amp == "fp16":
        values["conv_clamp"] = 256.0
    if args.cfg != "small":
        values["always_lazy"] = args.cfg is not None
        if args.loss == "r3gan":
            values["d_reg_every"] = 1  # as in its paper
    if args.cfg:
        values |= preset(args.cfg, args.size, args.batch)
    elif args.path == "demo":  # to show something within a minute
        values |= {"n_mlp": 2, "r1": 0.1, "ema_ramp": 0.05}
    if args.finetune:  # a trained D overfits new data soon, and a trained G's EMA needs no warm-up
        values |= {"ada_length": 100_000, "ema_ramp": 0}
    return values


def make_config(args: Namespace, n_class: int) -> GANConfig:
    values: dict[str, Any] = {"n_class": n_class}
    stored = args.start.file.architecture if args.start.file else args.architecture
    if any(
        args.architecture[name] != stored[name] for name in ("channel_multiplier", "channel_max")
    ):
        values |= {"g_widths": (), "d_widths": ()}  # a published file's would override these flags
    if args.amp == "fp16" and args.conv_clamp is None:
        training.notice(
            "The file has no clamp, and fp16 needs one: activations are now bounded by 256."
        )
        values["conv_clamp"] = stored["conv_clamp"] = 256.0
    return training.make_config(GANConfig, args, **values)


def make_parser() -> flags.TrainingParser:
    demo = {"size": (16, 16), "channel_max": 32, "latent": 64, "iter": 600}
    parser = flags.TrainingParser(
        __doc__, "gan", demo, batch=16, lr=0.002, iter=800_000, features=None
    )
    parser.add_picture_flags(resample="lanczos", mirror=True)
    parser.add_data_flags()
    parser.add_schedule_flags(decay="late_linear")
    parser.add_presets(PRESETS, dependent_defaults)

    add, switch = parser.architecture.add_argument, flags.Switch
    add("--latent", type=flags.width, default=512, help="width of z")
    add("--w_dim", type=flags.width, help="width of w (default: that of z)")
    add("--n_mlp", type=flags.depth, default=8, help="layers of the mapping network")
    add("--channel_multiplier", type=flags.rate, default=2, help="channels: 16384 x this / size")
    add("--channel_max", type=flags.width, default=512, help="upper bound on the channels")
    add("--d_arch", choices=("resnet", "plain"), default="resnet", help="D's architecture")
    add("--d_n_mlp", type=flags.up_to(1000, 0), default=8, help="layers of D's label mapping")
    add("--conv_clamp", type=flags.rate, help="activation clamp (default: none; 256 with fp16)")

    add = parser.recipe.add_argument
    add(
        "--arch",
        choices=["stylegan2"],
        default="stylegan2",
        help="the architecture; there is only this one",
    )
    add("--cond", action=switch, help="condition on labels (default: as the checkpoint, else no)")
    add("--mbstd", type=flags.natural, default=0, help="minibatch-stddev group size; 0 chooses")
    add("--loss", choices=("logistic", "r3gan"), default="logistic", help="the GAN objective")
    add("--r1", "--gamma", type=flags.weight, default=10, help="weight of R1; 0 turns it off")
    add("--d_reg_every", type=flags.positive, default=16, help="steps between R1s; r3gan: 1")
    add("--path_regularize", type=flags.weight, default=2, help="weight of the path length penalty")
    add("--g_reg_every", type=flags.positive, default=4, help="steps between path length penalties")
    add("--path_batch_shrink", type=flags.positive, default=2, help="divides that penalty's batch")
    add("--always_lazy", action=switch, default=False, help=ALWAYS_LAZY)
    add("--mixing", type=flags.fraction, default=0.9, help="probability of style mixing")
    add("--ema_kimg", type=flags.weight, default=10, help="half-life of G's EMA, in 1000 images")
    add("--ema_ramp", type=flags.weight, default=0, help="max half-life / images seen; 0 is off")
    add("--freezed", type=flags.natural, default=0, help="Freeze-D: layers of D to freeze")
    add("--n_sample", type=flags.samples, default=64, help="images in each sample grid")

    add = parser.add_argument_group("adaptive discriminator augmentation (ADA)").add_argument
    add("--augment", action=switch, default=False, help="augment D's inputs (NVlabs' presets do)")
    add("--augpipe", default="bgc", help=f"which augmentations: {AUGPIPES}")
    add("--augment_p", type=flags.fraction, default=0, help="a fixed probability; 0 adapts it")
    add("--ada_target", type=flags.fraction, default=0.6, help="target for D's mean sign on reals")
    add("--ada_length", type=flags.rate, default=500_000, help="images for p to go from 0 to 1")
    add("--ada_every", type=flags.positive, default=4, help="steps between adjustments of p")
    return parser


@training.command
def main() -> None:
    parser = make_parser()
    upstream.translate(parser, "train_gan")
    args = training.setup(parser)
    if not args.augment:
        unused = ("augpipe", "augment_p", "ada_target", "ada_length", "ada_every")
        training.warn_unused(args, "without --augment", *unused)
    elif args.augment_p:
        training.warn_unused(args, "with --augment_p", "ada_target", "ada_length", "ada_every")

    data, val = training.open_data(args)
    where = {"device": args.device, "workers": args.workers}
    scorer = Scorer(val, args.features, generative=True, classes=data.classes, **where)

    config = make_config(args, len(data.classes))
    g = Generator(config).to(args.device)
    with as_user_error():
        d = Discriminator(config, stddev_group(args.batch, args.mbstd, args.cfg)).to(args.device)
    with as_user_error("--freezed"):
        nn.ParameterList(d.first_parameters(args.freezed)).requires_grad_(False)
    with as_user_error("--augpipe"):
        pipe = Augment(args.augpipe).to(args.device)
    ada = AdaptiveP(target=args.ada_target, length=args.ada_length, every=args.ada_every)
    lazy_g = args.always_lazy or args.path_regularize > 0
    lazy_d = (args.always_lazy or args.r1 > 0) and not joint_penalty(args)
    state = GAN(
        g=g,
        d=d,
        g_ema=make_average(g),
        g_optim=lazy_adam(g, args.lr, lazy_g, args.g_reg_every),
        d_optim=lazy_adam(d, args.lr, lazy_d, args.d_reg_every),
        ada=ada.to(args.device),
        path_mean=torch.zeros((), device=args.device),
    )
    if args.compile:
        g.synthesis.compile()
        d.compile()

    def augment(images: Tensor) -> Tensor:
        return pipe(images, args.augment_p or state.ada.p, run) if args.augment else images

    cap = min(64, 4096 // max(args.size))  # 16 images of 256 px, 4 of 1024 px
    options: dict[str, Any] = {
        "measure": scorer.distance_name,
        "max_micro_batch": cap,
        "group": d.mbstd,
    }
    run = Run(args, data, val=val, snapshot="g_ema", **options, **vars(state))
    state.g_ema.default_labels = default_labels(run.spec, data.label_vectors(256))
    train(args, run, state, augment, scorer)

    sample = run.sample_command("--seeds", "0-63", Path(args.out, "result.png"))
    training.notice(f"To sample from it:\n  {sample}")


if __name__ == "__main__":
    main()
