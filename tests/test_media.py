import random

import numpy as np
import png
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.images import encoded, pixels
from torchvision.utils import make_grid

import media
from errors import UserError


def test_every_png_of_the_suite_matches_an_independent_decoder(shared):
    files = sorted(shared.glob("data/image-formats/pngsuite/*.png"))
    assert len(files) == 29
    for path in files:
        width, height, rows, info = png.Reader(bytes=path.read_bytes()).asRGBA()
        wanted = np.array(list(rows), float).reshape(height, width, 4) * 255 / (2 ** info["bitdepth"] - 1)
        alpha = wanted[..., 3:] / 255
        over_white = wanted[..., :3] * alpha + 255 * (1 - alpha)
        assert np.abs(pixels(path.read_bytes(), 4) - wanted).max() <= 1, path.name
        assert np.abs(pixels(path.read_bytes(), 3) - over_white).max() < 2, path.name
        assert np.abs(pixels(path.read_bytes(), 1) - over_white @ [0.299, 0.587, 0.114]).max() < 2.5, path.name


def test_every_other_format_decodes(shared):
    folder = shared / "data/image-formats"
    files = [path for kind in ("bmp", "jpeg", "tiff", "webp") for path in (folder / kind).iterdir()]
    assert len(files) == 16
    for path in files:
        image = Image.open(path)
        if image.mode.startswith("I"):
            wanted = np.rint(np.asarray(image) / 257)[..., None]
        else:
            rgba = np.asarray(image.convert("RGBA")).astype(float)
            wanted = rgba[..., :3] * rgba[..., 3:] / 255 + 255 - rgba[..., 3:]
        decoded = np.asarray(media.decode(path.read_bytes(), 3, (0, 65535)), float)
        assert media.is_image(path.name) and np.abs(decoded - wanted).max() <= 1, path.name


def test_all_eight_exif_orientations_come_out_upright(shared):
    first, *others = (pixels(p.read_bytes()) for p in sorted(shared.glob("data/image-formats/exif-orientation/*.jpg")))
    assert len(others) == 7 and all(np.abs(first - other).mean() < 4 for other in others)


def test_modes_give_one_channel_count():
    grey = Image.new("L", (2, 2), 100)
    deep = Image.fromarray(np.full((2, 2), 100 * 257, np.uint16))
    files = [encoded(grey.convert(mode)) for mode in ("L", "LA", "RGB", "RGBA")]
    files += [encoded(grey.quantize()), encoded(grey.convert("CMYK"), "JPEG"), encoded(deep), encoded(deep, "TIFF")]
    files += [encoded(deep, "PPM"), encoded(Image.new("F", (2, 2), 100 / 255), "TIFF")]
    for data in files:
        assert [pixels(data, n)[0, 0].tolist() for n in (1, 3, 4)] == [100, [100] * 3, [100, 100, 100, 255]]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        (encoded(Image.effect_noise((64, 64), 50), "JPEG")[:-600], "truncated"),
        (encoded(Image.new("1", (10000, 10000))), "limit"),
        (encoded(Image.new("F", (2, 2), 300), "TIFF"), "--range=0,300"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_decoded_says_why(data, reason):
    with pytest.raises(ValueError, match=reason):
        media.decode(data)


sides = st.tuples(st.integers(1, 300), st.integers(1, 300))


@settings(derandomize=True, deadline=None, database=None)
@given(sides, sides, st.sampled_from(media.CROPS))
def test_any_image_fits_any_size(source, size, crop):
    fitted = media.to_tensor(media.fit(Image.new("L", source, 7), size, crop))
    assert (
        fitted.shape == (1, *size)
        and 7 in fitted
        and set(fitted.unique().tolist()) <= ({7, 255} if crop == "pad" else {7})
    )


def test_crops():
    ramp = Image.fromarray(np.arange(6, dtype=np.uint8)[None].repeat(2, 0))
    assert media.to_tensor(media.fit(ramp, (2, 2)))[0, 0].tolist() == [2, 3]
    assert media.to_tensor(media.fit(ramp, (4, 6), "pad"))[0, :, 0].tolist() == [255, 0, 0, 255]
    random.seed(0)
    assert {media.fit(ramp, (2, 2), "random").getpixel((0, 0)) for _ in range(60)} == set(range(5))


def test_adms_crop_halves_then_resizes_bicubically_and_rounds_the_offset_down():
    image = Image.effect_noise((75, 141), 80)
    wanted = image.resize((37, 70), Image.BOX).resize((18, 35), Image.BOX).resize((16, 31), Image.BICUBIC)
    assert media.fit(image, (16, 16), "adm", "nearest") == wanted.crop((0, 7, 16, 23))
    assert media.fixed_crop("adm") == "adm"


def test_saving_clamps_and_loses_no_level(tmp_path):
    levels = torch.arange(256.0)
    media.save_image(torch.cat([torch.tensor([-1.2, 1.2]), levels / 127.5 - 1]).view(1, 1, -1), tmp_path / "a.png")
    assert np.asarray(Image.open(tmp_path / "a.png"))[0].tolist() == [0, 255, *range(256)]


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    media.save_image(torch.zeros(3, 4, 4), tmp_path / "keep.jpg")
    before = (tmp_path / "keep.jpg").read_bytes()
    for name in ("keep.jpg", "keep.what"):
        with pytest.raises(UserError, match=f"cannot write .*{name}"):
            media.save_image(torch.zeros(4, 4, 4), tmp_path / name)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_grid_of_images_is_torchvisions_and_clips_are_tiled_frame_by_frame():
    clips = torch.rand(5, 3, 2, 4, 6)
    for columns, gap in ((3, 0), (2, 2), (8, 1)):
        wanted = [make_grid(frame, columns, gap, pad_value=-1) for frame in clips.unbind(2)]
        assert torch.equal(media.grid(clips[:, :, 0], columns, gap), wanted[0])
        assert torch.equal(media.grid(clips, columns, gap), torch.stack(wanted, 1))
    assert media.grid(clips[:, :1, 0]).shape == (1, 8, 18)
