"""Decode, resize and save images."""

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

CROPS = ("center", "random", "pad")
FILTERS = ("bilinear", "bicubic", "lanczos", "box", "nearest")
LONGEST_SIDE = 8192  # of a model's images

_LONGEST_INPUT = 1_000_000  # libpng's limit; Pillow allocates memory for every row
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# An allow list, because Pillow would hand an EPS file to Ghostscript, whatever its extension.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA")
_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".tga"),
)


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def format_size(size: tuple[int, int]) -> str:
    """A size as `--size` takes it: 64, or 64x96 for height and width."""
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"


def check_pixels(width: int, height: int) -> None:
    """Reject a huge image before it is decoded. Call this inside `decoder_errors`."""
    if Image.MAX_IMAGE_PIXELS and width * height > Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > _LONGEST_INPUT:
        raise ValueError(
            f"it has {width:,} x {height:,} pixels, and the limit is {_LONGEST_INPUT:,} a side; "
            "crop it"
        )


@contextmanager
def decoder_errors() -> Iterator[None]:
    """Turn the many errors that Pillow and FFmpeg raise on a bad file into one ValueError."""
    try:
        yield
    except (MemoryError, UserError):
        raise
    except UnidentifiedImageError as error:
        raise ValueError("it is damaged, or not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"larger than Pillow's limit of {Image.MAX_IMAGE_PIXELS:,} pixels; scale it down"
        ) from error
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ValueError(reason) from error


@contextmanager
def _open(data: bytes) -> Iterator[Image.Image]:
    """Read an image's header. Any failure, here or in the `with` block, is a ValueError."""
    if not data:
        raise ValueError("the file is empty")
    with decoder_errors(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # odd metadata does not change the pixels
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixels(*image.size)
        yield image


def measure(data: bytes) -> tuple[int, int, int]:
    """An image's height, width and channels (1 or 3) after EXIF rotation, without decoding it."""
    with _open(data) as image:
        # getexif() would decode a PNG whose header has no EXIF. A TIFF's size is rotated already.
        orientation = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation)
        height, width = image.size if orientation in (5, 6, 7, 8) else image.size[::-1]
        return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def decode(data: bytes, channels: int = 3) -> Image.Image:
    """Decode a file's bytes to an upright 8-bit image, or raise ValueError with the reason."""
    with _open(data) as image:
        if image.format == "PNG" and "transparency" in image.info:
            _rescale_colour_key(image)
        ImageOps.exif_transpose(image, in_place=True)
        is_deep = image.mode.startswith(("I", "F"))
        return with_channels(_to_8_bits(image) if is_deep else image, channels)


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    """Convert to grey, RGB or RGBA. Without an alpha channel, transparency becomes white."""
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(_MODES[channels])


def _rescale_colour_key(image: Image.Image) -> None:
    """Pillow converts a PNG's pixels to 8 bits, but not the colour that marks transparency."""
    key, depth = image.info["transparency"], image.tile[0].args  # type: ignore[attr-defined]
    if depth == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif depth in ("L;2", "L;4") and key < 2 ** int(depth[-1]):
        image.info["transparency"] = key * 255 // (2 ** int(depth[-1]) - 1)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale 16-bit or floating-point grey. Pillow's own conversion would clip it at 255."""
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
    """Resize to cover `size` (height, width) and crop, or with `pad` resize to fit inside it."""
    height, width = size
    if image.size == (width, height):
        return image
    method = Image.Resampling[resample.upper()]
    # The free side is rounded down, as in torchvision's Resize.
    if (image.width * height > image.height * width) == (crop == "pad"):
        scaled = (width, max(1, image.height * width // image.width))
    else:
        scaled = (max(1, image.width * height // image.height), height)
    spare = (scaled[0] - width, scaled[1] - height)
    left, top = (random.randint(0, n) if crop == "random" else round(n / 2) for n in spare)

    if crop == "pad":
        background = "#ffffff00" if image.mode == "RGBA" else "white"
        canvas = Image.new(image.mode, (width, height), background)
        canvas.paste(image.resize(scaled, method), (-left, -top))
        return canvas
    box = (left, top, left + width, top + height)
    if scaled[0] * scaled[1] <= 16 * width * height:
        return image.resize(scaled, method).crop(box)
    # Resizing all of a thin strip could take gigabytes, so resize only the part that is kept.
    x0, y0, x1, y1 = (edge * old / new for edge, old, new in zip(box, image.size * 2, scaled * 2))
    return image.resize((width, height), method, (x0, y0, x1, y1))


def fixed_crop(crop: str | None) -> str:
    """The crop for validation and sampling, given the training crop. It is never random."""
    return "pad" if crop == "pad" else "center"


def to_tensor(image: Image.Image) -> Tensor:
    """Convert a Pillow image to uint8 [C, H, W]."""
    return torch.from_numpy(np.atleast_3d(np.array(image)).transpose(2, 0, 1))


def to_uint8(images: Tensor) -> Tensor:
    """Round values in [-1, 1] to 0 to 255. Values outside that range are clamped."""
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
