"""Movies as cameras and downloads leave them, and the order of frames."""

import random
import zipfile
from collections import Counter

import av
import numpy as np
import pytest
import torch
from PIL import Image
from support.videos import NOISE, ClipTensors, counting, numbers, write, write_movie

from clips import read_video
from errors import UnreadableError, UserError

TIMES = {
    "pause": [*range(15), *range(1515, 1530)],
    "late start": [0, *range(200, 229)],
    "slower": [*range(24), *range(24, 84, 10)],
}


def starts(data):
    """The first frames of all the windows that can be drawn, each of which must be whole."""
    found = []
    for index in range(len(data)):
        for pick in range(len(data._locate(index)[1])):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(random, "choice", lambda among, pick=pick: among[pick])
                first, *rest = numbers(data[index])
            assert rest == [first + 1, first + 2]
            found.append(first)
    return found


@pytest.mark.parametrize(
    ("suffix", "times"),
    [(".mp4", "late start"), (".mp4", "slower"), *((x, "pause") for x in (".mp4", ".mkv", ".avi", ".ts", ".flv"))],
)
def test_every_window_of_a_movie_whose_rate_varies_is_as_likely(tmp_path, suffix, times):
    path = write(tmp_path / f"phone{suffix}", counting(30), TIMES[times])
    data = ClipTensors(path, (8, 8), frames=3, shift=True)
    assert len(data) == 10 and starts(data) == list(range(28)) and data.fps(0) == pytest.approx(25)
    assert len(list(read_video(path, (8, 8)))) == 30


@pytest.mark.parametrize("name", ["a.avi", "a.mpg", "a.mp4"])
def test_reordered_frames_are_found_where_the_container_times_them_badly(tmp_path, name):
    reorder = lambda stream: setattr(stream, "options", {"x264-params": "bframes=2:b-adapt=0:scenecut=0"})  # noqa: E731
    path = write_movie(tmp_path / name, counting(30), prepare=reorder)
    assert starts(ClipTensors(path, (8, 8), frames=3, shift=True)) == list(range(28))


@pytest.mark.parametrize("suffix", [".m2ts", ".M2TS", ".mts", ".vob", ".mxf", ".3g2", ".f4v", ".wmv"])
def test_other_suffixes(tmp_path, suffix):
    write(tmp_path / f"a{suffix}", counting(12))
    data = ClipTensors(tmp_path, (8, 8), frames=12)
    assert numbers(data[0]) == list(range(12)) and not data.notes


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_all_eight_orientations_come_out_as_a_player_shows_them(tmp_path, turns, mirror):
    stored = np.array([[0, 80], [160, 240]], np.uint8).repeat(8, 0).repeat(16, 1)
    tag = lambda stream: stream.set_display_rotation(90 * turns, hflip=mirror)  # noqa: E731
    path = write_movie(tmp_path / "phone.mov", [np.dstack([stored] * 3)] * 2, prepare=tag)
    shown = np.rot90(stored, turns)[:, :: -1 if mirror else 1]
    data = ClipTensors(path, shown.shape, frames=2)
    assert np.abs(data[0][0, 0].numpy() - shown.astype(int)).max() < 12
    assert data.enlarged() is None and "enlarged" in ClipTensors(path, shown.shape[::-1], frames=2).enlarged()


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "a"])
def test_a_warning_when_videos_are_enlarged(tmp_path, name):
    path = write(tmp_path / name, counting(4))
    assert ClipTensors(path, (16, 16), frames=2).enlarged() is None and ClipTensors("demo", (32, 32)).enlarged() is None
    data = ClipTensors(path, (32, 32), frames=2)
    assert data.size == (32, 32) and data.enlarged().endswith("size 16")


@pytest.mark.parametrize("suffix", [".mkv", ".webm", ".avi", ".ts", ".m2ts", ".flv", ".mpg"])
def test_a_truncated_movie_is_named(tmp_path, suffix):
    whole = write(tmp_path / f"a{suffix}", NOISE).read_bytes()
    (tmp_path / f"b{suffix}").write_bytes(whole)
    (tmp_path / f"half{suffix}").write_bytes(whole[: len(whole) // 2])
    (tmp_path / f"most{suffix}").write_bytes(whole[: len(whole) * 9 // 10])
    data = ClipTensors(tmp_path, (8, 8), frames=5)
    assert Counter(map(data.name, range(len(data)))) == {f"a{suffix}": 6, f"b{suffix}": 6}
    assert all(name in note and "truncated" in note for name, note in zip(("half", "most"), data.notes, strict=True))


@pytest.mark.parametrize(
    ("name", "muxer"),
    [("parts.mp4", {"movflags": "frag_keyframe+empty_moov"}), ("packets.ts", None)],
)
def test_a_cut_is_found_where_no_header_states_a_length(tmp_path, name, muxer):
    path = write_movie(tmp_path / name, NOISE, muxer=muxer)
    assert len(ClipTensors(path, (8, 8), frames=1)) == 30
    path.write_bytes(path.read_bytes()[: 188 * 150])
    with pytest.raises(UserError, match=f"{name}.* truncated"):
        ClipTensors(path, (8, 8), frames=1)


@pytest.mark.parametrize("muxer", [None, {"live": "1"}, {"output_ts_offset": "7"}])
def test_a_whole_mkv_whose_sound_outlasts_its_frames_is_not_truncated(tmp_path, muxer):
    with av.open(tmp_path / "a.mkv", "w", options=muxer or {}) as container:
        video, sound = container.add_stream("libx264", 25, width=16, height=16), container.add_stream("aac", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        for stream, frames in ((video, map(av.VideoFrame.from_ndarray, counting(5))), (sound, [silence])):
            for frame in (*frames, None):
                container.mux(stream.encode(frame))
    assert numbers(ClipTensors(tmp_path, (8, 8), frames=5)[0]) == list(range(5))


def test_a_movie_in_a_damaged_zip_gets_one_message(tmp_path, capfd):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w", zipfile.ZIP_LZMA) as archive:
        archive.write(write(tmp_path / "a.mp4", NOISE), "a.mp4")
    whole = bytearray(path.read_bytes())
    whole[1000:1100] = bytes(100)
    path.write_bytes(whole)
    with pytest.raises((UserError, UnreadableError), match=r"a\.mp4"):
        ClipTensors(path, (8, 8), frames=5)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "stems",
    [
        "0 0.05 0.25 0.5 1 1.5 10",
        "t0.0 t0.125 t0.25 t1.0",
        "0.05 0.10 0.15 0.2",
        "a_-1.0 a_-0.5 a_-0.25 a_0.0 a_0.25",
        "frame-1 frame-2 frame-10",
        "v1.2 v1.11 v2.1",
        "shot1.2 shot1.9 shot1.10 shot1.11 shot2.1",
        "1.2.3 1.2.11 1.11.1",
        "take1.0009 take1.0010 take2.0001",
        "frame.2 frame.11",
    ],
)
def test_frames_are_in_the_order_of_their_numbers(tmp_path, stems):
    stems = stems.split()
    for stem, pixels in zip(stems, counting(len(stems))):
        Image.fromarray(pixels).save(tmp_path / f"{stem}.png")
    clip = ClipTensors(tmp_path, (8, 8), frames=len(stems))[0]
    assert numbers(clip) == list(range(len(stems))) and clip.dtype == torch.uint8
