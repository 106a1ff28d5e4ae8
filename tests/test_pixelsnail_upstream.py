import argparse

import pytest
import torch

from model.importers.pixelsnail import convert, matches
from model.pixelsnail import PixelSNAIL, PriorConfig, code_loss
from model.pixelsnail_sampler import sample_codes

TOP = {"grid": (4, 4), "channel": 32, "n_res_channel": 12, "n_out_res_block": 1, "n_cond_res_block": 0}
BOTTOM = {"grid": (8, 8), "channel": 24, "n_res_channel": 14, "n_out_res_block": 0, "n_cond_res_block": 2}


def load(shared, name):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(shared / "upstream" / f"{name}.pt", weights_only=True)


def import_upstream_prior(content):
    file = convert(content, None)
    return PriorConfig(**file.architecture), file.state["model"]


@pytest.mark.parametrize(("hier", "sizes"), [("top", TOP), ("bottom", BOTTOM)])
def test_golden_files(shared, hier, sizes):
    config, state = import_upstream_prior(load(shared, f"pixelsnail/pixelsnail_{hier}"))
    assert config == PriorConfig(hier=hier, n_embed=64, n_res_block=2, **sizes)
    prior = PixelSNAIL(config).eval()
    prior.load_state_dict(state)

    expected = load(shared, f"pixelsnail/pixelsnail_{hier}.expected")
    logits = prior(expected["codes"], expected.get("condition"))
    torch.testing.assert_close(logits, expected["logits"], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(code_loss(logits, expected["codes"]).mean(), expected["loss"])

    greedy = sample_codes(prior, [0], expected.get("greedy_condition"), temperature=0)
    assert torch.equal(greedy, expected["greedy"])
    logits = prior(greedy, expected.get("greedy_condition"))
    torch.testing.assert_close(logits, expected["greedy_logits"], rtol=1e-5, atol=1e-5)


def test_every_wrapping_gives_the_same_weights(shared):
    checkpoint = load(shared, "pixelsnail/pixelsnail_bottom")
    config, state = import_upstream_prior(checkpoint)
    prefixed = {f"module.{key}": tensor for key, tensor in checkpoint["model"].items()}
    for file in (checkpoint, checkpoint["model"], prefixed, {"model": prefixed}):
        assert matches(file)
        again = import_upstream_prior(file)
        assert again[0] == config
        torch.testing.assert_close(again[1], state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("background", None, "lacks the tensor background"),
        ("blocks.2.causal_attention.key.bias", None, "lacks the tensor blocks.2.causal_attention.key.bias"),
        ("out.2.conv.bias", "text", "lacks the tensor out.2.conv.bias"),
        ("out.2.conv.bias", torch.zeros(3), r"out.2.conv.bias has the shape \[3\], where .* \[64\]"),
        ("horizontal.conv.conv.weight_v", torch.zeros(32, 64, 1, 3), r"call for \[32, 64, 2, 5\]"),
        ("blocks.0.norm.weight", torch.zeros(3), "unknown tensor blocks.0.norm.weight"),
    ],
)
def test_keys_are_checked_both_ways(shared, key, value, message):
    state = load(shared, "pixelsnail/pixelsnail_top")["model"] | {key: value}
    with pytest.raises(ValueError, match=message):
        import_upstream_prior({name: tensor for name, tensor in state.items() if tensor is not None})


def test_other_files_do_not_match():
    ours = PixelSNAIL(PriorConfig(channel=16, n_res_channel=4, n_block=1)).state_dict()
    assert not any(map(matches, [{"model": ours}, {"quantize_t.embed": torch.zeros(2, 2)}, {}, {"model": 3}, {0: 1}]))
