"""What counts as the same data: on a resume, and between DATA and --val."""

import os
import shutil
from functools import partial

import pytest
from PIL import Image
from support.images import label, names
from support.videos import NOISE, ClipTensors, counting, write, write_frames

from clips import Clips
from dataset import Pictures
from errors import UserError

FILES = ["cat/1", "cat/2", "dog/3"]
FINGERPRINTS = [
    "ce21b1b5b3f0e9fe",
    "def3443bbc56b5e8",
    "56e5eca7b2b76257",
    "df51c7a73a6cdcf9",
    "6416bd75a3755479",
    "574042c9ecc21ad0",
    "73c191de41e6cd11",
    "73c191de41e6cd11",
]


@pytest.fixture(params=[".png", ".mp4"])
def kind(request, tmp_path):
    """The suffix, a function that writes files with it, and one that opens them."""

    def make(folder, stems):
        for stem in stems:
            (path := tmp_path / folder / f"{stem}{request.param}").parent.mkdir(parents=True, exist_ok=True)
            pixels = NOISE[int(stem[-1])]
            write(path, [pixels] * 2) if request.param == ".mp4" else Image.fromarray(pixels).save(path)
        return tmp_path / folder

    opener = Pictures if request.param == ".png" else partial(Clips, frames=2)
    return request.param, make, partial(opener, size=(8, 8), labels=True)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ("rename", "cat/1{0} is gone and cat/0{0} is new"),
        ("remove", "dog/3{0} is gone"),
        ("add", "dog/4{0} is new"),
        ("swap", "cat/1{0} has changed"),
        ("relabel", "the label of cat/2{0} has changed from 0 to 1"),
    ],
)
def test_a_file_that_differs_is_named(kind, change, phrase):
    suffix, make, load = kind
    folder = make("data", FILES)
    first, second, third = (folder / f"{stem}{suffix}" for stem in FILES)
    fingerprint, listing = load(folder).fingerprint(), load(folder).listing()
    if change == "rename":
        first.rename(first.with_stem("0"))
    elif change == "remove":
        third.unlink()
    elif change == "add":
        make("data", ["dog/4"])
    elif change == "swap":
        for source, target in ((first, folder / "x"), (second, first), (folder / "x", second)):
            source.rename(target)
    else:
        label(folder, {f"{stem}{suffix}": min(n, 1) for n, stem in enumerate(FILES)})
    data = load(folder, labels=change != "remove")
    assert data.fingerprint() != fingerprint and data.difference(listing) == phrase.format(suffix)


def test_data_may_move_or_become_a_zip(kind, tmp_path):
    _, make, load = kind
    data = load(make("data", FILES))
    for path in (make("elsewhere", FILES), shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "data")):
        assert load(path).fingerprint() == data.fingerprint() and load(path).difference(data.listing()) is None
    assert data.difference(b"damaged") is None


def test_a_renamed_frame_is_other_data_but_a_renamed_dataset_is_not(tmp_path):
    data = ClipTensors(write_frames(tmp_path / "a", counting(3)), (8, 8), frames=2)
    listing, folder = data.listing(), (tmp_path / "a").rename(tmp_path / "b")
    assert ClipTensors(folder, (8, 8), frames=2).fingerprint() == data.fingerprint()
    (folder / "2.png").rename(folder / "3.png")
    renamed = ClipTensors(folder, (8, 8), frames=2)
    assert renamed.fingerprint() != data.fingerprint() and "2.png is gone" in renamed.difference(listing)


@pytest.mark.parametrize("how", ["folder", "file", "linked folder", "links in val", "links in data", "hard links"])
def test_what_is_held_out_is_as_if_it_had_never_been_there(kind, tmp_path, how):
    suffix, make, load = kind
    clean, folder = load(make("clean", FILES)), make("data", [*FILES, "val/5"])
    inside, outside = folder / f"val/5{suffix}", tmp_path / f"outside/other{suffix}"
    outside.parent.mkdir()
    if how == "folder":
        (folder / "val/notes.txt").touch()
    elif how == "linked folder":
        (tmp_path / "link").symlink_to(folder / "val")
    elif how == "links in data":
        inside.symlink_to(inside.rename(outside))
    elif "links" in how:
        (os.link if how == "hard links" else os.symlink)(inside, outside)
    val = {"folder": folder / "val", "file": inside, "linked folder": tmp_path / "link"}.get(how, outside.parent)
    data = load(folder, held_out=val)
    assert (names(data), data.classes, data.fingerprint()) == (names(clean), ["cat", "dog"], clean.fingerprint())
    assert len(data.notes) == 1 and "1 file is left out" in data.notes[0] and str(val) in data.notes[0]


def test_the_same_or_unrelated_data_holds_nothing_out_and_something_must_be_left(kind, tmp_path):
    _, make, load = kind
    folder = make("data", FILES)
    (tmp_path / "link").symlink_to(folder)
    for val in (None, "demo", f"{folder}/", tmp_path / "link", make("copy", FILES), tmp_path / "missing"):
        data = load(folder, held_out=val)
        assert len(data) == 3 and not data.notes
    with pytest.raises(UserError, match="nothing is left to train on"):
        load(folder / "cat", held_out=folder)


def test_classes_are_found_beside_a_held_out_folder(kind):
    _, make, load = kind
    folder = make("data", [*(f"train/{stem}" for stem in FILES), "val/cat/4", "val/dog/5"])
    assert load(folder, held_out=folder / "val").classes == ["cat", "dog"]


def test_fingerprints_stay_as_stored_runs_have_them(tmp_path):
    def folder(name, files):
        for number, file in enumerate(files):
            (path := tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"P5 1 1 255\n" + bytes([number]))
        return tmp_path / name

    two = ["a/0.pgm", "b/1.pgm"]
    paths = [
        folder("flat", ["10.pgm", "2.pgm", "a-b.pgm", "a/b.pgm"]),
        folder("numbers", [f"top/{n}/0.pgm" for n in range(12)]),
        folder("parts", ["00000/0.pgm", "00001/1.pgm"]),
        label(folder("named", two), {two[0]: 1, two[1]: 0}, class_names=["z", "y"]),
        label(folder("vectors", two), {two[0]: [1, 0.5], two[1]: [0, 2]}),
        label(folder("incomplete", two), {two[0]: 1}),
        folder("foreign", [*two, "dataset.json"]),
        folder("table", [*two, "metadata.csv"]),
    ]
    assert [Pictures(path, (8, 8)).fingerprint() for path in paths] == FINGERPRINTS
