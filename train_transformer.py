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
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import distributed as dist
import training
from checkpoints import find_tokenizer
from dataset import open_codes
from errors import UserError, as_user_error, as_write_error
from metrics import Scorer
from model.average import make_average, update_average
from model.muon import MuonAdamW
from model.quantize import FSQ, LFQ
from model.text import TextEncoder
from model.tokenizer import Tokenizer, pixels_of
from model.transformer import Transformer
from model.transformer_config import TransformerConfig
from runtime.evaluation import spread
from runtime.precision import DTYPES, default_amp
from sources.captions import Captioned
from training import Run, flags, script
from training.nodes import check_same

# The flags' own defaults are LlamaGen's recipe. docs/transformer.md lists what still differs.
MASKBIT = {"label_smoothing": 0.1, "weight_decay": 0.045, "sched": "cosine", "warmup": 5000}
SMALL = {
    **{"width": 96, "depth": 4, "heads": 4, "style": "lockstep", "order": "random"},
    **{"batch": 16, "iter": 2500, "lr": 1e-2, "sched": "linear", "warmup": 100, "muon": True},
    **{"dropout": 0.0, "token_dropout": 0.0, "label_smoothing": 0.0, "weight_decay": 0.05},
    "ema_decay": 0.99,
}
PRESETS: dict[str, dict[str, Any]] = {  # the larger ones have LlamaGen's shapes; L is MaskBit's too
    "small": SMALL,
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
        return model(codes, condition, None, args.label_smoothing).mean(1)
    hidden = random_mask(run, model.config, len(codes))
    nats = model(codes, condition, hidden, args.label_smoothing)
    return (nats * hidden).sum(1) / hidden.sum(1)


def by_level(model: Transformer, batch: list[Tensor]) -> dict[str, Tensor]:
    return dict(zip(model.config.levels, batch))


def validate(run: Run, ema: Transformer) -> None:
    for batch in run.val_batches():
        run.log(val_loss=ema.sequence(ema.nats(by_level(ema, batch), batch[-1])) / math.log(2))


@torch.no_grad()
def real_and_sampled(
    ema: Transformer, tokenizer: Tokenizer, batch: list[Tensor], seeds: Sequence[int]
) -> Tensor:
    """Decoded real codes, then decoded samples with the same labels or captions."""
    real, sampled = by_level(ema, batch), ema.generate(seeds, batch[-1])
    return torch.cat([pixels_of(tokenizer, real), pixels_of(tokenizer, sampled)])


def make_optimizer(args: Namespace, model: Transformer) -> MuonAdamW:
    """AdamW, with weight decay on the matrices. --muon takes over those in the blocks."""
    for_muon = [p for p in model.blocks.parameters() if p.dim() > 1 and args.muon]
    rest = [p for p in model.parameters() if not any(p is x for x in for_muon)]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in rest if p.dim() > 1]},
        {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if for_muon:
        bf16 = args.amp == "bf16" and args.device.type == "cuda"
        groups.append({"params": for_muon, "muon": True, "bf16": bf16})
    return MuonAdamW(groups, args.lr, (0.9, 0.95), weight_decay=args.weight_decay, fused=True)


def micro_batch_cap(args: Namespace, model: Transformer) -> int:
    """How many samples fit in the smallest GPU, beside the weights and the optimiser's state."""
    config = model.config
    cells = config.length * config.width * config.depth
    if args.device.type != "cuda" or args.deterministic:  # results must not depend on GPU memory
        return 2**26 // cells  # 28 samples of 256 codes with --cfg B
    memory = min(dist.all_gather(torch.cuda.get_device_properties(args.device).total_memory))
    # Weights, their EMA and half-precision copy, gradients and their buffer, and two moments.
    state = 26 * sum(p.numel() for p in model.parameters())
    logits = config.length * len(config.levels) * sum(config.radices)
    sample = cells * (90 if args.amp == "off" else 56) + 18 * logits  # bytes of activations
    return int(0.8 * memory - state) // sample


def save_prompts(args: Namespace, data: Any) -> None:
    """The caption of each column in the sample grids, in the format of sample.py --prompts."""
    captions = (data.caption(index) for index in spread(len(data), args.n_sample))
    path = Path(args.out, "sample", "prompts.txt")
    with as_write_error(path):
        path.write_text("".join(f"{' '.join(x.split())}\n" for x in captions), "utf-8")


def train(
    args: Namespace,
    data: Any,
    val: Any,
    model: Transformer,
    tokenizer: Tokenizer | None,
    text: TextEncoder | None,
) -> Run:
    config = model.config
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)
    ema, optimizer = make_average(model), make_optimizer(args, model)
    ema.precision = DTYPES[args.amp]
    if text:
        model.text_encoder = ema.text_encoder = text
    if args.compile:
        model.compile()

    cap = micro_batch_cap(args, model)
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
            if text:
                save_prompts(args, val or data)
    return run


def usual_defaults(args: Namespace) -> dict[str, Any]:
    masked = MASKBIT | {"order": "confidence"} if args.objective == "masked" else {}
    return masked | {"amp": default_amp(args.width, args.device)}


def make_parser() -> flags.TrainingParser:
    demo = PRESETS["small"] | {"width": 64, "depth": 2, "iter": 300, "batch": 32}
    parser = flags.TrainingParser(
        __doc__, "transformer", demo, "objective", batch=256, lr=1e-4, epoch=300
    )
    parser.add_presets(list(PRESETS), lambda args: PRESETS.get(args.cfg, {}))
    parser.add_defaults(usual_defaults)
    parser.add_schedule_flags(decay="cosine")

    add = parser.architecture.add_argument
    add("--objective", choices=("ar", "masked"), default="ar", help="autoregressive, or MaskGIT's")
    add("--width", type=flags.width, default=768, help="embedding width")
    add("--depth", type=flags.depth, default=12, help="blocks")
    add("--heads", type=flags.width, default=12, help="attention heads")
    styles, orders = ("llamagen", "lockstep"), ("random", "confidence")
    add("--style", choices=styles, help="the network (default: LlamaGen's, if it fits the codes)")
    add("--order", choices=orders, default="random", help="a masked model's sampling order")
    add(
        "--max_digit",
        type=flags.positive,
        help="split a larger vocabulary into digits (default: 4096 for LFQ and FSQ, else no split)",
    )
    add("--text_length", type=flags.up_to(4096, 2), default=120, help="tokens kept of a caption")

    add = parser.recipe.add_argument
    add("--cond", action=flags.Switch, help="condition on labels (default: as the checkpoint)")
    add("--text_encoder", metavar="NAME", help="condition on captions: a hub name or a folder")
    add(
        "--label_dropout",
        type=flags.fraction,
        default=0.1,
        help="fraction of labels or captions to drop, for classifier-free guidance",
    )
    add("--dropout", type=flags.fraction, default=0.1, help="on each block's outputs")
    add("--token_dropout", type=flags.fraction, default=0.1, help="on the input embeddings")
    add("--label_smoothing", type=flags.fraction, default=0.0, help="of the cross-entropy")
    add("--muon", action=flags.Switch, default=False, help="use Muon for the blocks' matrices")
    add("--weight_decay", type=flags.weight, default=0.05, help="on the matrices")
    add("--ema_decay", type=flags.fraction, default=0.9999, help="decay of the weights' EMA")
    add("--clip", type=flags.weight, default=1.0, help="gradient clipping norm; 0 does not clip")
    add("--tokenizer", metavar="FILE", help="for codes that hold no copy of their tokenizer")
    add("--n_sample", type=flags.samples, default=10, help="samples in each sample grid")
    return parser


def open_text_encoder(args: Namespace) -> TextEncoder | None:
    """The encoder that the flag or the checkpoint names. It is recorded in `args.architecture`."""
    stored = args.architecture if args.resume_info.resumed else {}
    if not (name := args.text_encoder or args.architecture.get("text_encoder")):
        training.warn_unused(args, "without --text_encoder", "text_length")
        return None
    if args.cond:
        raise UserError("--cond and --text_encoder exclude each other. Name the class in captions.")
    with dist.extra_time(), as_user_error():  # it may be downloaded
        text = TextEncoder(name, args.text_length, stored.get("text_id", ""))
    text.cache_bytes, name = args.decoded_gb * 2**30, stored.get("text_encoder") or name
    args.architecture |= {"text_encoder": name, "text_id": text.id, "text_width": text.width}
    return text


def make_config(args: Namespace, data: Any, tokenizer: Tokenizer | None) -> TransformerConfig:
    """The architecture, with what the codes decide and the flags leave open."""
    grids = tuple(data.grids.values())
    if args.style is None:
        plain = args.objective == "ar" and len(grids) == 1 and len(grids[0]) == 2
        args.style = "llamagen" if plain and args.width % (4 * args.heads) == 0 else "lockstep"
    if args.max_digit is None:
        # The digits of a learnt codebook's index mean nothing. With no tokenizer to ask, only a
        # vocabulary that is too wide for one layer is split.
        layers = tokenizer.modules() if tokenizer else ()
        split = any(isinstance(x, LFQ | FSQ) for x in layers) if tokenizer else data.n_embed > 2**16
        args.max_digit = 4096 if split else max(4096, data.n_embed)
    shape = {"levels": tuple(data.grids), "grids": grids, "n_embed": data.n_embed}
    shape |= {"n_class": len(data.classes), "style": args.style, "max_digit": args.max_digit}
    try:
        return TransformerConfig(**args.architecture | shape)
    except ValueError as error:
        about_flag = str(error).partition(" ")[0] in args
        raise UserError(f"--{error}" if about_flag else f"{data}: {error}") from error


@training.command
def main() -> None:
    args = training.setup(make_parser())
    text = open_text_encoder(args)
    labels = args.cond if args.cond is not None or args.architecture.get("n_class") else False
    data, val = open_codes(args.path, args.val, False if text else labels, None, levels=None)
    if not (data.classes or text):
        training.warn_unused(args, "without --cond", "label_dropout")
    # A --tokenizer that is restored on a resume may be out of date, so it is only a place to look.
    typed, near = args.resume_info.typed.get("tokenizer"), [args.out, args.tokenizer or ""]
    tokenizer = find_tokenizer(data, typed, args.device, near)
    if val is not None and args.features != "none" and tokenizer is None:
        raise UserError(
            "--features scores images, so it needs the tokenizer. Give --tokenizer FILE too."
        )

    check_same({"the tokenizer": tokenizer, "--text_encoder": text and text.id})
    config = make_config(args, data, tokenizer)
    args.architecture = asdict(config)
    if text:
        data, val = Captioned(data, text.tokens), val and Captioned(val, text.tokens)
    script.memory_advice = "The model does not fit. Try a smaller --cfg, --width or --depth."
    model = Transformer(config, args.dropout, args.token_dropout).to(args.device)
    run = train(args, data, val, model, tokenizer, text)

    if tokenizer is not None:
        out = Path(args.out, "result.gif" if config.frames > 1 else "result.png")
        prompt = ["--prompt", "YOUR TEXT"] if text else []
        training.notice(f"To sample from it:\n  {run.sample_command(*prompt, out)}")


if __name__ == "__main__":
    main()
