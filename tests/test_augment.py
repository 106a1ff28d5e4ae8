import contextlib
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from model.augment import _GROUPS, _PIPES, AdaptiveP, Augment, _sample_params

GEOMETRY = ["xflip", "rotate90", "xint", "scale", "rotate", "aniso", "xfrac"]
COLOR = ["brightness", "contrast", "lumaflip", "hue", "saturation"]


def sample_params(groups, images, p):
    return _sample_params(groups, images, p, torch)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def golden(shared):
    return torch.load(shared / "upstream/ops/augment.expected.pt", weights_only=True)


@contextlib.contextmanager
def deterministic(on=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def transform(pipe, images, **values):
    """Apply the named parameters to every image, and leave the pipe's others at rest."""
    params = sample_params(_PIPES[pipe], images, 0.0)
    for name, value in values.items():
        params[name][:] = torch.as_tensor(value, dtype=images.dtype)
    return Augment(pipe)._transform(images, params)


def r1_gradients(augment, images, p):
    """The gradient of a toy discriminator at the images, and that of its R1 penalty at its weight."""
    images = images.detach().requires_grad_()
    weight = images.new_ones(images.shape[1:]).requires_grad_()
    (grad,) = torch.autograd.grad((augment(images, p, torch) * weight).tanh().sum(), images, create_graph=True)
    return grad, torch.autograd.grad(grad.square().sum(), weight)[0]


# What the transforms do


def at_percentile(q, noise_field):
    u = 2 * q - 1
    e = torch.erfinv(torch.tensor(u)).item()
    return {
        "xflip": {"xflip": q >= 0.5},
        "rotate90": {"rotate90": math.floor(4 * q)},
        "xint": {"xint": 0.125 * u},
        "scale": {"scale": 0.2 * e},
        "rotate": {"rotate_before": math.pi * u},
        "aniso": {"aniso": 0.2 * e},
        "xfrac": {"xfrac": 0.125 * e},
        "brightness": {"brightness": 0.2 * e},
        "contrast": {"contrast": 0.5 * e},
        "lumaflip": {"lumaflip": q >= 0.5},
        "hue": {"hue": math.pi * u},
        "saturation": {"saturation": e},
        "imgfilter": {"bands": e},
        "noise": {"noise": noise_field * 0.1 * torch.erfinv(torch.tensor(q))},
        "cutout": {"cutout_centre": q, "cutout_size": 0.5},
    }


@pytest.mark.parametrize(
    ("key", "pipe"),
    [(key, "blit") for key in GEOMETRY[:3]]
    + [(key, "geom") for key in GEOMETRY[3:]]
    + [(key, "color") for key in COLOR]
    + [("imgfilter", "filter"), ("noise", "noise"), ("cutout", "cutout"), ("bgc", "bgc"), ("bgc_gray", "bgc")],
)
def test_golden(golden, key, pipe):
    images = golden["input_gray" if key == "bgc_gray" else "input"]
    for q, expected in zip(golden["percentiles"].tolist(), golden[key], strict=True):
        table = at_percentile(q, golden["noise_field"])
        values = {k: v for name in (GEOMETRY + COLOR if pipe == "bgc" else [key]) for k, v in table[name].items()}
        assert_close(transform(pipe, images, **values), expected, atol=3e-5, rtol=0)


def test_golden_filters(golden):
    assert_close(Augment().lowpass, golden["Hz_geom"], atol=1e-7, rtol=0)
    assert_close(Augment().bands, golden["Hz_fbank"], atol=1e-7, rtol=0)


@pytest.mark.parametrize("pipe", _PIPES)
@pytest.mark.parametrize("shape", [(1, 4, 4), (3, 8, 16), (4, 9, 2)])
def test_nothing_changes_at_p_0_and_something_at_1(pipe, shape):
    images = torch.randn(8, *shape)
    assert_close(Augment(pipe)(images, 0.0, torch), images, atol=3e-5, rtol=0)
    changed = Augment(pipe)(images, 1.0, torch)
    assert changed.shape == images.shape and changed.isfinite().all()
    assert (changed - images).abs().max() > 0.01


@pytest.mark.parametrize(("right", "down"), [(3, -2), (-40, 25)])
def test_a_shift_uncovers_mirror_images_however_far_it_goes(right, down):
    images = torch.randn(2, 3, 8, 12, dtype=torch.float64)
    plane = torch.from_numpy(np.pad(images.numpy(), [(0, 0), (0, 0), (50, 50), (50, 50)], "reflect"))
    expected = plane[:, :, 50 - down : 58 - down, 50 - right : 62 - right]
    assert_close(transform("geom", images, xfrac=[right / 12, down / 8]), expected, atol=1e-6, rtol=0)


def test_order_of_geometry_on_a_wide_image():
    """A blob's centre moves as the paper's matrices say; in pixels from the centre, with y pointing down."""
    y, x = torch.meshgrid(torch.arange(64) - 31.5, torch.arange(96) - 47.5, indexing="ij")
    blob = torch.exp(-((x - 5) ** 2 + (y + 3) ** 2) / 8)[None, None]
    blit = {"xflip": 1, "rotate90": 1, "xint": [2 / 96, -1 / 64]}
    geom = {"scale": 0.3, "rotate_before": 0.5, "aniso": 0.4, "rotate_after": -1.1, "xfrac": [0.05, 0.02]}
    moved = transform("bg", blob, **blit, **geom)[0, 0]

    def anticlockwise(z, angle):
        return z * complex(math.cos(angle), -math.sin(angle))

    z = anticlockwise((anticlockwise(-5 - 3j, math.pi / 2) + 2 - 1j) * 2**0.3, 0.5)
    z = anticlockwise(complex(z.real * 2**0.4, z.imag / 2**0.4), -1.1) + complex(0.05 * 96, 0.02 * 64)
    assert abs(complex((moved * x).sum(), (moved * y).sum()) / moved.sum().item() - z) < 0.2


@pytest.mark.parametrize("pipe", _PIPES)
def test_each_image_gets_its_own_parameters(pipe):
    images = torch.randn(3, 3, 8, 8)
    params = sample_params(_PIPES[pipe], images, 1.0)
    alone = [Augment(pipe)._transform(images[[i]], {k: v[[i]] for k, v in params.items()}) for i in range(3)]
    assert_close(Augment(pipe)._transform(images, params), torch.cat(alone), atol=1e-4, rtol=0)


def test_alpha_moves_with_the_image_and_keeps_its_values():
    images = torch.randn(4, 4, 8, 8)
    params = sample_params(_PIPES["bgc"], images, 1.0)
    result = Augment("bgc")._transform(images, params)
    assert_close(result[:, :3], Augment("bgc")._transform(images[:, :3], params))
    assert_close(result[:, 3:], Augment("bg")._transform(images[:, 3:], params))


# What is drawn


def normal(std):
    return lambda x: torch.special.ndtr(x / std)


def uniform(low, high):
    return lambda x: (x - low) / (high - low)


def distance(sample, cdf):
    """Kolmogorov and Smirnov's statistic, which passes 2 for fewer than one true sample in a thousand."""
    n = len(sample)
    return (cdf(sample.sort().values) - (torch.arange(n) + 0.5) / n).abs().max() * math.sqrt(n)


@pytest.fixture(scope="module")
def drawn():
    torch.manual_seed(0)
    return sample_params(_GROUPS, torch.empty(100_000, 1, 1, 1), 0.6)


@pytest.mark.parametrize(
    ("name", "rate", "cdf"),
    [
        ("xint", 0.6, uniform(-0.125, 0.125)),
        ("scale", 0.6, normal(0.2)),
        ("rotate_before", 1 - math.sqrt(0.4), uniform(-math.pi, math.pi)),
        ("aniso", 0.6, normal(0.2)),
        ("rotate_after", 1 - math.sqrt(0.4), uniform(-math.pi, math.pi)),
        ("xfrac", 0.6, normal(0.125)),
        ("brightness", 0.6, normal(0.2)),
        ("contrast", 0.6, normal(0.5)),
        ("hue", 0.6, uniform(-math.pi, math.pi)),
        ("saturation", 0.6, normal(1)),
        ("bands", 0.6, normal(1)),
        ("cutout_centre", 1, uniform(0, 1)),
    ],
)
def test_continuous_distributions(drawn, name, rate, cdf):
    for column in drawn[name].T:
        assert (column != 0).float().mean() == pytest.approx(rate, abs=0.006)
        assert distance(column[column != 0], cdf) < 2


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("xflip", {0: 0.7, 1: 0.3}),
        ("rotate90", {0: 0.55, 1: 0.15, 2: 0.15, 3: 0.15}),
        ("lumaflip", {0: 0.7, 1: 0.3}),
        ("cutout_size", {0: 0.4, 0.5: 0.6}),
    ],
)
def test_discrete_distributions(drawn, name, shares):
    values, counts = drawn[name].unique(return_counts=True)
    assert dict(zip(values.tolist(), (counts / counts.sum()).tolist())) == pytest.approx(shares, abs=0.006)


def test_noise_has_a_half_normal_strength():
    std = Augment("noise")(torch.zeros(2000, 3, 24, 24), 0.6, torch).std((1, 2, 3))
    assert (std > 0).float().mean() == pytest.approx(0.6, abs=0.04)
    assert distance(std[std > 0], lambda x: 2 * normal(0.1)(x) - 1) < 2


def test_choices_are_independent_but_for_the_two_axes_of_a_shift(drawn):
    for name in "xint", "xfrac":
        assert torch.equal(*(drawn[name] != 0).T)
    applied = [v[:, :1] if k in ("xint", "xfrac") else v.flatten(1) for k, v in drawn.items() if k != "cutout_centre"]
    for columns in torch.cat(applied, dim=1) != 0, torch.cat([v.flatten(1) for v in drawn.values()], dim=1):
        assert columns.float().T.corrcoef().fill_diagonal_(0).abs().max() < 0.015


def test_the_global_seed_alone_decides():
    augment, images = Augment("bgcfnc"), torch.randn(4, 3, 8, 8)

    def run(images, p):
        torch.manual_seed(1)
        return augment(images, p, torch), torch.get_rng_state()

    first, state = run(images, 0.75)
    assert torch.equal(first, run(images, torch.tensor(0.75))[0])
    assert_close(first, run(images.contiguous(memory_format=torch.channels_last), 0.75)[0])
    assert torch.equal(state, run(images, 0.0)[1])
    assert not torch.equal(first, augment(images, 0.75, torch))
    assert not augment.state_dict()


# Derivatives, precision and devices


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_first_and_second_derivatives(channels, in_order):
    images = torch.randn(2, channels, 4, 6, dtype=torch.float64, requires_grad=True)
    augment, params = Augment("bgcfnc"), sample_params(_GROUPS, images, 1.0)

    def curved(images):
        return augment._transform(images, params).tanh()

    with deterministic(in_order):
        assert torch.autograd.gradcheck(curved, images, fast_mode=True)
        assert torch.autograd.gradgradcheck(curved, images, fast_mode=True)


def test_r1_is_finite_and_the_same_in_deterministic_mode():
    images, results = torch.randn(8, 3, 16, 24), []
    for on in False, True:
        torch.manual_seed(1)
        with deterministic(on):
            results.append(r1_gradients(Augment("bgcfnc"), images, 1.0))
    assert all(grad.isfinite().all() and grad.any() for grad in results[0])
    assert_close(*results, atol=1e-3, rtol=1e-4)


def test_deterministic_mode_avoids_what_cuda_refuses():
    names = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.__name__)
            return func(*args, **kwargs or {})

    with deterministic(), Record():
        r1_gradients(Augment("bgcfnc"), torch.randn(2, 3, 8, 8), 1.0)
    assert "scatter_add_.default" in names
    assert not [name for name in names if name.startswith(("grid_sampler_2d_back", "reflection_pad", "upsample"))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(dtype):
    augment, images, results = Augment("bgcfnc"), torch.randn(2, 3, 8, 8).to(dtype), []
    for on in False, True:
        torch.manual_seed(1)
        with torch.autocast("cpu", dtype, enabled=on):
            results.append([augment(images, 1.0, torch), *r1_gradients(augment, images.float(), 1.0)])
    assert results[1][0].dtype == torch.float32
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("in_order", [False, True])
def test_no_value_reaches_the_host(in_order):
    """Meta tensors have no values, so any read of one, or any shape that depends on one, raises."""
    images, ada = torch.empty(2, 4, 8, 12, device="meta"), AdaptiveP().to("meta")
    with deterministic(in_order):
        grad, _ = r1_gradients(Augment("bgcfnc").to("meta"), images, ada.p)
    ada.update(grad.sign().sum(), 2)
    assert grad.is_meta and grad.shape == images.shape


def test_compiles_without_a_graph_break():
    augment, images = Augment("bgcfnc"), torch.randn(2, 3, 8, 8, requires_grad=True)
    results = []
    for function in augment, torch.compile(augment, fullgraph=True, backend="eager"):
        torch.manual_seed(1)
        result = function(images, torch.tensor(0.8), torch)
        results.append([result, *torch.autograd.grad(result.square().sum(), images)])
    assert_close(*results)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match=r"'bcg'.*bgcfnc"):
        Augment("bcg")
    for shape in (2, 2, 8, 8), (3, 8, 8), (2, 3, 1, 8):
        with pytest.raises(ValueError, match="1 or 3 or 4"):
            Augment()(torch.zeros(shape), 0.5, torch)
    for settings in {"p": -0.1}, {"p": 0.9, "cap": 0.8}, {"cap": 2}, {"length": 0}, {"every": 0}:
        with pytest.raises(ValueError, match="got"):
            AdaptiveP(**settings)


# The adaptive p


def test_p_moves_by_the_images_seen_in_the_direction_of_their_mean_sign():
    ada, history = AdaptiveP(0.5, length=1000, every=2), []
    # r_t is 0.8, 0.4, exactly the target, and undefined.
    for sign_sum, count in (2, 10), (30, 30), (10, 10), (-2, 10), (24, 30), (0, 10), (0, 0), (0, 0):
        ada.update(torch.tensor(float(sign_sum)), count)
        history.append(ada.p.item())
    assert history == pytest.approx([0.5, 0.54, 0.54, 0.52, 0.52, 0.52, 0.52, 0.52])


def test_p_stops_at_the_cap_then_falls_to_0():
    ada = AdaptiveP(length=1000, cap=0.85)
    assert not ada.at_cap
    for _ in range(100):
        ada.update(16, 16)
    assert ada.at_cap and ada.p.item() == pytest.approx(0.85)
    for _ in range(4):
        ada.update(-16, 16)
    assert not ada.at_cap
    for _ in range(100):
        ada.update(-16, 16)
    assert ada.p == 0


@pytest.mark.parametrize("stop", [4, 6])
def test_p_resumes_exactly(stop):
    sums = torch.randint(4, 17, (20,)).float()
    whole, before, after = (AdaptiveP(0.3, length=700) for _ in range(3))
    for sign_sum in sums[:stop]:
        before.update(sign_sum, 16)
    after.load_state_dict(before.state_dict())
    for sign_sum in sums[stop:]:
        after.update(sign_sum, 16)
    for sign_sum in sums:
        whole.update(sign_sum, 16)
    assert_close(after.state_dict(), whole.state_dict(), atol=0, rtol=0)
