"""What the tokenizers' training scripts share: quantiser flags, the GAN loss, and validation."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam

import distributed as dist
import training
from model import adversarial
from model.quantize import QUANTIZERS, Quantized, Quantizer
from model.tokenizer import Tokenizer
from sources.data import Data
from training import Run, flags

# For each --gan_loss: the discriminator's loss and the generator's, from real and fake logits.
_GAN_LOSSES: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relativistic": (
        adversarial.relativistic_loss,
        lambda real, fake: adversarial.relativistic_loss(fake, real),
    ),
    "logistic": (
        adversarial.d_logistic_loss,
        lambda _, fake: adversarial.g_nonsaturating_loss(fake),
    ),
    "hinge": (adversarial.d_hinge_loss, lambda _, fake: -fake.mean()),
    "hinge_logistic": (
        adversarial.d_hinge_loss,
        lambda _, fake: adversarial.g_nonsaturating_loss(fake),
    ),
}
_GAN_FLAGS = {  # name: (type, default, help)
    "gan_start": (flags.natural, None, "the step at which the discriminator joins"),
    "gan_weight": (flags.weight, 2.0, "its gradient, relative to the other losses'; 0 is no GAN"),
    "gan_weight_max": (flags.weight, 1.0, "upper bound on the adaptive weight"),
    "gan_ramp": (flags.natural, 400, "steps over which the adversarial loss ramps up"),
    "adversarial_share": (flags.fraction, 0.03, "of the GAN loss; the rest is feature matching"),
    "r1": (flags.weight, 0.003, "weight of the gradient penalty; 0 turns it off"),
    "d_reg_every": (flags.positive, 8, "steps between gradient penalties"),
    "d_betas": (flags.betas, "0,0.99", "Adam's betas for the discriminator"),
    "lecam": (flags.weight, 0.001, "weight of the LeCam regulariser"),
}
_COLLAPSE_AFTER = 20  # steps; a codebook needs a few to spread out
Losses = Callable[[Tensor, Tensor, dict[str, Quantized]], dict[str, Tensor]]
Perceptual = Callable[[Tensor, Tensor], Tensor] | None
_FLAG_TYPES = {int: flags.up_to(2**24), float: flags.weight, tuple: flags.list_of(flags.positive)}


def add_tokenizer_flags(parser: flags.TrainingParser, continuous: bool = False) -> None:
    """Flags for the quantisers and the losses. Change their defaults with `set_defaults`."""
    quantizers = {name: x for name, x in QUANTIZERS.items() if continuous or not x.continuous}
    parser.architecture.add_argument(
        "--quantizer", choices=quantizers, default="vq", help="how vectors become codes"
    )
    for cls in quantizers.values():
        weights = {
            f"{k}_weight": (x, f"weight of the {k} loss") for k, x in cls.loss_weights.items()
        }
        groups = {parser.architecture: cls.architecture, parser.recipe: cls.recipe | weights}
        for group, options in groups.items():
            for option, (default, text) in options.items():
                kind = _FLAG_TYPES.get(type(default), type(default))
                how: Any = {"action": flags.Switch} if kind is bool else {"type": kind}
                users = ", ".join(k for k, x in quantizers.items() if option in _options(x))
                group.add_argument(f"--{option}", default=default, help=f"{users}: {text}", **how)

    add = parser.recipe.add_argument
    add("--perceptual", default="none", help="perceptual loss: lpips, a timm name, a file, or none")
    add("--perceptual_weight", type=flags.weight, default=0.1, help="weight of the perceptual loss")
    add("--clip", type=flags.weight, default=0.0, help="gradient clipping norm; 0 does not clip")
    add("--ema_decay", type=flags.fraction, default=0.0, help="decay of the EMA; 0 keeps no EMA")
    add("--n_sample", type=flags.samples, default=12, help="samples in each sample grid")

    add = parser.add_argument_group("adversarial loss, for sharper reconstructions").add_argument
    add("--gan_loss", choices=_GAN_LOSSES, default="relativistic", help="the GAN objective")
    add("--gan_fixed", action=flags.Switch, help="use --gan_weight itself, not an adaptive weight")
    for name, (kind, default, text) in _GAN_FLAGS.items():
        aliases = ["--fooling"] if name == "adversarial_share" else []
        add(f"--{name}", *aliases, type=kind, default=default, help=text)


def _options(cls: type[Quantizer]) -> set[str]:
    return {*cls.architecture, *cls.recipe, *(f"{loss}_weight" for loss in cls.loss_weights)}


def quantizer_recipe(args: Namespace) -> dict[str, Any]:
    """The chosen quantiser's training options. Warns about typed flags of the other quantisers."""
    chosen = QUANTIZERS[args.quantizer]
    unused = set().union(*map(_options, QUANTIZERS.values())) - _options(chosen)
    unused |= set() if chosen.latent_weight else {"latent_weight", "commit_weight"}
    training.warn_unused(args, f"with --quantizer {args.quantizer}", *sorted(unused))
    return {name: getattr(args, name) for name in chosen.recipe}


class QuantizerLosses:
    """The quantiser's own losses in one step. Make it before the step's micro-batch loop.

    LFQ's entropy loss needs the code usage of the whole batch. If each rank has one micro-batch,
    an all-reduce after the forward pass gives it. Otherwise the encoder runs once more, up front.
    """

    def __init__(self, run: Run, model: Any) -> None:
        self._run = run
        plan = run.plan
        self._quantizers = [x for x in model.modules() if isinstance(x, Quantizer)]  # by level
        self._usages: list[Tensor] = []
        one_each = plan.count == plan.world_size and not run.args.deterministic
        if self._quantizers[0].needs_batch_usage and plan.count > 1 and not one_each:
            with torch.no_grad(), run.autocast():
                outputs = [list(model.quantize(x).values()) for x, _ in run.batches]
            for level, quantizer in enumerate(self._quantizers):
                total = run.sum([x[level].usage for x in outputs], (quantizer.n_embed,))
                self._usages.append(total / plan.count)

    def __call__(self, levels: Mapping[str, Quantized]) -> dict[str, Tensor]:
        """Each loss, summed over the levels. The quantiser's statistics are logged."""
        outputs = list(levels.values())
        for level, (quantizer, output) in enumerate(zip(self._quantizers, outputs)):
            if output.usage is not None:
                usage = self._usages[level] if self._usages else self._average(output.usage)
                outputs[level] = quantizer.usage_losses(output, usage)
        self._run.log(**_summed(*(output.stats for output in outputs)))
        return _summed(*(output.losses for output in outputs))

    def _average(self, usage: Tensor) -> Tensor:
        count = self._run.plan.count
        return usage.detach() if count == 1 else dist.all_reduce(usage.detach() / count)


def _summed(first: Mapping[str, Tensor], *others: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: sum((other[name] for other in others), x) for name, x in first.items()}


def weighted_sum(args: Namespace, losses: Mapping[str, Tensor]) -> Tensor:
    """Each loss times its flag `--NAME_weight`, or times 1 if the script has no such flag."""
    weights = {name: getattr(args, f"{name}_weight", 1) for name in losses}
    first, *others = (x if weights[name] == 1 else weights[name] * x for name, x in losses.items())
    return sum(others, first)


def open_perceptual(args: Namespace) -> Perceptual:
    if args.perceptual == "none":
        training.warn_unused(args, "without --perceptual", "perceptual_weight")
        return None
    from metrics import load_perceptual

    return load_perceptual(args.perceptual, args.device)


class Adversary:
    """A tokenizer's discriminator and its updates. Without --gan_start it does nothing.

    `build()` makes the discriminator, whose forward returns logits and a list of features.
    `last_layer` is the decoder's, if the adaptive weight is to be measured at its weights.
    """

    def __init__(
        self, args: Namespace, build: Callable[[], nn.Module], last_layer: nn.Conv2d | None = None
    ) -> None:
        self.args = args
        self._fakes: list[Tensor] = []
        self.state: dict[str, Any] = {}  # to name in Run(...)
        if args.gan_start is None or not args.gan_weight:
            when = "without --gan_start" if args.gan_weight else "with --gan_weight 0"
            unused = _GAN_FLAGS.keys() - {"gan_start" if args.gan_weight else "gan_weight"}
            training.warn_unused(args, when, "gan_loss", "gan_fixed", *sorted(unused))
            return
        self.discriminator = build().to(args.device)
        self.optimizer = Adam(self.discriminator.parameters(), args.lr, args.d_betas, fused=True)
        self.lecam = adversarial.LeCam(args.device)
        self.weight = adversarial.AdaptiveWeight(
            args.device, args.gan_weight, args.gan_weight_max, bool(args.gan_fixed), last_layer
        )
        self.state = {"discriminator": self.discriminator, "d_optimizer": self.optimizer}
        self.state |= {"lecam": self.lecam, "adaptive": self.weight}
        if args.compile:
            self.discriminator.compile()

    def active(self, step: int) -> bool:
        return bool(self.state) and step >= self.args.gan_start

    def generator_loss(
        self, run: Run, step: int, out: Tensor, real: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`out` as the other losses must use it, and the adversarial loss, which weights itself."""
        if not self.active(step):
            return out, {}
        args = self.args
        # An untrained discriminator would wreck the codes, so its loss ramps up.
        ramp = min(1, (step - args.gan_start) / args.gan_ramp) ** 2 if args.gan_ramp else 1
        out, fake = self.weight.split(out, ramp)
        self.discriminator.requires_grad_(False)
        fake_logits, fake_features = self.discriminator(fake.clamp(-1, 1))
        needs_real = args.gan_loss == "relativistic" or args.adversarial_share < 1
        real_logits, real_features = self.discriminator(real) if needs_real else (None, [])
        self.discriminator.requires_grad_(True)

        loss = _GAN_LOSSES[args.gan_loss][1](real_logits, fake_logits)
        if args.adversarial_share < 1:
            loss = adversarial.feature_loss(fake_features, real_features).lerp(
                loss, args.adversarial_share
            )
        # A decoder gives pure black or white only by overshooting, so that is not penalised.
        # Otherwise the discriminator could win on the background alone.
        out = torch.where((real.abs() == 1) & (out * real > 1), real, out)
        self._fakes.append(out.detach())
        run.log(gan_weight=self.weight.value)
        return out, {"g": loss}

    def update(self, run: Run, step: int, lr: float, generator_updated: bool) -> None:
        """Train the discriminator on this step's batch and reconstructions."""
        if not self.active(step):
            return
        args = self.args
        fakes, self._fakes = self._fakes, []
        self.weight.update(run.sum, generator_updated)
        penalize = args.r1 > 0 and step % args.d_reg_every == 0
        for (real, _), fake in zip(run.micro_batches("d"), fakes):
            both = torch.cat([real, fake.clamp(-1, 1)]).requires_grad_(penalize)
            # The penalty's inner gradient has no loss scale, so it needs float32. It also calls
            # `forward` directly, because compiled code has no second derivative.
            with nullcontext() if penalize else run.autocast():
                logits, _ = (self.discriminator.forward if penalize else self.discriminator)(both)
            d_loss = _GAN_LOSSES[args.gan_loss][0](*logits.chunk(2))
            penalty: Tensor | float = 0
            if penalize:
                r1 = adversarial.r1_penalty(logits, both)
                penalty = args.r1 / 2 * args.d_reg_every * r1 / logits[0].numel()
                run.log(r1=r1)
            lecam = self.lecam(*logits.chunk(2))
            run.backward(d_loss + args.lecam * lecam + penalty)
            run.log(d=d_loss, lecam=lecam)

        run.average_gradients(self.discriminator)
        if args.clip:
            clip_grad_norm_(self.discriminator.parameters(), args.clip)
        training.set_lr(self.optimizer, lr)
        self.lecam.update(run.sum, run.step(self.optimizer))


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    with torch.no_grad():
        model.eval()
        try:
            yield
        finally:
            model.train(was_training)


class Validator:
    """Scores a tokenizer on --val. `val_loss`, which chooses best.pt, is what its recipe is for.

    That is the weighted sum of `losses`. With an adversarial loss it is the Fréchet distance of the
    reconstructions, if --features names a network.
    """

    def __init__(
        self, args: Namespace, val: Data | None, losses: Losses, adversary: Adversary
    ) -> None:
        self._args = args
        self._losses = losses
        self._adversary = adversary
        if val is not None:
            from metrics import Scorer

            self._scorer = Scorer(val, args.features, device=args.device, workers=args.workers)

    def __call__(self, run: Run, step: int, model: Tokenizer) -> None:
        args, sharpens = self._args, self._adversary.active(step)
        by_distance = sharpens and self._scorer.features is not None
        scores = self._scorer.reconstructions(model.n_embed)
        names: list[str] = []
        with _evaluating(model):
            for real, _ in run.val_batches():
                out, levels = model(real)
                names = list(losses := self._losses(out, real, levels))
                if not by_distance:
                    run.log(val_loss=weighted_sum(args, losses))
                run.log(val_mse=(out - real).square().flatten(1).mean(1))
                scores.add(out, real, **{name: level.codes for name, level in levels.items()})
        found = scores.finish("val_")
        run.log(**found)

        run.measure = " + ".join(max(dist.all_gather(names)))  # an idle rank has seen none
        if by_distance:
            run.measure = [name for name in found if name.startswith("val_rf")][-1]
            run.log(val_loss=found[run.measure])
        # The discriminator trades those losses for sharpness, so earlier steps must not compete.
        if sharpens:
            ramping = step < args.gan_start + args.gan_ramp and args.gan_start > 1
            run.measure += ", as the GAN loss ramps up" if ramping else ", with the GAN loss"


class CodebookCheck:
    """Names a level whose codes have collapsed, at two logged steps in a row or at the last."""

    def __init__(self, run: Run, model: Tokenizer) -> None:
        self._run = run
        self._limit = min(1.5, model.n_embed**0.25)  # of the perplexity
        self._strikes: Counter[str] = Counter()

    def __call__(self, step: int, statistics: Mapping[str, Tensor]) -> None:
        last = step == self._run.total_steps
        if step < _COLLAPSE_AFTER or (step % self._run.args.log_every and not last):
            return
        for name in (name for name in statistics if name.endswith("perplexity")):
            strikes = self._strikes[name]
            if strikes >= 2:
                continue
            self._strikes[name] = strikes + 1 + last if statistics[name] < self._limit else 0
            if self._strikes[name] >= 2:
                training.notice(
                    f"warning: the {name.removesuffix('perplexity').replace('_', ' ')}codebook has "
                    f"collapsed: at step {step} nearly every position has the same code. Start "
                    "again with a lower --lr, more --warmup or fewer codes."
                )


def reconstruct(model: nn.Module, real: Tensor, chunk: int) -> Tensor:
    with _evaluating(model):
        return torch.cat([model(part)[0] for part in real.split(chunk)])
