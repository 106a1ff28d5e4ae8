"""Decoding, fitting and writing images."""

import io
import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional as F

from distributed.checkpoint import staged
from errors import UserError, as_user_error, as_write_error

__all__ = ["CROPS", "FILTERS", "decode", "fit", "fixed_crop", "save_image", "to_tensor", "to_uint8"]

CROPS = ("center", "random", "pad")
FILTERS = ("bilinear", "bicubic", "lanczos", "box", "nearest")

LONGEST_SIDE = 8192  # of what a model is asked to draw
_LONGEST_INPUT = (
    1_000_000  # as in libpng; Pillow spends memory on each row, and fails on a very long one
)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Not all that Pillow opens: it would hand an EPS file to Ghostscript, whatever the file's name.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA")
_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".tga"),
)


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def format_size(size: tuple[int, int]) -> str:
    """As `--size` takes it: 64, or 64x96 for height and width."""
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"


def too_large() -> ValueError:
    return ValueError(
        f"larger than Pillow's limit of {Image.MAX_IMAGE_PIXELS:,} pixels; scale it down"
    )


def check_pixels(width: int, height: int) -> None:
    if Image.MAX_IMAGE_PIXELS and width * height > Image.MAX_IMAGE_PIXELS:
        raise too_large()
    if max(width, height) > _LONGEST_INPUT:
        raise ValueError(
            f"it has {width:,} x {height:,} pixels, and the limit is {_LONGEST_INPUT:,} a side; crop it"
        )


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """The image, with only its header read. Whatever fails, now or in the block, is a ValueError with the reason."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # odd metadata does not change the pixels
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            check_pixels(*image.size)
            yield image
    except UnidentifiedImageError as error:
        raise ValueError(
            "not an image in a known format" if data else "the file is empty"
        ) from error
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise too_large() from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds on damaged bytes
        raise ValueError(str(error) or type(error).__name__) from error


def measure(data: bytes) -> tuple[int, int, int]:
    """The upright height and width of the image in `data`, and 1 for grey or else 3, from its header."""
    with _opened(data) as image:
        # Asking a PNG for EXIF that its header lacks would decode it. A TIFF's size is upright already.
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (
            5,
            6,
            7,
            8,
        )
        height, width = image.size if turned else image.size[::-1]
        return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def decode(data: bytes, channels: int = 3) -> Image.Image:
    """The upright 8-bit image in `data`, with alpha laid over white unless there are 4 channels."""
    with _opened(data) as image:
        if image.format == "PNG" and "transparency" in image.info:
            _rescale_colour_key(image)
        ImageOps.exif_transpose(image, in_place=True)
        return with_channels(
            _to_8_bits(image) if image.mode.startswith(("I", "F")) else image, channels
        )


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(_MODES[channels])


def _rescale_colour_key(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the file's own depth."""
    key, depth = image.info["transparency"], image.tile[0].args  # type: ignore[attr-defined]
    if depth == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif depth in ("L;2", "L;4") and key < 2 ** int(depth[-1]):
        image.info["transparency"] = key * 255 // (2 ** int(depth[-1]) - 1)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    values, top = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise ValueError(
            f"its values run from {values.min()} to {values.max()}, outside 0 to {top}; rescale it"
        )
    grey = Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def fit(
    image: Image.Image, size: tuple[int, int], crop: str = "center", resample: str = "bilinear"
) -> Image.Image:
    """Scale to cover `size` (height, width) and cut the rest off, or with `pad` scale to fit inside it."""
    height, width = size
    if image.size == (width, height):
        return image
    method = Image.Resampling[resample.upper()]
    if (image.width * height > image.height * width) == (crop == "pad"):
        scaled = (
            width,
            max(1, image.height * width // image.width),
        )  # torchvision's rounding, and so upstream's
    else:
        scaled = (max(1, image.width * height // image.height), height)
    spare = (scaled[0] - width, scaled[1] - height)
    left, top = (random.randint(0, n) if crop == "random" else round(n / 2) for n in spare)

    if crop == "pad":
        canvas = Image.new(
            image.mode, (width, height), "#ffffff00" if image.mode == "RGBA" else "white"
        )
        canvas.paste(image.resize(scaled, method), (-left, -top))
        return canvas
    box = (left, top, left + width, top + height)
    if (
        scaled[0] * scaled[1] > 16 * width * height
    ):  # a thin strip, scaled whole, could take gigabytes
        x0, y0, x1, y1 = (
            edge * old / new for edge, old, new in zip(box, image.size * 2, scaled * 2)
        )
        return image.resize((width, height), method, (x0, y0, x1, y1))
    return image.resize(scaled, method).crop(box)


def fixed_crop(crop: str | None) -> str:
    """How to fit images that are shown or scored, for a model trained with `crop`: the same way, without chance."""
    return "pad" if crop == "pad" else "center"


def to_tensor(image: Image.Image) -> Tensor:
    """uint8 [C, H, W]."""
    return torch.from_numpy(np.atleast_3d(np.array(image)).transpose(2, 0, 1))


def to_uint8(images: Tensor) -> Tensor:
    """From [-1, 1] to the nearest of 0 to 255; values outside are clamped."""
    return (images.detach().float() * 127.5 + 128).nan_to_num().clamp(0, 255).to(torch.uint8)


def grid(cells: Tensor, columns: int | None = None, gap: int = 0) -> Tensor:
    """Tile images [N, C, H, W] into one image, or clips [N, C, T, H, W] into one clip.

    The grid is filled row by row, and is square by default. Values are in [-1, 1]. Spare cells are
    black, and so is a border of `gap` pixels around each cell.
    """
    columns = min(len(cells), columns or math.ceil(math.sqrt(len(cells))))
    spare = cells.new_full((-len(cells) % columns, *cells.shape[1:]), -1)
    cells = F.pad(torch.cat([cells, spare]), (gap, 0, gap, 0), value=-1)
    rows = [torch.cat(list(row), -1) for row in cells.split(columns)]
    return F.pad(torch.cat(rows, -2), (0, gap, 0, gap), value=-1)


def to_image(image: Tensor) -> Image.Image:
    """Convert [C, H, W] in [-1, 1] to a Pillow image."""
    return Image.fromarray(to_uint8(image).cpu().permute(1, 2, 0).squeeze(2).numpy())


def save_image(images: Tensor, path: str | Path, columns: int | None = None) -> None:
    """Write one image [C, H, W], or a grid of [N, C, H, W], with values in [-1, 1]."""
    image = to_image(grid(images, columns) if images.dim() == 4 else images)
    kind = Image.registered_extensions().get(Path(path).suffix.lower())
    if kind not in Image.SAVE:
        raise UserError(f"cannot write {path}: its extension names no image format. Use .png.")
    with as_user_error(f"cannot write {path}"), as_write_error(path), staged(Path(path)) as partial:
        image.save(partial, kind, quality=95)
