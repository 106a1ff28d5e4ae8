"""Train a PixelSNAIL prior on a VQ-VAE's top or bottom codes. The same command again resumes the run.

DATA is an LMDB from extract_code.py, which sets the grid and the vocabulary.

Example: torchrun --nproc_per_node=2 train_pixelsnail.py photos_codes --hier top --vqvae VQVAE.pt --iter 20000
"""

import math
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam

import distributed as dist
import training
from checkpoints import open_tokenizer
from dataset import open_codes
from errors import UserError, as_user_error
from metrics import Scorer
from model import VQVAE, PixelSNAIL, PriorConfig, code_loss, sample_codes
from training import Run, flags

__all__: list[str] = []


def inputs(
    config: PriorConfig, top: Tensor, bottom: Tensor, label: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The codes to predict, their condition and their label."""
    codes, condition = (top, None) if config.hier == "top" else (bottom, top)
    return codes, condition, label if config.n_class else None


def nats_and_hits(model: PixelSNAIL, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
    """For each code, the cross-entropy and whether it was the likeliest."""
    codes, condition, label = inputs(model.config, *batch)
    logits = model(codes, condition, label)
    return code_loss(logits, codes), logits.argmax(1) == codes


@torch.no_grad()
def validate(run: Run, model: PixelSNAIL) -> None:
    model.eval()
    for batch in run.val_batches():
        nats, hits = nats_and_hits(model, batch)
        run.log(val_loss=nats / math.log(2), val_accuracy=hits)
    model.train()


@torch.no_grad()
def draw(model: PixelSNAIL, vqvae: VQVAE, batch: list[Tensor], seeds: Sequence[int]) -> Tensor:
    """Real codes decoded, then the prior's: top codes alone, or bottom codes under the real top ones."""
    real, condition, label = inputs(model.config, *batch)
    drawn = sample_codes(model, seeds, condition, label)
    pairs = [(codes, None) if condition is None else (condition, codes) for codes in (real, drawn)]
    return torch.cat([vqvae.decode(*pair) for pair in pairs])


def train(
    args: Namespace,
    run: Run,
    model: PixelSNAIL,
    optimizer: Adam,
    vqvae: VQVAE | None,
    scorer: Scorer,
) -> None:
    preview = run.preview(args.n_sample)

    for step in run.steps():
        lr = args.lr * (
            training.cycle(step, run.total_steps, warmup=0.3) if args.sched == "cycle" else 1
        )
        training.set_lr(optimizer, lr)

        for batch in run.micro_batches():
            with run.autocast():
                nats, hits = nats_and_hits(model, batch)
            run.backward(nats.mean())
            run.log(loss=nats / math.log(2), accuracy=hits)  # in bits for each code

        run.average_gradients(model)
        if args.clip:
            clip_grad_norm_(model.parameters(), args.clip)
        if run.step(optimizer):
            run.log(lr=lr)

        if run.eval_due:
            validate(run, model)
        if vqvae is not None and run.eval_due:
            run.log(**scorer.redrawn(partial(draw, model, vqvae), "val_decoded_"))
        if vqvae is not None and run.sample_due and dist.is_primary():
            run.save_image(
                draw(model, vqvae, preview, range(len(preview[0]))), columns=len(preview[0])
            )


def make_parser() -> flags.TrainingParser:
    demo = {
        "channel": 32,
        "n_block": 2,
        "n_res_block": 1,
        "n_res_channel": 32,
        "iter": 300,
        "lr": 2e-3,
    }
    parser = flags.TrainingParser(
        __doc__, "pixelsnail", demo, batch=32, lr=3e-4, epoch=420, variant="hier"
    )

    add = parser.architecture.add_argument
    add(
        "--hier",
        choices=("top", "bottom"),
        default="top",
        help="which codes; each needs its own run",
    )
    add("--channel", type=flags.width, default=256, help="width; for top a multiple of 16")
    add("--n_block", type=flags.depth, default=4, help="blocks; top ends each with attention")
    add("--n_res_block", type=flags.depth, default=4, help="gated residual blocks in each")
    add("--n_res_channel", type=flags.width, default=256, help="width inside those")
    add(
        "--n_out_res_block",
        type=flags.up_to(1000, 0),
        default=0,
        help="1x1 residual blocks before the output",
    )
    add(
        "--n_cond_res_block",
        type=flags.up_to(1000, 0),
        default=3,
        help="bottom: residual blocks that read the top codes",
    )
    add(
        "--n_embed",
        type=flags.up_to(2**24),
        help="the vocabulary, for upstream's LMDBs, which do not record it",
    )

    add = parser.recipe.add_argument
    add(
        "--cond",
        action=BooleanOptionalAction,
        help="condition on the labels (default: as the checkpoint, else no)",
    )
    add("--dropout", type=flags.fraction, default=0.1, help="probability")
    add(
        "--sched",
        choices=("none", "cycle"),
        default="none",
        help="cycle: warm up for 30%%, then fall to zero",
    )
    add("--clip", type=flags.weight, default=0.0, help="the largest gradient norm; 0 does not clip")
    add("--vqvae", metavar="FILE", help="the VQ-VAE that made the codes, to write sample images")
    add("--n_sample", type=flags.samples, default=8, help="images in each sample sheet")
    return parser


def open_inputs(args: Namespace) -> tuple[Any, Any, VQVAE | None]:
    """The training and validation codes, and with --vqvae the network that made them."""
    labels = args.cond if args.cond is not None or args.architecture.get("n_class") else False
    if not args.vqvae:
        return *open_codes(args.path, args.val, labels, args.n_embed), None
    data, _ = open_codes(args.path, None, False, args.n_embed)
    vqvae = open_tokenizer(
        args.vqvae, args.device, data.tokenizer, f"{args.path} holds", kind="vqvae"
    ).network
    return *open_codes(args.path, args.val, labels, vqvae.n_embed), vqvae


@training.command
def main() -> None:
    args = training.setup(make_parser())
    data, val, vqvae = open_inputs(args)
    if args.n_embed not in (None, data.n_embed) and not args.finetune:
        raise UserError(
            f"--n_embed {args.n_embed} contradicts {args.path}, whose vocabulary is {data.n_embed}."
        )
    if val is not None and args.features != "none" and not vqvae:
        raise UserError(
            "--features scores images, and a prior draws only codes. Give --vqvae FILE too."
        )
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)

    from_data = {
        "grid": data.grids[args.hier],
        "n_embed": data.n_embed,
        "n_class": len(data.classes),
    }
    with as_user_error():
        config = PriorConfig(**args.architecture | from_data)
    args.architecture = asdict(config)
    model = PixelSNAIL(config, args.dropout).to(args.device)
    optimizer = Adam(model.parameters(), lr=args.lr, fused=True)
    if args.compile:
        model.compile()

    cap = 2**14 // math.prod(config.grid)  # 16 grids of 32x32
    worst = 2 * math.log(config.n_embed + 1)  # twice the loss of guessing
    run = Run(
        args, data, val=val, max_micro_batch=cap, worst_loss=worst, model=model, optimizer=optimizer
    )
    train(args, run, model, optimizer, vqvae, scorer)

    files = {
        "--vqvae": args.vqvae or "VQVAE",
        "--top": "TOP",
        "--bottom": "BOTTOM",
        f"--{args.hier}": run.checkpoint,
    }
    sample = training.command_line(
        "sample", *(word for pair in files.items() for word in pair), "out.png"
    )
    training.notice(f"With both priors trained:\n  {sample}")


if __name__ == "__main__":
    main()
