"""Train a PixelSNAIL prior on a VQ-VAE's top or bottom codes.

DATA is the output of extract_code.py, which sets the grid and the vocabulary. Running the same
command again resumes the run.

Example: torchrun --nproc_per_node=2 train_pixelsnail.py codes --hier top --vqvae VQVAE.pt
"""

import itertools
import math
import os
from argparse import Namespace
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
from model.pixelsnail import PixelSNAIL, PriorConfig, code_loss
from model.pixelsnail_sampler import sample_codes
from model.vqvae import VQVAE
from training import Run, flags


def inputs(
    config: PriorConfig, top: Tensor, bottom: Tensor, label: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The codes to predict, their condition and their label."""
    codes, condition = (top, None) if config.hier == "top" else (bottom, top)
    return codes, condition, label if config.n_class else None


def loss_and_accuracy(model: PixelSNAIL, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
    """For each code, the cross-entropy and whether the most likely code was right."""
    codes, condition, label = inputs(model.config, *batch)
    logits = model(codes, condition, label)
    return code_loss(logits, codes), logits.argmax(1) == codes


@torch.no_grad()
def validate(run: Run, model: PixelSNAIL) -> None:
    model.eval()
    for batch in run.val_batches():
        nats, correct = loss_and_accuracy(model, batch)
        run.log(val_loss=nats / math.log(2), val_accuracy=correct)
    model.train()


@torch.no_grad()
def real_and_sampled(
    model: PixelSNAIL, vqvae: VQVAE, batch: list[Tensor], seeds: Sequence[int]
) -> Tensor:
    """Decoded real codes, then decoded samples. Bottom samples get the real top codes."""
    real, condition, label = inputs(model.config, *batch)
    sampled = sample_codes(model, seeds, condition, label)
    pairs = [
        (codes, None) if condition is None else (condition, codes) for codes in (real, sampled)
    ]
    return torch.cat([vqvae.decode(*pair) for pair in pairs])


def train(args: Namespace, data: Any, val: Any, model: PixelSNAIL, vqvae: VQVAE | None) -> Run:
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)
    optimizer = Adam(model.parameters(), lr=args.lr, fused=True)
    if args.compile:
        model.compile()

    state: dict[str, Any] = {"model": model, "optimizer": optimizer}
    cap = 2**14 // math.prod(model.config.grid)  # 16 grids of 32x32
    worst = 2 * math.log(model.config.n_embed + 1)  # twice the loss of guessing
    run = Run(args, data, val=val, max_micro_batch=cap, worst_loss=worst, **state)
    preview = run.preview(args.n_sample)

    for step in run.steps():
        lr = training.learning_rate(args.lr, step, run.total_steps, args.sched, args.warmup)
        training.set_lr(optimizer, lr)

        for batch in run.micro_batches():
            with run.autocast():
                nats, correct = loss_and_accuracy(model, batch)
            run.backward(nats.mean())
            run.log(loss=nats / math.log(2), accuracy=correct)  # in bits for each code

        run.average_gradients(model)
        if args.clip:
            clip_grad_norm_(model.parameters(), args.clip)
        if run.step(optimizer):
            run.log(lr=lr)

        if run.eval_due:
            validate(run, model)
        if vqvae is not None and run.eval_due:
            run.log(**scorer.prior(partial(real_and_sampled, model, vqvae), "val_decoded_"))
        if vqvae is not None and run.sample_due and dist.is_primary():
            images = real_and_sampled(model, vqvae, preview, range(len(preview[0])))
            run.save_image(images, columns=len(preview[0]))
    return run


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

    parser.add_schedule_flags()

    add, count = parser.architecture.add_argument, flags.up_to(1000, 0)
    add("--hier", choices=("top", "bottom"), default="top", help="each level needs its own run")
    add("--channel", type=flags.width, default=256, help="width; for top, a multiple of 16")
    add("--n_block", type=flags.depth, default=4, help="blocks; for top, each ends with attention")
    add("--n_res_block", type=flags.depth, default=4, help="gated residual blocks in each")
    add("--n_res_channel", type=flags.width, default=256, help="width inside a residual block")
    add("--n_out_res_block", type=count, default=0, help="1x1 residual blocks before the output")
    add("--n_cond_res_block", type=count, default=3, help="bottom: blocks that read the top codes")
    add("--n_embed", type=flags.up_to(2**24), help="vocabulary size, which upstream's LMDBs lack")

    add = parser.recipe.add_argument
    add("--cond", action=flags.Switch, help="condition on labels (default: as the checkpoint)")
    add("--dropout", type=flags.fraction, default=0.1, help="dropout probability")
    add("--clip", type=flags.weight, default=0.0, help="gradient clipping norm; 0 does not clip")
    add("--vqvae", metavar="FILE", help="the VQ-VAE that made the codes, to write sample grids")
    add("--n_sample", type=flags.samples, default=8, help="images in each sample grid")
    return parser


def open_inputs(args: Namespace) -> tuple[Any, Any, VQVAE | None]:
    """The training and validation codes, and with --vqvae the network that made them."""
    labels = args.cond if args.cond is not None or args.architecture.get("n_class") else False
    if not args.vqvae:
        return *open_codes(args.path, args.val, labels, args.n_embed), None
    data, _ = open_codes(args.path, None, False, args.n_embed)
    # If the file has been pruned since, or the flag is a restored one, prefer the codes' own copy.
    pruned = data.tokenizer and not os.path.exists(args.vqvae)
    typed = None if pruned else args.resume_info.typed.get("vqvae")
    near = [args.out, args.vqvae, *getattr(data, "places", [])]
    vqvae = open_tokenizer(
        typed, args.device, data.tokenizer, f"{args.path} holds", near, kind="vqvae"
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
            "--features scores images, and a prior generates codes. Give --vqvae FILE too."
        )

    from_data = {
        "grid": data.grids[args.hier],
        "n_embed": data.n_embed,
        "n_class": len(data.classes),
    }
    with as_user_error():
        config = PriorConfig(**args.architecture | from_data)
    args.architecture = asdict(config)
    run = train(args, data, val, PixelSNAIL(config, args.dropout).to(args.device), vqvae)

    files = {"--top": "TOP", "--bottom": "BOTTOM", f"--{args.hier}": run.checkpoint}
    files |= {} if data.tokenizer else {"--vqvae": args.vqvae or "VQVAE"}
    kinds = ["--kinds", args.kinds_file] if args.kinds_file else []
    sample = training.command_line("sample", *kinds, *itertools.chain(*files.items()), "out.png")
    training.notice(f"With both priors trained:\n  {sample}")


if __name__ == "__main__":
    main()
