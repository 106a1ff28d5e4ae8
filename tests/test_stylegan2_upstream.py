"""The importers and the exporter, on files made here."""

import contextlib
import os
import pickle
import pickletools
import random
import warnings
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.stylegan2 import TINY, generator, image, restored, tensorflow_networks, tensorflow_pickle

from model.importers.nvlabs import from_nvlabs
from model.importers.rosinality import from_rosinality, to_rosinality
from model.stylegan2 import Discriminator, Generator

pytestmark = pytest.mark.filterwarnings("ignore:rosinality's Generator")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "changes", [{}, {"size": (4, 4)}, {"lr_mlp": 0.1}, {"conv_clamp": 256}, {"size": (16, 16), "g_widths": (3, 7, 2)}]
)
def test_export_and_import_keep_the_image(changes):
    g = generator(**changes)
    torch.testing.assert_close(image(restored(from_rosinality(to_rosinality(g)))), image(g))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"n_class": 2, "channels": 1}, "conditional on 2 classes; its images have 1 channels"),
        ({"size": (8, 16)}, "8x16"),
        ({"size": (12, 12)}, "12x12"),
        ({"latent": 3}, "z and w"),
        ({"conv_clamp": 0.5}, "no clamp"),
    ],
)
def test_export_says_what_does_not_fit(changes, reason):
    with pytest.raises(ValueError, match=reason):
        to_rosinality(generator(**changes))


def test_export_of_stock_widths_is_silent():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        exported = to_rosinality(generator(size=(4, 4), channel_max=512))
    assert exported["g_ema"]["conv1.conv.weight"].shape == (1, 512, 512, 3, 3)


def test_a_bare_wrapped_state_dict_without_noise_or_mean():
    g = generator()
    state = {f"module.{key}": value for key, value in to_rosinality(g)["g_ema"].items() if "noises" not in key}
    before = torch.get_rng_state()
    gan = from_rosinality(state)
    assert torch.equal(torch.get_rng_state(), before)
    assert (gan.config, gan.g, gan.d, gan.g_optim, gan.ada_p, len(gan.notes)) == (TINY, None, None, None, None, 2)
    torch.testing.assert_close(gan.g_ema, from_rosinality(state).g_ema, rtol=0, atol=0)
    torch.testing.assert_close(gan.g_ema["w_avg"], g.mapping(torch.randn(20_000, 4)).mean(0), rtol=0, atol=0.1)
    assert image(restored(gan)).isfinite().all()


def test_a_discriminator_alone(shared):
    with torch.serialization.safe_globals([Namespace]):
        checkpoint = torch.load(shared / "upstream/stylegan2_rosinality/000005.pt", weights_only=True)
    for content in ({"d": checkpoint["d"]}, checkpoint["d"]):
        gan = from_rosinality(content)
        assert (gan.config.size, gan.g_ema) == ((32, 32), None)
        Discriminator(gan.config).load_state_dict(gan.d)


def test_the_multiplier_comes_from_the_args_where_the_widths_leave_it_open():
    checkpoint = to_rosinality(generator())
    assert from_rosinality(checkpoint | {"args": Namespace(channel_multiplier=1)}).config.channel_multiplier == 1


def test_old_and_broken_adam_states():
    state = to_rosinality(generator())["g_ema"]
    parameters = [value for key, value in state.items() if "kernel" not in key and "noises" not in key]
    adam = {
        "state": {id(value): {"step": 7, "exp_avg": value, "exp_avg_sq": value**2} for value in parameters},
        "param_groups": [{"lr": 0.002, "params": [id(value) for value in parameters]}],
    }
    gan = from_rosinality({"g": state, "g_optim": adam})
    for index, (key, _) in enumerate(Generator(gan.config).named_parameters()):
        assert torch.equal(gan.g_optim["state"][index]["exp_avg"], gan.g[key])
        assert gan.g_optim["state"][index]["step"] == 7

    adam["param_groups"][0]["params"].pop()
    gan = from_rosinality({"g": state, "g_optim": adam})
    assert gan.g_optim is None and "g_optim was left out" in gan.notes[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"convs.1.activate.bias": None}, "lacks the tensor convs.1.activate.bias"),
        ({"input.input": None}, "lacks the tensor input.input"),
        ({"extra.weight": torch.ones(1)}, "extra.weight"),
        ({"convs.1.activate.bias": torch.ones(9)}, r"g_ema .* convs.1.activate.bias has the shape \[9\]"),
        ({"style.1.bias": torch.full((4,), torch.nan)}, "not finite"),
        ({"convs.0.conv.blur.kernel": torch.ones(4, 4)}, "blur"),
        ({"iwt.ll": torch.ones(2, 2)}, "SWAGAN"),
        ({"style.1.bias": "text"}, "not a state dict"),
    ],
)
def test_rosinality_keys_are_checked_both_ways(change, message):
    state = to_rosinality(generator())["g_ema"] | change
    with pytest.raises(ValueError, match=message):
        from_rosinality({"g_ema": {key: value for key, value in state.items() if value is not None}})


def test_other_checkpoints_are_refused():
    for content in ({}, {"model": {}}):
        with pytest.raises(ValueError, match="StyleGAN2 checkpoint"):
            from_rosinality(content)
    with pytest.raises(ValueError, match="disagree: n_mlp"):
        from_rosinality({"g": to_rosinality(generator(n_mlp=3))["g_ema"]} | to_rosinality(generator()))


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "network.pkl").write_bytes(data)
        return from_nvlabs(tmp_path / "network.pkl")

    return read


def test_tensorflow_pickle(read):
    gan = read(tensorflow_pickle(tensorflow_networks()))
    expected = replace(TINY, latent=6, n_class=2, channel_multiplier=24 / 16384, conv_clamp=4, d_n_mlp=1, d_lr_mlp=0.1)
    assert (gan.config, gan.mbstd, gan.notes) == (replace(expected, lr_mlp=1), 2, [])

    d = Discriminator(gan.config)
    d.load_state_dict(gan.d)
    out = image(restored(gan))
    # What NVlabs' converter and networks make of the same file.
    assert out[0, :, 2, 5].tolist() == pytest.approx([-3.63599, 2.08312, 5.21001], abs=1e-4)
    assert d(out, torch.tensor([1])).item() == pytest.approx(0.0059, abs=1e-4)


def test_a_tensorflow_generator_alone(read):
    gan = read(tensorflow_pickle(tensorflow_networks()[2]))
    assert (gan.g, gan.d) == (None, None) and image(restored(gan)).isfinite().all()


@pytest.mark.parametrize("option", [{"architecture": "skip"}, {"nonlinearity": "relu"}, {"resample_kernel": [1, 1]}])
def test_a_discriminator_of_another_kind_is_left_out(read, option):
    g, d, _ = tensorflow_networks()
    d.static_kwargs |= option
    gan = read(tensorflow_pickle((g, d, g)))
    assert gan.d is None and gan.g_ema is not None and next(iter(option)) in gan.notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: g.static_kwargs.update(architecture="resnet"), "architecture 'resnet'"),
        (lambda g: setattr(g, "version", 3), "older than StyleGAN2"),
        (lambda g: g.variables.append(("ToRGB_lod0/bias", np.zeros(3))), "progressively"),
        (lambda g: g.components["mapping"].variables.pop(), "lacks the tensor mapping/Dense1/bias"),
        (lambda g: g.variables.extend([("a", np.zeros(10_000))] * 100), "than the file can hold"),
        (lambda g: g.variables.extend([g.variables[0]] * 3000), "far more parts"),
        (lambda g: g.components.update(again=g), "contains itself"),
        (lambda g: delattr(g, "components"), "damaged"),
    ],
)
def test_a_generator_of_another_kind_is_refused(read, change, message):
    networks = tensorflow_networks()
    change(networks[0])
    with pytest.raises(ValueError, match=message):
        read(tensorflow_pickle(networks))


def test_no_code_runs_from_a_pickle_or_from_a_storage_within(read, tmp_path):
    class Call:
        def __init__(self, function, *arguments):
            self.call = function, arguments

        def __reduce__(self):
            return self.call

    payload = Call(os.mkdir, str(tmp_path / "ran"))
    storage = Call(torch.storage._load_from_bytes, pickle.dumps(payload, 2))
    tensor = Call(torch._utils._rebuild_tensor_v2, storage, 0, (1,), (1,))
    module = {"state": {"_parameters": {"weight": tensor}, "_buffers": {}, "_modules": {}}}
    for content in (payload, module):
        with pytest.raises(ValueError, match="mkdir', which is not allowed"):
            read(pickle.dumps({"G": content}))
    assert not (tmp_path / "ran").exists()


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with open(tmp_path / "huge.pkl", "wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(ValueError, match="the limit is"):
        from_nvlabs(tmp_path / "huge.pkl")


def damaged(data, rng, count):
    """Copies with a few bytes changed near an opcode, since most of a file is weights."""
    starts = [start for _, _, start in pickletools.genops(data)]
    for _ in range(count):
        at = rng.choice(starts) + rng.choice([0, 1, 1, 2, rng.randrange(300)])
        length = rng.choice([1, 1, 1, 2])
        yield data[:at] + rng.randbytes(length) + data[at + rng.choice([length] * 8 + [0, len(data)]) :]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("kind", ["tensorflow", "pytorch"])
def test_any_damage_is_read_or_a_value_error(read, request, kind):
    if kind == "tensorflow":
        data, count = tensorflow_pickle(tensorflow_networks()), 150
    else:
        data, count = (
            (request.getfixturevalue("shared") / "upstream/stylegan2_nvlabs/resnet_clamp.pkl").read_bytes(),
            30,
        )
    usable = 0
    for variant in damaged(data, random.Random(0), count):
        gan = None
        with contextlib.suppress(ValueError):
            gan = read(variant)
        if gan is not None and gan.g_ema is not None:
            assert image(restored(gan)).shape[2:] == gan.config.size
            usable += 1
    assert 0 < usable < count
