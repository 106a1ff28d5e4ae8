"""The CUDA path with no GPU: on the stand-in where it is at hand, and on mocks anywhere."""

import json
import re
import shutil

import pytest
import torch
from support.devices import MODELS, VQVAE, StandIn, sampling, trainings, write_codes
from support.jobs import log_rows

from model.transformer import Transformer
from model.transformer_config import TransformerConfig


@pytest.fixture
def stand_in(shared):
    if not (shared / "cuda-stand-in").is_dir() or not shutil.which("g++") or (torch.version.cuda or "")[:2] != "13":
        pytest.skip("the stand-in for CUDA needs its folder, g++ and a build of torch for CUDA 13")
    return StandIn(shared)


def reports(result):
    return {report["rank"]: report for report in map(json.loads, re.findall(r"stand-in (\{.*?\})", result.text))}


@pytest.mark.parametrize(
    ("models", "amp"),
    [(["vqvae", "vqgan", "gan", "magvit"], "fp16"), (["transformer", "diffusion", "pixelsnail"], "bf16")],
)
def test_each_script_runs_on_two_gpus_and_a_rank_keeps_to_its_own(jobs, write_images, stand_in, models, amp):
    write_images(names=[f"{('circle', 'square')[n % 2]}/{n}.png" for n in range(4)])
    write_codes(jobs.cwd / "codes")
    tour, runs = [["extract_code.py", "--ckpt", VQVAE, "data", "--name lmdb --workers 0", "then"]], {}
    for model in models:
        for steps in (1, 2):
            commands, runs[model] = trainings(model, "run", f"--deterministic --amp {amp} --iter {steps}")
            tour += commands
        tour.append(sampling(model, runs[model], 2, f"{model}.gif" if model == "magvit" else f"{model}.png"))
        if model in ("vqvae", "gan", "transformer"):
            scoring = ["--ckpt", f"{runs[model][0]}/checkpoint/000002.pt", "--workers 0 data"]
            own = {"gan": "--n_sample 4", "transformer": ["--n_sample 4 --tokenizer", VQVAE]}.get(model, [])
            tour.append(["evaluate.py", scoring, "--features none", own, "then"])
            tour += [["projector.py", scoring, "--perceptual none --step 2 --out projected", "then"]] * (model == "gan")
    result = stand_in.tour(jobs, tour, ranks=2)
    assert [reports(result)[rank]["gpus_touched"] for rank in (0, 1)] == [[0], [1]] and reports(result)[1]["nccl"]
    assert result.text.count("resuming") == sum(len(MODELS[model][0]) for model in models)
    assert all(log_rows(jobs.cwd / run)[-1]["step"] == 2 for folders in runs.values() for run in folders)


def test_a_step_waits_for_the_device_once_for_each_update(jobs, stand_in):
    """The stand-in counts them in the fourth of its counters."""
    write_codes(jobs.cwd / "codes")
    script = jobs.script("""
        import ctypes, runpy, sys, training
        counts, steps = (ctypes.c_long * 16).in_dll(ctypes.CDLL(None), "mock_counts"), training.Run.steps

        def counted(run):
            for step in steps(run):
                if step in (3, 4):  # no regulariser falls in step 3, and cuDNN has made its trials
                    waits = counts[3] - waits if step == 4 else counts[3]
                yield step
            print("waits", waits)

        training.Run.steps = counted
        runpy.run_path(f"{training.__path__[0]}/../tests/support/tour.py")
    """)
    tour = [trainings(model, "run", "--iter 4 --log_every 9 --sample_every 0")[0] for model in MODELS]
    text = stand_in.start(jobs, script, tour).wait().ok().text
    assert list(map(int, re.findall(r"waits (\d+)", text))) == [2, 2, 2, 2, 1, 1, 1, 1, 1, 1]


def test_half_precision_nearly_halves_magvits_activations_and_a_rank_uses_its_cores(jobs, stand_in):
    script = jobs.script("""
        import os, torch, training
        from model.magvit import MagViT, MagViTConfig

        os.sched_getaffinity = lambda _: range(24)
        args = training.setup(training.flags.TrainingParser("", "any", {}), ["demo"])
        config = MagViTConfig(size=(32, 32), channel=16, n_res_block=1, bits=8)
        model, clip = MagViT(config).to(args.device), torch.zeros(2, 3, 9, 32, 32, device=args.device)

        def kept(half):
            before = torch.cuda.memory_allocated()
            with torch.autocast("cuda", torch.bfloat16, half):
                out = model(clip)
            return torch.cuda.memory_allocated() - before

        kept(False)  # cuBLAS takes its workspace
        print("figures", args.workers, kept(True) / kept(False))
    """)
    workers, share = re.search(r"figures (\d+) (\S+)", stand_in.start(jobs, script).wait().ok().text).groups()
    assert int(workers) == 23 and float(share) < 0.65


def test_a_vqgan_keeps_one_layout_and_precision(jobs, stand_in):
    script = jobs.script("""
        import torch

        from model.vqgan import VQGAN, VQGANConfig

        model, seen = VQGAN(VQGANConfig(size=(8, 8), widths=(8, 8), groups=2, attn_levels=(1,))).cuda(), set()
        for layer in (x for x in model.modules() if isinstance(x, torch.nn.GroupNorm)):
            layer.register_forward_hook(lambda _, __, out: seen.add((out.dtype, out.stride(1))))
        with torch.autocast("cuda", torch.bfloat16):
            model(torch.zeros(2, 3, 8, 8, device="cuda"))
        assert seen == {(torch.bfloat16, 1)}, seen

    """)
    stand_in.start(jobs, script).wait().ok()


def test_decoding_avoids_cudnns_attention():
    config = TransformerConfig(levels=("a",), grids=((2, 2),), n_embed=8, width=32, depth=1, heads=2)
    model, seen = Transformer(config).eval(), set()
    model.blocks[0].register_forward_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    model.generate([0])
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_magvit_refuses_half_precision_on_torch_2_9(jobs, stand_in):
    script = jobs.script("""
        import torch, train_magvit
        torch.__version__ = type(torch.__version__)("2.9.1")
        train_magvit.main()
    """)
    stand_in.start(jobs, script, "demo", "--amp bf16").wait().refused("torch 2.10", "--amp off")


def test_a_rank_that_is_killed_under_nccl_is_named(jobs, stand_in):
    assert stand_in.seconds_to_name_a_killed_rank(jobs) < 30


@pytest.mark.parametrize(("gpus", "backend"), [(2, "cpu:gloo,cuda:nccl"), (1, "gloo")])
def test_init_takes_the_local_ranks_gpu_and_the_backend_that_can_work(jobs, gpus, backend):
    script = jobs.script(f"""
        import os, types, torch, distributed as dist
        rank, chosen, real = int(os.environ["LOCAL_RANK"]), [], torch.distributed.init_process_group
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: {gpus}
        torch.cuda.set_device = chosen.append
        torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=device.index)

        def init_process_group(backend, device_id, timeout, **options):
            assert chosen == [torch.device("cuda", rank % {gpus})] and timeout.total_seconds() > 5000
            assert (backend, device_id) == ("{backend}", chosen[0] if {gpus} > 1 else None)
            real("gloo", **options)

        torch.distributed.init_process_group = init_process_group
        assert dist.all_gather(dist.init(timeout=5000).index) == [0, 1 % {gpus}]
    """)
    jobs.run(script, ranks=2).ok()
