"""Jobs on several nodes, each with its own torchrun, network and disk. These tests mostly wait."""

import os
import re
import shlex
import signal
import time
from contextlib import suppress

import psutil
import pytest
from support.jobs import ROOT, assert_same_bits, log_rows, wait_for
from support.nodes import Cluster, why_not

LOOP = """
    import os, time, torch, distributed as dist
    dist.init()
    while not dist.any_rank(os.path.exists("stop")):
        print("step", flush=True)
        time.sleep(0.2)
"""


@pytest.fixture
def cluster(jobs):
    if reason := why_not():
        pytest.skip(reason)
    made = []

    def make(size, **options):
        made.append(Cluster(jobs, size, f"cluster{len(made)}-", **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


def until(condition, *nodes):
    """Waits for `condition`, and fails with the nodes' output if one of them ends first."""
    with suppress(AssertionError):
        wait_for(lambda: condition() or any(node.codes() for node in nodes), 120)
    assert condition(), "\n-----\n".join(node.text for node in nodes)


def power_off(cluster, number, node):
    cluster.unplug(number)
    for process in node.processes():
        if process.pid != node.pid:  # that one only records the exit code
            process.kill()


def test_every_survivor_names_a_lost_node_within_a_minute_and_a_short_cut_ends_nothing(jobs, cluster):
    script, clusters = jobs.script(LOOP), [cluster(2), cluster(3), cluster(2)]
    first_lost, last_lost, cut = started = [each.start(script) for each in clusters]
    for nodes in started:
        until(lambda nodes=nodes: all("step" in node.text for node in nodes), *nodes)

    began = time.monotonic()
    power_off(clusters[0], 0, first_lost[0])
    clusters[1].unplug(2)
    clusters[2].unplug(1)
    time.sleep(20)
    clusters[2].plug_in(1)
    steps = cut[1].text.count("step")

    # The node that is cut off cannot tell that from the loss of node 0.
    for node, lost in [(first_lost[1], 0), (last_lost[0], 2), (last_lost[1], 2), (last_lost[2], 0)]:
        result = node.wait(began + 60 - time.monotonic())
        assert all(result.codes) and result.culprits == [f"rank {lost}"], result.text
        assert f"cut off from the network, on node{lost}" in result.text

    until(lambda: cut[1].text.count("step") > steps + 2, *cut)
    (clusters[2].disks[0] / "stop").touch()
    assert not any(node.wait().ok().culprits for node in cut)


@pytest.fixture
def trainer(jobs):
    """A small trainer's command, whose steps mostly sleep."""
    line = "        run.step(optimizer)\n"
    pause = "        __import__('time').sleep(0.3 * ('RANK' in __import__('os').environ))\n"
    script = jobs.script((ROOT / "examples/train_vae.py").read_text().replace(line, line + pause))
    return [script, "demo", "--batch 8 --deterministic --log_every 1 --sample_every 0 --workers 0 --out run"]


def start_elastic(cluster, node, host, *command, disk=None):
    """The manual's command, but quicker to regroup."""
    text = re.search(r"(TORCH_DISABLE\S+) torchrun (.*?) --nproc", (ROOT / "docs/nodes.md").read_text(), re.S)
    options = shlex.split(text[2].replace("\\\n", "").replace("HOST", host))
    quick = "--rdzv-conf=last_call_timeout=2,keep_alive_interval=2"
    return cluster.torchrun(node, options, quick, *command, disk=disk, env=dict([text[1].split("=")]))


def steps(disk):
    return (disk / "run/log.jsonl").read_text().count("\n") if (disk / "run/log.jsonl").exists() else 0


def test_an_elastic_job_survives_the_loss_and_the_return_of_a_node(jobs, cluster, trainer):
    nodes = cluster(2)
    disk = nodes.disks[0]  # both nodes use it

    def trains_on(ranks, *alive):
        seen = len(stays.text)
        until(lambda: f"on {ranks} rank" in stays.text[seen:], *alive)
        before = steps(disk)
        until(lambda: steps(disk) > before + 1, *alive)

    stays, leaves = (start_elastic(nodes, n, "node0", trainer, disk=0) for n in (0, 1))
    trains_on(2, stays, leaves)
    os.kill(leaves.rank_pids[0], signal.SIGTERM)
    trains_on(1, stays)
    returns = start_elastic(nodes, 1, "node0", trainer, disk=0)
    trains_on(2, stays, returns)
    for node in (returns, stays):
        os.kill(node.rank_pids[0], signal.SIGTERM)
    assert not stays.wait().culprits and returns.wait()

    last = steps(disk)
    assert [row["step"] for row in log_rows(disk / "run")] == list(range(1, last + 1))
    jobs.run(*trainer, "--iter", last).ok()
    assert_same_bits(*(folder / f"run/checkpoint/{last:06d}.pt" for folder in (disk, jobs.cwd)))


def test_an_elastic_job_that_loses_the_disk_with_its_checkpoints_refuses_to_start_again(cluster, trainer):
    nodes = cluster(2)
    dies, stays = (start_elastic(nodes, n, "node1", trainer, "--save_every 2") for n in (0, 1))
    until((nodes.disks[1] / "run/.saved_elsewhere").exists, dies, stays)
    for process in dies.processes():
        process.kill()
    until(lambda: re.search(r"error: this run was saved at step \d+ in run on node0", stays.text), stays)
    assert stays.text.count("culprit: rank 0") == 1 and not steps(nodes.disks[1])


def test_the_demo_starts_where_the_hosts_name_does_not_resolve(jobs, cluster):
    options = re.search(r"python train_vqvae.py (.*)", (ROOT / "Makefile").read_text())[1]
    node, tiny = cluster(1, resolves=False), "--size 16 --channel 8 --iter 1"
    assert "2 ranks" in node.torchrun(0, "python", ROOT / "train_vqvae.py", options, tiny).wait(90).ok().text
    script = jobs.script("import distributed as dist; dist.init(); assert dist.all_gather(1) == [1, 1]")
    node.torchrun(0, "--local-addr=127.0.0.1 --nproc_per_node=2", script).wait(90).ok()  # the manual's cure


def test_n_gpu_listens_on_loopback_only(jobs, trainer):
    job = jobs.start("__main__.py", trainer, "--n_gpu 2", env={"PYTHONPATH": ""})  # as in `python . my.py`
    until(lambda: steps(jobs.cwd), job)
    listening = [x.laddr.ip for p in job.processes() for x in p.net_connections() if x.status == psutil.CONN_LISTEN]
    assert len(listening) >= 5 and set(listening) == {"127.0.0.1"}  # the store, two lifelines and gloo
