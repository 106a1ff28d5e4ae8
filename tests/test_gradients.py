"""The memory of a deterministic sum, the order of the buckets, and the transformer's cheaper loss and noise."""

import re

import pytest
import torch
from support.jobs import ROOT

from distributed.gradients import FlatGradients
from distributed.pairwise import PairwiseSum, reduce_pairwise
from model import decoding
from model.ops import cross_entropy
from model.ops.linear import linear
from model.transformer import Transformer
from model.transformer_config import TransformerConfig
from training.batches import Plan


def test_64_micro_batches_take_8_copies_of_the_gradients():
    parameter, total, most = torch.zeros(1), PairwiseSum(), 0
    for index in range(64):
        most = max(most, len(total.sums) + 2)  # with this micro-batch's own, and the all-reduce's buffer
        total.add(range(index, index + 1), {parameter: torch.ones(1)})
    assert most == 8 and total.sums[range(64)][parameter] == 64


@pytest.mark.parametrize("count", [1, 3, 7, 12, 64])
def test_a_pairwise_sum_has_the_same_bits_however_it_is_shared(count):
    parameter, results = torch.zeros(1000), []
    gradients = torch.randn(count, 1000, generator=torch.Generator().manual_seed(0))
    for ranks in (1, 2, 3, 5, 8):
        shares, everyone = [Plan(count, 1, ranks).indices(rank) for rank in range(ranks)], PairwiseSum()
        for share in shares:
            own = PairwiseSum()
            for index in share:
                own.add(range(index, index + 1), {parameter: gradients[index].clone()})
            everyone.sums |= own.sums
        reduce_pairwise(flat := FlatGradients([parameter]), [everyone], shares, [])
        results.append(flat.values)
    assert all(torch.equal(x, results[0]) for x in results)
    torch.testing.assert_close(results[0], gradients.sum(0))


def test_the_first_bucket_leaves_early_with_text(jobs):
    script = jobs.script("""
        import distributed.gradients as gradients, train_transformer
        gradients.BUCKET_BYTES, send = 2**14, gradients.BucketedGradients._send_next

        def noting(self):
            if self._ready and not self._works:
                print("ready", sum(p.numel() for p in self._ready) / len(self.values))
            send(self)

        gradients.BucketedGradients._send_next = noting
        train_transformer.main()
    """)
    t5 = ROOT / "tests/formats/687e09e/t5"
    flags = "--width 32 --depth 12 --heads 2 --batch 2 --iter 2 --sample_every 0 --out run --text_encoder"
    shares = re.findall(r"ready (0\.\d+)", jobs.run(script, "demo", flags, t5, ranks=2).ok().text)
    assert len(shares) == 2 and max(map(float, shares)) < 0.2


@pytest.mark.parametrize(("objective", "style", "smoothing"), [("ar", "llamagen", 0.0), ("masked", "lockstep", 0.1)])
def test_the_chunked_loss_has_the_plain_ones_value_and_gradients(monkeypatch, objective, style, smoothing):
    torch.manual_seed(0)
    monkeypatch.setattr(cross_entropy, "_CPU_LOGITS", 40)
    grids = ((2, 2),) if style == "llamagen" else ((2, 1, 1), (2, 2, 2))
    shape = {"width": 16, "depth": 1, "heads": 2, "n_embed": 64, "max_digit": 64 if style == "llamagen" else 8}
    config = TransformerConfig(levels=tuple("ab"[: len(grids)]), grids=grids, objective=objective, style=style, **shape)
    model, codes = Transformer(config).double(), torch.randint(64, (3, config.length))
    torch.nn.init.normal_(model.heads[0][1].weight)
    mask = None if objective == "ar" else torch.arange(config.length) <= torch.tensor([[1], [4], [8]])
    inputs = codes, model.condition(torch.zeros(3).long()), mask, smoothing
    share = torch.ones_like(codes) if mask is None else mask
    plain, chunked = ((model(*inputs) * share).sum(1) / share.sum(1)).mean(), model.loss(*inputs)
    torch.testing.assert_close(chunked.float(), plain.float())
    gradients = (torch.autograd.grad(3 * x, model.parameters(), materialize_grads=True) for x in (chunked, plain))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


def test_a_large_vocabulary_takes_one_random_number_for_a_code_and_keeps_its_probabilities():
    probabilities = torch.cat([torch.tensor([0.5, 0.2, 0.05]), torch.full((2000,), 0.25 / 2000)])
    (stream,), (fresh,) = decoding.streams([0]), decoding.streams([0])
    noise = decoding.code_noise([stream], 8000, len(probabilities), torch.device("cpu"))[0]
    counts = (noise + probabilities.log()).argmax(1).clamp(max=3).bincount() / 8000
    assert counts.tolist() == pytest.approx([0.5, 0.2, 0.05, 0.25], abs=0.015)
    fresh.integers(2**22, size=8000)
    assert stream.random() == fresh.random()


def test_the_quicker_linear_layer_has_the_same_first_and_second_derivatives():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((4, 100, 64), (200, 64), (200,))]

    def derivatives(function):
        out = function(inputs[0].transpose(0, 1), inputs[1] / 8, inputs[2]).tanh()
        first = torch.autograd.grad(out.mean(), inputs, create_graph=True)
        return out, *first, *torch.autograd.grad(sum(x.sum() for x in first), inputs)

    torch.testing.assert_close(derivatives(linear), derivatives(torch.nn.functional.linear), atol=1e-5, rtol=1e-4)


def test_the_chunked_loss_does_not_overflow_fp16_on_a_frequent_code():
    weight, bias = torch.zeros(4, 2, requires_grad=True), torch.zeros(4, requires_grad=True)
    rows = torch.ones(200_000)
    with torch.autocast("cpu", torch.float16):
        loss = cross_entropy.linear_cross_entropy(rows[:, None].expand(-1, 2), weight, bias, rows.long(), rows, 0)
    (loss / len(rows)).backward()
    assert [*bias.grad, *weight.grad[:, 0]] == pytest.approx([0.25, -0.75, 0.25, 0.25] * 2, abs=0.01)
