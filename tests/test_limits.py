"""What is past a stated limit is refused by name, under a cap on memory and time."""

import gzip
import io
import pickle
import shutil
import struct
import sys
import zipfile
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from support.jobs import ROOT
from support.videos import ClipTensors

from dataset import Pictures
from errors import UnreadableError, UserError
from model import load
from model.tokenizer import tokenizer_id
from sources.codes import code_row
from sources.database import writing
from video import save_video

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")

MAGVIT, GAN = ROOT / "tests/formats/magvit.pt", ROOT / "tests/formats/gan/checkpoint/000002.pt"
CAPPED = """
    import resource, runpy, sys, av, psutil
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**29,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    sys.argv.pop(0)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def capped(jobs, *arguments):
    return jobs.run(jobs.script(CAPPED), *arguments)


def sparse(path, start=b""):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(3 * 2**30)


def test_an_image_with_too_many_pixels_or_bytes(jobs):
    (jobs.cwd / "data").mkdir()
    Image.new("1", (10000, 10000)).save(jobs.cwd / "data/wide.png")
    sparse(jobs.cwd / "data/slide.tif", b"II*\0")
    text = capped(jobs, "train_vqvae", "data", "--size 16 --out out").refused("unreadable").text
    assert "wide.png in data: larger than Pillow's limit" in text and "slide.tif in data: it has 3.0 GiB" in text


@pytest.mark.parametrize("sides", [(80_000_000, 1), (1, 80_000_000)])
def test_an_image_with_too_long_a_side(tmp_path, sides):
    Image.new("RGBA", (1, 1)).save(path := tmp_path / "strip.png")
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">2I", *sides)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)
    for data in (Pictures(path, (8, 8)), ClipTensors(path, (8, 8), frames=1)):
        with pytest.raises(UnreadableError, match=r"strip\.png.* 1,000,000 a side"):
            data[0]


@pytest.mark.parametrize("name", ["1.png", "1.gif", "1.webp"])
def test_a_frame_with_too_many_bytes(write_images, name):
    sparse((folder := write_images(names=["0.png", "2.png"])) / name)
    try:
        data = ClipTensors(folder, (8, 8), frames=2)
        said = data.notes[0] if data.notes else data[0]
    except UnreadableError as error:
        said = str(error)
    assert name in said and "3.0 GiB, and the limit is 1" in said


def test_a_huge_dataset_json(write_images):
    with open((folder := write_images()) / "dataset.json", "wb") as file:
        file.truncate(180 * 10**6)
    assert "the limit is 128 MiB" in Pictures(folder, (8, 8)).notes[0]
    with pytest.raises(UserError, match=r"dataset\.json: it has 172 MiB, and the limit is 128 MiB"):
        Pictures(folder, (8, 8), labels=True)


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "cifar-10-python.tar.gz"])
def test_an_archive_that_unpacks_to_too_much(jobs, name):
    (jobs.cwd / name).write_bytes(gzip.compress(bytes(2**24)) * 256)
    capped(jobs, "prepare_data", name, "--out out.zip").refused(name, "256 MiB")


def test_a_zips_member_is_measured_before_it_is_unpacked(jobs):
    with zipfile.ZipFile(jobs.cwd / "data.zip", "w") as archive:
        archive.writestr("a.png", b"")
        archive.getinfo("a.png").file_size = 3 * 2**30
    capped(jobs, "train_vqvae", "data.zip", "--size 16").refused("a.png", "3.0 GiB")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--size 8200", ["--size", "8192"]),
        ("--size 512 --batch 32 --micro_batch 32", ["out of memory", "--size"]),
    ],
)
def test_a_size_that_is_too_large(jobs, flags, words):
    capped(jobs, "train_vqvae", "demo", flags).refused(*words)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "the limit is"),
        (b"\x80\x04)" + b"\x85" * 500_000 + b".", "nests more than 64"),
        (b"\x80\x04" + b"]" * 5_000_000, "1,000,000 steps"),
        (pickle.dumps(b"", 4)[:2] + b"\x8e" + (2**40).to_bytes(8, "little"), "cut short"),
    ],
    ids=["size", "nesting", "steps", "length"],
)
def test_a_pickle_that_is_too_large_or_too_deep(jobs, content, words):
    (jobs.cwd / "net.pkl").write_bytes(content) if content else sparse(jobs.cwd / "net.pkl", b"\x80\x04")
    capped(jobs, "sample", "--ckpt net.pkl", "out.png").refused("net.pkl", words)


def claiming(name, shape):
    """An .npz whose array has a header and no values."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, archive.open(f"{name}.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def write_png_movie(path, sides):
    with av.open(path, "w") as container:
        stream = container.add_stream("png", 25)
        stream.width, stream.height, stream.pix_fmt = sides[0], sides[0], "monob"
        for index, side in enumerate(sides):
            Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
            packet = av.Packet(file.getvalue())
            packet.stream, packet.pts, packet.dts, packet.time_base = stream, index, index, Fraction(1, 25)
            container.mux(packet)


def test_a_huge_window(jobs):
    assert capped(jobs, "evaluate", "demo", "--ckpt", MAGVIT, "--frames 1000000001").refused("--frames", "134,217,728")


def test_huge_frames(jobs):
    data = jobs.cwd / "data"
    for name in ("fine.gif", "a.gif", "a.webp"):
        save_video(torch.zeros(2, 3, 8, 8), data / name)
    shutil.copy(data / "a.gif", data / "b.gif")
    shutil.copy(data / "a.gif", data / "later.gif")
    second_frame = (data / "a.gif").read_bytes().rindex(b",\0\0\0\0\x08\0\x08\0") + 5
    for name, offset, size in [
        ("a.gif", 6, struct.pack("<2H", 10_000, 10_000)),
        ("b.gif", 6, b"\xff" * 4),
        ("later.gif", second_frame, struct.pack("<2H", 10_000, 10_000)),
        ("a.webp", 24, (16_000).to_bytes(3, "little") * 2),
    ]:
        with open(data / name, "r+b") as file:
            file.seek(offset)
            file.write(size)
    write_png_movie(data / "big.mov", [9500])
    write_png_movie(data / "grows.mov", [16, 16, 9500])

    for n in range(100):  # so that the others are under 5%
        shutil.copy(next(data.glob("fine*")), data / f"z{n}{next(data.glob('fine*')).suffix}")
    text = capped(jobs, "sample", "--ckpt", MAGVIT, "--input data out").ok().text
    assert text.count("larger than Pillow's limit") == 5 and "cannot read grows.mov" in text and "Warning" not in text
    assert [path.name[7:] for path in (jobs.cwd / "out").glob("*_[!z]*")] == ["fine"]


@pytest.mark.parametrize(("grid", "shape"), [(4, (10**6, 10**3, 10**3)), (4, (1, 2000, 2000)), (5000, (1, 5000, 1))])
def test_huge_tokens(jobs, grid, shape):
    tokenizer = {"id": tokenizer_id(load(MAGVIT)), "kind": "magvit"}
    with writing(jobs.cwd / "codes", "", {"tokenizer": tokenizer, "grids": {"tokens": [grid, 1]}}) as writer:
        if shape[0] > 1:
            writer.add_row({"0": claiming("tokens", shape)})
        else:
            arrays = {"tokens": np.zeros(shape, np.uint8), "frames": np.array(1), "rate": np.array([25, 1])}
            writer.add_row(code_row(0, "a", 0, **arrays))
    assert capped(jobs, "sample", "--ckpt", MAGVIT, "--codes codes out").refused("row 0 of codes")


@pytest.mark.parametrize("shape", [(10**9, 18, 512), (10**9, 0)])
def test_huge_latents(jobs, shape):
    (jobs.cwd / "w.npz").write_bytes(claiming("w", shape))
    assert capped(jobs, "sample", "--ckpt", GAN, "--latents w.npz out.png").refused("w.npz holds")
