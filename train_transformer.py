"""Train a transformer to generate any tokenizer's codes, of images or of clips. The same command again resumes.

DATA is what extract_code.py wrote, with --frames for clips. It sets the grids and the vocabulary, and names the
tokenizer that turns samples into images.

Example: torchrun --nproc_per_node=2 train_transformer.py photos_codes --objective masked --cfg small --cond
"""

import copy
import math
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW

import distributed as dist
import training
from checkpoints import find_tokenizer
from dataset import open_codes
from errors import UserError, as_user_error
from metrics import Scorer
from model import Tokenizer, Transformer, TransformerConfig, pixels_of, update_average
from training import Run, flags

__all__: list[str] = []

SMALL = {"width": 96, "depth": 4, "heads": 4, "batch": 32, "lr": 5e-3, "warmup": 100, "iter": 2500}
PRESETS: dict[str, dict[str, Any]] = {  # the larger ones have LlamaGen's shapes; L is MaskBit's too
    "small": SMALL | {"decay_lr": True, "dropout": 0.0, "ema_decay": 0.99},
    "B": {"width": 768, "depth": 12, "heads": 12},
    "L": {"width": 1024, "depth": 24, "heads": 16},
    "XL": {"width": 1280, "depth": 36, "heads": 20},
}


def draw_mask(run: Run, config: TransformerConfig, count: int) -> Tensor:
    """Which codes to hide: a share on MaskGIT's cosine, and at least one. Half the clips show their first frames."""
    share, start = run.rand(count, 2, 1).unbind(1)
    frame = torch.arange(config.length, device=share.device) * config.frames // config.length
    shown = frame < ((2 * start - 1) * (config.frames - 1)).ceil()
    chance = run.rand(count, config.length) + 2 * shown
    return chance <= torch.maximum((math.pi / 2 * share).cos(), chance.amin(1, keepdim=True))


def code_loss(
    args: Namespace, run: Run, model: Transformer, codes: Tensor, labels: Tensor
) -> Tensor:
    """Each sample's mean cross-entropy over the codes that it has to predict."""
    condition = model.condition(labels, unlabelled=run.rand(len(codes)) < args.label_dropout)
    if model.config.objective == "ar":
        return model(codes, condition).mean(1)
    hidden = draw_mask(run, model.config, len(codes))
    return (model(codes, condition, hidden) * hidden).sum(1) / hidden.sum(1)


def by_level(model: Transformer, batch: list[Tensor]) -> dict[str, Tensor]:
    return dict(zip(model.config.levels, batch))


def validate(run: Run, ema: Transformer) -> None:
    for batch in run.val_batches():
        run.log(val_loss=ema.sequence(ema.nats(by_level(ema, batch), batch[-1])) / math.log(2))


@torch.no_grad()
def draw(
    ema: Transformer, tokenizer: Tokenizer, batch: list[Tensor], seeds: Sequence[int]
) -> Tensor:
    """Real codes decoded, then new ones with the same labels."""
    return torch.cat(
        [pixels_of(tokenizer, x) for x in (by_level(ema, batch), ema.generate(seeds, batch[-1]))]
    )


def train(
    args: Namespace,
    run: Run,
    model: Transformer,
    ema: Transformer,
    optimizer: AdamW,
    tokenizer: Tokenizer | None,
    scorer: Scorer,
) -> None:
    preview = run.preview(args.n_sample)

    for step in run.steps():
        fall = (1 + math.cos(math.pi * step / (run.total_steps + 1))) / 2 if args.decay_lr else 1
        training.set_lr(optimizer, lr := args.lr * min(1, step / max(1, args.warmup)) * fall)

        for batch in run.micro_batches():
            with run.autocast():
                nats = code_loss(
                    args, run, model, model.sequence(by_level(model, batch)), batch[-1]
                ).mean()
            run.backward(nats)
            run.log(loss=nats / math.log(2))  # in bits for each code

        run.average_gradients(model)
        if args.clip:
            clip_grad_norm_(model.parameters(), args.clip)
        if run.step(optimizer):
            run.log(lr=lr)
        update_average(
            ema, model, min(args.ema_decay, step / (step + 9))
        )  # it forgets its random start

        if run.eval_due:
            validate(run, ema)
        if tokenizer is not None and run.eval_due:
            run.log(**scorer.redrawn(partial(draw, ema, tokenizer), "val_decoded_"))
        if tokenizer is not None and run.sample_due and dist.is_primary():
            with dist.extra_time():
                run.save_image(
                    draw(ema, tokenizer, preview, range(len(preview[0]))), columns=len(preview[0])
                )


def make_parser() -> flags.TrainingParser:
    demo = PRESETS["small"] | {"width": 64, "depth": 2, "iter": 300}
    parser = flags.TrainingParser(
        __doc__, "transformer", demo, "objective", batch=256, lr=1e-4, epoch=300
    )
    parser.add_presets(list(PRESETS), lambda args: PRESETS.get(args.cfg, {}))

    add = parser.architecture.add_argument
    add(
        "--objective",
        choices=("ar", "masked"),
        default="ar",
        help="predict the next code, or hidden ones",
    )
    add("--width", type=flags.width, default=768, help="of each position's features")
    add("--depth", type=flags.depth, default=12, help="blocks")
    add("--heads", type=flags.width, default=12, help="of attention")
    add(
        "--max_digit",
        type=flags.positive,
        default=4096,
        help="a larger vocabulary is split into digits up to this",
    )

    add = parser.recipe.add_argument
    add(
        "--cond",
        action=BooleanOptionalAction,
        help="condition on the labels (default: as the checkpoint, else no)",
    )
    add(
        "--label_dropout",
        type=flags.fraction,
        default=0.1,
        help="share of samples with no label, for --guidance",
    )
    add("--dropout", type=flags.fraction, default=0.1, help="probability, on each block's outputs")
    add(
        "--warmup",
        type=flags.natural,
        default=1000,
        help="steps over which the learning rate rises",
    )
    add(
        "--decay_lr",
        action=BooleanOptionalAction,
        help="then let it fall along a half cosine to zero",
    )
    add("--weight_decay", type=flags.weight, default=0.05, help="AdamW's, on the matrices")
    add(
        "--ema_decay",
        type=flags.fraction,
        default=0.9999,
        help="of the weights' moving average, for each step",
    )
    add("--clip", type=flags.weight, default=1.0, help="the largest gradient norm; 0 does not clip")
    add("--tokenizer", metavar="FILE", help="the one that made the codes, if it has moved since")
    add("--n_sample", type=flags.samples, default=10, help="samples in each sheet")
    return parser


@training.command
def main() -> None:
    args = training.setup(make_parser())
    labels = args.cond if args.cond is not None or args.architecture.get("n_class") else False
    data, val = open_codes(args.path, args.val, labels, None, levels=None)
    if not data.classes:
        training.warn_unused(args, "without --cond", "label_dropout")
    tokenizer = find_tokenizer(data, args.tokenizer, args.device)
    if val is not None and args.features != "none" and tokenizer is None:
        raise UserError(
            "--features scores images, and the transformer draws only codes. Give --tokenizer FILE too."
        )
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)

    shape = {
        "levels": tuple(data.grids),
        "grids": tuple(data.grids.values()),
        "n_embed": data.n_embed,
    }
    with as_user_error():
        config = TransformerConfig(**args.architecture | shape | {"n_class": len(data.classes)})
    args.architecture = asdict(config)
    model = Transformer(config, args.dropout).to(args.device)
    ema = copy.deepcopy(model).eval().requires_grad_(False)
    matrices, others = (
        [p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False)
    )
    groups = [
        {"params": matrices, "weight_decay": args.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    optimizer = AdamW(groups, args.lr, betas=(0.9, 0.95), fused=True)
    if args.compile:
        model.compile()

    cap = 2**26 // (
        config.length * config.width * config.depth
    )  # 28 samples of 256 codes with --cfg B
    worst = 2 * math.log(config.n_embed + 1)  # twice the loss of guessing
    run = Run(
        args,
        data,
        val=val,
        max_micro_batch=cap,
        worst_loss=worst,
        model=model,
        ema=ema,
        optimizer=optimizer,
    )
    train(args, run, model, ema, optimizer, tokenizer, scorer)

    if tokenizer is not None:
        out = f"{args.out}/result.{'gif' if config.frames > 1 else 'png'}"
        training.notice(
            f"To draw from it:\n  {training.command_line('sample', '--ckpt', run.checkpoint, out)}"
        )


if __name__ == "__main__":
    main()
