"""Pixels are what the file means, or the file is refused with the true reason."""

import io
import itertools
import struct
import sys

import numpy as np
import png
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin
from support.images import encoded, pixels

import media
from errors import UserError

RAMP = np.linspace(0, 1, 16)[None].repeat(16, 0)


@pytest.fixture
def case(shared):
    return lambda name: (shared / "cases" / name).read_bytes()


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def is_ramp(image):
    return np.abs(np.asarray(image.convert("L")) - 255 * RAMP).max() <= 1


@pytest.mark.parametrize(("name", "low", "high"), [("twelve-bit/0.png", 0, 4095), ("ct/slice.tif", -1000, 2000)])
def test_an_unknown_range_is_refused_and_the_printed_flag_reads_it(case, name, low, high):
    with pytest.raises(ValueError, match=f"from {low} to {high}.*--range={low},{high}$"):
        media.decode(case(name))
    assert is_ramp(media.decode(case(name), 3, media.parse_range(f"{low},{high}")))


def test_a_range_clips_and_leaves_8_bit_files_alone():
    deep = encoded(Image.fromarray(np.array([[0, 100, 120, 200, 900]], np.uint16)))
    assert np.asarray(media.decode(deep, 1, (100, 200))).tolist() == [[0, 0, 51, 255, 255]]
    assert media.decode(encoded(Image.new("L", (1, 1), 150)), 1, (100, 200)).getpixel((0, 0)) == 150
    for text in ("5", "5,5", "9,1", "0,nan", "0,inf", "a,b", "1,2,3"):
        with pytest.raises(ValueError):
            media.parse_range(text)


@pytest.mark.parametrize("top", [255, 1023, 16383])
@pytest.mark.parametrize("bands", [3, 4])
def test_colour_that_fills_only_some_of_16_bits(top, bands):
    values = np.dstack([np.rint(RAMP * top)] * 3 + [np.full((16, 16), 65535)])[..., :bands].astype(np.uint16)
    png.Writer(16, 16, greyscale=False, alpha=bands == 4, bitdepth=16).write(
        file := io.BytesIO(), values.reshape(16, -1).tolist()
    )
    tiffs = [tiff(values, byteorder=order, compression=way) for order in "<>" for way in (None, "zlib")]
    for data in (file.getvalue(), *tiffs):
        with pytest.raises(ValueError, match=f"from 0 to {top},"):
            media.decode(data)
        assert is_ramp(media.decode(data, 3, (0, top)))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("declared-12-bit", None),
        ("white-is-zero", None),
        ("float-rgb", "3 band.* 32-bit floating-point"),
        ("float64", "64-bit floating-point"),
        ("planar", "16-bit values, stored plane by plane"),
    ],
)
def test_five_tiffs_of_a_ramp(case, name, reason):
    if reason:
        with pytest.raises(ValueError, match=reason):
            media.decode(case(f"tiff/{name}.tif"))
    else:
        assert is_ramp(media.decode(case(f"tiff/{name}.tif")))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_every_layout_of_a_tiff_is_read_right_or_refused_by_its_layout(dtype):
    limits = (0, 1) if dtype[0] == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    colours = [("minisblack", 1), ("miniswhite", 1), ("rgb", 3), ("rgb", 5), ("minisblack", 2), ("minisblack", 3)]
    read = 0
    for (colour, bands), planar, order, compression, big in itertools.product(
        colours, ("contig", "separate"), "<>", (None, "zlib"), (False, True)
    ):
        ramp = 1 - RAMP if colour == "miniswhite" else RAMP
        values = (limits[0] + ramp * (limits[1] - limits[0])).astype(dtype)
        options = {"photometric": colour, "byteorder": order, "compression": compression, "bigtiff": big}
        if bands > 1:
            values, options["planarconfig"] = np.stack([values] * bands, 2 if planar == "contig" else 0), planar
        try:
            image = media.decode(tiff(values, **options), 3, limits)
        except ValueError as error:
            assert ("BigTIFF" if big and order == ">" else f"{8 * int(dtype[1])}-bit") in str(error), (options, error)
        else:
            assert is_ramp(image) and (colour == "rgb" or bands == 1), options
            read += 1
    assert read or dtype in ("i1", "u4", "f2", "f8")


def test_a_fourth_band_is_not_taken_for_opaque_alpha(case):
    with pytest.raises(ValueError, match="4 band"):
        media.decode(case("four-bands/tile.tif"), 4)
    assert pixels(case("four-bands/tile.tif"))[0, 0].tolist() == [40, 120, 60]


def test_a_stack_is_no_image_but_a_tiff_with_a_preview_is():
    with pytest.raises(ValueError, match="stack of 10 pages"):
        media.decode(tiff(np.zeros((10, 8, 8), np.uint8)))
    with pytest.raises(ValueError, match="separate channels"):
        media.decode(tiff(np.zeros((5, 2, 8, 8), np.uint8), imagej=True, metadata={"axes": "TCYX"}))
    pyramid = encoded(Image.new("L", (8, 8), 9), "TIFF", save_all=True, append_images=[Image.new("L", (4, 4))])
    assert pixels(pyramid, 1).tolist() == [[9] * 8] * 8


def test_a_colour_profile_is_applied_once_unless_pixels_are_raw(case):
    data = case("profile/prophoto.jpg")
    assert np.abs(pixels(data)[0, 0] - (200, 60, 30)).max() <= 3
    assert np.array_equal(pixels(encoded(media.decode(data))), pixels(data))
    assert pixels(encoded(media.decode(data, raw=True)))[0, 0].tolist() == [153, 89, 45]

    image = Image.open(io.BytesIO(data))
    profile, clear = image.info["icc_profile"], image.convert("RGBA")
    clear.putalpha(100)
    assert pixels(encoded(clear, icc_profile=profile), 4)[0, 0].tolist() == [*pixels(data)[0, 0], 100]
    assert np.array_equal(pixels(encoded(image.quantize(), icc_profile=profile)), pixels(data))


def test_a_grey_profile_is_applied():
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x3I48x", 156, 2 << 24, b"mntr", b"GRAY", b"XYZ ", b"acsp", 63190, 65536, 54061
    )
    linear = header + struct.pack(">I4sII4s8x", 1, b"kTRC", 144, 12, b"curv")
    srgb = 255 * (1.055 * (55 / 255) ** (1 / 2.4) - 0.055)
    assert abs(pixels(encoded(Image.new("L", (1, 1), 55), icc_profile=linear), 1)[0, 0] - srgb) <= 1


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_an_srgb_or_damaged_profile_changes_nothing(mode):
    image = Image.fromarray(np.random.RandomState(0).randint(0, 256, (16, 16, 3), np.uint8)).convert(mode)
    for profile in (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"damaged"):
        assert np.array_equal(pixels(encoded(image, icc_profile=profile)), pixels(encoded(image)))


def test_raw_pixels_are_those_of_a_bare_convert():
    image = Image.fromarray(np.random.RandomState(0).randint(0, 256, (4, 6, 4), np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    data = encoded(image, exif=exif)
    assert np.array_equal(media.decode(data, raw=True), image.convert("RGB"))
    assert media.measure(data, raw=True) == (4, 6, 3) and media.measure(data) == pixels(data).shape == (6, 4, 3)


def test_heic_is_read_or_the_extra_is_named(case, monkeypatch):
    data = case("phone/IMG_1.HEIC")
    assert media.is_image("IMG_1.HEIC") and np.abs(pixels(data) - (200, 60, 30)).max() <= 2
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match=r"HEIC.*pip install pillow-heif"):
        media.decode(data)


def test_a_turned_heic_is_upright_and_an_hdr_image_is_refused():
    pytest.importorskip("pillow_heif").register_heif_opener()
    (exif := Image.Exif())[0x0112] = 6
    data = encoded(Image.new("RGB", (128, 64)), "HEIF", exif=exif.tobytes())
    assert media.measure(data) == pixels(data).shape == (128, 64, 3)

    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", struct.pack("4B", 9, 16, 0, 1))
    image = Image.new("RGB", (64, 64))
    for data in (encoded(image, pnginfo=chunks), encoded(image, "HEIF", transfer_characteristics=16)):
        with pytest.raises(ValueError, match=r"HDR \(PQ\)"):
            media.decode(data)


def test_arrays_follow_the_rule_for_files():
    for array in (RAMP, RAMP[..., None], np.dstack([RAMP] * 3), np.rint(255 * RAMP).astype(np.uint8)):
        assert is_ramp(media.from_array(array, 3))
    assert is_ramp(media.from_array(2 * RAMP - 1, 1, (-1, 1)))
    for array, reason in ((2 * RAMP - 1, "--range=-1,1"), (RAMP * np.nan, "NaN"), (np.zeros((3, 8, 8)), "8 channels")):
        with pytest.raises(ValueError, match=reason):
            media.from_array(array, 3)


def test_a_mask_is_white_on_black_or_an_erased_photo(case):
    hole = np.asarray(Image.open(io.BytesIO(case("mask/erased.png"))))[..., 3] == 0
    assert hole.sum() == 16 and np.array_equal(media.read_mask(case("mask/erased.png")), hole)
    for mode in ("1", "L", "RGBA"):
        assert np.array_equal(media.read_mask(encoded(Image.fromarray(hole).convert(mode))), hole)
    with pytest.raises(ValueError, match="a photo with no erased part"):
        media.read_mask(case("mask/photo.png"))
    for colour in ("white", "black", "red"):
        stroke = Image.new("RGBA", (16, 16))
        stroke.paste(colour, Image.fromarray(hole))
        with pytest.raises(ValueError, match="a drawing with transparent parts"):
            media.read_mask(encoded(stroke))
