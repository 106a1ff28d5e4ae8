"""The transformer and its two samplers."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from model import transformer_sampler
from model.muon import MuonAdamW
from model.transformer import Transformer
from model.transformer_config import TransformerConfig

CLIPS = {"levels": ("top", "bottom"), "grids": ((3, 1, 2), (3, 2, 4)), "n_embed": 24, "max_digit": 6, "n_class": 3}


def network(objective="ar", **changes):
    torch.manual_seed(0)
    model = Transformer(TransformerConfig(objective=objective, width=32, depth=2, heads=2, **CLIPS | changes)).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model


def inpainting(model, start):
    """The keywords that keep the codes of `start` and sample those that are -1."""
    mask = {level: x[0] for level, x in model.unflatten(start < 0).items()}
    return {"given": model.unflatten(start), "mask": mask}


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 2**24), st.integers(2, 5000))
def test_the_digits_cover_the_vocabulary_exactly(n_embed, most):
    radices = TransformerConfig(n_embed=n_embed, max_digit=most).radices
    assert math.prod(radices) == n_embed
    assert all(x <= most or all(x % n for n in range(2, math.isqrt(x) + 1)) for x in radices)


def test_bits_and_fsqs_levels_stay_whole_in_their_groups():
    assert [TransformerConfig(n_embed=n).radices for n in (512, 2**18, 8**3 * 5**3)] == [[512], [512] * 2, [512, 125]]


@pytest.mark.parametrize("objective", ["ar", "masked"])
def test_the_chances_of_all_samples_add_up_to_1_and_are_those_of_the_sampler(objective):
    model = network(objective, levels=("a", "b"), grids=((1, 1), (1, 1)), n_embed=4, max_digit=2)
    every = torch.tensor(list(itertools.product(range(4), repeat=2)))
    condition = model.condition(torch.ones(16).long())
    if objective == "ar":
        chances = (-model(every, condition).sum(1)).exp()
    else:  # either code may come first
        both, last = (
            model(every, condition, torch.ones(2).bool()),
            [model(every, condition, x) for x in torch.eye(2) > 0],
        )
        chances = ((-both[:, 0] - last[1][:, 1]).exp() + (-both[:, 1] - last[0][:, 0]).exp()) / 2
    scored = (-model.sequence(model.nats(model.unflatten(every), torch.ones(16).long())).sum(1)).exp()
    assert chances.sum() == pytest.approx(1, abs=1e-5) and scored.sum() == pytest.approx(1, abs=1e-5)
    drawn = model.sequence(model.generate(range(4000), 1, temperature=1))
    assert ((drawn[:, 0] * 4 + drawn[:, 1]).bincount(minlength=16) / 4000 - chances).abs().max() < 0.025


@pytest.mark.parametrize("first", [0, 10])
def test_cached_sampling_has_the_logits_of_a_full_forward_and_its_cost(first, monkeypatch):
    model, logits = network(), []
    for head in model.heads:
        head[1].register_forward_hook(lambda _, __, out: logits.append(out))
    start = torch.randint(24, (2, 30)).masked_fill(torch.arange(30) >= first, -1)
    with FlopCounterMode(display=False) as sampling:
        codes = model.sequence(model.generate([0, 1], [2, 0], **inpainting(model, start)))
    cached = [torch.cat(logits[digit::2], 1) for digit in (0, 1)]
    with FlopCounterMode(display=False) as forward:
        model(codes, model.condition(torch.tensor([2, 0])))
    torch.testing.assert_close(cached, [x[:, first:] for x in logits[-2:]], atol=1e-4, rtol=0)
    assert torch.equal(codes[:, :first], start[:, :first])
    assert sampling.get_total_flops() <= forward.get_total_flops()


def test_masked_sampling_costs_its_steps_and_keeps_what_is_given():
    model, start = network("masked"), torch.randint(24, (1, 30)).masked_fill(torch.arange(30) % 3 > 0, -1).expand(2, -1)
    with FlopCounterMode(display=False) as sampling:
        codes = model.sequence(model.generate([0, 1], steps=5, **inpainting(model, start)))
    with FlopCounterMode(display=False) as forward:
        model(codes, model.condition(torch.tensor([0, 1])), start < 0)
    assert 3.5 < sampling.get_total_flops() / forward.get_total_flops() <= 5
    assert torch.equal(codes[:, ::3], start[:, ::3]) and codes.min() >= 0 and not torch.equal(*codes)


def test_no_code_sees_itself_or_for_ar_a_later_one():
    codes, hidden = torch.randint(24, (1, 30)), torch.arange(30) % 2 == 0
    ar, masked = network(), network("masked")
    condition = ar.condition(torch.tensor([0]))
    for place in range(30):
        other = codes.clone()
        other[0, place] = (codes[0, place] + 1) % 24
        changed = (ar.features(codes, condition) != ar.features(other, condition)).any(2)[0]
        assert changed.tolist() == [n > place for n in range(30)]
        assert torch.equal(*(masked.features(x, condition, hidden) for x in (codes, other))) == hidden[place]


@pytest.mark.parametrize("objective", ["ar", "masked"])
def test_a_sample_follows_from_its_seed_and_the_options_do_what_they_say(objective):
    model = network(objective)

    def draw(seeds, labels=1, **options):
        return model.sequence(model.generate(seeds, labels, **options))

    confident = [{"choice_temperature": 2, "guidance": 2, "guidance_power": 1}] * (objective == "masked")
    for options in ({}, {"guidance": 3, "top_k": 3, "top_p": 0.9, "temperature": 0.7}, *confident):
        assert torch.equal(draw(range(6), **options)[4], draw([4], **options)[0])
    assert torch.equal(draw([0], guidance=0), draw([0], -1)) and not torch.equal(draw([0]), draw([0], guidance=3))
    assert torch.equal(draw([0], temperature=0), draw([0], top_k=1))
    assert torch.equal(draw([0]), draw([0], torch.tensor([[0.0, 1, 0]])))
    assert not torch.equal(draw([0]), draw([0], turn=1))


@pytest.mark.parametrize("objective", ["ar", "masked"])
def test_the_compiled_step_is_one_graph_and_gives_the_same_codes(objective, monkeypatch):
    model, graphs, compile = network(objective), [], torch.compile
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda f: compile(f, backend=backend, fullgraph=True))
    monkeypatch.setattr(transformer_sampler, "_compiled", transformer_sampler._compiled.__wrapped__)
    start = inpainting(model, torch.randint(24, (2, 30)).masked_fill(torch.arange(30) >= 10, -1))
    calls = [{"guidance": 2, "top_k": 4, **given} for given in ({}, start)]
    eager = [model.sequence(model.generate([0, 1], **options)) for options in calls]
    model.compiled_sampling = True
    with torch.compiler.set_stance("force_eager"):  # as in eval_context
        assert all(torch.equal(model.sequence(model.generate([0, 1], **x)), y) for x, y in zip(calls, eager))
    assert len(graphs) == 1


def test_the_most_confident_code_comes_first_and_guidance_rises_on_maskbits_schedule(monkeypatch):
    model, seen = network("masked", max_digit=24, order="confidence"), []
    features, predict, scales = model.features, model.predict_digits, []
    monkeypatch.setattr(model, "features", lambda *x: seen.append(x[2][0]) or features(*x))
    monkeypatch.setattr(model, "predict_digits", lambda *x: scales.append(x[3]) or predict(*x))
    model.generate([0], 1, guidance=5, steps=4)
    assert scales == pytest.approx([1 + 2 * (1 - math.cos(math.pi * (n / 4) ** 3)) for n in range(4)])

    best, blank = [], torch.zeros(1, 30).long()
    x = features(blank, model.condition(torch.tensor([1])), blank == 0)
    predict(x, model.level, lambda _, logits: best.append(logits.log_softmax(2).amax(2)))
    model.generate([0], 1, temperature=0, choice_temperature=0, steps=30)
    assert (~seen[5]).nonzero().tolist() == [[best[0].argmax()]]


def test_label_smoothing_is_torchs():
    model, logits, codes = network(levels=("a",), grids=((2, 2),), max_digit=24), [], torch.randint(24, (2, 4))
    model.heads[0][1].register_forward_hook(lambda _, __, out: logits.append(out))
    nats = model(codes, model.condition(torch.tensor([0, 1])), None, 0.1)
    wanted = torch.nn.functional.cross_entropy(logits[0].mT, codes, reduction="none", label_smoothing=0.1)
    torch.testing.assert_close(nats, wanted)


def test_muon_takes_torchs_steps_and_leaves_other_groups_to_adamw():
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(24, 8), torch.zeros(8, 24), torch.zeros(4, 4)] for _ in range(2))
    optimizers = [
        MuonAdamW([{"params": ours[:2], "muon": True}, {"params": ours[2:]}], 0.1, weight_decay=0.2),
        torch.optim.Muon(theirs[:2], 0.1, 0.2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:], 0.1, weight_decay=0.2),
    ]
    for _ in range(3):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(ours[2], theirs[2]) and all((a - b).norm() < 0.05 * b.norm() for a, b in zip(ours, theirs))


def test_mistakes_are_explained():
    model = network()
    for options, words in [
        ({"labels": 3}, "0 to 2"),
        ({"steps": 4}, "masked"),
        ({"given": {"top": torch.zeros(1, 3, 2, 2)}}, "needs a `mask`"),
        ({"given": {}, "mask": {"top": torch.zeros(3, 2, 2)}}, "shape"),
        (inpainting(model, torch.arange(30)[None] % 2 - 1), "inpainting"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.generate([0], **options)
    model.unknown.fill_(torch.nan)
    with pytest.raises(ValueError, match="diverged"):
        model.generate([0])
