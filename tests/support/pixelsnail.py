"""Tiny runs of train_pixelsnail.py."""

import numpy as np

from sources.codes import code_row
from sources.database import writing
from support.vqvae import assert_no_alarm

TINY = "--channel 16 --n_block 1 --n_res_block 1 --n_res_channel 8 --n_cond_res_block 1 --batch 6 --n_sample 2"


def train(jobs, data, out, *flags, ranks=1):
    assert_no_alarm(jobs.run("train_pixelsnail.py", data, TINY, "--out", out, *flags, ranks=ranks).ok().text)
    return max((jobs.cwd / out / "checkpoint").glob("0*.pt"))


def write_codes(path, rows, n_embed=8, classes=()):
    meta = {"grids": {"top": (2, 2), "bottom": (4, 4)}, "n_embed": n_embed, "classes": classes}
    with writing(str(path), "", meta) as writer:
        for index, (code, label) in enumerate(rows):
            writer.add_row(
                code_row(index, "", label, top=np.full((2, 2), code), bottom=np.arange(16).reshape(4, 4) % 8)
            )
    return path
