"""Imports run one way: a file uses only its own layer and those below it, and no files form a cycle."""

import ast
import graphlib
import re

import pytest
from paths import ROOT

# From the top down. Layers that share a string may not use one another.
PACKAGE = [
    "__main__",
    "compat",
    "__init__",
    "_api",
    "_canonical",
    "_ops",
    "_jax",
    "_native",
    "_config",
    "_specs",
    "scaling",
    "_base",
]
LIB = ["cpu cuda", "ffi", "plan", "math"]


def python_imports(root):
    """For each module, as its path inside the package, the modules that it imports, wherever in the file."""
    files = {path.relative_to(root).with_suffix("").parts: path for path in root.rglob("*.py")}

    def module_of(name):
        parts = tuple(name.split(".")[1:])
        candidates = (parts[:end] + last for end in range(len(parts), -1, -1) for last in ((), ("__init__",)))
        return next(filter(files.__contains__, candidates))

    def names(node):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Spell imports in full."
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    graph = {}
    for module, path in files.items():
        found = (name for node in ast.walk(ast.parse(path.read_text())) for name in names(node))
        graph[module] = {module_of(name) for name in found if name.split(".")[0] == "jax_rope"}
    # `compat` is built on the public names, and the package imports it once those are there.
    graph["__init__",].discard(("compat", "__init__"))
    # `Rope.from_config` is a way in to the layer above it, which it imports only when it is called.
    graph["_specs", "rope"] -= {("_config", "keys"), ("_config", "model")}
    return graph


def includes(root):
    files = {path.relative_to(root).parts: path for path in root.rglob("*") if path.is_file()}
    return {
        file: {tuple(name.split("/")) for name in re.findall(r'#include "(?!xla/)(.+)"', path.read_text())}
        for file, path in files.items()
    }


def upward(graph, layers):
    depth = {layer: number for number, names in enumerate(layers) for layer in names.split()}
    assert set(depth) == {file[0] for file in graph}, "Give each layer its place."
    return [
        f"{'/'.join(file)} uses {'/'.join(used)}"
        for file, uses in graph.items()
        for used in uses
        if used[0] != file[0] and depth[used[0]] <= depth[file[0]]
    ]


@pytest.mark.parametrize(
    ("read", "folder", "layers"), [(python_imports, "jax_rope", PACKAGE), (includes, "lib", LIB)], ids=["Python", "C++"]
)
def test_imports_run_one_way(read, folder, layers):
    graph = read(ROOT / folder)
    assert upward(graph, layers) == []
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.
    assert upward(graph, layers[::-1]), "No import was found."
