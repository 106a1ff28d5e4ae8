"""Time the training scripts' own loops, and sampling, saving and loading. It prints a table, then a line of JSON.

Flags that it does not know go to the training script. Run it under torchrun to time several ranks.

Example: torchrun --nproc_per_node=2 benchmark.py --models vqvae --size 64 --amp bf16
"""

import contextlib
import functools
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
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as c10d
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import checkpoints
import distributed as dist
import training
from distributed import collective
from distributed.job import job
from distributed.watchdog import Watchdog
from errors import UserError
from model import Tokenizer, load, sample_codes
from training import Run, flags

__all__: list[str] = []

# For each script: the steps after which its lazy regularisers repeat, and its flags on a CPU, on a GPU, and if quick.
_CASES = {
    "vqvae": (
        1,
        "--size 32 --batch 128",
        "--size 256 --batch 128",
        "--size 16 --batch 8 --channel 16",
    ),
    "gan": (
        16,
        "--size 32 --batch 16 --channel_max 128 --latent 512 --n_mlp 8",
        "--size 256 --batch 16 --channel_max 512 --latent 512 --n_mlp 8",
        "--size 8 --batch 8 --channel_max 8",
    ),
    "magvit": (
        1,
        "--size 32 --frames 9 --channel 32 --batch 2 --micro_batch 2 --gan_weight 0",
        "--size 128 --frames 17 --channel 64 --n_res_block 2 --space_compression 8 --bits 18 --batch 8 --gan_weight 0",
        "--size 8 --channel 8 --gan_weight 0",
    ),
    "transformer": (
        1,
        "--cfg small --width 96 --depth 4",
        "--width 768 --depth 12 --heads 12 --batch 256",
        "--batch 4",
    ),
    "pixelsnail": (
        1,
        "--channel 128 --n_res_channel 128",
        "--channel 256 --n_res_channel 256",
        "--batch 4",
    ),
}
_WARM_UP = 2  # steps


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _best_seconds(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = _now(device)
        work()
        times.append(_now(device) - start)
    return min(times)


def _best_convolution(device: torch.device, amp: str) -> float:
    """FLOP/s of the 3x3 convolution that suits this device best."""
    dtype = {"off": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[amp]
    batch, rates = 128 if device.type == "cuda" else 4, []
    for width, side in ((128, 32), (256, 16), (512, 8)):
        for layout in (torch.channels_last, torch.contiguous_format):
            shapes = (batch, width, side, side), (width, width, 3, 3)
            x, weight = (
                torch.randn(shape).to(device, dtype, memory_format=layout) for shape in shapes
            )
            seconds = _best_seconds(functools.partial(F.conv2d, x, weight, padding=1), device)
            rates.append(2 * weight.numel() * batch * side**2 / seconds)
    return max(rates)


class _FlopCounter(TorchDispatchMode):
    """torch's own counter puts hooks on the modules, which a gradient penalty trips over."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if formula := flop_registry.get(op.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


class _Probe:
    """Takes the place of `Run.steps`: it warms up, times whole steps, times their parts, and counts FLOPs."""

    def __init__(self, device: torch.device, period: int, steps: int) -> None:
        self.device, self.period, self.steps = device, period, -(-steps // period) * period
        self.total_steps = _WARM_UP + 2 * self.steps + period + 1
        self.parts: Counter[str] = Counter()
        self.figures: dict[str, Any] = {}
        self._real_steps = Run.steps

    def _timed(self, owner: Any, name: str, part: str) -> contextlib.AbstractContextManager:
        function = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = _now(self.device)
            result = function(*args, **kwargs)
            self.parts[part] += _now(self.device) - start  # type: ignore[assignment]
            if owner is c10d:
                self.parts.update(collectives=1, bytes=getattr(args[0], "nbytes", 0))
            return result

        return patch.object(owner, name, wrapper)

    def steps_of(self, run: Run) -> Iterator[int]:
        steps, device, figures = self._real_steps(run), self.device, self.figures
        figures |= {"batch": run.plan.batch, "micro_batch": run.micro_batch, "amp": run.args.amp}

        def timed(count: int) -> Any:
            start = _now(device)
            for _ in range(count):
                yield next(steps)
            return _now(device) - start

        yield from timed(_WARM_UP)
        _reset_peak(device)  # only now, as cuDNN's first trials take memory that training does not
        step_seconds = (yield from timed(self.steps)) / self.steps
        figures |= {
            "step_seconds": step_seconds,
            "images_per_second": run.plan.batch / step_seconds,
        }
        figures["peak_mb"] = max(dist.all_gather(_peak_bytes(device))) / 2**20

        # Apart from the steps above, because timing a part makes the host wait for the GPU.
        with (
            self._timed(Run, "receive", "data"),
            self._timed(c10d, "all_reduce", "communication"),
            self._timed(c10d, "all_gather_object", "communication"),
            self._timed(Watchdog, "announce", "checks"),
            self._timed(collective, "call_site", "checks"),
        ):
            seconds = yield from timed(self.steps)
        shares = {part: self.parts[part] / seconds for part in ("data", "communication", "checks")}
        figures["shares"] = {"compute": 1 - sum(shares.values()), **shares}
        figures |= {
            f"{name}_per_step": self.parts[name] / self.steps for name in ("collectives", "bytes")
        }

        with _FlopCounter() as counter, torch.compiler.set_stance("force_eager"):
            yield from timed(self.period)
        figures["gflops"] = counter.total / self.period / step_seconds / 1e9

        yield next(steps)
        start = _now(device)
        next(steps, None)  # the last step's save
        figures["save_seconds"] = _now(device) - start
        self.checkpoint = run.checkpoint


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _sampler(path: Path, count: int, device: torch.device) -> Callable[[], object]:
    network = load(path).to(device)
    config = network.config
    if isinstance(network, Tokenizer):
        frames = [checkpoints.open_checkpoint(path)["flags"]["frames"]] if network.video else []
        x = torch.randn(count, config.channels, *frames, *config.size, device=device)
        return lambda: network.from_codes(network.to_codes(x))
    if hasattr(network, "generate"):
        return lambda: network.generate(range(count))
    zeros = torch.zeros(count, *config.condition_grid, dtype=torch.long, device=device)
    given = zeros if config.hier == "bottom" else None, zeros[:, 0, 0] if config.n_class else None
    return lambda: sample_codes(network, range(count), *given)


def _measure(name: str, args: Namespace, extra: list[str], out: str) -> dict[str, Any]:
    period, *sizes = _CASES[name]
    device = args.device
    probe = _Probe(device, period, args.steps or (2 if args.quick else 16))
    words = [args.data, *str(sizes[2 if args.quick else device.type == "cuda"]).split(), *extra]
    launch = f"--device {device} --workers {args.workers} --timeout {args.timeout} --iter {probe.total_steps}".split()
    with (
        patch.object(
            sys, "argv", [f"train_{name}.py", *words, *launch, "--sample_every=0", "--out", out]
        ),
        patch.object(Run, "steps", lambda run: probe.steps_of(run)),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        importlib.import_module(f"train_{name}").main()

    figures = {"flags": " ".join(words), **probe.figures}
    figures["best_convolution_gflops"] = _best_convolution(device, figures["amp"]) / 1e9
    if dist.is_primary():
        figures["load_seconds"] = _best_seconds(
            lambda: checkpoints.open_checkpoint(probe.checkpoint), device
        )
        figures["checkpoint_mb"] = probe.checkpoint.stat().st_size / 2**20
        sample = _sampler(probe.checkpoint, 8, device)
        figures["samples_per_second"] = 8 / _best_seconds(sample, device, 2)
    dist.synchronize()
    return figures


def _store_rate() -> float:
    """The checks that the store answers in a second, with every rank asking as fast as it can."""
    assert job.watchdog is not None
    store, calls = job.watchdog.store, 2000
    dist.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        store.compare_set(
            "benchmark", "", "a call site of the usual length, such as train_vqvae.py:60"
        )
    dist.synchronize()
    return calls * dist.get_world_size() / (time.perf_counter() - start)


def _table(models: dict[str, dict[str, Any]]) -> str:
    rows: dict[str, Callable[[dict[str, Any]], str]] = {
        "images/s": lambda x: f"{x['images_per_second']:.1f}",
        "peak memory, MB": lambda x: f"{x['peak_mb']:.0f}",
        "GFLOP/s on rank 0": lambda x: f"{x['gflops']:.0f}",
        "  of the best convolution": lambda x: f"{x['gflops'] / x['best_convolution_gflops']:.0%}",
        **{
            part: functools.partial(_share, part)
            for part in ("data", "compute", "communication", "checks")
        },
        "collectives a step": lambda x: f"{x['collectives_per_step']:.1f}",
        "MB reduced a step": lambda x: f"{x['bytes_per_step'] / 2**20:.1f}",
        "sampling, images/s": lambda x: f"{x['samples_per_second']:.1f}",
        "saving, s": lambda x: f"{x['save_seconds']:.2f}",
        "loading, s": lambda x: f"{x['load_seconds']:.2f}",
    }
    lines = [["", *models], *([label, *map(cell, models.values())] for label, cell in rows.items())]
    return "\n".join(
        f"{label:26}" + "".join(f"{cell:>12}" for cell in cells) for label, *cells in lines
    )


def _share(part: str, figures: dict[str, Any]) -> str:
    return f"{figures['shares'][part]:.2%}"


@training.command
def _main() -> None:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("what to time").add_argument
    add("--models", type=flags.list_of(str), default=",".join(_CASES), help="which scripts")
    add("--data", default="demo", help="what to train on; the demo's codes are 4x4 and 8x8")
    add("--steps", type=flags.positive, help="steps to time (default: 16, or 2 if quick)")
    add("--quick", action="store_true", help="tiny models, to see that everything runs")
    parser.add_launch_flags()
    args, extra = parser.parse_known_args()
    if unknown := set(args.models) - set(_CASES):
        raise UserError(f"--models {min(unknown)} is unknown. Choose from {', '.join(_CASES)}.")
    args.device = device = training.join(args)

    scratch = dist.broadcast(dist.primary_only(tempfile.mkdtemp)()) or ""
    try:
        models = {name: _measure(name, args, extra, f"{scratch}/{name}") for name in args.models}
    finally:
        dist.primary_only(shutil.rmtree)(scratch, ignore_errors=True)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    setting = {
        "device": hardware,
        "ranks": dist.get_world_size(),
        "threads": torch.get_num_threads(),
    }
    setting |= {"torch": torch.__version__} | (
        {"store_calls_per_second": _store_rate()} if c10d.is_initialized() else {}
    )
    if dist.is_primary():
        print(
            ", ".join(f"{name} {value}" for name, value in setting.items()),
            _table(models),
            sep="\n",
        )
        print(json.dumps(setting | {"models": models}))


if __name__ == "__main__":
    _main()
