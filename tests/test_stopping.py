"""A stopped run loses nothing that it saved, and goes on as if it had not stopped."""

import os
import random
import re
import signal
import time

import psutil
import pytest
import torch
from support.jobs import assert_same_bits, log_rows, wait_for
from support.stopping import ENDLESS, logged, saved_steps
from support.vqvae import TINY, losses, train


def grids(folder):
    return {path.name: path.read_bytes() for path in folder.glob("sample/*.png")}


def assert_stopped_cleanly(jobs, job, reason):
    text = job.wait().text
    (step,) = map(int, re.findall(rf"Stopped by {reason} and saved at step (\d+)", text))
    assert saved_steps(jobs) == [step] and "culprit" not in text
    assert [row["step"] for row in log_rows(jobs.cwd / "run")] == list(range(1, step + 1))
    wait_for(lambda: not job.processes(), 20)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_every_process_saves_and_exits(jobs, name):
    job = jobs.start("train_vqvae.py", ENDLESS, "--workers 1", ranks=2)
    wait_for(lambda: logged(jobs) > 2)
    for pid in job.rank_pids:
        os.killpg(pid, getattr(signal, name))
    assert_stopped_cleanly(jobs, job, name)
    job.wait().ok()


def test_a_signal_to_one_rank_stops_all(jobs):
    job = jobs.start("train_vqvae.py", ENDLESS, ranks=3)
    wait_for(lambda: logged(jobs) > 2)
    os.kill(job.rank_pids[2], signal.SIGTERM)
    assert_stopped_cleanly(jobs, job, "SIGTERM")


def test_time_limit(jobs):
    assert_stopped_cleanly(jobs, jobs.start("train_vqvae.py", ENDLESS, "--time_limit 2s", ranks=2), "--time_limit")


def test_n_gpu_starts_ranks_and_passes_on_slurms_warning(jobs):
    job = jobs.start("train_vqvae.py", ENDLESS, "--n_gpu 2 --workers 1")
    wait_for(lambda: logged(jobs) > 2)
    os.kill(job.rank_pids[0], signal.SIGUSR1)
    assert_stopped_cleanly(jobs, job, "SIGTERM")
    assert "on 2 ranks" in job.text and "Traceback" not in job.text


def test_ranks_and_workers_end_with_their_launcher_and_the_lock_with_them(jobs):
    job = jobs.start("train_vqvae.py", ENDLESS, "--workers 2", ranks=2)
    wait_for(lambda: logged(jobs) > 2)
    assert len(job.processes()) == 7
    jobs.run("train_vqvae.py", ENDLESS, ranks=2).refused("in use by another job", job.rank_pids[0])
    assert job.codes() is None

    os.kill(job.pid, signal.SIGKILL)
    train(jobs, "run", "--iter 2")
    wait_for(lambda: not job.processes(), 20)
    assert [row["step"] for row in log_rows(jobs.cwd / "run")] == [2]


KINDS = ("SIGKILL", "SIGKILL in a save", "SIGTERM", "Ctrl-C", "closed pipe", "killed worker")


def test_random_stops_end_with_the_bits_and_rows_of_an_unbroken_run(jobs, write_images):
    """LOCKSTEP_TEST_STOPS sets how many, for a soak. Most steps save, so some kills fall inside a save."""
    stops, choose, pipe = int(os.environ.get("LOCKSTEP_TEST_STOPS", 6)), random.Random(0), jobs.cwd / "pipe"
    flags = "--deterministic --mirror --micro_batch 4 --save_every 2 --keep 2 --log_every 3 --sample_every 3 --lr 1e-4"
    flags += f" --ema_decay 0.9 --eval_every 2 --val {write_images(names=40)}"  # so stops fall in those too
    os.mkfifo(pipe)
    # Half the launches save in the background, as large models do. It is one script: an edit would restart best.pt.
    background = "    training.save.BACKGROUND_BYTES *= 'BACKGROUND' not in __import__('os').environ\n    cap = 2**21"
    script, partial_saves = jobs.edited("train_vqvae.py", ("    cap = 2**21", background)), 0
    in_validation = 0
    for number in range(stops):
        kind, before = KINDS[number % len(KINDS)], max(saved_steps(jobs), default=0)
        workers, piped = choose.randint(kind == "killed worker", 1), kind == "closed pipe"
        reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        words = [ENDLESS, flags, "--workers", workers]
        words += ["--shard"] * choose.randint(0, 1)
        env = choose.choice([{}, {"BACKGROUND": "1"}])
        job = jobs.start(script, words, ranks=choose.randint(1, 3), stdout=pipe if piped else None, env=env)
        at_start = kind in ("SIGKILL", "SIGTERM") and choose.random() < 0.3
        wait_for(lambda at_start=at_start, before=before: at_start or max(saved_steps(jobs), default=0) > before)
        time.sleep(choose.uniform(0, 0.1))
        os.close(reader)
        rank = choose.choice(job.rank_pids)
        if kind == "SIGKILL in a save":
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline and not any(jobs.cwd.glob("run/checkpoint/.*")):
                pass
            os.kill(job.rank_pids[0], signal.SIGKILL)
        elif kind == "killed worker":
            psutil.Process(rank).children()[0].kill()
        elif kind in ("Ctrl-C", "closed pipe"):
            os.kill(job.pid, signal.SIGINT)
        else:
            launcher = job.pid if len(job.rank_pids) > 1 else rank  # one rank runs as plain `python` does, with none
            os.kill(choose.choice([launcher, rank]), getattr(signal, kind))
        wait_for(lambda job=job: not job.processes(), 60)
        assert "SIGKILL" in kind or kind == "killed worker" or at_start or job.wait().ok()
        partial_saves += any(jobs.cwd.glob("run/checkpoint/.*"))
        newest = sorted(jobs.cwd.glob("run/checkpoint/0*.pt"))[-1:]
        in_validation += any(torch.load(path)["run"]["unvalidated"] for path in newest)

    end = ["--iter", max(saved_steps(jobs), default=0) + 4]
    print(f"{stops} stops, {partial_saves} left a partial save, {in_validation} a step to validate; {end[1]} steps")
    unbroken = jobs.start("train_vqvae.py", "demo", TINY, flags, end, "--out unbroken --save_every 0")
    unbroken.wait(60 + end[1]).ok()
    assert_same_bits(train(jobs, "run", flags, end, ranks=2, script=script), *jobs.cwd.glob("unbroken/checkpoint/0*"))
    assert_same_bits(*jobs.cwd.glob("*/checkpoint/best.pt"))
    assert grids(jobs.cwd / "run") == grids(jobs.cwd / "unbroken")
    assert losses(jobs.cwd / "run") == losses(jobs.cwd / "unbroken")
    pinned = torch.load(max(jobs.cwd.glob("run/checkpoint/0*")))["run"]["pinned"]  # where --iter changed
    assert len(set(saved_steps(jobs)) - set(pinned)) <= 2 + 4


def test_a_damaged_checkpoint_falls_back_to_the_one_before(jobs):
    flags = "--save_every 2 --log_every 1 --iter 6"
    newest = train(jobs, "run", flags)
    whole, rows = newest.read_bytes(), losses(jobs.cwd / "run")
    (jobs.cwd / "whole.pt").write_bytes(whole)
    newest.write_bytes(whole[: len(whole) // 2])
    with open(jobs.cwd / "run/log.jsonl", "a") as log:
        log.write('{"step": 7, "ms')

    text = jobs.run("train_vqvae.py", "demo", TINY, "--out run", flags).ok().text
    assert re.search(r"000006.pt is damaged.*falling back", text) and "resuming from run/checkpoint/000004.pt" in text
    assert_same_bits(jobs.cwd / "whole.pt", newest)
    assert losses(jobs.cwd / "run") == rows and newest.with_suffix(".pt.damaged").exists()

    for path in newest.parent.glob("*.pt"):
        path.write_bytes(b"")
    jobs.run("train_vqvae.py", "demo", TINY, "--out run", flags).refused("every checkpoint", "damaged")
    assert losses(jobs.cwd / "run") == rows


def test_a_save_that_fails_ends_every_rank_and_deletes_nothing(jobs):
    older = train(jobs, "run", "--iter 2 --keep 1")
    limit = "    __import__('resource').setrlimit(1, (30000, 30000))  # RLIMIT_FSIZE\n    preview, _ ="
    script = jobs.edited("train_vqvae.py", ("    preview, _ =", limit))
    jobs.run(script, "demo", "--out run --iter 4", ranks=2).refused("000004.pt", "File too large")
    assert list(older.parent.iterdir()) == [older]


def test_max_restarts_recovers_by_itself(jobs):
    crash = "        if step == 5 and dist.get_rank() == 1 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
    crash += "            os.kill(os.getpid(), 9)\n        outputs = []\n"
    script = jobs.edited("train_vqvae.py", ("        outputs = []\n", crash), ("import torch\n", "import os, torch\n"))
    flags = "--deterministic --iter 8 --save_every 3"
    result = jobs.torchrun("--max-restarts 1", script, "demo", TINY, "--out run", flags).wait().ok()
    assert result.culprits == ["rank 1"] and "resuming from run/checkpoint/000003.pt" in result.text
    assert_same_bits(jobs.cwd / "run/checkpoint/000008.pt", train(jobs, "unbroken", flags))
    assert losses(jobs.cwd / "run") == losses(jobs.cwd / "unbroken")


def test_without_a_shared_disk_rank_0_decides_or_the_resume_is_refused(jobs):
    own_disk = (
        "    __import__('os').chdir(__import__('os').environ['DISKS'][dist.get_rank()])\n    args = training.setup("
    )
    script = jobs.edited("train_vqvae.py", ("    args = training.setup(", own_disk))
    for disk in "ab":
        (jobs.cwd / disk).mkdir()
    flags = ["demo", TINY, "--out run --deterministic"]
    for length in (2, 4):
        jobs.run(script, flags, "--iter", length, ranks=2, env={"DISKS": "ab"}).ok()
    assert_same_bits(jobs.cwd / "a/run/checkpoint/000004.pt", train(jobs, "unbroken", "--deterministic --iter 4"))
    jobs.run(script, flags, "--iter 6", ranks=2, env={"DISKS": "ba"}).refused("rank 1 sees step 4", "do not share")
    assert not os.listdir(jobs.cwd / "b")


def test_the_code_after_the_loop_runs_to_its_end_after_a_sigterm(jobs):
    script = jobs.edited("train_vqvae.py", ("    sample = run", "    __import__('time').sleep(3)\n    sample = run"))
    job = jobs.start(script, ENDLESS, "--save_every 2", ranks=2)
    wait_for(lambda: saved_steps(jobs))
    os.kill(job.pid, signal.SIGTERM)
    assert "To see its reconstructions" in job.wait().ok().text
