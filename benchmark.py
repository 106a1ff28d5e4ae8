"""Time the training scripts' own loops, and sampling, saving and loading.

It prints a table, then a line of JSON. Flags that it does not know go to the training script.
Run it under torchrun to time several ranks.

Example: torchrun --nproc_per_node=2 benchmark.py --models vqvae --size 64 --amp bf16
"""

import contextlib
import importlib
import io
import json
import platform
import resource
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as c10d
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import distributed as dist
import training
from cli.launch import join
from cli.models import open_checkpoint
from distributed import collective
from distributed.watchdog import Watchdog
from errors import UserError
from model import Tokenizer, load
from model.ops.linear import linear
from model.pixelsnail_sampler import sample_codes
from model.precision import DTYPES
from training import Run, flags

WARM_UP = 2  # steps
SAMPLES = 8  # in the batch that times sampling


class Case(NamedTuple):
    """A training script's flags on a CPU, on a GPU, and with --quick."""

    cpu: str
    gpu: str
    quick: str
    period: int = 1  # the steps after which its lazy regularisers repeat


CASES = {
    "vqvae": Case(
        "--size 32 --batch 128", "--size 256 --batch 128", "--size 16 --batch 8 --channel 16"
    ),
    "vqgan": Case(
        "--cfg small",
        "--size 256 --widths 128,128,256,256,512 --n_res_block 2 --groups 32 --z_channels 256 "
        "--batch 16 --gan_weight 0",
        "--size 8 --widths 4,8 --batch 4",
    ),
    "gan": Case(
        "--size 32 --batch 16 --channel_max 128 --latent 512 --n_mlp 8",
        "--size 256 --batch 16 --channel_max 512 --latent 512 --n_mlp 8",
        "--size 8 --batch 8 --channel_max 8",
        period=16,
    ),
    "magvit": Case(
        "--size 32 --frames 9 --channel 32 --batch 2 --micro_batch 2 --gan_weight 0",
        "--size 128 --frames 17 --channel 64 --n_res_block 2 --space_compression 8 --bits 18 "
        "--batch 8 --gan_weight 0",
        "--size 8 --channel 8 --gan_weight 0",
    ),
    "transformer": Case(
        "--cfg small --width 96 --depth 4",
        "--width 768 --depth 12 --heads 12 --batch 256",
        "--batch 4",
    ),
    "diffusion": Case(
        "--cfg small",
        "--size 256 --patch 16 --overlap 0 --width 768 --depth 12 --heads 12 --batch 256 --rope "
        "--swiglu --rms_norm --qk_norm --route 0.5",
        "--size 8 --depth 1 --batch 4",
    ),
    "pixelsnail": Case(
        "--channel 128 --n_res_channel 128", "--channel 256 --n_res_channel 256", "--batch 4"
    ),
}

# The table's rows: a label, and a format for a model's figures.
ROWS = {
    "images/s": "{images_per_second:.1f}",
    "peak memory, MB": "{peak_mb:.0f}",
    "GFLOP/s on rank 0": "{gflops:.0f}",
    "of the peak FLOP/s": "{mfu:.1%}",
    "data loading": "{shares[data]:.2%}",
    "compute": "{shares[compute]:.2%}",
    "communication": "{shares[communication]:.2%}",
    "hang checks": "{shares[checks]:.2%}",
    "collectives a step": "{collectives_per_step:.1f}",
    "bytes reduced a step": "{bytes_per_step:,.0f}",
    "sampling, images/s": "{samples_per_second:.1f}",
    "saving, s": "{save_seconds:.2f}",
    "loading, s": "{load_seconds:.2f}",
}


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The faster of two calls."""
    ticks = [now(device)]
    for _ in range(2):
        work()
        ticks.append(now(device))
    return min(ticks[1] - ticks[0], ticks[2] - ticks[1])


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_flops(device: torch.device, amp: str) -> float:
    """The rate of a large matrix product in this precision, which is the most a model can reach."""
    side = 8192 if device.type == "cuda" else 768
    x = torch.randn(side, side, device=device, dtype=DTYPES[amp])
    return 4 * 2 * side**3 / best_seconds(lambda: [linear(x, x) for _ in range(4)], device)


class FlopCounter(TorchDispatchMode):
    """torch's own counter puts hooks on the modules, and those fail under a gradient penalty."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        # An operator that works in place, or on a CPU only, counts as its plain form.
        if op.namespace == "mkldnn":  # model/ops/linear.py
            self.total += 2 * args[0].numel() * len(args[1])
        plain = op.overloadpacket.__name__.replace("_for_cpu", "").removesuffix("_")
        if formula := flop_registry.get(getattr(torch.ops.aten, plain, None)):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


class StepTimer:
    """Wraps `Run.steps`. It warms up, times whole steps, times their parts, and counts FLOPs."""

    def __init__(self, device: torch.device, period: int, steps: int) -> None:
        self.device, self.period, self.steps = device, period, -(-steps // period) * period
        self.total_steps = WARM_UP + 2 * self.steps + period + 1
        self.totals: dict[str, float] = defaultdict(float)
        self.run_steps = Run.steps

    def timing(self, owner: Any, name: str, part: str) -> contextlib.AbstractContextManager:
        """Within this context, the time spent in the function `owner.name` counts as `part`."""
        function = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = now(self.device)
            result = function(*args, **kwargs)
            self.totals[part] += now(self.device) - start
            if owner is c10d:
                self.totals["collectives"] += 1
                self.totals["bytes"] += getattr(args[0], "nbytes", 0)
            return result

        return patch.object(owner, name, wrapper)

    def timed_steps(self, run: Run) -> Iterator[int]:
        steps, device = self.run_steps(run), self.device

        def take(count: int) -> Generator[int, None, float]:
            """Lets the script run `count` steps, and returns their seconds."""
            start = now(device)
            for _ in range(count):
                yield next(steps)
            return now(device) - start

        yield from take(WARM_UP)
        reset_peak(device)  # only now, as cuDNN's autotuning takes memory that training does not
        step_seconds = (yield from take(self.steps)) / self.steps
        peak = max(dist.all_gather(peak_bytes(device)))

        # The parts are timed in other steps, because that makes the host wait for the GPU.
        with (
            self.timing(Run, "receive", "data"),
            self.timing(c10d, "all_reduce", "communication"),
            self.timing(c10d, "all_gather_object", "communication"),
            self.timing(Watchdog, "announce", "checks"),
            self.timing(collective, "call_site", "checks"),
        ):
            seconds = yield from take(self.steps)
        shares = {x: self.totals[x] / seconds for x in ("data", "communication", "checks")}

        with FlopCounter() as counter, torch.compiler.set_stance("force_eager"):
            yield from take(self.period)

        yield next(steps)
        start = now(device)
        next(steps, None)  # this saves the last step
        self.checkpoint = run.checkpoint
        self.figures = {
            "save_seconds": now(device) - start,
            "batch": run.plan.batch,
            "micro_batch": run.micro_batch,
            "amp": run.args.amp,
            "step_seconds": step_seconds,
            "images_per_second": run.plan.batch / step_seconds,
            "peak_mb": peak / 2**20,
            "shares": {"compute": 1 - sum(shares.values()), **shares},
            "collectives_per_step": self.totals["collectives"] / self.steps,
            "bytes_per_step": self.totals["bytes"] / self.steps,
            "gflops": counter.total / self.period / step_seconds / 1e9,
        }


def sampler(path: Path, device: torch.device) -> Callable[[], object]:
    """A call that generates a batch with the model at `path`, or reconstructs one."""
    network = load(path).to(device)
    config = network.config
    if isinstance(network, Tokenizer):
        frames = [open_checkpoint(path).spec.frames or 1] if network.video else []
        x = torch.randn(SAMPLES, config.channels, *frames, *config.size, device=device)
        return lambda: network.from_codes(network.to_codes(x))
    if hasattr(network, "generate"):
        return partial(network.generate, range(SAMPLES))
    zeros = torch.zeros(SAMPLES, *config.condition_grid, dtype=torch.long, device=device)
    top = zeros if config.hier == "bottom" else None
    labels = zeros[:, 0, 0] if config.n_class else None
    return partial(sample_codes, network, range(SAMPLES), top, labels)


def measure(name: str, args: Namespace, extra: list[str], out: str) -> dict[str, Any]:
    """Runs `train_NAME.py` in this process, with the flags of its case and the `extra` ones."""
    case, device = CASES[name], args.device
    timer = StepTimer(device, case.period, args.steps or (2 if args.quick else 16))
    sizes = case.quick if args.quick else case.gpu if device.type == "cuda" else case.cpu
    words = [args.data, *sizes.split(), *extra]
    launch = (
        f"--device {device} --workers {args.workers} --timeout {args.timeout} "
        f"--iter {timer.total_steps} --sample_every 0"
    )
    with (
        patch.object(sys, "argv", [f"train_{name}.py", *words, *launch.split(), "--out", out]),
        patch.object(Run, "steps", lambda run: timer.timed_steps(run)),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        importlib.import_module(f"train_{name}").main()

    figures, path = {"flags": " ".join(words), **timer.figures}, timer.checkpoint
    if dist.is_primary():
        figures["peak_gflops"] = peak_flops(device, figures["amp"]) / 1e9
        figures["mfu"] = figures["gflops"] / figures["peak_gflops"]
        figures["load_seconds"] = best_seconds(partial(open_checkpoint, path), device)
        figures["checkpoint_mb"] = path.stat().st_size / 2**20
        figures["samples_per_second"] = SAMPLES / best_seconds(sampler(path, device), device)
    dist.synchronize()
    return figures


@dist.primary_only
def report(models: dict[str, dict[str, Any]], device: torch.device) -> None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    setup = {
        "device": name,
        "ranks": dist.get_world_size(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    print(", ".join(f"{key} {value}" for key, value in setup.items()))
    print(" " * 22 + "".join(f"{model:>15}" for model in models))
    for label, cell in ROWS.items():
        print(f"{label:22}" + "".join(f"{cell.format(**x):>15}" for x in models.values()))
    print(json.dumps(setup | {"models": models}))


@training.command
def main() -> None:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("what to time").add_argument
    add("--models", type=flags.list_of(str), default=",".join(CASES), help="which scripts")
    add("--data", default="demo", help="what to train on; the demo's codes are 4x4 and 8x8")
    add("--steps", type=flags.positive, help="steps to time (default: 16, or 2 with --quick)")
    add("--quick", action="store_true", help="tiny models, to see that everything runs")
    parser.add_launch_flags()
    args, extra = parser.parse_known_args()
    if unknown := set(args.models) - set(CASES):
        raise UserError(f"--models {min(unknown)} is unknown. Choose from {', '.join(CASES)}.")
    args.device, args.workers = join(args)

    scratch = dist.broadcast(dist.primary_only(tempfile.mkdtemp)()) or ""
    try:
        models = {name: measure(name, args, extra, f"{scratch}/{name}") for name in args.models}
    finally:
        dist.primary_only(shutil.rmtree)(scratch, ignore_errors=True)
    report(models, args.device)


if __name__ == "__main__":
    main()
