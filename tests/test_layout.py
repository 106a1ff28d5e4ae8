"""Imports go one way, and a trainer loads only what it uses."""

import ast
import graphlib

from support.jobs import ROOT, sources

MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in sources()}
SCRIPTS = {name for name, path in MODULES.items() if '__name__ == "__main__"' in path.read_text()}
LAYERS = [  # each imports only from those before it
    {"model", "distributed", "errors", "__init__"},
    {"media"},
    {"cli"},
    {"sources", "video"},
    {"clips"},
    {"dataset"},
    {"metrics"},
    {"training"},
    {"sampling", "cli.upstream", "tokenizer_training"},
    SCRIPTS,
]


def part(name):
    return "cli.upstream" if name.startswith("cli.upstream") else name.partition(".")[0]


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def imported(name):
    """The project's modules that this one imports, also inside functions."""
    path = MODULES[name]
    found = {alias.name for node in nodes(path, ast.Import) for alias in node.names}
    for node in nodes(path, ast.ImportFrom):
        package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
        base = ".".join(filter(None, [*package, node.module]))
        found |= {f"{base}.{x.name}" if f"{base}.{x.name}" in MODULES else base for x in node.names}
    return found & MODULES.keys()


def test_imports_go_down_only_and_have_no_cycle():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    assert depth.keys() == set(map(part, MODULES)) and "train_gan" in SCRIPTS
    graph = {name: imported(name) for name in MODULES}
    for name, others in graph.items():
        own, *tops = map(part, (name, *others))
        assert all(top == own or depth[top] < depth[own] for top in tops), name
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError


def test_the_vqvae_trainer_is_short_and_loads_only_what_it_uses(jobs):
    script = """
        import sys, train_vqvae
        print(*sys.modules)
    """
    loaded = set(jobs.run(jobs.script(script)).ok().text.split()) & MODULES.keys() - {"__main__"}
    assert 20 < len(loaded) <= 73 and not loaded & {"video", "metrics", "model.stylegan2"}, sorted(loaded)
    assert len(MODULES["train_vqvae"].read_text().splitlines()) <= 200


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def test_an_underscore_means_private_to_one_file():
    def defined(path):
        names = {node.name for node in nodes(path, ast.FunctionDef | ast.ClassDef)}
        names |= {node.id for node in nodes(path, ast.Name) if isinstance(node.ctx, ast.Store)}
        stores = (node for node in nodes(path, ast.Attribute) if isinstance(node.ctx, ast.Store))
        return names | {node.attr for node in stores if getattr(node.value, "id", None) == "self"}

    private = {path: set(filter(is_private, defined(path))) for path in MODULES.values()}
    for path, own in private.items():
        used = {x.attr for x in nodes(path, ast.Attribute) if getattr(x.value, "id", None) not in ("os", "self")}
        used |= {alias.name for node in nodes(path, ast.ImportFrom) for alias in node.names}
        assert not used & (set().union(*private.values()) - own), path
