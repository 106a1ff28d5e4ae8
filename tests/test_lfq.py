"""Lookup-free quantisation."""

import math

import pytest
import torch
from support.vqvae import OneRank, assert_one_step_agrees, train

from model.quantize import LFQ


def with_losses(lfq, x):
    output = lfq(x)
    return lfq.usage_losses(output, output.usage.detach())


def entropy_loss(lfq, x):
    return with_losses(lfq, x).losses["entropy"].item()


def test_the_entropy_loss_is_minus_ln_16_for_all_patterns_and_zero_for_one():
    lfq = LFQ(4, 4)
    patterns = lfq.lookup(torch.arange(16))
    assert entropy_loss(lfq, patterns) == pytest.approx(-math.log(16), abs=0.02)
    assert entropy_loss(lfq, patterns[5:6].expand(16, 4)) == pytest.approx(0, abs=1e-4)


def test_index_to_code_to_index_is_the_identity():
    lfq, indices = LFQ(4, 4), torch.arange(16)
    quantized = lfq(lfq.lookup(indices))
    assert torch.equal(quantized.codes, indices) and quantized.loss == 0
    assert lfq.update([quantized], OneRank()) == pytest.approx({"use": 1, "perplexity": 16})


@pytest.mark.parametrize("bits", [1, 7, 8])
def test_entropies_and_their_gradients_match_brute_force(bits):
    torch.manual_seed(0)
    lfq, x = LFQ(bits, bits), (0.4 * torch.randn(50, bits) + 0.1).requires_grad_()
    chances = (-2 * (x[:, None] - lfq.lookup(torch.arange(2**bits))).square().sum(2)).double().softmax(1)
    expected = torch.special.entr(chances).sum(1).mean(), torch.special.entr(chances.mean(0)).sum()
    quantized = with_losses(lfq, x)
    for ours, theirs in zip(quantized.stats.values(), expected):
        assert ours.item() == pytest.approx(theirs.item(), abs=1e-4)
        gradients = (torch.autograd.grad(value, x, retain_graph=True)[0] for value in (ours, theirs))
        assert torch.allclose(*gradients, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_inputs_under_autocast_give_finite_losses_and_float32_codes(dtype):
    torch.manual_seed(0)
    lfq, x = LFQ(12, 8), (300 * torch.randn(2, 12, 3, 4, 4)).requires_grad_()
    with torch.autocast("cpu", dtype):
        quantized = with_losses(lfq, x)
    (quantized.loss + quantized.losses["entropy"]).backward()
    assert quantized.loss.isfinite() and x.grad.isfinite().all() and torch.equal(quantized.codes, lfq(x).codes)


def test_18_bits_on_4096_tokens_take_far_less_than_a_gigabyte(jobs):
    script = """
        import resource, torch
        from model.quantize import LFQ

        torch.manual_seed(0)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        quantized = LFQ(18, 18)(torch.randn(4096, 18, requires_grad=True))
        LFQ(18, 18).usage_losses(quantized, quantized.usage.detach()).losses["entropy"].backward()
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
    """
    assert int(jobs.run(jobs.script(script)).ok().text) < 300  # MB


def test_the_batch_entropy_covers_the_whole_batch_however_it_is_split(jobs):
    splits = [(12, 1), (1, 1), (6, 2), (6, 3)]  # whole; accumulated; one on each rank; with an idle rank
    flags = "--quantizer lfq --bits 6 --entropy_weight 1 --iter 1 --micro_batch"
    assert_one_step_agrees([train(jobs, f"{size}on{ranks}", flags, size, ranks=ranks) for size, ranks in splits])
