"""A label means the same in the data, in a checkpoint that is fine-tuned on other data, and when sampling."""

import json

import pytest
import support.gan
import support.pixelsnail
import support.transformer
import torch
from support.gan import sample
from support.jobs import ROOT, tensors
from support.pixelsnail import write_codes
from support.vqvae import train as train_vqvae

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
        return support.gan.train(jobs, f"run-{name}", STILL, *flags, data=data)
    data = write_codes(jobs.cwd / name, [(0, n) for n in range(len(classes))], classes=classes)
    if model == "pixelsnail":
        return support.pixelsnail.train(jobs, data, f"run-{name}", STILL, *flags)
    return support.transformer.train(jobs, f"run-{name}", STILL, *flags, data=data)


@pytest.mark.parametrize(
    ("model", "table", "how"),
    [
        ("gan", "g_ema.mapping.embed.weight", "--ckpt"),
        ("pixelsnail", "model.embed_label.weight", "--finetune"),
        ("transformer", "ema.label.weight", "--ckpt"),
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
    first = train_on(jobs, write_images, "gan", ["blue", "ros\u00e9"], "--iter 1")
    data = write_images("more", [f"{x}/0.png" for x in ("amber", "rose\u0301", "yellow")])
    text = jobs.run("train_gan.py", data, STILL, "--batch 4 --iter 1 --out new --finetune", first).ok().text
    assert "Kept: ros\u00e9. New, and starting afresh: amber, yellow. Dropped: blue." in text
    second = jobs.cwd / "new/checkpoint/000001.pt"
    before, after = (sample(jobs, file, "--seeds 0-3 --label rose\u0301") for file in (first, second))
    assert (before - after).abs().max() <= 1
    old, new = tensors(first), tensors(second)
    copied = [x for x in old if x.startswith(("state.g.", "state.d.")) and not x.endswith(("embed.weight", "w_avg"))]
    assert len(copied) > 30
    for name in copied:
        torch.testing.assert_close(new[name], old[name], msg=name)


def test_only_classes_that_had_images_are_drawn(jobs, write_images):
    data = label_images(write_images, [1, 4, 1, 4])
    text = jobs.run("train_gan.py", data, support.gan.TINY, "--cond --iter 1 --out run").ok().text
    assert "in 5 classes" in text and "3 of the 5 classes have no sample: 0, 2, 3" in text
    last = jobs.cwd / "run/checkpoint/000001.pt"
    asked = [sample(jobs, last, f"--seeds {seed} --label {label}") for seed, label in enumerate([1, 4, 1])]
    assert (sample(jobs, last, "--seeds 0-2") - torch.cat(asked)).abs().max() <= 1
    jobs.run("sample.py", "--ckpt", last, "--label 2 out.png").refused("--label 2", "1, 4")


def test_label_vectors_serve_every_model_or_are_refused_with_a_reason(jobs, write_images):
    data = label_images(write_images, [[4, 20], [-1.5, 0]])
    last = support.gan.train(jobs, "run", "--cond --iter 1", data=data)
    asked = [sample(jobs, last, f"--seeds {seed} --label={label}") for seed, label in enumerate(["4,20", "-1.5,0"])]
    assert (sample(jobs, last, "--seeds 0-1") - torch.cat(asked)).abs().max() <= 1
    assert not torch.equal(asked[0], sample(jobs, last, "--seeds 0 --label 20,4"))
    for wrong in ("1", "nan,1"):
        jobs.run("sample.py", "--ckpt", last, "--label", wrong, "out.png").refused("vector of 2", "--label=4,20")
    jobs.run("evaluate.py", "--ckpt", last, "--features none --n_sample 4", data).ok()

    jobs.run("extract_code.py", "--ckpt", VQVAE, "--name codes", data).ok()
    jobs.run("train_pixelsnail.py", "codes", "--cond").refused("label vectors", "train_transformer.py")
    prior = support.transformer.train(jobs, "prior", "--cond --iter 1", data="codes")
    assert len(sample(jobs, prior, "--seeds 0-1 --label 4,20 --guidance 2")) == 2
    assert load(prior).generate([0])["top"].shape == (1, 1, 1)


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


def test_holding_out_a_part_of_a_runs_data_later_is_a_change_of_data(jobs, write_images):
    write_images(names=["0.png", "1.png", "val/2.png"])
    train_vqvae(jobs, "run", "--iter 1", data="data")
    jobs.run("train_vqvae.py", "data", "--out run --iter 2 --val data/val").refused("other data", "val/2.png")


def test_numbered_classes_are_matched_by_value(jobs, write_images):
    first = support.gan.train(jobs, "first", STILL, "--iter 1", data=label_images(write_images, range(12)))
    second = train_on(jobs, write_images, "gan", sorted(map(str, range(12))), "--iter 1 --finetune", first)
    old, new = (tensors(file)["state.g_ema.mapping.embed.weight"].T for file in (first, second))
    torch.testing.assert_close(new, old[list(map(int, torch.load(second)["spec"]["classes"]))])
