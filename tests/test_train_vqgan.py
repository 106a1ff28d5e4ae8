"""train_vqgan.py: the three promises, every quantiser, and fine-tuning from published files."""

import pytest
import torch
from support.jobs import ROOT, assert_same_bits, log_rows
from support.published import FILES, close, expected
from support.vqvae import OneRank, assert_no_alarm, assert_one_step_agrees, losses

import model
from cli.models import open_checkpoint
from model.adversarial import AdaptiveWeight, PatchDiscriminator
from model.running import CodeRestarts
from model.tokenizer import encoder_id
from model.vqgan import QUANTIZERS, VQGAN, VQGANConfig

TINY = "--size 8 --widths 4,8 --groups 2 --z_channels 4 --embed_dim 4 --attn_levels 1 --d_width 4 --batch 6"
TINY += " --log_every 1 --n_sample 2 --gan_start 1 --gan_ramp 2 --d_reg_every 2 --sched none"


def train(jobs, out, *flags, ranks=1):
    assert_no_alarm(jobs.run("train_vqgan.py", "demo", TINY, "--out", out, *flags, ranks=ranks).ok().text)
    return max((jobs.cwd / out / "checkpoint").glob("0*.pt"))


def test_the_same_bits_on_any_ranks_and_across_a_resume(jobs, write_images):
    write_images("val")
    flags = "--deterministic --quantizer cosine --n_embed 16 --ema_decay 0.5 --val val --restart_after 5"
    flags += " --gan_weight_at last_layer"
    one = train(jobs, "one", flags, "--eval_every 2 --iter 4")
    train(jobs, "resumed", flags, "--eval_every 2 --iter 2", ranks=2)
    assert_same_bits(one, train(jobs, "resumed", flags, "--iter 4", ranks=3))
    rows = losses(jobs.cwd / "one")
    assert rows == losses(jobs.cwd / "resumed") and {"l1", "codebook", "g", "d", "val_loss"} <= rows[-1].keys()


def test_a_kl_models_noise_does_not_depend_on_the_ranks(jobs):
    assert_one_step_agrees([train(jobs, f"on{n}", "--quantizer kl --iter 1", ranks=n) for n in (1, 2)])
    assert log_rows(jobs.cwd / "on1")[0]["kl"] > 0


def test_a_rank_that_stalls_is_named(jobs):
    anchor = "        run.average_gradients(model)\n"
    stall = "        if dist.get_rank() == 1 and step == 2:\n            __import__('time').sleep(99)\n"
    script = jobs.edited("train_vqgan.py", (anchor, stall + anchor))
    result = jobs.run(script, "demo", TINY, "--iter 3 --timeout 3", ranks=2)
    assert len(result.culprits) == 1 and "rank 1" in result.culprits[0]


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_every_quantizer_passes_gradients_to_all_weights(quantizer):
    torch.manual_seed(0)
    sizes = {"widths": (4, 8), "groups": 2, "z_channels": 4, "embed_dim": 4, "attn_levels": (1,)}
    network, image = VQGAN(VQGANConfig(quantizer=quantizer, **sizes)), torch.randn(2, 3, 8, 8)
    out, levels = network(image)
    (out - image).abs().mean().backward(retain_graph=True)
    assert network.encoder.conv_in.weight.grad.any()  # through the quantiser, by the pixel loss alone
    sum(levels["code"].losses.values(), out.mean()).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    close(network.eval().from_codes(network.to_codes(image)), out)


@pytest.mark.parametrize("name", ["ibq", "open_magvit2", "diffusers_kl"])
def test_fine_tuning_starts_from_the_published_average(jobs, shared, name):
    published = shared / "upstream/published"
    flags = "--batch 1 --iter 1 --lr 1e-12 --sample_every 0 --d_width 4 --out run --finetune"
    text = jobs.run("train_vqgan.py", "demo", flags, published / name / FILES.get(name, "")).ok().text
    assert "model." not in text.partition("did not fit")[2]
    golden, tuned = expected(published, name), model.load(jobs.cwd / "run/checkpoint/000001.pt")
    assert tuned.config.size == (32, 32)  # the demo's, and not the importer's 256
    close(tuned(golden["pictures"])[0], golden["reconstruction"])


def test_new_runs_take_the_papers_defaults_and_an_older_run_keeps_its_own(jobs, write_images):
    write_images(size=(40, 40))
    thin = "--size 32 --widths 2,2,2,2 --groups 1 --embed_dim 4 --d_width 4 --perceptual none --batch 2 --iter 1"
    jobs.run("train_vqgan.py", "data", thin, "--quantizer kl --out run").ok()
    flags = open_checkpoint(jobs.cwd / "run").flags
    wanted = {"crop": "random", "mirror": True, "d_style": "patchgan", "gan_weight_at": "last_layer", "z_channels": 4}
    assert wanted.items() <= flags.items() and flags["kl_weight"] == pytest.approx(1e-6 / 48)
    old = open_checkpoint(ROOT / "tests/formats/687e09e/vqgan").flags
    assert [old[x] for x in ("d_style", "gan_weight_at", "restart_after", "mirror")] == ["fine", "pixels", 0, False]

    image = torch.randn(1, 3, 128, 128, requires_grad=True)
    PatchDiscriminator(3, (128, 128), 4, "patchgan")(image)[0][0, 0, 7, 7].backward()
    assert image.grad[0].abs().sum((0, 1)).count_nonzero() == 70


def test_the_adaptive_weight_is_the_papers_for_the_whole_batch():
    torch.manual_seed(0)
    layer, inputs, target = torch.nn.Conv2d(4, 3, 3, padding=1), torch.randn(6, 4, 8, 8), torch.randn(6, 3, 8, 8)
    weight = AdaptiveWeight(torch.device("cpu"), 0.8, 1e4, last_layer=layer)
    for x, y in zip(inputs.split(2), target.split(2)):
        plain, judged = weight.split(layer(x))
        ((plain - y).abs().mean() + judged.sin().mean()).backward()
    weight.update(OneRank().sum)
    both = ((layer(inputs) - target).abs().mean(), layer(inputs).sin().mean())
    first, second = (torch.autograd.grad(loss, layer.weight)[0].norm() for loss in both)
    torch.testing.assert_close(weight.value, 0.8 * first / second)


@pytest.mark.parametrize("quantizer", ["nearest", "cosine", "dot"])
def test_unused_codes_are_restarted_and_used_ones_stay(quantizer):
    torch.manual_seed(0)
    layer, restarts, inputs = QUANTIZERS[quantizer](4, 32), CodeRestarts(32, 1), 3 + torch.randn(8, 4, 8, 8)
    with torch.no_grad():
        layer.codebook.copy_(torch.tensor([1.0] + [-1.0] * 31)[:, None].expand(-1, 4))
        output = layer(inputs)
        assert output.codes.unique().tolist() == [0]
        restarts.update(layer, [output], OneRank())
    assert (layer.codebook[0] == 1).all() and len(layer(inputs).codes.unique()) > 24


@pytest.mark.parametrize("quantizer", ["vq", "kl"])
def test_a_frozen_encoder_keeps_the_bits_of_its_codes(jobs, quantizer):
    first = train(jobs, "first", "--iter 2 --ema_decay 0.5 --quantizer", quantizer)
    tuned = train(jobs, "tuned", "--iter 2 --freeze encoder --finetune", first, ranks=2)
    before, after, image = model.load(first), model.load(tuned), torch.rand(2, 3, 8, 8)
    assert torch.equal(before.to_codes(image)["code"], after.to_codes(image)["code"])
    assert encoder_id(before) == encoder_id(after) and not torch.equal(before(image)[0], after(image)[0])
    jobs.run("train_vqgan.py", "demo", "--freeze encoder").refused("--finetune")
