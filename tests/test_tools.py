"""What sample.py, evaluate.py, extract_code.py and projector.py have in common."""

import re

import pytest
import torch
from jobs import ROOT

import checkpoints
from errors import UserError

FILES = {kind: ROOT / f"tests/formats/{kind}/checkpoint/000002.pt" for kind in ("vqvae", "pixelsnail", "gan")}
FILES["magvit"] = ROOT / "tests/formats/magvit.pt"


@pytest.mark.parametrize(
    ("script", "kind", "flags", "words"),
    [
        ("extract_code.py", "vqvae", "--stills --name out demo", ["--stills does not apply"]),
        ("extract_code.py", "magvit", "--old_relu --name out demo", ["--old_relu does not apply"]),
        ("extract_code.py", "vqvae", "--name out/lmdb --npy out demo", ["--npy out", "--name"]),
        ("extract_code.py", "magvit", "--name out --npy file/arrays demo", ["cannot write file/arrays"]),
        ("sample.py", "gan", "--latents file --fps=5 out.png", ["--fps", "--interpolate"]),
        ("sample.py", "gan", "--columns 2 out", ["--columns", "folder"]),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_work(jobs, script, kind, flags, words):
    (jobs.cwd / "file").touch()
    jobs.run(script, "--ckpt", FILES[kind], flags).refused(*words)
    assert [path.name for path in jobs.cwd.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("script", "kind", "flags", "idle"),
    [
        ("extract_code.py", "magvit", "--batch 2 --workers 1 --name out data", ["--batch", "--workers"]),
        ("sample.py", "magvit", "--batch 2 --input data out", ["--batch"]),
        ("sample.py", "gan", "--truncation_mean 8 --batch 2 out.png", ["--truncation_mean"]),
    ],
)
def test_flags_that_are_harmless_to_ignore_get_a_warning(jobs, write_images, script, kind, flags, idle):
    write_images(names=2)
    assert re.findall(r"warning: (\S+) does nothing", jobs.run(script, "--ckpt", FILES[kind], flags).ok().text) == idle


@pytest.mark.parametrize("script", ["sample.py", "evaluate.py"])
def test_an_unknown_kind_of_model_is_named(jobs, script):
    torch.save(torch.load(FILES["vqvae"]) | {"kind": "mine"}, jobs.cwd / "mine.pt")
    assert jobs.run(script, "--ckpt mine.pt demo").refused("mine.pt holds a mine model")


@pytest.mark.parametrize(
    ("kind", "name"), [("vqvae", "vqvae"), ("magvit", "magvit"), ("pixelsnail", "prior"), ("gan", "generator")]
)
def test_a_field_that_the_architecture_lacks_is_named(kind, name):
    checkpoint = checkpoints.open_checkpoint(FILES[kind])
    checkpoint["architecture"]["n_head"] = 4
    with pytest.raises(UserError, match=r"Use the code that trained it.*n_head"):
        getattr(checkpoints, f"build_{name}")(checkpoint)


def test_a_tokenizers_id_is_the_one_that_its_prior_stored():
    vqvae, prior = (checkpoints.open_checkpoint(FILES[kind]) for kind in ("vqvae", "pixelsnail"))
    assert checkpoints.tokenizer_id(checkpoints.build_vqvae(vqvae)) == prior["data"]["tokenizer"]["id"]
