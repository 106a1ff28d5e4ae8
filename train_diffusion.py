"""Train a diffusion transformer by flow matching, on images or clips, or on their latents.

DATA is any dataset, or the latents that extract_code.py made with a KL autoencoder. Running the
same command again resumes the run.

Examples:
  torchrun --nproc_per_node=2 train_diffusion.py photos.zip --cfg small --cond
  python train_diffusion.py photos --source thumbnails --cfg small
  torchrun --nproc_per_node=8 train_diffusion.py latents --cfg XL --cond
"""

import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

import distributed as dist
import training
from cli import script
from errors import UserError
from metrics import Scorer, load_features
from model.alignment import Alignment
from model.average import make_average, update_average
from model.diffusion import Diffusion, per_sample
from model.diffusion_config import DiffusionConfig
from model.muon import make_optimizer
from model.precision import DTYPES, amp_name, compile_layers, default_precision
from model.spec import Batch, DataSpec, Levels
from model.text import TextEncoder
from model.tokenizer import Tokenizer, pixels_of
from sources.codes import holds_codes
from sources.data import Data
from sources.options import ReadOptions
from training import Run, flags, generators

# The flags' own defaults are for large models on latents. docs/diffusion.md compares the recipes.
PLAIN_BLOCKS = {"rms_norm": False, "swiglu": False, "rope": False, "qk_norm": False, "route": 0.0}
PIXELS = {"predicts": "data", "time_mean": -0.8, "time_std": 0.8}  # JiT's
SIT = PLAIN_BLOCKS | {
    **{"predicts": "velocity", "times": "uniform", "time_scale": 1.0, "overlap": 0},
    **{"muon": False, "lr": 1e-4, "beta2": 0.999, "clip": 0.0, "sched": "none", "warmup": 0},
    **{"zero_init": True, "bottleneck": 0},
}
SMALL = PLAIN_BLOCKS | {
    **{"size": (32, 32), "width": 96, "depth": 5, "heads": 3, "bottleneck": 0},
    **{"predicts": "data", "time_mean": -0.5, "time_std": 1.0, "min_remaining": 0.3},
    **{"batch": 32, "iter": 5000, "lr": 7e-3, "sched": "linear", "warmup": 40},
    **{"weight_decay": 0.02, "ema_decay": 0.99, "zero_init": False},
}
PRESETS: dict[str, Mapping[str, object]] = {  # the larger ones have SiT's shapes
    "small": SMALL,
    "S": {"width": 384, "depth": 12, "heads": 6},
    "B": {"width": 768, "depth": 12, "heads": 12},
    "L": {"width": 1024, "depth": 24, "heads": 16},
    "XL": {"width": 1152, "depth": 28, "heads": 16},
}


def flow_loss(
    args: Namespace, run: Run, model: Diffusion, batch: Batch, route: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each sample's squared error of the velocity, and the tokens of a middle block.

    The path is a straight line from noise at time 0 to data at time 1 (Lipman et al. 2023).
    """
    data = model.inputs(batch.input)
    count = len(data)
    noise = model.config.noise_scale * run.randn(*data.shape)
    if args.times == "uniform":
        time = run.rand(count)
    else:
        time = (args.time_mean + args.time_std * run.randn(count)).sigmoid()
    noisy = noise.lerp(data, per_sample(time, data))

    # Half the clips show their first frames without noise, which teaches video prediction.
    if is_clip := data.dim() == 5:
        shown = ((2 * run.rand(count, 1) - 1) * (data.shape[1] - 1)).ceil()
        hidden = torch.arange(data.shape[1], device=data.device) >= shown
        noisy = torch.where(hidden[..., None, None, None], noisy, data)

    # Some samples lose their label or caption, which classifier-free guidance needs.
    condition = model.condition(batch.caption or batch.label, run.rand(count) < args.label_dropout)
    out, tokens = model(noisy, time, condition, batch.source, route)
    if model.config.predicts == "data":
        error = (out - data) / per_sample(1 - time, data).clamp(min=args.min_remaining)
    else:
        error = out - (data - noise)
    loss = error.square().mean((-3, -2, -1))
    return (loss * hidden).sum(1) / hidden.sum(1) if is_clip else loss, tokens


def random_route(run: Run, config: DiffusionConfig, skipping: float) -> Tensor | None:
    """The tokens that go through the middle blocks, if a share of them is `skipping` those."""
    if not skipping:
        return None
    length = math.prod(config.tokens)
    order = run.rand(run.micro_batch, length).argsort(dim=1, stable=True)
    return order[:, : max(1, round((1 - skipping) * length))]


@torch.no_grad()
def as_pixels(data: Tensor | Levels, tokenizer: Tokenizer | None) -> Tensor:
    if isinstance(data, Tensor):
        return data
    assert tokenizer
    return pixels_of(tokenizer, data)


def real_and_sampled(
    ema: Diffusion, tokenizer: Tokenizer | None, batch: Batch, seeds: Sequence[int]
) -> Tensor:
    """Real images, then samples with the same labels, captions or sources."""
    sampled = ema.generate(seeds, batch.caption or batch.label, input=batch.source)
    return torch.cat([as_pixels(batch.input, tokenizer), as_pixels(sampled, tokenizer)])


def train(
    args: Namespace,
    data: Data,
    val: Data | None,
    model: Diffusion,
    tokenizer: Tokenizer | None,
    text: TextEncoder | None,
) -> Run:
    config = model.config
    has_pixels = tokenizer is not None or not config.level
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)
    ema = make_average(model)
    ema.precision = DTYPES[args.amp]
    if text:
        model.text_encoder = ema.text_encoder = text
    if args.compile:
        compile_layers(model.blocks)

    alignment = None
    if encoder := load_features(args.repa, args.device, "--repa"):
        if not has_pixels:
            raise UserError("--repa looks at images, so it needs the tokenizer. Give --tokenizer.")
        alignment = Alignment(config.width, encoder.map_width()).to(args.device)
    trained = nn.ModuleList([model] if alignment is None else [model, alignment])
    # The modulation's input is the same for all of a sample's tokens, and Muon does not help it.
    matrices = [p for name, p in model.blocks.named_parameters() if "modulation" not in name]
    for_muon = matrices if args.muon else []
    optimizer = make_optimizer(
        trained, for_muon, args.lr, args.weight_decay, bf16=args.amp == "bf16", beta2=args.beta2
    )

    activations = math.prod(config.tokens) * config.width * config.depth
    cap = generators.micro_batch_cap(args, trained, activations)
    run = Run(
        args,
        data,
        val=val,
        watch="loss",
        max_micro_batch=cap,
        model=model,
        ema=ema,
        optimizer=optimizer,
        alignment=alignment,
    )
    preview = run.preview(args.n_sample)

    for step in run.steps():
        lr = training.learning_rate(args.lr, step, run.total_steps, args.sched, args.warmup)
        training.set_lr(optimizer, lr)

        for batch in run.micro_batches():
            route = random_route(run, config, args.route)
            with run.autocast():
                losses, tokens = flow_loss(args, run, model, batch, route)
                loss = losses.mean()
                run.log(loss=loss)
                if encoder and alignment:
                    maps = encoder.frame_maps(as_pixels(batch.input, tokenizer))
                    repa = alignment.loss(tokens, maps, config.tokens, route)
                    loss = loss + args.repa_weight * repa
                    run.log(repa=repa)
            run.backward(loss)

        run.average_gradients(trained)
        if args.clip:
            clip_grad_norm_(trained.parameters(), args.clip)
        if run.step(optimizer):
            run.log(lr=lr)
        update_average(ema, model, args.ema_decay, step)

        if run.eval_due:
            for batch in run.val_batches():  # a sample gets the same noise and time in each
                run.log(val_loss=flow_loss(args, run, ema, batch)[0])
        if has_pixels and run.eval_due:
            prefix = "val_decoded_" if config.level else "val_"
            run.log(**scorer.prior(partial(real_and_sampled, ema, tokenizer), prefix))
        if has_pixels and run.sample_due and dist.is_primary():
            with run.sampling():
                count = len(preview.label)
                images = real_and_sampled(ema, tokenizer, preview, range(count))
                run.save_image(images, columns=count, captions=preview.caption)
    if has_pixels:
        generators.suggest_sampling(run, video=config.tokens[0] > 1)
    return run


def preset(args: Namespace) -> dict[str, object]:
    return {**PRESETS.get(args.cfg, {}), **(SIT if args.sit else {})}


def dependent_defaults(args: Namespace) -> dict[str, object]:
    defaults: dict[str, object] = {"amp": amp_name(default_precision(args.width, args.device))}
    small = args.cfg == "small" or (args.path == "demo" and not args.cfg)
    if not holds_codes(args.path):
        defaults |= PIXELS
        wanted = max(2, min(args.size) / (8 if small else 16))
        fitting = [n for n in range(1, 65) if math.gcd(*args.size) % n == 0]
        defaults["patch"] = min(fitting, key=lambda n: abs(math.log(n / wanted)))
        defaults["bottleneck"] = 128 if args.patch >= 8 else 0
    if small:
        defaults["overlap"] = args.patch // 2
    if args.finetune or args.class_tokens:  # a trained model has never had tokens skip its blocks
        defaults["route"] = 0.0
    if args.finetune and not small:
        defaults |= {"muon": False, "lr": 1e-4}
    return defaults


def make_parser() -> flags.TrainingParser:
    demo = SMALL | {"width": 64, "depth": 3, "heads": 2, "iter": 500}
    parser = flags.TrainingParser(__doc__, "diffusion", demo, batch=256, lr=2e-4, epoch=80)
    parser.add_presets(list(PRESETS), preset)
    parser.add_defaults(dependent_defaults)
    parser.add_picture_flags(resample="lanczos")
    parser.add_data_flags(video=True, source=True)
    generators.add_generator_flags(parser)
    parser.set_defaults(muon=True, weight_decay=0.0, warmup=1000)

    add, targets = parser.architecture.add_argument, ("velocity", "data")
    add("--frames", type=flags.positive, help="train on clips of this many frames")
    add("--patch", type=flags.up_to(256), default=2, help="a token's side (pixels: by --size)")
    add("--overlap", type=flags.up_to(64, 0), default=0, help="of a patch with its neighbours")
    add("--predicts", choices=targets, default="velocity", help="the output (pixels: data)")
    add("--rms_norm", action=flags.Switch, default=True, help="RMSNorm in place of LayerNorm")
    add("--swiglu", action=flags.Switch, default=True, help="SwiGLU in place of GELU")
    add("--rope", action=flags.Switch, default=True, help="rotary position embeddings")
    add("--qk_norm", action=flags.Switch, default=True, help="normalise queries and keys")
    add("--bottleneck", type=flags.up_to(4096, 0), default=0, help="of the patch embedding, or 0")
    add("--class_tokens", type=flags.up_to(1024, 0), default=0, help="JiT's in-context tokens")
    add("--noise_scale", type=flags.rate, default=1.0, help="the noise's standard deviation")
    add("--time_scale", type=flags.rate, default=1000.0, help="of the time's sine features")

    add, times = parser.recipe.add_argument, ("logit_normal", "uniform")
    add("--sit", action=flags.Switch, help="SiT's own network and recipe, for a baseline")
    add("--frame_stride", type=flags.positive, help="with --frames: take every nth frame")
    add("--times", choices=times, default="logit_normal", help="the distribution of times")
    add("--time_mean", type=flags.real, default=0.0, help="of their logits; lower is noisier")
    add("--time_std", type=flags.rate, default=1.0, help="of their logits")
    add("--min_remaining", type=flags.rate, default=0.05, help="--predicts data: floor of 1 - t")
    add("--route", type=flags.fraction, default=0.5, help="tokens that skip the middle blocks")
    add("--repa", metavar="NETWORK", default="none", help="align with this frozen encoder")
    add("--repa_weight", type=flags.weight, default=0.5, help="weight of the alignment loss")
    add("--zero_init", action=flags.Switch, default=True, help="blocks start as the identity")
    add("--beta2", type=flags.fraction, default=0.95, help="Adam's")
    return parser


def make_config(args: Namespace, spec: DataSpec, text: TextEncoder | None) -> DiffusionConfig:
    """The architecture, with what the data decides."""
    file = args.start.file
    if args.predicts == "noise":
        raise UserError(
            f"{file.path} is a DiT, which predicts noise. It can be sampled and scored, but only "
            "flow models can be trained: SiT, REPA, LightningDiT and JiT."
        )
    if args.route and args.class_tokens:
        raise UserError("--route and --class_tokens exclude each other. Give --route 0.")

    known: dict[str, object] = {"n_class": len(spec.classes), "text_encoder": ""}
    if text:
        known |= text.settings(file.architecture if file else {})
    known["source_shape"] = (spec.channels, *spec.source_size) if spec.source_size else ()
    if spec.content == "pixels":
        frames = [spec.frames] if spec.frames else []
        return training.make_config(
            DiffusionConfig, args, grid=(*frames, *args.size), level="", **known
        )

    assert spec.grids and spec.latent_mean and spec.latent_std
    ((level, grid),) = spec.grids.items()
    known |= {"grid": grid, "level": level, "channels": len(spec.latent_mean)}
    same_latents = (
        file
        and not file.spec.difference(spec, ["content", "tokenizer"])
        and file.architecture["channels"] == known["channels"]
        and file.architecture["latent_std"]
    )
    if not same_latents:  # a trained model keeps the normalisation that it knows
        known |= {"latent_mean": spec.latent_mean, "latent_std": spec.latent_std}
    return training.make_config(DiffusionConfig, args, **known)


@training.command
def main() -> None:
    parser = make_parser()
    args = training.setup(parser)
    text = training.open_text_encoder(args)
    tokenizer = None
    if holds_codes(args.path):
        reading = {"size", "channels", "frames", "frame_stride", "val_source", *ReadOptions._fields}
        parser.refuse(reading - {"source_column"}, "to latents, as extract_code.py has set it")
        data, val, tokenizer = training.open_codes(args, content="latents")
    else:
        parser.refuse(["tokenizer"], "to pixels; make latents with extract_code.py")
        data, val = training.open_data(args)
    if text:
        training.use_captions(text, data, val)
    elif not data.classes:
        training.warn_unused(args, "without --cond", "label_dropout")

    config = make_config(args, data.spec, text)
    script.memory_advice = "The model does not fit. Try a smaller --cfg, --width or --depth."
    train(args, data, val, Diffusion(config, args.zero_init).to(args.device), tokenizer, text)


if __name__ == "__main__":
    main()
