"""extract_code.py --frames, train_transformer.py, and sample.py and evaluate.py on its checkpoints."""

import json
import re
import shutil
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support.gan import sample
from support.jobs import ROOT, assert_same_bits, log_rows
from support.pixelsnail import write_codes
from support.transformer import MAGVIT, train
from support.videos import counting, read_back, write_frames
from support.vqvae import assert_one_step_agrees, losses
from support.vqvae import train as train_vqvae

import media
import train_transformer
from clips import read_video
from dataset import Pictures
from errors import UserError
from model import load
from model.precision import amp_name, default_precision
from model.spec import DataSpec
from model.transformer import Transformer
from model.transformer_config import TransformerConfig
from sources.codes import Codes, code_row, open_codes
from sources.database import writing
from sources.loader import Reader
from training.generators import micro_batch_cap

VQVAE = ROOT / "tests/formats/vqvae/checkpoint/000002.pt"
OBJECTIVES = pytest.mark.parametrize("objective", ["ar", "masked"])


def frames(folder):
    return torch.stack([media.to_tensor(Image.open(path)) for path in sorted(folder.iterdir())]).int()


@OBJECTIVES
def test_the_same_bits_on_any_ranks_and_across_a_resume_and_close_ones_by_default(jobs, objective):
    flags = f"--objective {objective} --cond --label_dropout 0.4 --max_digit 8 --dropout 0.1 --token_dropout 0.1"
    train(jobs, "resumed", flags, "--deterministic --muon --no-decay_lr --iter 2", ranks=2)
    one = train(jobs, "one", flags, "--deterministic --muon --no-decay_lr --iter 4")
    assert_same_bits(one, train(jobs, "resumed", "--iter 4", ranks=3))
    assert losses(jobs.cwd / "one") == losses(jobs.cwd / "resumed")
    own, ranks = ("--no-muon", (1, 2, 3)) if objective == "ar" else ("--muon", (1, 3))
    steps = [train(jobs, f"on{n}", flags, own, "--iter 1 --val demo", ranks=n) for n in ranks]
    assert_one_step_agrees(steps)
    if own == "--muon":  # it has no second moments, so compare its updates
        one, three = (load(step, "model").blocks.state_dict() for step in steps)
        torch.testing.assert_close(one["0.qkv.weight"], three["0.qkv.weight"], atol=1e-6, rtol=0)


@OBJECTIVES
def test_the_codes_follow_the_label(jobs, objective):
    codes = write_codes(jobs.cwd / "codes", [(2, 0), (5, 1)], classes=["blue", "red"])
    flags = f"--objective {objective} --cond --iter 150 --lr 0.02 --warmup 5 --dropout 0 --log_every 50"
    drawn = load(train(jobs, "run", flags, data=codes)).generate([0, 1], guidance=2, top_k=1)
    assert drawn["top"].flatten(1).tolist() == [[2] * 4, [5] * 4]
    assert (drawn["bottom"] == torch.arange(16).view(4, 4) % 8).all()


def test_from_images_to_samples_inpainting_and_scores(jobs, run, write_images):
    data = write_images(names=[f"{'ab'[n % 2]}/{n}.png" for n in range(6)])
    vqvae = train_vqvae(jobs, "vqvae", "--iter 2", data=data)
    jobs.run("extract_code.py", "--ckpt", vqvae, "--name codes --mirror data").ok()
    flags = "--objective masked --cond --iter 2 --val codes"
    last = train(jobs, "run", flags, data="codes", ranks=2)
    assert Image.open(jobs.cwd / "run/sample/000002.png").size == (32, 32) and len(Codes(jobs.cwd / "codes")) == 12

    options = "--label b --guidance 2 --steps 3 --top_p 0.9"
    many = sample(jobs, last, options, "--n_sample 5", ranks=3)
    assert (many[3] - sample(jobs, last, options, "--seeds 3")[0]).abs().max() <= 1 < (many[3] - many[2]).abs().max()
    scored = jobs.run("evaluate.py", "--ckpt", last, "data", "--features none --n_sample 8 --guidance 2").ok().text
    scores = json.loads(scored.splitlines()[-1])
    assert min(scores["fd_pixels"], scores["top_bits_per_code"]) > 0 and scores["settings"]["guidance"] == 2

    hole = np.zeros((16, 16), np.uint8)
    hole[2:9, 8:] = 255
    Image.fromarray(hole).save(jobs.cwd / "mask.png")
    original, inside = frames(data / "a"), torch.from_numpy(hole > 0)
    filled = sample(jobs, last, "--input data/a --mask mask.png")
    assert torch.equal(filled[..., ~inside], original[..., ~inside]) and (filled != original)[..., inside].any()
    for n, image in enumerate(original.masked_fill(inside, 0)):  # what was in the hole does not matter
        media.save_image(image / 127.5 - 1, jobs.cwd / f"holed/{n}.png")
    assert torch.equal(sample(jobs, last, "--input holed --mask mask.png --label a"), filled)
    jobs.run("sample.py", "--ckpt", last, "--input holed --mask mask.png --guidance 2 no.png").refused("--label")
    assert len(sample(jobs, last, "--input data --mask mask.png --seeds 0,1", ranks=2)) == 12

    Image.new("L", (8, 16), 255).save(jobs.cwd / "narrow.png")
    Image.new("L", (16, 16)).save(jobs.cwd / "black.png")
    for copy in jobs.cwd.glob("*/tokenizer-*.pt"):
        copy.unlink()
    moved, other = vqvae.rename(jobs.cwd / "moved.pt"), train_vqvae(jobs, "other", "--iter 1")
    assert torch.equal(many, sample(jobs, last, options, "--n_sample 5 --tokenizer", moved))
    for flags, *words in [
        ([], "no longer there", "--tokenizer"),
        (["--tokenizer", other], "did not make them"),
        (["--tokenizer", last], "no tokenizer"),
        ("--tokenizer moved.pt --label c", "--label c", "a, b"),
        ("--tokenizer moved.pt --input data", "--mask"),
        ("--tokenizer moved.pt --input data --mask narrow.png", "narrow.png", "16x8", "16"),
        ("--tokenizer moved.pt --input data --mask black.png", "no white"),
        ("--tokenizer moved.pt --input data --mask gone.png", "gone.png"),
        ("--tokenizer moved.pt --input data --keep_frames 1", "single images"),
        ("--tokenizer moved.pt --truncation 0.5", "--truncation"),
    ]:
        run("sample", "--ckpt", last, flags, "no.png").refused(*words)
    shutil.copy(other, vqvae)
    assert "No images will be written" in jobs.run("train_transformer.py", "codes", "--out run --iter 3").ok().text
    jobs.run("train_transformer.py", "codes", "--out run --iter 4 --tokenizer", other).refused("did not make them")
    jobs.run("sample.py", "--ckpt", train(jobs, "run", "--iter 4 --tokenizer moved.pt", data="codes"), "yes.png").ok()
    moved.rename(vqvae)  # back where it was, while the run has stored the other place
    assert train(jobs, "run", "--iter 5", data="codes").parents[1].joinpath("sample/000005.png").exists()


@pytest.fixture
def windows(jobs):
    noise = np.random.RandomState(0).randint(0, 255, (20, 8, 8, 3), np.uint8)
    write_frames(jobs.cwd / "data/noise/a", noise), write_frames(jobs.cwd / "data/ramp/b", counting(11))
    flags = "--frames 5 --hop 5 --mirror --name windows --npy arrays --batch 2 data"
    jobs.run("extract_code.py", "--ckpt", MAGVIT, flags, ranks=2).ok()
    return Codes(jobs.cwd / "windows", labels=True)


def test_windows_are_labelled_and_encoded_on_their_own_and_decode_from_arrays(jobs, windows):
    assert windows.classes == ["noise", "ramp"] and [int(label) for _, label in windows] == [0] * 8 + [1] * 4
    clip = torch.stack(list(read_video(jobs.cwd / "data/noise/a", (8, 8))), 1)[None, :, 5:10]
    assert torch.equal(windows[2].input["tokens"], load(MAGVIT).to_codes(clip)["tokens"][0])
    assert torch.equal(windows[3].input["tokens"], load(MAGVIT).to_codes(clip.flip(4))["tokens"][0])

    for source in ("windows", "arrays"):
        jobs.run("sample.py", "--ckpt", MAGVIT, "--codes", source, f"from_{source}").ok()
    assert torch.equal(*(frames(jobs.cwd / f"from_{source}/000002_a") for source in ("windows", "arrays")))
    np.save(jobs.cwd / "arrays/tokens.npy", np.load(jobs.cwd / "arrays/tokens.npy")[2:3, :2])  # a user's own codes
    jobs.run("sample.py", "--ckpt", MAGVIT, "--codes arrays mine").ok()
    assert torch.equal(frames(jobs.cwd / "mine/000000"), frames(jobs.cwd / "from_windows/000002_a")[:3])
    np.save(jobs.cwd / "arrays/tokens.npy", np.zeros((1, 3, 5, 4), int))
    jobs.run("sample.py", "--ckpt", MAGVIT, "--codes arrays no").refused("shape [3, 5, 4]")

    jobs.run("extract_code.py", "--ckpt", MAGVIT, "--frames 4 --name no data").refused("--frames 4", "3 or 5")
    jobs.run("extract_code.py", "--ckpt", MAGVIT, "--name whole --npy whole_arrays data").ok()
    jobs.run("train_transformer.py", "whole").refused("whole videos", "--frames")
    jobs.run("train_pixelsnail.py", "windows").refused("VQ-VAE")
    jobs.run("sample.py", "--ckpt", MAGVIT, "--codes whole_arrays whole.gif").ok()
    assert len(read_back(jobs.cwd / "whole.gif")[0]) == 20


@OBJECTIVES
def test_clips_are_drawn_and_continued_past_the_trained_length(jobs, run, windows, objective):
    last = train(jobs, "run", f"--objective {objective} --cond --iter 2", data="windows")
    assert len(read_back(jobs.cwd / "run/sample/000002.gif")[0]) == 5
    jobs.run("sample.py", "--ckpt", last, "--n_sample 4 --frames 8 new.gif", ranks=2).ok()
    assert read_back(jobs.cwd / "new.gif")[0].shape == (8, 16, 16, 3)

    for out, flags in (("short", []), ("long", "--frames 10 --batch 1"), ("decoded", "--decoded")):
        jobs.run("sample.py", "--ckpt", last, "--input data --keep_frames 3", flags, out).ok()
    jobs.run("sample.py", "--ckpt", MAGVIT, "--input data again").ok()
    short, long, decoded, again = (frames(jobs.cwd / out / "000000_a") for out in ("short", "long", "decoded", "again"))
    given = torch.stack([media.to_tensor(Image.open(jobs.cwd / f"data/noise/a/{n}.png")) for n in range(3)])
    assert (len(short), len(long)) == (5, 10) and torch.equal(short[:3], given.int())
    assert (long[:5] - short).abs().max() <= 1 and (decoded[:3] - again[:3]).abs().max() <= 1

    Image.fromarray(np.uint8(255 * np.eye(8))).save(jobs.cwd / "x.png")
    for flags, *words in [
        ("--keep_frames 2", "--keep_frames 2", "Try 1, 3"),
        ("--keep_frames 5", "--frames"),
        ("--keep_frames 31 --frames 41", "can be read"),
        *(
            [("--mask x.png", "--objective masked"), ("--keep_frames 3 --steps 4", "--steps does not apply")]
            * (objective == "ar")
        ),
    ]:
        run("sample", "--ckpt", last, "--input data", flags, "no.gif").refused(*words)
    scored = jobs.run("evaluate.py", "--ckpt", last, "data", "--features none --n_sample 6").ok().text
    assert json.loads(scored.splitlines()[-1])["fvd_pixels"] > 0


def test_an_18_bit_model_trains_and_samples_in_little_memory(jobs):
    with writing(jobs.cwd / "codes", "", {"grids": {"tokens": (8, 8)}, "n_embed": 2**18}) as writer:
        for index, tokens in enumerate(np.random.RandomState(0).randint(2**18, size=(8, 3, 8, 8))):
            writer.add_row(code_row(index, "", 0, tokens=tokens))
    probe = "    model.eval().generate(range(8))\n    print('PEAK', __import__('resource').getrusage(0).ru_maxrss)\n"
    line = "    if tokenizer is not None:\n"
    script = jobs.edited("train_transformer.py", (line, probe + line))
    text = jobs.run(script, "codes", "--cfg small --iter 1 --objective masked --out run").ok().text
    assert int(re.search(r"PEAK (\d+)", text)[1]) < 2 * 2**20 and 17 < log_rows(jobs.cwd / "run")[0]["loss"] < 19


def test_a_resume_on_codes_of_another_shape_is_refused(jobs):
    last, codes = train(jobs, "run", "--iter 1"), write_codes(jobs.cwd / "codes", [(2, 0), (5, 1)])
    jobs.run("train_transformer.py", codes, "--iter 2 --ckpt", last).refused("another tokenizer's codes", "--finetune")
    jobs.run("train_transformer.py", "demo", "--val", codes).refused("--val", "grids")
    jobs.run("sample.py", "--ckpt", last, "--tokenizer", MAGVIT, "no.png").refused("levels top, bottom", "tokens")


def test_the_same_codes_with_other_labels_are_other_data(jobs):
    for name, label in (("codes", 0), ("relabelled", 1)):
        write_codes(jobs.cwd / name, [(2, 0), (5, label)], classes=["a", "b"])
    train(jobs, "run", "--cond --iter 1", data="codes")
    jobs.run("train_transformer.py", "relabelled", "--iter 2 --out run").refused("other data")


def test_a_samples_views_count_once_and_each_read_takes_one(jobs, run, write_images):
    data = write_images(names=["0.png", "1.png", "2.png"])
    run("extract_code", "--ckpt", VQVAE, "--crop_scales 1.5,1.25 --mirror --name codes --npy arrays", data).ok()
    corner = Pictures(data, (12, 12))[1][0][None, :, :8, :8] / 127.5 - 1
    for path in (jobs.cwd / "codes", jobs.cwd / "arrays"):
        rows, samples = Codes(path), open_codes(str(path), False, None)
        assert (len(rows), len(samples), samples.name(1)) == (60, 3, "1.png")
        assert torch.equal(rows[20].input["bottom"], load(VQVAE).to_codes(corner)["bottom"][0])
        assert torch.equal(rows[30].input["bottom"], load(VQVAE).to_codes(corner.flip(3))["bottom"][0])
        for views in (20, 10):  # with text, only those that are not flipped
            drawn, *_ = Reader(samples, replace=False)[[(1, seed) for seed in range(200)]]
            assert {str(x) for x in drawn.input["bottom"]} == {str(rows[20 + n].input["bottom"]) for n in range(views)}
            samples.caption = lambda index: "a caption"
            samples.use_captions()
    run("extract_code", "--ckpt", VQVAE, "--crop_scales 0.9 --name no", data).refused("--crop_scales", "above 1")


def test_only_lfq_and_fsq_are_split_and_plain_image_codes_get_llamagens_network():
    def config(tokenizer, grid, **flags):
        args = train_transformer.make_parser().parse_args([])
        vars(args).update(flags, architecture={}, path="codes", start=SimpleNamespace(file=None))
        return train_transformer.make_config(args, DataSpec("codes", grids={"a": grid}, n_embed=2**14), tokenizer, None)

    learnt, lfq = config(load(VQVAE), (4, 4)), config(load(MAGVIT), (2, 4, 4))
    assert (learnt.radices, learnt.style, lfq.radices, lfq.style) == ([2**14], "llamagen", [128, 128], "lockstep")
    assert config(load(VQVAE), (4, 4), max_digit=200).radices == [128, 128]
    with pytest.raises(UserError, match=r"codes: a sample has 90,000 codes.*extract_code"):
        config(None, (300, 300))


def test_on_a_gpu_the_precision_and_the_micro_batch_follow_the_device(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert [
        amp_name(default_precision(768, gpu)),
        amp_name(default_precision(96, gpu)),
        amp_name(default_precision(768, torch.device("cpu"))),
    ] == [
        "bf16",
        "off",
        "off",
    ]
    with torch.device("meta"):
        xl = Transformer(TransformerConfig(n_embed=2**14, max_digit=2**14, **train_transformer.PRESETS["XL"]))

    def cap(gb, deterministic=False):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gb * 10**9))
        return micro_batch_cap(Namespace(device=gpu, amp="bf16", deterministic=deterministic), xl, 256 * 1280 * 36)

    assert 8 <= cap(40) < 32 <= cap(80) and cap(40, True) == cap(80, True)


def test_amp_reaches_the_transformer_and_the_tokenizer_in_all_three_scripts(run, write_images, monkeypatch):
    data, seen = write_images(), {}
    for name, real in (("linear", torch.nn.functional.linear), ("conv2d", torch.nn.functional.conv2d)):

        def spy(*inputs, name=name, real=real):
            out = real(*inputs)
            if isinstance(inputs[1], torch.nn.Parameter):  # and not a score's arithmetic
                seen[name] = out.dtype
            return out

        monkeypatch.setattr(torch.nn.functional, name, spy)
    model = ["--ckpt", ROOT / "tests/formats/transformer.pt", "--tokenizer", VQVAE, "--n_sample 2"]
    for amp, dtype in (("bf16", torch.bfloat16), ("off", torch.float32)):
        run("extract_code", "--ckpt", VQVAE, "--amp", amp, "--name", amp, data).ok()
        assert seen.pop("conv2d") == dtype
        run("sample", model, "--amp", amp, f"{amp}.png").ok()
        assert [seen.pop("linear"), seen.pop("conv2d")] == [dtype] * 2
        text = run("evaluate", model, "--amp", amp, data, "--features none").ok().text
        assert seen.pop("linear") == dtype and json.loads(text.splitlines()[-1])["settings"].get("amp", "off") == amp


def test_the_stored_format_resumes_and_draws(jobs):
    shutil.copy(ROOT / "tests/formats/transformer.pt", jobs.cwd)
    jobs.run("train_transformer.py", ROOT / "tests/formats/codes", "--ckpt transformer.pt --iter 3 --out run").ok()
    flags = torch.load(jobs.cwd / "run/checkpoint/000003.pt", weights_only=True)["flags"]
    assert not (flags["muon"] or flags["token_dropout"] or flags["label_smoothing"]) and flags["style"] == "lockstep"
    assert sample(jobs, "transformer.pt", "--label red --tokenizer", VQVAE).shape == (16, 3, 8, 8)
