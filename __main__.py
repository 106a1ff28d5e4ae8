"""Runs one of our scripts, or your own, against the installed package.

torchrun --nproc_per_node=2 -m lockstep train_vqvae DATA
torchrun --nproc_per_node=2 -m lockstep my_trainer.py DATA
"""

import importlib
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import SimpleNamespace

_SCRIPTS = (
    "train_vqvae",
    "train_pixelsnail",
    "train_transformer",
    "train_gan",
    "train_magvit",
    "sample",
    "evaluate",
    "projector",
    "prepare_data",
    "extract_code",
    "convert_weight",
    "plot",
    "benchmark",
)


def _importable(folder: Path) -> dict[str, Path]:
    return {
        path.stem: path
        for path in [*folder.glob("*.py"), *(x.parent for x in folder.glob("*/__init__.py"))]
    }


def _share_importable(folder: Path, script: Path) -> None:
    """`model` and `lockstep.model` must be one module, or there would be two tables of kinds and two watchdogs."""
    offered = ("model", "distributed", "errors")
    if __package__:  # and not `python . my_script.py`, in a checkout
        vars(sys.modules[__package__]).update(
            {name: importlib.import_module(name) for name in offered}
        )
        sys.modules |= {
            f"{__package__}.{k}": x
            for k, x in sys.modules.items()
            if k.partition(".")[0] in offered
        }

    def theirs_first(name: str, *_: object) -> ModuleSpec | None:
        """Only the benchmark imports a script, so a user's own `evaluate` or `plot` need not be hidden."""
        return (
            PathFinder.find_spec(name, [x for x in sys.path if x != str(folder)])
            if name in _SCRIPTS
            else None
        )

    if script != folder / "benchmark.py":
        sys.meta_path.insert(0, SimpleNamespace(find_spec=theirs_first))
    ours = _importable(folder).keys() - {*_SCRIPTS, "__init__", "__main__"}
    for name, path in _importable(script.parent).items():
        if name in ours and script.parent != folder:
            print(
                f"warning: `import {name}` gives Lockstep's, and not {path}. Rename yours to use it."
            )


if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    # torch.distributed.launch puts --local-rank before the script's name.
    position = next((n for n, word in enumerate(sys.argv) if n and not word.startswith("-")), 0)
    word = sys.argv.pop(position) if position else ""
    own = (
        word.endswith(".py") and Path(word).is_file()
    )  # a user's copy of train_vqvae.py comes before ours
    if not own and word.removesuffix(".py") not in _SCRIPTS:
        print(f"usage: python -m lockstep {{{','.join(_SCRIPTS)},YOUR_SCRIPT.py}} [--help] ...")
        sys.exit(
            f"error: there is no script {word}"
            if word
            else 0
            if {"-h", "--help"} & set(sys.argv)
            else 2
        )
    script = Path(word).resolve() if own else folder / f"{word.removesuffix('.py')}.py"
    sys.path[:0] = dict.fromkeys([str(folder), str(script.parent)])
    _share_importable(folder, script)
    runpy.run_path(str(script), run_name="__main__")  # run_module would break spawned workers
