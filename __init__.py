"""The installed `lockstep` package. Only `model`, `distributed` and `errors` import through it."""

import os
import sys


class _Guide:
    """Refuses the other modules. Their bare imports would find a user's `model` or `dataset`."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        package, _dot, module = name.partition(".")
        path = os.path.join(os.path.dirname(__file__), module)
        ours = module.isidentifier() and (os.path.isdir(path) or os.path.isfile(f"{path}.py"))
        if (
            package == __name__
            and ours
            and module not in ("model", "distributed", "errors", "__main__")
        ):
            raise ImportError(
                f"{name} cannot be imported. To open a checkpoint, use "
                f"`from {package}.model import load`. To use `{module}`, write `import {module}` "
                f"and start your script with `python -m {package} my_script.py`."
            )


sys.meta_path.insert(0, _Guide)
