"""Published tokenizers and LlamaGen's GPT: each upstream's own outputs, on files that its own code made."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.published import FILES, close, expected

import model
from model import importers
from model.importers import llamagen, vqgan


@pytest.mark.parametrize("name", FILES)
def test_a_tokenizer_gives_every_code_and_its_pixels(published, name):
    tokenizer, golden = model.load(published / name / FILES[name]), expected(published, name)
    for prefix in ("", "wide_"):
        images, codes = golden[f"{prefix}pictures"], golden[f"{prefix}codes"]
        close(tokenizer.encode(images), golden[f"{prefix}latents"])
        assert torch.equal(tokenizer.to_codes(images)["code"], codes)
        close(tokenizer.from_codes({"code": codes}), golden[f"{prefix}reconstruction"])
        close(tokenizer.train()(images)[0], golden[f"{prefix}reconstruction"])
        tokenizer.eval()
    assert not tokenizer.continuous and codes.max() < tokenizer.n_embed
    assert model.load(published / name / FILES[name], size=(32, 64)).grids == {"code": codes.shape[1:]}


def test_a_kl_autoencoder_gives_its_mean_and_its_pixels(published):
    vae, golden = model.load(published / "diffusers_kl"), expected(published, "diffusers_kl")
    close(vae.encode(golden["pictures"]), torch.cat([golden["mean"], golden["logvar"]], 1))
    close(vae.to_codes(golden["pictures"])["code"], golden["mean"])
    close(vae.from_codes({"code": golden["mean"]}), golden["reconstruction"])
    assert vae.continuous and vae.grids == {"code": (64, 64)}  # its sample_size is diffusers' unused default


@pytest.mark.parametrize("name", ["llamagen_gpt", "llamagen_gpt_fsdp"])
def test_the_gpt_gives_its_logits_and_its_greedy_and_guided_codes(published, name):
    golden, logits = expected(published, name), []
    gpt = model.load(published / name / "c2i.pt", heads=golden["heads"], grids=((golden["grid"],) * 2,))
    gpt.heads[0][1].register_forward_hook(lambda _, __, out: logits.append(out))
    gpt.nats({"code": golden["codes"]}, golden["labels"])
    close(logits[0], golden["logits"])
    for key, guidance in (("greedy_codes", 1), ("guided_codes", golden["guidance"])):
        codes = gpt.generate(range(3), golden["greedy_labels"], temperature=0, guidance=guidance)
        assert torch.equal(codes["code"], golden[key])
    if "guided_pictures" in golden:
        close(model.load(published / "llamagen_vq/vq_c2i.pt").from_codes(codes), golden["guided_pictures"])


F16, F8, F4 = (128, 128, 256, 256, 512), (128, 256, 256, 512), (128, 256, 512)
TOKENIZER = ("widths", "n_res_block", "attn_levels", "mid_attention", "z_channels", "embed_dim", "quantizer")
GPT = ("width", "depth", "heads", "n_class", "grids")


@pytest.mark.parametrize(
    ("name", "n_embed", "wanted"),
    [
        ("taming_vq/imagenet_f16_1024", 1024, (F16, 2, (4,), True, 256, 256, "nearest")),
        ("ldm_vq/vq-f4", 8192, (F4, 2, (), True, 3, 3, "nearest")),
        ("ldm_vq/vq-f4-noattn", 8192, (F4, 2, (), False, 3, 3, "nearest")),
        ("ldm_vq/vq-f8", 16384, (F8, 2, (3,), True, 4, 4, "nearest")),
        ("ldm_vq/vq-f16", 16384, (F16, 2, (4,), True, 8, 8, "nearest")),
        ("llamagen_vq/VQ-16", 16384, (F16, 2, (4,), True, 256, 8, "cosine")),
        ("llamagen_vq/VQ-8", 16384, (F8, 2, (3,), True, 256, 8, "cosine")),
        ("open_magvit2/imagenet_256_L", 2**18, (F16, 4, (), False, 18, 18, "lfq")),
        ("ibq/imagenet_16384", 16384, (F16, 4, (4,), True, 256, 256, "dot")),
        ("llamagen_gpt/GPT-B", 16384, (768, 12, 12, 1000, None)),
        ("llamagen_gpt/GPT-3B", 16384, (3200, 24, 32, 1000, None)),
    ],
)
def test_full_size_architectures_are_inferred(published, tmp_path, name, n_embed, wanted):
    shapes = json.loads((published / "published_shapes.json").read_text())[name]
    content = {"state_dict": {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}}
    content["pytorch-lightning_version"] = "1.4.2" if name.startswith(("taming", "ldm")) else "2.2.1"
    (tmp_path / "a.yaml").write_text("model: {class_path: src.IBQ, init_args: {n_embed: 16384, embed_dim: 256}}")
    importer, fields = (llamagen, GPT) if "gpt" in name else (vqgan, TOKENIZER)
    assert importer.matches(content)
    found = importer.convert(content, tmp_path / "c2i_384.pt").architecture
    assert tuple(found[field] for field in fields) == wanted
    assert (2 ** found["bits"] if "magvit" in name else found["n_embed"]) == n_embed


def test_ibq_without_its_yaml_is_refused_until_the_quantizer_is_given(published, tmp_path):
    path, golden = Path(shutil.copy(published / "ibq/tokenizer.ckpt", tmp_path)), expected(published, "ibq")
    shutil.copy(published / "taming_vq/model.yaml", tmp_path)  # of another model
    (tmp_path / "broken.yaml").write_text("a: [")
    with pytest.raises(ValueError, match=r"tokenizer\.ckpt.*--config quantizer=dot"):
        model.load(path)
    with pytest.raises(ValueError, match=r"no setting `quantiser`.*quantizer"):
        model.load(path, quantiser="dot")
    assert torch.equal(model.load(path, quantizer="dot").to_codes(golden["pictures"])["code"], golden["codes"])
    assert model.load(shutil.copy(published / "taming_vq/last.ckpt", tmp_path)).config.quantizer == "nearest"


def test_the_gpts_heads_and_grid_are_asked_for_whatever_the_files_name(published):
    file = importers.read(published / "llamagen_gpt/c2i.pt")
    assert (file.architecture["heads"], file.architecture["grids"]) == (2, None) and file.spec.crop == "adm"
    with pytest.raises(ValueError, match="--config grids="):
        model.load(published / "llamagen_gpt/c2i.pt")
    with pytest.raises(ValueError, match="--config heads="):
        model.load(published / "llamagen_gpt_fsdp/c2i.pt", grids=3)
    assert model.load(published / "llamagen_gpt_fsdp/c2i.pt", heads=2, grids=3).config.grids == ((3, 3),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantize.proj.weight": torch.ones(1)}, "unknown tensor quantize.proj.weight"),
        ({"decoder.norm_out.bias": None}, "lacks the tensor decoder.norm_out.bias"),
        ({"decoder.mid.1.q.bias": torch.ones(3)}, r"decoder.mid.1.q.bias has the shape \[3\]"),
    ],
)
def test_keys_are_checked_both_ways(published, change, message):
    state = torch.load(published / "llamagen_vq/vq_c2i.pt")["model"] | change
    with pytest.raises(ValueError, match=message):
        vqgan.convert({"model": {key: x for key, x in state.items() if x is not None}}, Path("a.pt"))


def test_diffusers_weights_need_a_configuration_that_is_supported(published, tmp_path):
    weights = shutil.copy(published / "diffusers_kl/diffusion_pytorch_model.safetensors", tmp_path)
    with pytest.raises(ValueError, match=r"need their config\.json"):
        model.load(tmp_path)
    config = json.loads((published / "diffusers_kl/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"act_fn": "gelu"}))
    with pytest.raises(ValueError, match="AutoencoderKL with gelu"):
        model.load(weights)
    Path(weights).write_bytes(b"<html>Not found</html>")
    with pytest.raises(ValueError, match="damaged"):
        model.load(weights)


def test_no_code_runs_from_a_lightning_file(tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.rmtree, (str(tmp_path),)

    torch.save({"state_dict": {}, "callbacks": Payload()}, tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="a Python object"):
        model.load(tmp_path / "a.ckpt")
    assert tmp_path.exists()


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """The hub's client, with the golden files as the repository `a/b` and one folder of them as `a/kl`."""
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    def snapshot_download(repo, revision, allow_patterns):
        root = {"a/b": published, "a/kl": published / "diffusers_kl"}[repo]
        names = [str(path.relative_to(root)) for path in root.rglob("*.*")]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (tmp_path / repo / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, tmp_path / repo / name)
        return str(tmp_path / repo)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)


@pytest.mark.parametrize(
    ("path", "quantizer", "count"),
    [("a/kl", "kl", 2), ("a/b/diffusers_vq_old/", "nearest", 2), ("a/b@main/ibq/tokenizer.ckpt", "dot", 2)],
)
def test_the_hub_gives_only_the_weights_and_their_configuration(hub, tmp_path, path, quantizer, count):
    file = importers.read(f"hf://{path}")
    assert (file.path, file.architecture["quantizer"]) == (f"hf://{path}", quantizer)
    assert len(list(tmp_path.rglob("*.*"))) == count


def test_mistakes_with_the_hub_are_explained(hub, monkeypatch):
    for path, message in [("a", "OWNER/NAME"), ("a/b", "Name its file"), ("a/c", "cannot be downloaded")]:
        with pytest.raises(ValueError, match=f"hf://{path}: .*{message}"):
            model.load(f"hf://{path}")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match="pip install huggingface_hub"):
        model.load("hf://a/kl")
