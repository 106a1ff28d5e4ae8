"""The manual says what the code does."""

import re

import pytest
import support.pixelsnail
import support.vqvae
from support.jobs import ROOT, assert_same_bits, copy_project, log_rows

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RECIPES = re.findall(
    r"^### ([^\n]+)\n(?:(?!^##).)*?```diff\n(.*?)```", (ROOT / "docs/editing.md").read_text(), re.S | re.M
)
RECIPE_FLAGS = {"--n_codes", "--codebook_weight", "--NAME_weight"}


def apply(diff, project):
    """Returns the last file that it changes."""
    for name, hunks in re.findall(r"^--- (\S+)\n(.*?)(?=^--- |\Z)", diff, re.S | re.M):
        text = (project / name).read_text()
        for hunk in hunks.split("@@\n"):
            old, new = ("".join(x[1:] for x in hunk.splitlines(True) if x[0] in (" ", sign)) for sign in "-+")
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (project / name).write_text(text)
    return project / name


@pytest.mark.parametrize(("title", "diff"), RECIPES, ids=[recipe[0] for recipe in RECIPES])
def test_each_recipe_works_and_keeps_the_same_bits(jobs, title, diff):
    project = jobs.cwd / "project"
    copy_project(project)
    script = apply(diff, project)
    script = script if script.name.startswith("train_") else project / "train_vqvae.py"
    tiny = [support.vqvae.TINY, "--gan_start 1"] if script.name == "train_vqvae.py" else [support.pixelsnail.TINY]
    tiny += ["--quantizer learnt --n_codes 8 --codebook_weight 2"] * ("quantiser" in title)
    for out, steps, ranks in (("one", 3, 1), ("two", 1, 2), ("two", 3, 2)):
        result = jobs.run(script, "demo", tiny, "--deterministic --iter", steps, "--out", out, ranks=ranks)
        support.vqvae.assert_no_alarm(result.ok().text)
    assert_same_bits(*(jobs.cwd / out / "checkpoint/000003.pt" for out in ("one", "two")))
    if "quantiser" in title:
        assert log_rows(jobs.cwd / "one")[-1]["codebook"] > 0
        jobs.run(project / "sample.py", "--ckpt one/checkpoint/000003.pt --input demo out.png").ok()
        jobs.run(project / "train_magvit.py", "--quantizer learnt --n_codes 8 --size 8 --iter 1").ok()


def test_every_flag_in_a_command_exists_and_every_help_has_an_example(jobs):
    scripts = re.findall(r'"(\w+)"', re.search(r"_SCRIPTS = \((.*?)\)", (ROOT / "__main__.py").read_text(), re.S)[1])
    helps = {name: jobs.run(f"{name}.py", "--help").ok().text for name in scripts}
    assert len(RECIPES) == 7 and all("Example" in text for text in helps.values())
    for name, text in helps.items():  # every flag but --help is in a named group
        assert re.search(r"^options:\n  -h, --help .*\n(\n|\Z)", text, re.M) and "(default: " in text, name
    flags = {name: set(re.findall(r"--[\w-]+", text)) for name, text in helps.items()}
    flags["benchmark"] = set().union(*flags.values())  # it passes flags on

    for page in PAGES:
        text = page.read_text()
        if page.name == "upstream.md":
            text = re.sub(r"^\|[^|]*", "", text, flags=re.M)  # the first column is upstream's
        for name, rest in re.findall(rf"\b({'|'.join(scripts)})\.py([^`|\n]*)", text.replace("\\\n", "")):
            assert set(re.findall(r"--[\w-]+", rest)) <= flags[name], f"{page.name}: {name}.py{rest}"
        launchers = {
            "--shutdown-timeout",
            "--signals-to-handle",
            "--kill-on-bad-exit",
            "--max-restarts",
            "--nnodes",
            "--local-addr",
        }
        added = {f"--{name}" for name in re.findall(r'add\("--(\w+)"', text)} | RECIPE_FLAGS  # by a recipe
        assert set(re.findall(r"`(--[\w-]+)", text)) <= flags["benchmark"] | launchers | added, page.name


def test_links_lead_somewhere():
    links = [(page, *x) for page in PAGES for x in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text())]
    assert links
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), (page.name, file)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (page.name, anchor)
