"""The import graph follows docs/architecture.md. Imports inside functions count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import tokentiming

SOURCE = Path(tokentiming.__file__).parent
LAYERS = ["cli", "server", "bench", "batch", "chat", "engine", "decoding", "drafting"]
LAYERS += ["alignment", "backends", "runtime", "checkpoints"]
PUBLIC_BACKEND_MODULES = {
    "backends.cpu": {"loading", "linear"},
    "backends.pytorch": {"loading", "selection", "devices"},
}
PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): path
    for path in SOURCE.rglob("*.py")
    if path != SOURCE / "__init__.py"
}


def find_imports(module, is_top_level=False):
    """Yield internal modules without the package prefix, and external top-level packages."""
    tree = ast.parse(PATHS[module].read_text(encoding="utf-8"))
    for node in tree.body if is_top_level else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package, _, parent = node.module.partition(".")
            for alias in node.names:
                child = f"{parent}.{alias.name}".lstrip(".")
                yield package if package != "tokentiming" else child if child in PATHS else parent


GRAPH = {module: set(find_imports(module)) & PATHS.keys() for module in PATHS}
EDGES = [(module, imported) for module, imports in GRAPH.items() for imported in imports]


def get_layer_index(module):
    """Modules outside any package are the lowest layer."""
    return LAYERS.index(module.partition(".")[0]) if "." in module else len(LAYERS)


def test_no_module_imports_a_higher_layer():
    assert {module.partition(".")[0] for module, _ in EDGES} >= set(LAYERS)
    assert [edge for edge in EDGES if get_layer_index(edge[1]) < get_layer_index(edge[0])] == []


def test_there_is_no_import_cycle():
    assert set(TopologicalSorter(GRAPH).static_order()) == PATHS.keys()


def test_only_a_backend_imports_its_own_internals():
    for package, public_modules in PUBLIC_BACKEND_MODULES.items():
        imported_from_outside = {
            imported.removeprefix(f"{package}.")
            for module, imported in EDGES
            if imported.startswith(package) and not module.startswith(package)
        }
        assert imported_from_outside == public_modules


def test_only_allowlisted_modules_import_torch_eagerly():
    eager_graph = {module: set(find_imports(module, is_top_level=True)) for module in PATHS}
    needs_torch = {"torch"}
    for module in TopologicalSorter(eager_graph).static_order():
        if eager_graph.get(module, set()) & needs_torch:
            needs_torch.add(module)
    assert {module for module in needs_torch if not module.startswith("backends.pytorch")} == {
        *("torch", "bench.check", "bench.transformers_runner"),
        *("engine.drop_in", "engine.torch_callbacks"),
    }
