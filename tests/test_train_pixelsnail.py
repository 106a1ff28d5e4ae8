"""extract_code.py, train_pixelsnail.py, and sample.py with priors."""

import json
import os
import pickle

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image
from support.jobs import assert_same_bits, log_rows
from support.pixelsnail import TINY, train, write_codes
from support.vqvae import assert_one_step_agrees, losses
from support.vqvae import train as train_vqvae

import media
from dataset import Pictures
from errors import UserError
from model import load
from model.pixelsnail_sampler import sample_codes
from sources.codes import Codes


def columns(data):
    rows = ([*x.values(), label] if isinstance(x, dict) else [x, label] for x, label in data)
    return [torch.stack(column) for column in zip(*rows)]


def test_upstreams_code_lmdb_and_our_extraction_match(jobs, shared):
    folder, vqvae = shared / "upstream/datasets", shared / "upstream/vqvae/vqvae.pt"
    expected = torch.load(folder / "codes_lmdb.expected.pt")
    jobs.run("extract_code.py", "--ckpt", vqvae, "--size 32 --batch 5 --name codes", folder / "source", ranks=2).ok()
    for path in (folder / "codes_lmdb", jobs.cwd / "codes"):
        data = Codes(path)
        top, bottom, _ = columns(data)
        assert torch.equal(top, expected["top"]) and torch.equal(bottom, expected["bottom"])
        assert (data.name(0), data.n_embed, data.grids) == ("a/00.png", 64, {"top": (4, 4), "bottom": (8, 8)})

    top = shared / "upstream/pixelsnail/pixelsnail_top.pt"
    text = jobs.run("train_pixelsnail.py", folder / "codes_lmdb", "--iter 1 --batch 2 --finetune", top).ok().text
    assert "did not fit" not in text and (jobs.cwd / "runs/pixelsnail_top-codes_lmdb").exists()


def test_upstreams_three_checkpoints_give_the_greedy_image(jobs, shared):
    (jobs.cwd / "checkpoint").mkdir()
    for name in ("vqvae/vqvae.pt", "pixelsnail/pixelsnail_top.pt", "pixelsnail/pixelsnail_bottom.pt"):
        (jobs.cwd / "checkpoint" / os.path.basename(name)).symlink_to(shared / "upstream" / name)
    flags = "--vqvae vqvae.pt --top pixelsnail_top.pt --bottom pixelsnail_bottom.pt --temp 0 --batch 1"
    jobs.run("sample.py", flags, "out.png").ok()
    wanted = media.to_uint8(torch.load(shared / "upstream/pixelsnail/pixelsnail_bottom.expected.pt")["greedy_image"])
    assert (media.to_tensor(Image.open(jobs.cwd / "out.png")).int() - wanted[0]).abs().max() <= 1


def test_a_code_row_runs_no_code(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    monkeypatch.chdir(tmp_path)
    with lmdb.open("codes") as db, db.begin(write=True) as write:
        write.put(b"0", pickle.dumps(Trap()))
        write.put(b"length", b"1")
    with pytest.raises(UserError, match="mkdir"):
        Codes("codes")
    assert not os.path.exists("ran")


def test_from_images_to_new_samples_with_no_size_typed_twice(jobs, write_images):
    data = write_images(names=[f"{'ab'[n % 2]}/{n:02d}.png" for n in range(11)], size=(30, 50))
    for name in ("a/01.png", "a/01b.png"):  # a whole batch of one rank
        (data / name).write_bytes(b"no")
    vqvae = train_vqvae(jobs, "vqvae", "--iter 2 --size 24x40", data=data, ranks=2)
    text = jobs.run("extract_code.py", "--ckpt", vqvae, "--name codes --npy arrays --batch 1", data, ranks=3).ok().text
    assert text.count("a/01.png") == 1 and "Wrote 11 of 13" in text

    for name in ("a/01.png", "a/01b.png"):
        (data / name).unlink()
    source, codes = Pictures(data, (24, 40), labels=True), Codes(jobs.cwd / "codes", labels=True)
    images, labels = columns(source)
    wanted = [*load(vqvae).encode(images / 127.5 - 1), labels]
    for name, got, want in zip(("top", "bottom", "label"), columns(codes), wanted):
        assert torch.equal(got, want) and np.array_equal(np.load(jobs.cwd / f"arrays/{name}.npy"), want)
    names = [source.name(n) for n in range(11)]
    assert (
        [codes.name(n) for n in range(11)] == names == json.loads((jobs.cwd / "arrays/meta.json").read_text())["names"]
    )

    flags = ["--iter 2 --val codes --sched cycle --vqvae", vqvae]
    top, bottom = (train(jobs, "codes", hier, flags, "--cond --hier", hier, ranks=2) for hier in ("top", "bottom"))
    assert {"loss", "accuracy", "val_loss", "val_accuracy"} <= log_rows(jobs.cwd / "top")[-1].keys()
    assert Image.open(jobs.cwd / "bottom/sample/000002.png").size == (80, 48) and (top.parent / "best.pt").exists()

    files = ["--vqvae", vqvae, "--top", top, "--bottom", bottom, "--label b --top_k 8 --top_p 0.9"]
    jobs.run("sample.py", files, "--n_sample 5 many", ranks=3).ok()
    jobs.run("sample.py", files, "--seeds 3 one.png").ok()
    third, fourth, alone = (
        np.asarray(Image.open(jobs.cwd / p), int) for p in ("many/seed000002.png", "many/seed000003.png", "one.png")
    )
    assert alone.shape == (24, 40, 3) and np.abs(fourth - alone).max() <= 1 < np.abs(third - alone).max()

    other = train_vqvae(jobs, "other", "--iter 1")
    jobs.run("sample.py", files, "--vqvae", other, "no.png").refused("trained on the codes of", "000002.pt")
    jobs.run("sample.py", files, "--top", bottom, "--bottom", top, "no.png").refused("swapped")
    jobs.run("sample.py", files, "--label 9 no.png").refused("--label 9", "a, b")
    jobs.run("sample.py", "--ckpt", top, "no.png").refused("--top")
    jobs.run("train_pixelsnail.py", "codes", "--vqvae", other).refused("did not make")
    jobs.run("train_pixelsnail.py", data).refused("extract_code.py")
    jobs.run("extract_code.py", "--ckpt", vqvae, "--name codes", data, ranks=2).refused("--name codes", "exists")
    jobs.run("extract_code.py", "--ckpt", top, "--name new", data).refused("pixelsnail")


@pytest.mark.parametrize("hier", ["top", "bottom"])
def test_same_bits_with_dropout_on_any_ranks_and_across_a_resume(jobs, hier):
    flags = f"--deterministic --dropout 0.3 --cond --log_every 2 --hier {hier}"
    one = train(jobs, "demo", "one", flags, "--iter 4")
    train(jobs, "demo", "resumed", flags, "--iter 2", ranks=2)
    assert_same_bits(one, train(jobs, "demo", "resumed", flags, "--iter 4", ranks=3))
    assert losses(jobs.cwd / "one") == losses(jobs.cwd / "resumed")


@pytest.mark.parametrize("hier", ["top", "bottom"])
def test_with_no_flag_a_step_with_dropout_agrees_to_rounding_on_1_2_and_3_ranks(jobs, hier):
    assert_one_step_agrees([train(jobs, "demo", f"on{n}", "--iter 1 --hier", hier, ranks=n) for n in (1, 2, 3)])


def test_the_codes_follow_the_label(jobs):
    codes = write_codes(jobs.cwd / "codes", [(2, 0), (5, 1)], classes=["blue", "red"])
    prior = load(train(jobs, codes, "run", "--cond --iter 60 --lr 0.01"))
    assert sample_codes(prior, [0, 1], label=torch.tensor([0, 1])).flatten(1).tolist() == [[2] * 4, [5] * 4]


def test_collapsed_codes_and_a_huge_vocabulary_get_a_message(jobs):
    collapsed = write_codes(jobs.cwd / "collapsed", [(3, 0)] * 4)
    text = jobs.run("train_pixelsnail.py", collapsed, TINY, "--dry_run").ok().text
    assert "the top codes have collapsed" in text and "bottom codes" not in text
    huge = write_codes(jobs.cwd / "huge", [(0, 0), (2**18 - 1, 0)], n_embed=2**18)
    jobs.run("train_pixelsnail.py", huge).refused("262,144", "too large")
    jobs.run("train_pixelsnail.py", collapsed, "--val", huge).refused("--val", "n_embed")
