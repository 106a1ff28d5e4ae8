"""What a run writes holds no secret, no file from outside the project, and no path that was not typed."""

import pytest
import torch
from support.edits import before, minimal
from support.jobs import ROOT
from support.vqvae import TINY, train

from cli.secrets import is_secret, redacted

TOKEN = "hf_" + "aB3" * 12


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_secrets_and_outside_files_are_not_stored(jobs, tmp_path_factory):
    outside = tmp_path_factory.mktemp("home")
    (outside / "my_keys.py").write_text("KEY = 'from-my-keys'\n")
    parser = 'flags.TrainingParser("", "line", {}, batch=6, lr=0.1, iter=4)'
    flags = f"    parser = {parser}\n    parser.add_argument('--hf_token'), parser.add_argument('--hub')\n"
    flags += "    parser.add_argument('--wandb_key', default=__import__('my_keys').KEY)\n"
    script = minimal(jobs, (f"setup({parser})", "setup(parser)"), before("    args = training", flags))
    command, options = [script, "demo", "--out run"], {"path": [outside, ROOT]}
    jobs.run(command[0], command[1:], f"--hf_token hunter2 --hub={TOKEN}", **options).ok()
    stored = everything_in(jobs.cwd / "run")
    assert b"--hf_token '***'" in stored and not any(x in stored for x in (b"hunter2", b"from-my-keys", b"aB3aB3"))
    jobs.run(command[0], command[1:], "--iter 5 --hub x", **options).refused("--hf_token", "Type it again")


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("api_key", "x", True),
        ("db_password", "x", True),
        ("url", "https://me:pw@host/data", True),
        ("tokenizer", "vqvae.pt", False),
        ("monkey", "x", False),
        ("mask_token", 5, False),
    ],
)
def test_what_counts_as_a_secret(name, value, secret):
    assert is_secret(name, value) == secret
    words = redacted(["-t", str(value), f"--any={value}", "DATA"], {name: value})
    assert (words == ["-t", "***", "--any=***", "DATA"]) == secret


def test_a_run_with_relative_paths_holds_no_absolute_one_and_resumes_after_a_move(jobs, write_images):
    write_images()
    train(jobs, "first", "--iter 1", data="data")
    command = ["data", TINY, "--val data --finetune first/checkpoint/000001.pt --out second"]
    jobs.run("train_vqvae.py", command, "--iter 1").ok()
    assert str(jobs.cwd).encode() not in everything_in(jobs.cwd / "second")
    jobs.cwd = jobs.cwd.rename(jobs.cwd.with_name(f"{jobs.cwd.name}-moved"))
    assert "resuming" in jobs.run("train_vqvae.py", command, "--iter 2").ok().text


def test_a_snapshot_holds_no_label_vector(jobs, write_images):
    (write_images(names=2) / "dataset.json").write_text('{"labels": [["0.png", [1.5, 2]], ["1.png", [3, 4]]]}')
    jobs.run("train_gan.py", "data", "--size 8 --channel_max 8 --batch 2 --cond --iter 1 --out run").ok()
    whole, snapshot = (torch.load(jobs.cwd / f"run/{x}/000001.pt")["data"] for x in ("checkpoint", "snapshot"))
    assert whole["vectors"] == [[1.5, 2], [3, 4]] and not snapshot
    jobs.run("sample.py", "--ckpt run/snapshot/000001.pt out.png").refused("--label")
    jobs.run("sample.py", "--ckpt run/snapshot/000001.pt --label 1,2 out.png").ok()


def test_a_run_folder_inside_the_validation_data_is_refused(jobs, write_images):
    jobs.run("train_vqvae.py", "demo", "--val", write_images(), "--out data/run").refused("inside", "become data")
