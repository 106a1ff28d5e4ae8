"""Imports run one way, and a copied training script depends only on what a release promises."""

import ast
import importlib
import types

import pytest
from jobs import ROOT

PACKAGES = [path.parent for path in ROOT.glob("[!.]*/__init__.py")]
SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("examples/*.py"), *(path for x in PACKAGES for path in x.rglob("*.py"))]
OURS = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in SOURCES}
SCRIPTS = {path.stem for path in ROOT.glob("*.py") if '__name__ == "__main__"' in path.read_text()}
LAYERS = [  # each imports only from those before it
    {"model", "distributed", "errors", "__init__"},
    {"runtime"},
    {"media"},
    {"checkpoints", "sources", "video"},
    {"dataset", "clips"},
    {"training"},
    {"metrics"},
    {"sampling", "upstream", "gan_presets"},
    {*SCRIPTS, "examples"},
]


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def imported(path):
    names = [alias.name for node in nodes(path, ast.Import) for alias in node.names]
    names += [node.module for node in nodes(path, ast.ImportFrom) if not node.level]
    return {name.partition(".")[0] for name in names} & OURS


def test_imports_go_down_only():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    assert depth.keys() == OURS and "train_gan" in SCRIPTS
    for path in SOURCES:
        own = depth[path.relative_to(ROOT).parts[0].removesuffix(".py")]
        assert all(depth[name] < own for name in imported(path)), path


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def test_an_underscore_means_private_to_one_file():
    def defined(path):
        names = {node.name for node in nodes(path, ast.FunctionDef | ast.ClassDef)}
        names |= {node.id for node in nodes(path, ast.Name) if isinstance(node.ctx, ast.Store)}
        stores = (node for node in nodes(path, ast.Attribute) if isinstance(node.ctx, ast.Store))
        return names | {node.attr for node in stores if getattr(node.value, "id", None) == "self"}

    private = {path: set(filter(is_private, defined(path))) for path in SOURCES}
    for path in SOURCES:
        assert not is_private(path.stem), path
        used = {x.attr for x in nodes(path, ast.Attribute) if getattr(x.value, "id", None) not in ("os", "self")}
        used |= {alias.name for node in nodes(path, ast.ImportFrom) for alias in node.names}
        foreign = used & (set().union(*private.values()) - private[path])
        assert not foreign, path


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
