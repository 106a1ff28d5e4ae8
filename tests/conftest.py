import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.export import convert  # noqa: F401  (a fixture)
from support.jobs import Jobs, Zygote
from support.published import published  # noqa: F401  (a fixture)
from support.scripts import run  # noqa: F401  (a fixture)

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared():
    """The folder with upstream's golden files (`upstream/`) and real images (`data/`)."""
    folder = os.environ.get("LOCKSTEP_TEST_DATA")
    if not folder or not Path(folder, "upstream").is_dir():
        pytest.skip("LOCKSTEP_TEST_DATA does not name the folder of golden files and real images")
    return Path(folder).resolve()


@pytest.fixture
def fake_gpus():
    if not torch.backends.cuda.is_built() or torch.__version__ < "2.10":
        pytest.skip("fake CUDA tensors need a CUDA build of torch, and in 2.9 they ask for a driver")


@pytest.fixture(scope="session")
def zygote():
    server = Zygote()
    yield server
    server.process.communicate()


@pytest.fixture
def jobs(zygote, tmp_path, tmp_path_factory):
    """Starts real processes with `tmp_path` as their working folder."""
    jobs = Jobs(zygote, tmp_path, tmp_path_factory.mktemp("jobs"))
    yield jobs
    jobs.close()


@pytest.fixture
def write_images(tmp_path):
    """Writes random PNGs under `tmp_path`, and returns their folder."""

    def write(folder="data", names=6, size=(16, 16), seed=0):
        generator = np.random.default_rng(seed)
        for name in [f"{n}.png" for n in range(names)] if isinstance(names, int) else names:
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(0, 256, (*size, 3), dtype=np.uint8)).save(path)
        return tmp_path / folder

    return write
