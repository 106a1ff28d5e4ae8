"""Starts the same tiny trainings on GPUs, on stand-ins for them, or on the CPU. None needs lmdb or any data."""

import json
import os
import shutil
import signal
import time

import numpy as np
import torch

from model import load
from support.jobs import ROOT, free_port, wait_for

GPUS = torch.cuda.device_count()
VQVAE = ROOT / "tests/formats/vqvae/checkpoint/000002.pt"
_PRIOR = "--channel 16 --n_block 1 --n_res_block 1 --n_res_channel 8 --n_cond_res_block 1 --cond"
_TRANSFORMER = "--width 32 --depth 1 --heads 2 --cond"
# For each model: the data and flags of its trainings, and how to sample from their checkpoints.
MODELS = {
    "vqvae": (["demo --size 16 --channel 8 --n_embed 16 --gan_start 2 --ema_decay 0.9"], "--ckpt {} --input demo"),
    "vqgan": (
        [
            "demo --size 32 --widths 4,4,8 --groups 2 --attn_levels 2 --quantizer cosine --d_width 4 --gan_start 1 "
            "--d_style patchgan --gan_weight_at last_layer --gan_loss hinge --adversarial_share 1 --crop random"
        ],
        "--ckpt {} --input demo",
    ),
    "gan": (
        ["demo --size 8 --channels 1 --channel_max 8 --latent 8 --cond --mbstd 2 --augment --augment_p 0.5"],
        "--ckpt {}",
    ),
    "magvit": (
        [
            "demo --size 16 --frames 5 --channel 8 --channel_mult 1 --n_res_block 1 --space_compression 4 --bits 8 "
            "--gan_start 1 --d_reg_every 2 --space_attention --time_attention 2"
        ],
        "--ckpt {} --input demo",
    ),
    "transformer": (
        [
            f"codes {_TRANSFORMER} --objective masked",
            f"codes {_TRANSFORMER} --muon",
            f"codes/top {_TRANSFORMER} --shard",  # one level gets the default style, LlamaGen's
        ],
        "--ckpt {1} --guidance 2",
    ),
    "diffusion": (
        [f"demo --size 8 --patch 2 {_TRANSFORMER} --rms_norm --swiglu --rope --qk_norm --route 0.5 --shard"],
        "--ckpt {} --guidance 2 --steps 2",
    ),
    "pixelsnail": ([f"codes {_PRIOR} --hier top", f"codes {_PRIOR} --hier bottom"], "--top {} --bottom {}"),
}


def write_codes(folder):
    """Random codes of that VQ-VAE, as plain arrays."""
    tokenizer, generator = load(VQVAE), np.random.default_rng(0)
    folder.mkdir()
    for level, grid in tokenizer.grids.items():
        np.save(folder / f"{level}.npy", generator.integers(tokenizer.n_embed, size=(8, *grid)))
    np.save(folder / "label.npy", np.arange(8) % 2)
    meta = {"grids": tokenizer.grids, "n_embed": tokenizer.n_embed, "classes": ["circle", "square"]}
    (folder / "meta.json").write_text(json.dumps(meta))
    (folder / "top").mkdir()
    for name in ("top.npy", "label.npy"):
        shutil.copy(folder / name, folder / "top")
    (folder / "top/meta.json").write_text(json.dumps(meta | {"grids": {"top": tokenizer.grids["top"]}}))


def trainings(model, out, *flags):
    """Commands for tour.py, and the run folders that they fill."""
    folders = [f"{out}-{model}{n}" for n in range(len(MODELS[model][0]))]
    common = ["--batch 4 --workers 0", *flags]
    commands = [
        [f"train_{model}.py", own.split(), common, "--out", x, "then"] for own, x in zip(MODELS[model][0], folders)
    ]
    return commands, folders


def sampling(model, folders, step, out):
    files = [f"{folder}/checkpoint/{step:06d}.pt" for folder in folders]
    tokenizer = ["--tokenizer", VQVAE] * MODELS[model][0][0].startswith("codes")
    return ["sample.py", MODELS[model][1].format(*files), tokenizer, "--n_sample 2 --workers 0", out, "then"]


class Cpu:
    name, count = "cpu", 2

    def start(self, jobs, *command, ranks=1, env=None):
        return jobs.start(*command, ranks=ranks, env=env)

    def tour(self, jobs, *commands, ranks=1):
        return self.start(jobs, ROOT / "tests/support/tour.py", *commands, ranks=ranks).wait().ok()

    def seconds_to_name_a_killed_rank(self, jobs):
        """With no launcher over both ranks, as on two nodes, so that nothing but the watchdog can tell."""
        job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        command = [ROOT / "train_vqvae.py", "demo", "--size 16 --channel 8 --iter 1000000 --log_every 1 --workers 1"]
        survivor, victim = (
            self.start(jobs, *command, "--out run", env=job | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in (0, 1)
        )
        log = jobs.cwd / "run/log.jsonl"
        wait_for(lambda: survivor.codes() or (log.exists() and log.stat().st_size))
        os.kill(victim.rank_pids[0], signal.SIGKILL)
        began, result = time.monotonic(), survivor.wait(90)
        assert all(result.codes) and result.culprits == ["rank 1"], result.text
        return time.monotonic() - began


class Gpus(Cpu):
    name, count = "cuda", max(GPUS, 2)

    def start(self, jobs, *command, ranks=1, env=None):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))
        env = (env or {}) | {"CUDA_VISIBLE_DEVICES": visible}
        return jobs.torchrun(*command, ranks=ranks, env=env) if ranks > 1 else jobs.python(*command, env=env)


class StandIn(Cpu):
    """torch's real CUDA and NCCL host code, with values from the CPU. It says nothing of a GPU's numerics."""

    name = "stand-in"

    def __init__(self, shared):
        self._program = shared / "cuda-stand-in/run"

    def start(self, jobs, *command, ranks=1, env=None):
        # Whatever torch would compile fails, as on a machine with no C compiler.
        env = (env or {}) | {"RANKS": str(ranks), "TORCH_DISABLE_NATIVE_JIT": "0", "CC": "/bin/false"}
        return jobs.python(*command, env=env, through=self._program)
