"""Imports run one way, and a copied training script depends only on what a release promises."""

import ast
import importlib
import types

import pytest
from jobs import ROOT

SOURCES = [path for pattern in ("*.py", "[!.]*/*.py") for path in ROOT.glob(pattern) if path.parent.name != "tests"]
OURS = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in SOURCES}
SCRIPTS = {path.stem for path in ROOT.glob("*.py") if '__name__ == "__main__"' in path.read_text()}


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def imported(path):
    names = [alias.name for node in nodes(path, ast.Import) for alias in node.names]
    names += [node.module for node in nodes(path, ast.ImportFrom) if not node.level]
    return {name.partition(".")[0] for name in names} & OURS


def test_imports_run_one_way():
    assert {"model", "distributed"} < OURS and "train_gan" in SCRIPTS
    for path in SOURCES:
        assert not imported(path) & (OURS if path.parent.name in ("model", "distributed") else SCRIPTS), path


@pytest.mark.parametrize("script", sorted(name for name in SCRIPTS if name.startswith("train_")))
def test_a_training_script_uses_only_what_is_offered(script):
    path, scope = ROOT / f"{script}.py", vars(importlib.import_module(script))
    used = [(node.module, alias.name) for node in nodes(path, ast.ImportFrom) for alias in node.names]
    for node in nodes(path, ast.Attribute):
        assert not node.attr.startswith("_")
        if isinstance(owner := scope.get(getattr(node.value, "id", None)), types.ModuleType):
            used.append((owner.__name__, node.attr))
    for module, name in used:
        assert module.partition(".")[0] not in OURS or name in importlib.import_module(module).__all__, (module, name)
