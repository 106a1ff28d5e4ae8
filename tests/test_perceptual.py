"""The perceptual loss, with a small untrained network from a file, so that nothing is downloaded."""

import sys

import pytest
import timm
import torch
import torch.nn.functional as F
from support.jobs import log_rows

from errors import UserError
from metrics import load_perceptual
from metrics.features import resize

CPU = torch.device("cpu")


@pytest.fixture
def weights(tmp_path):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "test_resnet-0123.pth")
    return tmp_path / "test_resnet-0123.pth"


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_it_grows_with_the_difference_and_trains_only_the_image(weights, channels):
    state = torch.get_rng_state()
    loss = load_perceptual(str(weights), CPU)
    assert torch.equal(state, torch.get_rng_state())
    image, noise = torch.rand(2, 2, channels, 16, 16)
    noise.requires_grad_()
    same, near, far = (loss(image + scale * noise, image) for scale in (0, 0.1, 1))
    far.backward()
    assert 0 == same < near < far and noise.grad.any() and not any(p.requires_grad for p in loss.parameters())


def test_mistakes_are_explained(weights, monkeypatch):
    def refused(source, pattern):
        with pytest.raises(UserError, match=pattern):
            load_perceptual(str(source), CPU)

    refused("vgg61", "vgg61: timm has no such model")
    refused(weights.with_name("test_resnet.pth"), "No such file")
    refused(weights.rename(weights.with_name("test_efficientnet.pth")), "cannot load .*test_efficientnet.pth")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("test_resnet.r160_in1k", r"cannot load.*--perceptual test_resnet.r160_in1k=model.safetensors")
    monkeypatch.setitem(sys.modules, "timm", None)
    refused("vgg16", "pip install timm")
    assert load_perceptual("none", CPU) is None


@pytest.mark.parametrize(
    ("script", "flags"),
    [("train_magvit.py", "--frames 5 --gan_start 0"), ("train_vqvae.py", "--quantizer lfq --bits 6")],
)
def test_both_scripts_train_with_it_and_with_lfq(jobs, weights, script, flags):
    tiny = "--size 16 --channel 8 --batch 2 --iter 2 --sample_every 0 --out run"
    jobs.run(script, "demo", tiny, flags, "--perceptual", weights).ok()
    row = log_rows(jobs.cwd / "run")[-1]
    assert row["perceptual"] > 0 and row["batch_entropy"] > row["token_entropy"] > 0


@pytest.mark.parametrize(("old", "new"), [((400, 377), (8, 8)), ((16, 40), (32, 40)), ((1, 50), (7, 33))])
def test_resizing_is_torchs_antialiased_bicubic_without_its_kernel(monkeypatch, old, new):
    images = torch.rand(2, 3, *old, dtype=torch.float64)
    expected = F.interpolate(images, new, mode="bicubic", antialias=True)
    monkeypatch.delattr(F, "interpolate")
    torch.testing.assert_close(resize(images, new), expected)
    with torch.autocast("cpu"):
        torch.testing.assert_close(resize(images.float(), new), expected.float())
