"""`evaluate.py --paired`: which samples belong together, and what becomes of the others."""

import shutil

import pytest
from jobs import ROOT
from test_clips import counting, write, write_frames
from test_evaluate import evaluate

from metrics.names import correspond

PAIRED = "--paired --features none"
MAGVIT = ROOT / "tests/formats/magvit.pt"


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("1.png 2.png 10.png", "1_rec.png 2_rec.png 10_rec.png"),
        ("1.png 2.png 10.png", "x4-1.png x4-2.png x4-10.png"),
        ("1.jpg 2.jpeg 10.JPG", "0001.png 0002.png 0010.png"),
        ("gt_1_hr.png gt_2_hr.png gt_10_hr.png", "out01.png out02.png out10.png"),
        ("cat.png cat2.png Cats.png", "catrec.png cat2rec.png catsrec.png"),
        ("a.png a.b.png a-c.png", "a.png.png a.b.png.png a-c.png.png"),
        ("a.jpg a.png 1.png 01.png", "a.jpg a.png 1.png 01.png"),
        ("1.jpg 01.jpg 10.jpg", "1.png 01.png 10.png"),
        ("a/1.png a/10.png b/1.png", "out/a/1_rec.png out/a/10_rec.png out/b/1_rec.png"),
        ("a/1.png a/10.png b/1.png", "a_x/rec_1_x4.png a_x/rec_10_x4.png b_x/rec_1_x4.png"),
        ("a/1.png a/10.png b/1.png", "a_1.png a_10.png b_1.png"),
        ("a/2.png b/10.png c/1.png", "2_rec.png 10_rec.png 1_rec.png"),
        ("1/input.png 2/input.png 10/input.png", "01/output.png 02/output.png 10/output.png"),
        ("take.1 take.2 b.mp4", "take.1.mp4 take.2.gif b"),
        ("a/1.png b/1.png c/1.png", "000000_1.png 000001_1.png 000002_1.png"),
        ("a.png c.png d.png", "000000_a.png 000002_c.png 000003_d.png"),
        # A dash stands for one that is missing.
        ("a/1.png b/1.png c/1.png", "- 000001_1.png -"),
        ("1.png 2.png 10.png", "1_rec.png - 10_rec.png"),
        ("a1.png a2.png b1.png b2.png", "- - b1_rec.png b2_rec.png"),
        ("1.png 2.png 10.png -", "1_rec.png 2_rec.png 10_rec.png grid.png"),
        ("1.png 2.png", "- 2.jpg"),
    ],
)
def test_pairs_follow_the_names(inputs, outputs):
    expected = [pair for pair in zip(inputs.split(), outputs.split()) if "-" not in pair]
    given, made = [x for x in inputs.split() if x != "-"], [x for x in outputs.split()[::-1] if x != "-"]
    assert [(given[a], made[b]) for a, b in correspond(given, made)] == expected


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("cat.png dog.png", "0.png 1.png"),
        ("1.png 2.png 3.png", "0.png 1.png 2.png"),
        ("10.png 11.png 20.png", "20.png 21.png"),
        ("a/1.png a/2.png b/1.png b/2.png", "1.png 2.png"),
        ("0.png 1.png 2.png 3.png 4.png", "seed0.png seed1.png"),
    ],
)
def test_names_that_agree_in_part_or_by_chance_do_not_correspond(inputs, outputs):
    assert correspond(inputs.split(), outputs.split()) is None


def test_copies_score_as_equal_under_other_names_and_unrelated_names_are_shown(jobs, write_images):
    write_images("real", ["1.png", "2.png", "10.png"]), write_images("rec", ["1_rec.png", "2_rec.png", "10_rec.png"])
    scores, _, text = evaluate(jobs, "real", "rec", PAIRED)
    assert scores["psnr"] == 100 and "warning" not in text

    write_images("other", ["a.png", "c.png", "b.png"])
    scores, _, text = evaluate(jobs, "real", "other", PAIRED)
    assert scores["psnr"] == 100 and "sorted order: 1.png with a.png, 10.png with b.png" in text

    (jobs.cwd / "rec/2_rec.png").unlink()
    scores, settings, text = evaluate(jobs, "real", "rec", "--paired --features small", ranks=2)
    assert scores["rfd_small"] < 1e-6 and settings["n_real"] == 2 and text.count("partner: 2.png") == 1


def test_sample_pys_output_is_scored_without_the_input_that_it_could_not_read(jobs, write_images):
    data = write_images("data", ["a/1.png", "a/2.png", "a/10.png", "b/1.png"], size=(8, 8))
    (data / "a/10.png").write_bytes(b"spoilt")
    text = jobs.run("sample.py", "--ckpt", MAGVIT, "--stills --input data out").ok().text
    scores, settings, said = evaluate(jobs, "data", "out", PAIRED)
    assert scores["psnr"] == pytest.approx(float(text.split()[-2]), abs=0.02)
    assert settings["n_sample"] == 3 and "partner: a/10.png" in said


def test_its_clips_pair_up_as_frames_or_windows_when_one_is_missing(jobs):
    for name, start in (("take2", 0), ("take3", 20), ("take10", 40)):
        write_frames(jobs.cwd / "data" / name, counting(60)[start : start + 12])
    (jobs.cwd / "data/take3/0.png").write_bytes(b"spoilt")
    text = jobs.run("sample.py", "--ckpt", MAGVIT, "--input data out").ok().text
    for flags in ([], "--frames 12"):
        scores, settings, said = evaluate(jobs, "data", "out", PAIRED, flags)
        assert scores["psnr"] == pytest.approx(float(text.split()[-2]), abs=0.02)
        assert settings["n_sample"] == 24 and "partner: take3" in said
    assert scores["rfvd_pixels"] > 0 and settings["n_sample_clips"] == 2


def test_movies_pair_up_by_name_and_must_be_as_long_as_their_partners(jobs):
    for folder in ("real", "rec"):
        (jobs.cwd / folder).mkdir()
    for name, start in ((1, 0), (2, 20), (10, 40)):
        movie = write(jobs.cwd / f"real/{name}.mp4", counting(60)[start : start + 9])
        shutil.copy(movie, jobs.cwd / f"rec/{name}_rec.mp4")
    scores, _, _ = evaluate(jobs, "real", "rec", PAIRED, "--frames 2 --frame_stride 2")
    assert scores["psnr"] == 100 and scores["rfvd_pixels"] < 1e-4
    write(jobs.cwd / "rec/2_rec.mp4", counting(8))
    jobs.run("evaluate.py", "real", "rec", PAIRED, "--frames 4").refused(
        "2.mp4 in real has 9", "2_rec.mp4 in rec has 8"
    )
    jobs.run("evaluate.py", "real", "rec", PAIRED).refused(".mp4", "--frames 16")
