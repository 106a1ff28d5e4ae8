import numpy as np
import pytest
import torch
from PIL import Image
from support.vqvae import OneRank

import media
from cli.models import open_checkpoint
from errors import UserError
from model import load
from model.importers.vqvae import import_vqvae
from model.quantize import FSQ, VQ
from model.vqvae import VQVAE, VQVAEConfig


@pytest.fixture
def golden(shared):
    return shared / "upstream/vqvae"


def close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["vqvae.pt", "vqvae_module.pt"])
def test_upstreams_checkpoint(golden, name):
    expected, model = torch.load(golden / "vqvae.expected.pt"), load(golden / name)
    out, levels = model(expected["input"])
    close(out, expected["recon"])
    close(levels["top"].loss + levels["bottom"].loss, expected["latent_loss"][0])
    assert torch.equal(model.decode(*model.encode(expected["input"])), out)

    model.top_quantizer.restart_below = model.bottom_quantizer.restart_below = 0
    model.update_codebooks([levels], OneRank())
    for level, result, quantizer in zip(levels, levels.values(), (model.top_quantizer, model.bottom_quantizer)):
        assert torch.equal(result.codes, expected[f"code_{level}"])
        close(result.inputs, expected[f"pre_quant_{level}"].movedim(1, -1).flatten(0, 2))
        close(quantizer.codebook.T, expected[f"after_step.quantize_{level[0]}.embed"])
        close(quantizer.counts, expected[f"after_step.quantize_{level[0]}.cluster_size"])
        close(quantizer.sums.T, expected[f"after_step.quantize_{level[0]}.embed_avg"])


@pytest.mark.parametrize("old", [False, True])
def test_sample_py_gives_upstreams_reconstructions(jobs, golden, old):
    flags = ["--ckpt", golden / "vqvae_module.pt", "--input", golden / "inputs", "--size 32 --batch 2"]
    jobs.run("sample.py", flags, ["--old_relu"] * old, "out", ranks=1 + old).ok()
    got = np.stack([Image.open(path) for path in sorted((jobs.cwd / "out").iterdir())]).astype(int)
    wanted = torch.load(golden / "vqvae.expected.pt")["old_relu.recon" if old else "recon"]
    assert np.abs(got - media.to_uint8(wanted).permute(0, 2, 3, 1).numpy()).max() <= 1


def test_finetune_takes_upstreams_file_and_ckpt_refuses_it(jobs, golden):
    flags = ["demo", "--size 16 --batch 2 --iter 1 --lr 1e-9 --out run"]
    jobs.run("train_vqvae.py", flags, "--ckpt", golden / "vqvae.pt").refused("--finetune")
    assert "did not fit" not in jobs.run("train_vqvae.py", flags, "--finetune", golden / "vqvae.pt").ok().text
    ours, theirs = open_checkpoint(jobs.cwd / "run/checkpoint/000001.pt"), open_checkpoint(golden / "vqvae.pt")
    assert ours.architecture["channel"] == 32 and ours.architecture["size"] == (16, 16)
    close(ours.state["model"]["decoder.conv.weight"], theirs.state["model"]["decoder.conv.weight"])


def test_keys_are_checked_both_ways(golden, tmp_path):
    state = torch.load(golden / "vqvae.pt")
    with pytest.raises(ValueError, match="unknown tensor extra"):
        import_vqvae(state | {"extra": torch.ones(1)})
    with pytest.raises(ValueError, match=r"upsample_t\.bias has the shape"):
        import_vqvae(state | {"upsample_t.bias": torch.ones(1)})
    del state["dec.blocks.0.bias"]
    torch.save(state, tmp_path / "less.pt")
    with pytest.raises(UserError, match=r"less\.pt.*lacks the tensor dec\.blocks\.0\.bias"):
        open_checkpoint(tmp_path / "less.pt")


@pytest.mark.parametrize("restart_below", [0, 0.03])
def test_the_codebook_starts_from_the_data_and_unused_codes_do_not_blow_up(restart_below):
    torch.manual_seed(0)
    quantizer, vectors = VQ(8, 512, restart_below=restart_below), 5 + torch.randn(16, 8, 1)
    quantizer.update([quantizer(vectors)], OneRank())
    assert torch.cdist(quantizer.codebook, vectors[..., 0]).min(1).values.max() < 0.01
    for _ in range(300):
        quantizer.update([quantizer(vectors)], OneRank())
    assert quantizer.codebook.abs().max() <= 1.01 * vectors.abs().max()


def test_dead_codes_follow_the_data():
    torch.manual_seed(0)
    quantizer = VQ(2, 16, decay=0.8)
    for centre in [0] + [50] * 60:
        report = quantizer.update([quantizer(centre + torch.randn(256, 2, 1))], OneRank())
    assert report["use"] == 1 and report["perplexity"] > 10 and quantizer.codebook.min() > 40


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["vq", "fsq"])
def test_large_inputs_under_autocast_pick_float32s_codes(kind, dtype):
    torch.manual_seed(0)
    quantizer, vectors = VQ(16, 64) if kind == "vq" else FSQ(16, (8, 5)), 300 * torch.randn(4, 16, 8, 8)
    quantizer.update([quantizer(vectors)], OneRank())
    with torch.autocast("cpu", dtype):
        result = quantizer(vectors.to(dtype))
    assert result.loss.isfinite() and torch.equal(result.codes, quantizer(vectors.to(dtype).float()).codes)


@pytest.mark.parametrize("shape", [(50,), (8, 8), (2, 5, 5)])
@pytest.mark.parametrize("kind", ["vq", "fsq"])
def test_quantizers_share_one_interface(kind, shape):
    torch.manual_seed(0)
    quantizer = VQ(6, 24) if kind == "vq" else FSQ(6, (2, 3, 4))
    vectors = (3 * torch.randn(40, 6, *shape)).requires_grad_()
    quantizer.update([quantizer(vectors)], OneRank())
    before = {name: tensor.clone() for name, tensor in quantizer.state_dict().items()}
    result = quantizer(vectors)
    torch.testing.assert_close(quantizer.state_dict(), before, atol=0, rtol=0)
    assert result.codes.shape == (40, *shape) and result.codes.unique().tolist() == list(range(quantizer.n_embed))
    close(quantizer.lookup(result.codes), result.values)
    assert torch.autograd.grad(result.values.sum(), vectors)[0].abs().sum() > 0


def test_the_search_in_chunks_finds_the_nearest_code(monkeypatch):
    monkeypatch.setattr("model.quantize._CPU_CELLS", 100)
    torch.manual_seed(0)
    quantizer, vectors = VQ(4, 32), 0.01 * torch.randn(50, 4, 1)
    assert torch.equal(quantizer(vectors).codes[:, 0], torch.cdist(vectors[..., 0], quantizer.codebook).argmin(1))


@pytest.mark.parametrize("quantizer", ["vq", "fsq"])
def test_the_forward_compiles_whole(quantizer):
    model, image = VQVAE(VQVAEConfig(channel=8, quantizer=quantizer)), torch.randn(2, 3, 8, 24)
    close(torch.compile(model, fullgraph=True, backend="eager")(image)[0], model(image)[0])
