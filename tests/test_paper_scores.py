"""sFID, FD-DINOv2, standard errors and reference batches."""

import json

import numpy as np
import pytest
import scipy.linalg
import torch
import torch_fidelity
from PIL import Image
from support.scoring import write_dinov2

import media
from metrics import networks
from metrics.scores import frechet_distance, frechet_error, moments


@pytest.fixture
def inception(tmp_path, monkeypatch):
    """torch-fidelity's network with random weights, which are also in weights.pth."""
    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(torch_fidelity.feature_extractor_inceptionv3, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
        network = torch_fidelity.FeatureExtractorInceptionV3("random", ["2048"])
    for layer in (x for x in network.modules() if isinstance(x, torch.nn.Conv2d)):
        torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    return network


def spatial_features(network, folder):
    """ADM's evaluator takes mixed_6/conv[..., :7]: the 1x1 branch of the seventh mixed block, in NHWC."""
    seventh, outputs = [x for name, x in network.named_children() if name.startswith("Mixed")][6], []
    with seventh.register_forward_hook(lambda _, __, out: outputs.append(out)):  # that branch comes first
        network(torch.stack([media.to_tensor(Image.open(path)) for path in sorted(folder.iterdir())]))
    return outputs[0].numpy().transpose(0, 2, 3, 1)[..., :7].reshape(-1, 17 * 17 * 7).astype(float)


def test_a_reference_batch_has_adms_arrays_and_gives_sfid(run, write_images, inception):
    real, fake = (spatial_features(inception, write_images(name, 3, seed=n)) for n, name in enumerate("ab"))
    run("evaluate", "a --save_stats ref.npz --features inception=weights.pth").ok()
    batch = dict(np.load("ref.npz"))
    shapes = {"arr_0": (3, 16, 16, 3), "mu": (2048,), "sigma": (2048, 2048), "mu_s": (2023,), "sigma_s": (2023, 2023)}
    assert {name: x.shape for name, x in batch.items()} == shapes
    assert np.array_equal(batch["arr_0"][1], np.asarray(Image.open("a/1.png")))
    np.testing.assert_allclose(batch["mu_s"], real.mean(0), atol=1e-4)
    np.testing.assert_allclose(batch["sigma_s"], np.cov(real.T), atol=1e-4)

    # The trace of the covariances' matrix root is the nuclear norm of the centred sets' product.
    x, y = ((rows - rows.mean(0)) / 2**0.5 for rows in (real, fake))
    wanted = ((real.mean(0) - fake.mean(0)) ** 2).sum() + (x**2).sum() + (y**2).sum()
    wanted -= 2 * scipy.linalg.svdvals(x @ y.T).sum()
    scores = json.loads(run("evaluate", "ref.npz b --features inception=weights.pth").ok().text.splitlines()[-1])
    assert scores["sfd_other_inception"] == pytest.approx(wanted, rel=1e-3) and scores["sfd_other_inception_se"] > 0
    run("evaluate", "a --save_stats other.npz --features none").refused("Inception")


@pytest.mark.parametrize(("count", "n_class", "frames"), [(2000, 1, 1), (60, 1, 1), (1000, 10, 1), (300, 1, 4)])
def test_the_standard_error_is_the_spread_over_seeds(count, n_class, frames):
    generator, width = torch.Generator().manual_seed(0), 48
    mixing, centres = torch.randn(width, width, generator=generator), 20 * torch.randn(10, width, generator=generator)
    classes = torch.arange(count) % n_class

    def draw(scale):
        shared, own = (torch.randn(count, n, width, generator=generator) for n in (1, frames))
        return ((shared + 0.3 * own) @ mixing + centres[classes, None]) * scale

    real, fakes = moments(draw(1).flatten(0, 1)), [draw(1.1) for _ in range(40)]
    distances = torch.tensor([frechet_distance(real, moments(x.flatten(0, 1))) for x in fakes])
    errors = torch.tensor([frechet_error(real, moments(x.flatten(0, 1)), x.flatten(1), classes) for x in fakes])
    assert 1 / 1.5 < errors.mean() / distances.std() < 1.5


def test_a_hub_network_gives_its_class_token_and_its_patches(tmp_path):
    transformers = pytest.importorskip("transformers")
    folder, images = write_dinov2(tmp_path / "dino"), torch.rand(2, 3, 8, 8)
    ours = networks.load_features(f"facebook/dinov2-small@8={folder}", torch.device("cpu"))
    hidden = transformers.AutoModel.from_pretrained(folder)((images - 0.4) / 0.2).last_hidden_state
    torch.testing.assert_close(ours(2 * images - 1)[0], hidden[:, 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.maps(2 * images - 1)[:, :, 0, 1], hidden[:, 2], atol=1e-4, rtol=0)
    assert ours.name == "dinov2-small@8"
