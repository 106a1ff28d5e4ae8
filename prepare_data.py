"""Resize a dataset once and store it as an LMDB, or as a zip in NVlabs' format.

If the job is stopped, the same command resumes it.

Examples:
  python prepare_data.py --out photos_lmdb --size 64,128 photos.zip
  python prepare_data.py --out fashion.zip train-images-idx3-ubyte.gz
"""

import io
import marshal
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import Dataset

import distributed as dist
import media
from cli import flags, outputs, upstream
from cli.console import notice, progress_bar
from cli.script import command
from dataset import open_source
from errors import UnreadableError, UserError
from model.spec import DataSpec
from sources.base import Source
from sources.database import writing
from sources.image_lmdb import Files, row_entries
from sources.labels import lookalikes
from sources.loader import in_workers
from sources.nvlabs import writing_pngs
from sources.options import ReadOptions
from sources.passes import too_many_unreadable
from sources.paths import input_files
from sources.stats import enlarged, shapes, source_size

_CHUNK = 16  # images in one task of a worker
_LMDB_SIZES = tuple((side, side) for side in (128, 256, 512, 1024))
_Encoded = tuple[Files, Files]  # the image, and its source if it has one


def _fit(image: Image.Image, size: media.Size, crop: str, resample: str) -> Image.Image | None:
    """`stretch`, `square` and `wide` match NVlabs' tool. `wide` gives None for a small image."""
    if crop in media.CROPS:
        return media.fit(image, size, crop, resample)
    height, width = size
    columns, rows = image.size
    if crop == "square":
        columns = rows = min(image.size)
    elif crop == "wide":
        rows = round(width * image.height / image.width)
        if columns < width or rows < height:
            return None
    left, top = (image.width - columns) // 2, (image.height - rows) // 2
    image = image.crop((left, top, left + columns, top + rows))
    image = image.resize((width, height), Image.Resampling[resample.upper()])
    if crop != "wide":
        return image
    canvas = Image.new(image.mode, (width, width), "black")
    canvas.paste(image, (0, (width - height) // 2))
    return canvas


class _Encoder(Dataset):
    """Resizes and encodes images in loader workers.

    For each it gives a file for every size, or None if it is too small, or the error that it met.
    """

    def __init__(self, source: Source, count: int, args: Namespace) -> None:
        self.source = source
        self.count = count
        self.args = args
        self.sizes: tuple[media.Size, ...] = args.size
        self.channels: int = args.channels
        if not (args.size and args.channels):
            found = shapes(source, count) or [(1, 1, 3)]  # `encode` reports unreadable images
            self.sizes = args.size or (found[0][:2],)
            self.channels = args.channels or max(channels for *_, channels in found)
        self.source_sizes = {size: source_size(source, size) for size in self.sizes}

    def encode(self, index: int) -> _Encoded | UserError | None:
        args = self.args
        name = f"{self.source.name(index)} in {self.source.path}"
        try:
            image = self.source.image(index, self.channels)
            partner = self.source.sources and self.source.sources.image(index, self.channels)
        except UnreadableError as error:
            return error
        if not args.size and image.size[::-1] != self.sizes[0]:
            own_size, first = map(media.format_size, (image.size[::-1], self.sizes[0]))
            return UserError(
                f"{name} has the size {own_size}, but the first image has {first}. Give --size."
            )
        if not args.channels and self.source.measure(index)[2] > self.channels:
            return UserError(
                f"{name} is in colour, but most images are grey. Give --channels 1 or 3."
            )
        files, sources = {}, {}
        for size in self.sizes:
            if (fitted := _fit(image, size, args.crop, args.resample)) is None:
                return None
            files[fitted.height, fitted.width] = self._file(fitted)
            if partner and (own := self.source_sizes[size]):
                try:
                    fitted = media.fit_source(
                        partner, image.size, own, size, args.crop, args.resample
                    )
                except ValueError as error:
                    return UnreadableError(f"cannot pair {name} with its source: {error}")
                sources[size] = self._file(fitted)
        return files, sources

    def _file(self, image: Image.Image) -> bytes:
        options = {"quality": 100} if self.args.store == "LMDB" else {"compress_level": 0}
        image.save(file := io.BytesIO(), self.args.format, **options)
        return file.getvalue()

    def __getitem__(self, start: int) -> list[_Encoded | UserError | None]:
        return [self.encode(index) for index in range(start, min(start + _CHUNK, self.count))]


def encode_all(encoder: _Encoder, pieces: outputs.Pieces, workers: int) -> None:
    """Save each chunk that is not done yet as a piece: a list of (index, files or None)."""
    done = pieces.done
    starts = [start for start in range(0, encoder.count, _CHUNK) if start not in done]
    with (
        in_workers(encoder, starts, workers) as chunks,
        progress_bar(encoder.count, "image", len(done) * _CHUNK) as bar,
    ):
        for start, chunk in zip(starts, chunks, strict=True):
            readable = []
            for index, files in enumerate(chunk, start):
                if isinstance(files, UnreadableError):
                    notice(f"{files}; left out")
                elif isinstance(files, UserError):
                    pieces.clear()
                    raise files
                else:
                    readable.append((index, files))
            # As one tensor: torch.save would store `bytes` as text, which is half as large again.
            data = bytearray(marshal.dumps(readable))
            pieces.save(start, torch.frombuffer(data, dtype=torch.uint8))
            bar.update(len(chunk))


@contextmanager
def dataset_writer(
    source: Source, store: str, path: Path
) -> Iterator[Callable[[int, _Encoded], None]]:
    """Gives a function that stores the encoded files of the source's nth image."""

    def into_lmdb(n: int, encoded: _Encoded) -> None:
        facts = source.name(n), source.label(n), source.caption(n)
        db.add_row(row_entries(db.length, encoded[0], *facts, encoded[1]))

    def as_png(n: int, encoded: _Encoded) -> None:
        image, partner = (next(iter(files.values()), b"") for files in encoded)
        add(n, image, source.label(n), source.caption(n), partner)

    if store == "LMDB":
        with writing(path, "--out", {"classes": list(source.classes)}) as db:
            yield into_lmdb
    else:
        with writing_pngs(path, store == "zip", source.classes) as add:
            yield as_png


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    parser.add_argument("path", metavar="DATA", help="the images (docs/data.md)")
    add = parser.add_argument_group("what to store").add_argument
    add("--out", required=True, metavar="OUT", help="the LMDB's folder, or a name ending in .zip")
    add("--folder", action="store_true", help="write what the zip would hold into a plain folder")
    add(
        "--size",
        type=flags.list_of(flags.size),
        help="pixels, each 64 or 64x96 (default: 128,256,512,1024 in an LMDB, else unchanged)",
    )
    add(
        "--channels",
        type=int,
        choices=(1, 3, 4),
        help="grey, RGB or RGBA (default: 3 in an LMDB, else 1 if the images are grey)",
    )
    add(
        "--crop",
        choices=("center", "pad", "adm", "stretch", "square", "wide"),
        default="center",
        help="how to change the aspect ratio; the last three are NVlabs'",
    )
    add("--resample", choices=media.FILTERS, default="lanczos", help="the resize filter")
    add(
        "--format",
        choices=("png", "jpeg"),
        default="png",
        help="png is lossless; jpeg has quality 100",
    )
    add(
        "--limit",
        type=flags.positive,
        help="read only the first N images, which may be of few classes",
    )
    add = parser.add_argument_group("processes").add_argument
    add(
        "--n_worker",
        "--workers",
        type=flags.natural,
        default=min(8, os.cpu_count() or 1),
        help="worker processes",
    )
    parser.add_data_flags(source=True)
    outputs.add_flag(parser)
    upstream.translate(parser, "prepare_data")
    args = parser.parse_args()

    args.store = "zip" if args.out.lower().endswith(".zip") else "LMDB"
    if args.folder:
        args.store = "folder"
    if args.store == "LMDB":
        args.size = args.size or _LMDB_SIZES
        args.channels = args.channels or 3
    elif args.format != "png" or len(args.size or ()) > 1:
        raise UserError(
            f"a {args.store} holds PNGs of one size. Give one --size and no --format, "
            "or write an LMDB."
        )
    if args.format == "jpeg" and args.channels == 4:
        raise UserError("--format jpeg cannot hold the alpha of --channels 4. Use --format png.")
    if args.crop == "wide" and not (
        args.size and all(height <= width for height, width in args.size)
    ):
        raise UserError("--crop wide needs a --size that is no higher than wide, such as 384x512.")
    return args


@command
def main() -> None:
    args = parse_flags()
    if dist.get_world_size() > 1:
        raise UserError(
            "start prepare_data.py with python, not torchrun. --n_worker sets its workers."
        )
    options = ReadOptions.of(args).following(DataSpec(raw_pixels=args.crop == "adm"))
    source = open_source(args.path, args.size and args.size[0], None, options=options)
    source.caption(0)  # refuses an ambiguous caption column before the work
    if source.sources and args.crop not in media.CROPS:
        raise UserError(f"--crop {args.crop} cannot crop pairs. Use center, pad or adm.")
    count = min(len(source), args.limit or len(source))
    encoder = _Encoder(source, count, args)
    warning = None
    if args.crop != "wide":
        warning = enlarged(args.path, max(encoder.sizes), args.crop, count, source.measure)
    for note in filter(None, [*source.notes, *lookalikes(args.path, source.classes), warning]):
        notice(note)

    job = (outputs.job_flags(vars(args)), source.fingerprint())
    names = None if args.store == "zip" else ()
    with outputs.writing(
        args.out, input_files(args.path, args.source), args.overwrite, False, names, job
    ) as out:
        encode_all(encoder, out.pieces, args.n_worker)
        written = []
        small = 0
        with dataset_writer(source, args.store, out.path) as store:
            for piece in out.pieces.load():
                for index, files in marshal.loads(piece.numpy().tobytes()):
                    if files is None:
                        small += 1
                    else:
                        store(index, files)
                        written.append(index)
                        sizes = ", ".join(map(media.format_size, files[0]))
        if too_many_unreadable(count - len(written) - small, count):
            out.pieces.clear()
            raise UserError(f"over 5% of {args.path} is unreadable. Repair the files above.")
        if not written:
            out.pieces.clear()
            raise UserError(
                f"no image in {args.path} is large enough for --crop wide. Give a smaller --size."
            )

    if small:
        notice(f"{small} images are too small or too wide for --crop wide; left out")
    used = {label for label in map(source.label, written) if isinstance(label, int)}
    classes = f" in {len(used)} classes" if source.classes and used else ""
    print(f"Wrote {len(written)} of {len(source)} images{classes} to {args.out}, at size {sizes}.")
    if classes and len(used) < len(source.classes):
        print(f"warning: {len(source.classes) - len(used)} other classes have no image in it")


if __name__ == "__main__":
    main()
