import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from errors import UserError
from training import cycle, learning_rate
from training.batches import Plan, batch_indices, make_plan

quick = settings(derandomize=True, deadline=None, database=None)


def test_the_default_micro_batch():
    assert [make_plan(128, 0, ranks, 128).micro_batch for ranks in (1, 2, 3, 4)] == [128, 64, 16, 32]
    assert make_plan(128, 0, 1, 50).micro_batch == 32 and make_plan(8, 0, 1, 0, group=4).micro_batch == 4
    assert "1 of them idle" in str(make_plan(2, 0, 3, 64))


@quick
@given(st.integers(1, 100), st.integers(1, 4), st.integers(1, 20), st.integers(0, 200))
def test_every_batch_has_a_plan_that_covers_it_once(groups, group, ranks, cap):
    plan = make_plan(groups * group, 0, ranks, cap, group)
    assert plan.micro_batch % group == 0 and plan.count * plan.micro_batch == groups * group
    assert sorted(index for rank in range(ranks) for index in plan.indices(rank)) == list(range(plan.count))
    assert len({make_plan(groups * group, 0, n, cap, group, fixed=True).micro_batch for n in (1, ranks)}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((12, 5, 1, 64), "Try 1, 2, 3, 4, 6, 12"),
        ((12, 6, 1, 64, 4), "Try 4, 12"),
        ((10, 0, 1, 64, 4), "--batch 8 or 12"),
        ((8, 0, 3, 64, 1, False, True), "SyncBatchNorm.*--batch 6 or 9"),
    ],
)
def test_layouts_that_cannot_work_come_with_values_to_try(arguments, message):
    with pytest.raises(UserError, match=message):
        make_plan(*arguments)


@quick
@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 4), st.integers(1, 5))
def test_the_stream_is_whole_permutations_however_it_is_cut(length, micro, count, ranks):
    batch, plan = micro * count, Plan(micro * count, micro, ranks)
    whole = [sample for part in batch_indices(length, 0, 0, length, Plan(batch, batch, 1), 0) for sample in part]
    for start in range(0, len(whole), length):
        assert sorted(index for index, _ in whole[start : start + length]) == list(range(length))
    last = len(whole) - batch
    for rank in range(ranks):
        wanted = [whole[last + index * micro :][:micro] for index in plan.indices(rank)]
        assert list(batch_indices(length, 0, last, 1, plan, rank)) == wanted


def test_the_cycle_schedule():
    assert [cycle(step, 100, 0.2) for step in (10, 20, 60, 100)] == pytest.approx([0.52, 1, 0.5, 4e-6], abs=3e-6)
    assert 0 < cycle(1, 1, 0.05) < 1


def test_the_other_schedules():
    def rates(sched, warmup=0):
        return [learning_rate(2, step, 4, sched, warmup) for step in (1, 2, 3, 4)]

    assert rates("none", warmup=2) == [1, 2, 2, 2] and rates("late_linear") == [2, 2, 2, 1]
    assert rates("linear") == pytest.approx([1.6, 1.2, 0.8, 0.4])
    assert rates("cosine") == pytest.approx([1.809, 1.309, 0.691, 0.191], abs=1e-3)
