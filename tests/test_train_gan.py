"""train_gan.py, and sample.py and convert_weight.py on GANs."""

import os
import pickle
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.gan import TINY, assert_within_a_level, sample, train
from support.jobs import assert_close, assert_same_bits, log_rows, tensors
from support.stylegan2 import upstream_logits
from support.vqvae import assert_one_step_agrees, losses

import media
import train_gan
from cli.models import open_checkpoint
from model import load
from model.stylegan2 import Discriminator, Generator
from model.stylegan2_config import GANConfig
from model.stylegan2_presets import PRESETS, stddev_group
from training.batches import make_plan


def test_same_bits_on_any_ranks_and_across_a_resume_with_p_moving(jobs):
    flags = "--deterministic --cond --mbstd 2 --augment --augpipe bgcfnc --ada_target 0 --ada_length 100 --ada_every 2"
    flags += " --d_reg_every 3 --g_reg_every 2 --lr 0.02"
    one = train(jobs, "one", flags, "--iter 9")
    train(jobs, "resumed", flags, "--iter 5", ranks=2)
    assert_same_bits(one, train(jobs, "resumed", flags, "--iter 9", ranks=3))
    rows = losses(jobs.cwd / "one")
    assert rows == losses(jobs.cwd / "resumed") and len({row["ada_p"] for row in rows}) > 1
    assert [[row["step"] for row in rows if name in row] for name in ("r1", "path")] == [[1, 4, 7], [1, 3, 5, 7, 9]]
    assert tensors(one)["state.path_mean"] > 0 and tensors(one)["state.g_ema.w_avg"].any()


def test_with_no_flag_for_it_a_step_with_ada_agrees_to_rounding_on_1_2_and_3_ranks(jobs):
    flags = "--iter 1 --batch 24 --cond --augment --augment_p 0.6 --augpipe bgcfnc --lr 1e-5"
    assert_one_step_agrees([train(jobs, f"on{ranks}", flags, ranks=ranks) for ranks in (1, 2, 3)])


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 130), st.integers(1, 9), st.sampled_from([None, *PRESETS]), st.booleans())
def test_every_batch_has_a_layout_on_every_rank_count(batch, ranks, cfg, fixed):
    group = stddev_group(batch, 0, cfg)
    assert batch % group == 0 and make_plan(batch, 0, ranks, 4, group, fixed).micro_batch % group == 0


@pytest.mark.parametrize(("batch", "amp"), [(1, "off"), (7, "bf16"), (2, "fp16")])
def test_odd_batches_train_on_three_ranks(jobs, batch, amp):
    assert train(jobs, "run", f"--iter 2 --batch {batch} --amp {amp} --augment", ranks=3).name == "000002.pt"


def test_17_steps_with_no_compiler_keep_snapshots(jobs):
    last = train(
        jobs, "run", "--iter 17 --save_every 8 --keep 1 --keep_older 1 --size 8x16", env={"PATH": "", "CXX": ""}
    )
    assert {"r1", "path"} <= log_rows(jobs.cwd / "run")[-1].keys() and len(os.listdir(last.parent)) == 2
    assert sorted(os.listdir(jobs.cwd / "run/snapshot")) == ["000008.pt", "000016.pt", "000017.pt"]
    snapshot = jobs.cwd / "run/snapshot/000017.pt"
    images = sample(jobs, snapshot, "--n_sample 2")
    assert images.shape == (2, 3, 8, 16) and torch.equal(images, sample(jobs, last, "--seeds 0,1"))
    jobs.run("train_gan.py", "demo", "--out new --ckpt", snapshot).refused("--finetune")
    assert "d: not in the file" in jobs.run("train_gan.py", "demo", "--out new --iter 1 --finetune", snapshot).ok().text


@pytest.mark.parametrize(("channels", "height", "width"), [(1, 8, 8), (4, 8, 8), (3, 32, 64)])
def test_grey_rgba_and_wide_images_with_augmentation(jobs, write_images, channels, height, width):
    flags = f"--iter 1 --channels {channels} --size {height}x{width} --augment --augment_p 1 --augpipe bgcfnc"
    last = train(jobs, "run", flags, "--features none --val", write_images(names=6))
    assert sample(jobs, last, "--seeds 0").shape == (1, channels, height, width)
    assert log_rows(jobs.cwd / "run")[-1]["val_fd_pixels"] > 0


def test_the_colour_follows_the_label(jobs):
    for colour in ("red", "blue"):
        (jobs.cwd / "data" / colour).mkdir(parents=True)
        Image.new("RGB", (4, 4), colour).save(jobs.cwd / "data" / colour / "0.png")
    flags = (
        "--size 4 --channel_max 16 --cond --iter 200 --lr 0.01 --batch 8 --r1 0.1 --path_regularize 0 --ema_kimg 0.1"
    )
    last = train(jobs, "run", flags, "--log_every 100", data="data")
    red, blue = (sample(jobs, last, "--n_sample 4 --label", label).float().mean((0, 2, 3)) for label in ("red", "0"))
    assert red[0] > red[2] + 100 and blue[2] > blue[0] + 100
    jobs.run("sample.py", "--ckpt", last, "--label 9 out.png").refused("--label 9", "0 to 1", "blue, red")


def test_p_stops_at_its_cap_with_a_warning_and_then_falls_to_0(jobs):
    forced = "signs.append(torch.tensor(6.0 if step <= 6 else -6.0))"
    script = jobs.edited("train_gan.py", ("signs.append(real_logits.detach().sign().sum())", forced))
    result = jobs.run(script, "demo", TINY, "--out run --iter 11 --augment --ada_every 1 --ada_length 24").ok()
    assert [row["ada_p"] for row in log_rows(jobs.cwd / "run")] == [0.25, 0.5, 0.75, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    assert result.text.count("at its cap") == 1


def test_a_preset_fills_defaults_but_never_overrides_a_checkpoints_architecture(jobs):
    def stored(path):
        checkpoint = torch.load(path)
        return checkpoint["flags"] | checkpoint["architecture"]

    auto = stored(train(jobs, "auto", "--cfg auto --iter 1 --lr 0.001", ranks=2))
    assert (auto["r1"], auto["ema_kimg"]) == pytest.approx((0.0002 * 64 / 6, 10 * 6 / 32))
    assert (auto["lr"], auto["conv_clamp"], auto["augment"], auto["mirror"]) == (0.001, 256, True, False)

    source = train(jobs, "source", "--iter 1 --n_mlp 3")
    jobs.run("train_gan.py", "demo", "--cfg cifar --batch 4 --iter 2 --out resumed --ckpt", source, ranks=2).ok()
    resumed = stored(jobs.cwd / "resumed/checkpoint/000002.pt")
    assert [resumed[name] for name in ("n_mlp", "d_arch", "mixing", "ada_length")] == [3, "resnet", 0, 500_000]
    jobs.run("train_gan.py", "demo", "--n_mlp 2 --out new --ckpt", source).refused("--n_mlp 2", "has 3")

    jobs.run("train_gan.py", "demo", "--cond --out new --ckpt", source).refused("n_class = 3", "has 0", "--finetune")
    flags = "--cond --size 16 --freezed 2 --iter 1 --out tuned --finetune"
    text = jobs.run("train_gan.py", "demo", flags, source).ok().text
    assert "g.mapping.embed.weight: not in the file" in text and "d.blocks.2.conv.weight: not in the file" in text
    assert stored(jobs.cwd / "tuned/checkpoint/000001.pt")["ada_length"] == 100_000


def test_nvlabs_presets_scale_the_rate_with_no_path_penalty_and_r3gan_penalises_every_update(jobs):
    cifar = torch.load(train(jobs, "cifar", "--cfg cifar --iter 1"))["state"]["g_optim"]["param_groups"][0]
    assert (cifar["lr"], cifar["betas"][1]) == pytest.approx((0.002, 0.99**0.8))
    d_optim = torch.load(train(jobs, "r3gan", "--loss r3gan --iter 3"))["state"]["d_optim"]
    assert d_optim["param_groups"][0]["lr"] == 0.002 and d_optim["state"][0]["step"] == 3
    assert all("r1" in row for row in log_rows(jobs.cwd / "r3gan"))


def test_freeze_d(jobs):
    first = tensors(train(jobs, "run", "--iter 1 --freezed 2"))
    second = tensors(train(jobs, "run", "--iter 2"))
    still = [name for name in first if name.startswith("state.d.") and torch.equal(first[name], second[name])]
    assert still == [f"state.d.{layer}.{x}" for layer in ("from_image.1", "blocks.1.conv") for x in ("weight", "bias")]


def test_mistakes(jobs):
    for flags, *words in [
        ("--size 50", "--size 50", "48x48 or 56x56"),
        ("--arch swagan", "--arch", "stylegan2"),
        ("--mbstd 4", "--mbstd 4", "1, 2, 3, 6"),
        ("--micro_batch 2", "--micro_batch 2", "3, 6"),
        ("--augpipe all", "--augpipe", "bgc"),
        ("--freezed 99", "--freezed"),
    ]:
        jobs.run("train_gan.py", "demo", TINY, flags).refused(*words)
    assert "--augment_p will have no effect" in jobs.run("train_gan.py", "demo", "--augment_p 1 --dry_run").ok().text
    assert not os.listdir(jobs.cwd)


def test_compile_spares_the_regularisers(jobs):
    edits = [(f"{name}.compile()", f"{name}.compile(backend='eager', fullgraph=True)") for name in ("synthesis", " d")]
    script, flags = jobs.edited("train_gan.py", *edits), "--iter 1 --size 4 --lr 1e-5"
    assert_close(train(jobs, "compiled", flags, "--compile", script=script), train(jobs, "plain", flags))


def test_truncation_0_is_the_averaged_networks_own_mean(jobs):
    checkpoint = torch.load(train(jobs, "run", "--iter 1"))
    checkpoint["state"]["g_ema"]["mapping.layers.1.bias"] += 200
    torch.save(checkpoint, jobs.cwd / "changed.pt")
    g = Generator(GANConfig(**checkpoint["architecture"])).requires_grad_(False)
    g.load_state_dict(checkpoint["state"]["g_ema"])
    mean = g.mapping(torch.randn(50000, 8, generator=torch.Generator().manual_seed(1))).mean(0, keepdim=True)
    images = sample(jobs, jobs.cwd / "changed.pt", "--seeds 1,2 --truncation 0")
    assert torch.equal(images[0], images[1])
    assert (images - media.to_uint8(g.synthesis(mean, "stored"))).abs().float().mean() < 2


def test_ways_of_sampling(jobs):
    last = train(jobs, "run", "--iter 2 --lr 0.5")
    plain = sample(jobs, last, "--seeds 3,1-2")
    noisy = sample(jobs, last, "--seeds 1-3 --noise random")
    assert not torch.equal(noisy, plain) and not torch.equal(plain, sample(jobs, last, "--seeds 1-3 --noise none"))
    assert (noisy - sample(jobs, last, "--seeds 1-3 --noise random --batch 1", ranks=2)).abs().max() <= 1

    jobs.run("sample.py", "--ckpt", last, "--seeds 1,2 --mix 3 --mix_layers 0-3 mix.png", ranks=2).ok()
    cells = media.to_tensor(Image.open(jobs.cwd / "mix.png")).unfold(1, 8, 8).unfold(2, 8, 8).permute(1, 2, 0, 3, 4)
    assert (cells[1:, 0] - plain[:2]).abs().max() <= 1 and (cells[:, 1] - plain[2]).abs().max() <= 1

    frames = sample(jobs, last, "--seeds 1-3 --interpolate 4")
    assert len(frames) == 12 and (frames[::4] - plain).abs().max() <= 1
    jobs.run("sample.py", "--ckpt", last, "--seeds 1-3 --interpolate 4 walk.webp", ranks=2).ok()
    assert Image.open(jobs.cwd / "walk.webp").n_frames == 12
    assert sample(jobs, last, "--pics 2 --sample 3 --size 8 --truncation_mean 16").shape == (2, 3, 8, 24)

    for flags, word in [
        ("--size 16", "has 8"),
        ("--input demo", "--input"),
        ("--label 1", "without"),
        ("--seeds 5-1", "0-7"),
    ]:
        jobs.run("sample.py", "--ckpt", last, flags, "no.png").refused(word)


@pytest.mark.parametrize("name", ["uncond", "cond", "resnet_clamp"])
def test_seeds_give_nvlabs_images(jobs, shared, name):
    path = shared / f"upstream/stylegan2_nvlabs/{name}.pkl"
    expected = torch.load(path.with_suffix(".expected.pt"))
    order = expected["seeds"].argsort()[: 1 if name == "cond" else None]
    flags = ["--seeds", ",".join(map(str, expected["seeds"][order].tolist()))]
    flags += ["--label", expected["c"][order].argmax().item()] if name == "cond" else []
    assert_within_a_level(sample(jobs, path, flags), expected["image"][order])
    assert_within_a_level(sample(jobs, path, flags, "--truncation 0.7"), expected["image_trunc"][order])
    if name == "cond":
        jobs.run("train_gan.py", "demo", "--ckpt", path).refused("--finetune")
        assert (
            "did not fit"
            not in jobs.run("train_gan.py", "demo", "--batch 2 --iter 1 --match_classes order --finetune", path)
            .ok()
            .text
        )


def test_the_scripts_losses_are_rosinalitys(shared):
    path = shared / "upstream/stylegan2_rosinality/000005.pt"
    checkpoint, expected = open_checkpoint(path), torch.load(path.with_suffix(".expected.pt"))
    g = load(path)
    d = Discriminator(g.config)
    d.load_state_dict(checkpoint.state["d"])
    real = expected["d_input"].requires_grad_()
    assert train_gan.r1_penalty(upstream_logits(d, real), real).item() == pytest.approx(expected["r1"].item(), rel=1e-4)
    w = expected["w"][:, None].repeat(1, g.config.n_style, 1).requires_grad_()
    torch.testing.assert_close(
        train_gan.path_lengths(g.synthesis(w, "stored"), w, expected["path_noise"]),
        expected["path_lengths"],
        rtol=1e-4,
        atol=0,
    )


def test_a_rosinality_file_resumes_with_its_optimisers_p_and_step(jobs, shared):
    path = shutil.copy(shared / "upstream/stylegan2_rosinality/000005.pt", jobs.cwd)
    flags = "--iter 6 --batch 4 --augment --augment_p 0 --out run --ckpt"
    jobs.run("train_gan.py", "demo", flags, path, ranks=2).ok()
    before, after = open_checkpoint(path).state, torch.load(jobs.cwd / "run/checkpoint/000006.pt")["state"]
    assert [(row["step"], row["ada_p"]) for row in log_rows(jobs.cwd / "run")] == [(6, 0.2)]
    for name in ("g_optim", "d_optim"):
        old, new = before[name]["state"][0], after[name]["state"][0]
        assert new["step"] > old["step"] and (new["exp_avg_sq"] >= 0.97 * old["exp_avg_sq"]).all()


def test_convert_weight(jobs, shared):
    last = train(jobs, "run", "--iter 1")
    assert "size=8, style_dim=8" in jobs.run("convert_weight.py", last, "converted.pt").ok().text
    assert "style.1.weight" in torch.load(jobs.cwd / "converted.pt")["g_ema"]
    assert torch.equal(*(sample(jobs, path, "--seeds 0,1 --truncation 0.5") for path in (last, "converted.pt")))
    jobs.run("convert_weight.py", last, "converted.pt").refused("exists")
    jobs.run("convert_weight.py", shared / "upstream/stylegan2_nvlabs/cond.pkl").refused("conditional")


def test_a_pickle_that_names_another_global_is_refused_without_running(jobs):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (jobs.cwd / "trap.pkl").write_bytes(pickle.dumps({"G_ema": Trap()}))
    jobs.run("sample.py", "--ckpt trap.pkl out.png").refused("trap.pkl", "mkdir")
    assert os.listdir(jobs.cwd) == ["trap.pkl"]


def test_the_small_preset_with_r3gans_loss_keeps_the_promises(jobs):
    flags = "--cfg small --cond --d_reg_every 2 --mbstd 2"
    one = train(jobs, "one", flags, "--deterministic --iter 3")
    train(jobs, "resumed", flags, "--deterministic --iter 1", ranks=2)
    assert_same_bits(one, train(jobs, "resumed", "--iter 3", ranks=3))
    assert_one_step_agrees(
        [train(jobs, f"on{n}", flags, "--augment --augment_p 0.5 --iter 1", ranks=n) for n in (1, 3)]
    )
    stored = open_checkpoint(one)
    assert (stored.flags["loss"], stored.flags["augment"], stored.architecture["d_n_mlp"]) == (
        "r3gan",
        False,
        0,
    )
    assert all(row["real_score"] == pytest.approx(-row["fake_score"], abs=1e-5) for row in losses(jobs.cwd / "one"))
    logistic = train(jobs, "logistic", flags, "--loss logistic --deterministic --iter 1")
    assert losses(logistic.parents[1])[0]["r1"] < 0.75 * losses(jobs.cwd / "one")[0]["r1"]  # R2 is about as large


def test_fp16_gives_a_clamp_to_a_file_that_has_none(jobs):
    source = train(jobs, "source", "--iter 1")
    for flag in ("--finetune", "--ckpt"):
        text = (
            jobs.run(
                "train_gan.py", "demo", "--cfg paper256 --amp fp16 --batch 4 --iter 2", flag, source, "--out", flag[2:]
            )
            .ok()
            .text
        )
        assert "bounded by 256" in text
        assert open_checkpoint(jobs.cwd / flag[2:] / "checkpoint/000002.pt").architecture["conv_clamp"] == 256


def test_the_small_presets_rate_falls_over_the_second_half_and_a_resume_can_change_that(jobs):
    def rates(path):
        state = open_checkpoint(path).state
        return [state["g_optim"]["param_groups"][0]["lr"], state["d_optim"]["param_groups"][0]["lr"] * 17 / 16]

    last = train(jobs, "run", "--cfg small --lr 0.01 --iter 8 --save_every 1 --keep 8")
    wanted = [pytest.approx([lr, lr]) for lr in [0.01] * 5 + [0.0075, 0.005, 0.0025]]
    assert [rates(path) for path in sorted(last.parent.glob("0*.pt"))] == wanted
    assert rates(train(jobs, "run", "--lr 0.02 --iter 10")) == pytest.approx([0.004, 0.004])
    assert rates(train(jobs, "run", "--no-decay_lr --iter 11")) == pytest.approx([0.02, 0.02])
