import pytest
import torch
from support.priors import both_levels, inputs, tiny
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from model.pixelsnail import code_loss
from model.pixelsnail_sampler import _scan, sample_codes


def fixed(probabilities, hier="top", grid=(4, 4)):
    """A prior that gives every position the same distribution."""
    prior = tiny(hier, grid, n_embed=len(probabilities), n_block=1)
    with torch.no_grad():
        prior.to_logits.gain.zero_()
        prior.to_logits.bias.copy_(torch.tensor(probabilities).log())
    return prior


@both_levels
@pytest.mark.parametrize(("grid", "n_class"), [((1, 1), 0), ((1, 4), 3), ((4, 1), 0), ((3, 5), 3), ((7, 6), 3)])
def test_cached_logits_equal_the_full_forward(hier, grid, n_class):
    prior = tiny(hier, grid, n_class=n_class, n_res_block=2).double().eval()
    codes, *given = inputs(prior.config)
    drawn, cached = torch.zeros_like(codes), []
    with torch.no_grad():
        for row, column, logits in _scan(prior, drawn, *given):
            cached.append(logits)
            drawn[:, row, column] = codes[:, row, column]
        torch.testing.assert_close(torch.stack(cached, 2), prior(codes, *given).flatten(2), rtol=0, atol=1e-12)


@both_levels
def test_a_sample_depends_on_its_seed_and_not_on_its_batch(hier):
    prior, seeds = tiny(hier, n_class=3), [5, 0, 2**32 + 5, 9]
    _, *given = inputs(prior.config, 4)
    together = sample_codes(prior, seeds, *given, top_p=0.9)
    for part in ([2], [3, 0]):
        apart = sample_codes(prior, [seeds[i] for i in part], *(x if x is None else x[part] for x in given), top_p=0.9)
        assert torch.equal(apart, together[part])


def test_no_two_seeds_or_levels_share_their_noise():
    seeds, uniform = [0, 1, 2**32], [1 / 64] * 64
    top = sample_codes(fixed(uniform), seeds)
    bottom = sample_codes(fixed(uniform, "bottom"), seeds, torch.zeros(3, 2, 2, dtype=torch.long))
    assert len(torch.cat([top, bottom]).flatten(0, 1).unique(dim=0)) == 6 * 4


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [2, 4, 1, 3]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-60, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [2, 4, 1, 3]),
        ({"top_p": 0.75}, [2, 4, 0, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_p": 0.75, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"top_p": 0.75, "top_k": 3}, [0, 4, 0, 3]),
    ],
)
def test_codes_follow_the_distribution(options, weights):
    codes = sample_codes(fixed([0.2, 0.4, 0.1, 0.3]), range(256), **options)
    found, expected = codes.flatten().bincount(minlength=4) / codes.numel(), torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.025)
    assert torch.equal(found == 0, expected == 0)


@both_levels
def test_the_label_decides_the_content(hier):
    prior = tiny(hier, (2, 3), n_class=2, n_block=1, n_res_block=2)
    optimizer = torch.optim.Adam(prior.parameters(), 0.02)
    label = torch.arange(16) % 2
    for _ in range(50):
        _, condition, _ = inputs(prior.config, 16)
        codes = torch.randint(3, (16, 2, 3)) + 3 * label[:, None, None]
        optimizer.zero_grad()
        code_loss(prior(codes, condition, label), codes).mean().backward()
        optimizer.step()
    codes = sample_codes(prior, range(16), condition, label)
    assert (codes // 3 == label[:, None, None]).float().mean() > 0.97


def test_sampling_in_the_middle_of_training_disturbs_nothing():
    prior = tiny("top", dropout=0.5)
    generator = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        codes = sample_codes(prior, [0, 1])
    assert prior.training and torch.equal(torch.get_rng_state(), generator)
    code_loss(prior(codes), codes).mean().backward()
    assert torch.equal(codes, sample_codes(prior.eval(), [0, 1]))


@both_levels
def test_each_position_is_computed_once(hier):
    prior = tiny(hier, (4, 6), n_block=1).eval()
    batch = inputs(prior.config)
    with torch.no_grad():
        with FlopCounterMode(display=False) as full:
            prior(*batch)
        with FlopCounterMode(display=False) as cached:
            list(_scan(prior, *batch))
    assert cached.get_total_flops() == pytest.approx(full.get_total_flops(), rel=0.05)


class RunningMean(nn.Module):
    def forward(self, x):
        return x.cumsum(2) / torch.arange(1, x.shape[2] + 1)[:, None]


def test_an_edit_within_positions_is_followed_and_one_across_them_is_refused():
    prior = tiny("top").eval()
    prior.head.append(nn.LayerNorm(16))
    codes = sample_codes(prior, [0], temperature=0)
    assert torch.equal(codes, prior(codes).argmax(1))
    prior.head.append(RunningMean())
    with pytest.raises(RuntimeError, match="cached version"):
        sample_codes(prior, [0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_prior_samples(dtype):
    assert sample_codes(tiny("top").to(dtype), [0]).shape == (1, 3, 5)


def test_a_diverged_prior_is_refused():
    with pytest.raises(ValueError, match="not finite"):
        sample_codes(fixed([0.5, float("nan")]), [0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": []}, "one seed or more"),
        ({"seeds": [-1]}, "negative"),
        ({"temperature": -1}, "temperature is -1"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_p": 0}, "top_p is 0"),
        ({"label": torch.tensor([9])}, "label 9 .* 0 to 1"),
        ({"label": None}, "needs label"),
        ({"condition": torch.full((1, 2, 3), 7)}, "top code 7 .* 0 to 6"),
        ({"condition": torch.full((1, 4, 4), 0)}, "needs condition of shape"),
    ],
)
def test_bad_arguments(change, message):
    prior = tiny("bottom", n_class=2)
    _, condition, label = inputs(prior.config, 1)
    with pytest.raises(ValueError, match=message):
        sample_codes(prior, **{"seeds": [0], "condition": condition, "label": label, **change})
