"""Decode, resize and save images."""

import functools
import io
import itertools
import math
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional as F

from distributed.checkpoint import staged
from errors import UserError, as_user_error, as_write_error, import_extra

CROPS = ("center", "random", "pad", "adm")
FILTERS = ("bilinear", "bicubic", "lanczos", "box", "nearest")
LONGEST_SIDE = 8192  # of a model's images

_LONGEST_INPUT = 1_000_000  # libpng's limit; Pillow allocates memory for every row
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# An allow list, because Pillow would hand an EPS file to Ghostscript, whatever its extension.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA")
_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".tga", ".heic", ".heif", ".hif"),
)
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# The colour primaries and the transfer function, in the header of a HEIC, an AVIF or a PNG.
_NCLX = rb"(?s)colrnclx\0(.)\0(.)"
_CICP = rb"(?s)\0\0\0\x04cICP(.)(.)"
_COLOUR_TAGS: dict[str | None, bytes] = {"HEIF": _NCLX, "AVIF": _NCLX, "PNG": _CICP}
_TAG = ExifTags.Base

Size = tuple[int, int]
Range = tuple[float, float]  # the stored values of black and of white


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


def parse_range(text: str) -> Range:
    """The value of `--range`, such as 0,4095."""
    low, high = map(float, text.split(","))
    if not -math.inf < low < high < math.inf:
        raise ValueError("LOW must be below HIGH")
    return low, high


def open_image(file: IO[bytes]) -> Image.Image:
    """Read an image's header. Call this inside `decoder_errors`."""
    head = file.read(16)
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if not head:
            raise ValueError("the file is empty") from None
        if head[:4] == b"MM\0+":
            raise ValueError("Pillow cannot read a big-endian BigTIFF; convert it to PNG") from None
        if head[:4] in TiffImagePlugin.PREFIXES:
            tags = TiffImagePlugin.ImageFileDirectory_v2(head if head[2] == 43 else head[:8])
            file.seek(tags.next)
            tags.load(file)
            if _TAG.BitsPerSample in tags:
                raise _unsupported_tiff(tags) from None
        if head[4:8] != b"ftyp" or head[8:12] not in _HEIF_BRANDS:
            raise
        import_extra("pillow_heif", "pillow-heif", "reading HEIC images").register_heif_opener()
        image = Image.open(file, formats=["HEIF"])
    check_pixels(*image.size)
    return image


@contextmanager
def _open(data: bytes) -> Iterator[Image.Image]:
    """Any failure, here or in the `with` block, is a ValueError."""
    with decoder_errors(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # odd metadata does not change the pixels
        yield open_image(io.BytesIO(data))


def measure(data: bytes, raw: bool = False) -> tuple[int, int, int]:
    """The height, width and channels (1 or 3) that `decode` would give, from the header alone."""
    with _open(data) as image:
        # getexif() would decode a PNG whose header has no EXIF. A TIFF's size is rotated already.
        orientation = not raw and image.info.get("exif") and image.getexif().get(_TAG.Orientation)
        height, width = image.size if orientation in (5, 6, 7, 8) else image.size[::-1]
        return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def decode(
    data: bytes, channels: int = 3, value_range: Range | None = None, raw: bool = False
) -> Image.Image:
    """Decode a file to an upright 8-bit sRGB image, or raise ValueError with the reason.

    `value_range` scales a file of more than 8 bits. With `raw`, the colour profile, the EXIF
    rotation and transparency are ignored, as they are by Pillow's `convert("RGB")`.
    """
    with _open(data) as image:
        if image.format == "TIFF" and (pages := count_frames(image)) > 1:
            raise ValueError(
                f"it is a stack of {pages} pages; save each page as a file, or use it as a video"
            )
        pattern = None if raw or image.info.get("icc_profile") else _COLOUR_TAGS.get(image.format)
        if pattern and (tag := re.search(pattern, data[:4096])):
            check_colour_space(*map(ord, tag.groups()))
        return decode_frame(image, channels, value_range, raw)


def count_frames(image: Image.Image) -> int:
    """The length of an animation or a TIFF stack. A TIFF's smaller previews do not count."""
    count = getattr(image, "n_frames", 1)
    size = image.size
    if image.format == "TIFF" and count > 1:
        description = str(image.getexif().get(_TAG.ImageDescription))  # by ImageJ or OME
        if image.mode != "RGB" and re.search(r'(channels=|SizeC=")(?!1\b)[0-9]', description):
            raise ValueError("its pages are separate channels; merge them, or keep one")
        image.seek(1)
        count = count if image.size == size else 1
        image.seek(0)
    return count


def decode_frame(
    image: Image.Image, channels: int, value_range: Range | None, raw: bool
) -> Image.Image:
    """As `decode`, for the current frame of an image from `open_image`."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        _check_tiff(image, channels)
    frame = _to_8_bits(image, value_range)
    if not raw:
        if frame.getexif().get(_TAG.Orientation, 1) != 1:
            frame = ImageOps.exif_transpose(frame)
        frame = _to_srgb(frame)
    frame = frame.convert(_MODES[channels]) if raw else with_channels(frame, channels)
    frame.info = {}  # or a file saved from it would have the profile again
    return frame


def from_array(array: np.ndarray, channels: int, value_range: Range | None = None) -> Image.Image:
    """As `decode`, for an array [H, W] or [H, W, C] of any type."""
    array = np.atleast_3d(array)
    if array.shape[2] > 4:
        raise ValueError(f"it has {array.shape[2]} channels; keep 1, 3 or 4, on the last axis")
    if array.dtype != np.uint8:
        array = _rescale(array, value_range, white=1 if array.dtype.kind in "bf" else 65535)
    return with_channels(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array), channels)


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    """Convert to grey, RGB or RGBA. Without an alpha channel, transparency becomes white."""
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(_MODES[channels])


def read_mask(data: bytes) -> Tensor:
    """The hole [H, W] for inpainting: what is white on black, or what is erased from a photo."""
    grey, alpha = np.asarray(decode(data, 4).convert("LA")).transpose(2, 0, 1)
    erased = alpha < 128
    levels = grey[~erased]
    is_photo = ((levels > 31) & (levels < 224)).sum() > len(levels) / 2 and np.ptp(levels) > 8
    # In a drawing with transparent parts, either part could be meant as the hole.
    if is_photo != erased.any():
        kind = "a photo with no erased part" if is_photo else "a drawing with transparent parts"
        raise ValueError(f"it is {kind}. Paint the hole in white on a black background")
    return torch.from_numpy(erased if is_photo else grey > 127)


def check_colour_space(primaries: int, transfer: int) -> None:
    """Reject colours that would look washed out as sRGB. The numbers are those of ITU-T H.273."""
    hdr = {16: "HDR (PQ)", 18: "HDR (HLG)"}
    wide = {9: "BT.2020", 10: "XYZ", 11: "P3", 12: "P3"}
    if space := hdr.get(transfer) or wide.get(primaries):
        raise ValueError(
            f"its colours are {space}; convert it to SDR in BT.709 or sRGB, "
            "or give --raw_pixels to use the stored values"
        )


def _check_tiff(image: TiffImagePlugin.TiffImageFile, channels: int) -> None:
    """Reject the layouts that Pillow opens and then decodes wrongly."""
    tags = image.tag_v2
    bits, kind = tags.get(_TAG.BitsPerSample, (1,))[0], tags.get(_TAG.SampleFormat, (1,))[0]
    is_planar = tags.get(_TAG.PlanarConfiguration) == 2 and tags.get(_TAG.SamplesPerPixel, 1) > 1
    drops_bands = 0 in tags.get(_TAG.ExtraSamples, ()) and (image.mode != "RGB" or channels == 4)
    swaps_bytes = image.mode in ("I", "F") and image.use_load_libtiff and tags.prefix == b"MM"
    loses_sign = (bits, kind) in ((8, 2), (32, 1))
    if (is_planar and bits > 8) or drops_bands or swaps_bytes or loses_sign:
        raise _unsupported_tiff(tags)


def _unsupported_tiff(tags: TiffImagePlugin.ImageFileDirectory_v2) -> ValueError:
    kind = {2: "signed ", 3: "floating-point "}.get(tags.get(_TAG.SampleFormat, (1,))[0], "")
    planar = ", stored plane by plane" if tags.get(_TAG.PlanarConfiguration) == 2 else ""
    order = "big-endian " if tags.prefix == b"MM" else ""
    return ValueError(
        f"Pillow cannot read this {order}TIFF, which has {tags.get(_TAG.SamplesPerPixel, 1)} "
        f"band(s) of {tags[_TAG.BitsPerSample][0]}-bit {kind}values{planar}; "
        "convert it to PNG, or to a .npy array"
    )


def _to_8_bits(image: Any, value_range: Range | None) -> Image.Image:
    """Pillow would clip deep grey at 255, and it keeps only the high byte of 16-bit colour."""
    tags = getattr(image, "tag_v2", {})
    file = image.fp
    key = image.info.get("transparency")
    layout = _layout(image.tile[0]) if image.format in ("PNG", "TIFF") and image.tile else ""
    # Pillow leaves the colour that marks a PNG's transparent pixels at the file's own depth.
    if layout == "RGB;16B" and key:
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif layout in ("L;2", "L;4") and key and key < 2 ** int(layout[-1]):
        image.info["transparency"] = key * 255 // (2 ** int(layout[-1]) - 1)

    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        bits = min(16, tags.get(_TAG.BitsPerSample, (16,))[0])
        levels = _rescale(values, value_range, white=1 if image.mode == "F" else 2**bits - 1)
        white_is_zero = tags.get(_TAG.PhotometricInterpretation) == 0
        frame = Image.fromarray(255 - levels if white_is_zero else levels)
        alpha = None if key is None else Image.fromarray(values != key)
    elif ";16" in layout and (value_range or np.asarray(image)[..., :3].max() < 64):
        values = 256 * np.asarray(image)[..., :3].astype(np.uint16) + _low_bytes(file, image.tell())
        frame = Image.fromarray(_rescale(values, value_range, white=65535))
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    else:
        return image
    if alpha:
        frame.putalpha(alpha)
    frame.info = {name: value for name, value in image.info.items() if name != "transparency"}
    return frame


def _layout(tile: Any) -> str:
    """Pillow's name for how the pixels are stored, such as "RGB;16B"."""
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _low_bytes(file: IO[bytes], page: int) -> np.ndarray:
    """Decode 16-bit colour again in the opposite byte order, so that Pillow keeps the low byte."""
    image: Any = open_image(file)
    image.seek(page)
    layout = _layout(image.tile[0])
    if not re.fullmatch("RGB[AX]?;16[BLN]", layout):
        raise ValueError(f"its 16-bit layout ({layout}) cannot be rescaled; convert it to 8 bits")
    swapped = layout[:-1] + ("L" if layout.endswith("B") else "B")
    image.tile = [
        tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))
        for tile in image.tile
    ]
    return np.asarray(image)[..., :3]


def _rescale(values: np.ndarray, value_range: Range | None, white: int) -> np.ndarray:
    """Map `value_range` to uint8. The default is 0 to `white`, if the values agree with that."""
    low, high = float(values.min()), float(values.max())
    if math.isnan(low):
        raise ValueError("some of its values are NaN; replace them")
    # Cameras and scanners put 10, 12 or 14 bits into 16, and the file does not say so.
    is_dark = white == 65535 and 0 < high < 2**14
    if value_range is None and (low < 0 or high > white or is_dark):
        likely = 2 ** int(high).bit_length() - 1 if is_dark and low >= 0 else high
        raise ValueError(
            f"its values run from {low:g} to {high:g}, not from 0 to {white}; give the values of "
            f"black and white for all the data, as in --range={min(low, 0):g},{likely:g}"
        )
    black, top = value_range or (0, white)
    scaled = (values.astype(np.float64) - black) * (255 / (top - black))
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)


def _to_srgb(image: Image.Image) -> Image.Image:
    """Apply the image's ICC profile, if it has one."""
    mode = {"CMYK": "CMYK", "1": "L", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    if not (profile := image.info.get("icc_profile")) or not (transform := _icc(profile, mode)):
        return image
    converted = transform.apply(image.convert(mode))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


@functools.lru_cache(16)
def _icc(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform to sRGB, or None if it would change nothing."""
    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:  # damaged, or for another mode; viewers ignore such a profile too
        return None
    colours = list(itertools.product(range(0, 256, 51), repeat=3))
    probe = Image.fromarray(np.array([colours], np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def fit(
    image: Image.Image, size: tuple[int, int], crop: str = "center", resample: str = "bilinear"
) -> Image.Image:
    """Resize to cover `size` (height, width) and crop, or with `pad` resize to fit inside it."""
    height, width = size
    if image.size == (width, height):
        return image
    method = Image.Resampling[resample.upper()]
    scaled, left, top = _window(image.size, size, crop)
    if crop == "adm":  # the steps of center_crop_arr in openai/guided-diffusion
        while image.width >= 2 * width and image.height >= 2 * height:
            image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
        method = Image.Resampling.BICUBIC
    if crop == "pad":
        background = "#ffffff00" if image.mode == "RGBA" else "white"
        canvas = Image.new(image.mode, (width, height), background)
        canvas.paste(image.resize(scaled, method), (-left, -top))
        return canvas
    box = (left, top, left + width, top + height)
    if scaled[0] * scaled[1] <= (256 if crop == "adm" else 16) * width * height:
        return image.resize(scaled, method).crop(box)
    # Resizing all of a thin strip could take gigabytes, so resize only the part that is kept.
    x0, y0, x1, y1 = (edge * old / new for edge, old, new in zip(box, image.size * 2, scaled * 2))
    return image.resize((width, height), method, (x0, y0, x1, y1))


def _window(sides: Size, size: Size, crop: str) -> tuple[Size, int, int]:
    """The width and height to which `fit` scales an image of `sides`, and its crop's corner."""
    columns, rows = sides
    height, width = size
    if crop == "adm":
        while columns >= 2 * width and rows >= 2 * height:
            columns, rows = columns // 2, rows // 2
        factor = max(width / columns, height / rows)
        scaled = (round(columns * factor), round(rows * factor))
        return scaled, (scaled[0] - width) // 2, (scaled[1] - height) // 2
    # The free side is rounded down, as in torchvision's Resize.
    if (columns * height > rows * width) == (crop == "pad"):
        scaled = (width, max(1, rows * width // columns))
    else:
        scaled = (max(1, columns * height // rows), height)
    spare = (scaled[0] - width, scaled[1] - height)
    if crop == "random":
        return scaled, random.randint(0, spare[0]), random.randint(0, spare[1])
    return scaled, round(spare[0] / 2), round(spare[1] / 2)


def fit_source(
    source: Image.Image, sides: Size, own: Size, size: Size, crop: str, resample: str
) -> Image.Image:
    """The part of `source` that the next `fit` of an image of `sides` shows, at the size `own`."""
    if abs(source.width * sides[1] - source.height * sides[0]) > max(*sides, *source.size):
        raise ValueError("it has another aspect ratio than its partner")
    if crop == "pad":
        return fit(source, own, crop, resample)
    state = random.getstate()
    scaled, left, top = _window(sides, size, crop)
    random.setstate(state)
    edges = (left, top, left + size[1], top + size[0])
    x0, y0, x1, y1 = (x * old / new for x, old, new in zip(edges, source.size * 2, scaled * 2))
    return source.resize(own[::-1], Image.Resampling[resample.upper()], (x0, y0, x1, y1))


def fixed_crop(crop: str | None) -> str:
    """The crop for validation and sampling, given the training crop. It is never random."""
    return crop if crop in ("pad", "adm") else "center"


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
