"""Runs scripts as real processes on loopback, under a time limit, and leaves none behind."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).resolve().parents[2]
LIMIT = int(os.environ.get("LOCKSTEP_TEST_LIMIT", 240))  # seconds
ENV = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
ENV |= {"HF_HUB_OFFLINE": "1", "TORCH_HOME": ".torch", "LOCKSTEP_CACHE": ".cache"}  # no network, nothing of the user's


@dataclass
class Result:
    codes: list
    text: str

    def ok(self):
        assert not any(self.codes), self.text
        return self

    def refused(self, *words):
        """One message with these words, no traceback of ours, and a non-zero exit on every rank."""
        messages = re.findall(r"^error: .*(?:\n[ \t].*)*", self.text, re.MULTILINE)
        assert all(self.codes) and len(messages) == 1, self.text
        assert "Traceback" not in self.text and "culprit" not in self.text, self.text
        assert all(str(word) in messages[0] for word in words), self.text
        return self

    @property
    def culprits(self):
        return re.findall(r"^culprit: (.*)", self.text, re.MULTILINE)


def wait_for(condition, seconds=LIMIT):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the time limit has passed"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Job:
    def __init__(self, files, pid, process=None):
        self.files, self.pid, self._process = files, pid, process

    @property
    def text(self):
        text = (self.files / "output").read_text(errors="replace")
        return re.sub(r"(?m)^.*(\[Gloo\]|peer ranks).*\n(\d*\n)*", "", text)  # torch 2.9's ranks say this, all at once

    @property
    def rank_pids(self):
        if self._process:
            return [self.pid]
        wait_for((self.files / "pids").exists)
        return json.loads((self.files / "pids").read_text())

    def codes(self):
        if self._process:
            return None if self._process.poll() is None else [self._process.returncode]
        return json.loads((self.files / "codes").read_text()) if (self.files / "codes").exists() else None

    def wait(self, seconds=LIMIT):
        try:
            codes = wait_for(self.codes, seconds)
        except AssertionError:
            raise AssertionError(f"still running after {seconds} s:\n{self.text}") from None
        return Result(codes, self.text)

    def processes(self):
        """The launcher, ranks and workers that are alive: all that write to this job's output."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if any(file.path == str(self.files / "output") and file.fd == 2 for file in process.open_files()):
                    found.append(process)
        return found


class Zygote:
    def __init__(self):
        command = [sys.executable, str(ROOT / "tests/support/zygote.py")]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | ENV)

    def fork(self, request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())


class Jobs:
    """Starts jobs in the folder `cwd`. A script is one of ours by name, or a path."""

    def __init__(self, zygote, cwd, scratch):
        self._zygote, self.cwd, self._scratch, self._jobs = zygote, cwd, scratch, []

    def _files(self):
        files = Path(tempfile.mkdtemp(dir=self._scratch))
        (files / "output").touch()
        return files

    def start(self, script, *arguments, ranks=1, env=None, path=(ROOT,), stdout=None):
        files = self._files()
        request = {"argv": [str(ROOT / script), *_words(arguments)], "ranks": ranks, "cwd": str(self.cwd)}
        request |= {
            "env": env or {},
            "files": str(files),
            "path": list(map(str, path)),
            "stdout": stdout and str(stdout),
        }
        self._jobs.append(Job(files, self._zygote.fork(request)))
        return self._jobs[-1]

    def run(self, script, *arguments, **options):
        return self.start(script, *arguments, **options).wait()

    def python(self, *arguments, env=None, through=sys.executable):
        """A fresh interpreter, for real launchers. It is slow. A program that it goes `through` finds it in PYTHON."""
        files, env = self._files(), os.environ | ENV | {"PYTHONPATH": str(ROOT), "PYTHON": sys.executable} | (env or {})
        with open(files / "output", "ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen([through, *_words(arguments)], cwd=self.cwd, env=env, **streams)
        self._jobs.append(Job(files, process.pid, process))
        return self._jobs[-1]

    def torchrun(self, *arguments, ranks=2, env=None):
        options = ["--nproc_per_node", ranks, "--master_addr", "127.0.0.1", "--master_port", free_port()]
        return self.python("-m", "torch.distributed.run", *options, *arguments, env=env)

    def script(self, text, name="script.py"):
        (self.cwd / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return self.cwd / name

    def edited(self, script, *replacements):
        """A copy of one of our scripts, as a researcher would change it."""
        text = (ROOT / script).read_text()
        for old, new in replacements:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        return self.script(text, script)

    def close(self):
        for job in self._jobs:
            for process in job.processes() if job.codes() is None or any(job.codes()) else ():
                with suppress(psutil.Error):
                    process.kill()


def _words(arguments):
    """Lists are spliced in, and a string that holds a flag is split at its spaces."""
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from _words(argument)
        else:
            yield from argument.split() if isinstance(argument, str) and " --" in f" {argument}" else [str(argument)]


def sources():
    """The project's Python files, as pyproject.toml lists them. A user's own files in the checkout are not."""
    text = (ROOT / "pyproject.toml").read_text()
    folders = [ROOT.joinpath(*name.split(".")) for name in re.findall(r'"lockstep\.(?!examples)([\w.]+)"', text)]
    scripts = re.findall(r'"(\w+)"', re.search(r"_SCRIPTS = \((.*?)\)", (ROOT / "__main__.py").read_text(), re.S)[1])
    modules = "__init__ __main__ clips dataset errors media tokenizer_training video".split()
    top = [ROOT / f"{name}.py" for name in [*scripts, *modules]]
    return [*top, *(path for folder in folders for path in folder.glob("*.py"))]


def copy_project(folder):
    for path in sources():
        (folder / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.relative_to(ROOT))


def log_rows(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def tensors(value, name=""):
    """Every tensor in a checkpoint, or in the file at a path, by its dotted name."""
    if isinstance(value, Path):
        value = torch.load(value, weights_only=True)
    if isinstance(value, torch.Tensor):
        return {name[1:]: value}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {key: tensor for part, item in items for key, tensor in tensors(item, f"{name}.{part}").items()}


def assert_same_bits(first, second):
    first, second = tensors(first), tensors(second)
    assert first and first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.numpy().tobytes() == second[name].numpy().tobytes(), name


def assert_close(first, second, tolerance=1e-3):
    """Each tensor agrees to `tolerance` times its largest value."""
    first, second = tensors(first), tensors(second)
    assert first and first.keys() == second.keys()
    for name, tensor in first.items():
        assert (tensor - second[name]).abs().max() <= tolerance * tensor.abs().max() + 1e-12, name
