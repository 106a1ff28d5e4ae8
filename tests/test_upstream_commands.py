"""Commands that were written for NVlabs' and rosinality's scripts, with only the script's name changed."""

import importlib
import json
import shlex
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from support.jobs import ROOT, log_rows
from support.projector import save_gan

import media
import model
import train_gan
from errors import UserError
from sampling.latents import directions
from training import flags

TINY = "--channel_max 8 --latent 8 --n_sample 4 --log_every 1"
GAN = ROOT / "tests/formats/gan/checkpoint/000002.pt"


@pytest.fixture
def native(monkeypatch, tmp_path, write_images):
    """Gives the words that a command is translated into, and runs nothing."""
    write_images("cats", 6, (32, 32))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    class ParsedError(Exception):
        pass

    def translate(line):
        name, *words = shlex.split(line)
        module = importlib.import_module(name)
        main = (getattr(module, "_main", None) or module.main).__wrapped__

        def stop(*_, **__):
            raise ParsedError

        monkeypatch.setattr(sys, "argv", [module.__file__, *words])
        for first_step in ("training.startup.join", f"{name}.join", f"{name}.open_source", f"{name}.open_models"):
            monkeypatch.setattr(first_step, stop, raising=False)
        with pytest.raises(ParsedError):
            main()
        return shlex.join(sys.argv[1:])

    return translate


def recipe(words):
    """What the trainer makes of them."""
    parser, words = train_gan.make_parser(), shlex.split(words)
    args = parser.parse_args(words)
    return vars(args) | parser.fill(args) | parser.typed(words)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("", {"size": (32, 32), "channels": 3, "batch": 32, "r1": 0.0064, "ema_kimg": 10, "kimg": 25000, "n_mlp": 2}),
        ("", {"augment": True, "mirror": False, "cond": False, "amp": "off", "val": "cats", "eval_every": 6250}),
        ("--gpus 8", {"n_gpu": 8, "batch": 64, "r1": 0.0032, "ema_kimg": 20, "out": "runs/00000-cats-auto8"}),
        ("--batch=4 --snap=2", {"batch": 4, "r1": 0.0064, "save_every": 2000, "out": "runs/00000-cats-auto1-batch4"}),
        ("--cfg=paper256 --snap 10", {"batch": 64, "r1": 1, "sample_every": 630, "out": "runs/00000-cats-paper256"}),
        ("--mirror=1 --cond true", {"mirror": True, "cond": True, "out": "runs/00000-cats-cond-mirror-auto1"}),
        ("--mirror 0 --cond=False --metrics=none", {"mirror": False, "cond": False, "val": None}),
        ("--aug=noaug --gamma=2.5", {"augment": False, "r1": 2.5, "out": "runs/00000-cats-auto1-gamma2.5-noaug"}),
        ("--aug fixed --p 0.3", {"augment": True, "augment_p": 0.3, "out": "runs/00000-cats-auto1-fixed-p0.3"}),
        ("--aug=fixed --p=0", {"augment": False}),
        ("--target=0.7 --augpipe=blit", {"ada_target": 0.7, "out": "runs/00000-cats-auto1-target0.7-blit"}),
        ("--resume=a.pkl --freezed=2", {"finetune": "a.pkl", "out": "runs/00000-cats-auto1-resumecustom-freezed2"}),
        ("--resume=noresume -n --kimg=5", {"finetune": None, "dry_run": True, "kimg": 5}),
        ("--size 16 --out mine --no-val", {"size": (16, 16), "r1": 0.0016, "out": "mine", "val": None}),
    ],
)
def test_nvlabs_recipe(native, given, wanted):
    assert wanted.items() <= recipe(native(f"train_gan --outdir=runs --data cats {given}")).items()


def test_half_precision_is_the_default_on_a_gpu(native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for given, amp in (("", "fp16"), ("--fp32=0", "fp16"), ("--fp32=1", "off"), ("--device cpu", "off")):
        assert recipe(native(f"train_gan --outdir=runs --data=cats {given}"))["amp"] == amp


def test_commands_that_start_together_each_get_a_folder(native):
    def folder(flags):  # no run has begun in it, as when jobs or ranks start together
        return recipe(native(f"train_gan --outdir=runs --data=cats {flags}"))["out"].removesuffix("-cats-auto1")

    seeds = ["--seed=1", "--seed=2", "--seed=3 -n", "--seed=1", "--seed=4", "--seed=2"]
    assert [folder(x) for x in seeds] == [f"runs/0000{n}" for n in (0, 1, 2, 0, 2, 1)]


def test_a_subset_is_the_one_that_nvlabs_seed_chooses(native, tmp_path):
    line = "train_gan --outdir=runs --data=cats --subset=3 --seed=5"
    assert recipe(native(f"{line} --dry-run"))["path"] == "cats" and not (tmp_path / "runs").exists()
    args, order = recipe(native(line)), np.arange(6)
    np.random.RandomState(5).shuffle(order)
    with zipfile.ZipFile(args["path"]) as archive:
        found = [archive.read(name) for name in archive.namelist() if name.endswith(".png")]
    assert found == [(tmp_path / f"cats/{n}.png").read_bytes() for n in sorted(order[:3])]
    assert args["val"] == "cats" and recipe(native(line)) == args


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("sample --network ~/g.pkl --outdir o.x --seeds=1 --trunc=-1", "--ckpt HOME/g.pkl --layout nvlabs o.x/ "),
        ("sample --network=g --outdir=o --projected_w=w.npz --seeds=1", "--latents w.npz"),
        ("sample --network=g --outdir=o --rows=1 --cols=2,3 --styles=0-1", "--seeds 1 --mix 2,3 --mix_layers 0-1"),
        ("sample --pics 3", "--ckpt stylegan2-ffhq-config-f.pt --layout rosinality --noise random sample/ --pics 3"),
        ("sample -i 0 --ckpt g f.pt", "--n_sample 7 --layout rosinality"),
        ("sample -i19 --degree -2 --out_prefix a --ckpt g f.pt", "a_index-19_degree--2.0.png --degree=-2"),
        ("projector --network=g --target=t.png --outdir=o --save-video=0", "nvlabs --seed 303 --noise_regularize 1e5"),
        ("evaluate --network=g --data=cats --metrics=fid50k --gpus=2", "cats --n_real 50000 --perceptual none --n_gpu"),
        ("prepare_data --source=cats --dest=d --width=16 --max_images=2", "--folder --size 32x16 --crop stretch --lim"),
        ("prepare_data --source c --dest d.zip --transform center-crop-wide --width 8 --height 6", "6x8 --crop wide"),
        ("convert_weight --repo ~/tf --gen --channel_multiplier 1 in/cat.pkl", "in/cat.pkl cat.pt --gen"),
    ],
)
def test_translations(native, tmp_path, given, wanted):
    assert wanted.replace("HOME", str(tmp_path)) in native(given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("train_gan --outdir=runs --data=cats --resume=ffhq256", "--resume: .*Download https.*ffhq-res256"),
        ("train_gan --outdir=runs --data=cats --p=0.2", "--p does not apply"),
        ("train_gan --outdir=runs --data=cats --aug=fixed", "--p"),
        ("train_gan --outdir=runs --data=cats --aug=fixed --p=2", "--p: expected a number from 0 to 1"),
        ("train_gan --outdir=runs --data=cats --mirror=maybe", "--mirror: expected 1 or 0"),
        ("train_gan --outdir=runs --data=cats --subset=7", "--subset 7 .* 6 images"),
        ("train_gan --outdir=runs --data=cats --snapp=7", r"Did you mean --snap\?.*NVlabs' train.py"),
        ("train_gan --outdir=runs --data=.", "several sizes.*--size"),
        ("train_gan --data=cats", "required: --outdir"),
        ("sample --network=https://example.com/g.pkl --outdir=o --seeds=1", "--network: .*Download"),
        ("sample --network=g.pkl --outdir=o", "--seeds"),
        (f"evaluate --network={GAN}", "trained on pictures, which is not here. Give --data"),
        ("evaluate --network=g --metrics=ppl_zfull", "ppl_zfull is not supported"),
        ("prepare_data --source=cats --dest=d.zip --transform=center-crop", "--width and --height"),
        # These are mistakes in commands of ours.
        ("train_gan cats --gpus 2", r"unrecognized arguments: --gpus 2.*--help"),
        (f"sample --ckpt {GAN} --seeds 1", "required: OUT"),
        (f"sample --ckpt {GAN}", "required: OUT"),
        ("sample", "required: OUT"),
    ],
)
def test_refusals(native, write_images, given, message):
    write_images("small", 2)
    with pytest.raises(UserError, match=message):
        native(given)


def test_a_trainers_own_flags_keep_their_meaning(native, monkeypatch):
    def add(flag):
        def make_parser(stock=train_gan.make_parser):
            (parser := stock()).add_argument(flag, type=flags.positive)
            return parser

        monkeypatch.setattr(train_gan, "make_parser", make_parser)

    add("--target")
    args = recipe(native("train_gan --outdir=runs --data=cats --target 3"))
    assert (args["target"], args["ada_target"]) == (3, 0.6)
    add("--data")
    assert native("train_gan cats --data 3") == "cats --data 3"
    with pytest.raises(UserError, match="unrecognized arguments: --outdir"):
        native("train_gan cats --data 3 --outdir=runs")


def test_a_training_command_resumes_and_its_snapshot_is_found_by_nvlabs_name(jobs):
    for n in range(4):
        media.save_image(torch.rand(1, 8, 8), jobs.cwd / f"grey/{n}.png")
    (jobs.cwd / "runs/00004-theirs").mkdir(parents=True)
    line, run = (
        ["--outdir=runs --data=grey --gpus=2 --batch=4 --subset=3 --features none", TINY],
        "runs/00005-grey-subset3-auto2-batch4",
    )
    assert jobs.run("train_gan.py", line, "--iter 1", ranks=2).ok().text.count("NVlabs' train.py") == 1
    assert "resuming" in jobs.run("train_gan.py", line, "--iter 2", ranks=2).ok().text
    assert [(row["step"], "val_loss" in row) for row in log_rows(jobs.cwd / run)] == [(1, True), (2, True)]
    assert "runs/00006-grey" in jobs.run("train_gan.py", line, "--seed=1 -n", ranks=2).ok().text

    text = (
        jobs.run("evaluate.py", f"--network={run}/network-snapshot-000000.pkl --n_sample 8 --features none").ok().text
    )
    settings = json.loads(text.splitlines()[-1])["settings"]
    assert (settings["step"], settings["size"], settings["channels"]) == (2, [8, 8], 1)


def image(path):
    return media.to_tensor(Image.open(path)).int()


def close(first, second):
    return first.shape == second.shape and (first - media.to_uint8(second)).abs().max() <= 1


def test_nvlabs_three_scripts_share_one_folder(jobs):
    save_gan(jobs)
    g, out, files = model.load(jobs.cwd / "gan.pt"), jobs.cwd / "out", "--outdir=out --network=gan.pt"
    text = jobs.run("sample.py", files, "--seeds=85,12345 --trunc=0.7 --class=1 --noise-mode=none").ok().text
    assert close(image(out / "seed0085.png"), g.generate([85], truncation=0.7, noise="none")[0])
    shutil.rmtree(out)
    jobs.run("sample.py", shlex.split(text.splitlines()[1])[2:]).ok()  # the command that it printed

    jobs.run("sample.py", files, "--rows=85,7 --cols=55 --styles=0-2", ranks=2).ok()
    row, column = g.seeded_w([85, 55])
    assert close(image(out / "85-55.png"), g.synthesis(torch.stack([column] * 3 + [row] * 3)[None], "stored")[0])
    grid = image(out / "grid.png")
    assert grid.shape == (3, 48, 32) and not grid[:, :16, :16].any()
    assert torch.equal(grid[:, 16:32, 16:], image(out / "85-55.png"))

    jobs.run("projector.py", files, "--target in/a.png --num-steps 3 --perceptual none").ok()
    jobs.run("sample.py", files, "--projected-w out/projected_w.npz").ok()
    assert np.load(out / "projected_w.npz")["w"].shape == (1, 6, 8)
    assert torch.equal(image(out / "target.png"), image(jobs.cwd / "in/a.png"))
    assert (image(out / "proj00.png") - image(out / "proj.png")).abs().max() <= 1
    stems = ["seed0085", "seed12345", "85-55", "7-55", "85-85", "7-7", "55-55", "grid", "target", "proj", "proj00"]
    assert {x.name for x in out.iterdir()} == {*(f"{x}.png" for x in stems), "proj.mp4", "projected_w.npz"}


def test_rosinalitys_images_and_factors(jobs):
    save_gan(jobs)
    g = model.load(jobs.cwd / "gan.pt")
    jobs.run("sample.py", "--sample 3 --pics 2 --ckpt gan.pt --size 16").ok()
    assert sorted(x.name for x in (jobs.cwd / "sample").iterdir()) == ["000000.png", "000001.png"]
    column = image(jobs.cwd / "sample/000001.png")
    assert column.shape == (3, 56, 20) and close(column[:, 20:36, 2:18], g.generate([4], noise="random")[0])

    vectors = -directions(g, range(6)).roll(1, 0)
    torch.save({"ckpt": "gan.pt", "eigvec": vectors.T}, jobs.cwd / "factor.pt")
    jobs.run("sample.py", "-i", 2, "-d", 3, "-n", 2, "--ckpt gan.pt factor.pt --noise const", ranks=2).ok()
    grid = image(jobs.cwd / "factor_index-2_degree-3.0.png")
    forward = g.synthesis(g.w_avg.lerp(g.seeded_w([1]) + 3 * vectors[2], 0.7), "stored")[0]
    assert grid.shape == (3, 56, 38) and close(grid[:, 2:18, 20:36], forward)


def test_dataset_tool_writes_a_zip(jobs, write_images):
    write_images(size=(12, 20))
    flags = "--source=data --dest=~/sets/a.zip --transform=center-crop --width=8 --height=8 --max-images=2"
    jobs.run("prepare_data.py", flags, env={"HOME": str(jobs.cwd)}).ok()
    with zipfile.ZipFile(jobs.cwd / "sets/a.zip") as archive:
        assert archive.namelist() == ["00000/img00000000.png", "00000/img00000001.png", "dataset.json"]
        assert Image.open(archive.open("00000/img00000001.png")).size == (8, 8)
