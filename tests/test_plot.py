"""plot.py."""

import json

import pytest
import torch
from PIL import Image

import plot

pytest.importorskip("matplotlib")


def write_run(folder, rows, best=None, tail=b""):
    (folder / "checkpoint").mkdir(parents=True)
    (folder / "log.jsonl").write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode() + tail)
    if best:
        torch.save({"step": best}, folder / "checkpoint/best.pt")
    return str(folder)


def test_each_name_has_a_panel_and_each_run_a_line_whatever_else_the_log_holds(tmp_path):
    rows = [{"step": 1, "mse": 4, "note": "x"}, {"step": 2, "mse": None}, {"step": 3, "mse": 2.0, "val_loss": 5}]
    rows += [[1], "step", {"mse": 9}, {"step": "a", "mse": 9}, {"step": 4, "mse": float("nan"), "big": 10**400}]
    short = write_run(tmp_path / "short", rows, best=3, tail=b'\xff\n\n{"step": 5, "mse": 1')
    long = write_run(tmp_path / "long", [{"step": n, "mse": 1 + 99 * (n == 70)} for n in range(5000)])
    logs = [plot._read(run) for run in (short, long)]
    assert list(logs[0].curves) == ["mse", "val_loss"]

    mse, val = plot._figure(logs, ["mse", "val_loss"]).axes
    first, star, second = mse.lines
    assert first.get_xydata().tolist() == [[1, 4], [3, 2]] and star.get_xydata().tolist() == [[3, 2]]
    assert len(second.get_xdata()) == 500 and mse.collections[0].get_paths()[0].vertices[:, 1].max() == 100
    assert (val.get_title(), len(val.lines)) == ("val_loss", 2)


def test_names_stay_plain_text(jobs, run):
    names = ["_first", r"$\bad{$ and $x^2$"]
    for name in names:
        write_run(jobs.cwd / name, [{"step": 1, "$a_$": 1}], best=1)
    run("plot", names, "out.svg").ok()
    assert all(f"<!-- {text} -->" in (jobs.cwd / "out.svg").read_text() for text in [*names, "$a_$", "best.pt"])
    run("plot", "_first/log.jsonl", "out.png").ok()
    assert Image.open(jobs.cwd / "out.png").format == "PNG"


@pytest.mark.parametrize(
    ("words", "message"),
    [(["run", "run"], "OUT"), (["gone", "out.png"], "gone/log.jsonl"), (["run", "out.png", "--only fid"], "have mse")],
)
def test_mistakes_get_one_message(jobs, run, words, message):
    write_run(jobs.cwd / "run", [{"step": 1, "mse": 1}])
    assert run("plot", words).refused(message)
