import json
import multiprocessing
import os
import shutil
import sys
import zipfile

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image
from support.images import label, names
from support.videos import counting, write

from clips import Clips
from dataset import Pictures
from errors import UnreadableError, UserError
from sources.codes import Codes, code_row
from sources.database import writing
from sources.image_lmdb import row_entries
from sources.loader import Reader, in_workers
from training.batches import Plan, batch_indices

CLASSES = ["cat/1.png", "cat/deep/2.PNG", "dog/1.png"]


def everything(path, size=16, **options):
    return [torch.stack(column) for column in zip(*Pictures(path, (size, size), **options))]


def test_upstreams_datasets(shared):
    folder = shared / "upstream/datasets"
    expected = torch.load(folder / "images_lmdb.expected.pt")
    for size in (16, 32):
        assert torch.equal(everything(folder / "images_lmdb", size)[0], expected[f"images_{size}"])
    expected = torch.load(folder / "images_zip.expected.pt")
    images, labels = everything(folder / "images.zip", 32, labels=True)
    assert torch.equal(images, expected["images"]) and torch.equal(labels, expected["labels"])
    images, labels = everything(folder / "source", 32, labels=True)
    assert torch.equal(images, torch.load(folder / "codes_lmdb.expected.pt")["images"])
    assert torch.equal(labels, expected["labels"])
    with pytest.raises(UserError, match=r"--size 64 .* 16, 32"):
        Pictures(folder / "images_lmdb", (64, 64))


def test_a_folder_and_its_zips_are_the_same_data(write_images, tmp_path):
    folder = write_images(names=[*CLASSES, ".hidden/3.png", "cat/._1.png", "__MACOSX/cat/1.png"])
    (folder / "Thumbs.db").write_text("stray")
    (folder / "dog/loop").symlink_to(folder)
    with zipfile.ZipFile(tmp_path / "windows.zip", "w") as archive:
        for name in reversed(CLASSES):
            archive.writestr(name.replace("/", "\\"), (folder / name).read_bytes())
    plain = Pictures(folder, (16, 16), labels=True)
    assert [plain.name(n) for n in range(len(plain))] == CLASSES and "1 .db" in plain.notes[0]

    (folder / "dog/loop").unlink()
    for path in (shutil.make_archive(tmp_path / "wrapped", "zip", tmp_path, "data"), tmp_path / "windows.zip"):
        data = Pictures(path, (16, 16), labels=True)
        assert data.classes == ["cat", "dog"] and data.fingerprint() == plain.fingerprint()
        assert torch.equal(everything(path)[0], everything(folder)[0])
        assert everything(path, labels=True)[1].tolist() == [0, 0, 1]
    assert Pictures(write_images("other", CLASSES, seed=1), (16, 16)).fingerprint() != plain.fingerprint()


@pytest.mark.parametrize("packing", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zips_damaged_and_locked_members_are_named(write_images, tmp_path, packing):
    names = ["a.png", "b é.png", "c.png", "d.png"]
    folder, path = write_images(names=names), tmp_path / "data.zip"
    with zipfile.ZipFile(path, "w", packing) as archive:
        for name in reversed(names):
            with archive.open(name, "w", force_zip64=True) as member:  # a longer header than the index shows
                member.write((folder / name).read_bytes())
        archive.getinfo("d.png").flag_bits |= 1
        middle = archive.getinfo("c.png").header_offset + 100
    whole = bytearray(path.read_bytes())
    whole[middle] ^= 0xFF
    path.write_bytes(whole)

    data, plain = Pictures(path, (16, 16)), Pictures(folder, (16, 16))
    assert all(torch.equal(data[n][0], plain[n][0]) for n in (0, 1))
    for index, reason in ((2, "c.png"), (3, "d.png .* password")):
        with pytest.raises(UnreadableError, match=reason):
            data[index]


def test_a_zips_index_is_no_object_for_each_file(tmp_path):
    """A forked worker copies every page with a Python object that it reads."""
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for number in range(20_000):
            archive.writestr(f"{number % 500}/{number}.png", b"")
    before = sys.getallocatedblocks()
    data = Pictures(tmp_path / "data.zip", (16, 16), labels=True)
    assert sys.getallocatedblocks() - before < len(data) / 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_label_file_saved_on_windows(write_images, encoding):
    folder = write_images(names=["a/cafe\u0301.png", "b/2.png"])
    text = json.dumps({"labels": [["b\\2.png", 0], ["a\\café.png", 2]]}, indent=2, ensure_ascii=False)
    (folder / "dataset.json").write_text(text, encoding=encoding, newline="\r\n")
    assert everything(folder, labels=True)[1].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("values", "labels", "classes"),
    [
        (["owl", "bat"], [1, 0], ["bat", "owl"]),
        (["1", "0"], [1, 0], ["0", "1"]),
        ([[0.5, 1], [1, 0]], [[0.5, 1], [1, 0]], ["0", "1"]),
    ],
)
def test_kinds_of_label(write_images, values, labels, classes):
    folder = write_images(names=2)
    (folder / "dataset.json").write_text(json.dumps({"labels": list(zip(["0.png", "1.png"], values))}))
    assert everything(folder, labels=True)[1].tolist() == labels
    assert Pictures(folder, (8, 8), labels=True).classes == classes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"labels": [\n["0.png", 0],\n["1.png", 1],]}', r"dataset\.json: .* line 3"),
        ('{"labels": [["0.png", 0]]}', r"no label for 1\.png"),
        ('{"labels": [["0.png", 0], ["1.png", -1]]}', r"1\.png"),
        ('{"labels": [["0.png", 0], ["1.png", [1, 2]]]}', "a vector of 2"),
        ('{"labels": [["0.png", 0], ["0.png", 1]]}', "two different labels"),
        ('[["0.png", 0]]', 'no list under "labels"'),
        ('{"labels": null}', "has no labels"),
    ],
)
def test_bad_label_files(write_images, text, message):
    folder = write_images(names=2)
    (folder / "dataset.json").write_text(text)
    with pytest.raises(UserError, match=message):
        Pictures(folder, (8, 8), labels=True)


def test_labels_that_are_not_needed_only_get_a_notice(write_images):
    folder = write_images(names=CLASSES)
    assert "unused" in Pictures(folder, (8, 8)).notes[0]
    (folder / "dataset.json").write_text('{"labels": [["cat/1.png", 0], ["cat/deep/2.PNG", 0]]}')
    assert "dog/1.png" in Pictures(folder, (8, 8)).notes[0]


@pytest.mark.parametrize("by", ["folders", "table", "macOS zip"])
@pytest.mark.parametrize("other", ["cafe\u0301", "Café", "café ", " café", "\uff43afé"])
def test_class_names_that_look_alike(write_images, tmp_path, by, other):
    path = write_images(names=["café/0.png", f"{other}/1.png", "tea/2.png"] if by != "table" else 3)
    if by == "table":
        label(path, {"0.png": "café", "1.png": other, "2.png": "tea"})
    if by == "macOS zip":
        with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
            for file in path.glob("*/*"):
                archive.write(file, file.relative_to(path))
        whole = (path := tmp_path / "data.zip").read_bytes()
        path.write_bytes(whole.replace(b"\x14\x00\x00\x08", b"\x14\x00\x00\x00"))  # no flag for UTF-8
    for data in (Pictures(path, (8, 8), labels=True), Clips(path, (8, 8), frames=1, labels=True)):
        if other == "cafe\u0301":
            assert (data.classes, data.notes, data.label(1)) == (["café", "tea"], [], 0)
        else:
            assert len(data.classes) == 3 and repr(other) in data.notes[0] and "'café'" in data.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        *(b"", b"[1, 2]", b'{"name": "x"}', b'{"labels": {"background": 0}}', b'{"labels": ["cat", "dog"]}'),
        *(b'{"a": 1}\n{"a": 2}', b"\xff\xfe\x00", b"\x89\xab", pytest.param(b"[" * 10**5, id="deep")),
    ],
)
def test_an_unrelated_dataset_json_stops_only_a_run_that_needs_labels(write_images, text):
    before = Pictures(folder := write_images(names=CLASSES), (8, 8)).fingerprint()
    (folder / "dataset.json").write_bytes(text)
    data = Pictures(folder, (8, 8))
    assert len(data) == 3 and "dataset.json" in data.notes[0] and data.fingerprint() == before
    assert Pictures(folder, (8, 8), labels=None).classes == ["cat", "dog"]
    assert Clips(folder, (8, 8), frames=1, labels=True).classes == ["cat", "dog"]
    with pytest.raises(UserError, match=r"dataset\.json"):
        Pictures(folder, (8, 8), labels=True)


@pytest.mark.parametrize("rows", ['["0.png", 0],', '["0.png", -1]', f'["0.png", [{10**400}]]'], ids=range(3))
def test_a_table_with_a_mistake_is_not_dropped_where_labels_are_kept(write_images, rows):
    ((folder := write_images(names=1)) / "dataset.json").write_text(f'{{"labels": [{rows}]}}')
    assert "Labels are unused" in Pictures(folder, (8, 8)).notes[0]
    with pytest.raises(UserError, match=r"dataset\.json"):
        Pictures(folder, (8, 8), labels=None)


@pytest.mark.parametrize("kind", [Pictures, lambda *given, **more: Clips(*given, frames=1, **more)])
def test_the_classes_and_vectors_that_the_data_has(write_images, kind):
    folder = label(write_images(names=3), {"0.png": 99_999, "1.png": 0, "2.png": 0})
    data = kind(folder, (8, 8), labels=True)
    found = data.used_classes(), len(data.classes), data.classes[-1], data.label_vectors(2)
    assert found == ([0, 99_999], 10**5, "99999", [])
    assert kind(folder, (8, 8)).used_classes() == []

    data = kind(label(folder, {f"{n}.png": [n, 0.5] for n in range(3)}), (8, 8), labels=True)
    assert (data.used_classes(), data.label_vectors(2)) == ([], [[0, 0.5], [1, 0.5]])
    data = kind(label(folder, {"0.png": 2, "1.png": 0, "2.png": 0}, class_names=list("zyxw")), (8, 8), labels=True)
    assert (data.classes, data.used_classes()) == (list("zyxw"), [0, 2])


def test_a_warning_when_most_images_are_enlarged(write_images):
    folder = write_images(names=["a.png", "b.png"], size=(16, 32))
    write_images(names=["c.png"], size=(64, 64))
    (folder / "d.png").write_bytes(b"no")
    assert Pictures(folder, (16, 32)).enlarged() is None and Pictures(folder, (32, 32), crop="pad").enlarged() is None
    data = Pictures(folder, (32, 32))
    assert data.size == (32, 32) and "--size 32," in data.enlarged() and data.enlarged().endswith("16x32")
    assert Pictures("demo", (32, 32)).enlarged() is None

    (exif := Image.Exif())[274] = 6
    for name in ("turned.jpg", "turned.png", "turned.tif", "turned.webp"):
        Image.new("RGB", (32, 16)).save(folder / name, exif=exif)
        assert Pictures(folder / name, (32, 16)).enlarged() is None and Pictures(folder / name, (16, 32)).enlarged()


def test_a_zip_with_one_name_twice(write_images, tmp_path):
    folder = write_images(names=2)
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive, pytest.warns(UserWarning, match="Duplicate"):
        for name in ("0.png", "1.png"):
            archive.write(folder / name, "a.png")
    for data in (Pictures(tmp_path / "data.zip", (8, 8)), Clips(tmp_path / "data.zip", (8, 8), frames=1)):
        assert len(data) == 1 and "one name (a.png)" in data.notes[0]


def test_each_folder_is_read_once_and_by_its_own_name(write_images, tmp_path):
    files = [f"{n:02d}/a.png" for n in range(12)]
    folder, outside = write_images(names=files), write_images("outside", ["b.png"])
    for source in range(12):
        for target in range(12):
            (folder / f"{source:02d}/to{target}").symlink_to(folder / f"{target:02d}")
    for name in ("x", "y"):
        (folder / name).symlink_to(outside)
    (folder / "knot").symlink_to("knot")
    for data in (Pictures(folder, (8, 8)), Clips(folder, (8, 8), frames=1)):
        assert names(data) == [*files, "x/b.png"] and "read already" in data.notes[1]


@pytest.mark.parametrize("name", ["data", "data.zip", "data.png", "data.mp4"])
def test_data_that_is_a_link_to_itself(tmp_path, name):
    (tmp_path / name).symlink_to(name)
    for kind in (Pictures, Clips):
        with pytest.raises(UserError, match=f"{name} is a link"):
            kind(tmp_path / name, (8, 8))


def test_prepare_data_keeps_order_pixels_and_labels_under_a_limit_on_file_size(jobs, write_images):
    folder = write_images(names=[f"{'ab'[n % 2]}/{n}.png" for n in range(8)], size=(256, 256))
    (folder / "a/3broken.jpg").write_bytes(b"no")
    limit = "    __import__('resource').setrlimit(1, (10**8, 10**8))  # RLIMIT_FSIZE\n    main()"
    script = jobs.edited("prepare_data.py", ("    main()", limit))
    assert "3broken.jpg" in jobs.run(script, folder, "--out db --size 256,16x24,8").ok().text
    (folder / "a/3broken.jpg").unlink()

    with lmdb.open(str(jobs.cwd / "db"), readonly=True, lock=False) as db, db.begin() as read:
        assert read.get(b"length") == b"8" and read.get(b"8-00007").startswith(b"\x89PNG")
    for size in (256, 8):
        stored, wanted = (everything(path, size, labels=True, resample="lanczos") for path in (jobs.cwd / "db", folder))
        assert all(map(torch.equal, stored, wanted))
    data = Pictures(jobs.cwd / "db", (16, 24), labels=True)
    assert (data.classes, data.name(7), data[0][0].shape) == (["a", "b"], "b/7.png", (3, 16, 24))


def test_broken_lmdbs(tmp_path):
    for name in ("incomplete", "short", "codes"):
        with lmdb.open(str(tmp_path / name)) as db, db.begin(write=True) as write:
            write.put(b"0" if name == "codes" else b"8-00000", bytes(50000))
            write.put(b"other" if name == "incomplete" else b"length", b"1")
    os.truncate(tmp_path / "short/data.mdb", 16384)
    (tmp_path / "junk").mkdir()
    (tmp_path / "junk/data.mdb").write_bytes(b"junk" * 4096)
    messages = {"incomplete": "incomplete.*prepare_data", "short": "cut short", "codes": "no images", "junk": "LMDB"}
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            Pictures(tmp_path / name, (8, 8))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_same_images_clips_and_codes_as_none(tmp_path, write_images, method):
    folder = write_images(names=CLASSES, size=(20, 30))
    with writing(tmp_path / "db", "", {"classes": ["a"]}) as writer:
        for index, name in enumerate(CLASSES):
            writer.add_row(row_entries(index, {(16, 16): (folder / name).read_bytes()}, name, 0))
    (folder / "cat/broken.png").write_bytes(b"no")
    paths = [folder, shutil.make_archive(tmp_path / "data", "zip", folder), tmp_path / "db", "demo"]
    parts = [Pictures(path, (16, 16), crop="random", mirror=True, labels=True) for path in paths]
    images = torch.utils.data.ConcatDataset([torch.utils.data.Subset(part, range(3)) for part in parts])

    (tmp_path / "videos").mkdir()
    for name in ("a.mp4", "b.gif", "c"):
        write(tmp_path / "videos" / name, counting(8))
    paths = [tmp_path / "videos", shutil.make_archive(tmp_path / "videos", "zip", tmp_path / "videos")]
    clips = torch.utils.data.ConcatDataset(Clips(x, (8, 12), frames=3, shift=True, crop="random") for x in paths)
    with writing(tmp_path / "codes", "", {"grids": {"top": [2, 2]}, "n_embed": 64, "classes": ["a", "b"]}) as writer:
        for index in range(len(clips)):
            writer.add_row(code_row(index, "", index % 2, top=index + np.arange(4).reshape(2, 2)))
    data = torch.utils.data.StackDataset(images, clips, Codes(tmp_path / "codes", labels=True))
    failures = [failure for *_, failures in same_batches(data, method) for failure in failures]
    assert failures and all("broken.png" in failure for failure in failures)


def same_batches(data, method):
    def batches(workers):
        with in_workers(
            Reader(data, replace=True), batch_indices(len(data), 0, 0, 6, Plan(8, 4, 1), 0), workers
        ) as loader:
            return list(loader)

    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    try:
        alone, helped = batches(0), batches(2 if method == "fork" else 1)
    finally:
        multiprocessing.set_start_method(before, force=True)
    torch.testing.assert_close([batch for batch, *_ in alone], [batch for batch, *_ in helped], rtol=0, atol=0)
    assert len(alone) == 12
    return helped
