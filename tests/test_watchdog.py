"""Every way of hanging ends the job with one report that names the rank and the line.

These jobs mostly wait, so a test starts all of its jobs before it looks at any.
"""

import os
import re
import shutil
import signal

import pytest
from support.jobs import ROOT, free_port, wait_for
from support.lines import line_of

LOOP = """
    import os, signal, sys, time
    import torch
    import distributed as dist

    fault, culprit, timeout = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
    dist.init(timeout=timeout)
    for step in range(6):
        if step == 3 and dist.get_rank() == culprit:
            if fault == "collective":
                dist.all_reduce(torch.ones(4))  # collective
            if fault == "sleep":
                time.sleep(1e6)  # sleep
            if fault == "exception":
                raise ValueError("a bug")  # exception
            if fault == "leave":
                break
            if fault == "spin":
                while True: sum(range(1000))  # spin
            if fault.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, fault))
                time.sleep(1e6)
        dist.all_reduce(torch.ones(4))  # waiting
"""


def check_report(result, script, fault, culprit):
    assert any(result.codes) and result.culprits == [f"rank {culprit}"], result.text
    own_line = fault in ("collective", "sleep", "exception", "spin")
    place = line_of(script, f"# {fault if own_line else 'waiting'}")
    assert re.search(rf"^  {f'rank {culprit} ' if own_line else 'rank'}.*{place}\b", result.text, re.M), result.text


@pytest.mark.parametrize(
    "faults",
    [
        [("collective", 0), ("exception", 2), ("leave", 0), ("leave", 2), ("SIGKILL", 2)],
        [("sleep", 0), ("spin", 1), ("SIGSTOP", 2)],
    ],
    ids=["at once", "at the time-out"],
)
def test_a_fault_on_one_of_three_ranks_names_that_rank_alone(jobs, faults):
    script = jobs.script(LOOP)
    started = [jobs.start(script, *fault, 60 if len(faults) > 3 else 5, ranks=3) for fault in faults]
    for (fault, culprit), job in zip(faults, started):
        check_report(job.wait(50), script, fault, culprit)
        assert job.codes().count(-signal.SIGKILL) == (fault == "SIGKILL")  # the launcher had to kill nobody


def test_under_real_torchrun(jobs):
    script = jobs.script(LOOP)
    check_report(jobs.torchrun(script, "SIGKILL", 0, 60).wait(), script, "SIGKILL", 0)


def test_under_srun_where_rank_0_serves_the_store(jobs):
    script, started = jobs.script(LOOP), {}
    for fault in ("leave", "SIGSTOP", "SIGKILL", "none"):
        slurm = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NODELIST": "127.0.0.[1-3]", "MASTER_PORT": str(free_port())}
        envs = [slurm | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)} for rank in range(3)]
        started[fault] = [jobs.start(script, fault, 0, 4 if fault == "SIGSTOP" else 60, env=env) for env in envs]
    for fault, tasks in started.items():
        results = [task.wait(50) for task in tasks[fault == "SIGSTOP" :]]
        assert [name for result in results for name in result.culprits] == ([] if fault == "none" else ["rank 0"])
        assert all(bool(result.codes[0]) == (fault != "none") for result in results[-2:])


def test_a_rank_whose_nccl_call_fails_is_blamed_with_the_whole_error(jobs):
    script = jobs.script("""
        import time, torch, distributed as dist
        dist.init()

        def queued(tensor):
            if dist.get_rank() == 1:
                raise torch.distributed.DistBackendError("NCCL error\\nno space in /dev/shm")

        torch.distributed.all_reduce = queued
        dist.all_reduce(torch.ones(4))
        time.sleep(1e6)  # as in a wait for the GPU
    """)
    result = jobs.run(script, ranks=3)
    assert result.culprits == ["rank 1"] and "no space in /dev/shm" in result.text


def test_a_teardown_that_hangs_ends_with_its_stack(jobs):
    script = jobs.script("""
        import time, torch, distributed as dist
        dist.init()
        dist.synchronize()
        dist.init(timeout=1)
        torch.distributed.destroy_process_group = lambda: time.sleep(1e6)
    """)
    result = jobs.start(script, ranks=2).wait(60)
    assert all(result.codes) and "in _close" in result.text


def test_no_thread_outlives_a_job_that_ends_just_after_sigterm(jobs):
    """One that comes back from torch's code while the interpreter shuts down aborts the process."""
    script = jobs.script("""
        import atexit, signal, threading, time, distributed as dist
        atexit.register(lambda: print(f"threads: {threading.active_count()};"))
        signal.signal(signal.SIGTERM, lambda *_: None)
        dist.init()
        dist.synchronize()
        before = set(threading.enumerate())
        signal.raise_signal(signal.SIGTERM)
        while set(threading.enumerate()) <= before:
            time.sleep(0.01)
    """)
    assert jobs.start(script, ranks=2).wait(60).ok().text.count("threads: 1;") == 2


def test_two_threads_that_report_at_once_print_one_report_even_if_the_disk_is_slow(jobs):
    script = jobs.script("""
        import threading, time, distributed as dist
        from distributed.job import job
        dist.init()
        job.watchdog._keep = lambda text: time.sleep(1)
        if dist.is_primary():
            threading.Thread(target=job.watchdog.end_job, args=["error: the same", True]).start()
            job.watchdog.end_job("error: the same", True)
        time.sleep(1e6)
    """)
    jobs.start(script, ranks=2).wait(60).refused("the same")


def test_a_healthy_run_says_nothing(jobs):
    assert jobs.run(jobs.script(LOOP), "none", 0, 8, ranks=3).ok().text == ""


def test_two_ranks_that_disagree_are_both_shown(jobs):
    script = jobs.script(LOOP)
    result = jobs.run(script, "collective", 1, 8, ranks=2)
    assert all(result.codes) and result.culprits == ["undecided, neither side is the minority"]
    assert line_of(script, "# collective") in result.text and line_of(script, "# waiting") in result.text


def test_the_minority_is_named_even_when_it_comes_first_and_a_witness_is_slow(jobs):
    script = jobs.script("""
        import sys, time, torch, distributed as dist
        from distributed.job import job
        dist.init()
        store, delay = job.watchdog.store, [0.5, 0, 2][dist.get_rank()]

        class Slow:
            def __getattr__(self, name):
                time.sleep(delay if name == "compare_set" else 0)
                return getattr(store, name)

        if sys.argv[1] == "in its check":  # and so counts for neither side yet
            job.watchdog.store = Slow()
        else:
            time.sleep(delay)
        dist.all_reduce(torch.ones(5 if dist.get_rank() == 1 else 4))
    """)
    for job in [jobs.start(script, where, ranks=3) for where in ("before its check", "in its check")]:
        result = job.wait()
        assert result.culprits == ["rank 1"] and "[5]" in result.text and "[4]" in result.text


def test_a_single_process_that_hangs_is_reported(jobs):
    script = jobs.script(LOOP)
    check_report(jobs.run(script, "sleep", 0, 1), script, "sleep", 0)


def test_slow_work_survives_with_extra_time_and_independent_work_without(jobs):
    script = jobs.script("""
        import sys, time, distributed as dist
        dist.init()
        dist.synchronize()
        dist.init(timeout=3)
        if sys.argv[1] == "independent":
            for _ in range(3):
                time.sleep(0.7)
                time.sleep(0.7)
        elif dist.is_primary():
            with dist.extra_time(60):
                time.sleep(4.5)
            dist.synchronize()
        else:
            dist.synchronize()  # barriers may be on different lines
    """)
    for job in [jobs.start(script, work, ranks=2) for work in ("independent", "extra time")]:
        assert job.wait().ok().text == ""


def test_sigterm_to_a_healthy_job_ends_it_without_a_report(jobs):
    script = jobs.script("""
        import time, torch, distributed as dist
        dist.init()
        while True:
            dist.all_reduce(torch.ones(1))
            print("going")
            time.sleep(0.1)
    """)
    job = jobs.start(script, ranks=3)
    wait_for(lambda: job.text.count("going") > 3)
    os.kill(job.pid, signal.SIGTERM)
    result = job.wait(20)
    assert result.codes == [143] * 3 and not result.culprits


def test_a_forked_pool_can_still_be_terminated(jobs):
    script = jobs.script("""
        import multiprocessing, time, distributed as dist
        dist.init()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, [1e6])
            time.sleep(0.3)
        time.sleep(2)
        dist.synchronize()
    """)
    assert jobs.run(script, ranks=2).ok().text == ""


def test_a_stall_in_a_training_script_is_kept_in_the_run_folder(jobs):
    line = "        run.average_gradients(model)\n"
    hang = "        if _ == 3 and dist.get_rank() == 1: time.sleep(1e6)\n"
    text = (ROOT / "examples/train_vae.py").read_text().replace(line, hang + line)
    script = jobs.script(f"import time, distributed as dist\n{text}")
    result = jobs.run(script, "demo", "--timeout 5 --out run", ranks=2)
    kept = (jobs.cwd / "run/failures.txt").read_text()
    assert result.culprits == ["rank 1"] and "culprit: rank 1" in kept
    assert line_of(script, "sleep(1e6)") in kept and line_of(script, line.strip()) in kept


OWN_DDP = """
    import sys, time, torch
    import lockstep_dist as dist

    if sys.argv[1] == "own group":
        torch.distributed.init_process_group("gloo")
    dist.init(timeout=4 if sys.argv[1] == "sleep" else 60)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for step in range(5):
        if step == 3 and dist.get_rank() == 1 and sys.argv[1] == "sleep":
            time.sleep(1e6)  # sleep
        if step == 3 and dist.get_rank() == 1 and sys.argv[1] == "leave":
            sys.exit()
        model(torch.ones(1, 2)).sum().backward()  # waiting
    dist.save_checkpoint({"model": model}, "model.pt")
    dist.synchronize()
    assert list(dist.load_checkpoint("model.pt")["model"]) == ["weight", "bias"]
    assert dist.unwrap(torch.compile(model, backend="eager")).in_features == 2
    assert dist.__file__.startswith(sys.path[0])
    if sys.argv[1] == "own group":
        torch.distributed.destroy_process_group()
"""


def test_the_folder_copied_alone_serves_a_ddp_script(jobs):
    shutil.copytree(ROOT / "distributed", jobs.cwd / "lockstep_dist")
    script = jobs.script(OWN_DDP)
    started = {fault: jobs.start(script, fault, ranks=3, path=()) for fault in ("own group", "sleep", "leave")}
    assert started.pop("own group").wait().ok().text == ""
    for fault, job in started.items():
        check_report(job.wait(), script, fault, 1)


def test_the_manuals_recipe_works_under_spawn_beside_another_package_called_distributed(jobs):
    """As in rosinality's VQ-VAE trainer, rank 0 alone runs the DDP model, which broadcasts its buffers."""
    shutil.copytree(ROOT / "distributed", jobs.cwd / "lockstep_dist")
    jobs.script("THEIRS = True", "distributed.py")
    script = jobs.script(f"""
        import time, torch
        from distributed import THEIRS

        def main(rank):
            torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            import lockstep_dist
            lockstep_dist.init(timeout=5)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
            for step in range(3):
                time.sleep(0.6)
                if rank == 0:
                    with torch.no_grad():
                        model(torch.ones(3, 2))
                torch.distributed.all_reduce(torch.ones(1000))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """)
    result = jobs.start(script, path=()).wait(90)
    assert all(result.codes) and "may be only the first to fail" in result.text, result.text
    assert all(re.search(rf"^  .*rank {rank}.* at script.py:\d+", result.text, re.M) for rank in (0, 1)), result.text
    assert not re.search("finished|memory|loader", result.text.partition("cannot continue")[2])


def test_store_calls_do_not_grow_with_the_ranks_and_old_keys_go(jobs):
    script = jobs.script("""
        import threading, torch, distributed as dist
        from distributed import watchdog
        from distributed.job import job
        dist.init()
        watchdog.KEPT_KEYS, store, calls = 5, job.watchdog.store, []

        class Counting:
            def __getattr__(self, name):
                if threading.current_thread() is threading.main_thread():
                    calls.append(name)
                return getattr(store, name)

        job.watchdog.store = Counting()
        for _ in range(20):
            dist.all_reduce(torch.ones(1))
        if dist.is_primary():
            print(len(calls), store.check(["call/1"]), store.check(["call/20"]))
    """)
    assert [jobs.run(script, ranks=n).ok().text for n in (2, 4)] == ["35 False True\n"] * 2
