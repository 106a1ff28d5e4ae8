"""Writing video."""

import itertools
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support.videos import read_back

import video
from errors import UserError
from video import save_video

COLOURS = torch.tensor([[1.0, -1, -1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1], [0, 0, 0], [1.2, 1.2, -1.2]])


@pytest.mark.parametrize("size", [(16, 24), (15, 9)])
@pytest.mark.parametrize("suffix", [".gif", ".webp", ".mp4"])
def test_every_frame_is_written_with_its_colour_and_rate_even_a_repeated_one(tmp_path, suffix, size):
    path = tmp_path / f"new/clip{suffix}"
    assert save_video((colour[:, None, None].expand(3, *size) for colour in COLOURS), path, fps=30) == 6
    frames, fps = read_back(path)
    assert frames.shape == (6, *size, 3) and fps == pytest.approx(30)
    assert np.abs(frames - (COLOURS.clamp(-1, 1).numpy()[:, None, None] + 1) * 127.5).max() < 5


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".mp4"])
def test_grey_and_alpha(tmp_path, suffix):
    save_video(torch.zeros(2, 1, 16, 16), tmp_path / f"grey{suffix}")
    assert np.abs(read_back(tmp_path / f"grey{suffix}")[0] - 128.0).max() < 3
    save_video(-torch.ones(2, 4, 16, 16), tmp_path / f"clear{suffix}")
    if suffix == ".webp":
        with Image.open(tmp_path / "clear.webp") as image:
            assert image.getpixel((0, 0))[3] == 0
    else:
        assert read_back(tmp_path / f"clear{suffix}")[0].min() > 250


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("name", ["a.gif", "a.WEBP"])
def test_equal_frames_are_all_kept(tmp_path, name, channels, count):
    save_video(-torch.ones(count, channels, 8, 8), tmp_path / name)
    with Image.open(tmp_path / name) as image:
        assert image.n_frames == count


def test_a_refusal_leaves_no_file(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"at most 8,192 frames\. Write an \.mp4"):
        video.check_length("a.webp", 8193, (256, 256))
    video.check_length("a.mp4", 10**9, (256, 256))
    monkeypatch.setattr(video, "_ANIMATION_PIXELS", 3 * 64)
    with pytest.raises(UserError, match="at most 3 frames"):
        save_video(itertools.repeat(torch.zeros(3, 8, 8)), tmp_path / "a.gif")
    with pytest.raises(UserError, match="no frames"):
        save_video([], tmp_path / "a.gif")
    with pytest.raises(UserError, match=r"\.gif, \.webp, \.mp4"):
        save_video(torch.zeros(2, 3, 8, 8), tmp_path / "a.avi")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match="pip install av"):
        save_video(torch.zeros(2, 3, 8, 8), tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())
