"""evaluate.py, and scores during training, as real processes."""

import json
import math
import shutil

import pytest
import torch
from jobs import assert_same_bits, log_rows
from PIL import Image

import media
from checkpoints import build_prior, open_checkpoint
from dataset import Pictures

VQVAE = "--size 16 --channel 8 --n_res_channel 4 --embed_dim 4 --n_embed 16 --batch 12 --sample_every 0"

# Stands in for timm's import, which takes longer than these tests, and for its weights.
SMALL_NETWORKS = """
    import runpy, sys, torch
    from metrics.features import Distance, Features
    from metrics import networks

    class Small(Features):
        name, resize = "small", "none"

        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.conv = torch.nn.Conv2d(3, 6, 3)

        def forward(self, images):
            rows = self.conv(images.expand(-1, 3, -1, -1)).relu().mean((2, 3))
            return rows, 10 * rows

    class Stages(Small):
        def forward(self, images):
            return [self.conv(images)]

    networks._timm_features = lambda choice: Small()
    networks._timm_distance = lambda choice: Distance("small", Stages())
    sys.argv.pop(0)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def write_images(folder, count, start=0, size=24):
    data = Pictures("demo", (size, size))
    for index in range(start, start + count):
        media.save_image(data[index][0] / 127.5 - 1, folder / data.name(index))
    return folder


def run(jobs, script, *arguments, ranks=1):
    return jobs.run(jobs.script(SMALL_NETWORKS, "small.py"), script, *arguments, ranks=ranks).ok()


def evaluate(jobs, *arguments, ranks=1):
    text = run(jobs, "evaluate", *arguments, ranks=ranks).text
    scores = json.loads(text.splitlines()[-1])
    return scores, scores.pop("settings"), text


def on_one_and_three_ranks(jobs, *arguments, batch=4):
    one, settings, text = evaluate(jobs, *arguments, "--batch 7")
    shutil.rmtree(jobs.cwd / ".cache", ignore_errors=True)
    three, same_settings, _ = evaluate(jobs, *arguments, "--batch", batch, ranks=3)
    assert three == {name: x and pytest.approx(x, rel=1e-4, abs=1e-7) for name, x in one.items()}
    assert settings == same_settings
    return one, settings, text


def test_a_set_against_itself_then_another_filter_then_a_changed_image(jobs):
    write_images(jobs.cwd / "real", 40)
    flags = ["real", "real", "--features none --size 16"]
    scores, settings, text = evaluate(jobs, flags)
    assert scores["fd_pixels"] < 1e-4 and scores["precision_pixels"] == scores["recall_pixels"] == 1
    assert settings["resample"] == "lanczos" and "too few" in text and "come from" not in text

    (jobs.cwd / "real").rename(jobs.cwd / "moved")
    flags[:2] = "moved", "moved"
    cached, _, text = evaluate(jobs, flags, ranks=2)
    assert cached == scores and "come from" in text

    scores, settings, text = evaluate(jobs, flags, "--resample nearest")
    assert scores["fd_pixels"] < 1e-4 and settings["resample"] == "nearest" and "come from" not in text

    before, second = Pictures(jobs.cwd / "moved", (16, 16)).fingerprint(), jobs.cwd / "moved/circle/0003.png"
    Image.new("RGB", (24, 24), "red").save(second)
    assert Pictures(jobs.cwd / "moved", (16, 16)).fingerprint() == before  # too quick a look for a cache
    assert evaluate(jobs, flags)[0]["fd_pixels"] < 1e-4
    assert len(list((jobs.cwd / ".cache").iterdir())) == 3


def test_a_damaged_or_unwritable_cache_costs_only_time(jobs):
    flags = [write_images(jobs.cwd / "real", 3), write_images(jobs.cwd / "fake", 1, 3), "--features none"]
    scores, _, text = evaluate(jobs, flags)
    assert set(scores.values()) == {None} and "Distances need 2" in text
    (file,) = (jobs.cwd / ".cache").iterdir()
    file.write_bytes(file.read_bytes()[:500])
    assert "come from" not in evaluate(jobs, flags)[2] and file.stat().st_size > 500
    assert "LOCKSTEP_CACHE" in jobs.run("evaluate.py", flags, env={"LOCKSTEP_CACHE": str(file)}).ok().text


def test_two_sets_count_each_readable_image_once_on_any_ranks(jobs):
    write_images(jobs.cwd / "real", 101), write_images(jobs.cwd / "fake", 23, 200)
    (jobs.cwd / "fake/cut.png").write_bytes(b"\x89PNG")
    scores, settings, text = on_one_and_three_ranks(jobs, "real", "fake", "--features small")
    assert (settings["n_real"], settings["n_sample"], settings["size"]) == (101, 23, [24, 24])
    assert all(scores[f"{name}_small"] for name in ("fd", "kd", "precision", "recall", "score"))
    assert text.count("cut.png") == 1


def test_a_vqvae_scores_alike_in_training_on_any_ranks_and_from_its_saved_reconstructions(jobs):
    val, flags = write_images(jobs.cwd / "val", 5, size=16), ["demo", VQVAE, "--iter 4 --deterministic"]
    run(jobs, "train_vqvae", flags, "--out plain")
    run(jobs, "train_vqvae", flags, "--out scored --val val --eval_every 2 --features small", ranks=2)
    last = jobs.cwd / "scored/checkpoint/000004.pt"
    assert_same_bits(jobs.cwd / "plain/checkpoint/000004.pt", last)
    rows = log_rows(jobs.cwd / "scored")
    assert torch.load(last.with_name("best.pt"))["step"] == min(rows, key=lambda row: row["val_loss"])["step"]

    scores, settings, _ = on_one_and_three_ranks(jobs, "--ckpt", last, val, "--features small")
    assert settings["n_sample"] == 5 and settings["step"] == 4
    assert scores.pop("perceptual_small") > 0 and {"ssim", "rfd_small", "bottom_perplexity"} < scores.keys()
    assert {name: rows[-1][f"val_{name}"] for name in scores} == pytest.approx(scores, rel=1e-4)

    jobs.run("sample.py", "--ckpt", last, "--input val out").ok()
    paired, _, _ = evaluate(jobs, "val", "out", "--paired --features small")
    assert paired["psnr"] == pytest.approx(scores["psnr"], abs=0.02)
    assert paired["rfd_small"] == pytest.approx(scores["rfd_small"], rel=1e-3)


def test_with_no_network_the_default_goes_on_and_a_typed_choice_stops_at_the_start(jobs):
    result = jobs.run("train_vqvae.py", "demo", VQVAE, "--iter 1 --val demo --features resnet18=gone.pth --out run")
    result.refused("gone.pth")
    assert not (jobs.cwd / "run").exists()
    jobs.script("raise ImportError", "torch_fidelity.py")
    scores, _, text = evaluate(jobs, "demo", "demo", "--size 8 --n_real 9 --n_sample 9")
    assert "going on with --features none" in text and "pip install torch-fidelity" in text and "fd_pixels" in scores


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["demo"], ["--ckpt", "second path"]),
        (["demo", "gone"], ["gone does not exist"]),
        (["demo", "demo"], ["--size"]),
        (["demo", "demo", "--old_relu"], ["--old_relu does not apply"]),
        (["demo", "demo", "--frame_stride 2"], ["--frame_stride", "without --frames"]),
        (["demo", "few", "--paired"], ["1024", "has 2"]),
    ],
)
def test_mistakes_get_one_message(jobs, arguments, words):
    write_images(jobs.cwd / "few", 2)
    assert jobs.run("evaluate.py", arguments).refused(*words)


GAN = "--size 8 --channel_max 8 --latent 8 --n_mlp 1 --batch 4 --sample_every 0 --deterministic"


def test_a_gan_scores_alike_in_training_on_any_ranks_and_from_its_saved_samples(jobs):
    val, flags = write_images(jobs.cwd / "val", 24, size=8), ["demo", GAN, "--cond --iter 4 --augment"]
    run(jobs, "train_gan", flags, "--out plain")
    run(jobs, "train_gan", flags, "--out scored --val val --eval_every 2 --features small", ranks=2)
    last = jobs.cwd / "scored/checkpoint/000004.pt"
    assert_same_bits(jobs.cwd / "plain/checkpoint/000004.pt", last)
    rows = log_rows(jobs.cwd / "scored")
    assert torch.load(last.with_name("best.pt"))["step"] == min(rows, key=lambda row: row["val_fd_small"])["step"]

    scores, _, _ = evaluate(jobs, "--ckpt", last, val, "--features small --n_sample 24 --batch 64")
    assert scores.pop("ppl_small") > 0
    assert {name: rows[-1][f"val_{name}"] for name in scores} == pytest.approx(scores, rel=1e-5)

    write_images(jobs.cwd / "all", 30)
    shutil.rmtree(jobs.cwd / "all/circle"), shutil.rmtree(jobs.cwd / "all/square")
    flags = ["--features small --n_sample 21 --seed 1 --truncation 0.7"]
    scores, settings, _ = on_one_and_three_ranks(jobs, "--ckpt", last, "all", flags, batch=7)
    assert (settings["n_sample"], settings["truncation"]) == (21, 0.7) and "ppl_small" in scores

    # Another network's distance has another scale, so the best so far no longer counts.
    text = run(jobs, "train_gan", "demo", "--out scored --iter 5 --features none").text
    assert "replaces" in text and torch.load(last.with_name("best.pt"))["step"] == 5


def test_a_gan_trains_with_val_where_there_is_no_network(jobs):
    jobs.script("raise ImportError", "torch_fidelity.py")
    val = write_images(jobs.cwd / "val", 5)
    text = run(jobs, "train_gan", "demo", GAN, "--channels 1 --iter 1 --out run --val", val).text
    assert text.index("going on with --features none") < text.index("steps ")
    assert log_rows(jobs.cwd / "run")[0]["val_fd_pixels"] > 0 and (jobs.cwd / "run/checkpoint/best.pt").exists()


def test_a_published_gan_scores_as_the_folder_of_its_samples(jobs, shared):
    gan, flags = shared / "upstream/stylegan2_nvlabs/uncond.pkl", "--features small --n_real 40"
    jobs.run("sample.py", "--ckpt", gan, "--seeds 21-41 --noise random --truncation 0.7 out").ok()
    direct, _, _ = evaluate(jobs, "--ckpt", gan, "demo", flags, "--n_sample 21 --seed 1 --trunc 0.7 --perceptual none")
    assert evaluate(jobs, "demo", "out", flags)[0] == pytest.approx(direct, rel=1e-3)


def test_priors_give_upstreams_loss_in_bits_and_score_with_their_vqvae(jobs, shared):
    folder = shared / "upstream"
    vqvae, codes = folder / "vqvae/vqvae.pt", folder / "datasets/codes_lmdb"
    top, bottom = (folder / f"pixelsnail/pixelsnail_{hier}.pt" for hier in ("top", "bottom"))
    golden = torch.load(folder / "datasets/codes_lmdb.expected.pt")
    logits = build_prior(open_checkpoint(bottom))(golden["bottom"], golden["top"])
    expected = float(torch.nn.functional.cross_entropy(logits, golden["bottom"])) / math.log(2)
    assert on_one_and_three_ranks(jobs, "--ckpt", bottom, codes)[0] == {"bits_per_code": pytest.approx(expected)}

    files = ["--vqvae", vqvae, "--top", top, "--bottom", bottom, folder / "datasets/source"]
    scores, _, _ = on_one_and_three_ranks(jobs, files, "--features small --n_sample 5")
    assert scores["bottom_bits_per_code"] == pytest.approx(expected) and scores["fd_small"] > 0

    flags = [codes, "--channel 16 --n_block 1 --n_res_block 1 --n_res_channel 8 --batch 4 --iter 2 --deterministic"]
    run(jobs, "train_pixelsnail", flags, "--out plain")
    run(jobs, "train_pixelsnail", flags, "--out scored --eval_every 1 --features small --val", codes, "--vqvae", vqvae)
    assert_same_bits(jobs.cwd / "plain/checkpoint/000002.pt", jobs.cwd / "scored/checkpoint/000002.pt")
    assert log_rows(jobs.cwd / "scored")[-1]["val_decoded_fd_small"] > 0
    jobs.run("train_pixelsnail.py", flags, "--features small --val", codes).refused("--vqvae")
    jobs.run("evaluate.py", "--ckpt", top, folder / "datasets/source").refused("extract_code.py")


def test_a_video_tokenizer_scores_each_frame_once_in_training_and_on_any_ranks(jobs):
    for name, start in (("a", 0), ("b", 40), ("short", 80)):
        images = Pictures("demo", (16, 16))
        for n in range(2 if name == "short" else 10):
            media.save_image(images[start + n][0] / 127.5 - 1, jobs.cwd / f"val/{name}/{n}.png")
    flags = ["demo", "--size 16 --frames 3 --time_compression 2 --batch 2 --iter 2 --sample_every 0 --deterministic"]
    run(jobs, "train_magvit", flags, "--out plain")
    run(jobs, "train_magvit", flags, "--out scored --val val --eval_every 1 --features small")
    last = jobs.cwd / "scored/checkpoint/000002.pt"
    assert_same_bits(jobs.cwd / "plain/checkpoint/000002.pt", last)

    scores, settings, text = on_one_and_three_ranks(jobs, "--ckpt", last, "val", "--features small")
    assert (settings["n_sample"], settings["frames"]) == (18, 3) and "short in val" in text
    assert (
        scores.pop("perceptual_small") > 0 and {"psnr", "ssim", "rfd_small", "rfvd_small", "code_use"} < scores.keys()
    )
    row = log_rows(jobs.cwd / "scored")[-1]
    assert {name: row[f"val_{name}"] for name in scores} == pytest.approx(scores, rel=1e-3)
    assert evaluate(jobs, "--ckpt", last, "val", "--features none --frames 10 --n_real 1")[1]["n_sample"] == 10


def test_measuring_turns_tf32_off_and_back_on_whichever_way_a_script_chose_it(jobs):
    script = """
        import torch
        from runtime.evaluation import eval_context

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
