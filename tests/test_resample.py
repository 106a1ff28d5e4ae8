import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from model.ops.resample import reflect_pad, upfirdn2d


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def by_definition(x, kernel, up, down, pad):
    batch, channels, height, width = x.shape
    spaced = x.new_zeros(batch, channels, height * up[1], width * up[0])
    spaced[:, :, :: up[1], :: up[0]] = x
    patches = F.pad(spaced, pad).unfold(2, kernel.shape[-2], down[1]).unfold(3, kernel.shape[-1], down[0])
    return (patches * kernel.flip(-2, -1)[..., None, None, :, :]).sum((4, 5))


def test_golden(shared):
    golden = torch.load(shared / "upstream/ops/upfirdn2d.expected.pt", weights_only=True)
    cases = [key.removesuffix(".output") for key in golden if key.endswith(".output")]
    assert len(cases) == 12
    for case in cases:
        kernel = golden[f"{case}.filter"]
        if golden[f"{case}.flip"]:
            kernel = kernel.flip(list(range(kernel.ndim)))
        up, down, pad = (tuple(golden[f"{case}.{name}"].tolist()) for name in ("up", "down", "pad"))
        output = upfirdn2d(golden["input"], kernel, up, down, pad) * golden[f"{case}.gain"]
        assert_close({case: output}, {case: golden[f"{case}.output"]}, atol=1e-5, rtol=1e-5)


factors = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(factors, factors, st.tuples(*[st.integers(-2, 6)] * 4), st.tuples(*[st.integers(1, 5)] * 2), st.booleans())
def test_value_and_gradient_follow_the_definition(up, down, pad, taps, per_channel):
    assume(7 * up[0] + pad[0] + pad[1] >= taps[1] and 8 * up[1] + pad[2] + pad[3] >= taps[0])
    x = torch.randn(2, 3, 8, 7, dtype=torch.float64, requires_grad=True)
    kernel = torch.randn((3, *taps) if per_channel else taps, dtype=torch.float64)
    ours, expected = upfirdn2d(x, kernel, up, down, pad), by_definition(x, kernel, up, down, pad)
    assert_close(ours, expected)
    grad = torch.randn_like(expected)
    assert_close(torch.autograd.grad(ours, x, grad), torch.autograd.grad(expected, x, grad))


def test_second_derivative():
    x = torch.randn(1, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    kernel = torch.randn(4)
    assert torch.autograd.gradgradcheck(lambda x: upfirdn2d(x, kernel, (2, 3), (3, 1), (2, 1, -1, 3)), x)


@pytest.mark.parametrize("pad", [(0, 0, 0, 0), (1, 2, 1, 0), (21, 9, 7, 21)])
def test_reflect_pad_agrees_with_numpy(pad):
    x = torch.randn(2, 3, 2, 5)
    expected = np.pad(x.numpy(), [(0, 0), (0, 0), pad[2:], pad[:2]], "reflect")
    assert torch.equal(reflect_pad(x, pad), torch.from_numpy(expected))
