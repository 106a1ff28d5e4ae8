"""`evaluate.py --paired`: which samples belong together, and what becomes of the others."""

import shutil
from pathlib import Path

import pytest
import torch
from support.jobs import ROOT
from support.scoring import isolated, score, score_as_job  # noqa: F401

import media
from dataset import Pictures
from errors import UserError
from metrics.pairs import match_names
from video import save_video

PAIRED = "--paired --features none"
MAGVIT = ROOT / "tests/formats/magvit.pt"


def fade(start, length):
    return [torch.full((3, 16, 16), (start + n) / 32 - 1) for n in range(length)]


@pytest.mark.parametrize(
    ("originals", "copies"),
    [
        ("a.jpg a.png 1.png 01.png", "a.jpg a.png 1.png 01.png"),
        ("1.jpg 01.jpg 10.JPG", "1.png 01.png 10.png"),
        ("take.1 take.2 b.mp4", "take.1.mp4 take.2.gif b"),
        ("1.png 2.png 10.png", "1_rec.png 2_rec.png 10_rec.png"),
        ("1.png 2.png 10.png", "x4-1.png x4-2.png x4-10.png"),
        ("a.png a.b.png a-c.png", "a.png.png a.b.png.png a-c.png.png"),
        ("a/1.png a/10.png b/1.png", "a/rec_1_x4.png a/rec_10_x4.png b/rec_1_x4.png"),
        ("a/1.png b/1.png c/1.png", "000000_1.png 000001_1.png 000002_1.png"),
        # A dash stands for one that is missing.
        ("a/1.png b/1.png c/1.png", "- 000001_1.png -"),
        ("1.png 2.png", "- 2.jpg"),
    ],
)
def test_pairs_follow_the_names(originals, copies):
    originals, copies = originals.split(), copies.split()
    given = [x for x in copies[::-1] if x != "-"]
    assert match_names(originals, given) == [copies.index(x) for x in given]


@pytest.mark.parametrize(
    ("originals", "copies"),
    [
        ("cat.png dog.png", "0.png 1.png"),
        ("1.png 2.png 3.png", "0.png 1.png 2.png"),
        ("0.png 1.png 2.png", "10.png 11.png 12.png"),
        ("0.png 1.png 2.png", "000.png 001.png 002.png"),
        ("a.jpg a.png", "a.webp"),
        ("a.jpg b.jpg", "a.png a.webp"),
        ("a/1.png a/2.png b/1.png b/2.png", "1.png 2.png"),
        ("0.png 1.png 2.png 3.png 4.png", "seed0.png seed1.png"),
        ("a.png b.png c.png", "000000_b.png 000001_c.png"),
    ],
)
def test_names_that_agree_in_part_or_by_chance_do_not_match(originals, copies):
    assert match_names(originals.split(), copies.split()) is None


def test_copies_score_as_equal_and_unrelated_names_are_refused(jobs, write_images):
    write_images("real", ["1.png", "2.png", "10.png"]), write_images("rec", ["1_rec.png", "2_rec.png", "10_rec.png"])
    scores, _, text = score("real rec", PAIRED)
    assert scores["psnr"] == 100 and "warning" not in text

    write_images("other", ["a.png", "c.png", "b.png"])
    with pytest.raises(UserError, match=r"do not match .* name of its original"):
        score("real other", PAIRED)

    shutil.copytree("other", "some", ignore=lambda *_: ["b.png"])
    scores, settings, text = score_as_job(jobs, "other some --paired --features small", ranks=2)
    assert scores["rfd_small"] < 1e-6 and settings["n_real"] == 2 and text.count("reconstruction: b.png") == 1


@pytest.mark.parametrize("original", ["{}.png", "image_{:03d}.png"])
def test_copies_that_are_numbered_by_position_get_the_right_pairs_or_a_refusal(original):
    data = Pictures("demo", (8, 8))
    for n in range(180):
        media.save_image(data[n][0] / 127.5 - 1, Path("real", original.format(n)))
    Path("sorted").mkdir(), Path("same").mkdir()
    for n, file in enumerate(sorted(Path("real").iterdir())):
        shutil.copy(file, f"sorted/{n}.png"), shutil.copy(file, "same")
    with pytest.raises(UserError, match=r"do not (match|resemble)"):
        score("real sorted", PAIRED)
    assert score("real same", PAIRED)[0]["psnr"] == 100


def test_a_subset_of_numbered_files_is_refused(write_images):
    write_images("real", 6), write_images("some", 5)
    with pytest.raises(UserError, match="only numbered, and some have no reconstruction"):
        score("real some", PAIRED)


def test_sample_pys_output_is_scored_without_the_input_that_it_could_not_read(jobs, write_images):
    data = write_images("data", ["a/1.png", "a/2.png", "a/10.png", "b/1.png"], size=(8, 8))
    (data / "a/10.png").write_bytes(b"spoilt")
    text = jobs.run("sample.py", "--ckpt", MAGVIT, "--stills --input data out").ok().text
    scores, settings, said = score("data out", PAIRED)
    assert scores["psnr"] == pytest.approx(float(text.split()[-2]), abs=0.02)
    assert settings["n_sample"] == 3 and "reconstruction: a/10.png" in said


def test_its_folders_of_frames_pair_up_as_videos_when_one_is_missing(jobs):
    for name, start in (("take2", 0), ("take3", 20), ("take10", 40)):
        for n, frame in enumerate(fade(start, 12)):
            media.save_image(frame, f"data/{name}/{n}.png")
    Path("data/take3/0.png").write_bytes(b"spoilt")
    text = jobs.run("sample.py", "--ckpt", MAGVIT, "--input data out").ok().text
    scores, settings, said = score("data out --frames 12", PAIRED)
    assert scores["psnr"] == pytest.approx(float(text.split()[-2]), abs=0.02) and scores["rfvd_pixels"] > 0
    assert (settings["n_sample"], settings["n_sample_clips"]) == (24, 2) and "reconstruction: take3" in said
    assert score("data out", PAIRED)[0]["psnr"] == scores["psnr"]  # frame by frame


def test_movies_pair_up_by_name_and_must_be_as_long_as_their_originals():
    Path("rec").mkdir()
    for name, start in ((1, 0), (2, 20), (10, 40)):
        save_video(fade(start, 9), f"real/{name}.mp4")
        shutil.copy(f"real/{name}.mp4", f"rec/{name}_rec.mp4")
    scores, _, _ = score("real rec", PAIRED, "--frames 2 --frame_stride 2")
    assert scores["psnr"] == 100 and scores["rfvd_pixels"] < 1e-4
    save_video(fade(0, 8), "rec/2_rec.mp4")
    with pytest.raises(UserError, match=r"2.mp4 in real has 9 .* 2_rec.mp4 in rec has 8"):
        score("real rec", PAIRED, "--frames 4")
    with pytest.raises(UserError, match=r"\.mp4"):
        score("real rec", PAIRED)
