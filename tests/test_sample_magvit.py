"""sample.py and extract_code.py with the video tokenizer, on the checkpoint in today's format."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.jobs import ROOT
from support.videos import counting, read_back, write_frames, write_movie

from clips import read_video
from model import load
from video import save_video

CKPT = ROOT / "tests/formats/magvit.pt"


@pytest.fixture
def data(tmp_path):
    torch.manual_seed(0)
    save_video(2 * torch.rand(8, 3, 16, 16) - 1, tmp_path / "data/a.mp4", fps=12.5)
    save_video(2 * torch.rand(2, 3, 16, 16) - 1, tmp_path / "data/b.gif", fps=10)
    write_frames(tmp_path / "data/c", counting(11))
    (tmp_path / "data/d.mp4").write_bytes(b"not a movie")
    return tmp_path / "data"


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*.*"))}


def test_clips_come_back_whole_and_the_same_from_their_stored_tokens(jobs, run, data):
    assert jobs.run("sample.py", "--ckpt", CKPT, "--input data direct", ranks=2).ok().text.count("d.mp4") == 1
    counts = {path.name: len(list(path.iterdir())) for path in (jobs.cwd / "direct").iterdir()}
    assert counts == {"000000_a": 8, "000001_b": 2, "000002_c": 11}

    jobs.run("extract_code.py", "--ckpt", CKPT, "--name tokens --npy arrays data", ranks=2).ok()
    run("sample", "--ckpt", CKPT, "--codes tokens decoded").ok()
    assert files(jobs.cwd / "decoded") == files(jobs.cwd / "direct")

    model = load(CKPT)
    tokens = model.encode(torch.stack(list(read_video(data / "a.mp4", (8, 8))), 1)[None])
    assert np.array_equal(np.load(jobs.cwd / "arrays/000000_a.npy"), tokens[0])
    assert [clip["fps"] for clip in json.loads((jobs.cwd / "arrays/meta.json").read_text())["clips"]] == [12.5, 10, 25]

    run("sample", "--ckpt", CKPT, "--codes tokens --format mp4 movies").ok()
    movies = [read_back(path) for path in sorted((jobs.cwd / "movies").iterdir())]
    assert [(len(frames), fps) for frames, fps in movies] == [(8, 12.5), (2, 10), (11, 25)]

    other = torch.load(CKPT)
    other["state"]["ema"]["decoder.head.bias"] += 1
    torch.save(other, jobs.cwd / "other.pt")
    run("sample", "--ckpt other.pt --codes tokens out.gif").refused("--codes tokens", "other weights")


def test_one_file_is_an_animation_at_the_sources_rate_or_a_sheet(jobs, run, data):
    run("sample", "--ckpt", CKPT, "--input data/a.mp4 --size 16x12 one.webp").ok()
    frames, fps = read_back(jobs.cwd / "one.webp")
    assert frames.shape == (8, 16, 12, 3) and fps == 12.5
    run("sample", "--ckpt", CKPT, "--input data all.gif").ok()
    assert read_back(jobs.cwd / "all.gif")[0].shape == (11, 16, 16, 3)
    run("sample", "--ckpt", CKPT, "--input data sheet.png").ok()
    with Image.open(jobs.cwd / "sheet.png") as sheet:
        assert sheet.size == (9 * 8, 6 * 8)


def test_stills_are_images_and_a_clip_that_breaks_halfway_leaves_nothing(jobs, run, data):
    (data / "c/7.png").write_bytes(b"spoilt")
    assert "7.png" in run("sample", "--ckpt", CKPT, "--input data/c --stills images").ok().text
    assert len(files(jobs.cwd / "images")) == 10
    assert "7.png" in run("sample", "--ckpt", CKPT, "--input data clips").ok().text
    assert sorted(path.name for path in (jobs.cwd / "clips").iterdir()) == ["000000_a", "000001_b"]
    run("sample", "--ckpt", CKPT, "--input data/b.gif clips").refused("clips already holds")


def test_an_idle_rank_waits_for_a_clip_that_takes_longer_than_the_timeout(jobs, data):
    slow = "import model.magvit, time\nmodel.magvit._Decoder.forward = (lambda f: lambda *x: time.sleep(0.7) or f(*x))"
    script = jobs.edited(
        "sample.py", ("import sampling\n", f"import sampling\n{slow}(model.magvit._Decoder.forward)\n")
    )
    assert "11 frames" in jobs.run(script, "--ckpt", CKPT, "--input data/c --timeout 2 out.gif", ranks=2).ok().text


def test_a_clip_ten_times_as_long_takes_ten_times_the_work_and_no_more_memory(jobs):
    script = """
        import gc, torch
        from model import load
        from clips import read_video
        from torch.utils.flop_counter import FlopCounterMode
        from video import save_video

        def watched(frames, length):
            for index, frame in enumerate(frames):
                if index == length - 1:
                    held = sum(x.numel() for x in gc.get_objects() if type(x) is torch.Tensor)
                    print(held, end=" ")
                yield frame[0]

        model = load("CKPT")
        for length in (5, 51):
            with FlopCounterMode(display=False) as counter:
                frames = (frame[None] for frame in read_video(f"{length}.mp4", (8, 8)))
                save_video(watched(model.decode_stream(model.encode_stream(frames)), length), "out.mp4")
            print(counter.get_total_flops())
    """
    for length in (5, 51):
        write_movie(jobs.cwd / f"{length}.mp4", counting(length))
    text = jobs.run(jobs.script(script.replace("CKPT", str(CKPT)))).ok().text
    short_held, short_work, long_held, long_work = map(int, text.split())
    assert long_held == short_held and 9 < long_work / short_work < 11


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--n_sample 1 out.gif", ["--input or --codes"]),
        ("--input data --size 7 out.gif", ["--size 7", "6 or 8"]),
        ("--codes data out.gif", ["--codes data", "extract_code.py"]),
        ("--input data/d.mp4 out.gif", ["d.mp4", "damaged"]),
    ],
)
def test_a_mistake_gets_one_message(jobs, run, data, flags, words):
    run("sample", "--ckpt", CKPT, flags).refused(*words)
    assert not (jobs.cwd / "out.gif").exists()


def test_an_image_lmdb_is_taken_as_stills(jobs, run):
    run("sample", "--ckpt", CKPT, "--input", ROOT / "tests/formats/pictures", "out").ok()
    assert {path.suffix for path in (jobs.cwd / "out").iterdir()} == {".png"}


@pytest.mark.parametrize(("flags", "ranks"), [("--stills", 1), ([], 3)])
def test_reconstructions_pair_up_with_inputs_whose_numbers_are_not_padded(jobs, run, flags, ranks):
    for name, frames in (("take2", counting(60)[::5]), ("take10", counting(60)[::-20])):
        write_frames(jobs.cwd / "data" / name, frames)
    text = run("sample", "--ckpt", CKPT, flags, "--input data out").ok().text
    paired = jobs.run("evaluate.py", "data", "out", "--paired --features none --batch 2", ranks=ranks).ok().text
    expected = float(text.split()[-2])
    assert json.loads(paired.splitlines()[-1])["psnr"] == pytest.approx(expected, abs=0.02)
