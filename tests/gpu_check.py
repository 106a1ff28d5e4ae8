"""`make gpu-check`: runs test_devices.py and benchmark.py, and prints one table to paste into a report.

Its arguments, if any, name the models to check.
"""

import json
import os
import platform
import subprocess
import sys
import time

import pytest
import torch
from support.devices import GPUS, MODELS
from support.jobs import ROOT, free_port

HALVES = ["bf16", "fp16"] if GPUS and torch.cuda.get_device_capability()[0] >= 8 else ["fp16" if GPUS else "bf16"]


class Outcomes(dict):
    def pytest_runtest_logreport(self, report):
        case = report.nodeid.partition("::")[2].rstrip("]").rpartition("[")[2]
        if report.when == "call" or not report.passed:
            self[case] = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}[report.outcome]


def speeds(models, ranks):
    """Images a second for each model, or nothing if the benchmark fails, in which case it has printed why."""
    launch = f"-m torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1 --master_port {free_port()}"
    flags = ["--models", ",".join(models), *(["--amp", HALVES[0], "--steps", "8"] if GPUS else ["--quick"])]
    command = [sys.executable, *launch.split(), ROOT / "benchmark.py", *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    figures = {} if result.returncode else json.loads(result.stdout.splitlines()[-1])["models"]
    return {model: f"{figures[model]['images_per_second']:.1f}" if figures else "FAILED" for model in models}


def versions():
    text = f"Python {platform.python_version()}, torch {torch.__version__}"
    if not GPUS:
        return f"No GPU was found, so this checked the CPU ({platform.machine()}), and timed tiny models. {text}."
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    cuda = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"
    return f"{GPUS} x {torch.cuda.get_device_name()}, timed in {HALVES[0]}. {text}, {cuda}."


def main(models):
    if unknown := set(models) - set(MODELS):
        return f"error: {min(unknown)} is not one of {', '.join(MODELS)}"
    began, outcomes, amps = time.monotonic(), Outcomes(), ["off", *HALVES]
    os.environ["LOCKSTEP_GPU_CHECK"] = "1"
    print(versions(), flush=True)
    chosen = " or ".join(["killed", "gpu_0", "compiled", *(f"{model}-{amp}" for model in models for amp in amps)])
    workers = max(1, min(6, (os.cpu_count() or 1) // max(GPUS, 2)))
    code = pytest.main([str(ROOT / "tests/test_devices.py"), "-q", "-k", chosen, f"-n{workers}"], [outcomes])
    timed = {ranks: speeds(models, ranks) for ranks in {1, GPUS or 2}}

    rows = [["", *models], ["---"] * (1 + len(models))]
    for amp in amps:
        label = f"Train, stop, resume and sample in {amp.replace('off', 'float32')}: same bits"
        rows.append([label, *(outcomes.get(f"{model}-{amp}", "not run") for model in models)])
    rows += [[f"Images a second on {ranks} rank{'s' * (ranks > 1)}", *timed[ranks].values()] for ranks in sorted(timed)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    print(f"\n{versions()}\n")
    for row in rows:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |")
    print(f"\nA killed rank is named: {outcomes.get('test_a_killed_rank_is_named', 'not run')}.", end=" ")
    print(
        f"A resume leaves GPU 0 alone: {outcomes.get('test_a_resume_leaves_nothing_extra_on_gpu_0', 'not run')}.",
        end=" ",
    )
    print(f"Compiled sampling: {outcomes.get('test_a_transformer_samples_compiled_and_in_bf16', 'not run')}.", end=" ")
    print(f"It took {(time.monotonic() - began) / 60:.1f} minutes.")
    return int(code) or any("FAILED" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODELS)))
