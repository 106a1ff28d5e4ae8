"""Video is read as it is meant: its colours, alpha, frame rate, series of frames, and labels."""

import pickle
import random
import tarfile
from fractions import Fraction

import av
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support.magvit import train
from support.videos import ClipTensors, counting, numbers, read_back, write, write_frames

import media
from clips import default_size, read_video
from errors import UnreadableError, UserError
from sources.codes import Codes
from sources.options import ReadOptions
from sources.pyav_reader import Movie
from video import save_video

ORANGE = (200, 60, 30)


@pytest.fixture
def cases(shared):
    return shared / "cases"


def encode(path, frames, codec="libx264", layout="yuv420p", rate=25, **tags):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, options={"crf": "0", "lossless": "1"})
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, layout
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for frame in (*frames, None):
            container.mux(stream.encode(frame))
    return path


def movie(path, count, rate):
    return encode(path, [av.VideoFrame.from_ndarray(x) for x in counting(count)], rate=rate)


@pytest.mark.parametrize(
    ("height", "width", "tag", "red", "blue"),
    [
        (720, 16, 2, 0.2126, 0.0722),
        (16, 1280, 2, 0.2126, 0.0722),
        (704, 16, 2, 0.299, 0.114),
        (720, 16, 6, 0.299, 0.114),
    ],
)
def test_colours_follow_the_tag_or_else_the_size_and_are_rounded(tmp_path, height, width, tag, red, blue):
    planes = np.repeat(np.array([100, 90, 190], np.uint8), np.array([4, 1, 1]) * height * width // 4)
    frame = av.VideoFrame.from_ndarray(planes.reshape(-1, width), "yuv420p")
    path = encode(tmp_path / "a.mp4", [frame], colorspace=tag)
    y, u, v = (100 - 16) / 219, (90 - 128) / 112, (190 - 128) / 112
    r, b = y + v * (1 - red), y + u * (1 - blue)
    wanted = 255 * torch.tensor([r, (y - red * r - blue * b) / (1 - red - blue), b])
    for size in ((height, width), (2, 2)):
        assert (ClipTensors(path, size, frames=1)[0][:, 0, 0, 0] - wanted).abs().max() <= 0.6


def test_hdr_and_wide_gamut_movies_are_refused_by_name(cases, tmp_path):
    with pytest.raises(UserError, match=r"hlg\.mov.* HDR \(HLG\)"):
        ClipTensors(cases / "hlg.mov", (8, 8), frames=5)
    assert len(ClipTensors(cases / "hlg.mov", (8, 8), frames=5, options=ReadOptions(raw_pixels=True))) == 1
    frames = [av.VideoFrame(16, 16, "yuv420p")]
    for tags, name in (({"color_trc": 16}, r"HDR \(PQ\)"), ({"color_primaries": 9}, "BT.2020")):
        with pytest.raises(UnreadableError, match=name):
            read_video(encode(tmp_path / "a.mkv", frames, **tags), (8, 8))


def test_a_prores_with_alpha_reads_as_its_frames_in_png(cases, tmp_path):
    with av.open(cases / "cut-out.mov") as container:
        folder = write_frames(tmp_path / "a", [x.to_ndarray(format="rgba") for x in container.decode(video=0)])
    for channels, corner in ((3, [255] * 3), (4, [0] * 4)):
        clip, wanted = (ClipTensors(x, (16, 16), channels, frames=5)[0] for x in (cases / "cut-out.mov", folder))
        assert (clip.int() - wanted).abs().max() <= 2 and clip[:, 0, 0, 0].tolist() == corner


def test_a_webms_alpha_is_read(tmp_path):
    pixels = np.full((32, 32, 4), (0, 255, 0, 0), np.uint8)
    pixels[:, 16:] = (*ORANGE, 255)
    frames = [av.VideoFrame.from_ndarray(pixels, "rgba") for _ in range(6)]
    path = encode(tmp_path / "a.webm", frames, "libvpx-vp9", "yuva420p")
    row = ClipTensors(path, (32, 32), frames=3)[1][:, -1, 0].T.int()
    assert row[0].tolist() == [255] * 3 and (row[-1] - torch.tensor(ORANGE)).abs().max() <= 2


def test_one_fade_at_two_rates_has_one_speed(cases):
    for fps, rate, frames in ((None, 15, 15), (30, 30, 30), (60, 60, 60)):
        data = ClipTensors(cases / "rates", (8, 8), frames=frames, options=ReadOptions(fps=fps))
        assert len(data) == 2 and data.frame_rate == data.fps(0) == data.fps(1) == rate
        assert (data[0].int() - data[1]).abs().max() <= (2 if rate == 15 else 16)
        assert any("dropped or repeated" in note for note in data.notes)


def test_the_rate_is_the_commonest_and_does_not_change_the_fingerprint(tmp_path):
    for name, rate in (("a", 30), ("b", 29.97), ("c", 60), ("d", 10), ("e", 45)):
        movie(tmp_path / f"{name}.mp4", 12, Fraction(str(rate)))
    write_frames(tmp_path / "f", counting(12))
    data = ClipTensors(tmp_path, (8, 8), frames=5, hop=100)
    every = list(range(5))
    assert data.frame_rate == pytest.approx(30, abs=0.04)
    assert list(map(numbers, data)) == [every, every, [0, 2, 4, 6, 8], [0, 0, 0, 1, 1], [0, 1, 3, 4, 6], every]
    own = ClipTensors(tmp_path, (8, 8), frames=5, hop=100, options=ReadOptions(fps=0))
    assert list(map(numbers, own)) == [every] * 6 and own.fps(2) == 60 and own.fingerprint() == data.fingerprint()
    assert len(ClipTensors(tmp_path, (8, 8), frames=1)) == 72


def test_a_whole_video_can_be_read_at_a_models_rate(tmp_path):
    frames = torch.stack(list(read_video(movie(tmp_path / "a.mp4", 50, 50), (8, 8), fps=10)), 1)
    assert numbers(media.to_uint8(frames)) == list(range(0, 50, 5))


def test_a_run_stores_its_rate_and_sampling_and_extraction_use_it(jobs, run):
    movie(jobs.cwd / "slow.mp4", 10, 10)
    movie(jobs.cwd / "fast.mp4", 50, 50)
    checkpoint = train(jobs, "run", "--iter 1 --gan_weight 0", data="slow.mp4")
    assert torch.load(checkpoint)["flags"]["fps"] == 10
    run("sample", "--ckpt", checkpoint, "--input fast.mp4 out.mp4").ok()
    frames, fps = read_back(jobs.cwd / "out.mp4")
    assert (len(frames), fps) == (10, 10)
    run("extract_code", "--ckpt", checkpoint, "--frames 5 --name codes fast.mp4").ok()
    codes = Codes(str(jobs.cwd / "codes"), False, None)
    assert len(codes) == 2 and codes.spec.fps == 10


def test_tiff_stacks_are_videos(cases, tmp_path):
    data = ClipTensors(cases / "stacks", (16, 16), 1, frames=10)
    assert [data.name(0), data.name(1)] == ["0.tif", "1.tif"] and len(data) == 2
    assert np.array_equal(data[1][0], tifffile.imread(cases / "stacks/1.tif"))

    for name, stack in (("grey", np.stack(counting(6))[..., 0]), ("colour", np.stack(counting(6)))):
        tifffile.imwrite(path := tmp_path / f"{name}.tif", 16 * stack.astype(np.uint16))
        with pytest.raises(UnreadableError, match="--range"):
            ClipTensors(path, (8, 8), frames=6)[0]
        for crop in ("center", "random"):
            data = ClipTensors(path, (8, 8), frames=6, crop=crop, options=ReadOptions(range=(0, 4080), fps=50))
            assert numbers(data[0]) == list(range(6))


def test_a_bad_tiff_among_frames_is_not_skipped(tmp_path):
    for number, frame in enumerate(counting(4)):
        tifffile.imwrite(tmp_path / f"{number}.tif", frame / 255 if number == 1 else frame, photometric="rgb")
    with pytest.raises(UnreadableError, match=r"1\.tif.*64-bit floating-point"):
        ClipTensors(tmp_path, (8, 8), frames=3)[0]


def test_an_animated_png_is_a_video(tmp_path):
    first, *rest = map(Image.fromarray, counting(5))
    first.save(tmp_path / "a.apng", save_all=True, append_images=rest, duration=50)
    data = ClipTensors(tmp_path, (8, 8), frames=5)
    assert numbers(data[0]) == list(range(5)) and data.frame_rate == 20
    (tmp_path / "a.apng").rename(tmp_path / "a.png")
    assert numbers(ClipTensors(tmp_path, (8, 8), frames=5)[0]) == list(range(5))
    first.save(tmp_path / "0.png")  # only a folder's first PNG is looked at before it is read
    with pytest.raises(UnreadableError, match=r"an animated PNG"):
        ClipTensors(tmp_path, (8, 8), frames=1)[1]


def test_frames_beside_their_optical_flow_are_refused(cases):
    with pytest.raises(UserError, match=r"run .*img_#\.png, flow_x_#\.png, flow_y_#\.png"):
        ClipTensors(cases / "frames-and-flow.zip", (8, 8), frames=5)
    assert len(ClipTensors(cases / "frames-and-flow.zip", (8, 8), frames=1)) == 22


@pytest.mark.parametrize(
    "names",
    [
        "0.png 1.png 0_mask.png 1_mask.png",
        "0.jpg 1.jpg 0.png 1.png",
        "cam0_1.png cam0_2.png cam1_1.png",
        "1.png 2.png a.png",
    ],
)
def test_other_mixed_series(write_images, names):
    with pytest.raises(UserError, match="several series"):
        ClipTensors(write_images(names=names.split()), (8, 8), frames=2)


def test_frames_labelled_as_stylegan_v_labels_them(cases):
    data = ClipTensors(cases / "labelled-frames.zip", (8, 8), frames=5, labels=True)
    assert [(data.name(n), data.label(n)) for n in range(len(data))] == [("v0", 0), ("v1", 1), ("v2", 0), ("v3", 1)]


@pytest.mark.parametrize("container", ["shards", "metadata"])
def test_movies_keep_their_labels_and_captions(tmp_path, container):
    (folder := tmp_path / "metadata").mkdir()
    (tmp_path / "shards").mkdir()
    rows = ["file_name,label,text"]
    for n in range(4):
        movie(folder / f"{n}.mp4", 30 if n else 2, 25)  # the first is too short to use
        rows.append(f"{n}.mp4,{n % 2},clip {n}")
        (tmp_path / f"{n}.cls").write_text(str(n % 2))
        (tmp_path / f"{n}.txt").write_text(f"clip {n}")
        with tarfile.open(tmp_path / f"shards/train-{n // 2}.tar", "a") as shard:
            for file in (folder / f"{n}.mp4", tmp_path / f"{n}.cls", tmp_path / f"{n}.txt"):
                shard.add(file, file.name)
    (folder / "metadata.csv").write_text("\n".join(rows))
    data = ClipTensors(tmp_path / container, (8, 8), frames=3, hop=20, labels=True)
    found = [(numbers(data[n])[0], data.label(n), data.caption(n)) for n in range(len(data))]
    assert found == [(start, n % 2, f"clip {n}") for n in (1, 2, 3) for start in (0, 20)]
    assert data.used_classes() == [0, 1] and len(data.notes) == 1
    assert ClipTensors(tmp_path / container, (8, 8), frames=3).caption(0) == "clip 1"


def test_the_signature_sees_a_movie_of_another_size(tmp_path):
    path = movie(tmp_path / "a.mp4", 3, 25)
    with open(path, "ab") as file:
        file.write(bytes(2**16))
        file.flush()
        before = ClipTensors(tmp_path, (8, 8), frames=3)
        signature = before.signature()
        file.write(bytes(8))
    after = ClipTensors(tmp_path, (8, 8), frames=3)
    assert after.fingerprint() == before.fingerprint() and after.signature() != signature


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "a"])
def test_the_default_size_does_not_enlarge(tmp_path, name):
    path = str(write(tmp_path / name, counting(3)))
    assert [default_size(x, most) for x, most in ((path, 128), (path, 8), ("demo", 32))] == [(16, 16), (8, 8), (32, 32)]


@pytest.fixture
def decoded(monkeypatch):
    """The frames that have been decoded from animations and movies."""
    seen, decode_frame, decode = [], media.decode_frame, Movie._decode
    monkeypatch.setattr(media, "decode_frame", lambda x, *rest: seen.append(x.tell()) or decode_frame(x, *rest))
    monkeypatch.setattr(Movie, "_decode", lambda *given: (seen.append(x.pts) or x for x in decode(*given)))
    return seen


def test_a_gif_is_decoded_once_for_clips_in_any_order(tmp_path, decoded):
    data = ClipTensors(write(tmp_path / "a.gif", counting(60)), (8, 8), frames=5, shift=True)
    for index in random.Random(0).choices(range(len(data)), k=30):
        first, *rest = numbers(data[index])
        assert rest == list(range(first + 1, first + 5)) and abs(first - 5 * index) < 5
    assert decoded == list(range(60))


@pytest.mark.parametrize(("stride", "hop"), [(1, 5), (1, 1), (2, 4), (1, 20)])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.gif"])
def test_clips_in_order_decode_a_file_once(tmp_path, decoded, name, stride, hop):
    data = ClipTensors(write(tmp_path / name, counting(60)), (8, 8), frames=5, stride=stride, hop=hop)
    data.keep_decoded(0)
    wanted = [list(range(start, start + 5 * stride, stride)) for start in range(0, 60 - 4 * stride, hop)]
    assert list(map(numbers, data)) == wanted and len(decoded) == len(set(decoded))
    assert [numbers(data[n]) for n in (2, 0, 1)] == [wanted[n] for n in (2, 0, 1)]
    assert numbers(pickle.loads(pickle.dumps(data))[1]) == wanted[1]


def test_a_clip_does_not_depend_on_the_one_read_before_it(tmp_path):
    path = write(tmp_path / "a.mp4", counting(60))
    with av.open(path) as container:
        spoilt = [(packet.pos, packet.size) for packet in container.demux()][12:15]
    with open(path, "r+b") as file:
        for position, size in spoilt:
            file.seek(position + 4)
            file.write(b"\x0c" + b"\xff" * (size - 5))  # filler, which decodes to no frame
    data = ClipTensors(path, (8, 8), frames=5, hop=5)
    assert [numbers(data[n])[0] for n in (0, 8, 0, 6)] == [0, 40, 0, 30]


def test_a_saved_video_reads_back_with_its_levels(tmp_path):
    colour = torch.tensor(ORANGE).view(3, 1, 1)
    save_video([colour.expand(3, 720, 16) / 127.5 - 1] * 2, tmp_path / "a.mp4")
    assert (ClipTensors(tmp_path, (720, 16), frames=2)[0][:, 0] - colour).abs().max() <= 1
