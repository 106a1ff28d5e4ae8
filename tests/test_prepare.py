"""NVlabs' zips, and the CIFAR and MNIST archives."""

import gzip
import io
import json
import os
import pickle
import struct
import tarfile
import zipfile

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image

from clips import Clips
from dataset import Pictures
from errors import UserError

PIXELS = np.random.RandomState(0).randint(0, 256, (10, 3072), np.uint8)
NAMES = list("zyxwvutsrq")


def write_mnist(folder, part="train", labels=(3, 0, 1)):
    path = folder / f"{part}-images-idx3-ubyte.gz"
    path.write_bytes(gzip.compress(struct.pack(">4I", 2051, 3, 28, 28) + PIXELS[:3, :784].tobytes()))
    table = struct.pack(">2I", 2049, len(labels)) + bytes(labels)
    (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(table))
    return path


def python2(batch):
    """Python 2's strings have opcodes of their own, with the layout of those for bytes."""

    class Pickler(pickle._Pickler):
        def save_string(self, value):
            value = value.encode() if isinstance(value, str) else value
            self.write((b"U%c" % len(value) if len(value) < 256 else b"T" + struct.pack("<i", len(value))) + value)

        dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}

    Pickler(file := io.BytesIO(), 2).dump(batch)
    return file.getvalue()


def write_cifar(folder, dumps=python2, **replaced):
    members = {f"data_batch_{n + 1}": {"data": PIXELS[2 * n :][:2], "labels": [n, 9]} for n in range(5)}
    members |= {"test_batch": members["data_batch_1"], "batches.meta": {"label_names": NAMES}} | replaced
    with tarfile.open(path := folder / "cifar-10-python.tar.gz", "w:gz") as tar:
        for name, value in reversed(members.items()):
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(data := dumps(value))
            tar.addfile(member, io.BytesIO(data))
    return path


def stored(path):
    with zipfile.ZipFile(path) as archive:
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
        images = {x: np.asarray(Image.open(archive.open(x))) for x in archive.namelist() if x != "dataset.json"}
        return images, json.loads(archive.read("dataset.json"))


@pytest.mark.parametrize("part", ["train", "t10k"])
def test_mnist_is_one_command_from_a_zip(jobs, run, part):
    path = write_mnist(jobs.cwd, part)
    run("prepare_data", path, "--out out.zip --n_worker 0").ok()
    images, table = stored(jobs.cwd / "out.zip")
    assert table == {"labels": [[f"00000/img0000000{n}.png", label] for n, label in enumerate((3, 0, 1))]}
    assert np.array_equal(images["00000/img00000001.png"], np.pad(PIXELS[1, :784].reshape(28, 28), 2))
    direct, packed = (Pictures(x, (32, 32), 1, labels=True) for x in (path, jobs.cwd / "out.zip"))
    torch.testing.assert_close(list(direct), list(packed))
    assert torch.equal(Clips(path, (32, 32), 1, frames=1)[2].input[:, 0], direct[2][0])


@pytest.mark.parametrize(
    "dumps",
    [python2, lambda x: pickle.dumps(x, 2), lambda x: pickle.dumps({key.encode(): x[key] for key in x})],
    ids=["python 2", "protocol 2", "keys as bytes"],
)
def test_cifar_is_its_training_batches(tmp_path, dumps):
    data = Pictures(write_cifar(tmp_path, dumps), (32, 32), labels=True)
    images, labels = map(torch.stack, zip(*data))
    assert np.array_equal(images.flatten(1), PIXELS) and labels.tolist() == [0, 9, 1, 9, 2, 9, 3, 9, 4, 9]
    assert data.classes == NAMES and data.used_classes() == [0, 1, 2, 3, 4, 9]


def test_bad_archives_are_named_and_run_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def refused(path, words):
        with pytest.raises(UserError, match=words):
            Pictures(path, (8, 8), labels=True)

    refused(write_cifar(tmp_path, data_batch_2=Payload()), r"cifar-10-python.*mkdir")
    assert not (tmp_path / "ran").exists()
    refused(write_cifar(tmp_path, data_batch_2={"data": PIXELS, "labels": [1]}), "for each label")
    tarfile.open(tmp_path / "photos.tgz", "w:gz").close()
    refused(tmp_path / "photos.tgz", r"photos\.tgz.*unpack any other")
    refused(write_mnist(tmp_path, labels=(1, 2)), "2 labels for 3 images")
    for path in (write_cifar(tmp_path), write_mnist(tmp_path)):
        os.truncate(path, 1000)
        refused(path, f"{path.name} is damaged or cut short")
    path.write_bytes(gzip.compress(struct.pack(">4I", 2051, 2**31, 28, 28)))
    refused(path, "MNIST's format")

    path = write_mnist(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte.gz").unlink()
    refused(path, r"train-labels-idx1-ubyte\.gz, which is missing")
    assert "missing" in Pictures(path, (8, 8), labels=None).notes[0]

    with lmdb.open(str(tmp_path / "cat_lmdb")) as db, db.begin(write=True) as write:
        write.put(b"0123456789abcdef" * 2 + b"01234567", b"an image")
    refused(tmp_path / "cat_lmdb", "LSUN")


def test_a_zip_and_a_folder_keep_the_class_names(jobs, run, write_images):
    folder = write_images(names=["cat/1.png", "dog/2.png", "owl/3.png"])
    for flags in ("--out out.zip", "--out out --folder"):
        run("prepare_data", folder, flags, "--limit 2 --n_worker 0").ok()
        data = Pictures(jobs.cwd / flags.split()[1], (16, 16), labels=True)
        torch.testing.assert_close(list(data), list(Pictures(folder, (16, 16), labels=True))[:2])
        assert data.classes == ["cat", "dog", "owl"] and data.name(1) == "00000/img00000001.png"
    run("prepare_data", folder, "--out out.zip").refused("out.zip exists")


def test_nvlabs_ways_to_reach_a_size(jobs, run, write_images):
    write_images(names=["0.png"], size=(6, 6))
    image = Image.open(write_images(names=["1.png"], size=(15, 20)) / "1.png")
    box = Image.Resampling.BOX
    wide = np.pad(image.crop((0, 4, 20, 10)).resize((8, 4), box), [(2, 2), (0, 0), (0, 0)])
    for flags, wanted in {
        "stretch --size 8": image.resize((8, 8), box),
        "square --size 8": image.crop((2, 0, 17, 15)).resize((8, 8), box),
        "wide --size 4x8": wide,
    }.items():
        out = f"{flags.split()[0]}.zip"
        run("prepare_data", "data", f"--out {out} --crop {flags} --resample box --n_worker 0").ok()
        found, table = stored(jobs.cwd / out)
        assert np.array_equal(found["00000/img00000001.png"], wanted) and table == {"labels": None}
        assert len(found) == (1 if wanted is wide else 2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [("", ["1.png", "Give --size"]), ("--size 8,16", ["one size"]), ("--size 64 --crop wide", ["large enough"])],
)
def test_what_a_zip_cannot_hold_is_refused_and_leaves_nothing(jobs, run, write_images, flags, words):
    write_images(names=["0.png"], size=(8, 8))
    write_images(names=["1.png"])
    run("prepare_data", "data", f"--out out.zip --n_worker 0 {flags}").refused(*words)
    assert os.listdir(jobs.cwd) == ["data"]
