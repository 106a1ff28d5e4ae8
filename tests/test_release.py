"""What was written against a release, or by it, still works. The release comes out of the git history."""

import json
import shutil

import pytest
import test_ranks
import test_train_gan
import test_train_magvit
import test_train_pixelsnail
from jobs import ROOT, log_rows

RECIPES = {
    "vqvae": test_ranks.TINY,
    "pixelsnail": test_train_pixelsnail.TINY,
    "gan": f"{test_train_gan.TINY} --mbstd 2 --augment --augment_p 0.5",
    "magvit": f"{test_train_magvit.TINY} --gan_start 2 --d_reg_every 2 --space_attention --time_attention 2",
}
SURFACE = """
    import argparse, contextlib, importlib, inspect, json, pathlib, runpy, sys

    root, surface = pathlib.Path(sys.argv[1]), {}

    def note(name, value):
        with contextlib.suppress(TypeError, ValueError):
            surface[name] = []
            parameters = inspect.signature(value).parameters.values()
            surface[name] = [[x.name, x.kind.name, x.default is x.empty] for x in parameters]

    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        if parts[0] in ("tests", "examples") or parts[0][0] in "._" or "\\n__all__ = [" not in path.read_text():
            continue
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
        for name in module.__all__:
            note(f"{module.__name__}.{name}", value := getattr(module, name))
            for member in dir(value) if inspect.isclass(value) else ():
                if member[0] != "_":
                    note(f"{module.__name__}.{name}.{member}", getattr(value, member, None))

    def flags(parser, *_):
        surface.update({f"{script.name} {flag}": [] for flag in parser._option_string_actions})
        sys.exit()

    argparse.ArgumentParser.parse_known_args = argparse.ArgumentParser.parse_intermixed_args = flags
    for script in root.glob("[a-z]*.py"):
        with contextlib.suppress(SystemExit):
            runpy.run_path(str(script), run_name="__main__")
    print(json.dumps(surface))
"""


def test_every_name_argument_and_flag_is_still_there(jobs, release):
    script = jobs.script(SURFACE)
    then, now = (json.loads(jobs.run(script, root, path=[root]).ok().text.splitlines()[-1]) for root in (release, ROOT))
    assert len(then) > 500 and not then.keys() - now.keys()
    for name, before in then.items():
        in_order = [[x[0] for x in own if x[1].startswith("POSITIONAL")] for own in (before, now[name])]
        assert in_order[1][: len(in_order[0])] == in_order[0], name
        assert {x[0] for x in before} <= {x[0] for x in now[name]}, name
        assert {x[0] for x in now[name] if x[2]} <= {x[0] for x in before if x[2]}, name


@pytest.mark.parametrize("kind", ["vqvae", "pixelsnail", "gan", "magvit"])
def test_its_run_goes_on_with_a_copy_of_its_trainer_and_then_with_todays(jobs, release, kind):
    old, flags = release / f"train_{kind}.py", ["demo", RECIPES[kind], "--out run --log_every 1"]
    flags += ["--val demo"] * (kind == "vqvae")
    jobs.run(old, flags, "--iter 2", path=[release]).ok()
    text = jobs.run(shutil.copy(old, jobs.cwd), flags, "--iter 4", ranks=2).ok().text
    text += jobs.run(f"train_{kind}.py", flags, "--iter 6").ok().text
    assert [row["step"] for row in log_rows(jobs.cwd / "run")] == [1, 2, 3, 4, 5, 6]
    assert not any(words in text for words in ("warning", "afresh", "no longer used", "replaces")), text
