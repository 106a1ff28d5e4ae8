"""A sample's random numbers and dropout masks do not depend on how the batch is split."""

import pytest
import torch

from model.dropout import OFFSETS, Dropout
from training.noise import SampleRandom

CPU = torch.device("cpu")


def over_the_batch(batch, micro_batch, compute, modules=(), key=0):
    noise, parts = SampleRandom(micro_batch, batch // micro_batch, CPU, modules), []
    for index in range(batch // micro_batch):
        with noise.micro_batch((key,), index):
            parts.append(compute(noise, micro_batch))
    return torch.cat(parts)


@pytest.mark.parametrize("width", [3, 5000, 70001])
def test_numbers_are_the_same_for_any_micro_batch_and_differ_between_calls_and_samples(width):
    def two_calls(noise, count):
        return torch.stack([noise.generate(torch.randn, (count, width)) for _ in range(2)], 1)

    whole, *others = (over_the_batch(12, size, two_calls) for size in (12, 4, 1))
    assert all(torch.equal(whole, other) for other in others)
    assert len(whole[..., :3].flatten(0, 1).unique(dim=0)) == 24 and whole.std() == pytest.approx(1, abs=0.2)


def test_a_micro_batch_generates_little_more_than_its_own_share():
    generated = []

    def counting(count, **options):
        generated.append(count)
        return torch.randn(count, **options)

    noise = SampleRandom(1, 32, CPU, ())
    with noise.micro_batch((), 17):
        assert noise.generate(counting, (1, 1_000_000)).untyped_storage().nbytes() < 4.3e6
    assert sum(generated) < 1.07e6


@pytest.mark.parametrize("width", [20_000, 2 * OFFSETS + 7])
def test_dropout_masks_follow_the_sample_and_are_independent(width):
    layers = torch.nn.ModuleList([Dropout(0.25), Dropout(0.25)])

    def masks(_, count):
        return torch.stack([layer(torch.ones(count, width)) for layer in layers], 1)

    whole, split = (over_the_batch(2, size, masks, [layers]) for size in (2, 1))
    assert torch.equal(whole, split) and whole[..., :999].unique().tolist() == pytest.approx([0, 4 / 3])
    rows = torch.cat([whole, over_the_batch(2, 2, masks, [layers], key=1)]).flatten(0, 1)[:, -20_000:]
    assert (rows.mean(1) - 1).abs().max() < 0.02 and (rows.corrcoef() - torch.eye(8)).abs().max() < 0.03


def test_dropouts_gradient_uses_its_mask_and_eval_mode_drops_nothing():
    layer, x = Dropout(0.5), torch.ones(4, 100, requires_grad=True)
    out = over_the_batch(4, 4, lambda *_: layer(x), [layer])
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out) and not out.all()
    assert over_the_batch(4, 4, lambda *_: layer(x), [layer.eval()]).all()
