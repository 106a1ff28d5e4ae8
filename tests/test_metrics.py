"""Each score against an independent implementation, on the same inputs."""

import hashlib
import importlib.util
import sys
from importlib.resources import files
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import timm
import torch
import torch_fidelity
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from support.jobs import ROOT
from support.scoring import CPU, Payload, isolated  # noqa: F401
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_ppl, metric_prc

import media
from dataset import Pictures
from errors import UserError
from metrics import Scorer, features, inputs, models, networks
from metrics import scores as formulas
from metrics import statistics as stats
from model.stylegan2 import GANConfig, Generator
from sources.data import as_data

WORK = stats.ScoringContext(CPU, batch=16, workers=0)


def demo(count, size=(32, 32), channels=3, start=0):
    data = Pictures("demo", size, channels)
    return torch.stack([data[start + index][0] for index in range(count)]) / 127.5 - 1


def frechet(a, b):
    return formulas.frechet_distance(formulas.moments(a), formulas.moments(b))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_psnr_and_ssim_are_scikit_images_on_the_output_as_saved(channels):
    image = demo(5, (24, 40), channels)
    out = image + torch.randn_like(image) * torch.linspace(0.02, 0.6, 5)[:, None, None, None]
    tally = Scorer([]).reconstructions()
    tally.add(out[:4], image[:4])
    tally.add(out[4:], image[4:])
    pairs = list(zip((image.double().numpy() + 1) / 2, media.to_uint8(out).double().numpy() / 255))
    assert "gaussian_weights=True, use_sample_covariance=False" in (ROOT / "docs/evaluation.md").read_text()
    wang = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    expected = {
        "psnr": np.mean([peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs]),
        "ssim": np.mean([structural_similarity(*pair, data_range=1, **wang) for pair in pairs]),
    }
    assert tally.finish() == pytest.approx(expected, rel=2e-5)


def test_a_clip_is_scored_as_its_frames_and_a_tiny_image_has_an_ssim():
    image = demo(6, (8, 8))
    out = image + 0.1 * torch.randn_like(image)
    images, clips = Scorer([]).reconstructions(), Scorer([]).reconstructions()
    images.add(out, image)
    clips.add(*(x.unflatten(0, (2, 3)).transpose(1, 2) for x in (out, image)))
    scores = clips.finish()
    assert scores.pop("rfvd_pixels") > 0 and scores == images.finish()
    assert formulas.ssim(image, image).tolist() == pytest.approx([1] * 6, abs=1e-4)


def test_code_use_and_perplexity_are_of_the_whole_set():
    codes, image, tally = torch.randint(10, (2, 50)) + torch.tensor([[0], [5]]), demo(1), Scorer([]).reconstructions(20)
    for part in codes:
        tally.add(image, image, top=part)
    scores = tally.finish()
    assert scores["top_use"] == len(codes.unique()) / 20
    assert scores["top_perplexity"] == pytest.approx(np.exp(scipy.stats.entropy(np.bincount(codes.flatten()))))


def test_the_frechet_distance_is_scipys_and_stays_real_when_singular():
    a, b = torch.randn(300, 24) @ torch.randn(24, 24) + 50, torch.randn(200, 24) @ torch.randn(24, 24) + 51
    (mean_a, cov_a), (mean_b, cov_b) = ((x.mean(0), np.cov(x.T)) for x in (a.double().numpy(), b.double().numpy()))
    expected = ((mean_a - mean_b) ** 2).sum() + np.trace(cov_a + cov_b - 2 * scipy.linalg.sqrtm(cov_a @ cov_b).real)
    assert frechet(a, b) == pytest.approx(expected, rel=1e-9)
    assert frechet(a[:5], a[:5]) == pytest.approx(0, abs=1e-3)
    assert np.isnan(frechet(a, b * np.nan)) and np.isnan(frechet(a, b[:1]))


def test_the_scores_of_two_sets_are_torch_fidelitys(monkeypatch):
    class Given(features.Features):
        name, resize = "inception", "none"

        def extract(self, samples, logits=False):
            return {"images": samples[:, :12], "logits": samples[:, 12:]}

    monkeypatch.setattr(formulas, "SUBSET_SIZE", 150)
    monkeypatch.setattr(formulas, "_MAX_DISTANCES", 10_000)
    real, fake, logits = torch.randn(400, 12), 0.8 * torch.randn(333, 12) + 0.4, 3 * torch.randn(333, 7)
    scorer = Scorer(real)
    scorer.features = Given()
    scores = scorer.samples(333, [(range(333), torch.cat([fake, logits], 1))])
    gaussians = [metric_fid.fid_features_to_statistics(x.double()) for x in (fake, real)]
    expected = metric_fid.fid_statistics_to_metric(*gaussians, verbose=False)
    expected |= metric_kid.kid_features_to_metric(fake, real, kid_subset_size=150, verbose=False)
    expected |= metric_prc.prc_features_to_metric(fake, real, verbose=False)
    expected |= metric_isc.isc_features_to_metric(logits)
    del expected["f_score"], scores["fid_se"]
    names = ["fid", "kid", "kid_std", "precision_inception", "recall_inception", "inception_score"]
    assert scores == pytest.approx(dict(zip([*names, "inception_score_std"], expected.values())), rel=1e-5)
    assert 0.3 < scores["recall_inception"] < scores["precision_inception"] < 1


def test_past_the_limit_fewer_vectors_are_kept_but_the_moments_count_all(monkeypatch):
    images, network = demo(50), features.Thumbnails()
    whole = stats.dataset_statistics(images, "whole", network, WORK)
    monkeypatch.setattr(stats, "MAX_VECTORS", 10)
    bounded = stats.dataset_statistics(images, "bounded", network, WORK)
    assert torch.equal(bounded.rows, whole.rows[::5])
    torch.testing.assert_close(bounded.moments, whole.moments)


def test_inception_from_a_file_gives_torch_fidelitys_features_but_only_its_own_weights_give_fid(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch_fidelity.feature_extractor_inceptionv3, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        theirs = torch_fidelity.FeatureExtractorInceptionV3("random", ["2048", "logits_unbiased"])
    for parameter in theirs.parameters():
        parameter *= 2.4 if parameter.dim() == 4 else 1  # or the image would fade on its way through
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")

    ours, images = networks.load_features(f"inception={tmp_path}/weights.pth", CPU), demo(2)
    rows, logits = ours(images)
    torch.testing.assert_close((rows, logits), theirs(media.to_uint8(images)))
    assert not torch.allclose(rows[0], rows[1], rtol=0.01)
    assert formulas.score_name("fd", ours.name) == "fd_other_inception"

    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(
        networks, "_INCEPTION_SHA256", hashlib.sha256((tmp_path / "weights.pth").read_bytes()).hexdigest()
    )
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, path: (tmp_path / "weights.pth").rename(path))
    assert formulas.score_name("fd", networks.load_features(None, CPU).name) == "fid"


def torchmetrics_lpips(monkeypatch, state):
    import torchvision
    from torchmetrics.functional.image.lpips import _LPIPS

    trunk = torch.nn.ModuleDict({"features": torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])})
    trunk.load_state_dict({name: state(name, x) for name, x in trunk.state_dict().items()})
    monkeypatch.setattr(torchvision.models, "vgg16", lambda **_: trunk)
    return trunk, _LPIPS(net="vgg", pnet_rand=True)


def test_lpips_from_files_is_torchmetrics_but_other_weights_are_not_called_lpips(monkeypatch):
    trunk, theirs = torchmetrics_lpips(monkeypatch, lambda _, x: torch.randn_like(x) * (2 / x[0].numel()) ** 0.5)
    torch.save(trunk.state_dict(), "vgg.pth")
    text = f"lpips=vgg.pth,{files('torchmetrics')}/functional/image/lpips_models/vgg.pth"
    ours, a, b = networks.load_distance(text, CPU), demo(2, (32, 48)), demo(2, (32, 48), start=2)
    torch.testing.assert_close(ours(a, b), theirs(a, b).flatten(), rtol=1e-4, atol=0)
    assert ours.name == "other_vgg16"


def test_lpips_with_the_hubs_weights_is_torchmetrics(monkeypatch, shared):
    if not isinstance(file := huggingface_hub.try_to_load_from_cache("timm/vgg16.tv_in1k", "model.safetensors"), str):
        pytest.skip("it needs the weights from: hf download timm/vgg16.tv_in1k model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    weights = load_file(file)
    ours, (_, theirs) = networks.load_distance("lpips", CPU), torchmetrics_lpips(monkeypatch, lambda x, _: weights[x])
    photos = Pictures(shared / "data/photos.zip", (64, 64))
    a = torch.stack([photos[n][0] for n in range(3)]) / 127.5 - 1
    b = torch.cat([a[1:2], features.resize(features.resize(a[1:], (16, 16)), (64, 64)).clamp(-1, 1)])
    torch.testing.assert_close(ours(a, b), theirs(a, b).flatten(), rtol=1e-4, atol=0)
    assert ours.name == "lpips"


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_network_sees_what_timms_own_transform_gives_it(tmp_path, name):
    theirs = timm.create_model(name).eval()
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")
    state, images = torch.get_rng_state(), demo(2, (200, 200))
    ours = networks.load_features(f"timm/{name}={tmp_path}/w.safetensors", CPU)
    assert torch.equal(state, torch.get_rng_state())

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs) | {"crop_pct": 1})
    inputs = torch.stack([transform(Image.fromarray(x.permute(1, 2, 0).numpy())) for x in media.to_uint8(images)])
    rows, logits = ours(images)
    for mine, expected in (
        (logits, theirs(inputs)),
        (rows, theirs.forward_head(theirs.forward_features(inputs), True)),
    ):
        assert (mine - expected).norm() < 0.01 * expected.norm()

    (tmp_path / f"{name}.safetensors").symlink_to(tmp_path / "w.safetensors")
    assert networks.load_features(f"{tmp_path}/{name}.safetensors", CPU).name == name

    distance = networks.load_distance(f"{name}@32={tmp_path}/w.safetensors", CPU)
    for x in (demo(2, (16, 24), channels) for channels in (1, 4)):
        near, far = distance(x, x + 0.01 * torch.randn_like(x)), distance(x, x.flip(0))
        assert (distance(x, x) == 0).all() and (near > 0).all() and (near < far).all()
        assert ours(x)[0].shape == rows.shape


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("inception", "cannot download .* --features inception=weights"),
        ("inception=missing.pth", "missing.pth: No such file"),
        ("inception=code.pth", "could run code"),
        ("test_resnet=code.pth", "could run code"),
        ("test_resnet=other.pth", "cannot load other.pth"),
        ("test_resnet=cut.safetensors", "cannot load cut.safetensors"),
        ("other.pth", "NAME=FILE"),
        ("test_resnet.pth", "test_resnet.pth: No such file"),
        ("resnet19", "no such model"),
        ("resnet18.nothing", "no such model"),
        ("inception@64", "Drop @64"),
    ],
)
def test_a_network_that_cannot_be_had_is_explained(tmp_path, capsys, text, words):
    torch.save({"weight": Payload()}, "code.pth")
    torch.save({"weight": torch.zeros(1)}, "other.pth")
    (tmp_path / "cut.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=words):
        networks.load_features(text, CPU)
    assert "it ran" not in capsys.readouterr().out


def test_a_failed_download_or_a_missing_extra_names_the_way_out(monkeypatch):
    def unreachable(*_, **__):
        raise OSError("Network is unreachable")

    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    monkeypatch.setattr(timm, "create_model", unreachable)
    with pytest.raises(UserError, match=r"--perceptual lpips=model\.safetensors.*--perceptual none"):
        networks.load_distance(None, CPU)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="pip install torchmetrics"):
        patch.setattr(importlib.util, "find_spec", lambda _: None)
        networks.load_distance("lpips", CPU)
    with pytest.raises(UserError, match=r"unreachable.*--features test_resnet=model\.safetensors"):
        networks.load_features("test_resnet", CPU)
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    with pytest.raises(UserError, match="--features none"):
        Scorer([], None, generative=True)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UserError, match="pip install timm"):
        networks.load_features("test_resnet", CPU)


def test_samples_take_the_datas_classes_by_name_and_in_its_proportions():
    data = Pictures("demo", (8, 8), labels=True)
    labels = inputs.labels_like(data, ["triangle", "star", "circle", "square"], 12)
    assert labels.tolist() == [2] * 4 + [3] * 4 + [0] * 4
    with pytest.raises(UserError, match="circle, square, triangle, which are not among the model's 2"):
        inputs.labels_like(data, ["cat", "dog"], 12)


def test_path_length_is_torch_fidelitys(monkeypatch):
    """The library steps from one latent towards another, so it gets our w's as its latents."""
    g = Generator(GANConfig(size=(32, 32), latent=8, w_dim=8, n_mlp=1, channel_max=8)).double().requires_grad_(False)
    distance = features.Distance("pixels", lambda x: [x]).double()
    z = torch.from_numpy(np.stack([np.random.RandomState(seed).randn(2, 8) for seed in range(210)], 1)).float()
    ends = iter([g.mapping(part) for part in z])

    class Synthesis(torch.nn.Module):
        def forward(self, w):
            return g.synthesis(w)  # its noise has no strength yet

    monkeypatch.setattr(metric_ppl, "sample_random", lambda *_: next(ends))
    monkeypatch.setattr(metric_ppl, "create_sample_similarity", lambda *_, **__: distance)
    percentile = np.percentile  # the library's keyword is gone from NumPy
    monkeypatch.setattr(np, "percentile", lambda x, q, **how: percentile(x, q, method=next(iter(how.values()))))
    theirs = torch_fidelity.GenerativeModelModuleWrapper(Synthesis(), 8, "normal", 0)
    expected = metric_ppl.calculate_ppl(1, input1=theirs, input1_model_num_samples=210, cuda=False, verbose=False)
    task = SimpleNamespace(seeds=range(210), labels=torch.zeros(210), sampling={"truncation": 1}, settings={})
    task.scorer = SimpleNamespace(distance=distance, work=WORK)
    ours = models.path_length(SimpleNamespace(network=g, dtype=torch.float32), task)["ppl_pixels"]
    assert ours == pytest.approx(expected["perceptual_path_length_mean"], rel=1e-6)


@pytest.mark.usefixtures("fake_gpus")
def test_the_networks_and_the_arithmetic_keep_to_their_device():
    device, g = torch.device("cuda:1"), Generator(GANConfig(size=(16, 16), latent=8, w_dim=8, channel_max=8))
    network = features.TimmFeatures("test", timm.create_model("test_resnet").eval(), (32, 32), features._IMAGENET)
    stages = features.VGGStages(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.MaxPool2d(2)))
    distance = features.Distance("test", stages, weights=[torch.ones(4)])
    with FakeTensorMode(), torch.no_grad():
        for layer in [*g.modules(), *network.modules(), *distance.modules()]:
            for table in (layer._parameters, layer._buffers):
                own = {name: x for name, x in table.items() if x is not None}
                table.update({name: torch.empty(x.shape, dtype=x.dtype, device=device) for name, x in own.items()})
        images = g.synthesis(torch.zeros(2, 8, device=device), g.draw_noise([torch.Generator()] * 2))
        rows, _ = network(images)
        results = [formulas.ssim(images, images), formulas.moments(rows), formulas.mmd(rows, rows)]
        assert {x.device for x in results} == {device}


def test_any_dataset_is_cached_by_its_pixels_and_a_clip_counts_its_frames():
    clips, network = media.to_uint8(demo(12).unflatten(0, (4, 3)).transpose(1, 2)), features.Thumbnails()
    hashed = stats.hash_dataset(as_data(clips), WORK)
    assert formulas.count_of(stats.dataset_statistics(clips, hashed, network, WORK).moments) == 12
    assert formulas.count_of(stats.dataset_statistics([], hashed, network, WORK).moments) == 12
    clips[3, 2, 1, 0, 0] += 1
    assert stats.hash_dataset(as_data(clips), WORK) != hashed
