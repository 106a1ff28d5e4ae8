"""Shards, parquet, arrays and metadata files as DATA, with their labels, captions and splits."""

import json
import os
import pickle
import shutil
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
import torch
from support.containers import (
    CAPTIONS,
    HUGGING_FACE,
    LABELS,
    PIXELS,
    PNGS,
    captions_of,
    container,
    labels_of,
    load,
    parquet,
    pixels_of,
    refused,
    save,
    shard,
    shards,
    tar_bytes,
)
from support.images import label, names
from support.jobs import assert_same_bits, log_rows
from support.videos import ClipTensors, counting, write

from dataset import Pictures, default_size
from errors import UnreadableError, UserError
from sources import archives as shard_reader
from sources.passes import check_readable
from training.logger import Means


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / ".cache"))


@pytest.mark.parametrize(
    "kind",
    [
        *("folder", "zip", "tar", "parquet", "savez", "savez_compressed"),
        *("shards", "shards/*.tar", "shards/train-{000000..000001}.tar", "shards/train-00000{1,0}.tar"),
    ],
)
def test_every_container_gives_the_same_samples(kind):
    path = container(kind)
    for data in (load(path), pickle.loads(pickle.dumps(load(path)))):  # from the cache, and as a spawned worker
        assert np.array_equal(pixels_of(data), PIXELS) and labels_of(data) == LABELS
        assert captions_of(data) == ([""] * 8 if "savez" in kind else CAPTIONS)
        assert data.classes == (["red", "blue"] if kind == "parquet" else ["0", "1"])
        assert data.difference(load(path).listing()) is None and data.signature().startswith("8 samples")
    frames = ClipTensors(path, (16, 16), frames=1, labels=True)
    assert torch.equal(frames[5][:, 0], data[5][0]) and labels_of(frames) == LABELS


def test_training_gives_the_same_bits_from_shards_on_two_ranks_and_parquet_with_a_resume(jobs):
    flags = "--size 16 --channel 8 --batch 4 --micro_batch 2 --deterministic --mirror --workers 1"
    jobs.run("train_vqvae.py", container("shards/*.tar"), flags, "--iter 3 --out a", ranks=2).ok()
    for steps in (1, 3):
        jobs.run("train_vqvae.py", "repo" if steps > 1 else container("parquet"), flags, f"--iter {steps} --out b").ok()
    assert_same_bits(*(torch.load(f"{run}/checkpoint/000003.pt")["state"] for run in "ab"))


def test_the_fields_own_files(shared):
    for name in ("shards", "parquet", "array.npz", "metadata"):
        data = load(shared / "cases" / name)
        assert pixels_of(data)[:, 0, 0].argmax(1).tolist() == [0, 2] * 4
        said = [data.classes[x] for x in labels_of(data)]
        assert said == (["red", "blue"] if name in ("parquet", "metadata") else ["0", "1"]) * 4
        assert ("blue" in data.caption(1)) == (name in ("shards", "metadata"))


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_of_tars_is_the_same_data_as_its_folders(format):
    long = "é" * 40 + "/" + "x" * 60 + ".png"
    inner = {"n02": {"b.JPEG": PNGS[0], "./a.png": PNGS[1], "._a.png": "junk"}, "n01": {long: PNGS[2]}}
    save({"all.tar": tar_bytes({f"{x}.tar": tar_bytes(files, format) for x, files in inner.items()}, format)}, ".")
    data, plain = load("all.tar"), load(save({f"{x}/{k}": v for x in inner for k, v in inner[x].items()}))
    assert (names(data), data.classes, labels_of(data)) == (names(plain), ["n01", "n02"], [0, 1, 1])
    assert data.signature() == plain.signature() and np.array_equal(pixels_of(data), PIXELS[[2, 1, 0]])


def test_a_movie_in_a_shard_is_read_by_seeking(tmp_path):
    movie = write(tmp_path / "a.mp4", counting(12))
    files = {"0.txt": "x", "0.mp4": movie.read_bytes(), "0.cls": "3"}
    inside = ClipTensors(save({"0.tar": tar_bytes(files), "1.tar": tar_bytes(files)}), (8, 8), frames=4, labels=True)
    assert len(inside) == 6 and inside.label(5) == 3 and torch.equal(inside[5], ClipTensors(movie, (8, 8), frames=4)[2])


def test_a_shard_is_indexed_once_and_again_when_it_changes(monkeypatch):
    indexed, index = [], shard_reader._index
    monkeypatch.setattr(shard_reader, "_index", lambda path: indexed.append(path) or index(path))
    assert len(load(shards())) == len(load("shards")) == 8 and len(indexed) == 2
    save({"train-000001.tar": shard([7])}, "shards")
    assert labels_of(load("shards")) == [0, 1, 0, 1, 1] and len(indexed) == 3
    monkeypatch.setenv("LOCKSTEP_CACHE", "shards/train-000001.tar")  # it cannot be written
    assert len(load("shards")) == 5
    with pytest.raises(UserError, match="LOCKSTEP_CACHE"):
        load(container("parquet"))[0]


@pytest.mark.parametrize("damage", ["in a file", "between files", "header", "zeros", "joined", "empty", "not a tar"])
def test_a_damaged_shard_is_named(damage):
    whole = shard(range(4, 8))
    broken = {
        "in a file": whole[:1000],
        "between files": whole[:1536],
        "header": whole[:1540] + b"x" + whole[1541:],
        "zeros": whole[:1536] + bytes(2**21),
        "joined": whole + whole,
        "empty": b"",
        "not a tar": b"<html>" * 1000,
    }
    save({"train-000001.tar": broken[damage]}, shards())
    refused(r"train-000001\.tar: it is damaged or cut short\. Copy it again", "shards")


def test_other_faults_of_shards(monkeypatch):
    refused(r"train-000002\.tar does not exist", shards() + "/train-{000000..000002}.tar")
    refused(r"\*\.tgz does not exist", "shards/*.tgz")
    refused("100,000", "shards/{0..99999999999999999999}.tar")
    refused(r"\.tar\.gz.*gunzip", save({"a.tar.gz": b"", "b.tar.gz": b""}, "packed"))
    refused(r"train-000000\.tar/0001\.json in shards", shards(json=["{}", "{", *["{}"] * 6]))
    refused(r"0002\.png has no label \(1 of 8", shards(cls=[*"01", "", *"10101"]))
    with tarfile.open("link.tar", "w") as archive:
        (member := tarfile.TarInfo("a.png")).type, member.linkname = tarfile.SYMTYPE, "b.png"
        archive.addfile(member)
    refused(r"a\.png is a link", "link.tar")
    monkeypatch.setattr(shard_reader, "_MAX_MEMBERS", 5)
    refused("limit of 5 files", shards())


def test_a_column_that_is_ambiguous_is_chosen_with_a_flag():
    rows = [
        json.dumps({"label": x, "category": "ab"[n // 4], "text": "t", "caption": "c"}) for n, x in enumerate(LABELS)
    ]
    refused("--label_column label", path := shards(json=rows))
    refused("--caption_column text", path, label_column="label")
    data = load(path, label_column="category", caption_column="caption")
    assert (data.classes, labels_of(data), data.caption(7)) == (["a", "b"], [0] * 4 + [1] * 4, "c")
    assert data.fingerprint() != load(path, label_column="label").fingerprint()
    assert len(load(path, labels=False)) == 8 and not load(path, None, label_column="none").classes
    refused("--label_column kind: shards has no such column. It has: label, category", path, label_column="kind")
    assert labels_of(load(shards(json=rows, cls="11110000"))) == [1] * 4 + [0] * 4

    refused("--image_column", shards(**{"mask.png": PNGS[::-1], "cls": "01010101"}))
    for column, wanted in (("png", PIXELS), ("mask.png", PIXELS[::-1])):
        data = load("shards", image_column=column)
        assert np.array_equal(pixels_of(data), wanted) and labels_of(data) == LABELS

    features = {"label": HUGGING_FACE["label"], "coarse": HUGGING_FACE["label"]}
    path = save({"a.parquet": parquet(features=features, coarse=[1] * 8, edges=PNGS[::-1])}, "repo")
    refused("--image_column image", path)
    refused("--label_column label", path, image_column="edges")
    data = load(path, image_column="edges", label_column="coarse")
    assert np.array_equal(pixels_of(data), PIXELS[::-1]) and labels_of(data) == [1] * 8


def test_faults_of_parquet(monkeypatch):
    def one(data):
        return save({"a.parquet": data}, "repo")

    refused(r"a\.parquet is damaged or cut short.*Copy it again", one(parquet()[:-20]))
    refused("no column of images; its columns are label, text", one(parquet(image=None)))
    refused("has no labels", one(parquet(label=[-1] * 8)))
    refused("000002 has no label", one(parquet(label=[0, 1, None, 1, 0, 1, 0, 1])))
    refused(
        r"b\.parquet lacks the column label", save({"a.parquet": parquet(), "b.parquet": parquet(label=None)}, "two")
    )
    data = load(one(parquet(image=[{"bytes": x, "path": "x.png"} for x in [b"junk", None, *PNGS[2:]]])))
    for row, reason in enumerate(["known format", "holds no image"]):
        with pytest.raises(UnreadableError, match=f"a.parquet/00000{row} in repo: .*{reason}"):
            data[row]
    damaged = bytearray(parquet())
    damaged[300] ^= 1
    with pytest.raises(UserError, match=r"a\.parquet is damaged"):
        load(one(damaged))[0]
    monkeypatch.setattr("sources.arrow._MAX_GROUP_BYTES", 100)
    refused("row group over the limit", one(parquet()))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    refused(r"a\.parquet needs .* pip install pyarrow", "repo")


def test_layouts_and_types_of_arrays():
    for array in (PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255, PIXELS.astype(">u2") * 257):
        np.save("a.npy", array)
        assert np.array_equal(pixels_of(load("a.npy", False)), PIXELS)
    np.save("a.npy", PIXELS / 127.5 - 1)
    assert np.array_equal(pixels_of(load("a.npy", False, range=(-1, 1))), PIXELS)
    with pytest.raises(UnreadableError, match="--range"):
        load("a.npy", False)[0]
    for channels, array in ((1, PIXELS[..., 0]), (4, PIXELS[..., [0, 1, 2, 0]])):
        np.save("a.npy", array)
        assert np.array_equal(pixels_of(Pictures("a.npy", (16, 16), channels)).squeeze(), array)
    np.savez("a.npz", x_train=PIXELS, x_test=PIXELS[:2], y_train=np.array(LABELS)[:, None])
    refused("--image_column", "a.npz")
    assert labels_of(load("a.npz", image_column="x_train", label_column="y_train")) == LABELS
    refused("y_train is not one value for each image", "a.npz", image_column="x_test", label_column="y_train")


def test_faults_of_arrays_are_named_and_run_nothing():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    for array, words in [(PIXELS[0], "shape"), (PIXELS[None], "shape"), (np.asfortranarray(PIXELS), "C order")]:
        np.save("a.npy", array)
        refused(rf"a\.npy.*{words}", "a.npy")
    np.savez("a.npz", PIXELS, np.array([Payload()] * 8))
    refused(r"a\.npz", "a.npz")
    np.savez("a.npz", mu=np.zeros(3), sigma=np.eye(3))
    refused(r"none of its arrays \(mu, sigma\)", "a.npz")
    np.save("a.npy", PIXELS)
    for path in ("a.npy", "a.npz"):
        os.truncate(path, 300)
        refused(f"{path}.* cut short", path)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("write_array", [np.savez, np.savez_compressed])
def test_an_array_is_never_held_whole(write_array):
    write_array("a.npz", np.zeros((2000, 64, 64, 3), np.uint8))
    load(container("folder")), load("a.npz", False).fingerprint()  # the imports
    shutil.rmtree(".cache", ignore_errors=True)
    tracemalloc.start()
    load("a.npz", False)[1999]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


CSV = 'file_name,label,text\n0.png,7,"a, b; é"\n1.png,3,\n'


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        'sep=;\r\nMy photos;;\r\n;;\r\nFile Name; label ;text\r\n;;\r\n.\\1.png;3.0\r\n0.png ;7;"a, b; é";\r\n;;\r\n',
        "label\tfile_name\ttext\n7\t0.png\ta, b; é\n3\t1.png\t\n".encode("utf-16"),
    ],
)
def test_metadata_as_spreadsheets_save_it(text):
    data = load(save({"0.png": PNGS[0], "1.png": PNGS[1], "metadata.csv": text}))
    assert (labels_of(data), captions_of(data), data.notes) == ([7, 3], ["a, b; é", ""], [])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("csv", "name,label\n0,a", "no column named file_name"),
        ("csv", "file_name,label\n0.png,a\n1.png,a,b", "line 3 has too many cells"),
        ("csv", "file_name,label\n0.png,a\n0.png,b", "line 3 of .* is a second label"),
        ("csv", 'file_name,text\n0.png,"open\n1.png,b', "line 2 has a misplaced quote"),
        ("csv", CSV.encode("cp1252"), "save it as UTF-8"),
        ("csv", "file_name,label\n0.png,a", r"1\.png has no label"),
        ("csv", "file_name,label\n0.png,0.5\n1.png,1", r"0\.png has the label 0\.5"),
        ("jsonl", '{"file_name": "0.png"}\n\n{"file_name": ', "line 3 is not JSON"),
        ("jsonl", '{"file_name": "0.png"}\n[1]', "line 2 has no file_name"),
    ],
)
def test_a_fault_in_metadata_is_named(name, text, words):
    refused(words, path := save({"0.png": PNGS[0], "1.png": PNGS[1], f"metadata.{name}": text}))
    if "label" in words or "second" in words or "no column" in words:  # the rest could hide a split or a mask
        assert len(load(path, labels=False)) == 2


def test_metadata_in_each_shard_folder():
    table = "file_name,label,text\n0.png,{0},a {0}"
    files = {f"part-{n}/metadata.csv": table.format(x) for n, x in enumerate(["red", "blue"])}
    data = load(save(files | {f"part-{n}/0.png": PNGS[n] for n in (0, 1)}))
    assert (data.classes, labels_of(data), captions_of(data)) == (["blue", "red"], [1, 0], ["a red", "a blue"])


def one_split(path, split="train"):
    refused("several splits.*--split NAME.*--all_splits", path, labels=False)
    refused("has no split `trian`", path, split="trian")
    return load(path, split=split)


@pytest.mark.parametrize("packing", [None, "zip", "tar"])
@pytest.mark.parametrize("layout", ["{split}/{name}", "top/seg_{split}/{name}", "{name}/{split}2017"])
def test_splits_are_refused_with_a_command_that_works(packing, layout):
    places = [layout.format(split=split, name=name) for split in ("train", "val") for name in ("cat", "dog")]
    path = save({f"{place}/0.png": x for place, x in zip(places, PNGS)})
    path = shutil.make_archive("all", packing, path) if packing else path
    data, train = one_split(path), f"{path}/{layout.format(split='train', name='*').removesuffix('/*')}"
    assert len(load(train)) == 2 and np.array_equal(pixels_of(one_split(path, "val")), PIXELS[2:4])
    assert data.classes == ["cat", "dog"] and np.array_equal(pixels_of(data), PIXELS[:2])
    assert np.array_equal(pixels_of(load(path, held_out=train.replace("train", "val"))), PIXELS[:2])
    both = load(path, all_splits=True)
    assert len(both) == 4 and both.classes == ["cat", "dog"]


def test_splits_of_shards_parquet_and_metadata():
    save({"validation-000000.tar": shard([0])}, shards())
    save({"data/test-0.parquet": parquet()}, container("parquet"))
    for path in ("shards", "repo"):
        assert np.array_equal(pixels_of(one_split(path)), PIXELS)
    assert len(load("shards/train*", held_out="shards/train-000001.tar")) == 4
    assert len(load("repo", held_out="repo/data/test-*")) == 8
    table = "file_name,label\ntrain/0.png,a\ntrain/1.png,b\ntest/0.png,c"
    save({"train/0.png": PNGS[0], "train/1.png": PNGS[1], "test/0.png": PNGS[2], "metadata.csv": table})
    assert one_split("data").classes == ["a", "b"]


@pytest.mark.parametrize("folders", [("00000", "01000"), ("shard_0", "shard_1"), ("part-1", "part-10")])
def test_shards_are_not_classes_unless_the_user_says_so(folders):
    refused("--label_column folder", path := save({f"{x}/0.png": PNGS[0] for x in folders}))
    assert not load(path, None).classes and load(path, label_column="folder").classes == list(folders)
    assert load(save({f"{x}/{y}/0.png": PNGS[0] for x in folders for y in "ab"}, "deep")).classes == ["a", "b"]
    refused("has no labels", path := save({f"{x}.tar": tar_bytes({"0.png": PNGS[0]}) for x in "ab"}, "tars"))
    assert load(path, label_column="folder").classes == ["a", "b"]


@pytest.mark.parametrize("folders", [("0", "1"), ("1990", "2000"), ("bullet_train", "cat", "dog", "test_tube")])
def test_folders_that_are_classes(folders):
    assert load(save({f"{x}/0.png": PNGS[0] for x in folders})).classes == list(folders)


def test_a_preview_beside_large_shards_is_not_taken_for_the_data():
    save({"preview.png": PNGS[0], "a.tar": tar_bytes({"0.png": PNGS[0]})})
    assert names(load("data", False)) == ["preview.png"]
    save({"a.tar": tar_bytes({"0.png": PNGS[0], "x.bin": bytes(2**22)})})
    assert names(load(refused("holds both", "data").split("'")[1], False)) == ["0.png"]


def test_frames_give_their_labels_to_their_video(tmp_path):
    files = {f"v{video}/{n}.png": PNGS[n] for video in range(4) for n in range(2)}
    rows = {name: int(name[1]) % 2 for name in files}
    label(tmp_path / save(files), rows)
    assert labels_of(ClipTensors("data", (8, 8), frames=2, labels=True)) == [0, 1, 0, 1]
    label(tmp_path / "data", rows | {"v1/0.png": 0})
    with pytest.raises(UserError, match="frames of v1 have different labels"):
        ClipTensors("data", (8, 8), frames=2, labels=True)


def test_a_class_with_no_readable_file_is_refused():
    files = {"ant/0.png": b"", "ant/1.png": PNGS[0], "cat/0.png": PNGS[0][:200], "dog/0.png": b"junk"}
    with pytest.raises(UserError, match=r"classes can be read: cat, dog\.[\s\S]*cat/0\.png"):
        load(save(files)).used_classes()
    assert load(save({"cat/1.png": PNGS[0], "dog/1.png": PNGS[0]})).used_classes() == [0, 1, 2]


def test_the_default_size_never_enlarges(write_images):
    for size, wanted in [((32, 32), 32), ((48, 300), 32), ((256, 300), 256), ((600, 600), 256)]:
        assert default_size(str(write_images(str(size), 2, size))) == (wanted, wanted)
    assert default_size(shards()) == (16, 16) and default_size("demo", 64) == (64, 64)
    assert default_size(os.path.join(os.path.dirname(__file__), "formats/pictures")) == (8, 8)


@pytest.mark.parametrize("packing", [None, "zip", "tar"])
def test_the_signature_covers_the_size_of_every_file(packing):
    def opened(folder, changed):
        path = save({f"{n:02d}.png": PNGS[0] for n in range(40)} | changed, folder)
        return load(shutil.make_archive(path, packing, path) if packing else path, False)

    first, copy, other = opened("a", {}), opened("b", {"notes.md": "x"}), opened("c", {"01.png": PNGS[0] + b" "})
    assert first.signature() == copy.signature() != other.signature() and first.fingerprint() == other.fingerprint()


def test_a_trainer_takes_its_size_from_the_data_and_one_split_of_it(jobs):
    places = [f"{split}/{name}/0.png" for split in ("train", "val") for name in ("cat", "dog")]
    shutil.make_archive("pets", "zip", save(dict(zip(places, PNGS))))
    jobs.run("train_gan.py", "pets.zip", "--cond").refused("several splits", "--split")
    text = jobs.run("train_gan.py", "pets.zip/train", "--cond --val pets.zip/val --features none --dry_run").ok().text
    assert "2 samples at 16 px in 2 classes (cat, dog)" in text and "runs/gan-pets-train" in text
    assert "enlarged" not in text
    flags = "--cond --split train --val_split val --features none --dry_run"
    assert "in 2 classes (cat, dog), and 2 held out" in jobs.run("train_gan.py", "pets.zip", flags).ok().text


def test_the_range_is_asked_for_and_then_stored_with_the_run(jobs):
    np.save("deep.npy", PIXELS.astype(np.int16) * 10 - 1000)
    flags = "--channel 8 --batch 2 --workers 0 --out run"
    jobs.run("train_vqvae.py", "deep.npy", flags).refused("from -1000 to 1550", "--range")
    jobs.run("train_vqvae.py", "deep.npy", flags, "--iter 1 --range -1000,1550").ok()
    jobs.run("train_vqvae.py", "deep.npy", flags, "--iter 2").ok()
    file = torch.load("run/checkpoint/000002.pt")
    assert tuple(file["flags"]["range"]) == (-1000, 1550) and tuple(file["architecture"]["size"]) == (16, 16)


def test_a_few_unreadable_files_are_counted_and_more_are_refused(jobs):
    path = save({f"{n:03d}.png": b"" if n < 5 else PNGS[0] for n in range(100)})
    jobs.run("train_vqvae.py", path, "--channel 8 --batch 50 --iter 2 --workers 0 --out run").ok()
    assert log_rows(jobs.cwd / "run")[-1]["unreadable"] == 5
    with pytest.raises(UserError, match=r"over 5% of the data is unreadable[\s\S]*is empty"):
        check_readable(load(save({f"{n:03d}.png": b"" for n in range(20)}), False))
    means = Means({}, samples=100)
    means.failures += [f"cannot read {n}" for n in range(6)]
    with pytest.raises(UserError, match="over 5%"):
        means.gather()


def test_a_video_run_stores_the_rate_of_its_data(jobs, shared):
    flags = "--size 8 --frames 5 --channel 8 --batch 1 --gan_weight 0 --iter 1 --workers 0 --out run"
    assert "15 frames a second" in jobs.run("train_magvit.py", shared / "cases/rates", flags).ok().text
    assert torch.load("run/checkpoint/000001.pt")["flags"]["fps"] == 15
