"""Train a VQGAN image tokenizer, or fine-tune a published one (docs/published.md).

Running the same command again resumes the run.

Examples:
  torchrun --nproc_per_node=2 train_vqgan.py photos.zip --cfg small
  torchrun --nproc_per_node=8 train_vqgan.py photos.zip --finetune vq_ds16_c2i.pt --iter 20000
"""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import distributed as dist
import tokenizer_training as shared
import training
from errors import UserError, as_user_error
from model.adversarial import PatchDiscriminator
from model.average import make_average, update_average
from model.quantize import QUANTIZERS, Nearest, Quantized, Quantizer
from model.running import CodeRestarts, LatentScale
from model.vqgan import VQGAN, VQGANConfig
from sources.data import Data
from training import Run, flags

# fmt: off
SMALL = {  # for a few minutes on a CPU, with the VQ-VAE's gentler adversarial loss
    "size": (32, 32), "widths": (8, 16, 16), "n_res_block": 1, "attn_levels": (), "groups": 4,
    "quantizer": "vq", "n_embed": 512, "d_width": 32, "batch": 16, "iter": 2000,
    "lr": 3e-3, "beta1": 0.9, "beta2": 0.99, "sched": "cycle", "perceptual": "none",
    "gan_start": 500, "gan_loss": "relativistic", "gan_weight": 2.0, "gan_weight_max": 1.0,
    "gan_ramp": 400, "adversarial_share": 0.03, "r1": 0.003, "lecam": 0.001,
    "gan_weight_at": "pixels", "d_style": "fine", "crop": "center", "mirror": False,
}
# fmt: on


def tokenizer_losses(
    out: Tensor,
    image: Tensor,
    levels: dict[str, Quantized],
    perceptual: shared.Perceptual,
    chroma: bool,
) -> dict[str, Tensor]:
    """Each loss is logged under its name, and weighted by the flag `--NAME_weight`, if any."""
    losses = {"l1": F.l1_loss(out, image), "commit": levels["code"].loss}
    if perceptual is not None:
        losses["perceptual"] = perceptual(out, image)
    if chroma:
        red, green, blue = (out - image).unbind(1)[:3]
        losses["chroma"] = ((green - (red + blue) / 2).abs() + (red - blue).abs() / 3).mean()
    return losses


@torch.no_grad()
def amplify_chroma(first_layer: Tensor) -> None:
    """Colour varies far less than brightness, so a short run would never give green a code."""
    for axis, gain in (((-1.0, 2.0, -1.0), 10), ((-1.0, 0.0, 1.0), 3)):
        unit = F.normalize(torch.tensor(axis), dim=0)[:, None, None]
        first_layer[:, :3] += gain * unit * (first_layer[:, :3] * unit).sum(1, keepdim=True)


def train(args: Namespace, data: Data, val: Data | None, model: VQGAN) -> Run:
    perceptual = shared.open_perceptual(args)
    loss_of = partial(tokenizer_losses, perceptual=perceptual, chroma=args.chroma_weight > 0)
    optimizer = torch.optim.Adam(model.parameters(), args.lr, (args.beta1, args.beta2), fused=True)
    ema = make_average(model) if args.ema_decay else None
    adversary = shared.Adversary(
        args,
        lambda: PatchDiscriminator(args.channels, args.size, args.d_width, args.d_style),
        model.decoder.conv_out if args.gan_weight_at == "last_layer" else None,
    )
    frozen = args.freeze == "encoder"
    for name, weight in model.named_parameters():
        weight.requires_grad_(not frozen or name.startswith(model.decoder_layers))
    restarts = latent_scale = None
    if isinstance(model.quantizer, Nearest) and args.restart_after and not frozen:
        restarts = CodeRestarts(model.n_embed, args.restart_after).to(args.device)
    if model.continuous:
        latent_scale = LatentScale().to(args.device)
    if args.compile:
        model.compile()

    state = {"model": model, "optimizer": optimizer, "ema": ema, **adversary.state}
    state |= {"restarts": restarts, "latent_scale": latent_scale}
    cap = 2**26 // (args.size[0] * args.size[1] * args.widths[0])  # 8 images with the defaults
    run = Run(args, data, val=val, max_micro_batch=cap, watch="l1", **state)
    validate = shared.Validator(args, val, loss_of, adversary)
    check_codebook = shared.CodebookCheck(run, model)
    preview, _ = run.preview(args.n_sample)
    noise = {"randn": run.randn} if model.continuous else {}  # a KL model samples its latents

    for step in run.steps():
        lr = training.learning_rate(
            args.lr, step, run.total_steps, args.sched, args.warmup, peak=0.05
        )
        training.set_lr(optimizer, lr)

        outputs = []
        quantizer_losses = shared.QuantizerLosses(run, model)
        for image, _ in run.micro_batches():  # this rank's share of the batch
            with run.autocast():
                out, levels = model(image, **noise)
                out, gan_losses = adversary.generator_loss(run, step, out, image)
                losses = loss_of(out, image, levels)
                losses |= quantizer_losses(levels) | gan_losses
            run.backward(shared.weighted_sum(args, losses))
            run.log(**losses)
            outputs.append(levels["code"])

        run.average_gradients(model)
        if args.clip:
            clip_grad_norm_(model.parameters(), args.clip)
        updated = run.step(optimizer)  # False if the gradient was not finite
        if updated and not frozen:
            usage = model.quantizer.update(outputs, run)
            check_codebook(step, usage)
            run.log(**usage)
        if updated:
            run.log(lr=lr)
        if updated and restarts:
            restarts.update(model.quantizer, outputs, run)
        if updated and latent_scale:
            latent_scale.update(outputs, run)
        adversary.update(run, step, lr, updated)
        if ema is not None:
            update_average(ema, model, args.ema_decay, step)

        if run.eval_due:
            validate(run, step, ema or model)
        if run.sample_due and dist.is_primary():
            with run.sampling():
                out = shared.reconstruct(ema or model, preview, run.micro_batch)
                run.save_image(torch.cat([preview, out]), columns=len(preview))
    return run


def level_numbers(text: str) -> tuple[int, ...]:
    return () if text == "none" else flags.list_of(flags.natural)(text)


def dependent_defaults(args: Namespace) -> dict[str, Any]:
    cls = QUANTIZERS.get(args.quantizer, Quantizer)
    defaults = {"attn_levels": (len(args.widths) - 1,), "commit_weight": 0.25 * cls.latent_weight}
    if cls.width_option != "embed_dim":  # LFQ takes one channel for each bit
        defaults["embed_dim"] = getattr(args, cls.width_option)
    if args.cfg or args.path == "demo":  # not in SMALL, which would override the rules below
        defaults["z_channels"] = 16
        defaults["chroma_weight"] = 2.0 if args.channels > 1 and not args.finetune else 0.0
    if cls.continuous:
        defaults["z_channels"] = args.embed_dim  # as in latent-diffusion and diffusers
        # latent-diffusion weighs sums over latents and over pixels, where these losses are means.
        pixels = args.channels * 4 ** (len(args.widths) - 1)
        defaults["kl_weight"] = 1e-6 * args.embed_dim / pixels
    if min(args.size) < 32:
        defaults["d_style"] = "fine"
    if args.finetune:
        defaults["gan_start"] = 1  # without the adversarial loss, a trained decoder learns to blur
        defaults["restart_after"] = 0  # a code that is rare in the new data keeps its meaning
    return defaults


def make_parser() -> flags.TrainingParser:
    demo = SMALL | {"iter": 200, "gan_start": 150, "sample_every": 100}
    parser = flags.TrainingParser(__doc__, "vqgan", demo, batch=128, lr=1e-4, epoch=40)
    parser.add_presets(["small"], lambda args: SMALL if args.cfg else {})
    parser.add_picture_flags(resample="bicubic", mirror=True)
    parser.add_data_flags()
    parser.add_schedule_flags()

    add, widths = parser.architecture.add_argument, flags.list_of(flags.width)
    add("--widths", type=widths, default="128,128,256,256,512", help="each level halves the size")
    add("--n_res_block", type=flags.depth, default=2, help="residual blocks on each level")
    add("--attn_levels", type=level_numbers, help="levels, from 0, or none (default: the last)")
    add("--groups", type=flags.width, default=32, help="of each group norm")
    add("--z_channels", type=flags.width, default=256, help="width of the encoder's output")
    add("--embed_dim", type=flags.width, default=8, help="width of a code's vector")

    add = parser.recipe.add_argument
    add("--beta1", type=flags.fraction, default=0.5, help="Adam's")
    add("--beta2", type=flags.fraction, default=0.9, help="Adam's")
    add("--commit_weight", type=flags.weight, help="commitment weight (default: by quantiser)")
    add("--chroma_weight", type=flags.weight, default=0.0, help="weight of an L1 loss on colour")
    add("--d_width", type=flags.up_to(2**16, 4), default=64, help="base width of the discriminator")
    styles, places = ("patchgan", "fine"), ("last_layer", "pixels")
    add("--d_style", choices=styles, default="patchgan", help="the discriminator's layers")
    add(
        "--gan_weight_at", choices=places, default="last_layer", help="where gradients are compared"
    )
    add("--freeze", choices=("none", "encoder"), default="none", help="train only the decoder")
    add(
        "--restart_after",
        type=flags.natural,
        default=50,
        help="nearest, cosine, dot: restart a code that misses so many expected uses; 0 never does",
    )

    # LlamaGen's network and schedule, with VQGAN's losses.
    shared.add_tokenizer_flags(parser, continuous=True)
    parser.set_defaults(quantizer="cosine", n_embed=16384, perceptual="lpips", perceptual_weight=1)
    parser.set_defaults(gan_start=20_000, gan_loss="hinge", gan_weight=0.8, gan_weight_max=1e4)
    parser.set_defaults(adversarial_share=1.0, r1=0.0, lecam=0.0, gan_ramp=1000)
    parser.set_defaults(crop="random")
    parser.add_defaults(dependent_defaults)
    return parser


@training.command
def main() -> None:
    args = training.setup(make_parser())
    if args.freeze != "none" and not args.start.file:
        raise UserError("--freeze would keep a random encoder. Give --finetune FILE too.")
    if args.d_style == "patchgan" and min(args.size) < 32:
        raise UserError("--d_style patchgan needs images of 32 px or more. Give --d_style fine.")
    config = training.make_config(VQGANConfig, args)
    with as_user_error():
        model = VQGAN(config, **shared.quantizer_recipe(args))
    if args.chroma_weight and args.channels < 3:
        raise UserError("--chroma_weight needs colour images. Give --chroma_weight 0.")
    if args.chroma_weight:
        amplify_chroma(model.encoder.conv_in.weight)

    data, val = training.open_data(args)
    run = train(args, data, val, model.to(args.device))

    sample = run.sample_command("--input", args.path, Path(args.out, "result.png"))
    training.notice(f"To see its reconstructions:\n  {sample}")


if __name__ == "__main__":
    main()
