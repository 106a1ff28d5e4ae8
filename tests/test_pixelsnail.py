import io
from dataclasses import asdict

import pytest
import torch
from support.priors import both_levels, inputs, tiny
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from model.pixelsnail import PriorConfig, code_loss


@both_levels
@pytest.mark.parametrize("grid", [(1, 1), (1, 4), (4, 1), (3, 5)])
def test_any_grid_gives_every_parameter_a_gradient(hier, grid):
    prior = tiny(hier, grid, n_class=3)
    codes, *given = inputs(prior.config)
    logits = prior(codes, *given)
    code_loss(logits, codes).mean().backward()
    assert logits.shape == (2, 7, *grid)
    assert all(p.grad.isfinite().all() for p in prior.parameters())


@both_levels
def test_no_position_sees_itself_or_a_later_one(hier):
    prior = tiny(hier, (6, 5), n_class=2).double().eval()
    codes, *given = inputs(prior.config, 1)
    with torch.no_grad():
        before = prior(codes, *given).flatten(2)
        for position in range(30):
            changed = codes.clone()
            changed.view(-1)[position] = (codes.view(-1)[position] + 1) % 7
            moved = (prior(changed, *given).flatten(2) != before).any(1)[0]
            assert not moved[: position + 1].any()
            if position % 5 < 4:
                assert moved[position + 1]
            if position < 25:
                assert moved[position + 5]


@both_levels
def test_forward_changes_nothing_and_dropout_follows_the_global_seed(hier):
    prior = tiny(hier)
    batch = inputs(prior.config)
    state = {key: tensor.clone() for key, tensor in prior.state_dict().items()}
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(prior(*batch))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    torch.testing.assert_close(prior.state_dict(), state, rtol=0, atol=0)


@both_levels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(hier, dtype):
    prior = tiny(hier, n_class=2, n_block=1).eval()
    codes, *given = inputs(prior.config)
    with torch.autocast("cpu", dtype):
        loss = code_loss(prior(codes, *given), codes)
    loss.mean().backward()
    torch.testing.assert_close(loss, code_loss(prior(codes, *given), codes), rtol=0, atol=0.05)
    assert all(p.grad.isfinite().all() for p in prior.parameters())


@both_levels
def test_compiles_to_one_graph(hier):
    prior = tiny(hier, n_class=2, n_block=1, n_out_res_block=0)
    batch = inputs(prior.config)
    results = []
    for network in (prior, torch.compile(prior, fullgraph=True, backend="eager")):
        torch.manual_seed(1)
        results.append(network(*batch))
    assert torch.equal(*results)


@both_levels
def test_backward_on_meta_tensors(hier):
    with torch.device("meta"):
        prior = tiny(hier, n_class=2, n_block=1)
        codes, *given = inputs(prior.config)
    code_loss(prior(codes, *given), codes).mean().backward()
    assert all(p.grad.is_meta for p in prior.parameters())


def test_attention_suits_the_flash_kernel():
    prior = tiny("top", channel=48).eval()
    codes, _, _ = inputs(prior.config)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = prior(codes)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(flash, prior(codes))


def test_code_loss_is_the_cross_entropy():
    torch.manual_seed(0)
    logits, codes = torch.randn(2, 7, 3, 5), torch.randint(7, (2, 3, 5))
    torch.testing.assert_close(code_loss(logits, codes), F.cross_entropy(logits, codes, reduction="none"))


def test_config_survives_a_checkpoint_and_takes_lists():
    config, file = PriorConfig(hier="bottom", grid=(3, 5), n_class=2), io.BytesIO()
    torch.save(asdict(config), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert PriorConfig(**saved) == PriorConfig(**{**saved, "grid": [3, 5]}) == config


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("hier", "middle", "'top' or 'bottom'"),
        ("grid", (4, 0), "height, width"),
        ("grid", 4, "height, width"),
        ("channel", 24, "heads.*such as 32"),
        ("n_embed", 2**18, "262,144 is too large.*16,384"),
        ("n_res_block", 0, "n_res_block is 0.*1 or more"),
        ("n_class", -1, "n_class is -1.*0 or more"),
        ("channel", 32.0, "whole number"),
    ],
)
def test_bad_config(field, value, message):
    with pytest.raises(ValueError, match=message):
        PriorConfig(**{field: value})


def test_bad_arguments():
    top, bottom = tiny("top"), tiny("bottom", n_class=2)
    codes, condition, label = inputs(bottom.config)
    for call, message in [
        (lambda: top(codes.mT), r"needs codes of shape \(2, 3, 5\)"),
        (lambda: top(codes, condition), "takes no condition"),
        (lambda: top(codes, label=label), "takes no label"),
        (lambda: bottom(codes, label=label), r"needs condition of shape \(2, 2, 3\)"),
        (lambda: bottom(codes, condition), "needs label"),
        (lambda: tiny("top", dropout=1), "dropout is 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
