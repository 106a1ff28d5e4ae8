"""evaluate.py, and scores during training."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from support.jobs import ROOT, assert_same_bits, log_rows
from support.scoring import isolated, on_one_and_three_ranks, run, score, score_as_job  # noqa: F401

import media
from dataset import Pictures
from errors import UserError
from model import load

VQVAE = "--size 16 --channel 8 --n_res_channel 4 --embed_dim 4 --n_embed 16 --batch 12 --sample_every 0"
GAN = "--size 8 --channel_max 8 --latent 8 --n_mlp 1 --batch 4 --sample_every 0 --deterministic"
MAGVIT = ROOT / "tests/formats/magvit.pt"


def write_demo(folder, count, start=0, size=24):
    data = Pictures("demo", (size, size))
    for index in range(start, start + count):
        media.save_image(data[index][0] / 127.5 - 1, Path(folder, data.name(index)))
    return folder


def test_the_cache_follows_the_files_and_the_filter_but_not_the_folders_name(jobs):
    write_demo("real", 40)
    scores, settings, text = score("real real --features none --size 16")
    assert scores["fd_pixels"] < 1e-4 and scores["precision_pixels"] == scores["recall_pixels"] == 1
    assert settings["resample"] == "lanczos" and "too few" in text and "come from" not in text

    Path("real").rename("moved")
    flags = "moved moved --features none --size 16"
    cached, _, text = score_as_job(jobs, flags, ranks=2)
    assert cached == pytest.approx(scores, abs=1e-6) and "come from" in text

    scores, settings, text = score(flags, "--resample nearest")
    assert scores["fd_pixels"] < 1e-4 and settings["resample"] == "nearest" and "come from" not in text

    Image.new("RGB", (24, 24), "red").save("moved/circle/0003.png")
    scores, _, text = score(flags)
    assert scores["fd_pixels"] < 1e-4 and "come from" not in text


def test_a_damaged_or_unwritable_cache_costs_only_time(monkeypatch):
    flags = [write_demo("real", 3), write_demo("fake", 1, 3), "--features none"]
    scores, _, text = score(flags)
    assert all(map(math.isnan, scores.values())) and "Distances need 2" in text
    (file,) = Path(".cache").glob("*.pt")
    file.write_bytes(file.read_bytes()[:500])
    assert "come from" not in score(flags)[2] and file.stat().st_size > 500
    monkeypatch.setenv("LOCKSTEP_CACHE", str(file))
    assert "LOCKSTEP_CACHE" in score(flags)[2]


def test_two_sets_count_each_readable_image_once_on_any_ranks(jobs):
    write_demo("real", 101), write_demo("fake", 23, 200)
    Path("fake/cut.png").write_bytes(b"\x89PNG")
    scores, settings, text = on_one_and_three_ranks(jobs, "real fake --features small")
    assert (settings["n_real"], settings["n_sample"], settings["size"]) == (101, 23, [24, 24])
    assert all(scores[f"{name}_small"] for name in ("fd", "kd", "precision", "recall", "score"))
    assert text.count("cut.png") == 1


def train_with_and_without_val(jobs, script, flags, metric):
    """Checks that validation changes no bit, and that best.pt has the lowest `metric`."""
    run(jobs, script, flags, "--out plain").ok()
    run(jobs, script, flags, "--out scored --val val --eval_every 2 --features small", ranks=2).ok()
    last = Path("scored/checkpoint/000004.pt")
    assert_same_bits(Path("plain/checkpoint/000004.pt"), last)
    rows = log_rows(Path("scored"))
    assert torch.load(last.with_name("best.pt"))["step"] == min(rows, key=lambda row: row[metric])["step"]
    return last, rows


def test_a_vqvae_scores_alike_in_training_and_on_any_ranks(jobs):
    val, flags = write_demo("val", 5, size=16), ["demo", VQVAE, "--iter 4 --deterministic"]
    last, rows = train_with_and_without_val(jobs, "train_vqvae", flags, "val_loss")

    scores, settings, _ = on_one_and_three_ranks(jobs, "--ckpt", last, val, "--features small")
    assert settings["n_sample"] == 5 and settings["step"] == 4
    assert scores.pop("perceptual_small") > 0 and {"ssim", "rfd_small", "bottom_perplexity"} < scores.keys()
    assert {name: rows[-1][f"val_{name}"] for name in scores} == pytest.approx(scores, rel=1e-4)


def test_a_network_that_was_asked_for_and_is_missing_stops_training_at_the_start(jobs):
    flags = "--iter 1 --val demo --features i3d=gone.pth --out run"
    jobs.run("train_vqvae.py", "demo", VQVAE, flags).refused("gone.pth")
    assert not Path("run").exists()


def test_nothing_to_score_is_refused(jobs):
    assert jobs.run("evaluate.py", "demo").refused("--ckpt", "second path")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo gone", "gone does not exist"),
        ("demo demo", "--size"),
        ("demo demo --old_relu", "--old_relu does not apply"),
        ("demo demo --frame_stride 2", "--frame_stride .* without --frames"),
        ("demo demo --perceptual lpips", "--perceptual .* without --paired"),
        (["demo --seed 1 --ckpt", MAGVIT], "--seed does not apply"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    with pytest.raises(UserError, match=message):
        score(arguments)


def test_a_gan_scores_alike_in_training_and_on_any_ranks(jobs):
    val, flags = write_demo("val", 24, size=8), ["demo", GAN, "--cond --iter 4 --augment"]
    last, rows = train_with_and_without_val(jobs, "train_gan", flags, "val_fd_small")

    scores, _, _ = score("--ckpt", last, val, "--features small --n_sample 24 --batch 64")
    assert scores.pop("ppl_small") > 0
    assert {name: rows[-1][f"val_{name}"] for name in scores} == pytest.approx(scores, rel=1e-5)

    shutil.rmtree("val/circle"), shutil.rmtree("val/square")
    flags = "--features small --n_sample 21 --seed 1 --truncation 0.7"
    scores, settings, _ = on_one_and_three_ranks(jobs, "--ckpt", last, val, flags, batch=7)
    assert (settings["n_sample"], settings["truncation"]) == (21, 0.7) and "ppl_small" in scores

    # Another network's distance has another scale, so the best so far no longer counts.
    write_demo(val, 24, size=8)
    run(jobs, "train_gan", "demo --out scored --iter 5 --features none").ok()
    assert torch.load(last.with_name("best.pt"))["step"] == 5
    assert log_rows(Path("scored"))[-1]["val_fd_pixels"] > 0


def test_a_published_gan_scores_as_the_folder_of_its_samples(jobs, shared):
    gan, flags = shared / "upstream/stylegan2_nvlabs/uncond.pkl", "--features small --n_real 40"
    jobs.run("sample.py", "--ckpt", gan, "--seeds 21-41 --noise random --truncation 0.7 out").ok()
    direct, _, _ = score("--ckpt", gan, "demo", flags, "--n_sample 21 --seed 1 --trunc 0.7 --perceptual none")
    assert score("demo out", flags)[0] == pytest.approx(direct, rel=1e-3)


def test_priors_give_upstreams_loss_in_bits_and_score_with_their_vqvae(jobs, shared):
    folder = shared / "upstream"
    vqvae, codes = folder / "vqvae/vqvae.pt", folder / "datasets/codes_lmdb"
    top, bottom = (folder / f"pixelsnail/pixelsnail_{hier}.pt" for hier in ("top", "bottom"))
    golden = torch.load(folder / "datasets/codes_lmdb.expected.pt")
    logits = load(bottom)(golden["bottom"], golden["top"])
    expected = float(torch.nn.functional.cross_entropy(logits, golden["bottom"])) / math.log(2)
    assert on_one_and_three_ranks(jobs, "--ckpt", bottom, codes)[0] == {"bits_per_code": pytest.approx(expected)}

    files = ["--vqvae", vqvae, "--top", top, "--bottom", bottom, folder / "datasets/source"]
    scores, _, _ = score(files, "--features small --n_sample 3")
    assert scores["bottom_bits_per_code"] == pytest.approx(expected) and scores["fd_small"] > 0
    with pytest.raises(UserError, match=r"extract_code\.py"):
        score("--ckpt", top, folder / "datasets/source")

    flags = [codes, "--channel 16 --n_block 1 --n_res_block 1 --n_res_channel 8 --batch 4 --iter 2 --deterministic"]
    run(jobs, "train_pixelsnail", flags, "--out plain").ok()
    scoring = ["--out scored --eval_every 1 --features small --val", codes, "--vqvae", vqvae]
    run(jobs, "train_pixelsnail", flags, scoring).ok()
    assert_same_bits(Path("plain/checkpoint/000002.pt"), Path("scored/checkpoint/000002.pt"))
    assert log_rows(Path("scored"))[-1]["val_decoded_fd_small"] > 0


def test_a_video_tokenizer_scores_each_frame_once_in_training_and_on_any_ranks(jobs):
    images = Pictures("demo", (16, 16))
    for name, start in (("a", 0), ("b", 40), ("short", 80)):
        for n in range(2 if name == "short" else 10):
            media.save_image(images[start + n][0] / 127.5 - 1, f"val/{name}/{n}.png")
    flags = "demo --size 16 --frames 3 --time_compression 2 --batch 2 --iter 2 --sample_every 0"
    run(jobs, "train_magvit", flags, "--out scored --val val --eval_every 1 --features small").ok()

    model = "--ckpt scored/checkpoint/000002.pt val"
    scores, settings, text = on_one_and_three_ranks(jobs, model, "--features small")
    assert (settings["n_sample"], settings["frames"]) == (18, 3) and "short in val" in text
    assert scores.pop("perceptual_small") > 0
    assert {"psnr", "ssim", "rfd_small", "rfvd_small", "code_use"} < scores.keys()
    row = log_rows(Path("scored"))[-1]
    assert {name: row[f"val_{name}"] for name in scores} == pytest.approx(scores, rel=1e-3)
    assert score(model, "--features none --frames 10 --n_real 1")[1]["n_sample"] == 10


def test_scoring_turns_tf32_off_and_back_on_whichever_way_a_script_chose_it(jobs):
    script = """
        import torch
        from model.precision import eval_context

        conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
        compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
        for name, value in (("fp32_precision", "tf32"), ("allow_tf32", True)):
            setattr(matmul, name, value)
            with eval_context(torch.device("cpu")):
                print(conv.fp32_precision, matmul.fp32_precision, int(compiled(torch.zeros(1))))
            print(conv.fp32_precision, getattr(matmul, name), int(compiled(torch.zeros(1))))
    """
    lines = [x for x in jobs.run(jobs.script(script)).ok().text.splitlines() if x.startswith(("ieee", "tf32"))]
    assert lines == ["ieee ieee 0", "tf32 tf32 1", "ieee ieee 0", "tf32 True 1"]
