"""Runs several of our scripts in one process, since starting on a GPU takes longer than a tiny training.

Its arguments are their commands, with `then` between them.
"""

import itertools
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

for between, words in itertools.groupby(sys.argv[1:], "then".__eq__):
    if not between:
        script, *flags = words
        sys.argv = [str(ROOT / script), *flags]
        runpy.run_path(sys.argv[0], run_name="__main__")
