"""The promises survive what researchers do to the scripts, or the first step says that they cannot."""

import re
import shutil

import pytest
import test_train_magvit
import torch
from jobs import ROOT, assert_close, assert_same_bits, log_rows, tensors
from test_ranks import TINY, train
from test_watchdog import line_of

LOOP = "        for image, _ in run.micro_batches():\n"
BACKWARD = "            run.backward(mse + args.latent_weight * latent_loss"
BEFORE_LOOP = "    for step in run.steps():\n"
BEFORE_EVAL = "        if run.eval_due:\n"
BEFORE_RUN = "    cap = 2**21"
NAMED = "    run = Run(args, data, "
AFTER = "    sample = training.command_line"


def before(anchor, text):
    return anchor, text + anchor


def named(text):
    return NAMED, f"{NAMED}{text}, "


def vqvae(jobs, *edits):
    return jobs.edited("train_vqvae.py", *edits)


def run(jobs, script, *flags, out="run", **options):
    return jobs.run(script, "demo", TINY, "--out", out, *flags, **options)


@pytest.mark.parametrize(("flags", "ranks"), [("--micro_batch 3", 1), ("--batch 2", 3)], ids=["one", "an idle rank"])
def test_a_micro_batch_loop_may_come_second_in_a_zip(jobs, flags, ranks):
    edit = 'clip, fake in zip(run.micro_batches("d"), fakes)', 'fake, clip in zip(fakes, run.micro_batches("d"))'
    flags, train = ["--deterministic --gan_start 0 --iter 2", flags], test_train_magvit.train
    swapped = train(jobs, "swapped", flags, script=jobs.edited("train_magvit.py", edit), ranks=ranks)
    assert_same_bits(swapped, train(jobs, "stock", flags))


def test_a_micro_batch_loop_that_is_cut_short_is_named(jobs):
    script = vqvae(jobs, ("            seen.append(levels)\n", "            seen.append(levels)\n            break\n"))
    text = run(jobs, script, "--iter 2 --micro_batch 6 --quantizer fsq").ok().text
    assert text.count(f"{line_of(script, LOOP.strip())}: this loop is left before its last") == 1


@pytest.mark.parametrize(
    ("edit", "ranks"),
    [
        (before(BEFORE_EVAL, "        if step == 3: break\n"), 2),
        (before(BEFORE_EVAL, "        if step == 3: return\n"), 1),
        (before(BEFORE_EVAL, "        if step == 3: raise SystemExit\n"), 2),
        ((BEFORE_LOOP, BEFORE_LOOP + "        if step == 4: break\n"), 1),
        ((BEFORE_LOOP, "    for step in __import__('itertools').islice(run.steps(), 3):\n"), 1),
        ((BEFORE_LOOP, "    for step in __import__('tqdm').tqdm(run.steps()):\n        if step == 4: break\n"), 1),
        (
            (
                BEFORE_LOOP,
                "    bar = __import__('tqdm').tqdm(run.steps())\n    for step in bar:\n        if step == 4: break\n",
            ),
            2,
        ),
        ((BEFORE_LOOP, "    for _, step in zip(range(3), run.steps()):\n"), 1),
        (("        if args.clip:\n", "        if step == 4: break\n        if args.clip:\n"), 2),
    ],
    ids=["break", "return", "exit", "before the update", "islice", "wrapped", "named", "zip", "after the averaging"],
)
def test_leaving_the_loop_saves_the_last_whole_step(jobs, edit, ranks):
    check = [before(AFTER, "    assert run.checkpoint.exists()\n")]
    assert (
        train(jobs, "run", "--deterministic --iter 6", script=vqvae(jobs, edit, *check), ranks=ranks).stem == "000003"
    )
    assert_same_bits(train(jobs, "run", "--iter 6"), train(jobs, "unbroken", "--deterministic --iter 6"))


def test_an_exception_saves_no_half_step(jobs):
    result = run(jobs, vqvae(jobs, before(BEFORE_EVAL, "        1 / (step - 3)\n")), "--iter 6")
    assert all(result.codes) and "ZeroDivisionError" in result.text and not list(jobs.cwd.glob("run/checkpoint/*"))


def test_what_is_infinite_by_design_saves(jobs):
    mask = "    model.register_buffer('mask', torch.full((3, 3), -torch.inf).triu(1))\n"
    mask += "    model.decoder.register_buffer('unset', torch.tensor(torch.nan))\n"
    script = vqvae(jobs, before(BEFORE_RUN, mask), named("least=torch.tensor(torch.inf)"))
    train(jobs, "run", "--iter 1", script=script, ranks=2)
    assert tensors(train(jobs, "run", "--iter 2", script=script))["state.model.mask"].isinf().any()


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        ("torch.nn.utils.parametrizations.spectral_norm(model.decoder.conv)", "weight.0._u"),
        ("torch.nn.utils.spectral_norm(model.decoder.conv)", "weight_u"),
        ("torch.nn.Sequential(model.decoder.conv, torch.nn.BatchNorm2d(8))", "running_mean"),
    ],
    ids=["spectral norm", "old spectral norm", "BatchNorm"],
)
def test_state_that_a_forward_changes_is_named_at_the_first_step(jobs, layer, name):
    script = vqvae(jobs, before("    optimizer = Adam(", f"    model.decoder.conv = {layer}\n"))
    text = run(jobs, script, "--iter 2 --deterministic").ok().text
    (warning,) = re.findall("warning: .*", text)
    assert all(word in warning for word in (line_of(script, LOOP.strip()), name, "SyncBatchNorm", "spectral norm"))
    if "Batch" in layer:
        run(jobs, script, "--iter 1000 --log_every 1", out="two", ranks=2).refused("drifted", name, "SyncBatchNorm")
        assert not log_rows(jobs.cwd / "two")


def test_sync_batch_norm_raises_no_alarm(jobs):
    layer = "    model.decoder.conv = torch.nn.Sequential(model.decoder.conv, dist.SyncBatchNorm(8))\n"
    assert train(jobs, "run", "--iter 2", script=vqvae(jobs, before("    optimizer = Adam(", layer)), ranks=2).exists()


def test_batch_norm_in_a_network_that_joins_late_is_refused_when_it_joins(jobs):
    line = "    state = State(\n"
    norm = "    discriminator.stem = torch.nn.Sequential(discriminator.stem, torch.nn.BatchNorm3d(8))\n"
    flags = [test_train_magvit.TINY, "--batch 2 --gan_start 3 --iter 99 --out run"]
    jobs.run(jobs.edited("train_magvit.py", before(line, norm)), "demo", flags, ranks=2).refused("discriminator.stem")
    assert len(log_rows(jobs.cwd / "run")) == 2


@pytest.mark.parametrize(
    ("setup", "update", "name"),
    [
        ("ema = __import__('copy').deepcopy(model)", "ema.decoder.conv.bias.data.add_(1)", "`ema` changes"),
        ("schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)", "schedule.step()", "`schedule` changes"),
        ("kept = {'mean': torch.zeros(())}", "kept['mean'].add_(mse.detach())", "`kept['mean']` changes"),
        ("mean = 0", "mean = 0.9 * mean + mse.detach()", "`mean` is set before"),
        ("stream = torch.Generator()", "torch.rand(1, generator=stream)", "`stream` changes"),
        ("mean = torch.zeros(3)", "mean = mean + mse.detach()", "`mean` is set before"),
        (
            "kept = {n: torch.zeros(2) for n in range(200)}",
            "kept.update({n: x + 1 for n, x in kept.items()})",
            "`kept[0]` is set",
        ),
        ("own = type('Own', (), {})(); own.kept = [torch.zeros(2)]", "own.kept[0] += 1", "`own.kept[0]` changes"),
        ("pool = []", "pool.append(out.detach())", "`pool` collects"),
        ("model.register_buffer('m', torch.zeros(2), persistent=False)", "model.m = model.m + 1", "`model.m` changes"),
        ("late = torch.nn.Linear(1, 1)", "step > 1 and late.bias.data.add_(1)", "`late` changes"),
    ],
    ids=[
        "network",
        "scheduler",
        "tensor",
        "variable",
        "generator",
        "vector",
        "dict",
        "object",
        "replay buffer",
        "buffer",
        "after the first step",
    ],
)
def test_state_that_is_updated_and_not_saved_is_named_once(jobs, setup, update, name):
    script = vqvae(jobs, before(BEFORE_LOOP, f"    {setup}\n"), before(BEFORE_EVAL, f"        {update}\n"))
    (warning,) = re.findall("warning: .*", run(jobs, script, "--iter 3").ok().text)
    assert name in warning and line_of(script, BEFORE_LOOP.strip()) in warning


def test_an_optimiser_that_is_stepped_and_not_saved_is_named(jobs):
    script = jobs.script(MINIMAL.replace("optimizer=optimizer, ", ""))
    (warning,) = re.findall("warning: .*", jobs.run(script, "demo", "--iter 2", ranks=2).ok().text)
    assert "`optimizer`" in warning and line_of(script, "run.step(optimizer)") in warning and "Run(...)" in warning


MINIMAL = """
import torch, training
from dataset import Pictures
from training import Run, flags

@training.command
def main():
    args = training.setup(flags.TrainingParser("", "line", {}, batch=6, lr=0.1, iter=4))
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.5)
    state = {}
    run = Run(args, Pictures("demo", (2, 2)), model=model, optimizer=optimizer, **state)
    for step in run.steps():
        for image, _ in run.micro_batches():
            run.backward(model(image.mean((2, 3)) + run.randn(len(image), 3) * run.rand(len(image), 1)).square().mean())
        run.average_gradients(model)
        run.log(lr=optimizer.param_groups[0]["lr"])
        run.step(optimizer)
        for scheduler in state.values():
            scheduler.step()

main()
"""


def test_run_randn_follows_the_samples_place_in_the_batch(jobs):
    for micro_batch, ranks in ((6, 1), (1, 3), (3, 2)):
        jobs.run(jobs.script(MINIMAL), "demo", f"--micro_batch {micro_batch} --out on{ranks}", ranks=ranks).ok()
    for ranks in (2, 3):
        assert_close(*(jobs.cwd / f"on{n}/checkpoint/000004.pt" for n in (1, ranks)), 1e-5)


@pytest.mark.parametrize(
    "scheduler",
    [
        "S.StepLR(optimizer, 2, 0.5)",
        "S.LambdaLR(optimizer, lambda n: 1 / (1 + n))",
        "S.LambdaLR(optimizer, lambda n: 1 - n / args.iter)",
        "S.CosineAnnealingLR(optimizer, args.iter)",
        "S.OneCycleLR(optimizer, args.lr, total_steps=args.iter + 1)",
        "S.SequentialLR(optimizer, [S.LinearLR(optimizer, 0.1, 1, 2), S.ExponentialLR(optimizer, 0.9)], [2])",
    ],
    ids=lambda text: text[2:].partition("(")[0],
)
def test_a_scheduler_follows_a_new_rate_and_length(jobs, scheduler):
    script = jobs.script(MINIMAL.replace("state = {}", f"S = torch.optim.lr_scheduler; state = {{'s': {scheduler}}}"))

    def rates(out, *flags):
        jobs.run(script, "demo", "--log_every 1 --out", out, *flags).ok()
        return [row["lr"] for row in log_rows(jobs.cwd / out)]

    rates("run", "--iter 4 --lr 0.1")
    assert rates("run", "--iter 8 --lr 0.01")[4:] == pytest.approx(rates("fresh", "--iter 8 --lr 0.01")[4:])
    assert rates("run", "--iter 9")[8] == pytest.approx(rates("longer", "--iter 9 --lr 0.01")[8])


def test_a_setting_inside_any_saved_object_follows_its_flag(jobs):
    decay = """class Decay(dict):
        state_dict, load_state_dict = dict.copy, dict.update
        def step(self): self["n"] += 1
    state = {"decay": Decay(rate=args.lr, n=0)}"""
    for flags in ("--iter 2", "--iter 3 --lr 0.5"):
        jobs.run(jobs.script(MINIMAL.replace("state = {}", decay)), "demo", "--out run", flags).ok()
    assert torch.load(jobs.cwd / "run/checkpoint/000003.pt")["state"]["decay"] == {"rate": 0.5, "n": 3}


def test_an_edited_default_is_named_with_both_values_and_the_one_that_holds(jobs):
    train(jobs, "run", "--iter 1")
    script = vqvae(jobs, ("lr=1e-3", "lr=5e-4"), ("else 1.0", "else 0.5"), ("default=0.99,", "default=0.9,"))
    text = run(jobs, script, "--iter 2 --decay 0.8").ok().text
    assert re.findall(r"default of (\S+) is now (\S+), but the run keeps its own (\S+);", text) == [
        ("--lr", "0.0005", "0.001"),
        ("--latent_weight", "0.5", "1"),
    ]
    assert log_rows(jobs.cwd / "run")[-1]["lr"] == pytest.approx(0.001)


def project_with(jobs, *edits):
    """A copy of `model/` beside the script, which is found first."""
    shutil.copytree(ROOT / "model", jobs.cwd / "model", dirs_exist_ok=True)
    text = (ROOT / "model/vqvae.py").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (jobs.cwd / "model/vqvae.py").write_text(text)


def test_a_changed_file_of_the_project_is_named_and_kept(jobs):
    script = vqvae(jobs, ("import torch\n", "import helper, torch\n"))
    jobs.script("X = 1", "helper.py")
    train(jobs, "run", "--iter 1", script=script)
    project_with(jobs, ("F.relu(x)", "F.silu(x)"))
    jobs.script("X = 22", "helper.py")
    run(jobs, script, "--iter 1").refused("nothing would be trained", "model/vqvae.py has changed", "--out")
    assert re.findall(r"(\S+) has changed", run(jobs, script, "--iter 2").ok().text) == ["helper.py", "model/vqvae.py"]
    copies = sorted(jobs.cwd.glob("run/code/model/vqvae-*"))
    assert ["F.silu(x)" in path.read_text() for path in copies] == [False, True]
    assert "has changed" not in run(jobs, script, "--iter 3").ok().text


def test_an_old_run_goes_on_with_the_configs_default_for_a_new_option(jobs):
    train(jobs, "run", "--iter 1")
    gain = "        self.config = config\n        self.gain = nn.Parameter(torch.ones(1)) if config.gain else None\n"
    project_with(
        jobs,
        ("    bits: int = 9\n", "    bits: int = 9\n    gain: int = 0\n"),
        ("        self.config = config\n", gain),
    )
    script = vqvae(jobs, before('    add("--old_relu"', '    add("--gain", type=int, default=1)\n'))
    assert torch.load(train(jobs, "run", "--iter 2", script=script))["architecture"]["gain"] == 0
    assert torch.load(train(jobs, "new", "--iter 1", script=script))["architecture"]["gain"] == 1
    run(jobs, script, "--iter 3 --gain 1").refused("--gain 1 contradicts", "has 0")


@pytest.mark.parametrize(
    "average", ["__import__('copy').deepcopy(model)", "torch.optim.swa_utils.AveragedModel(model)"]
)
@pytest.mark.parametrize("flag", ["--finetune", "--ckpt"])
def test_a_copy_of_a_network_starts_from_the_loaded_weights(jobs, flag, average):
    source = train(jobs, "source", "--iter 2 --lr 0.1")
    script = vqvae(jobs, named(f"average={average}"))
    saved = torch.load(train(jobs, "run", "--iter 3 --seed 1", flag, source, script=script, ranks=2))["state"][
        "average"
    ]
    saved = {key.removeprefix("module."): x for key, x in saved.items() if key != "n_averaged"}
    assert_same_bits(saved, torch.load(source)["state"]["model"])


def test_best_starts_over_when_a_flag_of_its_measure_changes_and_only_then(jobs, write_images):
    script = vqvae(jobs, ("val_loss=mse +", "val_loss=run.images + mse +"))
    best = train(jobs, "run", "--iter 1 --val", write_images(), script=script).with_name("best.pt")
    assert "replaces" not in run(jobs, script, "--iter 2 --lr 0.01 --decay 0.5 --crop random").ok().text
    assert torch.load(best)["step"] == 1
    for step, flags in ((3, "--latent_weight 2"), (4, "--resample box")):
        text = run(jobs, script, "--iter", step, flags, ranks=2).ok().text
        assert re.search(f"{flags.split()[0]} changes.*replaces", text) and torch.load(best)["step"] == step
    assert [torch.load(path)["step"] for path in sorted(best.parent.glob("best-*"))] == [1, 3]
    assert "held out" not in run(jobs, script, "--iter 5 --no-val").ok().text


@pytest.mark.parametrize(
    ("edit", "line"),
    [
        (("        run.average_gradients(model)\n", ""), "run.step(optimizer)"),
        (before(BACKWARD, "            run.sum([mse])\n"), "run.sum([mse])"),
        (before(BACKWARD, "            run.backward(out)\n"), "run.backward(out)"),
        (before(BEFORE_EVAL, "        run.backward(mse)\n"), "run.backward(mse)"),
        (before(BEFORE_EVAL, "        list(run.val_batches())\n"), "list(run.val_batches())"),
        (named("count=3"), "count=3"),
    ],
    ids=["step", "sum", "shape", "backward", "val", "state"],
)
def test_a_misuse_names_the_scripts_line(jobs, edit, line):
    script = vqvae(jobs, edit)
    run(jobs, script, "--iter 1").refused(f"{line_of(script, line)}: ")


def minimal(jobs, *edits):
    text = MINIMAL
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return jobs.script(text)


def final(jobs, script, out, *flags, **options):
    text = jobs.run(script, "demo", "--deterministic --out", out, *flags, **options).ok().text
    return text, max((jobs.cwd / out / "checkpoint").glob("0*.pt"), default=None)


INNER = "        for image, _ in run.micro_batches():\n"


@pytest.mark.parametrize(
    "edit",
    [
        (BEFORE_LOOP, "    steps = run.steps()\n    while step := next(steps, None):\n"),
        (BEFORE_LOOP, "    for step in (step for epoch in range(3) for step in run.steps()):\n"),
        (BEFORE_LOOP, "    steps = run.steps()\n    for step in (x for _ in range(5) for _, x in zip([0], steps)):\n"),
        (
            INNER,
            "        own = run.micro_batches()\n        for _, (image, _) in zip(range(run.plan.count), own):\n",
        ),
        (
            "    state = {}\n",
            "    state = {}\n    with torch.inference_mode(): model.register_buffer('x', torch.ones(()), False)\n",
        ),
    ],
    ids=["next", "epochs", "in pieces", "a named zip", "an inference tensor"],
)
def test_other_shapes_of_loop_give_the_same_bits(jobs, edit):
    _, plain = final(jobs, minimal(jobs), "plain")
    text, edited = final(jobs, minimal(jobs, edit), "edited")
    assert_same_bits(plain, edited)
    assert "warning" not in text


def test_an_exception_that_the_script_catches_saves_no_half_step(jobs):
    catch = (
        "def careful():\n    try: main.__wrapped__()\n    except ZeroDivisionError: pass\ntraining.command(careful)()"
    )
    script = minimal(jobs, before("        for scheduler", "        1 / (step - 3)\n"), ("\nmain()", f"\n{catch}"))
    assert final(jobs, script, "run")[1] is None


def test_steps_in_a_list_are_refused_and_gradients_kept_for_the_next_step_are_named(jobs):
    jobs.run(minimal(jobs, ("in run.steps()", "in list(run.steps())")), "demo").refused("not as a list")
    script = minimal(jobs, before("        run.average", "        if step % 2: continue\n"))
    assert final(jobs, script, "run")[0].count("gradients that no run.step has used") == 1


def test_another_kind_of_optimiser_starts_afresh(jobs):
    for steps, name in enumerate(["SGD", "Adam", "AdamW", "RMSprop"], 1):
        script = minimal(jobs, ("SGD(model.parameters(), args.lr, momentum=0.5)", f"{name}(model.parameters())"))
        text, _ = final(jobs, script, "run", "--iter", steps)
        assert ("`optimizer` is new, and starts afresh" in text) == (name in ("Adam", "RMSprop"))


def test_a_file_that_is_first_imported_in_the_loop_is_kept_and_named(jobs):
    script = minimal(jobs, before(INNER, "        import late\n"))
    for steps in (1, 2):
        jobs.script(f"X = {'1' * steps}", "late.py")
        assert ("late.py has changed" in final(jobs, script, "run", "--iter", steps)[0]) == (steps == 2)
    assert len(list(jobs.cwd.glob("run/code/late-*.py"))) == 2


def test_another_preset_replaces_the_old_ones_values_and_says_what_it_cannot(jobs):
    for steps, cfg in enumerate(["small", "paper256"], 1):
        text = (
            jobs.run("train_gan.py", "demo", f"--size 8 --batch 4 --r1 3 --cfg {cfg} --iter {steps} --out run")
            .ok()
            .text
        )
    stored = torch.load(jobs.cwd / "run/checkpoint/000002.pt")["flags"]
    assert (stored["loss"], stored["mixing"], stored["r1"]) == ("logistic", 0.9, 3) and "keeps --n_mlp 2" in text


def test_a_flag_that_is_newer_than_a_run_counts_as_a_change(jobs, release):
    flags = ["demo", "--size 8 --channel_max 8 --batch 4 --out run --iter"]
    jobs.run(release / "train_gan.py", flags, 1, path=[release]).ok()
    jobs.run("train_gan.py", flags, 1).ok()
    jobs.run("train_gan.py", flags, 1, "--loss r3gan").refused("--loss changes from logistic to r3gan")
