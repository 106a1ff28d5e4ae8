"""A job refuses to start if its ranks differ in code, flags, weights or data."""

import shutil

import pytest
import torch
from PIL import Image
from support.jobs import copy_project, free_port
from support.stored import FILES
from support.vqvae import TINY

from cli.ranks import _summary


def on_two_nodes(jobs, script, flags=(), extra=()):
    """Each rank runs the script in its own folder, `a` or `b`. Returns both results."""
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "LOCAL_RANK": "0"}
    started, home = [], jobs.cwd
    for rank, disk in enumerate([home / "a", home / "b"]):
        jobs.cwd, own = disk, env | {"RANK": str(rank), "GROUP_RANK": str(rank)}
        started.append(jobs.start(disk / script, flags, extra if rank else (), env=own, path=[disk]))
    jobs.cwd = home
    return [job.wait() for job in started]


@pytest.fixture
def copies(jobs):
    for disk in "ab":
        copy_project(jobs.cwd / disk)
    return jobs.cwd / "a", jobs.cwd / "b"


@pytest.mark.parametrize("name", ["train_vqvae.py", "model/stylegan2.py"])
def test_an_edited_file_is_named_even_if_it_moves_lines_or_is_not_imported_yet(jobs, copies, name):
    path = copies[1] / name
    path.write_text(f"# one more line\n{path.read_text()}")
    for result in on_two_nodes(jobs, "train_vqvae.py", ["demo", TINY, "--iter 1"]):
        result.refused(f"{name} differs", "rank 1 on")
    assert not (copies[0] / "runs").exists()


def test_another_flag_is_named_with_both_values(jobs, copies):
    for result in on_two_nodes(jobs, "train_vqvae.py", ["demo", TINY, "--iter 1"], "--seed 7"):
        result.refused("--seed differs", "rank 1 on", "has 7", "has 0")


COMMANDS = {
    "extract_code.py": "--ckpt vqvae.pt --name out images",
    "evaluate.py": "--ckpt vqvae.pt --features none images",
    "sample.py": "--ckpt vqvae.pt --input images out.png",
    "projector.py": "--ckpt gan.pt --step 1 --out out images",
    "train_vqvae.py": "--size 8 --channel 8 --batch 4 --iter 1 --out out images",
}


@pytest.mark.parametrize("script", COMMANDS)
def test_other_weights_or_data_on_one_node_are_refused_before_any_work(jobs, copies, write_images, script):
    a, b = copies
    for disk in copies:
        write_images(f"{disk.name}/images", size=(8, 8))
        for kind in ("vqvae", "gan"):
            shutil.copy(FILES[kind], disk / f"{kind}.pt")

    def assert_refused(*words):
        for result in on_two_nodes(jobs, script, COMMANDS[script]):
            result.refused("differs between the ranks: rank 1 on", *words)

    Image.new("RGB", (8, 8)).save(b / "images/3.png")  # the same name and shape, but another file size
    assert_refused("6 samples")
    (b / "images/3.png").unlink()
    assert_refused("5 samples")
    shutil.copy(a / "images/3.png", b / "images")

    if script != "train_vqvae.py":
        for kind, part in (("vqvae", "model"), ("gan", "g_ema")):
            checkpoint = torch.load(b / f"{kind}.pt")
            next(x for name, x in checkpoint["state"][part].items() if name.endswith("weight")).add_(0.01)
            torch.save(checkpoint, b / f"{kind}.pt")
        assert_refused("weights with checksum")
    assert not [path for disk in copies for path in disk.glob("out*") if path.is_file() or any(path.glob("[!.]*"))]


def test_unrelated_files_and_launch_flags_may_differ(jobs, copies):
    for disk in copies:
        (disk / "scratch.py").write_text(f"NAME = {disk.name!r}")
    for result in on_two_nodes(jobs, "train_vqvae.py", ["demo", TINY, "--iter 1"], "--timeout 600"):
        result.ok()


def test_the_odd_rank_is_named_even_if_it_is_rank_0_and_a_secret_is_not_printed(jobs):
    script = jobs.script("""
        import torch, training, distributed as dist
        from cli.launch import join
        from cli.ranks import check_same

        @training.command
        def main():
            parser = training.flags.Parser("Example")
            parser.add_launch_flags()
            parser.add_argument("--hf_token", default=f"private{dist.get_rank()}")
            parser.set_defaults(hook=lambda: None)
            join(parser.parse_args())
            torch.manual_seed(dist.is_primary())
            check_same({"DATA": torch.utils.data.TensorDataset(torch.ones(3)), "--ckpt": torch.nn.Linear(2, 2)})

        main()
    """)
    assert "private" not in jobs.run(script, ranks=3).refused("--ckpt differs between the ranks: rank 0 on").text


def test_the_checksum_of_large_weights_sees_one_changed_row_or_column():
    weight = torch.zeros(4096, 256)
    for index in (5, (slice(None), 5)):
        changed = weight.clone()
        changed[index] = 1
        assert _summary(changed) != _summary(weight)
    image = torch.randn(2, 3, 4, 4).bfloat16()
    assert _summary(image) == _summary(image.contiguous(memory_format=torch.channels_last))


def test_dist_url_without_n_gpu_is_not_ignored_in_silence(jobs):
    result = jobs.run("train_vqvae.py", "demo", TINY, "--dry_run --dist_url tcp://127.0.0.1:1")
    assert "--dist_url will have no effect" in result.ok().text
