"""What the releases' manuals show still works. They come out of the git history."""

import importlib
import re
import subprocess

import pytest
from support.jobs import ROOT, log_rows, sources

each_release = pytest.mark.parametrize("release", ["010fa17", "687e09e"])
NAMES = {
    "training": "Run setup command command_line set_lr cycle notice warn_unused progress_bar flags",
    "training.flags": "TrainingParser weight width",
    "model": "load KINDS Kind Tokenizer update_average",
    "distributed": "init get_rank get_local_rank get_world_size is_primary primary_only all_reduce reduce_dict "
    "any_rank all_gather broadcast synchronize average_gradients save_checkpoint load_checkpoint unwrap abort "
    "extra_time SyncBatchNorm",
    "dataset": "Pictures",
    "clips": "read_video",
    "video": "save_video",
    "media": "save_image",
    "errors": "UserError UnreadableError",
}


def released(release, *paths):
    shown = subprocess.run(
        ["git", "show", *(f"{release}:{x}" for x in paths)], cwd=ROOT, capture_output=True, text=True
    )
    if shown.returncode:
        pytest.skip(f"the git history does not reach {release}")
    return shown.stdout


def test_its_names_are_there():
    missing = [
        f"{module}.{name}"
        for module, names in NAMES.items()
        for name in names.split()
        if not hasattr(importlib.import_module(module), name)
    ]
    assert not missing


@each_release
def test_its_commands_use_flags_that_still_exist(jobs, release):
    pages = [f"docs/{x}.md" for x in "data evaluation gan magvit projection ranks transformer vqvae formats".split()]
    if release == "687e09e":
        pages += [f"docs/{x}.md" for x in "outputs pixels published sampling video".split()]
    manual = released(release, "README.md", *pages).replace("\\\n", "")
    scripts = {path.name for path in sources() if path.parent == ROOT and f"{path.name} " in manual}
    helps = {name: jobs.run(name, "--help").ok().text for name in scripts}
    for name, rest in re.findall(rf"\b({'|'.join(scripts)})([^`|\n]*)", manual):
        assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", helps[name])), name + rest
    launchers = {
        "--shutdown-timeout",
        "--signals-to-handle",
        "--kill-on-bad-exit",
        "--max-restarts",
        "--local-addr",
        "--mean",
    }
    assert set(re.findall(r"`(--[\w-]+)", manual)) <= set(re.findall(r"--[\w-]+", "".join(helps.values()))) | launchers


@each_release
def test_its_example_runs_unchanged(jobs, release):
    example = jobs.script(released(release, "examples/train_vae.py"), "train_vae.py")
    for steps in (2, 3):
        jobs.run("__main__.py", example, "demo", "--out run --log_every 1 --iter", steps).ok()
    jobs.run("sample.py", "--kinds", example, "--ckpt run/checkpoint/000003.pt out.png").ok()
    assert [row["step"] for row in log_rows(jobs.cwd / "run")] == [1, 2, 3] and (jobs.cwd / "out.png").exists()
