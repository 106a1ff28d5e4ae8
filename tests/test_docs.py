"""The manual says what the code does."""

import re

import pytest
import test_ranks
import test_train_gan
from jobs import ROOT, assert_same_bits

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RECIPES = re.findall(
    r"^## ([^\n]+)\n(?:(?!^## ).)*?```diff\n--- (\S+)\n(.*?)```", (ROOT / "docs/editing.md").read_text(), re.S | re.M
)


@pytest.mark.parametrize(("title", "script", "diff"), RECIPES, ids=[recipe[0] for recipe in RECIPES])
def test_each_recipe_keeps_the_same_bits(jobs, title, script, diff):
    def side(hunk, sign):
        return "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] in (" ", sign))

    edited = jobs.edited(script, *((side(hunk, "-"), side(hunk, "+")) for hunk in diff.split("@@\n")))
    train = test_train_gan.train if script == "train_gan.py" else test_ranks.train
    one = train(jobs, "one", "--deterministic --iter 2", script=edited)
    train(jobs, "two", "--deterministic --iter 1", script=edited, ranks=2)
    assert_same_bits(one, train(jobs, "two", "--iter 2", script=edited, ranks=2))


def test_every_flag_in_a_command_exists_and_every_help_has_an_example(jobs):
    scripts = re.findall(r'"(\w+)"', re.search(r"_SCRIPTS = \((.*?)\)", (ROOT / "__main__.py").read_text(), re.S)[1])
    helps = {name: jobs.run(f"{name}.py", "--help").ok().text for name in scripts}
    assert len(RECIPES) == 4 and all("Example" in text for text in helps.values())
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
        launchers = {"--shutdown-timeout", "--signals-to-handle", "--kill-on-bad-exit", "--max-restarts", "--nnodes"}
        assert set(re.findall(r"`(--[\w-]+)", text)) <= flags["benchmark"] | launchers, page.name


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
