"""Resize pictures once and store them in an LMDB, which training reads faster than large files.

Example: python prepare_data.py --out photos_lmdb --size 64,128 photos.zip
"""

import io
import itertools
import os
from argparse import Namespace

from torch.utils.data import Dataset

import distributed as dist
import media
import training
from dataset import open_source
from errors import UnreadableError, UserError
from runtime.loader import in_workers
from sources.base import Source
from sources.database import writing
from sources.picture_lmdb import row_entries
from training import flags

__all__: list[str] = []

_CHUNK = 16  # pictures for each errand of a worker


class _Encoder(Dataset):
    def __init__(self, source: Source, args: Namespace) -> None:
        self.source, self.args = source, args

    def encode(self, index: int) -> dict[tuple[int, int], bytes] | UnreadableError:
        args = self.args
        try:
            image = self.source.picture(index, args.channels)
        except UnreadableError as error:
            return error
        encoded = {}
        for size in args.size:
            file = io.BytesIO()
            media.fit(image, size, args.crop, args.resample).save(file, args.format, quality=100)
            encoded[size] = file.getvalue()
        return encoded

    def __getitem__(self, start: int) -> list[dict[tuple[int, int], bytes] | UnreadableError]:
        return [self.encode(index) for index in range(start, min(start + _CHUNK, len(self.source)))]


def _parse() -> Namespace:
    parser = flags.Parser(__doc__)
    parser.add_argument("path", metavar="DATA", help="a folder or zip of pictures")
    add = parser.add_argument_group("what to store").add_argument
    add("--out", required=True, metavar="LMDB", help="the folder to write")
    add("--size", type=flags.list_of(flags.size), default="128,256,512,1024", help="pixels, each 64 or 64x96")
    add("--channels", type=int, choices=(1, 3, 4), default=3, help="grey, RGB or RGBA")
    add("--crop", choices=("center", "pad"), default="center", help="how to reach the size's shape")
    add("--resample", choices=media.FILTERS, default="lanczos", help="the resize filter")
    add("--format", choices=("png", "jpeg"), default="png", help="png is lossless; jpeg has quality 100")
    add = parser.add_argument_group("processes").add_argument
    add("--n_worker", "--workers", type=flags.natural, default=min(8, os.cpu_count() or 1), help="how many resize")
    args = parser.parse_args()
    if args.format == "jpeg" and args.channels == 4:
        raise UserError("--format jpeg cannot hold the alpha of --channels 4. Use --format png.")
    return args


@training.command
def _main() -> None:
    args = _parse()
    if dist.get_world_size() > 1:
        raise UserError("prepare_data.py is one process with --n_worker helpers. Start it with python, not torchrun.")
    source = open_source(args.path, args.size[0], need_labels=True)
    for note in source.notes:
        training.notice(note)

    with (
        writing(args.out, "--out", {"classes": list(source.classes)}) as writer,
        in_workers(_Encoder(source, args), range(0, len(source), _CHUNK), args.n_worker) as chunks,
        training.progress_bar(len(source), "picture") as bar,
    ):
        for index, pictures in enumerate(itertools.chain.from_iterable(chunks)):
            bar.update()
            if isinstance(pictures, UnreadableError):
                training.notice(f"{pictures}; left out")
            else:
                writer.add_row(row_entries(writer.length, pictures, source.name(index), source.label(index)))
        if writer.length < len(source) / 2:
            raise UserError(f"most of {args.path} is unreadable (see above), so nothing was written.")

    sizes = ", ".join(map(media.format_size, args.size))
    classes = f" in {len(source.classes)} classes" if source.classes else ""
    print(f"Wrote {writer.length} of {len(source)} pictures{classes} to {args.out}, at size {sizes}.")


if __name__ == "__main__":
    _main()
