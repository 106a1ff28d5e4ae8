"""What sample.py and extract_code.py do with flags and model files, and the recipe in docs/sampling.md."""

import re

import pytest
import torch
from support.jobs import ROOT
from support.stored import FILES

from cli import models
from errors import UserError
from model import load
from model.tokenizer import tokenizer_id


@pytest.mark.parametrize(
    ("script", "kind", "flags", "words"),
    [
        ("extract_code", "vqvae", "--stills --name out demo", ["--stills does not apply"]),
        ("extract_code", "magvit", "--old_relu --name out demo", ["--old_relu does not apply"]),
        ("extract_code", "vqvae", "--name out/lmdb --npy out demo", ["--npy out", "--name"]),
        ("extract_code", "magvit", "--name out --npy file/arrays demo", ["cannot write", "file/arrays"]),
        ("sample", "gan", "--fps=5 out.gif", ["--fps", "--interpolate"]),
        ("sample", "gan", "--columns 2 out", ["--columns", "folder"]),
        ("sample", "gan", "--format gif out.png", ["--format", "folder"]),
        ("sample", "gan", "--seeds 1 --n_sample 2 out", ["--n_sample", "--seeds"]),
        ("sample", "gan", "--seeds 1 --pics 2 out", ["--pics"]),
        ("sample", "gan", "--mix 1 --interpolate 2 out", ["--interpolate"]),
        ("sample", "gan", "--layout rosinality --mix 1 out", ["--mix"]),
        ("sample", "gan", "--layout nvlabs --direction 1 out", ["--direction"]),
        ("sample", "gan", "--noise const --mix_layers 1 out", ["--mix_layers"]),
        ("sample", "vqvae", "--input demo --noise const out", ["--noise"]),
        ("sample", "vqvae", "--input demo --stills out", ["--stills"]),
        ("sample", "vqvae", "--input demo --temp 1 out", ["--temp"]),
        ("sample", "vqvae", "--input demo --columns 2 out.png", ["--columns"]),
    ],
)
def test_flags_without_effect_are_refused_before_any_work(run, tmp_path, script, kind, flags, words):
    (tmp_path / "file").touch()
    run(script, "--ckpt", FILES[kind], flags).refused(*words)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("script", "kind", "flags", "unused"),
    [
        ("extract_code", "magvit", "--batch 2 --workers 1 --name out data", ["--batch", "--workers"]),
        ("sample", "magvit", "--batch 2 --input data out", ["--batch"]),
        ("sample", "gan", "--truncation_mean 8 --batch 2 out.png", ["--truncation_mean"]),
    ],
)
def test_flags_that_are_harmless_to_ignore_get_a_warning(run, write_images, script, kind, flags, unused):
    write_images(names=2)
    assert re.findall(r"warning: (\S+) does nothing", run(script, "--ckpt", FILES[kind], flags).ok().text) == unused


def test_the_recipe_adds_a_way_of_sampling(jobs, run):
    recipe = re.search(r"```python\n(# mean.py.*?)```", (ROOT / "docs/sampling.md").read_text(), re.S)[1]
    script = ["--kinds", jobs.script(recipe, "mean.py")]
    jobs.run("sample.py", script, "--ckpt", FILES["gan"], "--mean --n_sample 1 mean.png", ranks=2).ok()
    run("sample", "--ckpt", FILES["gan"], "--n_sample 1 one.png").ok()
    assert (jobs.cwd / "mean.png").read_bytes() == (jobs.cwd / "one.png").read_bytes()
    jobs.run("sample.py", script, "--ckpt", FILES["gan"], "--mean --mix 1 no.png").refused("--mix does not apply")


@pytest.mark.parametrize("kind", FILES)
def test_an_unknown_kind_or_architecture_field_is_named(tmp_path, kind):
    file = torch.load(FILES[kind])
    for change, words in [
        ({"kind": "mine"}, "holds a mine model.*--kinds"),
        ({"architecture": file["architecture"] | {"n_head": 4}}, "n_head"),
    ]:
        torch.save(file | change, tmp_path / "mine.pt")
        with pytest.raises(UserError, match=words):
            models.open_model(str(tmp_path / "mine.pt"), torch.device("cpu"))


def test_a_tokenizers_id_is_the_one_that_its_prior_stored():
    prior = models.open_checkpoint(FILES["pixelsnail"])
    assert tokenizer_id(load(FILES["vqvae"], "model")) == prior.spec.tokenizer
