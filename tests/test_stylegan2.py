import copy
import io
from dataclasses import asdict, replace

import pytest
import torch
from support.stylegan2 import Operations
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

from model.stylegan2 import Discriminator, Generator
from model.stylegan2_config import GANConfig

TINY = GANConfig(size=(16, 16), latent=6, w_dim=5, n_mlp=2, d_n_mlp=2, channel_max=8)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def networks(**changes):
    """With the biases and noise gains moved off zero, so that they matter."""
    config = replace(TINY, **changes)
    pair = Generator(config), Discriminator(config)
    with torch.no_grad():
        for network in pair:
            for parameter in network.parameters():
                parameter.add_(0.3 * torch.randn_like(parameter))
    return pair


def every_loss(g, d, z, labels):
    w = g.mapping(z, labels)[:, None].repeat(1, g.config.n_style, 1)
    image = g.synthesis(w)
    logits = d(image, labels)
    (path,) = torch.autograd.grad((image * torch.randn_like(image)).mean(), w, create_graph=True)
    (r1,) = torch.autograd.grad(logits.sum(), image, create_graph=True)
    return logits.mean() + path.square().sum() + r1.square().sum()


def test_config_survives_a_weights_only_file_and_lists():
    config = replace(TINY, g_widths=(8, 7), conv_clamp=256)
    file = io.BytesIO()
    torch.save(asdict(config), file)
    fields = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert GANConfig(**fields) == config
    assert hash(GANConfig(**fields | {"size": [16, 16], "g_widths": [8, 7]})) == hash(config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": (50, 50)}, "48x48 or 56x56"),
        ({"size": (32, 60)}, "32x56 or 32x64"),
        ({"size": (2, 2)}, "from 4 to"),
        ({"size": 32}, "size is 32"),
        ({"n_mlp": 0}, "n_mlp is 0"),
        ({"latent": 4.0}, "whole number"),
        ({"conv_clamp": 0}, "above 0"),
        ({"channel_multiplier": float("nan")}, "above 0"),
        ({"d_arch": "skip"}, "'resnet' or 'plain'"),
    ],
)
def test_bad_config(change, message):
    with pytest.raises(ValueError, match=message):
        replace(TINY, **change)


def test_default_networks_have_the_published_sizes():
    with torch.device("meta"):
        pair = Generator(GANConfig(size=(1024, 1024))), Discriminator(GANConfig(size=(1024, 1024)))
    assert [sum(p.numel() for p in network.parameters()) for network in pair] == [30_370_060, 29_012_513]


@pytest.mark.parametrize(
    "changes",
    [
        {"size": (4, 4)},
        {"size": (32, 64), "channels": 1},
        {"size": (48, 80), "channels": 4, "n_class": 3},
        {"size": (20, 48), "d_arch": "plain", "conv_clamp": 256, "g_widths": (7, 3), "d_widths": (2,)},
    ],
)
def test_every_parameter_learns(changes):
    g, d = networks(**changes)
    z, labels = torch.randn(4, 6), torch.tensor([0, 1, 2, 0])
    image = g(z, labels)
    assert image.shape == (4, g.config.channels, *g.config.size) and image.is_contiguous()
    assert d(image, labels).shape == (4, 1)
    every_loss(g, d, z, labels).backward()
    for name, parameter in (*g.named_parameters(), *d.named_parameters()):
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name
        assert parameter.grad.is_contiguous() and parameter.is_contiguous(), name


@pytest.mark.parametrize("part", ["g", "d"])
def test_first_and_second_derivatives(part):
    g, d = networks(size=(8, 8), channel_max=3, n_class=2, conv_clamp=2)
    network, x = (g, torch.randn(2, 6)) if part == "g" else (d, torch.randn(2, 3, 8, 8))
    names, parameters = zip(*network.double().named_parameters())
    options = {"labels": torch.tensor([0, 1])} | ({"noise": "stored"} if part == "g" else {})

    def run(x, *parameters):
        return functional_call(network, dict(zip(names, parameters)), (x,), options)

    inputs = (x.double().requires_grad_(), *parameters)
    assert gradcheck(run, inputs, fast_mode=True)
    assert gradgradcheck(run, inputs, fast_mode=True)


def test_forward_changes_nothing_and_follows_the_global_seed():
    g, d = networks()
    before, z = copy.deepcopy([g.state_dict(), d.state_dict()]), torch.randn(4, 6)
    images = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        images.append(g(z))
        d(images[-1])
    assert torch.equal(images[0], images[1]) and not torch.equal(images[0], images[2])
    torch.testing.assert_close([g.state_dict(), d.state_dict()], before, rtol=0, atol=0)


def test_noise_modes():
    g, _ = networks()
    z, stored = torch.randn(2, 6), g.synthesis.stored_noise()
    assert torch.equal(g(z, noise=stored), g(z, noise="stored"))
    assert torch.equal(g(z, noise=[0 * noise for noise in stored]), g(z, noise="none"))

    own = [torch.randn(2, *noise.shape[1:], requires_grad=True) for noise in stored]
    image = g(z, noise=own)
    torch.testing.assert_close(image[1:], g(z[1:], noise=[noise[1:] for noise in own]))
    assert all(grad.any() for grad in torch.autograd.grad(image.sum(), own))
    for bad in ("const", stored[1:]):
        with pytest.raises(ValueError, match="noise"):
            g(z, noise=bad)


def test_truncation_to_zero_gives_the_image_at_w_avg():
    g, _ = networks()
    g.w_avg.normal_()
    assert torch.equal(g(torch.randn(1, 6), truncation=0, noise="none"), g.synthesis(g.w_avg[None], "none"))


def test_labels_are_numbers_or_vectors():
    g, d = networks(n_class=3)
    z, labels = torch.randn(3, 6), torch.tensor([2, 0, 1])
    torch.testing.assert_close(g.mapping(z, labels), g.mapping(z, torch.eye(3)[labels]))
    assert not torch.equal(g.mapping(z, labels), g.mapping(z, labels.flip(0)))
    for call in (lambda: g(z), lambda: g(z, torch.eye(3, 4)), lambda: d(torch.zeros(1, 3, 16, 16))):
        with pytest.raises(ValueError, match="needs labels"):
            call()


def test_wrong_shapes_are_explained():
    g, d = networks()
    with pytest.raises(ValueError, match=r"\[batch, 6, 5\]"):
        g.synthesis(torch.zeros(1, 8, 5))
    with pytest.raises(ValueError, match=r"\[3, 16, 16\]"):
        d(torch.zeros(4, 3, 32, 32))
    with pytest.raises(ValueError, match="groups of 4"):
        d(torch.zeros(6, 3, 16, 16))


def test_stddev_groups_are_consecutive_and_may_be_single():
    _, d = networks()
    image = torch.randn(6, 3, 16, 16, requires_grad=True)
    d.mbstd = 3
    torch.testing.assert_close(d(image)[3:], d(image[3:]))
    d.mbstd = 1
    assert torch.autograd.grad(d(image).sum(), image)[0].isfinite().all()


@pytest.mark.parametrize(("d_arch", "last", "most"), [("resnet", "blocks.2.skip", 7), ("plain", "blocks.1.conv", 5)])
def test_freeze_d_counts_layers_from_the_input(d_arch, last, most):
    _, d = networks(d_arch=d_arch)
    layer_of = {parameter: name.rpartition(".")[0] for name, parameter in d.named_parameters()}
    frozen = {layer_of[parameter] for parameter in d.first_parameters(4)}
    assert frozen == {"from_image.2", "blocks.2.conv", "blocks.2.down", last}
    assert d.first_parameters(0) == []
    with pytest.raises(ValueError, match=f"0 to {most}"):
        d.first_parameters(most + 1)


def test_a_larger_network_has_the_tensors_of_a_smaller():
    for small, large in zip(networks(channel_multiplier=1 / 256), networks(channel_multiplier=1 / 256, size=(64, 64))):
        shapes = {key: tensor.shape for key, tensor in large.state_dict().items()}
        left = [key for key, tensor in small.state_dict().items() if shapes.get(key) != tensor.shape]
        assert all(key.startswith("from_image") for key in left)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_halves_only_the_four_finest_levels(half):
    g, d = networks(size=(128, 128), channel_max=4, n_class=2, conv_clamp=256)
    z, labels = torch.randn(2, 6), torch.tensor([0, 1])
    w, image = g.mapping(z, labels), g(z, labels, noise="stored").detach()
    with torch.autocast("cpu", half):
        assert torch.equal(g.mapping(z, labels), w)
        with Operations() as seen:
            results = g(z, labels, noise="stored"), d(image, labels)
        loss = every_loss(g, d, z, labels)
    loss.backward()

    convolutions = [args for name, args in seen.calls if name == "convolution"]
    dtypes = {
        (x.shape[2], x.dtype) for x, weight, _, stride, *_ in convolutions if weight.shape[2] == 3 * stride[0] ** 2
    }
    assert dtypes == {(side, half if side >= 16 else torch.float32) for side in (4, 8, 16, 32, 64, 128)}
    for actual, expected in zip(results, (image, d(image, labels))):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.05 * expected.abs().max().item())
    assert all(parameter.grad.isfinite().all() for parameter in (*g.parameters(), *d.parameters()))


def test_float16_takes_huge_styles_and_weights():
    g, _ = networks(conv_clamp=256)
    z = torch.randn(2, 6)
    with torch.no_grad():
        for block in g.synthesis.blocks:
            block.conv.style.bias *= 1e5
            block.conv.weight *= 1e5
    expected = g(z, noise="stored")
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(g(z, noise="stored"), expected, rtol=0, atol=0.01 * expected.abs().max().item())


def test_compiles_as_one_graph():
    g, d = networks(size=(8, 8), n_class=2, conv_clamp=256)
    z, labels = torch.randn(4, 6), torch.tensor([0, 1, 1, 0])

    def loss():
        return d(g(z, labels), labels).sum()

    grads = []
    for run in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        with torch.autocast("cpu"):
            value = run()
        grads.append(torch.autograd.grad(value, [*g.parameters(), *d.parameters()]))
    torch.testing.assert_close(*grads, rtol=0.05, atol=0.05)


def test_training_never_reads_a_value_and_has_deterministic_kernels():
    with torch.device("meta"):  # where reading one raises
        g, d = networks(n_class=2, conv_clamp=256)
        z, labels = torch.randn(4, 6), torch.zeros(4).long()
    with Operations() as seen:
        every_loss(g, d, z, labels).backward()
    assert all(parameter.grad.is_meta for parameter in (*g.parameters(), *d.parameters()))
    # On CUDA these add atomically, and deterministic mode refuses some of them.
    atomic = ("upsample", "grid_sampler", "reflection", "replication", "pool", "index_add", "cumsum")
    assert not {name for name, _ in seen.calls if any(word in name for word in atomic)}
    # Nor is any kernel as large as the image, as in autograd's own double backward.
    assert max(args[1].shape[2] for name, args in seen.calls if name == "convolution") == 4
