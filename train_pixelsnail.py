"""Train a PixelSNAIL prior on a VQ-VAE's top or bottom codes.

DATA is the output of extract_code.py, which sets the grid and the vocabulary. Running the same
command again resumes the run.

Example: torchrun --nproc_per_node=2 train_pixelsnail.py codes --hier top --vqvae VQVAE.pt
"""

import itertools
import math
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam

import distributed as dist
import training
from errors import UserError
from metrics import Scorer
from model.pixelsnail import PixelSNAIL, PriorConfig, code_loss
from model.pixelsnail_sampler import sample_codes
from model.spec import Batch
from model.tokenizer import Tokenizer
from sources.data import Data
from training import Run, flags


def inputs(config: PriorConfig, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The codes to predict, their condition and their label."""
    condition = batch.input["top"] if config.hier == "bottom" else None
    return batch.input[config.hier], condition, batch.label if config.n_class else None


def loss_and_accuracy(model: PixelSNAIL, batch: Batch) -> tuple[Tensor, Tensor]:
    """For each code, the cross-entropy and whether the most likely code was right."""
    codes, condition, label = inputs(model.config, batch)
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
def real_and_sampled(model: PixelSNAIL, vqvae: Any, batch: Batch, seeds: Sequence[int]) -> Tensor:
    """Decoded real codes, then decoded samples. Bottom samples get the real top codes."""
    real, condition, label = inputs(model.config, batch)
    sampled = sample_codes(model, seeds, condition, label)
    pairs = [
        (codes, None) if condition is None else (condition, codes) for codes in (real, sampled)
    ]
    return torch.cat([vqvae.decode(*pair) for pair in pairs])


def train(
    args: Namespace, data: Data, val: Data | None, model: PixelSNAIL, vqvae: Tokenizer | None
) -> Run:
    scorer = Scorer(val, args.features, device=args.device, workers=args.workers)
    optimizer = Adam(model.parameters(), lr=args.lr, fused=True)
    if args.compile:
        model.compile()

    state: dict[str, Any] = {"model": model, "optimizer": optimizer}
    cap = 2**14 // math.prod(model.config.grid)  # 16 grids of 32x32
    run = Run(args, data, val=val, max_micro_batch=cap, **state)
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
            with run.sampling():
                images = real_and_sampled(model, vqvae, preview, range(len(preview.label)))
                run.save_image(images, columns=len(preview.label))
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
    add("--vqvae", metavar="FILE", help="for codes that hold no copy of their VQ-VAE")
    add("--n_sample", type=flags.samples, default=8, help="images in each sample grid")
    return parser


@training.command
def main() -> None:
    args = training.setup(make_parser())
    data, val, vqvae = training.open_codes(args, "vqvae", None if args.finetune else args.n_embed)
    spec = data.spec
    if spec.grids is None or list(spec.grids) != ["top", "bottom"]:
        raise UserError(
            f"{data} does not hold a VQ-VAE's codes. Extract them with extract_code.py "
            "--ckpt VQVAE."
        )
    if spec.vectors:
        raise UserError(
            f"{data} has label vectors, and PixelSNAIL takes classes. "
            "Use train_transformer.py, or drop --cond."
        )
    if args.start.typed.get("n_embed", spec.n_embed) != spec.n_embed:
        raise UserError(
            f"--n_embed {args.n_embed} contradicts {data}, whose vocabulary is {spec.n_embed}."
        )
    from_data = {
        "grid": spec.grids[args.hier],
        "n_embed": spec.n_embed,
        "n_class": len(spec.classes),
    }
    config = training.make_config(PriorConfig, args, **from_data)
    run = train(args, data, val, PixelSNAIL(config, args.dropout).to(args.device), vqvae)

    files = {"--top": "TOP", "--bottom": "BOTTOM", f"--{args.hier}": run.checkpoint}
    files |= {} if spec.tokenizer else {"--vqvae": args.vqvae or "VQVAE"}
    kinds = ["--kinds", args.kinds_file] if args.kinds_file else []
    sample = training.command_line("sample", *kinds, *itertools.chain(*files.items()), "out.png")
    training.notice(f"With both priors trained:\n  {sample}")


if __name__ == "__main__":
    main()
