"""A label means the same in the data, in a checkpoint that goes on with other data, and when it is asked for."""

import json

import pytest
import test_train_gan
import test_train_pixelsnail
import test_train_transformer
import torch
from jobs import ROOT, log_rows, tensors
from PIL import Image
from test_ranks import train as train_vqvae
from test_train_gan import sample
from test_train_pixelsnail import write_codes

from model import load

VQVAE = ROOT / "tests/formats/vqvae/checkpoint/000002.pt"
STILL = "--cond --lr 1e-30"  # a step that changes no weight


def label_images(write_images, labels):
    folder = write_images(names=len(labels), size=(8, 8))
    (folder / "dataset.json").write_text(json.dumps({"labels": [[f"{n}.png", x] for n, x in enumerate(labels)]}))
    return folder


def train_on(jobs, write_images, model, classes, *flags):
    name = "-".join(classes)
    if model == "gan":
        data = write_images(name, [f"{x}/0.png" for x in classes])
        return test_train_gan.train(jobs, f"run-{name}", STILL, *flags, data=data)
    data = write_codes(jobs.cwd / name, [(0, n) for n in range(len(classes))], classes=classes)
    if model == "pixelsnail":
        return test_train_pixelsnail.train(jobs, data, f"run-{name}", STILL, *flags)
    return test_train_transformer.train(jobs, f"run-{name}", STILL, *flags, data=data)


@pytest.mark.parametrize("how", ["--finetune", "--ckpt"])
@pytest.mark.parametrize(
    ("model", "table"),
    [
        ("gan", "g_ema.mapping.embed.weight"),
        ("pixelsnail", "model.embed_label.weight"),
        ("transformer", "ema.label.weight"),
    ],
)
def test_classes_are_matched_by_name(jobs, write_images, model, table, how):
    first = train_on(jobs, write_images, model, ["blue", "red"], "--iter 1")
    second = train_on(jobs, write_images, model, ["red", "yellow"], "--iter 2 --seed 1", how, first)
    old, new = (tensors(file)[f"state.{table}"] for file in (first, second))
    old, new = (x.T if model == "gan" else x for x in (old, new))
    torch.testing.assert_close(new[0], old[1])
    assert not any(torch.allclose(new[1], row) for row in old)
    torch.testing.assert_close(new[2:], old[2:])  # the transformer's row for no label


def test_a_finetune_on_more_classes_draws_the_old_ones_as_before_and_copies_all_else(jobs, write_images):
    first = train_on(jobs, write_images, "gan", ["blue", "red"], "--iter 1")
    data = write_images("more", [f"{x}/0.png" for x in ("amber", "red", "yellow")])
    text = jobs.run("train_gan.py", data, STILL, "--batch 4 --iter 1 --out new --finetune", first).ok().text
    assert "Kept: red. New, and starting afresh: amber, yellow. Dropped: blue." in text
    second = jobs.cwd / "new/checkpoint/000001.pt"
    before, after = (sample(jobs, file, "--seeds 0-3 --label red") for file in (first, second))
    assert (before - after).abs().max() <= 1
    old, new = tensors(first), tensors(second)
    copied = [x for x in old if x.startswith(("state.g.", "state.d.")) and not x.endswith(("embed.weight", "w_avg"))]
    assert len(copied) > 30
    for name in copied:
        torch.testing.assert_close(new[name], old[name], msg=name)


def test_only_classes_that_had_images_are_drawn(jobs, write_images):
    data = label_images(write_images, [1, 4, 1, 4])
    text = jobs.run("train_gan.py", data, test_train_gan.TINY, "--cond --iter 1 --out run").ok().text
    assert "in 5 classes" in text and "3 of the 5 classes have no sample: 0, 2, 3" in text
    last = jobs.cwd / "run/checkpoint/000001.pt"
    asked = [sample(jobs, last, f"--seeds {seed} --label {label}") for seed, label in enumerate([1, 4, 1])]
    assert (sample(jobs, last, "--seeds 0-2") - torch.cat(asked)).abs().max() <= 1
    jobs.run("sample.py", "--ckpt", last, "--label 2 out.png").refused("--label 2", "1, 4")


def test_label_vectors_serve_every_model_or_are_refused_with_a_reason(jobs, write_images):
    data = label_images(write_images, [[4, 20], [-1.5, 0]])
    last = test_train_gan.train(jobs, "run", "--cond --iter 1", data=data)
    asked = [sample(jobs, last, f"--seeds {seed} --label={label}") for seed, label in enumerate(["4,20", "-1.5,0"])]
    assert (sample(jobs, last, "--seeds 0-1") - torch.cat(asked)).abs().max() <= 1
    assert not torch.equal(asked[0], sample(jobs, last, "--seeds 0 --label 20,4"))
    for wrong in ("1", "1,2,3", "nan,1"):
        jobs.run("sample.py", "--ckpt", last, "--label", wrong, "out.png").refused("vector of 2", "--label=4,20")
    jobs.run("evaluate.py", "--ckpt", last, "--features none --n_sample 4", data).ok()

    jobs.run("extract_code.py", "--ckpt", VQVAE, "--name codes", data).ok()
    jobs.run("train_pixelsnail.py", "codes", "--cond").refused("label vectors", "train_transformer.py")
    prior = test_train_transformer.train(jobs, "prior", "--cond --iter 1", data="codes")
    assert len(sample(jobs, prior, "--seeds 0-1 --label 4,20 --guidance 2")) == 2
    assert load(prior).generate([0])["top"].shape == (1, 1, 1)


def test_a_name_is_found_in_either_unicode_form(jobs, write_images):
    data = write_images(names=["cafe\N{COMBINING ACUTE ACCENT}/0.png", "tea/0.png"])
    last = test_train_gan.train(jobs, "run", "--cond --iter 1", data=data)
    forms = ["caf\N{LATIN SMALL LETTER E WITH ACUTE}", "cafe\N{COMBINING ACUTE ACCENT}", "0"]
    assert torch.stack([sample(jobs, last, "--seeds 1 --label", form) for form in forms]).diff(dim=0).eq(0).all()


def test_a_script_says_that_labels_are_unused(jobs, write_images):
    data = write_images(names=["a/0.png", "b/0.png"])
    assert "has labels (2 classes), which are unused" in jobs.run("train_gan.py", data, "--size 8 --dry_run").ok().text
    write_codes(jobs.cwd / "codes", [(0, 0)], classes=["a"])
    assert "has labels, which are unused" in jobs.run("train_transformer.py", "codes", "--dry_run").ok().text


@pytest.mark.parametrize(
    "command",
    [
        "train_vqvae.py --size 8",
        "train_gan.py --size 8",
        "train_magvit.py --size 8 --frames 1 --channel 8",
    ],
)
def test_val_inside_the_data_is_left_out_and_the_plan_tells_the_size(jobs, write_images, command):
    write_images(names=["0.png", "1.png", "2.png", "val/3.png", "val/4.png"], size=(4, 4))
    script, flags = command.split(maxsplit=1)
    text = jobs.run(script, "data", flags, "--val data/val --features none --dry_run").ok().text
    assert "2 files are left out" in text and "3 samples at 8 px, and 2 held out" in text and "enlarged" in text


def test_a_run_of_the_release_goes_on_though_its_val_is_now_left_out(jobs, write_images, release):
    write_images(names=["0.png", "1.png", "val/2.png"])
    flags = "--size 16 --channel 8 --batch 2 --val data/val --out run --log_every 1"
    jobs.run(release / "train_vqvae.py", "data", flags, "--iter 1", path=[release]).ok()
    text = jobs.run("train_vqvae.py", "data", flags, "--iter 2").ok().text
    assert "goes on with 2 samples, where it had 3" in text and len(log_rows(jobs.cwd / "run")) == 2


def test_holding_out_a_part_of_a_runs_data_later_is_a_change_of_data(jobs, write_images):
    write_images(names=["0.png", "1.png", "val/2.png"])
    train_vqvae(jobs, "run", "--iter 1", data="data")
    jobs.run("train_vqvae.py", "data", "--out run --iter 2 --val data/val").refused("other data", "val/2.png")


def test_a_renamed_video_is_named_on_a_resume(jobs):
    (jobs.cwd / "data").mkdir()
    for name in "ab":
        frames = [Image.new("RGB", (8, 8), (50 * n, ord(name), 0)) for n in range(3)]
        frames[0].save(jobs.cwd / f"data/{name}.gif", save_all=True, append_images=frames[1:])
    flags = "--size 8 --frames 1 --channel 8 --batch 1 --gan_weight 0 --out run"
    jobs.run("train_magvit.py", "data", flags, "--iter 1").ok()
    (jobs.cwd / "data/a.gif").rename(jobs.cwd / "data/c.gif")
    jobs.run("train_magvit.py", "data", flags, "--iter 2").refused("other data", "a.gif")
