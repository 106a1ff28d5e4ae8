"""Encode a dataset with a tokenizer and store its codes or latents. Ranks share the work.

The folder also gets a copy of the tokenizer. If the job is stopped, the same command resumes it.

Examples:
  torchrun --nproc_per_node=2 extract_code.py --ckpt VQVAE.pt --name photos_codes photos.zip
  python extract_code.py --ckpt hf://stabilityai/sd-vae-ft-mse --name latents photos.zip
  python extract_code.py --ckpt MAGVIT.pt --name tokens --npy token_arrays clips/
  python extract_code.py --ckpt MAGVIT.pt --name windows --frames 9 --hop 2 --mirror clips/
"""

import itertools
import os
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import distributed as dist
import media
from cli import flags, outputs
from cli.console import leaving_out, notice, with_progress
from cli.launch import join
from cli.model_flags import add_model_flags, open_models
from cli.models import LoadedModel
from cli.outputs import Pieces
from cli.script import command
from cli.tokenizers import save_copy
from clips import Clips
from distributed.shares import shares, spread
from errors import UserError
from model.migrate import CODES_FORMAT
from model.precision import eval_context
from model.spec import DataSpec, JsonObject, Levels
from model.tokenizer import Tokenizer, stacked
from sampling.inputs import Batched, Inputs, adapt_to_data, open_inputs
from sources.arrays import rate_of, save_arrays, save_clip_arrays
from sources.codes import Codes, code_row
from sources.database import writing
from sources.options import ReadOptions
from sources.passes import EvalContext, too_many_unreadable
from sources.paths import input_files


def scaled(size: Sequence[int], scale: float) -> tuple[int, int]:
    return int(size[0] * scale), int(size[1] * scale)


def views_of(
    images: torch.Tensor, size: Sequence[int], scales: Sequence[float], mirror: bool
) -> torch.Tensor:
    """The batch once for each view: five crops at each scale, if any, and then the same flipped."""
    views = [] if scales else [images]
    for scale in scales:
        from torchvision.transforms.functional import five_crop  # slow to import

        large = F.interpolate(images, scaled(size, scale), mode="bicubic", antialias=True)
        views += five_crop(large.clamp(-1, 1), list(size))
    return torch.cat(views + [x.flip(3) for x in views if mirror])


def with_deviations(means: Levels, deviations: Levels) -> Levels:
    return means | {f"{level}_std": x for level, x in deviations.items()}


def encode(
    tokenizer: Tokenizer,
    inputs: Inputs,
    views: Callable[[torch.Tensor], torch.Tensor],
    batch: int,
    pieces: Pieces,
) -> None:
    """Encode this rank's share of the batches that are not done yet. Each batch is one piece."""
    done = pieces.done
    todo = [index for index in range(inputs.count) if index // batch not in done]
    for places, frames, source in inputs.batches(todo):
        with leaving_out():
            counter = itertools.count()  # a file's header may be wrong about its length
            seen = (views(x) for x, _ in zip(frames, counter))
            stream = tokenizer.code_stream(seen)
            if tokenizer.continuous and not tokenizer.video:
                stream = (with_deviations(*tokenizer.posterior(x)) for x in seen)
            codes = {
                k: x.cpu() if x.is_floating_point() else x.int().cpu()
                for k, x in stacked(stream).items()
            }
            if source is not None:
                codes["source"] = media.to_uint8(views(source))[:, None].cpu()
            indices = [todo[place] for place in places]
            indices *= len(next(iter(codes.values()))) // len(indices)
            pieces.save(indices[0] // batch, (indices, codes, next(counter)))


def store(
    pieces: Iterable[tuple[list[int], Levels, int]], inputs: Inputs, path: Path, meta: JsonObject
) -> int:
    """Write an LMDB, with a sample's views in adjacent rows, and return its length."""
    used = set()
    moments = []  # of each channel of the latents: for each piece, the count and two sums
    with writing(path, "--name", meta) as writer:
        for indices, codes, length in pieces:
            if meta["content"] == "latents":
                level = next(iter(meta["grids"]))
                mean, std = codes[level].double(), codes.get(f"{level}_std", torch.zeros(()))
                terms = torch.stack([torch.ones_like(mean), mean, mean.square() + std.square()])
                moments.append(terms.sum((1, 2, 4, 5)))
            for n, index in sorted(enumerate(indices), key=lambda pair: pair[1]):
                item = inputs.item(index)
                row = {k: x[n].numpy() for k, x in codes.items()}
                if inputs.batched and length == 1:  # an image
                    row = {level: x[0] for level, x in row.items()}
                else:
                    row |= {"frames": np.array(length), "rate": rate_of(item.fps)}
                caption = inputs.caption(index)
                writer.add_row(code_row(writer.length, item.name, item.label, caption, **row))
                used |= {item.label} if inputs.classes and isinstance(item.label, int) else set()
        meta["used"] = sorted(used)
        if moments:
            count, first, second = torch.stack(moments).sum(0)
            meta["latent_mean"] = (first / count).tolist()
            meta["latent_std"] = (
                (second / count - (first / count) ** 2).clamp(min=1e-12).sqrt().tolist()
            )
    return writer.length


def check_captions(inputs: Inputs) -> None:
    """Say before the work, and not after it, if a text model could not train on the result."""
    own = [
        n
        for part in with_progress(shares(inputs.count, 1024))
        for n in part
        if not inputs.caption(n).strip()
    ]
    missing = sorted(itertools.chain(*dist.all_gather(own)))
    if 0 < len(missing) < inputs.count:
        notice(
            f"warning: {len(missing):,} of {inputs.count:,} samples have no caption, such as "
            f"{inputs.item(missing[0]).name}. A text model needs one for each, so for that, stop "
            "now and add them."
        )


def open_windows(args: Namespace, model: LoadedModel, spec: DataSpec) -> tuple[Clips, DataSpec]:
    """Windows of video, and their description."""
    step = model.network.time_compression
    if spare := (args.frames - 1) % step:
        raise UserError(
            f"--frames {args.frames} must be 1 plus a multiple of {step}, the tokenizer's temporal "
            f"compression. Try {args.frames - spare} or {args.frames - spare + step}."
        )
    assert spec.size and spec.channels and spec.crop and spec.resample
    stride = args.frame_stride or spec.frame_stride or 1
    clips = Clips(
        args.path,
        spec.size,
        spec.channels,
        frames=args.frames,
        stride=stride,
        hop=args.hop or args.frames * stride,
        crop=spec.crop,
        resample=spec.resample,
        together=True,
        labels=None,
        options=ReadOptions.of(args).following(spec),
    )
    fps = stride * statistics.median(map(clips.fps, spread(len(clips), 64)))
    return clips, replace(spec, frames=args.frames, frame_stride=stride, fps=fps)


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("input and output").add_argument
    add("path", metavar="DATA", help="a folder, zip or LMDB of images or videos, or `demo`")
    add("--name", "--out", required=True, metavar="LMDB", help="the new folder to write")
    add("--npy", metavar="DIR", help="also write the codes as .npy arrays, in this new folder")
    add("--mirror", action="store_true", help="also store each view flipped horizontally")
    add(
        "--crop_scales",
        type=flags.list_of(flags.rate),
        default=(),
        metavar="SCALES",
        help="store five crops of each sample enlarged by each of these, as in 1.1,1.05",
    )

    add = parser.add_argument_group("video (train_transformer.py needs windows)").add_argument
    add("--frames", type=flags.positive, help="encode windows this long (default: whole videos)")
    add("--frame_stride", type=flags.positive, help="take every nth frame (default: as trained)")
    add("--hop", type=flags.positive, help="frames between window starts (default: no overlap)")
    add("--stills", action="store_true", help="video tokenizer: take each image on its own")
    parser.add_data_flags(video=True, source=True)
    add_model_flags(parser, generators=False)
    outputs.add_flag(parser)
    parser.add_launch_flags(batch=32)
    return parser


@command
def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    if not args.ckpt:
        raise UserError("give the tokenizer with --ckpt FILE (see extract_code.py --help)")
    both = [os.path.realpath(path) for path in (args.name, args.npy or "")]
    if args.npy and os.path.commonpath(both) in both:
        raise UserError(f"--npy {args.npy} overlaps with --name. Choose another name.")
    if not all(1 < scale <= 2 for scale in args.crop_scales):
        raise UserError("--crop_scales takes numbers above 1 and up to 2, as in 1.1,1.05.")
    device, workers = join(args)
    model = open_models(vars(args), device, decode=False)
    if not model.is_tokenizer:
        raise UserError(f"{model} is no tokenizer. Give one, such as a VQ-VAE or a MagViT.")
    options = ReadOptions.of(args)
    model = adapt_to_data(model, args.path, options, args.size, args.old_relu)
    tokenizer = model.network
    size = tuple(tokenizer.config.size)
    crops = 5 * len(args.crop_scales)
    views = (crops or 1) * (2 if args.mirror else 1)
    context = EvalContext(device, max(1, args.batch // (crops or 1)), workers)
    spec = replace(model.pixels, size=scaled(size, max(args.crop_scales, default=1)))

    parser.refuse([] if tokenizer.video else ["stills"], f"to {model}")
    if args.frames:
        parser.refuse(["stills"], "with --frames")
        clips, spec = open_windows(args, model, spec)
        inputs: Inputs = Batched(clips, context)
    else:
        parser.refuse(["frame_stride", "hop"], "without --frames")
        inputs = open_inputs(args.path, model, spec, options, args.stills, context, labels=True)
        spec = replace(spec, frames=None, frame_stride=None, fps=None)
    parser.refuse(["fps"] if inputs.batched and not args.frames else [], "to images")
    source_size = inputs.data.base_spec.source_size if isinstance(inputs, Batched) else None
    parser.refuse(["crop_scales"] if source_size else [], "to pairs of images")
    parser.refuse([] if inputs.batched else ["source", "source_column"], "to videos")
    check_captions(inputs)
    parser.refuse([] if inputs.batched else ["batch", "workers"], "for whole videos", harmless=True)

    pixels = {
        name: getattr(spec, name)
        for name in ("channels", "frames", "frame_stride", "fps", "crop", "resample")
    }
    pixels |= {name: getattr(options.following(spec), name) for name in ("range", "raw_pixels")}
    spec = model.codes_spec().updated(
        grids=tokenizer.grids, classes=tuple(inputs.classes), source_size=source_size, **pixels
    )
    meta = {"format": CODES_FORMAT, **spec.as_dict(), "tokenizer_path": model.file.path}
    meta |= {"views": views, "mirror": args.mirror}
    batch = context.batch if inputs.batched else 1
    files = input_files(model.file.path, args.path, args.source, args.kinds_file)
    new_folder = partial(outputs.writing, inputs=files, overwrite=args.overwrite, names=())
    job = (outputs.job_flags(vars(args)), meta, batch, inputs.count)
    with ExitStack() as stack:
        out = stack.enter_context(new_folder(args.name, replace=False, job=job, flag="--name"))
        if args.npy:  # it is published first, so a resumed job may find its own there
            again = bool(out.pieces.names)
            arrays = stack.enter_context(new_folder(args.npy, replace=again, flag="--npy")).path
        with eval_context(device):
            of_batch = partial(views_of, size=size, scales=args.crop_scales, mirror=args.mirror)
            encode(tokenizer, inputs, of_batch, batch, out.pieces)
        pieces = out.pieces.load()
        length = 0
        if dist.is_primary():
            length = store(pieces, inputs, out.path, meta) // views
            if too_many_unreadable(inputs.count - length, inputs.count):
                out.pieces.clear()
                raise UserError(f"over 5% of {args.path} is unreadable. Repair the files above.")
            save_copy(model, out.path)
        if dist.is_primary() and args.npy:
            save_copy(model, arrays)
            (save_arrays if inputs.batched else save_clip_arrays)(Codes(out.path), arrays)
    shapes = " and ".join(f"{k} {'x'.join(map(str, x))}" for k, x in meta["grids"].items())
    content = "latents" if tokenizer.continuous else f"{tokenizer.n_embed} codes"
    notice(
        f"Wrote {length} of {inputs.count} samples to {args.name}: {shapes}, {content}"
        + (f", {views} views of each." if views > 1 else ".")
    )


if __name__ == "__main__":
    main()
