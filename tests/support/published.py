"""The golden files of published models."""

import pytest
import torch

FILES = {
    "taming_vq": "last.ckpt",
    "ldm_vq": "model.ckpt",
    "llamagen_vq": "vq_c2i.pt",
    "llamagen_vq_train": "0005000.pt",
    "diffusers_vq": "",
    "diffusers_vq_old": "",
    "ibq": "tokenizer.ckpt",
    "open_magvit2": "tokenizer.ckpt",
    "maskbit": "pytorch_model.bin",
}


@pytest.fixture(scope="module")
def published(shared):
    return shared / "upstream/published"


def expected(published, name):
    return torch.load(published / name / f"{name}.expected.pt", weights_only=True)


def close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=2e-4)
