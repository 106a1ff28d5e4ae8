"""Divergence, dead pipes, stuck workers and careless commands cost nothing that was saved."""

import math
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import support.pixelsnail
import support.transformer
import torch
from support.edits import BEFORE_EVAL, before, run, scaled_loss, val_loss, vqvae
from support.jobs import ENV, ROOT, assert_same_bits, log_rows, wait_for
from support.stopping import ENDLESS, logged, saved_steps
from support.vqvae import TINY, contents, train

from training.health import Health

STOCK = "train_vqvae.py"


@pytest.mark.parametrize("flags", ["--save_every 2", "--save_every 1 --keep 1"])
def test_the_last_healthy_checkpoint_outlives_a_divergence_and_is_named(jobs, flags):
    healthy = train(jobs, "run", flags, "--iter 4")
    text = run(jobs, STOCK, "--iter 40 --lr 1e3", ranks=2).text
    assert "--out run-2 --ckpt run/checkpoint/000004.pt" in text and "Traceback" not in text
    assert "000004.pt" in run(jobs, STOCK, "--iter 60").text and len(saved_steps(jobs)) <= 11
    assert train(jobs, "back", "--iter 6 --ckpt", healthy).exists()


def test_a_loss_that_explodes_but_stays_finite_is_noticed(jobs):
    script = vqvae(jobs, scaled_loss("1e4 if step > 6 else 1"))
    text = run(jobs, script, "--iter 20 --save_every 5 --keep 1").ok().text
    assert text.count("The trouble began at step 7. The last checkpoint from before is run/checkpoint/000005.pt") == 1


def test_a_loss_that_rises_a_long_way_spares_the_checkpoint_before_it(jobs):
    script = vqvae(jobs, scaled_loss("30 if step > 6 else 1"))
    run(jobs, script, "--iter 20 --save_every 5 --keep 1 --keep_older 1").ok()
    assert saved_steps(jobs) == [5, 20]


@pytest.mark.parametrize("model", [support.transformer, support.pixelsnail], ids=["transformer", "pixelsnail"])
def test_a_model_of_codes_that_does_far_worse_than_guessing_has_diverged(jobs, model):
    command = [
        f"train_{model.__name__.removeprefix('support.')}.py",
        "demo",
        model.TINY,
        "--save_every 2 --keep 1 --out run",
    ]
    jobs.run(*command, "--iter 4").ok()
    assert "last checkpoint from before is run/checkpoint/000004.pt" in jobs.run(*command, "--iter 24 --lr 30").text
    assert 4 in saved_steps(jobs)


def first_bad_step(losses):
    health = Health()
    for step, loss in enumerate(losses, 1):
        health.update(step, loss)
    return health.diverged and health.good_step + 1


def test_what_counts_as_diverged():
    assert not first_bad_step([1, 1, 1, 5000] * 20 + [1])  # a lazy regulariser's spikes
    assert not first_bad_step([5000] + [1] * 9)
    assert first_bad_step([1e-4] * 20 + [1e-3] * 20) == 21  # however small the loss is
    assert first_bad_step([1] * 9 + [math.nan] * 5) == 10
    assert first_bad_step([1.1**step for step in range(99)])
    assert first_bad_step([0.02] * 9 + [1e5] * 5 + [0.3] * 50) == 10  # it collapsed
    assert not first_bad_step([0.02] * 9 + [1e5] * 3 + [0.02] * 16)


@pytest.mark.parametrize("reader", ["dead", "asleep"])
def test_ctrl_c_saves_whatever_became_of_the_output(jobs, write_images, reader):
    script = vqvae(jobs, before(BEFORE_EVAL, "        print('x' * 3000, flush=True)\n"))
    words = [sys.executable, script, "demo", *TINY.split(), "--out", "run", "--iter", "99999", "--log_every", "1"]
    words += ["--val", write_images(), "--eval_every", "1"]
    env, output = os.environ | ENV | {"PYTHONPATH": str(ROOT)}, {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, cwd=jobs.cwd, env=env, **output) as process:
        try:
            wait_for(lambda: logged(jobs) > 2)
            if reader == "dead":
                process.stdout.close()
            else:
                wait_for(lambda: psutil.Process(process.pid).cpu_percent(0.5) < 5)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert saved_steps(jobs)[-1] - logged(jobs) in (0, 1)  # a stop in validation leaves its row to the resume


def stuck_job(jobs, *flags, ranks=1, data="data"):
    """Once the file `stuck` exists, the last rank's reads of `data` never return."""
    hang = f"""    read = type(data).__getitem__
    def stuck(self, index):
        if str(self) == "{data}" and os.path.exists("stuck") and dist.get_rank() == {ranks - 1}:
            open("reading", "w").close()
            open("stuck").read()
        return read(self, index)
    type(data).__getitem__ = stuck
"""
    script = vqvae(jobs, before("    cap = 2**21", hang), ("import torch\n", "import os, torch\n"))
    job = jobs.start(script, "data", ENDLESS[1:], "--deterministic", *flags, ranks=ranks)
    wait_for(lambda: logged(jobs) > 2)
    os.mkfifo(jobs.cwd / "stuck")
    wait_for((jobs.cwd / "reading").exists)
    wait_for(lambda: logged(jobs) == (psutil.cpu_percent(1), logged(jobs))[1])
    return job


@pytest.mark.parametrize(("workers", "ranks"), [(1, 1), (0, 2)])
def test_a_stop_does_not_wait_for_data_that_never_comes(jobs, write_images, workers, ranks):
    write_images()
    job = stuck_job(jobs, "--workers", workers, ranks=ranks)
    os.kill(job.pid, signal.SIGTERM)
    assert "Stopped by SIGTERM and saved" in job.wait(25).ok().text
    wait_for(lambda: not job.processes(), 10)
    flags = ["--deterministic --iter", saved_steps(jobs)[0] + 2]
    assert_same_bits(train(jobs, "run", flags, data="data"), train(jobs, "unbroken", flags, data="data"))


def test_a_stop_does_not_wait_for_validation_data_and_logs_no_partial_score(jobs, write_images):
    write_images(), write_images("val", 30)
    job = stuck_job(jobs, "--val val --eval_every 1 --workers 1", data="val")
    os.kill(job.pid, signal.SIGTERM)
    step = int(re.search(r"saved at step (\d+)", job.wait(25).ok().text)[1])
    rows = log_rows(jobs.cwd / "run")
    scores = [{name for name in row if name.startswith("val_")} for row in rows]
    assert rows[-1]["step"] == step - 1 and "val_loss" in scores[0]
    assert all(names == scores[0] for names in scores)


def test_a_second_ctrl_c_ends_a_rank_and_its_stuck_workers(jobs, write_images):
    write_images()
    job = stuck_job(jobs, "--workers 2")
    for _ in range(2):
        os.killpg(job.rank_pids[0], signal.SIGINT)
        psutil.cpu_percent(0.5)
    assert job.wait(20).codes == [130] and "Traceback" not in job.text
    wait_for(lambda: not job.processes(), 10)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_worker_gets_a_report_after_a_save(jobs, ranks):
    job = jobs.start(STOCK, ENDLESS, "--workers 1", ranks=ranks)
    wait_for(lambda: logged(jobs) > 2)
    psutil.Process(job.rank_pids[-1]).children()[0].kill()
    result = job.wait(60)
    assert all(result.codes) and result.culprits == [f"rank {ranks - 1}"] and "Traceback" not in result.text
    assert re.search(r"(?s)A loader worker died.*SIGKILL", (jobs.cwd / "run/failures.txt").read_text())
    assert saved_steps(jobs) == [log_rows(jobs.cwd / "run")[-1]["step"]]


@pytest.mark.parametrize("trace", ["log.jsonl", "sample/000001.png", "a run without its checkpoints"])
def test_a_new_run_writes_over_nothing(jobs, trace):
    if " " in trace:
        shutil.rmtree(train(jobs, "run", "--iter 1").parent)
    else:
        (jobs.cwd / "run" / trace).parent.mkdir(parents=True)
        (jobs.cwd / "run" / trace).write_text('{"step": 5}\n')
    earlier = contents(jobs.cwd)
    run(jobs, STOCK, "--iter 2").refused("another run", "--out")
    assert contents(jobs.cwd) == earlier


def test_an_attempt_that_never_saved_is_set_aside(jobs):
    run(jobs, vqvae(jobs, before(BEFORE_EVAL, "        1 / (step - 3)\n")), "--iter 9")
    rows = log_rows(jobs.cwd / "run")
    train(jobs, "run", "--iter 4 --lr 0.01")
    assert rows and log_rows(jobs.cwd / "run/earlier/1") == rows != log_rows(jobs.cwd / "run")[:1]


def test_a_resume_removes_only_its_own_leftovers(jobs):
    train(jobs, "run", "--iter 2")
    theirs = ["notes/.a.partial", "checkpoint/.mine.partial", "recon/.000000_a.12.partial/0.png", ".recon.1.partial/x"]
    for name in [*theirs, ours := "checkpoint/.000003.pt.12.partial"]:
        (jobs.cwd / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (jobs.cwd / "run" / name).touch()
    with open(jobs.cwd / "run/log.jsonl", "a") as log:
        log.write("# my note\n")
    train(jobs, "run", "--iter 4")
    assert [name for name in [*theirs, ours] if (jobs.cwd / "run" / name).exists()] == theirs
    assert "my note" in (jobs.cwd / "run/log.jsonl").read_text()


def test_a_command_that_would_train_nothing_fails_unless_it_is_the_one_that_finished(jobs):
    last = train(jobs, "run", "--iter 2 --lr 1e-3")
    assert "already at step 2" in run(jobs, STOCK, "--iter 2 --lr 1e-3 --workers 1").ok().text
    for flags in ("--iter 2 --lr 1e-2", "--iter 1"):
        run(jobs, STOCK, flags, ranks=2).refused("nothing would be trained", "another --out", flags.split()[-2])
    run(jobs, STOCK, "--ckpt", last, out="branch").refused("nothing would be trained", "--iter")


def test_an_older_file_of_the_same_run_needs_a_new_folder(jobs, write_images):
    script = vqvae(jobs, val_loss("step"))
    last = train(jobs, "run", "--iter 2 --save_every 1 --eval_every 1 --val", write_images(), script=script)
    for flag, name in (("--ckpt", "best.pt"), ("--ckpt", "000001.pt"), ("--finetune", "000002.pt")):
        run(jobs, script, "--iter 3", flag, last.with_name(name)).refused("To branch", "new --out")
    for length in (3, 4):  # it was the newest when this command first ran
        assert torch.load(train(jobs, "run", "--iter", length, "--ckpt", last, script=script))["step"] == length
    run(jobs, script, "--iter 5 --lr 0.5 --ckpt", last).refused("To branch")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        *((STOCK, ["demo", f"{flag}="]) for flag in ("--ckpt", "--finetune", "--out", "--val")),
        (STOCK, [""]),
        ("sample.py", ["--ckpt", ROOT / "tests/formats/gan/snapshot/000002.pt", ""]),
        ("evaluate.py", ["demo", "demo", "--features="]),
    ],
)
def test_an_empty_path_is_refused(jobs, script, words):
    assert jobs.run(script, words).refused("empty", "variable") and not os.listdir(jobs.cwd)
