"""--shard, the overlap of the all-reduce with the backward pass, background saves, and a resume's memory."""

import os
import re
import signal

import pytest
import support.gan
import torch
from support.edits import BACKWARD, BEFORE_EVAL, BEFORE_RUN, before, minimal, run, vqvae
from support.jobs import assert_same_bits, wait_for
from support.stopping import saved_steps
from support.vqvae import TINY, losses, train

SMALL_BUCKETS = before(BEFORE_RUN, "    dist.gradients.BUCKET_BYTES = 3000\n")
IN_BACKGROUND = before(BEFORE_RUN, "    training.save.BACKGROUND_BYTES = 0\n")


def test_a_sharded_run_has_the_same_bits_and_resumes_with_or_without_the_flag(jobs):
    flags = "--deterministic --gan_start 2 --warmup 9"
    for steps, ranks, shard in ((1, 2, "--shard"), (3, 3, "--shard"), (4, 1, []), (5, 2, "--shard")):
        sharded = train(jobs, "sharded", flags, shard, "--iter", steps, ranks=ranks)
    plain = train(jobs, "plain", flags, "--iter 5")
    assert_same_bits(sharded, plain)
    groups = (torch.load(path)["state"]["optimizer"]["param_groups"] for path in (sharded, plain))
    assert next(groups) == next(groups)


def test_a_sharded_gan_with_frozen_layers_has_the_same_bits(jobs):
    flags = "--deterministic --mbstd 2 --freezed 1 --iter 2"
    assert_same_bits(*(support.gan.train(jobs, f"on{n}", flags, "--shard", ranks=n) for n in (1, 2)))


def test_each_of_four_ranks_holds_a_quarter_of_adams_state(jobs):
    count = "    held = [*optimizer.state.values(), *run._state.sharded['optimizer'].local.state.values()]\n"
    count += "    print('HELD', sum(x['exp_avg'].numel() for x in held) / sum(map(torch.numel, model.parameters())))\n"
    text = run(jobs, vqvae(jobs, before("    return run\n", count)), "--iter 1 --shard", ranks=4).ok().text
    assert list(map(float, re.findall(r"HELD (\S+)", text))) == pytest.approx([0.25] * 4, abs=0.01)


def test_buckets_go_out_during_the_backward_pass_and_change_no_bit_of_a_resume(jobs):
    sent = "            print('SENT', step, len(getattr(run._updater._overlapping, '_works', [])))\n"
    script = vqvae(jobs, SMALL_BUCKETS, (BACKWARD, BACKWARD + sent))
    flags = "--batch 4 --micro_batch 2"  # the third rank is idle
    text = run(jobs, script, flags, "--iter 3", out="unbroken", ranks=3).ok().text
    counts = {int(step): int(count) for step, count in re.findall(r"SENT (\d) (\d+)", text)}
    assert counts[1] == 0 and counts[2] == counts[3] > 4
    train(jobs, "resumed", flags, "--iter 2", script=script, ranks=3)
    resumed = train(jobs, "resumed", flags, "--iter 3", script=script, ranks=3)
    assert_same_bits(jobs.cwd / "unbroken/checkpoint/000003.pt", resumed)


SECOND_LOOP = "        for image, _ in run.micro_batches():\n            run.backward(model(image)[0].mean())\n"


@pytest.mark.parametrize(
    "edit",
    [
        (BACKWARD, BACKWARD + "            run.backward(model(image)[0].mean())\n"),
        before("        run.average_gradients", SECOND_LOOP),
        before("        run.average_gradients", "        model.decoder.conv.bias.grad *= dist.get_rank()\n"),
    ],
    ids=["two backward passes", "two loops", "an edited gradient"],
)
def test_gradients_that_change_after_their_bucket_has_gone_are_reduced_again(jobs, edit):
    bucketed = train(jobs, "bucketed", "--iter 3", script=vqvae(jobs, SMALL_BUCKETS, edit), ranks=2)
    assert_same_bits(bucketed, train(jobs, "plain", "--iter 3", script=vqvae(jobs, edit), ranks=2))


def slow_writes(condition="False"):
    """A save waits a moment, and then fails under `condition`."""
    return before(
        BEFORE_RUN,
        "    import os, time\n    save = torch.save\n"
        "    def slow(state, file, **options):\n"
        "        if options: return save(state, file, **options)  # pickling a tensor calls it too\n"
        "        time.sleep(0.7)\n"
        f"        if {condition}: raise OSError(28, 'No space left on device')\n"
        "        save(state, file)\n"
        "    torch.save = slow\n",
    )


def test_training_goes_on_during_a_save_which_holds_the_state_of_its_own_step(jobs):
    go = before(BEFORE_EVAL, "        if step == 4: print('AHEAD', not os.path.exists('run/checkpoint/000002.pt'))\n")
    script, flags = vqvae(jobs, IN_BACKGROUND, slow_writes(), go), "--save_every 2 --shard"
    assert "AHEAD True" in run(jobs, script, flags, "--iter 4", ranks=2).ok().text
    assert_same_bits(jobs.cwd / "run/checkpoint/000002.pt", train(jobs, "short", flags, "--iter 2", ranks=2))
    assert saved_steps(jobs) == [2, 4] and losses(jobs.cwd / "run")[0] == losses(jobs.cwd / "short")[0]


def test_a_failed_background_save_ends_the_job_and_prunes_nothing(jobs):
    script = vqvae(jobs, IN_BACKGROUND, slow_writes("state['step'] == 4"))
    run(jobs, script, "--iter 99 --save_every 2 --keep 1", ranks=2).refused("000004.pt", "No space left")
    assert os.listdir(jobs.cwd / "run/checkpoint") == ["000002.pt"]


def test_an_exception_or_a_signal_lets_a_background_save_finish(jobs):
    script = vqvae(jobs, IN_BACKGROUND, slow_writes(), before(BEFORE_EVAL, "        1 / (step - 3)\n"))
    assert all(run(jobs, script, "--iter 9 --save_every 2").codes) and saved_steps(jobs) == [2]

    script = vqvae(jobs, IN_BACKGROUND, slow_writes())
    job = jobs.start(script, "demo", TINY, "--out run --iter 9999 --save_every 4", ranks=2)
    wait_for(lambda: any(jobs.cwd.glob("run/checkpoint/.000004*")))
    os.kill(job.pid, signal.SIGTERM)
    step = int(re.search(r"saved at step (\d+)", job.wait().ok().text)[1])
    assert saved_steps(jobs) == [2, 4, step]


def test_a_resume_takes_little_more_memory_than_a_fresh_run(jobs):
    wide = "torch.nn.Sequential(*(torch.nn.Linear(a, b) for a, b in zip([3] + [1024] * 12, [1024] * 12 + [1])))"
    peak = "    print('PEAK', __import__('distributed').get_rank(), __import__('resource').getrusage(0).ru_maxrss)\n"
    adam = "SGD(model.parameters(), args.lr, momentum=0.5)", "Adam(model.parameters(), 1e-4, fused=True)"
    script = minimal(jobs, ("torch.nn.Linear(3, 1)", wide), adam, ("\nmain()", f"{peak}\nmain()"))
    fresh, resumed = (
        int(re.search(r"PEAK 0 (\d+)", jobs.run(script, "demo", "--out run --iter", n, ranks=2).ok().text)[1])
        for n in (2, 4)
    )
    assert 1024 * (resumed - fresh) < (jobs.cwd / "run/checkpoint/000004.pt").stat().st_size / 2
