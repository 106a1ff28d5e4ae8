"""No command loses a user's file or finished work, and codes and generators outlive their tokenizer's run."""

import errno
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.jobs import ROOT, assert_same_bits, wait_for
from support.projector import PIXELS, save_gan
from support.stored import FILES

from cli import outputs
from cli.models import LoadedModel
from cli.tokenizers import keep_copy
from errors import UserError
from model.vqvae import VQVAE
from sources.codes import Codes
from training.data import data_record

GAN, TOKENIZER = ["--ckpt", FILES["gan"]], ["--ckpt", FILES["vqvae"]]

# Runs a script, and calls `hook(pieces so far)` before each piece is saved or each PNG is written.
HOOKED = """
import itertools, os, runpy, signal, sys, time
from cli import outputs
import sampling.output

{hook}

count = itertools.count()
save, png = outputs.Pieces.save, sampling.output._save_png
outputs.Pieces.save = lambda *x: (hook(next(count)), save(*x))
sampling.output._save_png = lambda *x: (hook(next(count)), png(*x))
sys.argv[:2] = ["{root}/" + sys.argv[1]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def hooked(jobs, hook):
    return jobs.script(HOOKED.format(hook=hook, root=ROOT), "hooked.py")


def killed_at(jobs, count, signal="SIGTERM"):
    return hooked(jobs, f"hook = lambda n: n == {count} and (os.kill(os.getpid(), signal.{signal}), time.sleep(9))")


def contents(path):
    files = [path] if path.is_file() else sorted(x for x in path.rglob("*") if x.is_file())
    return {str(x.relative_to(path)): x.read_bytes() for x in files}


def rows(path):
    codes = Codes(path, labels=None)
    return [{key: np.asarray(x).tolist() for key, x in codes.row(n).items()} for n in range(len(codes))]


def leftovers(folder):
    return [x for x in folder.rglob("*") if "partial" in x.name or (x.name[0] == "." and x.name != ".cache")]


@pytest.fixture
def photos(write_images):
    return write_images(names=[f"{'ab'[n % 2]}/{n:02d}.png" for n in range(40)], size=(8, 8))


@pytest.fixture
def full_disk(monkeypatch):
    """`full_disk(n)` lets n more pieces be saved. The result counts the pieces that are offered."""
    save, offered = outputs.Pieces.save, []

    def limit(room):
        def limited(*arguments):
            offered.append(arguments[1])
            if len(offered) > room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            save(*arguments)

        offered.clear()
        monkeypatch.setattr(outputs.Pieces, "save", limited)
        return offered

    return limit


@pytest.mark.parametrize(
    "command",
    [
        ["sample", TOKENIZER, "--input data/0.png", "photo.png"],
        ["sample", GAN, "photo.png"],
        ["plot", "log.jsonl", "photo.png"],
    ],
    ids=["OUT forgotten", "a GAN", "plot"],
)
def test_only_locksteps_own_output_is_replaced(run, tmp_path, write_images, command):
    photo = Path(shutil.copy(write_images() / "1.png", "photo.png"))
    Path("log.jsonl").write_text('{"step": 1, "mse": 1}')
    before = photo.read_bytes()
    run(*command).refused("photo.png", "--overwrite")
    assert photo.read_bytes() == before
    run(*command, "--overwrite").ok()
    run(*command).ok()
    assert photo.read_bytes() != before
    photo.write_bytes(before)  # the user has saved something else under that name
    run(*command).refused("photo.png", "--overwrite")
    assert not leftovers(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        ["sample", TOKENIZER, "--input data/0.png data/0.png"],
        ["sample", TOKENIZER, "--input data/0.png link.png"],
        ["sample", TOKENIZER, "--input data data/out"],
        ["sample", TOKENIZER, "--input old/seed000000.png old"],
        ["sample", GAN, "--latents w.npz w.npz"],
        ["prepare_data", "data", "--folder --out data/small"],
        ["extract_code", TOKENIZER, "--name data/codes data"],
        ["extract_code", TOKENIZER, "--name codes --npy data/arrays data"],
        ["projector", GAN, "data", "--out data/projected", PIXELS],
    ],
)
def test_not_even_overwrite_writes_over_or_into_an_input(run, tmp_path, write_images, command):
    os.symlink(write_images() / "0.png", "link.png")
    run("sample", GAN, "--n_sample 1 old").ok()
    np.savez("w.npz", w=np.zeros((1, torch.load(FILES["gan"])["architecture"]["w_dim"]), np.float32))
    before = contents(tmp_path)
    run(*command, "--overwrite").refused("the input")
    assert contents(tmp_path) == before and not leftovers(tmp_path)


def test_a_folder_is_one_set_and_keeps_the_users_files(run):
    run("sample", GAN, "--n_sample 3 out").ok()
    Path("out/notes.txt").write_text("mine")
    Path("out/seed000000.txt").write_text("a caption")
    run("sample", GAN, "--n_sample 3 --truncation 0 out").ok()
    run("sample", GAN, "--n_sample 2 out").refused("other images", "seed000002.png", "--overwrite")
    run("sample", GAN, "--n_sample 2 out --overwrite").ok()
    assert list(contents(Path("out"))) == ["notes.txt", "seed000000.png", "seed000000.txt", "seed000001.png"]
    Image.new("L", (2, 2)).save("out/seed000001.png")
    run("sample", GAN, "--n_sample 2 out").refused("seed000001.png", "--overwrite")
    Image.new("L", (2, 2)).save("out/holiday.jpg")
    run("sample", GAN, "--n_sample 2 out --overwrite").refused("holiday.jpg", "empty folder")


def test_a_dataset_is_replaced_only_with_overwrite(run, photos):
    for command in (["prepare_data", "data", "--size 8 --n_worker 0"], ["extract_code", TOKENIZER, "data"]):
        run(*command, "--out", command[0]).ok()
        run(*command, "--out", command[0]).refused("exists", "--overwrite")
        run(*command, "--out", command[0], "--overwrite").ok()
    run("extract_code", TOKENIZER, "data", "--out extract_code --mirror --overwrite").ok()
    assert len(rows("extract_code")) == 80


@pytest.mark.parametrize("out", ["file/out.png", "file/out", "file/out.npz", "file"])
def test_an_output_that_cannot_be_written_is_found_before_any_sampling(run, monkeypatch, out):
    monkeypatch.setattr(LoadedModel, "generate", lambda *_, **__: pytest.fail("it has begun to sample"))
    Path("file").touch()
    run("sample", GAN, out).refused("file")


def test_a_killed_job_leaves_the_old_set_whole_and_resumes(jobs):
    flags, out = [GAN, "--n_sample 12 --batch 2"], jobs.cwd / "out"
    jobs.run("sample.py", flags, "out").ok()
    old = contents(out)
    assert jobs.run(killed_at(jobs, 8, "SIGKILL"), "sample.py", flags, "--truncation 0.5 out").codes != [0]
    assert contents(out) == old
    # Only the four samples that are left pass the hook.
    assert "8 finished" in jobs.run(killed_at(jobs, 4), "sample.py", flags, "--truncation 0.5 out").ok().text
    jobs.run("sample.py", flags, "--truncation 0.5 whole").ok()
    assert contents(out) == contents(jobs.cwd / "whole") != old and not leftovers(jobs.cwd)


def test_a_second_job_on_one_output_is_refused(jobs, photos):
    wait = "def hook(n):\n    open('began', 'w').close()\n    while not os.path.exists('go'): time.sleep(0.05)"
    flags = ["prepare_data.py", "data", "--out out.zip --n_worker 0"]
    first = jobs.start(hooked(jobs, wait), flags)
    wait_for(lambda: (jobs.cwd / "began").exists() or first.codes())
    jobs.run(*flags, "--size 4").refused("another job", "out.zip")
    (jobs.cwd / "go").touch()
    assert "40 of 40" in first.wait().ok().text and not leftovers(jobs.cwd)


def test_an_extraction_stopped_at_three_quarters_resumes_on_other_ranks(jobs, run, photos):
    flags = [TOKENIZER, "data", "--batch 1 --mirror --workers 0"]
    run("extract_code", flags, "--name whole --npy whole_npy").ok()
    assert jobs.run(killed_at(jobs, 30), "extract_code.py", flags, "--name codes --npy npy").codes != [0]
    assert not (jobs.cwd / "codes").exists() and not (jobs.cwd / "npy").exists()
    # Each rank has five batches left, and a sixth would kill it.
    jobs.run(killed_at(jobs, 5), "extract_code.py", flags, "--name codes --npy npy", ranks=2).ok()
    assert rows("codes") == rows("whole") == rows("npy") and not leftovers(jobs.cwd)


@pytest.mark.parametrize(
    ("command", "out", "total"),
    [
        (["prepare_data", "data", "--n_worker 0 --out"], "out.zip", 3),
        (["prepare_data", "data", "--n_worker 0 --folder --out"], "out", 3),
        (["prepare_data", "data", "--n_worker 0 --size 8 --out"], "lmdb", 3),
        (["sample", GAN, "--n_sample 6 --batch 2"], "out.npz", 6),
    ],
)
def test_after_a_full_disk_the_same_command_resumes(run, tmp_path, photos, full_disk, command, out, total):
    run(command[0], *command[1:], f"whole_{out}").ok()
    full_disk(2)
    run(*command, out).refused("cannot write", out, "No space left")
    assert not Path(out).exists()
    offered = full_disk(99)
    run(*command, out).ok()
    assert len(offered) == total - 2 and not leftovers(tmp_path)
    assert contents(Path(out)) == contents(Path(f"whole_{out}"))


@pytest.mark.parametrize("change", ["an image", "a flag", "the weights", "a damaged piece"])
def test_pieces_that_no_longer_fit_are_not_used(run, tmp_path, photos, full_disk, change):
    flags = ["--ckpt", shutil.copy(FILES["vqvae"], "vqvae.pt"), "data", "--batch 8"]
    full_disk(3)
    run("extract_code", flags, "--name codes").refused("No space left")
    full_disk(99)
    if change == "an image":
        shutil.copy("data/b/39.png", "data/a/02.png")
    elif change == "a flag":
        flags.append("--mirror")
    elif change == "the weights":
        file = torch.load("vqvae.pt")
        torch.save(file | {"state": {"model": {k: -x for k, x in file["state"]["model"].items()}}}, "vqvae.pt")
    else:
        next(tmp_path.glob("codes.partial/*/pieces/*")).write_bytes(b"")
        run("extract_code", flags, "--name codes").refused("damaged", "again")
    assert ("Starting over" in run("extract_code", flags, "--name codes").ok().text) == (change != "a damaged piece")
    run("extract_code", flags, "--name whole").ok()
    assert rows("codes") == rows("whole") and not leftovers(tmp_path)


def test_an_edited_script_starts_over(jobs, photos):
    flags = [os.path.relpath(jobs.edited("extract_code.py"), ROOT), TOKENIZER, "--batch 8 --name codes data"]
    jobs.run(killed_at(jobs, 2), flags)
    jobs.edited("extract_code.py", ("x.flip(3)", "x.flip(2)"))
    assert "Starting over" in jobs.run(hooked(jobs, "hook = abs"), flags).ok().text


def test_without_file_locks_a_second_job_is_still_refused(jobs, photos):
    no_locks = "import errno, fcntl\ndef refuse(*_): raise OSError(errno.ENOLCK, '')\nfcntl.lockf = refuse\n"
    script = hooked(jobs, no_locks + "hook = lambda n: (open('working', 'w'), time.sleep(60))")
    jobs.start(script, flags := ["extract_code.py", TOKENIZER, "--name codes data"])
    wait_for((jobs.cwd / "working").exists)
    jobs.run(script, flags).refused("in use by another job")


def test_a_job_that_stops_between_its_two_outputs_resumes(run, tmp_path, photos, monkeypatch):
    flags, publish = [TOKENIZER, "data", "--name codes --npy arrays"], outputs._publish

    def stop_at_the_lmdb(new, target, *rest):
        if target.name == "codes":
            raise UserError("stopped")
        publish(new, target, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "_publish", stop_at_the_lmdb)
        run("extract_code", flags).refused("stopped")
    monkeypatch.setattr(outputs.Pieces, "save", lambda *_: pytest.fail("it encodes again"))
    run("extract_code", flags).ok()
    assert rows("codes") == rows("arrays") and not leftovers(tmp_path)


def test_ranks_on_separate_disks_put_everything_on_rank_0s(jobs, run, photos):
    script = hooked(jobs, "hook = lambda n: None\nos.chdir('node' + os.environ['RANK'])")
    commands = {
        "out": ["sample", GAN, "--n_sample 6 --batch 3"],
        "clips": ["sample", "--ckpt", FILES["magvit"], "--input", photos],
        "codes": ["extract_code", TOKENIZER, photos, "--batch 8 --name"],
    }
    for node in ("node0", "node1"):
        (jobs.cwd / node).mkdir()
    for out, (name, *flags) in commands.items():
        jobs.run(script, f"{name}.py", flags, out, ranks=2).ok()
        run(name, flags, out).ok()
        same = rows if out == "codes" else contents
        assert same(jobs.cwd / "node0" / out) == same(jobs.cwd / out)
    assert not any((jobs.cwd / "node1").iterdir()) and not leftovers(jobs.cwd)


def test_an_npz_has_adms_layout_and_takes_bounded_memory(jobs, run):
    save_gan(jobs, ("blue", "red"), channels=1)
    run("sample", "--ckpt gan.pt --n_sample 5 out").ok()
    jobs.run("sample.py", "--ckpt gan.pt --n_sample 5 out.npz", ranks=2).ok()
    images = np.stack([Image.open(x).convert("RGB") for x in sorted(Path("out").iterdir())])
    with np.load("out.npz") as arrays:
        assert arrays["arr_0"].dtype == np.uint8 and arrays["arr_0"].shape == (5, 16, 16, 3)
        assert np.abs(arrays["arr_0"].astype(int) - images).max() <= 1
        assert arrays["arr_1"].tolist() == [0, 1, 0, 1, 0]

    save_gan(jobs, size=(128, 128), channel_max=1)
    tracemalloc.start()
    run("sample", "--ckpt gan.pt --n_sample 100 --batch 2 large.npz").ok()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.load("large.npz").files == ["arr_0"] and peak < Path("large.npz").stat().st_size / 2
    run("sample", "--ckpt", FILES["magvit"], "--input in clips.npz").refused("clips", "folder")


def test_codes_and_generators_outlive_the_tokenizers_run(jobs, run, photos):
    (jobs.cwd / "vqvae").mkdir()
    tokenizer = shutil.copy(FILES["vqvae"], "vqvae/best.pt")
    run("extract_code", "--ckpt", tokenizer, "--name codes --npy arrays data").ok()
    run("sample", "--ckpt", tokenizer, "--input data direct").ok()
    tiny = "--iter 1 --batch 2 --depth 1 --width 16 --heads 1 --sample_every 0 --out run"
    jobs.run("train_transformer.py", "codes", tiny, "--tokenizer", tokenizer).ok()
    run("sample", "--ckpt run/checkpoint/000001.pt before.png").ok()

    file = torch.load(tokenizer)  # the tokenizer is trained further
    torch.save(file | {"state": {"model": {k: x + 1 for k, x in file["state"]["model"].items()}}}, tokenizer)
    assert "No images" not in jobs.run("train_transformer.py", "codes", tiny, "--iter 2").ok().text
    for codes in ("codes", "arrays"):
        run("sample", "--codes", codes, f"from_{codes}").ok()
        assert contents(Path(f"from_{codes}")) == contents(Path("direct"))

    stored = [*Path("codes").iterdir(), *Path("arrays").iterdir(), *Path("run").rglob("*.pt")]
    assert not any(os.fsencode(jobs.cwd) in x.read_bytes() for x in stored)
    assert len(list(Path("run").rglob("tokenizer-*.pt"))) == 1
    for folder in ("vqvae", "codes", "arrays"):
        shutil.rmtree(folder)
    Path("run").rename("moved")
    run("sample", "--ckpt moved/checkpoint/000001.pt after.png").ok()
    assert Path("after.png").read_bytes() == Path("before.png").read_bytes()


def test_replaced_arrays_need_their_labels_and_json_keys_may_be_sorted(run, photos):
    run("extract_code", TOKENIZER, "--name codes --npy arrays data").ok()
    meta = json.loads(Path("arrays/meta.json").read_text())
    for kept in (meta, {key: x for key, x in meta.items() if key != "levels"}):  # older folders have no `levels`
        Path("arrays/meta.json").write_text(json.dumps(kept, sort_keys=True))
        assert list(Codes("arrays").grids) == ["top", "bottom"] and rows("arrays") == rows("codes")
    np.save("arrays/top.npy", np.load("arrays/top.npy")[:20])
    with pytest.raises(UserError, match=r"20 rows in top\.npy and 40 rows in bottom\.npy"):
        Codes("arrays")
    np.save("arrays/bottom.npy", np.load("arrays/bottom.npy")[:20])
    with pytest.raises(UserError, match=r"label\.npy has 40 labels for 20 rows"):
        Codes("arrays", labels=True)
    assert "20 images" in run("sample", TOKENIZER, "--codes arrays decoded").ok().text


def test_limit_reports_the_classes_that_it_kept(run, write_images):
    write_images(names=[f"{name}/{n}.png" for name in "abcde" for n in range(2)])
    assert (
        "4 of 10 images in 2 classes" in run("prepare_data", "data", "--out out.zip --limit 4 --n_worker 0").ok().text
    )


def test_captions_travel_through_preparation_and_extraction(run, write_images):
    folder, captions = write_images(names=3), ['a "red" caf\u00e9', "", "two\nlines"]
    lines = [json.dumps({"file_name": f"{n}.png", "text": text}) for n, text in enumerate(captions)]
    (folder / "metadata.jsonl").write_text("\n".join(lines))
    for out, flags in (("lmdb", []), ("a.zip", []), ("folder", ["--folder"])):
        run("prepare_data", "data", "--size 8 --n_worker 0 --out", out, flags).ok()
        run("extract_code", TOKENIZER, out, f"--mirror --name {out}_codes --npy {out}_npy").ok()
        for codes in (Codes(f"{out}_codes"), Codes(f"{out}_npy")):
            assert [codes.caption(n) for n in range(0, 6, 2)] == captions == [codes.caption(n) for n in (1, 3, 5)]
    for flags, name in ((["--stills"], "stills"), (["--frames 1"], "windows")):
        run("extract_code", "--ckpt", FILES["magvit"], "data", flags, f"--name {name} --npy {name}_npy").ok()
        assert [Codes(f"{name}_npy").caption(n) for n in range(3)] == captions


def test_only_the_erased_part_of_a_mask_is_inpainted(jobs, run, shared):
    folder = shared / "cases/mask"
    size = Image.open(folder / "photo.png").size[0]
    run("extract_code", TOKENIZER, f"--size {size} --name codes", folder / "photo.png").ok()
    tiny = "--iter 1 --batch 1 --depth 1 --width 16 --heads 1 --sample_every 0 --objective masked --out run"
    jobs.run("train_transformer.py", "codes", tiny).ok()
    flags = ["--input", folder / "photo.png", "--mask", shutil.copy(folder / "erased.png", "m.png")]
    run("sample", "--ckpt run/checkpoint/000001.pt", flags, "m.png", "--overwrite").refused("the input")
    run("sample", "--ckpt run/checkpoint/000001.pt", flags, "out.png").ok()
    changed = (np.array(Image.open("out.png")) != np.array(Image.open(folder / "photo.png").convert("RGB"))).any(2)
    assert changed.sum() == 16 and np.array_equal(changed, np.array(Image.open("m.png"))[..., 3] == 0)


def test_continuous_latents_are_reconstructed_and_extracted(run, photos, monkeypatch):
    monkeypatch.setattr(VQVAE, "to_codes", lambda _, x: {"z": x[:, :, ::2, ::2]})
    monkeypatch.setattr(VQVAE, "from_codes", lambda _, codes: torch.nn.functional.interpolate(codes["z"], 8))
    assert "over 40 images" in run("sample", TOKENIZER, "--input data out").ok().text
    run("extract_code", TOKENIZER, "data", "--name codes").ok()
    assert Codes("codes")[0].input["z"].shape == (3, 4, 4)


@pytest.mark.parametrize(
    ("command", "differs", "word"),
    [
        ("extract_code.py --name out data", "vqvae.pt", "the model"),
        ("extract_code.py --name out data", "data", "input data"),
        ("sample.py --input data out", "vqvae.pt", "the model"),
    ],
)
def test_a_node_with_other_weights_or_images_is_named_before_any_work(jobs, write_images, command, differs, word):
    file = torch.load(FILES["vqvae"])
    for rank in (0, 1):
        write_images(f"node{rank}/data", names=6 - (rank and differs == "data"))
        weights = {key: x + (rank and differs == "vqvae.pt") for key, x in file["state"]["model"].items()}
        torch.save(file | {"state": {"model": weights}}, jobs.cwd / f"node{rank}/vqvae.pt")
    script = hooked(jobs, "os.chdir('node' + os.environ['RANK'])")
    jobs.run(script, command.split(), "--ckpt vqvae.pt", ranks=2).refused(word, "rank 1")
    assert not list(jobs.cwd.glob("*/out*"))


def test_older_codes_give_a_run_their_tokenizer_but_not_its_absolute_path(run, tmp_path, photos):
    run("extract_code", TOKENIZER, "--name codes --npy arrays data").ok()
    copy = next(Path("arrays").glob("tokenizer-*.pt"))
    copy.unlink()
    meta = json.loads(Path("arrays/meta.json").read_text())
    meta["format"] = 1
    meta["tokenizer"] = {"id": meta["tokenizer"], "path": "typed/elsewhere.pt", "absolute": str(FILES["vqvae"])}
    Path("arrays/meta.json").write_text(json.dumps(meta))
    codes = Codes("arrays")
    assert str(ROOT) not in str((codes.spec, data_record(codes)))
    keep_copy(codes.spec, codes.tokenizer_places, tmp_path / "run")
    assert_same_bits(Path("run", copy.name), Path("codes", copy.name))
