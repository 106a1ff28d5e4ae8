import argparse
import errno
import os
import socket
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import distributed as dist


def test_collectives(jobs):
    script = jobs.script("""
        import torch, distributed as dist
        assert dist.init() == dist.init() == torch.device("cpu")
        rank = dist.get_rank()
        assert (dist.get_local_rank(), dist.get_world_size(), dist.is_primary()) == (rank, 3, rank == 0)
        assert dist.primary_only(lambda: 7)() == (7 if rank == 0 else None)
        assert dist.all_gather({"rank": rank}) == [{"rank": n} for n in range(3)]
        assert dist.broadcast(f"from {rank}") == "from 0"
        assert dist.any_rank(rank == 2) is True and dist.any_rank(torch.tensor(False)) is False

        grid = torch.full((3, 2), float(rank))
        dist.all_reduce(grid[:, 0])
        assert grid.tolist() == [[3, rank]] * 3
        values = {"a": torch.tensor([float(rank)]), "b": 2.0}
        assert dist.reduce_dict(dict(sorted(values.items(), reverse=rank == 1))) == {"a": 1, "b": 2}
        assert dist.reduce_dict(values, average=False) == {"a": 3, "b": 6} and dist.reduce_dict({}) == {}

        net = torch.nn.ParameterDict({name: torch.ones(2, 3, 2, 2) for name in ("all", "one", "none")})
        net.to(memory_format=torch.channels_last)
        ramp = torch.arange(24.0).view(2, 3, 2, 2)
        ((net["all"] * ramp * rank).sum() + (6 * net["one"].sum() if rank == 1 else 0)).backward()
        dist.average_gradients(net)
        assert torch.equal(net["all"].grad, ramp) and net["all"].grad.stride() == net["all"].stride()
        assert (net["one"].grad == 2).all() and net["none"].grad is None

        compiled = torch.compile(lambda x: dist.all_reduce(x + 1) * 2, backend="eager")
        assert [compiled(torch.ones(1)).item() for _ in range(3)] == [12] * 3
    """)
    assert jobs.run(script, ranks=3).ok().text == ""


def test_one_process_needs_no_launcher():
    assert (dist.get_rank(), dist.get_world_size(), dist.all_gather("x"), dist.any_rank(True)) == (0, 1, ["x"], True)
    assert dist.all_reduce(torch.ones(1)) == 1


def test_sync_batch_norm_on_5_0_and_2_rows_matches_batch_norm_on_7(jobs):
    script = jobs.script("""
        import copy, torch, distributed as dist
        from torch import nn
        from torch.testing import assert_close
        dist.init()
        rows = [slice(0, 5), slice(5, 5), slice(5, 7)][dist.get_rank()]

        def results(layer, x, target):
            x = x.clone().requires_grad_()
            out = layer(x)
            (slope,) = torch.autograd.grad((out * target).sin().sum(), x, create_graph=True)
            (slope.square().sum() + (out * target).sum()).backward()
            return out, slope, x.grad

        torch.manual_seed(0)
        kinds = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d]
        for kind, shape in zip(kinds, [(), (4,), (2, 3), (2, 2, 2)]):
            for offset, momentum in [(0, 0.1), (1e4, None)]:
                x, target = torch.randn(7, 3, *shape) + offset, torch.randn(7, 3, *shape)
                plain = kind(3, momentum=momentum)
                nn.init.normal_(plain.weight), nn.init.normal_(plain.bias)
                ours = dist.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(copy.deepcopy(plain)))[0]
                assert isinstance(ours, dist.SyncBatchNorm)
                for _ in range(2):
                    wanted = results(plain.double(), x.double(), target.double())
                    for got, want in zip(results(ours, x[rows], target[rows]), wanted):
                        assert_close(got, want[rows].float(), atol=1e-4, rtol=1e-4)
                dist.average_gradients(ours)
                for got, want in zip(ours.parameters(), plain.parameters()):
                    assert_close(3 * got.grad, want.grad.float(), atol=1e-4, rtol=1e-4)
                assert_close(ours.state_dict(), plain.state_dict(), check_dtype=False, atol=1e-5, rtol=1e-5)
                assert_close(ours.eval()(x[rows]), plain.eval()(x.double())[rows].float(), atol=5e-3, rtol=0)

        layer = dist.SyncBatchNorm(3)
        layer(torch.zeros(0, 3)).sum().backward()  # no rank has a row
        assert layer.running_var.tolist() == [1, 1, 1] and layer.num_batches_tracked == 0
        layer(torch.zeros(0, 3) if dist.get_rank() else torch.randn(4, 3, requires_grad=True)).sum().backward()
        assert layer.weight.grad.isfinite().all()
        torch.compile(layer, backend="eager")(torch.randn(4, 3)).sum().backward()
    """)
    jobs.run(script, ranks=3).ok()


def test_sync_batch_norm_refuses_other_shapes():
    with pytest.raises(ValueError, match="2 to 5 dimensions"):
        dist.SyncBatchNorm(3)(torch.zeros(2, 4))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_opening_a_checkpoint_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"args": argparse.Namespace(size=8)}, "plain.pt")
    assert dist.load_checkpoint("plain.pt")["args"].size == 8
    torch.save({"x": Trap()}, "trap.pt")
    with pytest.raises(dist.CheckpointError, match=r"trap\.pt.*mkdir"):
        dist.load_checkpoint("trap.pt")
    assert not os.path.exists("ran")


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(place=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_a_damaged_file_is_refused_or_unharmed(tmp_path_factory, place, cut):
    path = tmp_path_factory.getbasetemp() / "damaged.pt"
    dist.save_checkpoint({"x": torch.arange(200.0)}, path)
    data = bytearray(path.read_bytes())
    data[int(place * len(data))] ^= 0x10
    path.write_bytes(data[: int(place * len(data))] if cut else data)
    try:
        assert torch.equal(dist.load_checkpoint(path)["x"], torch.arange(200.0))
    except dist.CheckpointError as error:
        assert "damaged.pt" in str(error)


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO])
def test_a_failed_save_names_the_reason_and_leaves_the_old_file(tmp_path, monkeypatch, call, code):
    dist.save_checkpoint({"model": nn.Linear(1, 1), "step": 1}, tmp_path / "a.pt")

    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, fail)
    with pytest.raises(dist.CheckpointError, match=rf"a\.pt: {os.strerror(code)}"):
        dist.save_checkpoint({"step": 2}, tmp_path / "a.pt")
    assert os.listdir(tmp_path) == ["a.pt"] and dist.load_checkpoint(tmp_path / "a.pt")["step"] == 1


def test_a_passing_read_error_is_not_taken_for_damage(tmp_path, monkeypatch):
    dist.save_checkpoint({}, tmp_path / "a.pt")
    monkeypatch.setattr(torch, "load", Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
    with pytest.raises(dist.CheckpointError, match=r"cannot read .*Stale"):
        dist.load_checkpoint(tmp_path / "a.pt")


def test_a_shell_under_srun_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert dist.get_world_size() == 4
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert dist.get_world_size() == 1


def test_a_launcher_that_dies_while_a_rank_connects_ends_the_rank(jobs):
    with socket.create_server(("127.0.0.1", 0)) as launcher:
        launcher.settimeout(60)
        env = {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_ADDR": "127.0.0.1"}
        env["MASTER_PORT"] = str(launcher.getsockname()[1])
        job = jobs.start(jobs.script("import distributed; distributed.init()"), env=env)
        launcher.accept()[0].close()
    result = job.wait(30)
    assert result.codes == [1] and "rank 0 cannot meet the others" in result.text
