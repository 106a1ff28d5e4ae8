"""The CUDA path: on fake tensors and mocks anywhere, and for real where there is a GPU."""

import os

import pytest
import test_ranks
import test_train_gan
import test_train_magvit
import test_train_pixelsnail
import torch
from jobs import ROOT, assert_same_bits
from torch._subclasses.fake_tensor import FakeTensorMode

import distributed as dist
from distributed.gradients import FlatGradients
from model import VQVAE, VQVAEConfig
from runtime.loader import to_device
from training.plan import Plan
from training.update import draw_rows

GPUS = torch.cuda.device_count()


@pytest.mark.parametrize("quantizer", ["vq", "fsq"])
@pytest.mark.usefixtures("fake_gpus")
def test_a_step_keeps_to_its_device_and_never_reads_from_it(quantizer):
    """A fake tensor has no values, so any wait for the device would raise."""
    device = torch.device("cuda:1")
    model, norm = VQVAE(VQVAEConfig(channel=8, quantizer=quantizer)), dist.SyncBatchNorm(3)
    with FakeTensorMode(), torch.no_grad():
        for layer in [*model.modules(), norm]:
            for table in (layer._parameters, layer._buffers):
                table.update({name: torch.empty(x.shape, dtype=x.dtype, device=device) for name, x in table.items()})
        image, label = to_device([torch.zeros(2, 3, 16, 16, dtype=torch.uint8), torch.zeros(2)], device)
        out, loss, levels = model(image)
        report = model.update_codebooks([levels])
        parameters = list(model.parameters())
        flat = FlatGradients(parameters, [None, *map(torch.ones_like, parameters[1:])], [False])
        drawn = draw_rows(
            [levels[0].inputs], torch.zeros(4, levels[0].inputs.shape[1], device=device), Plan(2, 2, 1), 0
        )
        assert {x.device for x in (norm(out), loss, label, flat.buffer, drawn, *report.values())} == {device}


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


RECIPES = {
    "vqvae": test_ranks.TINY,
    "pixelsnail": test_train_pixelsnail.TINY,
    "gan": f"{test_train_gan.TINY} --mbstd 2 --augment --augment_p 0.5",
    "magvit": f"{test_train_magvit.TINY} --gan_start 2 --d_reg_every 2 --space_attention --time_attention 2",
}


def on_gpus(jobs, script, *flags, ranks):
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))}
    return jobs.torchrun(script, "demo", *flags, "--device cuda", ranks=ranks, env=env).wait().ok()


@pytest.mark.skipif(GPUS < 1, reason="needs a GPU")
@pytest.mark.parametrize("amp", ["off", "bf16", "fp16"])
@pytest.mark.parametrize("model", RECIPES)
def test_gpus_give_the_same_bits_on_any_ranks(jobs, model, amp):
    script, flags = ROOT / f"train_{model}.py", [RECIPES[model], f"--deterministic --amp {amp}"]
    on_gpus(jobs, script, flags, "--iter 8 --out one", ranks=1)
    on_gpus(jobs, script, flags, "--iter 4 --out more", ranks=2)
    on_gpus(jobs, script, flags, "--iter 8 --out more", ranks=3)
    assert_same_bits(*(jobs.cwd / out / "checkpoint/000008.pt" for out in ("one", "more")))


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_a_resume_leaves_nothing_extra_on_gpu_0(jobs):
    check = "    assert dist.is_primary() or not torch._C._cuda_hasPrimaryContext(0)\n    sample = training"
    script = jobs.edited("train_vqvae.py", ("    sample = training", check))
    on_gpus(jobs, script, RECIPES["vqvae"], "--iter 2 --out run", ranks=2)
    assert "resuming" in on_gpus(jobs, script, RECIPES["vqvae"], "--iter 4 --out run", ranks=2).text
