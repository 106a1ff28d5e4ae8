"""What is past a stated limit is refused by name, with little memory and little work."""

import pickle
import zipfile

import pytest
from jobs import ROOT
from PIL import Image

CAPPED = """
    import resource, runpy, sys
    import psutil

    memory = psutil.Process().memory_info().vms + 2**30  # torch is loaded by now
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def capped(jobs, script, *arguments):
    return jobs.run(jobs.script(CAPPED), ROOT / script, *arguments)


def sparse(path, start=b""):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(3 * 2**30)


@pytest.mark.parametrize("script", ["train_vqvae.py", "prepare_data.py"])
def test_a_picture_with_too_many_pixels_or_bytes(jobs, script):
    (jobs.cwd / "data").mkdir()
    Image.new("1", (20000, 20000)).save(jobs.cwd / "data/wide.png")
    sparse(jobs.cwd / "data/slide.tif", b"II*\0")
    text = capped(jobs, script, "data", "--size 16 --out out").refused("unreadable").text
    assert "wide.png in data: larger than Pillow's limit" in text and "slide.tif in data: it has 3.0 GiB" in text


def test_a_zips_member_is_measured_before_it_is_unpacked(jobs):
    with zipfile.ZipFile(jobs.cwd / "data.zip", "w") as archive:
        archive.writestr("a.png", b"")
        archive.getinfo("a.png").file_size = 3 * 2**30
    capped(jobs, "train_vqvae.py", "data.zip", "--size 16").refused("a.png", "3.0 GiB")


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        ("train_vqvae.py", "--size 8200", ["--size", "8192"]),
        ("train_vqvae.py", "--size 8192 --batch 1", ["out of memory", "--size"]),
        ("train_magvit.py", "--frames 100001", ["--frames"]),
    ],
)
def test_a_size_or_a_clip_that_is_too_large(jobs, script, flags, words):
    capped(jobs, script, "demo", flags).refused(*words)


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
    capped(jobs, "sample.py", "--ckpt net.pkl", "out.png").refused("net.pkl", words)
