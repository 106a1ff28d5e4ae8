"""The promises survive what researchers do to the scripts, or the first step says that they cannot."""

import re
import shlex
import shutil
import subprocess

import pytest
import support.gan
import support.magvit
import torch
from support.edits import (
    BACKWARD,
    BEFORE_EVAL,
    BEFORE_RUN,
    MINIMAL,
    before,
    minimal,
    run,
    val_loss,
    vqvae,
)
from support.jobs import ROOT, assert_close, assert_same_bits, copy_project, log_rows, tensors
from support.lines import line_of
from support.vqvae import TINY, train

LOOP = "        for image, _ in run.micro_batches():"
BEFORE_LOOP = "    for step in run.steps():\n"
BEFORE_OPTIMIZER = "    optimizer = torch.optim.Adam("
NAMED = "    run = Run(args, data, "
AFTER = "    sample = run.sample_command"


def named(text):
    return NAMED, f"{NAMED}{text}, "


def test_a_micro_batch_loop_may_come_second_in_a_zip_also_on_an_idle_rank(jobs):
    zipped = "        for _, (image, _) in zip(range(len(run.plan.indices(RANK))), run.micro_batches()):\n"
    script = minimal(jobs, (INNER, zipped.replace("RANK", "__import__('distributed').get_rank()")))
    _, edited = final(jobs, script, "edited", "--micro_batch 3", ranks=3)
    assert_same_bits(edited, final(jobs, minimal(jobs), "plain", "--micro_batch 3")[1])


def test_a_micro_batch_loop_that_is_cut_short_is_named(jobs):
    script = minimal(jobs, before("        run.average", "            break\n"))
    text, _ = final(jobs, script, "run")
    assert text.count(f"{line_of(script, 'run.average_gradients')}: the micro-batch loop before this line") == 1


END_OF_STEP = "        for scheduler in"
BAR = "    bar = __import__('tqdm').tqdm(run.steps())\n    for step in bar:\n"


@pytest.mark.parametrize(
    ("edit", "ranks"),
    [
        (before(END_OF_STEP, "        if step == 3: break\n"), 2),
        (before(END_OF_STEP, "        if step == 3: return\n"), 1),
        (before(END_OF_STEP, "        if step == 3: raise SystemExit\n"), 2),
        ((BEFORE_LOOP, BEFORE_LOOP + "        if step == 4: break\n"), 1),
        ((BEFORE_LOOP, "    for step in __import__('itertools').islice(run.steps(), 3):\n"), 1),
        ((BEFORE_LOOP, BAR + "        if step == 4: break\n"), 1),
        (before("        run.step(optimizer)", "        if step == 4: break\n"), 1),
    ],
    ids=["break", "return", "exit", "before the batch", "islice", "named", "before the update"],
)
def test_leaving_the_loop_saves_the_last_whole_step(jobs, edit, ranks):
    assert final(jobs, minimal(jobs, edit), "run", ranks=ranks)[1].stem == "000003"
    assert_same_bits(*(final(jobs, minimal(jobs), out)[1] for out in ("run", "unbroken")))


@pytest.mark.parametrize(
    ("statement", "words"),
    [("for _ in (1 / (step - 2) for _ in [0]): pass", "ZeroDivisionError"), ("if step == 2: break", "`g_optim`")],
    ids=["an inner iterator raises", "break"],
)
def test_half_a_step_is_never_saved(jobs, statement, words):
    script = jobs.edited("train_gan.py", before("        ws = []\n", f"        {statement}\n"))
    result = jobs.run(script, "demo", support.gan.TINY, "--iter 3 --save_every 1 --out run")
    assert all(result.codes) and words in result.text
    assert [path.stem for path in jobs.cwd.glob("run/checkpoint/*")] == ["000001"]


def test_a_break_saves_the_state_as_the_loop_left_it(jobs):
    leave = before(END_OF_STEP, "        if step == 2: break\n")
    _, path = final(jobs, minimal(jobs, leave, ("\nmain()", "    model.bias.detach().zero_()\n\nmain()")), "run")
    assert path.stem == "000002" and tensors(path)["state.model.bias"] != 0


def test_a_break_is_saved_beside_an_optimiser_that_steps_only_now_and_then(jobs):
    rare = "    rare = torch.optim.SGD([weight := torch.zeros(1, requires_grad=True)])\n"
    use = "        if step == 2: run.average_gradients(weight), run.step(rare)\n        if step == 3: break\n"
    state = "optimizer=optimizer,", "optimizer=optimizer, rare=rare, weight=weight,"
    script = minimal(jobs, before("    state = {}", rare), state, before(END_OF_STEP, use))
    assert final(jobs, script, "run")[1].stem == "000003"


def test_a_larger_loss_weight_on_a_resume_is_no_divergence(jobs):
    train(jobs, "run", "--iter 6")
    health = torch.load(train(jobs, "run", "--iter 12 --latent_weight 1e5"))["run"]["health"]
    assert not health["diverged"] and health["good_step"] == 12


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
    script = vqvae(jobs, before(BEFORE_OPTIMIZER, f"    model.decoder.conv = {layer}\n"))
    text = run(jobs, script, "--iter 2 --deterministic").ok().text
    (warning,) = re.findall("warning: .*", text)
    assert all(word in warning for word in (line_of(script, LOOP.strip()), name, "SyncBatchNorm", "spectral norm"))
    if "Batch" in layer:
        run(jobs, script, "--iter 1000 --log_every 1", out="two", ranks=2).refused("drifted", name, "SyncBatchNorm")
        assert not log_rows(jobs.cwd / "two")


def test_sync_batch_norm_raises_no_alarm(jobs):
    layer = "    model.decoder.conv = torch.nn.Sequential(model.decoder.conv, dist.SyncBatchNorm(8))\n"
    assert train(jobs, "run", "--iter 2", script=vqvae(jobs, before(BEFORE_OPTIMIZER, layer)), ranks=2).exists()


def test_batch_norm_in_a_network_that_joins_late_is_refused_when_it_joins(jobs):
    edit = "ClipDiscriminator(model.config))", "with_norm(ClipDiscriminator(model.config)))"
    norm = "def with_norm(d):\n    d.stem = torch.nn.Sequential(d.stem, torch.nn.BatchNorm3d(8))\n    return d\n"
    script = jobs.edited("train_magvit.py", edit, before("def train(", norm))
    flags = [support.magvit.TINY, "--batch 2 --gan_start 3 --iter 99 --out run"]
    jobs.run(script, "demo", flags, ranks=2).refused("discriminator.stem")
    assert len(log_rows(jobs.cwd / "run")) == 2


def test_an_optimiser_that_is_not_named_is_refused_at_its_first_step(jobs):
    script = minimal(jobs, ("optimizer=optimizer, ", ""))
    jobs.run(script, "demo", ranks=2).refused(line_of(script, "run.step(optimizer)"), "not named in Run(...)")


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
def test_a_scheduler_resumes_and_is_refused_or_discarded_if_it_has_changed(jobs, scheduler):
    script = jobs.script(MINIMAL.replace("state = {}", f"S = torch.optim.lr_scheduler; state = {{'s': {scheduler}}}"))

    def rates(out, *flags):
        jobs.run(script, "demo", "--log_every 1 --out", out, *flags).ok()
        return [row["lr"] for row in log_rows(jobs.cwd / out)]

    rates("run", "--iter 4 --lr 0.1")
    jobs.run(script, "demo", "--out run --iter 8 --lr 0.01").refused("`s` does not fit", "--lr changes", "--discard s")
    assert rates("run", "--iter 8 --lr 0.01 --discard s")[4] == pytest.approx(rates("fresh", "--iter 8 --lr 0.01")[0])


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
    script = vqvae(jobs, ("lr=1e-3", "lr=5e-4"), ("QUANTIZERS[args.quantizer].latent_weight", "0.5"))
    text = run(jobs, script, "--iter 2").ok().text
    assert re.findall(r"default of (\S+) is now (\S+), but the run keeps its own (\S+);", text) == [
        ("--latent_weight", "0.5", "1"),
        ("--lr", "0.0005", "0.001"),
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
    assert ["F.silu(x)" in path.read_text() for path in copies][-1] and len(
        list(jobs.cwd.glob("run/code/helper*"))
    ) == 2
    assert "has changed" not in run(jobs, script, "--iter 3").ok().text


def test_an_old_run_goes_on_with_the_configs_default_for_a_new_option(jobs):
    train(jobs, "run", "--iter 1")
    gain = "        self.config = config\n        self.gain = nn.Parameter(torch.ones(1)) if config.gain else None\n"
    project_with(
        jobs,
        ("    old_relu: bool = False\n", "    old_relu: bool = False\n    gain: int = 0\n"),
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


def test_best_starts_over_when_the_loss_may_have_changed_and_only_then(jobs, write_images):
    script = vqvae(jobs, val_loss("step"))
    best = train(jobs, "run", "--iter 1 --val", write_images(), script=script).with_name("best.pt")
    assert "replaces" not in run(jobs, script, "--iter 2 --lr 0.01 --sched cosine --crop random").ok().text
    assert torch.load(best)["step"] == 1
    text = run(jobs, script, "--iter 3 --latent_weight 2", ranks=2).ok().text
    assert re.search("--latent_weight changes.*replaces", text) and torch.load(best)["step"] == 3
    text = run(jobs, vqvae(jobs, val_loss("2 * step")), "--iter 4").ok().text
    assert re.search("train_vqvae.py has changed.*replaces", text) and torch.load(best)["step"] == 4
    assert [torch.load(path)["step"] for path in sorted(best.parent.glob("best-*"))] == [1, 3]
    assert "held out" not in run(jobs, script, "--iter 5 --no-val").ok().text


@pytest.mark.parametrize(
    ("edit", "line"),
    [
        (("        run.average_gradients(model)\n", ""), "run.step(optimizer)"),
        (before(BACKWARD, "            run.sum([out])\n"), "run.sum([out])"),
        (before(BACKWARD, "            run.backward(out)\n"), "run.backward(out)"),
        (before(BEFORE_EVAL, "        run.backward(out.mean())\n"), "run.backward(out.mean())"),
        (before(BEFORE_EVAL, "        list(run.val_batches())\n"), "list(run.val_batches())"),
        (named("count=3"), "count=3"),
    ],
    ids=["step", "sum", "shape", "backward", "val", "state"],
)
def test_a_misuse_names_the_scripts_line(jobs, edit, line):
    script = vqvae(jobs, edit)
    run(jobs, script, "--iter 1").refused(f"{line_of(script, line)}: ")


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
            "    state = {}\n",
            "    state = {}\n    with torch.inference_mode(): model.register_buffer('x', torch.ones(()), False)\n",
        ),
    ],
    ids=["next", "epochs", "in pieces", "an inference tensor"],
)
def test_other_shapes_of_loop_give_the_same_bits(jobs, edit):
    _, plain = final(jobs, minimal(jobs), "plain")
    text, edited = final(jobs, minimal(jobs, edit), "edited")
    assert_same_bits(plain, edited)
    assert "warning" not in text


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


def test_a_flag_that_is_newer_than_a_run_counts_as_a_change(jobs):
    shutil.copytree(ROOT / "tests/formats/gan", jobs.cwd / "run")
    command = ["train_gan.py", ROOT / "tests/formats/pictures", "--out run"]
    assert "already at step 2" in jobs.run(*command).ok().text
    jobs.run(*command, "--loss r3gan").refused("--loss changes from logistic to r3gan")


def test_a_preset_added_to_a_script_applies_beside_its_other_defaults(jobs):
    preset = "    parser.add_presets(['x'], lambda args: {'lr': 0.5, 'latent_weight': 3} if args.cfg else {})\n"
    script = vqvae(jobs, before("    parser.add_schedule_flags", preset))
    stored = [
        torch.load(train(jobs, x or "plain", "--iter 1", ["--cfg", x] * bool(x), script=script)) for x in ("x", "")
    ]
    assert [(x["flags"]["lr"], x["flags"]["latent_weight"]) for x in stored] == [(0.5, 3), (0.001, 1)]


def test_flags_that_only_a_dataset_could_apply_are_refused_for_one_that_does_not(jobs):
    def with_data(expression):
        return vqvae(jobs, before("    run = train(", f"    data = {expression}\n"))

    for flag in ("--mirror", "--crop random", "--resample box"):
        run(jobs, with_data("[data[0]]"), "--dry_run", flag).refused(flag.split()[0], "does not apply it")
    run(jobs, with_data("torch.utils.data.Subset(data, [0])"), "--dry_run --mirror --crop random").ok()
    jobs.run(minimal(jobs), "demo", "--val demo").refused("--val does nothing")


def test_the_printed_command_runs_as_printed(jobs):
    kinds = jobs.script("", "my kinds.py")
    text = jobs.run("train_vqvae.py", "demo", TINY, "--iter 1 --out=-run --kinds", kinds).ok().text
    _, script, *words = shlex.split(text.splitlines()[-1])
    jobs.run(script, words).ok()
    assert str(kinds) in words and (jobs.cwd / "-run/result.png").exists()


def test_files_that_the_checkouts_commit_has_are_not_copied(jobs):
    project = jobs.cwd / "project"
    copy_project(project)
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm a"):
        subprocess.run(["git", *words.split()], cwd=project, check=True)
    with open(project / "model/vqvae.py", "a") as file:
        file.write("# edited\n")
    train(jobs, "run", "--iter 1", script=project / "train_vqvae.py")
    assert [path.name.partition("-")[0] for path in jobs.cwd.glob("run/code/**/*.py")] == ["vqvae"]
