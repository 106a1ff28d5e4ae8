"""What a researcher sees of `training/`, through train_vqvae.py and edits of it."""

import os
import re
import shlex
import shutil

import pytest
import support.gan
import torch
from PIL import Image
from support.edits import BACKWARD, BEFORE_EVAL, before, scaled_loss, val_loss, vqvae
from support.jobs import ROOT, assert_close, assert_same_bits, free_port, log_rows
from support.vqvae import TINY, contents, losses, train


def test_the_demo_learns_writes_only_runs_and_prints_what_to_try(jobs):
    text = jobs.run("train_vqvae.py", "--iter 80 --channel 64 --size 16 --batch 16", ranks=2).ok().text
    run = jobs.cwd / "runs/vqvae-demo"
    rows = log_rows(run)
    assert "demo" in text and os.listdir(jobs.cwd) == ["runs"] and rows[-1]["mse"] < rows[0]["mse"] / 2
    assert {"step", "images_per_second", "latent", "top_use", "bottom_perplexity"} <= rows[0].keys()
    assert sorted(os.listdir(run / "sample")) == ["000001.png", "000080.png"]
    assert "--channel 64" in (run / "commands.txt").read_text()
    assert [path.read_bytes() for path in run.glob("script/*")] == [(ROOT / "train_vqvae.py").read_bytes()]

    _, script, *arguments = shlex.split(text.splitlines()[-1])
    jobs.run(jobs.cwd / script, *arguments).ok()
    assert Image.open(run / "result.png").size == (8 * 16, 4 * 16)
    assert "already at step 80" in jobs.run("train_vqvae.py").ok().text


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (4, "RGBA")])
def test_other_channels_and_shapes_on_data_smaller_than_a_batch(jobs, write_images, channels, mode):
    data = write_images(names=2, size=(30, 30))
    flags = f"--channels {channels} --size 16x24 --crop random --mirror --epoch 12 --sched cycle --val"
    checkpoint = train(jobs, "run", flags, data, data=data, ranks=3)
    jobs.run("sample.py", "--ckpt", checkpoint, "--input", data, "out").ok()
    assert [(Image.open(p).mode, Image.open(p).size) for p in jobs.cwd.glob("out/*")] == [(mode, (24, 16))] * 2
    assert checkpoint.name == "000002.pt" and Image.open(jobs.cwd / "run/sample/000002.png").mode == mode


def test_a_resume_needs_no_flag_again_and_tells_what_changed(jobs):
    first = train(jobs, "run", "--iter 2 --lr 0.01 --micro_batch 3 --n_res_block 1")
    flags = "--batch 6 --latent_weight 1 --kimg 0.036 --out run"
    script = jobs.edited("train_vqvae.py", ("betas=(0.9, 0.99)", "betas=(0.9, 0.99), eps=1e-6"))
    text = jobs.run(script, "demo", flags).ok().text
    assert "--batch changes from 12 to 6" in text and "train_vqvae.py has changed" in text and "6 = 2 x 3" in text
    (group,) = torch.load(jobs.cwd / "run/checkpoint/000004.pt")["state"]["optimizer"]["param_groups"]
    assert (group["lr"], group["eps"]) == (0.01, 1e-6) and len(list(jobs.cwd.glob("run/script/*"))) == 2

    for length in (3, 4):  # the second time from its own folder, though the file that it began with is gone
        jobs.run("train_vqvae.py", "demo", "--out branch --lr 0.02 --ckpt", first, "--iter", length).ok()
        first.unlink(missing_ok=True)
    assert [(row["step"], row["lr"]) for row in log_rows(jobs.cwd / "branch")] == [(3, 0.02), (4, 0.02)]


def test_finetune_copies_what_fits_and_lists_the_rest(jobs):
    source = train(jobs, "run", "--iter 2")
    text = (
        jobs.run("train_vqvae.py", "demo", "--n_embed 8 --n_res_block 1 --iter 1 --out new --finetune", source)
        .ok()
        .text
    )
    assert "top_quantizer.codebook: [16, 4] in the file, [8, 4] here" in text and "steps  0 to 1" in text
    assert "decoder.blocks.1.narrow.weight: only in the file" in text


def test_mistakes_get_one_message_and_damage_nothing(jobs, write_images):
    data, other = write_images(), write_images("other", seed=1)
    checkpoint = train(jobs, "run", "--iter 2", data=data)
    shutil.copy(checkpoint, jobs.cwd / "copy.pt")
    (jobs.cwd / "empty").mkdir()
    (jobs.cwd / "text.pt").write_text("not a checkpoint")
    torch.save({"weights": torch.ones(1)}, jobs.cwd / "foreign.pt")
    torch.save(torch.load(checkpoint) | {"format": 99}, jobs.cwd / "future.pt")
    for name in range(5):
        (write_images("rotten", 1) / f"bad{name}.jpg").write_bytes(b"no")
    earlier = contents(jobs.cwd)

    mistakes = [
        ("nowhere", "nowhere does not exist"),
        ("empty", "no images"),
        ("text.pt", "not a zip"),
        ("rotten --size 8", "of the data is unreadable"),
        ("data --size 50", "--size 50 is not a multiple of 8.*48 or 56"),
        ("data --size 8,8", "--size.*64x96"),
        ("data --batch 0", "--batch"),
        ("data --lr nan", "--lr"),
        ("data --size 8 --micro_batch 5", "--micro_batch 5.*Try 1, 2, 4"),
        ("data --micro-batch 4", "Did you mean --micro_batch"),
        ("data --iter 1 --epoch 1", "--iter and --epoch"),
        ("data --device cuda", "--device cuda"),
        ("data --n_gpu 3", "--n_gpu 3"),
        ("data --val nowhere", "nowhere"),
        ("data --eval_every 5", "--val"),
        ("data --out data/run", "inside"),
        ("data --out text.pt", "--out text.pt.*a file"),
        ("data --ckpt missing.pt", "missing.pt"),
        ("data --ckpt empty", "a folder with no checkpoint"),
        ("data --ckpt text.pt", "text.pt is damaged"),
        ("data --finetune foreign.pt", "foreign.pt"),
        ("data --ckpt future.pt", "newer Lockstep"),
        ("--ckpt copy.pt", "DATA is missing"),
        ("data --out run --channel 16", "--channel 16 contradicts .* has 8"),
        ("data --out run --size 32", "--size 32 contradicts .* has 16"),
        ("data --out run --finetune copy.pt", "did not begin with copy.pt"),
        (f"{other} --out run", "belongs to other data.*--out"),
    ]
    for number, (command, message) in enumerate(mistakes):
        result = jobs.run("train_vqvae.py", command.split(), ranks=2 if number % 4 == 0 else 1).refused()
        assert re.search(f"error: .*{message}", result.text), result.text

    for command, message in [
        ("--ckpt copy.pt out.png", "--input"),
        ("--ckpt copy.pt --input data out.txt", ".txt"),
        ("--ckpt copy.pt --input data data/0.png", "into the input"),
        ("--ckpt copy.pt --input data other", "other images"),
        ("--ckpt copy.pt --input data --size 12 out.png", "--size 12"),
        ("--ckpt copy.pt --input data text.pt/out.png", "cannot write"),
    ]:
        jobs.run("sample.py", command).refused(message)
    assert "dry run" in jobs.run("train_vqvae.py", data, "--dry_run", ranks=2).ok().text
    assert contents(jobs.cwd) == earlier and not (jobs.cwd / "runs").exists()


def test_moved_data_still_resumes(jobs, write_images):
    train(jobs, "run", "--iter 1", data=write_images())
    assert train(jobs, "run", "--iter 2", data=(jobs.cwd / "data").rename(jobs.cwd / "moved")).name == "000002.pt"


def test_an_unreadable_file_is_named_once_and_replaced_alike_on_any_ranks(jobs, write_images):
    data = write_images(names=["a.png", "b.png", "z.jpg", os.fsdecode(b"caf\xe9 <1>.png")], size=(64, 64))
    (data / "z.jpg").write_bytes((data / "z.jpg").read_bytes()[:1500])
    for ranks in (1, 3):
        flags = f"--deterministic --iter 4 --workers 1 --out on{ranks}"
        assert jobs.run("train_vqvae.py", data, TINY, flags, ranks=ranks).ok().text.count("z.jpg") == 1
    assert_same_bits(*jobs.cwd.glob("on*/checkpoint/000004.pt"))
    assert "z.jpg" in jobs.run("sample.py", "--ckpt on1/checkpoint/000004.pt --input", data, "out").ok().text
    assert sorted(os.listdir(jobs.cwd / "out")) == ["000000_a.png", "000001_b.png", "000002_caf <1>.png"]


@pytest.mark.parametrize(("count", "ranks"), [(5, 2), (101, 3)])
def test_validation_counts_each_image_once(jobs, write_images, count, ranks):
    flags = ["--iter 2 --lr 1e-9 --val", write_images(names=count)]
    train(jobs, "one", flags)
    checkpoint = train(jobs, "many", flags, ranks=ranks)
    (one,), (many,) = log_rows(jobs.cwd / "one"), log_rows(jobs.cwd / "many")
    assert many["val_loss"] == pytest.approx(one["val_loss"], rel=1e-5)
    text = jobs.run("sample.py", "--ckpt", checkpoint, "--input data out").ok().text
    assert f"over {count} images: {many['val_psnr']:.2f} dB" in text


def test_best_is_the_lowest_val_loss_outlives_keep_and_changes_no_bit(jobs, write_images):
    script = vqvae(jobs, val_loss("abs(step - 3)"))
    flags = ["--save_every 1 --keep 2 --keep_older 1 --eval_every 1 --val", write_images()]
    train(jobs, "run", flags, "--iter 4", script=script)
    last = train(jobs, "run", flags, "--iter 6", script=script)
    assert sorted(os.listdir(last.parent)) == ["000001.pt", "000004.pt", "000005.pt", "000006.pt", "best.pt"]
    assert torch.load(last.parent / "best.pt")["step"] == 3
    assert_same_bits(last, train(jobs, "plain", "--iter 6"))


def test_idle_ranks_and_restarts_at_every_step_keep_one_codebook(jobs):
    flags = "--batch 2 --iter 4 --restart_below 1e9 --amp fp16 --micro_batch 1"
    assert "1 of them idle" in jobs.run("train_vqvae.py", "demo", TINY, flags, "--out three", ranks=3).ok().text
    assert_close(jobs.cwd / "three/checkpoint/000004.pt", train(jobs, "one", flags))


def test_a_users_noise_and_statistics_are_the_same_on_any_ranks(jobs):
    noisy = "model(image + 0.1 * torch.randn_like(image) * __import__('random').random())"
    drift = "        model.decoder.conv.bias.data += run.sum([x['top'].loss for x in outputs]) * torch.rand(())\n"
    script = vqvae(jobs, ("model(image)", noisy), before(BEFORE_EVAL, drift))
    for n in (1, 3):  # with a fixed micro-batch, even the global generators give the same bits
        jobs.run(script, "demo", TINY, f"--out on{n} --deterministic --iter 3", ranks=n).ok()
    assert_same_bits(*jobs.cwd.glob("on*/checkpoint/*.pt"))


def test_a_non_finite_gradient_is_skipped_on_every_rank_and_many_stop_the_run(jobs):
    script = vqvae(jobs, scaled_loss("float('nan') if dist.get_rank() == 1 and (step == 3 or step > 5) else 1"))
    flags = "--iter 99 --save_every 1 --keep 0 --log_every 1 --out run"
    jobs.run(script, "demo", TINY, flags, ranks=2).refused("not finite 20 times in a row")
    assert_same_bits(*(jobs.cwd / f"run/checkpoint/00000{step}.pt" for step in (2, 3)))
    assert [row.get("skipped", 0) for row in log_rows(jobs.cwd / "run")[:5]] == [0, 0, 1, 0, 0]
    assert "NaN" not in (jobs.cwd / "run/log.jsonl").read_text()


def test_fp16s_search_for_a_scale_does_not_stop_the_run(jobs):
    script = vqvae(jobs, scaled_loss("1e4"))
    record = torch.load(train(jobs, "run", "--amp O1 --iter 24", script=script))["run"]["phases"]["main"]
    rows = log_rows(jobs.cwd / "run")
    assert record["scale"] < 2**10 and record["skips"] == 0 and rows[0]["skipped"] == 2 and "skipped" not in rows[-1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("        run.average_gradients(model)\n", "", "not averaged"),
        (BACKWARD, BACKWARD + "            run.sum([out])\n", "inside a micro-batch loop"),
        (BACKWARD, BACKWARD + "            model.decoder.conv.bias.data += out.detach().mean()\n", "decoder.conv.bias"),
        (
            "        if run.eval_due:",
            "        model.decoder.conv.bias.data[0] /= 0\n        if 0:",
            "conv.bias is not finite",
        ),
        (BACKWARD, "            if dist.get_rank(): raise torch.OutOfMemoryError\n", "--micro_batch 4 or 3"),
        (BACKWARD, "            torch.empty(2**50)\n", "out of memory"),
    ],
    ids=["not averaged", "sum in the loop", "drift", "not finite", "GPU memory", "CPU memory"],
)
def test_an_edit_cannot_spoil_a_run_in_silence(jobs, old, new, message):
    jobs.run(jobs.edited("train_vqvae.py", (old, new)), "demo", TINY, "--iter 1 --out run", ranks=2).refused(message)
    assert not list(jobs.cwd.glob("run/checkpoint/*"))


@pytest.mark.parametrize(
    ("script", "flags"), [("train_vqvae.py", TINY), ("train_gan.py", f"{support.gan.TINY} --size 4 --augment")]
)
def test_memory_is_flat_after_step_50(jobs, script, flags):
    loop = "    for step in run.steps():\n"
    probe = "        if step in (50, 300): print('RSS', __import__('psutil').Process().memory_info().rss)\n"
    often = "--iter 300 --batch 4 --log_every 1 --sample_every 5 --save_every 20"
    text = jobs.run(jobs.edited(script, (loop, loop + probe)), "demo", flags, often).ok().text
    early, late = map(int, re.findall(r"RSS (\d+)", text))
    assert late - early < 4e6


@pytest.mark.skipif(not shutil.which("g++"), reason="--compile needs a C++ compiler")
def test_compile_leaves_a_plain_checkpoint(jobs):
    script = jobs.edited("train_vqvae.py", ("model.compile()", "model.compile(fullgraph=True)"))
    env = {"TORCHINDUCTOR_CACHE_DIR": str(jobs.cwd / "compiled"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    jobs.run(script, "demo", TINY, "--n_res_block 0 --out run --compile --iter 2", env=env).ok()
    assert any(jobs.cwd.glob("compiled/**/*.so"))
    assert_close(train(jobs, "run", "--iter 3"), train(jobs, "plain", "--n_res_block 0 --iter 3"))
    jobs.run("sample.py", "--ckpt run/checkpoint/000002.pt --input demo out.jpg").ok()


def test_tensorboard_and_wandb(jobs):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("wandb")
    train(jobs, "run", "--iter 2")  # TensorBoard gets these rows too
    train(jobs, "run", "--iter 4 --tensorboard --wandb")
    board = events.EventAccumulator(str(jobs.cwd / "run/tensorboard")).Reload()
    assert [x.value for x in board.Scalars("mse")] == pytest.approx([row["mse"] for row in losses(jobs.cwd / "run")])
    assert (
        board.Images("sample")
        and b"bottom_perplexity" in next(jobs.cwd.glob("run/wandb/offline*/*.wandb")).read_bytes()
    )

    jobs.script("raise ImportError", "wandb.py")
    jobs.run(jobs.edited("train_vqvae.py"), "demo", "--wandb").refused("pip install wandb")


def test_two_launchers_as_two_nodes(jobs):
    probe = "    print('RANK', dist.get_rank(), dist.get_local_rank())\n    preview, _ ="
    script, port = jobs.edited("train_vqvae.py", ("    preview, _ =", probe)), free_port()
    flags = [script, "demo", TINY, "--deterministic --iter 4 --out run"]
    nodes = [jobs.torchrun(f"--nnodes 2 --node_rank {n} --master_port {port}", flags, ranks=1) for n in (0, 1)]
    first, second = (node.wait().ok().text for node in nodes)
    assert "RANK 0 0" in first and "RANK 1 0" in second and "batch " in first and "batch " not in second
    assert_same_bits(jobs.cwd / "run/checkpoint/000004.pt", train(jobs, "one", "--deterministic --iter 4"))
    assert losses(jobs.cwd / "run") == losses(jobs.cwd / "one")


def test_torch_distributed_launch(jobs):
    launch = ["-m", "torch.distributed.launch", "--nproc_per_node 1 --master_port", free_port()]
    jobs.python(launch, ROOT / "train_vqvae.py", "demo", TINY, "--iter 1 --out run").wait().ok()
    assert "--local-rank=0" in (jobs.cwd / "run/commands.txt").read_text()


def test_a_notebook_may_set_up_twice_and_then_sit_idle(jobs):
    script = jobs.script(f"""
        import io, sys, time
        sys.modules["ipykernel"], sys.stdout = sys, io.StringIO()
        import training, train_vqvae

        for length in "12":
            sys.argv[1:] = ["demo", *"{TINY} --timeout 1 --out run --iter".split(), length]
            train_vqvae.main()
        time.sleep(3)
    """)
    jobs.run(script).ok()
    assert sorted(os.listdir(jobs.cwd / "run/checkpoint")) == ["000001.pt", "000002.pt"]


def test_what_is_saved_can_be_opened_again(jobs):
    script = jobs.edited("train_vqvae.py", ("set_lr(optimizer, lr)", "set_lr(optimizer, __import__('numpy').sin(lr))"))
    assert torch.load(train(jobs, "run", "--iter 1", script=script))["step"] == 1
    script = jobs.edited(
        "train_vqvae.py", ("set_lr(optimizer, lr)", "set_lr(optimizer, lr); optimizer.param_groups[0]['x'] = run.plan")
    )
    jobs.run(script, "demo", "--out run --iter 2").refused("000002.pt", "Plan")
    assert os.listdir(jobs.cwd / "run/checkpoint") == ["000001.pt"]


def test_a_folder_with_only_its_best_checkpoint_is_still_that_run(jobs, write_images):
    train(jobs, "run", "--iter 2 --val", write_images()).unlink()
    jobs.run("train_vqvae.py", "data", "--out run").refused("other data")
    assert "resuming from run/checkpoint/best.pt" in jobs.run("train_vqvae.py", "demo", "--out run --iter 3").ok().text


def test_bulk_sampling_waits_for_a_slow_rank(jobs, write_images):
    checkpoint = train(jobs, "run", "--iter 1")
    slow = "    import time, media, distributed as dist\n    save = media.save_image\n"
    slow += "    media.save_image = lambda *args: (time.sleep(dist.get_rank()), save(*args))\n    main()"
    flags = ["--ckpt", checkpoint, "--batch 1 --timeout 4 --input", write_images(names=14), "out"]
    jobs.run(jobs.edited("sample.py", ("    main()", slow)), flags, ranks=2).ok()
    assert len(os.listdir(jobs.cwd / "out")) == 14


@pytest.mark.parametrize(
    "command",
    [
        "train_vqvae.py --epoch 1e308",
        "train_vqvae.py --kimg inf",
        "train_vqvae.py --batch 1000000000000",
        "train_vqvae.py --lr nan",
        "train_gan.py --n_mlp 1000000000",
        "train_magvit.py --channel 1000000000000",
        "train_transformer.py --depth 1000000000",
        "train_pixelsnail.py --time_limit 1e300",
        "sample.py --fps 1e-9",
        "sample.py --seeds 0-99999999999",
    ],
)
def test_flags_have_bounds(jobs, command):
    script, flag, value = command.split()
    jobs.run(script, flag, value).refused(flag, "expected", value)


@pytest.mark.parametrize("workers", [0, 2])
def test_data_that_fits_is_decoded_once_and_gives_the_same_bits(jobs, write_images, workers):
    write_images(names=4, size=(20, 30))
    note = "    decode = media.decode\n    media.decode = lambda *x: print('decoded\\n', end='') or decode(*x)\n"
    script = jobs.edited("train_vqvae.py", ("    cap = 2**21", f"    import media\n{note}    cap = 2**21"))
    flags = [TINY, "--mirror --iter 10 --workers", workers]
    runs = {"kept": "", "plain": "--decoded_gb 1e-6", "random": "--crop random"}
    texts = {out: jobs.run(script, "data", flags, own.split(), "--out", out).ok().text for out, own in runs.items()}
    assert texts["kept"].count("decoded\n") < 20 < 120 <= min(texts[x].count("decoded\n") for x in ("plain", "random"))
    assert_same_bits(*(jobs.cwd / out / "checkpoint/000010.pt" for out in ("kept", "plain")))
