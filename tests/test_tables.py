"""Every container is a table: the same rows, columns, pairs and splits come out of each."""

import csv
import io
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support.containers import (
    PIXELS,
    PNGS,
    captions_of,
    labels_of,
    load,
    parquet,
    pixels_of,
    png,
    refused,
    save,
    shards,
    tar_bytes,
)
from support.images import names
from support.jobs import ROOT
from support.stored import FILES
from support.videos import write_movie

from clips import Clips
from dataset import Pictures
from errors import UserError
from sources.codes import Codes
from sources.options import ReadOptions

CASES = "same-name-classes second-images some-masks caption-files metadata-parquet named-fields zip-beside-metadata"
CASES += " failed-rows several-captions dotted-names array-shards saved-arrow path-list"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / ".cache"))


def random_table(seed):
    choose, pixels = random.Random(seed), np.random.default_rng(seed)
    return [
        {
            "image": pixels.integers(0, 256, (16, 16, 3), dtype=np.uint8),
            "low": pixels.integers(0, 256, (4, 4, 3), dtype=np.uint8),
            "label": choose.choice(["cat", "ros\u00e9", "a, b"]),
            "text": "".join(choose.choices(['"', ",", ";", "\n", " x", "\u732b", "0"], k=6)).strip() + "!",
            "split": "train" if n == 0 else choose.choice(["train", "train", "test"]),
        }
        for n in range(choose.randint(4, 9))
    ]


def in_every_container(rows):
    """Each DATA, with the options that name its source."""
    plain = [{key: row[key] for key in ("label", "text", "split")} for row in rows]
    images = {f"{column}/{n}.png": png(row[column]) for n, row in enumerate(rows) for column in ("image", "low")}
    listed = [{"file_name": f"image/{n}.png", "low_file_name": f"low/{n}.png", **row} for n, row in enumerate(plain)]
    writer = csv.DictWriter(text := io.StringIO(), listed[0])
    writer.writeheader(), writer.writerows(listed)
    pq.write_table(pa.Table.from_pylist(listed), metadata := io.BytesIO())
    tables = {"csv": text.getvalue(), "jsonl": "\n".join(map(json.dumps, listed)), "parquet": metadata.getvalue()}
    column = {"source_column": "low"}
    for kind, table in tables.items():
        yield save(images | {f"metadata.{kind}": table}, kind), column
        yield save({f"list.{kind}": table} | images, f"listed_{kind}") + f"/list.{kind}", column
        yield shutil.make_archive(kind, "zip" if kind == "csv" else "tar", kind), column
    shutil.make_archive("beside/images", "zip", save(images, "images"))
    yield save({"metadata.jsonl": tables["jsonl"]}, "beside"), column

    fields = [
        {f"{n}.png": png(row["image"]), f"{n}.txt": row["text"], f"{n}.cls": row["label"]}
        | {f"{n}.json": json.dumps({"split": row["split"]})}
        for n, row in enumerate(rows)
    ]
    folder = save({name: data for row in fields for name, data in row.items()}, "sidecars")
    yield folder, {"source": "images/low"}
    yield shutil.make_archive("sidecars", "zip", ".", folder), {"source": "images/low"}
    for n, row in enumerate(rows):
        fields[n][f"{n}.low.png"] = png(row["low"])
    parts = {f"{n}.tar": tar_bytes({k: x for row in fields[3 * n :][:3] for k, x in row.items()}) for n in range(3)}
    yield save(parts, "shards"), {"source_column": "low.png"}

    cells = [row | {x: {"bytes": png(row[x]), "path": None} for x in ("image", "low")} for row in rows]
    table = pa.Table.from_pylist([*cells[:2], {"text": "a failed download"}, *cells[2:]])
    pq.write_table(table, "rows.parquet", row_group_size=3)
    with pa.ipc.new_stream("rows.arrow", table.schema) as stream:
        stream.write_table(table, 2)
    for n, part in enumerate((rows[:2], rows[2:])):
        np.savez(f"part{n}.npz", **{key: np.array([row[key] for row in part]) for key in rows[0]})
    yield from ((path, column) for path in ("rows.parquet", "rows.arrow", "part*.npz"))


@pytest.mark.parametrize("seed", range(4))
def test_a_random_table_gives_the_same_samples_from_every_container(seed):
    rows = random_table(seed)
    wanted = [row for row in rows if row["split"] == "train"]
    for path, source in in_every_container(rows):
        data = load(path, split="train", **source)
        assert np.array_equal(pixels_of(data), [row["image"] for row in wanted]), path
        assert np.array_equal([x.source.permute(1, 2, 0) for x in data], [row["low"] for row in wanted]), path
        assert [data.classes[x] for x in labels_of(data)] == [row["label"] for row in wanted], path
        assert captions_of(data) == [row["text"] for row in wanted], path
        if len(wanted) < len(rows):
            refused("several splits: test, train", path, **source)


@pytest.mark.parametrize("name", CASES.split())
def test_a_case_from_a_bug_report(shared, name, run, monkeypatch):
    def in_process(command, **_):
        result = run("prepare_data", command[2:], "--workers 0")
        return subprocess.CompletedProcess(command, result.codes[0], result.text, "")

    monkeypatch.setattr(subprocess, "run", in_process)
    monkeypatch.setenv("LOCKSTEP", str(ROOT))
    monkeypatch.setattr(sys, "argv", ["check.py"])
    check = shared / "cases" / name / "check.py"
    code = check.read_text().replace("sys.argv[1:]", "[]")
    exec(code, scope := {"__file__": str(check)})
    assert scope["rows"] == scope["RIGHT"]


def test_two_classes_of_one_name_stay_two():
    table = {"labels": [[f"{n}.png", n] for n in range(3)], "class_names": ["crane", "cat", "crane"]}
    data = load(save({f"{n}.png": PNGS[n] for n in range(3)} | {"dataset.json": json.dumps(table)}))
    assert (labels_of(data), data.classes) == ([0, 1, 2], ["crane", "cat", "crane (2)"])


def test_two_images_are_one_row_only_in_a_shard_or_by_metadata():
    files = {"a.jpg": PNGS[0], "a.png": PNGS[1], "a.txt": "both", "scan.001.png": PNGS[2], "scan.002.png": PNGS[3]}
    assert captions_of(load(save(files), False)) == ["both", "both", "", ""]
    masks = {"0.png": PNGS[0], "0.seg.png": PNGS[7], "0.caption.txt": "a", "0.CLS": "1", "1.png": PNGS[1], "1.CLS": "0"}
    data = load(save({"a.tar": tar_bytes(masks)}, "masks"))
    assert (names(data), captions_of(data), labels_of(data)) == (["0.png", "1.png"], ["a", ""], [1, 0])
    for series in ("scan.00{}.png", "shop.item_{}.png"):
        assert len(load(save({"a.tar": tar_bytes({series.format(n): PNGS[n] for n in range(3)})}, "dots"), False)) == 3


def test_a_list_of_paths_is_the_data_and_can_be_held_out():
    save({f"pics/{n}.png": PNGS[n] for n in range(4)} | {"train.txt": "\ufeffpics\\0.png 1\r\n\r\npics/2.png 0\r\n"})
    data = load("data/train.txt")
    assert np.array_equal(pixels_of(data), PIXELS[[0, 2]]) and labels_of(data) == [1, 0]
    assert names(load("data/pics", False, held_out="data/train.txt")) == ["1.png", "3.png"]
    save({"here.txt": f"data/pics/1.png\n{os.path.abspath('data/pics/3.png')}"}, "lists")
    assert len(pixels_of(load("lists/here.txt", False))) == 2


def test_a_column_of_another_type_is_refused_with_its_type():
    features = {"label": {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["a", "b"]}}}
    refused(
        r"column label: its type is List\(ClassLabel\)",
        save({"a.parquet": parquet(features=features, label=[[0, 1]] * 8)}),
    )
    refused("column text holds a struct of en", save({"a.parquet": parquet(text=[{"en": "a cat"}] * 8)}))


def test_odd_captions(run):
    rows = [{"file_name": f"{n}.png", "text": x} for n, x in enumerate(["a \ud83dcat", "", "first"])]
    table = "\n".join(map(json.dumps, [*rows, {"file_name": "2.png", "text": "second"}]))
    path = save({f"{n}.png": PNGS[n] for n in range(3)} | {"metadata.jsonl": table})
    assert captions_of(load(path, False)) == ["a cat", "", "first"]
    text = run("extract_code", "--ckpt", FILES["vqvae"], "--name codes", path).ok().text
    assert text.index("1 of 3 samples have no caption, such as 1.png") < text.index("Wrote")
    long = save({"0.png": PNGS[0], "metadata.csv": "file_name,text\n0.png," + "a" * 200_000}, "long")
    assert len(load(long, False).caption(0)) == 200_000


@pytest.mark.parametrize("crop", ["random", "center", "adm", "pad"])
def test_a_smaller_source_gets_the_same_crop_and_flip(crop):
    smooth = Image.fromarray(PIXELS[0, :4, :6]).resize((192, 128), Image.Resampling.BICUBIC)
    save({"high/a/0.png": png(np.array(smooth)), "low/a/0.bmp": png(np.array(smooth.reduce(4)))})
    data = Pictures("data/high", (64, 64), crop=crop, mirror=True, options=ReadOptions(source="data/low"))
    for seed in range(6):
        random.seed(seed)
        image, source = data[0]
        assert source.shape == (3, 16, 16)
        assert (torch.nn.functional.avg_pool2d(image.float(), 4) - source).abs().mean() < (9 if crop == "pad" else 2.5)


def test_a_file_with_no_partner_is_named():
    save({"high/0.png": PNGS[0], "high/1.png": PNGS[1], "low/0.png": PNGS[0]})
    refused(r"1\.png in data/high has no partner", "data/high", labels=False, source="data/low")
    assert "such as 1.png" in load("data/low", False, source="data/high").notes[0]
    path = save({"a.parquet": parquet(low=[PNGS[0], None] * 4)}, "rows")
    refused(r"000001 in rows has no low", path, source_column="low")


def test_prepare_data_and_extract_code_keep_the_source(run):
    save(
        {
            f"{x}/{n}.png": png(PIXELS[n, :: 1 if x == "high" else 4, :: 1 if x == "high" else 4])
            for x in ("high", "low")
            for n in range(3)
        }
    )
    wanted = torch.from_numpy(PIXELS[:3, ::4, ::4]).permute(0, 3, 1, 2)
    for out in ("lmdb", "pairs.zip"):
        run("prepare_data", "data/high", "--source data/low --size 16 --workers 0 --out", out).ok()
        assert torch.equal(torch.stack([x.condition for x in load(out, False, pairs=True)]), wanted)
        assert len(load(out, False)) == 3 and load(out, False)[0].source is None
    run("extract_code", "lmdb", "--ckpt", FILES["vqvae"], "--size 16 --mirror --name codes --npy arrays").ok()
    for path in ("codes", "arrays"):
        stored = torch.stack([x.source for x in Codes(path, sources=True)])
        assert torch.equal(stored[::2], wanted) and torch.equal(stored[1::2], wanted.flip(3))


def test_the_cache_drops_what_is_superseded_and_keeps_to_its_bound(monkeypatch):
    def entries():
        return len(os.listdir(".cache/data"))

    for time in (1, 2):
        os.utime(save({"a.parquet": parquet()}) + "/a.parquet", (time, time))
        assert np.array_equal(pixels_of(load("data")), PIXELS) and entries() == 1
    (next(Path(".cache/data").iterdir()) / "more").write_bytes(bytes(2**20))
    load(shards())
    assert entries() == 3
    monkeypatch.setenv("LOCKSTEP_CACHE_GB", str(2**20 / 2**30))
    load(save({"a.parquet": parquet()}, "other"))
    assert entries() == 3  # the first parquet file was the longest unused
    monkeypatch.setenv("LOCKSTEP_CACHE_GB", "1e-9")
    refused("Raise LOCKSTEP_CACHE_GB", "data")


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [("a.wmv", "wmv2", None), ("a.ogv", "libvpx", None), ("a.mkv", "libx264", {"live": "1"})],
)
def test_a_video_that_ends_early_is_named(tmp_path, name, codec, muxer):
    whole = write_movie(tmp_path / name, list(PIXELS) * 8, codec=codec, muxer=muxer).read_bytes()
    assert len(Clips(name, (8, 8), frames=4)) == 16
    Path(name).write_bytes(whole[: len(whole) * 2 // 3])
    with pytest.raises(UserError, match="truncated"):
        Clips(name, (8, 8), frames=4)
