"""Train an autoregressive or masked transformer on a tokenizer's codes, of images or clips.

DATA is the output of extract_code.py. It sets the grids and the vocabulary, and names the tokenizer
that decodes the samples. Running the same command again resumes the run.

Examples:
  torchrun --nproc_per_node=2 train_transformer.py codes --cfg small --cond
  python train_transformer.py codes --cfg small --text_encoder google/flan-t5-small
"""

import math
from argparse import Namespace
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import distributed as dist
import training
from cli import script
from metrics import Scorer
from model.average import make_average, update_average
from model.muon import make_optimizer
from model.precision import DTYPES, amp_name, compile_layers, default_precision
from model.quantize import FSQ, LFQ
from model.spec import Batch, DataSpec
from model.text import TextEncoder
from model.tokenizer import Tokenizer, pixels_of
from model.transformer import Transformer
from model.transformer_config import TransformerConfig
from sources.data import Data
from training import Run, flags, generators

# The flags' own defaults are LlamaGen's recipe. docs/transformer.md lists what still differs.
MASKBIT = {"label_smoothing": 0.1, "weight_decay": 0.045, "sched": "cosine", "warmup": 5000}
SMALL = {
    **{"width": 96, "depth": 4, "heads": 4, "style": "lockstep", "order": "random"},
    **{"batch": 16, "iter": 2500, "lr": 1e-2, "sched": "linear", "warmup": 100, "muon": True},
    **{"dropout": 0.0, "token_dropout": 0.0, "label_smoothing": 0.0, "weight_decay": 0.05},
    "ema_decay": 0.99,
}
PRESETS: dict[
    str, dict[str, object]
] = {  # the larger ones have LlamaGen's shapes; L is MaskBit's too
    "small": SMALL,
    "B": {"width": 768, "depth": 12, "heads": 12},
    "L": {"width": 1024, "depth": 24, "heads": 16},
    "XL": {"width": 1280, "depth": 36, "heads": 20},
}


def random_mask(run: Run, config: TransformerConfig, count: int) -> Tensor:
    """Which codes to mask: a fraction from MaskGIT's cosine schedule, and at least one code.

    Half the clips keep their first frames unmasked, which teaches video prediction.
    """
    progress, start = run.rand(count, 2, 1).unbind(1)
    frame = torch.arange(config.length, device=start.device) * config.frames // config.length
    shown = frame < ((2 * start - 1) * (config.frames - 1)).ceil()  # none if start < 0.5
    chance = run.rand(count, config.length) + 2 * shown  # a shown code is above any threshold
    return chance <= torch.maximum((math.pi / 2 * progress).cos(), chance.amin(1, keepdim=True))


def code_loss(args: Namespace, run: Run, model: Transformer, batch: Batch) -> Tensor:
    """The mean cross-entropy in nats, over the codes that each sample has to predict."""
    codes = model.sequence(batch.input)  # [N, length], from the grids of all levels
    # Some samples lose their label or caption, which classifier-free guidance needs.
    condition = model.condition(batch.condition, run.rand(len(codes)) < args.label_dropout)
    mask = None if model.config.objective == "ar" else random_mask(run, model.config, len(codes))
    # `model(codes, condition, mask)` gives each code's own loss, but needs all logits at once.
    return model.loss(codes, condition, mask, args.label_smoothing)


def validate(run: Run, ema: Transformer) -> None:
    """The EMA's bits for each code, without label smoothing or dropped labels."""
    for codes, condition in run.val_batches():
        run.log(val_loss=ema.sequence(ema.nats(codes, condition)) / math.log(2))


@torch.no_grad()
def real_and_sampled(
    ema: Transformer, tokenizer: Tokenizer, batch: Batch, seeds: Sequence[int]
) -> Tensor:
    """Decoded real codes, then decoded samples with the same labels or captions."""
    sampled = ema.generate(seeds, batch.condition)
    return torch.cat([pixels_of(tokenizer, batch.input), pixels_of(tokenizer, sampled)])


def train(
    args: Namespace,
    data: Data,
    val: Data | None,
    model: Transformer,
    tokenizer: Tokenizer | None,
    text: TextEncoder | None,
) -> Run:
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)
    ema = make_average(model)
    for_muon = list(model.blocks.parameters()) if args.muon else []
    optimizer = make_optimizer(model, for_muon, args.lr, args.weight_decay, bf16=args.amp == "bf16")
    ema.precision = DTYPES[args.amp]
    if text:
        model.text_encoder = ema.text_encoder = text
    if args.compile:
        compile_layers(model.blocks)

    config = model.config
    # Validation holds all logits at once, and five take the memory of one activation in training.
    logits = len(config.levels) * sum(config.radices)
    activations = config.length * max(config.width * config.depth, logits // 5)
    cap = generators.micro_batch_cap(args, model, activations)
    run = Run(args, data, val=val, max_micro_batch=cap, model=model, ema=ema, optimizer=optimizer)
    preview = run.preview(args.n_sample)

    for step in run.steps():
        lr = training.learning_rate(args.lr, step, run.total_steps, args.sched, args.warmup)
        training.set_lr(optimizer, lr)

        for batch in run.micro_batches():
            with run.autocast():
                nats = code_loss(args, run, model, batch)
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
            with run.sampling():
                count = len(preview.label)
                images = real_and_sampled(ema, tokenizer, preview, range(count))
                run.save_image(images, columns=count, captions=preview.caption)
    return run


def dependent_defaults(args: Namespace) -> dict[str, object]:
    masked = MASKBIT | {"order": "confidence"} if args.objective == "masked" else {}
    return masked | {"amp": amp_name(default_precision(args.width, args.device))}


def make_parser() -> flags.TrainingParser:
    demo = PRESETS["small"] | {"width": 64, "depth": 2, "iter": 300, "batch": 32}
    parser = flags.TrainingParser(
        __doc__, "transformer", demo, variant="objective", batch=256, lr=1e-4, epoch=300
    )
    parser.add_presets(list(PRESETS), lambda args: PRESETS.get(args.cfg, {}))
    parser.add_defaults(dependent_defaults)
    generators.add_generator_flags(parser)

    add = parser.architecture.add_argument
    add("--objective", choices=("ar", "masked"), default="ar", help="autoregressive, or MaskGIT's")
    styles, orders = ("llamagen", "lockstep"), ("random", "confidence")
    add("--style", choices=styles, help="the network (default: LlamaGen's, if it fits the codes)")
    add("--order", choices=orders, default="random", help="a masked model's sampling order")
    add(
        "--max_digit",
        type=flags.positive,
        help="split a larger vocabulary into digits (default: 4096 for LFQ and FSQ, else no split)",
    )
    add = parser.recipe.add_argument
    add("--dropout", type=flags.fraction, default=0.1, help="on each block's outputs")
    add("--token_dropout", type=flags.fraction, default=0.1, help="on the input embeddings")
    add("--label_smoothing", type=flags.fraction, default=0.0, help="of the cross-entropy")
    return parser


def make_config(
    args: Namespace, spec: DataSpec, tokenizer: Tokenizer | None, text: TextEncoder | None
) -> TransformerConfig:
    """The architecture, with what the codes decide and the flags leave open."""
    assert spec.grids and spec.n_embed
    grids = tuple(spec.grids.values())
    if args.style is None:
        plain = args.objective == "ar" and len(grids) == 1 and len(grids[0]) == 2
        args.style = "llamagen" if plain and args.width % (4 * args.heads) == 0 else "lockstep"
    if args.max_digit is None:
        # The digits of a learnt codebook's index mean nothing. With no tokenizer to ask, only a
        # vocabulary that is too wide for one layer is split.
        split = spec.n_embed > 2**16
        if tokenizer:
            split = any(isinstance(layer, LFQ | FSQ) for layer in tokenizer.modules())
        args.max_digit = 4096 if split else max(4096, spec.n_embed)
    return training.make_config(
        TransformerConfig,
        args,
        levels=tuple(spec.grids),
        grids=grids,
        n_embed=spec.n_embed,
        n_class=len(spec.classes),
        style=args.style,
        max_digit=args.max_digit,
        **text.settings(args.start.file.architecture if args.start.file else {}) if text else {},
    )


@training.command
def main() -> None:
    args = training.setup(make_parser())
    text = training.open_text_encoder(args)
    data, val, tokenizer = training.open_codes(args)
    if text:
        training.use_captions(text, data, val)
    elif not data.classes:
        training.warn_unused(args, "without --cond", "label_dropout")

    config = make_config(args, data.spec, tokenizer, text)
    script.memory_advice = "The model does not fit. Try a smaller --cfg, --width or --depth."
    model = Transformer(config, args.dropout, args.token_dropout).to(args.device)
    run = train(args, data, val, model, tokenizer, text)

    if tokenizer is not None:
        generators.suggest_sampling(run, video=config.frames > 1)


if __name__ == "__main__":
    main()
