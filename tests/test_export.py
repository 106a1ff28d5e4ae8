"""convert_weight.py, and the layouts that it writes."""

import io
import pickle
import pickletools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.jobs import ROOT
from support.stylegan2 import generator, image, restored, tensorflow_networks, tensorflow_pickle

import model
from cli.models import open_checkpoint, open_model
from errors import UserError
from model.importers.nvlabs import from_nvlabs
from model.importers.to_nvlabs import to_nvlabs
from model.importers.vqvae import export_vqvae
from model.stylegan2 import Discriminator
from model.vqvae import VQVAE, VQVAEConfig

FILES = {
    "gan": ROOT / "tests/formats/gan/checkpoint/000002.pt",
    "vqvae": ROOT / "tests/formats/vqvae/checkpoint/000002.pt",
    "magvit": ROOT / "tests/formats/magvit.pt",
}


def reread(data, folder):
    (folder / "network.pkl").write_bytes(data)
    return from_nvlabs(folder / "network.pkl")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"n_class": 3, "latent": 6, "d_arch": "plain", "conv_clamp": 0.5, "d_n_mlp": 2, "lr_mlp": 0.1},
        {"channels": 1, "size": (16, 16), "g_widths": (9, 6, 3), "d_widths": (4, 4, 2)},
    ],
)
def test_a_pickle_comes_back_whole(tmp_path, changes):
    g_ema, g = generator(**changes), generator(**changes)
    d = Discriminator(g.config, 8)
    gan = reread(to_nvlabs(g_ema, g, d), tmp_path)
    torch.testing.assert_close([gan.g_ema, gan.g, gan.d], [dict(x.state_dict()) for x in (g_ema, g, d)])
    torch.testing.assert_close(image(restored(gan)), image(g_ema))
    assert gan.mbstd == 8 and gan.config.d_arch == g.config.d_arch


def test_a_pickle_has_the_layout_of_tensorflows(tmp_path):
    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return SimpleNamespace if name == "Network" else super().find_class(module, name)

    def compare(ours, theirs):
        wanted = {name: x for name, x in theirs.variables if name != "lod"}
        assert {name: x.shape for name, x in ours.variables} == {name: x.shape for name, x in wanted.items()}
        assert all(np.allclose(x, wanted[name], atol=1e-6) for name, x in ours.variables)
        assert theirs.static_kwargs.items() <= ours.static_kwargs.items()
        for name in theirs.components | ours.components:
            compare(ours.components[name], theirs.components[name])

    gan = reread(tensorflow_pickle(networks := tensorflow_networks()), tmp_path)
    (d := Discriminator(gan.config, gan.mbstd)).load_state_dict(gan.d)
    data = to_nvlabs(restored(gan), d=d)
    for pair in zip(Reader(io.BytesIO(data)).load(), networks, strict=True):
        compare(*pair)
    modules = {name.split()[0] for opcode, name, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    assert modules == {"dnnlib.tflib.network", "numpy", "numpy.core.multiarray"}  # as NumPy 1 has them


def test_the_stand_in_for_a_missing_discriminator_is_not_read_back(tmp_path):
    assert reread(to_nvlabs(generator()), tmp_path).d is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"size": (8, 16)}, "8x16"),
        ({"size": (12, 12)}, "12x12"),
        ({"size": (4, 4)}, "4x4"),
        ({"g_widths": (3, 7)}, "7"),
    ],
)
def test_what_a_pickle_cannot_hold(changes, reason):
    with pytest.raises(ValueError, match=f"NVlabs' format.*{reason}"):
        to_nvlabs(generator(**changes))


@pytest.mark.parametrize(("changes", "reason"), [({"quantizer": "fsq"}, "fsq"), ({"old_relu": True}, "older")])
def test_what_rosinalitys_vqvae_cannot_hold(changes, reason):
    with pytest.raises(ValueError, match=reason):
        export_vqvae(VQVAE(replace(VQVAEConfig(channel=4), **changes)))


def test_upstreams_own_files_come_back_as_they_were(convert, shared):
    path = shared / "upstream/vqvae/vqvae.pt"
    torch.testing.assert_close(export_vqvae(model.load(path)), dict(torch.load(path)), rtol=0, atol=0)

    path = shared / "upstream/stylegan2_rosinality/000005.pt"
    convert("--repo", "nowhere", "--gen", "--disc", path)
    ours, theirs = torch.load("000005.pt"), torch.load(path, weights_only=False)
    for name in ("g_ema", "g", "d"):
        torch.testing.assert_close(ours[name], dict(theirs[name]))


def test_the_script_chooses_the_format_by_kind_and_name(convert):
    convert(FILES["gan"], "gan.pkl")
    before, after = (open_checkpoint(path).state for path in (FILES["gan"], "gan.pkl"))
    torch.testing.assert_close(after["d"], dict(before["d"]))
    torch.testing.assert_close(*(model.load(x).generate([3], None, 0.5) for x in (FILES["gan"], "gan.pkl")))

    assert "VQVAE(in_channel=3, channel=4" in convert(FILES["vqvae"], "vqvae.pt")
    image = torch.rand(1, 3, 16, 16)
    torch.testing.assert_close(*(model.load(path)(image)[0] for path in (FILES["vqvae"], "vqvae.pt")))
    for kind, out, message in [
        ("vqvae", "a.pkl", "or a .pt"),
        ("magvit", "a.pt", "magvit"),
        ("gan", "gan.pkl", "exists"),
    ]:
        with pytest.raises(UserError, match=message):
            convert(FILES[kind], out)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_vqvae_from_before_torchs_zips_is_said_to_need_the_old_block(tmp_path, capsys, zipped):
    torch.save(export_vqvae(model.load(FILES["vqvae"])), tmp_path / "old.pt", _use_new_zipfile_serialization=zipped)
    for old_relu in (False, True):
        open_model(str(tmp_path / "old.pt"), torch.device("cpu"), old_relu=old_relu)
        assert ("needs --old_relu" in capsys.readouterr().out) == (not zipped and not old_relu)
