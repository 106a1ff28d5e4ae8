"""`python -m lockstep`: runs one of our scripts, or your own, with the installed package.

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
    "train_vqgan",
    "train_pixelsnail",
    "train_transformer",
    "train_diffusion",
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


def _modules_in(folder: Path) -> dict[str, Path]:
    packages = [path.parent for path in folder.glob("*/__init__.py")]
    return {path.stem: path for path in [*folder.glob("*.py"), *packages]}


def _set_up_imports(folder: Path, script: Path) -> None:
    sys.path[:0] = dict.fromkeys([str(folder), str(script.parent)])

    # `model` and `lockstep.model` must be the same module, or there would be two KINDS tables.
    public = ("model", "distributed", "errors")
    if __package__:  # it is empty for `python . my_script.py` in a checkout
        for name in public:
            setattr(sys.modules[__package__], name, importlib.import_module(name))
        sys.modules |= {
            f"{__package__}.{name}": module
            for name, module in sys.modules.items()
            if name.partition(".")[0] in public
        }

    def find_users_script(name: str, *_: object) -> ModuleSpec | None:
        """`import evaluate` finds the user's own file. Only the benchmark imports our scripts."""
        path = [entry for entry in sys.path if entry != str(folder)]
        return PathFinder.find_spec(name, path) if name in _SCRIPTS else None

    if script != folder / "benchmark.py":
        sys.meta_path.insert(0, SimpleNamespace(find_spec=find_users_script))
    ours = _modules_in(folder).keys() - {*_SCRIPTS, "__init__", "__main__"}
    for name, path in _modules_in(script.parent).items():
        if name in ours and script.parent != folder:
            print(f"warning: `import {name}` gives Lockstep's, not {path}. Rename yours to use it.")


if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    # torch.distributed.launch puts --local-rank before the script's name.
    position = next((n for n, word in enumerate(sys.argv) if n and not word.startswith("-")), 0)
    word = sys.argv.pop(position) if position else ""
    own = word.endswith(".py") and Path(word).is_file()  # a user's copy comes before ours
    if not own and word.removesuffix(".py") not in _SCRIPTS:
        print(f"usage: python -m lockstep {{{','.join(_SCRIPTS)},YOUR_SCRIPT.py}} [--help] ...")
        status = 0 if {"-h", "--help"} & set(sys.argv) else 2
        sys.exit(f"error: there is no script {word}" if word else status)
    script = Path(word).resolve() if own else folder / f"{word.removesuffix('.py')}.py"
    _set_up_imports(folder, script)
    runpy.run_path(str(script), run_name="__main__")  # run_module would break spawned workers
