"""What `evaluate.py` does for pictures that exist: two sets of them, or a tokenizer's reconstructions."""

import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from torch.utils.data import StackDataset, Subset

import media
from clips import Clips
from dataset import Pictures
from errors import UserError
from sampling._load import load_magvit, load_vqvae
from sources._files import Files
from sources._labels import portable
from sources._video import Stills
from sources._videos import Videos
from training import notice

from ._inputs import Result, fitting, limited, make_scorer, open_data, own_size

_FRAME = re.compile(r"(^|/)\d{6,}_[^/]*/\d{6}\.png$")  # as sample.py names one


def folders(args: Namespace, checkpoint: dict[str, Any]) -> Result:
    if args.size is None:
        args.size = own_size(args.samples)
        notice(
            f"Both sets are fitted to {media._format_size(args.size)}, the first sample's size. --size sets another."
        )
    real, fake = (open_data(args, path, args.channels or 3, checkpoint) for path in (args.path, args.samples))
    if not args.paired:
        if args.perceptual:
            raise UserError("--perceptual compares a picture with its original. Add --paired, or drop it.")
        scorer, chosen = make_scorer(args, real, generative=True, perceptual=False), limited(fake, args.n_sample)
        batches = scorer._work.pictures(chosen, "features of the samples")
        return scorer.samples(len(chosen), batches), scorer._settings()

    if len(real) != len(fake):
        raise UserError(f"--paired: {real} has {len(real)} pictures and {fake} has {len(fake)}. Give one for each.")
    if args.n_sample:
        raise UserError("--n_sample does not apply with --paired. --n_real limits the pairs.")
    pairs = StackDataset(real, Subset(fake, _partners(real, fake, args.size)))
    scorer = make_scorer(args, real, generative=False, perceptual=True)
    tally = scorer.reconstructions()
    for _indices, (original, made) in scorer._work.read(limited(pairs, args.n_real), "pairs"):
        tally.add(made[0], original[0])
    return tally.finish(), scorer._settings()


def _partners(real: Pictures, fake: Pictures, size: tuple[int, int]) -> Sequence[int]:
    """Each picture's place in `fake`: its own, unless that holds `sample.py`'s clips, where 2.png preceded 10.png."""
    if not (isinstance(real._source, Files) and any(_FRAME.search(fake.name(n)) for n in range(len(fake)))):
        return range(len(real))
    videos = Videos(str(real), size, stills=False).videos
    played = [portable(file) for video in videos if isinstance(video, Stills) for file in video._files]
    if len(played) != len(real) or not all(isinstance(video, Stills) for video in videos):
        raise UserError(f"--paired: {fake} holds clips, and {real} is not only folders of frames. Score with --ckpt.")
    places = {name: place for place, name in enumerate(played)}
    return [places[real.name(n)] for n in range(len(real))]


def vqvae(args: Namespace, checkpoint: dict[str, Any]) -> Result:
    model = load_vqvae(args, checkpoint)
    args.size = model.config.size
    data = open_data(args, args.path, model.config.channels, checkpoint)
    scorer = make_scorer(args, data, generative=False, perceptual=True)
    tally = scorer.reconstructions(model.top_quantizer.n_embed)
    for _, image in scorer._work.pictures(scorer._data, "reconstructions"):
        top, bottom = model.encode(image)
        tally.add(model.decode(top, bottom), image, top=top, bottom=bottom)
    return tally.finish(), scorer._settings() | {"old_relu": model.config.old_relu}


def magvit(args: Namespace, checkpoint: dict[str, Any]) -> Result:
    model, trained = load_magvit(args, checkpoint), checkpoint["flags"]
    args.size, args.frames = model.config.size, args.frames or trained["frames"]
    stride = args.frame_stride or trained["frame_stride"]
    fitted = fitting(args, model.config.channels, checkpoint)
    data = Clips(args.path, **fitted, frames=args.frames, stride=stride, together=True)
    for note in data.notes:
        notice(note)
    scorer = make_scorer(args, data, generative=False, perceptual=True)
    tally = scorer.reconstructions(model.quantizer.n_embed)
    for _, clip in scorer._work.pictures(scorer._data, "reconstructions"):
        tokens = model.encode(clip)
        tally.add(model.decode(tokens, args.frames), clip, code=tokens)
    return tally.finish(), scorer._settings() | {"frames": args.frames, "frame_stride": stride}
