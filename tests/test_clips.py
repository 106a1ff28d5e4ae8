"""Reading video."""

import itertools
import random
import shutil
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image
from support.videos import ClipTensors, counting, numbers, write, write_frames, write_movie

from clips import read_video
from dataset import Pictures
from errors import UnreadableError, UserError
from sources.loader import Reader, in_workers
from sources.options import ReadOptions


@pytest.mark.parametrize("name", ["red.mp4", "red.gif", "red.webp", "red"])
def test_a_red_clip_has_the_same_range_and_channel_order_in_every_form(tmp_path, name):
    path = write(tmp_path / name, [np.full((16, 24, 3), (255, 0, 0), np.uint8)] * 5)
    clip = ClipTensors(path, (8, 8), frames=5)[0]
    assert clip.shape == (3, 5, 8, 8) and clip.dtype == torch.uint8
    assert (clip - torch.tensor([255, 0, 0]).view(3, 1, 1, 1)).abs().max() <= 3
    assert torch.equal(torch.stack(list(read_video(path, (8, 8))), 1), clip / 127.5 - 1)
    assert [len(ClipTensors(path, (8, 8), channels, frames=5)[0]) for channels in (1, 4)] == [1, 4]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm", ".avi", ".ts", ".mpg", ".flv", ".gif", ".webp", ""])
def test_seeking_lands_on_the_frame_and_reaches_every_window(tmp_path, suffix):
    data = ClipTensors(write(tmp_path / f"count{suffix}", counting(30)), (8, 8), frames=3, stride=2, shift=True)
    starts = set()
    for index in range(len(data)):
        for seed in range(40):
            random.seed(seed)
            if (start := random.choice(data._locate(index)[1])) not in starts:
                starts.add(start)
                random.seed(seed)
                assert numbers(data[index]) == [start, start + 2, start + 4]
    assert len(data) == 5 and starts == set(range(26))


def test_a_late_window_does_not_need_the_frames_before_it(tmp_path):
    path = write_movie(tmp_path / "long.mp4", counting(60))
    with av.open(str(path)) as container:
        spoilt = [(packet.pos, packet.size) for packet in container.demux()][12:28]
    with open(path, "r+b") as file:
        for position, size in spoilt:
            file.seek(position)
            file.write(b"\xff" * size)
    data = ClipTensors(path, (8, 8), frames=5)
    assert numbers(data[-1]) == [53, 54, 55, 56, 57]
    with pytest.raises(UnreadableError, match=r"long\.mp4"):
        data[3]


def test_full_range_movies_keep_their_levels(tmp_path):
    path = write_movie(tmp_path / "full.mp4", counting(9), pixels="yuvj420p")
    assert numbers(ClipTensors(path, (8, 8), frames=9)[0]) == list(range(9))


def test_a_folder_is_one_video_or_with_one_frame_a_sample_for_each_image(tmp_path):
    write_frames(tmp_path / "data" / "take10", counting(12))
    write_frames(tmp_path / "data" / "take2", counting(12))
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")
    for path in (tmp_path / "data", archive):
        data = ClipTensors(path, (8, 8), frames=12)
        assert [data.name(0), data.name(1)] == ["take2", "take10"] and numbers(data[1]) == list(range(12))
        stills = ClipTensors(path, (8, 8), frames=1)
        assert [numbers(clip)[0] for clip in stills] == 2 * sorted(range(12), key=str)
        assert list(map(stills.name, range(24))) == list(map(Pictures(path, (8, 8)).name, range(24)))
    assert data.fingerprint() == ClipTensors(tmp_path / "data", (8, 8), frames=12).fingerprint()


def test_all_frames_of_a_window_get_the_same_crop_and_flip(tmp_path):
    noise = np.random.RandomState(0).randint(0, 255, (8, 40, 3), np.uint8)
    data = ClipTensors(write_frames(tmp_path / "still", [noise] * 3), (8, 8), frames=3, crop="random", mirror=True)
    random.seed(0)
    clips = torch.stack([data[0] for _ in range(6)])
    assert (clips == clips[:, :, :1]).all() and len(clips.unique(dim=0)) > 3


def test_short_broken_and_stray_files_are_named(tmp_path):
    for name in "abcd":
        write_movie(tmp_path / f"{name}.mp4", counting(9))
    write_movie(tmp_path / "short.mp4", counting(2))
    noise = list(np.random.RandomState(0).randint(0, 255, (30, 16, 16, 3), np.uint8))
    for name, muxer in (("cut.mp4", None), ("streamed.mp4", {"movflags": "faststart"})):
        whole = write_movie(tmp_path / name, noise, muxer=muxer).read_bytes()
        (tmp_path / name).write_bytes(whole[: len(whole) * 2 // 3])
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    (tmp_path / "empty.gif").touch()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match=r"over 5% of it is unreadable[\s\S]*cut\.mp4"):
        ClipTensors(tmp_path, (8, 8), frames=5)
    for n in range(80):
        (tmp_path / f"more{n}.mp4").write_bytes((tmp_path / "a.mp4").read_bytes())
    data = ClipTensors(tmp_path, (8, 8), frames=5)
    assert [data.name(index) for index in range(5)] == ["a.mp4", "b.mp4", "c.mp4", "d.mp4", "more0.mp4"]
    for name in ("short.mp4", "cut.mp4", "streamed.mp4", "playlist.mp4", "empty.gif", ".txt"):
        assert sum(name in note for note in data.notes) == 1, data.notes


def test_data_that_cannot_work_gets_one_message(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="it is empty"):
        ClipTensors(tmp_path, (8, 8))
    with pytest.raises(UserError, match="does not exist"):
        ClipTensors(tmp_path / "nowhere", (8, 8))
    write_movie(tmp_path / "a.mp4", counting(9))
    with pytest.raises(UserError, match=r"Lower --frames(.|\n)*a\.mp4 .* 9 of the 17"):
        ClipTensors(tmp_path, (8, 8))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match=r"a\.mp4 .* pip install av"):
        ClipTensors(tmp_path, (8, 8))


def test_workers_read_the_same_batches_from_a_zip_of_every_kind(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("a.mp4", "b.gif", "c"):
        write(tmp_path / "data" / name, counting(8))
    data = ClipTensors(shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data"), (8, 8), frames=3, shift=True)
    tasks = [[(index, index)] for index in range(len(data))]

    def read(data, workers):
        with in_workers(Reader(data, replace=False), tasks, workers) as batches:
            return torch.cat([batch for batch, *_ in batches])

    alone = read(data, 0)
    assert len(alone) == 6 and torch.equal(alone, read(data, 2))


def test_real_clips_are_measured_exactly(shared):
    videos = ClipTensors(shared / "data" / "clips", (16, 16), options=ReadOptions(fps=0))._videos
    assert [(x.length, round(x.fps)) for x in videos] == [(132, 25), (1189, 30), (280, 20), (48, 10)]


def test_seeking_in_an_old_x264_file_gives_the_frames_of_playing_it(shared):
    path = shared / "data" / "clips" / "cockatoo.mp4"
    played = list(itertools.islice(read_video(path, (16, 16)), 79))
    assert torch.equal(ClipTensors(path, (16, 16), frames=1)[78][:, 0] / 127.5 - 1, played[78])  # a key frame is at 76


def test_thumbnails_beside_movies_are_no_video(tmp_path):
    for name, suffix in (("v0", "jpg"), ("v1", "jpg"), ("v2", "webp")):
        write_movie(tmp_path / f"{name}.mp4", counting(3))
        Image.new("RGB", (16, 16)).save(tmp_path / f"{name}.{suffix}")
    data = ClipTensors(tmp_path, (8, 8), frames=3)
    assert [data.name(index) for index in range(len(data))] == ["v0.mp4", "v1.mp4", "v2.mp4"]
    assert len(data.notes) == 1 and "2 .jpg" in data.notes[0] and "1 .webp" in data.notes[0]


def test_a_reserved_colour_matrix_counts_as_none_and_one_that_cannot_be_converted_is_named(tmp_path):
    for matrix in (2, 3, 8):
        tag = lambda stream, matrix=matrix: setattr(stream.codec_context, "colorspace", matrix)  # noqa: E731
        write_movie(tmp_path / f"{matrix}.mp4", [np.full((16, 16, 3), (200, 30, 30), np.uint8)] * 2, prepare=tag)
    data = ClipTensors(tmp_path, (8, 8), frames=2)
    assert len(data) == 2 and torch.equal(data[0], data[1])
    assert "8.mp4" in data.notes[0] and "colour matrix" in data.notes[0]


def test_ranks_share_a_scan_of_headers_that_outlasts_the_timeout(jobs):
    script = """
        import threading, time, distributed as dist
        from clips import Clips
        from sources import video_index as videos

        probe, one_at_a_time, opened = videos._read_header, threading.Lock(), []

        def slow(*arguments):
            with one_at_a_time:
                opened.append(time.sleep(0.3 * dist.get_rank()))
                return probe(*arguments)

        videos._read_header = slow
        dist.init(timeout=2)
        data = Clips("data", (8, 8), frames=2, together=True)
        assert len(opened) == 8 and len(list(data)) == 15 and len(data.notes) == 1
        dist.synchronize()
    """
    for n in range(15):
        write(jobs.cwd / f"data/{n}.gif", counting(2))
    (jobs.cwd / "data/empty.gif").touch()
    assert jobs.run(jobs.script(script), ranks=2).ok().culprits == []


@pytest.mark.parametrize("shift", [False, True])
def test_kept_windows_are_those_that_would_be_decoded(tmp_path, shift):
    for name, length in (("a.gif", 8), ("b.mp4", 5), ("c", 7)):
        write(tmp_path / name, counting(length))
    kept, plain = (ClipTensors(tmp_path, (8, 12), frames=3, shift=shift, mirror=True) for _ in range(2))
    assert kept.keep_decoded(1e6) and not plain.keep_decoded(1e3)
    for seed in range(60):
        clips = [(random.seed(seed), data[seed % len(data)])[1] for data in (kept, plain)]
        assert torch.equal(*clips)
        clips[0].zero_()  # a user's edit in place must not reach what is kept
