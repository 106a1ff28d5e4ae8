"""Train an autoregressive or masked transformer on a tokenizer's codes, of images or clips.

DATA is the output of extract_code.py. It sets the grids and the vocabulary, and names the tokenizer
that decodes the samples. Running the same command again resumes the run.

Example: torchrun --nproc_per_node=2 train_transformer.py codes --cfg small --cond
"""

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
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
from model.average import make_average, update_average
from model.tokenizer import Tokenizer, pixels_of
from model.transformer import Transformer, TransformerConfig
from training import Run, flags

SMALL = {"width": 96, "depth": 4, "heads": 4, "batch": 32, "lr": 5e-3, "warmup": 100, "iter": 2500}
PRESETS: dict[str, dict[str, Any]] = {  # the larger ones have LlamaGen's shapes; L is MaskBit's too
    "small": SMALL | {"sched": "cosine", "dropout": 0.0, "ema_decay": 0.99},
    "B": {"width": 768, "depth": 12, "heads": 12},
    "L": {"width": 1024, "depth": 24, "heads": 16},
    "XL": {"width": 1280, "depth": 36, "heads": 20},
}


def random_mask(run: Run, config: TransformerConfig, count: int) -> Tensor:
    """Which codes to mask: a fraction from MaskGIT's cosine schedule, and at least one code.

    Half the clips keep their first frames unmasked, which teaches video prediction.
    """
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
    hidden = random_mask(run, model.config, len(codes))
    return (model(codes, condition, hidden) * hidden).sum(1) / hidden.sum(1)


def by_level(model: Transformer, batch: list[Tensor]) -> dict[str, Tensor]:
    return dict(zip(model.config.levels, batch))


def validate(run: Run, ema: Transformer) -> None:
    for batch in run.val_batches():
        run.log(val_loss=ema.sequence(ema.nats(by_level(ema, batch), batch[-1])) / math.log(2))


@torch.no_grad()
def real_and_sampled(
    ema: Transformer, tokenizer: Tokenizer, batch: list[Tensor], seeds: Sequence[int]
) -> Tensor:
    """Decoded real codes, then decoded samples with the same labels."""
    real, sampled = by_level(ema, batch), ema.generate(seeds, batch[-1])
    return torch.cat([pixels_of(tokenizer, real), pixels_of(tokenizer, sampled)])


def train(
    args: Namespace, data: Any, val: Any, model: Transformer, tokenizer: Tokenizer | None
) -> Run:
    config = model.config
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)
    ema = make_average(model)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = AdamW(groups, args.lr, (0.9, 0.95), weight_decay=args.weight_decay, fused=True)
    if args.compile:
        model.compile()

    # 28 samples of 256 codes with --cfg B.
    cap = 2**26 // (config.length * config.width * config.depth)
    worst = 2 * math.log(config.n_embed + 1)  # twice the loss of guessing
    state: dict[str, Any] = {"model": model, "ema": ema, "optimizer": optimizer}
    run = Run(args, data, val=val, max_micro_batch=cap, worst_loss=worst, **state)
    preview = run.preview(args.n_sample)

    for step in run.steps():
        lr = training.learning_rate(args.lr, step, run.total_steps, args.sched, args.warmup)
        training.set_lr(optimizer, lr)

        for batch in run.micro_batches():
            codes, labels = model.sequence(by_level(model, batch)), batch[-1]
            with run.autocast():
                nats = code_loss(args, run, model, codes, labels).mean()
            run.backward(nats)
            run.log(loss=nats / math.log(2))  # in bits for each code

        run.average_gradients(model)
        if args.clip:
            clip_grad_norm_(model.parameters(), args.clip)
        if run.step(optimizer):
            run.log(lr=lr)
        update_average(ema, model, args.ema_decay, step)

        if run.eval_due:
            validate(run, ema)
        if tokenizer is not None and run.eval_due:
            run.log(**scorer.prior(partial(real_and_sampled, ema, tokenizer), "val_decoded_"))
        if tokenizer is not None and run.sample_due and dist.is_primary():
            with dist.extra_time():
                images = real_and_sampled(ema, tokenizer, preview, range(len(preview[0])))
                run.save_image(images, columns=len(preview[0]))
    return run


def make_parser() -> flags.TrainingParser:
    demo = PRESETS["small"] | {"width": 64, "depth": 2, "iter": 300}
    parser = flags.TrainingParser(
        __doc__, "transformer", demo, "objective", batch=256, lr=1e-4, epoch=300
    )
    parser.add_presets(list(PRESETS), lambda args: PRESETS.get(args.cfg, {}))

    parser.add_schedule_flags(warmup=1000, decay="cosine")

    add = parser.architecture.add_argument
    add("--objective", choices=("ar", "masked"), default="ar", help="autoregressive, or MaskGIT's")
    add("--width", type=flags.width, default=768, help="embedding width")
    add("--depth", type=flags.depth, default=12, help="blocks")
    add("--heads", type=flags.width, default=12, help="attention heads")
    add("--max_digit", type=flags.positive, default=4096, help="factorise a larger vocabulary")

    add = parser.recipe.add_argument
    add("--cond", action=flags.Switch, help="condition on labels (default: as the checkpoint)")
    add("--label_dropout", type=flags.fraction, default=0.1, help="for classifier-free guidance")
    add("--dropout", type=flags.fraction, default=0.1, help="on each block's outputs")
    add("--weight_decay", type=flags.weight, default=0.05, help="AdamW's, on the matrices")
    add("--ema_decay", type=flags.fraction, default=0.9999, help="decay of the weights' EMA")
    add("--clip", type=flags.weight, default=1.0, help="gradient clipping norm; 0 does not clip")
    add("--tokenizer", metavar="FILE", help="for codes that hold no copy of their tokenizer")
    add("--n_sample", type=flags.samples, default=10, help="samples in each sample grid")
    return parser


@training.command
def main() -> None:
    args = training.setup(make_parser())
    labels = args.cond if args.cond is not None or args.architecture.get("n_class") else False
    data, val = open_codes(args.path, args.val, labels, None, levels=None)
    if not data.classes:
        training.warn_unused(args, "without --cond", "label_dropout")
    # A --tokenizer that is restored on a resume may be out of date, so it is only a place to look.
    typed, near = args.resume_info.typed.get("tokenizer"), [args.out, args.tokenizer or ""]
    tokenizer = find_tokenizer(data, typed, args.device, near)
    if val is not None and args.features != "none" and tokenizer is None:
        raise UserError(
            "--features scores images, so it needs the tokenizer. Give --tokenizer FILE too."
        )

    shape = {"levels": tuple(data.grids), "grids": tuple(data.grids.values())}
    shape |= {"n_embed": data.n_embed, "n_class": len(data.classes)}
    with as_user_error():
        config = TransformerConfig(**args.architecture | shape)
    args.architecture = asdict(config)
    model = Transformer(config, args.dropout).to(args.device)
    run = train(args, data, val, model, tokenizer)

    if tokenizer is not None:
        out = Path(args.out, "result.gif" if config.frames > 1 else "result.png")
        training.notice(f"To sample from it:\n  {run.sample_command(out)}")


if __name__ == "__main__":
    main()
