import shlex
import shutil
import subprocess

from support.jobs import ROOT
from support.stored import FILES
from support.vqvae import TINY


def test_the_wheel_trains_outside_the_checkout_under_one_name(jobs):
    source, packages = jobs.cwd / "source", jobs.cwd / "site-packages"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    jobs.python(
        "-m", "pip", "install", "--no-deps --no-build-isolation --no-index --target", packages, source
    ).wait().ok()
    shutil.rmtree(source)
    assert [path.name for path in packages.iterdir() if path.suffix != ".dist-info"] == ["lockstep"]
    tracked = subprocess.run(["git", "ls-files", "*.py"], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert all((packages / "lockstep" / f).exists() for f in tracked if not f.startswith("tests/"))

    (packages / "distributed.py").write_text("raise ImportError('this is dask')")
    env = {"PYTHONPATH": str(packages)}
    text = jobs.torchrun("-m", "lockstep", "train_vqvae", "demo", TINY, "--iter 2", env=env).wait().ok().text
    assert "python -m lockstep sample --ckpt runs/vqvae-demo/checkpoint/000002.pt" in text

    assert "version 0." in (jobs.cwd / "runs/vqvae-demo/commands.txt").read_text()
    for name in ("model", "dataset"):  # a project of the user's own
        jobs.script("MINE = True", f"{name}.py")
    script = f"""
        import dataset, model, pytest
        from lockstep.model import load
        assert model.MINE and [type(load(path)).__name__ for path in {[*map(str, FILES.values())]}] == [
            "VQVAE", "PixelSNAIL", "Generator", "MagViT"
        ]
        with pytest.raises(ImportError, match="python -m lockstep my_script.py"):
            import lockstep.dataset
    """
    jobs.run(jobs.script(script), path=[packages]).ok()

    mine = (ROOT / "examples/train_vae.py").read_text().replace("from model import", "from lockstep.model import")
    jobs.script("MINE = True", "evaluate.py")
    jobs.script(f"from evaluate import MINE\n{mine}", "my_trainer.py")
    text = jobs.python("-m", "lockstep", "my_trainer.py", "demo", "--iter 1 --n_gpu 2", env=env).wait().ok().text
    assert "`import dataset` gives Lockstep's" in text
    jobs.python(shlex.split(text.splitlines()[-1])[1:], env=env).wait().ok()
    assert (jobs.cwd / "out.png").exists()
