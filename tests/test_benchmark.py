import json
import os

import pytest


def test_quick_mode_reports_every_model(jobs):
    report = json.loads(jobs.run("benchmark.py", "--quick", ranks=2).ok().text.splitlines()[-1])
    assert {"vqvae", "vqgan", "gan", "pixelsnail", "magvit", "transformer"} <= report["models"].keys()
    assert not os.listdir(jobs.cwd)
    for figures in report["models"].values():
        assert sum(figures["shares"].values()) == pytest.approx(1) and min(figures["shares"].values()) > 0
        assert (
            min(figures[name] for name in ("images_per_second", "gflops", "bytes_per_step", "samples_per_second")) > 0
        )
