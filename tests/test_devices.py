"""The three promises on this machine's GPUs. `make gpu-check` runs these, and with no GPU runs them on the CPU."""

import os

import pytest
from PIL import Image, ImageChops
from support.devices import GPUS, MODELS, Cpu, Gpus, sampling, trainings, write_codes
from support.jobs import assert_same_bits

pytestmark = pytest.mark.skipif(not GPUS and "LOCKSTEP_GPU_CHECK" not in os.environ, reason="needs a GPU")
DEVICES = Gpus() if GPUS else Cpu()


@pytest.mark.parametrize("amp", ["off", "bf16", "fp16"])
@pytest.mark.parametrize("model", MODELS)
def test_a_run_that_stops_and_goes_on_on_all_has_the_bits_of_one(jobs, model, amp):
    write_codes(jobs.cwd / "codes")
    flags = f"--deterministic --amp {amp} --iter 6 --device {DEVICES.name}"
    commands, unbroken = trainings(model, "one", flags)
    DEVICES.tour(jobs, commands, sampling(model, unbroken, 6, "one"))

    commands, _ = trainings(model, "all", flags, "--shard --time_limit 0.001s")
    assert "saved at step 1." in DEVICES.tour(jobs, commands, ranks=DEVICES.count).text
    commands, resumed = trainings(model, "all", flags, "--shard" if amp == "bf16" else [])
    assert "resuming" in DEVICES.tour(jobs, commands, sampling(model, resumed, 6, "all"), ranks=DEVICES.count).text

    for pair in zip(unbroken, resumed):
        assert_same_bits(*(jobs.cwd / folder / "checkpoint/000006.pt" for folder in pair))
    drawn = [sorted(jobs.cwd.glob(f"{out}/**/*.png")) for out in ("one", "all")]
    assert len(drawn[0]) == len(drawn[1]) >= 2
    for pair in zip(*drawn):
        assert max(ImageChops.difference(*map(Image.open, pair)).tobytes()) <= 1


def test_a_transformer_samples_compiled_and_in_bf16(jobs):
    write_codes(jobs.cwd / "codes")
    commands, folders = trainings("transformer", "run", f"--iter 2 --device {DEVICES.name}")
    for out, flags in {"plain": [], "compiled": "--compile", "bf16": "--amp bf16 --compile"}.items():
        *command, end = sampling("transformer", folders, 2, f"{out}.png")
        commands.append([*command, flags, end])
    DEVICES.tour(jobs, commands)
    plain, compiled, bf16 = (Image.open(jobs.cwd / f"{out}.png") for out in ("plain", "compiled", "bf16"))
    assert max(ImageChops.difference(plain, compiled).tobytes()) <= 1 and bf16.size == plain.size


def test_a_killed_rank_is_named(jobs):
    assert DEVICES.seconds_to_name_a_killed_rank(jobs) < 30


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_a_resume_leaves_nothing_extra_on_gpu_0(jobs):
    check = "    assert dist.is_primary() or not torch._C._cuda_hasPrimaryContext(0)\n    sample = run"
    script = jobs.edited("train_vqvae.py", ("    sample = run", check))
    for steps in (2, 4):
        result = DEVICES.start(jobs, script, "demo", "--size 16 --out run --iter", steps, ranks=2).wait().ok()
    assert "resuming" in result.text
