"""What train_transformer.py and train_diffusion.py share: flags, and the micro-batch size."""

from argparse import Namespace
from pathlib import Path

import torch
from torch import nn

import distributed as dist
from cli.console import notice

from . import flags
from .run import Run

# Bytes for each token, channel and block, by the value of --amp.
_ACTIVATION_BYTES = {"off": 90, "bf16": 56, "fp16": 56}


def add_generator_flags(parser: flags.TrainingParser) -> None:
    """The transformer's shape, its conditions and its optimiser."""
    parser.add_schedule_flags(decay="cosine")

    add = parser.architecture.add_argument
    add("--width", type=flags.width, default=768, help="embedding width")
    add("--depth", type=flags.depth, default=12, help="blocks")
    add("--heads", type=flags.width, default=12, help="attention heads")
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
    add("--muon", action=flags.Switch, default=False, help="use Muon for the blocks' matrices")
    add("--weight_decay", type=flags.weight, default=0.05, help="on the matrices")
    add("--ema_decay", type=flags.fraction, default=0.9999, help="decay of the weights' EMA")
    add("--clip", type=flags.weight, default=1.0, help="gradient clipping norm; 0 does not clip")
    add("--tokenizer", metavar="FILE", help="for codes that hold no copy of their tokenizer")
    add("--n_sample", type=flags.samples, default=10, help="samples in each sample grid")


def micro_batch_cap(args: Namespace, model: nn.Module, activations: int) -> int:
    """How many samples fit in the smallest GPU, beside the weights and the optimiser's state.

    `activations` is the product of a sample's tokens, the width and the depth.
    """
    if args.device.type != "cuda" or args.deterministic:  # results must not depend on GPU memory
        return 2**26 // activations  # 28 samples of 256 tokens with --cfg B
    memory = min(dist.all_gather(torch.cuda.get_device_properties(args.device).total_memory))
    # Weights, their EMA and half-precision copy, gradients and their buffer, and two moments.
    state = 26 * sum(p.numel() for p in model.parameters())
    return int(0.8 * memory - state) // (activations * _ACTIVATION_BYTES[args.amp])


def suggest_sampling(run: Run, video: bool) -> None:
    prompt = ["--prompt", "YOUR TEXT"] if run.spec.text_encoder else []
    source = ["--input", "SOURCES"] if run.spec.source_size else []
    out = Path(run.args.out, "result.gif" if video else "result.png")
    notice(f"To sample from it:\n  {run.sample_command(*prompt, *source, out)}")
