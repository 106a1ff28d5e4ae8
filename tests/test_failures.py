"""The five failures of the upstream repositories that Lockstep exists to end (docs/upstream.md)."""

import re

import pytest
import torch
from support.gan import train as train_gan
from support.jobs import ROOT, assert_same_bits
from support.lines import line_of
from support.vqvae import TINY, train


def test_sampling_on_the_primary_alone_does_not_hang_and_unseeded_ranks_start_alike(jobs):
    unseeded = "    torch.manual_seed(dist.get_rank() or torch.initial_seed())\n    model = VQVAE("
    script, flags = jobs.edited("train_vqvae.py", ("    model = VQVAE(", unseeded)), "--deterministic --iter 3"
    assert_same_bits(train(jobs, "two", flags, ranks=2, script=script), train(jobs, "one", flags, script=script))
    assert sorted(path.name for path in jobs.cwd.glob("two/sample/*")) == ["000001.png", "000003.png"]


def test_a_checkpoint_tagged_cuda_0_resumes_on_three_ranks_and_samples_with_no_gpu(jobs, monkeypatch):
    jobs.run("train_vqvae.py", "demo", TINY, "--iter 2 --out run").ok()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(torch.load(jobs.cwd / "run/checkpoint/000002.pt"), jobs.cwd / "gpu.pt")
    assert b"cuda:0" in (jobs.cwd / "gpu.pt").read_bytes()
    jobs.run("train_vqvae.py", "demo", "--ckpt gpu.pt --iter 3 --out more", ranks=3).ok()
    jobs.run("sample.py", "--ckpt gpu.pt --input demo out.png").ok()
    assert (jobs.cwd / "more/checkpoint/000003.pt").exists() and (jobs.cwd / "out.png").exists()


def test_a_preset_neither_follows_the_ranks_nor_changes_a_files_architecture(jobs):
    source = train_gan(jobs, "source", "--iter 1 --n_mlp 8")
    for ranks in (1, 2):
        flags = f"--cfg auto --batch 8 --iter 1 --deterministic --out on{ranks} --finetune"
        assert "did not fit" not in jobs.run("train_gan.py", "demo", flags, source, ranks=ranks).ok().text
    one, two = (jobs.cwd / f"on{ranks}/checkpoint/000001.pt" for ranks in (1, 2))
    assert_same_bits(one, two)
    assert torch.load(two)["architecture"]["n_mlp"] == 8


def test_an_early_return_before_sync_batch_norm_is_reported_and_the_cure_matches_one_rank(jobs):
    example = ROOT / "examples" / "sparse_voxels.py"
    broken = jobs.run(example, "--early_return", ranks=2)
    assert all(broken.codes) and len(broken.culprits) == 1
    assert line_of(example, "logits = stage(voxels)") in broken.text and "backward of SyncBatchNorm" in broken.text

    one, three = ([float(x) for x in re.findall(r"loss (\S+)", jobs.run(example, ranks=n).ok().text)] for n in (1, 3))
    assert three == pytest.approx(one, abs=1e-3) and one[-1] < 0.7 * one[0]


def test_the_tokenizer_has_no_wrapper_and_every_rank_has_the_average(jobs):
    line = "        if ema is not None:\n"
    show = "        print('RANK', type(model).__name__, step, sum(p.sum() for p in ema.parameters()).item())\n"
    script = jobs.edited("train_magvit.py", (line, show + line))
    text = jobs.run(script, "demo", "--size 8 --channel 8 --iter 2", ranks=2).ok().text
    first, second = re.findall(r"RANK (\w+) 2 (\S+)", text)
    assert first == second and first[0] == "MagViT"


def test_a_script_that_fails_while_it_holds_its_steps_exits(jobs):
    script = jobs.script("""
        import training, train_vqvae
        steps = training.Run.steps

        def failing(run):
            held = steps(run)
            yield next(held)
            raise ZeroDivisionError

        training.Run.steps = failing
        train_vqvae.main.__wrapped__()
    """)
    result = jobs.python(script, "demo", "--size 16 --channel 8 --out run").wait()
    assert result.codes == [1] and "ZeroDivisionError" in result.text
