"""Upstream's own results on upstream's own files."""

import argparse

import pytest
import torch
from support.stylegan2 import upstream_logits

from model.importers.nvlabs import from_nvlabs
from model.importers.rosinality import from_rosinality, to_rosinality
from model.stylegan2 import Discriminator, Generator


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * max(1e-3, expected.abs().max().item()))


def build(gan, part):
    network = Discriminator(gan.config, gan.mbstd) if part == "d" else Generator(gan.config)
    network.load_state_dict(getattr(gan, part))
    return network


@pytest.fixture
def checkpoint(shared):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(shared / "upstream/stylegan2_rosinality/000005.pt", weights_only=True)


@pytest.fixture
def expected(shared):
    return torch.load(shared / "upstream/stylegan2_rosinality/000005.expected.pt", weights_only=True)


def test_rosinality_images(checkpoint, expected):
    gan = from_rosinality(checkpoint)
    g, z = build(gan, "g_ema"), expected["z"]
    assert (gan.config.g_widths, gan.ada_p, gan.args["size"]) == ((), 0.2, 32)
    close(g.mapping(z), expected["w"])
    close(g(z, noise="stored"), expected["image"])
    close(build(gan, "g")(z, noise="stored"), expected["image_g"])

    early = torch.arange(g.config.n_style)[:, None] < expected["inject_index"]
    mixed = torch.where(early, g.mapping(z)[:, None], g.mapping(expected["z2"])[:, None])
    close(g.synthesis(mixed, "stored"), expected["image_mix"])

    g = build(from_rosinality({"g_ema": checkpoint["g_ema"], "latent_avg": expected["w_mean"]}), "g_ema")
    close(g(z, truncation=expected["psi"].item(), noise="stored"), expected["image_trunc"])


def test_rosinality_regularisers(checkpoint, expected):
    gan = from_rosinality(checkpoint)
    real = expected["d_input"].requires_grad_()
    logits = upstream_logits(build(gan, "d"), real)
    (grad,) = torch.autograd.grad(logits.sum(), real)
    close(logits, expected["d_logits"])
    close(grad, expected["r1_grad"])
    close(grad.square().sum((1, 2, 3)).mean(), expected["r1"].reshape(()))

    w = expected["w"][:, None].repeat(1, gan.config.n_style, 1).requires_grad_()
    image = build(gan, "g_ema").synthesis(w, "stored")
    (grad,) = torch.autograd.grad((image * expected["path_noise"] / 32).sum(), w)
    lengths = grad.square().sum(2).mean(1).sqrt()
    close(lengths, expected["path_lengths"])
    close((lengths - 0.01 * lengths.mean()).square().mean(), expected["path_penalty"].reshape(()))


@pytest.mark.parametrize("part", ["g", "d"])
def test_rosinality_adam_state_follows_its_parameter(checkpoint, part):
    # Make each moment a copy of its parameter, so that a wrong number shows even between equal shapes.
    parameters = [value for key, value in checkpoint[part].items() if "kernel" not in key and "noises" not in key]
    for number, parameter in enumerate(parameters):
        state = checkpoint[f"{part}_optim"]["state"][number]
        assert state["exp_avg"].shape == parameter.shape
        state["exp_avg"] = parameter

    gan = from_rosinality(checkpoint)
    network = build(gan, part)
    adam = torch.optim.Adam(network.parameters())
    adam.load_state_dict(getattr(gan, f"{part}_optim"))
    assert adam.param_groups[0]["lr"] == pytest.approx(0.002 * {"g": 4 / 5, "d": 16 / 17}[part])
    for parameter in network.parameters():
        assert torch.equal(adam.state[parameter]["exp_avg"], parameter)
        parameter.grad = torch.ones_like(parameter)
    adam.step()
    assert all(parameter.isfinite().all() for parameter in network.parameters())


def test_export_gives_back_their_state_dict(checkpoint):
    with pytest.warns(UserWarning, match="4: 32, 8: 32, 16: 24, 32: 12"):
        exported = to_rosinality(build(from_rosinality(checkpoint), "g_ema"))
    torch.testing.assert_close(exported["g_ema"], dict(checkpoint["g_ema"]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "ada_p", "mbstd", "base"),
    [("uncond", 0.25, 4, 384), ("cond", 0.3, 32, 320), ("resnet_clamp", None, 4, 192)],
)
def test_nvlabs(shared, name, ada_p, mbstd, base):
    gan = from_nvlabs(shared / f"upstream/stylegan2_nvlabs/{name}.pkl")
    expected = torch.load(shared / f"upstream/stylegan2_nvlabs/{name}.expected.pt", weights_only=True)
    assert (gan.ada_p, gan.mbstd, gan.notes) == (pytest.approx(ada_p), mbstd, [])
    assert (gan.config.channel_multiplier, gan.config.g_widths, gan.config.d_widths) == (base / 16384, (), ())

    g, z, c = build(gan, "g_ema"), expected["z"], expected["c"]
    close(g.mapping(z, c), expected["w"][:, 0])
    close(g.synthesis(expected["w_trunc"], "stored"), expected["image_trunc"])
    close(g(z, c, noise="stored"), expected["image"])
    close(g(z, c, noise="none"), expected["image_no_noise"])
    close(g(z, c, truncation=0.7, noise="stored"), expected["image_trunc"])
    close(build(gan, "g")(z, c, noise="stored"), expected["image_g"])
    close(upstream_logits(build(gan, "d"), expected["d_input"], expected["d_c"]), expected["d_logits"])
